"""An external sort by timestamp. Sorted runs that exceed the memory budget are spilled to memory-mapped files.

Every event that was added is in one of three stages: in an unsorted batch, in the runs that the background thread is
sorting, or in the reorder buffer, which merges the runs. At most one background sort is in flight.
"""

import mmap
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from streamer.columnar.columns import Array, Columns, NamedColumns
from streamer.errors import OutputError
from streamer.event_time.list_assembly import separate_fragments
from streamer.event_time.reorder_buffer import ReorderBuffer
from streamer.event_time.time_queue import sort_by_time
from streamer.model.events import MAX_TIMESTAMP, InteractionBatch, RecommendationBatch

MEMORY_BUDGET_BYTES = 256 * 2**20
_IN_MEMORY_RUN_COUNT = 8  # This many runs fit in the memory budget.
_ALIGNMENT_BYTES = 8

type EventBatch = InteractionBatch | RecommendationBatch


class ExternalSorter:
    """Collects batches into large sorted runs, and adds those to the reorder buffer."""

    def __init__(self, buffer: ReorderBuffer, executor: Executor) -> None:
        """`executor` sorts one run while the caller reads the next."""
        self._buffer = buffer
        self._executor = executor
        self._unsorted_batches: list[EventBatch] = []
        self._unsorted_bytes = 0
        self._background_sort: Future[list[EventBatch]] | None = None
        self._pending_event_count = 0  # the events that are not yet in the buffer
        self._earliest_since_flush = MAX_TIMESTAMP
        # These two count all batches that were ever added. Their ratio is the mean size of an event.
        self._total_bytes = 0
        self._total_event_count = 0

    def __len__(self) -> int:
        """Counts the events that are pending here or are in the buffer."""
        return self._pending_event_count + len(self._buffer)

    @property
    def earliest_timestamp(self) -> int:
        return min(self._earliest_since_flush, self._buffer.earliest_timestamp)

    @property
    def is_spilling(self) -> bool:
        """Whether `len(self)` events of the mean size exceed MEMORY_BUDGET_BYTES."""
        return len(self) * self._total_bytes > MEMORY_BUDGET_BYTES * self._total_event_count

    def add_batch(self, batch: EventBatch) -> None:
        if not len(batch):
            return
        size_bytes = sum(array.nbytes for array in _iterate_arrays(batch))
        self._unsorted_batches.append(batch)
        self._unsorted_bytes += size_bytes
        self._pending_event_count += len(batch)
        self._total_bytes += size_bytes
        self._total_event_count += len(batch)
        self._earliest_since_flush = min(self._earliest_since_flush, int(batch.time.min()))
        if self._unsorted_bytes >= MEMORY_BUDGET_BYTES // _IN_MEMORY_RUN_COUNT:
            self._collect_background_sort()
            self._background_sort = self._executor.submit(_sort_into_runs, self._drain_unsorted(), self.is_spilling)

    def flush(self) -> None:
        """Moves all pending events into the buffer."""
        self._collect_background_sort()
        self._add_runs_to_buffer(_sort_into_runs(self._drain_unsorted(), spill=False))
        self._earliest_since_flush = MAX_TIMESTAMP

    def _drain_unsorted(self) -> list[EventBatch]:
        batches = self._unsorted_batches
        self._unsorted_batches = []
        self._unsorted_bytes = 0
        return batches

    def _collect_background_sort(self) -> None:
        """Waits for the sort in flight, if there is one, and adds its runs to the buffer."""
        future = self._background_sort
        self._background_sort = None
        if future:
            self._add_runs_to_buffer(future.result())

    def _add_runs_to_buffer(self, runs: list[EventBatch]) -> None:
        for run in runs:
            self._pending_event_count -= len(run)
            self._buffer.add(run)


def _sort_into_runs(batches: list[EventBatch], spill: bool) -> list[EventBatch]:
    """Returns up to three sorted runs: the interactions, the complete lists and the list fragments."""
    interaction_batches = [batch for batch in batches if isinstance(batch, InteractionBatch)]
    list_batches = [batch for batch in batches if isinstance(batch, RecommendationBatch)]
    runs: list[EventBatch] = []
    if interaction_batches:
        runs.append(sort_by_time(InteractionBatch.concat(interaction_batches)))
    if list_batches:
        # The buffer copies a run that mixes complete lists and fragments, which would load a spilled run into memory.
        runs += filter(len, separate_fragments(sort_by_time(RecommendationBatch.concat(list_batches))))
    return [_spill_run(run) for run in runs] if spill else runs


def _iterate_arrays(columns: Columns) -> Iterator[Array]:
    """Yields the arrays of `columns` and of its nested columns, depth first."""
    for column in (columns.arrays if isinstance(columns, NamedColumns) else vars(columns)).values():
        yield from _iterate_arrays(column) if isinstance(column, Columns) else [column]


def _replace_arrays[Run: Columns](columns: Run, arrays: Iterator[Array]) -> Run:
    """Returns an object with the structure of `columns` that holds `arrays`, in the order of `_iterate_arrays`."""
    if isinstance(columns, NamedColumns):
        return type(columns)({name: next(arrays) for name in columns.arrays})
    fields: list[Any] = [
        _replace_arrays(column, arrays) if isinstance(column, Columns) else next(arrays)
        for column in vars(columns).values()
    ]
    return type(columns)(*fields)


def _spill_run[Run: Columns](run: Run) -> Run:
    """Returns a copy of `run` whose arrays are mapped from a temporary file.

    The file is unlinked, so its space is freed with the arrays, even if the process is killed.
    """
    array_layouts = []
    try:
        with tempfile.TemporaryFile() as file:
            for array in _iterate_arrays(run):
                array_layouts.append((array.dtype, len(array), file.tell()))
                file.write(array.data)
                file.write(bytes(_ALIGNMENT_BYTES - array.nbytes % _ALIGNMENT_BYTES))
            file.flush()
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # Kernels accept only writable arrays.
    except OSError as error:
        raise OutputError(
            f"cannot write the temporary files for sorting in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR."
        ) from None
    arrays = (np.frombuffer(mapping, dtype, length, offset) for dtype, length, offset in array_layouts)
    return _replace_arrays(run, arrays)
