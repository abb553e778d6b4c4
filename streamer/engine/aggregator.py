"""Turns partial aggregates into metric values for each segment: totals, windows, exposure, drift and A/B differences.

- Partial aggregates are the only input from scoring, so aggregation can run concurrently with the next step's scoring.
- Every component stores its state by segment index. When a segment is evicted, all of them remove it before the index
  is reused.
- The results do not depend on how the events are divided into steps.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import product
from typing import Annotated

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.serialization import SnapshotKey
from streamer.engine.aggregate.exposure import ExposureWindows, ItemAccumulator, PaneCheckpoint
from streamer.engine.aggregate.exposure_metrics import ALL_INTERACTIONS, UPTAKE_GINI, ExposureMetrics, UptakeCheckpoint
from streamer.engine.aggregate.group_sums import (
    INTERACTION_SEGMENT,
    INTERACTION_SOURCE,
    SERVED_SOURCE,
    SETTLING_SOURCE,
    GroupSums,
    GroupSumsCheckpoint,
)
from streamer.engine.aggregate.partial import COUNT, SUM, InteractionSums, PartialAggregate, SegmentRows
from streamer.engine.aggregate.reference_exposure import (
    ItemDescriber,
    ReferenceExposure,
    compute_reference_window_lengths,
)
from streamer.engine.aggregate.segments import OTHER_SEGMENT, SegmentTable, SegmentTableCheckpoint
from streamer.engine.aggregate.windows import WindowSums, WindowSumsCheckpoint
from streamer.engine.deploys import DeployCheckpoint, DeployTracker
from streamer.engine.drift.detector import DetectorCheckpoint, DriftDetector
from streamer.engine.experiments.comparison import AbTest, AbTestCheckpoint
from streamer.engine.metrics.outcomes import OUTCOME_KINDS
from streamer.engine.metrics.plan import MetricPlan
from streamer.engine.stores.items.groups import ItemGroups
from streamer.model.drift import Alert
from streamer.model.events import MAX_TIMESTAMP, MIN_TIMESTAMP
from streamer.model.report import GroupReport, OutcomeSums, SegmentReport
from streamer.settings import Settings

_UNREACHABLE_REASONS = ("unidentified", "stalled")  # the traffic columns that count lists which feedback cannot reach


@dataclass(frozen=True)
class AggregatorCheckpoint:
    watermark: int
    segments: SegmentTableCheckpoint
    served: WindowSumsCheckpoint
    settling: WindowSumsCheckpoint
    exposure: dict[int, dict[int, PaneCheckpoint]]
    drift: DetectorCheckpoint
    ab_test: AbTestCheckpoint
    outcomes: WindowSumsCheckpoint
    uptake: UptakeCheckpoint
    groups: GroupSumsCheckpoint
    deploys: Annotated[DeployCheckpoint | None, SnapshotKey("deploys", omit_if_none=True)] = None


class Aggregator:
    def __init__(
        self,
        settings: Settings,
        plan: MetricPlan,
        get_item_code_limit: Callable[[], int],
        describe_items: ItemDescriber,
        item_groups: ItemGroups,
    ) -> None:
        self.watermark = MIN_TIMESTAMP
        self._window_lengths = settings.windows  # milliseconds, by the window's name
        self._outcome_names = list(settings.outcomes)
        # Reports index the columns of the served stage and then those of the settling stage, as one array.
        column_names = [*plan.served.columns, *plan.settling.columns]
        self._metric_columns = {name: column_names.index(name) for name in plan.list_metrics}
        self._traffic_columns = {
            name: column for column, name in enumerate(column_names) if name not in self._metric_columns
        }

        window_lengths = list(settings.windows.values())
        self._segments = SegmentTable(settings)
        self._served = WindowSums(plan.served, window_lengths)
        self._settling = WindowSums(plan.settling, window_lengths)
        self._outcomes = WindowSums(plan.outcomes, window_lengths=[])
        self._groups = GroupSums(settings, item_groups)
        # The drift detector fills `_exposure`, because it reads the windows as of each minute that it evaluates.
        exposure_lengths = [
            *(window_lengths if plan.exposure_metrics else ()),
            *compute_reference_window_lengths(settings),
        ]
        self._exposure = ExposureWindows(exposure_lengths, ItemAccumulator(get_item_code_limit))
        self._exposure_metrics = ExposureMetrics(plan.exposure_metrics, window_lengths, self._exposure)
        self.drift = DriftDetector(settings, plan, ReferenceExposure(settings, self._exposure, describe_items))
        self.ab_test = AbTest(settings, plan)
        self.deploys = DeployTracker(self._segments.get_labels)
        self._register_segment(OTHER_SEGMENT, MIN_TIMESTAMP)

    def add_lists(
        self, served: PartialAggregate, settling: PartialAggregate, interaction_timestamps: Array, watermark: int
    ) -> list[Alert]:
        """Adds the lists of one step, and advances to `watermark`. Returns the drift alerts that this produces.

        The step is split at each possible eviction, so that its size does not decide which labels get the segment.
        """
        alerts: list[Alert] = []
        while True:
            for segment, admitted_at in self._segments.admit_new_labels(served):
                self._register_segment(segment, admitted_at)
            evict_at, idle_segment = self._segments.find_next_eviction(served)
            if evict_at == MAX_TIMESTAMP:
                return alerts + self._add_rows(served, settling, interaction_timestamps, watermark)
            if evict_at <= self.watermark:
                self._evict_segment(idle_segment)
                continue
            served_split = int(served.time.searchsorted(evict_at))
            settling_split = int(settling.time.searchsorted(evict_at))
            earlier_timestamps, interaction_timestamps = np.split(
                interaction_timestamps, [interaction_timestamps.searchsorted(evict_at)]
            )
            alerts += self._add_rows(served[:served_split], settling[:settling_split], earlier_timestamps, evict_at)
            served = served[served_split:]
            settling = settling[settling_split:]

    def add_interactions(self, sums: InteractionSums, watermark: int) -> None:
        self._exposure_metrics.add_interactions(sums, watermark)
        segments = np.full(len(sums), INTERACTION_SEGMENT, np.int32)
        self._groups.add_rows(INTERACTION_SOURCE, sums.time, segments, sums.groups, watermark)

    def add_outcomes(self, outcomes: PartialAggregate) -> None:
        """Must be called after `add_lists` for the same step."""
        rows = SegmentRows(outcomes.served_at, self._segments.assign_segments(outcomes), outcomes.bucket, outcomes.sums)
        self._outcomes.add_rows(rows, self.watermark, self._segments.index_limit)
        self.ab_test.add_outcomes(rows, self.watermark)

    def build_segment_reports(
        self,
        is_known_item: Array,
        work_budget: int | None,
        withheld_metrics: Collection[str],
        exposure_window_lengths: Collection[int] | None = None,
    ) -> tuple[SegmentReport, ...]:
        """Returns a report for each segment that has lists, ordered by labels.

        `work_budget` limits the rows of exposure that are read; the remaining segments keep their previous exposure
        metrics. With `exposure_window_lengths`, only those windows have exposure metrics.
        """
        segment_limit = self._segments.index_limit
        stages = (self._served, self._settling)
        totals = np.concatenate([stage.get_totals(segment_limit) for stage in stages], axis=2)
        sums_by_window = {
            window_ms: np.concatenate([stage.sum_window(window_ms, segment_limit) for stage in stages], axis=2)
            for window_ms in self._window_lengths.values()
        }
        length_sums = {
            window_ms: sums_by_window[window_ms][:, :, self._traffic_columns["length"]]
            for window_ms in exposure_window_lengths or sums_by_window
        }
        self._exposure_metrics.refresh_values(length_sums, is_known_item, work_budget)
        reports = [
            self._build_segment_report(segment, totals, sums_by_window, withheld_metrics)
            for segment in self._segments.indices
            if totals[segment, COUNT, self._traffic_columns["lists"]]
        ]
        return tuple(sorted(reports, key=lambda report: tuple(report.labels.values())))

    def build_group_reports(self) -> tuple[GroupReport, ...]:
        segments = sorted(self._segments.indices, key=lambda index: tuple(self._segments.get_labels(index).values()))
        return tuple(self._groups.build_reports({segment: self._segments.get_labels(segment) for segment in segments}))

    def get_interaction_gini(self) -> dict[str, float]:
        """Returns the `uptake_gini` of all interactions by window name, as of the last `build_segment_reports`."""
        return {
            window: values[UPTAKE_GINI]
            for window, window_ms in self._window_lengths.items()
            if (values := self._exposure_metrics.get_values(ALL_INTERACTIONS, window_ms))
        }

    def compute_mean_list_length(self) -> float | None:
        """Returns the mean length of the non-empty lists in the shortest window that has any."""
        for window_ms in sorted(self._window_lengths.values()):
            sums = self._served.sum_window(window_ms, self._segments.index_limit)
            item_count, list_count = sums[:, :, self._traffic_columns["length"]].sum(axis=0)
            if list_count:
                return float(item_count / list_count)
        return None

    def mark_items(self, is_in_use: Array) -> None:
        """Sets `is_in_use` for every item code that the aggregates refer to, so that the code is not freed."""
        self._exposure.mark_items(is_in_use)
        self._exposure_metrics.mark_items(is_in_use)
        self.drift.mark_items(is_in_use)

    def create_checkpoint(self) -> AggregatorCheckpoint:
        return AggregatorCheckpoint(
            watermark=self.watermark,
            segments=self._segments.create_checkpoint(),
            served=self._served.create_checkpoint(),
            settling=self._settling.create_checkpoint(),
            exposure=self._exposure.create_checkpoint(),
            drift=self.drift.create_checkpoint(),
            ab_test=self.ab_test.create_checkpoint(),
            outcomes=self._outcomes.create_checkpoint(),
            uptake=self._exposure_metrics.create_checkpoint(),
            groups=self._groups.create_checkpoint(),
            deploys=self.deploys.create_checkpoint(),
        )

    def restore(self, checkpoint: AggregatorCheckpoint) -> None:
        self.watermark = checkpoint.watermark
        self._segments.restore(checkpoint.segments)
        self._served.restore(checkpoint.served, self.watermark)
        self._settling.restore(checkpoint.settling, self.watermark)
        self._exposure.restore(checkpoint.exposure, self.watermark)
        self.drift.restore(checkpoint.drift)
        self.ab_test.restore(checkpoint.ab_test)
        self._outcomes.restore(checkpoint.outcomes, self.watermark)
        self._exposure_metrics.restore(checkpoint.uptake, self.watermark)
        self._groups.restore(checkpoint.groups, self.watermark)
        if checkpoint.deploys:
            self.deploys.restore(checkpoint.deploys)

    def _add_rows(
        self, served: PartialAggregate, settling: PartialAggregate, interaction_timestamps: Array, watermark: int
    ) -> list[Alert]:
        """Passes rows to every component. No segment may be evicted before `watermark`."""
        self.watermark = watermark
        served_segments = self._segments.assign_segments(served)
        settling_segments = self._segments.assign_segments(settling)
        served_rows = SegmentRows(served.time, served_segments, served.bucket, served.sums)
        settling_rows = SegmentRows(settling.time, settling_segments, settling.bucket, settling.sums)
        self._served.add_rows(served_rows, watermark, self._segments.index_limit)
        self._settling.add_rows(settling_rows, watermark, self._segments.index_limit)
        self._exposure_metrics.add_relevant_items(settling.time, settling_segments, settling.items, watermark)
        self._groups.add_rows(SERVED_SOURCE, served.time, served_segments, served.groups, watermark)
        self._groups.add_rows(SETTLING_SOURCE, settling.time, settling_segments, settling.groups, watermark)
        self.ab_test.add_lists(served_rows, replace(settling_rows, time=settling.served_at))
        alerts = self.drift.add_lists(
            [served, settling], [served_segments, settling_segments], interaction_timestamps, watermark
        )
        return self.deploys.add_lists(served, served_segments, alerts)

    def _register_segment(self, segment: int, admitted_at: int) -> None:
        self.drift.add_segment(segment, self._segments.get_labels(segment))
        self.ab_test.admit_segment(segment, self._segments.get_labels(segment), admitted_at)

    def _evict_segment(self, segment: int) -> None:
        self._segments.remove_segment(segment)
        self._served.remove_segment(segment)
        self._settling.remove_segment(segment)
        self._exposure.remove_segment(segment)
        self.drift.remove_segment(segment)
        self.ab_test.remove_segment(segment)
        self._exposure_metrics.remove_segment(segment)
        self._groups.remove_segment(segment)
        self._outcomes.remove_segment(segment)
        self.deploys.retain_segments(self._segments.indices)

    def _build_segment_report(
        self, segment: int, totals: Array, sums_by_window: dict[int, Array], withheld_metrics: Collection[str]
    ) -> SegmentReport:
        """`totals` and the values of `sums_by_window` are [segment, SUM or COUNT, column]."""
        rolling_values = {}
        rolling_list_counts = {}
        for window, window_ms in self._window_lengths.items():
            sums, counts = sums_by_window[window_ms][segment].tolist()
            means = {
                metric: sums[column] / counts[column]
                for metric, column in self._metric_columns.items()
                if counts[column] and metric not in withheld_metrics
            }
            rolling_values[window] = means | self._exposure_metrics.get_values(segment, window_ms)
            rolling_list_counts[window] = int(counts[self._traffic_columns["lists"]])
        traffic = _select_sums_and_counts(totals[segment], self._traffic_columns)
        list_count = traffic["lists"][COUNT]
        return SegmentReport(
            labels=self._segments.get_labels(segment),
            lists=list_count,
            empty_lists=list_count - traffic["length"][COUNT],  # An empty list has no value for `length`.
            unreachable={reason: int(traffic[reason][SUM]) for reason in _UNREACHABLE_REASONS},
            totals=_select_sums_and_counts(totals[segment], self._metric_columns),
            traffic=traffic,
            latest_traffic=_select_sums_and_counts(sums_by_window[min(sums_by_window)][segment], self._traffic_columns),
            rolling=rolling_values,
            rolling_lists=rolling_list_counts,
            outcomes=self._build_outcome_sums(segment),
        )

    def _build_outcome_sums(self, segment: int) -> tuple[OutcomeSums, ...]:
        counts_and_values = self._outcomes.get_totals(self._segments.index_limit)[segment, SUM].reshape(-1, 2).tolist()
        outcome_kinds = product(self._outcome_names, OUTCOME_KINDS)
        return tuple(
            OutcomeSums(outcome, kind, int(count), value)
            for (outcome, kind), (count, value) in zip(outcome_kinds, counts_and_values, strict=True)
        )


def _select_sums_and_counts(segment_sums: Array, columns: dict[str, int]) -> dict[str, tuple[float, int]]:
    """Returns the sum and count of each of `columns`, by name. `segment_sums` is [SUM or COUNT, column]."""
    sums, counts = segment_sums.tolist()
    return {name: (sums[column], int(counts[column])) for name, column in columns.items()}
