"""Two priority queues of rows, by timestamp: one for losing the IS_RECENT flag, and one for leaving the history.

To save memory, a queue holds only the oldest rows, about a sixteenth of all.

Invariants:

- Every row older than a queue's `time_limit` is in that queue. A full queue lowers its limit instead of growing.
- When expiry reaches the limit, the queue is refilled by a scan of all rows.
- Deletion is lazy: the consumer skips an entry whose row has changed or no longer exists.

Layout: a queue is a ring buffer in time order, plus a binary min-heap for the late rows that would break that order.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, Columns
from streamer.columnar.jit import inline_helper, kernel, kernel_helper
from streamer.engine.stores.users.profiles import (
    IS_RECENT,
    Profiles,
    count_slots,
    decode_time,
    get_row,
    prefetch_profile,
)
from streamer.model.events import MAX_TIMESTAMP, MIN_TIMESTAMP

RECENT_QUEUE, HISTORY_QUEUE = range(2)
SMALL_QUEUE_CAPACITY = 2**18  # Up to this capacity, a queue may hold all rows.
_ROWS_PER_QUEUE_ENTRY = 16
_PREFETCH_DISTANCE = 8
_ENTRY_DTYPE = np.dtype([("time", "i8"), ("user", "i4"), ("item", "i4")])
_HEADER_DTYPE = np.dtype(
    [
        ("time_limit", "i8"),
        ("head", "i8"),  # the number of entries popped from the ring since its refill
        ("tail", "i8"),  # the number of entries pushed to the ring since its refill
        ("tail_time", "i8"),  # the timestamp of the last entry pushed to the ring
        ("heap_size", "i8"),
    ]
)


class ExpiryQueues(NamedTuple):
    headers: Array  # [queue]
    rings: Array  # [queue, index]
    heaps: Array  # [queue, index]


@dataclass(frozen=True, eq=False)
class UserItemRows(Columns):
    time: Array
    user: Array
    item: Array


def create_queues(ring_capacity: int = 0) -> ExpiryQueues:
    """Returns empty queues whose limit is MIN_TIMESTAMP, so the first expiry triggers a refill."""
    headers = np.array([(MIN_TIMESTAMP, 0, 0, MIN_TIMESTAMP, 0)] * 2, _HEADER_DTYPE)
    rings = np.zeros((2, ring_capacity), _ENTRY_DTYPE)
    heaps = np.zeros((2, ring_capacity // 8 + 1), _ENTRY_DTYPE)
    return ExpiryQueues(headers, rings, heaps)


def refill_queue(queues: ExpiryQueues, queue: int, profiles: Profiles, row_count: int) -> ExpiryQueues:
    """Fills `queue` with the oldest of the `row_count` rows. Returns `queues`, or larger ones that replace them."""
    proportional_capacity = (row_count + len(profiles.users) // 2) // _ROWS_PER_QUEUE_ENTRY
    target_capacity = max(proportional_capacity, min(2 * row_count + 64, SMALL_QUEUE_CAPACITY))
    if target_capacity > 1.25 * queues.rings.shape[1]:
        queues = create_queues(target_capacity)
    ring = queues.rings[queue]
    oldest_rows, time_limit = _select_oldest_rows(profiles, len(ring), queue == RECENT_QUEUE)
    order = np.argsort(oldest_rows.time)
    for name in ("time", "user", "item"):
        ring[name][: len(order)] = getattr(oldest_rows, name)[order]
    queues.headers[queue] = time_limit, 0, len(order), oldest_rows.time.max(initial=MIN_TIMESTAMP), 0
    return queues


def _select_oldest_rows(profiles: Profiles, max_count: int, only_recent: bool) -> tuple[UserItemRows, int]:
    """Returns at most `max_count` unordered rows, and a time limit such that they include every older row."""
    rows = _allocate_rows(2 * max_count + profiles.users["seen_count"].max())
    required_flags = IS_RECENT * only_recent
    time_limit = MAX_TIMESTAMP
    user = row_count = 0
    while user < len(profiles.users):
        user, row_count = _copy_rows(
            profiles, user, required_flags, time_limit, rows.time, rows.user, rows.item, row_count
        )
        if row_count > max_count:
            oldest_indices = np.argpartition(rows.time[:row_count], max_count - 1)[:max_count]
            for column in vars(rows).values():
                column[:max_count] = column[oldest_indices]
            row_count = max_count
            time_limit = int(rows.time[max_count - 1])
    return rows[:row_count], time_limit


def copy_all_rows(profiles: Profiles, row_count: int) -> UserItemRows:
    """Returns a copy of all `row_count` rows, ordered by user."""
    rows = _allocate_rows(row_count)
    _copy_rows(profiles, 0, 0, MAX_TIMESTAMP, rows.time, rows.user, rows.item, 0)
    return rows


def _allocate_rows(row_count: int) -> UserItemRows:
    return UserItemRows(np.empty(row_count, np.int64), np.empty(row_count, np.int32), np.empty(row_count, np.int32))


@kernel
def _copy_rows(
    profiles: Profiles, first_user: int, required_flags: int, time_limit: int, times: Array, users: Array, items: Array,
    row_count: int,
) -> tuple[int, int]:  # fmt: skip
    """Appends the rows before `time_limit` that have `required_flags` to the output arrays, from index `row_count` on.

    Returns the first user whose rows might not fit, and the new row count.
    """
    for user in range(first_user, len(profiles.users)):
        if row_count + profiles.users[user]["seen_count"] > len(times):
            return user, row_count
        prefetch_profile(profiles, min(user + _PREFETCH_DISTANCE, len(profiles.users) - 1))
        for slot in range(count_slots(profiles, user)):
            item, stamp = get_row(profiles, user, slot)
            if item and stamp & required_flags == required_flags and decode_time(stamp) < time_limit:
                times[row_count], users[row_count], items[row_count] = decode_time(stamp), user, item
                row_count += 1
    return len(profiles.users), row_count


@kernel_helper
def push_entry(queues: ExpiryQueues, queue: int, time: int, user: int, item: int) -> None:
    """Adds an entry if `time` is below the queue's limit. If the entry does not fit, lowers the limit to `time`."""
    header, ring, heap = queues.headers[queue], queues.rings[queue], queues.heaps[queue]
    if time >= header["time_limit"]:
        return
    if time >= header["tail_time"] and header["tail"] - header["head"] < len(ring):
        entry = ring[header["tail"] % len(ring)]
        header["tail"] += 1
        header["tail_time"] = time
    elif time < header["tail_time"] and header["heap_size"] < len(heap):
        index = header["heap_size"]
        header["heap_size"] += 1
        while index and heap[(index - 1) >> 1]["time"] > time:  # Sift up.
            heap[index] = heap[(index - 1) >> 1]
            index = (index - 1) >> 1
        entry = heap[index]
    else:
        header["time_limit"] = time
        return
    entry["time"], entry["user"], entry["item"] = time, user, item


