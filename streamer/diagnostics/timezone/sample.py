"""A bounded sample of both streams, in which a click can be joined with the lists that it may belong to.

An event is sampled if the hash of its join key is at most a threshold. A click and its list have the same key, so both
are kept or both are dropped, however far apart they are read. Halving the threshold halves the sample.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from streamer.columnar.columns import Array, Columns
from streamer.columnar.hashing import compute_fingerprints, hash_pairs, mix_integers
from streamer.model.events import (
    INTERACTIONS,
    MIN_TIMESTAMP,
    RECOMMENDATIONS,
    STREAMS,
    InteractionBatch,
    RecommendationBatch,
)

MAX_ROW_COUNT = 2**18  # of both streams together
_MAX_KEY = 2**64 - 1
_RECENT_ROW_COUNT = 1000  # The median timestamp of this many latest rows is taken as a stream's current time.
_MAX_CHUNK_COUNT = 256

type EventBatch = InteractionBatch | RecommendationBatch


@dataclass(frozen=True, eq=False)
class SourcedEvents(Columns):
    """Events of one stream, in the order in which they were read."""

    events: EventBatch
    local_timestamp: Array  # as in `Decoded.local_timestamps`
    source_index: Array  # the index of the partition or file


@dataclass(frozen=True, eq=False)
class SampledRows(Columns):
    """One row for each sampled join key of an event. The rows of one source are in reading order."""

    key: Array
    timestamp: Array  # For a local time, this is the value before any repair.
    repair_ms: Array  # What the repair has added to `timestamp`.
    is_local: Array  # Whether the timestamp was written without a zone.
    user_key: Array  # The user's fingerprint, or `key` if the event has no user.
    source_index: Array

    def estimate_ages(self) -> Array:
        """Returns each row's age, which is about how many rows were read after it, including itself.

        Sources are read in turns, so this counts the later rows of the row's source and multiplies by the source count.
        """
        row_counts = np.bincount(self.source_index)
        order = self.source_index.argsort(kind="stable")
        later_row_counts = np.repeat(row_counts.cumsum(), row_counts) - np.arange(len(self))
        ages: Array = np.empty_like(later_row_counts)
        ages[order] = later_row_counts * np.count_nonzero(row_counts)
        return ages


_NO_ROWS = SampledRows(*(np.empty(0, dtype) for dtype in (np.uint64, np.int64, np.int64, bool, np.uint64, np.int32)))


def compute_request_keys(events: EventBatch) -> tuple[Array, Array]:
    """Returns the join keys for a join by request id, and the event index of each. An absent id gives the key 0."""
    return mix_integers(compute_fingerprints(events.request)).view(np.uint64), np.arange(len(events))


def compute_user_item_keys(events: EventBatch) -> tuple[Array, Array]:
    """Like `compute_request_keys`, for a join by user and item. A list has a key for each of its items."""
    users = compute_fingerprints(events.user)
    event_indices = np.arange(len(events))
    if isinstance(events, InteractionBatch):
        items = compute_fingerprints(events.item)
    else:
        users = np.repeat(users, events.items.lengths)
        event_indices = np.repeat(event_indices, events.items.lengths)
        items = compute_fingerprints(events.items.values)
    return hash_pairs(users, items).view(np.uint64) * (users != 0), event_indices


class JoinSample:
    def __init__(self, compute_keys: Callable[[EventBatch], tuple[Array, Array]], horizon_ms: int | None) -> None:
        """A full sample first drops the rows that are older than `horizon_ms`. With None, age does not matter."""
        self._compute_keys = compute_keys
        self._horizon_ms = horizon_ms
        self._chunks = {stream: [_NO_ROWS] for stream in STREAMS}
        self._row_count = 0
        self._key_threshold = _MAX_KEY

    def add(self, stream: str, sourced: SourcedEvents) -> None:
        keys, event_indices = self._compute_keys(sourced.events)
        sampled_indices = np.flatnonzero((keys <= self._key_threshold) & (keys != 0))
        keys, event_indices = keys[sampled_indices], event_indices[sampled_indices]
        repaired_timestamps = sourced.events.time[event_indices]
        local_timestamps = sourced.local_timestamp[event_indices]
        is_local = local_timestamps > MIN_TIMESTAMP
        timestamps = np.where(is_local, local_timestamps, repaired_timestamps)
        users = compute_fingerprints(sourced.events.user)[event_indices]
        rows = SampledRows(
            key=keys,
            timestamp=timestamps,
            repair_ms=repaired_timestamps - timestamps,
            is_local=is_local,
            user_key=np.where(users, users.view(np.uint64), keys),
            source_index=sourced.source_index[event_indices],
        )
        self._chunks[stream].append(rows)
        self._row_count += len(rows)
        if self._row_count > MAX_ROW_COUNT or len(self._chunks[stream]) > _MAX_CHUNK_COUNT:
            self._compact()

    def get_rows(self) -> tuple[SampledRows, SampledRows]:
        """Returns the clicks and the lists."""
        self._concat_chunks()
        return self._chunks[INTERACTIONS][0], self._chunks[RECOMMENDATIONS][0]

    def _concat_chunks(self) -> None:
        self._chunks = {stream: [SampledRows.concat(chunks)] for stream, chunks in self._chunks.items()}

    def _compact(self) -> None:
        """Drops expired rows, and adjusts the key threshold so that the sample is between 1/4 and 3/4 full."""
        self._concat_chunks()
        initial_row_count = self._row_count
        is_full = initial_row_count > MAX_ROW_COUNT
        if self._horizon_ms and (is_full or self._key_threshold < _MAX_KEY):
            self._filter_rows(self._is_within_horizon)
        if self._row_count < min(initial_row_count, MAX_ROW_COUNT / 4):  # The event rate has fallen.
            self._key_threshold = min(2 * self._key_threshold + 1, _MAX_KEY)
        while is_full and self._row_count > MAX_ROW_COUNT * 3 / 4:
            self._key_threshold //= 2
            self._filter_rows(lambda rows: rows.key <= self._key_threshold)

    def _is_within_horizon(self, rows: SampledRows) -> Array:
        current_timestamp = np.median(rows.timestamp[-_RECENT_ROW_COUNT:])
        return np.asarray(rows.timestamp >= current_timestamp - (self._horizon_ms or 0))

    def _filter_rows(self, predicate: Callable[[SampledRows], Array]) -> None:
        """Keeps the rows for which `predicate` is true. Each stream must have a single chunk."""
        self._chunks = {
            stream: [rows[predicate(rows)] if len(rows) else rows] for stream, [rows] in self._chunks.items()
        }
        self._row_count = sum(len(rows) for [rows] in self._chunks.values())
