"""The compiled loop over minutes, which counts the events and applies the silence rule to every traffic group."""

from typing import NamedTuple

from streamer.columnar.columns import Array, Record
from streamer.columnar.jit import kernel, kernel_helper
from streamer.engine.drift.traffic.counts import EVENT_NONE, EVENT_RESUMED, EVENT_SILENT, NO_GROUP, RING_MINUTES
from streamer.engine.drift.traffic.silence import find_unexpected_silence
from streamer.model.events import MAX_TIMESTAMP
from streamer.settings.values import MINUTE_MS

MIN_RESUMED_MINUTES = 3  # An incident resolves after this many minutes with lists, so a stray list does not resolve it.


class TrafficState(NamedTuple):
    groups: Array  # of GROUP_DTYPE
    segments: Array  # of SEGMENT_DTYPE
    site: Array  # one record of SITE_DTYPE
    excluded_days: Array  # counted from the epoch
    is_rule_enabled: bool


class TrafficBatch(NamedTuple):
    """The events of one step, in time order. A late one counts in the current minute."""

    list_timestamps: Array
    list_segments: Array
    interaction_timestamps: Array
    cursors: Array  # how many lists, and how many interactions, have been counted


@kernel
def evaluate_traffic_minutes(state: TrafficState, batch: TrafficBatch, minute: int, end_minute: int) -> int:
    """Evaluates from `minute` until `end_minute` or the first event. Returns the first minute that is not evaluated.

    The events of that minute are counted too.
    """
    site = state.site[0]
    next_event_minute = _count_events(state, batch, minute)
    has_event = False
    while minute < end_minute and not has_event:
        _store_counts(state, minute)
        minute += 1
        for group in state.groups:
            _evaluate_group(state, group, minute)
            has_event |= group["pending_event"] != EVENT_NONE
        if minute - site["silence_start_minute"] >= RING_MINUTES:  # All rings are empty, so nothing changes meanwhile.
            minute = min(next_event_minute, end_minute)
        next_event_minute = _count_events(state, batch, minute)
    return minute


@kernel_helper
def _count_events(state: TrafficState, batch: TrafficBatch, minute: int) -> int:
    """Counts the events up to the end of `minute`. Returns the minute of the next one."""
    end_timestamp = (minute + 1) * MINUTE_MS
    next_timestamp = MAX_TIMESTAMP

    row = batch.cursors[0]
    while row < len(batch.list_timestamps) and batch.list_timestamps[row] < end_timestamp:
        state.segments[batch.list_segments[row]]["current_list_count"] += 1
        row += 1
    batch.cursors[0] = row
    if row < len(batch.list_timestamps):
        next_timestamp = batch.list_timestamps[row]

    row = batch.cursors[1]
    while row < len(batch.interaction_timestamps) and batch.interaction_timestamps[row] < end_timestamp:
        row += 1
    state.site[0]["current_interaction_count"] += row - batch.cursors[1]
    batch.cursors[1] = row
    if row < len(batch.interaction_timestamps):
        next_timestamp = min(next_timestamp, batch.interaction_timestamps[row])
    return int(next_timestamp // MINUTE_MS)


@kernel_helper
def _store_counts(state: TrafficState, minute: int) -> None:
    """Moves the counts of `minute`, which has ended, to the ring buffers."""
    slot = minute % RING_MINUTES
    site = state.site[0]
    event_count = site["current_interaction_count"]
    site["current_interaction_count"] = 0
    for group in state.groups:
        group["list_counts"][slot] = 0
        group["is_outage"][slot] = False
    for segment in state.segments:
        list_count = segment["current_list_count"]
        if list_count:
            event_count += list_count
            segment["current_list_count"] = 0
            segment["silence_start_minute"] = minute + 1
            if segment["group_row"] != NO_GROUP:
                state.groups[segment["group_row"]]["list_counts"][slot] += list_count
    site["event_counts"][slot] = event_count
    if event_count:
        site["silence_start_minute"] = minute + 1


@kernel_helper
def _evaluate_group(state: TrafficState, group: Record, end_minute: int) -> None:
    """Evaluates the minute that ends at `end_minute`."""
    minute = end_minute - 1
    is_incident_open = group["incident_window_minutes"] > 0
    if group["list_counts"][minute % RING_MINUTES]:
        group["first_minute"] = group["first_minute"] or minute
        group["history_start_minute"] = group["history_start_minute"] or minute
        if is_incident_open:
            _track_incident(group, minute)
        group["silence_start_minute"] = end_minute
    elif state.is_rule_enabled and group["history_start_minute"] and not is_incident_open:
        window_minutes = find_unexpected_silence(group, state.site[0], state.excluded_days, end_minute)
        if window_minutes:
            group["incident_window_minutes"] = window_minutes
            group["pending_event"] = EVENT_SILENT


@kernel_helper
def _track_incident(group: Record, minute: int) -> None:
    """Counts `minute`, which has lists. A silence as long as the one that opened the incident restarts the count."""
    if minute - group["silence_start_minute"] >= group["incident_window_minutes"]:
        group["resumed_minute_count"] = 0
    group["resumed_minute_count"] += 1
    if group["resumed_minute_count"] >= MIN_RESUMED_MINUTES:
        group["pending_event"] = EVENT_RESUMED
