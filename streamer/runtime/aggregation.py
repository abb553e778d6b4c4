"""Decides when the last stage of a step runs: adding its scores to the windows and to drift detection."""

from typing import Protocol

from streamer.engine.engine import Engine, ScoredStep, merge_scored_steps
from streamer.model.drift import Alert
from streamer.model.report import StepResult

_MAX_BATCH_STEPS = 100
_MAX_BATCH_ROWS = 4096


class AggregationPolicy(Protocol):
    def add_step(self, step: ScoredStep) -> StepResult:
        """Takes each scored step, in order, and returns its result."""

    def flush(self) -> None:
        """Aggregates every step that was added and is not aggregated yet."""


class ImmediateAggregation:
    """Aggregates each step when it is added, so its result includes its alerts."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def add_step(self, step: ScoredStep) -> StepResult:
        return self._engine.aggregate_step(step)

    def flush(self) -> None:
        """No step is ever pending."""


class BatchedAggregation:
    """Returns each step's scores at once, but aggregates many small steps together. Alerts accumulate in `alerts`.

    Aggregating ten lists costs nearly as much as aggregating a thousand, and the sums do not depend on the step size.
    """

    def __init__(self, engine: Engine) -> None:
        self.alerts: list[Alert] = []  # It is complete only after `flush`.
        self._engine = engine
        self._pending_steps: list[ScoredStep] = []
        self._pending_row_count = 0

    def add_step(self, step: ScoredStep) -> StepResult:
        sums = step.sums
        self._pending_steps.append(step)
        self._pending_row_count += len(sums.served) + len(sums.settling) + len(sums.interactions)
        if len(self._pending_steps) >= _MAX_BATCH_STEPS or self._pending_row_count >= _MAX_BATCH_ROWS:
            self.flush()
        return StepResult(sums.scores, [], sums.failures)

    def flush(self) -> None:
        steps = self._pending_steps
        self._pending_steps = []
        self._pending_row_count = 0
        if steps:
            self.alerts += self._engine.aggregate_step(merge_scored_steps(steps)).alerts
