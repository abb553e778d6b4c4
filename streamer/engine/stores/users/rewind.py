"""Rewinds a user's state for one list, so that the list is scored without that user's later interactions.

An already applied interaction is *later* than a list if its timestamp is not before the list's, which happens when the
list is late. It is also later if it has the list's request id, even though its timestamp is earlier.

The user's rows are never modified. Instead, the change log gets entries that undo those interactions before the list's
entry, and the inverse entries after it:

1. `find_undone_items` finds the items whose rows differ, and their rewound timestamps.
2. `log_undo_entries` logs the changes, and builds the rewound profile.
3. The caller logs the list.
4. `log_redo_entries` logs the inverse of step 2.
"""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, Record
from streamer.columnar.intrinsics import disable_inlining
from streamer.columnar.jit import inline_helper, kernel_helper
from streamer.engine.encoding import BY_REQUEST, BY_USER
from streamer.engine.join.recent_events import references_list
from streamer.engine.memory.chained_log import Chains, get_chain_head, get_older_index
from streamer.engine.memory.id_table import IdStrings, is_id_greater
from streamer.engine.stores.changelog import MAINTENANCE_ENTRY, LogWriter, append_entry, attach_profile
from streamer.engine.stores.users.profiles import count_slots, decode_time, get_profile, get_row, get_row_time
from streamer.engine.stores.users.seen import SeenSets, is_recent_time, is_sampled
from streamer.model.events import MIN_TIMESTAMP

# These bound the cost of rewinding a bot.
_MAX_SCANNED_INTERACTIONS = 1024
_MAX_SCANNED_OVERFLOW_SLOTS = 2**14
_ITEM_DTYPE = np.dtype(
    [
        ("time", "i8"),  # of the user's last interaction with the item that is visible to the list, or MIN_TIMESTAMP
        ("previous_time", "i8"),  # the row's timestamp before the oldest scanned interaction
        ("item", "i4"),
        ("is_undone", "?"),
    ]
)


class RewindBuffers(NamedTuple):
    """Scratch space for rewinding one list. `items` and `slot_by_item` form a sparse set, which needs no clearing."""

    items: Array
    slot_by_item: Array  # An element is valid only if `items` has that item in that slot.
    profile: Array  # the rewound profile, newest first
    profile_times: Array  # the timestamp of each item in `profile`
    working_profile: Array  # the profile while it is transformed from the current one into the rewound one


def create_rewind_buffers(item_limit: int, max_profile_size: int) -> RewindBuffers:
    profile_capacity = min(max_profile_size, item_limit) + 1
    return RewindBuffers(
        items=np.zeros(_MAX_SCANNED_INTERACTIONS, _ITEM_DTYPE),
        slot_by_item=np.zeros(item_limit, np.int32),
        profile=np.empty(profile_capacity, np.int32),
        profile_times=np.empty(profile_capacity, np.int64),
        working_profile=np.empty(profile_capacity, np.int32),
    )


@inline_helper
def _find_item_slot(buffers: RewindBuffers, item_count: int, item: int) -> int:
    """Returns the index of `item` in `buffers.items[:item_count]`, or −1."""
    slot = buffers.slot_by_item[item]
    return int(slot) if slot < item_count and buffers.items[slot]["item"] == item else -1


@inline_helper
def get_rewound_time(buffers: RewindBuffers, undone_count: int, item: int, current_time: int) -> int:
    """Returns the timestamp of the row of `item` as the list sees it. `current_time` is the stored timestamp."""
    slot = _find_item_slot(buffers, undone_count, item)
    return int(current_time if slot < 0 else buffers.items[slot]["time"])


@kernel_helper
def find_undone_items(
    seen: SeenSets, interactions: Chains, end: int, list_record: Record, first_skewed_index: int, user: int,
    buffers: RewindBuffers,
) -> int:  # fmt: skip
    """Stores the items whose rows differ for the list at the front of `buffers.items`, and returns their count.

    Only the records of `interactions` before index `end` have been applied. `first_skewed_index` is the list's
    result from `find_skewed_interactions`.
    """
    disable_inlining()
    user_key, request_key = list_record["key"][BY_USER], list_record["key"][BY_REQUEST]
    list_time = list_record["time"]
    item_count = scanned_count = 0
    index = get_chain_head(interactions, BY_USER, user_key)
    while index >= interactions.first_index and scanned_count < _MAX_SCANNED_INTERACTIONS:
        record = interactions.records[index]
        # An earlier record that arrived in order has no later one before it, except for references to the list.
        if (
            record["time"] < list_time
            and record["delay"] == 0
            and (first_skewed_index == 0 or index < first_skewed_index)
        ):
            break
        scanned_count += index < end
        if index < end and record["key"][BY_USER] == user_key:
            slot = _find_item_slot(buffers, item_count, record["item"])
            if slot < 0:
                slot = buffers.slot_by_item[record["item"]] = item_count
                item_count += 1
                buffers.items[slot]["item"] = record["item"]
                buffers.items[slot]["time"] = MIN_TIMESTAMP
                buffers.items[slot]["is_undone"] = False
            state = buffers.items[slot]
            state["previous_time"] = record["previous"]
            if record["time"] >= list_time or (request_key != 0 and references_list(record, request_key, list_time)):
                state["is_undone"] = True
            else:
                state["time"] = max(state["time"], record["time"])
        index = get_older_index(interactions, BY_USER, index)

    undone_count = 0
    history_start = seen.header[0]["now"] - seen.header[0]["history_ms"]
    for slot in range(item_count):
        state = buffers.items[slot]
        previous_time = state["previous_time"] if state["previous_time"] < list_time else MIN_TIMESTAMP
        rewound_time = max(state["time"], previous_time)
        if state["is_undone"] and rewound_time < get_row_time(seen.profiles, user, state["item"]):
            buffers.slot_by_item[state["item"]] = undone_count
            buffers.items[undone_count]["item"] = state["item"]
            buffers.items[undone_count]["time"] = rewound_time if rewound_time >= history_start else MIN_TIMESTAMP
            undone_count += 1
    return undone_count


