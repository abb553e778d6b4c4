"""Merges the fragments of a list that was logged slowly, such as while the user scrolled.

List assembly waits MAX_FRAGMENT_SPAN_MS for a list's fragments, because a live stream cannot wait longer. A finished
log has them all, so each fragment of a slow list gets the timestamp of the list's first fragment.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.hashing import compute_fingerprints, hash_pairs
from streamer.model.events import MAX_FRAGMENT_SPAN_MS, RecommendationBatch
from streamer.model.list_keys import ListKeys, compute_list_keys
from streamer.settings.values import MINUTE_MS

# The longest gap between consecutive fragments of a list.
_MAX_GAP_WITH_REQUEST_ID_MS = 30 * MINUTE_MS
_MAX_GAP_WITHOUT_REQUEST_ID_MS = MINUTE_MS
# The rank of a fragment that was logged without one is its negated score or its row number, which is above this.
_MAX_LOGGED_RANK = 2**31
_FRAGMENT_DTYPE = np.dtype(
    [("key", "i8"), ("timestamp", "i8"), ("rank", "f8"), ("item", "u8"), ("request", "i8"), ("user", "i8")]
)


class SlowListIndex:
    """An index of the lists whose fragments span more than MAX_FRAGMENT_SPAN_MS. It is true if there are any."""

    def __init__(self, batches: Iterable[RecommendationBatch]) -> None:
        fragments = np.concatenate([np.empty(0, _FRAGMENT_DTYPE), *map(_extract_fragments, batches)])
        fragments = fragments[np.lexsort([fragments["rank"], fragments["timestamp"], fragments["key"]])]
        new_timestamps = _compute_new_timestamps(fragments) if len(fragments) else fragments["timestamp"]
        is_moved = new_timestamps < fragments["timestamp"]
        # A sorted table from the hash of a fragment's list key and timestamp to its new timestamp.
        hashes = hash_pairs(fragments["key"], fragments["timestamp"])[is_moved]
        self._hashes, first_indices = np.unique(hashes, return_index=True)
        self._new_timestamps = new_timestamps[is_moved][first_indices]

    def __bool__(self) -> bool:
        return len(self._hashes) > 0

    def align_timestamps(self, rows: RecommendationBatch) -> RecommendationBatch:
        """Returns `rows`, in which each fragment of a slow list has the timestamp of that list's first fragment."""
        if not self or not len(rows):
            return rows
        hashes = hash_pairs(_hash_list_keys(compute_list_keys(rows)), rows.time)
        indices = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        is_moved = (self._hashes[indices] == hashes) & ~np.isnan(rows.rank)
        return replace(rows, time=np.where(is_moved, self._new_timestamps[indices], rows.time))


def _hash_list_keys(keys: ListKeys) -> Array:
    return hash_pairs(hash_pairs(keys.request, keys.user), keys.labels)


def _extract_fragments(rows: RecommendationBatch) -> Array:
    """Returns the rows that hold one item, and have a request id or a user id, as _FRAGMENT_DTYPE records."""
    rows = rows[~np.isnan(rows.rank) & (rows.items.lengths == 1) & (rows.request.is_present | rows.user.is_present)]
    keys = compute_list_keys(rows)
    fragments = np.empty(len(rows), _FRAGMENT_DTYPE)
    fragments["key"] = _hash_list_keys(keys)
    fragments["timestamp"] = rows.time
    fragments["rank"] = rows.rank
    fragments["item"] = compute_fingerprints(rows.items.values).view(np.uint64)
    fragments["request"] = keys.request
    fragments["user"] = keys.user
    return fragments


def _compute_new_timestamps(fragments: Array) -> Array:
    """Returns the timestamp of each fragment's list if that list is slow, or else the fragment's timestamp.

    `fragments` are sorted by key and timestamp. A run is a sequence of fragments with one key and no long gap. A run
    with a unique request id and no duplicate is one list. In any other run, a list's ranks must rise by 1 from 0 or 1.
    """
    keys, timestamps, ranks = fragments["key"], fragments["timestamp"], fragments["rank"]
    has_request_id = _has_unique_request_id(fragments)
    max_gaps_ms = np.where(has_request_id[1:], _MAX_GAP_WITH_REQUEST_ID_MS, _MAX_GAP_WITHOUT_REQUEST_ID_MS)
    continues_run = (keys[1:] == keys[:-1]) & (np.diff(timestamps) <= max_gaps_ms)
    run_indices = np.append(0, np.cumsum(~continues_run))

    has_logged_rank = (ranks >= 0) & (ranks < _MAX_LOGGED_RANK)
    ranks_or_items = np.where(has_logged_rank, ranks.view(np.uint64), fragments["item"])
    is_run_one_list = has_request_id & ~_has_duplicate_in_group(run_indices, ranks_or_items)
    has_next_rank = has_logged_rank[1:] & (np.diff(ranks) == 1)
    starts_list = np.append(True, ~(continues_run & (is_run_one_list[1:] | has_next_rank)))

    list_starts = np.flatnonzero(starts_list)
    list_indices = np.cumsum(starts_list) - 1
    list_timestamps = timestamps[list_starts]
    is_slow = np.maximum.reduceat(timestamps, list_starts) > list_timestamps + MAX_FRAGMENT_SPAN_MS
    is_slow &= is_run_one_list[list_starts] | (ranks[list_starts] <= 1)
    return np.where(is_slow[list_indices], list_timestamps[list_indices], timestamps)


def _has_unique_request_id(fragments: Array) -> Array:
    """A request id identifies no single list if it is the user id, or if several users share it, as they do a fold."""
    requests, users = fragments["request"], fragments["user"]
    _, first_indices, request_codes = np.unique(requests, return_index=True, return_inverse=True)
    is_shared = np.bincount(request_codes, users != users[first_indices][request_codes]) > 0
    return np.asarray((requests != 0) & (requests != users) & ~is_shared[request_codes])


def _has_duplicate_in_group(group_indices: Array, values: Array) -> Array:
    """Returns a mask of the rows in whose group some value occurs twice. `group_indices` is sorted."""
    values = values[np.lexsort([values, group_indices])]
    is_duplicate = (group_indices[1:] == group_indices[:-1]) & (values[1:] == values[:-1])
    return np.isin(group_indices, group_indices[1:][is_duplicate])
