"""The lifecycle of incidents: state transitions, acceptance, and the alerts that report them.

An incident is open while the series' `state` is not normal, or its value is out of bounds. It is the last of
`MonitoredSeries.incidents`. Its severity can rise from warning to critical, and never falls.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from streamer.columnar.columns import Record
from streamer.engine.drift.calibration import flag_critical_day
from streamer.engine.drift.registry import MODEL_LABEL, MonitoredSeries
from streamer.engine.drift.series import (
    EVENT_BOUND_CROSSED,
    EVENT_CRITICAL_FALL,
    EVENT_CRITICAL_RISE,
    EVENT_EXPIRED,
    EVENT_RECOVERED,
    EVENT_WARNING_FALL,
    EVENT_WARNING_RISE,
    STATE_CRITICAL_FALL,
    STATE_CRITICAL_RISE,
    STATE_NORMAL,
    STATE_WARNING_FALL,
    STATE_WARNING_RISE,
    discard_baseline_level,
    get_direction,
    has_open_incident,
    interpolate_daily_factor,
    is_critical,
    reset_baseline,
    reset_windows,
)
from streamer.engine.drift.thresholds import can_be_critical
from streamer.engine.drift.time_units import MINUTES_PER_DAY
from streamer.engine.drift.traces import add_trace_point
from streamer.engine.drift.verdicts import compute_band
from streamer.model.drift import CRITICAL_SEVERITY, WARNING_SEVERITY, Alert, Incident
from streamer.settings.values import MINUTE_MS

MAX_INCIDENTS_PER_SERIES = 20
ACCEPTANCE_COOLDOWN_MINUTES = MINUTES_PER_DAY

_WARNING_TRANSITIONS = {
    EVENT_CRITICAL_FALL: STATE_CRITICAL_FALL,
    EVENT_CRITICAL_RISE: STATE_CRITICAL_RISE,
    EVENT_RECOVERED: STATE_NORMAL,
    EVENT_EXPIRED: STATE_NORMAL,
}
_TRANSITIONS = {  # [state][event]: the next state
    STATE_NORMAL: {
        EVENT_WARNING_RISE: STATE_WARNING_RISE,
        EVENT_WARNING_FALL: STATE_WARNING_FALL,
        EVENT_CRITICAL_FALL: STATE_CRITICAL_FALL,
        EVENT_CRITICAL_RISE: STATE_CRITICAL_RISE,
    },
    STATE_WARNING_RISE: _WARNING_TRANSITIONS,
    STATE_WARNING_FALL: _WARNING_TRANSITIONS,
    STATE_CRITICAL_FALL: {EVENT_RECOVERED: STATE_NORMAL},
    STATE_CRITICAL_RISE: {EVENT_RECOVERED: STATE_NORMAL},
}


class _AlertCondition(NamedTuple):
    """The combined result of all rules for one series."""

    direction: int  # −1 for a fall, 1 for a rise, 0 if no rule fires
    is_critical: bool
    violated_floor: float | None = None
    violated_ceiling: float | None = None


class IncidentManager:
    def __init__(self, shadow_models: tuple[str, ...]) -> None:
        self._shadow_models = shadow_models
        self.pending_alerts: list[Alert] = []

    def queue_alert(self, alert: Alert) -> None:
        self.pending_alerts.append(alert)

    def pop_alerts(self) -> list[Alert]:
        """Returns and clears the pending alerts, in an order that does not depend on the rows of the table."""
        alerts = self.pending_alerts
        self.pending_alerts = []
        return sorted(alerts, key=lambda alert: (alert.time, tuple(alert.labels.values()), alert.metric))

    def handle_event(self, monitored: MonitoredSeries, event: int, minute: int) -> None:
        series = monitored.record
        if event == EVENT_RECOVERED:  # The incident's observations must not be the reference of later windows.
            reset_windows(series, minute, series["expected"])
        elif event == EVENT_EXPIRED:  # The shifted level is the new normal, so earlier days are no reference.
            discard_baseline_level(series, minute)
        elif event == EVENT_CRITICAL_FALL:
            _discard_raised_reference(series)
        if event != EVENT_BOUND_CROSSED:
            _set_state(series, _TRANSITIONS[series["state"]][event], minute)
        self.sync_incidents(monitored, minute)
        add_trace_point(series, minute, compute_band(series))

    def resolve(self, monitored: MonitoredSeries, minute: int) -> None:
        """Resolves the open incident, if any, of a series that can no longer show whether it has recovered."""
        series = monitored.record
        if series["state"] != STATE_NORMAL:
            _set_state(series, STATE_NORMAL, minute)
            reset_windows(series, minute, series["expected"])
        series["is_below_floor"] = False
        series["is_above_ceiling"] = False
        self.sync_incidents(monitored, minute)

    def accept(self, monitored: MonitoredSeries, minute: int) -> None:
        """Makes the current level the new normal. A repeat within a day does nothing, unless an incident has opened."""
        series = monitored.record
        if series["state"] != STATE_NORMAL:
            previous_level = series["pre_incident_level"]
        elif minute - series["acceptance_minute"] >= ACCEPTANCE_COOLDOWN_MINUTES:
            previous_level = series["expected"] / interpolate_daily_factor(series, minute)
        else:
            return
        backup = series["before_acceptance"]
        backup["state"] = series["state"]
        backup["pre_incident_level"] = previous_level
        backup["absolute_shift"] = series["absolute_shift"]
        backup["baseline_level"] = series["baseline_level"]
        backup["baseline_reset_minute"] = series["baseline_reset_minute"]

        _set_state(series, STATE_NORMAL, minute)
        # The shift may be incomplete, so there is no prior: the new level is learned from the next observations.
        reset_baseline(series, minute)
        series["acceptance_minute"] = minute
        series["expected"] = math.nan if math.isnan(previous_level) else series["value"]
        self.sync_incidents(monitored, minute, is_accepted=True)
        if series["thresholds"]["lag_minutes"]:  # The value does not show the accepted level yet, so it is learning.
            series["expected"] = math.nan
            series["verdict_expiry_minute"] = minute

    def undo_acceptance(self, monitored: MonitoredSeries, minute: int) -> None:
        """Restores the previous level, and reopens the accepted incident if over half of its shift remains.

        An incident that has opened since then stays open if it also deviates from the previous level. Otherwise it
        resolves, and what remains of the accepted shift is a new incident.
        """
        series = monitored.record
        backup = series["before_acceptance"]
        series["baseline_level"] = backup["baseline_level"]
        series["baseline_reset_minute"] = backup["baseline_reset_minute"]
        series["median_reset_minute"] = 0
        series["median_level"] = 0  # The next refit includes the hours before the acceptance again.
        series["acceptance_minute"] = 0
        if series["state"] != STATE_NORMAL and math.isnan(backup["pre_incident_level"]):
            return  # No level was known at the acceptance, so the open incident keeps its own.
        series["pre_incident_level"] = backup["pre_incident_level"]
        series["expected"] = series["pre_incident_level"] * interpolate_daily_factor(series, minute)
        if _has_remaining_shift(series, series["state"], series["absolute_shift"]):
            return
        reset_windows(series, minute, series["expected"])

        previous_state = int(backup["state"])
        is_still_shifted = _has_remaining_shift(series, previous_state, backup["absolute_shift"])
        _set_state(series, previous_state if is_still_shifted else STATE_NORMAL, minute)
        if is_still_shifted:
            series["first_tick"] = 0  # The incident is tracked in full windows, with the observations since its onset.
            if any(incident.accepted for incident in monitored.incidents[-1:]):
                self._reopen_last_incident(monitored, minute)
        self.sync_incidents(monitored, minute)

    def sync_incidents(self, monitored: MonitoredSeries, minute: int, is_accepted: bool = False) -> None:
        """Resolves, escalates or opens an incident to match the series' record, and queues an alert for each change."""
        series = monitored.record
        timestamp = minute * MINUTE_MS
        condition = _get_alert_condition(series)
        is_shadow = monitored.labels.get(MODEL_LABEL) in self._shadow_models
        severity = CRITICAL_SEVERITY if condition.is_critical and not is_shadow else WARNING_SEVERITY

        incidents = list(monitored.incidents)
        open_incident = incidents[-1] if has_open_incident(series) else None
        if open_incident and open_incident.direction != condition.direction:
            incidents[-1] = replace(open_incident, end=timestamp, accepted=is_accepted)
            self._queue_alert(monitored, minute, "resolved", open_incident)
            open_incident = None

        if open_incident:
            incidents[-1] = replace(open_incident, floor=condition.violated_floor, ceiling=condition.violated_ceiling)
            if severity == CRITICAL_SEVERITY and open_incident.severity != CRITICAL_SEVERITY:
                incidents[-1] = replace(incidents[-1], severity=severity)
                self._queue_alert(monitored, minute, "firing", incidents[-1])
        elif condition.direction:
            band = compute_band(series)
            new_incident = Incident(
                start=timestamp,
                end=None,
                direction=condition.direction,
                value=float(band.value),
                expected=float(band.expected),
                cause=None,
                severity=severity,
                floor=condition.violated_floor,
                ceiling=condition.violated_ceiling,
            )
            incidents.append(new_incident)
            self._queue_alert(monitored, minute, "firing", new_incident)

        monitored.incidents = tuple(incidents[-MAX_INCIDENTS_PER_SERIES:])
        series["next_review_minute"] = minute if condition.direction else 0

    def _reopen_last_incident(self, monitored: MonitoredSeries, minute: int) -> None:
        """The incident keeps its start, cause and severity."""
        *earlier_incidents, incident = monitored.incidents
        monitored.incidents = (*earlier_incidents, replace(incident, end=None, accepted=False))
        monitored.record["state_start_minute"] = incident.start // MINUTE_MS
        monitored.record["next_review_minute"] = minute
        self._queue_alert(monitored, minute, "firing", incident)

    def _queue_alert(self, monitored: MonitoredSeries, minute: int, alert_state: str, incident: Incident) -> None:
        """The alert has the series' current values. If it has no expected value, that of `incident` is used."""
        band = compute_band(monitored.record)
        expected = incident.expected if math.isnan(band.expected) else float(band.expected)
        timestamp = minute * MINUTE_MS
        self.pending_alerts.append(
            Alert(
                timestamp,
                monitored.labels,
                monitored.metric,
                alert_state,
                float(band.value),
                expected,
                incident.severity,
            )
        )


