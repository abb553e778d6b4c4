"""Decodes fetched records into the reorder buffer, and advances the read positions with them.

- Each stream has its own read position in a partition. Two streams that share a topic may be at different positions,
  and a record yields events only for the streams that have not passed it.
- A read position advances only after the events before it are in the buffer, so a checkpoint can capture both.
- Records that were polled but not decoded are retained, and are decoded before the partition is polled again.
"""

import itertools
import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from streamer.event_time.producer_clocks import ClockSkewCorrector
from streamer.formats.decoding.decoder import get_record_timestamps
from streamer.formats.errors import RetriableDecodeError
from streamer.kafka.consumer import KafkaSource, OffsetReset, PartitionLag, PollResult
from streamer.kafka.positions import ReadPosition, encode_partition, map_topics_to_streams
from streamer.kafka.protocol.record_buffer import count_records_before, get_record_offset
from streamer.model.events import RECOMMENDATIONS, TopicPartition
from streamer.runtime.input_counts import GAPS_SERIES
from streamer.runtime.resources import count_usable_cores
from streamer.wall_time import get_wall_time_ms
from streamer.worker.context import WorkerContext
from streamer.worker.outputs import RejectionReporter
from streamer.worker.state import WorkerState

log = logging.getLogger(__name__)
# One poll's events from every partition may all be buffered at once. So the partitions divide this budget evenly,
# within the bounds below.
_TOTAL_POLL_RECORDS = 2**18
_MIN_POLL_RECORDS = 2048
_MAX_POLL_RECORDS = 8192
_DECODE_RETRY_SECONDS = 1
_MIN_CORES_FOR_THREADS = 4  # With fewer cores, the engine's threads already keep them all busy.
_MAX_THREAD_COUNT = 4
_get_offset = attrgetter("offset")


class DecodeFailure(NamedTuple):
    """A retriable failure, such as an outage of the Schema Registry."""

    started_at: float  # on the monotonic clock
    reason: str


