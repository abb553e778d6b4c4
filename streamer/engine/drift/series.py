"""The state of a series, as one record of SERIES_DTYPE. All series are rows of one table, so that kernels can loop.

Invariants:
- A record whose `first_minute` is 0 has had no observation. `initialize_series` must run before its first tick.
- A field named `..._minute` is 0 if the event has not happened, and a level is NaN while it is unknown.
- Kernels set `pending_event` and never change `state`. `incidents` consumes the event before the next minute.
- `next_review_minute` is nonzero exactly while an incident is open: `state` is not normal, or a bound is violated.
"""

import math

import numpy as np

from streamer.columnar.columns import Record
from streamer.columnar.jit import jitable
from streamer.engine.aggregate.partial import USER_BUCKET_COUNT
from streamer.engine.drift.chance_falls import FALL_BIN_COUNT
from streamer.engine.drift.observations import ACCUMULATOR_FIELDS, SUM_NAMES
from streamer.engine.drift.prefix_sums import PREFIX_SUM_FIELDS
from streamer.engine.drift.thresholds import THRESHOLDS_DTYPE
from streamer.engine.drift.time_units import (
    HOURS_PER_DAY,
    HOURS_PER_WEEK,
    MINUTES_PER_DAY,
    MINUTES_PER_HOUR,
    MINUTES_PER_WEEK,
)
from streamer.engine.drift.traces import TRACE_FIELDS
from streamer.engine.drift.weighting import WEIGHTING_FIELDS
from streamer.engine.drift.windows import WINDOW_COUNT

# Values of `state`. They are saved in snapshots, as are those of the next two groups.
STATE_NORMAL = 0
STATE_WARNING_RISE = 1
STATE_WARNING_FALL = 2
STATE_CRITICAL_FALL = 3
STATE_CRITICAL_RISE = 4

# Values of `pending_event`.
EVENT_NONE = 0
EVENT_FIRST_OBSERVATION = 1
EVENT_WARNING_RISE = 2
EVENT_WARNING_FALL = 3
EVENT_CRITICAL_FALL = 4
EVENT_RECOVERED = 5  # The value has returned to its level from before the incident.
EVENT_EXPIRED = 6  # A small shift has become the new normal.
EVENT_BOUND_CROSSED = 7  # the floor or the ceiling, in either direction
EVENT_CRITICAL_RISE = 8

# Values of `day_status`.
DAY_ORDINARY = 0
DAY_EXCLUDED = 1  # The day began during a critical incident, or precedes a week of recurring ones.
DAY_CRITICAL_STARTED = 2

FIRST_DAY_MINUTES = 18 * MINUTES_PER_HOUR  # A series' first day is short, so that it gets thresholds sooner.
CALIBRATION_DAYS = 21
BASELINE_DAYS = 14
HOURLY_RING_SIZE = (BASELINE_DAYS + 1) * HOURS_PER_DAY

_HOURLY_SUMS = [*((name, "f4") for name in SUM_NAMES), ("has_persistent_incident", "f4")]
_DAY_STATISTICS = [  # Each is indexed by window. `calibration.record_window` has the formulas.
    ("max_fall", "f4", WINDOW_COUNT),
    ("max_excess_deviation", "f4", WINDOW_COUNT),
    ("independent_test_count", "f4", WINDOW_COUNT),
]

# What a series learns over days. A new version of a model inherits these fields.
LEARNED_FIELDS = [
    ("first_minute", "i8"),
    ("first_week_end_minute", "i8"),
    ("day_start_minute", "i8"),  # Each series has its own days, which begin at a whole hour.
    ("completed_day_count", "i8"),
    # See `calibration`. The first three are indexed by days ago, and the thresholds by window.
    ("day_statistics", _DAY_STATISTICS, CALIBRATION_DAYS),
    ("day_status", "i1", CALIBRATION_DAYS),
    ("fall_histograms", "u2", (CALIBRATION_DAYS, FALL_BIN_COUNT)),
    ("learned_thresholds", [("critical", "f8", WINDOW_COUNT), ("warning", "f8", WINDOW_COUNT)]),
    # See `baseline`. The factors are multiplicative, and indexed by the hour of the day in UTC.
    ("hourly_sums", _HOURLY_SUMS, HOURLY_RING_SIZE),  # a ring buffer, indexed by hours since the epoch
    ("daily_factors", "f8", HOURS_PER_DAY),
    ("weekly_factors", "f8", HOURS_PER_DAY),  # for the current day only
    # See `ordinary_levels`. Both are indexed by hours since the epoch, modulo a week. An entry of 0 is no ratio.
    ("week_ago_ratios", "f4", HOURS_PER_WEEK),
    ("recurring_ratios", "f4", HOURS_PER_WEEK),
    # Serving metrics only: the normal share of affected user buckets, and its sample size. See `rules.serving`.
    ("affected_share", "f8"),
    ("affected_sample_size", "f8"),
]

