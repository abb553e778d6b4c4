"""Converts the drift history of format 1, which a different detector wrote. Times are in minutes since the epoch.

Incidents, plots, levels and the hourly history are preserved. Format 1 has neither observations nor largest moves, so
the initial thresholds are derived from its spreads, and the following week is treated like a series' first week.
"""

import ast
from typing import Any

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.serialization import SerializedTree
from streamer.engine.drift.traces import TRACE_FIELDS, add_trace_point
from streamer.model.drift import CRITICAL_SEVERITY, WARNING_SEVERITY
from streamer.settings.values import MINUTE_MS

_HOUR_MINUTES = 60
_DAY_MINUTES = 24 * _HOUR_MINUTES
_WEEK_MINUTES = 7 * _DAY_MINUTES

# These constants describe format 1. Each unit (a segment or a group of them) has one series for each of `_METRICS`.
# Series 0 is an exception: it holds the logarithm of the user count.
_DEFINING_SETTINGS = {
    "novelty": ("history", "top_k", "ignore_events"),
    "unexpectedness": ("history", "top_k", "ignore_events", "profile_size"),
    "serendipity": ("history", "top_k", "ignore_events", "feedback_window", "relevant_events", "min_value"),
}
_METRICS = list(_DEFINING_SETTINGS)
_POPULATION_INDEX = 0
_SLOT_MINUTES = 30
_SLOT_COUNT = 1440
_HALF_HOUR_WINDOW_INDEX = 2
_EVALUATED_REASON = 3

# These constants describe format 2.
_NORMAL, _RISE, _FALL, _CRITICAL = range(4)
_HISTORY_HOURS = 360
_HISTORY_DAYS = 21
_PREFIX_SUM_COUNT = 160
_MIN_CRITICAL_DROP = 0.18
# By window. The first windows hold only a few observations, for which format 1 has no spread.
_MIN_THRESHOLDS = np.array([0.6, 0.6, 0.5, 0.4, 0.3, *[0.2] * 7])
_SPREADS_PER_THRESHOLD = 6
_LISTS_PER_OBSERVATION = 3
_POPULATION_OBSERVATIONS_PER_MINUTE = 4
# The columns of the hourly history. Format 1 has no data for the two sums in between.
_OBSERVATION_COUNT_COLUMN, _SUM_COLUMN, _IN_INCIDENT_COLUMN = 0, 1, 4
_HOURLY_COLUMN_COUNT = 5


