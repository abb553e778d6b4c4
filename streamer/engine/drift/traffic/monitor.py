"""Maps segments to traffic groups, runs the compiled loop, and manages the groups' incidents.

Invariants:
- All minutes before `_minute` have been evaluated.
- `_groups[row]` describes `_state.groups[row]`. Every group has at least one segment.
- A group's last incident is open exactly while its `incident_window_minutes` is nonzero.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from streamer.columnar.columns import Array, ensure_capacity
from streamer.engine.aggregate.segments import OTHER_SEGMENT
from streamer.engine.drift.incidents import MAX_INCIDENTS_PER_SERIES
from streamer.engine.drift.registry import MODEL_LABEL, RolloutLabels
from streamer.engine.drift.traffic.counts import (
    EVENT_NONE,
    EVENT_RESUMED,
    GROUP_DTYPE,
    NO_GROUP,
    SEGMENT_DTYPE,
    SITE_DTYPE,
    mark_outages,
)
from streamer.engine.drift.traffic.evaluation import TrafficBatch, TrafficState, evaluate_traffic_minutes
from streamer.engine.drift.traffic.handover import (
    REPLACEMENT_PERIOD_MINUTES,
    are_neighbors,
    has_replaced,
    has_taken_over,
    list_active_minutes,
)
from streamer.engine.drift.traffic.verdicts import (
    MIN_NONZERO_RATE,
    RECENT_LISTS_MINUTES,
    build_traffic_trace,
    build_traffic_verdict,
    compute_rates,
)
from streamer.model.drift import CRITICAL_SEVERITY, TRAFFIC_METRIC, Alert, Cause, Incident, Trace, Verdict
from streamer.settings import Settings
from streamer.settings.values import MINUTE_MS


@dataclass
class TrafficGroup:
    labels: dict[str, str]
    incidents: tuple[Incident, ...] = ()  # oldest first


@dataclass(frozen=True)
class TrafficCheckpoint:
    """Each dict has one array for each field of a table."""

    groups: list[TrafficGroup]
    group_arrays: dict[str, Array]
    segment_arrays: dict[str, Array]
    site_arrays: dict[str, Array]


class TrafficMonitor:
    def __init__(
        self, settings: Settings, excluded_days: list[int], is_rule_enabled: bool, queue_alert: Callable[[Alert], None]
    ) -> None:
        """Without `is_rule_enabled`, it only counts, which the verdicts of the other metrics need."""
        self._shadow_models = settings.shadow_models
        self._rollout_labels = RolloutLabels(settings)
        self._queue_alert = queue_alert
        self._minute = 0
        self._groups: list[TrafficGroup] = []
        self._overflow_labels: dict[str, str] | None = None  # of the overflow segment's group, if it mixes surfaces
        self._state = TrafficState(
            groups=np.zeros(0, GROUP_DTYPE),
            segments=np.zeros(0, SEGMENT_DTYPE),
            site=np.zeros(1, SITE_DTYPE),
            excluded_days=np.array(excluded_days, np.int64),
            is_rule_enabled=is_rule_enabled,
        )

    def add_segment(self, segment: int, labels: dict[str, str]) -> None:
        self._state = self._state._replace(segments=ensure_capacity(self._state.segments, segment + 1))
        self._state.segments[segment] = 0
        self._link_segment(segment, labels)

    def relink_segments(self, labels_by_segment: dict[int, dict[str, str]]) -> None:
        """Removes the groups that have none of the given segments, and links the segments to their groups."""
        shown_labels = [labels for labels in labels_by_segment.values() if not self._is_shadow(labels)]
        group_labels = [self._rollout_labels.mask(labels) for labels in shown_labels]
        is_used = [group.labels in group_labels for group in self._groups]
        for row in np.flatnonzero(np.logical_not(is_used)).tolist():
            self._resolve_incident(row)
        self._groups = [group for group, is_kept in zip(self._groups, is_used, strict=True) if is_kept]
        self._state = self._state._replace(
            groups=self._state.groups[np.flatnonzero(is_used)],
            segments=ensure_capacity(self._state.segments, max(labels_by_segment, default=0) + 1),
        )
        self._state.segments["group_row"] = NO_GROUP
        for segment, labels in labels_by_segment.items():
            self._link_segment(segment, labels)

    def advance(self, batch: TrafficBatch, end_minute: int) -> None:
        """Evaluates all minutes before `end_minute`, and counts the events of `batch` up to the end of that minute."""
        while True:
            self._minute = evaluate_traffic_minutes(self._state, batch, self._minute, end_minute)
            for row in np.flatnonzero(self._state.groups["pending_event"]).tolist():
                self._handle_event(row)
            if self._minute >= end_minute:
                return

    def has_recent_lists(self, segments: list[int], last_observation_minute: int) -> bool:
        """Returns whether any of `segments`, which are in one group, has had a list lately, with no incident open.

        `last_observation_minute` stands in for the latest list after restoring a snapshot that has no traffic state.
        """
        records = self._state.segments[segments]
        row = records["group_row"][0]
        if row != NO_GROUP and self._state.groups[row]["incident_window_minutes"]:
            return False
        silence_start_minute = max(records["silence_start_minute"].max(), last_observation_minute)
        return bool(self._minute - silence_start_minute < RECENT_LISTS_MINUTES)

    def list_new_groups(self) -> list[dict[str, str]]:
        """Returns the labels of the groups that began recently enough to replace an established one."""
        first_minutes = self._state.groups["first_minute"]
        is_new = first_minutes > self._minute - REPLACEMENT_PERIOD_MINUTES
        if not (first_minutes[~is_new] > 0).any():
            return []
        segments = self._state.segments
        active_rows = segments["group_row"][(segments["current_list_count"] > 0) & (segments["group_row"] != NO_GROUP)]
        is_new[active_rows] |= first_minutes[active_rows] == 0  # Their first minute has not ended yet.
        return [self._groups[row].labels for row in np.flatnonzero(is_new).tolist()]

    def list_replaced_groups(self, labels: dict[str, str]) -> list[dict[str, str]]:
        """Returns the labels of the groups that the new group with `labels` has replaced."""
        records = self._state.groups
        new_record = records[self._find_row(labels)]
        active_minutes = list_active_minutes(self._state.site[0], self._minute)
        return [
            group.labels
            for group, record in zip(self._groups, records, strict=True)
            if are_neighbors(labels, group.labels) and has_replaced(new_record, record, active_minutes)
        ]

    def accept(self, label_sets: list[dict[str, str]], undo: bool) -> int:
        """Accepts the open incidents of the groups with `label_sets`, or undoes that. Returns how many there are."""
        field = "acceptance_minute" if undo else "incident_window_minutes"
        rows = [row for row, group in enumerate(self._groups) if group.labels in label_sets]
        selected_rows = [row for row in rows if self._state.groups[row][field]]
        for row in selected_rows:
            if undo:
                self._undo_acceptance(row)
            else:
                self._accept_silence(row)
        return len(selected_rows)

    def list_monitored_groups(self) -> list[dict[str, str]]:
        """Returns the labels of the groups that have a verdict."""
        return [self._groups[row].labels for row in self._list_monitored_rows()]

    def build_verdicts(self) -> list[Verdict]:
        return [
            build_traffic_verdict(
                self._state.groups[row], self._groups[row].labels, self._groups[row].incidents, self._minute
            )
            for row in self._list_monitored_rows()
        ]

    def get_trace(self, labels: dict[str, str]) -> Trace | None:
        if labels not in self.list_monitored_groups():
            return None
        row = self._find_row(labels)
        return build_traffic_trace(self._state.groups[row], self._groups[row].incidents, self._minute)

    def create_checkpoint(self) -> TrafficCheckpoint:
        return TrafficCheckpoint(
            groups=[replace(group) for group in self._groups],
            group_arrays=_to_arrays(self._state.groups),
            segment_arrays=_to_arrays(self._state.segments),
            site_arrays=_to_arrays(self._state.site),
        )

    def restore(
        self, checkpoint: TrafficCheckpoint | None, labels_by_segment: dict[int, dict[str, str]], minute: int
    ) -> None:
        """Without a `checkpoint`, every group starts learning with its next list."""
        self._minute = minute
        if checkpoint:
            self._groups = [replace(group) for group in checkpoint.groups]
            self._state = self._state._replace(
                groups=_from_arrays(checkpoint.group_arrays, GROUP_DTYPE),
                segments=_from_arrays(checkpoint.segment_arrays, SEGMENT_DTYPE),
                site=_from_arrays(checkpoint.site_arrays, SITE_DTYPE),
            )
        for group, record in zip(self._groups, self._state.groups, strict=True):
            mark_outages(record, group.incidents, minute)
        self.relink_segments(labels_by_segment)
        if not self._state.is_rule_enabled:
            for row in range(len(self._groups)):
                self._resolve_incident(row)

    def _is_shadow(self, labels: dict[str, str]) -> bool:
        return labels.get(MODEL_LABEL) in self._shadow_models

    def _find_row(self, group_labels: dict[str, str]) -> int:
        return [group.labels for group in self._groups].index(group_labels)

    def _list_monitored_rows(self) -> list[int]:
        if not self._state.is_rule_enabled:
            return []
        rows = np.flatnonzero(self._state.groups["first_minute"]).tolist()
        return [row for row in rows if self._groups[row].labels != self._overflow_labels]

    def _link_segment(self, segment: int, labels: dict[str, str]) -> None:
        if self._is_shadow(labels):
            self._state.segments[segment]["group_row"] = NO_GROUP
            return
        group_labels = self._rollout_labels.mask(labels)
        if segment == OTHER_SEGMENT and labels.items() & group_labels.items():
            self._overflow_labels = group_labels
        if all(group.labels != group_labels for group in self._groups):
            self._groups.append(TrafficGroup(group_labels))
            self._state = self._state._replace(groups=np.append(self._state.groups, np.zeros(1, GROUP_DTYPE)))
        self._state.segments[segment]["group_row"] = self._find_row(group_labels)

    def _handle_event(self, row: int) -> None:
        record = self._state.groups[row]
        event = record["pending_event"]
        record["pending_event"] = EVENT_NONE
        if event == EVENT_RESUMED:
            self._resolve_incident(row)
        elif self._groups[row].labels == self._overflow_labels or self._has_handed_over(row):
            record["incident_window_minutes"] = 0
            record["history_start_minute"] = 0
        else:
            self._open_incident(row)

    def _has_handed_over(self, row: int) -> bool:
        """The overflow segment is every group's neighbor, because it gets the lists of any new labels."""
        labels = self._groups[row].labels
        return any(
            has_taken_over(record, self._state.groups[row], self._minute)
            for group, record in zip(self._groups, self._state.groups, strict=True)
            if are_neighbors(labels, group.labels) or group.labels == self._overflow_labels
        )

    def _open_incident(self, row: int) -> None:
        group = self._groups[row]
        record = self._state.groups[row]
        value, expected = compute_rates(record, self._minute)
        expected = max(MIN_NONZERO_RATE, expected)
        silent_minutes = self._minute - record["silence_start_minute"]
        remark = f"No list had come for {silent_minutes} minutes, while other lists or interactions went on."
        cause = Cause(items=(), from_items=0, from_popularity=0, from_traffic=value - expected, remarks=(remark,))
        timestamp = self._minute * MINUTE_MS
        incident = Incident(
            start=timestamp,
            end=None,
            direction=-1,
            value=value,
            expected=expected,
            cause=cause,
            severity=CRITICAL_SEVERITY,
        )
        group.incidents = (*group.incidents, incident)[-MAX_INCIDENTS_PER_SERIES:]
        self._queue_alert(Alert(timestamp, group.labels, TRAFFIC_METRIC, "firing", value, expected, CRITICAL_SEVERITY))

    def _resolve_incident(self, row: int, is_accepted: bool = False) -> None:
        """Does nothing if no incident is open."""
        group = self._groups[row]
        record = self._state.groups[row]
        if not record["incident_window_minutes"]:
            return
        record["incident_window_minutes"] = 0
        record["resumed_minute_count"] = 0
        timestamp = self._minute * MINUTE_MS
        *earlier_incidents, incident = group.incidents
        group.incidents = (*earlier_incidents, replace(incident, end=timestamp, accepted=is_accepted))
        mark_outages(record, group.incidents, self._minute)
        value, expected = compute_rates(record, self._minute)
        expected = incident.expected if math.isnan(expected) else expected
        self._queue_alert(
            Alert(timestamp, group.labels, TRAFFIC_METRIC, "resolved", value, expected, CRITICAL_SEVERITY)
        )

    def _accept_silence(self, row: int) -> None:
        record = self._state.groups[row]
        record["before_acceptance"] = record["history_start_minute"], record["incident_window_minutes"]
        record["acceptance_minute"] = self._minute
        self._resolve_incident(row, is_accepted=True)
        record["history_start_minute"] = record["silence_start_minute"]  # So this silence is expected from now on.

    def _undo_acceptance(self, row: int) -> None:
        """Restores the history, and reopens the accepted incident if no list has come since the acceptance."""
        group = self._groups[row]
        record = self._state.groups[row]
        history_start_minute, window_minutes = record["before_acceptance"]
        is_still_silent = record["silence_start_minute"] <= record["acceptance_minute"]
        record["history_start_minute"] = history_start_minute
        record["acceptance_minute"] = 0
        if is_still_silent:
            record["incident_window_minutes"] = window_minutes
            *earlier_incidents, incident = group.incidents
            group.incidents = (*earlier_incidents, replace(incident, end=None, accepted=False))
            value, _ = compute_rates(record, self._minute)
            timestamp = self._minute * MINUTE_MS
            alert = Alert(
                timestamp, group.labels, TRAFFIC_METRIC, "firing", value, incident.expected, CRITICAL_SEVERITY
            )
            self._queue_alert(alert)


def _to_arrays(table: Array) -> dict[str, Array]:
    return {field: table[field].copy() for field in table.dtype.names or () if field != "is_outage"}


def _from_arrays(arrays: dict[str, Array], dtype: np.dtype[np.void]) -> Array:
    table = np.zeros(len(arrays["silence_start_minute"]), dtype)
    for field, values in arrays.items():
        table[field] = values
    return table
