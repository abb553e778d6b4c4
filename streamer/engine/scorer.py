"""The engine's second stage: computes each list's metrics from its facts.

The *served* stage computes most metrics, in the step that delivers the list. The list then waits in `open_lists` until
the join supplies its feedback, and the *settling* stage computes its feedback metrics. Those read retained columns, so
they see the state as of when the list was served, apart from which items were relevant.

Invariant: `open_lists` has the join's open lists in the same order, so a step's feedback belongs to the oldest ones.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, NamedColumns, RaggedArray
from streamer.columnar.hashing import compute_fingerprints, hash_integer
from streamer.columnar.jit import kernel
from streamer.columnar.serialization import Deferred, SnapshotKey
from streamer.engine.aggregate.partial import USER_BUCKET_COUNT
from streamer.engine.checkpoint.user_records import UserRecords
from streamer.engine.drift.sampling import COLD_USER_MAX_ITEMS, VisitSampler, VisitSamplerCheckpoint
from streamer.engine.encoding import BY_REQUEST, BY_USER
from streamer.engine.join.feedback import Feedback
from streamer.engine.join.open_lists import OpenItems, OpenListQueue, OpenLists
from streamer.engine.join.outcomes import CreditedOutcomes, OutcomeJoin, OutcomesCheckpoint
from streamer.engine.join.stalls import StallDetector, StallsCheckpoint
from streamer.engine.memory.id_table import IdTableCheckpoint
from streamer.engine.metrics.evaluation import MetricValues, evaluate_metric
from streamer.engine.metrics.facts import CREDITED_ITEM_COUNT_COLUMN
from streamer.engine.metrics.guard import FormulaGuard
from streamer.engine.metrics.listed_items import FactBatch, Items, MetricContext
from streamer.engine.metrics.plan import MetricPlan
from streamer.engine.metrics.traffic import compute_served_traffic
from streamer.engine.pipeline import AppliedStep, ListFacts
from streamer.engine.sampling_check import SamplingCheck
from streamer.engine.stores.items.groups import ItemGroups
from streamer.model.events import ERASURE, ITEM_LABEL_PREFIX, MAX_LATENESS_MS
from streamer.model.metrics import MetricFailure
from streamer.model.report import Scores

_ITEM_SCORE_PREFIX = "score "  # of a retained column that has a served metric's value for each item
_ITEM_SCORE_FACTS = ("popularity", "seen")  # the facts that are written along with the item scores


class SettledLists(NamedTuple):
    """Lists whose feedback is complete."""

    lists: OpenLists
    settled_at: Array
    scores: Scores
    relevant: Array  # for each item: 1 or 0, or NaN if its list could get no feedback


class ScorerOutput(NamedTuple):
    served: OpenLists  # the lists that opened in this step
    served_items: Items
    settled: list[SettledLists]
    interaction_times: Array  # without erasures
    interaction_items: Array
    outcomes: CreditedOutcomes | None
    failures: list[MetricFailure]
    watermark: int


class ScorerSummary(NamedTuple):
    """What a report needs from the scorer. Later steps do not change it."""

    interaction_count: int
    open_lists: int  # This and the next three are counts, named as in `Report`.
    metric_errors: dict[str, int]
    shown_records: int | None
    dropped_shown_records: int
    impression_bytes: int


@dataclass(frozen=True)
class ScorerCheckpoint:
    """Items are codes in `StoresCheckpoint.item_ids`."""

    open_lists: dict[int, Deferred[OpenLists]]  # oldest first; the lists of one part have the same retained columns
    served_columns: list[str]
    stalls: StallsCheckpoint
    visits: VisitSamplerCheckpoint
    interaction_count: Annotated[int, SnapshotKey("interactions")]
    metric_errors: dict[str, int]
    item_group_ids: Annotated[IdTableCheckpoint, SnapshotKey("groups")]
    outcomes: OutcomesCheckpoint | None


class Scorer:
    def __init__(
        self, plan: MetricPlan, context: MetricContext, groups: ItemGroups, scores_items: bool, credits_outcomes: bool
    ) -> None:
        """With `scores_items`, it also scores each listed item. `credits_outcomes` enables the `outcomes` setting."""
        settings = context.settings
        self._plan = plan
        self._context = context
        self._groups = groups
        self._scores_items = scores_items
        self._window_ms = settings.feedback_window
        self._settle_delay_ms = settings.settle_delay_ms
        retained_names = {name for metric in plan.settling.formulas for name in plan.get_retained_columns(metric)}
        if scores_items:
            retained_names.update(_ITEM_SCORE_FACTS)
        self._retained_column_names = sorted(retained_names)

        self.open_lists = OpenListQueue(self._settle_delay_ms)
        self.sampling_check = SamplingCheck(plan, context)
        self._outcomes = OutcomeJoin(settings) if settings.outcomes and credits_outcomes else None
        self._stalls = StallDetector(self._window_ms)
        self._visits = VisitSampler()
        self._interaction_count = 0
        self._error_counts = Counter[str]()

    def score_step(self, applied: AppliedStep, watermark: int, is_final: bool) -> ScorerOutput:
        guard = FormulaGuard(applied.facts.failures)
        items = Items(applied.facts.to_fact_batch(), self._context)
        interaction_times, interaction_items = self._record_interactions(applied)

        served = self._score_served_lists(applied, items, guard)
        self.open_lists.append_lists(served)
        self.open_lists.apply_erasures(applied.erasures)
        self.sampling_check.add_lists(served)

        outcomes = None
        if self._outcomes:
            self._outcomes.add_impressions(served, items, ~applied.is_shadow)
            self._outcomes.add_outcomes(applied.interactions, applied.extras)
            outcomes = self._outcomes.credit_outcomes(applied.erasures, watermark, is_final)

        settled = [] if applied.feedback is None else self._settle_oldest_lists(applied.feedback, watermark, guard)
        self._stalls.evict_before(watermark - self._settle_delay_ms - MAX_LATENESS_MS)
        self._error_counts.update(failure.name for failure in guard.failures)
        return ScorerOutput(
            served, items, settled, interaction_times, interaction_items, outcomes, guard.failures, watermark
        )

    def create_summary(self) -> ScorerSummary:
        outcomes = self._outcomes
        return ScorerSummary(
            interaction_count=self._interaction_count,
            open_lists=len(self.open_lists),
            metric_errors={metric.name: self._error_counts[metric.name] for metric in self._plan.custom_formulas},
            shown_records=outcomes.record_count if outcomes else None,
            dropped_shown_records=outcomes.dropped_record_count if outcomes else 0,
            impression_bytes=outcomes.nbytes if outcomes else 0,
        )

    def mark_items(self, is_in_use: Array) -> None:
        self.sampling_check.mark_items(is_in_use)
        for lists in self.open_lists:
            is_in_use[lists.items.values.item] = True
        if self._outcomes:
            self._outcomes.mark_items(is_in_use)

    def create_checkpoint(self, is_incremental: bool) -> tuple[ScorerCheckpoint, NamedColumns]:
        """Also returns the impression records of the outcome join, which are saved with the per-user records."""
        outcomes, impressions = (
            self._outcomes.create_checkpoint(is_incremental) if self._outcomes else (None, NamedColumns({}))
        )
        checkpoint = ScorerCheckpoint(
            open_lists=self.open_lists.create_checkpoint(),
            served_columns=self._plan.served.saved_columns,
            stalls=self._stalls.create_checkpoint(),
            visits=self._visits.create_checkpoint(),
            interaction_count=self._interaction_count,
            metric_errors=dict(self._error_counts),
            item_group_ids=self._groups.names.create_checkpoint(np.arange(1, self._groups.names.code_limit)),
            outcomes=outcomes,
        )
        return checkpoint, impressions

    def restore(self, checkpoint: ScorerCheckpoint, records: UserRecords) -> None:
        self._stalls.restore(checkpoint.stalls)
        self._visits.restore(checkpoint.visits)
        for load_lists in checkpoint.open_lists.values():
            lists = load_lists()
            values = self._plan.served.align_columns(lists.served_values, checkpoint.served_columns, np.nan)
            self.open_lists.append_lists(replace(lists, served_values=values))
            self.sampling_check.add_lists(lists)
        self._interaction_count = checkpoint.interaction_count
        self._error_counts = Counter(checkpoint.metric_errors)
        self._groups.names.load_ids(checkpoint.item_group_ids.ids, checkpoint.item_group_ids.codes)
        if self._outcomes and checkpoint.outcomes:
            self._outcomes.restore(checkpoint.outcomes, records.impressions, records.impression_labels)

    def _record_interactions(self, applied: AppliedStep) -> tuple[Array, Array]:
        """Counts the interactions other than erasures, and checks them for stalls. Returns their times and items."""
        is_counted = applied.interactions.kind != ERASURE
        times = applied.interactions.time[is_counted]
        if len(times):
            self._stalls.add_interactions(times)
        self._interaction_count += len(times)
        return times, applied.interactions.item[is_counted]

    def _score_served_lists(self, applied: AppliedStep, items: Items, guard: FormulaGuard) -> OpenLists:
        """Computes the served metrics of the step's lists, and retains what their feedback metrics will read."""
        lists = applied.facts.lists
        details = applied.facts.details
        user_keys = lists.keys[BY_USER]
        opened_at = applied.list_records["opened_at"].copy()
        has_items = items.lists.length > 0

        is_stalled = self._stalls.compute_stalled_mask(opened_at, before_ms=self._window_ms, after_ms=0)
        traffic_columns = compute_served_traffic(
            items, opened_at, user_keys != 0, is_stalled, self._stalls.recent_times
        )
        withheld = self.sampling_check.withheld
        metric_values = {
            metric.name: evaluate_metric(metric, items, metric.name not in withheld, guard)
            for metric in self._plan.served.formulas
        }
        list_columns, item_columns = self._collect_retained_columns(applied.facts, items, metric_values)

        buckets = np.empty(len(lists.time), np.uint8)
        _assign_buckets(lists.keys, lists.time, buckets)
        is_cold_user = items.lists.profile_size <= COLD_USER_MAX_ITEMS
        segment_keys = compute_fingerprints(details.labels)
        return OpenLists(
            time=lists.time,
            opened_at=opened_at,
            user=details.user,
            user_key=user_keys,
            signature=applied.list_records["signature"].copy(),
            request=details.request,
            labels=details.labels,
            source_tag=details.source_tag,
            bucket=buckets,
            observation_kind=self._visits.classify_lists(opened_at, user_keys, segment_keys, has_items, is_cold_user),
            retained=list_columns,
            items=RaggedArray(lists.offsets, OpenItems(lists.items, item_columns)),
            margins=details.margins,
            served_values=np.stack([*traffic_columns, *(values.per_list for values in metric_values.values())], axis=1),
        )

    def _collect_retained_columns(
        self, facts: ListFacts, items: Items, metric_values: dict[str, MetricValues]
    ) -> tuple[NamedColumns, NamedColumns]:
        """Returns the per-list and the per-item columns that are needed when the lists settle."""
        with np.errstate(all="ignore"):
            columns = {name: items.get_column(name) for name in self._retained_column_names}
        list_columns = {name: column for name, column in columns.items() if name in self._plan.list_columns}
        item_columns = {name: column for name, column in columns.items() if name not in list_columns}
        if self._scores_items:
            for name, column in _get_item_values(metric_values, items).items():
                item_columns[_ITEM_SCORE_PREFIX + name] = column
        if self._groups.labels:
            listed_items = RaggedArray(facts.lists.offsets, facts.lists.items)
            group_codes = self._groups.get_listed_item_groups(listed_items, facts.details.item_labels)
            for index, label in enumerate(self._groups.labels):
                item_columns[ITEM_LABEL_PREFIX + label] = group_codes[:, index].copy()
        return NamedColumns(list_columns), NamedColumns(item_columns)

    def _settle_oldest_lists(self, feedback: Feedback, watermark: int, guard: FormulaGuard) -> list[SettledLists]:
        """Removes as many open lists as `feedback` has rows, and scores them."""
        settled = []
        for lists in self.open_lists.pop_oldest(len(feedback)):
            settled.append(self._score_settled_lists(lists, feedback[: len(lists)], watermark, guard))
            feedback = feedback[len(lists) :]
        return settled

    def _score_settled_lists(
        self, lists: OpenLists, feedback: Feedback, watermark: int, guard: FormulaGuard
    ) -> SettledLists:
        retained = lists.retained.arrays | lists.items.values.retained.arrays
        columns = retained | feedback.per_list.arrays | feedback.per_item.values.arrays | {"time": lists.time}
        # A list from a snapshot of format 1 has retained which of its items were relevant so far, but not the number of
        # unlisted items that credit it.
        unknown_columns = {CREDITED_ITEM_COUNT_COLUMN} if "relevant" in retained else set()
        previously_relevant = retained.get("relevant", np.zeros(len(lists.items.values), bool))
        columns["relevant"] = columns.get("relevant", False) | previously_relevant
        items = Items(FactBatch(lists.items.offsets, lists.items.values.item, lists.margins, columns), self._context)

        # A list that no feedback could have reached gets no values, rather than a score of 0.
        is_unidentified = ((lists.user_key == 0) & ~lists.request.is_present) | feedback.is_unpaired
        is_stalled = (
            self._stalls.compute_stalled_mask(lists.time, before_ms=0, after_ms=self._window_ms) & ~is_unidentified
        )
        is_scorable = ~is_unidentified & ~is_stalled
        withheld = self.sampling_check.withheld
        metric_values = {}
        for metric in self._plan.settling.formulas:
            # A metric that was enabled at a restart may read columns that an older list has not retained.
            has_columns = (
                self._plan.get_retained_columns(metric) <= retained.keys() and not unknown_columns & metric.reads
            )
            is_evaluated = is_scorable & has_columns & (metric.name not in withheld)
            metric_values[metric.name] = evaluate_metric(metric, items, is_evaluated, guard)

        relevant = np.where(items.repeat(is_scorable & bool(metric_values)), items.relevant, np.nan)
        item_scores = self._build_item_scores(items, relevant, metric_values) if self._scores_items else {}
        metric_columns = [values.per_list for values in metric_values.values()]
        scores = Scores(
            time=lists.time,
            user=lists.user,
            request=lists.request,
            labels=lists.labels,
            source_tag=lists.source_tag,
            served=lists.served_values,
            settling=np.stack([is_unidentified, is_stalled, *metric_columns], axis=1, dtype=float),
            items=RaggedArray(lists.items.offsets, NamedColumns(item_scores)),
        )
        settled_at = np.minimum(lists.opened_at + self._settle_delay_ms, watermark)
        return SettledLists(lists, settled_at, scores, relevant)

    def _build_item_scores(
        self, items: Items, relevant: Array, settling_values: dict[str, MetricValues]
    ) -> dict[str, Array]:
        """Returns the columns of `Scores.items`. One that was added since the lists were served has no values."""
        retained = items.batch.columns
        no_values = np.full(len(items), np.nan)
        columns = {"relevant": relevant, "rank": items.rank, "item_id": items.item_id}
        columns |= {name: retained.get(name, no_values).astype(float) for name in _ITEM_SCORE_FACTS}
        for label in self._groups.labels:
            group_codes = retained.get(ITEM_LABEL_PREFIX + label, np.zeros(len(items), np.int32))
            columns[label] = self._groups.get_label_values(group_codes)
        columns |= {name: retained.get(_ITEM_SCORE_PREFIX + name, no_values) for name in self._plan.item_metrics}
        return columns | _get_item_values(settling_values, items)


def _get_item_values(metric_values: dict[str, MetricValues], items: Items) -> dict[str, Array]:
    """Returns the per-item values of the metrics that have them. An item has no value if its list has none."""
    return {
        name: np.where(items.repeat(np.isnan(values.per_list)), np.nan, values.per_item)
        for name, values in metric_values.items()
        if values.per_item is not None
    }


@kernel
def _assign_buckets(keys: Array, times: Array, buckets: Array) -> None:
    """Hashes each list's user, or else its request id, or else its timestamp."""
    for row in range(len(buckets)):
        buckets[row] = hash_integer(keys[BY_USER, row] or keys[BY_REQUEST, row] or times[row]) % USER_BUCKET_COUNT
