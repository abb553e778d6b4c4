"""Evaluates field paths over a batch of rows. A row is a message, or one event within a message."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, compute_offsets
from streamer.formats.mapping import steps
from streamer.formats.mapping.paths import ALL_ELEMENTS, COMBINED_ROOT, CONSTANT_ROOT, VALUE_ROOT, Condition, FieldPath
from streamer.formats.scanning.tape import ScannedColumn
from streamer.formats.values import raw
from streamer.formats.values.cells import replace_null_strings
from streamer.formats.values.labels import Categorical
from streamer.formats.values.raw import MISSING_ARRAY, NOT_AN_ARRAY, Column

# Returns the array lengths and the elements of a column, like `raw.flatten_elements` or `CellSplitter.split_column`.
type SplitFunction = Callable[[Column], tuple[Array, Column]]


class _Parent(NamedTuple):
    """The rows from which others were exploded."""

    rows: Rows
    row_indices: Array  # For each exploded row, the index of its parent in `rows`.


class Rows:
    """An immutable batch of rows, which caches the column of each path that it evaluates.

    Exploded rows repeat a column of their parent only when it is requested, so a long array is never copied for each of
    its elements.
    """

    def __init__(
        self, roots: dict[FieldPath, Column | None], message_indices: Array, parent: _Parent | None = None
    ) -> None:
        """`roots` has the columns at which paths start: message values, keys and headers, or exploded elements."""
        self.message_indices = message_indices
        self._roots = roots
        self._parent = parent
        self._root_paths: set[FieldPath] = set(roots) | (
            parent.rows._root_paths if parent else set()
        )  # With all ancestors'.
        self._column_cache = dict(roots)
        self._element_cache: dict[FieldPath, tuple[Array, Column]] = {}
        self._categorical_cache: dict[tuple[FieldPath, ...], Categorical] = {}

    def __len__(self) -> int:
        return len(self.message_indices)

    def filter_rows(self, mask: Array) -> Rows:
        """Returns the rows for which `mask` is true."""
        if mask.all():
            return self
        indices = np.flatnonzero(mask)
        roots = {
            path: None if column is None else raw.take_rows(column, indices) for path, column in self._roots.items()
        }
        parent = _Parent(self._parent.rows, self._parent.row_indices[indices]) if self._parent else None
        return Rows(roots, self.message_indices[indices], parent)

    def explode_arrays(self, split_functions: Mapping[FieldPath, SplitFunction]) -> tuple[Rows, Array]:
        """Returns one row per element of the arrays whose paths are the keys of `split_functions`.

        Arrays at the same depth are parallel: a row has one element of each. A message without elements keeps one row,
        because an alternative path may locate its fields. Also returns the indices of the messages whose parallel
        arrays differ in length.
        """
        rows = self
        mismatched_messages = np.empty(0, np.int64)
        for depth in sorted({path.count(ALL_ELEMENTS) for path in split_functions}):
            array_paths = [path for path in split_functions if path.count(ALL_ELEMENTS) == depth]
            arrays_by_path = {}
            for path in array_paths:
                column = rows._evaluate_path(path[:-1])
                if column is not None:
                    arrays_by_path[path] = split_functions[path](column)
            all_lengths = [lengths for lengths, _ in arrays_by_path.values()]
            row_counts = np.max([np.ones(len(rows), np.int64), *all_lengths], axis=0)
            for lengths in all_lengths:
                is_short = (lengths > 0) & (lengths < row_counts)
                mismatched_messages = np.append(mismatched_messages, rows.message_indices[is_short])
            roots = dict.fromkeys(array_paths)
            for path, (lengths, flattened) in arrays_by_path.items():
                roots[path] = steps.pad_arrays(lengths, flattened, row_counts)
            parent_indices = np.repeat(np.arange(len(rows)), row_counts)
            if len(parent_indices) == len(rows):
                rows = Rows(rows._roots | roots, rows.message_indices, rows._parent)
            else:
                rows = Rows(roots, rows.message_indices[parent_indices], _Parent(rows, parent_indices))
        return rows, mismatched_messages

    def read_column(self, paths: Sequence[FieldPath], null_values: Sequence[str] | None = None) -> Column | None:
        """Returns each row's value at the first of `paths` that has one, or None if no row has any.

        Strings in `null_values` count as missing, except in a constant.
        """
        result = None
        for path in paths:
            if result is not None:
                missing_rows = np.flatnonzero(~raw.compute_presence_mask(result))
                if not len(missing_rows):
                    break
            candidate = self._evaluate_path(path)
            if candidate is None:
                continue
            if null_values and path[0] != CONSTANT_ROOT:
                candidate = replace_null_strings(candidate, null_values)
            result = candidate if result is None else _fill_missing(result, missing_rows, candidate)
        return result

    def read_categorical(self, paths: tuple[FieldPath, ...]) -> Categorical:
        if paths not in self._categorical_cache:
            self._categorical_cache[paths] = Categorical.from_column(self.read_column(paths), len(self))
        return self._categorical_cache[paths]

    def read_arrays(self, paths: Sequence[FieldPath], split_column: SplitFunction) -> tuple[Array, Column] | None:
        """Returns the lengths and elements of each row's array at the first of `paths` that has one.

        `split_column` flattens the outermost arrays, which may be strings. Returns None if no row has any of `paths`.
        """
        result = None
        for path in paths:
            if result is None or (result[0] == MISSING_ARRAY).all():
                result = self._evaluate_array_path(path, split_column) or result
            elif not (result[0] == MISSING_ARRAY).any():
                break
            elif fallback := self._evaluate_array_path(path, split_column):
                pairs = zip(_unflatten_arrays(*result), _unflatten_arrays(*fallback), strict=True)
                result = raw.flatten_elements(
                    [fallback_array if array is None else array for array, fallback_array in pairs]
                )
        return result

    def match_conditions(self, conditions: Sequence[Condition]) -> Array:
        """Returns a mask of the rows that satisfy all `conditions`."""
        mask = np.ones(len(self), bool)
        for paths, values, is_negated in conditions:
            is_match = (
                self.compute_presence_mask(paths)
                if values is None
                else self.read_categorical(paths).match_categories(values)
            )
            mask &= ~is_match if is_negated else is_match
        return mask

    def compute_presence_mask(self, paths: Sequence[FieldPath]) -> Array:
        """Returns a mask of the rows that have a value at one of `paths`. An empty array counts as a value."""
        column = self.read_column([path[: self._find_unexploded_step(path)] for path in paths])
        return np.zeros(len(self), bool) if column is None else raw.compute_presence_mask(column)

    def _evaluate_path(self, path: FieldPath) -> Column | None:
        """Returns each row's value at `path`. Returns None if no row has one, or if `path` has an unexploded array."""
        if path not in self._column_cache:
            self._column_cache[path] = self._evaluate_uncached_path(path)
        return self._column_cache[path]

    def _evaluate_uncached_path(self, path: FieldPath) -> Column | None:
        if path[0] == CONSTANT_ROOT:
            return [path[1]] * len(self)
        if path[0] == COMBINED_ROOT:
            operands = self._evaluate_operands(path)
            return steps.join_as_strings(operands) if operands else None
        if self._parent and not any(path[: len(root)] == root for root in self._roots):
            parent_column = self._parent.rows._evaluate_path(path)
            return None if parent_column is None else raw.take_rows(parent_column, self._parent.row_indices)
        if len(path) == 1 or path[-1] is ALL_ELEMENTS:  # It would be in the cache if it were a root.
            return None
        containers = self._evaluate_path(path[:-1])
        return None if containers is None else steps.apply_step(containers, path[-1])

    def _evaluate_operands(self, combined_path: FieldPath) -> list[Column]:
        """Returns the columns that `combined_path` combines, omitting those that no row has."""
        return [column for column in map(self._evaluate_path, combined_path[1:]) if column is not None]

    def _find_unexploded_step(self, path: FieldPath) -> int:
        """Returns the index of the first ALL_ELEMENTS in `path` that has not been exploded, or else `len(path)`."""
        if ALL_ELEMENTS in path:
            for index, step in enumerate(path):
                if step is ALL_ELEMENTS and path[: index + 1] not in self._root_paths:
                    return index
        return len(path)

    def _evaluate_array_path(self, path: FieldPath, split_column: SplitFunction) -> tuple[Array, Column] | None:
        """Returns the lengths and elements of each row's array at `path`. Nested arrays are concatenated."""
        if path[0] == COMBINED_ROOT:
            operands = self._evaluate_operands(path)
            return steps.interleave_columns(operands) if operands else None
        step_index = self._find_unexploded_step(path)
        array_path = path[:step_index]
        column = self._evaluate_path(array_path)
        if column is None:
            return None
        if array_path not in self._element_cache:
            self._element_cache[array_path] = split_column(column)
        lengths, flattened = self._element_cache[array_path]
        for step in path[step_index + 1 :]:
            if step is ALL_ELEMENTS:
                inner_lengths, flattened = raw.flatten_elements(flattened)
                inner_offsets = compute_offsets(np.maximum(inner_lengths, 0))
                outer_offsets = compute_offsets(np.maximum(lengths, 0))
                lengths = np.where(lengths < 0, lengths, np.diff(inner_offsets[outer_offsets]))
            else:
                children = steps.apply_step(flattened, step)
                flattened = [None] * len(flattened) if children is None else children
        return lengths, flattened


