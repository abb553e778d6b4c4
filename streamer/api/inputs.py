"""Decodes the arguments of the Python API (settings, events and the catalogue), and warns about problems in them."""

import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from streamer.api.adapters import Records, check_items_are_ordered, convert_to_list, is_frame, is_frame_from
from streamer.engine.engine import Engine
from streamer.errors import NoValidRowsError, SettingsError, StreamerError
from streamer.formats.catalogue import read_batches, read_file
from streamer.formats.decoding.reader import build_layouts
from streamer.formats.decoding.results import DecodedBatch
from streamer.formats.errors import summarize_rejections
from streamer.formats.frames import DictDecoder, collect_keys, decode_records, decode_table
from streamer.formats.inference.column_names import find_recognized_columns, needs_aliases
from streamer.formats.inference.unmapped_columns import INFERENCE_ROW_COUNT
from streamer.formats.mapping.layout import Layout
from streamer.formats.values.raw import import_arrow
from streamer.messages import MessageSource, UserMessage
from streamer.model.events import MAX_LIST_ITEMS, RECOMMENDATIONS, CatalogueEntries
from streamer.model.metrics import MetricFailure
from streamer.runtime.engines import build_engine
from streamer.settings import Settings
from streamer.wall_time import get_wall_time_ms

_INSPECTED_DICT_COUNT = 1000  # The field names of a list of dicts are collected from this many leading dicts.
_MAX_SILENTLY_SKIPPED_ROW_COUNT = 100  # A small batch may consist only of ignored events, such as impressions.
_DETAILS_BY_REPAIR_REASON = {
    "absent_item": " (a null, or an id such as -1 that padding or null_values names, was removed from a list)"
}


