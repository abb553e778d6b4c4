"""Detects deploys in the `version` of served lists, and attributes alerts to the deploy that preceded them.

Versions are tracked for each *scope*: a segment's labels other than `version`. A list is a deploy in two cases:

- Its version is new to its scope, and is not the scope's first. A scope remembers VERSIONS_PER_SCOPE versions. If the
  new one replaces a version that was served within CHURN_WINDOW_MS, the field does not name releases, and the list is
  no deploy. That bounds the rate of deploys.
- Its version returns after an absence, as in a rollback. A version's *gap* is the number of the scope's lists between
  two of its own. An absence lasts at least MIN_ABSENCE_MS, and has

      gap ≥ ABSENCE_GAP_FACTOR · (1 + the version's mean gap)

  So versions that alternate in a rolling deploy are never absent, and neither is a canary or a version at night.

Invariants:
- Lists are read in the order of their time and then their version's fingerprint, so no result depends on how they are
  divided into steps or shards.
- `_scopes[index]` has its versions in `_versions[index]`. An unused slot there is all zeros.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.hashing import compute_fingerprint
from streamer.columnar.jit import kernel
from streamer.engine.aggregate.partial import PartialAggregate
from streamer.engine.drift.registry import MODEL_LABEL
from streamer.engine.drift.thresholds import POPULATION_METRIC
from streamer.model.drift import Alert, Deploy, DriftReport, Incident, Verdict, get_scope_labels
from streamer.model.events import MAX_TIMESTAMP, VERSION
from streamer.settings.values import HOUR_MS, MINUTE_MS

VERSIONS_PER_SCOPE = 16
CHURN_WINDOW_MS = HOUR_MS
MIN_ABSENCE_MS = 5 * MINUTE_MS
ABSENCE_GAP_FACTOR = 20
MAX_DEPLOYS_PER_SCOPE = 50
ATTRIBUTION_WINDOW_MS = 2 * HOUR_MS  # An alert is attributed to a deploy that is at most this much earlier.
MAX_ATTRIBUTED_ALERTS = 1000

_MEAN_GAP_WEIGHT = 1 / 8  # The mean gap is an exponential moving average, which gives the latest gap this weight.
_DEPLOYED_MEAN_GAP = 50.0  # A version starts as a canary with 2% of the lists, until its gaps show otherwise.
_VERSION_SLOT = np.dtype(
    [
        ("fingerprint", np.int64),
        ("last_served_at", np.int64),
        ("last_list_number", np.int64),  # The scope's lists that have a version are numbered from 1.
        ("mean_gap", np.float64),
    ]
)


@dataclass(frozen=True)
class Scope:
    labels: dict[str, str]
    deploys: list[Deploy]  # oldest first


@dataclass(frozen=True)
class AttributedAlert:
    time: int
    labels: dict[str, str]
    metric: str
    deploy: Deploy


@dataclass(frozen=True)
class DeployCheckpoint:
    scopes: list[Scope]
    versions: Array
    attributed_alerts: list[AttributedAlert]


class DeployTracker:
    def __init__(self, get_segment_labels: Callable[[int], dict[str, str]]) -> None:
        self._get_segment_labels = get_segment_labels
        self._scopes: list[Scope] = []
        self._versions = np.zeros((0, VERSIONS_PER_SCOPE), _VERSION_SLOT)
        self._attributed_alerts: list[AttributedAlert] = []  # oldest first
        self._scope_index_cache: dict[int, int] = {}  # by segment

    def add_lists(self, served: PartialAggregate, segments: Array, alerts: list[Alert]) -> list[Alert]:
        """Records the deploys in `served`. Returns `alerts`, which are of the same step, each with its deploy."""
        if VERSION in served.extras.arrays:
            self._record_deploys(served.time, segments, served.extras.arrays[VERSION])
        if not self._scopes:
            return alerts
        alerts = [self._attribute_alert(alert) for alert in alerts]
        # Trimming comes last, because an early alert of a long step may follow a deploy that is dropped here.
        for scope in self._scopes:
            del scope.deploys[:-MAX_DEPLOYS_PER_SCOPE]
        del self._attributed_alerts[:-MAX_ATTRIBUTED_ALERTS]
        return alerts

    def retain_segments(self, segments: Iterable[int]) -> None:
        """Removes every scope that none of `segments` belongs to."""
        if not self._scopes:
            return
        live_labels = [get_scope_labels(self._get_segment_labels(segment)) for segment in segments]
        live_keys = {tuple(labels.values()) for labels in live_labels}
        indices = [index for index, scope in enumerate(self._scopes) if tuple(scope.labels.values()) in live_keys]
        self._scopes = [self._scopes[index] for index in indices]
        self._versions = self._versions[indices]
        self._scope_index_cache.clear()

    def list_deploys(self) -> tuple[Deploy, ...]:
        """Returns the retained deploys of all scopes, oldest first."""
        return tuple(sorted((deploy for scope in self._scopes for deploy in scope.deploys), key=_make_sort_key))

    def attribute_incidents(self, report: DriftReport) -> DriftReport:
        """Returns `report`, in which each incident has the deploy of its latest attributed alert."""
        if not self._attributed_alerts:
            return report
        alerts_by_series: dict[tuple[str, ...], list[AttributedAlert]] = {}
        for alert in self._attributed_alerts:
            alerts_by_series.setdefault((alert.metric, *alert.labels.values()), []).append(alert)

        def attribute_verdict(verdict: Verdict) -> Verdict:
            alerts = alerts_by_series.get((verdict.metric, *verdict.labels.values()))
            if not alerts:
                return verdict
            incidents = tuple(_attribute_incident(incident, alerts) for incident in verdict.incidents)
            return replace(verdict, incidents=incidents)

        return replace(report, verdicts=tuple(map(attribute_verdict, report.verdicts)))

    def create_checkpoint(self) -> DeployCheckpoint | None:
        """Returns None if there is nothing to save, as when no list has a version."""
        if not self._scopes and not self._attributed_alerts:
            return None
        scopes = [Scope(scope.labels, list(scope.deploys)) for scope in self._scopes]
        return DeployCheckpoint(scopes, self._versions.copy(), list(self._attributed_alerts))

    def restore(self, checkpoint: DeployCheckpoint) -> None:
        self._scopes = checkpoint.scopes
        self._versions = np.array(checkpoint.versions, _VERSION_SLOT)
        self._attributed_alerts = checkpoint.attributed_alerts
        self._scope_index_cache.clear()

    def _record_deploys(self, times: Array, segments: Array, versions: Array) -> None:
        fingerprints = np.empty(len(versions), np.int64)
        version_bytes = np.ascontiguousarray(versions).view(np.uint8)
        _compute_fingerprints(version_bytes, versions.itemsize, np.strings.str_len(versions), fingerprints)
        rows = np.lexsort([fingerprints, times])
        rows = rows[fingerprints[rows] != 0]

        list_counts = np.bincount(segments[rows])
        scope_by_segment = np.zeros(len(list_counts), np.int64)
        for segment in np.flatnonzero(list_counts).tolist():
            scope_by_segment[segment] = self._ensure_scope(segment)
        scope_indices = scope_by_segment[segments[rows]]

        is_deploy = np.empty(len(rows), bool)
        _detect_deploys(self._versions, scope_indices, times[rows], fingerprints[rows], is_deploy)
        for row, scope_index in zip(rows[is_deploy].tolist(), scope_indices[is_deploy].tolist(), strict=True):
            deploy = Deploy(int(times[row]), self._get_segment_labels(int(segments[row])), versions[row].decode())
            self._scopes[scope_index].deploys.append(deploy)

    def _ensure_scope(self, segment: int) -> int:
        """Returns the index of the scope of `segment`, and adds the scope if it is new."""
        if segment not in self._scope_index_cache:
            labels = get_scope_labels(self._get_segment_labels(segment))
            known_labels = [scope.labels for scope in self._scopes]
            if labels not in known_labels:
                known_labels.append(labels)
                self._scopes.append(Scope(labels, []))
                self._versions = np.concatenate([self._versions, np.zeros((1, VERSIONS_PER_SCOPE), _VERSION_SLOT)])
            self._scope_index_cache[segment] = known_labels.index(labels)
        return self._scope_index_cache[segment]

    def _attribute_alert(self, alert: Alert) -> Alert:
        """Gives a firing alert the latest deploy of its segments within ATTRIBUTION_WINDOW_MS before it, if any."""
        if alert.state != "firing" or alert.metric == POPULATION_METRIC:
            return alert
        candidates = [
            deploy
            for scope in self._scopes
            for deploy in scope.deploys
            if 0 < alert.time - deploy.time <= ATTRIBUTION_WINDOW_MS and deploy.matches_labels(alert.labels)
        ]
        if not candidates:
            return alert
        latest_deploy = max(candidates, key=_make_sort_key)
        self._attributed_alerts.append(AttributedAlert(alert.time, alert.labels, alert.metric, latest_deploy))
        return replace(alert, preceding_deploy=latest_deploy)


def _make_sort_key(deploy: Deploy) -> tuple[int | str, ...]:
    return deploy.time, *deploy.labels.values(), deploy.version


def _attribute_incident(incident: Incident, alerts: Sequence[AttributedAlert]) -> Incident:
    """`alerts` are those of the incident's series, oldest first."""
    end = MAX_TIMESTAMP if incident.end is None else max(incident.end, incident.start + 1)
    alert = next((alert for alert in reversed(alerts) if incident.start <= alert.time < end), None)
    if alert is None:
        return incident
    cause = incident.cause
    if cause:
        cause = replace(cause, remarks=(_describe_deploy(alert), *cause.remarks))
    return replace(incident, cause=cause, preceding_deploy=alert.deploy)


