"""A priority queue of rows by event time, which stores them in the chunks in which they arrived."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Protocol, Self

import numpy as np

from streamer.columnar.columns import Array
from streamer.model.events import MAX_TIMESTAMP


class TimestampedRows(Protocol):
    @property
    def time(self) -> Array: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice | Array) -> Self: ...


def sort_by_time[Chunk: TimestampedRows](chunk: Chunk) -> Chunk:
    """Sorts stably by timestamp. Returns `chunk` itself if it is already sorted."""
    return chunk[np.argsort(chunk.time, kind="stable")] if (chunk.time[1:] < chunk.time[:-1]).any() else chunk


class TimeQueue[Chunk: TimestampedRows]:
    """Each chunk is sorted, but chunks may overlap in time. They are immutable, so a checkpoint need not copy them."""

    def __init__(self) -> None:
        # Per chunk: the timestamp of its next row, its sequence number, the index of its next row, and the chunk.
        self._heap: list[tuple[int, int, int, Chunk]] = []
        self._sequence_numbers = itertools.count()
        self._row_count = 0

    def __len__(self) -> int:
        return self._row_count

    def __iter__(self) -> Iterator[Chunk]:
        """Yields the remaining rows of each chunk, ordered by the chunks' earliest timestamps."""
        return (chunk[start:] if start else chunk for _, _, start, chunk in sorted(self._heap))

    @property
    def earliest_timestamp(self) -> int:
        return self._heap[0][0] if self._heap else MAX_TIMESTAMP

    def push(self, chunk: Chunk) -> None:
        """`chunk` must be sorted by timestamp."""
        if len(chunk):
            heapq.heappush(self._heap, (int(chunk.time[0]), next(self._sequence_numbers), 0, chunk))
            self._row_count += len(chunk)

    def pop_before(self, timestamp: int) -> list[Chunk]:
        """Removes and returns the rows earlier than `timestamp`."""
        popped = []
        while self.earliest_timestamp < timestamp:
            _, sequence_number, start, chunk = heapq.heappop(self._heap)
            end = len(chunk) if chunk.time[-1] < timestamp else int(chunk.time.searchsorted(timestamp))
            if end < len(chunk):
                heapq.heappush(self._heap, (int(chunk.time[end]), sequence_number, end, chunk))
            popped.append(chunk if end - start == len(chunk) else chunk[start:end])
            self._row_count -= end - start
        return popped

    def peek_timestamps(self, limit: int, count: int) -> list[Array]:
        """Returns an unordered superset of the `count` earliest timestamps below `limit`."""
        candidates = []
        candidate_count = 0
        for first_timestamp, _, start, chunk in sorted(entry for entry in self._heap if entry[0] < limit):
            if first_timestamp >= limit:
                break
            timestamps = chunk.time[start : start + count]
            candidates.append(timestamps if timestamps[-1] < limit else timestamps[: timestamps.searchsorted(limit)])
            candidate_count += len(candidates[-1])
            if candidate_count >= 2 * count:  # Keep only the earliest `count`, which also tightens `limit`.
                candidates = [np.partition(np.concatenate(candidates), count - 1)[:count]]
                candidate_count = count
                limit = int(candidates[0][-1])
        return candidates
