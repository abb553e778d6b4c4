"""Reviews an open incident on a schedule, which goes on when its series has no observations.

A review closes the incident of a segment that is no longer served, and otherwise refreshes the incident's cause.
"""

from dataclasses import replace

import numpy as np

from streamer.columnar.columns import Record
from streamer.engine.aggregate.reference_exposure import ReferenceExposure
from streamer.engine.drift.cause import explain_incident
from streamer.engine.drift.incidents import IncidentManager
from streamer.engine.drift.prefix_sums import summarize_history
from streamer.engine.drift.recovery import RECOVERED_SHIFT_SHARE
from streamer.engine.drift.registry import MonitoredSeries
from streamer.engine.drift.time_units import MINUTES_PER_DAY, MINUTES_PER_HOUR
from streamer.engine.drift.verdicts import compute_band
from streamer.settings.values import MINUTE_MS

REVIEW_INTERVALS_MINUTES = (1, 10, MINUTES_PER_HOUR)  # An incident uses the longest interval that its age has reached.
CAUSE_REFRESH_MAX_AGE_MINUTES = 12 * MINUTES_PER_HOUR  # Later, the period before the onset leaves the exposure windows.
RETIRED_MIN_MISSED_MINUTES = MINUTES_PER_HOUR
RETIRED_MIN_MISSED_OBSERVATIONS = 25
RETIRED_IDLE_MINUTES = MINUTES_PER_DAY


@np.errstate(all="ignore")  # A span may have no observations.
def review_incident(
    monitored: MonitoredSeries,
    population: Record,
    manager: IncidentManager,
    reference_exposure: ReferenceExposure,
    minute: int,
) -> None:
    """Reviews the open incident, and schedules the next review. `reference_exposure` must be fed up to `minute`."""
    series = monitored.record
    *earlier_incidents, incident = monitored.incidents
    age_minutes = minute - max(incident.start // MINUTE_MS, series["state_start_minute"])
    interval_minutes = max((interval for interval in REVIEW_INTERVALS_MINUTES if interval <= age_minutes), default=1)
    series["next_review_minute"] = minute - minute % interval_minutes + interval_minutes

    idle_minutes = minute - series["last_tick_minute"]
    if _is_segment_retired(series, population, idle_minutes):
        manager.resolve(monitored, minute)
        return

    band = compute_band(series)
    value = float(band.value)
    expected = float(band.expected)
    # Once the value is on its way back, a refresh would only blur the cause.
    is_near_peak = abs(value - expected) >= (1 - RECOVERED_SHIFT_SHARE) * abs(incident.value - incident.expected)
    has_new_observations = idle_minutes <= interval_minutes
    should_refresh = is_near_peak and has_new_observations and age_minutes < CAUSE_REFRESH_MAX_AGE_MINUTES
    if incident.cause is None or should_refresh:
        cause = explain_incident(monitored, reference_exposure, value - expected, minute)
        monitored.incidents = (*earlier_incidents, replace(incident, value=value, expected=expected, cause=cause))


def _is_segment_retired(series: Record, population: Record, idle_minutes: int) -> bool:
    """Returns whether the series has been idle for a day outside a stall, or has missed too much traffic.

    A *missed* minute is one in which only other segments served. That takes an hour of them, and

        missed minutes · the series' historical observations per minute ≥ 25
    """
    if idle_minutes >= RETIRED_IDLE_MINUTES and not series["is_stalled"]:
        return True
    missed_minutes = population["observed_minute_count"] - series["population_minute_count_at_last_observation"]
    if missed_minutes < RETIRED_MIN_MISSED_MINUTES:
        return False
    history = summarize_history(series)
    # The rate is multiplied out, because an empty history has no duration.
    return bool(
        missed_minutes * history.observation_count >= RETIRED_MIN_MISSED_OBSERVATIONS * history.duration_minutes
    )
