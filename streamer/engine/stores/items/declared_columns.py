"""Stores the state columns that custom metrics declare with `item_column` or `user_column`.

Invariants:

- A column has one float for each *key*, which is an item code or a user code. It follows the change log like any item
  store.
- A key's values are valid only while the key has a row in the user store. When its last row expires or is erased, they
  reset to the initial value: 0 for a sum, and NaN otherwise.
- An infinity marks a value that is unknown because the column's function failed. It reads as NaN.
"""

from collections.abc import Sequence

import numpy as np

from streamer.columnar.columns import Array, ensure_capacity
from streamer.columnar.intrinsics import to_unsigned
from streamer.columnar.jit import kernel
from streamer.engine.encoding import EncodedLists
from streamer.engine.metrics.declaration import InteractionRows, StateColumn
from streamer.engine.metrics.guard import FormulaGuard
from streamer.engine.stores.changelog import LIST_ENTRY, ChangeLog
from streamer.model.events import RELEVANT

_REDUCTIONS = ("sum", "min", "max", "last")
_SUM, _MIN, _MAX, _LAST = range(len(_REDUCTIONS))


class DeclaredColumns:
    def __init__(self, columns: Sequence[StateColumn], per_user: bool) -> None:
        self.columns = [column for column in columns if column.per_user == per_user]
        self._per_user = per_user
        self._row_counts = np.zeros(1, np.int32)  # by key
        self._values = np.zeros((1, len(self.columns)))  # [key, column]
        self._reductions = np.array([_REDUCTIONS.index(column.combine) for column in self.columns], np.int64)

    def allocate_facts(self, lists: EncodedLists) -> Array:
        """Returns an uninitialized array: [column, list] for user columns, or [column, listed item]."""
        return np.empty((len(self.columns), len(lists.time if self._per_user else lists.items)))

    def get_columns_by_name(self, facts: Array) -> dict[str, Array]:
        return {column.name: values for column, values in zip(self.columns, facts, strict=True)}

    def apply_log(self, log: ChangeLog, lists: EncodedLists, facts: Array, key_limit: int, guard: FormulaGuard) -> None:
        """Applies `log`, and fills in `facts` for the lists in it. Every key is below `key_limit`."""
        if not self.columns:
            return
        self._ensure_capacity(key_limit)
        entries = log.entries
        times = np.empty(len(entries), np.int64)
        is_relevant, is_new = np.empty((2, len(entries)), bool)
        count = _extract_interactions(entries, times, is_relevant, is_new)
        inputs = np.empty((len(self.columns), count))
        for index, column in enumerate(self.columns if count else ()):
            rows = InteractionRows(times[:count].copy(), is_relevant[:count].copy(), is_new[:count].copy())
            values = guard.call(column, rows, count)
            if values is None:  # The function failed. This infinity survives the reduction until the key resets.
                inputs[index] = -np.inf if column.combine == "min" else np.inf
            else:
                inputs[index] = values
        _apply_entries(self._row_counts, self._values, self._reductions, self._per_user, entries, inputs, lists, facts)

    def copy_values(self, keys: Array | int) -> dict[str, Array]:
        """Returns a copy of each column's values for `keys`, by saved name. An integer stands for `range(keys)`."""
        keys = np.arange(keys) if isinstance(keys, int) else keys
        if not self.columns:
            return {}
        self._ensure_capacity(int(keys.max(initial=0) + 1))
        values = np.where(self._row_counts[keys, None] > 0, self._values[keys], np.nan)
        return {column.saved_name: values[:, index].copy() for index, column in enumerate(self.columns)}

    def restore(self, saved: dict[str, Array], keys: Array | None = None) -> list[str]:
        """Overwrites the values of `keys`, and returns the names of the columns that are missing from `saved`.

        Call it after applying the log of the restored user store. If `keys` is None, a value's index is its key.
        """
        for index, column in enumerate(self.columns):
            if (values := saved.get(column.saved_name)) is not None:
                column_keys = np.arange(len(values)) if keys is None else keys
                self._ensure_capacity(int(column_keys.max(initial=0) + 1))
                self._values[column_keys, index] = values
        return [column.name for column in self.columns if column.saved_name not in saved]

    def merge_rows(self, keys: Array, row_counts: Array, values: dict[str, Array], key_limit: int) -> None:
        """Merges in rows that another user store holds. `values` has their reduced values, for some of the columns."""
        self._ensure_capacity(key_limit)
        for index, column in enumerate(self.columns):
            if (remote_values := values.get(column.name)) is not None:
                local_values = np.where(self._row_counts[keys] > 0, self._values[keys, index], np.nan)
                # For "last", the order of the two values is unknown. The maximum is the same on every worker.
                reduce = {"sum": np.nansum, "min": np.fmin.reduce}.get(column.combine, np.fmax.reduce)
                stacked = np.stack([local_values, remote_values])
                self._values[keys, index] = reduce(stacked, axis=0)  # type: ignore[operator]
        self._row_counts[keys] += row_counts

    def _ensure_capacity(self, key_limit: int) -> None:
        self._row_counts = ensure_capacity(self._row_counts, key_limit)
        self._values = ensure_capacity(self._values, key_limit)


@kernel
def _extract_interactions(entries: Array, times: Array, is_relevant: Array, is_new: Array) -> int:
    """Copies the interaction entries to the front of the three output arrays, and returns their count."""
    count = 0
    for index in range(len(entries)):
        entry = entries[index]
        output_index = to_unsigned(count)
        times[output_index] = entry["time"]
        is_relevant[output_index] = entry["kind"] == RELEVANT
        is_new[output_index] = entry["popularity"] > 0
        count += entry["kind"] <= RELEVANT
    return count


@kernel
def _apply_entries(
    row_counts: Array, values: Array, reductions: Array, per_user: bool, entries: Array, inputs: Array,
    lists: EncodedLists, facts: Array,
) -> None:  # fmt: skip
    """`inputs` is indexed by [column, interaction], where the interactions are those among `entries`."""
    interaction_index = 0
    for index in range(len(entries)):
        entry = entries[index]
        if entry["kind"] == LIST_ENTRY:
            row = entry["item"]
            start, end = (row, row + 1) if per_user else (lists.offsets[row], lists.offsets[row + 1])
            for column in range(len(reductions)):
                initial = 0.0 if reductions[column] == _SUM else np.nan
                for fact_index in range(to_unsigned(start), to_unsigned(end)):
                    key = to_unsigned(entry["user"] if per_user else lists.items[fact_index])
                    value = values[key, column]
                    facts[column, fact_index] = (np.nan if np.isinf(value) else value) if row_counts[key] else initial
            continue
        key = to_unsigned(entry["user"] if per_user else entry["item"])
        if entry["kind"] <= RELEVANT:
            for column in range(len(reductions)):
                reduction = reductions[column]
                new = inputs[column, interaction_index]
                old = values[key, column] if row_counts[key] else 0.0 if reduction == _SUM else np.nan
                if np.isnan(new) or (reduction == _MIN and old < new) or (reduction == _MAX and old > new):
                    values[key, column] = old
                else:
                    values[key, column] = old + new if reduction == _SUM else new
            interaction_index += 1
        row_counts[key] += entry["popularity"]