# What windows are compared with, besides earlier observations. See `comparison`.
_REFERENCE_FIELDS = [
    ("baseline_level", "f8"),  # the median level of the last two weeks
    ("weekly_baseline_level", "f8"),  # the level a week ago, with the weekly pattern divided out too
    ("median_level", "f8"),  # See `ordinary_levels`. It is 0 while it is unknown.
    ("median_reset_minute", "i8"),  # Unlike the baseline level, the median outlasts the expiry of a warning.
    ("prior_low_level", "f8"),  # The *prior* is the range that stands in for a reference while observations are few.
    ("prior_high_level", "f8"),
    ("new_model_tolerance", "f8"),  # If the prior comes from siblings: the share by which the model may be lower.
    ("window_reset_minute", "i8"),
    ("baseline_reset_minute", "i8"),
]

# The result of the latest evaluation. See `verdicts`.
_VERDICT_FIELDS = [
    ("value", "f8"),
    ("value_start_minute", "i8"),  # `value` is the mean of the observations since then.
    ("expected", "f8"),
    ("band_width_below", "f8"),  # the distance from `expected` to each edge of the band
    ("band_width_above", "f8"),
    ("normalized_deviation", "f8"),  # the largest among the windows; 1 at the warning threshold
    ("traffic_expiry_minute", "i8"),  # From then on the traffic is too thin, unless more observations come.
    ("verdict_expiry_minute", "i8"),  # From this minute on the reason is `learning`, unless a window is tested.
    ("observed_minute_count", "i8"),
    ("evaluated_minute_count", "i8"),  # the observed minutes that had a verdict
    # the population's `observed_minute_count` at this series' last observation
    ("population_minute_count_at_last_observation", "i8"),
    ("is_stalled", "i8"),
    ("last_stall_minute", "i8"),  # population only
    # When each user bucket last had a list, and when it was last affected. See `user_buckets` and `rules.serving`.
    ("bucket_seen_minutes", "i8", USER_BUCKET_COUNT),
    ("bucket_affected_minutes", "i8", USER_BUCKET_COUNT),
]

# The open incident. See `incidents` and `recovery`.
_INCIDENT_FIELDS = [
    ("pending_event", "i8"),
    ("state", "i8"),
    ("state_start_minute", "i8"),
    ("onset_minute", "i8"),  # the start of the window that triggered the incident
    ("reference_start_minute", "i8"),  # the start of that window's preceding span; 0 if it had another reference
    ("last_shift_minute", "i8"),  # when a window last showed the shift
    ("next_review_minute", "i8"),
    ("pre_incident_level", "f8"),
    ("absolute_shift", "f8"),  # the mean distance from the pre-incident level since the onset, in the metric's unit
    ("initial_absolute_shift", "f8"),
    ("is_below_floor", "i8"),
    ("is_above_ceiling", "i8"),
    ("bound_crossing_minute", "i8"),
    ("acceptance_minute", "i8"),
    (
        "before_acceptance",  # what is needed to undo the acceptance
        [
            ("state", "f8"),
            ("pre_incident_level", "f8"),
            ("absolute_shift", "f8"),
            ("baseline_level", "f8"),
            ("baseline_reset_minute", "f8"),
        ],
    ),
]

