"""Prepares a process for a long run: tunes the interpreter, and compiles the kernels ahead of the first batch."""

import gc
import sys
from dataclasses import replace

import numpy as np

from streamer.columnar.columns import NamedColumns, RaggedArray, StringArray, make_empty_string_lists
from streamer.engine.engine import Engine
from streamer.formats.values.times import TimeRules, read_timestamps
from streamer.model.events import LABEL_SEPARATOR, RELEVANT, VERSION, InteractionBatch, RecommendationBatch, Step
from streamer.runtime.resources import tune_heap
from streamer.settings import Settings
from streamer.settings.values import DAY_MS

_GC_THRESHOLDS = 200_000, 20, 20
_SAMPLE_START_MS = 20_000 * DAY_MS
_SAMPLE_ROW_COUNT = 100
_SAMPLE_ADDRESS_SPACE_BYTES = 2**24


def tune_interpreter(is_in_fleet: bool = False) -> None:
    """Changes process-wide settings. Call it only in a process that runs nothing else, after all imports."""
    # Parsed messages are short-lived and have no cycles, but each one would count towards a garbage collection.
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)
    # The engine's threads need the GIL briefly between kernels, and by default would wait 5 ms for it each time.
    # A fleet member has more threads that contend for the GIL, and would spend too much time switching between them.
    sys.setswitchinterval(0.001 if is_in_fleet else 0.0001)
    # A fleet member's messages and sums are large and have different lifetimes, so they would fragment the heap.
    tune_heap(2**22 if is_in_fleet else 2**24)


def warm_up(settings: Settings) -> None:
    """Compiles the kernels, or loads them from the cache, by passing sample events through a temporary engine."""
    # Custom metrics must not be called with synthetic data, and they need no kernels.
    settings = replace(
        settings,
        enabled_metrics=None,
        drift_metrics=None,
        drift_floor=None,
        drift_ceiling=None,
        drift_page_metrics=None,
    )
    engine = Engine(settings, address_space=_SAMPLE_ADDRESS_SPACE_BYTES)
    for step in _make_sample_steps(settings):
        engine.apply_step(step)
        engine.build_report()
    read_timestamps(["1"], 1, TimeRules())
    Engine(settings, address_space=_SAMPLE_ADDRESS_SPACE_BYTES).restore(engine.create_checkpoint())


def _make_sample_steps(settings: Settings) -> tuple[Step, Step]:
    """Returns a step with interactions and one-item lists, and a final step that settles those lists."""
    row_count = _SAMPLE_ROW_COUNT
    ids = StringArray.from_strings([str(row) for row in range(row_count)])
    timestamps = _SAMPLE_START_MS + np.arange(row_count)
    interactions = InteractionBatch(
        time=timestamps, user=ids, item=ids, request=ids, kind=np.full(row_count, RELEVANT, np.uint8)
    )
    lists = RecommendationBatch(
        time=timestamps + row_count,
        user=ids,
        request=ids,
        labels=StringArray.from_strings([LABEL_SEPARATOR.join(settings.labels)] * row_count),
        items=RaggedArray(np.arange(row_count + 1), ids),
        margins=RaggedArray(np.zeros(row_count + 1, np.int64), np.empty(0)),
        rank=np.full(row_count, np.nan),
        source_tag=np.zeros(row_count, np.int32),
        item_labels=make_empty_string_lists(row_count),
        extras=NamedColumns({VERSION: np.full(row_count, b"1")}),
    )
    lists = lists[np.arange(row_count)]  # Selecting by an index array compiles the kernels that reordering needs.
    return (
        Step(interactions, lists, _SAMPLE_START_MS + 2 * row_count),
        Step(interactions[:0], lists[:0], _SAMPLE_START_MS + DAY_MS, is_final=True),
    )
