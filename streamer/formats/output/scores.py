"""Converts the scores of lists and of their items to output columns, and those to JSON, dicts or an Arrow table."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import orjson

from streamer.columnar.columns import Array, RaggedArray, StringArray
from streamer.columnar.hashing import encode_dictionary
from streamer.engine.metrics.plan import MetricPlan
from streamer.formats.output.json_rows import JsonCells, encode_json_cells, join_cells, replace_with_nulls
from streamer.formats.values.raw import import_arrow
from streamer.model.events import LABEL_SEPARATOR
from streamer.model.report import Scores
from streamer.settings import Settings

_BLOCK_ROWS = 8192  # The JSON of this many rows stays in the CPU cache while it is assembled.


class NullableColumn(NamedTuple):
    """Integers or booleans that are stored as floats, so that NaN can represent null."""

    values: Array
    value_type: type


class DictionaryColumn(NamedTuple):
    """The column `values[indices]`. Each of `values` is converted only once."""

    values: OutputColumn
    indices: Array


# An empty string and NaN are written as null. An object array contains Python strings.
type OutputColumn = StringArray | Array | NullableColumn | DictionaryColumn
type OutputColumns = dict[str, OutputColumn]


def build_list_columns(scores: Scores, plan: MetricPlan, label_names: Sequence[str]) -> OutputColumns:
    """Returns request_id, user_id, timestamp, the labels and every metric, with one row per list."""
    columns = _build_key_columns(scores, label_names)
    columns |= {name: scores.served[:, index] for name, index in plan.served.metric_indices.items()}
    return columns | {name: scores.settling[:, index] for name, index in plan.settling.metric_indices.items()}


def build_item_columns(scores: Scores, plan: MetricPlan, settings: Settings) -> OutputColumns:
    """Returns one row per listed item. `scores` must come from an engine that retains per-item values."""
    list_indices = np.repeat(np.arange(len(scores)), scores.items.lengths)
    item_arrays = scores.items.values.arrays  # Lacks the names if there are no items.

    def get_numbers(name: str) -> Array:
        return item_arrays.get(name, np.empty(0))

    key_columns = _build_key_columns(scores, settings.labels)
    columns: OutputColumns = {name: DictionaryColumn(column, list_indices) for name, column in key_columns.items()}
    columns["rank"] = get_numbers("rank").astype(np.int64)
    columns |= {name: item_arrays.get(name, np.empty(0, object)) for name in ("item_id", *settings.item_labels)}
    for name, value_type in (("popularity", int), ("seen", bool), ("relevant", bool)):
        columns[name] = NullableColumn(get_numbers(name), value_type)
    return columns | {name: get_numbers(name) for name in plan.item_metrics}


def build_output_columns(scores: Scores, plan: MetricPlan, settings: Settings, per_item: bool) -> OutputColumns:
    return build_item_columns(scores, plan, settings) if per_item else build_list_columns(scores, plan, settings.labels)


def split_into_blocks(scores: Scores, per_item: bool) -> Iterator[slice]:
    """Returns slices of `scores` that each have about _BLOCK_ROWS output rows, and at least one."""
    row_offsets = scores.items.offsets if per_item else np.arange(len(scores) + 1)
    row_count = row_offsets[-1]
    boundaries = np.unique(row_offsets.searchsorted([*range(0, row_count, _BLOCK_ROWS), row_count]))
    return (slice(start, end) for start, end in pairwise(boundaries.tolist()))


def encode_json_objects(columns: OutputColumns, terminator: bytes = b"") -> RaggedArray[Array]:
    """Returns the bytes of each row as a JSON object followed by `terminator`. `columns` must have a row."""
    prefixes = [(b"," if index else b"{") + orjson.dumps(name) + b":" for index, name in enumerate(columns)]
    return join_cells(list(zip(prefixes, map(_convert_to_json, columns.values()), strict=True)), b"}" + terminator)


def build_score_rows(scores: Scores, plan: MetricPlan, label_names: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the rows of `build_list_columns` as dicts, with None for a missing value."""
    key_columns = _build_key_columns(scores, label_names)
    names = [*key_columns, *plan.served.metric_indices, *plan.settling.metric_indices]
    served_values = scores.served[:, list(plan.served.metric_indices.values())]
    settling_values = scores.settling[:, list(plan.settling.metric_indices.values())]
    metric_values = np.hstack([served_values, settling_values])
    metric_objects = np.where(np.isfinite(metric_values), metric_values, None)  # type: ignore[call-overload]
    table = np.column_stack([*map(_convert_to_objects, key_columns.values()), metric_objects])
    return [dict(zip(names, row, strict=True)) for row in table.tolist()]


def build_arrow_table(columns: OutputColumns) -> Any:
    pa, _ = import_arrow()
    return pa.table({name: _convert_to_arrow(column) for name, column in columns.items()})


def _build_key_columns(scores: Scores, label_names: Sequence[str]) -> dict[str, Any]:
    """Returns the columns that identify each list: request_id, user_id, timestamp and the labels."""
    segments, segment_codes = encode_dictionary(scores.labels)
    segment_labels = [segment.split(LABEL_SEPARATOR) for segment in segments]
    label_columns = {
        name: DictionaryColumn(np.array([labels[index] for labels in segment_labels], object), segment_codes)
        for index, name in enumerate(label_names)
    }
    return {"request_id": scores.request, "user_id": scores.user, "timestamp": scores.time} | label_columns


def _convert_to_objects(column: StringArray | Array | DictionaryColumn) -> Array:
    if isinstance(column, DictionaryColumn):
        return _convert_to_objects(column.values).take(column.indices)  # type: ignore[arg-type]
    return np.array([None if value == "" else value for value in column.tolist()], object)


def _convert_to_json(column: OutputColumn) -> JsonCells:
    if isinstance(column, DictionaryColumn):
        return _convert_to_json(column.values).take(column.indices)
    if isinstance(column, NullableColumn):
        values, is_null = _split_nulls(column)
        return replace_with_nulls(encode_json_cells(values), is_null)
    cells = encode_json_cells(column)
    if isinstance(column, StringArray) or column.dtype == object:
        return replace_with_nulls(cells, cells.ends - cells.starts == len('""'))
    return cells


def _convert_to_arrow(column: OutputColumn) -> Any:
    pa, compute = import_arrow()
    if isinstance(column, DictionaryColumn):
        return _convert_to_arrow(column.values).take(column.indices)
    if isinstance(column, NullableColumn):
        values, is_null = _split_nulls(column)
        return pa.array(values, mask=is_null)
    if isinstance(column, StringArray):
        buffers = [None, pa.py_buffer(column.offsets), pa.py_buffer(column.values)]
        nul_terminated = pa.Array.from_buffers(pa.large_binary(), len(column), buffers)
        return compute.if_else(column.is_present, compute.binary_slice(nul_terminated, 0, -1).cast(pa.string()), None)
    if column.dtype == object:
        return pa.array(column, pa.string(), mask=column == "")
    return pa.array(column, mask=np.isnan(column) if column.dtype.kind == "f" else None)


def _split_nulls(column: NullableColumn) -> tuple[Array, Array]:
    """Returns the values as `column.value_type`, with 0 for null, and the mask of nulls."""
    is_null = np.isnan(column.values)
    return np.where(is_null, 0, column.values).astype(column.value_type), is_null
