"""The compiled loop over minutes. At the end of each minute, it evaluates every series that had a visit in it.

The loop stops as soon as a series has a `pending_event`, because handling one takes Python objects.
"""

import math
from typing import NamedTuple

from streamer.columnar.columns import Array, Record
from streamer.columnar.jit import kernel, kernel_helper
from streamer.engine.drift.calibration import is_calibrating, record_window
from streamer.engine.drift.comparison import Comparison, compare_window
from streamer.engine.drift.observations import (
    POPULATION_ROW,
    WEIGHTED_TOTAL_INDEX,
    ObservationBatch,
    accumulate_observations,
    add_sums,
    clear_accumulator,
    has_visits,
)
from streamer.engine.drift.population import estimate_surprisal_loss, finalize_population_minute, is_population_shifting
from streamer.engine.drift.prefix_sums import Span, append_tick, find_retained_span, summarize_history
from streamer.engine.drift.recovery import RECOVERED_SHIFT_SHARE, is_incident_persistent, track_incident
from streamer.engine.drift.rules.bounds import apply_bounds_rule
from streamer.engine.drift.rules.critical import CRITICAL_Z_SCORE, compute_critical_limit
from streamer.engine.drift.rules.large_move import compute_large_move_limits
from streamer.engine.drift.rules.serving import (
    are_enough_users_affected,
    compute_serving_limits,
    is_always_empty,
    track_affected_users,
)
from streamer.engine.drift.rules.warning import WarningTest, run_warning_test
from streamer.engine.drift.series import (
    EVENT_CRITICAL_FALL,
    EVENT_CRITICAL_RISE,
    EVENT_FIRST_OBSERVATION,
    EVENT_NONE,
    EVENT_WARNING_FALL,
    EVENT_WARNING_RISE,
    STATE_NORMAL,
    get_direction,
    get_hourly_sums,
    interpolate_daily_factor,
    is_critical,
    is_out_of_bounds,
)
from streamer.engine.drift.thresholds import DISABLED, can_be_critical
from streamer.engine.drift.time_units import HOURS_PER_DAY, MINUTES_PER_DAY, MINUTES_PER_HOUR
from streamer.engine.drift.traces import add_trace_point
from streamer.engine.drift.user_buckets import finalize_bucket_minute, has_enough_users
from streamer.engine.drift.verdicts import compute_band
from streamer.engine.drift.weighting import finalize_minute
from streamer.engine.drift.windows import (
    DISPLAY_WINDOW,
    FIRST_SLOW_WINDOW,
    SHORTEST_WINDOW,
    WINDOW_COUNT,
    WINDOW_MIN_MINUTES,
    WINDOW_MIN_OBSERVATIONS,
    is_window_complete,
    summarize_window,
)

THIN_TRAFFIC_MINUTES = MINUTES_PER_DAY  # Traffic is thin if the shortest window reaches further back than this.
SIGNAL_NORMALIZED_DEVIATION = 1 - RECOVERED_SHIFT_SHARE  # Above this, a window still shows an open incident's shift.


class _CriticalLimits(NamedTuple):
    """A window's mean is critical below `low` and above `high`. An infinite limit does not apply."""

    low: float
    high: float


@kernel
def evaluate_minutes(
    table: Array, series_rows: Array, served: ObservationBatch, settling: ObservationBatch, minute: int, end_minute: int
) -> int:
    """Evaluates from `minute` until `end_minute` or the first event. Returns the first minute that is not evaluated."""
    while minute < end_minute:
        next_served_minute = accumulate_observations(table, series_rows, served, minute)
        next_settling_minute = accumulate_observations(table, series_rows, settling, minute)
        if _flag_new_series(table):
            return minute  # The caller initializes them, and then resumes at the same minute.
        has_event = False
        for row, series in enumerate(table):  # The population comes first, so the others see its result.
            if has_visits(series):
                _evaluate_series(series, table[POPULATION_ROW], row == POPULATION_ROW, minute)
                has_event |= series["pending_event"] != EVENT_NONE
            clear_accumulator(series)
        if has_event:
            return minute + 1
        minute = min(next_served_minute, next_settling_minute, end_minute)
    return end_minute