def _describe_deploy(alert: AttributedAlert) -> str:
    """Names the model if `alert` is on all models together."""
    deploy = alert.deploy
    model = f" of the model {deploy.labels[MODEL_LABEL]}" if alert.labels.get(MODEL_LABEL) == "*" else ""
    elapsed_minutes = max(round((alert.time - deploy.time) / MINUTE_MS), 1)
    return f"Version {deploy.version}{model} was deployed {elapsed_minutes} min before the alert."


@kernel
def _compute_fingerprints(version_bytes: Array, row_bytes: int, lengths: Array, fingerprints: Array) -> None:
    """`version_bytes` has `row_bytes` for each row, of which the first `lengths[row]` are its version."""
    for row in range(len(lengths)):
        fingerprints[row] = compute_fingerprint(version_bytes, row * row_bytes, row * row_bytes + lengths[row])


@kernel
def _detect_deploys(versions: Array, scope_indices: Array, times: Array, fingerprints: Array, is_deploy: Array) -> None:
    """Adds the lists to `versions`, which is [scope, slot], and fills in `is_deploy` for each."""
    for row in range(len(times)):
        slots = versions[scope_indices[row]]
        previous_list_count = 0
        matching_index = -1
        oldest_index = 0
        for index in range(len(slots)):
            previous_list_count = max(previous_list_count, slots[index]["last_list_number"])
            if slots[index]["fingerprint"] == fingerprints[row]:
                matching_index = index
            if slots[index]["last_list_number"] < slots[oldest_index]["last_list_number"]:
                oldest_index = index

        slot = slots[oldest_index if matching_index < 0 else matching_index]
        idle_ms = times[row] - slot["last_served_at"]
        if matching_index < 0:
            is_churn = slot["fingerprint"] != 0 and idle_ms < CHURN_WINDOW_MS
            is_deploy[row] = previous_list_count > 0 and not is_churn
            slot["mean_gap"] = _DEPLOYED_MEAN_GAP if previous_list_count else 0.0
        else:
            gap = previous_list_count - slot["last_list_number"]
            is_deploy[row] = idle_ms >= MIN_ABSENCE_MS and gap >= ABSENCE_GAP_FACTOR * (1 + slot["mean_gap"])
            if is_deploy[row]:
                slot["mean_gap"] = _DEPLOYED_MEAN_GAP
            else:
                slot["mean_gap"] += _MEAN_GAP_WEIGHT * (gap - slot["mean_gap"])
        slot["fingerprint"] = fingerprints[row]
        slot["last_served_at"] = times[row]
        slot["last_list_number"] = previous_list_count + 1
