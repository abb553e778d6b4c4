"""Credits each outcome, such as a purchase, to the latest list that showed its item to its user.

No lists are retained. An *impression* is one item shown to one user, and a hash table has one small record for each
(user, item) with an impression. Impressions and outcomes are first buffered for `feedback_grace`, so that a slightly
late list is still applied before its outcomes.

Invariants:

- Each chunk of pending events is sorted by time, and is not empty.
- At equal timestamps, impressions are applied before outcomes. Of two impressions, the greater labels win.
- For each outcome, a record has the item's kind (one of OUTCOME_KINDS) as of the first impression of the current run.
  A run ends where two impressions are further apart than that outcome's window.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self

import numpy as np

from streamer.columnar.columns import Array, Columns, NamedColumns, Record, StringArray
from streamer.columnar.jit import inline_helper, kernel
from streamer.columnar.serialization import Chunks, SnapshotKey
from streamer.engine.encoding import BY_USER, EncodedInteractions
from streamer.engine.join.open_lists import Erasure, OpenLists
from streamer.engine.memory.id_table import IdStrings, IdTable, is_id_greater
from streamer.engine.memory.user_table import (
    PREFETCH_DISTANCE,
    UserTable,
    convert_columns_to_records,
    convert_records_to_columns,
    find_slot,
    make_slot_dtype,
    prefetch_slot,
)
from streamer.engine.metrics.listed_items import Items
from streamer.engine.metrics.outcomes import DISCOVERY, FAMILIAR, OUTCOME_KINDS, POPULAR
from streamer.model.events import MAX_LATENESS_MS, MAX_TIMESTAMP, MIN_TIMESTAMP, OUTCOME_PREFIX, UNLIMITED
from streamer.settings import Settings
from streamer.settings.values import SECOND_MS

# `key` is the item code, and `time` is that of the latest impression. The field names are keys in snapshots.
_IMPRESSION_DTYPE = make_slot_dtype(
    "i4",
    ("labels", "i4"),  # the code of the labels of the latest impression's list
    ("shown_for", "u4"),  # the seconds from the first impression of the longest run to the latest
    ("kinds", "u2"),  # _KIND_BITS for each outcome, because each has its own window
)
_KIND_COUNT = len(OUTCOME_KINDS)
_KIND_BITS = 2
_KIND_MASK = 2**_KIND_BITS - 1
_NOT_CREDITED = -1
# The rows of the kernel's result matrix.
_RESULT_KIND, _RESULT_SERVED_AT, _RESULT_LABELS = range(3)
# A table that exceeds `max_shown_records` is cut to this fraction of it.
_RETAINED_FRACTION = 0.75


@dataclass(frozen=True, eq=False)
class PendingEvents(Columns):
    """Impressions and outcomes that are buffered until `feedback_grace` has passed."""

    time: Array
    user_key: Annotated[Array, SnapshotKey("user")]
    item: Array
    labels: Array  # int32: the code of an impression's labels; 0 for an outcome
    action: Array  # uint8: an impression's kind, or _KIND_COUNT plus an outcome's index
    value: Array

    @classmethod
    def make_empty(cls) -> Self:
        dtypes = np.int64, np.int64, np.int32, np.int32, np.uint8, np.float64
        return cls(*(np.empty(0, dtype) for dtype in dtypes))


class CreditedOutcomes(NamedTuple):
    """The outcomes that were credited to a list, sorted by time."""

    time: Array
    served_at: Array  # the list's timestamp
    user_key: Array
    labels: StringArray  # the list's labels
    outcome_index: Array
    kind: Array
    value: Array


@dataclass(frozen=True)
class OutcomesCheckpoint:
    outcome_names: Annotated[list[str], SnapshotKey("names")]
    labels: StringArray  # indexed by code
    pending_events: Annotated[Chunks[PendingEvents], SnapshotKey("waiting")]
    dropped_record_count: Annotated[int, SnapshotKey("dropped")]
    expiry_cutoff: Annotated[int, SnapshotKey("horizon")]  # Earlier impression records have expired.


class OutcomeJoin:
    def __init__(self, settings: Settings) -> None:
        self.dropped_record_count = 0  # the unexpired records that were evicted because of `max_shown_records`
        self._outcome_names = list(settings.outcomes)
        self._windows_ms = np.array([outcome.window for outcome in settings.outcomes.values()], np.int64)
        self._grace_ms = settings.feedback_grace
        self._max_record_count = settings.max_shown_records
        self._expiry_cutoff = MIN_TIMESTAMP
        self._table = UserTable(_IMPRESSION_DTYPE)
        self._labels = IdTable()
        self._pending_chunks: list[PendingEvents] = []

    @property
    def record_count(self) -> int:
        return self._table.used_slot_count

    @property
    def nbytes(self) -> int:
        return self._table.slots.nbytes

    def add_impressions(self, lists: OpenLists, items: Items, is_shown: Array) -> None:
        """Buffers an impression for each item of the lists that have a user and are set in `is_shown`."""
        rows = np.flatnonzero(items.repeat(is_shown & (lists.user_key != 0)))
        kinds = np.where(items.seen, FAMILIAR, np.where(items.long_tail, DISCOVERY, POPULAR)).astype(np.uint8)
        impressions = PendingEvents(
            time=items.repeat(lists.time)[rows],
            user_key=items.repeat(lists.user_key)[rows],
            item=items.batch.items[rows],
            labels=items.repeat(self._labels.intern_ids(lists.labels))[rows],
            action=kinds[rows],
            value=np.zeros(len(rows)),
        )
        self._buffer_events(impressions)

    def add_outcomes(self, interactions: EncodedInteractions, extras: NamedColumns) -> None:
        """Buffers the interactions that have a user and are set in an outcome's mask in `extras`."""
        user_keys = interactions.keys[BY_USER]
        for outcome_index, name in enumerate(self._outcome_names):
            rows = np.flatnonzero(extras.arrays.get(OUTCOME_PREFIX + name, False) & (user_keys != 0))
            if len(rows):
                outcomes = PendingEvents(
                    time=interactions.time[rows],
                    user_key=user_keys[rows],
                    item=interactions.item[rows],
                    labels=np.zeros(len(rows), np.int32),
                    action=np.full(len(rows), _KIND_COUNT + outcome_index, np.uint8),
                    value=extras.arrays["value"][rows],
                )
                self._buffer_events(outcomes)

    def credit_outcomes(self, erasures: Sequence[Erasure], watermark: int, is_final: bool) -> CreditedOutcomes:
        """Applies the events whose grace period has ended. An erased user's events are applied at once."""
        events = self._pop_due_events(MAX_TIMESTAMP if is_final else watermark - self._grace_ms, erasures)
        events = events[np.lexsort([events.action >= _KIND_COUNT, events.time])]
        results = self._update_table(events, erasures)
        retention_ms = self._grace_ms + int(self._windows_ms.max()) + MAX_LATENESS_MS
        self._expiry_cutoff = max(self._expiry_cutoff, watermark - retention_ms)

        is_credited = results[_RESULT_KIND] != _NOT_CREDITED
        outcomes = events[is_credited]
        results = results[:, is_credited]
        return CreditedOutcomes(
            time=outcomes.time,
            served_at=results[_RESULT_SERVED_AT],
            user_key=outcomes.user_key,
            labels=self._labels.get_ids(results[_RESULT_LABELS]),
            outcome_index=outcomes.action - _KIND_COUNT,
            kind=results[_RESULT_KIND],
            value=outcomes.value,
        )

    def mark_items(self, is_in_use: Array) -> None:
        """Also removes the expired records, and frees the label codes that are no longer in use."""
        self._rebuild_table(0)
        slots = self._table.slots
        pending = PendingEvents.concat([PendingEvents.make_empty(), *self._pending_chunks])
        is_in_use[slots["key"]] = True
        is_in_use[pending.item] = True
        self._labels.retain_codes(np.bincount(np.append(slots["labels"], pending.labels)) > 0)

    def create_checkpoint(self, is_incremental: bool) -> tuple[OutcomesCheckpoint, NamedColumns]:
        """Also returns the impression records, whose `labels` column indexes the checkpoint's `labels`."""
        labels = self._labels.get_ids(np.arange(self._labels.code_limit))
        pending = Chunks([PendingEvents.make_empty(), *self._pending_chunks])
        impressions = NamedColumns(
            convert_records_to_columns(self._table.create_checkpoint(self._expiry_cutoff, is_incremental))
        )
        return OutcomesCheckpoint(
            self._outcome_names, labels, pending, self.dropped_record_count, self._expiry_cutoff
        ), impressions

    def restore(
        self, checkpoint: OutcomesCheckpoint, impressions: NamedColumns, impression_labels: StringArray
    ) -> None:
        """Matches outcomes by name. A new outcome takes the items' kinds from the first saved outcome."""
        records = convert_columns_to_records(impressions.arrays, _IMPRESSION_DTYPE)
        records["labels"] = self._labels.intern_ids(impression_labels)[records["labels"]]
        (pending,) = checkpoint.pending_events
        pending = replace(pending, labels=self._labels.intern_ids(checkpoint.labels)[pending.labels])

        saved_kinds = records["kinds"].copy()
        records["kinds"] = 0
        # Maps each saved action to the current one, or to -1 if its outcome was removed.
        action_map = np.append(np.arange(_KIND_COUNT), np.full(len(checkpoint.outcome_names), -1))
        for index, name in enumerate(self._outcome_names):
            saved_index = checkpoint.outcome_names.index(name) if name in checkpoint.outcome_names else 0
            records["kinds"] |= (saved_kinds >> _KIND_BITS * saved_index & _KIND_MASK) << _KIND_BITS * index
            if name in checkpoint.outcome_names:
                action_map[_KIND_COUNT + saved_index] = _KIND_COUNT + index
        actions = action_map[pending.action]

        self._buffer_events(replace(pending, action=actions.astype(np.uint8))[actions >= 0])
        self._table.rebuild(records, 0)
        self.dropped_record_count = checkpoint.dropped_record_count
        self._expiry_cutoff = checkpoint.expiry_cutoff

    def _buffer_events(self, events: PendingEvents) -> None:
        if len(events):
            is_sorted = (np.diff(events.time) >= 0).all()
            self._pending_chunks.append(events if is_sorted else events[np.argsort(events.time, kind="stable")])

    def _pop_due_events(self, cutoff: int, erasures: Sequence[Erasure]) -> PendingEvents:
        """Removes and returns the events before `cutoff`, and those that `erasures` cover, so that no key remains."""
        due_chunks = [PendingEvents.make_empty()]
        remaining_chunks = []
        for events in self._pending_chunks:
            if events.time[0] < cutoff:
                due_count = int(events.time.searchsorted(cutoff))
                due_chunks.append(events[:due_count])
                events = events[due_count:]
            if erasures and (is_erased := _find_erased_events(events, erasures)).any():
                due_chunks.append(events[is_erased])
                events = events[~is_erased]
            if len(events):
                remaining_chunks.append(events)
        self._pending_chunks = remaining_chunks
        return PendingEvents.concat(due_chunks)

    def _update_table(self, events: PendingEvents, erasures: Sequence[Erasure]) -> Array:
        """Applies `erasures` and `events` to the table. Returns the result matrix of `_apply_events`."""
        table = self._table
        if not table.has_capacity(len(events)) or table.used_slot_count > self._max_record_count:
            self._rebuild_table(len(events))
        for erasure in erasures:
            table.erase_user(erasure.user_key, erasure.max_time)
        erasure_times = table.find_erasure_times(events.user_key, events.time)
        results = np.empty((3, len(events)), np.int64)
        columns = events.time, events.user_key, events.item, events.labels, events.action
        table.used_slot_count += _apply_events(
            table.slots, *columns, erasure_times, self._windows_ms, self._labels.strings, results
        )
        table.mark_dirty(events.time[events.action < _KIND_COUNT])
        return results

    def _rebuild_table(self, spare_capacity: int) -> None:
        """Removes the expired records. If the table exceeds `max_shown_records`, it also evicts the oldest ones."""
        records = self._table.copy_records(self._expiry_cutoff)
        retained_count = int(_RETAINED_FRACTION * self._max_record_count)
        if len(records) > retained_count and self.record_count > self._max_record_count:
            self.dropped_record_count += len(records) - retained_count
            records = records[np.argpartition(-records["time"], retained_count)[:retained_count]]
            if retained_count:
                self._expiry_cutoff = int(records["time"].min())
        self._table.rebuild(records, spare_capacity)


