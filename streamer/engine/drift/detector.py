"""The entry point of drift detection. It reads only partial aggregates, and decides at whole minutes of event time.

Invariants:
- All minutes before `_minute` have been evaluated. The observations of `_minute` itself are in the accumulators.
- Between calls, no series has a `pending_event`.
- The compiled loop never runs past a minute at which scheduled work is due. So the results do not depend on batches.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.serialization import SnapshotKey
from streamer.engine.aggregate.partial import PartialAggregate
from streamer.engine.aggregate.reference_exposure import ReferenceExposure, WeeklySummaries
from streamer.engine.aggregate.segments import OTHER_SEGMENT
from streamer.engine.drift.baseline import update_baseline
from streamer.engine.drift.calibration import update_thresholds
from streamer.engine.drift.evaluation import evaluate_minutes
from streamer.engine.drift.incidents import IncidentManager
from streamer.engine.drift.new_models import can_warm_start, warm_start
from streamer.engine.drift.observations import POPULATION_ROW, accumulate_observations, build_observation_batch
from streamer.engine.drift.registry import MonitoredSeries, SeriesRegistry
from streamer.engine.drift.review import review_incident
from streamer.engine.drift.saved_series import from_saved_arrays, to_saved_arrays
from streamer.engine.drift.series import (
    EVENT_FIRST_OBSERVATION,
    EVENT_NONE,
    STATE_NORMAL,
    clear_history,
    initialize_series,
    interpolate_daily_factor,
    reset_baseline,
    reset_windows,
)
from streamer.engine.drift.thresholds import POPULATION_METRIC
from streamer.engine.drift.time_units import MINUTES_PER_DAY, MINUTES_PER_WEEK
from streamer.engine.drift.traces import build_trace
from streamer.engine.drift.traffic.evaluation import TrafficBatch
from streamer.engine.drift.traffic.monitor import TrafficCheckpoint, TrafficMonitor
from streamer.engine.drift.verdicts import build_verdict
from streamer.engine.metrics.plan import MetricPlan
from streamer.model.drift import TRAFFIC_METRIC, Alert, DriftReport, Incident, Trace, Verdict
from streamer.settings import Settings
from streamer.settings.values import MINUTE_MS

STALE_IDLE_MINUTES = 3 * MINUTES_PER_DAY  # A series that is idle for this long loses its observations and its baseline.
EXPIRED_IDLE_MINUTES = 2 * MINUTES_PER_WEEK  # After this long, it loses all history.
# The relative width of the prior around a series' last value, after each of these events.
STALE_PRIOR_TOLERANCE = 0.25
POPULATION_SHIFT_PRIOR_TOLERANCE = 0.1


@dataclass(frozen=True)
class DetectorCheckpoint:
    minute: int
    labels: dict[int, dict[str, str]]  # by segment
    definitions: dict[str, str]  # by metric
    monitored_series: Annotated[
        list[tuple[dict[str, str], str, tuple[Incident, ...]]], SnapshotKey("watches")
    ]  # the labels, metric and incidents of each series
    series_arrays: Annotated[dict[str, Array], SnapshotKey("series")]  # see `saved_series`
    weekly_summaries: Annotated[WeeklySummaries, SnapshotKey("weeks")]
    pending_alerts: Annotated[list[Alert], SnapshotKey("untold")]  # alerts that have not been returned yet
    traffic: Annotated[TrafficCheckpoint | None, SnapshotKey("traffic", omit_if_none=True)]  # None before format 3


class DriftDetector:
    def __init__(self, settings: Settings, plan: MetricPlan, reference_exposure: ReferenceExposure) -> None:
        self._plan = plan
        self._reference_exposure = reference_exposure
        self._definitions = {metric: plan.describe_definition(metric) for metric in plan.monitored_metrics}
        self._registry = SeriesRegistry(settings, plan)
        self._incidents = IncidentManager(settings.shadow_models)
        self._excluded_days = [
            day for first_day, last_day in settings.drift_excluded_dates or () for day in range(first_day, last_day + 1)
        ]
        self._traffic = TrafficMonitor(
            settings, self._excluded_days, plan.monitors_traffic, self._incidents.queue_alert
        )
        self._minute = 0
        self._cached_report: DriftReport | None = None

    def add_segment(self, segment: int, labels: dict[str, str]) -> None:
        self._registry.add_segment(segment, labels)
        self._traffic.add_segment(segment, labels)
        self._cached_report = None

    def remove_segment(self, segment: int) -> None:
        del self._registry.labels_by_segment[segment]
        self._relink_segments()
        self._traffic.relink_segments(self._registry.labels_by_segment)
        self._reference_exposure.remove_segment(segment)

    def add_lists(
        self, stages: list[PartialAggregate], segments: list[Array], interaction_timestamps: Array, watermark: int
    ) -> list[Alert]:
        """Evaluates every minute that ends by `watermark`, and returns the new alerts.

        `stages` are the served and the settling stage, and `segments` has the segment of each of their rows.
        `interaction_timestamps` are sorted. This method also feeds the served lists to the reference exposure,
        so that a cause sees only the lists before it.
        """
        served_lists, settling_lists = stages
        served_segments, settling_segments = segments
        fed_row_count = 0

        def feed_exposure(end_row: int, timestamp: int) -> None:
            nonlocal fed_row_count
            rows = slice(fed_row_count, end_row)
            times = served_lists.time[rows]
            self._reference_exposure.exposure.add_rows(
                times, served_segments[rows], served_lists.items[rows], timestamp
            )
            fed_row_count = end_row

        watermark_minute = watermark // MINUTE_MS
        traffic = TrafficBatch(served_lists.time, served_segments, interaction_timestamps, np.zeros(2, np.int64))
        if self._plan.monitored_metrics:
            table = self._registry.table
            series_rows = self._registry.series_rows
            served = build_observation_batch(self._plan, served_lists, served_segments, is_served_stage=True)
            settling = build_observation_batch(self._plan, settling_lists, settling_segments, is_served_stage=False)
            while self._minute < watermark_minute:
                scheduled_minute = self._find_next_scheduled_minute(limit=watermark_minute + 1)
                end_minute = min(scheduled_minute, watermark_minute)
                self._minute = evaluate_minutes(table, series_rows, served, settling, self._minute, end_minute)
                self._traffic.advance(traffic, self._minute)
                self._cached_report = None
                has_incident_changed = self._handle_pending_events()
                if has_incident_changed or self._minute == scheduled_minute:
                    timestamp = self._minute * MINUTE_MS
                    feed_exposure(int(served_lists.time.searchsorted(timestamp)), timestamp)
                    self._run_scheduled_work()
            accumulate_observations(table, series_rows, served, self._minute)
            accumulate_observations(table, series_rows, settling, self._minute)
        elif self._plan.monitors_traffic and self._minute < watermark_minute:
            self._minute = watermark_minute
            self._cached_report = None
        if self._plan.monitored_metrics or self._plan.monitors_traffic:
            self._traffic.advance(traffic, self._minute)
        feed_exposure(len(served_lists), watermark)
        return self._incidents.pop_alerts()

    def accept(self, labels: dict[str, str], metric: str | None = None, undo: bool = False) -> int:
        """Accepts the current level of the series that match `labels` and `metric`, and of their groups, as normal.

        With `undo`, it reverts their last acceptance. Returns the number of series concerned. Traffic is concerned only
        while it has an incident.
        """
        matches = [
            monitored for monitored in self._registry.list_series() if labels.items() <= monitored.labels.items()
        ]
        groups = [match.get_group() for match in matches]
        candidates = [monitored for monitored in dict.fromkeys(matches + groups) if metric in (None, monitored.metric)]
        if undo:
            selected = [monitored for monitored in candidates if monitored.record["acceptance_minute"]]
            for monitored in selected:
                self._incidents.undo_acceptance(monitored, self._minute)
        else:
            selected = [monitored for monitored in candidates if monitored.record["first_minute"]]
            for monitored in selected:
                self._incidents.accept(monitored, self._minute)
        self._cached_report = None
        if metric not in (None, TRAFFIC_METRIC):
            return len(selected)
        traffic_groups = [group for group in self._traffic.list_monitored_groups() if labels.items() <= group.items()]
        traffic_groups += [
            self._registry.rollout_labels.mask(match.labels) for match in matches if match.rollout_series
        ]
        return len(selected) + self._traffic.accept(traffic_groups, undo)

    def reset_pair_metrics(self) -> None:
        """Resets the metrics that read pair counts, because counting pairs over another sample of users moves them."""
        for monitored in self._registry.list_series():
            if monitored.metric != POPULATION_METRIC and self._plan.is_pair_metric(monitored.metric):
                self._reset_series(monitored)

    def mark_items(self, in_use: Array) -> None:
        """Sets `in_use` for each item index that drift detection still refers to."""
        in_use[self._registry.table["previous_list_items"]] = True
        self._reference_exposure.mark_items(in_use)

    def build_report(self) -> DriftReport:
        if self._cached_report is None:
            population = self._registry.population
            verdicts = [self._build_series_verdict(monitored) for monitored in self._list_reported_series()]
            population_verdict = build_verdict(population, population.record, self._minute) if verdicts else None
            verdicts += self._traffic.build_verdicts()
            verdicts.sort(key=lambda verdict: tuple(verdict.labels.values()))
            self._cached_report = DriftReport(tuple(verdicts), population_verdict)
        return self._cached_report

    def get_trace(self, labels: dict[str, str], metric: str) -> Trace | None:
        """Returns the plot of one series, or None if there is no such series. The population matches any `labels`."""
        for monitored in self._registry.list_series():
            if monitored.metric == metric and monitored.labels in (labels, {}):
                return build_trace(monitored.record, self._minute)
        return self._traffic.get_trace(labels) if metric == TRAFFIC_METRIC else None

    def create_checkpoint(self) -> DetectorCheckpoint:
        all_series = self._registry.list_series()
        return DetectorCheckpoint(
            self._minute,
            dict(self._registry.labels_by_segment),
            self._definitions,
            [(monitored.labels, monitored.metric, monitored.incidents) for monitored in all_series],
            to_saved_arrays(self._registry.table, [monitored.row for monitored in all_series]),
            self._reference_exposure.weekly_summaries,
            list(self._incidents.pending_alerts),
            self._traffic.create_checkpoint(),
        )

    def restore(self, checkpoint: DetectorCheckpoint) -> None:
        """Restores `checkpoint` under the current settings.

        A metric that is no longer monitored, or whose definition has changed, resolves its incidents and starts again.
        """
        self._minute = checkpoint.minute
        self._reference_exposure.weekly_summaries = checkpoint.weekly_summaries
        self._incidents.pending_alerts = list(checkpoint.pending_alerts)
        self._registry.labels_by_segment = dict(checkpoint.labels)
        self._registry.table = from_saved_arrays(checkpoint.series_arrays, len(checkpoint.monitored_series))
        self._registry.series_by_row = {
            row: MonitoredSeries(row, labels, metric, incidents)
            for row, (labels, metric, incidents) in enumerate(checkpoint.monitored_series)
        }
        self._relink_segments()
        self._traffic.restore(checkpoint.traffic, checkpoint.labels, checkpoint.minute)

        is_drift_disabled = not self._definitions
        for monitored in self._registry.list_series():
            is_redefined = checkpoint.definitions.get(monitored.metric) != self._definitions.get(monitored.metric)
            if is_redefined or is_drift_disabled:
                self._reset_series(monitored)
            else:
                self._apply_changed_bounds(monitored)
        self._reset_after_excluded_dates()

    def _build_series_verdict(self, monitored: MonitoredSeries) -> Verdict:
        has_recent_lists = self._traffic.has_recent_lists(monitored.segments, monitored.record["last_tick_minute"])
        return build_verdict(monitored, self._registry.population.record, self._minute, has_recent_lists)

    def _list_reported_series(self) -> list[MonitoredSeries]:
        """Returns the series by labels and metric. Those of the overflow segment appear once it has an observation."""
        segment_series = self._registry.list_series()[1:]
        observed_labels = {
            tuple(monitored.labels.values()) for monitored in segment_series if monitored.record["first_minute"]
        }
        reported = [
            monitored
            for monitored in segment_series
            if OTHER_SEGMENT not in monitored.segments or tuple(monitored.labels.values()) in observed_labels
        ]
        return sorted(
            reported,
            key=lambda monitored: (*monitored.labels.values(), self._plan.monitored_metrics.index(monitored.metric)),
        )

    def _relink_segments(self) -> None:
        self._cached_report = None
        for unused in self._registry.relink_segments():
            self._incidents.resolve(unused, self._minute)
            self._registry.remove_series(unused)

    def _reset_series(self, monitored: MonitoredSeries) -> None:
        """Resolves any open incident. The series starts learning again with its next observation."""
        self._incidents.resolve(monitored, self._minute)
        clear_history(monitored.record)
        self._cached_report = None

    def _apply_changed_bounds(self, monitored: MonitoredSeries) -> None:
        """Updates or resolves an incident that was opened under another `drift_floor` or `drift_ceiling`."""
        series = monitored.record
        thresholds = series["thresholds"]
        if series["is_below_floor"] and monitored.incidents[-1].floor != thresholds["floor"]:
            series["is_below_floor"] = series["value"] < thresholds["floor"]
            self._incidents.sync_incidents(monitored, self._minute)
        elif series["is_above_ceiling"] and monitored.incidents[-1].ceiling != thresholds["ceiling"]:
            series["is_above_ceiling"] = series["value"] > thresholds["ceiling"]
            self._incidents.sync_incidents(monitored, self._minute)

    def _handle_pending_events(self) -> bool:
        """Handles the events at which the compiled loop stopped. Returns whether any of them concerned an incident."""
        has_incident_changed = False
        for row in np.flatnonzero(self._registry.table["pending_event"]).tolist():
            monitored = self._registry.series_by_row[row]
            series = monitored.record
            event = series["pending_event"]
            series["pending_event"] = EVENT_NONE
            if event == EVENT_FIRST_OBSERVATION:
                initialize_series(series, self._minute)
                if monitored.rollout_series:
                    self._warm_start(monitored, [monitored.labels])
                continue
            self._incidents.handle_event(monitored, event, self._minute)
            has_incident_changed = True
            if row == POPULATION_ROW and series["state"] == STATE_NORMAL:
                self._reset_after_population_shift()
        return has_incident_changed

    def _warm_start(self, monitored: MonitoredSeries, label_sets: list[dict[str, str]]) -> None:
        """Compares a new series with the segments that differ from any of `label_sets` only in rollout labels."""
        if can_warm_start(monitored.record):
            registry = self._registry
            candidates = [
                other for labels in label_sets for other in registry.list_rollout_series(labels, monitored.metric)
            ]
            warm_start(monitored, candidates, registry.rollout_labels.model_labels, self._minute)

    def _warm_start_replacements(self) -> None:
        """Compares the series of each new traffic group with those of the groups that it has replaced."""
        for labels in self._traffic.list_new_groups():
            if replaced_groups := self._traffic.list_replaced_groups(labels):
                for metric in self._definitions:
                    for monitored in self._registry.list_rollout_series(labels, metric):
                        self._warm_start(monitored, replaced_groups)

    def _reset_after_population_shift(self) -> None:
        """Another number of users gives every metric another level, so each series starts from its current value."""
        for monitored in self._registry.list_series()[1:]:
            series = monitored.record
            is_affected = series["first_minute"] and not series["thresholds"]["is_serving_metric"]
            if is_affected and series["state"] == STATE_NORMAL:
                reset_baseline(series, self._minute, POPULATION_SHIFT_PRIOR_TOLERANCE)

    def _find_next_scheduled_minute(self, limit: int) -> int:
        """Returns the next midnight, end of a series' day or incident review.

        The result is at most `limit`, and equals it if no series has an observation yet.
        While a traffic group is new, every minute is scheduled.
        """
        if self._traffic.list_new_groups():
            return self._minute + 1
        table = self._registry.table
        day_start_minutes = table["day_start_minute"][table["first_minute"] > 0]
        if not len(day_start_minutes):
            return limit
        next_midnight = (self._minute // MINUTES_PER_DAY + 1) * MINUTES_PER_DAY
        next_day_end = day_start_minutes.min() + MINUTES_PER_DAY
        next_review = table["next_review_minute"][table["next_review_minute"] > 0].min(initial=limit)
        return max(int(min(next_midnight, next_day_end, next_review)), self._minute + 1)

    def _run_scheduled_work(self) -> None:
        minute = self._minute
        table = self._registry.table
        population = self._registry.population.record
        self._warm_start_replacements()
        is_review_due = (table["next_review_minute"] > 0) & (table["next_review_minute"] <= minute)
        for row in np.flatnonzero(is_review_due).tolist():
            review_incident(
                self._registry.series_by_row[row], population, self._incidents, self._reference_exposure, minute
            )
        has_day_ended = (table["first_minute"] > 0) & (table["day_start_minute"] + MINUTES_PER_DAY <= minute)
        if has_day_ended.any():
            self._complete_day(np.flatnonzero(has_day_ended))
        if minute % MINUTES_PER_DAY == 0:
            self._reset_after_excluded_dates()
        if minute % MINUTES_PER_WEEK == 0:
            self._reference_exposure.save_weekly_summary(minute * MINUTE_MS, len(self._registry.series_rows))

    def _complete_day(self, rows: Array) -> None:
        """Refits the thresholds and the baseline of the series in `rows`, and starts their next day."""
        records = self._registry.table[rows]  # a copy
        update_thresholds(records, self._minute, self._excluded_days)
        update_baseline(records, self._minute, self._excluded_days)
        records["completed_day_count"] += 1
        records["day_start_minute"] = self._minute
        self._registry.table[rows] = records
        for row in rows.tolist():
            self._reset_if_idle(self._registry.series_by_row[row])

    def _reset_if_idle(self, monitored: MonitoredSeries) -> None:
        series = monitored.record
        last_tick_minute = int(series["last_tick_minute"])
        idle_minutes = self._minute - last_tick_minute
        has_observations = series["window_reset_minute"] < last_tick_minute
        if idle_minutes >= EXPIRED_IDLE_MINUTES:
            self._reset_series(monitored)
        elif idle_minutes >= STALE_IDLE_MINUTES and has_observations and series["state"] == STATE_NORMAL:
            reset_baseline(series, last_tick_minute, STALE_PRIOR_TOLERANCE)

    def _reset_after_excluded_dates(self) -> None:
        """On the day after an excluded date, lets each series take any level between its baseline and its value."""
        today = self._minute // MINUTES_PER_DAY
        if today - 1 not in self._excluded_days or today in self._excluded_days:
            return
        for series in self._registry.table:
            was_reset_today = series["window_reset_minute"] >= today * MINUTES_PER_DAY
            if series["first_minute"] and series["state"] == STATE_NORMAL and not was_reset_today:
                baseline_value = series["baseline_level"] * interpolate_daily_factor(series, self._minute)
                reset_windows(series, self._minute, baseline_value, series["value"])
