"""Turns the state of a series into what users see: the verdict, and its value, expected value and band."""

import math
from typing import NamedTuple

from streamer.columnar.columns import Record
from streamer.columnar.jit import jitable
from streamer.engine.drift.recovery import compute_recovery_margin
from streamer.engine.drift.registry import MonitoredSeries
from streamer.engine.drift.series import STATE_NORMAL, get_direction, has_open_incident, is_out_of_bounds
from streamer.model.drift import NO_RECENT_LISTS_REASON, Verdict
from streamer.settings.values import MINUTE_MS


class Band(NamedTuple):
    """A value, its expected value and the range that counts as normal, in the metric's unit. NaN means unknown."""

    value: float
    expected: float
    low: float
    high: float


_UNKNOWN_BAND = Band(math.nan, math.nan, math.nan, math.nan)


@jitable
def compute_band(series: Record) -> Band:
    """Returns the band to display. During an incident, it is the range to which the value must return.

    The band is clipped to the metric's range and its bounds. It is widened to include the value on a side that has
    no incident, so that it never contradicts the verdict.
    """
    thresholds = series["thresholds"]
    value = series["value"]
    expected = series["expected"]
    if math.isnan(expected) and not is_out_of_bounds(series):
        return Band(value, expected, expected, expected)

    floor = thresholds["floor"] if series["is_below_floor"] else min(thresholds["floor"], value)
    lower_bound = max(floor, thresholds["range_low"])
    ceiling = thresholds["ceiling"] if series["is_above_ceiling"] else max(thresholds["ceiling"], value)
    upper_bound = min(ceiling, thresholds["range_high"])
    if math.isnan(expected) and series["is_above_ceiling"]:
        expected = upper_bound
    expected = min(expected if expected > lower_bound else lower_bound, upper_bound)  # NaN becomes the lower bound.

    state = series["state"]
    if state == STATE_NORMAL:
        low = expected - series["band_width_below"]
        high = expected + series["band_width_above"]
    else:
        margin = compute_recovery_margin(series)
        low = expected - margin
        high = expected + margin
    direction = get_direction(state)
    if direction >= 0:
        low = min(low, value)
    if direction <= 0:
        high = max(high, value)
    return Band(value, expected, max(low, lower_bound), min(high, upper_bound))


def build_verdict(
    monitored: MonitoredSeries, population: Record, minute: int, has_recent_lists: bool = True
) -> Verdict:
    """Returns the verdict at `minute`: the open incident if any, else the reason for no verdict if any, else normal."""
    series = monitored.record
    band = compute_band(series)
    incidents = monitored.incidents
    drift = reason = severity = None
    if has_open_incident(series):
        open_incident = incidents[-1].with_values(float(band.value), float(band.expected))
        incidents = (*incidents[:-1], open_incident)
        drift = open_incident.direction
        severity = open_incident.severity
    elif series["is_stalled"] or (population["is_stalled"] and not series["thresholds"]["is_serving_metric"]):
        reason = "stalled"
        band = _UNKNOWN_BAND
    elif series["traffic_expiry_minute"] <= minute:
        reason = "thin_traffic"
        band = _UNKNOWN_BAND
    elif not has_recent_lists:
        reason = NO_RECENT_LISTS_REASON
        band = _UNKNOWN_BAND
    elif series["verdict_expiry_minute"] <= minute:
        reason = "learning"
        band = Band(band.value, math.nan, math.nan, math.nan)
    else:
        drift = 0

    observed_minute_count = int(series["observed_minute_count"])
    return Verdict(
        labels=monitored.labels,
        metric=monitored.metric,
        drift=drift,
        reason=reason,
        value=_to_finite_or_none(band.value),
        expected=_to_finite_or_none(band.expected),
        low=_to_finite_or_none(band.low),
        high=_to_finite_or_none(band.high),
        incidents=incidents,
        severity=severity,
        accepted_at=_to_timestamp_or_none(series["acceptance_minute"]),
        judged_share=int(series["evaluated_minute_count"]) / observed_minute_count if observed_minute_count else None,
        value_since=None if reason else _to_timestamp_or_none(series["value_start_minute"]),
    )


def _to_finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _to_timestamp_or_none(minute: int) -> int | None:
    return int(minute) * MINUTE_MS if minute else None
