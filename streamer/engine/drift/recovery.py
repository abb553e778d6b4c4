"""Tracks an open incident against the level from before it, and decides when the incident is over.

An incident ends in one of two ways. It *recovers* when two thirds of its shift are undone. A warning with a small shift
*expires* when no window has shown the shift for six hours. Other incidents are *persistent*: they never expire, and
their hours are left out of the baseline.
"""

from streamer.columnar.columns import Record
from streamer.columnar.jit import jitable, kernel_helper
from streamer.engine.drift.prefix_sums import summarize_since, summarize_span
from streamer.engine.drift.series import (
    EVENT_EXPIRED,
    EVENT_RECOVERED,
    STATE_CRITICAL_FALL,
    STATE_CRITICAL_RISE,
    get_direction,
    get_hourly_sums,
    is_critical,
)
from streamer.engine.drift.time_units import MINUTES_PER_HOUR
from streamer.engine.drift.windows import summarize_window

RECOVERED_SHIFT_SHARE = 1 / 3  # An incident has recovered when less than this share of its shift remains.
EXPIRY_MINUTES = 6 * MINUTES_PER_HOUR


@kernel_helper
def track_incident(series: Record, window_index: int) -> None:
    """Updates the open incident's value, expected value and shift, and sets `pending_event` if the incident is over.

        expected = pre-incident level · daily factor
        shift    = max(mean distance from the expected value since the onset, initial shift / 2)

    The value is the mean of the window at `window_index`, without any observations from before the onset.
    """
    minute = series["last_tick_minute"]
    level = series["pre_incident_level"]
    direction = get_direction(series["state"])

    since_onset = summarize_since(series, series["onset_minute"])
    mean_shift = direction * (since_onset.mean - level * since_onset.daily_factor)
    series["absolute_shift"] = max(mean_shift, series["initial_absolute_shift"] / 2)

    start_tick = max(summarize_window(series, window_index).start_tick, since_onset.start_tick)
    recent = summarize_span(series, start_tick, series["tick_count"])
    series["value"] = recent.mean
    series["value_start_minute"] = recent.start_minute
    series["expected"] = min(level * recent.daily_factor, series["thresholds"]["range_high"])

    remaining_shift = direction * (recent.mean - series["expected"])
    if remaining_shift < compute_recovery_margin(series):
        series["pending_event"] = EVENT_RECOVERED
    elif is_incident_persistent(series):
        get_hourly_sums(series, minute - 1)["has_persistent_incident"] = True
    elif minute - series["last_shift_minute"] > EXPIRY_MINUTES:
        series["pending_event"] = EVENT_EXPIRED


@jitable
def compute_recovery_margin(series: Record) -> float:
    """Returns how near to the expected value the value must come for the open incident to recover.

    margin = max(shift / 3, half of the minimum critical fall if the incident is a critical fall)

    A critical rise of a serving metric lasts until less than half of the minimum critical rise remains.
    """
    if series["state"] == STATE_CRITICAL_RISE and series["thresholds"]["is_serving_metric"]:
        return float(series["thresholds"]["min_critical_rise"] / 2)
    min_margin = 0.0
    if series["state"] == STATE_CRITICAL_FALL:
        min_margin = series["thresholds"]["min_critical_fall"] / 2 * series["expected"]
    return float(max(RECOVERED_SHIFT_SHARE * series["absolute_shift"], min_margin))


@kernel_helper
def is_incident_persistent(series: Record) -> bool:
    min_shift = series["thresholds"]["min_persistent_shift"] * abs(series["pre_incident_level"])
    return bool(is_critical(series["state"]) or series["absolute_shift"] >= min_shift)
