"""The change log as the workers of a fleet send it to each other. It says nothing of users or lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from streamer.columnar.columns import Array, Record, compute_offsets
from streamer.columnar.intrinsics import to_unsigned
from streamer.columnar.jit import inline_helper, kernel
from streamer.engine.stores.changelog import (
    LIST_ENTRY,
    MAINTENANCE_ENTRY,
    ChangeLog,
    LogWriter,
    append_entry,
    attach_profile,
    create_log_writer,
    drain_log,
    get_entry_profile,
)

_FIELDS = [("time", "i8"), ("item", "i4"), ("profile_length", "i4"), ("kind", "i1"), ("in_profile", "i1")]
_FIELDS += [(name, "i1") for name in ("popularity", "recent_popularity", "users", "recent_users")]
_SHARED_ENTRY = np.dtype(_FIELDS)


@dataclass(frozen=True)
class SharedLog:
    content: Array  # the bytes of the entries
    profiles: Array

    @classmethod
    def of(cls, log: ChangeLog, with_lists: bool) -> Self:
        """Makes a copy, without the users."""
        entries, profiles = np.empty(len(log.entries), _SHARED_ENTRY), np.empty_like(log.profiles)
        count, items = _copy_entries(log, with_lists, entries, profiles)
        return cls(entries[:count].view(np.uint8), profiles[:items])

    @classmethod
    def concat(cls, logs: Sequence[Self]) -> Self:
        return cls(np.concatenate([log.content for log in logs]), np.concatenate([log.profiles for log in logs]))

    @property
    def entries(self) -> Array:
        return self.content.view(_SHARED_ENTRY)


def interleaved(logs: Sequence[SharedLog], numbers: Sequence[Array]) -> ChangeLog:
    """Merges the logs that several user stores wrote for one step. Each keeps its own order.

    `numbers` has this engine's number at the index of each item's number in that log. It is empty for its own log.
    """
    whole, ends = SharedLog.concat(logs), compute_offsets(np.array([len(log.entries) for log in logs]))
    entries, starts = whole.entries, compute_offsets(whole.entries["profile_length"])
    keys, writer = np.empty(len(entries), np.int64), create_log_writer(len(entries), len(whole.profiles))
    for (start, end), own in zip(pairwise(ends), numbers, strict=True):
        _find_keys(entries[start:end], keys[start:end])
        if len(own):
            _renumber(entries[start:end], whole.profiles[starts[start] : starts[end]], own)
    _write_in_order(np.argsort(keys, kind="stable"), entries, starts, whole.profiles, writer)
    return drain_log(writer)


@inline_helper
def _copy_changes(source: Record, target: Record) -> None:
    target["popularity"], target["recent_popularity"] = source["popularity"], source["recent_popularity"]
    target["users"], target["recent_users"] = source["users"], source["recent_users"]
    target["in_profile"] = source["in_profile"]


@kernel
def _copy_entries(log: ChangeLog, with_lists: bool, entries: Array, profiles: Array) -> tuple[int, int]:
    """Returns how many entries and items of profiles it has copied."""
    count = items = 0
    for index in range(len(log.entries)):
        entry, copy, profile = log.entries[index], entries[to_unsigned(count)], get_entry_profile(log, index)
        if with_lists or entry["kind"] != LIST_ENTRY:
            copy["time"], copy["item"], copy["kind"] = entry["time"], entry["item"], entry["kind"]
            copy["profile_length"], count = len(profile), count + 1
            _copy_changes(entry, copy)
            for item in profile:
                profiles[to_unsigned(items)], items = item, items + 1
    return count, items


@kernel
def _find_keys(entries: Array, keys: Array) -> None:
    """Within a millisecond, lists come first, then interactions, and then expiries and erasures."""
    for index in range(len(entries) - 1, -1, -1):
        entry = entries[index]
        key = 4 * entry["time"] + (entry["kind"] != LIST_ENTRY) + (entry["kind"] == MAINTENANCE_ENTRY)
        # An entry that prepares for the next one, such as the removal from a full profile, goes with that one.
        keys[index] = min(key, keys[index + 1]) if index + 1 < len(keys) else key


@kernel
def _renumber(entries: Array, profiles: Array, numbers: Array) -> None:
    for index in range(len(entries)):
        entries[index]["item"] = numbers[to_unsigned(entries[index]["item"])]
    for index in range(len(profiles)):
        profiles[index] = numbers[to_unsigned(profiles[index])]


@kernel
def _write_in_order(order: Array, entries: Array, starts: Array, profiles: Array, log: LogWriter) -> None:
    for index in order:
        entry = entries[to_unsigned(index)]
        _copy_changes(entry, append_entry(log, entry["kind"], entry["time"], 0, entry["item"]))
        attach_profile(log, profiles[starts[index] : starts[index + 1]])
