"""The storage of each user's rows. The user's most recent items are the *profile*, and the rest are the *overflow*.

Invariants:

- A *row* is an item and a *stamp*, which packs the row's timestamp and its IS_RECENT flag. A stamp is never 0.
- A user's rows are exactly seen(u), the distinct items that the user interacted with during the history.
- Overflow rows are older than all profile rows. So they expire first, and re-enter the profile only through a new
  interaction.

Layout: a profile is one entry block in the arena, ordered from oldest to newest. The overflow is a hash table from item
to stamp. A user's *slots* number the profile's rows and then the overflow table's slots, some of which are empty.
"""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.intrinsics import (
    compute_lane_bitmask,
    count_trailing_zeros,
    disable_inlining,
    load_lanes,
    prefetch,
    to_unsigned,
)
from streamer.columnar.jit import inline_helper, kernel_helper, slice_helper
from streamer.engine.memory.arena import WORDS_PER_LINE, allocate_block, free_block
from streamer.engine.memory.entry_blocks import get_block_capacity, get_entry_value, move_entries, set_entry
from streamer.engine.memory.hash_table import HashTables, get_block, get_value
from streamer.model.events import MIN_TIMESTAMP

USER_DTYPE = np.dtype(
    [
        ("block", "i4"),  # the first line of the profile's block, or 0
        ("order", "i4"),  # that block's size class
        ("profile_size", "i4"),
        ("seen_count", "i4"),  # the rows in the profile and the overflow
        ("recent_count", "i4"),  # the rows with IS_RECENT
        ("sample_hash", "u4"),  # determines whether the user is in the pair sample
    ]
)
IS_RECENT = 1  # a bit of the stamp
# With this epoch, a stamp can hold any timestamp from the year 1413 to the year 3642.
_STAMP_EPOCH_MS = -(2**44)
_PREFETCH_LINE_COUNT = 8


class Profiles(NamedTuple):
    users: Array  # USER_DTYPE, by user code
    overflow: HashTables  # Its arena holds the profiles too.


@inline_helper
def encode_stamp(time: int, is_recent: bool) -> int:
    return 2 * (time - _STAMP_EPOCH_MS) + is_recent


@inline_helper
def decode_time(stamp: int) -> int:
    """Returns the timestamp in `stamp`, or MIN_TIMESTAMP if `stamp` is 0."""
    return (stamp >> 1) + _STAMP_EPOCH_MS if stamp else MIN_TIMESTAMP


@slice_helper
def get_profile(profiles: Profiles, user: int) -> Array:
    """Returns a view of the items in the profile of `user`, oldest first."""
    start = profiles.users[user]["block"] * WORDS_PER_LINE
    return profiles.overflow.arena.words[start : start + profiles.users[user]["profile_size"]]


@inline_helper
def count_slots(profiles: Profiles, user: int) -> int:
    header = profiles.overflow.headers[user]
    return int(profiles.users[user]["profile_size"] + (get_block_capacity(header["order"]) if header["block"] else 0))


@inline_helper
def get_row(profiles: Profiles, user: int, slot: int) -> tuple[int, int]:
    """Returns the item and the stamp in `slot`. Both are 0 if the slot is empty."""
    words = profiles.overflow.arena.words
    profile_size = profiles.users[user]["profile_size"]
    block = get_block(profiles.users, user)
    if slot >= profile_size:
        slot -= profile_size
        block = get_block(profiles.overflow.headers, user)
    return words[block[0] * WORDS_PER_LINE + slot], get_entry_value(words, block, slot)


@inline_helper
def prefetch_profile(profiles: Profiles, user: int) -> None:
    """May prefetch a cache line repeatedly, which is cheaper than a loop with a variable trip count."""
    record = profiles.users[to_unsigned(user)]
    for line in range(_PREFETCH_LINE_COUNT):
        prefetch(
            profiles.overflow.arena.words, (record["block"] + (line & (1 << record["order"]) - 1)) * WORDS_PER_LINE
        )
    prefetch(profiles.overflow.headers, user * (record["seen_count"] > record["profile_size"]))


@inline_helper
def find_row(profiles: Profiles, user: int, item: int) -> tuple[int, int]:
    """Returns the index of `item` in the profile, or −1, and its stamp, or 0 if `user` has not seen it."""
    record = profiles.users[to_unsigned(user)]
    words = profiles.overflow.arena.words
    for start in range(0, record["profile_size"], WORDS_PER_LINE):
        matches = compute_lane_bitmask(load_lanes(words, record["block"] * WORDS_PER_LINE + start) == item)
        index = start + count_trailing_zeros(matches | 1 << WORDS_PER_LINE)
        if index < min(start + WORDS_PER_LINE, record["profile_size"]):
            return index, get_entry_value(words, get_block(profiles.users, user), index)
    return -1, get_value(profiles.overflow, user, item) if record["seen_count"] > record["profile_size"] else 0


@inline_helper
def get_row_time(profiles: Profiles, user: int, item: int) -> int:
    """Returns the timestamp of the row of `user` and `item`, or MIN_TIMESTAMP if there is none."""
    return decode_time(find_row(profiles, user, item)[1])


@kernel_helper
def _resize_profile(profiles: Profiles, user: int, order: int) -> None:
    """Moves the profile to a new block of size class `order`. If `order` is −1, only frees the old block."""
    disable_inlining()
    record = profiles.users[user]
    arena = profiles.overflow.arena
    old_block = get_block(profiles.users, user)
    record["block"] = allocate_block(arena, order) if order >= 0 else 0
    record["order"] = max(order, 0)
    if old_block[0]:
        move_entries(arena.words, old_block, 0, get_block(profiles.users, user), 0, record["profile_size"])
        free_block(arena, old_block[0], old_block[1])


@inline_helper
def insert_profile_row(profiles: Profiles, user: int, index: int, item: int, stamp: int) -> None:
    record = profiles.users[user]
    words = profiles.overflow.arena.words
    if record["block"] == 0 or record["profile_size"] == get_block_capacity(record["order"]):
        _resize_profile(profiles, user, record["order"] + (record["block"] != 0))
    block = get_block(profiles.users, user)
    if index < record["profile_size"]:
        move_entries(words, block, index, block, index + 1, record["profile_size"] - index)
    set_entry(words, block, index, item, stamp)
    record["profile_size"] += 1


@inline_helper
def remove_profile_row(profiles: Profiles, user: int, index: int) -> None:
    """Removes the row at `index`, and halves the block if it is now under about a third full."""
    record = profiles.users[user]
    block = get_block(profiles.users, user)
    record["profile_size"] -= 1
    move_entries(profiles.overflow.arena.words, block, index + 1, block, index, record["profile_size"] - index)
    if 3 * record["profile_size"] < get_block_capacity(block[1]) - 3:
        _resize_profile(profiles, user, block[1] - 1 if record["profile_size"] else -1)
