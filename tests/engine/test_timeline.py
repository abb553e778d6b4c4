"""The timeline's means equal the means that are computed directly from the lists."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from streamer.engine.timeline import MAX_POINT_COUNT, PLOT_RANGES_MS, Timeline
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS
from tests.web.fakes import ALS, CLOCK_MS, REPORT, TRENDING, make_segment

WINDOWS = {"5m": 5 * MINUTE_MS, "1h": HOUR_MS}


def make_report(watermark, *labels_and_values):
    """Each segment is a pair of its labels and the novelty values of all its lists so far."""
    segments = [
        replace(make_segment(labels, 0), lists=len(values), totals={"novelty": (sum(values), len(values))})
        for labels, values in labels_and_values
        if len(values)
    ]
    return replace(REPORT, clock=watermark, segments=tuple(segments))


@pytest.mark.parametrize(("seed", "duration_ms"), [(1, 3 * HOUR_MS), (2, 2 * DAY_MS), (3, 400 * DAY_MS)])
def test_each_point_is_the_mean_of_its_lists_regardless_of_downsampling(seed, duration_ms):
    rng = np.random.default_rng(seed)
    timeline = Timeline(WINDOWS)
    times = CLOCK_MS + np.sort(rng.integers(0, duration_ms, 6000))
    novelty = rng.random(len(times))
    is_als = (rng.random(len(times)) < 0.3) & (times > CLOCK_MS + duration_ms / 3)
    end_ms = CLOCK_MS + duration_ms
    sample_times = CLOCK_MS + np.sort(rng.integers(0, duration_ms, 600))
    for watermark in [CLOCK_MS, *sample_times.tolist(), end_ms]:
        is_served = times < watermark
        timeline.add_report(
            make_report(watermark, (ALS, novelty[is_served & is_als]), (TRENDING, novelty[is_served & ~is_als]))
        )
    for labels, is_selected in ((ALS, is_als), (ALS | {"model": "*"}, True)):
        for range_ms in (None, *PLOT_RANGES_MS.values()):
            edges, values, _ = timeline.compute_plot_series(labels, range_ms)
            start_ms = CLOCK_MS + max(duration_ms - (range_ms or duration_ms), 0)
            assert edges[0] <= start_ms < edges[-1] == end_ms
            assert len(edges) <= MAX_POINT_COUNT + 3
            values_by_point = [
                novelty[is_selected & (start <= times) & (times < end)] for start, end in pairwise(edges)
            ]
            np.testing.assert_allclose(
                values["novelty"], [point.mean() if len(point) else np.nan for point in values_by_point]
            )


def test_a_segment_reset_and_a_watermark_rollback_leave_no_spurious_point():
    timeline = Timeline(WINDOWS)
    for minute, values in ((0, []), (1, [2, 2, 2]), (5, [2, 2, 2, 9]), (2, [5]), (3, [5, 7])):
        timeline.add_report(make_report(CLOCK_MS + minute * MINUTE_MS, (ALS, values)))
    assert timeline.compute_plot_series(ALS).values["novelty"].tolist() == [2, 5, 7]