class Ingester:
    def __init__(self, context: WorkerContext, state: WorkerState, writes_dead_letters: bool) -> None:
        self.lags: dict[TopicPartition, PartitionLag] = {}  # of the partitions that carry events
        self.decode_failure: DecodeFailure | None = None
        self._settings = state.runner.settings
        self._state = state
        self._merger = state.merger
        self._read_progress = state.read_progress
        self._decoder = context.decoder
        self._sink = context.sink
        dead_letter_topic = self._settings.dead_letter_topic if writes_dead_letters else None
        self._rejection_reporter = RejectionReporter(context.sink, dead_letter_topic)
        self._topic_streams = map_topics_to_streams(self._settings)
        self._skew_correctors = {topic: ClockSkewCorrector() for topic in self._topic_streams}
        self._poll_order: deque[TopicPartition] = deque()
        self._undecoded: dict[TopicPartition, PollResult] = {}
        self._retry_at: dict[TopicPartition, float] = {}  # for the partitions that have a retriable failure
        self._replaced_topic_ids: set[str | None] = set()  # the former ids of the topics that were recreated
        core_count = count_usable_cores()
        self._thread_count = min(core_count, _MAX_THREAD_COUNT) if core_count >= _MIN_CORES_FOR_THREADS else 1
        self._pool = ThreadPoolExecutor(self._thread_count, "decoding")

    def close(self) -> None:
        """Shuts down the decoding threads. `read_messages` must not be called afterwards."""
        self._pool.shutdown()

    @property
    def has_unread_messages(self) -> bool:
        return any(lag.unread_count for lag in self.lags.values())

    def get_streams(self, partition: TopicPartition) -> frozenset[str]:
        return self._topic_streams.get(partition[0], frozenset())

    def get_resume_positions(self) -> dict[TopicPartition, ReadPosition]:
        """Returns where to resume each partition: at the lowest read position of its streams.

        A partition is omitted if one of its streams has no position yet.
        """
        resume_positions = {}
        for partition in {partition for _, partition in self._read_progress if self.get_streams(partition)}:
            positions = [self._read_progress[stream, partition].position for stream in self.get_streams(partition)]
            if all(positions):
                resume_positions[partition] = min(filter(None, positions), key=_get_offset)
        return resume_positions

    def has_reached_positions(self, stop_positions: Mapping[TopicPartition, ReadPosition]) -> bool:
        return not self._find_partitions_behind(stop_positions)

    def update_lags(self, all_lags: Mapping[TopicPartition, PartitionLag]) -> None:
        """Updates `lags`, and tells the watermark merger which partitions exist and which are read to their end."""
        lags = {partition: lag for partition, lag in all_lags.items() if partition[0] in self._topic_streams}
        if lags.keys() != self.lags.keys():
            self._merger.assign_partitions({partition: self.get_streams(partition) for partition in lags})
            self._poll_order = deque(lags)
            self._undecoded = {partition: polled for partition, polled in self._undecoded.items() if partition in lags}
            self._retry_at = {partition: due_at for partition, due_at in self._retry_at.items() if partition in lags}
        for partition, (records, _) in self._undecoded.items():
            if lag := lags.get(partition):
                lags[partition] = lag._replace(unread_count=(lag.unread_count or 0) + len(records), is_drained=False)
        for partition, lag in lags.items():
            is_blocked = lag.is_drained and lag.uncommitted_count > 0  # by an open transaction
            self._merger.set_partition_status(
                partition, lag.is_drained and not is_blocked, lag.response_time_ms, is_blocked
            )
        self.lags = lags

    def read_messages(
        self,
        source: KafkaSource,
        target_count: int,
        stop_positions: Mapping[TopicPartition, ReadPosition] | None = None,
    ) -> int:
        """Reads about `target_count` messages from the partitions, round-robin. Returns the number read.

        With `stop_positions`, no partition is read past its entry. Without, the partitions that are far ahead of the
        watermark are paused.
        """
        if stop_positions is None:
            readable_partitions = self.lags.keys() - self._merger.find_partitions_to_pause()
        else:
            readable_partitions = self._find_partitions_behind(stop_positions)
        now = time.monotonic()
        due_partitions = [
            partition
            for partition in self._poll_order
            if partition in readable_partitions and now >= self._retry_at.get(partition, 0)
        ]
        has_backlog = sum(self.lags[partition].unread_count or 0 for partition in due_partitions) > _MAX_POLL_RECORDS
        parallelism = self._thread_count if has_backlog else 1
        read_count = 0
        for partitions in itertools.batched(due_partitions, parallelism, strict=False):
            map_function = self._pool.map if len(partitions) > 1 else map
            poll_results = map_function(partial(self._poll_and_scan, source), partitions)
            for partition, polled in zip(partitions, poll_results, strict=True):
                self._retry_at.pop(partition, None)
                if isinstance(polled, OffsetReset):
                    self._apply_offset_reset(partition, polled)
                elif polled:
                    stop_position = polled.next_position
                    if stop_positions and stop_positions[partition].topic_id == polled.next_position.topic_id:
                        stop_position = stop_positions[partition]
                    read_count += self._consume_records(partition, polled.records, polled.next_position, stop_position)
            if read_count >= target_count or self._sink.is_full:
                # The next call starts with the partition after the last one that was read.
                self._poll_order.rotate(-1 - self._poll_order.index(partitions[-1]))
                break
        source.resume_fetching()
        if not self._retry_at:
            self.decode_failure = None
        return read_count

    def _poll_and_scan(self, source: KafkaSource, partition: TopicPartition) -> PollResult | OffsetReset | None:
        """Decompresses and scans the next records. Several threads may call it, each for a different partition."""
        max_records = min(max(_TOTAL_POLL_RECORDS // len(self.lags), _MIN_POLL_RECORDS), _MAX_POLL_RECORDS)
        polled = self._undecoded.pop(partition, None) or source.poll_records(partition, max_records)
        if isinstance(polled, PollResult):
            self._decoder.scan_records(polled.records, self.get_streams(partition))
        return polled

    def _find_partitions_behind(self, stop_positions: Mapping[TopicPartition, ReadPosition]) -> set[TopicPartition]:
        """Returns the partitions that have not reached their stop position, unless that is in a replaced topic."""
        positions = self.get_resume_positions()
        partitions_behind = set()
        for partition, stop in stop_positions.items():
            position = positions.get(partition)
            is_reached = position and position.topic_id == stop.topic_id and position.offset >= stop.offset
            if not is_reached and stop.topic_id not in self._replaced_topic_ids:
                partitions_behind.add(partition)
        return partitions_behind

    def _apply_offset_reset(self, partition: TopicPartition, reset: OffsetReset) -> None:
        """Moves the streams' read positions to the reset's, and counts a gap for each stream that has lost messages.

        A stream that is already past the new position in the same topic stays there, unless the log was truncated.
        """
        new_position = reset.new_position
        progress_by_stream = {stream: self._read_progress[stream, partition] for stream in self.get_streams(partition)}
        is_rewind = reset.loss_reason and all(
            progress.position and progress.position.offset >= new_position.offset
            for progress in progress_by_stream.values()
        )
        for stream, progress in progress_by_stream.items():
            position = progress.position
            if position and position.topic_id != new_position.topic_id:
                self._replaced_topic_ids.add(position.topic_id)
            elif position and position.offset >= new_position.offset and not is_rewind:
                continue
            progress.position = new_position
            if reset.loss_reason:
                progress.counts[GAPS_SERIES] += 1
                log.error("gap in the %s, in %s partition %d: %s", stream, *partition, reset.loss_reason)

    def _consume_records(
        self, partition: TopicPartition, records: Sequence[Any], end_position: ReadPosition, stop_position: ReadPosition
    ) -> int:
        """Decodes the `records` before `stop_position`, and retains the rest. Returns the number decoded.

        `end_position` is the read position after all of `records`.
        """
        progress_by_stream = {stream: self._read_progress[stream, partition] for stream in self.get_streams(partition)}
        decoded_count = 0
        while True:
            positions = {
                stream: progress.position for stream, progress in progress_by_stream.items() if progress.position
            }
            first_offset = get_record_offset(records, 0) if records else end_position.offset
            # If the other stream has been read further, this chunk ends at its position. From there, both are decoded.
            positions_ahead = (position for position in positions.values() if position.offset > first_offset)
            chunk_end = min([end_position, stop_position, *positions_ahead], key=_get_offset)
            streams = frozenset(stream for stream, position in positions.items() if position.offset < chunk_end.offset)
            chunk_length = count_records_before(records, chunk_end.offset)
            try:
                if chunk_length:
                    chunk = records if chunk_end is end_position else records[:chunk_length]
                    self._decode_records(partition, chunk, streams)
            except RetriableDecodeError as error:
                self._undecoded[partition] = PollResult(records, end_position)
                self._schedule_retry(partition, str(error))
                return decoded_count
            for stream in streams:
                progress_by_stream[stream].position = chunk_end
            records = records[chunk_length:]
            decoded_count += chunk_length
            if chunk_end is end_position:
                return decoded_count
            if chunk_end is stop_position:
                self._undecoded[partition] = PollResult(records, end_position)
                return decoded_count

    def _schedule_retry(self, partition: TopicPartition, reason: str) -> None:
        now = time.monotonic()
        self._retry_at[partition] = now + _DECODE_RETRY_SECONDS
        started_at = self.decode_failure.started_at if self.decode_failure else now
        self.decode_failure = DecodeFailure(started_at, reason)

    def _decode_records(self, partition: TopicPartition, records: Sequence[Any], streams: frozenset[str]) -> None:
        """Buffers and counts the events of `streams` in `records`, and reports the rejected ones."""
        topic = partition[0]
        arrival_timestamp = get_wall_time_ms()
        source_tag = encode_partition(partition, self._settings) if RECOMMENDATIONS in streams else 0
        timestamps = self._skew_correctors[topic].correct_timestamps(
            partition, get_record_timestamps(records), arrival_timestamp
        )
        decoded = self._decoder.decode(records, self._topic_streams[topic], arrival_timestamp, source_tag, timestamps)
        self._state.zone_offset_detector.add(decoded, partition)
        batches = {stream: decoded.get_events(stream) for stream in streams}
        self._state.add_events(partition, batches, arrival_timestamp)
        for stream in streams:
            self._read_progress[stream, partition].counts.add_decoded(decoded, stream)
        for rejection in decoded.rejections:
            if rejection.stream in streams:
                self._rejection_reporter.add_rejection(partition, records[rejection.index_in_batch], rejection)
        self._rejection_reporter.send_dead_letters()
