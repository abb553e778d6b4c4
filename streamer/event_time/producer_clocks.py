"""Corrects the record timestamps of a producer whose clock is far ahead.

A partition stores messages in arrival order. If one of several producers has a fast clock, consecutive timestamps
therefore jump up and down repeatedly, always by that producer's clock skew. The skew is subtracted from the messages
between a jump up and the next jump down, unless they are the majority. In that case the other producers are slow or
delayed, and their events are treated as late.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from streamer.columnar.columns import Array
from streamer.model.events import MIN_TIMESTAMP, TopicPartition
from streamer.settings.values import MINUTE_MS

# A smaller skew loses little feedback, and is indistinguishable from the gaps between messages.
MIN_SKEW_MS = 5 * MINUTE_MS
_SKEW_TOLERANCE = 0.25  # the relative difference up to which a jump matches the skew
_SKEW_EXPIRY_MS = 3 * MIN_SKEW_MS  # After this long without a jump down, the clock is considered fixed.
_JUMP_HISTORY_LENGTH = 64
_MIN_JUMPS_PER_DIRECTION = 3
_MAX_SKEWED_SHARE = 0.45
_SHARE_WINDOW_MESSAGES = 100_000  # the effective window of the exponentially decayed share of skewed messages


@dataclass
class _PartitionState:
    last_timestamp: int  # uncorrected
    skewed_run_start: int = MIN_TIMESTAMP  # the first timestamp of the current run of skewed messages, if there is one


class ClockSkewCorrector:
    """Corrects one topic. Its state is not saved, because a few messages suffice to estimate the skew again."""

    def __init__(self) -> None:
        self._partitions: dict[TopicPartition, _PartitionState] = {}
        self._jumps_ms: deque[int] = deque(maxlen=_JUMP_HISTORY_LENGTH)  # signed
        self._last_jump_down_timestamp = MIN_TIMESTAMP
        self._skewed_count = 0.0
        self._message_count = 0.0

    def correct_timestamps(self, partition: TopicPartition, timestamps: Array, now: int) -> Array:
        """Returns the corrected `timestamps` of the partition's next records.

        Returns them unchanged if any is missing, which a value of 0 or less indicates.
        """
        if not len(timestamps) or timestamps.min() <= 0:
            return timestamps
        state = self._partitions.setdefault(partition, _PartitionState(int(timestamps[0])))
        deltas = np.diff(timestamps, prepend=state.last_timestamp)
        jump_indices = np.flatnonzero(abs(deltas) > MIN_SKEW_MS)
        since_jump_down_ms = state.last_timestamp - self._last_jump_down_timestamp
        if self._jumps_ms and since_jump_down_ms > _SKEW_EXPIRY_MS + self._estimate_skew():
            self._jumps_ms.clear()
            self._skewed_count = self._message_count = 0
        if len(jump_indices):
            self._jumps_ms.extend(deltas[jump_indices[-_JUMP_HISTORY_LENGTH:]].tolist())
            jump_down_timestamps = timestamps[jump_indices[deltas[jump_indices] < 0]]
            self._last_jump_down_timestamp = int(jump_down_timestamps.max(initial=self._last_jump_down_timestamp))
        state.last_timestamp = int(timestamps[-1])
        if skew_ms := self._estimate_skew():
            timestamps = timestamps - skew_ms * self._find_skewed(state, timestamps, deltas, jump_indices, skew_ms)
        else:
            state.skewed_run_start = MIN_TIMESTAMP
        # No message can have been written after it was read.
        max_plausible = now + MIN_SKEW_MS
        return np.where(timestamps > max_plausible, now, timestamps) if timestamps.max() > max_plausible else timestamps

    def _estimate_skew(self) -> int:
        """Returns the size on which most recent jumps agree in both directions, in milliseconds, or else 0."""
        if len(self._jumps_ms) < 2 * _MIN_JUMPS_PER_DIRECTION:
            return 0
        jumps = np.array(self._jumps_ms)
        matching = jumps[_matches_skew(abs(jumps), float(np.median(abs(jumps))))]
        jumps_up, jumps_down = matching[matching > 0], matching[matching < 0]
        if min(len(jumps_up), len(jumps_down)) < max(_MIN_JUMPS_PER_DIRECTION, len(jumps) / 3):
            return 0
        # The interval between two messages adds to a jump up and subtracts from a jump down, so it cancels out.
        return int(jumps_up.mean() - jumps_down.mean()) // 2

    def _find_skewed(
        self, state: _PartitionState, timestamps: Array, deltas: Array, jump_indices: Array, skew_ms: int
    ) -> Array:
        """Returns a mask of the messages to correct, and updates the share of skewed messages."""
        jumps = deltas[jump_indices]
        is_skew_jump = _matches_skew(abs(jumps), skew_ms)
        # The jumps split the messages into runs. A run that is not skewed gets the start MIN_TIMESTAMP.
        run_starts = np.append(
            state.skewed_run_start, np.where(is_skew_jump & (jumps > 0), timestamps[jump_indices], MIN_TIMESTAMP)
        )
        if len(jumps) and is_skew_jump[0] and jumps[0] < 0:  # The messages before a jump down were skewed.
            run_starts[0] = timestamps[0]
        message_run_starts = run_starts[jump_indices.searchsorted(np.arange(len(timestamps)), "right")]
        state.skewed_run_start = int(message_run_starts[-1])
        # A longer run does not come from a fast clock. It is the traffic after a pause about as long as the skew.
        is_skewed: Array = timestamps - message_run_starts <= MIN_SKEW_MS
        decay = min(_SHARE_WINDOW_MESSAGES / (self._message_count + len(timestamps)), 1)
        self._skewed_count = decay * (self._skewed_count + is_skewed.sum())
        self._message_count = decay * (self._message_count + len(timestamps))
        return is_skewed if self._skewed_count < _MAX_SKEWED_SHARE * self._message_count else np.zeros_like(is_skewed)


def _matches_skew(jump_sizes_ms: Array, skew_ms: float) -> Array:
    return np.asarray(abs(jump_sizes_ms - skew_ms) <= _SKEW_TOLERANCE * skew_ms)
