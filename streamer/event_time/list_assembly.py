"""Assembles recommendation lists that were logged as fragments, one message per item.

Fragments belong to the same list if they have the same request id, user and labels. A list has the timestamp of its
first fragment, and includes the fragments of the next MAX_FRAGMENT_SPAN_MS. Within that span, a new list starts:

- where the ranks restart from the top, with different items;
- without a request id, at a later fragment whose rank the list already has;
- without a request id, and without a rank or a user, after a gap of more than MAX_FRAGMENT_GAP_MS.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from streamer.columnar.columns import Array, RaggedArray, compute_offsets
from streamer.columnar.hashing import compute_fingerprints
from streamer.columnar.jit import inline_helper, kernel
from streamer.model.events import MAX_FRAGMENT_GAP_MS, MAX_FRAGMENT_SPAN_MS, MAX_LIST_ITEMS, RecommendationBatch
from streamer.model.list_keys import compute_list_keys

_REQUEST, _USER, _LABELS = range(3)  # the rows of `keys`, which holds fingerprints; 0 means a missing id


def separate_fragments(rows: RecommendationBatch) -> tuple[RecommendationBatch, RecommendationBatch]:
    """Returns the complete lists, whose rank is NaN, and the fragments. Copies nothing if all rows are of one kind."""
    is_complete = np.isnan(rows.rank)
    if is_complete.all():
        return rows, RecommendationBatch.empty()
    if not is_complete.any():
        return RecommendationBatch.empty(), rows
    return rows[is_complete], rows[~is_complete]


def assemble_all_lists(rows: RecommendationBatch) -> RecommendationBatch:
    """Returns the complete lists in `rows`, followed by the lists assembled from all of its fragments."""
    complete_lists, fragments = separate_fragments(rows)
    if not len(fragments):
        return complete_lists
    assembled_lists, _ = assemble_lists(fragments, is_due=np.ones(len(fragments), bool))
    return RecommendationBatch.concat([complete_lists, assembled_lists])


def assemble_lists(fragments: RecommendationBatch, is_due: Array) -> tuple[RecommendationBatch, Array]:
    """Returns the lists whose first fragment is set in the mask `is_due`, and a mask of the unused fragments."""
    first_rows = _group_fragments(fragments)
    is_used = is_due[first_rows]
    rows = np.flatnonzero(is_used)
    first_rows = first_rows[rows]
    ranks = fragments.rank[rows]
    if ((np.diff(first_rows) < 0) | ((np.diff(first_rows) == 0) & (np.diff(ranks) < 0))).any():
        order = np.lexsort([ranks, first_rows])
        rows, first_rows = rows[order], first_rows[order]
    list_bounds = np.append(np.flatnonzero(_mark_run_starts(first_rows[None])), len(rows))
    items = _merge_rows(fragments.items[rows], list_bounds)
    margins = _clear_incomplete_rows(_merge_rows(fragments.margins[rows], list_bounds), items)
    item_labels = _clear_incomplete_rows(_merge_rows(fragments.item_labels[rows], list_bounds), items)
    first_fragments = fragments[first_rows[list_bounds[:-1]]]
    return replace(first_fragments, items=items, margins=margins, item_labels=item_labels), ~is_used


def _group_fragments(fragments: RecommendationBatch) -> Array:
    """Returns, for each fragment, the row index of the first fragment of its list."""
    keys = np.stack(compute_list_keys(fragments))
    # The fragments of a list are usually adjacent and share one timestamp, so runs are sorted instead of rows.
    run_starts = np.flatnonzero(_mark_run_starts(np.vstack([keys, fragments.time])))
    run_order = np.lexsort([fragments.time[run_starts], *keys[:, run_starts]])
    sorted_rows = RaggedArray(np.append(run_starts, len(fragments)), np.arange(len(fragments)))[run_order].values
    # A fragment whose item was omitted gets the key 0. Its rank still counts.
    items = fragments.items
    item_keys = np.append(compute_fingerprints(items.values), 0)[items.offsets[:-1]] * items.lengths
    ranks = _extract_explicit_ranks(fragments.rank)
    last_index_by_rank = np.full(MAX_LIST_ITEMS + 1, -1)
    first_rows = np.empty(len(fragments), np.int64)
    _find_first_rows(sorted_rows, keys, fragments.time, ranks, item_keys, last_index_by_rank, first_rows)
    return first_rows


def _merge_rows(column: RaggedArray[Any], bounds: Array) -> RaggedArray[Any]:
    """Concatenates the rows of `column` between each pair of consecutive `bounds`."""
    return RaggedArray(column.offsets[bounds], column.values)


def _clear_incomplete_rows(column: RaggedArray[Any], items: RaggedArray[Any]) -> RaggedArray[Any]:
    """Empties each row of `column` that lacks a value for one of its `items`."""
    is_complete = column.lengths == items.lengths
    return RaggedArray(compute_offsets(column.lengths * is_complete), column[is_complete].values)


def _extract_explicit_ranks(ranks: Array) -> Array:
    """Returns the logged ranks as integers, and -1 for a fragment that is ordered by its score or its row instead."""
    is_explicit = ~np.signbit(ranks) & (ranks <= MAX_LIST_ITEMS) & (ranks == np.floor(ranks))
    return np.where(is_explicit, ranks, -1).astype(np.int64)


def _mark_run_starts(matrix: Array) -> Array:
    """Returns whether each column of `matrix` is the first, or differs from the previous one."""
    return np.append(True, (matrix[:, 1:] != matrix[:, :-1]).any(axis=0))


@kernel
def _find_first_rows(
    sorted_rows: Array, keys: Array, timestamps: Array, ranks: Array, item_keys: Array,
    last_index_by_rank: Array, first_rows: Array,
) -> None:  # fmt: skip
    """Fills `first_rows` by the rules in the module docstring. `sorted_rows` is ordered by keys, then by timestamp.

    `last_index_by_rank` is scratch space for the latest index into `sorted_rows` at which each rank occurred.
    """
    list_start = top_rank = 0
    for index, row in enumerate(sorted_rows):
        rank = ranks[row]
        previous_row = sorted_rows[max(index - 1, 0)]
        is_duplicate_rank = rank >= 0 and last_index_by_rank[rank] >= list_start
        if index == 0 or not _can_share_list(keys, timestamps, sorted_rows[list_start], row):
            starts_list = True
        elif keys[_REQUEST, row] == 0 and timestamps[row] > timestamps[previous_row]:
            follows_gap = timestamps[row] > timestamps[previous_row] + MAX_FRAGMENT_GAP_MS
            starts_list = is_duplicate_rank or (follows_gap and (rank < 0 or keys[_USER, row] == 0))
        else:
            restarts_ranks = is_duplicate_rank and top_rank == rank < ranks[previous_row]
            starts_list = restarts_ranks and _is_different_list(
                sorted_rows, list_start, index, keys, timestamps, ranks, item_keys, last_index_by_rank
            )
        if starts_list:
            list_start = index
            top_rank = rank
        top_rank = min(top_rank, rank)
        if rank >= 0:
            last_index_by_rank[rank] = index
        first_rows[row] = sorted_rows[list_start]


@inline_helper
def _can_share_list(keys: Array, timestamps: Array, first_row: int, row: int) -> bool:
    return bool(
        keys[_REQUEST, row] == keys[_REQUEST, first_row]
        and keys[_USER, row] == keys[_USER, first_row]
        and keys[_LABELS, row] == keys[_LABELS, first_row]
        and timestamps[row] <= timestamps[first_row] + MAX_FRAGMENT_SPAN_MS
    )


@kernel
def _is_different_list(
    sorted_rows: Array, list_start: int, index: int, keys: Array, timestamps: Array, ranks: Array, item_keys: Array,
    last_index_by_rank: Array,
) -> bool:  # fmt: skip
    """Returns whether the run of increasing ranks from `index` is a different list than the one from `list_start`.

    It must duplicate at least two ranks, since one is only a tie, and differ in an item, or else it is a redelivery.
    """
    duplicate_rank_count = 0
    has_different_item = False
    rank = -1
    for row in sorted_rows[index:]:
        if ranks[row] <= rank or not _can_share_list(keys, timestamps, sorted_rows[list_start], row):
            break
        rank = ranks[row]
        if last_index_by_rank[rank] >= list_start:
            duplicate_rank_count += 1
            has_different_item |= item_keys[sorted_rows[last_index_by_rank[rank]]] != item_keys[row]
    return duplicate_rank_count > 1 and has_different_item
