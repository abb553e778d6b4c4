"""Periodically publishes the engine's report, the worker's series and its health to `WorkerStatus`."""

import logging
import time
from collections.abc import Callable, Mapping

from streamer.kafka.consumer import PartitionLag
from streamer.model.events import RECOMMENDATIONS, STREAMS, TopicPartition
from streamer.model.report import Report, format_withholding_message
from streamer.runtime.input_counts import count_lists_dropped_after_decoding
from streamer.worker.context import WorkerContext
from streamer.worker.fleet_health import FleetHealth
from streamer.worker.health import InputHealth
from streamer.worker.state import WorkerState

log = logging.getLogger(__name__)
REPORT_WORK_BUDGET = 1_000_000
_MIN_INTERVAL_SECONDS = 0.35
_MAX_INTERVAL_SECONDS = 2.0
_BACKLOG_INTERVAL_FACTOR = 40  # With a backlog, the interval is this multiple of the duration of the last report.


class Reporter:
    def __init__(
        self, context: WorkerContext, state: WorkerState, input_health: InputHealth, fleet_health: FleetHealth | None
    ) -> None:
        self.has_changes = True  # The caller sets it when events were applied or lists scored since the last report.
        self._context = context
        self._state = state
        self._input_health = input_health
        self._fleet_health = fleet_health
        self._last_report_at = 0.0  # on the monotonic clock
        self._report_duration_seconds = 0.0
        self._exposure_due_cpu_seconds = 0.0  # compared with `time.process_time()`

    def request_report(self) -> None:
        """Makes the next report due immediately."""
        self._last_report_at = 0

    def is_due(self, has_backlog: bool) -> bool:
        is_active = self.has_changes or self._context.status.pending_task
        interval_seconds = _MIN_INTERVAL_SECONDS if is_active else _MAX_INTERVAL_SECONDS
        if has_backlog:
            backlog_interval_seconds = _BACKLOG_INTERVAL_FACTOR * self._report_duration_seconds
            interval_seconds = min(max(interval_seconds, backlog_interval_seconds), _MAX_INTERVAL_SECONDS)
        return time.monotonic() >= self._last_report_at + interval_seconds

    def update_status(
        self, lags: Mapping[TopicPartition, PartitionLag], has_catalogue: bool, has_backlog: bool
    ) -> None:
        """Publishes a new report, and updates health and readiness."""
        context = self._context
        status = context.status
        report = self._build_report(has_backlog)
        self._publish_report(self._enforce_memory_limit(report))

        problem = self._input_health.detect_problem(lags)
        if not problem and self._fleet_health:
            problem = self._fleet_health.problem()
        if not problem and context.sink.is_full:
            problem = f"the output buffer is full: Kafka is not acknowledging messages{context.kafka.last_error_suffix}"
        status.problem = problem

        if not has_catalogue:
            status.pending_task = "reading the catalogue"
        elif status.pending_task and all(lag.unread_count is not None for lag in lags.values()):
            status.pending_task = None
            log.info("ready")
        self.has_changes = False
        self._last_report_at = time.monotonic()

    def resample_pairs(self, recount_pairs: Callable[[], object]) -> Report:
        """Calls `recount_pairs`, logs each metric that the smaller sample withholds, and returns the new report."""
        runner = self._state.runner
        self._context.status.begin_task("recounting pairs over a smaller sample of users")
        previously_withheld = runner.build_report(0).withheld
        recount_pairs()
        report = runner.build_report(REPORT_WORK_BUDGET)
        for metric_name in report.withheld.keys() - previously_withheld.keys():
            log.warning("%s", format_withholding_message(metric_name, report.withheld[metric_name]))
        return report

    def _build_report(self, has_backlog: bool) -> Report:
        """Returns the engine's report.

        The exposure metrics are most of its cost, so during a backlog they are limited to a fraction of the process's
        CPU time. Unlike wall time, that does not advance while the worker waits.
        """
        if has_backlog and time.process_time() < self._exposure_due_cpu_seconds:
            return self._state.runner.build_report(0, may_lag=True)
        started_at = time.monotonic()
        start_cpu_seconds = time.thread_time()
        report = self._state.runner.build_report(REPORT_WORK_BUDGET, may_lag=has_backlog)
        self._report_duration_seconds = time.monotonic() - started_at
        cpu_seconds = time.thread_time() - start_cpu_seconds
        self._exposure_due_cpu_seconds = time.process_time() + _BACKLOG_INTERVAL_FACTOR * cpu_seconds
        return report

    def _enforce_memory_limit(self, report: Report) -> Report:
        """Reduces the pair sample if memory is short. Returns `report`, or a newer one if the pairs were recounted."""
        runner = self._state.runner
        memory_limit = self._state.memory_limit
        is_resample_pending = report.pair_sample not in (None, memory_limit.pair_sample)
        if is_resample_pending or not memory_limit.reduce_pair_sample(report.size):
            return report
        if self._fleet_health:  # The leader learns of the smaller sample, and has all members recount at the same step.
            return report
        return self.resample_pairs(
            lambda: runner.call_with_engine(lambda engine: engine.resample_pairs(memory_limit.pair_sample))
        )

    def _publish_report(self, report: Report) -> None:
        status = self._context.status
        fleet_health = self._fleet_health
        counts_by_stream = {stream: self._state.read_progress.sum_counts(stream) for stream in STREAMS}
        counts_by_stream[RECOMMENDATIONS] += count_lists_dropped_after_decoding(report, self._state.runner.buffer)
        samples = (
            self._state.memory_limit.build_metric_samples() | self._context.checkpoint_writer.build_metric_samples()
        )
        if fleet_health:
            samples |= fleet_health.readings()
        else:
            samples["catching_up"] = {(): float(self._input_health.is_catching_up)}
        # After a rebalance, a fleet replays from its last checkpoint. Prometheus would see that as a counter reset.
        if fleet_health and fleet_health.is_catching_up and status.report and _is_older(report, status.report):
            status.worker_samples = status.worker_samples | samples
            return
        status.timeline.add_report(report)
        status.zone_offset = self._input_health.poll_zone_offset()
        samples |= self._input_health.build_metric_samples(report, counts_by_stream)
        status.report = report
        status.worker_samples = samples


def _is_older(report: Report, other: Report) -> bool:
    return report.interactions < other.interactions or (report.clock or 0) < (other.clock or 0)
