"""Detects stalls, which are gaps in a busy stream of interactions. A list gets no feedback metrics during a stall.

A gap is a stall if it is longer than the feedback window, and the window before it had at least
MIN_BUSY_INTERACTION_COUNT interactions.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.jit import kernel
from streamer.columnar.serialization import SnapshotKey
from streamer.model.events import MAX_TIMESTAMP

MIN_BUSY_INTERACTION_COUNT = 500


@dataclass(frozen=True)
class StallsCheckpoint:
    recent_times: Annotated[Array, SnapshotKey("latest")]
    intervals: Annotated[list[list[int]], SnapshotKey("spans")]


class StallDetector:
    def __init__(self, window_ms: int) -> None:
        self._window_ms = window_ms
        # The sorted timestamps of the latest step's interactions, after up to MIN_BUSY_INTERACTION_COUNT earlier ones.
        self.recent_times = np.empty(0, np.int64)
        # Each stall's [start, end]: the timestamps of the interactions around it. An ongoing one ends at MAX_TIMESTAMP.
        self._intervals: list[list[int]] = []

    def add_interactions(self, recent_times: Array) -> None:
        """Takes the sorted timestamps of a step's interactions."""
        earlier_times = self.recent_times[-MIN_BUSY_INTERACTION_COUNT:]
        late_count = int(recent_times.searchsorted(earlier_times[-1])) if len(earlier_times) else 0
        if late_count:
            late_times = recent_times[:late_count]
            self._intervals = [part for stall in self._intervals for part in self._split_interval(stall, late_times)]
            earlier_times = np.sort(np.concatenate([earlier_times, late_times]))[-MIN_BUSY_INTERACTION_COUNT:]
        if self._intervals and self._intervals[-1][1] == MAX_TIMESTAMP:
            self._intervals.pop()  # If it is still a stall, it is detected again below.

        self.recent_times = recent_times = np.concatenate([earlier_times, recent_times[late_count:]])
        start_indices = np.empty(len(recent_times), np.int64)
        stall_count = _find_stalls(recent_times, self._window_ms, start_indices)
        for index in start_indices[:stall_count]:
            end = int(recent_times[index + 1]) if index + 1 < len(recent_times) else MAX_TIMESTAMP
            self._intervals.append([int(recent_times[index]), end])

    def compute_stalled_mask(self, times: Array, before_ms: int, after_ms: int) -> Array:
        """Returns, for each time, whether a single stall covers [time - before_ms, time + after_ms]."""
        is_covered = np.zeros(len(times), bool)
        for start, end in self._intervals:
            is_covered |= (times > start + before_ms) & (times < end - after_ms)
        return is_covered

    def evict_before(self, cutoff: int) -> None:
        """Removes the stalls that ended before `cutoff`."""
        self._intervals = [interval for interval in self._intervals if interval[1] >= cutoff]

    def create_checkpoint(self) -> StallsCheckpoint:
        return StallsCheckpoint(self.recent_times[-MIN_BUSY_INTERACTION_COUNT:], list(self._intervals))

    def restore(self, checkpoint: StallsCheckpoint) -> None:
        self.recent_times = checkpoint.recent_times
        self._intervals = list(checkpoint.intervals)

    def _split_interval(self, interval: list[int], late_times: Array) -> list[list[int]]:
        """Splits a stall at the late interactions inside it. Returns the parts that are longer than the window."""
        start, end = interval
        edges = np.concatenate([[start], late_times[(late_times > start) & (late_times < end)], [end]])
        return [edges[gap : gap + 2].tolist() for gap in np.flatnonzero(np.diff(edges) > self._window_ms)]


@kernel
def _find_stalls(times: Array, window_ms: int, start_indices: Array) -> int:
    """Fills `start_indices` with the index of the last interaction before each stall. Returns their count."""
    stall_count = 0
    for index in range(MIN_BUSY_INTERACTION_COUNT - 1, len(times)):
        precedes_gap = index + 1 == len(times) or times[index + 1] - times[index] > window_ms
        if precedes_gap and times[index] - times[index - MIN_BUSY_INTERACTION_COUNT + 1] <= window_ms:
            start_indices[stall_count] = index
            stall_count += 1
    return stall_count
