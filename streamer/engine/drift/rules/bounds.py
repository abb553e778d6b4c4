"""The bounds rule: the mean is below `drift_floor`, or above `drift_ceiling`.

It needs no reference, so it holds while learning too.
"""

import math

from streamer.columnar.columns import Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.drift.prefix_sums import Span
from streamer.engine.drift.series import EVENT_BOUND_CROSSED, EVENT_NONE, STATE_NORMAL, is_out_of_bounds
from streamer.engine.drift.user_buckets import has_enough_users
from streamer.engine.drift.windows import (
    DISPLAY_WINDOW,
    FIRST_RELIABLE_WINDOW,
    FIRST_SLOW_WINDOW,
    is_window_complete,
    summarize_window,
)

SHORT_WINDOW_Z_SCORE = 4.8
# In DISPLAY_WINDOW, any mean beyond a bound fires the rule. Ending it takes this many standard errors, as hysteresis.
RECOVERY_Z_SCORE = 1.0


@kernel_helper
def apply_bounds_rule(series: Record, history: Span) -> None:
    """Updates `is_below_floor` and `is_above_ceiling` from the shortest window, of 8 to 64 observations, that passes a
    one-sample z-test:

        |mean − bound| ≥ z · s_history / √n

    The bound is the violated one, or else the nearer one. A window that began before the last crossing is skipped,
    as is one whose lists come from too few users. If that is the window of 64, the next one takes its place.
    """
    thresholds = series["thresholds"]
    if thresholds["floor"] == -math.inf and thresholds["ceiling"] == math.inf:
        return
    for window_index in range(FIRST_RELIABLE_WINDOW, FIRST_SLOW_WINDOW):
        window = summarize_window(series, window_index)
        if not has_enough_users(series, window) and window_index < FIRST_SLOW_WINDOW - 1:
            continue
        is_usable = is_window_complete(window, window_index) and window.start_minute >= series["bound_crossing_minute"]
        min_distance = _get_z_score(series, window_index) * math.sqrt(history.variance / window.observation_count)
        if is_usable and _measure_distance(series, window.mean) >= min_distance:
            _update_bound_flags(series, window)
            return
        if window_index >= DISPLAY_WINDOW:
            return


@kernel_helper
def _measure_distance(series: Record, mean: float) -> float:
    floor_distance = abs(mean - series["thresholds"]["floor"])
    ceiling_distance = abs(mean - series["thresholds"]["ceiling"])
    if series["is_below_floor"]:
        return float(floor_distance)
    return float(ceiling_distance if series["is_above_ceiling"] else min(floor_distance, ceiling_distance))


@kernel_helper
def _get_z_score(series: Record, window_index: int) -> float:
    if window_index < DISPLAY_WINDOW:
        return SHORT_WINDOW_Z_SCORE
    return RECOVERY_Z_SCORE if is_out_of_bounds(series) else 0.0


@kernel_helper
def _update_bound_flags(series: Record, window: Span) -> None:
    is_below = window.mean < series["thresholds"]["floor"]
    is_above = window.mean > series["thresholds"]["ceiling"]
    has_other_incident = series["state"] != STATE_NORMAL or series["pending_event"] != EVENT_NONE
    if (is_below or is_above or is_out_of_bounds(series)) and not has_other_incident:
        series["value"] = window.mean
        series["value_start_minute"] = window.start_minute
    if is_below != series["is_below_floor"] or is_above != series["is_above_ceiling"]:
        series["is_below_floor"] = is_below
        series["is_above_ceiling"] = is_above
        series["bound_crossing_minute"] = series["last_tick_minute"]
        if series["pending_event"] == EVENT_NONE:
            series["pending_event"] = EVENT_BOUND_CROSSED
