"""Assigns a segment index to each combination of label values.

- Index 0 is the segment `other`, which has the lists of all labels without a segment.
- The indices from 1 to `max_segments` are assigned in event-time order.
- When none is free, new labels evict the segment that has been idle longest. That segment must have been idle for
  longer than every window, and longer than a list stays open.
- A list that was served before its labels were admitted stays in `other`, also when it settles afterwards.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from streamer.columnar.columns import Array, StringArray, ensure_capacity
from streamer.columnar.serialization import SnapshotKey
from streamer.engine.aggregate.partial import PartialAggregate
from streamer.engine.memory.id_table import IdTable
from streamer.model.events import LABEL_SEPARATOR, MAX_TIMESTAMP, MIN_TIMESTAMP
from streamer.settings import Settings

OTHER_SEGMENT = 0


@dataclass(frozen=True)
class SegmentTableCheckpoint:
    label_strings: Annotated[dict[int, str], SnapshotKey("texts")]
    admitted_at: Annotated[Array, SnapshotKey("since")]
    last_served_at: Annotated[Array, SnapshotKey("last_served")]


class SegmentTable:
    def __init__(self, settings: Settings) -> None:
        self._label_names = settings.labels
        self._max_segments = settings.max_segments
        self._idle_timeout_ms = max(*settings.windows.values(), settings.settle_delay_ms) + 1
        # These three are indexed by segment. A label string is the label values, joined by LABEL_SEPARATOR.
        self._label_strings = {OTHER_SEGMENT: LABEL_SEPARATOR.join(["other"] * len(settings.labels))}
        self._admitted_at = np.array([MIN_TIMESTAMP])
        self._last_served_at = np.array([MIN_TIMESTAMP])
        self._lookup_table = IdTable()  # from a label string to its segment; an unknown string gives OTHER_SEGMENT

    @property
    def index_limit(self) -> int:
        """An exclusive upper bound of the segment indices."""
        return len(self._admitted_at)

    @property
    def indices(self) -> list[int]:
        return list(self._label_strings)

    def get_labels(self, segment: int) -> dict[str, str]:
        return dict(zip(self._label_names, self._label_strings[segment].split(LABEL_SEPARATOR), strict=False))

    def admit_new_labels(self, served: PartialAggregate) -> list[tuple[int, int]]:
        """Assigns the free indices to the earliest new labels. Returns each new segment and its first timestamp."""
        free_count = self._max_segments + 1 - len(self._label_strings)
        if free_count <= 0:
            return []
        new_rows = self._find_rows_without_segment(served)
        if not len(new_rows):
            return []
        # The rows are reversed, so that the earliest one of each label string is the last to be stored.
        first_timestamps = dict(
            zip(reversed(served.labels[new_rows].tolist()), reversed(served.time[new_rows].tolist()), strict=True)
        )
        candidates = sorted((timestamp, label_string) for label_string, timestamp in first_timestamps.items())
        free_indices = (segment for segment in range(self._max_segments + 1) if segment not in self._label_strings)
        admissions = []
        for timestamp, label_string in candidates[:free_count]:
            segment = next(free_indices)
            self._admitted_at = ensure_capacity(self._admitted_at, segment + 1)
            self._last_served_at = ensure_capacity(self._last_served_at, segment + 1)
            self._label_strings[segment] = label_string
            self._admitted_at[segment] = timestamp
            self._last_served_at[segment] = timestamp
            admissions.append((segment, timestamp))
        self._rebuild_lookup_table()
        return admissions

    def find_next_eviction(self, served: PartialAggregate) -> tuple[int, int]:
        """Returns the first timestamp at which new labels in `served` can evict a segment, and that segment.

        The eviction takes place only if the segment is still idle then. If there is none, the timestamp is
        MAX_TIMESTAMP.
        """
        if len(self._label_strings) <= self._max_segments or not len(served):
            return MAX_TIMESTAMP, OTHER_SEGMENT
        evictable_segments = (segment for segment in self._label_strings if segment != OTHER_SEGMENT)
        idlest_segment = min(evictable_segments, key=self._last_served_at.__getitem__)
        expires_at = self._last_served_at[idlest_segment] + self._idle_timeout_ms
        later_lists = served[int(served.time.searchsorted(expires_at)) :]
        new_rows = self._find_rows_without_segment(later_lists)
        if not len(new_rows):
            return MAX_TIMESTAMP, OTHER_SEGMENT
        return int(later_lists.time[new_rows[0]]), idlest_segment

    def remove_segment(self, segment: int) -> None:
        del self._label_strings[segment]
        self._rebuild_lookup_table()

    def assign_segments(self, partial: PartialAggregate) -> Array:
        """Returns the segment of each row, and updates the time at which those segments were last served."""
        segments = self._lookup_table.find_codes(partial.labels)
        segments[partial.served_at < self._admitted_at[segments]] = OTHER_SEGMENT
        np.maximum.at(self._last_served_at, segments, partial.served_at)
        return segments

    def create_checkpoint(self) -> SegmentTableCheckpoint:
        return SegmentTableCheckpoint(dict(self._label_strings), self._admitted_at.copy(), self._last_served_at.copy())

    def restore(self, checkpoint: SegmentTableCheckpoint) -> None:
        self._label_strings = dict(checkpoint.label_strings)
        self._admitted_at = checkpoint.admitted_at
        self._last_served_at = checkpoint.last_served_at
        self._rebuild_lookup_table()

    def _find_rows_without_segment(self, partial: PartialAggregate) -> Array:
        rows = np.flatnonzero(self._lookup_table.find_codes(partial.labels) == OTHER_SEGMENT)
        if len(rows) == 0:
            return rows
        # OTHER_SEGMENT is the proper segment of a list whose label values are all "other", or that has no labels.
        other_table = IdTable()
        other_code = other_table.intern_ids(StringArray.from_strings([self._label_strings[OTHER_SEGMENT]]))[0]
        return np.extract(other_table.find_codes(partial.labels[rows]) != other_code, rows)

    def _rebuild_lookup_table(self) -> None:
        segments = [segment for segment in self._label_strings if segment != OTHER_SEGMENT]
        label_strings = StringArray.from_strings([self._label_strings[segment] for segment in segments])
        self._lookup_table.load_ids(label_strings, np.array(segments, np.int32))
