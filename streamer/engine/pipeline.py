"""The engine's first stage: applies a step to the join and the stores, and returns the facts about its lists.

The join opens the lists, the user store writes the change log, and each item store applies that log.

A late list is not applied in the past, since the stores only move forward. It is scored against the current state, with
its own user's later interactions temporarily undone (stores/users/rewind.py). Other users' interactions stay counted.
join/feedback.py describes when such a list settles.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, NamedColumns, RaggedArray, StringArray, compute_offsets
from streamer.columnar.hashing import compute_fingerprints
from streamer.columnar.serialization import SnapshotKey
from streamer.engine.checkpoint.user_records import UserRecords, Users, compact_indices
from streamer.engine.encoding import (
    BY_REQUEST,
    BY_USER,
    EncodedInteractions,
    EncodedLists,
    ListDetails,
    compute_keys,
    encode_interactions,
    encode_lists,
)
from streamer.engine.join.feedback import Feedback, FeedbackJoin, JoinCheckpoint, JoinView
from streamer.engine.join.open_lists import Erasure, OpenLists
from streamer.engine.join.recent_events import INTERACTION_DTYPE
from streamer.engine.memory.id_table import IdTable, IdTableCheckpoint
from streamer.engine.metrics.guard import FormulaGuard
from streamer.engine.metrics.listed_items import FactBatch
from streamer.engine.metrics.plan import MetricPlan
from streamer.engine.shards import ALL_SHARDS, is_in_shards
from streamer.engine.stores.changelog import LIST_ENTRY, ChangeLog, build_profile_logs
from streamer.engine.stores.items.catalogue import Catalogue
from streamer.engine.stores.items.content_distances import compute_content_facts
from streamer.engine.stores.items.declared_columns import DeclaredColumns
from streamer.engine.stores.items.pairs import ParallelMap
from streamer.engine.stores.items.popularity import FULL_HISTORY
from streamer.engine.stores.items.store import ItemFacts, ItemStores
from streamer.engine.stores.users.activity import fill_activity_label
from streamer.engine.stores.users.erasures import ErasureFilter, ErasuresCheckpoint
from streamer.engine.stores.users.journal import RowJournal
from streamer.engine.stores.users.last_lists import LastLists
from streamer.engine.stores.users.store import NO_LISTS, UserFacts, UserStep, UserStore
from streamer.model.events import (
    ERASURE,
    MAX_TIMESTAMP,
    MIN_TIMESTAMP,
    UNLIMITED,
    USER_ACTIVITY,
    InteractionBatch,
    RecommendationBatch,
    Step,
)
from streamer.model.metrics import MetricFailure
from streamer.model.report import StateSize
from streamer.settings import Settings

# Unused ids are freed once the id tables are this many times as large as what is known to be in use.
_ID_GROWTH_FACTOR = 1.5
_MIN_LIVE_ID_COUNT = 10_000


class ListFacts(NamedTuple):
    """What the stores knew about some lists when they were served."""

    lists: EncodedLists
    details: ListDetails
    columns: dict[str, Array]  # the stored columns of metrics/facts.py, and the declared ones
    profiles: RaggedArray[Array] | None  # the profile of each list's user, if something reads it
    failures: list[MetricFailure]

    def to_fact_batch(self) -> FactBatch:
        return FactBatch(
            self.lists.offsets, self.lists.items, self.details.margins, self.columns | {"time": self.lists.time}
        )


class AppliedStep(NamedTuple):
    interactions: EncodedInteractions
    extras: NamedColumns  # the optional columns of the interactions
    facts: ListFacts
    list_records: Array  # a copy of the join's record of each list
    erasures: list[Erasure]
    is_shadow: Array  # for each list
    feedback: Feedback | None  # for the oldest open lists, which settle in this step


class StoresSummary(NamedTuple):
    """What a report needs from the stores. Later steps do not change it."""

    watermark: int
    popularity: Array
    size: StateSize
    pair_sample: float
    history_start: int
    first_interaction_time: int
    match_counts: dict[str, int]  # by the names in MATCH_RESULTS
    duplicate_list_count: int


@dataclass(frozen=True)
class StoresCheckpoint:
    """The state of the stores, except for the per-user records, which are saved as `UserRecords`."""

    watermark: int
    item_ids: IdTableCheckpoint  # all items, because the other parts' checkpoints also refer to them by code
    item_columns: dict[str, Array]  # by the column's saved name, and then by item code
    join: JoinCheckpoint
    erasures: ErasuresCheckpoint
    first_interaction_time: Annotated[int, SnapshotKey("first_interaction")]
    history_start: int  # Earlier rows have expired, even if `history` is increased later.
    pair_sample: float


# Is called with each chunk of a step's change log, and with the facts that the item stores fill in from it.
type LogConsumer = Callable[[ChangeLog, ItemFacts], None]


class StorePipeline:
    def __init__(self, settings: Settings, plan: MetricPlan, address_space_bytes: int, shards: frozenset[int]) -> None:
        """Holds the users of `shards`. The stores reserve `address_space_bytes`, of which the pairs get half."""
        self._plan = plan
        self._shards = shards
        self._top_k = settings.top_k
        self._history_ms = settings.history or UNLIMITED
        self._activity_label_index = settings.labels.index(USER_ACTIVITY) if USER_ACTIVITY in settings.labels else None

        self._pair_space_bytes = address_space_bytes // 2 if plan.needs_pairs else 0
        join_space_bytes = address_space_bytes // 16
        user_space_bytes = address_space_bytes - self._pair_space_bytes - join_space_bytes
        recent_ms = settings.recent if plan.needs_recent else None
        self.item_ids = IdTable()
        self.catalogue = Catalogue()
        self.users = UserStore(self.item_ids, settings.history, recent_ms, settings.profile_size, user_space_bytes)
        self.items = ItemStores(plan, self.item_ids, self._pair_space_bytes)
        self.journal = RowJournal()
        self._join = FeedbackJoin(settings, bool(plan.settling.formulas), join_space_bytes)
        self._erasure_filter = ErasureFilter(settings.history)
        self._last_lists = LastLists(self._history_ms)
        self._user_columns = DeclaredColumns(plan.state_columns, per_user=True)

        self._history_start = MIN_TIMESTAMP
        self._first_interaction_time = MAX_TIMESTAMP
        self._id_count_after_freeing = _MIN_LIVE_ID_COUNT
        self.pair_sample = 0.0
        self.resample_pairs(settings.pair_sample)

    @property
    def watermark(self) -> int:
        return self.users.watermark

    @property
    def erasure_count(self) -> int:
        return self._erasure_filter.applied_count

    @property
    def has_ids_to_free(self) -> bool:
        """Whether `free_unused_ids` is due. It reads every id, so it is not worth calling at every step."""
        live_id_count = max(self._id_count_after_freeing, len(self.users) + self.items.popularity.known_item_count)
        return len(self.users.ids) + len(self.item_ids) > _ID_GROWTH_FACTOR * live_id_count

    def apply_step(self, step: Step, consume_log: LogConsumer | None = None) -> AppliedStep:
        """With `consume_log`, the caller must apply the change log to the item stores before it reads the facts."""
        previous_watermark = self.watermark
        step = self._erasure_filter.filter_step(step)

        # 1. Record the events in the join. It gets the interactions of all shards, because any of them may have the
        #    request id of a local list.
        interactions, source_rows = encode_interactions(step.interactions, self.users.ids, self.item_ids, self._shards)
        extras = step.interactions.extras[source_rows]
        delays_ms = extras.arrays.get("delay")
        lists, details = self._open_lists(step.lists, previous_watermark)
        join_view, erasures = self._join.add_events(interactions, delays_ms, lists, previous_watermark)
        self._update_first_interaction_time(interactions, delays_ms)

        # 2. Apply the events to the stores in time order, which yields each list's facts.
        attach_profiles = self._plan.needs_content and self.catalogue.has_content
        user_step = UserStep(interactions, lists, join_view, step.watermark, attach_profiles)
        facts = self._compute_facts(user_step, details, consume_log or self.items.apply_log, erasures, is_lookup=False)
        self.journal.add_interactions(interactions, self.users.row_count)

        # 3. Settle the lists that are due. Shadow pairing needs the new lists first.
        list_records = join_view.list_records.copy()
        is_shadow = self._add_shadow_candidates(lists, details.labels, list_records)
        settle_time = MAX_TIMESTAMP if step.is_final else step.watermark
        feedback = self._join.settle_lists(settle_time, step.watermark, self.item_ids.code_limit)
        return AppliedStep(interactions, extras, facts, list_records, erasures, is_shadow, feedback)

    def look_up_facts(self, batch: RecommendationBatch) -> ListFacts:
        """Returns the facts and profiles of lists as if they were served at the watermark, without the `top_k` limit.

        The lists are not recorded.
        """
        batch = replace(batch, time=np.full_like(batch.time, self.watermark))
        all_rows = np.arange(len(batch))
        lists, details = encode_lists(batch, compute_keys(batch), all_rows, self.users.ids, self.item_ids, top_k=None)
        no_interactions, _ = encode_interactions(InteractionBatch.empty(), self.users.ids, self.item_ids)
        join_view = JoinView.make_unjoined(np.zeros(0, INTERACTION_DTYPE), len(batch))
        user_step = UserStep(no_interactions, lists, join_view, self.watermark, attach_profiles=True)
        return self._compute_facts(user_step, details, self.items.apply_log, erasures=[], is_lookup=True)

    def resample_pairs(self, pair_sample: float, other_profiles: Iterable[ChangeLog] = ()) -> None:
        """Recounts the pairs over the fraction `pair_sample` of users. `other_profiles` are from the other shards."""
        if self._plan.needs_pairs:
            self.pair_sample = pair_sample
            self.items.clear_pairs()
            self.items.add_pairs(chain(build_profile_logs(self.users.resample(pair_sample)), other_profiles))

    def use_threads(self, parallel_map: ParallelMap) -> None:
        self.items.parallel_map = parallel_map
        # The thread count determines the layout of the pair store, which can change only while the store is empty.
        if self.watermark == MIN_TIMESTAMP:
            self.resample_pairs(self.pair_sample)

    def prefault_memory(self) -> None:
        """Touches the memory pages that the next steps will need. It may run concurrently with `apply_step`."""
        self.users.prefault()
        self._join.prefault_memory()
        if (pairs := self.items.pairs) is not None:
            pairs.prefault()

    def create_summary(self) -> StoresSummary:
        popularity = self.items.popularity
        pairs = self.items.pairs
        size = StateSize(
            popularity.user_count,
            popularity.known_item_count,
            self.users.row_count,
            0 if pairs is None else len(pairs),
            0 if pairs is None else pairs.nbytes,
            self.users.nbytes + self.item_ids.nbytes,
            self._join.nbytes + self._last_lists.nbytes,
            0 if pairs is None else pairs.used_address_space_bytes / self._pair_space_bytes,
        )
        return StoresSummary(
            watermark=self.watermark,
            popularity=popularity.copy_item_counts(self.item_ids.code_limit),
            size=size,
            pair_sample=self.pair_sample,
            history_start=self._history_start,
            first_interaction_time=self._first_interaction_time,
            match_counts=self._join.match_counts,
            duplicate_list_count=self._join.duplicate_count,
        )

    def free_unused_ids(self, is_item_in_use: Array) -> None:
        """Frees the ids that have no row, except for the items that are set in `is_item_in_use`."""
        self.users.free_ids()
        self._join.mark_items(is_item_in_use)
        self._last_lists.mark_items(is_item_in_use, self.watermark)
        has_rows = self.items.popularity.copy_item_counts(self.item_ids.code_limit)[:, FULL_HISTORY] > 0
        self.item_ids.retain_codes(is_item_in_use | has_rows)
        self._id_count_after_freeing = max(len(self.users.ids) + len(self.item_ids), _MIN_LIVE_ID_COUNT)

    def create_checkpoint(self) -> StoresCheckpoint:
        return StoresCheckpoint(
            watermark=self.watermark,
            item_ids=self.item_ids.create_checkpoint(np.flatnonzero(self.item_ids.strings.entry_by_code)),
            item_columns=self.items.columns.copy_values(self.item_ids.code_limit),
            join=self._join.create_checkpoint(),
            erasures=self._erasure_filter.create_checkpoint(),
            first_interaction_time=self._first_interaction_time,
            history_start=max(self._history_start, self.watermark - self._history_ms, MIN_TIMESTAMP),
            pair_sample=self.pair_sample,
        )

    def collect_user_records(self, is_incremental: bool) -> tuple[UserRecords, Array]:
        """Returns the per-user records: with `incremental`, only those that have changed since the previous call.

        Also returns the keys of the users who were erased since then, which only an incremental checkpoint needs.
        """
        changed_rows = self.journal.drain_rows()
        erased_user_keys = self._erasure_filter.drain_erased_keys()
        if is_incremental:
            rows = self.users.find_rows(*changed_rows)
            user_codes, user_indices = compact_indices(rows.user)
            rows = replace(rows, user=user_indices)
        else:
            rows = self.users.copy_rows()
            user_codes = np.arange(self.users.ids.code_limit)
            erased_user_keys = erased_user_keys[:0]
        users = Users(self.users.ids.get_ids(user_codes), NamedColumns(self._user_columns.copy_values(user_codes)))
        return replace(self.collect_records_without_rows(is_incremental), users=users, rows=rows), erased_user_keys

    def collect_records_without_rows(self, is_incremental: bool) -> UserRecords:
        return replace(
            UserRecords.empty(), last_lists=self._last_lists.create_checkpoint(self.watermark, is_incremental)
        )

    def restore(
        self, checkpoint: StoresCheckpoint, records: UserRecords, open_lists: Iterable[OpenLists], pair_sample: float
    ) -> list[str]:
        """Loads a checkpoint into empty stores. Returns the names of the declared columns that it lacks."""
        new_user_columns = self._load_checkpoint(checkpoint, records, open_lists, self.items.apply_log)
        self.resample_pairs(pair_sample)  # Counting the pairs once, at the end, skips those that have left a profile.
        new_item_columns = self.items.columns.restore(checkpoint.item_columns)
        return new_user_columns + new_item_columns if len(records.users) else new_item_columns

    def change_shards(
        self,
        shards: frozenset[int],
        checkpoint: StoresCheckpoint,
        records: UserRecords,
        open_lists: Iterable[OpenLists],
    ) -> None:
        """Restores a checkpoint as of the current watermark, which has rows only for the newly assigned shards.

        The item stores are unchanged, because they count the users of all shards.
        """

        def discard_log(log: ChangeLog, facts: ItemFacts) -> None:
            pass

        self._shards = shards
        self._apply_logs_without_lists(self.users.retain_shards(shards), discard_log)
        self._load_checkpoint(checkpoint, records, open_lists, discard_log)
        self.users.resample(self.pair_sample)

    def _open_lists(self, batch: RecommendationBatch, previous_watermark: int) -> tuple[EncodedLists, ListDetails]:
        """Opens and encodes the lists that belong to the local shards and are not duplicates, in time order."""
        keys = compute_keys(batch)
        if self._shards != ALL_SHARDS:
            local_rows = np.flatnonzero(is_in_shards(self._shards, keys[BY_USER], keys[BY_REQUEST]))
            batch = batch[local_rows]
            keys = keys.take(local_rows, axis=1)
        opened_rows = self._join.open_lists(batch, keys, previous_watermark)
        return encode_lists(batch, keys, opened_rows, self.users.ids, self.item_ids, self._top_k)

    def _update_first_interaction_time(self, interactions: EncodedInteractions, delays_ms: Array | None) -> None:
        """Uses arrival times, so that a producer with a wrong clock cannot set it."""
        if self._first_interaction_time == MAX_TIMESTAMP:
            arrival_times = interactions.time if delays_ms is None else interactions.time + delays_ms
            self._first_interaction_time = int(arrival_times[interactions.kind != ERASURE].min(initial=MAX_TIMESTAMP))

    def _add_shadow_candidates(self, lists: EncodedLists, labels: StringArray, list_records: Array) -> Array:
        """Makes `lists` available for shadow pairing. Returns a mask of those that are from a shadow model."""
        if not self._join.shadows:
            return np.zeros(len(list_records), bool)
        items = RaggedArray(lists.offsets, lists.items)
        return self._join.shadows.add_lists(lists.time, list_records["opened_at"], list_records["key"].T, labels, items)

    def _compute_facts(
        self, step: UserStep, details: ListDetails, consume_log: LogConsumer, erasures: list[Erasure], is_lookup: bool
    ) -> ListFacts:
        """Applies `step` to the stores. With `is_lookup`, its lists do not become their users' last lists."""
        lists = step.lists
        previous_watermark = self.watermark
        returns_profiles = step.attach_profiles
        guard = FormulaGuard()

        user_facts = UserFacts.allocate_columns(lists)
        logs = self.users.apply_step(
            step._replace(attach_profiles=returns_profiles or self._plan.needs_pairs), user_facts
        )
        item_facts = self.items.allocate_facts(lists, guard)
        columns, profile_items = self._apply_logs(logs, item_facts, consume_log, collect_profiles=returns_profiles)
        profiles = RaggedArray(compute_offsets(user_facts.profile_size), profile_items) if returns_profiles else None

        columns |= user_facts._asdict()
        state_age_ms = lists.time - self._first_interaction_time
        columns["state_age"] = np.where(state_age_ms > 0, state_age_ms, np.nan)
        if self._activity_label_index is not None:
            labels = fill_activity_label(details.labels, self._activity_label_index, user_facts.seen_items)
            details = details._replace(labels=labels)
        if self._plan.needs_last_lists:
            segment_keys = compute_fingerprints(details.labels)
            columns["repeated"] = self._last_lists.apply_lists(
                lists, segment_keys, erasures, previous_watermark, self.item_ids.code_limit, not is_lookup
            )
        if self._plan.needs_content:
            columns |= compute_content_facts(self.catalogue, self.item_ids, lists, profiles)._asdict()
        return ListFacts(lists, details, columns, profiles, guard.failures)

    def _apply_logs(
        self, logs: Iterable[ChangeLog], facts: ItemFacts, consume_log: LogConsumer, collect_profiles: bool
    ) -> tuple[dict[str, Array], Array]:
        """Passes each chunk to `consume_log` and to the declared user columns.

        Returns the fact columns that these have filled in, and with `collect_profiles` the concatenated profiles.
        """
        declared_facts = self._user_columns.allocate_facts(facts.lists)
        profiles = [np.empty(0, np.int32)]
        for log in logs:
            consume_log(log, facts)
            self._user_columns.apply_log(log, facts.lists, declared_facts, self.users.ids.code_limit, facts.guard)
            if collect_profiles:
                profile_lengths = np.diff(log.entries["profile_end"], prepend=0)
                profiles.append(log.profiles[np.repeat(log.entries["kind"] == LIST_ENTRY, profile_lengths)])
        return self.items.get_fact_columns(facts) | self._user_columns.get_columns_by_name(
            declared_facts
        ), np.concatenate(profiles)

    def _apply_logs_without_lists(self, logs: Iterable[ChangeLog], consume_log: LogConsumer) -> None:
        self._apply_logs(logs, self.items.allocate_facts(NO_LISTS, FormulaGuard()), consume_log, collect_profiles=False)

    def _load_checkpoint(
        self,
        checkpoint: StoresCheckpoint,
        records: UserRecords,
        open_lists: Iterable[OpenLists],
        consume_log: LogConsumer,
    ) -> list[str]:
        """Adds the saved rows, and replaces all other records. Returns the user columns that `records` lacks."""
        self.item_ids.load_ids(checkpoint.item_ids.ids, checkpoint.item_ids.codes)
        self._join.restore(checkpoint.join, open_lists)
        self._erasure_filter.restore(checkpoint.erasures)
        if self._plan.needs_last_lists:
            self._last_lists.restore(records.last_lists)
        self._history_start = checkpoint.history_start
        self._first_interaction_time = checkpoint.first_interaction_time
        needs_time_order = any(column.combine == "last" for column in self._plan.state_columns)
        user_codes = self.users.ids.intern_ids(records.users.id)
        logs = self.users.restore(checkpoint.watermark, records.rows, user_codes, needs_time_order)
        self._apply_logs_without_lists(logs, consume_log)
        return self._user_columns.restore(records.users.columns.arrays, user_codes)
