"""Updates each user's seen set and profile, and writes every change to the change log.

Invariants:

- After `expire_rows(seen, log, t)`, the rows are exactly those with t − history_ms ≤ time.
- A row has the IS_RECENT flag if t − recent_ms ≤ time.
- Rows change only through `apply_interaction`, `expire_rows` and `erase_user`. Each returns False if the log is full or
  an expiry queue needs a refill. The caller then resolves that, and repeats the call.
"""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, Record
from streamer.columnar.intrinsics import disable_inlining, prefetch_record, to_signed
from streamer.columnar.jit import inline_helper, kernel_helper
from streamer.engine.memory.entry_blocks import set_entry
from streamer.engine.memory.hash_table import clear_table, get_block, put_value
from streamer.engine.memory.id_table import IdStrings, hash_id, is_id_greater
from streamer.engine.stores.changelog import (
    MAINTENANCE_ENTRY,
    LogWriter,
    append_entry,
    attach_profile,
    has_log_capacity,
)
from streamer.engine.stores.users.expiry_queues import (
    HISTORY_QUEUE,
    RECENT_QUEUE,
    ExpiryQueues,
    peek_entry,
    peek_time,
    peek_user,
    pop_entry,
    push_entry,
)
from streamer.engine.stores.users.profiles import (
    IS_RECENT,
    Profiles,
    count_slots,
    decode_time,
    encode_stamp,
    find_row,
    get_profile,
    get_row,
    insert_profile_row,
    prefetch_profile,
    remove_profile_row,
)

NO_QUEUE = -1
SEEN_HEADER_DTYPE = np.dtype(
    [
        ("now", "i8"),
        ("history_ms", "i8"),
        ("recent_ms", "i8"),  # negative if no row is recent
        ("max_profile_size", "i8"),
        ("sample_threshold", "i8"),  # A user is in the pair sample if their `sample_hash` is below this.
        ("user_count", "i8"),  # the users who have a row
        ("row_count", "i8"),
        ("exhausted_queue", "i8"),  # the expiry queue that needs a refill, or NO_QUEUE
    ]
)
_PREFETCH_DISTANCE = 8


class SeenSets(NamedTuple):
    """The state of the user store, in the form that kernels take."""

    header: Array  # one record
    queues: ExpiryQueues
    profiles: Profiles


@inline_helper
def is_sampled(seen: SeenSets, user: int) -> bool:
    return bool(seen.profiles.users[user]["sample_hash"] < seen.header[0]["sample_threshold"])


@inline_helper
def is_recent_time(seen: SeenSets, time: int) -> bool:
    return bool(time >= seen.header[0]["now"] - seen.header[0]["recent_ms"])


@inline_helper
def _update_recent_count(seen: SeenSets, entry: Record, delta: int) -> None:
    """Adds `delta` to the recent count of the user of `entry`, and records the effects in `entry`."""
    record = seen.profiles.users[entry["user"]]
    entry["recent_popularity"] += delta
    entry["recent_users"] += (record["recent_count"] == 0) - (record["recent_count"] + delta == 0)
    record["recent_count"] += delta


@inline_helper
def _update_seen_count(seen: SeenSets, entry: Record, delta: int) -> None:
    """Adds `delta` to the seen count of the user of `entry`, and records the effects in `entry`."""
    record = seen.profiles.users[entry["user"]]
    entry["popularity"] = delta
    entry["users"] = (record["seen_count"] == 0) - (record["seen_count"] + delta == 0)
    seen.header[0]["user_count"] += entry["users"]
    seen.header[0]["row_count"] += delta
    record["seen_count"] += delta


@kernel_helper
def _log_profile_change(seen: SeenSets, log: LogWriter, user: int, delta: int) -> None:
    """Records that the last entry's item enters (1) or leaves (−1) the profile, which must currently contain it."""
    disable_inlining()
    if is_sampled(seen, user):
        log.entries[log.lengths[0]["entries"] - 1]["in_profile"] = delta
        attach_profile(log, get_profile(seen.profiles, user))


@kernel_helper
def _drop_row(seen: SeenSets, log: LogWriter, user: int, item: int, profile_index: int, stamp: int, time: int) -> None:
    """Logs a row's removal. If `profile_index` is −1, the row is in the overflow and the caller must delete it."""
    disable_inlining()
    entry = append_entry(log, MAINTENANCE_ENTRY, time, user, item)
    if profile_index >= 0:
        _log_profile_change(seen, log, user, -1)
        remove_profile_row(seen.profiles, user, profile_index)
    _update_recent_count(seen, entry, -(stamp & IS_RECENT))
    _update_seen_count(seen, entry, -1)


