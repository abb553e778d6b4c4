"""Turns a traffic group's counts into what users see. Values are in lists per minute."""

import math

import numpy as np

from streamer.columnar.columns import Array, Record
from streamer.engine.drift.robust_statistics import compute_median
from streamer.engine.drift.time_units import MINUTES_PER_DAY, MINUTES_PER_HOUR
from streamer.engine.drift.traffic.counts import REFERENCE_DAYS, RING_MINUTES
from streamer.engine.drift.traffic.silence import MARGIN_MINUTES, SILENCE_WINDOW_MINUTES
from streamer.model.drift import NO_RECENT_LISTS_REASON, TRAFFIC_METRIC, Incident, Trace, Verdict
from streamer.model.events import MAX_TIMESTAMP
from streamer.settings.values import MINUTE_MS

RECENT_LISTS_MINUTES = 30  # With no list in this time, a verdict is undetermined.
VALUE_MINUTES = int(SILENCE_WINDOW_MINUTES[0])
LEARNING_MINUTES = MINUTES_PER_DAY + MARGIN_MINUTES + VALUE_MINUTES
MIN_NONZERO_RATE = 1 / VALUE_MINUTES  # the lower edge of the band during an incident

_FINE_TRACE_MINUTES = 2 * MINUTES_PER_HOUR  # A trace has a point for each of these minutes, and fewer before them.
_COARSE_TRACE_INTERVAL_MINUTES = 30
_DAY_OFFSETS = MINUTES_PER_DAY * np.arange(1, REFERENCE_DAYS + 1)


def compute_rates(group: Record, minute: int) -> tuple[float, float]:
    """Returns the value and the expected value at `minute`, which is the current one."""
    values, expected_values = _compute_rates(group, np.array([minute]), minute)
    return float(values[0]), float(expected_values[0])


def _compute_rates(group: Record, end_minutes: Array, minute: int) -> tuple[Array, Array]:
    """Returns the rate in the 15 minutes before each of `end_minutes`, and its median at that time on earlier days.

    An expected value is NaN if no earlier day is known.
    """
    start_minutes = end_minutes[:, None] - np.append(0, _DAY_OFFSETS) - VALUE_MINUTES  # [point, days ago]
    slots = (start_minutes[:, :, None] + np.arange(VALUE_MINUTES)) % RING_MINUTES
    rates = group["list_counts"][slots].mean(axis=2)
    is_known = start_minutes >= max(group["history_start_minute"], minute - RING_MINUTES)
    return rates[:, 0], compute_median(np.where(is_known, rates, np.nan)[:, 1:])


def build_traffic_verdict(
    group: Record, labels: dict[str, str], incidents: tuple[Incident, ...], minute: int
) -> Verdict:
    """The band has no upper edge. Its lower edge is 0, except during an incident."""
    value, expected = compute_rates(group, minute)
    drift = reason = severity = None
    low = 0.0
    if group["incident_window_minutes"]:
        drift = incidents[-1].direction
        severity = incidents[-1].severity
        expected = incidents[-1].expected
        low = MIN_NONZERO_RATE
    elif minute - group["silence_start_minute"] >= RECENT_LISTS_MINUTES:
        reason = NO_RECENT_LISTS_REASON
    elif minute - group["history_start_minute"] < LEARNING_MINUTES:
        reason = "learning"
    else:
        drift = 0
    return Verdict(
        labels=labels,
        metric=TRAFFIC_METRIC,
        drift=drift,
        reason=reason,
        value=value,
        expected=None if reason else expected,
        low=None if reason else low,
        high=None,
        incidents=incidents,
        severity=severity,
        accepted_at=int(group["acceptance_minute"]) * MINUTE_MS or None,
        value_since=None if reason else (minute - VALUE_MINUTES) * MINUTE_MS,
    )


def build_traffic_trace(group: Record, incidents: tuple[Incident, ...], minute: int) -> Trace:
    """Returns the points of the last two weeks, oldest first."""
    start_minute = max(int(group["first_minute"]) + VALUE_MINUTES, minute - REFERENCE_DAYS * MINUTES_PER_DAY)
    minutes = np.arange(start_minute, minute + 1)
    minutes = minutes[(minutes % _COARSE_TRACE_INTERVAL_MINUTES == 0) | (minutes > minute - _FINE_TRACE_MINUTES)]
    values, expected_values = _compute_rates(group, minutes, minute)
    timestamps = minutes * MINUTE_MS
    low = np.where(np.isnan(expected_values), math.nan, 0.0)
    for incident in incidents:
        low[(timestamps >= incident.start) & (timestamps < (incident.end or MAX_TIMESTAMP))] = MIN_NONZERO_RATE
    return Trace(timestamps, values, expected_values, low, np.full(len(minutes), math.nan))
