"""The change log: the one-way stream from the user store to the item stores, and their only source of user state.

Invariants:

- Entries are in event-time order, and an item store applies them sequentially.
- A recommendation list is an entry too. When an item store reaches that entry, its state is the state that the list
  must be scored against.
- An entry that adds an item to a profile, or removes one, has a copy of that profile attached. So does a list entry.
- A late list is preceded by entries that undo its user's later interactions, and followed by entries that redo them.
- A long log is emitted in chunks, so its memory is bounded however many rows expire at once.

Layout: `entries` is an array of ENTRY_DTYPE. The attached profiles are concatenated in `profiles`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, RaggedArray, Record
from streamer.columnar.intrinsics import LANE_COUNT, load_lanes_masked, prefetch, store_lanes, to_unsigned
from streamer.columnar.jit import inline_helper, kernel, slice_helper

# Entry kinds. An interaction's entry has the interaction's kind: IRRELEVANT (0) or RELEVANT (1).
MAINTENANCE_ENTRY = 2  # any other change: an expiry, an erasure, or an eviction from a full profile
LIST_ENTRY = 3

_PREFETCH_DISTANCE = 16
# The capacity of each chunk of `build_profile_logs`.
_CHUNK_ENTRY_COUNT = 2**16
_CHUNK_PROFILE_ITEM_COUNT = 2**20

# The fields from `popularity` to `in_profile` are deltas: −1, 0 or 1.
ENTRY_DTYPE = np.dtype(
    [
        ("time", "i8"),
        ("user", "i4"),
        ("item", "i4"),  # in a list entry, the list's row in the step
        ("profile_end", "i8"),  # The attached profile is profiles[previous entry's profile_end : profile_end].
        ("kind", "i1"),
        ("popularity", "i1"),  # delta of the number of users who have seen the item
        ("recent_popularity", "i1"),
        ("users", "i1"),  # delta of the number of users who have seen any item
        ("recent_users", "i1"),
        ("in_profile", "i1"),  # 1 if the item enters the profile, −1 if it leaves; 0 outside the pair sample
    ],
    align=True,
)
_LENGTHS_DTYPE = np.dtype([("entries", "i8"), ("profile_items", "i8")])


class ChangeLog(NamedTuple):
    entries: Array
    profiles: Array


class LogWriter(NamedTuple):
    """Fixed-capacity buffers for one chunk of the change log."""

    entries: Array
    profiles: Array  # has LANE_COUNT elements beyond its capacity, because `attach_profile` stores full vectors
    lengths: Array  # one record: the used length of each buffer


def create_log_writer(entry_capacity: int, profile_item_capacity: int) -> LogWriter:
    profiles = np.empty(profile_item_capacity + LANE_COUNT, np.int32)
    return LogWriter(np.empty(entry_capacity, ENTRY_DTYPE), profiles, np.zeros(1, _LENGTHS_DTYPE))


def drain_log(writer: LogWriter) -> ChangeLog:
    """Returns a view of the written entries and resets `writer`. The view is valid until the next write."""
    entry_count, profile_item_count = writer.lengths[0].item()
    writer.lengths[0] = 0, 0
    return ChangeLog(writer.entries[:entry_count], writer.profiles[:profile_item_count])


@inline_helper
def has_log_capacity(writer: LogWriter, entry_count: int, profile_item_count: int) -> bool:
    lengths = writer.lengths[0]
    has_entry_capacity = lengths["entries"] + entry_count <= len(writer.entries)
    profile_item_capacity = len(writer.profiles) - LANE_COUNT
    return bool(has_entry_capacity and lengths["profile_items"] + profile_item_count <= profile_item_capacity)


@inline_helper
def append_entry(writer: LogWriter, kind: int, time: int, user: int, item: int) -> Record:
    """Appends an entry whose deltas are all 0, and returns it for the caller to set them."""
    lengths = writer.lengths[0]
    entry = writer.entries[to_unsigned(lengths["entries"])]
    prefetch(writer.entries, lengths["entries"] + _PREFETCH_DISTANCE)
    lengths["entries"] += 1
    entry["kind"], entry["time"], entry["user"], entry["item"] = kind, time, user, item
    entry["popularity"] = entry["recent_popularity"] = entry["users"] = entry["recent_users"] = entry["in_profile"] = 0
    entry["profile_end"] = lengths["profile_items"]
    return entry


@inline_helper
def attach_profile(writer: LogWriter, profile: Array) -> None:
    """Attaches a copy of `profile` to the last entry."""
    lengths = writer.lengths[0]
    prefetch(writer.profiles, lengths["profile_items"] + _PREFETCH_DISTANCE * LANE_COUNT)
    for index in range(0, len(profile), LANE_COUNT):
        store_lanes(writer.profiles, lengths["profile_items"] + index, load_lanes_masked(profile, index))
    lengths["profile_items"] += len(profile)
    writer.entries[lengths["entries"] - 1]["profile_end"] = lengths["profile_items"]


@slice_helper
def get_entry_profile(log: ChangeLog, entry_index: int) -> Array:
    start = log.entries[entry_index - 1]["profile_end"] if entry_index else 0
    return log.profiles[start : log.entries[entry_index]["profile_end"]]


def build_profile_logs(profiles: RaggedArray[Array]) -> Iterator[ChangeLog]:
    """Yields the chunks of a log that builds `profiles` item by item. Each is valid until the next is requested."""
    if not len(profiles.values):
        return
    writer = create_log_writer(_CHUNK_ENTRY_COUNT, max(_CHUNK_PROFILE_ITEM_COUNT, profiles.lengths.max()))
    offsets = profiles.offsets.copy()
    items = np.require(profiles.values, np.int32, ["C", "W"])
    logged_count = 0
    while logged_count < len(items):
        first_row = offsets.searchsorted(logged_count, "right") - 1
        logged_count = _log_profile_items(offsets[first_row:], items, logged_count, writer)
        yield drain_log(writer)


@kernel
def _log_profile_items(offsets: Array, items: Array, logged_count: int, writer: LogWriter) -> int:
    """Appends an entry for each of `items[logged_count:]` until `writer` is full. Returns the new `logged_count`."""
    for row in range(len(offsets) - 1):
        while logged_count < offsets[row + 1]:
            if not has_log_capacity(writer, 1, logged_count + 1 - offsets[row]):
                return logged_count
            append_entry(writer, MAINTENANCE_ENTRY, 0, 0, items[logged_count])["in_profile"] = 1
            logged_count += 1
            attach_profile(writer, items[offsets[row] : logged_count])
    return logged_count