def make_message_rows(messages: Column) -> Rows:
    """Returns one row per message value, without keys or headers."""
    return Rows({(VALUE_ROOT,): messages}, np.arange(len(messages)))


def _fill_missing(column: Column, missing_rows: Array, fallback: Column) -> Column:
    """Returns `column` with the values of `fallback` at `missing_rows`, which are all the rows without a value."""
    if isinstance(column, ScannedColumn) and isinstance(fallback, ScannedColumn):
        return column.select_where(raw.compute_presence_mask(column), fallback)
    if (
        not isinstance(column, raw.PythonColumn)
        and not isinstance(fallback, raw.PythonColumn)
        and column.type == fallback.type
    ):
        _, compute = raw.import_arrow()
        return compute.if_else(raw.compute_presence_mask(column), column, fallback)
    values = list(raw.to_list(column))
    fallback_values = raw.to_list(fallback)
    for row in missing_rows.tolist():
        values[row] = fallback_values[row]
    return values


def _unflatten_arrays(lengths: Array, flattened: Column) -> list[Any]:
    """The inverse of `raw.flatten_elements`. False stands for a value that was not an array."""
    values = raw.to_list(flattened)
    ends = np.maximum(lengths, 0).cumsum().tolist()
    return [
        values[end - length : end] if length >= 0 else False if length == NOT_AN_ARRAY else None
        for length, end in zip(lengths.tolist(), ends, strict=True)
    ]
