"""`items`, the argument of every metric: NumPy columns with a row for each item of many lists."""

import difflib
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol, get_args

import numpy as np

from streamer.columnar.columns import Array, RaggedArray
from streamer.columnar.intrinsics import to_unsigned
from streamer.columnar.jit import kernel, vectorized_helper
from streamer.engine.memory.id_table import IdTable
from streamer.engine.metrics.declaration import Reduction
from streamer.engine.metrics.facts import FACTS
from streamer.engine.metrics.guard import to_kernel_array
from streamer.settings import Settings

_REDUCTIONS = get_args(Reduction)
_MEAN, _SUM, _MIN, _MAX = range(len(_REDUCTIONS))


class CatalogueColumns(Protocol):
    """The part of the catalogue that metrics read."""

    def get_column(self, name: str) -> Array | None:
        """Returns the column in the order of the catalogue's item codes, or None if there is no such column."""

    def translate_item_codes(self, items: Array, item_ids: IdTable) -> Array:
        """Translates the engine's item codes into the catalogue's."""


class MetricContext(NamedTuple):
    """The inputs of metrics that are the same for every batch."""

    settings: Settings
    item_ids: IdTable
    catalogue: CatalogueColumns
    list_columns: Collection[str]  # the names of the columns that have one value for each list


class FactBatch(NamedTuple):
    """The facts of a batch of lists. List r has the item codes `items[offsets[r]:offsets[r + 1]]`, possibly none."""

    offsets: Array
    items: Array
    margins: RaggedArray[Array]
    columns: dict[str, Array]  # Derived columns are added on first access.


class Items:
    """Read a column as `items.popularity` or `items["popularity"]`.

    A column that belongs to the list, such as `users`, is repeated for each item. `items.lists.users` has it once.
    """

    def __init__(self, batch: FactBatch, context: MetricContext, copy_columns: bool = False) -> None:
        """With `copy_columns`, each access returns a copy, which is safe to modify and has int64 for any integers."""
        self.batch = batch
        self.context = context
        self.settings = context.settings
        self._copy_columns = copy_columns

    def __len__(self) -> int:
        return len(self.batch.items)

    def __getattr__(self, name: str) -> Array:
        return self[name]

    def __getitem__(self, name: str) -> Array:
        column = self.get_column(name)
        return self.repeat(column) if name in self.context.list_columns else column

    @property
    def lists(self) -> Any:
        return _ListColumns(self)

    def get_column(self, name: str) -> Array:
        """Returns the column as it is stored, with a value for each item or for each list."""
        columns = self.batch.columns
        if name not in columns:
            fact = FACTS.get(name)
            if fact and fact.derive:
                columns[name] = fact.derive(Items(self.batch, self.context))
            else:
                columns[name] = self._read_catalogue_column(name)
        column = columns[name]
        return column.astype(np.int64 if column.dtype.kind == "i" else column.dtype) if self._copy_columns else column

    def repeat(self, per_list: Array) -> Array:
        """Repeats each list's value for each of its items."""
        return np.asarray(per_list).repeat(self.get_column("length"))

    def reduce(self, per_item: Array, reduction: Reduction = "mean") -> Array:
        """Returns one value for each list, with NaN left out. The sum of no values is 0, and their mean is NaN."""
        if np.shape(per_item) != (len(self),):
            raise ValueError(f"expected an array of {len(self)} numbers, one for each item")
        per_list = np.empty(len(self.batch.offsets) - 1)
        _reduce_rows(self.batch.offsets, to_kernel_array(per_item), _REDUCTIONS.index(reduction), per_list)
        return per_list

    def _read_catalogue_column(self, name: str) -> Array:
        catalogue = self.context.catalogue
        if name in FACTS:
            raise AttributeError(f"the column {name} was not prepared: declare the metric with reads=[{name!r}]")
        if (column := catalogue.get_column(name)) is None:
            close_matches = difflib.get_close_matches(name, [*FACTS, *self.batch.columns], n=1)
            hint = f"did you mean {close_matches[0]}?" if close_matches else "the catalogue has no such column either"
            raise AttributeError(f"items has no column {name!r}: {hint}")
        return column.take(catalogue.translate_item_codes(self.batch.items, self.context.item_ids))


class _ListColumns:
    """`items.lists`: the per-list columns, with one value for each list."""

    def __init__(self, items: Items) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items.batch.offsets) - 1

    def __getattr__(self, name: str) -> Array:
        if name not in self._items.context.list_columns:
            raise AttributeError(f"items.lists has no column {name!r}")
        return self._items.get_column(name)


@vectorized_helper
def _sum_and_count(values: Array) -> tuple[float, int]:
    """Returns the sum and the count of the values that are not NaN."""
    total, count = 0.0, 0
    for index in range(to_unsigned(len(values))):
        is_number = values[index] == values[index]
        total += values[index] if is_number else 0.0
        count += is_number
    return total, count


@kernel
def _reduce_rows(offsets: Array, values: Array, reduction: int, results: Array) -> None:
    for row in range(len(results)):
        row_values = values[offsets[row] : offsets[row + 1]]
        total, count = _sum_and_count(row_values)
        if reduction <= _SUM:
            results[row] = total / count if reduction == _MEAN else total
            continue
        sign = 1.0 if reduction == _MAX else -1.0  # The minimum is the negated maximum of the negated values.
        maximum = -np.inf
        for value in row_values:
            maximum = sign * value if sign * value > maximum else maximum
        results[row] = sign * maximum if count else np.nan
