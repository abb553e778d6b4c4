"""Reads files of events into the engine's batches."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from streamer.errors import AmbiguousInputError, StreamerError
from streamer.formats.decoding.fields import DecodeContext
from streamer.formats.decoding.objects import read_objects
from streamer.formats.decoding.reader import EventReader, build_layouts
from streamer.formats.decoding.results import DecodedBatch, Rejection
from streamer.formats.errors import RowErrors
from streamer.formats.files.opening import Chunk, translate_io_errors
from streamer.formats.files.tables import DELIMITED, JSON, add_partition_columns, read_chunks
from streamer.formats.frames import convert_batch_to_rows, create_table_reader, has_list_fragments, read_batch
from streamer.formats.inference.column_names import find_recognized_columns, fit_to_keys
from streamer.formats.inference.first_rows import fit_to_rows
from streamer.formats.inference.listed_values import check_listed_ids
from streamer.formats.inference.slow_lists import SlowListIndex
from streamer.formats.inference.unmapped_columns import INFERENCE_ROW_COUNT, check_unmapped_columns
from streamer.formats.mapping.layout import SETTING_PREFIXES, Layout
from streamer.formats.mapping.paths import VALUE_ROOT
from streamer.formats.mapping.rows import Rows, make_message_rows
from streamer.formats.values import raw
from streamer.formats.values.dates import infer_date_order
from streamer.formats.values.times import DATE_ORDER_SUGGESTIONS, TimeRules
from streamer.model.events import RECOMMENDATIONS
from streamer.settings import Settings


class DecodedChunk(NamedTuple):
    """One decoded chunk of a file. The index of a rejection is the row number in the file."""

    path: Path
    file_format: str
    decoded: DecodedBatch
    rows: Rows  # The rows after parsing, before any rule is applied.
    reader: EventReader
    progress: float  # The fraction of the file that has been read.


class EventFiles:
    """Decodes files that carry the same streams. What it infers from one file also applies to the others."""

    def __init__(self, paths: Sequence[Path], settings: Settings, streams: frozenset[str], now_ms: int) -> None:
        self.paths = list(paths)
        self.streams = streams
        self.time_format = settings.time_format  # Becomes day-first or month-first once a date proves the order.
        self.settings = settings
        self._now_ms = now_ms
        self._layouts = build_layouts(settings, streams)
        self._select_columns = functools.partial(find_recognized_columns, self._layouts)
        self._readers: dict[tuple[Any, ...], EventReader] = {}
        self._checked_layouts: list[Layout] = []  # No unread column affects their lists.
        self._has_checked_items = False
        self._slow_lists = SlowListIndex([])
        stream_columns = [getattr(settings, f"{SETTING_PREFIXES[layout.stream]}_columns") for layout in self._layouts]
        self._file_settings = replace(settings, columns=next(filter(None, stream_columns), settings.columns))

    def copy_with_settings(self, settings: Settings) -> EventFiles:
        return EventFiles(self.paths, settings, self.streams, self._now_ms)

    def read(self, path: Path, peek: bool = False) -> Iterator[DecodedChunk]:
        """Yields the decoded chunks of `path`. With `peek`, chunks are small and no other file is read for lists.

        If the first rows have a list whose fragments are far apart in time, an extra pass finds all such lists.
        """
        has_checked_slow_lists = peek or bool(self._slow_lists)
        for chunk in self._decode_file(path, peek):
            if not has_checked_slow_lists and has_list_fragments(chunk.decoded):
                has_checked_slow_lists = True
                if SlowListIndex([chunk.decoded.lists[:INFERENCE_ROW_COUNT]]):
                    self._slow_lists = SlowListIndex(
                        other.decoded.lists for other_path in self.paths for other in self._decode_file(other_path)
                    )
            yield chunk._replace(
                decoded=chunk.decoded._replace(lists=self._slow_lists.align_timestamps(chunk.decoded.lists))
            )

    def _decode_file(self, path: Path, peek: bool = False) -> Iterator[DecodedChunk]:
        seen_keys: set[str] = set()
        reader = None
        for file_format, chunk in self._read_chunks(path, peek):
            reader = reader or self._get_reader(path, file_format, chunk, seen_keys)
            decoded = self._decode_chunk(path, reader, file_format, chunk)
            if decoded.rejections and file_format == JSON and not seen_keys.issuperset(_collect_keys(chunk)):
                reader = self._get_reader(
                    path, file_format, chunk, seen_keys
                )  # The new keys may give a better mapping.
                decoded = self._decode_chunk(path, reader, file_format, chunk)
            if ambiguous_row := next(filter(_has_ambiguous_date, decoded.rejections), None):
                self.time_format = self._infer_date_order()
                if not self.time_format:
                    raise AmbiguousInputError(
                        t"{path}, row {chunk.row_numbers[ambiguous_row.index_in_batch]}: {ambiguous_row.cause}"
                    )
                decoded = self._decode_chunk(path, reader, file_format, chunk)
            if has_list_fragments(decoded) and (layout := reader.layouts[RECOMMENDATIONS]) not in self._checked_layouts:
                self._check_unread_columns(path, reader, file_format, chunk)
                self._checked_layouts.append(layout)
            if not self._has_checked_items and len(decoded.lists):
                check_listed_ids(decoded.lists, self.settings, str(path))
                self._has_checked_items = not peek
            rejections = [
                rejection._replace(index_in_batch=int(chunk.row_numbers[rejection.index_in_batch]))
                for rejection in decoded.rejections
            ]
            rejections += [
                Rejection(row_number, self._layouts[0].stream, *error) for row_number, error in chunk.row_errors
            ]
            decoded = decoded._replace(rejections=sorted(rejections))
            yield DecodedChunk(path, file_format, decoded, _build_rows(file_format, chunk), reader, chunk.progress)

    def _read_chunks(self, path: Path, peek: bool = False, all_columns: bool = False) -> Iterator[tuple[str, Chunk]]:
        for file_format, chunk in read_chunks(path, self._file_settings, self._select_columns, peek, all_columns):
            yield (
                file_format,
                chunk if file_format == JSON else chunk._replace(rows=add_partition_columns(chunk.rows, path)),
            )

    def _get_reader(self, path: Path, file_format: str, chunk: Chunk, seen_keys: set[str]) -> EventReader:
        """Returns a reader for the columns of `chunk`. Tables with equal columns share one, and so its item separator.

        For JSON, adds the top-level keys of `chunk` to `seen_keys`, and infers the mapping from all of those.
        """
        if file_format != JSON:
            names = chunk.rows.schema.names
            if (file_format, *names) not in self._readers:
                first_rows = _build_rows(file_format, chunk)
                self._readers[file_format, *names] = create_table_reader(
                    self.settings, self._layouts, names, str(path), first_rows
                )
            return self._readers[file_format, *names]
        seen_keys |= _collect_keys(chunk)
        layouts = [fit_to_keys(layout, sorted(seen_keys)) for layout in self._layouts]
        layouts = fit_to_rows(layouts, make_message_rows(chunk.rows), self.settings, str(path))
        items = make_message_rows(chunk.rows).read_column(layouts[-1].fields.get("items", ())) or ()
        has_string_lists = {type(cell) for cell in items if cell is not None} == {str}
        return EventReader(self.settings, layouts, has_string_arrays=has_string_lists)

    def _build_context(self, file_format: str) -> DecodeContext:
        null_values = self.settings.null_values if file_format == DELIMITED else None
        return DecodeContext(
            self._now_ms, TimeRules(self.time_format, self.settings.input_timezone), null_values=null_values
        )

    def _check_unread_columns(self, path: Path, reader: EventReader, file_format: str, chunk: Chunk) -> None:
        names = sorted(_collect_keys(chunk)) if file_format == JSON else chunk.rows.schema.names
        if file_format != JSON and set(names) - self._select_columns(names):
            with suppress(StreamerError):  # An unmapped column may be unreadable.
                _, chunk = next(self._read_chunks(path, all_columns=True))
        check_unmapped_columns(
            reader, _build_rows(file_format, chunk), names, self._build_context(file_format), str(path)
        )

    def _decode_chunk(self, path: Path, reader: EventReader, file_format: str, chunk: Chunk) -> DecodedBatch:
        context = self._build_context(file_format)
        if file_format == JSON:
            return read_objects(reader, {(VALUE_ROOT,): chunk.rows}, context, RowErrors(), chunk.row_numbers)
        with translate_io_errors(path):
            return read_batch(reader, chunk.rows, context)

    def _infer_date_order(self) -> str | None:
        """Returns day-first or month-first, if any file has a date that proves the order, such as 25/04/2026."""
        for path in self.paths:
            for file_format, chunk in self._read_chunks(path):
                reader = self._get_reader(path, file_format, chunk, set())
                for stream, layout in reader.layouts.items():
                    column = reader.explode_events(_build_rows(file_format, chunk), stream).read_column(
                        layout.fields["timestamp"]
                    )
                    for value in raw.encode_dictionary([] if column is None else column)[0]:
                        if isinstance(value, str) and (order := infer_date_order(value)):
                            return order
        return None


def _has_ambiguous_date(rejection: Rejection) -> bool:
    return rejection.field == "timestamp" and rejection.suggestions == DATE_ORDER_SUGGESTIONS


def _collect_keys(chunk: Chunk) -> set[str]:
    return set().union(*(row for row in chunk.rows if type(row) is dict))


def _build_rows(file_format: str, chunk: Chunk) -> Rows:
    return make_message_rows(chunk.rows) if file_format == JSON else convert_batch_to_rows(chunk.rows)
