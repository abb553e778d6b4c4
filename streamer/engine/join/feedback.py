"""Joins lists with the interactions that credit them, and drops duplicate lists.

The life cycle of a list:

1. It *opens* in the step that delivers it. `opened_at` is its timestamp. For a *late* list, whose timestamp is before
   the previous step's watermark, `opened_at` is that watermark.
2. It *settles* once the watermark has passed `opened_at` + `feedback_window` + `feedback_grace`. Only then are its
   credits looked up (credits.py), so it does not matter whether the list or its interactions arrived first.
3. Its record is retained until it is MAX_LATENESS_MS old, to detect duplicates.

So a late list stays open as long as any other, but its feedback window still starts at its own timestamp. The log of
interactions reaches back far enough for a list that is MAX_LATENESS_MS late.

Invariants:

- `opened_at` never decreases along the log of lists, so lists settle in the order in which they opened.
- The open lists are the last records of that log. The scorer's `OpenListQueue` has the same lists in the same order.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, Columns, NamedColumns, RaggedArray
from streamer.columnar.hashing import compute_fingerprints, hash_integers
from streamer.columnar.serialization import Chunks, SnapshotKey
from streamer.engine.encoding import BY_USER, EncodedInteractions, EncodedLists
from streamer.engine.join import recent_events
from streamer.engine.join.credits import compute_credits
from streamer.engine.join.match_counts import MATCH_RESULTS, count_matches, create_request_table
from streamer.engine.join.open_lists import Erasure, OpenLists, pop_rows
from streamer.engine.join.shadows import PairableLists, ShadowMatcher
from streamer.engine.memory.chained_log import ChainedLog, Chains, make_pseudonym
from streamer.engine.metrics.facts import CREDITED_ITEM_COUNT_COLUMN
from streamer.model.events import ERASURE, MAX_LATENESS_MS, RecommendationBatch
from streamer.settings import Settings

_NO_DELAYS = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Feedback(Columns):
    """The join's result, with one row for each list that settles."""

    is_unpaired: Array  # whether it is a shadow list that has no partner
    per_list: NamedColumns  # columns that metrics/facts.py declares
    per_item: RaggedArray[NamedColumns]


class JoinView(NamedTuple):
    """The part of the join that the user store reads, to undo the interactions that happened after a list."""

    interactions: Chains
    start_index: int  # the index of the record of the step's first interaction
    list_records: Array  # the step's records of LIST_DTYPE
    first_skewed_indices: Array  # for each list: the result of `find_skewed_interactions`

    @classmethod
    def make_unjoined(cls, interactions: Array, list_count: int) -> JoinView:
        """Returns a view for events that are not joined, so that nothing is undone."""
        chains = Chains(interactions, np.zeros((2, 1), np.int32), 1)
        return cls(chains, 0, np.zeros(list_count, recent_events.LIST_DTYPE), np.zeros(list_count, np.int64))


@dataclass(frozen=True)
class JoinCheckpoint:
    """Items are codes in `StoresCheckpoint.item_ids`. The open lists are in the scorer's checkpoint."""

    interactions: dict[str, Array]
    settled_lists: dict[str, Array]
    shadow_partners: Chunks[PairableLists]
    match_counts: Annotated[dict[str, int], SnapshotKey("outcomes")]
    duplicate_count: Annotated[int, SnapshotKey("repeats")]


