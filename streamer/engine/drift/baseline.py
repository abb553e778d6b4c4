"""Fits each series' baseline, once a day, to the hourly means of the last two weeks. The model is multiplicative:

    value ≈ baseline level · daily factor                            (first forecast)
    value ≈ weekly baseline level · daily factor · weekly factor     (second forecast)

Arrays are [series, hour], oldest hour first, with NaN for an hour that has no usable mean. Factors are computed for the
coming 24 hours in order, and stored by the hour of the day.
"""

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.drift.ordinary_levels import update_median_level, update_recurring_falls
from streamer.engine.drift.robust_statistics import compute_median
from streamer.engine.drift.series import BASELINE_DAYS, FIRST_DAY_MINUTES, HOURLY_RING_SIZE
from streamer.engine.drift.time_units import DAYS_PER_WEEK, HOURS_PER_DAY, MINUTES_PER_DAY, MINUTES_PER_HOUR

SHRINKAGE_OBSERVATIONS = 30  # A daily factor that rests on this many observations is shrunk halfway to 1.
MAX_DAILY_FACTOR = 5.0
MIN_USABLE_OBSERVATION_SHARE = 0.25  # With less, as in a long incident, the previous daily pattern stays.
WEEKLY_MIN_HOURLY_OBSERVATIONS = 30
MIN_WEEKLY_FACTOR = 1e-3
MAX_WEEKLY_FACTOR = 1e3

# The coming 24 hours as they were a week ago, and the hour before them.
_WEEK_AGO_HOURS = slice(-DAYS_PER_WEEK * HOURS_PER_DAY - 1, -(DAYS_PER_WEEK - 1) * HOURS_PER_DAY)


