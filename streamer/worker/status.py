"""The state that the main thread shares with the web server.

The main thread publishes a report or samples by replacing the attribute, so the server reads it without a lock.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from streamer.diagnostics.timezone.offset import ZoneOffset
from streamer.engine.engine import Engine
from streamer.engine.timeline import Timeline
from streamer.model.metric_samples import MetricSamples
from streamer.model.report import Report
from streamer.settings.values import SECOND_MS
from streamer.web.changes import ChangeRequest

_HEARTBEAT_TIMEOUT_SECONDS = 60


class WorkerStatus:
    def __init__(self, timeline: Timeline) -> None:
        self.report: Report | None = None
        self.timeline = timeline
        self.worker_samples: MetricSamples = {"catching_up": {(): 1}}  # the worker's series, as of the last report
        self.zone_offset: ZoneOffset | None = None
        self.problem: str | None = None  # why the metric values cannot be trusted
        self.pending_task: str | None = "starting"  # the task that must finish before the worker is ready
        self.is_stopping = False
        self.needs_final_checkpoint = False  # If so, a stop signal waits for a final checkpoint.
        self.wake_main_loop: Callable[[], None] = lambda: None
        self.engine_requests: deque[tuple[Callable[[Engine], Any], Future[Any]]] = deque()
        self.change_requests: deque[ChangeRequest] = deque()
        # On the monotonic clock. None during a task whose duration depends on the size of the state.
        self._last_heartbeat_at: float | None = None

    @property
    def metric_samples(self) -> MetricSamples:
        """`worker_samples`, plus the series that must stay current even if the main loop hangs."""
        samples = dict(self.worker_samples)
        zone_offset = self.zone_offset
        if zone_offset:
            samples |= zone_offset.build_metric_samples()
        # A restart does not fix a wrong time zone, so it lowers this gauge without failing the probes.
        has_wrong_zone = bool(zone_offset and not zone_offset.is_repaired)
        samples["healthy"] = {(): float(not self.get_health_problem() and not has_wrong_zone)}
        if self.report and self.report.clock is not None:
            samples["clock_delay_seconds"] = {(): time.time() - self.report.clock / SECOND_MS}
        return samples

    def get_health_problem(self) -> str | None:
        """Returns why /healthz fails, or None if it passes."""
        last_heartbeat_at = self._last_heartbeat_at
        if last_heartbeat_at is not None:
            heartbeat_age_seconds = time.monotonic() - last_heartbeat_at
            if heartbeat_age_seconds > _HEARTBEAT_TIMEOUT_SECONDS:
                return f"the worker's main loop has made no progress for {heartbeat_age_seconds:.0f} s"
        return self.problem

    def get_readiness_problem(self) -> str | None:
        """Returns why /readyz fails, or None if it passes."""
        return "stopping" if self.is_stopping else self.get_health_problem() or self.pending_task

    def submit_to_engine(self, function: Callable[[Engine], Any]) -> Future[Any]:
        """Queues a call of `function` for the main loop, which runs it between steps."""
        future: Future[Any] = Future()
        self.engine_requests.append((function, future))
        self.wake_main_loop()
        return future

    def run_engine_requests(self, engine: Engine) -> None:
        """Runs the calls that `submit_to_engine` has queued. `engine` must be idle."""
        while self.engine_requests:
            function, future = self.engine_requests.popleft()
            _run_unless_cancelled(function, engine, future)

    def submit_change(self, change: ChangeRequest) -> None:
        """Queues `change` for the main loop, which applies it between steps and then saves the state."""
        self.change_requests.append(change)
        self.wake_main_loop()

    def apply_changes(self, engine: Engine) -> list[ChangeRequest]:
        """Applies and returns the queued changes that were not cancelled. `engine` must be idle."""
        applied_changes = []
        while self.change_requests:
            change = self.change_requests.popleft()
            _run_unless_cancelled(change.function, engine, change.applied)
            if not change.applied.cancelled():
                applied_changes.append(change)
        return applied_changes

    def record_heartbeat(self) -> None:
        self._last_heartbeat_at = time.monotonic()

    def begin_task(self, description: str) -> None:
        """Marks the worker as healthy but not ready, so that a liveness probe does not kill it during a long task."""
        self._last_heartbeat_at = None
        self.pending_task = description
        self.problem = None
        self.worker_samples = self.worker_samples | {"catching_up": {(): 1}}


def _run_unless_cancelled(function: Callable[[Engine], Any], engine: Engine, future: Future[Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(engine))
        except Exception as error:
            future.set_exception(error)
