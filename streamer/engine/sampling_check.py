"""Measures how far a smaller pair sample shifts each metric, by scoring the same recent lists before and after.

A metric whose shift is too large, or could not be measured, is *withheld*: it gets no values.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np

from streamer.columnar.columns import Array, RaggedArray, StringArray, make_empty_string_lists
from streamer.engine.join.open_lists import OpenLists
from streamer.engine.metrics.evaluation import evaluate_metric
from streamer.engine.metrics.facts import PAIRS
from streamer.engine.metrics.guard import FormulaGuard
from streamer.engine.metrics.listed_items import Items, MetricContext
from streamer.engine.metrics.plan import MetricPlan, find_required_components
from streamer.engine.pipeline import ListFacts, StorePipeline
from streamer.engine.stores.changelog import ChangeLog
from streamer.model.events import RecommendationBatch

MAX_RELATIVE_SHIFT = 0.02
_PROBE_LIST_COUNT = 2000
_MIN_SEGMENT_LIST_COUNT = 100  # A segment with this many of the probe lists is also checked separately.


def select_withheld_shifts(shifts: dict[str, float | None]) -> dict[str, float | None]:
    return {name: shift for name, shift in shifts.items() if shift is None or abs(shift) > MAX_RELATIVE_SHIFT}


class SamplingCheck:
    def __init__(self, plan: MetricPlan, context: MetricContext) -> None:
        # Each metric's cumulative relative shift from its unsampled value, or None if it could not be measured.
        self.shifts: dict[str, float | None] = {}
        self._context = context
        formulas = (*plan.served.formulas, *plan.settling.formulas)
        self._pair_metrics = [metric for metric in formulas if PAIRS in find_required_components(metric)]
        self._probe_chunks: deque[OpenLists] = deque()  # the latest lists, oldest first
        self._probe_list_count = 0

    @property
    def withheld(self) -> dict[str, float | None]:
        """The shifts of the metrics that are withheld."""
        return select_withheld_shifts(self.shifts)

    def add_lists(self, lists: OpenLists) -> None:
        """Retains at least the latest _PROBE_LIST_COUNT lists."""
        if self._pair_metrics and len(lists):
            chunk = lists[-_PROBE_LIST_COUNT:]
            self._probe_chunks.append(chunk)
            self._probe_list_count += len(chunk)
            while self._probe_list_count - len(self._probe_chunks[0]) >= _PROBE_LIST_COUNT:
                self._probe_list_count -= len(self._probe_chunks.popleft())

    def mark_items(self, is_in_use: Array) -> None:
        for lists in self._probe_chunks:
            is_in_use[lists.items.values.item] = True

    def resample_pairs(
        self, stores: StorePipeline, pair_sample: float, other_profiles: Iterable[ChangeLog] = ()
    ) -> None:
        """Makes `stores` recount the pairs over the fraction `pair_sample` of users, and updates `shifts`."""
        lists = self._build_probe_batch(stores)
        old_values = self._evaluate_metrics(stores.look_up_facts(lists))
        stores.resample_pairs(pair_sample, other_profiles)
        new_values = self._evaluate_metrics(stores.look_up_facts(lists))

        labels = np.array(lists.labels.tolist(), object)
        segments, list_counts = np.unique(labels, return_counts=True)
        large_segments = segments[list_counts >= _MIN_SEGMENT_LIST_COUNT]
        row_masks = [np.ones(len(labels), bool), *(labels == segment for segment in large_segments)]
        for name in old_values:
            ratios = [_compute_ratio(old_values[name][rows], new_values[name][rows]) for rows in row_masks]
            old_shift = self.shifts.get(name, 0.0)
            if old_shift is None or ratios[0] is None:
                self.shifts[name] = None
            elif abs(old_shift) <= MAX_RELATIVE_SHIFT:  # A metric that is withheld stays so.
                self.shifts[name] = max(((1 + old_shift) * ratio - 1 for ratio in ratios if ratio is not None), key=abs)

    def restore(self, shifts: dict[str, float | None]) -> None:
        """Call it only if the sample is still smaller than the setting. A metric not in `shifts` is unmeasured."""
        self.shifts = {metric.name: shifts.get(metric.name) for metric in self._pair_metrics}

    def _build_probe_batch(self, stores: StorePipeline) -> RecommendationBatch:
        batches = [
            RecommendationBatch(
                time=lists.time,
                user=lists.user,
                request=StringArray.make_missing(len(lists)),
                labels=lists.labels,
                items=RaggedArray(lists.items.offsets, stores.item_ids.get_ids(lists.items.values.item)),
                margins=lists.margins,
                rank=np.full(len(lists), np.nan),
                source_tag=lists.source_tag,
                item_labels=make_empty_string_lists(len(lists)),
            )
            for lists in self._probe_chunks
        ]
        return RecommendationBatch.concat([RecommendationBatch.empty(), *batches])

    def _evaluate_metrics(self, facts: ListFacts) -> dict[str, Array]:
        """Returns each pair metric's value for each list. Metrics that need feedback take every item as relevant."""
        items = Items(facts.to_fact_batch(), self._context)
        items.batch.columns["relevant"] = np.ones(len(items), bool)
        return {
            metric.name: evaluate_metric(metric, items, True, FormulaGuard()).per_list for metric in self._pair_metrics
        }


def _compute_ratio(old_values: Array, new_values: Array) -> float | None:
    """Returns the new sum over the old sum, for the lists that have both values. It is None if the old sum is 0."""
    has_both_values = ~np.isnan(old_values + new_values)
    old_sum = old_values[has_both_values].sum()
    return float(new_values[has_both_values].sum() / old_sum) if old_sum else None
