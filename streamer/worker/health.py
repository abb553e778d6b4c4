"""Monitors the worker's input: outages, stalls, consumer lag, and signs of misconfigured producers."""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from streamer.diagnostics.join_coverage import ID_MISMATCH_WARNINGS, MIN_LIVE_LIST_COUNT, detect_id_mismatches
from streamer.diagnostics.labels import find_missing_labels
from streamer.diagnostics.problem_log import ProblemLog
from streamer.diagnostics.timezone.offset import ZoneOffset
from streamer.errors import ServiceError
from streamer.kafka.client import KafkaLoop
from streamer.kafka.consumer import KafkaSource, PartitionLag
from streamer.model.events import STREAMS, TopicPartition
from streamer.model.metric_samples import MetricSamples
from streamer.model.report import Report
from streamer.runtime.input_counts import build_count_samples
from streamer.settings.values import SECOND_MS
from streamer.worker.ingest import Ingester
from streamer.worker.state import WorkerState
from streamer.worker.timezone_monitor import ZoneOffsetMonitor

log = logging.getLogger(__name__)
# Each condition makes the worker unhealthy once it has lasted this long.
_RESPONSE_TIMEOUT_SECONDS = 10
_DECODE_RETRY_TIMEOUT_SECONDS = 10
_STALL_TIMEOUT_SECONDS = 30
_TRANSACTION_TIMEOUT_SECONDS = 900  # the brokers' default for transaction.max.timeout.ms
_CATCHING_UP_AFTER_SECONDS = 30  # The worker is catching up if some partition has not been drained for this long.


class _ProgressCounts(NamedTuple):
    released_event_count: int
    buffered_event_count: int
    offset_sum: int  # of the read positions of all partitions


