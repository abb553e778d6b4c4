"""Learns each series' thresholds from the largest changes that its ordinary days have shown.

Real metrics vary more than sampling noise explains, and thousands of overlapping windows are tested each day. So the
thresholds are empirical: each day records its maxima for each window (block maxima), and a threshold is a multiple of
an order statistic of the last 21 days' maxima. All changes here are relative to `Comparison.scale`.
"""

import math
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.drift.chance_falls import bound_chance_falls, find_fall_bin
from streamer.engine.drift.comparison import Comparison
from streamer.engine.drift.observations import WEIGHTED_TOTAL_INDEX
from streamer.engine.drift.ordinary_levels import compute_critical_rule_mask, find_recurring_ratio
from streamer.engine.drift.prefix_sums import Span
from streamer.engine.drift.robust_statistics import compute_median, compute_trimmed_maximum
from streamer.engine.drift.series import (
    CALIBRATION_DAYS,
    DAY_CRITICAL_STARTED,
    DAY_EXCLUDED,
    DAY_ORDINARY,
    STATE_CRITICAL_FALL,
    STATE_CRITICAL_RISE,
    STATE_NORMAL,
    is_critical,
)
from streamer.engine.drift.thresholds import DISABLED
from streamer.engine.drift.time_units import DAYS_PER_WEEK, MINUTES_PER_DAY, MINUTES_PER_HOUR
from streamer.engine.drift.windows import FIRST_RELIABLE_WINDOW, FIRST_SLOW_WINDOW, SHORTEST_WINDOW, WINDOW_COUNT

WARM_UP_MINUTES = 6 * MINUTES_PER_HOUR  # `day_statistics` omit this much of the start of a series.
# `day_statistics` include this much of a critical incident, which counts as ordinary if it recurs almost daily.
RECORDED_CRITICAL_MINUTES = 6 * MINUTES_PER_HOUR
NOISE_Z_SCORE = 3  # A deviation of up to this many standard errors is attributed to sampling noise.
# Noise alone reaches about this z-score in a month of tests. The warning rule has its own allowance for noise, so only
# a larger deviation is recorded.
MIN_RECORDED_Z_SCORE = 4.2

RECURRING_CRITICAL_MIN_DAYS = 5  # Critical incidents that start on this many of seven days are ordinary.
DAYS_WITHOUT_WEEKLY_PATTERN = 9  # These first days have no useful week before them, so they may record weekend effects.
FIRST_WEEK_LAST_DAY = 6  # counted from 0

CRITICAL_FACTOR = 1.6
FEW_TESTS_COEFFICIENT = 2.0
FEW_TESTS_EXPONENT = 0.75
WARNING_FACTOR = 2.5
RECURRING_DEVIATION_FACTOR = 3.0
RECURRING_DEVIATION_DAYS = 3
SLOW_WINDOW_MIN_DAYS = 4

_TODAY = 0
_DAYS_AGO = np.arange(CALIBRATION_DAYS)
_IS_SLOW_WINDOW = np.arange(WINDOW_COUNT) >= FIRST_SLOW_WINDOW


class _OrdinaryDays(NamedTuple):
    """The statistics of the days that count, as [series, days ago, window], with NaN for the other days."""

    max_fall: Array
    max_excess_deviation: Array
    independent_test_count: Array
    fall_histogram: Array  # [series, bin], summed over the days
    day_count: Array  # [series, window]
    should_trim: Array  # [series, window]: whether there are enough days to discard the worst, as a possible incident


@kernel_helper
def is_calibrating(series: Record) -> bool:
    """Returns whether the series' windows are recorded in its latest tick."""
    minute = series["last_tick_minute"]
    if minute - series["first_minute"] < WARM_UP_MINUTES:
        return False
    if find_recurring_ratio(series, minute - 1) < 1:  # A weekly fall must not raise the thresholds of the other days.
        return False
    if is_critical(series["state"]):
        return bool(minute - series["state_start_minute"] < RECORDED_CRITICAL_MINUTES)
    return bool(series["state"] == STATE_NORMAL)