def migrate_drift(saved: SerializedTree) -> SerializedTree:
    """Returns the detector's tree in format 2."""
    minute = int(saved["site"]["minute"][0])
    old_columns = saved["units"]["series"]
    unit_labels: dict[int, SerializedTree] = {0: {}} | dict(saved["units"]["labels"])
    incidents = {
        series_index: [_migrate_incident(series_index, incident) for incident in old_incidents]
        for series_index, old_incidents in saved["incidents"]["history"]
    }
    for series_index in np.flatnonzero(old_columns["below_floor"]).tolist():
        incidents[series_index][-1]["severity"] = (
            CRITICAL_SEVERITY if series_index % len(_METRICS) == 0 else WARNING_SEVERITY
        )

    is_in_use = (old_columns["born"] > 0) | (old_columns["drift"] != 0)
    candidate_indices = sorted({_POPULATION_INDEX, *np.flatnonzero(is_in_use).tolist(), *incidents})
    series_indices = [index for index in candidate_indices if index // len(_METRICS) in unit_labels]
    records = []
    for index in series_indices:
        old_record = {name: column[index] for name, column in old_columns.items()}
        records.append(_migrate_series(index, old_record, incidents.get(index, []), minute))
    columns = {name: np.array([record[name] for record in records]) for name in records[0]}
    for column in columns.values():
        column[~is_in_use[series_indices]] = 0

    # A segment of the model `*` has no unit except that of its group.
    segment_units = [unit or group_unit for unit, group_unit in saved["units"]["of_segment"][:, :2].tolist()]
    weeks = saved["incidents"]["evidence"]["weekly"]
    first_week = minute // _WEEK_MINUTES + 1 - len(weeks)
    return {
        "minute": minute,
        "labels": {str(segment): unit_labels[unit] for segment, unit in enumerate(segment_units) if unit},
        "definitions": {
            metric: _migrate_definition(metric, definition)
            for metric, definition in zip(_METRICS, saved["definition"], strict=True)
        },
        "watches": [
            [unit_labels[index // len(_METRICS)], _get_metric_name(index), incidents.get(index, [])]
            for index in series_indices
        ],
        "series": columns,
        "weeks": {str((first_week + int(index)) * _WEEK_MINUTES * MINUTE_MS): week for index, week in weeks.items()},
        "untold": [
            alert | {"severity": _infer_severity(alert["metric"], alert["value"], alert["expected"])}
            for alert in saved["untold"]
        ],
    }


def _get_metric_name(series_index: int) -> str:
    return "population" if series_index == _POPULATION_INDEX else _METRICS[series_index % len(_METRICS)]


def _migrate_definition(metric: str, definition: str) -> str:
    settings = dict(zip(_DEFINING_SETTINGS[metric], ast.literal_eval(definition), strict=True))
    return repr(["", *(settings[name] for name in sorted(settings))])


def _infer_severity(metric: str, value: float, expected: float) -> str:
    is_critical = metric == "novelty" and value < (1 - _MIN_CRITICAL_DROP) * expected
    return CRITICAL_SEVERITY if is_critical else WARNING_SEVERITY


def _migrate_incident(series_index: int, incident: SerializedTree) -> SerializedTree:
    """Format 1 decomposed the change in novelty, whatever the incident's metric was."""
    metric = _get_metric_name(series_index)
    if cause := incident["cause"]:
        change = incident["value"] - incident["expected"]
        is_novelty = metric == "novelty"
        from_popularity = change if series_index == _POPULATION_INDEX else cause["from_popularity"] * is_novelty
        from_traffic = cause["from_traffic"] * is_novelty
        cause |= {
            "from_items": change - from_popularity - from_traffic,
            "from_popularity": from_popularity,
            "from_traffic": from_traffic,
        }
    severity = _infer_severity(metric, incident["value"], incident["expected"])
    return incident | {"severity": severity, "floor": None, "accepted": False}


def _migrate_series(
    series_index: int, old: SerializedTree, incidents: list[SerializedTree], minute: int
) -> dict[str, Any]:
    """Returns the series' record. An omitted field starts at 0. May raise the severity of the last of `incidents`."""
    is_population = series_index == _POPULATION_INDEX
    to_linear_scale = np.exp if is_population else np.asarray
    value, expected, low, high = to_linear_scale([old[name] for name in ("value", "centre", "low", "high")]).tolist()
    state = _RISE if old["direction"] > 0 else _FALL if old["direction"] < 0 else _NORMAL
    if state == _FALL:
        if _infer_severity(_get_metric_name(series_index), value, expected) == CRITICAL_SEVERITY:
            incidents[-1]["severity"] = CRITICAL_SEVERITY
        if incidents[-1]["severity"] == CRITICAL_SEVERITY:
            state = _CRITICAL
    is_evaluated = old["reason"] == _EVALUATED_REASON or state != _NORMAL
    if not is_evaluated:
        expected = np.nan

    slots = old["closed"] - np.arange(_SLOT_COUNT if old["closed"] else 0)[::-1]
    values, centres, margins = (
        old[name][slots % _SLOT_COUNT].astype(float) for name in ("values", "centres", "margins")
    )
    points = to_linear_scale([values, centres, centres - margins, centres + margins]).T
    plot = np.zeros(1, list(TRACE_FIELDS))[0]
    has_value = ~np.isnan(values)
    for slot, point in zip(slots[has_value].tolist(), points[has_value].tolist(), strict=True):
        add_trace_point(plot, (slot + 1) * _SLOT_MINUTES, tuple(point))

    if is_population:
        observations_per_slot = _POPULATION_OBSERVATIONS_PER_MINUTE * _SLOT_MINUTES
    else:
        observations_per_slot = max(old["typical"][_HALF_HOUR_WINDOW_INDEX] / _LISTS_PER_OBSERVATION, 1)
    spread = old["spread"][_HALF_HOUR_WINDOW_INDEX] if is_evaluated else np.inf
    thresholds = _MIN_THRESHOLDS.clip(_SPREADS_PER_THRESHOLD * spread)
    hour_start = minute - minute % _HOUR_MINUTES
    return {
        "born": old["born"] * _SLOT_MINUTES or minute,
        "rough_until": hour_start + _WEEK_MINUTES,
        "day_start": hour_start - 6 * _HOUR_MINUTES,
        "days": 2 * is_evaluated,
        **dict.fromkeys(("rebased", "restarted", "began", "signalled", "since", "onset", "latest", "crossed"), minute),
        "heard_until": old["last_heard"] + _DAY_MINUTES,
        "judged_until": (old["last_heard"] + _DAY_MINUTES) * is_evaluated,
        "state": state,
        "paged": np.full(_HISTORY_DAYS, state == _CRITICAL),
        # After half a day, a new analysis no longer replaces the incident's cause.
        "look_at": (minute + _DAY_MINUTES // 2) * bool(old["drift"]),
        "floored": old["below_floor"],
        "value": value,
        **dict.fromkeys(("expected", "level", "given_low", "given_high"), expected),
        **dict.fromkeys(("depth", "first_depth"), 0.0 if state == _NORMAL else abs(value - expected)),
        "base": np.nan,
        "below": np.nan_to_num(expected - low),
        "above": np.nan_to_num(high - expected),
        **dict.fromkeys(("daily", "weekly"), np.ones(24)),
        "limits": np.tile(thresholds, (2, 1)),
        "marks": np.tile([0, 0, 0, 0, minute, 0, 0, 0, 0], (_PREFIX_SUM_COUNT, 1)),
        "hours": _build_hourly_history(slots * _SLOT_MINUTES, points[:, 0], observations_per_slot, incidents, minute),
        "plot_minutes": plot["plot_minutes"],
        "plot": plot["plot"],
    }


def _build_hourly_history(
    slot_starts: Array, values: Array, observations_per_slot: float, incidents: list[SerializedTree], minute: int
) -> Array:
    """Returns the ring buffer [hour, column], filled with the slots of the two weeks before `minute`."""
    history = np.zeros((_HOURLY_COLUMN_COUNT, _HISTORY_HOURS))
    oldest_hour = (minute - 2 * _WEEK_MINUTES) // _HOUR_MINUTES
    is_included = (slot_starts // _HOUR_MINUTES > oldest_hour) & ~np.isnan(values)
    slot_starts = slot_starts[is_included]
    hour_indices = slot_starts // _HOUR_MINUTES % _HISTORY_HOURS
    np.add.at(history[_OBSERVATION_COUNT_COLUMN], hour_indices, observations_per_slot)
    np.add.at(history[_SUM_COLUMN], hour_indices, observations_per_slot * values[is_included])
    for incident in incidents:
        if incident["severity"] == CRITICAL_SEVERITY or not incident["end"]:
            start = incident["start"] // MINUTE_MS
            end = incident["end"] // MINUTE_MS if incident["end"] else minute
            overlaps_incident = (slot_starts + _SLOT_MINUTES > start) & (slot_starts < end)
            history[_IN_INCIDENT_COLUMN, hour_indices[overlaps_incident]] = True
    return history.T
