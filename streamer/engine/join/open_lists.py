"""Holds the scored lists until the join settles them, with everything that their feedback metrics will read.

An open list takes about 600 bytes, and is not read until it settles. So when the queue is long, new lists are
compressed losslessly.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from typing import Annotated, NamedTuple, Protocol, Self

import numpy as np

from streamer.columnar.columns import Array, Columns, NamedColumns, RaggedArray, StringArray
from streamer.columnar.serialization import Deferred, SnapshotKey, deserialize, serialize
from streamer.engine.memory.compression import compress_arrays

# Above this number of lists plus listed items, the queue compresses new lists. It is also about the size of one part
# of a checkpoint.
MAX_UNCOMPRESSED_SIZE = 2**20


class Sliceable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice) -> Self: ...


class Erasure(NamedTuple):
    """Says to replace a user's key with a pseudonym in all events up to and including `max_time`."""

    user_key: int
    max_time: int
    pseudonym_key: int


@dataclass(frozen=True, eq=False)
class OpenItems(Columns):
    item: Array  # int32
    retained: Annotated[
        NamedColumns, SnapshotKey("kept")
    ]  # the per-item columns that feedback metrics read, as of when the list was served


@dataclass(frozen=True, eq=False)
class OpenLists(Columns):
    time: Array
    opened_at: Array  # its timestamp, or for a late list the watermark at its arrival; non-decreasing
    user: StringArray  # missing after an erasure
    user_key: Array  # the user's fingerprint, or a pseudonym after an erasure
    signature: Array  # a hash of the user, labels and items, to detect duplicates
    request: StringArray
    labels: StringArray
    source_tag: Annotated[Array, SnapshotKey("partition")]
    bucket: Array  # uint8: a hash of the user
    observation_kind: Annotated[
        Array, SnapshotKey("vote")
    ]  # uint8: how drift detection counts the list; see drift/sampling.py
    retained: Annotated[
        NamedColumns, SnapshotKey("kept")
    ]  # the per-list columns that feedback metrics read, as of when the list was served
    items: RaggedArray[OpenItems]
    margins: RaggedArray[Array]
    served_values: Annotated[Array, SnapshotKey("values")]  # [list, column of the served stage]

    @property
    def retained_column_names(self) -> frozenset[str]:
        """Lists from before a restart may have retained other columns than newer lists."""
        return frozenset([*self.retained.arrays, *self.items.values.retained.arrays])


def pop_rows[Chunk: Sliceable](chunks: deque[Chunk], row_count: int) -> list[Chunk]:
    """Removes the first `row_count` rows from `chunks` and returns them. It splits a chunk if it must."""
    popped = []
    while row_count:
        chunk = chunks.popleft()
        if len(chunk) > row_count:
            chunks.appendleft(chunk[row_count:])
            chunk = chunk[:row_count]
        popped.append(chunk)
        row_count -= len(chunk)
    return popped


class _ListChunk:
    """The lists of one step, possibly compressed. Reading its attributes does not decompress it."""

    def __init__(self, lists: OpenLists, is_compressed: bool) -> None:
        self.user_keys = lists.user_key
        self.retained_column_names = lists.retained_column_names
        self.size = len(lists) + len(lists.items.values)
        self.is_compressed = is_compressed
        self._lists: OpenLists | Deferred[OpenLists] = _compress_lists(lists) if is_compressed else lists

    def __len__(self) -> int:
        return len(self.user_keys)

    def __getitem__(self, rows: slice) -> Self:
        self._lists = self.load_lists()  # A chunk is sliced only when its lists are due, so it can stay decompressed.
        return type(self)(self._lists[rows], is_compressed=False)

    def load_lists(self) -> OpenLists:
        lists = self._lists  # Read it only once, because the checkpoint writer's thread also calls this.
        return lists if isinstance(lists, OpenLists) else lists()


class OpenListQueue:
    """The open lists, in the order in which they opened and will settle."""

    def __init__(self, settle_delay_ms: int) -> None:
        self._settle_delay_ms = settle_delay_ms
        self._chunks: deque[_ListChunk] = deque()
        self._list_count = 0
        self._size = 0  # lists plus listed items

    def __len__(self) -> int:
        return self._list_count

    def __iter__(self) -> Iterator[OpenLists]:
        return (chunk.load_lists() for chunk in self._chunks)

    def append_lists(self, lists: OpenLists) -> None:
        if len(lists):
            chunk = _ListChunk(lists, is_compressed=self._size > MAX_UNCOMPRESSED_SIZE)
            self._chunks.append(chunk)
            self._list_count += len(chunk)
            self._size += chunk.size

    def apply_erasures(self, erasures: Sequence[Erasure]) -> None:
        """Removes each erased user's id from the lists that are open at the time of the erasure."""
        if not erasures:
            return
        erased_keys = [erasure.user_key for erasure in erasures]
        for index, chunk in enumerate(list(self._chunks)):
            rows = np.flatnonzero(np.isin(chunk.user_keys, erased_keys))
            if len(rows):
                lists = self._pseudonymize_rows(chunk.load_lists(), rows, erasures)
                self._chunks[index] = _ListChunk(lists, chunk.is_compressed)

    def pop_oldest(self, list_count: int) -> list[OpenLists]:
        """Removes the oldest `list_count` lists. Returns them in batches whose lists have the same retained columns."""
        chunks = pop_rows(self._chunks, list_count)
        self._list_count -= list_count
        self._size -= sum(chunk.size for chunk in chunks)
        return [_concat_chunks(group) for _, group in groupby(chunks, lambda chunk: chunk.retained_column_names)]

    def create_checkpoint(self) -> dict[int, Deferred[OpenLists]]:
        """Returns the lists in consecutive parts. Each part is decompressed only when it is written."""
        cumulative_sizes = accumulate(chunk.size for chunk in self._chunks)
        keyed_chunks = [
            ((chunk.retained_column_names, size // MAX_UNCOMPRESSED_SIZE), chunk)
            for chunk, size in zip(self._chunks, cumulative_sizes, strict=True)
        ]
        parts = [[chunk for _, chunk in group] for _, group in groupby(keyed_chunks, lambda pair: pair[0])]
        return {index: partial(_concat_chunks, chunks) for index, chunks in enumerate(parts)}

    def _pseudonymize_rows(self, lists: OpenLists, rows: Array, erasures: Sequence[Erasure]) -> OpenLists:
        """Returns a copy of `lists` with the erasures applied to the candidate `rows`."""
        user_keys = lists.user_key.copy()
        for user_key, max_time, pseudonym_key in erasures:
            is_open = (lists.time[rows] <= max_time) & (max_time <= lists.opened_at[rows] + self._settle_delay_ms)
            user_keys[rows[is_open & (user_keys[rows] == user_key)]] = pseudonym_key
        erased_rows = np.flatnonzero(user_keys != lists.user_key)
        return replace(lists, user=lists.user.clear_rows(erased_rows), user_key=user_keys)


def _compress_lists(lists: OpenLists) -> Deferred[OpenLists]:
    return partial(deserialize, OpenLists, compress_arrays(serialize(lists)))


def _concat_chunks(chunks: Iterable[_ListChunk]) -> OpenLists:
    return OpenLists.concat([chunk.load_lists() for chunk in chunks])