def _find_erased_events(events: PendingEvents, erasures: Sequence[Erasure]) -> Array:
    """Returns a mask of the events that one of `erasures` covers."""
    is_erased = np.zeros(len(events), bool)
    rows = np.flatnonzero(np.isin(events.user_key, [erasure.user_key for erasure in erasures]))
    if len(rows):
        for erasure in erasures:
            is_erased[rows] |= (events.user_key[rows] == erasure.user_key) & (events.time[rows] <= erasure.max_time)
    return is_erased


@kernel
def _apply_events(
    slots: Array, times: Array, user_keys: Array, items: Array, labels: Array, actions: Array, erasure_times: Array,
    windows_ms: Array, label_strings: IdStrings, results: Array,
) -> int:  # fmt: skip
    """Records each impression and looks up each outcome. Returns the number of new records.

    `results` gets a column for each event. Its kind is _NOT_CREDITED unless the event is a credited outcome.
    """
    added_count = 0
    for row in range(len(times)):
        if row + PREFETCH_DISTANCE < len(times):
            prefetch_slot(slots, user_keys[row + PREFETCH_DISTANCE], items[row + PREFETCH_DISTANCE])
        slot = slots[find_slot(slots, user_keys[row], items[row])]
        has_record = slot["user"] != 0 and slot["time"] > erasure_times[row]
        age_ms = times[row] - slot["time"] if has_record else UNLIMITED
        results[_RESULT_KIND, row] = _NOT_CREDITED
        if actions[row] >= _KIND_COUNT:
            outcome_index = actions[row] - _KIND_COUNT
            # The age is negative if the item was shown again before a late outcome arrived. The latest list then gets
            # the credit, provided that the outcome is not before the run's first impression.
            if -SECOND_MS * np.int64(slot["shown_for"]) <= age_ms <= windows_ms[outcome_index]:
                results[_RESULT_KIND, row] = slot["kinds"] >> _KIND_BITS * outcome_index & _KIND_MASK
                results[_RESULT_SERVED_AT, row] = min(slot["time"], times[row])
                results[_RESULT_LABELS, row] = slot["labels"]
        elif age_ms > 0 or (age_ms == 0 and is_id_greater(label_strings, labels[row], slot["labels"])):
            added_count += slot["user"] == 0
            _update_runs(slot, age_ms, actions[row], windows_ms)
            slot["user"] = user_keys[row]
            slot["key"] = items[row]
            slot["time"] = times[row]
            slot["labels"] = labels[row]
    return added_count


@inline_helper
def _update_runs(slot: Record, age_ms: int, kind: int, windows_ms: Array) -> None:
    """Updates `kinds` and `shown_for` for an impression that comes `age_ms` after the previous one."""
    continues_run = False
    for outcome_index in range(len(windows_ms)):
        continues_run |= age_ms <= windows_ms[outcome_index]
        if age_ms > windows_ms[outcome_index]:
            shift = _KIND_BITS * outcome_index
            slot["kinds"] = slot["kinds"] & ~(_KIND_MASK << shift) | kind << shift
    age_seconds = (age_ms + SECOND_MS - 1) // SECOND_MS
    slot["shown_for"] = min(slot["shown_for"] + age_seconds, 2**32 - 1) if continues_run else 0