@kernel_helper
def _flag_new_series(table: Array) -> bool:
    """Sets EVENT_FIRST_OBSERVATION where it applies, and returns whether it applies to any series."""
    has_new_series = False
    for series in table:
        if has_visits(series) and not series["first_minute"]:
            series["pending_event"] = EVENT_FIRST_OBSERVATION
            has_new_series = True
    return has_new_series


@kernel_helper
def _evaluate_series(series: Record, population: Record, is_population: bool, minute: int) -> None:
    """Turns the accumulated observations of `minute` into a tick, and applies the rules."""
    end_minute = minute + 1
    is_serving_metric = series["thresholds"]["is_serving_metric"] != 0
    if is_population:
        finalize_population_minute(population, end_minute)
    elif series["thresholds"]["observes_every_list"]:
        if is_serving_metric:
            track_affected_users(series, end_minute)
        finalize_bucket_minute(series, end_minute)
    elif not finalize_minute(series):
        return
    series["observed_minute_count"] += 1
    series["population_minute_count_at_last_observation"] = population["observed_minute_count"]

    # Values that still reflect a stall are discarded.
    lag_minutes = series["thresholds"]["lag_minutes"]
    reflects_stall = end_minute <= population["last_stall_minute"] + lag_minutes
    is_in_stall = reflects_stall or (not is_population and population["is_stalled"] != 0)
    series["is_stalled"] = is_in_stall and not is_serving_metric
    if series["is_stalled"]:
        return

    _store_minute(series, minute)
    series["traffic_expiry_minute"] = summarize_window(series, SHORTEST_WINDOW).start_minute + THIN_TRAFFIC_MINUTES
    if end_minute <= series["acceptance_minute"] + lag_minutes:
        # The tick still reflects the time before the acceptance. It is displayed, but is no part of the new level.
        series["first_tick"] = series["tick_count"]
    if end_minute < series["traffic_expiry_minute"]:
        _apply_rules(series, population, is_population)
    if end_minute < series["verdict_expiry_minute"]:
        series["evaluated_minute_count"] += 1
    if series["pending_event"] == EVENT_NONE:  # Otherwise the point is added after the change of state.
        add_trace_point(series, end_minute, compute_band(series))