@kernel_helper
def record_window(series: Record, window_index: int, window: Span, comparison: Comparison) -> None:
    """Updates today's statistics with one test of `window`.

        fall             = (reference mean − mean) / scale
        excess deviation = √((mean − expected)² − (3 · robust standard error)²) / scale, or 0 within 4.2 standard errors

    For a metric whose rise is worse, the rise takes the place of the fall.
    Consecutive windows overlap, so a test counts as independent only by the share of its observations that are new.
    """
    deviation = window.mean - comparison.expected
    is_ignored_rise = deviation > 0 and series["thresholds"]["min_warning_rise"] == DISABLED
    if comparison.reference.is_prior or is_ignored_rise:
        return
    noise = NOISE_Z_SCORE * comparison.robust_standard_error
    fall = (comparison.reference.mean - window.mean) / comparison.scale
    if series["thresholds"]["is_rise_worse"]:
        fall = -fall
    is_significant = abs(deviation) > MIN_RECORDED_Z_SCORE * comparison.robust_standard_error
    excess_deviation = math.sqrt(deviation**2 - noise**2) / comparison.scale if is_significant else 0.0
    tick_sums = series["minute_accumulator"][WEIGHTED_TOTAL_INDEX]
    new_share = tick_sums["count"] / window.observation_count

    today = series["day_statistics"][_TODAY]
    today["max_fall"][window_index] = max(today["max_fall"][window_index], fall)
    today["max_excess_deviation"][window_index] = max(today["max_excess_deviation"][window_index], excess_deviation)
    today["independent_test_count"][window_index] += new_share
    if window_index == SHORTEST_WINDOW and tick_sums["count"] == 1:
        observation_fall = (comparison.reference.mean - tick_sums["value_sum"]) / comparison.scale
        series["fall_histograms"][_TODAY, find_fall_bin(observation_fall)] += 1


def flag_critical_day(series: Record) -> None:
    """Notes that a critical incident has started today, which leaves the day out of the calibration."""
    series["day_status"][_TODAY] = DAY_CRITICAL_STARTED


@np.errstate(all="ignore")  # A window may have no ordinary day.
def update_thresholds(table: Array, minute: int, excluded_days: list[int]) -> None:
    """Refits the thresholds of the series in `table`, whose day ends at `minute`, and starts their next day's record.

    `excluded_days` are counted from the epoch. A window with no ordinary day keeps its thresholds.
    """
    _reclassify_recurring_incidents(table)
    days = _select_ordinary_days(table, minute, excluded_days)
    has_days = days.day_count > 0
    learned = table["learned_thresholds"]
    learned["critical"] = np.where(has_days, _fit_critical_thresholds(table, days), learned["critical"])
    learned["warning"] = np.where(has_days, _fit_warning_thresholds(table, days), learned["warning"])

    table["day_statistics"] = np.roll(table["day_statistics"], 1, axis=1)
    table["day_statistics"][:, _TODAY] = 0
    table["fall_histograms"] = np.roll(table["fall_histograms"], 1, axis=1)
    table["fall_histograms"][:, _TODAY] = 0
    table["day_status"] = np.roll(table["day_status"], 1, axis=1)
    is_critical_open = np.isin(table["state"], (STATE_CRITICAL_FALL, STATE_CRITICAL_RISE))
    table["day_status"][:, _TODAY] = np.where(is_critical_open, DAY_EXCLUDED, DAY_ORDINARY)


def _reclassify_recurring_incidents(table: Array) -> None:
    """Where critical incidents start almost daily, treats the last week as ordinary, instead of the earlier days."""
    critical_day_count = (table["day_status"][:, :DAYS_PER_WEEK] == DAY_CRITICAL_STARTED).sum(axis=1)
    is_recurring = critical_day_count >= RECURRING_CRITICAL_MIN_DAYS
    table["day_status"][is_recurring, :DAYS_PER_WEEK] = DAY_ORDINARY
    table["day_status"][is_recurring, DAYS_PER_WEEK:] = DAY_EXCLUDED


def _select_ordinary_days(table: Array, minute: int, excluded_days: list[int]) -> _OrdinaryDays:
    """A day is ordinary for a window if it tested the window, had no critical incident and touches no excluded date."""
    statistics = table["day_statistics"]
    start_dates = minute // MINUTES_PER_DAY - 1 - _DAYS_AGO
    end_dates = (minute - 1) // MINUTES_PER_DAY - _DAYS_AGO
    is_excluded = np.isin(start_dates, excluded_days) | np.isin(end_dates, excluded_days)
    is_ordinary_day = (table["day_status"] == DAY_ORDINARY) & ~is_excluded
    is_ordinary = is_ordinary_day[:, :, None] & (statistics["independent_test_count"] > 0)

    # The longest window must not adapt to a decay that is yet to be detected, or that has been.
    is_old_enough = _DAYS_AGO >= DAYS_PER_WEEK
    is_normal = table["state"][:, None] == STATE_NORMAL
    is_ordinary[:, :, -1] &= is_old_enough & ~_lacks_weekly_pattern(table) & is_normal

    def select_days(name: str) -> Array:
        return np.where(is_ordinary, statistics[name].astype(float), np.nan)

    day_count = is_ordinary.sum(axis=1)
    return _OrdinaryDays(
        max_fall=select_days("max_fall"),
        max_excess_deviation=select_days("max_excess_deviation"),
        independent_test_count=select_days("independent_test_count"),
        fall_histogram=(table["fall_histograms"] * is_ordinary_day[:, :, None]).sum(axis=1),
        day_count=day_count,
        should_trim=_has_full_week(table) & (day_count >= 2),
    )


