"""Pairs each list of a shadow model with its *partner*, the list that the user was actually shown.

The partner is the nearest shown list within MAX_SHADOW_OFFSET_MS that has the same user, and the same labels apart from
`model` and `user_activity`. A shadow list is then credited as if it had its partner's timestamp and request id.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, NamedTuple, Self

import numpy as np

from streamer.columnar.columns import Array, Columns, RaggedArray, StringArray
from streamer.columnar.hashing import compute_fingerprints, encode_dictionary
from streamer.columnar.serialization import Chunks, SnapshotKey
from streamer.engine.encoding import BY_REQUEST, BY_USER
from streamer.engine.join.open_lists import Erasure, pop_rows
from streamer.errors import SettingsError
from streamer.model.events import LABEL_SEPARATOR, MAX_TIMESTAMP, UNLIMITED, USER_ACTIVITY
from streamer.settings import Settings
from streamer.settings.launch import MAX_SHADOW_OFFSET_MS

_NO_PARTNER = -1


@dataclass(frozen=True, eq=False)
class PairableLists(Columns):
    """Shadow lists and shown lists, with the columns that pairing reads."""

    time: Array
    opened_at: Array
    user_key: Annotated[Array, SnapshotKey("user")]
    request_key: Annotated[Array, SnapshotKey("request")]
    label_key: Annotated[
        Array, SnapshotKey("labels")
    ]  # the fingerprint of the labels that a shadow list must share with its partner
    is_shadow: Array
    items: RaggedArray[Array]

    @classmethod
    def make_empty(cls) -> Self:
        no_integers = np.empty(0, np.int64)
        no_items = RaggedArray(np.zeros(1, np.int64), np.empty(0, np.int32))
        return cls(no_integers, no_integers, no_integers, no_integers, no_integers, np.empty(0, bool), no_items)

    @property
    def pairing_key(self) -> Array:
        """The user's key. Lists without a user are paired by their request id."""
        return np.where(self.user_key != 0, self.user_key, ~self.request_key)


class Pairing(NamedTuple):
    records: Array  # a copy of the join's records, in which a shadow list has its partner's timestamp and request key
    is_unpaired: Array  # for each list
    was_shown: Array  # for each item: 1 if the partner has it too, 0 if not, and NaN if there is no partner


