"""Explains the scores of one list from the current state of the stores, without modifying them."""

import math
from dataclasses import replace

import numpy as np

from streamer.columnar.columns import RaggedArray, StringArray, make_empty_string_lists
from streamer.engine.metrics.evaluation import evaluate_metric
from streamer.engine.metrics.guard import FormulaGuard
from streamer.engine.metrics.listed_items import Items, MetricContext
from streamer.engine.metrics.plan import MetricPlan
from streamer.engine.pipeline import StorePipeline
from streamer.model.events import LABEL_SEPARATOR, RecommendationBatch
from streamer.model.explanation import Explanation, ItemExplanation
from streamer.model.report import Scores
from streamer.settings import Settings

_TIE_DECIMALS = 12  # Cosines that are equal to this many decimals are a tie.


def explain_list(
    recommendation: RecommendationBatch,
    pipeline: StorePipeline,
    context: MetricContext,
    plan: MetricPlan,
    settings: Settings,
    guard: FormulaGuard,
) -> Explanation:
    """Explains the serving-time metrics. `recommendation` holds one list, whose time is the watermark."""
    item_ids = list(dict.fromkeys(recommendation.items.values.tolist()))[: settings.top_k]
    facts = pipeline.look_up_facts(_make_probe_lists(recommendation, item_ids, len(item_ids)))
    assert facts.profiles is not None
    items = Items(facts.to_fact_batch(), context)
    profile = pipeline.item_ids.get_ids(facts.profiles.values).tolist()
    results = {metric.name: evaluate_metric(metric, items, True, guard) for metric in plan.served.formulas}
    per_item = {name: result.per_item for name, result in results.items() if result.per_item is not None}
    timestamp = int(recommendation.time[0])

    item_explanations = []
    for index, (item_id, title) in enumerate(zip(item_ids, pipeline.catalogue.get_titles(item_ids), strict=True)):
        item_values = {name: _to_optional_float(values[index]) for name, values in per_item.items()}
        nearest, nearest_by_content = _find_nearest_items(
            pipeline, recommendation, item_id, profile, item_values.get("distance_min")
        )
        item_explanation = ItemExplanation(
            item=item_id,
            title=title,
            popularity=int(items.popularity[index]),
            ahead=int(items.ahead[index]),
            last_seen=timestamp - int(items.age[index]) if items.seen[index] else None,
            nearest=nearest,
            nearest_by_content=nearest_by_content,
            values=item_values,
            relevant=None,
            gains={},
        )
        item_explanations.append(item_explanation)
    return Explanation(
        request_id=recommendation.request.tolist()[0] or None,
        user_id=recommendation.user.tolist()[0] or None,
        timestamp=timestamp,
        labels=dict(zip(settings.labels, recommendation.labels.tolist()[0].split(LABEL_SEPARATOR), strict=False)),
        users=int(items.lists.users[0]),
        known_items=int(items.lists.known_items[0]),
        profile=tuple(profile),
        scores={name: _to_optional_float(result.per_list[0]) for name, result in results.items()},
        items=tuple(item_explanations),
        _custom_metrics=frozenset(formula.name for formula in plan.custom_formulas),
    )


def add_feedback(explanation: Explanation, scores: Scores, plan: MetricPlan) -> Explanation:
    """Returns `explanation` with the feedback metrics. `scores` holds only that list, with its item scores."""
    if not plan.settling.formulas:
        return explanation
    item_columns = scores.items.values.arrays
    list_scores = {
        name: _to_optional_float(scores.settling[0, index]) for name, index in plan.settling.metric_indices.items()
    }
    gains = {}
    for metric in plan.settling.formulas:
        if (values := item_columns.get(metric.name)) is None:
            continue
        if list_scores[metric.name] is None:
            gains[metric.name] = np.full_like(values, np.nan)
        else:
            divisor = np.count_nonzero(~np.isnan(values)) if metric.reduce == "mean" else 1
            gains[metric.name] = np.nan_to_num(values) / divisor
    items = [
        replace(
            item,
            relevant=None if math.isnan(relevant) else bool(relevant),
            gains={name: _to_optional_float(values[index]) for name, values in gains.items()},
        )
        for index, (item, relevant) in enumerate(zip(explanation.items, item_columns["relevant"], strict=True))
    ]
    return replace(explanation, scores=explanation.scores | list_scores, items=tuple(items))


def _to_optional_float(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _make_probe_lists(template: RecommendationBatch, item_ids: list[str], list_length: int) -> RecommendationBatch:
    """Splits `item_ids` into lists of `list_length`, each with the user and the time of the list in `template`."""
    list_count = len(item_ids) // list_length if list_length else 1
    return replace(
        template[np.zeros(list_count, np.int64)],
        items=RaggedArray(np.arange(list_count + 1) * list_length, StringArray.from_strings(item_ids)),
        margins=RaggedArray(np.zeros(list_count + 1, np.int64), np.empty(0)),
        item_labels=make_empty_string_lists(list_count),
    )


def _find_nearest_items(
    pipeline: StorePipeline,
    recommendation: RecommendationBatch,
    item_id: str,
    profile: list[str],
    distance_min: float | None,
) -> tuple[str | None, str | None]:
    """Returns the profile item nearest to `item_id` by co-occurrence, and by content. A tie goes to the more recent.

    The cosine of two items is the inner cosine of a probe list that holds only those two.
    """
    candidates = profile[::-1]
    pairs = [member for candidate in candidates for member in (item_id, candidate)]
    anonymous = replace(recommendation, user=StringArray.make_missing(1))
    facts = pipeline.look_up_facts(_make_probe_lists(anonymous, pairs, 2))
    columns = facts.columns

    by_cooccurrence = by_content = None
    if distance_min not in (None, 1):
        cosines = columns["inner_cosines"].round(_TIE_DECIMALS)
        by_cooccurrence = item_id if item_id in candidates else candidates[cosines.argmax()]
    if candidates and "described" in columns:
        offsets = facts.lists.offsets
        is_comparable = columns["described"][offsets[:-1]] & columns["described"][offsets[1:] - 1]
        if is_comparable.any():
            cosines = np.where(is_comparable, columns["inner_content_cosines"].round(_TIE_DECIMALS), -np.inf)
            by_content = item_id if item_id in candidates else candidates[cosines.argmax()]
    return by_cooccurrence, by_content
