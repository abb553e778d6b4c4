"""Builds batches from dicts in the native layout, without a decoder, and converts scores back to dicts."""

import math
from dataclasses import replace

import numpy as np

from streamer.columnar.columns import NamedColumns, RaggedArray, StringArray, compute_offsets
from streamer.model.events import (
    LABEL_SEPARATOR,
    OUTCOME_PREFIX,
    RELEVANT,
    VERSION,
    InteractionBatch,
    RecommendationBatch,
    Step,
)


def make_interaction_batch(events):
    outcome_names = {name for event in events for name in event.get("outcomes", ())}
    extras = {
        OUTCOME_PREFIX + name: np.array([name in event.get("outcomes", ()) for event in events])
        for name in outcome_names
    }
    if extras:
        extras["value"] = np.array([event.get("value", 0) for event in events], float)
    return InteractionBatch(
        _collect_timestamps(events),
        _collect_strings(events, "user_id"),
        _collect_strings(events, "item_id"),
        _collect_strings(events, "request_id"),
        np.array([event.get("kind", RELEVANT) for event in events], np.uint8),
        NamedColumns(extras),
    )


def make_recommendation_batch(events, labels=("model", "surface")):
    """An event's optional `sources` has the value of the item label `source` for each of its items."""
    segments = [LABEL_SEPARATOR.join(event.get(label, "unknown") for label in labels) for event in events]
    item_labels = [[f"source={source}" for source in event.get("sources", [])] for event in events]
    versions = [event.get(VERSION, "").encode() for event in events]
    return RecommendationBatch(
        _collect_timestamps(events),
        _collect_strings(events, "user_id"),
        _collect_strings(events, "request_id"),
        StringArray.from_strings(segments),
        _make_ragged_array([event["items"] for event in events], StringArray.from_strings),
        _make_ragged_array([event.get("margins", []) for event in events], lambda values: np.array(values, float)),
        np.array([event.get("rank", math.nan) for event in events], float),
        np.array([event.get("partition", 0) for event in events], np.int32),
        _make_ragged_array(item_labels, StringArray.from_strings),
        NamedColumns({VERSION: np.array(versions)} if any(versions) else {}),
    )


def make_step(events, watermark, is_final=False):
    interactions = make_interaction_batch([event for event in events if "items" not in event])
    lists = make_recommendation_batch([event for event in events if "items" in event])
    return Step(interactions, lists, watermark, is_final)


def collect_score_rows(plan, batches):
    """Returns a dict for each scored list, with its ids, its timestamp, and each metric's value or None."""
    return [row for scores in batches for row in _convert_scores(plan, scores)]


def _collect_strings(events, field):
    return StringArray.from_strings([event.get(field) or "" for event in events])


def _collect_timestamps(events):
    return np.array([event["timestamp"] for event in events], np.int64)


def _make_ragged_array(rows, make_values):
    offsets = compute_offsets(np.array([len(row) for row in rows], np.int64))
    return RaggedArray(offsets, make_values([value for row in rows for value in row]))


def _convert_scores(plan, scores):
    columns = {name: scores.served[:, column] for name, column in plan.served.metric_indices.items()}
    columns |= {name: scores.settling[:, column] for name, column in plan.settling.metric_indices.items()}
    rows = [
        {"request_id": request or None, "user_id": user or None, "timestamp": time}
        for request, user, time in zip(scores.request.tolist(), scores.user.tolist(), scores.time.tolist(), strict=True)
    ]
    for name, values in columns.items():
        for row, value in zip(rows, values.tolist(), strict=True):
            row[name] = None if math.isnan(value) else value
    return rows


def set_versions(lists, versions):
    """Returns the batch `lists` with the array of strings `versions` as its field `version`."""
    return replace(lists, extras=NamedColumns({VERSION: np.strings.encode(versions)}))
