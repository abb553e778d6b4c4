"""Stores each user's last list in each segment, and finds the items that the user's next list repeats.

Invariants:

- A list is compared only with a strictly earlier one that is within the history and after the user's last erasure.
- Lists of one user and segment with the same timestamp are stored as one: the union of their items.
- A list that is empty or has no user is neither compared nor stored.

Layout: a `UserTable` maps (user, segment) to a range of `_pool`, which holds the item codes. A new list overwrites the
old range if it fits, and is appended otherwise. `_rebuild_table` compacts the pool.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import numpy as np

from streamer.columnar.columns import Array, Columns, RaggedArray
from streamer.columnar.intrinsics import prefetch, to_unsigned
from streamer.columnar.jit import inline_helper, kernel
from streamer.columnar.serialization import SnapshotKey
from streamer.engine.encoding import BY_USER, EncodedLists
from streamer.engine.join.open_lists import Erasure
from streamer.engine.memory.user_table import (
    PREFETCH_DISTANCE,
    UserTable,
    convert_columns_to_records,
    find_slot,
    make_slot_dtype,
    prefetch_slot,
)
from streamer.model.events import MAX_LATENESS_MS

# The slot's `key` is the fingerprint of the segment's labels. The list's items are pool[start : start + length].
_SLOT_DTYPE = make_slot_dtype("i8", ("start", "u4"), ("length", "u4"))
_NO_SLOT = -1
_MAX_POOL_GROWTH_FACTOR = 1.25
# The elements of the kernel's cursor.
_NEXT_ROW_TO_RECORD, _POOL_END, _USED_SLOT_COUNT, _NEXT_ROW_TO_COMPARE = range(4)


@dataclass(frozen=True, eq=False)
class LastListRecords(Columns):
    user: Array  # the fingerprint of the user id
    segment_key: Annotated[Array, SnapshotKey("key")]  # the fingerprint of the segment's labels
    time: Array
    items: RaggedArray[Array]

    @classmethod
    def make_empty(cls) -> Self:
        column = np.empty(0, np.int64)
        return cls(column, column, column, RaggedArray(np.zeros(1, np.int64), np.empty(0, np.int32)))


class _Batch(NamedTuple):
    lists: EncodedLists
    segment_keys: Array  # for each list
    erasure_times: Array  # for each list, the time of its user's last earlier erasure, or MIN_TIMESTAMP


class LastLists:
    def __init__(self, history_ms: int) -> None:
        self._history_ms = history_ms
        self._table = UserTable(_SLOT_DTYPE)
        self._pool = np.zeros(0, np.int32)
        self._pool_end = 0
        self._compacted_pool_end = 0  # `_pool_end` after the last compaction

    @property
    def nbytes(self) -> int:
        return self._table.slots.nbytes + self._pool_end * self._pool.itemsize

    def apply_lists(
        self, lists: EncodedLists, segment_keys: Array, erasures: Sequence[Erasure], watermark: int, item_limit: int,
        is_recorded: bool = True,
    ) -> Array:  # fmt: skip
        """Returns, for each listed item, 1 if it was in the previous list, 0 if not, or NaN if there is no such list.

        `watermark` is the watermark before the step. Unless `is_recorded`, `lists` are compared but not stored.
        """
        table = self._table
        is_fragmented = self._pool_end > _MAX_POOL_GROWTH_FACTOR * self._compacted_pool_end + len(table.slots)
        if is_recorded and (is_fragmented or not table.has_capacity(len(lists.time))):
            self._rebuild_table(watermark, len(lists.time))
        table.mark_dirty(lists.time)
        for erasure in erasures:
            table.erase_user(erasure.user_key, erasure.max_time)
        batch = _Batch(lists, segment_keys, table.find_erasure_times(lists.keys[BY_USER], lists.time))
        repeated = np.empty(len(lists.items))
        item_marks = np.zeros(item_limit, np.int32)
        cursor = np.array([0, self._pool_end, table.used_slot_count, 0])
        while required_length := _compare_and_record_lists(
            table.slots, self._pool, batch, self._history_ms, is_recorded, item_marks, repeated, cursor
        ):
            # realloc remaps a large array without copying it. This is safe because no view of the pool is retained.
            self._pool.resize(required_length + required_length // 8 + len(lists.items), refcheck=False)
        self._pool_end = int(cursor[_POOL_END])
        table.used_slot_count = int(cursor[_USED_SLOT_COUNT])
        return repeated

    def mark_items(self, in_use: Array, watermark: int) -> None:
        """Sets the mask `in_use` for the items of all unexpired lists."""
        self._rebuild_table(watermark, 0)
        in_use[self._pool[: self._pool_end]] = True

    def get_expiry_cutoff(self, watermark: int) -> int:
        """Returns the timestamp before which lists are no longer needed."""
        return watermark - self._history_ms - MAX_LATENESS_MS

    def create_checkpoint(self, watermark: int, changes_only: bool) -> LastListRecords:
        records = self._table.create_checkpoint(self.get_expiry_cutoff(watermark), changes_only)
        # With these offsets, the even rows are the lists and the odd rows are the gaps between them.
        offsets = np.stack([records["start"], records["start"] + records["length"]], axis=1, dtype=np.int64).ravel()
        items = RaggedArray(offsets, self._pool)[np.arange(0, len(offsets), 2)]
        return LastListRecords(records["user"].copy(), records["key"].copy(), records["time"].copy(), items)

    def restore(self, saved: LastListRecords) -> None:
        columns = {
            "user": saved.user,
            "key": saved.segment_key,
            "time": saved.time,
            "start": saved.items.offsets[:-1],
            "length": saved.items.lengths,
        }
        self._table.rebuild(convert_columns_to_records(columns, _SLOT_DTYPE), 0)
        self._pool = np.array(saved.items.values, np.int32)
        self._pool_end = self._compacted_pool_end = len(self._pool)

    def _rebuild_table(self, watermark: int, spare_capacity: int) -> None:
        """Drops the expired, erased and replaced lists, and leaves capacity for `spare_capacity` more."""
        records = self._table.copy_records(self.get_expiry_cutoff(watermark))
        self._pool_end = self._compacted_pool_end = _compact_pool(self._pool, records, records["start"].argsort())
        self._table.rebuild(records, spare_capacity)


@kernel
def _compact_pool(pool: Array, records: Array, pool_order: Array) -> int:
    """Moves the items of `records` to the front of `pool`, and returns their end. `pool_order` sorts by `start`."""
    end = 0
    for row in pool_order:
        old_start = records[row]["start"]
        records[row]["start"] = end
        for position in range(to_unsigned(old_start), to_unsigned(old_start + records[row]["length"])):
            pool[to_unsigned(end)] = pool[position]
            end += 1
    return end


@inline_helper
def _find_list_slot(slots: Array, batch: _Batch, row: int) -> int:
    """Returns the slot index for the list in `row`, or _NO_SLOT if that list is empty or has no user."""
    user = batch.lists.keys[BY_USER, row]
    is_tracked = user != 0 and batch.lists.offsets[row + 1] > batch.lists.offsets[row]
    return find_slot(slots, user, batch.segment_keys[row]) if is_tracked else _NO_SLOT


@inline_helper
def _compare_list(
    slots: Array, pool: Array, batch: _Batch, row: int, history_ms: int, item_marks: Array, repeated: Array
) -> None:
    """Fills in `repeated` for the list in `row`. Marks the previous list's items with row + 1."""
    lists = batch.lists
    slot_index = _find_list_slot(slots, batch, row)
    previous_items = pool[:0]
    if slot_index != _NO_SLOT and slots[slot_index]["user"] != 0:
        slot = slots[slot_index]
        time = lists.time[row]
        if max(time - history_ms - 1, batch.erasure_times[row]) < slot["time"] < time:
            previous_items = pool[slot["start"] : slot["start"] + slot["length"]]
    for item in previous_items:
        item_marks[to_unsigned(item)] = row + 1
    for index in range(to_unsigned(lists.offsets[row]), to_unsigned(lists.offsets[row + 1])):
        repeated[index] = (
            np.float64(item_marks[to_unsigned(lists.items[index])] == row + 1) if len(previous_items) else np.nan
        )