@kernel_helper
def _store_minute(series: Record, minute: int) -> None:
    """Adds the weighted sums of `minute` to the prefix sums and to the hourly sums."""
    sums = series["minute_accumulator"][WEIGHTED_TOTAL_INDEX]
    daily_factor = interpolate_daily_factor(series, minute + 0.5)
    combined_seasonal_factor = daily_factor * series["weekly_factors"][minute // MINUTES_PER_HOUR % HOURS_PER_DAY]
    append_tick(series, sums, minute + 1, daily_factor, combined_seasonal_factor)
    add_sums(get_hourly_sums(series, minute), sums, 1.0)


@kernel_helper
def _apply_rules(series: Record, population: Record, is_population: bool) -> None:
    history = summarize_history(series)
    depends_on_population = not is_population and not series["thresholds"]["is_serving_metric"]
    are_warnings_suppressed = depends_on_population and is_population_shifting(population)
    population_loss = estimate_surprisal_loss(population) if series["thresholds"]["is_surprisal"] else 0.0
    if series["state"] == STATE_NORMAL and is_always_empty(series, history):
        _trigger_incident(series, EVENT_CRITICAL_RISE, history, reference_start_minute=0.0, expected=0.0)
    else:
        _apply_window_rules(series, history, are_warnings_suppressed, population_loss)
    apply_bounds_rule(series, history)


@kernel_helper
def _apply_window_rules(series: Record, history: Span, are_warnings_suppressed: bool, population_loss: float) -> None:
    """Applies the critical and the warning rule to each window, shortest first, until one fires.

    If none fires, it updates the verdict's band, or tracks the open incident. `population_loss` is the part of a fall
    that lost users explain, in the metric's unit.
    """
    state = series["state"]
    should_record = not are_warnings_suppressed and is_calibrating(series)
    tracking_window_index = FIRST_SLOW_WINDOW - 1
    series["normalized_deviation"] = 0
    if state == STATE_NORMAL and not is_out_of_bounds(series):
        _refresh_value_after_reset(series, history)

    for window_index in range(WINDOW_COUNT):
        if not _has_enabled_rule(series["thresholds"], window_index):
            continue
        window = summarize_window(series, window_index)
        if not is_window_complete(window, window_index):
            continue
        is_displayed = state == STATE_NORMAL and _is_display_candidate(series["thresholds"], window_index)
        if is_displayed and not is_out_of_bounds(series):
            _set_value(series, window)

        comparison = compare_window(series, window_index, window, history)
        if math.isnan(comparison.reference.mean):
            continue
        warning = run_warning_test(series, window_index, window, comparison)
        limits = _compute_critical_limits(series, window_index, window, comparison, warning, population_loss)
        series["normalized_deviation"] = max(series["normalized_deviation"], warning.normalized_deviation)
        if should_record:
            record_window(series, window_index, window, comparison)

        reference_start_minute = comparison.reference.start_minute
        if not is_critical(state) and _is_beyond(window, limits) and _is_confirmed(series, window):
            event = EVENT_CRITICAL_FALL if window.mean < limits.low else EVENT_CRITICAL_RISE
            expected = comparison.reference.mean if state == STATE_NORMAL else comparison.long_run_mean
            _trigger_incident(series, event, window, reference_start_minute, expected)
            return
        is_warning = state == STATE_NORMAL and warning.normalized_deviation > 1 and not are_warnings_suppressed
        if is_warning and _is_confirmed(series, window):
            event = EVENT_WARNING_RISE if warning.deviation > 0 else EVENT_WARNING_FALL
            _trigger_incident(series, event, window, reference_start_minute, comparison.expected)
            return

        if warning.fall_threshold < DISABLED:
            series["verdict_expiry_minute"] = series["traffic_expiry_minute"]
            if is_displayed:
                _set_band(series, comparison, warning, limits)
        if state == STATE_NORMAL:
            continue

        if _shows_shift(state, warning):
            series["last_shift_minute"] = series["last_tick_minute"]
            if window_index >= FIRST_SLOW_WINDOW and _is_small_slow_shift(series):
                # While a slow window shows a small shift, its comparison with earlier days sets the verdict's values.
                _set_value(series, window)
                series["expected"] = comparison.expected
                return
        # The incident is tracked in the window after the shortest one that has the power to detect its shift.
        if _compute_detectable_shift(state, comparison, warning, limits) <= series["absolute_shift"]:
            tracking_window_index = min(tracking_window_index, window_index + 1)

    if state != STATE_NORMAL:
        track_incident(series, tracking_window_index)


@kernel_helper
def _compute_critical_limits(
    series: Record,
    window_index: int,
    window: Span,
    comparison: Comparison,
    warning: WarningTest,
    population_loss: float,
) -> _CriticalLimits:
    if series["thresholds"]["is_serving_metric"]:
        low, high = compute_serving_limits(series, window_index, window, comparison)
    elif series["thresholds"]["has_large_move_rule"]:
        low, high = compute_large_move_limits(series, window_index, comparison, warning)
    else:
        low = compute_critical_limit(series, window_index, window, comparison) - population_loss
        high = math.inf
    return _CriticalLimits(low, high)


@kernel_helper
def _is_beyond(window: Span, limits: _CriticalLimits) -> bool:
    return window.mean < limits.low or window.mean > limits.high


@kernel_helper
def _is_confirmed(series: Record, window: Span) -> bool:
    """Returns whether the window's change cannot be put down to the many lists of a few users."""
    if series["thresholds"]["is_serving_metric"]:
        return are_enough_users_affected(series, window)
    return has_enough_users(series, window)


@kernel_helper
def _has_enabled_rule(thresholds: Record, window_index: int) -> bool:
    return bool(thresholds["min_warning_fall"][window_index] < DISABLED or can_be_critical(thresholds))


@kernel_helper
def _is_display_candidate(thresholds: Record, window_index: int) -> bool:
    """The verdict shows the longest complete window up to DISPLAY_WINDOW, or up to the first that can warn."""
    return bool(window_index <= DISPLAY_WINDOW or thresholds["min_warning_fall"][window_index - 1] == DISABLED)


@kernel_helper
def _refresh_value_after_reset(series: Record, history: Span) -> None:
    """Keeps the value current while `history` is shorter than every tested window, by reaching back over the reset."""
    for window_index in range(WINDOW_COUNT):
        if _has_enabled_rule(series["thresholds"], window_index):
            min_count = WINDOW_MIN_OBSERVATIONS[window_index]
            min_minutes = WINDOW_MIN_MINUTES[window_index]
            if history.observation_count < min_count or history.duration_minutes < min_minutes:
                window = find_retained_span(series, min_count, min_minutes)
                if is_window_complete(window, window_index):
                    _set_value(series, window)
            return


@kernel_helper
def _set_value(series: Record, window: Span) -> None:
    series["value"] = window.mean
    series["value_start_minute"] = window.start_minute


@kernel_helper
def _set_band(series: Record, comparison: Comparison, warning: WarningTest, limits: _CriticalLimits) -> None:
    """The band is the range of the window's mean in which neither rule fires."""
    upper_limit = min(comparison.expected_high + warning.rise_threshold, limits.high)
    lower_limit = max(comparison.expected_low - warning.fall_threshold, limits.low)
    series["expected"] = comparison.expected
    series["band_width_above"] = upper_limit - comparison.expected
    series["band_width_below"] = comparison.expected - lower_limit


@kernel_helper
def _trigger_incident(series: Record, event: int, window: Span, reference_start_minute: float, expected: float) -> None:
    """Sets `pending_event`, and stores the evidence from the `window` in which a rule fired."""
    _set_value(series, window)
    series["pending_event"] = event
    series["verdict_expiry_minute"] = series["traffic_expiry_minute"]
    series["expected"] = expected
    series["pre_incident_level"] = expected / window.daily_factor
    series["onset_minute"] = window.start_minute
    series["reference_start_minute"] = reference_start_minute


@kernel_helper
def _shows_shift(state: int, warning: WarningTest) -> bool:
    """Returns whether a window deviates clearly in the direction of the open incident."""
    return warning.normalized_deviation > SIGNAL_NORMALIZED_DEVIATION and get_direction(state) * warning.deviation > 0


@kernel_helper
def _is_small_slow_shift(series: Record) -> bool:
    """Returns whether the open incident can expire, and was not detected as a step from a preceding span."""
    return not series["reference_start_minute"] and not is_incident_persistent(series)


@kernel_helper
def _compute_detectable_shift(
    state: int, comparison: Comparison, warning: WarningTest, limits: _CriticalLimits
) -> float:
    """Returns the smallest shift, in the metric's unit, that either rule could detect in this window."""
    is_rise = get_direction(state) > 0
    significant_shift = CRITICAL_Z_SCORE * comparison.robust_standard_error
    critical_shift = comparison.reference.mean - limits.low
    if is_rise and limits.high < math.inf:
        critical_shift = limits.high - comparison.reference.mean
    warning_shift = warning.rise_threshold if is_rise else warning.fall_threshold
    return min(max(critical_shift, significant_shift), warning_shift)