@kernel_helper
def _insert_sorted(buffers: RewindBuffers, item_ids: IdStrings, size: int, max_size: int, item: int, time: int) -> int:
    """Inserts `item` into `buffers.profile`, which keeps the newest `max_size` items. Returns the new size."""
    disable_inlining()
    if time == MIN_TIMESTAMP:
        return size
    items, times = buffers.profile, buffers.profile_times
    index = size
    while index and (
        time > times[index - 1] or (time == times[index - 1] and is_id_greater(item_ids, item, items[index - 1]))
    ):
        items[index], times[index] = items[index - 1], times[index - 1]
        index -= 1
    items[index], times[index] = item, time
    return min(size + 1, max_size)


@inline_helper
def _build_rewound_profile(
    seen: SeenSets, item_ids: IdStrings, user: int, undone_count: int, buffers: RewindBuffers
) -> int:
    """Fills in `buffers.profile`, and returns its size."""
    size = 0
    current_size = seen.profiles.users[user]["profile_size"]
    for index in range(min(count_slots(seen.profiles, user), current_size + _MAX_SCANNED_OVERFLOW_SLOTS)):
        slot = current_size - 1 - index if index < current_size else index  # Newest first, so that few items shift.
        item, stamp = get_row(seen.profiles, user, slot)
        time = get_rewound_time(buffers, undone_count, item, decode_time(stamp))
        size = _insert_sorted(buffers, item_ids, size, current_size, item, time)
    return size


@kernel_helper
def _find_index(items: Array, item: int) -> int:
    for index in range(len(items)):
        if items[index] == item:
            return index
    return -1


@kernel_helper
def log_undo_entries(
    seen: SeenSets, log: LogWriter, item_ids: IdStrings, user: int, undone_count: int, buffers: RewindBuffers
) -> int:
    """Logs the changes from the current state to the rewound one. Returns the size of `buffers.profile`."""
    disable_inlining()
    now = seen.header[0]["now"]
    record = seen.profiles.users[user]
    seen_count, recent_count = record["seen_count"], record["recent_count"]
    for slot in range(undone_count):
        item, time = buffers.items[slot]["item"], buffers.items[slot]["time"]
        was_recent = is_recent_time(seen, get_row_time(seen.profiles, user, item))
        entry = append_entry(log, MAINTENANCE_ENTRY, now, user, item)
        if time == MIN_TIMESTAMP:
            seen_count -= 1
            entry["popularity"], entry["users"] = -1, -int(seen_count == 0)
        if was_recent and (time == MIN_TIMESTAMP or not is_recent_time(seen, time)):
            recent_count -= 1
            entry["recent_popularity"], entry["recent_users"] = -1, -int(recent_count == 0)

    rewound_size = _build_rewound_profile(seen, item_ids, user, undone_count, buffers)
    if is_sampled(seen, user):
        current_profile = get_profile(seen.profiles, user)
        working_profile = buffers.working_profile
        working_size = len(current_profile)
        for index in range(working_size):
            working_profile[index] = current_profile[index]
        for slot in range(undone_count):  # Remove the items that are not in the rewound profile.
            item = buffers.items[slot]["item"]
            index = _find_index(working_profile[:working_size], item)
            if index >= 0 and _find_index(buffers.profile[:rewound_size], item) < 0:
                append_entry(log, MAINTENANCE_ENTRY, now, user, item)["in_profile"] = -1
                attach_profile(log, working_profile[:working_size])
                working_size -= 1
                working_profile[index] = working_profile[working_size]
        for item in buffers.profile[: rewound_size if working_size < rewound_size else 0]:  # Restore evicted items.
            if _find_index(working_profile[:working_size], item) < 0:
                working_profile[working_size] = item
                working_size += 1
                append_entry(log, MAINTENANCE_ENTRY, now, user, item)["in_profile"] = 1
                attach_profile(log, working_profile[:working_size])
    return rewound_size


@kernel_helper
def log_redo_entries(log: LogWriter, start: int, end: int) -> None:
    """Logs the inverse of the entries from `start` to `end`, in reverse order."""
    disable_inlining()
    for index in range(end - 1, start - 1, -1):
        undo = log.entries[index]
        redo = append_entry(log, MAINTENANCE_ENTRY, undo["time"], undo["user"], undo["item"])
        redo["popularity"], redo["recent_popularity"] = -undo["popularity"], -undo["recent_popularity"]
        redo["users"], redo["recent_users"] = -undo["users"], -undo["recent_users"]
        redo["in_profile"] = -undo["in_profile"]
        profile_start = log.entries[index - 1]["profile_end"] if index else 0
        attach_profile(log, log.profiles[profile_start : undo["profile_end"]])