@inline_helper
def _record_list(slots: Array, pool: Array, batch: _Batch, row: int, item_marks: Array, cursor: Array) -> int:
    """Stores the list in `row` unless a newer one is stored. Returns 0, or the length to which `pool` must grow."""
    lists = batch.lists
    slot_index = _find_list_slot(slots, batch, row)
    if slot_index == _NO_SLOT or (slots[slot_index]["user"] != 0 and slots[slot_index]["time"] > lists.time[row]):
        return 0
    slot = slots[slot_index]
    items = lists.items[lists.offsets[row] : lists.offsets[row + 1]]
    start = np.int64(slot["start"])
    length = np.int64(slot["length"]) if slot["time"] == lists.time[row] else 0  # Equal timestamps are merged.
    if length + len(items) > slot["length"]:
        if cursor[_POOL_END] + length + len(items) > len(pool):
            return int(cursor[_POOL_END] + length + len(items))
        for offset in range(length):
            pool[cursor[_POOL_END] + offset] = pool[start + offset]
        start = cursor[_POOL_END]
    for item in pool[start : start + length]:  # A negative mark cannot collide with those of `_compare_list`.
        item_marks[item] = -row - 1
    is_merging = length > 0
    for item in items:
        if not is_merging or item_marks[to_unsigned(item)] != -row - 1:
            pool[to_unsigned(start + length)] = item
            length += 1
    cursor[_POOL_END] = max(cursor[_POOL_END], start + length)
    cursor[_USED_SLOT_COUNT] += slot["user"] == 0
    slot["user"], slot["key"], slot["time"] = lists.keys[BY_USER, row], batch.segment_keys[row], lists.time[row]
    slot["start"], slot["length"] = start, length
    return 0