def _get_alert_condition(series: Record) -> _AlertCondition:
    """A violated bound decides the direction whatever the state. It is critical if the metric has a critical rule."""
    thresholds = series["thresholds"]
    if series["is_below_floor"]:
        return _AlertCondition(-1, can_be_critical(thresholds), violated_floor=float(thresholds["floor"]))
    if series["is_above_ceiling"]:
        return _AlertCondition(1, can_be_critical(thresholds), violated_ceiling=float(thresholds["ceiling"]))
    return _AlertCondition(get_direction(series["state"]), is_critical(series["state"]))


def _discard_raised_reference(series: Record) -> None:
    """Expects the median level if the reference of a critical fall is far above it, as after an unreported rise.

    Otherwise the incident could not resolve at the ordinary level.
    """
    median_level = series["median_level"]
    max_level = median_level * (1 + series["thresholds"]["min_critical_fall"] / 2)
    if median_level > 0 and series["pre_incident_level"] > max_level:
        series["expected"] *= median_level / series["pre_incident_level"]
        series["pre_incident_level"] = median_level


def _has_remaining_shift(series: Record, state: int, absolute_shift: float) -> bool:
    """Returns whether `value` is over half of `absolute_shift` from `expected`, in the direction of `state`."""
    return bool(get_direction(state) * (series["value"] - series["expected"]) > absolute_shift / 2)


def _set_state(series: Record, state: int, minute: int) -> None:
    if is_critical(state):
        flag_critical_day(series)
    series["state"] = state
    series["state_start_minute"] = minute
    series["last_shift_minute"] = minute
    series["absolute_shift"] = abs(series["value"] - series["expected"])
    series["initial_absolute_shift"] = series["absolute_shift"]
