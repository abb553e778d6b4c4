"""Buffers events until the watermark passes them, and releases them to the engine in steps.

- The watermark never decreases. Every on-time event before it has been released.
- An event is late if its timestamp is below the watermark when it arrives. It keeps its timestamp.
- A late interaction is released in the next step, however late it is.
- A list that is more than MAX_LATENESS_MS late is dropped and counted. Any other late list is released in the next
  step, so the engine scores it against the current state instead of the state at its timestamp.
- On a live stream, a late list fragment is held until the watermark advances by MAX_FRAGMENT_SPAN_MS, because the other
  fragments of its list may still arrive. A restart begins that wait again. No list is released in a step that starts
  more than MAX_LATENESS_MS after it, since the engine retains its feedback only that long.
- If more events are buffered than `capacity`, the watermark is forced past the oldest ones.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from streamer.columnar.serialization import Chunks, SnapshotKey
from streamer.event_time.list_assembly import assemble_lists, separate_fragments
from streamer.event_time.time_queue import TimeQueue, sort_by_time
from streamer.model.events import (
    INTERACTIONS,
    MAX_FRAGMENT_SPAN_MS,
    MAX_LATENESS_MS,
    MAX_LIST_ITEMS,
    MAX_TIMESTAMP,
    MIN_TIMESTAMP,
    RECOMMENDATIONS,
    STREAMS,
    UNLIMITED,
    InteractionBatch,
    RecommendationBatch,
    Step,
)

# The default size of a step. It makes the fixed cost per step negligible, and the arrays still fit in the CPU cache.
STEP_EVENTS = 65_536
# Long lists end a step sooner, since every metric needs arrays with one value per listed item.
STEP_ITEMS = 2**18
# In spacing the settlement boundaries, this many listed items count as one list.
_ITEMS_PER_LIST = 16


class AdmissionCounts(NamedTuple):
    """The number of events of one batch that were late, or were discarded."""

    late_count: int = 0  # accepted although behind the watermark
    dropped_count: int = 0  # lists more than MAX_LATENESS_MS behind the watermark
    without_history_count: int = 0  # lists before `retention_start`


@dataclass(frozen=True)
class BufferCheckpoint:
    watermark: int
    interactions: Chunks[InteractionBatch]
    lists: Chunks[RecommendationBatch]  # including fragments and late lists
    start_timestamps: Annotated[dict[str, int], SnapshotKey("start")]
    retention_start: Annotated[int, SnapshotKey("history_start")]
    forced_event_count: Annotated[int, SnapshotKey("forced")]
    oversized_list_count: Annotated[int, SnapshotKey("too_long")]


class _LateLists(NamedTuple):
    release_watermark: int  # The rows go into the first step that ends at or after this watermark.
    rows: RecommendationBatch  # not empty; either all complete lists or all fragments

    @property
    def are_fragments(self) -> bool:
        return not np.isnan(self.rows.rank[0])


class ReorderBuffer:
    def __init__(self, settle_delay_ms: int = 0, capacity: int | None = None) -> None:
        """`settle_delay_ms` is how long a list stays open for feedback.

        `capacity` is the maximum number of buffered events. Only a live source, which cannot block, has one.
        """
        self.watermark = MIN_TIMESTAMP
        # Per stream, `start_from` or the end of a backfill. Earlier events are discarded without being counted.
        self.start_timestamps = dict.fromkeys(STREAMS, MIN_TIMESTAMP)
        # Earlier lists are discarded and counted, because retention has deleted the interactions that preceded them.
        self.retention_start = MIN_TIMESTAMP
        self.forced_event_count = 0  # events released early because the buffer was full
        self.released_event_count = 0  # events released since this process started
        self.oversized_list_count = 0  # assembled lists rejected for having more than MAX_LIST_ITEMS items
        self._settle_delay_ms = settle_delay_ms
        self._capacity = capacity or UNLIMITED
        self._late_fragment_delay_ms = MAX_FRAGMENT_SPAN_MS if capacity else 0
        self._late_lists: list[_LateLists] = []
        self._interactions: TimeQueue[InteractionBatch] = TimeQueue()
        self._lists: TimeQueue[RecommendationBatch] = TimeQueue()
        self._fragments: TimeQueue[RecommendationBatch] = TimeQueue()
        self._queues: tuple[TimeQueue[Any], ...] = (self._interactions, self._lists, self._fragments)
        # Steps end at these timestamps, so that a jump of the watermark does not settle all open lists in one step.
        self._settlement_boundaries: deque[int] = deque()
        self._lists_since_boundary = 0  # A long list counts as several.
        self._mean_list_length = 1.0  # of the latest batch

    def __len__(self) -> int:
        return sum(map(len, self._queues)) + sum(len(late.rows) for late in self._late_lists)

    @property
    def earliest_timestamp(self) -> int:
        """The earliest timestamp that the next step could contain, or MIN_TIMESTAMP if a late list is due."""
        if any(late.release_watermark <= self.watermark for late in self._late_lists):
            return MIN_TIMESTAMP
        return min(queue.earliest_timestamp for queue in self._queues)

    def add(self, batch: InteractionBatch | RecommendationBatch) -> AdmissionCounts:
        """Buffers `batch`, and returns how many of its events were late or discarded."""
        return self._add_lists(batch) if isinstance(batch, RecommendationBatch) else self._add_interactions(batch)

    def pop_step(
        self,
        target_watermark: int,
        max_events: int | None = None,
        require_full_step: bool = False,
        max_items: int | None = None,
    ) -> Step | None:
        """Advances the watermark by one step towards `target_watermark`. Returns None if there is nothing to do.

        The step has at most about `max_events` events and `max_items` listed items. With `require_full_step`, the last
        events before `target_watermark` stay buffered until they fill a step.
        """
        target_watermark = max(target_watermark, self.watermark)
        max_events = max_events or STEP_EVENTS
        max_items = max_items or STEP_ITEMS
        buffered_count = len(self)
        is_forced = buffered_count > self._capacity and target_watermark <= self.earliest_timestamp < MAX_TIMESTAMP
        if is_forced:
            event_count = min(buffered_count - self._capacity, max_events, sum(map(len, self._queues)))
            watermark = _find_watermark_for_count(self._queues, event_count, MAX_TIMESTAMP)
        else:
            max_lists = int(max_items / self._mean_list_length) + 1
            watermark = min(target_watermark, self._find_next_boundary())
            watermark = _find_watermark_for_count(self._queues, max_events, watermark)
            watermark = _find_watermark_for_count([self._lists], max_lists, watermark)
            watermark = max(watermark, self.watermark)
            if watermark == self.watermark and self.earliest_timestamp >= watermark:
                return None
            if require_full_step and watermark == target_watermark:
                return None
        step = self.pop_step_before(watermark)
        if is_forced:
            self.forced_event_count += buffered_count - len(self)
        self._schedule_boundary(step, max_items)
        return step

    def pop_step_before(self, watermark: int) -> Step:
        """Releases all events before `watermark`. Two buffers that received the same events return the same step."""
        self._enqueue_due_late_lists(watermark)
        interactions = self._interactions.pop_before(watermark)
        lists = self._lists.pop_before(watermark)
        if self._fragments.earliest_timestamp < watermark:
            lists.append(self._pop_assembled_lists(watermark))
        step = Step(
            InteractionBatch.concat(interactions or [InteractionBatch.empty()]),
            RecommendationBatch.concat(lists or [RecommendationBatch.empty()]),
            watermark,
        )
        self.watermark = watermark
        self.released_event_count += step.event_count
        return step

    def reset_input(self) -> None:
        """Discards the buffered events, and makes both streams start at the watermark, for a switch to a new input."""
        for queue in self._queues:
            queue.pop_before(MAX_TIMESTAMP)
        self._late_lists = []
        self.start_timestamps = dict.fromkeys(STREAMS, self.watermark)

    def create_checkpoint(self) -> BufferCheckpoint:
        interactions = Chunks([InteractionBatch.empty(), *self._interactions])
        late_lists = [late.rows for late in self._late_lists]
        lists = Chunks([RecommendationBatch.empty(), *self._lists, *self._fragments, *late_lists])
        return BufferCheckpoint(
            self.watermark,
            interactions,
            lists,
            dict(self.start_timestamps),
            self.retention_start,
            self.forced_event_count,
            self.oversized_list_count,
        )

    def restore(self, checkpoint: BufferCheckpoint) -> None:
        self.watermark = checkpoint.watermark
        self.start_timestamps = dict(checkpoint.start_timestamps)
        self.retention_start = checkpoint.retention_start
        self.forced_event_count = checkpoint.forced_event_count
        self.oversized_list_count = checkpoint.oversized_list_count
        self._enqueue_interactions(InteractionBatch.concat(checkpoint.interactions))
        lists = RecommendationBatch.concat(checkpoint.lists)
        is_late = lists.time < self.watermark
        self._enqueue_lists(lists[~is_late])
        self._add_late_lists(lists[is_late])

    def _add_interactions(self, batch: InteractionBatch) -> AdmissionCounts:
        start = self.start_timestamps[INTERACTIONS]
        if batch.time.min(initial=MAX_TIMESTAMP) >= max(self.watermark, start):
            self._enqueue_interactions(batch)
            return AdmissionCounts()
        is_accepted = batch.time >= start
        is_late = is_accepted & (batch.time < self.watermark)
        self._enqueue_interactions(batch[is_accepted])
        return AdmissionCounts(late_count=int(is_late.sum()))

    def _add_lists(self, batch: RecommendationBatch) -> AdmissionCounts:
        start = self.start_timestamps[RECOMMENDATIONS]
        first_scorable = max(start, self.retention_start)
        if batch.time.min(initial=MAX_TIMESTAMP) >= max(self.watermark, first_scorable):
            self._enqueue_lists(batch)
            return AdmissionCounts()
        is_scorable = batch.time >= first_scorable
        lacks_history = (batch.time >= start) & ~is_scorable
        is_on_time = is_scorable & (batch.time >= self.watermark)
        is_dropped = is_scorable & (batch.time < self.watermark - MAX_LATENESS_MS)
        is_late = is_scorable & ~is_on_time & ~is_dropped
        self._enqueue_lists(batch[is_on_time])
        self._add_late_lists(batch[is_late])
        return AdmissionCounts(int(is_late.sum()), int(is_dropped.sum()), int(lacks_history.sum()))

    def _add_late_lists(self, batch: RecommendationBatch) -> None:
        complete_lists, fragments = separate_fragments(batch)
        self._hold_late_lists(complete_lists, self.watermark)
        deadline = int(fragments.time.min(initial=MAX_TIMESTAMP)) + MAX_LATENESS_MS
        self._hold_late_lists(fragments, min(self.watermark + self._late_fragment_delay_ms, deadline))

    def _enqueue_interactions(self, batch: InteractionBatch) -> None:
        """A sorted `batch` is not copied, so its arrays may be memory-mapped. The same holds for `_enqueue_lists`."""
        self._interactions.push(sort_by_time(batch))

    def _enqueue_lists(self, batch: RecommendationBatch) -> None:
        complete_lists, fragments = separate_fragments(batch)
        self._lists.push(sort_by_time(complete_lists))
        self._fragments.push(sort_by_time(fragments))
        if len(batch):
            self._mean_list_length = (len(batch.items.values) + 1) / (len(batch) + 1)

    def _hold_late_lists(self, rows: RecommendationBatch, release_watermark: int) -> None:
        if len(rows):
            self._late_lists.append(_LateLists(release_watermark, rows))

    def _enqueue_due_late_lists(self, watermark: int) -> None:
        """Moves the late lists that are due at `watermark` to the queues, so that they leave with the current step."""
        for late in self._late_lists:
            if late.release_watermark <= watermark:
                self._enqueue_lists(late.rows)
        self._late_lists = [late for late in self._late_lists if late.release_watermark > watermark]

    def _pop_assembled_lists(self, watermark: int) -> RecommendationBatch:
        """Assembles and removes the lists whose first fragment is queued and is earlier than `watermark`.

        Their other fragments may be later than `watermark`, or may be late fragments that are not due yet.
        """
        queued = self._fragments.pop_before(watermark + MAX_FRAGMENT_SPAN_MS)
        held = [late for late in self._late_lists if late.are_fragments]
        self._late_lists = [late for late in self._late_lists if not late.are_fragments]
        chunks = queued + [late.rows for late in held]
        fragments = RecommendationBatch.concat(chunks)
        release_watermarks = np.repeat(
            [MIN_TIMESTAMP] * len(queued) + [late.release_watermark for late in held], list(map(len, chunks))
        )
        was_queued = release_watermarks == MIN_TIMESTAMP
        lists, is_unused = assemble_lists(fragments, is_due=was_queued & (fragments.time < watermark))

        # Return the fragments of all other lists to where they came from.
        self._fragments.push(sort_by_time(fragments[is_unused & was_queued]))
        for release_watermark in np.unique(release_watermarks[is_unused & ~was_queued]).tolist():
            self._hold_late_lists(fragments[is_unused & (release_watermarks == release_watermark)], release_watermark)

        is_too_long = lists.items.lengths > MAX_LIST_ITEMS
        self.oversized_list_count += int(is_too_long.sum())
        return lists[~is_too_long] if is_too_long.any() else lists

    def _schedule_boundary(self, step: Step, max_items: int) -> None:
        """After each half step's worth of lists, adds a boundary at the time by which they will have settled."""
        item_weight = len(step.lists.items.values) * STEP_ITEMS // (_ITEMS_PER_LIST * max_items)
        self._lists_since_boundary += max(len(step.lists), item_weight)
        if self._lists_since_boundary >= STEP_EVENTS // 2:
            self._lists_since_boundary = 0
            self._settlement_boundaries.append(step.watermark + self._settle_delay_ms)

    def _find_next_boundary(self) -> int:
        boundaries = self._settlement_boundaries
        while boundaries and boundaries[0] <= self.watermark:
            boundaries.popleft()
        return boundaries[0] if boundaries else MAX_TIMESTAMP


def _find_watermark_for_count(queues: Sequence[TimeQueue[Any]], event_count: int, limit: int) -> int:
    """Returns the lowest watermark that releases `event_count` events from `queues`, or `limit` if that is lower."""
    if sum(map(len, queues)) < event_count:
        return limit
    timestamps = np.concatenate(
        [[limit], *(part for queue in queues for part in queue.peek_timestamps(limit, event_count))]
    )
    if len(timestamps) < event_count:
        return limit
    return min(int(np.partition(timestamps, event_count - 1)[event_count - 1]) + 1, limit)