class InputHealth:
    def __init__(self, kafka: KafkaLoop, source: KafkaSource, ingester: Ingester, state: WorkerState) -> None:
        self._kafka = kafka
        self._source = source
        self._ingester = ingester
        self._merger = state.merger
        self._buffer = state.runner.buffer
        self._read_progress = state.read_progress
        self._progress_counts = _ProgressCounts(0, 0, 0)
        # These three hold times of the monotonic clock.
        self._last_progress_at = time.monotonic()
        self._last_drained_at: dict[TopicPartition, float] = {}
        self._stable_offsets: dict[TopicPartition, tuple[float, int]] = {}  # (unchanged since, last stable offset)
        self._problem_log = ProblemLog(log, logging.ERROR, recovery_message="the input has recovered")
        self._id_mismatch_logs = {kind: ProblemLog(log, logging.WARNING) for kind in ID_MISMATCH_WARNINGS}
        self._logged_idle_timeouts_ms = dict.fromkeys(STREAMS, kafka.settings.idle_timeout)
        self._logged_missing_labels: set[str] = set()
        self._zone_monitor = ZoneOffsetMonitor(state.zone_offset_detector)

    @property
    def is_catching_up(self) -> bool:
        cutoff = time.monotonic() - _CATCHING_UP_AFTER_SECONDS
        return any(self._last_drained_at.get(partition, cutoff) <= cutoff for partition in self._ingester.lags)

    def record_drained_partitions(self) -> bool:
        """Call it when no step is left to start. Returns whether `is_catching_up` has changed.

        A partition that was drained before, and is now paused for being far ahead, still counts as drained.
        """
        now = time.monotonic()
        paused_partitions = self._merger.find_partitions_to_pause()
        was_catching_up = self.is_catching_up
        for partition, lag in self._ingester.lags.items():
            if lag.is_drained or (partition in paused_partitions and partition in self._last_drained_at):
                self._last_drained_at[partition] = now
        return was_catching_up != self.is_catching_up

    def detect_problem(self, lags: Mapping[TopicPartition, PartitionLag]) -> str | None:
        """Returns why the input is unhealthy, or None, and logs when a problem begins or ends.

        Raises ServiceError if Kafka has not responded for `outage_timeout`.
        """
        problem = (
            self._detect_outage(lags)
            or self._detect_decode_failure()
            or self._detect_open_transaction(lags)
            or self._detect_stall()
        )
        self._problem_log.update(problem)
        return problem

    def build_metric_samples(self, report: Report, counts_by_stream: Mapping[str, Counter[str]]) -> MetricSamples:
        """Returns the series about the input. Also logs new id mismatches, missing labels and raised idle timeouts."""
        id_mismatches = detect_id_mismatches(report)
        for kind, is_mismatched in id_mismatches.items():
            self._id_mismatch_logs[kind].update(ID_MISMATCH_WARNINGS[kind] if is_mismatched else None)
        self._log_missing_labels(report)
        self._log_raised_idle_timeouts()

        activities = self._merger.streams.items()
        samples: MetricSamples = {
            "forced_total": {(): self._buffer.forced_event_count},
            "waiting_events": {(): len(self._buffer)},
            "stream_silence_seconds": {
                (stream,): activity.continuous_silence_ms / SECOND_MS for stream, activity in activities
            },
            "stream_patience_seconds": {
                (stream,): activity.idle_timeout_ms / SECOND_MS for stream, activity in activities
            },
            "lag_messages": {},
            "id_mismatch": {(kind,): float(is_mismatched) for kind, is_mismatched in id_mismatches.items()},
        }
        ingester = self._ingester
        for stream in STREAMS:
            stream_lags = [lag for partition, lag in ingester.lags.items() if stream in ingester.get_streams(partition)]
            if all(lag.unread_count is not None for lag in stream_lags):
                samples["lag_messages"][stream,] = sum(
                    (lag.unread_count or 0) + lag.uncommitted_count for lag in stream_lags
                )
        return samples | build_count_samples(counts_by_stream)

    def poll_zone_offset(self) -> ZoneOffset | None:
        return self._zone_monitor.poll_offset(self._ingester.lags, self.is_catching_up)

    def _log_missing_labels(self, report: Report) -> None:
        for label, warning in find_missing_labels(report, MIN_LIVE_LIST_COUNT).items():
            if label not in self._logged_missing_labels:
                self._logged_missing_labels.add(label)
                log.warning("%s", warning)

    def _log_raised_idle_timeouts(self) -> None:
        for stream in STREAMS:
            timeout_ms = self._merger.streams[stream].idle_timeout_ms
            if timeout_ms > self._logged_idle_timeouts_ms[stream]:
                self._logged_idle_timeouts_ms[stream] = timeout_ms
                log.warning(
                    "the %s arrive in batches: their idle timeout is now %.0f s", stream, timeout_ms / SECOND_MS
                )

    def _detect_outage(self, lags: Mapping[TopicPartition, PartitionLag]) -> str | None:
        (topic, partition_index), lag = max(lags.items(), key=lambda entry: entry[1].response_age_seconds)
        outage_timeout_seconds = self._kafka.settings.outage_timeout / SECOND_MS
        if lag.response_age_seconds < min(_RESPONSE_TIMEOUT_SECONDS, outage_timeout_seconds):
            return None
        if deleted_topics := self._source.deleted_topics:
            problem = f"the topic {deleted_topics[0]} no longer exists"
        else:
            problem = (
                f"no response from Kafka for {topic} partition {partition_index} "
                f"in {lag.response_age_seconds:.0f} s{self._kafka.last_error_suffix}"
            )
        if lag.response_age_seconds >= outage_timeout_seconds:
            raise ServiceError(f"{problem}; exiting because outage_timeout has expired")
        return problem

    def _detect_decode_failure(self) -> str | None:
        failure = self._ingester.decode_failure
        if failure and time.monotonic() - failure.started_at > _DECODE_RETRY_TIMEOUT_SECONDS:
            return f"messages cannot be decoded, retrying: {failure.reason}"
        return None

    def _detect_open_transaction(self, lags: Mapping[TopicPartition, PartitionLag]) -> str | None:
        """Detects uncommitted messages behind a last stable offset that does not advance."""
        now = time.monotonic()
        for partition, lag in lags.items():
            unchanged_since, last_stable_offset = self._stable_offsets.get(partition, (now, -1))
            open_seconds = now - unchanged_since
            if not lag.uncommitted_count or lag.last_stable_offset != last_stable_offset:
                self._stable_offsets[partition] = now, lag.last_stable_offset
            elif open_seconds > _TRANSACTION_TIMEOUT_SECONDS:
                topic, partition_index = partition
                return f"a transaction in {topic} partition {partition_index} has been open for {open_seconds:.0f} s"
        return None

    def _detect_stall(self) -> str | None:
        """Detects that Kafka has unread messages while no event is applied, for a cause that no other check names."""
        now = time.monotonic()
        previous = self._progress_counts
        current = _ProgressCounts(
            self._buffer.released_event_count, len(self._buffer), sum(self._read_progress.get_offsets().values())
        )
        self._progress_counts = current
        unread_counts = {
            partition: lag.unread_count for partition, lag in self._ingester.lags.items() if lag.unread_count
        }
        has_released_events = current.released_event_count != previous.released_event_count
        # Reading messages that yield no events, such as rejected ones, is progress too.
        has_skipped_messages = (
            current.offset_sum != previous.offset_sum and current.buffered_event_count == previous.buffered_event_count
        )
        if not unread_counts or has_released_events or has_skipped_messages:
            self._last_progress_at = now
        stall_seconds = now - self._last_progress_at
        if stall_seconds < _STALL_TIMEOUT_SECONDS:
            return None

        topic, partition_index = max(unread_counts, key=lambda partition: unread_counts[partition])
        problem = (
            f"no event has been applied for {stall_seconds:.0f} s, although {sum(unread_counts.values()):,} messages "
            f"are unread, most of them in {topic} partition {partition_index}"
        )
        for stream, activity in self._merger.streams.items():
            if activity.continuous_silence_ms and not activity.is_idle:
                return f"{problem}: the watermark waits for the {stream}, which are silent"
        return problem