class Frame(Protocol):
    """A pandas or Polars DataFrame, or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type Rows = Frame | Mapping[Any, Any] | Iterable[Any]
type CatalogueSource = Rows | str | os.PathLike[str]
type TimestampLike = datetime | str | int


class InputWarning(UserWarning):
    """Some rows were rejected, repaired or late, or the input is likely to give misleading metric values.

    Attributes:
        rows: The zero-based positions of the affected rows in the input. It is empty if they are not known.
        suggestions: The settings that the message suggests, each with a `setting` and a `value`.
    """

    def __init__(self, message: MessageSource, rows: Sequence[int] = ()) -> None:
        message = UserMessage(message)
        super().__init__(message.format_with_keywords())
        self.suggestions = message.suggestions
        self.rows = list(rows)


def issue_warning(message: MessageSource, row_indices: Sequence[int] = ()) -> None:
    """Issues an InputWarning that is attributed to the innermost stack frame outside this package."""
    package_prefix = str(Path(__file__).parents[1]) + os.sep
    depth = 1
    while sys._getframe(depth).f_code.co_filename.startswith(package_prefix):
        depth += 1
    warnings.warn(InputWarning(message, row_indices), stacklevel=depth + 1)


def warn_about_failures(failures: Iterable[MetricFailure]) -> None:
    """Issues one warning for each custom metric or column that failed, with its latest cause."""
    for name, cause in {failure.name: failure.cause for failure in failures}.items():
        issue_warning(f"{name} has failed, so some lists have no value for it: {cause}")


def warn_about_oversized_lists(list_count: int) -> None:
    if list_count:
        issue_warning(f"{list_count:,} lists were rejected, because their rows had more than {MAX_LIST_ITEMS:,} items")


@contextmanager
def format_errors_with_keywords() -> Iterator[None]:
    """Makes a StreamerError that the block raises show its suggestions as keyword arguments instead of flags."""
    try:
        yield
    except StreamerError as error:
        error.args = (error.message.format_with_keywords(),)
        raise


def parse_settings(raw_settings: Mapping[str, Any], catalogue: CatalogueSource | None) -> Settings:
    """Parses the keyword arguments. For a catalogue in memory, the `catalogue` setting gets a placeholder."""
    if raw_settings.get("catalogue_topic"):
        raise SettingsError("catalogue_topic is read only by `streamer run`: pass catalogue, as a file or a frame")
    catalogue_name = os.fspath(catalogue) if isinstance(catalogue, str | os.PathLike) else "(rows)"
    return Settings.parse(**raw_settings, catalogue=None if catalogue is None else catalogue_name)


def build_api_engine(
    settings: Settings, catalogue: CatalogueSource | None, aggregates: bool = True, item_scores: bool = False
) -> Engine:
    """Like `build_engine`, but loads the `catalogue` argument, and reports its problems as InputWarning."""

    def read_catalogue(settings: Settings, columns: Collection[str]) -> CatalogueEntries | None:
        if catalogue is None:
            return None
        with format_errors_with_keywords():
            if isinstance(catalogue, str | os.PathLike):
                return read_file(settings, columns, issue_warning)
            rows = _convert_pandas_to_dicts(catalogue) if is_frame_from("pandas", catalogue) else catalogue
            batches = import_arrow()[0].table(rows).to_batches() if is_frame(rows) else [convert_to_list(rows)]
            return read_batches(batches, settings, columns, "the catalogue", issue_warning, is_frame(catalogue))

    return build_engine(settings, read_catalogue=read_catalogue, aggregates=aggregates, item_scores=item_scores)


def get_column_names(rows: Any) -> list[str]:
    """`rows` is a result of `convert_to_rows`. The named index levels of a pandas frame count as columns."""
    if is_frame_from("pandas", rows):
        return [str(name) for name in (*rows.index.names, *rows.columns) if name is not None]
    if is_frame(rows):
        return list(rows.schema.names)
    events = (event for row in rows[:_INSPECTED_DICT_COUNT] for event in (row if isinstance(row, list) else [row]))
    return sorted({str(key) for event in events if isinstance(event, Mapping) for key in event})


def decode_rows(
    rows: Any, stream: str, settings: Settings, argument_name: str | None = None, decoder: DictDecoder | None = None
) -> DecodedBatch:
    """Decodes a result of `convert_to_rows`. Messages refer to it as `argument_name`, which defaults to `stream`.

    A caller that decodes many small batches of messages can pass a `decoder`, so that it is not built for each batch.

    Raises NoValidRowsError if rows are rejected and none is accepted. Warns if some rows are rejected or repaired, or
    if all are skipped.
    """
    streams = frozenset([stream])
    now = get_wall_time_ms()
    with format_errors_with_keywords():
        if is_frame_from("pandas", rows):
            decoded = _decode_pandas(rows, streams, settings, now)
        elif is_frame(rows):
            decoded = decode_table(rows, settings, streams, now)
        elif rows and _are_table_rows(rows, stream, settings):
            decoded = decode_records(rows, settings, streams, now)
        else:
            decoded = (decoder or DictDecoder(settings, streams)).decode(rows, now)
        _report_row_problems(decoded, len(rows), argument_name or stream)
    return decoded


def _are_table_rows(dicts: list[Any], stream: str, settings: Settings) -> bool:
    """Returns whether the dicts are decoded like a frame, with column aliases, instead of as messages."""
    if isinstance(dicts, Records):
        return True
    return needs_aliases(Layout.from_settings(settings, stream), collect_keys(dicts[:_INSPECTED_DICT_COUNT]))


def _report_row_problems(decoded: DecodedBatch, row_count: int, argument_name: str) -> None:
    has_events = len(decoded.interactions) + len(decoded.lists) > 0
    if rejections := decoded.rejections:
        causes = [(rejection.index_in_batch, rejection.cause) for rejection in rejections]
        summary = summarize_rejections(causes, "at position")
        message = t"{len(rejections):,} of {row_count:,} rows of {argument_name} were rejected: {summary}"
        if not has_events:
            raise NoValidRowsError(message, frozenset(rejection.field for rejection in rejections if rejection.field))
        issue_warning(message, [rejection.index_in_batch for rejection in rejections])
    elif row_count > _MAX_SILENTLY_SKIPPED_ROW_COUNT and not has_events:
        issue_warning(
            f"all {row_count:,} rows of {argument_name} were skipped: see format, ignore_events and the filters"
        )
    for (_, reason), repaired_count in decoded.repair_counts.items():
        details = _DETAILS_BY_REPAIR_REASON.get(reason, "")
        issue_warning(f"{repaired_count:,} of {row_count:,} rows of {argument_name} were repaired: {reason}{details}")


def _move_index_to_columns(frame: Any) -> Any:
    """Returns a pandas frame with a column for each named index level, unless it already has one of that name."""
    level_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(level_names) if level_names else frame


def _convert_pandas_to_dicts(frame: Any) -> list[dict[str, Any]]:
    """Every kind of missing value becomes None."""
    frame = _move_index_to_columns(frame).astype(object)
    dicts: list[dict[str, Any]] = frame.where(frame.notna(), None).rename(columns=str).to_dict("records")
    return dicts


def _decode_pandas(frame: Any, streams: frozenset[str], settings: Settings, now: int) -> DecodedBatch:
    """Converts the frame to an Arrow table, or to dicts if Arrow cannot represent a mapped column."""
    pa, _ = import_arrow()
    frame = _move_index_to_columns(frame)
    column_names = list(map(str, frame.columns))
    mapped_names = find_recognized_columns(build_layouts(settings, streams), column_names)
    arrow_columns = {}
    for name in dict.fromkeys(column_names):
        is_mapped = name in mapped_names
        # Only inference reads an unmapped column, and only its first rows. The other rows are filled with nulls.
        column = frame.iloc[: None if is_mapped else INFERENCE_ROW_COUNT, column_names.index(name)]
        if is_mapped and RECOMMENDATIONS in streams and column.dtype == object and len(column):
            check_items_are_ordered(column.iloc[0])
        try:
            array = pa.array(column, from_pandas=True)
        except pa.ArrowException, OverflowError, TypeError:  # Arrow cannot hold a column of mixed types.
            if is_mapped:
                return decode_records(_convert_pandas_to_dicts(frame.reset_index(drop=True)), settings, streams, now)
            array = pa.nulls(0)
        chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
        arrow_columns[name] = pa.chunked_array([*chunks, pa.nulls(len(frame) - len(array), array.type)])
    return decode_table(pa.table(arrow_columns), settings, streams, now)
