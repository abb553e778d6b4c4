"""Measures the cost of a full snapshot, of incremental snapshots and of a compaction.

python -m benchmarks.snapshots [--rows 50000000]
"""

import argparse
import tempfile
import time
import tracemalloc

import numpy as np

from benchmarks.markdown import print_row
from benchmarks.speed.workloads import START_MS
from streamer.columnar.columns import RaggedArray, StringArray, make_empty_string_lists
from streamer.engine.engine import Engine
from streamer.model.events import LABEL_SEPARATOR, RELEVANT, InteractionBatch, RecommendationBatch
from streamer.runtime.runner import Runner
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS
from streamer.snapshots import chain
from streamer.snapshots.directory import SnapshotDirectory

HISTORY_MS = 29 * DAY_MS
FILL_STEP_MS = 6 * HOUR_MS
ITEM_COUNT = 400_000
INTERACTIONS_PER_USER = 20
INTERACTIONS_PER_LIST = 20
LIST_LENGTH = 10


class LoadGenerator:
    """Feeds `runner` with random events, at a rate of `row_count` interactions per HISTORY_MS."""

    def __init__(self, runner: Runner, row_count: int) -> None:
        self._runner = runner
        self._now_ms = START_MS
        self._interactions_per_ms = row_count / HISTORY_MS
        self._rng = np.random.default_rng(0)
        self._labels = StringArray.from_strings([LABEL_SEPARATOR.join("ab")])
        self._user_ids = _make_ids(row_count // INTERACTIONS_PER_USER)
        self._item_ids = _make_ids(ITEM_COUNT)

    def generate_events(self, duration_ms: int) -> None:
        """Adds the events of the next `duration_ms`, and advances the runner's watermark past them."""
        count = int(self._interactions_per_ms * duration_ms)
        timestamps = self._now_ms + np.sort(self._rng.integers(duration_ms, size=count))
        user_ids = self._user_ids[self._rng.integers(len(self._user_ids), size=count)]
        kinds = np.full(count, RELEVANT, np.uint8)
        self._runner.buffer.add(
            InteractionBatch(timestamps, user_ids, self._draw_items(count), StringArray.make_missing(count), kinds)
        )

        list_rows = np.arange(0, count, INTERACTIONS_PER_LIST)
        list_count = len(list_rows)
        lists = RecommendationBatch(
            time=timestamps[list_rows],
            user=user_ids[list_rows],
            request=StringArray.make_missing(list_count),
            labels=self._labels[np.zeros(list_count, np.int64)],
            items=RaggedArray(LIST_LENGTH * np.arange(list_count + 1), self._draw_items(LIST_LENGTH * list_count)),
            margins=RaggedArray(np.zeros(list_count + 1, np.int64), np.empty(0)),
            rank=np.full(list_count, np.nan),
            source_tag=np.zeros(list_count, np.int32),
            item_labels=make_empty_string_lists(list_count),
        )
        self._runner.buffer.add(lists)
        self._now_ms += duration_ms
        self._runner.advance_watermark(self._now_ms)

    def _draw_items(self, count: int) -> StringArray:
        """Returns `count` item ids, skewed towards low indices."""
        return self._item_ids[(ITEM_COUNT * self._rng.random(count) ** 3).astype(np.int64)]


def _make_ids(count: int) -> StringArray:
    return StringArray.from_strings([f"x{index}" for index in range(count)])


def measure_snapshot(name: str, runner: Runner, directory: SnapshotDirectory) -> None:
    """Writes one snapshot and prints its cost. Scoring is paused only while the checkpoint is created."""
    tracemalloc.start()
    start_cpu_seconds = time.thread_time()
    checkpoint = runner.create_checkpoint(allow_incremental=directory.accepts_incremental)
    pause_seconds = time.thread_time() - start_cpu_seconds
    size_bytes = directory.write_checkpoint(checkpoint)
    cpu_seconds = time.thread_time() - start_cpu_seconds
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print_row(
        name, f"{size_bytes / 1e6:,.0f} MB", f"{cpu_seconds:.2f}", f"{pause_seconds:.2f}", f"{peak_bytes / 1e6:,.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    runner = Runner(Engine(Settings(pair_sample=0.01)))
    generator = LoadGenerator(runner, parser.parse_args().rows)
    for _ in range(HISTORY_MS // FILL_STEP_MS):
        generator.generate_events(FILL_STEP_MS)
    print(f"{runner.build_report().size.rows:,} rows")
    print("| Snapshot | Written | CPU seconds | Of those, scoring is paused | Extra memory |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as path, SnapshotDirectory(path) as directory:
        for name in ("full", "incremental", "incremental", "compaction"):
            if name == "compaction":
                chain._MAX_INCREMENTAL_FILES = 0
            generator.generate_events(MINUTE_MS)
            measure_snapshot(name, runner, directory)


if __name__ == "__main__":
    main()
