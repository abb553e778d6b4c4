"""Sparse sums by item, for each segment and each pane of several rolling windows.

- New rows are buffered unchanged, until they are read or their window buffers too many. Duplicate items are thus summed
  in one pass, and during a backlog the panes of a short window expire without ever being summed.
- A pane stores a few *runs* for each segment, as in a log-structured merge tree. A run has each item at most once.
- A new run absorbs the preceding runs that are at most twice as long as it is. An item's sums are therefore rewritten
  only a few times, however small the steps are.
- A run is immutable, so a checkpoint shares it.
- All merging goes through an ItemAccumulator, which is empty between calls.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from typing import Annotated

import numpy as np

from streamer.columnar.columns import Array, Columns, RaggedArray, compute_offsets, ensure_capacity
from streamer.columnar.intrinsics import prefetch, to_unsigned
from streamer.columnar.jit import inline_helper, kernel
from streamer.columnar.serialization import Chunks, SnapshotKey
from streamer.engine.aggregate.partial import (
    EXPOSURE_COLUMN_COUNT,
    NORMALIZED_SUM,
    SERVE_COUNT,
    SURPRISAL_SUM,
    ExposureColumns,
    ItemExposure,
    ListedItems,
)
from streamer.engine.aggregate.windows import PanedWindows

# An item's row in the accumulator's table has its exposure sums, and then the number of additions to them.
_ADDITION_COUNT = EXPOSURE_COLUMN_COUNT
_TABLE_COLUMN_COUNT = EXPOSURE_COLUMN_COUNT + 1
_FLOATS_PER_CACHE_LINE = 8
_PREFETCH_DISTANCE = 24  # in items
_FIRST_ROW = np.zeros(1, np.int64)

# A run of up to this length is always absorbed, because rewriting it costs less than reading one more run.
_SHORT_RUN_LENGTH = 256
# A window's buffer limit, in rows. At this rate, the buffer takes less memory than two runs of all items.
_BUFFERED_ROWS_PER_ITEM = 6
_MIN_BUFFER_LIMIT = 2**14
_MAX_BUFFER_LIMIT = 2**22
_CHUNK_OVERHEAD_ROWS = 100  # The Python objects of a buffered chunk take as much memory as this many rows.


class ItemAccumulator:
    """A sparse accumulator: a dense table with a row for every item code, and a list of the rows that are in use.

    It builds one total at a time: add any number of addends, and then call `pop_total`.
    """

    def __init__(self, get_code_limit: Callable[[], int]) -> None:
        """`get_code_limit` returns an exclusive upper bound of the item codes, which may grow."""
        self.get_code_limit = get_code_limit
        self._table = np.zeros(0)  # [item code, _TABLE_COLUMN_COUNT], flattened
        self._used_codes = np.zeros(1, np.int32)  # The first `_used_count` are the items of the current total.
        self._used_count = 0

    def __len__(self) -> int:
        return self._used_count

    def add_exposure(self, exposure: ItemExposure) -> None:
        self.add_rows(RaggedArray(np.array([0, len(exposure)]), exposure), _FIRST_ROW)

    def add_rows(self, item_lists: RaggedArray[ExposureColumns], rows: Array) -> None:
        """Adds the items of `item_lists[rows]`."""
        self._reserve_table()
        offsets = item_lists.offsets
        items = item_lists.values
        if isinstance(items, ListedItems):
            self._used_count = _add_listed_items(
                rows, offsets, items.item, items.surprisal, self._table, self._used_codes, self._used_count
            )
        else:
            self._used_count = _add_item_sums(
                rows, offsets, items.item, items.sums, self._table, self._used_codes, self._used_count
            )

    def pop_total(self) -> ItemExposure:
        """Returns the total, which has each item at most once, and resets the table to zeros."""
        item_codes = self._used_codes[: self._used_count].copy()
        total = ItemExposure(item_codes, np.empty((self._used_count, EXPOSURE_COLUMN_COUNT)))
        _drain_table(self._table, total.item, total.sums)
        self._used_count = 0
        return total

    def _reserve_table(self) -> None:
        if self._used_count:  # Another thread may assign new codes at any time, but they cannot be in a started total.
            return
        code_limit = self.get_code_limit()
        if len(self._used_codes) <= code_limit:
            self._used_codes = ensure_capacity(self._used_codes, code_limit + 1)  # `_add_item` writes one past the end.
            table = np.zeros(len(self._used_codes) * _TABLE_COLUMN_COUNT + _FLOATS_PER_CACHE_LINE)
            alignment_offset = -table.ctypes.data // table.itemsize % _FLOATS_PER_CACHE_LINE
            self._table = table[alignment_offset:]  # No row straddles two cache lines.


@inline_helper
def _add_item(
    table: Array,
    item_code: int,
    serve_count: float,
    normalized_sum: float,
    surprisal_sum: float,
    used_codes: Array,
    used_count: int,
) -> int:
    """Returns the new `used_count`. There is no branch, because the CPU cannot predict whether an item is new."""
    row_offset = item_code * _TABLE_COLUMN_COUNT
    used_codes[to_unsigned(used_count)] = item_code
    used_count += int(table[to_unsigned(row_offset + _ADDITION_COUNT)] == 0)
    table[to_unsigned(row_offset + SERVE_COUNT)] += serve_count
    table[to_unsigned(row_offset + NORMALIZED_SUM)] += normalized_sum
    table[to_unsigned(row_offset + SURPRISAL_SUM)] += surprisal_sum
    table[to_unsigned(row_offset + _ADDITION_COUNT)] += 1
    return used_count


@inline_helper
def _prefetch_row(table: Array, item_codes: Array, index: int) -> None:
    """Prefetches the table row of `item_codes[index]`. An `index` past the end is clamped."""
    prefetch(table, item_codes[to_unsigned(min(index, len(item_codes) - 1))] * _TABLE_COLUMN_COUNT)


@kernel
def _add_listed_items(
    rows: Array, offsets: Array, item_codes: Array, surprisal: Array, table: Array, used_codes: Array, used_count: int
) -> int:
    """Adds lists of ListedItems, and prefetches the items of the next list meanwhile. Returns the new `used_count`."""
    for position, row in enumerate(rows):
        start = offsets[row]
        end = offsets[row + 1]
        next_start = offsets[rows[min(position + 1, len(rows) - 1)]]
        inverse_norm = 1 / np.sqrt(end - start)
        for index in range(start, end):
            _prefetch_row(table, item_codes, next_start + index - start)
            item_code = item_codes[to_unsigned(index)]
            item_surprisal = surprisal[to_unsigned(index)]
            used_count = _add_item(table, item_code, 1.0, inverse_norm, item_surprisal, used_codes, used_count)
    return used_count


@kernel
def _add_item_sums(
    rows: Array, offsets: Array, item_codes: Array, sums: Array, table: Array, used_codes: Array, used_count: int
) -> int:
    """Adds lists of ItemExposure. Returns the new `used_count`."""
    for row in rows:
        for index in range(offsets[row], offsets[row + 1]):
            _prefetch_row(table, item_codes, index + _PREFETCH_DISTANCE)
            item_sums = sums[to_unsigned(index)]
            used_count = _add_item(
                table,
                item_codes[to_unsigned(index)],
                item_sums[SERVE_COUNT],
                item_sums[NORMALIZED_SUM],
                item_sums[SURPRISAL_SUM],
                used_codes,
                used_count,
            )
    return used_count


@kernel
def _drain_table(table: Array, item_codes: Array, sums: Array) -> None:
    """Copies the table rows of `item_codes` into `sums`, and zeroes them."""
    for index in range(len(item_codes)):
        _prefetch_row(table, item_codes, index + _PREFETCH_DISTANCE)
        row_offset = item_codes[index] * _TABLE_COLUMN_COUNT
        for column in range(EXPOSURE_COLUMN_COUNT):
            sums[index, column] = table[to_unsigned(row_offset + column)]
        for column in range(_TABLE_COLUMN_COUNT):
            table[to_unsigned(row_offset + column)] = 0


@dataclass(frozen=True)
class PaneCheckpoint:
    """Run r belongs to `segments[r]`, and has the rows of `exposure` from `offsets[r]` to `offsets[r + 1]`."""

    segments: Array
    offsets: Array
    exposure: Annotated[Chunks[ItemExposure], SnapshotKey("shown")]


@dataclass(frozen=True, eq=False)
class _SegmentItemLists(Columns):
    segment: Array  # int32
    items: RaggedArray[ExposureColumns]


class _ExposurePane:
    def __init__(self, accumulator: ItemAccumulator) -> None:
        self.buffered_row_count = 0  # an estimate of the buffer's memory, in rows
        self.is_complete = False  # True once a later pane exists. A complete pane is compacted to one run per segment.
        self._accumulator = accumulator
        self._runs_by_segment: dict[int, list[ItemExposure]] = {}
        self._buffer: list[_SegmentItemLists] = []

    def add_chunk(self, chunk: _SegmentItemLists) -> None:
        if item_count := len(chunk.items.values.item):
            self._buffer.append(chunk)
            self.buffered_row_count += item_count + len(chunk) + _CHUNK_OVERHEAD_ROWS

    def flush_buffer(self) -> None:
        """Sums the buffered rows into runs."""
        # Chunks of ListedItems and of ItemExposure cannot be concatenated with each other.
        for _, chunks in groupby(self._buffer, lambda chunk: type(chunk.items.values)):
            rows = _SegmentItemLists.concat(list(chunks))
            order = rows.segment.argsort(kind="stable")
            sorted_segments = rows.segment[order]
            segment_boundaries = (np.flatnonzero(np.diff(sorted_segments)) + 1).tolist()
            for start, end in pairwise([0, *segment_boundaries, len(order)]):
                self._accumulator.add_rows(rows.items, order[start:end])
                self._finish_run(self._runs_by_segment.setdefault(int(sorted_segments[start]), []))
        self._buffer = []
        self.buffered_row_count = 0

    def get_runs(self, segment: int) -> list[ItemExposure]:
        self.flush_buffer()
        runs = self._runs_by_segment.get(segment, [])
        if len(runs) > 1 and self.is_complete:
            self._finish_run(runs)
        return runs

    def remove_segment(self, segment: int) -> None:
        self.flush_buffer()
        self._runs_by_segment.pop(segment, None)

    def mark_items(self, is_in_use: Array) -> None:
        buffered_items = (chunk.items.values for chunk in self._buffer)
        for items in chain(*self._runs_by_segment.values(), buffered_items):
            is_in_use[items.item] = True

    def create_checkpoint(self) -> PaneCheckpoint:
        self.flush_buffer()
        segments = np.array([segment for segment, runs in self._runs_by_segment.items() for _ in runs], np.int32)
        runs = list(chain(*self._runs_by_segment.values()))
        offsets = compute_offsets(np.array(list(map(len, runs)), np.int64))
        return PaneCheckpoint(segments, offsets, Chunks([ItemExposure.make_empty(), *runs]))

    def add_saved_pane(self, checkpoint: PaneCheckpoint) -> None:
        exposure = ItemExposure.concat(checkpoint.exposure)
        run_bounds = pairwise(checkpoint.offsets.tolist())
        for segment, (start, end) in zip(checkpoint.segments.tolist(), run_bounds, strict=True):
            self._accumulator.add_exposure(exposure[start:end])
            self._finish_run(self._runs_by_segment.setdefault(segment, []))

    def _finish_run(self, runs: list[ItemExposure]) -> None:
        """Appends the accumulator's total to `runs`, after it has absorbed the last runs that are short enough."""
        while runs and (self.is_complete or len(runs[-1]) <= max(2 * len(self._accumulator), _SHORT_RUN_LENGTH)):
            self._accumulator.add_exposure(runs.pop())
        if len(self._accumulator):
            runs.append(self._accumulator.pop_total())


