"""Counts the relevant interactions that have a request id, by whether they matched their list and why not.

The counts are diagnostics, and change no score. Request ids are kept in a direct-mapped table of fixed size, where a
new one replaces an older one. So a miss goes unexplained if more than about a million requests lie between the
interaction and its list.
"""

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.hashing import hash_integer
from streamer.columnar.intrinsics import prefetch
from streamer.columnar.jit import inline_helper, kernel
from streamer.engine.encoding import BY_REQUEST

# The names of the counts. `found` means that the interaction matched an open list.
MATCH_RESULTS = ("total", "found", "before_list", "after_settled")
_TOTAL, _MATCHED, _BEFORE_LIST, _AFTER_SETTLED = range(len(MATCH_RESULTS))
# `state` is the list's timestamp. Until the list arrives, it is minus the number of interactions with its request id.
_SLOT_DTYPE = np.dtype([("request_key", "i8"), ("state", "i8")])
_SLOT_COUNT = 2**20
_PREFETCH_DISTANCE = 24


def create_request_table() -> Array:
    return np.zeros(_SLOT_COUNT, _SLOT_DTYPE)


@kernel
def count_matches(table: Array, lists: Array, interactions: Array, is_matched: Array, counts: Array) -> None:
    """Adds one step's records to `counts`. `is_matched` says whether each interaction has matched an open list."""
    for row in range(len(lists)):
        request_key = lists[row]["key"][BY_REQUEST]
        if request_key:
            _prefetch_slot(table, lists, row)
            slot = table[hash_integer(request_key) & (len(table) - 1)]
            if slot["request_key"] == request_key and slot["state"] < 0:
                counts[_BEFORE_LIST] -= slot["state"]
            slot["request_key"] = request_key
            slot["state"] = lists[row]["time"]
    for row in range(len(interactions)):
        request_key = interactions[row]["key"][BY_REQUEST]
        if request_key == 0 or not interactions[row]["relevant"]:
            continue
        _prefetch_slot(table, interactions, row)
        counts[_TOTAL] += 1
        slot = table[hash_integer(request_key) & (len(table) - 1)]
        if is_matched[row]:
            counts[_MATCHED] += 1
        elif slot["request_key"] != request_key:
            slot["request_key"] = request_key
            slot["state"] = -1
        elif slot["state"] < 0:
            slot["state"] -= 1
        else:
            counts[_BEFORE_LIST if interactions[row]["time"] < slot["state"] else _AFTER_SETTLED] += 1


@inline_helper
def _prefetch_slot(table: Array, records: Array, row: int) -> None:
    request_key = records[min(row + _PREFETCH_DISTANCE, len(records) - 1)]["key"][BY_REQUEST]
    prefetch(table, hash_integer(request_key) & (len(table) - 1))
