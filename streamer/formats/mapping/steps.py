"""The column operations that evaluate a path: its steps, the padding of parallel arrays, and the `+` operator."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from streamer.columnar.columns import Array, compute_offsets
from streamer.formats.errors import InvalidValueError
from streamer.formats.mapping.paths import KeySelector
from streamer.formats.values import raw
from streamer.formats.values.ids import format_id
from streamer.formats.values.labels import Categorical
from streamer.formats.values.raw import Column


def apply_step(column: Column, step: str | int | KeySelector) -> Column | None:
    """Returns the result of `step` for each value in `column`, or None if no row has a result."""
    return _select_elements(column, step) if isinstance(step, KeySelector) else raw.get_child(column, step)


def _select_elements(column: Column, selector: KeySelector) -> Column | None:
    """Returns each row's array of the elements that match `selector`, which is null if there are none."""
    lengths, flattened = raw.flatten_elements(column)
    keys = Categorical.from_column(raw.get_child(flattened, selector.key), len(flattened))
    is_match = np.array(list(map(selector.matches, keys.categories)), bool)[keys.codes]
    if not is_match.any():
        return None
    row_offsets = compute_offsets(np.maximum(lengths, 0))
    match_offsets = compute_offsets(is_match)[row_offsets]
    matches = raw.take_rows(flattened, np.flatnonzero(is_match))
    if isinstance(matches, raw.PythonColumn):
        return [matches[start:end] or None for start, end in pairwise(match_offsets.tolist())]
    pa, _ = raw.import_arrow()
    return pa.LargeListArray.from_arrays(match_offsets, matches, mask=pa.array(np.diff(match_offsets) == 0))


def pad_arrays(lengths: Array, flattened: Column, target_lengths: Array) -> Column:
    """Returns `flattened` with nulls appended to each array, which extend it from `lengths` to `target_lengths`."""
    if target_lengths.sum() == len(flattened):
        return flattened
    padding_starts = compute_offsets(target_lengths)[:-1] + lengths
    is_element = np.arange(target_lengths.sum()) < np.repeat(padding_starts, target_lengths)
    element_indices = is_element.cumsum() - 1
    if isinstance(flattened, raw.PythonColumn):
        null_terminated = [*flattened, None] if isinstance(flattened, list) else flattened.append_null()
        return raw.take_rows(null_terminated, np.where(is_element, element_indices, len(flattened)))
    pa, _ = raw.import_arrow()
    return flattened.take(pa.array(element_indices, mask=~is_element))


def join_as_strings(columns: Sequence[Column]) -> Column:
    """Joins each row's values with spaces. The result is null if one of them is missing or invalid."""
    columns = [_strip_midnight(columns[0]), *columns[1:]]
    if all(map(raw.is_arrow_string, columns)):
        _, compute = raw.import_arrow()
        is_complete = np.all(list(map(raw.compute_presence_mask, columns)), axis=0)
        return compute.if_else(is_complete, compute.binary_join_element_wise(*columns, " "), None)
    return list(map(_join_row_values, zip(*map(raw.to_display_values, columns), strict=True)))


def _strip_midnight(column: Column) -> Column:
    """Removes the time 00:00, which pandas and spreadsheets add to a date. The real time is in the next column."""
    if isinstance(column, raw.PythonColumn):
        return column
    pa, compute = raw.import_arrow()
    if not (raw.is_arrow_string(column) or pa.types.is_timestamp(column.type)):
        return column
    return compute.replace_substring_regex(column.cast(pa.string()), r"[ T]00:00(:00(\.0+)?)?$", "")


def _join_row_values(values: tuple[Any, ...]) -> str | None:
    try:
        strings = [value.isoformat() if hasattr(value, "isoformat") else format_id(value) for value in values]
    except InvalidValueError:
        return None
    return " ".join(strings) if all(strings) else None


def interleave_columns(columns: Sequence[Column]) -> tuple[Array, Column]:
    """Makes an array of each row's values in `columns`. Returns the lengths and elements of those arrays."""
    row_count = len(columns[0])
    column_count = len(columns)
    if any(isinstance(column, raw.PythonColumn) or column.type != columns[0].type for column in columns):
        flattened = list(chain.from_iterable(zip(*map(raw.to_list, columns), strict=True)))
    else:
        pa, _ = raw.import_arrow()
        row_major_indices = np.arange(row_count * column_count).reshape(column_count, row_count).T.ravel()
        flattened = pa.concat_arrays(columns).take(row_major_indices)
    return np.full(row_count, column_count), flattened
