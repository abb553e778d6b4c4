"""The engine's only entry point. A step passes three stages: update the stores, score the lists, aggregate the scores.

- The three stages may run concurrently on different threads. Each stage takes the steps in order.
- Every other method requires an idle engine, in which every step has passed all stages, unless it says otherwise.
- A step may carry a *summary* of the stores and the scorer as of its end. With that summary, a report can be built
  while the first two stages are working on later steps.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.serialization import SnapshotKey, copy_containers, load_deferred
from streamer.engine.aggregator import Aggregator, AggregatorCheckpoint
from streamer.engine.checkpoint.merge import SavedUsers, merge_user_shards
from streamer.engine.checkpoint.user_records import ExpiryCutoffs, UserRecords, UserShards, concat_shards
from streamer.engine.explain import explain_list
from streamer.engine.metrics.declaration import Formula
from streamer.engine.metrics.guard import FormulaGuard
from streamer.engine.metrics.listed_items import MetricContext
from streamer.engine.metrics.plan import MetricPlan
from streamer.engine.metrics.references import REFERENCE_NOVELTY, compute_reference_novelty
from streamer.engine.pipeline import AppliedStep, StorePipeline, StoresCheckpoint, StoresSummary
from streamer.engine.scorer import Scorer, ScorerCheckpoint, ScorerSummary
from streamer.engine.shards import ALL_SHARDS
from streamer.engine.step_sums import StepSums
from streamer.engine.stores.items.groups import ItemGroups
from streamer.engine.stores.items.pairs import ParallelMap, ThreadMap
from streamer.engine.stores.items.popularity import FULL_HISTORY, RECENT_HISTORY
from streamer.model.drift import Trace
from streamer.model.events import (
    MAX_LATENESS_MS,
    MIN_TIMESTAMP,
    UNLIMITED,
    CatalogueEntries,
    RecommendationBatch,
    Step,
)
from streamer.model.explanation import Explanation
from streamer.model.metrics import MetricFailure
from streamer.model.report import Report, StepResult, TimelineSample
from streamer.settings import Settings

_DEFAULT_LIST_LENGTH = 10  # for the reference novelty, until a list has been served


@dataclass(frozen=True)
class EngineCheckpoint:
    """The state of an idle engine. Item pairs and popularity are not saved: a restore recounts them from `users`.

    In an incremental checkpoint, `users` has only the records that have changed since the previous checkpoint. The
    other fields are always complete.
    """

    stores: Annotated[StoresCheckpoint, SnapshotKey("state")]
    scorer: ScorerCheckpoint
    aggregator: AggregatorCheckpoint | None  # It is None only in a fleet, where one member saves it for all.
    sampling_shifts: dict[str, float | None]  # how far resampling the pairs has shifted each metric
    shards: list[int]
    users: UserShards
    is_full: Annotated[bool, SnapshotKey("is_whole")]
    # The users erased since the previous checkpoint. It is empty in a file, because an erasure forces a compaction.
    erased_user_keys: Annotated[Array, SnapshotKey("erased")]

    def merge_with_older(self, older: Sequence[SavedUsers]) -> Self:
        """Returns the full checkpoint. `older` has the last full checkpoint and the increments up to this one."""
        if not older:
            return self
        history_start = self.stores.history_start
        outcomes = self.scorer.outcomes
        cutoffs = ExpiryCutoffs(
            rows=history_start,
            last_lists=history_start - MAX_LATENESS_MS,
            impressions=outcomes.expiry_cutoff if outcomes else MIN_TIMESTAMP,
        )
        newest = SavedUsers(self.users, lambda: self.stores.item_ids)
        users = merge_user_shards([*older, newest], self.erased_user_keys, cutoffs)
        return replace(self, users=users, is_full=True, erased_user_keys=self.erased_user_keys[:0])


class UpdatedStep(NamedTuple):
    """The output of the first stage."""

    applied: AppliedStep
    watermark: int
    is_final: bool
    summary: StoresSummary | None


class ScoredStep(NamedTuple):
    """The output of the second stage."""

    sums: StepSums
    summary: tuple[StoresSummary, ScorerSummary] | None


def merge_scored_steps(steps: Sequence[ScoredStep]) -> ScoredStep:
    """Returns one step that aggregates to the same metric values as `steps` in turn. It has no scores or failures."""
    served, settling, interactions, outcomes, *_ = zip(*(step.sums for step in steps), strict=True)
    merged_aggregates = (
        parts[0] if parts[0] is None else parts[0].concat(parts) for parts in (served, settling, interactions, outcomes)
    )
    return ScoredStep(StepSums._make([*merged_aggregates, [], [], steps[-1].sums.watermark]), steps[-1].summary)


class Engine:
    """Connects the stages `stores`, `scorer` and `aggregator`. Code outside this package uses only its methods."""

    def __init__(
        self,
        settings: Settings,
        custom_formulas: Sequence[Formula] = (),
        *,
        aggregates: bool = True,
        item_scores: bool = False,
        address_space: int = UNLIMITED,
        shards: frozenset[int] = ALL_SHARDS,
    ) -> None:
        """If `aggregates` is false, the engine only scores lists. With `item_scores`, it also scores each listed item.

        The stores reserve at most `address_space` bytes, and hold only the users of `shards`.
        """
        self.settings = settings
        self.plan = MetricPlan(settings, custom_formulas)
        self.shards = shards
        self._computes_aggregates = aggregates
        self._scores_items = item_scores or bool(settings.item_scores_topic)

        self.stores = StorePipeline(settings, self.plan, address_space, shards)
        item_ids = self.stores.item_ids
        catalogue = self.stores.catalogue
        self._context = MetricContext(settings, item_ids, catalogue, self.plan.list_columns)
        item_labels = settings.item_labels if aggregates or self._scores_items else ()
        self.item_groups = ItemGroups(item_labels, catalogue, item_ids)
        self.scorer = self.create_scorer()

        def get_ids_and_titles(item_codes: Array) -> list[tuple[str, str | None]]:
            ids = item_ids.get_ids(item_codes).tolist()
            return list(zip(ids, catalogue.get_titles(ids), strict=True))

        self.aggregator = Aggregator(
            settings, self.plan, lambda: item_ids.code_limit, get_ids_and_titles, self.item_groups
        )
        self.summary: tuple[StoresSummary, ScorerSummary] | None = None  # that of the latest aggregated step
        # Is called with `labels`, `metric` and `undo` after `accept_drift` or `undo_acceptance` has changed a verdict.
        self.on_accept: Callable[[dict[str, str], str | None, bool], None] | None = None

    @property
    def watermark(self) -> int:
        return self.stores.watermark

    @property
    def erasure_count(self) -> int:
        """The number of erasures that were ever applied."""
        return self.stores.erasure_count

    @property
    def pair_sample(self) -> float:
        """The fraction of users whose item pairs are counted."""
        return self.stores.pair_sample

    @property
    def has_summary(self) -> bool:
        """Whether the latest aggregated step had a summary. The engine need not be idle."""
        return self.summary is not None

    @property
    def has_ids_to_free(self) -> bool:
        """Whether `free_unused_ids` is due. The engine need not be idle."""
        return self.stores.has_ids_to_free

    def apply_step(self, step: Step) -> StepResult:
        """Passes `step` through all stages on the calling thread."""
        result = self.aggregate_step(self.score_step(self.update_stores(step)))
        if self.has_ids_to_free:
            self.free_unused_ids()
        return result

    def update_stores(self, step: Step, summarize: bool = False) -> UpdatedStep:
        """The first stage. With `summarize`, the step carries a summary."""
        applied = self.stores.apply_step(step)
        return UpdatedStep(applied, step.watermark, step.is_final, self.stores.create_summary() if summarize else None)

    def score_step(self, step: UpdatedStep) -> ScoredStep:
        """The second stage. It scores the lists that were served or have settled, and sums their scores."""
        scored = self.scorer.score_step(step.applied, step.watermark, step.is_final)
        if self._computes_aggregates:
            sums = StepSums.from_scorer_output(scored, step.applied.facts.details.extras, self.plan, self.item_groups)
        else:
            sums = StepSums.make_without_aggregates(scored, self.plan)
        return ScoredStep(sums, (step.summary, self.scorer.create_summary()) if step.summary else None)

    def aggregate_step(self, step: ScoredStep) -> StepResult:
        """The third stage. It adds the step's sums to the windows, the A/B test and drift detection."""
        sums = step.sums
        self.summary = step.summary
        alerts = []
        if self._computes_aggregates:
            alerts = self.aggregator.add_lists(sums.served, sums.settling, sums.interactions.time, sums.watermark)
            self.aggregator.add_interactions(sums.interactions, sums.watermark)
            if sums.outcomes is not None:
                self.aggregator.add_outcomes(sums.outcomes)
        return StepResult(sums.scores, alerts, sums.failures)

    def build_report(self, work_budget: int | None = None, from_summary: bool = False) -> Report:
        """`work_budget` limits the cost: exposure metrics that do not fit are refreshed by later reports, in turn.

        With `from_summary`, the report is as of the latest aggregated step, and the first two stages may be running.
        """
        if from_summary and self.summary:
            stores, scorer = self.summary
        else:
            stores, scorer = self.stores.create_summary(), self.scorer.create_summary()
        popularity = stores.popularity[:, FULL_HISTORY]
        references = {}
        if REFERENCE_NOVELTY.name in self.plan.enabled_metrics:
            list_length = round(
                self.aggregator.compute_mean_list_length() or self.settings.top_k or _DEFAULT_LIST_LENGTH
            )
            recent_popularity = stores.popularity[:, RECENT_HISTORY]
            references = compute_reference_novelty(popularity, recent_popularity, stores.size.users, list_length)
        covered_ms = max(stores.watermark - max(stores.first_interaction_time, stores.history_start), 0)
        return Report(
            clock=None if stores.watermark == MIN_TIMESTAMP else stores.watermark,
            metrics=self.plan.enabled_metrics,
            segments=self.aggregator.build_segment_reports(
                popularity > 0, work_budget, self.scorer.sampling_check.withheld
            ),
            references=references,
            drift=self.aggregator.deploys.attribute_incidents(self.aggregator.drift.build_report()),
            deploys=self.aggregator.deploys.list_deploys(),
            differences=self.aggregator.ab_test.build_report(),
            interactions=scorer.interaction_count,
            feedback=stores.match_counts,
            repeated_lists=stores.duplicate_list_count,
            open_lists=scorer.open_lists,
            history_filled=min(covered_ms / self.settings.history, 1) if self.settings.history else None,
            pair_sample=stores.pair_sample or None,
            size=stores.size._replace(list_bytes=stores.size.list_bytes + scorer.impression_bytes),
            metric_errors=scorer.metric_errors,
            withheld=self.scorer.sampling_check.withheld,
            interaction_gini=self.aggregator.get_interaction_gini(),
            groups=self.aggregator.build_group_reports(),
            item_labels=self.settings.item_labels,
            outcome_rates={rate.name: rate for rate in self.plan.outcome_rates.formulas},
            shown_records=scorer.shown_records,
            dropped_shown_records=scorer.dropped_shown_records,
            shadow_models=self.settings.shadow_models,
            variant_label=self.settings.variant_label,
            delays=dict.fromkeys(self.plan.settling.metric_indices, self.settings.settle_delay_ms),
        )

    def sample_timeline(self, window_lengths: Collection[int]) -> TimelineSample:
        """Returns each segment's metric values, with exposure metrics only for the windows in `window_lengths`.

        The sample is as of the latest aggregated step. If that step had a summary, the first two stages may be running.
        """
        stores = self.summary[0] if self.summary else self.stores.create_summary()
        is_known_item = stores.popularity[:, FULL_HISTORY] > 0
        segments = self.aggregator.build_segment_reports(
            is_known_item, None, self.scorer.sampling_check.withheld, window_lengths
        )
        return TimelineSample(stores.watermark, segments, stores.size)

    def explain_list(self, recommendation: RecommendationBatch) -> tuple[Explanation, list[MetricFailure]]:
        """Explains what the one list in `recommendation` would score at the watermark. The list is not recorded."""
        guard = FormulaGuard()
        explanation = explain_list(recommendation, self.stores, self._context, self.plan, self.settings, guard)
        return explanation, guard.failures

    def accept_drift(self, labels: dict[str, str], metric: str | None = None) -> int:
        """Makes the current level of the matching segments their baseline. Returns the number of changed verdicts."""
        return self._update_acceptance(labels, metric, undo=False)

    def undo_acceptance(self, labels: dict[str, str], metric: str | None = None) -> int:
        """Reverts the latest acceptance of the matching segments. Returns the number of changed verdicts."""
        return self._update_acceptance(labels, metric, undo=True)

    def get_drift_trace(self, labels: dict[str, str], metric: str) -> Trace | None:
        """Returns the past values and bands behind one drift verdict."""
        return self.aggregator.drift.get_trace(labels, metric)

    def update_catalogue(self, entries: CatalogueEntries) -> None:
        self.stores.catalogue.update(entries)

    def resample_pairs(self, pair_sample: float) -> None:
        """Recounts the item pairs over the fraction `pair_sample` of users. Withholds metrics that shift too much."""
        if self.plan.needs_pairs and pair_sample != self.stores.pair_sample:
            self.scorer.sampling_check.resample_pairs(self.stores, pair_sample)
            self.aggregator.drift.reset_pair_metrics()

    def use_threads(self, thread_map: ThreadMap, thread_count: int) -> None:
        """Gives the pair store a `map` function that runs `thread_count` calls at once. No result depends on it."""
        self.stores.use_threads(ParallelMap(thread_map, thread_count))

    def prefault_memory(self) -> None:
        """Touches the memory pages that the next steps will need. The engine need not be idle."""
        self.stores.prefault_memory()

    def free_unused_ids(self, before_freeing: Callable[[Array], None] | None = None) -> None:
        """Frees the codes of the users and items that nothing refers to any more.

        `before_freeing` gets the mask of the item codes that are in use, and may mark more of them.
        """
        is_in_use = np.zeros(self.stores.item_ids.code_limit, bool)
        self.aggregator.mark_items(is_in_use)
        self.scorer.mark_items(is_in_use)
        if before_freeing:
            before_freeing(is_in_use)
        self.stores.free_unused_ids(is_in_use)

    def create_scorer(self) -> Scorer:
        """Returns an empty scorer that reads this engine's stores."""
        return Scorer(self.plan, self._context, self.item_groups, self._scores_items, self._computes_aggregates)

    def create_checkpoint(self, allow_incremental: bool = False) -> EngineCheckpoint:
        """Returns a checkpoint with deferred serialization. Later steps do not change it.

        With `allow_incremental`, it omits the user records that are unchanged since the previous call. If most records
        have changed, it is full anyway.
        """
        is_incremental = allow_incremental and self.stores.journal.is_complete
        records, erased_user_keys = self.stores.collect_user_records(is_incremental)
        return self.assemble_checkpoint(records, erased_user_keys, is_incremental, self.aggregator.create_checkpoint())

    def assemble_checkpoint(
        self,
        records: UserRecords,
        erased_user_keys: Array,
        is_incremental: bool,
        aggregator: AggregatorCheckpoint | None,
    ) -> EngineCheckpoint:
        """Adds the state of the scorer and the rest of the stores to the parts that the caller has captured."""
        scorer, impressions = self.scorer.create_checkpoint(is_incremental)
        if scorer.outcomes:
            records = replace(records, impressions=impressions, impression_labels=scorer.outcomes.labels)
        checkpoint = EngineCheckpoint(
            stores=self.stores.create_checkpoint(),
            scorer=scorer,
            aggregator=aggregator,
            sampling_shifts=self.scorer.sampling_check.shifts,
            shards=sorted(self.shards),
            users=records.split_into_shards(),
            is_full=not is_incremental,
            erased_user_keys=erased_user_keys,
        )
        return copy_containers(checkpoint)

    def restore(
        self, checkpoint: EngineCheckpoint, pair_sample: float | None = None, history_only: bool = False
    ) -> list[str]:
        """Loads a full checkpoint into a new engine. `pair_sample` overrides the setting.

        With `history_only`, the open lists, the pending outcomes and the aggregates are dropped. Without it, the
        settings in FIXED_SETTINGS must be unchanged.

        Returns the names of the declared columns that the checkpoint lacks, which are rebuilt from the users' rows.
        """
        records = concat_shards(checkpoint.users)
        checkpoint = load_deferred(replace(checkpoint, users={}))
        scorer = replace(checkpoint.scorer, open_lists={}, outcomes=None) if history_only else checkpoint.scorer
        self.scorer.restore(scorer, records)
        pair_sample = pair_sample or self.settings.pair_sample
        new_columns = self.stores.restore(checkpoint.stores, records, self.scorer.open_lists, pair_sample)
        if pair_sample < self.settings.pair_sample:
            self.scorer.sampling_check.restore(checkpoint.sampling_shifts)
        if history_only:
            return new_columns
        assert checkpoint.aggregator
        self.aggregator.restore(checkpoint.aggregator)
        if self.stores.pair_sample != checkpoint.stores.pair_sample:
            self.aggregator.drift.reset_pair_metrics()
        return new_columns

    def _update_acceptance(self, labels: dict[str, str], metric: str | None, undo: bool) -> int:
        changed_count = self.aggregator.drift.accept(labels, metric, undo=undo)
        if changed_count and self.on_accept:
            self.on_accept(labels, metric, undo)
        return changed_count
