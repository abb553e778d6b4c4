"""Records erasures, so that a late or duplicate event from before an erasure does not restore the user's data.

Invariants:

- An erasure *covers* the user's events whose timestamp is at most its own.
- Only a one-way hash of the user id is saved, and only until the erasure leaves the history.
"""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from streamer.columnar.columns import Array, StringArray
from streamer.columnar.hashing import compute_fingerprints
from streamer.columnar.serialization import SnapshotKey
from streamer.model.events import ERASURE, MIN_TIMESTAMP, InteractionBatch, RecommendationBatch, Step


@dataclass(frozen=True)
class ErasuresCheckpoint:
    hashes: Array
    times: Array
    applied_count: Annotated[int, SnapshotKey("applied")]


class ErasureFilter:
    def __init__(self, history_ms: int | None) -> None:
        self.applied_count = 0
        self._history_ms = history_ms
        self._times_by_hash: OrderedDict[int, int] = OrderedDict()  # approximately oldest first
        self._max_time = MIN_TIMESTAMP
        # The fingerprints of the users erased since the last checkpoint. It is None before the first checkpoint.
        self._erased_keys: list[int] | None = None

    def filter_step(self, step: Step) -> Step:
        """Returns `step` without the interactions that an earlier step's erasure covers, and anonymizes such lists.

        Also records the erasures in `step`.
        """
        interactions, lists = step.interactions, step.lists
        if len(covered_rows := self._find_covered_rows(interactions)):
            interactions = interactions[np.delete(np.arange(len(interactions)), covered_rows)]
        if len(covered_rows := self._find_covered_rows(lists)):
            lists = replace(lists, user=lists.user.clear_rows(covered_rows))
        self._record_erasures(interactions)
        self._expire_erasures(step.watermark)
        return step._replace(interactions=interactions, lists=lists)

    def drain_erased_keys(self) -> Array:
        """Returns the fingerprints of the users erased since the last call. They may reveal ids: never save them."""
        erased_keys = self._erased_keys or []
        self._erased_keys = []
        return np.array(erased_keys, np.int64)

    def create_checkpoint(self) -> ErasuresCheckpoint:
        hashes = np.fromiter(self._times_by_hash, np.int64)
        times = np.fromiter(self._times_by_hash.values(), np.int64)
        return ErasuresCheckpoint(hashes, times, self.applied_count)

    def restore(self, checkpoint: ErasuresCheckpoint) -> None:
        self._times_by_hash = OrderedDict(zip(checkpoint.hashes.tolist(), checkpoint.times.tolist(), strict=True))
        self._max_time = max(self._times_by_hash.values(), default=MIN_TIMESTAMP)
        self.applied_count = checkpoint.applied_count

    def _record_erasures(self, interactions: InteractionBatch) -> None:
        rows = np.flatnonzero(interactions.kind == ERASURE)
        user_ids = interactions.user[rows]
        for user_hash, time in zip(_hash_user_ids(user_ids), interactions.time[rows].tolist(), strict=True):
            previous_time = self._times_by_hash.pop(user_hash, MIN_TIMESTAMP)  # Reinsertion moves it to the end.
            self._times_by_hash[user_hash] = max(previous_time, time)
            self._max_time = max(self._max_time, time)
        self.applied_count += len(rows)
        if self._erased_keys is not None:
            self._erased_keys += compute_fingerprints(user_ids).tolist()

    def _expire_erasures(self, watermark: int) -> None:
        if self._history_ms:
            while self._times_by_hash and next(iter(self._times_by_hash.values())) < watermark - self._history_ms:
                self._times_by_hash.popitem(last=False)

    def _find_covered_rows(self, events: InteractionBatch | RecommendationBatch) -> Array:
        """Only a late event can precede a recorded erasure, so most steps hash no id."""
        rows = np.flatnonzero(events.time <= self._max_time)
        hashes = _hash_user_ids(events.user[rows])
        erasure_times = np.array([self._times_by_hash.get(user_hash, MIN_TIMESTAMP) for user_hash in hashes], np.int64)
        return np.extract(events.time[rows] <= erasure_times, rows)


def _hash_user_ids(user_ids: StringArray) -> list[int]:
    digests = (hashlib.blake2b(user_id.encode(), digest_size=8).digest() for user_id in user_ids.tolist())
    return [int.from_bytes(digest, "little", signed=True) for digest in digests]
