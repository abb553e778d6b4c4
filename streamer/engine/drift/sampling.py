"""Samples one list per visit, so that observations are roughly independent.

A *visit* is the 15 minutes that begin with a user's list in one segment. Its first list is an observation, and its next
four are *follow-ups*. Only feedback metrics count follow-ups, because clicks are rare. A list with no user is always an
observation.

The visit table holds a hash of the user and the labels, and the visit's start time. Neither is saved after the visit.
No other drift module stores per-user state.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.hashing import hash_integers
from streamer.columnar.jit import kernel
from streamer.columnar.serialization import SnapshotKey
from streamer.engine.memory.user_table import (
    PREFETCH_DISTANCE,
    UserTable,
    convert_columns_to_records,
    find_slot,
    make_slot_dtype,
    prefetch_slot,
)
from streamer.settings.values import MINUTE_MS

VISIT_DURATION_MS = 15 * MINUTE_MS
MAX_FOLLOW_UPS_PER_VISIT = 4
COLD_USER_MAX_ITEMS = 1  # It is not 0, because a new visitor's first click comes before any list.

# The observation kind of a list. These values are saved in snapshots.
NOT_SAMPLED = 0
WARM_USER = 1  # the first list of a visit by a user with a history
COLD_USER = 2  # the first list of a visit by a user with hardly any history, or a list with no user
FOLLOW_UP = 3
OBSERVATION_KIND_COUNT = 4

# `user` is the visit's key, or 0 in an empty slot. `time` is the visit's start.
_VISIT_SLOT = make_slot_dtype("i4", ("list_count", "i4"))


@dataclass(frozen=True)
class VisitSamplerCheckpoint:
    """The latest timestamp seen, and the key, start time and list count of each open visit."""

    latest_timestamp: Annotated[int, SnapshotKey("now")]
    visit_keys: Annotated[Array, SnapshotKey("key")]
    start_timestamps: Annotated[Array, SnapshotKey("voted_at")]
    list_counts: Annotated[Array, SnapshotKey("lists")]


class VisitSampler:
    """Tracks open visits, in order to give each list its observation kind."""

    def __init__(self) -> None:
        self._latest_timestamp = 0
        self._table = UserTable(_VISIT_SLOT)

    def classify_lists(
        self, timestamps: Array, user_keys: Array, segment_keys: Array, has_items: Array, is_cold_user: Array
    ) -> Array:
        """Returns each list's observation kind. The keys are fingerprints, and a user key of 0 means no user."""
        if not self._table.has_capacity(len(timestamps)):
            open_visits = self._get_open_visits()
            self._table.rebuild(open_visits, len(open_visits) + len(timestamps))
        # A late list counts at the latest timestamp so far, so the result does not depend on when visits are evicted.
        timestamps = np.maximum.accumulate(np.maximum(timestamps, self._latest_timestamp))
        self._latest_timestamp = int(timestamps.max(initial=self._latest_timestamp))

        user_kinds = np.where(is_cold_user, COLD_USER, WARM_USER)
        kinds = np.where(has_items, user_kinds, NOT_SAMPLED).astype(np.uint8)
        visit_keys = _compute_visit_keys(user_keys, segment_keys)
        rows_with_user = np.flatnonzero(has_items & (user_keys != 0))
        self._table.used_slot_count += _update_visits(self._table.slots, rows_with_user, visit_keys, timestamps, kinds)
        return kinds

    def create_checkpoint(self) -> VisitSamplerCheckpoint:
        visits = self._get_open_visits()
        return VisitSamplerCheckpoint(self._latest_timestamp, visits["user"], visits["time"], visits["list_count"])

    def restore(self, checkpoint: VisitSamplerCheckpoint) -> None:
        self._latest_timestamp = checkpoint.latest_timestamp
        columns = {
            "user": checkpoint.visit_keys,
            "time": checkpoint.start_timestamps,
            "list_count": checkpoint.list_counts,
        }
        self._table.rebuild(convert_columns_to_records(columns, _VISIT_SLOT), 0)

    def _get_open_visits(self) -> Array:
        return self._table.copy_records(self._latest_timestamp - VISIT_DURATION_MS + 1)


def _compute_visit_keys(user_keys: Array, segment_keys: Array) -> Array:
    """Returns a nonzero key for each pair of user and labels.

    A short id is its own fingerprint. Combining two truncated hashes leaves no id that could be read from the key.
    """
    first_hash = hash_integers(user_keys + hash_integers(segment_keys))
    second_hash = hash_integers(user_keys ^ segment_keys)
    return np.asarray(((first_hash << 24) ^ second_hash) | 1)


@kernel
def _update_visits(slots: Array, rows: Array, visit_keys: Array, timestamps: Array, kinds: Array) -> int:
    """Starts a visit for each of `rows` that has no open one, and demotes the other rows in `kinds`.

    Returns the number of empty slots that were filled.
    """
    filled_slot_count = 0
    for index, row in enumerate(rows):
        upcoming_row = rows[min(index + PREFETCH_DISTANCE, len(rows) - 1)]
        prefetch_slot(slots, visit_keys[upcoming_row], 0)
        visit = slots[find_slot(slots, visit_keys[row], 0)]
        is_empty_slot = visit["user"] == 0
        if is_empty_slot or timestamps[row] - visit["time"] >= VISIT_DURATION_MS:
            filled_slot_count += is_empty_slot
            visit["user"] = visit_keys[row]
            visit["time"] = timestamps[row]
            visit["list_count"] = 0
        elif visit["list_count"] <= MAX_FOLLOW_UPS_PER_VISIT:
            kinds[row] = FOLLOW_UP
        else:
            kinds[row] = NOT_SAMPLED
        visit["list_count"] += 1
    return filled_slot_count
