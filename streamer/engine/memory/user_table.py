"""A hash table of timestamped records, each keyed by a user's fingerprint and a secondary key.

Layout: one array of slots, with open addressing and linear probing. A slot whose `user` is 0 is empty. The callers'
kernels read and write the slots directly, and keep `used_slot_count` up to date.

Invariants:

- All records have the same time to live. Expired records are removed only when the table is rebuilt.
- An erasure takes effect immediately, because every reader compares a record's time with `find_erasure_times`. The
  erased records are removed at the next rebuild, and are never saved.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.hashing import hash_integer, multiply_add
from streamer.columnar.intrinsics import prefetch
from streamer.columnar.jit import inline_helper, kernel
from streamer.model.events import MAX_TIMESTAMP, MIN_TIMESTAMP

PREFETCH_DISTANCE = 16
_MIN_SLOT_COUNT = 64
_LOAD_FACTOR_AFTER_REBUILD = 0.5
_MAX_LOAD_FACTOR = 0.8
_MAX_ERASED_USERS = 10_000
_KEY_MULTIPLIER = 0x2545F4914F6CDD1D


def make_slot_dtype(key_dtype: str, *fields: tuple[str, str]) -> np.dtype[np.void]:
    """Returns the dtype of a slot with a secondary key of `key_dtype` and these extra `fields`."""
    return np.dtype([("user", "i8"), ("time", "i8"), ("key", key_dtype), *fields])


@inline_helper
def _compute_home_slot(slots: Array, user: int, key: int) -> int:
    return (hash_integer(multiply_add(key, _KEY_MULTIPLIER, user)) >> 1) * len(slots) >> 31


@inline_helper
def prefetch_slot(slots: Array, user: int, key: int) -> None:
    prefetch(slots, _compute_home_slot(slots, user, key))
    prefetch(slots, _compute_home_slot(slots, user, key) + 2)  # Probing often continues into the next cache line.


@inline_helper
def find_slot(slots: Array, user: int, key: int) -> int:
    """Returns the index of the record of `user` and `key`, or of the empty slot where it would be inserted."""
    index = _compute_home_slot(slots, user, key)
    while slots[index]["user"] != 0 and (slots[index]["user"] != user or slots[index]["key"] != key):
        index = index + 1 if index + 1 < len(slots) else 0
    return index


class UserTable:
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.slots = np.zeros(_MIN_SLOT_COUNT, dtype)
        self.used_slot_count = 0
        self._erasure_times: defaultdict[int, list[int]] = defaultdict(list)  # by user, since the last rebuild
        self._min_dirty_time = MAX_TIMESTAMP  # of the records written since the last checkpoint

    def mark_dirty(self, times: Array) -> None:
        """Call it with the `times` of the records about to be written, so that an incremental checkpoint has them."""
        self._min_dirty_time = int(times.min(initial=self._min_dirty_time))

    def create_checkpoint(self, since: int, changes_only: bool) -> Array:
        """Returns the records from time `since` on. With `changes_only`, omits those older than every changed one."""
        min_dirty_time = self._min_dirty_time
        self._min_dirty_time = MAX_TIMESTAMP
        return self.copy_records(max(since, min_dirty_time) if changes_only else since)

    def has_capacity(self, record_count: int) -> bool:
        """Returns whether `record_count` more records can be inserted without a rebuild."""
        has_free_slots = self.used_slot_count + record_count <= _MAX_LOAD_FACTOR * len(self.slots)
        return has_free_slots and len(self._erasure_times) < _MAX_ERASED_USERS

    def erase_user(self, user: int, until: int) -> None:
        """Erases the records of `user` whose time is at most `until`."""
        self._erasure_times[user].append(until)

    def find_erasure_times(self, users: Array, times: Array) -> Array:
        """Returns, for each of `users`, the time of the last erasure before that row's time, or MIN_TIMESTAMP."""
        erasure_times = np.full(len(users), MIN_TIMESTAMP)
        if self._erasure_times:
            for row in np.flatnonzero(np.isin(users, list(self._erasure_times))).tolist():
                earlier_times = (time for time in self._erasure_times[users[row]] if time < times[row])
                erasure_times[row] = max(earlier_times, default=MIN_TIMESTAMP)
        return erasure_times

    def copy_records(self, since: int) -> Array:
        """Returns a copy of the records from time `since` on, without the erased ones."""
        records = self.slots[self.slots["time"] >= since] if since > 0 else self.slots
        records = records[records["user"] != 0]
        if self._erasure_times:
            erasure_times = self.find_erasure_times(records["user"], np.full(len(records), MAX_TIMESTAMP))
            records = records[records["time"] > erasure_times]
        return np.asarray(records)

    def rebuild(self, records: Array, spare_capacity: int) -> None:
        """Replaces the contents with `records`, and leaves capacity for `spare_capacity` more."""
        slot_count = int((len(records) + spare_capacity) / _LOAD_FACTOR_AFTER_REBUILD) + _MIN_SLOT_COUNT
        self.slots = self.slots[:0].copy()  # Free the old array before allocating the new one.
        self.slots = np.zeros(slot_count, self.slots.dtype)
        self.used_slot_count = len(records)
        self._erasure_times.clear()
        _insert_records(self.slots, records)


def convert_records_to_columns(records: Array) -> dict[str, Array]:
    return {name: records[name].copy() for name in records.dtype.names or ()}


def convert_columns_to_records(columns: dict[str, Array], dtype: np.dtype[Any]) -> Array:
    records = np.zeros(len(columns.get("time", ())), dtype)
    for name, values in columns.items():
        records[name] = values
    return records


@kernel
def _insert_records(slots: Array, records: Array) -> None:
    for row in range(len(records)):
        if row + PREFETCH_DISTANCE < len(records):
            prefetch_slot(slots, records[row + PREFETCH_DISTANCE]["user"], records[row + PREFETCH_DISTANCE]["key"])
        slots[find_slot(slots, records[row]["user"], records[row]["key"])] = records[row]
