"""Finds the interactions that credit each settling list.

A relevant interaction credits a list if its timestamp is in the list's feedback window, [time, time + window], and one
of these holds:

- It has the list's request id. Its user does not matter, and its timestamp may be before the list's, which is taken for
  clock skew (see `references_list`).
- It is by the list's user, and either it or the list has no request id.

A listed item is *relevant* if an interaction with that item credits the list.

The lists are grouped by user and sorted by time, and one window slides over each user's interactions. So even for a
bot, the cost grows with the sum of its lists and interactions, not with their product.
"""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, RaggedArray, Record
from streamer.columnar.hashing import hash_integers
from streamer.columnar.intrinsics import prefetch, prefetch_record, to_unsigned
from streamer.columnar.jit import inline_helper, kernel, kernel_helper
from streamer.engine.encoding import BY_REQUEST, BY_USER
from streamer.engine.join.recent_events import MAX_CHAIN_LENGTH, references_list
from streamer.engine.memory.chained_log import ChainedLog, Chains, get_chain_head, get_older_index, prefetch_bucket
from streamer.model.events import MIN_TIMESTAMP

# The columns of a sliding window. A list without a request id reads the first, and a list with one reads the second.
_ALL_INTERACTIONS, _WITHOUT_REQUEST_ID = range(2)
_LISTS_PER_PREFETCH = 256
_MAX_PREFETCH_DEPTH = 256  # records in each chain
_CURSOR_DTYPE = np.dtype([("index", "i8"), ("min_time", "i8")])
_RANK_BITS = 31


class Credits(NamedTuple):
    is_relevant: Array  # for each listed item
    credited_item_count: Array  # for each list: the distinct items of the interactions that credit it, listed or not


class _SlidingWindow(NamedTuple):
    """Counts one user's relevant interactions in the feedback window of the current list."""

    counts: Array  # [item, column]
    distinct_item_counts: Array  # for each column: the number of items whose count is not 0


def compute_credits(
    lists: Array, items: RaggedArray[Array], interactions: ChainedLog, window_ms: int, item_code_limit: int
) -> Credits:
    """`lists` has records of LIST_DTYPE, and `items` has the item codes of each list."""
    credits = Credits(np.zeros(len(items.values), bool), np.empty(len(lists), np.int32))
    _fill_credits(
        lists,
        _argsort_by_user_and_time(lists),
        items.offsets,
        items.values,
        interactions.chains,
        window_ms,
        _SlidingWindow(np.zeros((item_code_limit, 2), np.int32), np.zeros(2, np.int64)),
        np.empty(len(interactions), np.int32),
        np.empty(MAX_CHAIN_LENGTH, np.int32),
        np.empty(_LISTS_PER_PREFETCH, _CURSOR_DTYPE),
        credits,
    )
    return credits


def _argsort_by_user_and_time(lists: Array) -> Array:
    """Sorts packed integers, which is many times faster than `np.lexsort`. Users whose hashes collide interleave."""
    time_order = np.argsort(lists["time"], kind="stable")
    user_hashes = hash_integers(lists["key"][:, BY_USER])[time_order]
    sort_keys = user_hashes << _RANK_BITS | np.arange(len(lists))
    return np.asarray(time_order[np.sort(sort_keys) & (2**_RANK_BITS - 1)])


@kernel
def _fill_credits(
    lists: Array, order: Array, offsets: Array, items: Array, chains: Chains, window_ms: int,
    window: _SlidingWindow, user_records: Array, request_items: Array, cursors: Array, credits: Credits,
) -> None:  # fmt: skip
    """Visits the lists in `order`. `window`, `user_records`, `request_items` and `cursors` are scratch space.

    `user_records` has the indices of the current user's interactions, newest first. The window holds
    `user_records[window_start:window_end]`, so both bounds decrease as it slides forward in time.
    """
    user_end = window_start = window_end = 0  # `user_end` is the position in `order` of the next user's first list.
    for position, row in enumerate(order):
        if position % _LISTS_PER_PREFETCH == 0:
            _prefetch_lists(lists, order[position : position + _LISTS_PER_PREFETCH], offsets, items, chains, cursors)
        time = lists[row]["time"]
        user_key = lists[row]["key"][BY_USER]
        request_key = lists[row]["key"][BY_REQUEST]

        # At a user's first list, collect the interactions for all of their lists.
        if position == user_end:
            while user_end < len(order) and lists[order[user_end]]["key"][BY_USER] == user_key:
                user_end += 1
            max_time = lists[order[user_end - 1]]["time"] + window_ms
            window_start = window_end = _collect_user_records(chains, user_key, time, max_time, user_records)

        # Slide the window to [time, time + window_ms].
        while window_start and chains.records[user_records[window_start - 1]]["time"] <= time + window_ms:
            window_start -= 1
            _count_interaction(window, chains.records[user_records[window_start]], 1)
        while window_end > window_start and chains.records[user_records[window_end - 1]]["time"] < time:
            window_end -= 1
            _count_interaction(window, chains.records[user_records[window_end]], -1)

        # Add the interactions that have this list's request id, read the credits, and remove those interactions again.
        column = _WITHOUT_REQUEST_ID if request_key else _ALL_INTERACTIONS
        request_item_count = _collect_request_items(chains, request_key, time, time + window_ms, request_items)
        for item in request_items[:request_item_count]:
            _count_item(window, item, column, 1)
        items_end = offsets[row + 1] if window.distinct_item_counts[column] else 0
        for item_index in range(to_unsigned(offsets[row]), to_unsigned(items_end)):
            credits.is_relevant[item_index] = window.counts[to_unsigned(items[item_index]), column] > 0
        credits.credited_item_count[row] = window.distinct_item_counts[column]
        for item in request_items[:request_item_count]:
            _count_item(window, item, column, -1)

        # After a user's last list, empty the window. After any other list, the slice is empty.
        for index in user_records[window_start : window_end if position + 1 == user_end else window_start]:
            _count_interaction(window, chains.records[index], -1)


