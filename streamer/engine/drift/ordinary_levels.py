"""The levels that are ordinary for a series, so that a fall to one of them is not critical. They are refitted daily.

- The *median level* is that of the last week. A rise of a few hours cannot move it, even if no warning has reported
  the rise. So the recovery from a rise is recognized by where it ends.
- A *recurring fall* is a period, such as the weekend, that was low at the same hours in both of the last two weeks. If
  only one of those weeks is known, that one suffices.

Both exist only for metrics that use `rules.critical`. `levels` is [series, hour] for the last two weeks, oldest hour
first, with NaN for an unknown hour.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from streamer.columnar.columns import Array, Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.drift.robust_statistics import compute_median
from streamer.engine.drift.series import STATE_NORMAL
from streamer.engine.drift.thresholds import DISABLED
from streamer.engine.drift.time_units import HOURS_PER_DAY, HOURS_PER_WEEK, MINUTES_PER_HOUR

# A moving median of this radius keeps the edges of a weekend, and removes a fall that lasts no longer than the radius.
MEDIAN_RADIUS_HOURS = 6
JITTER_HOURS = 2  # A recurring fall may begin this much earlier, or end this much later, than in earlier weeks.
MIN_RECURRING_SHARE_OF_CRITICAL_FALL = 0.5  # A smaller fall is not recorded as recurring.
_MIN_RATIO = 1e-6  # keeps a fall to 0 apart from an unknown ratio, which is stored as 0


def compute_critical_rule_mask(table: Array) -> Array:
    """Returns whether each series uses `rules.critical`, rather than another rule for critical incidents or none."""
    thresholds = table["thresholds"]
    has_other_rule = (thresholds["is_serving_metric"] != 0) | (thresholds["has_large_move_rule"] != 0)
    return np.asarray((thresholds["min_critical_fall"] < DISABLED) & ~has_other_rule)


def update_median_level(table: Array, levels: Array) -> None:
    """Sets `median_level` from the last week of `levels`. It stays as it is while an incident is open."""
    should_update = compute_critical_rule_mask(table) & (table["state"] == STATE_NORMAL)
    median_levels = np.nan_to_num(compute_median(levels[:, -HOURS_PER_WEEK:]))
    table["median_level"] = np.where(should_update, median_levels, table["median_level"])


def update_recurring_falls(table: Array, levels: Array, minute: int) -> None:
    """Sets `recurring_ratios` for the 24 hours from `minute` on.

    recurring ratio = max(the hour's ratio one week ago, its ratio two weeks ago)
    """
    hours_of_week = (minute // MINUTES_PER_HOUR + np.arange(HOURS_PER_DAY)) % HOURS_PER_WEEK
    week_ago_ratios = _compute_week_ago_ratios(levels)
    ratios = np.maximum(week_ago_ratios, table["week_ago_ratios"][:, hours_of_week])
    max_ratios = 1 - MIN_RECURRING_SHARE_OF_CRITICAL_FALL * table["thresholds"]["min_critical_fall"]
    is_recurring = compute_critical_rule_mask(table)[:, None] & (ratios < max_ratios[:, None])
    table["recurring_ratios"][:, hours_of_week] = np.where(is_recurring, ratios, 0)
    table["week_ago_ratios"][:, hours_of_week] = week_ago_ratios


def _compute_week_ago_ratios(levels: Array) -> Array:
    """Returns, for each of the coming 24 hours, how low the same hour h was a week ago; 0 if that is unknown.

        ratio = min over h ± 2 of the moving median of the levels / median level of the week centered on h's day

    A centered week keeps a trend from looking like a fall.
    """
    day_start_index = levels.shape[1] - HOURS_PER_WEEK
    padding_hours = MEDIAN_RADIUS_HOURS + JITTER_HOURS
    padded_levels = levels[:, day_start_index - padding_hours : day_start_index + HOURS_PER_DAY + padding_hours]
    neighborhoods = sliding_window_view(padded_levels, 2 * MEDIAN_RADIUS_HOURS + 1, axis=1)
    moving_medians = compute_median(neighborhoods.swapaxes(1, 2))
    lowest_levels = np.fmin.reduce(sliding_window_view(moving_medians, 2 * JITTER_HOURS + 1, axis=1), axis=2)

    week_start_index = day_start_index - (HOURS_PER_WEEK - HOURS_PER_DAY) // 2
    week_levels = compute_median(levels[:, week_start_index : week_start_index + HOURS_PER_WEEK])[:, None]
    ratios = np.maximum(lowest_levels / week_levels, _MIN_RATIO)
    return np.where(week_levels > 0, np.nan_to_num(ratios), 0)


@kernel_helper
def estimate_median_mean(series: Record, daily_factor: float, default: float) -> float:
    """Returns the median level at a time of day with `daily_factor`, or `default` while that level is unknown."""
    return float(series["median_level"] * daily_factor if series["median_level"] > 0 else default)


@kernel_helper
def find_recurring_ratio(series: Record, start_minute: float) -> float:
    """Returns the lowest ratio of a recurring fall from `start_minute` to the latest tick, or 1 if there is none."""
    lowest_ratio = 1.0
    last_hour = (series["last_tick_minute"] - 1) // MINUTES_PER_HOUR
    for hour in range(int(start_minute) // MINUTES_PER_HOUR, last_hour + 1):
        ratio = series["recurring_ratios"][hour % HOURS_PER_WEEK]
        if ratio > 0:
            lowest_ratio = min(lowest_ratio, ratio)
    return lowest_ratio
