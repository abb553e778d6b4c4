"""A slow, direct implementation of docs/drift.md for one series. It imports nothing from streamer.

It keeps every tick and every day, and sums them again whenever it needs them. Its constants are literals on purpose, so
that it can be read against the documentation. `naive_detector.py` combines several series.
"""

import math
from collections import defaultdict, namedtuple
from dataclasses import dataclass, field
from statistics import median

import numpy as np

MINUTES_PER_HOUR = 60
MINUTES_PER_DAY = 24 * MINUTES_PER_HOUR
MINUTES_PER_WEEK = 7 * MINUTES_PER_DAY
INF = math.inf
NAN = math.nan

WINDOW_MIN_COUNTS = [3, 4, 6, 8, 16, 32, 64, 128, 256, 512, 128, 128]
WINDOW_MIN_MINUTES = [1, 1, 2, 2, 4, 8, 16, 32, 64, 128, 360, MINUTES_PER_DAY]
WINDOW_COUNT = len(WINDOW_MIN_COUNTS)
DISPLAY_WINDOW = 6
FIRST_SLOW_WINDOW = 10

Thresholds = namedtuple("Thresholds", "min_warning_falls max_weekly_effect min_warning_rise")
NOVELTY_THRESHOLDS = Thresholds([*[INF] * 4, 0.095, 0.075, 0.06, 0.048, 0.038, 0.033, 0.06, 0.05], 0.18, 0.1)
POPULATION_THRESHOLDS = Thresholds([*[INF] * 4, *[0.14] * 6, INF, INF], 0.14, 0)

Span = namedtuple(
    "Span", "start_tick start_minute duration_minutes count mean daily_factor combined_seasonal_factor variance"
)
RecordedTest = namedtuple("RecordedTest", "fall excess_deviation new_share")


@dataclass
class Comparison:
    window_index: int
    window: Span
    uses_preceding_span: bool
    uses_prior: bool
    reference_mean: float
    long_run_mean: float
    expected: float
    scale: float
    standard_error: float
    robust_standard_error: float
    # The rules fill these in.
    fall_threshold: float = NAN
    rise_threshold: float = NAN
    critical_limit: float = NAN

    @property
    def deviation(self):
        return self.window.mean - self.expected

    @property
    def normalized_deviation(self):
        return max(self.deviation / self.rise_threshold, -self.deviation / self.fall_threshold)


@dataclass
class Incident:
    kind: str  # rise, fall or critical
    onset_minute: int
    is_step: bool
    previous_level: float
    start_minute: int = 0
    last_shift_minute: int = 0
    shift: float = NAN
    initial_shift: float = NAN

    @property
    def direction(self):
        return 1 if self.kind == "rise" else -1


@dataclass
class Day:
    is_ordinary: bool = True
    has_critical_start: bool = False
    tests_by_window: dict = field(default_factory=lambda: defaultdict(list))
    observation_falls: list = field(default_factory=list)  # of the ticks that have one observation


@dataclass
class Hour:
    count: float = 0
    value_sum: float = 0
    has_persistent_incident: bool = False