class ShadowMatcher:
    def __init__(self, settings: Settings) -> None:
        if "model" not in settings.labels:
            raise SettingsError("shadow_models is set, so the labels setting must include model")
        self._shadow_models = set(settings.shadow_models)
        self._model_label_index = settings.labels.index("model")
        self._shared_label_indices = [
            index for index, name in enumerate(settings.labels) if name not in ("model", USER_ACTIVITY)
        ]
        self._settle_delay_ms = settings.settle_delay_ms
        # Each chunk is sorted by time. Settled lists are retained, because a late shadow list may be paired with one.
        self._open_chunks: deque[PairableLists] = deque()
        self._settled_chunks: deque[PairableLists] = deque()

    def add_lists(
        self, times: Array, opened_at: Array, keys: Array, labels: StringArray, items: RaggedArray[Array]
    ) -> Array:
        """Takes all lists that open. Returns a mask of those that are from a shadow model."""
        distinct_labels, label_codes = encode_dictionary(labels)
        segments = [joined_values.split(LABEL_SEPARATOR) for joined_values in distinct_labels]
        is_shadow_segment = [values[self._model_label_index] in self._shadow_models for values in segments]
        is_shadow = np.array(is_shadow_segment, bool)[label_codes]
        shared_labels = StringArray.from_strings(
            [LABEL_SEPARATOR.join(values[index] for index in self._shared_label_indices) for values in segments]
        )
        label_keys = compute_fingerprints(shared_labels)[label_codes]
        lists = PairableLists(times, opened_at, keys[BY_USER], keys[BY_REQUEST], label_keys, is_shadow, items)
        self._open_chunks += _split_into_sorted_runs(lists)
        return is_shadow

    def apply_erasures(self, erasures: Sequence[Erasure]) -> None:
        for user_key, max_time, pseudonym_key in erasures:
            for chunks in (self._open_chunks, self._settled_chunks):
                for index, lists in enumerate(list(chunks)):
                    is_erased = (lists.user_key == user_key) & (lists.time <= max_time)
                    if is_erased.any():
                        chunks[index] = replace(lists, user_key=np.where(is_erased, pseudonym_key, lists.user_key))

    def pair_lists(self, records: Array) -> Pairing:
        """Settles the oldest open lists, and pairs the shadow lists among them. `records` are the join's for them."""
        due = self._settle_oldest(len(records))
        shadow_rows = np.flatnonzero(due.is_shadow)
        candidates = self._collect_shown_lists(
            min_time=due.time[shadow_rows].min(initial=MAX_TIMESTAMP) - MAX_SHADOW_OFFSET_MS,
            max_time=due.time.max() + MAX_SHADOW_OFFSET_MS,
        )
        partner_rows = _find_partners(due[shadow_rows], candidates)
        has_partner = partner_rows != _NO_PARTNER
        paired_rows = shadow_rows[has_partner]
        partners = candidates[partner_rows[has_partner]]

        records = records.copy()
        records["time"][paired_rows] = partners.time
        records["key"][paired_rows, BY_REQUEST] = partners.request_key
        is_unpaired = due.is_shadow.copy()
        is_unpaired[paired_rows] = False
        was_shown = np.full(len(due.items.values), np.nan)
        is_paired_item = np.repeat(due.is_shadow & ~is_unpaired, due.items.lengths)
        shadow_items = _pack_rows_and_items(due.items[paired_rows])
        was_shown[is_paired_item] = np.isin(shadow_items, _pack_rows_and_items(partners.items))
        return Pairing(records, is_unpaired, was_shown)

    def mark_items(self, is_in_use: Array) -> None:
        for lists in self._settled_chunks:
            is_in_use[lists.items.values] = True

    def create_checkpoint(self) -> Chunks[PairableLists]:
        """Returns the settled lists. The open lists are in the scorer's checkpoint."""
        return Chunks([PairableLists.make_empty(), *self._settled_chunks])

    def restore(self, settled_lists: Chunks[PairableLists]) -> None:
        self._open_chunks = deque()
        self._settled_chunks = deque(_split_into_sorted_runs(PairableLists.concat(settled_lists)))

    def _settle_oldest(self, list_count: int) -> PairableLists:
        """Returns the oldest `list_count` open lists, now settled. Evicts the lists that are too old to be partners."""
        due_chunks = pop_rows(self._open_chunks, list_count)
        due = PairableLists.concat(due_chunks)
        cutoff = due.opened_at[0] - self._settle_delay_ms - MAX_SHADOW_OFFSET_MS
        while self._settled_chunks and self._settled_chunks[0].opened_at[-1] < cutoff:
            self._settled_chunks.popleft()
        self._settled_chunks += due_chunks
        return due

    def _collect_shown_lists(self, min_time: int, max_time: int) -> PairableLists:
        """Returns the shown lists with a user or a request id, from the chunks that overlap [min_time, max_time]."""
        chunks = (*self._settled_chunks, *self._open_chunks)
        overlapping = [chunk for chunk in chunks if chunk.time[-1] >= min_time and chunk.time[0] <= max_time]
        lists = PairableLists.concat([PairableLists.make_empty(), *overlapping])
        return lists[~lists.is_shadow & ((lists.user_key != 0) | (lists.request_key != 0))]


def _split_into_sorted_runs(lists: PairableLists) -> list[PairableLists]:
    boundaries = [0, *(np.flatnonzero(np.diff(lists.time) < 0) + 1).tolist(), len(lists)]
    return [lists[start:end] for start, end in pairwise(boundaries) if start < end]


def _find_partners(shadows: PairableLists, shown: PairableLists) -> Array:
    """Returns each shadow list's partner as a row of `shown`, or _NO_PARTNER. A tie goes to the earlier list."""
    lists = PairableLists.concat([shown, shadows])
    order = np.lexsort([lists.request_key, lists.is_shadow, lists.time, lists.label_key, lists.pairing_key])
    pairing_keys = lists.pairing_key[order]
    label_keys = lists.label_key[order]
    times = lists.time[order]
    is_shadow = lists.is_shadow[order]

    def compute_distances(neighbors: Array) -> Array:
        is_eligible = (pairing_keys[neighbors] == pairing_keys) & (label_keys[neighbors] == label_keys)
        return np.where(is_eligible & ~is_shadow[neighbors], abs(times[neighbors] - times), UNLIMITED)

    # In this order, a partner is the previous or the next shown list.
    positions = np.arange(len(order))
    previous_shown = np.maximum.accumulate(np.where(is_shadow, 0, positions))
    next_shown = np.minimum.accumulate(np.where(is_shadow, len(order) - 1, positions)[::-1])[::-1]
    previous_distances = compute_distances(previous_shown)
    next_distances = compute_distances(next_shown)
    nearest_rows = order[np.where(previous_distances <= next_distances, previous_shown, next_shown)]
    is_in_range = np.minimum(previous_distances, next_distances) <= MAX_SHADOW_OFFSET_MS

    partner_rows = np.empty(len(order), np.int64)
    partner_rows[order] = np.where(is_in_range, nearest_rows, _NO_PARTNER)
    return partner_rows[len(shown) :]


def _pack_rows_and_items(items: RaggedArray[Array]) -> Array:
    """Returns each (row, item code) as one integer."""
    return np.asarray(np.repeat(np.arange(len(items)), items.lengths) << 32 | items.values)
