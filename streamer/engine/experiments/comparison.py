"""Pairs each variant with its control, and reports their difference in every list metric and outcome rate.

- A segment's control is the segment with the same labels, except that its `variant_label` has the value `control`.
- Segments are tracked even if no control is set, so that a restart can set one. Sums are kept only with a control.
- Lists are compared by the time at which they were served, in every stage. statistics.py has the estimators.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, ensure_capacity
from streamer.columnar.serialization import SnapshotKey
from streamer.engine.aggregate.partial import SegmentRows
from streamer.engine.aggregate.segments import OTHER_SEGMENT
from streamer.engine.experiments.pending_outcomes import PendingOutcomes
from streamer.engine.experiments.statistics import (
    NO_CONTROL,
    ArmSums,
    add_lists,
    close_minute,
    create_arm_sums,
    estimate_differences,
)
from streamer.engine.metrics.plan import MetricPlan, Stage
from streamer.errors import SettingsError
from streamer.model.events import MIN_TIMESTAMP
from streamer.model.report import Difference
from streamer.settings import Settings
from streamer.settings.values import MINUTE_MS

# The names of the stages are keys in snapshot files.
_SERVED_STAGE = "served"
_SETTLING_STAGE = "settling"
_OUTCOMES_STAGE = "outcomes"


@dataclass(frozen=True)
class ArmSumsCheckpoint:
    """Copies of the arrays of ArmSums, in the same order."""

    run_start_minutes: Annotated[Array, SnapshotKey("began")]
    open_minute: Annotated[Array, SnapshotKey("minute")]
    open_run: Annotated[Array, SnapshotKey("run")]
    open_stratum: Annotated[Array, SnapshotKey("stratum")]
    replicates: Annotated[Array, SnapshotKey("contrasts")]
    list_counts: Annotated[Array, SnapshotKey("lists")]
    moments: Array


@dataclass(frozen=True)
class StageCheckpoint:
    sums: ArmSumsCheckpoint
    columns: list[str]
    minute: int  # the open minute, counted from the epoch


@dataclass(frozen=True)
class AbTestCheckpoint:
    segments: list[list[Any]]  # each segment's index, labels and admission timestamp
    control: list[str | None]  # the settings `variant_label` and `control`
    stages: dict[str, StageCheckpoint]
    pending_outcomes: Annotated[dict[int, Array], SnapshotKey("waiting_outcomes")]


class _Segment(NamedTuple):
    labels: dict[str, str]
    admitted_at: int


class _Pairing(NamedTuple):
    """Both arrays are indexed by segment."""

    control_indices: Array  # NO_CONTROL if the segment is a control, or has none
    first_shared_minutes: Array  # the first minute in which both the variant and its control had a segment


class _StageComparison:
    """Accumulates and compares the metrics of one stage."""

    def __init__(self, stage: Stage[Any]) -> None:
        self._stage = stage
        self._sums = create_arm_sums(len(stage.columns))
        self._open_minute = MIN_TIMESTAMP

    def reserve_segments(self, segment_limit: int) -> None:
        self._sums = ArmSums(*(ensure_capacity(array, segment_limit) for array in self._sums))

    def remove_segment(self, segment: int, pairing: _Pairing) -> None:
        """Clears the sums of `segment`, and the open run of each variant whose control it is."""
        self._sums.open_run[np.flatnonzero(pairing.control_indices == segment)] = 0
        for array in self._sums:
            array[segment] = 0

    def add_rows(self, rows: SegmentRows, pairing: _Pairing) -> None:
        self._open_minute = self._add_rows_to(self._sums, rows, pairing)

    def estimate_metrics(
        self, pairing: _Pairing, variants: Array, provisional_rows: SegmentRows | None
    ) -> Iterator[tuple[str, list[list[float]]]]:
        """Yields each metric's name and, for each of `variants`, a row with the values that are stacked below.

        The estimates include `provisional_rows` and the open stratum. Both are applied to a copy of the sums.
        """
        sums = ArmSums(*(array[: len(pairing.control_indices)].copy() for array in self._sums))
        minute = self._add_rows_to(sums, provisional_rows, pairing) if provisional_rows else self._open_minute
        close_minute(sums, pairing.control_indices, pairing.first_shared_minutes, minute, min_stratum_list_count=1)
        estimates = estimate_differences(sums, variants)
        table = np.stack(
            [
                estimates.difference,
                estimates.difference - estimates.half_width,
                estimates.difference + estimates.half_width,
                estimates.half_width,
                estimates.control_mean,
                estimates.variant_list_count,
                estimates.control_list_count,
            ],
            axis=2,
        )
        for metric in self._stage.formulas:
            rows = table[:, self._stage.metric_indices[metric.name]]
            max_difference = metric.high - metric.low
            rows[:, :3] = rows[:, :3].clip(-max_difference, max_difference)  # the difference and its two limits
            yield metric.name, rows.tolist()

    def create_checkpoint(self) -> StageCheckpoint:
        sums = ArmSumsCheckpoint(*(array.copy() for array in self._sums))
        return StageCheckpoint(sums, self._stage.saved_columns, self._open_minute)

    def restore(self, checkpoint: StageCheckpoint) -> None:
        run_start_minutes, *column_sums = vars(checkpoint.sums).values()
        aligned_sums = (np.array(self._stage.align_columns(array, checkpoint.columns, 0.0)) for array in column_sums)
        self._sums = ArmSums(run_start_minutes.copy(), *aligned_sums)
        self._open_minute = checkpoint.minute

    def _add_rows_to(self, sums: ArmSums, rows: SegmentRows, pairing: _Pairing) -> int:
        """Returns the minute that is open in `sums` afterwards."""
        return add_lists(sums, *pairing, self._open_minute, rows.time, rows.segment, rows.bucket, rows.sums)


class AbTest:
    def __init__(self, settings: Settings, plan: MetricPlan) -> None:
        self._control = settings.control
        self._variant_label = settings.variant_label
        if self._control and self._variant_label not in settings.labels:
            raise SettingsError(
                f"control is a value of the label {self._variant_label}, which is not among labels"
                f" ({', '.join(settings.labels)}): set variant_label to the label that identifies the variant"
            )
        self._shadow_models = settings.shadow_models
        self._segments: dict[int, _Segment] = {}
        self._stages: dict[str, _StageComparison] = {}
        self._pending_outcomes: PendingOutcomes | None = None
        if self._control:
            self._stages[_SERVED_STAGE] = _StageComparison(plan.served)
            self._stages[_SETTLING_STAGE] = _StageComparison(plan.settling)
        if self._control and settings.outcomes:
            self._stages[_OUTCOMES_STAGE] = _StageComparison(plan.outcome_rates)
            self._pending_outcomes = PendingOutcomes(settings, plan.outcome_rates)
        # A cache is None when it must be recomputed.
        self._cached_pairing: _Pairing | None = None
        self._cached_report: tuple[Difference, ...] | None = ()

    def admit_segment(self, segment: int, labels: dict[str, str], timestamp: int) -> None:
        if segment != OTHER_SEGMENT:  # OTHER_SEGMENT is a mixture of variants.
            self._segments[segment] = _Segment(labels, timestamp)
            self._cached_pairing = None

    def remove_segment(self, segment: int) -> None:
        """If `segment` is a control, its variants keep the differences that they have accumulated."""
        for stage in self._stages.values():
            stage.remove_segment(segment, self._ensure_pairing())
        if self._pending_outcomes:
            self._pending_outcomes.remove_segment(segment)
        del self._segments[segment]
        self._cached_pairing = None
        self._cached_report = None

    def add_lists(self, served: SegmentRows, settling: SegmentRows) -> None:
        """In both `served` and `settling`, `time` must be the time at which each list was served."""
        if not self._control:
            return
        for stage_name, rows in ((_SERVED_STAGE, served), (_SETTLING_STAGE, settling)):
            if len(rows):
                self._stages[stage_name].add_rows(rows, self._ensure_pairing())
                self._cached_report = None
        if self._pending_outcomes:
            self._pending_outcomes.add_lists(served)

    def add_outcomes(self, outcomes: SegmentRows, watermark: int) -> None:
        """`outcomes.time` must be the time at which each outcome's list was served."""
        if not self._pending_outcomes:
            return
        self._pending_outcomes.add_outcomes(outcomes)
        if len(outcomes):
            self._cached_report = None
        complete_rows = self._pending_outcomes.pop_complete_rows(watermark)
        self._stages[_OUTCOMES_STAGE].add_rows(complete_rows, self._ensure_pairing())

    def build_report(self) -> tuple[Difference, ...]:
        """Returns the differences, ordered by labels and then by metric. A metric without an interval is omitted."""
        if self._cached_report is None:
            self._cached_report = tuple(self._compute_differences(self._control)) if self._control else ()
        return self._cached_report

    def create_checkpoint(self) -> AbTestCheckpoint:
        return AbTestCheckpoint(
            [[index, segment.labels, segment.admitted_at] for index, segment in self._segments.items()],
            [self._variant_label, self._control],
            {name: stage.create_checkpoint() for name, stage in self._stages.items()},
            self._pending_outcomes.create_checkpoint() if self._pending_outcomes else {},
        )

    def restore(self, checkpoint: AbTestCheckpoint) -> None:
        """If `control` or `variant_label` has changed, only the segments are restored, and the sums start at zero."""
        self._segments = {index: _Segment(labels, admitted_at) for index, labels, admitted_at in checkpoint.segments}
        self._cached_pairing = None
        self._cached_report = None
        if checkpoint.control != [self._variant_label, self._control]:
            return
        for name in self._stages.keys() & checkpoint.stages.keys():
            self._stages[name].restore(checkpoint.stages[name])
        if self._pending_outcomes and _OUTCOMES_STAGE in checkpoint.stages:
            self._pending_outcomes.restore(checkpoint.pending_outcomes, checkpoint.stages[_OUTCOMES_STAGE].columns)

    def _ensure_pairing(self) -> _Pairing:
        """Returns the current pairing, and ensures that every stage has capacity for all of its segments."""
        if self._cached_pairing is None:
            self._cached_pairing = self._pair_segments()
            for stage in self._stages.values():
                stage.reserve_segments(len(self._cached_pairing.control_indices))
        return self._cached_pairing

    def _pair_segments(self) -> _Pairing:
        segment_limit = max(self._segments, default=OTHER_SEGMENT) + 1
        pairing = _Pairing(np.full(segment_limit, NO_CONTROL), np.zeros(segment_limit, np.int64))
        index_by_labels = {frozenset(segment.labels.items()): index for index, segment in self._segments.items()}
        for index, segment in self._segments.items():
            control_labels = segment.labels | {self._variant_label: self._control or ""}
            control_index = index_by_labels.get(frozenset(control_labels.items()), index)
            if control_index != index:
                both_admitted_at = max(segment.admitted_at, self._segments[control_index].admitted_at)
                pairing.control_indices[index] = control_index
                pairing.first_shared_minutes[index] = both_admitted_at // MINUTE_MS
        return pairing

    def _compute_differences(self, control: str) -> Iterator[Difference]:
        pairing = self._ensure_pairing()
        variants = [
            index for index, segment in self._segments.items() if segment.labels[self._variant_label] != control
        ]
        variants.sort(key=lambda index: tuple(self._segments[index].labels.values()))
        variant_indices = np.array(variants, np.int64)
        provisional_rows = {}
        if self._pending_outcomes:
            provisional_rows[_OUTCOMES_STAGE] = self._pending_outcomes.get_incomplete_rows()
        metric_estimates = [
            (stage_name, metric, rows)
            for stage_name, stage in self._stages.items()
            for metric, rows in stage.estimate_metrics(pairing, variant_indices, provisional_rows.get(stage_name))
        ]
        for row_index, variant in enumerate(variants):
            labels = self._segments[variant].labels
            has_shadow_arm = labels.get("model") in self._shadow_models or control in self._shadow_models
            for stage_name, metric, rows in metric_estimates:
                if has_shadow_arm and stage_name == _OUTCOMES_STAGE:  # Users never see a shadow model's lists.
                    continue
                value, low, high, half_width, control_mean, list_count, control_list_count = rows[row_index]
                if math.isfinite(half_width):
                    yield Difference(
                        labels,
                        control,
                        metric,
                        value,
                        low,
                        high,
                        control_mean,
                        int(list_count),
                        int(control_list_count),
                    )