class NaiveSeries:
    def __init__(self, minute, thresholds=NOVELTY_THRESHOLDS, floor=-INF, is_group=False, excluded_days=()):
        self.thresholds = thresholds
        self.is_population = thresholds is POPULATION_THRESHOLDS
        self.floor = floor
        self.is_group = is_group
        self.excluded_days = excluded_days

        # A tick is (count, value sum, count · daily factor, count · weekly factor, squared successive difference).
        self.ticks = np.empty((0, 5))
        self.tick_minutes = [minute]  # Element k is the time after k ticks.
        self.first_minute = minute
        self.day_start_minute = (minute // MINUTES_PER_HOUR - 6) * MINUTES_PER_HOUR
        self.days = [Day()]
        self.hours = defaultdict(Hour)  # by hours since the epoch
        self.critical_thresholds = [INF] * WINDOW_COUNT
        self.warning_thresholds = [INF] * WINDOW_COUNT
        self.daily_factors = [1] * 24
        self.weekly_factors = [1] * 24
        self.weekly_baseline_level = 0
        self.week_ago_ratios = {}  # by hours since the epoch

        self.incident = None
        self.value = NAN
        self.expected = NAN
        self.normalized_deviation = 0
        self.verdict_expiry_minute = 0
        self.is_below_floor = False
        self.floor_crossing_minute = 0
        self.acceptance_minute = 0
        self.before_acceptance = None
        self.reset_baseline(minute)

    @property
    def incident_kind(self):
        return self.incident and self.incident.kind

    def reset_windows(self, minute, *prior_values):
        self.first_tick = len(self.ticks)
        self.window_reset_minute = minute
        self.new_model_tolerance = 0
        levels = [value / self.interpolate_daily_factor(minute) for value in prior_values if not math.isnan(value)]
        self.prior_levels = min(levels, default=NAN), max(levels, default=NAN)

    def reset_baseline(self, minute, *prior_values):
        self.reset_windows(minute, *prior_values)
        self.baseline_level = NAN
        self.baseline_reset_minute = minute
        self.median_level = None
        self.median_reset_minute = minute

    def interpolate_daily_factor(self, minute):
        return np.interp(minute / MINUTES_PER_HOUR, np.arange(24) + 0.5, self.daily_factors, period=24)

    def find_recurring_ratio(self, start_minute):
        """Returns the lowest ratio under 0.91 that an hour since `start_minute` had in both earlier weeks, or 1."""
        ratios = [1]
        for hour in range(start_minute // MINUTES_PER_HOUR, (self.tick_minutes[-1] - 1) // MINUTES_PER_HOUR + 1):
            known_ratios = [self.week_ago_ratios[key] for key in (hour, hour - 7 * 24) if key in self.week_ago_ratios]
            if known_ratios and max(known_ratios) < 0.91 and not self.is_population:
                ratios.append(max(known_ratios))
        return min(ratios)

    # Spans and windows

    def summarize_span(self, start_tick, end_tick=None):
        end_tick = len(self.ticks) if end_tick is None else end_tick
        start_minute = self.tick_minutes[start_tick]
        duration_minutes = self.tick_minutes[end_tick] - start_minute
        count, *sums, squared_difference_sum = self.ticks[start_tick:end_tick].sum(axis=0)
        if not count:
            return Span(start_tick, start_minute, duration_minutes, count, NAN, NAN, NAN, NAN)
        means = [total / count for total in sums]
        variance = squared_difference_sum / (end_tick - start_tick)
        return Span(start_tick, start_minute, duration_minutes, count, *means, variance)

    def find_span(self, min_count, min_minutes, end_tick=None, first_tick=None):
        """Returns the shortest span up to `end_tick` with `min_count` and `min_minutes`, or else the longest."""
        tick_count = len(self.ticks)
        end_tick = tick_count if end_tick is None else end_tick
        first_tick = self.first_tick if first_tick is None else first_tick
        # A span may start anywhere in the last four blocks of 16 ticks, and before those at the start of a block.
        start_ticks = [
            tick
            for tick in range(max(first_tick, tick_count - 94 * 16), tick_count + 1)
            if tick % 16 == 0 or tick // 16 > tick_count // 16 - 4
        ]
        counts_after = np.append(self.ticks[:end_tick, 0][::-1].cumsum()[::-1], 0)
        for tick in reversed(start_ticks):
            has_count = tick <= end_tick and counts_after[tick] >= min_count
            if has_count and self.tick_minutes[end_tick] - self.tick_minutes[tick] >= min_minutes:
                return self.summarize_span(tick, end_tick)
        return self.summarize_span(start_ticks[0], end_tick)

    def find_window(self, window_index):
        return self.find_span(WINDOW_MIN_COUNTS[window_index], WINDOW_MIN_MINUTES[window_index])

    def find_complete_windows(self):
        """Returns the windows that this series tests, by index."""
        indices = range(4, FIRST_SLOW_WINDOW) if self.is_population else range(WINDOW_COUNT)
        windows = {index: self.find_window(index) for index in indices}
        return {index: window for index, window in windows.items() if is_window_complete(window, index)}

    # Each minute

    def add_tick(self, minute, count, value_sum, are_warnings_suppressed=False, population_loss=0):
        """Evaluates the minute that ends at `minute`. `population_loss` is what lost users take from novelty."""
        self.store_tick(minute, count, value_sum)
        traffic_expiry_minute = self.find_window(0).start_minute + MINUTES_PER_DAY
        if traffic_expiry_minute <= minute:
            return
        windows = self.find_complete_windows()
        history = self.find_span(INF, 0)
        comparisons = [self.compare_window(index, window, history) for index, window in windows.items()]
        comparisons = [comparison for comparison in comparisons if not math.isnan(comparison.reference_mean)]
        for comparison in comparisons:
            comparison.fall_threshold, comparison.rise_threshold = self.compute_warning_thresholds(comparison)
            comparison.critical_limit = self.compute_critical_limit(comparison) - population_loss

        previous_incident = self.incident
        displayed_means = [window.mean for index, window in windows.items() if index <= DISPLAY_WINDOW]
        if not displayed_means:  # After a reset, the value comes from the shortest window with discarded observations.
            index = 4 if self.is_population else 0
            window = self.find_span(WINDOW_MIN_COUNTS[index], WINDOW_MIN_MINUTES[index], first_tick=0)
            displayed_means = [window.mean] if is_window_complete(window, index) else []
        if displayed_means and not previous_incident and not self.is_below_floor:
            self.value = displayed_means[-1]
        self.apply_window_rules(minute, comparisons, are_warnings_suppressed)
        can_warn = any(comparison.fall_threshold < INF for comparison in comparisons)
        if can_warn or self.incident is not previous_incident:
            self.verdict_expiry_minute = traffic_expiry_minute
        self.apply_floor_rule(minute, windows, history, has_other_incident=bool(previous_incident or self.incident))

    def store_tick(self, minute, count, value_sum):
        squared_difference = 0
        if len(self.ticks) > self.first_tick:
            previous_count, previous_sum = self.ticks[-1, :2]
            difference = value_sum / count - previous_sum / previous_count
            squared_difference = difference**2 / (1 / count + 1 / previous_count)
        epoch_hour = (minute - 1) // MINUTES_PER_HOUR
        daily_factor = self.interpolate_daily_factor(minute - 0.5)
        combined_seasonal_factor = daily_factor * self.weekly_factors[epoch_hour % 24]
        tick = [count, value_sum, count * daily_factor, count * combined_seasonal_factor, squared_difference]
        self.ticks = np.vstack([self.ticks, tick])
        self.tick_minutes.append(minute)
        self.hours[epoch_hour].count += count
        self.hours[epoch_hour].value_sum += value_sum

    def compare_window(self, window_index, window, history):
        window_count = WINDOW_MIN_COUNTS[window_index]
        window_minutes = WINDOW_MIN_MINUTES[window_index]
        min_count = max(32, window_count / 2)
        preceding = self.find_span(max(200, 2 * window_count), max(60, 2 * window_minutes), window.start_tick)
        if preceding.duration_minutes > 4 * MINUTES_PER_DAY:
            preceding = self.find_span(min_count, 4 * MINUTES_PER_DAY, window.start_tick)
        is_slow = window_index >= FIRST_SLOW_WINDOW
        is_long_enough = preceding.count >= min_count and preceding.duration_minutes >= window_minutes
        uses_preceding_span = not is_slow and is_long_enough
        uses_prior = not is_slow and not is_long_enough

        if uses_preceding_span:
            reference_mean = preceding.mean
            forecast = preceding.mean * window.daily_factor / preceding.daily_factor
            alternative_forecast = preceding.mean * window.combined_seasonal_factor / preceding.combined_seasonal_factor
        elif uses_prior:
            prior_levels = self.prior_levels if window_index <= DISPLAY_WINDOW else (NAN, NAN)
            forecast, alternative_forecast = (level * window.daily_factor for level in prior_levels)
            reference_mean = forecast
        else:
            reference_mean = forecast = self.baseline_level * window.daily_factor
            alternative_forecast = self.weekly_baseline_level * window.combined_seasonal_factor

        long_run_level = self.incident.previous_level if self.incident else history.mean / history.daily_factor
        long_run_mean = long_run_level * window.daily_factor
        scale = max(reference_mean, long_run_mean / 2, forecast)
        if not uses_prior:
            max_gap = self.thresholds.max_weekly_effect * scale
            alternative_forecast = np.clip(alternative_forecast, forecast - max_gap, forecast + max_gap)
        expected_low, expected_high = sorted([forecast, alternative_forecast])
        if self.median_level:
            expected_low = min(expected_low, 1.18 * self.median_level * window.daily_factor)

        variance = preceding.variance if uses_preceding_span else history.variance
        reference_mean_variance = variance / preceding.count if uses_preceding_span else 0
        null_variance = max(variance / window.count + reference_mean_variance, history.variance / window.count)
        return Comparison(
            window_index=window_index,
            window=window,
            uses_preceding_span=uses_preceding_span,
            uses_prior=uses_prior,
            reference_mean=reference_mean,
            long_run_mean=long_run_mean,
            expected=sorted([expected_low, expected_high, window.mean])[1],
            scale=scale,
            standard_error=math.sqrt(null_variance) + 1e-12,
            robust_standard_error=math.sqrt(max(window.variance, variance) / window.count + reference_mean_variance),
        )

    def compute_warning_thresholds(self, comparison):
        """Returns the smallest fall and the smallest rise that are a warning."""
        learned_change = self.warning_thresholds[comparison.window_index]
        if learned_change == INF:
            return INF, INF
        if comparison.window_index < FIRST_SLOW_WINDOW:
            weekly_pattern_minute = self.first_minute + MINUTES_PER_WEEK
        else:
            weekly_pattern_minute = self.baseline_reset_minute + 2 * MINUTES_PER_WEEK
        min_fall = self.thresholds.min_warning_falls[comparison.window_index]
        if comparison.uses_prior or comparison.window.start_minute < weekly_pattern_minute:
            min_fall = max(min_fall, self.thresholds.max_weekly_effect)
        startup_min_rise = 1 if len(self.days) <= 2 and not self.is_population else 0

        sampling_noise = 4.8 * comparison.robust_standard_error / comparison.scale
        fall = max(math.hypot(sampling_noise, learned_change / (1 + learned_change / 2)), min_fall)
        rise = max(fall / (1 - min(fall, 0.8)), learned_change, self.thresholds.min_warning_rise, startup_min_rise)
        return fall * comparison.scale, rise * comparison.scale

    def compute_critical_limit(self, comparison):
        if self.is_population or comparison.window_index >= FIRST_SLOW_WINDOW:
            return -INF
        window = comparison.window
        tolerance = self.new_model_tolerance if comparison.uses_prior else 0
        is_single_test = tolerance and window.start_tick == 0
        z_score = 4.8
        margin = comparison.standard_error
        if window.count < 8:
            if (tolerance or self.is_group) and not is_single_test:
                return -INF
            inner_span = self.summarize_span(min(window.start_tick + 1, len(self.ticks) - 1))
            z_score = 3.5
            margin = max(margin, 1.5 * math.sqrt(inner_span.variance / window.count))

        learned_fall = self.critical_thresholds[comparison.window_index]
        factor = 0.5 if is_single_test else 1.4 if len(self.days) <= 7 else 1

        def compute_fall(scale):
            return max(learned_fall * factor * scale, 0.18 * scale + margin, z_score * comparison.standard_error)

        median_mean = self.median_level * window.daily_factor if self.median_level else comparison.long_run_mean
        ordinary_mean = min(comparison.long_run_mean, median_mean)
        limit = comparison.reference_mean - compute_fall(comparison.scale)
        limit -= tolerance * max(limit, 0)
        if self.incident or not comparison.uses_prior:
            limit = min(limit, ordinary_mean + 0.09 * comparison.scale - compute_fall(comparison.scale))
        if self.incident_kind == "fall" and not self.is_group:
            tolerance_factor = 1 if self.incident.is_step else 1 - self.new_model_tolerance
            limit = max(limit, ordinary_mean * 0.75 * (1 - learned_fall) * tolerance_factor)
        recurring_ratio = self.find_recurring_ratio(window.start_minute)
        if recurring_ratio < 1:
            limit = min(limit, recurring_ratio * median_mean - compute_fall(recurring_ratio * median_mean))
        return limit

    def apply_window_rules(self, minute, comparisons, are_warnings_suppressed):
        incident = self.incident
        is_early_critical = self.incident_kind == "critical" and minute - incident.start_minute < 6 * MINUTES_PER_HOUR
        is_warmed_up = minute - self.first_minute >= 6 * MINUTES_PER_HOUR
        should_record = (not incident or is_early_critical) and is_warmed_up and not are_warnings_suppressed
        should_record &= self.find_recurring_ratio(minute - 1) == 1
        self.normalized_deviation = 0
        for comparison in comparisons:
            self.normalized_deviation = max(self.normalized_deviation, comparison.normalized_deviation)
            if should_record and not comparison.uses_prior:
                self.record_test(comparison)
            if self.incident_kind != "critical" and comparison.window.mean < comparison.critical_limit:
                expected = comparison.long_run_mean if incident else comparison.reference_mean
                self.trigger_incident("critical", comparison, expected)
                return
            if not incident and not are_warnings_suppressed and comparison.normalized_deviation > 1:
                self.trigger_incident("rise" if comparison.deviation > 0 else "fall", comparison, comparison.expected)
                return
            if not incident and comparison.window_index <= DISPLAY_WINDOW and comparison.fall_threshold < INF:
                self.expected = comparison.expected
        if incident:
            self.track_incident(minute, comparisons)

    def record_test(self, comparison):
        excess_variance = comparison.deviation**2 - 9 * comparison.robust_standard_error**2
        is_significant = abs(comparison.deviation) > 4.2 * comparison.robust_standard_error
        test = RecordedTest(
            fall=(comparison.reference_mean - comparison.window.mean) / comparison.scale,
            excess_deviation=math.sqrt(excess_variance) / comparison.scale if is_significant else 0,
            new_share=self.ticks[-1, 0] / comparison.window.count,
        )
        self.days[-1].tests_by_window[comparison.window_index].append(test)
        count, value_sum = self.ticks[-1, :2]
        if comparison.window_index == 0 and count == 1:
            self.days[-1].observation_falls.append((comparison.reference_mean - value_sum) / comparison.scale)

    def apply_floor_rule(self, minute, windows, history, has_other_incident):
        for index, window in windows.items():
            if not 3 <= index <= DISPLAY_WINDOW or window.start_minute < self.floor_crossing_minute:
                continue
            z_score = 4.8 if index < DISPLAY_WINDOW else int(self.is_below_floor)
            if abs(window.mean - self.floor) >= z_score * math.sqrt(history.variance / window.count):
                is_below = window.mean < self.floor
                if not has_other_incident and (is_below or self.is_below_floor):
                    self.value = window.mean
                if is_below != self.is_below_floor:
                    self.is_below_floor = is_below
                    self.floor_crossing_minute = minute
                return

    # Incidents

    def trigger_incident(self, kind, comparison, expected):
        window = comparison.window
        if kind == "critical" and self.median_level and expected > 1.09 * self.median_level * window.daily_factor:
            expected = self.median_level * window.daily_factor
        self.value = window.mean
        self.expected = expected
        incident = Incident(kind, window.start_minute, comparison.uses_preceding_span, expected / window.daily_factor)
        self.open_incident(incident, self.tick_minutes[-1])

    def open_incident(self, incident, minute):
        self.incident = incident
        incident.start_minute = incident.last_shift_minute = minute
        incident.shift = incident.initial_shift = abs(self.value - self.expected)
        if incident.kind == "critical":
            self.days[-1].is_ordinary = False
            self.days[-1].has_critical_start = True

    def is_incident_persistent(self):
        is_large = not self.is_population and self.incident.shift >= 0.25 * self.incident.previous_level
        return self.incident_kind == "critical" or is_large

    def can_detect_shift(self, comparison):
        critical_fall = max(
            comparison.reference_mean - comparison.critical_limit, 4.8 * comparison.robust_standard_error
        )
        warning_shift = comparison.rise_threshold if self.incident_kind == "rise" else comparison.fall_threshold
        return min(critical_fall, warning_shift) <= self.incident.shift

    def track_incident(self, minute, comparisons):
        incident = self.incident
        for comparison in comparisons:
            if comparison.normalized_deviation > 2 / 3 and incident.direction * comparison.deviation > 0:
                incident.last_shift_minute = minute
                is_slow = comparison.window_index >= FIRST_SLOW_WINDOW
                if is_slow and not incident.is_step and not self.is_incident_persistent():
                    self.value = comparison.window.mean
                    self.expected = comparison.expected
                    return

        candidates = [comparison.window_index + 1 for comparison in comparisons if self.can_detect_shift(comparison)]
        tracking_window = self.find_window(min([*candidates, FIRST_SLOW_WINDOW - 1]))
        since_onset = self.find_span(0, minute - incident.onset_minute)
        recent = self.summarize_span(max(tracking_window.start_tick, since_onset.start_tick))
        mean_shift = incident.direction * (since_onset.mean - incident.previous_level * since_onset.daily_factor)
        incident.shift = max(mean_shift, incident.initial_shift / 2)
        self.value = recent.mean
        self.expected = incident.previous_level * recent.daily_factor

        recovery_margin = max(incident.shift / 3, 0.09 * self.expected if incident.kind == "critical" else 0)
        if incident.direction * (self.value - self.expected) < recovery_margin:
            self.incident = None
            self.reset_windows(minute, self.expected)
        elif self.is_incident_persistent():
            self.hours[(minute - 1) // MINUTES_PER_HOUR].has_persistent_incident = True
        elif minute - incident.last_shift_minute > 6 * MINUTES_PER_HOUR:
            self.incident = None
            self.baseline_level = NAN
            self.baseline_reset_minute = minute

    def resolve_incident(self, minute):
        if self.incident:
            self.reset_windows(minute, self.expected)
        self.incident = None
        self.is_below_floor = False

    def accept(self, minute):
        if self.incident:
            previous_level = self.incident.previous_level
        elif minute - self.acceptance_minute >= MINUTES_PER_DAY:
            previous_level = self.expected / self.interpolate_daily_factor(minute)
        else:
            return
        self.before_acceptance = self.incident, previous_level, self.baseline_level, self.baseline_reset_minute
        self.acceptance_minute = minute
        self.incident = None
        self.expected = self.value
        self.reset_baseline(minute)

    def undo_acceptance(self, minute):
        incident, previous_level, self.baseline_level, self.baseline_reset_minute = self.before_acceptance
        self.median_level = None
        self.median_reset_minute = 0
        self.acceptance_minute = 0
        later_incident = self.incident
        if later_incident and math.isnan(previous_level):
            return
        self.expected = previous_level * self.interpolate_daily_factor(minute)
        if later_incident and later_incident.direction * (self.value - self.expected) > later_incident.shift / 2:
            later_incident.previous_level = previous_level
            return
        self.incident = None
        self.reset_windows(minute, self.expected)
        if incident and incident.direction * (self.value - self.expected) > incident.shift / 2:
            self.first_tick = 0
            self.open_incident(incident, minute)

    # Each day

    def reset_after_excluded_dates(self, midnight):
        today = midnight // MINUTES_PER_DAY
        has_exclusion_ended = today - 1 in self.excluded_days and today not in self.excluded_days
        if has_exclusion_ended and self.window_reset_minute < midnight and not self.incident:
            self.reset_windows(midnight, self.baseline_level * self.interpolate_daily_factor(midnight), self.value)

    def is_day_excluded(self, day_index):
        """Returns whether any part of `self.days[day_index]` is on an excluded date."""
        start_minute = self.day_start_minute - (len(self.days) - 1 - day_index) * MINUTES_PER_DAY
        last_minute = start_minute + MINUTES_PER_DAY - 1
        return any(minute // MINUTES_PER_DAY in self.excluded_days for minute in (start_minute, last_minute))

    def complete_day(self):
        if sum(day.has_critical_start for day in self.days[-7:]) >= 5:
            for days_ago, day in enumerate(reversed(self.days)):
                day.is_ordinary = days_ago < 7
                day.has_critical_start = False
        self.update_thresholds()
        self.day_start_minute += MINUTES_PER_DAY
        self.update_baseline(self.day_start_minute // MINUTES_PER_HOUR)
        self.days.append(Day(is_ordinary=self.incident_kind != "critical"))

    def update_thresholds(self):
        today = len(self.days) - 1
        days = {
            index: day
            for index, day in enumerate(self.days)
            if index > today - 21 and day.is_ordinary and not self.is_day_excluded(index)
        }
        shortest_window_falls = [test.fall for day in days.values() for test in day.tests_by_window[0]]
        lowest_ratio = 1 - max(*shortest_window_falls, 0) if shortest_window_falls else 0
        observation_falls = [fall for day in days.values() for fall in day.observation_falls]
        for window_index in range(WINDOW_COUNT):
            if window_index == WINDOW_COUNT - 1:
                days = {index: day for index, day in days.items() if 9 <= index <= today - 7 and not self.incident}
            tests_by_day = {
                index: day.tests_by_window[window_index]
                for index, day in days.items()
                if day.tests_by_window[window_index]
            }
            if not tests_by_day:
                continue
            critical_threshold = fit_critical_threshold(
                tests_by_day, observation_falls, WINDOW_MIN_COUNTS[window_index]
            )
            if window_index >= 3 and lowest_ratio > 0:
                critical_threshold = min(critical_threshold, 1 - lowest_ratio / 2)
            self.critical_thresholds[window_index] = critical_threshold
            self.warning_thresholds[window_index] = self.fit_warning_threshold(tests_by_day, window_index, today)

    def fit_warning_threshold(self, tests_by_day, window_index, today):
        is_slow = window_index >= FIRST_SLOW_WINDOW
        if is_slow and len(tests_by_day) < 4:
            return INF
        maxima = {index: max(test.excess_deviation for test in tests) for index, tests in tests_by_day.items()}
        discount = self.thresholds.max_weekly_effect if today >= 6 and not is_slow else 0
        ascending = sorted(max(maximum - discount, 0) if index < 9 else maximum for index, maximum in maxima.items())
        extreme_deviation = ascending[-1] if today < 6 or len(ascending) < 2 else ascending[-2]
        recurring_deviation = min((maximum for index, maximum in maxima.items() if today - index < 3), default=0)
        return max(2.5 * extreme_deviation, 3 * recurring_deviation)

    def update_baseline(self, current_hour):
        """All hours are counted from the epoch."""
        hours = range(current_hour - 14 * 24, current_hour)
        counts = {hour: self.hours[hour].count for hour in hours if self.hours[hour].count}
        means = {
            hour: self.hours[hour].value_sum / count
            for hour, count in counts.items()
            if hour * MINUTES_PER_HOUR > self.first_minute and hour // 24 not in self.excluded_days
        }
        healthy_means = {hour: mean for hour, mean in means.items() if not self.hours[hour].has_persistent_incident}
        self.update_daily_factors(current_hour, healthy_means, counts)

        levels = {hour: mean / self.daily_factors[hour % 24] for hour, mean in means.items()}
        usable_levels = [
            levels[hour] for hour in healthy_means if hour * MINUTES_PER_HOUR >= self.baseline_reset_minute
        ]
        if usable_levels and current_hour * MINUTES_PER_HOUR - self.baseline_reset_minute >= MINUTES_PER_DAY:
            self.baseline_level = median(usable_levels)
        self.update_weekly_factors(current_hour, levels, counts)

        first_median_hour = max(current_hour - 7 * 24, self.median_reset_minute / MINUTES_PER_HOUR)
        if not self.incident and not self.is_population:
            self.median_level = median([levels[hour] for hour in healthy_means if hour >= first_median_hour] or [0])
        self.update_week_ago_ratios(current_hour, levels)

    def update_week_ago_ratios(self, current_hour, levels):
        def list_levels(hours):
            first_usable_hour = self.first_minute / MINUTES_PER_HOUR + 18
            return [levels[hour] for hour in hours if hour in levels and hour >= first_usable_hour]

        week_levels = list_levels(range(current_hour - 10 * 24, current_hour - 3 * 24))
        for hour in range(current_hour, current_hour + 24):
            centers = range(hour - 7 * 24 - 2, hour - 7 * 24 + 3)
            neighborhoods = [list_levels(range(center - 6, center + 7)) for center in centers]
            if any(neighborhoods):
                self.week_ago_ratios[hour] = min(map(median, filter(None, neighborhoods))) / median(week_levels)

    def update_daily_factors(self, current_hour, means, counts):
        first_usable_hour = max(self.first_minute / MINUTES_PER_HOUR + 18, current_hour - 14 * 24 + 12)
        ratios = defaultdict(list)  # by hour of the day
        usable_counts = defaultdict(int)
        for hour, mean in means.items():
            if first_usable_hour <= hour < current_hour - 12:
                moving_average = np.mean([means[other] for other in range(hour - 11, hour + 13) if other in means])
                ratios[hour % 24].append(mean / moving_average)
                usable_counts[hour % 24] += counts[hour]
        if 4 * sum(usable_counts.values()) <= sum(counts.values()):
            return
        shrunk = [
            1 + (median(ratios[hour] or [1]) - 1) * usable_counts[hour] / (usable_counts[hour] + 30)
            for hour in range(24)
        ]
        minute = current_hour * MINUTES_PER_HOUR
        previous_factor = self.interpolate_daily_factor(minute)
        self.daily_factors = np.array(
            [(shrunk[hour - 1] + 2 * shrunk[hour] + shrunk[(hour + 1) % 24]) / 4 for hour in range(24)]
        )
        self.daily_factors *= previous_factor / self.interpolate_daily_factor(minute)

    def update_weekly_factors(self, current_hour, levels, counts):
        week_ago_hours = range(current_hour - 7 * 24, current_hour - 6 * 24)
        reliable_levels = {hour: level for hour, level in levels.items() if counts[hour] >= 30}
        steps = {
            hour: math.log(reliable_levels[hour] / reliable_levels[hour - 1])
            for hour in week_ago_hours
            if hour in reliable_levels and hour - 1 in reliable_levels
        }
        trend = median(steps.values() or [0])
        factor = self.weekly_factors[(current_hour - 1) % 24]
        for hour in week_ago_hours:
            factor *= math.exp(steps.get(hour, trend) - trend)
            self.weekly_factors[hour % 24] = factor
        week_ago_levels = [levels[hour] / self.weekly_factors[hour % 24] for hour in week_ago_hours if hour in levels]
        fallback_level = self.baseline_level / self.weekly_factors[current_hour % 24]
        self.weekly_baseline_level = median(week_ago_levels or [fallback_level])


def is_window_complete(window, window_index):
    has_count = window.count >= WINDOW_MIN_COUNTS[window_index]
    return has_count and WINDOW_MIN_MINUTES[window_index] <= window.duration_minutes < 4 * MINUTES_PER_DAY


def fit_critical_threshold(tests_by_day, observation_falls, window_count):
    max_fall = median(max(0, *(test.fall for test in tests)) for tests in tests_by_day.values())
    independent_test_count = median(sum(test.new_share for test in tests) for tests in tests_by_day.values())
    threshold = 1.6 * max_fall * (1 + 2 / independent_test_count**0.75) * (1 + 1 / len(tests_by_day))
    if not observation_falls:
        return threshold
    rounded_falls = np.clip(np.ceil(np.array(observation_falls) / 0.025) * 0.025, -0.5, 1)
    exponent = math.log(independent_test_count / 0.002) / window_count
    chernoff_bounds = [
        (math.log(np.exp(parameter * rounded_falls).mean()) + exponent) / parameter
        for parameter in np.geomspace(0.5, 100, 24)
    ]
    return max(threshold, min(chernoff_bounds))
