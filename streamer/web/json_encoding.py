"""Converts report objects to the JSON of the HTTP API and the web page.

The JSON keys are a released interface. They are written out here, so that renaming a field cannot change them.
Timestamps are epoch milliseconds, and a missing value is null.
"""

from typing import Any

import orjson

from streamer.engine.metrics import HIGHER_IS_BETTER
from streamer.engine.metrics.exposure import EXPOSURE_METRICS
from streamer.model.drift import Cause, Deploy, Incident, Verdict
from streamer.model.metrics import MetricDefinition
from streamer.model.report import Difference, GroupReport, SegmentReport

type JsonObject = dict[str, Any]


def serialize_json(value: Any) -> bytes:
    """Serializes `value`, which may contain NumPy arrays. NaN and infinity become null.

    A dataclass is a TypeError, because its field names would become JSON keys.
    """
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_PASSTHROUGH_DATACLASS)


def encode_metric_definition(metric: MetricDefinition) -> JsonObject:
    """An unbounded `low` or `high` is infinite, and so is serialized as null."""
    return {
        "name": metric.name,
        "description": metric.description,
        "higher_means": metric.higher_means,
        "unit": metric.unit,
        "low": metric.low,
        "high": metric.high,
        "is_exposure": metric in EXPOSURE_METRICS,
        "higher_is_better": metric.name in HIGHER_IS_BETTER,
    }


def encode_segment(segment: SegmentReport) -> JsonObject:
    return {
        "labels": segment.labels,
        "lists": segment.lists,
        "outcomes": [
            {"outcome": sums.outcome, "kind": sums.kind, "outcomes": sums.outcomes, "value": sums.value}
            for sums in segment.outcomes
        ],
        "window_lists": segment.rolling_lists,
        "windows": segment.rolling,
        "means": {name: total / count for name, (total, count) in segment.totals.items() if count},
    }


def encode_difference(difference: Difference) -> JsonObject:
    return {
        "labels": difference.labels,
        "control": difference.control,
        "metric": difference.metric,
        "value": difference.value,
        "low": difference.low,
        "high": difference.high,
        "control_value": difference.control_value,
        "lists": difference.lists,
        "control_lists": difference.control_lists,
    }


def encode_item_group(group: GroupReport) -> JsonObject:
    return {
        "labels": group.labels,
        "window": group.window,
        "item_label": group.item_label,
        "group": group.group,
        "items": group.items,
        "exposure_share": group.exposure_share,
        "interaction_share": group.interaction_share,
        "relevant_share": group.relevant_share,
        "novelty": group.novelty,
        "precision": group.precision,
    }


def encode_verdict(verdict: Verdict) -> JsonObject:
    return {
        "labels": verdict.labels,
        "metric": verdict.metric,
        "drift": verdict.drift,
        "reason": verdict.reason,
        "value": verdict.value,
        "expected": verdict.expected,
        "low": verdict.low,
        "high": verdict.high,
        "incidents": [_encode_incident(incident) for incident in verdict.incidents],
        "severity": verdict.severity,
        "accepted_at": verdict.accepted_at,
        "judged_share": verdict.judged_share,
        "value_since": verdict.value_since,
    }


def encode_deploy(deploy: Deploy) -> JsonObject:
    return {"time": deploy.time, "labels": deploy.labels, "version": deploy.version}


def _encode_incident(incident: Incident) -> JsonObject:
    return {
        "start": incident.start,
        "end": incident.end,
        "direction": incident.direction,
        "value": incident.value,
        "expected": incident.expected,
        "cause": _encode_cause(incident.cause) if incident.cause else None,
        "severity": incident.severity,
        "floor": incident.floor,
        "ceiling": incident.ceiling,
        "accepted": incident.accepted,
        "preceding_deploy": encode_deploy(incident.preceding_deploy) if incident.preceding_deploy else None,
    }


def _encode_cause(cause: Cause) -> JsonObject:
    return {
        "items": [
            {"item": shift.item, "title": shift.title, "share_before": shift.share_before, "share_now": shift.share_now}
            for shift in cause.items
        ],
        "from_items": cause.from_items,
        "from_popularity": cause.from_popularity,
        "from_traffic": cause.from_traffic,
        "remarks": cause.remarks,
    }
