"""The pair store: counts how often two items share a profile, and computes each list's co-occurrence distances.

Invariants:

- The pairs are split into shards with no shared mutable state, so the shards can apply the change log in parallel.
- All shards stop at the same entry, because their sum buffers have the same capacity. Between rounds, the buffers are
  all zeros.
- The store has no checkpoint, because the user store can log all profiles again.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.intrinsics import to_unsigned
from streamer.columnar.jit import kernel
from streamer.engine.encoding import EncodedLists
from streamer.engine.memory.arena import get_allocated_bytes, get_high_water_bytes, prefault_pages
from streamer.engine.stores.changelog import LIST_ENTRY, ChangeLog, get_entry_profile
from streamer.engine.stores.items.pair_counts import (
    SUMS_DTYPE,
    WEIGHTS_DTYPE,
    apply_log,
    compute_fixed_point_scale,
    create_shard,
    ensure_shard_capacity,
)

# The shards synchronize after this many listed items, so that their sums can be merged.
LISTED_ITEMS_PER_ROUND = 2**16
# A log with fewer profile items and listed items is not worth dispatching to other threads.
_MIN_PARALLEL_ITEM_COUNT = 2**12
_ENTRIES_PER_STRIPE = 512
_PREFAULT_BYTES = 2**23

type ThreadMap = Callable[[Callable[[int], Any], Iterable[int]], Iterable[Any]]


class ParallelMap(NamedTuple):
    """`map` works like the built-in function, and may run up to `thread_count` calls in parallel."""

    map: ThreadMap = map
    thread_count: int = 1


class PairFacts(NamedTuple):
    """The field names are the column names that metrics read."""

    # One value for each listed item, or NaN if the profile is empty:
    distance_min: Array
    distance_mean: Array
    unexpectedness: Array
    unexpectedness_mean: Array
    # One value for each list:
    inner_cosines: Array  # the sum of the cosines of all item pairs in the list

    @classmethod
    def allocate_columns(cls, lists: EncodedLists) -> PairFacts:
        """Allocates each column separately, so that an open list that retains one does not keep the others alive."""
        return cls(*(np.empty(length) for length in [len(lists.items)] * 4 + [len(lists.time)]))


class PairStore:
    def __init__(self, address_space_bytes: int, thread_count: int) -> None:
        """The shard count is the greatest power of two that does not exceed `thread_count`."""
        shard_bits = thread_count.bit_length() - 1
        shard_count = 1 << shard_bits
        shard_bytes = address_space_bytes >> shard_bits
        self._shards = [create_shard(shard_index, shard_bits, shard_bytes) for shard_index in range(shard_count)]
        self._sums = np.zeros((shard_count, LISTED_ITEMS_PER_ROUND), SUMS_DTYPE)
        self._weights = np.zeros(0, WEIGHTS_DTYPE)

    def __len__(self) -> int:
        """Returns the number of pairs of two different items."""
        key_count = sum(int(shard.tables.headers["key_count"].sum()) for shard in self._shards)
        return key_count - int(np.count_nonzero(self._shards[0].item_counts))

    @property
    def nbytes(self) -> int:
        return sum(get_allocated_bytes(shard.tables.excess.arena) for shard in self._shards)

    @property
    def used_address_space_bytes(self) -> int:
        """The address space that would be in use if every shard were as large as the largest."""
        return len(self._shards) * max(get_allocated_bytes(shard.tables.excess.arena) for shard in self._shards)

    def apply_log(
        self, log: ChangeLog, lists: EncodedLists, facts: PairFacts, item_limit: int, thread_map: ThreadMap
    ) -> None:
        """Applies `log`, and fills in `facts` for the lists in it. Every item code is below `item_limit`."""
        self._ensure_capacity(log, lists, item_limit)
        is_parallel = len(log.profiles) + len(lists.items) >= _MIN_PARALLEL_ITEM_COUNT
        map_shards = thread_map if is_parallel else map
        shard_indices = range(len(self._shards))
        start = 0
        while start < len(log.entries):
            (end,) = set(map_shards(partial(self._apply_to_shard, log, start, lists), shard_indices))
            if len(lists.time):
                list(map_shards(partial(_merge_shard_sums, self._sums, log, start, end, lists, facts), shard_indices))
            start = end

    def prefault(self) -> None:
        for shard in self._shards:
            arena = shard.tables.excess.arena
            prefault_pages(arena.words, get_high_water_bytes(arena), _PREFAULT_BYTES // len(self._shards))

    def _apply_to_shard(self, log: ChangeLog, start: int, lists: EncodedLists, shard_index: int) -> int:
        return apply_log(self._shards[shard_index], self._weights, log, start, lists, self._sums[shard_index])

    def _ensure_capacity(self, log: ChangeLog, lists: EncodedLists, item_limit: int) -> None:
        max_profile_count = self._shards[0].header[0]["profile_count"] + len(log.entries)
        if len(self._weights) <= max_profile_count:
            counts = np.arange(max_profile_count * 5 // 4 + 1).clip(1)
            self._weights = np.empty(len(counts), WEIGHTS_DTYPE)
            self._weights["inverse_sqrt"] = 1 / np.sqrt(counts)
            self._weights["log"] = np.log(counts)
        max_list_length = int(np.diff(lists.offsets).max(initial=0))
        max_profile_size = int(np.diff(log.entries["profile_end"], prepend=0).max(initial=0))
        max_run_length = max(max_profile_size, max_list_length)
        self._shards = [ensure_shard_capacity(shard, item_limit, max_run_length) for shard in self._shards]
        if max_list_length > self._sums.shape[1]:
            self._sums = np.zeros((len(self._shards), max_list_length), SUMS_DTYPE)


@kernel
def _merge_shard_sums(
    sums: Array, log: ChangeLog, start: int, end: int, lists: EncodedLists, facts: PairFacts, thread_index: int
) -> None:
    """Converts the shards' `sums` to `facts`, and zeroes them. Stripes of the log go to the threads round-robin."""
    sums_start = 0
    for entry_index in range(start, end):
        if log.entries[entry_index]["kind"] != LIST_ENTRY:
            continue
        row = log.entries[entry_index]["item"]
        profile_size = len(get_entry_profile(log, entry_index))
        list_start = lists.offsets[row]
        list_length = lists.offsets[row + 1] - lists.offsets[row]
        if entry_index // _ENTRIES_PER_STRIPE & len(sums) - 1 == thread_index:
            inverse_scale = 1 / compute_fixed_point_scale(profile_size + list_length)
            one_or_nan = 1.0 if profile_size else np.nan
            list_cosine_sum = 0.0
            for rank in range(list_length):
                cosine_sum = max_cosine = affinity_sum = max_affinity = inner_cosine_sum = 0
                for shard_index in range(len(sums)):
                    shard_sums = sums[shard_index, to_unsigned(sums_start + rank)]
                    cosine_sum += shard_sums["cosine_sum"]
                    max_cosine = max(max_cosine, shard_sums["max_cosine"])
                    affinity_sum += shard_sums["affinity_sum"]
                    max_affinity = max(max_affinity, shard_sums["max_affinity"])
                    inner_cosine_sum += shard_sums["inner_cosine_sum"]
                    shard_sums["cosine_sum"] = shard_sums["max_cosine"] = 0
                    shard_sums["affinity_sum"] = shard_sums["max_affinity"] = shard_sums["inner_cosine_sum"] = 0
                index = to_unsigned(list_start + rank)
                facts.distance_min[index] = one_or_nan - min(max_cosine * inverse_scale, 1.0)
                facts.distance_mean[index] = one_or_nan - min(cosine_sum * inverse_scale / profile_size, 1.0)
                facts.unexpectedness[index] = one_or_nan - max_affinity * inverse_scale / 2
                facts.unexpectedness_mean[index] = one_or_nan - affinity_sum * inverse_scale / (2 * profile_size)
                list_cosine_sum += inner_cosine_sum * inverse_scale
            facts.inner_cosines[row] = list_cosine_sum
        sums_start += list_length
