"""An engine that keeps only some shards of the users. With the engines of the other shards, it equals a whole one.

All of them take the same steps. After the user store they exchange their change logs, so that each has the same item
stores. After scoring they exchange their partial aggregates, so that each has the same figures. What they send is a
tree with the sender's own item numbers, and the ids of those that it has not sent before.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, ensure_capacity
from streamer.columnar.serialization import SerializedTree, deserialize, load_deferred, serialize
from streamer.engine.checkpoint.user_records import concat_shards
from streamer.engine.engine import Engine, EngineCheckpoint, ScoredStep, UpdatedStep
from streamer.engine.fleet.census import Census, add_counts, profile_logs
from streamer.engine.fleet.shared_ids import SharedIds
from streamer.engine.fleet.shared_logs import SharedLog, interleaved
from streamer.engine.fleet.shared_sums import Numbers, SharedSums, combined
from streamer.engine.pipeline import AppliedStep, StoresSummary
from streamer.engine.sampling_check import select_withheld_shifts
from streamer.engine.scorer import ScorerSummary
from streamer.engine.step_sums import StepSums
from streamer.engine.stores.changelog import ChangeLog
from streamer.engine.stores.items.store import ItemFacts
from streamer.model.events import Step

# It has what each engine has sent, in an order that is the same for all. None stands for the engine's own.
Gathered = Sequence[SerializedTree | None]


class PendingStep(NamedTuple):
    """A step that the user store has applied, and the item stores have not."""

    applied: AppliedStep
    watermark: int
    log: SharedLog
    facts: ItemFacts


class OwnScores(NamedTuple):
    """A step that this engine has scored, without the lists of the others."""

    scored: StepSums
    summary: tuple[StoresSummary, ScorerSummary]
    sums: SharedSums


@dataclass(frozen=True)
class _Counters:
    """What each engine counts for its own lists alone."""

    feedback: dict[str, int]
    repeated_lists: int
    open_lists: int
    metric_errors: dict[str, int]
    shown_records: int | None
    dropped_shown_records: int
    sampling_shifts: dict[str, float | None]


class ShardedEngine:
    """Runs the first two stages of `engine`, whose `aggregate`, `report` and drift methods may run beside them."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._state, self.plan = engine, engine.stores, engine.plan
        self._new_columns: Sequence[str] = ()
        self._counts_all_users = False  # Its item stores have the other engines' users too.
        self._start_naming()

    @property
    def needs_census(self) -> bool:
        """Whether its item stores still lack the other engines' users."""
        return not self._counts_all_users

    def update_users(self, step: Step) -> tuple[PendingStep, SerializedTree]:
        """Also returns the change log for the other engines."""
        whole, without_lists, facts = [], [], []

        def keep(log: ChangeLog, unfilled: ItemFacts) -> None:
            whole.append(SharedLog.of(log, with_lists=True))
            without_lists.append(SharedLog.of(log, with_lists=False))
            facts.append(unfilled)

        applied = self._state.apply_step(step, keep)
        shared = SharedLog.concat(without_lists)
        sent = {"log": shared, "items": self._log_items.tell(shared.entries["item"], shared.profiles)}
        return PendingStep(applied, step.watermark, SharedLog.concat(whole), facts[0]), serialize(sent)

    def score_lists(self, pending: PendingStep, logs: Gathered) -> tuple[OwnScores, SerializedTree]:
        """Also returns the partial aggregates for the other engines."""
        state = self._state
        parts = [deserialize(SharedLog, each["log"]) if each else pending.log for each in logs]
        state.items.apply_log(interleaved(parts, self._log_items.hear_all(logs, "items")), pending.facts)
        scored = self.engine.score_step(UpdatedStep(pending.applied, pending.watermark, False, None)).sums
        summary = state.create_summary()._replace(watermark=pending.watermark), self.engine.scorer.create_summary()
        sums = SharedSums.of(scored.served, scored.settling, scored.outcomes)
        names = {"items": self._sum_items.tell(*sums.items), "groups": self._sum_groups.tell(*sums.groups)}
        sent = {"sums": sums, "counters": self._counters(*summary), **names}
        return OwnScores(scored, summary, sums), serialize(sent)

    def combine(self, own: OwnScores, sums: Gathered) -> ScoredStep:
        """Returns the step to aggregate, with the lists of all shards. Its scores are still this engine's alone."""
        parts = [deserialize(SharedSums, each["sums"]) if each else own.sums for each in sums]
        items, groups = self._sum_items.hear_all(sums, "items"), self._sum_groups.hear_all(sums, "groups")
        served, settling, outcomes = combined(parts, list(map(Numbers, items, groups, strict=False)))
        scored = own.scored._replace(served=served, settling=settling, outcomes=outcomes)
        return ScoredStep(scored, self._summed(*own.summary, sums))

    def census(self, is_needed: bool, pair_sample: float | None = None) -> SerializedTree:
        """Returns what this engine's users add to the item stores.

        Call it once after a restore. Unless it `is_needed` by some engine, it has only the counters for the reports.
        With a new `pair_sample`, it has the profiles, but not the counts of popularity.
        """
        state, share, census = self._state, pair_sample or self._state.pair_sample, None
        if is_needed:
            profiles = state.users.resample(share if self.plan.needs_pairs else 0)
            counts = None if pair_sample else state.items.export_counts(self._new_columns)
            census = Census.of(profiles, counts, self._counts_all_users, state.item_ids)
        counters = self._counters(state.create_summary(), self.engine.scorer.create_summary())
        tree: SerializedTree = serialize({"census": census, "counters": counters, "pair_sample": share})
        return tree

    def take_census(self, censuses: Gathered, pair_sample: float | None = None) -> None:
        """Adds the other engines' users to the item stores. With `pair_sample`, it counts all pairs again."""
        state, others = self._state, [deserialize(Census, each["census"]) for each in censuses if each]
        if pair_sample:
            self.engine.scorer.sampling_check.resample_pairs(state, pair_sample, profile_logs(others, state.item_ids))
            self.engine.aggregator.drift.reset_pair_metrics()
        elif self.needs_census:
            add_counts(state.items, others, state.item_ids)
            if self.plan.needs_pairs:
                state.items.add_pairs(profile_logs(others, state.item_ids))
        self._counts_all_users = True
        self.engine.summary = self._summed(state.create_summary(), self.engine.scorer.create_summary(), censuses)

    def repeat_change(self, labels: dict[str, str], metric: str | None, undo: bool) -> None:
        """Makes a change that another engine has told of."""
        self.engine.aggregator.drift.accept(labels, metric, undo=undo)

    def free_ids(self) -> None:
        def prepare_freeing(in_use: Array) -> None:
            self._log_items.prepare_freeing(in_use)
            self._sum_items.prepare_freeing(in_use)

        self.engine.free_unused_ids(prepare_freeing)

    def checkpoint_without_rows(self) -> EngineCheckpoint:
        """Returns the parts that a change of shards replaces. The rows, the item stores and the figures stay."""
        records = self._state.collect_records_without_rows(False)
        return self.engine.assemble_checkpoint(records, np.empty(0, np.int64), False, None)

    def restore(
        self, checkpoint: EngineCheckpoint, pair_sample: float | None = None, history_only: bool = False
    ) -> list[str]:
        """An engine that has been at work changes its shards instead, and keeps the rows of those that stay.

        Its checkpoint must come from `of_shards`, with its own `checkpoint_without_rows` as the first checkpoint.
        """
        if self._counts_all_users:
            self._change_shards(checkpoint)
        else:
            self._new_columns = self.engine.restore(checkpoint, pair_sample, history_only)
        return list(self._new_columns)

    def _change_shards(self, checkpoint: EngineCheckpoint) -> None:
        records, shifts = concat_shards(checkpoint.users), self.engine.scorer.sampling_check.shifts
        checkpoint = load_deferred(replace(checkpoint, users={}))
        self.engine.shards, self.engine.scorer = frozenset(checkpoint.shards), self.engine.create_scorer()
        self._new_columns = ()
        self.engine.scorer.restore(checkpoint.scorer, records)
        self.engine.scorer.sampling_check.shifts = shifts
        self._state.change_shards(self.engine.shards, checkpoint.stores, records, self.engine.scorer.open_lists)
        self._start_naming()

    def _start_naming(self) -> None:
        # The logs of later steps may overtake the sums, so each kind of message names its items by itself.
        self._log_items, self._sum_items = SharedIds(self._state.item_ids), SharedIds(self._state.item_ids)
        self._sum_groups = SharedIds(self.engine.item_groups.names)

    def _counters(self, state: StoresSummary, scorer: ScorerSummary) -> _Counters:
        return _Counters(
            state.match_counts, state.duplicate_list_count, scorer.open_lists, scorer.metric_errors,
            scorer.shown_records,
            scorer.dropped_shown_records, self.engine.scorer.sampling_check.shifts,
        )  # fmt: skip

    def _summed(
        self, state: StoresSummary, scorer: ScorerSummary, sent: Gathered
    ) -> tuple[StoresSummary, ScorerSummary]:
        """Adds the others' counters to the summaries. What one engine withholds, all of them do from now on."""
        others = [deserialize(_Counters, each["counters"]) for each in sent if each]
        sampling, everyone = self.engine.scorer.sampling_check, [self._counters(state, scorer), *others]
        for other in others:
            sampling.shifts = sampling.shifts | select_withheld_shifts(other.sampling_shifts) | sampling.withheld

        def total(name: str) -> Any:
            values = [getattr(each, name) for each in everyone]
            if isinstance(values[0], dict):
                return {key: sum(each.get(key, 0) for each in values) for key in values[0]}
            return None if values[0] is None else sum(filter(None, values))

        feedback = total("feedback") | {"total": state.match_counts["total"]}  # Every engine sees every interaction.
        own = {name: total(name) for name in ("open_lists", "metric_errors", "shown_records", "dropped_shown_records")}
        popularity = ensure_capacity(
            state.popularity, self._state.item_ids.code_limit
        )  # The others may have named new items.
        state = state._replace(
            match_counts=feedback, duplicate_list_count=total("repeated_lists"), popularity=popularity
        )
        return state, scorer._replace(**own)