@inline_helper
def peek_time(queues: ExpiryQueues, queue: int) -> tuple[int, bool]:
    """Returns (the oldest entry's timestamp, True), or (the queue's limit, False) if the limit is earlier."""
    header = queues.headers[queue]
    time = MAX_TIMESTAMP + 1
    if header["head"] < header["tail"]:
        time = queues.rings[queue, header["head"] % queues.rings.shape[1]]["time"]
    if header["heap_size"]:
        time = min(time, queues.heaps[queue, 0]["time"])
    return min(time, header["time_limit"]), time <= header["time_limit"]


@inline_helper
def peek_user(queues: ExpiryQueues, queue: int, distance: int) -> int:
    """Returns the user `distance` entries after the head of the ring. It is only a hint for prefetching."""
    return int(queues.rings[queue, (queues.headers[queue]["head"] + distance) % queues.rings.shape[1]]["user"])


@inline_helper
def _is_heap_root_time(queues: ExpiryQueues, queue: int, time: int) -> bool:
    return bool(queues.headers[queue]["heap_size"] and queues.heaps[queue, 0]["time"] == time)


@inline_helper
def peek_entry(queues: ExpiryQueues, queue: int, time: int) -> tuple[int, int]:
    """Returns the user and the item of the oldest entry. `time` is its timestamp, from `peek_time`."""
    entry = queues.rings[queue, queues.headers[queue]["head"] % queues.rings.shape[1]]
    entry = queues.heaps[queue, 0] if _is_heap_root_time(queues, queue, time) else entry
    return entry["user"], entry["item"]


@inline_helper
def pop_entry(queues: ExpiryQueues, queue: int, time: int) -> None:
    """Removes the oldest entry. `time` is its timestamp, from `peek_time`."""
    header, heap = queues.headers[queue], queues.heaps[queue]
    if not _is_heap_root_time(queues, queue, time):
        header["head"] += 1
        return
    size = header["heap_size"] = header["heap_size"] - 1
    parent, child = 0, 1
    while child < size:  # Sift the last entry down from the root.
        child += heap[child + 1]["time"] < heap[child]["time"]
        if heap[child]["time"] >= heap[size]["time"]:
            break
        heap[parent] = heap[child]
        parent, child = child, 2 * child + 1
    heap[parent] = heap[size]