def _has_full_week(table: Array) -> Array:
    """Returns, as [series, 1], whether the day that is ending completes at least a week."""
    return table["completed_day_count"][:, None] >= FIRST_WEEK_LAST_DAY


def _lacks_weekly_pattern(table: Array) -> Array:
    """Returns, as [series, days ago], whether the day's windows were tested without a weekly forecast."""
    day_indices: Array = table["completed_day_count"][:, None] - _DAYS_AGO
    return day_indices < DAYS_WITHOUT_WEEKLY_PATTERN


def _fit_critical_thresholds(table: Array, days: _OrdinaryDays) -> Array:
    """Returns the relative fall that is critical, as [series, window].

        threshold = 1.6 · median(daily max fall) · (1 + 2 / median(daily test count)^0.75) · (1 + 1 / day count)

    The last two factors allow for the uncertainty of a maximum over few tests, and of a median over few days.
    """
    daily_test_counts = compute_median(days.independent_test_count)
    few_tests_factor = 1 + FEW_TESTS_COEFFICIENT / daily_test_counts**FEW_TESTS_EXPONENT
    few_days_factor = 1 + 1 / days.day_count
    thresholds = CRITICAL_FACTOR * compute_median(days.max_fall) * few_tests_factor * few_days_factor

    # With random runs the daily maxima are heavy-tailed, so the median day says too little about a month.
    tail_thresholds = CRITICAL_FACTOR * compute_trimmed_maximum(days.max_fall, days.should_trim)
    has_heavy_tailed_falls = table["thresholds"]["has_heavy_tailed_falls"][:, None] != 0
    thresholds = np.where(has_heavy_tailed_falls, np.maximum(thresholds, tail_thresholds), thresholds)

    # Where observations are independent instead, their distribution gives the probability of a run of outliers.
    are_observations_independent = compute_critical_rule_mask(table)[:, None] & ~has_heavy_tailed_falls
    chance_falls = bound_chance_falls(days.fall_histogram, daily_test_counts)
    thresholds = np.where(are_observations_independent, np.fmax(thresholds, chance_falls), thresholds)

    # A threshold of 100% or more could never fire. So for the reliable windows it is capped at the fall that leaves
    # half of the lowest value that the shortest window had on an ordinary day.
    largest_fall = np.fmax.reduce(days.max_fall[:, :, SHORTEST_WINDOW], axis=1, keepdims=True)
    cap = (1 + largest_fall) / 2
    cap = np.where(cap < 1, cap, np.inf)
    thresholds[:, FIRST_RELIABLE_WINDOW:] = np.fmin(thresholds[:, FIRST_RELIABLE_WINDOW:], cap)
    return thresholds


def _fit_warning_thresholds(table: Array, days: _OrdinaryDays) -> Array:
    """Returns the relative change that ordinary days explain, as [series, window].

        threshold = max(2.5 · second largest daily max, 3 · smallest daily max of the last three days)

    The maxima are those of the excess deviation. In the first week, the largest takes the place of the second largest.
    The second term covers a change that comes every day, as after nightly retraining.
    """
    # Once the weekly pattern explains weekends, the days that lacked it are discounted by the largest weekly effect.
    is_discounted = (_lacks_weekly_pattern(table) & _has_full_week(table))[:, :, None] & ~_IS_SLOW_WINDOW
    discount = np.where(is_discounted, table["thresholds"]["max_weekly_effect"][:, None, None], 0.0)
    extreme_deviation = compute_trimmed_maximum(days.max_excess_deviation - discount, days.should_trim)
    recurring_deviation = np.fmin.reduce(days.max_excess_deviation[:, :RECURRING_DEVIATION_DAYS], axis=1)

    thresholds: Array = np.fmax(WARNING_FACTOR * extreme_deviation, RECURRING_DEVIATION_FACTOR * recurring_deviation)
    thresholds[_IS_SLOW_WINDOW & (days.day_count < SLOW_WINDOW_MIN_DAYS)] = DISABLED
    return thresholds