@inline_helper
def _count_item(window: _SlidingWindow, item: int, column: int, delta: int) -> None:
    old_count = window.counts[item, column]
    window.counts[item, column] += delta
    window.distinct_item_counts[column] += (old_count == 0) - (old_count + delta == 0)


@kernel_helper
def _count_interaction(window: _SlidingWindow, record: Record, delta: int) -> None:
    """`delta` is 1 when the interaction enters the window, and -1 when it leaves."""
    _count_item(window, record["item"], _ALL_INTERACTIONS, delta)
    _count_item(window, record["item"], _WITHOUT_REQUEST_ID, delta * (record["key"][BY_REQUEST] == 0))


@inline_helper
def _collect_user_records(chains: Chains, user_key: int, min_time: int, max_time: int, indices: Array) -> int:
    """Fills `indices` with the user's relevant records in [min_time, max_time], newest first. Returns their count."""
    index = get_chain_head(chains, BY_USER, user_key)
    count = 0
    is_sorted = True
    while index >= chains.first_index:
        record = chains.records[index]
        if record["time"] < min_time and record["delay"] == 0:  # It arrived in order, so earlier records are older.
            break
        if record["key"][BY_USER] == user_key and record["relevant"] and min_time <= record["time"] <= max_time:
            is_sorted &= count == 0 or record["time"] <= chains.records[indices[count - 1]]["time"]
            indices[count] = index
            count += 1
        index = get_older_index(chains, BY_USER, index)

    # Late interactions are out of order. A Shell sort fixes that without allocating.
    gap = 1 if is_sorted else count
    while gap > 1:
        gap = gap // 3 + 1
        for position in range(gap, count):
            moved = indices[position]
            while position >= gap and chains.records[indices[position - gap]]["time"] < chains.records[moved]["time"]:
                indices[position] = indices[position - gap]
                position -= gap
            indices[position] = moved
    return count


@inline_helper
def _collect_request_items(chains: Chains, request_key: int, list_time: int, max_time: int, items: Array) -> int:
    """Fills `items` from the relevant records up to `max_time` that reference the list. Returns their count."""
    index = get_chain_head(chains, BY_REQUEST, request_key)
    count = 0
    for _ in range(MAX_CHAIN_LENGTH):
        if index < chains.first_index:
            break
        record = chains.records[index]
        if record["relevant"] and record["time"] <= max_time and references_list(record, request_key, list_time):
            items[count] = record["item"]
            count += 1
        index = get_older_index(chains, BY_REQUEST, index)
    return count


@inline_helper
def _prefetch_lists(lists: Array, rows: Array, offsets: Array, items: Array, chains: Chains, cursors: Array) -> None:
    """Loads everything that the lists at `rows` will read into the CPU cache.

    Along one chain, each load depends on the previous one. Traversing all chains in round robin overlaps the loads.
    """
    for row in rows:
        prefetch_record(lists, row)
        prefetch(offsets, row)
    for row in rows:
        prefetch(items, offsets[row])
        for chain in (BY_USER, BY_REQUEST):
            prefetch_bucket(chains, chain, lists[row]["key"][chain])
    for chain in (BY_USER, BY_REQUEST):
        active_count = previous_key = 0
        for row in rows:
            cursor = cursors[active_count]
            key = lists[row]["key"][chain]
            cursor["index"] = get_chain_head(chains, chain, key)
            cursor["min_time"] = lists[row]["time"] if chain == BY_USER else MIN_TIMESTAMP
            prefetch_record(chains.records, cursor["index"])
            active_count += (cursor["index"] >= chains.first_index) & (key != previous_key)
            previous_key = key
        for _ in range(_MAX_PREFETCH_DEPTH):
            active_count = _advance_cursors(chains, chain, cursors[:active_count])


@inline_helper
def _advance_cursors(chains: Chains, chain: int, cursors: Array) -> int:
    """Advances each cursor by one record. Moves those that remain active to the front, and returns their count."""
    active_count = 0
    for cursor in cursors:
        index = get_older_index(chains, chain, cursor["index"])
        min_time = cursor["min_time"]
        is_active = (index >= chains.first_index) & (chains.records[cursor["index"]]["time"] >= min_time)
        prefetch_record(chains.records, index * is_active)
        cursors[active_count]["index"] = index
        cursors[active_count]["min_time"] = min_time
        active_count += is_active
    return active_count
