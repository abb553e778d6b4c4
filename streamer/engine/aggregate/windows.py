"""Rolling windows that consist of panes, and the per-segment sums of one stage in such windows.

- A window is identified by its length in milliseconds. A pane is a tenth of that length, aligned to the epoch.
- A window holds every pane that overlaps it, so its start is rounded down by less than a tenth of its length.
- A pane is created by its first row, and is dropped as soon as the watermark has moved it out of its window.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamer.columnar.columns import Array, ensure_capacity
from streamer.engine.aggregate.partial import SegmentRows, add_rows_by_segment
from streamer.engine.metrics.plan import Stage

PANES_PER_WINDOW = 10

type PanesByWindow[Pane] = dict[int, dict[int, Pane]]  # by the window's length, and then by the pane's start


class PanedWindows[Pane]:
    """The panes of several windows. The caller defines what a pane holds."""

    def __init__(self, window_lengths: list[int], create_pane: Callable[[], Pane]) -> None:
        self._panes_by_window: PanesByWindow[Pane] = {window_ms: {} for window_ms in window_lengths}
        self._create_pane = create_pane

    def __iter__(self) -> Iterator[Pane]:
        return (pane for panes in self._panes_by_window.values() for pane in panes.values())

    def get_panes(self, window_ms: int) -> dict[int, Pane]:
        """Returns the panes of one window, by their start timestamp."""
        return self._panes_by_window[window_ms]

    def assign_rows(self, timestamps: Array, watermark: int) -> list[tuple[Pane, slice]]:
        """Drops the panes that have expired at `watermark`. Returns each pane that gets rows, with their range.

        `timestamps` must be sorted. A row is assigned to one pane of each window that still covers it.
        """
        assignments = []
        for window_ms, panes in self._panes_by_window.items():
            window_start = _compute_pane_start(watermark - window_ms, window_ms)
            for expired_start in [pane_start for pane_start in panes if pane_start < window_start]:
                del panes[expired_start]
            first_row = int(timestamps.searchsorted(window_start))
            while first_row < len(timestamps):
                pane_start = _compute_pane_start(int(timestamps[first_row]), window_ms)
                end_row = int(timestamps.searchsorted(pane_start + window_ms // PANES_PER_WINDOW))
                assignments.append((self._get_or_create_pane(panes, pane_start), slice(first_row, end_row)))
                first_row = end_row
        return assignments

    def create_checkpoint[SavedPane](self, save_pane: Callable[[Pane], SavedPane]) -> PanesByWindow[SavedPane]:
        return {
            window_ms: {pane_start: save_pane(pane) for pane_start, pane in panes.items()}
            for window_ms, panes in self._panes_by_window.items()
        }

    def restore[SavedPane](
        self, checkpoint: PanesByWindow[SavedPane], watermark: int, add_saved_pane: Callable[[Pane, SavedPane], None]
    ) -> None:
        """Fills each window from the shortest saved window that is at least as long, or else from the longest one.

        The lengths differ if the setting `windows` has changed. A window takes only saved panes that start within it.
        """
        if not checkpoint:
            return
        for window_ms, panes in self._panes_by_window.items():
            source_ms = min((saved_ms for saved_ms in checkpoint if saved_ms >= window_ms), default=max(checkpoint))
            window_start = _compute_pane_start(watermark - window_ms, window_ms)
            for saved_start, saved_pane in checkpoint[source_ms].items():
                if saved_start >= window_start:
                    pane = self._get_or_create_pane(panes, _compute_pane_start(saved_start, window_ms))
                    add_saved_pane(pane, saved_pane)

    def _get_or_create_pane(self, panes: dict[int, Pane], pane_start: int) -> Pane:
        if pane_start not in panes:
            panes[pane_start] = self._create_pane()
        return panes[pane_start]


def _compute_pane_start(timestamp: int, window_ms: int) -> int:
    return timestamp - timestamp % (window_ms // PANES_PER_WINDOW)


class _SegmentSums:
    """An array of [segment, SUM or COUNT, column] that grows with the number of segments."""

    def __init__(self, column_count: int) -> None:
        self._array = np.zeros((1, 2, column_count))

    def get_view(self, segment_limit: int) -> Array:
        """Returns a writable view of the segments whose index is below `segment_limit`."""
        self._array = ensure_capacity(self._array, segment_limit)
        return self._array[:segment_limit]

    def copy_array(self) -> Array:
        return self._array.copy()


@dataclass(frozen=True)
class WindowSumsCheckpoint:
    columns: list[str]
    totals: Array
    panes: dict[int, dict[int, Array]]


class WindowSums:
    """The sums and counts of one stage's columns for each segment: since the state began, and within each window.

    The results are [segment, SUM or COUNT, column], with `segment_limit` rows.
    """

    def __init__(self, stage: Stage[Any], window_lengths: list[int]) -> None:
        self._stage = stage
        self._totals = _SegmentSums(len(stage.columns))
        self._windows = PanedWindows(window_lengths, lambda: _SegmentSums(len(stage.columns)))

    def add_rows(self, rows: SegmentRows, watermark: int, segment_limit: int) -> None:
        assignments = [(self._totals, slice(None)), *self._windows.assign_rows(rows.time, watermark)]
        for sums, row_range in assignments:
            add_rows_by_segment(sums.get_view(segment_limit), rows.segment[row_range], rows.sums[row_range])

    def remove_segment(self, segment: int) -> None:
        for sums in (self._totals, *self._windows):
            sums.get_view(segment + 1)[segment] = 0

    def get_totals(self, segment_limit: int) -> Array:
        return self._totals.get_view(segment_limit)

    def sum_window(self, window_ms: int, segment_limit: int) -> Array:
        panes = self._windows.get_panes(window_ms)
        pane_sums = (panes[pane_start].get_view(segment_limit) for pane_start in sorted(panes))
        return sum(pane_sums, np.zeros_like(self.get_totals(segment_limit)))

    def create_checkpoint(self) -> WindowSumsCheckpoint:
        panes = self._windows.create_checkpoint(_SegmentSums.copy_array)
        return WindowSumsCheckpoint(self._stage.saved_columns, self._totals.copy_array(), panes)

    def restore(self, checkpoint: WindowSumsCheckpoint, watermark: int) -> None:
        def add_saved_sums(sums: _SegmentSums, saved_sums: Array) -> None:
            sums.get_view(len(saved_sums))[...] += self._stage.align_columns(saved_sums, checkpoint.columns, 0.0)

        add_saved_sums(self._totals, checkpoint.totals)
        self._windows.restore(checkpoint.panes, watermark, add_saved_sums)