@kernel
def _compare_and_record_lists(
    slots: Array, pool: Array, batch: _Batch, history_ms: int, is_recorded: bool, item_marks: Array, repeated: Array,
    cursor: Array,
) -> int:  # fmt: skip
    """Returns 0 when done. Otherwise returns the length to which `pool` must grow, and can resume from `cursor`."""
    times = batch.lists.time
    users = batch.lists.keys[BY_USER]
    compare_row = cursor[_NEXT_ROW_TO_COMPARE]
    for row in range(cursor[_NEXT_ROW_TO_RECORD], len(times)):
        # All lists with one timestamp are compared before any of them is recorded.
        while compare_row < len(times) and times[compare_row] == times[row]:
            if compare_row + PREFETCH_DISTANCE < len(times):
                prefetch_slot(
                    slots, users[compare_row + PREFETCH_DISTANCE], batch.segment_keys[compare_row + PREFETCH_DISTANCE]
                )
                upcoming_slot = slots[_find_list_slot(slots, batch, compare_row + PREFETCH_DISTANCE // 2)]
                prefetch(pool, upcoming_slot["start"])
                prefetch(pool, upcoming_slot["start"] + upcoming_slot["length"])
            _compare_list(slots, pool, batch, compare_row, history_ms, item_marks, repeated)
            compare_row += 1
        required_length = _record_list(slots, pool, batch, row, item_marks, cursor) if is_recorded else 0
        if required_length:
            cursor[_NEXT_ROW_TO_RECORD], cursor[_NEXT_ROW_TO_COMPARE] = row, compare_row
            return required_length
    return 0
