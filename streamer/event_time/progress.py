"""Tracks the event-time progress of partitions and streams, and the idleness of streams. See watermark.py.

Progress is estimated with medians and minima, so that a few wrong timestamps cannot advance the watermark.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import median_low
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.model.events import MAX_TIMESTAMP, MIN_TIMESTAMP
from streamer.settings.values import DAY_MS, HOUR_MS

# The lengths of the two sliding windows over a partition's latest timestamps.
SHORT_WINDOW_MESSAGES = 5
LONG_WINDOW_MESSAGES = 255
_MAX_EXTENDED_IDLE_TIMEOUT_MS = HOUR_MS


class ReadAheadBatch(NamedTuple):
    progress: int  # of its partition, after the batch
    event_count: int
    weight: int


@dataclass
class PartitionClock:
    """The event-time progress of one partition."""

    streams: frozenset[str]
    is_at_end: bool = False
    is_blocked: bool = False  # All committed messages are read, but an open transaction holds back more.
    checked_at: int = MAX_TIMESTAMP  # the wall time up to which `is_at_end` is known to hold
    short_window: deque[int] = field(default_factory=lambda: deque(maxlen=SHORT_WINDOW_MESSAGES))
    long_window: deque[int] = field(default_factory=lambda: deque(maxlen=LONG_WINDOW_MESSAGES))
    long_median: int = MAX_TIMESTAMP
    confirmed_timestamp: int = MIN_TIMESTAMP  # the latest timestamp that three consecutive messages have all reached
    read_ahead: deque[ReadAheadBatch] = field(default_factory=deque)  # the batches beyond the overall progress

    @property
    def short_median(self) -> int:
        return median_low(self.short_window) if self.short_window else MIN_TIMESTAMP

    @property
    def progress(self) -> int:
        """MIN_TIMESTAMP while unknown. The long median ignores a burst of messages from a host with a fast clock."""
        return self.short_median if self.is_blocked else min(self.short_median, self.long_median)

    @property
    def suffix_minima(self) -> list[int]:
        """The short window, newest first, with each timestamp lowered to the minimum of those that followed it."""
        return list(accumulate(reversed(self.short_window), min))

    def add_timestamps(self, timestamps: list[int]) -> None:
        """`timestamps` are those of the partition's next messages, in offset order."""
        self.short_window.extend(timestamps)
        self.long_window.extend(timestamps)
        if self.long_window:
            self.long_median = median_low(self.long_window)

    def measure_delays(self, timestamps: Array) -> Array:
        """Returns how far each of the next messages is behind `confirmed_timestamp`, which it advances.

        Call it before `add_timestamps`.
        """
        previous_two = [MIN_TIMESTAMP, MIN_TIMESTAMP, *self.short_window][-2:]
        sequence = np.concatenate([previous_two, timestamps])
        minima_of_three = np.minimum(np.minimum(sequence[:-2], sequence[1:-1]), sequence[2:])
        confirmed = np.maximum.accumulate(minima_of_three.clip(self.confirmed_timestamp))
        self.confirmed_timestamp = int(confirmed[-1])
        return np.asarray(np.maximum(confirmed - timestamps, 0))


class _IdlePeriod(NamedTuple):
    duration_ms: int
    ended_at: int  # wall time


@dataclass
class StreamActivity:
    """Detects an idle stream. The durations count only wall time during which the stream was known to be at its end."""

    idle_timeout_ms: int
    continuous_silence_ms: int = 0  # since the last event, or since the stream was last not at its end
    total_silence_ms: int = 0  # since the last event
    checked_at: int | None = None  # wall time; None while the stream is not at its end
    last_idle_period: _IdlePeriod | None = None

    @property
    def is_idle(self) -> bool:
        return self.continuous_silence_ms >= self.idle_timeout_ms

    def update_silence(self, is_at_end: bool, now: int) -> None:
        if not is_at_end:
            self.continuous_silence_ms = 0
        elif self.checked_at is not None:
            elapsed_ms = max(now - self.checked_at, 0)
            self.continuous_silence_ms += elapsed_ms
            self.total_silence_ms += elapsed_ms
        self.checked_at = max(now, self.checked_at or now) if is_at_end else None

    def on_event(self, now: int) -> None:
        if self.total_silence_ms >= self.idle_timeout_ms:
            self.last_idle_period = _IdlePeriod(self.total_silence_ms, now)
        self.continuous_silence_ms = self.total_silence_ms = 0
        self.checked_at = now

    def on_late_event(self, now: int, window_ms: int) -> None:
        """Raises the idle timeout to twice the last idle period, if that ended at most `window_ms` ago.

        Late events right after an idle period indicate a stream that is shipped in periodic batches.
        """
        period = self.last_idle_period
        if period and now - period.ended_at <= window_ms:
            self.idle_timeout_ms = max(self.idle_timeout_ms, min(2 * period.duration_ms, _MAX_EXTENDED_IDLE_TIMEOUT_MS))


def compute_stream_progress(clocks: list[PartitionClock]) -> int:
    """Returns the minimum progress of the partitions with unread messages.

    If there are none, returns the second newest timestamp, so that one wrong timestamp has no effect here either.
    """
    if unread_progress := [clock.progress for clock in clocks if not clock.is_at_end]:
        return min(unread_progress)
    return min(_sort_recent_timestamps(clocks)[-2:], default=MIN_TIMESTAMP)


def find_last_event_time(clocks: list[PartitionClock], now: int) -> int:
    """Returns the newest timestamp, unless it is a single one from the last day that follows a much older log.

    Such an outlier may be the record timestamp of a message that had no event time.
    """
    *_, second_newest, newest = MIN_TIMESTAMP, MIN_TIMESTAMP, *_sort_recent_timestamps(clocks)
    is_outlier = MIN_TIMESTAMP < second_newest < newest - DAY_MS and newest > now - DAY_MS
    return second_newest if is_outlier else newest


def _sort_recent_timestamps(clocks: list[PartitionClock]) -> list[int]:
    """Returns the suffix minima of all partitions in ascending order, with each short median added twice.

    The medians are needed because one early timestamp at the end of a partition lowers all of its suffix minima.
    """
    timestamps = [timestamp for clock in clocks for timestamp in clock.suffix_minima]
    timestamps += [clock.short_median for clock in clocks if len(clock.short_window) > 2] * 2
    return sorted(timestamps)
