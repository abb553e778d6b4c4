"""Decodes data that is already in memory: dicts and Arrow tables. pandas and Polars frames arrive as Arrow tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streamer.formats.decoding.fields import DecodeContext
from streamer.formats.decoding.objects import CHUNK_MESSAGE_COUNT, read_objects
from streamer.formats.decoding.reader import EventReader, build_layouts, concat_decoded_batches
from streamer.formats.decoding.results import DecodedBatch
from streamer.formats.errors import RowErrors
from streamer.formats.inference.column_names import (
    find_nullable_columns,
    find_recognized_columns,
    fit_to_columns,
    require_columns,
)
from streamer.formats.inference.first_rows import fit_to_rows
from streamer.formats.inference.slow_lists import SlowListIndex
from streamer.formats.inference.unmapped_columns import INFERENCE_ROW_COUNT, check_unmapped_columns
from streamer.formats.mapping.layout import Layout
from streamer.formats.mapping.paths import VALUE_ROOT
from streamer.formats.mapping.rows import Rows, make_message_rows
from streamer.formats.values.cells import replace_null_strings
from streamer.formats.values.raw import import_arrow, normalize_arrow_type
from streamer.formats.values.times import TimeRules
from streamer.settings import Settings

_BATCH_ROW_COUNT = 65_536


def create_table_reader(
    settings: Settings,
    layouts: Sequence[Layout],
    column_names: Sequence[str],
    source: str,
    first_rows: Rows | None = None,
) -> EventReader:
    """Returns a reader for a table with these columns and first rows. `source` names the table in messages.

    Raises InputError if a column is missing or ambiguous.
    """
    layouts = [fit_to_columns(layout, column_names) for layout in layouts]
    for layout in layouts:
        require_columns(layout, column_names, source)
    if first_rows:
        layouts = fit_to_rows(layouts, first_rows, settings, source)
    return EventReader(settings, layouts, has_string_arrays=True)


def convert_batch_to_rows(batch: Any) -> Rows:
    """Converts an Arrow RecordBatch."""
    pa, _ = import_arrow()
    return make_message_rows(
        pa.StructArray.from_arrays(list(map(normalize_arrow_type, batch.columns)), batch.schema.names)
    )


def read_batch(reader: EventReader, batch: Any, context: DecodeContext) -> DecodedBatch:
    """Decodes an Arrow RecordBatch."""
    if context.null_values:
        column_names = batch.schema.names
        for name in find_nullable_columns(reader.layouts.values(), column_names):
            index = column_names.index(name)
            column = replace_null_strings(normalize_arrow_type(batch.column(index)), [*context.null_values, ""])
            batch = batch.set_column(index, name, column)
    return reader.read_messages(convert_batch_to_rows(batch), len(batch), context)


def has_list_fragments(decoded: DecodedBatch) -> bool:
    """Returns whether any row is a fragment of a list, and not a complete list."""
    return not np.isnan(decoded.lists.rank).all()


def decode_table(table: Any, settings: Settings, streams: frozenset[str], now_ms: int) -> DecodedBatch:
    """Decodes an Arrow Table or RecordBatch. Raises InputError if a column is missing or ambiguous."""
    pa, _ = import_arrow()
    table = pa.table(table)
    source = _describe_frame(streams)
    layouts = build_layouts(settings, streams)
    column_names = table.schema.names
    first_rows = convert_batch_to_rows(_split_table(table.slice(0, INFERENCE_ROW_COUNT).combine_chunks())[0])
    reader = create_table_reader(settings, layouts, column_names, source, first_rows)
    mapped_names = find_recognized_columns(layouts, column_names)
    batches = _split_table(table.select([index for index, name in enumerate(column_names) if name in mapped_names]))
    context = DecodeContext(now_ms, TimeRules.from_settings(settings), null_values=settings.null_values)
    batch_starts = np.cumsum([0, *map(len, batches[:-1])]).tolist()
    decoded = concat_decoded_batches([read_batch(reader, batch, context) for batch in batches], batch_starts)
    if has_list_fragments(decoded):
        check_unmapped_columns(reader, first_rows, column_names, context, source)
        return _align_slow_lists(decoded)
    return decoded


def decode_records(records: Sequence[Any], settings: Settings, streams: frozenset[str], now_ms: int) -> DecodedBatch:
    """Like `decode_table`, for rows as dicts. A column may have values of several types."""
    records = list(records)
    source = _describe_frame(streams)
    column_names = collect_keys(records[:INFERENCE_ROW_COUNT])
    first_rows = make_message_rows(records[:INFERENCE_ROW_COUNT])
    reader = create_table_reader(settings, build_layouts(settings, streams), column_names, source, first_rows)
    context = DecodeContext(now_ms, TimeRules.from_settings(settings), null_values=settings.null_values)
    decoded = read_objects(reader, {(VALUE_ROOT,): records}, context, RowErrors(), records)
    if has_list_fragments(decoded):
        check_unmapped_columns(reader, first_rows, column_names, context, source)
        return _align_slow_lists(decoded)
    return decoded


def collect_keys(rows: Sequence[Any]) -> list[str]:
    """Returns the sorted union of the keys of those rows that are mappings."""
    return sorted(map(str, set().union(*(row for row in rows if isinstance(row, Mapping)))))


class DictDecoder:
    """Decodes dicts as `Decoder` decodes messages. It also accepts datetimes, tuples and NumPy arrays."""

    def __init__(self, settings: Settings, streams: frozenset[str]) -> None:
        self._reader = EventReader(settings, build_layouts(settings, streams), infers_ids=True)
        self._time_rules = TimeRules.from_settings(settings)

    def decode(
        self, messages: Sequence[Mapping[str, Any]], now_ms: int, default_timestamp: int | None = None
    ) -> DecodedBatch:
        """`default_timestamp` takes the role of the Kafka record timestamp for every message."""
        decoded_chunks = []
        chunk_starts = range(0, len(messages) or 1, CHUNK_MESSAGE_COUNT)
        for start in chunk_starts:
            chunk = list(messages[start : start + CHUNK_MESSAGE_COUNT])
            record_times = None if default_timestamp is None else np.full(len(chunk), default_timestamp)
            context = DecodeContext(now_ms, self._time_rules, record_timestamps=record_times)
            decoded_chunks.append(
                read_objects(self._reader, {(VALUE_ROOT,): chunk}, context, RowErrors(), range(len(chunk)))
            )
        return concat_decoded_batches(decoded_chunks, chunk_starts)


def _describe_frame(streams: frozenset[str]) -> str:
    return f"the frame of {' and '.join(sorted(streams))}"


def _split_table(table: Any) -> list[Any]:
    """Returns the table as RecordBatches. An empty table gives one empty batch."""
    pa, _ = import_arrow()
    return table.to_batches(_BATCH_ROW_COUNT) or [pa.RecordBatch.from_pylist([], table.schema)]


def _align_slow_lists(decoded: DecodedBatch) -> DecodedBatch:
    """Indexing every row is costly, so it is done only if the first rows have a slow list."""
    if not SlowListIndex([decoded.lists[:INFERENCE_ROW_COUNT]]):
        return decoded
    return decoded._replace(lists=SlowListIndex([decoded.lists]).align_timestamps(decoded.lists))
