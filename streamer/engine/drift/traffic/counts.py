"""The per-minute counts from which traffic is evaluated.

A *traffic group* is all segments whose labels are equal apart from the *rollout labels*, which say what serves the
lists. The *site's events* are all interactions and lists.

Invariants:
- A ring buffer has the count of `minute` at `minute % RING_MINUTES`, for the RING_MINUTES before the current minute.
- A field named `..._minute` is 0 if the event has not happened.
- The kernel sets `pending_event`, and `monitor` consumes it before the next minute.
"""

import numpy as np

from streamer.columnar.columns import Array, Record
from streamer.engine.drift.time_units import MINUTES_PER_DAY
from streamer.model.drift import Incident
from streamer.settings.values import MINUTE_MS

REFERENCE_DAYS = 14
RING_MINUTES = (REFERENCE_DAYS + 1) * MINUTES_PER_DAY
NO_GROUP = -1

# Values of `pending_event`.
EVENT_NONE = 0
EVENT_SILENT = 1
EVENT_RESUMED = 2

GROUP_DTYPE = np.dtype(
    [
        ("list_counts", "u4", RING_MINUTES),  # a ring buffer
        ("is_outage", "u1", RING_MINUTES),  # likewise; it is not saved, because `mark_outages` derives it
        ("first_minute", "i8"),  # the first minute with a list
        ("history_start_minute", "i8"),  # Earlier minutes are no reference. It is 0 from a handover to the next list.
        ("silence_start_minute", "i8"),  # when the latest minute with a list ended
        ("pending_event", "i8"),
        ("incident_window_minutes", "i8"),  # the length of the window that opened the incident; 0 if none is open
        ("resumed_minute_count", "i8"),  # the minutes with lists that count towards resolving the incident
        ("acceptance_minute", "i8"),
        ("before_acceptance", "i8", 2),  # `history_start_minute` and `incident_window_minutes`, to undo the acceptance
    ]
)
SEGMENT_DTYPE = np.dtype(
    [
        ("group_row", "i8"),  # NO_GROUP for a shadow model, whose lists are shown to nobody
        ("current_list_count", "i8"),  # in the current minute
        ("silence_start_minute", "i8"),
    ]
)
SITE_DTYPE = np.dtype(
    [
        ("event_counts", "u4", RING_MINUTES),  # a ring buffer
        ("current_interaction_count", "i8"),  # in the current minute
        ("silence_start_minute", "i8"),
    ]
)


def get_list_counts(group: Record, start_minute: int, end_minute: int) -> Array:
    """Returns the group's lists in each minute from `start_minute` up to `end_minute`, which must be in the ring."""
    return np.asarray(group["list_counts"][np.arange(start_minute, end_minute) % RING_MINUTES], np.int64)


def mark_outages(group: Record, incidents: tuple[Incident, ...], minute: int) -> None:
    """Sets `is_outage` from the start of the silence to the end of each incident that was resolved, not accepted."""
    minutes = np.arange(minute - RING_MINUTES, minute)
    slots = minutes % RING_MINUTES
    active_minutes = minutes[group["list_counts"][slots] > 0]
    group["is_outage"] = False
    for incident in incidents:
        if incident.end and not incident.accepted:
            last_active_minute = active_minutes[active_minutes < incident.start // MINUTE_MS].max(initial=0)
            group["is_outage"][slots[(minutes > last_active_minute) & (minutes < incident.end // MINUTE_MS)]] = True
