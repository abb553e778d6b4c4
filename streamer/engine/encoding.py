"""Encodes a step for the stores: sorts its events by time, turns ids into codes, and trims its lists.

A *code* is an id's dense integer in an `IdTable`. A *key* is an id's 64-bit fingerprint, or 0 if the id is missing.
"""

from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, NamedColumns, RaggedArray, StringArray, compute_offsets
from streamer.columnar.hashing import compute_fingerprints
from streamer.columnar.intrinsics import to_unsigned
from streamer.columnar.jit import kernel
from streamer.engine.memory.id_table import IdTable
from streamer.engine.shards import ALL_SHARDS, is_in_shards
from streamer.model.events import ERASURE, InteractionBatch, RecommendationBatch

# The rows of a `keys` matrix, which has a column for each event.
BY_USER, BY_REQUEST = range(2)
_NO_LIMIT = -1


class EncodedInteractions(NamedTuple):
    time: Array
    user: Array  # codes
    item: Array  # codes
    kind: Array
    keys: Array


class EncodedLists(NamedTuple):
    time: Array
    user: Array  # codes; 0 for a user who is not in the user store
    offsets: Array  # The list at `row` has `items[offsets[row] : offsets[row + 1]]`.
    items: Array  # codes
    keys: Array


class ListDetails(NamedTuple):
    """The other columns of the same lists, which the stores do not read."""

    user: StringArray
    request: StringArray
    labels: StringArray
    source_tag: Array
    margins: RaggedArray[Array]
    item_labels: RaggedArray[StringArray]
    extras: NamedColumns


def compute_keys(batch: InteractionBatch | RecommendationBatch) -> Array:
    return np.stack([compute_fingerprints(batch.user), compute_fingerprints(batch.request)])


def encode_interactions(
    batch: InteractionBatch, user_ids: IdTable, item_ids: IdTable, shards: frozenset[int] = ALL_SHARDS
) -> tuple[EncodedInteractions, Array]:
    """Returns the interactions sorted by time, and the row of each in `batch`. Users outside `shards` get code 0."""
    keys = compute_keys(batch)
    user_keys = keys[BY_USER] if shards == ALL_SHARDS else keys[BY_USER] * is_in_shards(shards, keys[BY_USER])
    user_codes = user_ids.intern_ids(batch.user, user_keys)
    unsorted = EncodedInteractions(batch.time, user_codes, item_ids.intern_ids(batch.item), batch.kind, keys)
    # An erasure goes after the interactions of the same millisecond, so that it covers them.
    has_erasures = ERASURE in batch.kind.tobytes()
    sort_keys = 2 * batch.time + (batch.kind == ERASURE) if has_erasures else batch.time
    order = np.argsort(sort_keys, kind="stable")
    interactions = EncodedInteractions(*map(np.empty_like, unsorted))
    _gather_interactions(order, unsorted, interactions)
    return interactions, order


def encode_lists(
    batch: RecommendationBatch, keys: Array, order: Array, user_ids: IdTable, item_ids: IdTable, top_k: int | None
) -> tuple[EncodedLists, ListDetails]:
    """Encodes the rows of `batch` that are in `order`. Each list loses its duplicate items, and is cut to `top_k`."""
    logged_items = item_ids.intern_ids(batch.items.values)
    offsets = np.zeros(len(order) + 1, np.int64)
    items = np.empty_like(logged_items)
    logged_ranks = np.empty_like(logged_items)
    last_list_by_item = np.zeros(item_ids.code_limit, np.int32)
    _trim_lists(
        order, batch.items.offsets, logged_items, top_k or _NO_LIMIT, last_list_by_item, offsets, items, logged_ranks
    )
    details = ListDetails(
        user=batch.user[order],
        request=batch.request[order],
        labels=batch.labels[order],
        source_tag=batch.source_tag[order],
        margins=_trim_item_column(batch.margins, order, offsets, logged_ranks),
        item_labels=_trim_item_column(batch.item_labels, order, offsets, logged_ranks),
        extras=batch.extras[order],
    )
    keys = keys.take(order, axis=1)
    user_codes = user_ids.find_codes(details.user, keys[BY_USER])
    return EncodedLists(batch.time[order], user_codes, offsets, items[: offsets[-1]], keys), details


def _trim_item_column(column: RaggedArray[Any], order: Array, offsets: Array, logged_ranks: Array) -> RaggedArray[Any]:
    """Selects the values of the items that `_trim_lists` kept. A row of `column` is empty, or has one for each item."""
    if not len(column.values):
        return RaggedArray(np.zeros_like(offsets), column.values)
    lengths = np.diff(offsets)
    has_values = column.lengths[order] > 0
    source_indices = np.repeat(column.offsets[order], lengths) + logged_ranks[: offsets[-1]]
    values = column.values[source_indices[np.repeat(has_values, lengths)]]
    return RaggedArray(compute_offsets(lengths * has_values), values)


@kernel
def _gather_interactions(order: Array, source: EncodedInteractions, target: EncodedInteractions) -> None:
    for index in range(len(order)):
        row = to_unsigned(order[index])
        target.time[index] = source.time[row]
        target.kind[index] = source.kind[row]
        target.user[index] = source.user[row]
        target.item[index] = source.item[row]
        for key_row in (BY_USER, BY_REQUEST):
            target.keys[key_row, index] = source.keys[key_row, row]


@kernel
def _trim_lists(
    order: Array, offsets: Array, items: Array, top_k: int, last_list_by_item: Array,
    trimmed_offsets: Array, trimmed_items: Array, logged_ranks: Array,
) -> None:  # fmt: skip
    """Copies the lists in `order`, without duplicate items and cut to `top_k`.

    `logged_ranks` gets each copied item's rank in its original list. `last_list_by_item` is zeroed scratch space.
    """
    item_count = 0
    for index, row in enumerate(order):
        for rank in range(offsets[row + 1] - offsets[row]):
            item = to_unsigned(items[to_unsigned(offsets[row] + rank)])
            if last_list_by_item[item] != index + 1 and item_count - trimmed_offsets[index] != top_k:
                last_list_by_item[item] = index + 1
                trimmed_items[to_unsigned(item_count)] = item
                logged_ranks[to_unsigned(item_count)] = rank
                item_count += 1
        trimmed_offsets[index + 1] = item_count
