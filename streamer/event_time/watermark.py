"""Merges the event-time progress of all partitions of both streams into one watermark.

- A partition's progress is the median timestamp of its latest messages. A stream's progress is the minimum progress of
  its partitions that have unread messages. If all of them are read to their end, it is the stream's newest timestamp.
- watermark = min(wall time, progress of each stream that is not idle) - `lateness`
- A stream is idle once it has been at its end without events for `idle_timeout`. While both streams are idle, progress
  is the last event's timestamp plus the wall time elapsed since its arrival.
- The caller reports whether a partition is at its end. One that is paused, not fetched yet, in a rebalance or on an
  unresponsive broker is not, so downtime never counts as idle time.
- The caller should pause partitions that are far ahead. The one that holds the watermark back is never paused.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from streamer.columnar.columns import NamedColumns
from streamer.columnar.serialization import SnapshotKey
from streamer.event_time.progress import (
    LONG_WINDOW_MESSAGES,
    PartitionClock,
    ReadAheadBatch,
    StreamActivity,
    compute_stream_progress,
    find_last_event_time,
)
from streamer.model.events import (
    MAX_TIMESTAMP,
    MIN_TIMESTAMP,
    STREAMS,
    UNLIMITED,
    InteractionBatch,
    RecommendationBatch,
    TopicPartition,
)
from streamer.settings import Settings

# The total weight of the events that all partitions may read beyond the slowest one, while that one catches up.
_MAX_READ_AHEAD_WEIGHT = 300_000


@dataclass(frozen=True)
class MergerCheckpoint:
    short_windows: Annotated[
        list[list[Any]], SnapshotKey("latest")
    ]  # each partition's topic, index and short window of timestamps
    idle_timeouts_ms: Annotated[
        dict[str, int], SnapshotKey("idle_timeouts")
    ]  # only of the streams whose timeout was raised above the setting
    total_silence_ms: Annotated[dict[str, int], SnapshotKey("since_last_event")]


class WatermarkMerger:
    def __init__(self, settings: Settings) -> None:
        self.streams = {stream: StreamActivity(settings.idle_timeout) for stream in STREAMS}
        self._settings = settings
        self._clocks: dict[TopicPartition, PartitionClock] = {}
        self._restored_timestamps: dict[TopicPartition, list[int]] = {}  # of partitions that are not assigned yet
        self._progress = MIN_TIMESTAMP  # as of the last call of `compute_watermark`

    def assign_partitions(self, streams_by_partition: Mapping[TopicPartition, Iterable[str]]) -> None:
        """Sets all partitions that are read, with the streams that each carries. A new one is not at its end."""
        previous_clocks = self._clocks
        self._clocks = {}
        for partition, streams in streams_by_partition.items():
            clock = previous_clocks.get(partition) or PartitionClock(frozenset(streams))
            clock.add_timestamps(self._restored_timestamps.pop(partition, []))
            self._clocks[partition] = clock

    def set_partition_status(
        self, partition: TopicPartition, is_at_end: bool, as_of: int = MAX_TIMESTAMP, is_blocked: bool = False
    ) -> None:
        """Records whether `partition` is read to its end, or is blocked by an open transaction.

        `as_of` is the wall time of the broker's response. Later silence may be an outage, and is not idle time.
        """
        clock = self._clocks[partition]
        clock.is_at_end = is_at_end
        clock.checked_at = as_of
        clock.is_blocked = is_blocked

    def annotate_delays(self, partition: TopicPartition, batch: InteractionBatch) -> InteractionBatch:
        """Adds a `delay` column if an interaction is more than `lateness` behind the messages that preceded it.

        In a backlog, such an interaction is applied long before the list with its request id, and must be retained for
        that list. Call this before `on_events`.
        """
        if not batch.request.is_present.any():
            return batch
        delays = self._clocks[partition].measure_delays(batch.time)
        delays[delays <= self._settings.lateness] = 0
        return replace(batch, extras=NamedColumns(batch.extras.arrays | {"delay": delays})) if delays.any() else batch

    def on_events(
        self, partition: TopicPartition, batches: Mapping[str, InteractionBatch | RecommendationBatch], now: int
    ) -> None:
        """`batches` holds the events of the partition's next messages by stream, each batch in offset order."""
        clock = self._clocks[partition]
        batches = {stream: batch for stream, batch in batches.items() if len(batch)}
        timestamps = [
            timestamp for batch in batches.values() for timestamp in batch.time[-LONG_WINDOW_MESSAGES:].tolist()
        ]
        clock.add_timestamps(timestamps if len(batches) == 1 else sorted(timestamps))
        for stream, batch in batches.items():
            self.streams[stream].on_event(now)
            clock.read_ahead.append(ReadAheadBatch(clock.progress, len(batch), batch.weight))

    def on_late_events(self, stream: str, now: int) -> None:
        self.streams[stream].on_late_event(now, self._settings.idle_timeout)

    def compute_watermark(self, now: int) -> int:
        """Returns the target for the ReorderBuffer's watermark. Unlike that watermark, the target may decrease."""
        self._progress = self._compute_progress(now)
        return self._progress - self._settings.lateness

    def find_partitions_to_pause(self) -> set[TopicPartition]:
        """Returns the partitions that have read too far ahead, as of the last call of `compute_watermark`."""
        # While a silent stream holds the watermark back, no partition has to catch up, and only memory sets the limit.
        is_catching_up = any(not clock.is_at_end for clock in self._clocks.values() if clock.progress <= self._progress)
        partition_count = max(len(self._clocks), 1)
        max_event_count = self._settings.max_waiting // 2 // partition_count
        max_weight = (_MAX_READ_AHEAD_WEIGHT if is_catching_up else UNLIMITED) // partition_count
        partitions_to_pause = set()
        for partition, clock in self._clocks.items():
            while clock.read_ahead and clock.read_ahead[0].progress <= self._progress:
                clock.read_ahead.popleft()
            event_count = sum(batch.event_count for batch in clock.read_ahead)
            weight = sum(batch.weight for batch in clock.read_ahead)
            if clock.progress > self._progress and (event_count > max_event_count or weight > max_weight):
                partitions_to_pause.add(partition)
        return partitions_to_pause

    def create_checkpoint(self) -> MergerCheckpoint:
        short_windows = self._restored_timestamps | {
            partition: list(clock.short_window) for partition, clock in self._clocks.items()
        }
        timeouts = {stream: activity.idle_timeout_ms for stream, activity in self.streams.items()}
        return MergerCheckpoint(
            [[*partition, timestamps] for partition, timestamps in short_windows.items()],
            {stream: timeout for stream, timeout in timeouts.items() if timeout > self._settings.idle_timeout},
            {stream: activity.total_silence_ms for stream, activity in self.streams.items()},
        )

    def restore(self, checkpoint: MergerCheckpoint) -> None:
        """Must precede `assign_partitions`."""
        self._restored_timestamps = {
            (topic, index): timestamps for topic, index, timestamps in checkpoint.short_windows
        }
        for stream, activity in self.streams.items():
            activity.idle_timeout_ms = max(activity.idle_timeout_ms, checkpoint.idle_timeouts_ms.get(stream, 0))
            activity.total_silence_ms = checkpoint.total_silence_ms[stream]

    def _compute_progress(self, now: int) -> int:
        """Updates each stream's silence, and returns the overall progress, which is at most `now`."""
        clocks = list(self._clocks.values())
        active_progress = []
        for stream, activity in self.streams.items():
            if stream_clocks := [clock for clock in clocks if stream in clock.streams]:
                is_at_end = all(clock.is_at_end for clock in stream_clocks)
                activity.update_silence(is_at_end, min(now, *(clock.checked_at for clock in stream_clocks)))
                if not activity.is_idle:
                    active_progress.append(compute_stream_progress(stream_clocks))
        if active_progress:
            return min(now, *active_progress)

        # All streams are idle, so extrapolate from the last event.
        last_event_time = find_last_event_time(clocks, now)
        if last_event_time == MIN_TIMESTAMP:
            return MIN_TIMESTAMP
        last_event_streams = {
            stream for clock in clocks if last_event_time in clock.short_window for stream in clock.streams
        }
        assigned_streams = {stream for clock in clocks for stream in clock.streams}
        elapsed_ms = min(self.streams[stream].total_silence_ms for stream in last_event_streams or assigned_streams)
        return min(now, last_event_time + elapsed_ms)
