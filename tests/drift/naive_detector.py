"""A reference implementation of drift detection for the novelty of several models. It imports nothing from streamer.

It adds siblings, all models together, the number of users, stalls and acceptance to `naive_series.py`.
"""

import copy
import math
import re
from collections import namedtuple

import numpy as np

from tests.drift.naive_series import (
    INF,
    MINUTES_PER_DAY,
    MINUTES_PER_HOUR,
    MINUTES_PER_WEEK,
    POPULATION_THRESHOLDS,
    NaiveSeries,
)

POPULATION = None  # in place of a model
ALL_MODELS = "*"

NaiveAlert = namedtuple("NaiveAlert", "minute model transition value expected")


def are_versions(model, other_model):
    name, other_name = (re.sub(r"\d", "", text) for text in (model, other_model))
    return name.startswith(other_name) or other_name.startswith(name)


class NaiveDetector:
    def __init__(self, floor=-INF, excluded_days=()):
        """`excluded_days` are counted from the epoch."""
        self.floor = floor
        self.excluded_days = excluded_days
        self.alerts = []
        self.minute = 0
        self.mean_interaction_gap_seconds = 0
        self.unstalled_minute_count = 0
        # All of these are by model.
        self.series = {}
        self.alerted_conditions = {}  # the direction and the severity
        self.last_firing_minutes = {}
        self.incident_start_minutes = {}
        self.missed_minute_counts = {}  # the minutes in which only other models served

    def advance_to(self, end_minute):
        """Runs the scheduled work up to and including `end_minute`."""
        for minute in range(self.minute + 1, end_minute + 1) if self.series else ():
            for model, series in list(self.series.items()):
                if series.incident or series.is_below_floor:
                    self.resolve_if_retired(minute, model)
                if minute == series.day_start_minute + MINUTES_PER_DAY:
                    series.complete_day()
                    self.reset_if_idle(minute, model)
                if minute % MINUTES_PER_DAY == 0:
                    series.reset_after_excluded_dates(minute)
        self.minute = max(end_minute, self.minute)

    def reset_if_idle(self, minute, model):
        series = self.series[model]
        last_tick_minute = series.tick_minutes[-1]
        if last_tick_minute <= minute - 2 * MINUTES_PER_WEEK:
            del self.series[model]
        elif series.window_reset_minute < last_tick_minute <= minute - 3 * MINUTES_PER_DAY and not series.incident:
            series.reset_baseline(last_tick_minute, 0.75 * series.value, 1.25 * series.value)

    def resolve_if_retired(self, minute, model):
        age_minutes = minute - self.last_firing_minutes[model]
        review_interval_minutes = 10 if age_minutes < MINUTES_PER_HOUR + 10 else MINUTES_PER_HOUR
        if age_minutes > 10 and minute % review_interval_minutes:
            return
        series = self.series[model]
        history = series.find_span(INF, 0)
        missed_minutes = self.missed_minute_counts[model]
        has_missed_observations = missed_minutes * history.count >= 25 * history.duration_minutes
        idle_minutes = minute - series.tick_minutes[-1]
        if (missed_minutes >= MINUTES_PER_HOUR and has_missed_observations) or idle_minutes >= MINUTES_PER_DAY:
            series.resolve_incident(minute)
            self.emit_alerts(minute, model)

    def detect_stall(self, interaction_gap_seconds):
        """`interaction_gap_seconds` is the mean time from the latest interaction to each list of a minute."""
        if self.unstalled_minute_count and interaction_gap_seconds > max(120, 20 * self.mean_interaction_gap_seconds):
            return True
        self.unstalled_minute_count += 1
        sample_size = min(self.unstalled_minute_count, MINUTES_PER_HOUR)
        self.mean_interaction_gap_seconds += (interaction_gap_seconds - self.mean_interaction_gap_seconds) / sample_size
        return False

    def accept(self, minute, accepted_model, undo=False):
        self.advance_to(minute)
        for model in (ALL_MODELS, accepted_model):
            if model not in self.series:
                continue
            series = self.series[model]
            if not undo:
                series.accept(minute)
                self.emit_alerts(minute, model)
            elif series.acceptance_minute:
                self.undo_acceptance(minute, model)

    def undo_acceptance(self, minute, model):
        series = self.series[model]
        start_minute = self.incident_start_minutes.get(model, 0)
        has_later_incident = start_minute > series.acceptance_minute
        series.undo_acceptance(minute)
        self.emit_alerts(minute, model)
        if series.incident and not has_later_incident:
            series.incident.start_minute = start_minute
            self.incident_start_minutes[model] = start_minute
            self.last_firing_minutes[model] = start_minute

    def add_minute(self, minute, user_count, interaction_gap_seconds, sums_by_model):
        """`sums_by_model` has the weighted count and sum of the minute that ends at `minute`, with ALL_MODELS first."""
        self.advance_to(minute - 1)
        observed_models = (POPULATION, *sums_by_model)
        self.missed_minute_counts = {
            model: 0 if model in observed_models else self.missed_minute_counts.get(model, 0) + 1
            for model in (*self.series, *observed_models)
        }
        if self.detect_stall(interaction_gap_seconds):
            return
        if not self.series:
            self.series[POPULATION] = NaiveSeries(minute - 1, POPULATION_THRESHOLDS, excluded_days=self.excluded_days)

        population = self.series[POPULATION]
        previous_kind = population.incident_kind
        population.add_tick(minute, 4, 4 * user_count)
        self.emit_alerts(minute, POPULATION)
        are_warnings_suppressed = bool(previous_kind) or population.normalized_deviation > 0.4
        population_loss = math.log(population.expected / user_count) if previous_kind == "fall" else 0

        new_models = [model for model in sums_by_model if model not in self.series]
        self.series |= {model: self.create_series(minute - 1, model) for model in new_models}
        for model, (count, value_sum) in sums_by_model.items():
            self.series[model].add_tick(minute, count, value_sum, are_warnings_suppressed, population_loss)
            self.emit_alerts(minute, model)
        if previous_kind and not population.incident:
            self.reset_after_population_shift(minute)

    def reset_after_population_shift(self, minute):
        for model, series in self.series.items():
            if model is not POPULATION and not series.incident:
                series.reset_baseline(minute, 0.9 * series.value, 1.1 * series.value)

    def create_series(self, minute, model):
        series = NaiveSeries(minute, floor=self.floor, is_group=model == ALL_MODELS, excluded_days=self.excluded_days)
        siblings_by_model = {
            name: sibling
            for name, sibling in self.series.items()
            if name not in (POPULATION, ALL_MODELS) and minute < sibling.verdict_expiry_minute
        }
        versions = [sibling for name, sibling in siblings_by_model.items() if are_versions(name, model)]
        siblings = versions or list(siblings_by_model.values())
        if not siblings:
            return series
        if versions:
            latest_version = max(versions, key=lambda version: version.verdict_expiry_minute)
            for name in ("first_minute", "day_start_minute", "days", "hours", "weekly_factors", "week_ago_ratios"):
                setattr(series, name, copy.deepcopy(getattr(latest_version, name)))
        lowest_sibling = min(siblings, key=lambda sibling: sibling.expected)
        highest_expected = max(sibling.expected for sibling in siblings)
        series.daily_factors = list(lowest_sibling.daily_factors)
        series.reset_windows(minute, lowest_sibling.expected, highest_expected * (1 if versions else 2))
        series.new_model_tolerance = 0.1 if versions else 0.2
        series.critical_thresholds = np.max([sibling.critical_thresholds for sibling in siblings], axis=0).tolist()
        series.warning_thresholds = np.max([sibling.warning_thresholds for sibling in siblings], axis=0).tolist()
        return series

    def emit_alerts(self, minute, model):
        series = self.series[model]
        old_direction, old_severity = self.alerted_conditions.get(model, (0, None))
        is_falling = series.incident_kind in ("fall", "critical") or series.is_below_floor
        direction = -1 if is_falling else int(series.incident_kind == "rise")
        stays_critical = direction == old_direction and old_severity == "critical"
        is_critical = series.incident_kind == "critical" or series.is_below_floor or stays_critical
        severity = "critical" if is_critical else "warning"
        floor = series.floor if series.is_below_floor else min(series.floor, series.value)
        expected = series.floor if math.isnan(series.expected) else max(series.expected, floor)

        if old_direction and direction != old_direction:
            self.alerts.append(NaiveAlert(minute, model, "resolved", series.value, expected))
        if direction and (direction, severity) != (old_direction, old_severity):
            self.alerts.append(NaiveAlert(minute, model, severity, series.value, expected))
            self.last_firing_minutes[model] = minute
        if direction and direction != old_direction:
            self.incident_start_minutes[model] = minute
        self.alerted_conditions[model] = direction, severity