_HISTORY_FIELDS = [
    *PREFIX_SUM_FIELDS,
    *LEARNED_FIELDS,
    *_REFERENCE_FIELDS,
    *_VERDICT_FIELDS,
    *_INCIDENT_FIELDS,
    *TRACE_FIELDS,
]
SERIES_DTYPE = np.dtype(
    [
        ("thresholds", THRESHOLDS_DTYPE),
        ("is_group", "i8"),  # whether the series covers all models together
        *ACCUMULATOR_FIELDS,
        *WEIGHTING_FIELDS,
        *_HISTORY_FIELDS,
    ]
)


def initialize_series(series: Record, minute: int) -> None:
    """Prepares a series whose first observation is in `minute`. It has flat patterns and no finite thresholds."""
    hour_start_minute = minute - minute % MINUTES_PER_HOUR
    series["first_minute"] = minute
    series["first_week_end_minute"] = minute + MINUTES_PER_WEEK
    series["day_start_minute"] = hour_start_minute + FIRST_DAY_MINUTES - MINUTES_PER_DAY
    series["learned_thresholds"]["critical"] = math.inf
    series["learned_thresholds"]["warning"] = math.inf
    series["daily_factors"] = 1
    series["weekly_factors"] = 1
    series["prefix_sums"]["end_minute"] = minute
    series["last_tick_minute"] = minute
    series["value"] = math.nan
    series["expected"] = math.nan
    reset_baseline(series, minute)


def clear_history(series: Record) -> None:
    """Returns the series to its state before the first observation, apart from the accumulator and the weighting."""
    for name, *_ in _HISTORY_FIELDS:
        series[name] = 0


def reset_windows(series: Record, minute: int, *prior_values: float) -> None:
    """Discards all observations, and sets the prior to the range of those `prior_values` that are not NaN."""
    series["first_tick"] = series["tick_count"]
    series["window_reset_minute"] = minute
    series["new_model_tolerance"] = 0
    prior_levels = np.divide(prior_values, interpolate_daily_factor(series, minute))
    series["prior_low_level"] = np.fmin.reduce(prior_levels)
    series["prior_high_level"] = np.fmax.reduce(prior_levels)


def reset_baseline(series: Record, minute: int, tolerance: float = math.nan) -> None:
    """Discards the observations and all levels. The prior is `value · (1 ± tolerance)`; by default none."""
    reset_windows(series, minute, series["value"] * (1 - tolerance), series["value"] * (1 + tolerance))
    discard_baseline_level(series, minute)
    series["median_level"] = 0
    series["median_reset_minute"] = minute


def discard_baseline_level(series: Record, minute: int) -> None:
    """The next baseline level is estimated only from the hours after `minute`."""
    series["baseline_level"] = math.nan
    series["baseline_reset_minute"] = minute


@jitable
def interpolate_daily_factor(series: Record, minute: float) -> float:
    """Returns the daily pattern at `minute`, by linear interpolation between the midpoints of the hours."""
    hour, fraction = divmod(minute / MINUTES_PER_HOUR - 0.5, 1)
    earlier_factor = series["daily_factors"][int(hour) % HOURS_PER_DAY]
    later_factor = series["daily_factors"][int(hour + 1) % HOURS_PER_DAY]
    return float((1 - fraction) * earlier_factor + fraction * later_factor)


@jitable
def get_hourly_sums(series: Record, minute: int) -> Record:
    """Returns the entry of `hourly_sums` for the hour that contains `minute`."""
    return series["hourly_sums"][minute // MINUTES_PER_HOUR % HOURLY_RING_SIZE]


@jitable
def get_direction(state: int) -> int:
    """Returns 1 if `state` is a rise, −1 if it is a fall, and 0 if it is normal."""
    if state == STATE_NORMAL:
        return 0
    return 1 if state in (STATE_WARNING_RISE, STATE_CRITICAL_RISE) else -1


@jitable
def is_critical(state: int) -> bool:
    return state in (STATE_CRITICAL_FALL, STATE_CRITICAL_RISE)


def has_open_incident(series: Record) -> bool:
    return bool(series["next_review_minute"])


@jitable
def is_out_of_bounds(series: Record) -> bool:
    return bool(series["is_below_floor"] or series["is_above_ceiling"])
