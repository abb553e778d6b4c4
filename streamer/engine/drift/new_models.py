"""Warm-starts the series of a new segment from established ones, so that a model that is broken at launch is detected.

A new segment's *siblings* are the segments that differ from it only in rollout labels, such as `model` and `version`.
Where it has none, it is compared with the segments that it has *replaced*; `traffic.handover` recognizes those.
"""

import re
from collections.abc import Iterable

import numpy as np

from streamer.columnar.columns import Record
from streamer.engine.drift.prefix_sums import summarize_history
from streamer.engine.drift.registry import MonitoredSeries
from streamer.engine.drift.series import LEARNED_FIELDS, STATE_NORMAL, interpolate_daily_factor, reset_windows
from streamer.engine.drift.thresholds import can_be_critical
from streamer.engine.drift.time_units import HOURS_PER_DAY, MINUTES_PER_HOUR
from streamer.engine.drift.windows import DISPLAY_WINDOW, WINDOW_MIN_OBSERVATIONS

# A new model may be lower than its lowest sibling by this share, by design.
NEW_VERSION_TOLERANCE = 0.1
NEW_MODEL_TOLERANCE = 0.2
NEW_MODEL_PRIOR_HIGH_FACTOR = 2  # The prior of a model that is no new version reaches up to twice its highest sibling.


def can_warm_start(series: Record) -> bool:
    """Returns whether the series is one model's, has observations, and has nothing to compare them with."""
    is_learning = series["first_minute"] and not series["completed_day_count"] and series["state"] == STATE_NORMAL
    has_reference = series["new_model_tolerance"] or series["acceptance_minute"]
    return bool(is_learning and not has_reference and not series["is_group"])


def warm_start(
    monitored: MonitoredSeries, candidates: Iterable[MonitoredSeries], model_labels: tuple[str, ...], minute: int
) -> None:
    """Gives a new series a prior, a daily pattern and thresholds, from those `candidates` that have a verdict.

    `model_labels` are the labels that name a model. If some candidates have the same names, or else names of earlier
    versions, only those count, and the series also inherits all that the most recently active one has learned. Other
    candidates count only for a metric that can be critical.
    """
    series = monitored.record
    siblings = [candidate for candidate in candidates if minute < candidate.record["verdict_expiry_minute"]]

    def list_name_pairs(sibling: MonitoredSeries) -> list[tuple[str, str]]:
        return [(monitored.labels[label], sibling.labels[label]) for label in model_labels]

    namesakes = [sibling for sibling in siblings if all(name == other for name, other in list_name_pairs(sibling))]
    versions = namesakes or [
        sibling for sibling in siblings if all(_are_versions(*names) for names in list_name_pairs(sibling))
    ]
    if versions:
        records = [version.record for version in versions]
        latest_version = max(records, key=lambda version: version["traffic_expiry_minute"])
        for name, *_ in LEARNED_FIELDS:
            series[name] = latest_version[name]
        _set_prior(series, records, minute, NEW_VERSION_TOLERANCE, high_factor=1)
    elif siblings and can_be_critical(series["thresholds"]):
        records = [sibling.record for sibling in siblings]
        _set_prior(series, records, minute, NEW_MODEL_TOLERANCE, high_factor=NEW_MODEL_PRIOR_HIGH_FACTOR)


@np.errstate(all="ignore")  # The series may have no observations.
def _set_prior(series: Record, siblings: list[Record], minute: int, tolerance: float, high_factor: float) -> None:
    """Takes the range of the siblings' expected values, the lowest one's daily pattern and the widest thresholds."""
    expected_values = [sibling["expected"] for sibling in siblings]
    series["daily_factors"] = siblings[np.argmin(expected_values)]["daily_factors"]
    for severity in ("critical", "warning"):
        sibling_thresholds = [sibling["learned_thresholds"][severity] for sibling in siblings]
        series["learned_thresholds"][severity] = np.max(sibling_thresholds, axis=0)
    for name in ("affected_share", "affected_sample_size"):
        series[name] = max(sibling[name] for sibling in siblings)
    first_tick = series["first_tick"]
    observation_count = summarize_history(series).observation_count
    reset_windows(series, minute, min(expected_values), max(expected_values) * high_factor)
    series["new_model_tolerance"] = tolerance
    if observation_count < WINDOW_MIN_OBSERVATIONS[DISPLAY_WINDOW]:
        # The observations so far fit into a window that is compared with the prior. They had flat patterns.
        series["first_tick"] = first_tick
        daily_factor = interpolate_daily_factor(series, minute)
        series["prefix_sums"]["daily_factor_sum"] *= daily_factor
        weekly_factor = series["weekly_factors"][minute // MINUTES_PER_HOUR % HOURS_PER_DAY]
        series["prefix_sums"]["combined_seasonal_factor_sum"] *= daily_factor * weekly_factor


def _are_versions(model: str, other_model: str) -> bool:
    """Returns whether one name starts with the other, digits aside: `als`, `als-v2` and `als-v3` are versions."""
    shorter, longer = sorted((re.sub(r"\d", "", name) for name in (model, other_model)), key=len)
    if not shorter:  # A name of only digits matches only another such name.
        return not longer
    return longer.startswith(shorter)