@inline_helper
def expire_rows(seen: SeenSets, log: LogWriter, time: int) -> bool:
    """Advances the clock to `time`. Clears IS_RECENT flags and drops rows, in the order of their deadlines."""
    header, queues, profiles = seen.header[0], seen.queues, seen.profiles
    while time > header["now"]:
        queue = HISTORY_QUEUE
        row_time, has_entry = peek_time(queues, HISTORY_QUEUE)
        deadline = row_time + header["history_ms"]
        recent_row_time, has_recent_entry = peek_time(queues, RECENT_QUEUE)
        if header["recent_ms"] > 0 and recent_row_time + header["recent_ms"] <= deadline:
            queue = RECENT_QUEUE
            row_time, has_entry = recent_row_time, has_recent_entry
            deadline = recent_row_time + header["recent_ms"]
        if deadline >= time:
            header["now"] = time
            break
        if not has_entry:
            header["exhausted_queue"] = queue
            return False
        prefetch_record(profiles.users, peek_user(queues, queue, 2 * _PREFETCH_DISTANCE))
        prefetch_profile(profiles, peek_user(queues, queue, _PREFETCH_DISTANCE))
        user, item = peek_entry(queues, queue, row_time)
        if not has_log_capacity(log, 1, profiles.users[user]["profile_size"]):
            return False
        pop_entry(queues, queue, row_time)
        profile_index, stamp = find_row(profiles, user, item)
        if decode_time(stamp) != row_time:  # The queue entry is stale.
            continue
        if queue == HISTORY_QUEUE:
            _drop_row(seen, log, user, item, profile_index, stamp, deadline)
        elif stamp & IS_RECENT:
            _update_recent_count(seen, append_entry(log, MAINTENANCE_ENTRY, deadline, user, item), -1)
        new_stamp = 0 if queue == HISTORY_QUEUE else stamp & ~IS_RECENT
        if profile_index < 0:
            put_value(profiles.overflow, user, item, new_stamp)
        elif new_stamp:
            set_entry(profiles.overflow.arena.words, get_block(profiles.users, user), profile_index, item, new_stamp)
    return True


@inline_helper
def _find_insertion_index(profiles: Profiles, item_ids: IdStrings, user: int, item: int, time: int) -> int:
    """Returns the index for `item` in the profile, which is sorted by timestamp and then by item id."""
    index = to_signed(profiles.users[user]["profile_size"])
    while index:
        other_item, stamp = get_row(profiles, user, index - 1)
        if time > decode_time(stamp) or (time == decode_time(stamp) and is_id_greater(item_ids, item, other_item)):
            break
        index -= 1
    return index


@inline_helper
def apply_interaction(
    seen: SeenSets, log: LogWriter, user_ids: IdStrings, item_ids: IdStrings, user: int, kind: int, interaction: Record
) -> bool:
    """Inserts or refreshes a row. `interaction` is a record of the join, and its `previous` field is set here."""
    item, time = interaction["item"], interaction["time"]
    profiles = seen.profiles
    header = seen.header[0]
    record = seen.profiles.users[user]
    if not has_log_capacity(log, 2, 2 * record["profile_size"] + 1):
        return False
    old_index, old_stamp = find_row(profiles, user, item)
    interaction["previous"] = decode_time(old_stamp)
    if time < header["now"] - header["history_ms"]:
        return True
    if time <= decode_time(old_stamp):  # The row is at least as new, so it does not change.
        append_entry(log, kind, time, user, item)
        return True
    if old_index >= 0:
        remove_profile_row(profiles, user, old_index)
    elif old_stamp:
        put_value(profiles.overflow, user, item, 0)
    index = _find_insertion_index(profiles, item_ids, user, item, time)
    if index and record["profile_size"] == header["max_profile_size"]:  # Evict the oldest row to the overflow.
        evicted_item, evicted_stamp = get_row(profiles, user, 0)
        put_value(profiles.overflow, user, evicted_item, evicted_stamp)
        append_entry(log, MAINTENANCE_ENTRY, time, user, evicted_item)
        _log_profile_change(seen, log, user, -1)
        remove_profile_row(profiles, user, 0)
        index -= 1

    entry = append_entry(log, kind, time, user, item)
    stamp = encode_stamp(time, is_recent_time(seen, time))
    if record["seen_count"] == 0:
        record["sample_hash"] = hash_id(user_ids, user)
    _update_seen_count(seen, entry, to_signed(old_stamp == 0))
    _update_recent_count(seen, entry, (stamp & IS_RECENT) - (old_stamp & IS_RECENT))
    push_entry(seen.queues, HISTORY_QUEUE, time, user, item)
    if stamp & IS_RECENT:
        push_entry(seen.queues, RECENT_QUEUE, time, user, item)

    if record["profile_size"] == header["max_profile_size"]:  # The profile is full of newer rows.
        put_value(profiles.overflow, user, item, stamp)
    else:
        insert_profile_row(profiles, user, index, item, stamp)
        if old_index < 0:
            _log_profile_change(seen, log, user, 1)
    return True


@inline_helper
def erase_user(seen: SeenSets, log: LogWriter, user: int, time: int) -> bool:
    record = seen.profiles.users[user]
    if not has_log_capacity(log, record["seen_count"], record["profile_size"] * (record["profile_size"] + 1) // 2):
        return False
    for slot in range(count_slots(seen.profiles, user) - 1, -1, -1):
        item, stamp = get_row(seen.profiles, user, slot)
        if item:
            _drop_row(seen, log, user, item, slot if slot < record["profile_size"] else -1, stamp, time)
    clear_table(seen.profiles.overflow, user)
    return True
