"""An append-only log of recent records, with hash indexes that list a user's or a request id's records, newest first.

Layout: each of the two indexes uses separate chaining. `bucket_heads` has the index of each bucket's newest record, and
a record's `earlier` field has the distance back to the next record in each of its two chains.

Invariants:

- Records are appended at the end and evicted from the front, so the live records are one contiguous slice.
- A chain ends at the first evicted record, so nothing is ever unlinked.
- All keys of a bucket share one chain, so a traversal must compare each record's key. Key 0 is in no chain.
- A checkpoint shares the records until it is written. The log copies them only to modify one before then.
"""

import weakref
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.hashing import hash_integer
from streamer.columnar.intrinsics import prefetch
from streamer.columnar.jit import inline_helper, kernel
from streamer.engine.memory.arena import prefault_pages, reserve_array

# The top byte of a pseudonym. No fingerprint has it.
PSEUDONYM_TAG = 0x7F
_PREFETCH_DISTANCE = 16
_PREFAULT_BYTES = 2**22
_INITIAL_BUCKET_COUNT = 64
_MAX_LOAD_FACTOR = 1.25
_MIN_GARBAGE_COUNT = 256  # Fewer evicted records than this are not worth a compaction.


class Chains(NamedTuple):
    records: Array
    bucket_heads: Array  # [BY_USER or BY_REQUEST, bucket]
    first_index: int  # The records before this index are evicted. It is at least 1, so index 0 means no record.


def make_record_dtype(*fields: tuple[str, str]) -> np.dtype[np.void]:
    """Returns the dtype of a record with these extra `fields`. The field names are keys in snapshots."""
    return np.dtype([("time", "i8"), ("key", "i8", 2), ("earlier", "i4", 2), *fields])


def make_pseudonym(user_hash: int, time: int) -> int:
    """Returns a key to replace an erased user's key. It maps to the same bucket, but does not contain the user id."""
    return PSEUDONYM_TAG << 56 | (time & 0xFFFFFF) << 32 | user_hash


@inline_helper
def _compute_bucket(chains: Chains, key: int) -> int:
    return int((key if key >> 56 == PSEUDONYM_TAG else hash_integer(key)) & (chains.bucket_heads.shape[1] - 1))


@inline_helper
def get_chain_head(chains: Chains, chain: int, key: int) -> int:
    """Returns the index of the newest record in the bucket of `key`. An index below `first_index` ends the chain."""
    return int(chains.bucket_heads[chain, _compute_bucket(chains, key)]) if key else 0


@inline_helper
def get_older_index(chains: Chains, chain: int, index: int) -> int:
    """Returns the index of the next older record in the bucket of the record at `index`."""
    return int(index - chains.records[index]["earlier"][chain])


@inline_helper
def prefetch_bucket(chains: Chains, chain: int, key: int) -> None:
    prefetch(chains.bucket_heads, chain * chains.bucket_heads.shape[1] + _compute_bucket(chains, key))


@inline_helper
def link_record(chains: Chains, index: int) -> None:
    """Makes the record at `index` the head of both of its chains."""
    record = chains.records[index]
    for chain in range(2):
        if record["key"][chain]:
            bucket = _compute_bucket(chains, record["key"][chain])
            record["earlier"][chain] = index - chains.bucket_heads[chain, bucket]
            chains.bucket_heads[chain, bucket] = index


@inline_helper
def link_range(chains: Chains, start: int, end: int) -> None:
    for index in range(start, end):
        for chain in range(2 * (index + _PREFETCH_DISTANCE < end)):
            prefetch_bucket(chains, chain, chains.records[index + _PREFETCH_DISTANCE]["key"][chain])
        link_record(chains, index)


class ChainedLog:
    def __init__(self, dtype: np.dtype[Any], address_space_bytes: int) -> None:
        """Reserves `address_space_bytes`, so that the log can grow without a copy. It reserves more if it must."""
        self.chains = Chains(
            reserve_array(dtype, address_space_bytes), np.zeros((2, _INITIAL_BUCKET_COUNT), np.int32), 1
        )
        self.end_index = 1
        self._address_space_bytes = address_space_bytes
        # The views of the records that unwritten checkpoints hold, by id().
        self._shared_views: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def __len__(self) -> int:
        return self.end_index - self.chains.first_index

    @property
    def records(self) -> Array:
        """A view of the live records."""
        return self.chains.records[self.chains.first_index : self.end_index]

    def reserve_records(self, count: int) -> None:
        """Ensures capacity for `count` more records. May change the indices of the existing records."""
        has_excess_garbage = self.chains.first_index > len(self) // 2 + _MIN_GARBAGE_COUNT
        if has_excess_garbage or self.end_index + count > len(self.chains.records):
            self._compact_records(count)
        if len(self) + count > _MAX_LOAD_FACTOR * self.chains.bucket_heads.shape[1]:
            bucket_count = 1 << int((len(self) + count) / _MAX_LOAD_FACTOR).bit_length()
            self.chains = Chains(self.chains.records, np.zeros((2, bucket_count), np.int32), self.chains.first_index)
            _link_records(self.chains, self.chains.first_index, self.end_index)

    def prefault(self) -> None:
        records = self.chains.records
        prefault_pages(records, self.end_index * records.itemsize, _PREFAULT_BYTES)

    def extend(self, columns: dict[str, Array]) -> None:
        count = len(columns["time"])
        self.reserve_records(count)
        for name, values in columns.items():
            self.chains.records[name][self.end_index : self.end_index + count] = values
        _link_records(self.chains, self.end_index, self.end_index + count)
        self.end_index += count

    def evict_oldest(self, count: int) -> None:
        """Evicts the oldest `count` records."""
        self.chains = Chains(self.chains.records, self.chains.bucket_heads, self.chains.first_index + count)

    def unshare_records(self) -> None:
        """Copies the records if a checkpoint shares them, which may change their indices.

        Call it before modifying records that an earlier step appended.
        """
        if self._shared_views:
            self._compact_records(0)

    def create_checkpoint(self, count: int) -> dict[str, Any]:
        """Returns the columns of the oldest `count` records, for `extend`. Each is copied only when it is written."""
        view = self.records[:count]
        self._shared_views[id(view)] = view
        return {name: partial(_copy_column, view, name) for name in view.dtype.names or () if name != "earlier"}

    def _compact_records(self, spare_capacity: int) -> None:
        """Moves the live records to index 1, in a new array if the current one is shared or too small."""
        records, bucket_heads, first_index = self.chains
        live_bytes = self.records.view(np.uint8)
        required_length = 1 + len(self) + spare_capacity
        if self._shared_views or 2 * required_length > len(records):
            records = reserve_array(
                records.dtype, max(self._address_space_bytes, 3 * required_length * records.itemsize)
            )
            self._shared_views.clear()
        records[1:required_length].view(np.uint8)[: len(live_bytes)] = live_bytes
        shift = first_index - 1
        np.subtract(bucket_heads, shift, out=bucket_heads)
        np.maximum(bucket_heads, 0, out=bucket_heads)
        self.chains = Chains(records, bucket_heads, 1)
        self.end_index -= shift


def _copy_column(records: Array, name: str) -> Array:
    return records[name].copy()


@kernel
def _link_records(chains: Chains, start: int, end: int) -> None:
    """The entry point of `link_range` for Python callers."""
    link_range(chains, start, end)
