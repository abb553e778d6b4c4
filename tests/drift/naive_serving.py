"""A slow, direct implementation of the rule on empty and short lists. It imports nothing from streamer.

It covers a segment's first 42 hours, in which the seasonal patterns are flat and no warning precedes a critical alert.
"""

import math
from collections import defaultdict

from tests.drift.naive_series import (
    FIRST_SLOW_WINDOW,
    INF,
    MINUTES_PER_DAY,
    WINDOW_COUNT,
    NaiveSeries,
    RecordedTest,
    fit_critical_threshold,
)


class NaiveServingSeries:
    def __init__(self, metric, minute):
        self.is_empty_share = metric == "empty_share"
        self.ticks = NaiveSeries(minute)  # Only its spans and comparisons are used.
        self.learned_changes = [0.6] * WINDOW_COUNT
        self.learned_warning_changes = [INF] * WINDOW_COUNT
        self.first_day_tests = defaultdict(list)  # by window
        self.has_been_critical = False
        self.bucket_minutes = []  # the minute, the user bucket, and whether it was affected
        self.affected_share = 0
        self.sample_size = 0
        self.prior_level = math.nan
        self.previous_level = None  # It is set while an incident is open, as are the next three.
        self.onset_minute = None
        self.initial_shift = None
        self.shift = None
        self.alerts = []  # the minute, the transition, the value and the expected value

    def add_minute(self, minute, values_by_bucket):
        """Evaluates the minute that ends at `minute`."""
        if minute > self.ticks.day_start_minute + MINUTES_PER_DAY and self.first_day_tests:
            self.complete_first_day()
        self.note_buckets(minute, values_by_bucket)
        weights = {bucket: min(len(values), 4) for bucket, values in values_by_bucket.items()}
        value_sum = sum(sum(values) * weights[bucket] / len(values) for bucket, values in values_by_bucket.items())
        self.ticks.store_tick(minute, sum(weights.values()), value_sum)

        history = self.ticks.find_span(INF, 0)
        windows = {
            index: window for index, window in self.ticks.find_complete_windows().items() if index < FIRST_SLOW_WINDOW
        }
        tracking_indices = [FIRST_SLOW_WINDOW - 1]
        for index, window in windows.items():
            # The prior is a reference for windows of any length.
            comparison = self.ticks.compare_window(index, window, history)
            reference = self.prior_level if comparison.uses_prior else comparison.reference_mean
            if math.isnan(reference):
                continue
            limit = self.compute_limit(index, window, reference, None if comparison.uses_prior else history.mean)
            if self.previous_level is not None:
                critical_shift = max(abs(limit - reference), 4.8 * comparison.robust_standard_error)
                if min(critical_shift, self.compute_warning_shift(comparison, reference)) <= self.shift:
                    tracking_indices.append(index + 1)
                continue
            if not comparison.uses_prior and minute - self.ticks.first_minute >= 360:
                self.record_test(minute, comparison)
            is_beyond = window.mean > limit if self.is_empty_share else window.mean < limit
            if is_beyond and self.are_enough_users_affected(window.start_minute):
                self.open_incident(minute, window, reference)
                return
        if self.previous_level is not None:
            self.track_incident(minute, min(tracking_indices))

    def note_buckets(self, minute, values_by_bucket):
        history = self.ticks.find_span(INF, 0)
        level = self.prior_level if history.count < 200 and not math.isnan(self.prior_level) else history.mean
        level = level if self.previous_level is None else self.previous_level
        for bucket, values in sorted(values_by_bucket.items()):
            mean = sum(values) / len(values)
            is_affected = mean >= level + 0.1 if self.is_empty_share else mean < level * (1 - 0.225)
            self.bucket_minutes.append((minute, bucket, is_affected))
            if self.previous_level is None:
                self.sample_size = min(self.sample_size + 1, 2000)
                self.affected_share += (is_affected - self.affected_share) / self.sample_size

    def are_enough_users_affected(self, start_minute):
        recent = [(bucket, is_affected) for minute, bucket, is_affected in self.bucket_minutes if minute > start_minute]
        user_count = len({bucket for bucket, _ in recent})
        share = len({bucket for bucket, is_affected in recent if is_affected}) / user_count
        normal_share = max(self.affected_share, 0.005) + 1 / (self.sample_size + 1)
        if share <= normal_share:
            return False
        terms = [(share, normal_share), (1 - share, 1 - normal_share)]
        return user_count * sum(actual * math.log(actual / normal) for actual, normal in terms if actual) >= 13

    def compute_limit(self, index, window, reference, long_run_mean):
        """`long_run_mean` is None if the reference is the prior."""

        def find_significant_share(null_share):
            angle = math.asin(math.sqrt(min(null_share, 1))) + 1.8 / math.sqrt(window.count)
            return math.sin(angle) ** 2 if angle < math.pi / 2 else INF

        if self.previous_level is not None:
            reference = long_run_mean = self.previous_level
        if self.is_empty_share:
            limit = max(
                reference + 0.2, reference + self.learned_changes[index], find_significant_share(reference + 0.1)
            )
            return limit if long_run_mean is None else max(limit, long_run_mean + 0.1)
        limit = reference * (1 - max(0.45, self.learned_changes[index], find_significant_share(0.225)))
        return limit if long_run_mean is None else min(limit, long_run_mean * 0.775)

    def compute_warning_shift(self, comparison, reference):
        """Returns the smallest shift that would be a warning. In the first 42 hours, no rise of a share is one."""
        learned_change = self.learned_warning_changes[comparison.window_index]
        if self.is_empty_share or learned_change == INF or comparison.window_index < 4:
            return INF
        scale = max(reference, self.previous_level / 2)
        learned_fall = scale * learned_change / (1 + learned_change / 2)
        return max(math.hypot(4.8 * comparison.robust_standard_error, learned_fall), 0.7 * scale)

    def record_test(self, minute, comparison):
        """Records the first day's tests. A rise of the list length is not recorded."""
        deviation = comparison.deviation
        if minute > self.ticks.day_start_minute + MINUTES_PER_DAY or (deviation > 0 and not self.is_empty_share):
            return
        change = deviation if self.is_empty_share else -deviation / comparison.scale
        is_significant = abs(deviation) > 4.2 * comparison.robust_standard_error
        excess_deviation = math.sqrt(deviation**2 - 9 * comparison.robust_standard_error**2) if is_significant else 0
        new_share = self.ticks.ticks[-1, 0] / comparison.window.count
        test = RecordedTest(change, 0 if self.is_empty_share else excess_deviation / comparison.scale, new_share)
        self.first_day_tests[comparison.window_index].append(test)

    def complete_first_day(self):
        tests_by_window = self.first_day_tests
        self.first_day_tests = {}
        if self.has_been_critical:
            return
        largest_change = max(0, *(test.fall for test in tests_by_window[0]))
        for index, tests in tests_by_window.items():
            self.learned_changes[index] = fit_critical_threshold({0: tests}, observation_falls=[], window_count=None)
            self.learned_warning_changes[index] = 3 * max(test.excess_deviation for test in tests)
            if index >= 3 and largest_change < 1:
                self.learned_changes[index] = min(self.learned_changes[index], (1 + largest_change) / 2)

    def open_incident(self, minute, window, reference):
        self.has_been_critical = True
        self.previous_level = reference
        self.onset_minute = window.start_minute
        self.shift = self.initial_shift = abs(window.mean - reference)
        self.alerts.append((minute, "critical", window.mean, reference))

    def track_incident(self, minute, window_index):
        direction = 1 if self.is_empty_share else -1
        since_onset = self.ticks.find_span(0, minute - self.onset_minute)
        recent = self.ticks.summarize_span(max(self.ticks.find_window(window_index).start_tick, since_onset.start_tick))
        self.shift = max(direction * (since_onset.mean - self.previous_level), self.initial_shift / 2)
        margin = 0.1 if self.is_empty_share else max(self.shift / 3, 0.225 * self.previous_level)
        if direction * (recent.mean - self.previous_level) < margin:
            self.alerts.append((minute, "resolved", recent.mean, self.previous_level))
            self.ticks.reset_windows(minute)
            self.prior_level = self.previous_level
            self.previous_level = None
