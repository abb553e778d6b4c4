"""Drives the engine for `run`, `replay`, `backfill` and the Python API.

The runner cuts steps from its reorder buffer and hands them to its executor, which updates the stores and scores the
lists. Meanwhile the caller's thread decodes the next batch and aggregates the finished steps.

- A runner is used from one thread.
- Steps are aggregated in the order in which they were started.
- At most MAX_STEPS_IN_FLIGHT steps are in flight (started and not yet collected) when a method returns.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, Self

from streamer.engine.engine import Engine, ScoredStep
from streamer.event_time.reorder_buffer import ReorderBuffer
from streamer.model.events import MAX_TIMESTAMP, CatalogueEntries, InteractionBatch, RecommendationBatch, Step
from streamer.model.explanation import Explanation
from streamer.model.metrics import MetricFailure
from streamer.model.report import Report, StepResult
from streamer.runtime.aggregation import AggregationPolicy, ImmediateAggregation
from streamer.runtime.checkpoint import ReaderCheckpoint, RunnerCheckpoint
from streamer.runtime.compatibility import adapt_buffer_checkpoint, check_changed_settings, get_fixed_settings
from streamer.runtime.executor import MAX_STEPS_IN_FLIGHT, StepExecutor, ThreadExecutor

log = logging.getLogger(__name__)
_FAILURE_LOG_INTERVAL_SECONDS = 60


class StepListener(Protocol):
    """Reads the engine at watermarks of its own choice, without making the runner wait for the steps in flight."""

    def choose_boundary(self, watermark: int, target: int) -> int:
        """Returns the timestamp that the next step from `watermark` towards `target` must not cross."""

    def on_step_start(self, step: Step) -> bool:
        """Returns whether the listener will read the engine after `step`, which then needs a summary."""

    def on_step_end(self, watermark: int) -> None:
        """Is called after the step that ends at `watermark` was aggregated."""


class Runner:
    """Add events to `buffer`, and then advance the watermark. `on_result` gets each step's result, in order."""

    def __init__(
        self,
        engine: Engine,
        buffer_capacity: int | None = None,
        *,
        executor: StepExecutor | None = None,
        aggregation: AggregationPolicy | None = None,
        listener: StepListener | None = None,
    ) -> None:
        """`engine` must be new. Afterwards it is used only through the runner and the parts that are passed here."""
        self.settings = engine.settings
        self.plan = engine.plan
        self.buffer = ReorderBuffer(self.settings.settle_delay_ms, buffer_capacity)
        self.on_result: Callable[[StepResult], object] = lambda result: None
        self._engine = engine
        self._executor = executor or ThreadExecutor(engine)
        self._aggregation = aggregation or ImmediateAggregation(engine)
        self._listener = listener
        self._in_flight: deque[Future[ScoredStep]] = deque()
        self._failure_logged_at: dict[str, float] = {}  # monotonic seconds, by the name of the metric or column

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._executor.shutdown()

    @property
    def is_idle(self) -> bool:
        """Whether the executor has finished every step that was started."""
        return all(future.done() for future in self._in_flight)

    def start_next_step(
        self, target: int, max_events: int | None = None, require_full_step: bool = False
    ) -> Step | None:
        """Starts the next step towards the watermark `target` and returns it, or returns None if there is none.

        With `require_full_step`, the last events before `target` stay in the buffer until they fill a step.
        """
        boundary = self._listener.choose_boundary(self.buffer.watermark, target) if self._listener else MAX_TIMESTAMP
        if boundary < target:
            step = self.buffer.pop_step(boundary, max_events)
        else:
            step = self.buffer.pop_step(target, max_events, require_full_step)
        if step:
            self.start_step(step)
        self.collect_finished_steps()
        return step

    def start_step(self, step: Step) -> None:
        """Starts a step that was cut from `buffer`. Blocks while more than MAX_STEPS_IN_FLIGHT steps are in flight."""
        needs_summary = self._listener.on_step_start(step) if self._listener else False
        if self._engine.has_ids_to_free:
            self.wait_until_idle()
            self._executor.free_unused_ids()
        self._in_flight.append(self._executor.submit_step(step, self._in_flight, needs_summary))
        while len(self._in_flight) > MAX_STEPS_IN_FLIGHT:
            self._collect_oldest_step()

    def collect_finished_steps(self) -> None:
        """Aggregates the steps that the executor has finished, without blocking."""
        while self._in_flight and self._in_flight[0].done():
            self._collect_oldest_step()

    def advance_watermark(self, watermark: int, is_final: bool = False) -> None:
        """Applies all events before `watermark`, and waits for the results. If `is_final`, all open lists settle."""
        while self.start_next_step(watermark):
            pass
        if is_final:
            self.start_step(
                Step(InteractionBatch.empty(), RecommendationBatch.empty(), self.buffer.watermark, is_final=True)
            )
        self._collect_all_steps()

    def wait_until_idle(self) -> None:
        """Returns when every step that was started has passed all stages of the engine."""
        self._collect_all_steps()
        self._aggregation.flush()

    def call_with_engine[Result](self, function: Callable[[Engine], Result]) -> Result:
        """Waits until the engine is idle, and returns `function(engine)`."""
        self.wait_until_idle()
        return function(self._engine)

    def build_report(self, work_budget: int | None = None, may_lag: bool = False) -> Report:
        """With `may_lag`, the report may omit the steps in flight, because waiting for them would stall decoding."""
        if self._executor.is_distributed:
            return self._engine.build_report(work_budget, from_summary=True)
        if not (may_lag and self._engine.has_summary):
            self.wait_until_idle()
        return self._engine.build_report(work_budget, from_summary=bool(self._in_flight))

    def explain_list(self, recommendation: RecommendationBatch) -> Explanation:
        """See `Engine.explain_list`. Failures of custom metrics are logged."""
        self.wait_until_idle()
        explanation, failures = self._engine.explain_list(recommendation)
        self._log_failures(failures)
        return explanation

    def update_catalogue(self, entries: CatalogueEntries) -> None:
        self.wait_until_idle()
        self._engine.update_catalogue(entries)

    def create_checkpoint(
        self, reader: ReaderCheckpoint | None = None, allow_incremental: bool = False
    ) -> RunnerCheckpoint:
        """Finishes the steps in flight, and returns a checkpoint with deferred serialization.

        `reader` is the state of the Kafka consumer, if there is one. `Engine.create_checkpoint` describes
        `allow_incremental`.
        """
        self.wait_until_idle()
        return RunnerCheckpoint(
            settings=get_fixed_settings(self.settings, include_topics=reader is not None),
            engine=self._engine.create_checkpoint(allow_incremental),
            buffer=self.buffer.create_checkpoint(),
            reader=reader,
            erasure_count=self._engine.erasure_count,
        )

    def restore(self, checkpoint: RunnerCheckpoint, pair_sample: float | None = None) -> None:
        """Loads a full checkpoint into a new runner. Raises StateError if it was saved under incompatible settings."""
        changed_settings = check_changed_settings(self.settings, checkpoint.settings)
        new_columns = self._executor.restore(checkpoint.engine, pair_sample, history_only=bool(changed_settings))
        for name in new_columns:
            log.warning("the column %s is new, and starts from each user's latest interaction with each item", name)
        self.buffer.restore(adapt_buffer_checkpoint(checkpoint.buffer, changed_settings))

    def _collect_all_steps(self) -> None:
        while self._in_flight:
            self._collect_oldest_step()

    def _collect_oldest_step(self) -> None:
        scored_step = self._executor.wait_for_step(self._in_flight.popleft())
        result = self._aggregation.add_step(scored_step)
        self._log_failures(result.failures)
        self.on_result(result)
        if self._listener:
            self._listener.on_step_end(scored_step.sums.watermark)

    def _log_failures(self, failures: list[MetricFailure]) -> None:
        """Logs at most one failure for each metric or column in each _FAILURE_LOG_INTERVAL_SECONDS."""
        now = time.monotonic()
        for name, cause in failures:
            logged_at = self._failure_logged_at.get(name)
            if logged_at is None or now >= logged_at + _FAILURE_LOG_INTERVAL_SECONDS:
                self._failure_logged_at[name] = now
                log.error("%s has failed, and has no value for this batch: %s", name, cause)