class ExposureWindows:
    def __init__(self, window_lengths: list[int], accumulator: ItemAccumulator) -> None:
        self.accumulator = accumulator
        self._window_lengths = set(window_lengths)
        self._windows = PanedWindows(window_lengths, lambda: _ExposurePane(accumulator))

    def add_rows(
        self, timestamps: Array, segments: Array, item_lists: RaggedArray[ExposureColumns], watermark: int
    ) -> None:
        """Buffers the rows, which must be in time order. The arrays are not copied, so they must not change."""
        rows = _SegmentItemLists(segments, item_lists)
        for pane, row_range in self._windows.assign_rows(timestamps, watermark):
            pane.add_chunk(rows[row_range])
        buffer_limit = _BUFFERED_ROWS_PER_ITEM * self.accumulator.get_code_limit()
        buffer_limit = min(max(buffer_limit, _MIN_BUFFER_LIMIT), _MAX_BUFFER_LIMIT)
        for panes in map(self._windows.get_panes, self._window_lengths):
            newest_start = max(panes, default=0)
            for pane_start, pane in panes.items():
                pane.is_complete = pane_start < newest_start
            while sum(pane.buffered_row_count for pane in panes.values()) > buffer_limit:
                oldest_start = min(pane_start for pane_start, pane in panes.items() if pane.buffered_row_count)
                panes[oldest_start].flush_buffer()

    def get_runs(
        self, window_ms: int, segments: Iterable[int], start: int | None = None, end: int | None = None
    ) -> list[ItemExposure]:
        """Returns the runs of `segments`, from those panes of the window whose start is in [`start`, `end`)."""
        panes = [
            pane
            for pane_start, pane in self._windows.get_panes(window_ms).items()
            if (start is None or pane_start >= start) and (end is None or pane_start < end)
        ]
        return [run for segment in segments for pane in panes for run in pane.get_runs(segment)]

    def merge_runs(self, runs: Sequence[ItemExposure]) -> ItemExposure:
        for run in runs:
            self.accumulator.add_exposure(run)
        return self.accumulator.pop_total()

    def remove_segment(self, segment: int) -> None:
        for pane in self._windows:
            pane.remove_segment(segment)

    def mark_items(self, is_in_use: Array) -> None:
        """Sets `is_in_use` for every item code that a pane refers to, so that the code is not freed."""
        for pane in self._windows:
            pane.mark_items(is_in_use)

    def create_checkpoint(self) -> dict[int, dict[int, PaneCheckpoint]]:
        return self._windows.create_checkpoint(_ExposurePane.create_checkpoint)

    def restore(self, checkpoint: dict[int, dict[int, PaneCheckpoint]], watermark: int) -> None:
        self._windows.restore(checkpoint, watermark, _ExposurePane.add_saved_pane)
