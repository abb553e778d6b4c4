"""A step's partial aggregates as the workers of a fleet send them to each other.

Each row of a stage is one list. So the counts are left out, and NaN stands for "no value".
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from streamer.columnar.columns import Array, RaggedArray, compute_offsets
from streamer.columnar.intrinsics import to_unsigned
from streamer.columnar.jit import kernel
from streamer.engine.aggregate.partial import (
    ItemExposure,
    ListedItems,
    PartialAggregate,
    convert_values_to_sums,
    make_empty_item_lists,
)


@dataclass(frozen=True)
class SharedSums:
    served: PartialAggregate
    settling: PartialAggregate
    outcomes: PartialAggregate | None

    @classmethod
    def of(cls, served: PartialAggregate, settling: PartialAggregate, outcomes: PartialAggregate | None) -> Self:
        return cls(_without_counts(served), _without_counts(settling), outcomes)

    @property
    def items(self) -> tuple[Array, Array]:
        return self.served.items.values.item, self.settling.items.values.item

    @property
    def groups(self) -> tuple[Array, Array]:
        return self.served.groups.values.item, self.settling.groups.values.item


class Numbers(NamedTuple):
    """Each array has this engine's number at the index of a sender's. Those for its own sums are empty."""

    items: Array
    groups: Array


def combined(
    parts: Sequence[SharedSums], numbers: Sequence[Numbers]
) -> tuple[PartialAggregate, PartialAggregate, PartialAggregate | None]:
    """Returns the served lists, the settling ones and the outcomes of all parts, as one engine would have them."""
    outcomes = [part.outcomes for part in parts if part.outcomes is not None]
    return (
        _all_lists([part.served for part in parts], numbers),
        _all_lists([part.settling for part in parts], numbers),
        _in_order(outcomes)[0] if outcomes else None,
    )


def _without_counts(lists: PartialAggregate) -> PartialAggregate:
    return replace(lists, sums=np.where(lists.sums[:, 1], lists.sums[:, 0], np.nan))


def _all_lists(parts: Sequence[PartialAggregate], numbers: Sequence[Numbers]) -> PartialAggregate:
    """The items are by far the most, so they are copied only once."""
    whole, order = _in_order([_without_items(part, own.groups) for part, own in zip(parts, numbers, strict=True)])
    offsets, starts = (
        compute_offsets(np.concatenate([part.items.lengths for part in parts])[order]),
        np.empty_like(order),
    )
    starts[order], items, surprisal = offsets[:-1], np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32)
    for part, own, first in zip(parts, numbers, compute_offsets(np.array(list(map(len, parts)))), strict=False):
        listed = part.items.values
        assert isinstance(listed, ListedItems)
        _place(part.items.offsets, listed.item, listed.surprisal, own.items, starts[first:], items, surprisal)
    return replace(
        whole, sums=convert_values_to_sums(whole.sums), items=RaggedArray(offsets, ListedItems(items, surprisal))
    )


def _without_items(lists: PartialAggregate, group_numbers: Array) -> PartialAggregate:
    groups = lists.groups.values
    renumbered = ItemExposure(group_numbers[groups.item], groups.sums) if len(group_numbers) else groups
    return replace(lists, items=make_empty_item_lists(len(lists)), groups=RaggedArray(lists.groups.offsets, renumbered))


def _in_order(partials: Sequence[PartialAggregate]) -> tuple[PartialAggregate, Array]:
    """Also returns where each row was."""
    whole = PartialAggregate.concat(partials)
    return whole[order := np.argsort(whole.time, kind="stable")], order


@kernel
def _place(
    offsets: Array, items: Array, surprisal: Array, numbers: Array, starts: Array,
    all_items: Array, all_surprisal: Array,
) -> None:  # fmt: skip
    for row in range(len(offsets) - 1):
        shift = starts[row] - offsets[row]
        for source in range(offsets[row], offsets[row + 1]):
            item = items[to_unsigned(source)]
            all_items[to_unsigned(source + shift)] = numbers[to_unsigned(item)] if len(numbers) else item
            all_surprisal[to_unsigned(source + shift)] = surprisal[to_unsigned(source)]
