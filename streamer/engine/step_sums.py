"""Converts the scorer's output for one step into partial aggregates, which are the aggregator's input."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from streamer.columnar.columns import Array, NamedColumns, RaggedArray, compute_offsets
from streamer.columnar.hashing import hash_integers
from streamer.engine.aggregate.partial import (
    USER_BUCKET_COUNT,
    ExposureColumns,
    InteractionSums,
    PartialAggregate,
    compute_group_sums,
    convert_values_to_sums,
    make_counted_item_lists,
    make_empty_exposure_lists,
    make_empty_item_lists,
    make_served_item_lists,
)
from streamer.engine.join.open_lists import OpenLists
from streamer.engine.join.outcomes import CreditedOutcomes
from streamer.engine.metrics.outcomes import OUTCOME_KINDS
from streamer.engine.metrics.plan import MetricPlan
from streamer.engine.scorer import ScorerOutput, SettledLists
from streamer.engine.stores.items.groups import ItemGroups
from streamer.model.events import ITEM_LABEL_PREFIX
from streamer.model.metrics import MetricFailure
from streamer.model.report import Scores


class StepSums(NamedTuple):
    """`scores` and `failures` are not aggregated. They are passed through to the step's result."""

    served: PartialAggregate
    settling: PartialAggregate
    interactions: InteractionSums
    outcomes: PartialAggregate | None
    scores: list[Scores]
    failures: list[MetricFailure]
    watermark: int

    @classmethod
    def make_without_aggregates(cls, scored: ScorerOutput, plan: MetricPlan) -> Self:
        """Returns the scores and failures of `scored`, with aggregates that have no rows."""
        served = PartialAggregate.make_empty(len(plan.served.columns))
        return cls(
            served=served,
            settling=PartialAggregate.make_empty(len(plan.settling.columns)),
            interactions=InteractionSums(served.time, make_empty_item_lists(0), make_empty_exposure_lists(0)),
            outcomes=None,
            scores=[settled.scores for settled in scored.settled],
            failures=scored.failures,
            watermark=scored.watermark,
        )

    @classmethod
    def from_scorer_output(
        cls, scored: ScorerOutput, list_extras: NamedColumns, plan: MetricPlan, groups: ItemGroups
    ) -> Self:
        """`list_extras` are the optional columns of `scored.served`."""
        empty = cls.make_without_aggregates(scored, plan)
        settling = [_sum_settled_lists(settled, groups) for settled in scored.settled]
        served = _sum_served_lists(scored.served, scored.served_items.surprisal, groups)
        return empty._replace(
            served=replace(served, extras=list_extras),
            settling=PartialAggregate.concat(settling or [empty.settling]),
            interactions=_sum_interactions(scored.interaction_times, scored.interaction_items, groups),
            outcomes=None if scored.outcomes is None else _sum_outcomes(scored.outcomes, plan),
        )


def _sum_served_lists(lists: OpenLists, surprisal: Array, groups: ItemGroups) -> PartialAggregate:
    """A late list is aggregated at `opened_at`, not at its own timestamp."""
    exposure = make_served_item_lists(lists.items.offsets, lists.items.values.item, surprisal)
    return _sum_lists(lists, lists.opened_at, lists.served_values, exposure, surprisal, groups)


def _sum_settled_lists(settled: SettledLists, groups: ItemGroups) -> PartialAggregate:
    items = settled.lists.items
    is_relevant = settled.relevant > 0
    relevant_items = make_counted_item_lists(
        compute_offsets(is_relevant)[items.offsets], items.values.item[is_relevant]
    )
    values = settled.scores.settling
    return _sum_lists(settled.lists, settled.settled_at, values, relevant_items, settled.relevant, groups)


def _sum_lists(
    lists: OpenLists,
    times: Array,
    values: Array,
    items: RaggedArray[ExposureColumns],
    item_values: Array,
    groups: ItemGroups,
) -> PartialAggregate:
    """`values` is [list, column], and became known at `times`. `item_values` are summed by item group."""
    retained = lists.items.values.retained.arrays
    column_names = [ITEM_LABEL_PREFIX + label for label in groups.labels]
    group_columns = [retained[name] for name in column_names if name in retained]
    group_codes = np.array(group_columns, np.int32).reshape(len(group_columns), len(item_values)).T
    sums_by_group = compute_group_sums(lists.items.offsets, group_codes, item_values)
    return PartialAggregate(
        times,
        lists.opened_at,
        lists.labels,
        lists.bucket,
        lists.observation_kind,
        convert_values_to_sums(values),
        items,
        sums_by_group,
    )


def _sum_interactions(times: Array, items: Array, groups: ItemGroups) -> InteractionSums:
    offsets = np.arange(len(times) + 1)
    group_codes = groups.get_catalogue_groups(items) if groups.labels else np.empty((len(items), 0))
    sums_by_group = compute_group_sums(offsets, group_codes, np.broadcast_to(1.0, len(items)))
    return InteractionSums(times, make_counted_item_lists(offsets, items), sums_by_group)


def _sum_outcomes(outcomes: CreditedOutcomes, plan: MetricPlan) -> PartialAggregate:
    """Each (outcome, kind) has two adjacent columns: the number of outcomes, and the sum of their values."""
    row_count = len(outcomes.time)
    rows = np.arange(row_count)
    count_columns = 2 * (outcomes.outcome_index.astype(np.int64) * len(OUTCOME_KINDS) + outcomes.kind)
    sums = np.zeros((row_count, 2, len(plan.outcomes.columns)))
    sums[rows, 0, count_columns] = 1
    sums[rows, 0, count_columns + 1] = outcomes.value
    buckets = (hash_integers(outcomes.user_key) % USER_BUCKET_COUNT).astype(np.uint8)
    not_sampled = np.zeros(row_count, np.uint8)
    return PartialAggregate(
        outcomes.time, outcomes.served_at, outcomes.labels, buckets, not_sampled, sums,
        make_empty_item_lists(row_count), make_empty_exposure_lists(row_count),
    )  # fmt: skip