@np.errstate(all="ignore")  # An hour may have no observations.
def update_baseline(table: Array, minute: int, excluded_days: list[int]) -> None:
    """Refits the baseline of the series in `table`, whose day ends at `minute`, and clears the next day's hourly sums.

    `excluded_days` are counted from the epoch.
    """
    start_minutes = minute - MINUTES_PER_HOUR * np.arange(BASELINE_DAYS * HOURS_PER_DAY, 0, -1)
    epoch_hours = start_minutes // MINUTES_PER_HOUR
    hours_of_day = epoch_hours % HOURS_PER_DAY
    coming_hours_of_day = hours_of_day[:HOURS_PER_DAY]
    age_minutes = start_minutes - table["first_minute"][:, None]

    hourly_sums = table["hourly_sums"][:, epoch_hours % HOURLY_RING_SIZE]
    counts = hourly_sums["count"].astype(float)
    is_excluded = np.isin(start_minutes // MINUTES_PER_DAY, excluded_days) | (age_minutes <= 0)
    means = np.where(is_excluded, np.nan, hourly_sums["value_sum"] / counts)
    healthy_means = np.where(hourly_sums["has_persistent_incident"], np.nan, means)

    previous_factors = table["daily_factors"][:, coming_hours_of_day]
    daily_factors = _fit_daily_factors(healthy_means, counts, age_minutes, previous_factors)
    table["daily_factors"][:, coming_hours_of_day] = daily_factors

    levels = means / table["daily_factors"][:, hours_of_day]
    healthy_levels = np.where(np.isnan(healthy_means), np.nan, levels)
    is_after_reset = start_minutes >= table["baseline_reset_minute"][:, None]
    _update_baseline_level(table, np.where(is_after_reset, healthy_levels, np.nan), minute)
    _update_weekly_pattern(table, levels[:, _WEEK_AGO_HOURS], counts[:, _WEEK_AGO_HOURS], coming_hours_of_day)
    is_after_median_reset = start_minutes >= table["median_reset_minute"][:, None]
    update_median_level(table, np.where(is_after_median_reset, healthy_levels, np.nan))
    update_recurring_falls(table, np.where(age_minutes < FIRST_DAY_MINUTES, np.nan, levels), minute)

    coming_epoch_hours = minute // MINUTES_PER_HOUR + np.arange(HOURS_PER_DAY)
    table["hourly_sums"][:, coming_epoch_hours % HOURLY_RING_SIZE] = 0


def _fit_daily_factors(means: Array, counts: Array, age_minutes: Array, previous_factors: Array) -> Array:
    """Returns the daily pattern, by the ratio-to-moving-average method. For each hour of the day, with n observations:

        ratio  = median over the days of (hourly mean / centered 24-hour moving average)
        factor = 1 + (ratio − 1) · n / (n + 30)

    The factors are then smoothed, and scaled so that the pattern is continuous with `previous_factors` at this moment.
    """
    ratios = np.where(age_minutes < FIRST_DAY_MINUTES, np.nan, means / _compute_centered_moving_average(means))
    ratios = ratios.reshape(-1, BASELINE_DAYS, HOURS_PER_DAY)
    usable_counts = np.where(np.isnan(ratios), 0, counts.reshape(ratios.shape)).sum(axis=1)
    median_ratios = np.nan_to_num(compute_median(ratios), nan=1).clip(1 / MAX_DAILY_FACTOR, MAX_DAILY_FACTOR)
    shrunk_ratios = 1 + (median_ratios - 1) * usable_counts / (usable_counts + SHRINKAGE_OBSERVATIONS)

    factors = _smooth_circularly(shrunk_ratios)
    # This moment lies midway between the last and the first hour.
    factors *= (previous_factors[:, :1] + previous_factors[:, -1:]) / (factors[:, :1] + factors[:, -1:])

    has_enough_data = usable_counts.sum(axis=1) > MIN_USABLE_OBSERVATION_SHARE * counts.sum(axis=1)
    return np.where(has_enough_data[:, None], factors, previous_factors)


def _compute_centered_moving_average(means: Array) -> Array:
    """Returns the average of the known `means` from 11 hours before each hour to 12 after it; NaN at both ends."""
    cumulative_sums = np.nan_to_num(means).cumsum(axis=1)
    cumulative_counts = (~np.isnan(means)).cumsum(axis=1)
    sums = cumulative_sums[:, HOURS_PER_DAY:] - cumulative_sums[:, :-HOURS_PER_DAY]
    counts = cumulative_counts[:, HOURS_PER_DAY:] - cumulative_counts[:, :-HOURS_PER_DAY]
    padding = HOURS_PER_DAY // 2
    return np.pad(sums / counts, ((0, 0), (padding, padding)), constant_values=np.nan)


def _smooth_circularly(factors: Array) -> Array:
    """Applies the binomial filter (1, 2, 1) / 4 around the clock."""
    return np.asarray((np.roll(factors, 1, axis=1) + 2 * factors + np.roll(factors, -1, axis=1)) / 4)


def _update_baseline_level(table: Array, usable_levels: Array, minute: int) -> None:
    """Sets the baseline level to the median of `usable_levels`, once a day has passed since the baseline's reset."""
    median_levels = compute_median(usable_levels)
    has_full_day = minute - table["baseline_reset_minute"] >= MINUTES_PER_DAY
    table["baseline_level"] = np.where(has_full_day & ~np.isnan(median_levels), median_levels, table["baseline_level"])


def _update_weekly_pattern(table: Array, levels: Array, counts: Array, coming_hours_of_day: Array) -> None:
    """Makes the coming hours repeat the steps that they took a week ago, without that day's trend.

        step(h)   = ln level(h) − ln level(h − 1)
        factor(h) = factor(h − 1) · exp(step(h) − median step)

    `levels` and `counts` cover _WEEK_AGO_HOURS. The factor stays flat where a step is unknown.
    """
    is_reliable = (counts >= WEEKLY_MIN_HOURLY_OBSERVATIONS) & (levels > 0)
    steps = np.diff(np.log(np.where(is_reliable, levels, np.nan)), axis=1)
    detrended_steps = np.nan_to_num(steps - compute_median(steps)[:, None])
    current_factors = table["weekly_factors"][:, coming_hours_of_day[-1:]]
    factors = (current_factors * np.exp(detrended_steps.cumsum(axis=1))).clip(MIN_WEEKLY_FACTOR, MAX_WEEKLY_FACTOR)
    table["weekly_factors"][:, coming_hours_of_day] = factors

    week_ago_levels = compute_median(levels[:, 1:] / factors)
    fallback_levels = table["baseline_level"] / factors[:, 0]
    table["weekly_baseline_level"] = np.where(np.isnan(week_ago_levels), fallback_levels, week_ago_levels)