class FeedbackJoin:
    """For each step, call `open_lists`, `add_events` and `settle_lists`, in that order."""

    def __init__(self, settings: Settings, needs_credits: bool, address_space_bytes: int) -> None:
        self.duplicate_count = 0  # the lists that were dropped as duplicates
        self.shadows = ShadowMatcher(settings) if settings.shadow_models else None
        self._window_ms = settings.feedback_window
        self._settle_delay_ms = settings.settle_delay_ms
        self._needs_credits = needs_credits
        self._address_space_bytes = address_space_bytes
        self._interactions, self._lists = self._create_logs()
        self._open_count = 0
        self._open_items: deque[RaggedArray[Array]] = deque()  # the item codes of the open lists
        self._request_table = create_request_table()
        self._match_counts = np.zeros(len(MATCH_RESULTS), np.int64)

    @property
    def match_counts(self) -> dict[str, int]:
        """The number of relevant interactions with a request id, for each of MATCH_RESULTS."""
        return dict(zip(MATCH_RESULTS, self._match_counts.tolist(), strict=True))

    @property
    def nbytes(self) -> int:
        return self._interactions.records.nbytes + self._lists.records.nbytes

    def open_lists(self, lists: RecommendationBatch, keys: Array, previous_watermark: int) -> Array:
        """Opens the step's lists, except duplicates. Returns the rows of `lists` that it opened, in time order."""
        order = np.argsort(lists.time, kind="stable")
        signatures = recent_events.compute_signatures(lists)
        log = self._lists
        log.reserve_records(len(lists))
        opened_count = recent_events.append_new_lists(
            log.chains, log.end_index, order, lists.time, keys, signatures, previous_watermark
        )
        log.end_index += opened_count
        self._open_count += opened_count
        self.duplicate_count += len(lists) - opened_count
        return order[:opened_count]

    def add_events(
        self, interactions: EncodedInteractions, delays_ms: Array | None, lists: EncodedLists, previous_watermark: int
    ) -> tuple[JoinView, list[Erasure]]:
        """Records the step's interactions and the items of the `lists` that it opened, and applies its erasures."""
        log = self._interactions
        interaction_count = len(interactions.time)
        list_count = len(lists.time)
        log.reserve_records(interaction_count)
        recent_events.append_interactions(
            log.chains, log.end_index, interactions, _NO_DELAYS if delays_ms is None else delays_ms, previous_watermark
        )
        log.end_index += interaction_count
        if list_count:
            self._open_items.append(RaggedArray(lists.offsets, lists.items))
        erasures = self._apply_erasures(interactions, previous_watermark)

        # An erasure may move the records, so their indices are only known now.
        start_index = log.end_index - interaction_count
        list_records = self._lists.records[len(self._lists) - list_count :]
        first_skewed_indices = np.empty(list_count, int)
        recent_events.find_skewed_interactions(log.chains, list_records, first_skewed_indices)
        if self._needs_credits:
            self._count_matches(list_records, log.chains.records[start_index : log.end_index])
        return JoinView(log.chains, start_index, list_records, first_skewed_indices), erasures

    def settle_lists(self, settle_time: int, watermark: int, item_code_limit: int) -> Feedback | None:
        """Settles the lists that are due before `settle_time`, and evicts the records that expire at `watermark`.

        Returns the feedback of those lists, or None if no list is due.
        """
        records = self._lists.records
        open_records = records[len(records) - self._open_count :]
        due_count = _count_opened_before(open_records, settle_time - self._settle_delay_ms)
        feedback = self._compute_feedback(open_records[:due_count], item_code_limit) if due_count else None
        self._open_count -= due_count
        self._evict_expired_records(watermark)
        return feedback

    def prefault_memory(self) -> None:
        self._interactions.prefault()
        self._lists.prefault()

    def mark_items(self, is_in_use: Array) -> None:
        is_in_use[self._interactions.records["item"]] = True
        if self.shadows:
            self.shadows.mark_items(is_in_use)

    def create_checkpoint(self) -> JoinCheckpoint:
        interactions = self._interactions.create_checkpoint(len(self._interactions))
        settled_lists = self._lists.create_checkpoint(len(self._lists) - self._open_count)
        shadow_partners = self.shadows.create_checkpoint() if self.shadows else Chunks([PairableLists.make_empty()])
        return JoinCheckpoint(interactions, settled_lists, shadow_partners, self.match_counts, self.duplicate_count)

    def restore(self, checkpoint: JoinCheckpoint, open_lists: Iterable[OpenLists]) -> None:
        """Replaces the state. `open_lists` are those that the scorer has restored."""
        self.duplicate_count = checkpoint.duplicate_count
        self._match_counts[:] = [checkpoint.match_counts[result] for result in MATCH_RESULTS]
        self._interactions, self._lists = self._create_logs()
        self._interactions.extend(checkpoint.interactions)
        self._lists.extend(checkpoint.settled_lists)
        self._open_count = 0
        self._open_items.clear()
        if self.shadows:
            self.shadows.restore(checkpoint.shadow_partners)
        for lists in filter(len, open_lists):
            self._reopen_lists(lists)

    def _reopen_lists(self, lists: OpenLists) -> None:
        keys = np.stack([lists.user_key, compute_fingerprints(lists.request)], axis=1)
        items = RaggedArray(lists.items.offsets, lists.items.values.item)
        self._lists.extend(
            {"time": lists.time, "key": keys, "opened_at": lists.opened_at, "signature": lists.signature}
        )
        self._open_items.append(items)
        self._open_count += len(lists)
        if self.shadows:
            self.shadows.add_lists(lists.time, lists.opened_at, keys.T, lists.labels, items)

    def _create_logs(self) -> tuple[ChainedLog, ChainedLog]:
        log_bytes = self._address_space_bytes // 2
        return ChainedLog(recent_events.INTERACTION_DTYPE, log_bytes), ChainedLog(recent_events.LIST_DTYPE, log_bytes)

    def _count_matches(self, list_records: Array, interaction_records: Array) -> None:
        is_matched = np.empty(len(interaction_records), bool)
        recent_events.match_open_lists(
            self._lists.chains, interaction_records, self._window_ms, self._settle_delay_ms, is_matched
        )
        count_matches(self._request_table, list_records, interaction_records, is_matched, self._match_counts)

    def _compute_feedback(self, records: Array, item_code_limit: int) -> Feedback:
        """`records` are those of the oldest open lists, whose items this removes from `_open_items`."""
        items = RaggedArray.concat(pop_rows(self._open_items, len(records)))
        is_unpaired = np.zeros(len(records), bool)
        per_list = {}
        per_item = {}
        if self.shadows:
            records, is_unpaired, per_item["was_shown"] = self.shadows.pair_lists(records)
        if self._needs_credits:
            credits = compute_credits(records, items, self._interactions, self._window_ms, item_code_limit)
            per_item["relevant"] = credits.is_relevant
            per_list[CREDITED_ITEM_COUNT_COLUMN] = credits.credited_item_count
        return Feedback(is_unpaired, NamedColumns(per_list), RaggedArray(items.offsets, NamedColumns(per_item)))

    def _evict_expired_records(self, watermark: int) -> None:
        """Retains what a list that is MAX_LATENESS_MS late needs: the lists it may duplicate, and its interactions."""
        cutoff = watermark - MAX_LATENESS_MS
        settled_count = len(self._lists) - self._open_count
        self._lists.evict_oldest(min(_count_opened_before(self._lists.records, cutoff), settled_count))
        self._interactions.evict_oldest(
            recent_events.count_expired(self._interactions.records, cutoff - self._settle_delay_ms)
        )

    def _apply_erasures(self, interactions: EncodedInteractions, previous_watermark: int) -> list[Erasure]:
        """Replaces each erased user's key with a pseudonym in both logs, so that their lists keep their credits."""
        rows = np.flatnonzero(interactions.kind == ERASURE)
        user_keys = interactions.keys[BY_USER, rows]
        erasures = []
        for user_key, user_hash, time in zip(
            user_keys.tolist(), hash_integers(user_keys).tolist(), interactions.time[rows].tolist(), strict=True
        ):
            max_time = max(time, previous_watermark - 1)  # A late erasure also covers what was applied before it.
            erasure = Erasure(user_key, max_time, make_pseudonym(user_hash, max_time))
            erasures.append(erasure)
            for log in (self._interactions, self._lists):
                log.unshare_records()
                recent_events.pseudonymize_user(log.chains, *erasure)
        if self.shadows:
            self.shadows.apply_erasures(erasures)
        return erasures


def _count_opened_before(list_records: Array, timestamp: int) -> int:
    """Uses `bisect`, because `np.searchsorted` would first copy the strided column."""
    return bisect_left(list_records["opened_at"], timestamp)
