"""Each window's sums by segment and item equal those of a naive dict, regardless of when rows are summed or merged."""

import random
from collections import defaultdict

import numpy as np
import pytest

from streamer.columnar.columns import RaggedArray, compute_offsets
from streamer.columnar.serialization import deserialize, serialize
from streamer.engine.aggregate import exposure as item_exposure
from streamer.engine.aggregate.exposure import ExposureWindows, ItemAccumulator, PaneCheckpoint
from streamer.engine.aggregate.partial import ItemExposure, ListedItems

WINDOW_LENGTHS = [100, 1000]
SEGMENTS = range(-1, 3)


def make_random_rows(rng, item_count, start, end):
    """Returns the arguments of `add`, and the same data as (time, segment, item, sums) rows."""
    lengths = np.array([rng.randrange(6) for _ in range(rng.randrange(12))], np.int64)
    times = np.array(sorted(rng.randrange(start, end) for _ in lengths), np.int64)
    segments = np.array([rng.choice(SEGMENTS) for _ in lengths], np.int32)
    items = np.array([rng.randrange(item_count) for _ in range(lengths.sum())], np.int32)
    sums = np.array([[rng.randrange(9) for _ in range(3)] for _ in items], float).reshape(-1, 3)
    shown = ItemExposure(items, sums)
    if rng.random() < 0.7:
        sums[:, 0], sums[:, 1] = 1, lengths.repeat(lengths) ** -0.5
        shown = ListedItems(items, sums[:, 2].astype(np.float32))
    new_rows = zip(times.repeat(lengths), segments.repeat(lengths), items.tolist(), sums, strict=True)
    return (times, segments, RaggedArray(compute_offsets(lengths), shown), end), list(new_rows)


def compute_expected_sums(rows, segment, window_length, watermark):
    totals = defaultdict(lambda: np.zeros(3))
    pane_length = window_length // 10
    window_start = (watermark - window_length) // pane_length * pane_length
    for time, row_segment, item, sums in rows:
        if row_segment == segment and time >= window_start:
            totals[item] += sums
    return [pytest.approx((item, *totals[item])) for item in sorted(totals)]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_window_sums_equal_the_naive_sums(seed, monkeypatch):
    rng = random.Random(seed)
    item_count = 1
    watermark = 0
    rows = []
    monkeypatch.setattr(item_exposure, "_MIN_BUFFER_LIMIT", rng.choice([0, 500, 10**6]))
    monkeypatch.setattr(item_exposure, "_SHORT_RUN_LENGTH", rng.choice([0, 256]))
    accumulator = ItemAccumulator(lambda: item_count)
    windows = ExposureWindows(WINDOW_LENGTHS, accumulator)
    for _ in range(150):
        item_count += rng.randrange(2)
        start = watermark
        watermark += rng.randint(1, 30)
        arguments, new_rows = make_random_rows(rng, item_count, start, watermark)
        windows.add_rows(*arguments)
        rows += new_rows
        action = rng.random()
        segment = rng.choice(SEGMENTS)
        window_length = rng.choice(WINDOW_LENGTHS)
        if action < 0.03:
            windows.remove_segment(segment)
            rows = [row for row in rows if row[1] != segment]
        elif action < 0.06:
            checkpoint = deserialize(dict[int, dict[int, PaneCheckpoint]], serialize(windows.create_checkpoint()))
            windows = ExposureWindows(WINDOW_LENGTHS, accumulator)
            windows.restore(checkpoint, watermark)
        elif action < 0.25:
            is_in_use = np.zeros(item_count, bool)
            windows.mark_items(is_in_use)
            total = windows.merge_runs(windows.get_runs(window_length, [segment]))
            actual = sorted((item, *sums) for item, sums in zip(total.item.tolist(), total.sums, strict=True))
            assert actual == compute_expected_sums(rows, segment, window_length, watermark)
            assert is_in_use[total.item].all()
