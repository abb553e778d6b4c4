"""The state that a worker needs to resume after a restart, and its initial read positions if none are saved."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from streamer.diagnostics.timezone.detector import ZoneOffsetDetector
from streamer.engine.engine import Engine
from streamer.event_time.progress import SHORT_WINDOW_MESSAGES
from streamer.event_time.watermark import WatermarkMerger
from streamer.formats.decoding.decoder import Decoder
from streamer.kafka.client import KafkaLoop
from streamer.kafka.positions import ReadPosition, ReadProgress, map_topics_to_streams
from streamer.kafka.protocol.internals import TopicMetadata
from streamer.kafka.sampling import PartitionHead, fetch_offsets_for_time, read_partition_heads
from streamer.model.events import (
    INTERACTIONS,
    MIN_TIMESTAMP,
    RECOMMENDATIONS,
    STREAMS,
    InteractionBatch,
    RecommendationBatch,
    TopicPartition,
)
from streamer.runtime.checkpoint import ReaderCheckpoint, RunnerCheckpoint
from streamer.runtime.executor import StepExecutor
from streamer.runtime.input_counts import GAPS_SERIES
from streamer.runtime.resources import release_free_memory
from streamer.runtime.runner import Runner
from streamer.settings.values import MINUTE_MS
from streamer.wall_time import format_timestamp, get_wall_time_ms
from streamer.worker.memory_limit import MemoryLimit

log = logging.getLogger(__name__)
_SAMPLED_RECORD_COUNT = 500  # from the beginning of each partition


class WorkerState:
    def __init__(
        self, engine: Engine, checkpoint: RunnerCheckpoint | None, executor: StepExecutor | None = None
    ) -> None:
        """`engine` must be new. Without a `checkpoint`, the state is empty."""
        settings = engine.settings
        reader = checkpoint.reader if checkpoint else None
        self.runner = Runner(engine, settings.max_waiting, executor=executor)
        self.merger = WatermarkMerger(settings)
        self.read_progress = ReadProgress()
        self.zone_offset_detector = ZoneOffsetDetector(settings, is_finished_log=False)
        self.memory_limit = MemoryLimit(settings, reader.memory if reader else None)
        self.is_empty = checkpoint is None
        self.has_positions = reader is not None  # There are none at the first start, or after a backfill.
        if checkpoint:
            self.runner.restore(checkpoint, self.memory_limit.pair_sample)
        if reader:
            self.merger.restore(reader.merger)
            self.read_progress.restore(reader.positions, settings)
            self.zone_offset_detector.restore(reader.zone_offset)

    def add_events(
        self,
        partition: TopicPartition,
        batches: Mapping[str, InteractionBatch | RecommendationBatch],
        arrival_timestamp: int,
    ) -> None:
        """Adds the events of the next messages of `partition` to the reorder buffer. `batches` is keyed by stream."""
        interactions = batches.get(INTERACTIONS)
        if isinstance(interactions, InteractionBatch):
            batches = {**batches, INTERACTIONS: self.merger.annotate_delays(partition, interactions)}
        self.merger.on_events(partition, batches, arrival_timestamp)
        for stream, batch in batches.items():
            admission = self.runner.buffer.add(batch)
            self.read_progress[stream, partition].counts.add_admission(admission)
            if admission.late_count or admission.dropped_count:
                self.merger.on_late_events(stream, arrival_timestamp)

    def create_checkpoint(self, allow_incremental: bool = False) -> RunnerCheckpoint:
        """Captures the engine, the waiting events and the read positions, all as of the same instant."""
        release_free_memory()
        reader = ReaderCheckpoint(
            positions=self.read_progress.create_checkpoint(),
            merger=self.merger.create_checkpoint(),
            memory=self.memory_limit.create_checkpoint(),
            zone_offset=self.zone_offset_detector.create_checkpoint(),
        )
        return self.runner.create_checkpoint(reader, allow_incremental)


class _StreamCoverage(NamedTuple):
    """How far back Kafka has all events of a stream."""

    start: int  # MIN_TIMESTAMP if no event was sampled and retention has deleted none
    is_truncated: bool  # whether retention has deleted earlier events


def set_initial_positions(
    state: WorkerState, kafka: KafkaLoop, all_topics: Mapping[str, TopicMetadata], decoder: Decoder
) -> None:
    """Sets the initial read positions from `start_from` or a backfill, and checks how far back Kafka's data reaches.

    If the messages cannot be decoded yet, the decoder's error is raised before `state` changes.
    """
    settings = state.runner.settings
    buffer = state.runner.buffer
    topic_streams = map_topics_to_streams(settings)
    topics = {name: all_topics[name] for name in topic_streams}
    samples = kafka.submit(read_partition_heads(kafka, topics, _SAMPLED_RECORD_COUNT)).result()
    stream_samples = {
        stream: {partition: sample for partition, sample in samples.items() if stream in topic_streams[partition[0]]}
        for stream in STREAMS
    }
    coverages = {
        stream: _measure_coverage(stream, stream_samples[stream], topic_streams, decoder) for stream in STREAMS
    }

    for stream, coverage in coverages.items():
        if (
            coverage.is_truncated
            and stream == INTERACTIONS
            and coverage.start > buffer.start_timestamps[RECOMMENDATIONS]
        ):
            buffer.retention_start = coverage.start
            log.info("Kafka has interactions from %s on; earlier lists are skipped", format_timestamp(coverage.start))
        # A backfill always has interactions. If it had no lists, their absence before Kafka's start is not a gap.
        should_check_gap = stream == INTERACTIONS or bool(state.runner.build_report(0).segments)
        if should_check_gap and MIN_TIMESTAMP < buffer.start_timestamps[stream] < coverage.start:
            state.read_progress[stream, min(stream_samples[stream])].counts[GAPS_SERIES] += 1
            gap_bounds = format_timestamp(buffer.start_timestamps[stream]), format_timestamp(coverage.start)
            log.error("gap in the %s: the backfill ends at %s, and Kafka starts at %s", stream, *gap_bounds)

    if state.is_empty and settings.start_from != "earliest":
        buffer.start_timestamps[RECOMMENDATIONS] = (
            get_wall_time_ms() if settings.start_from == "now" else int(settings.start_from)
        )
    for name, streams in topic_streams.items():
        start = min(buffer.start_timestamps[stream] for stream in streams)
        if start > MINUTE_MS:
            # An event's timestamp is never more than a minute later than its record's.
            offsets = kafka.submit(fetch_offsets_for_time(kafka, {name: topics[name]}, start - MINUTE_MS)).result()
            for partition, offset in offsets.items():
                for stream in streams:
                    state.read_progress[stream, partition].position = ReadPosition(offset, topics[name].topic_id)


def _measure_coverage(
    stream: str,
    samples: Mapping[TopicPartition, PartitionHead],
    topic_streams: Mapping[str, frozenset[str]],
    decoder: Decoder,
) -> _StreamCoverage:
    """`samples` has the first records of each partition that carries `stream`."""
    earliest_timestamps = {}
    for partition, sample in samples.items():
        decoded = decoder.decode(sample.records, topic_streams[partition[0]], get_wall_time_ms())
        timestamps = (decoded.interactions if stream == INTERACTIONS else decoded.lists).time[:SHORT_WINDOW_MESSAGES]
        if len(timestamps):
            earliest_timestamps[partition] = int(np.min(timestamps))
    truncated_starts = [
        start for partition, start in earliest_timestamps.items() if samples[partition].has_deleted_records
    ]
    if truncated_starts:
        return _StreamCoverage(max(truncated_starts), is_truncated=True)
    if any(sample.has_deleted_records for sample in samples.values()) and not any(
        sample.records for sample in samples.values()
    ):
        return _StreamCoverage(get_wall_time_ms(), is_truncated=True)
    return _StreamCoverage(min(earliest_timestamps.values(), default=MIN_TIMESTAMP), is_truncated=False)
