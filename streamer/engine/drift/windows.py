"""The trailing windows in which a series is tested. Short ones react fast, and long ones detect small changes.

A window is the shortest span of the latest observations that has both a minimum count and a minimum duration. So the
windows of a busy segment go by time, and those of a thin segment reach further back.
"""

import numpy as np

from streamer.columnar.columns import Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.drift.prefix_sums import Span, find_span
from streamer.engine.drift.time_units import MINUTES_PER_DAY, MINUTES_PER_HOUR

# Both are indexed by `window_index`.
WINDOW_MIN_OBSERVATIONS = np.array([3, 4, 6, 8, 16, 32, 64, 128, 256, 512, 128, 128])
WINDOW_MIN_MINUTES = np.array([1, 1, 2, 2, 4, 8, 16, 32, 64, 128, 6 * MINUTES_PER_HOUR, MINUTES_PER_DAY])
WINDOW_COUNT = len(WINDOW_MIN_OBSERVATIONS)
MAX_WINDOW_MINUTES = 4 * MINUTES_PER_DAY

SHORTEST_WINDOW = 0
FIRST_RELIABLE_WINDOW = 3  # Windows before this one are *small samples*, with fewer than 8 observations.
DISPLAY_WINDOW = 6  # A verdict shows this window's mean while there is no incident.
FIRST_SLOW_WINDOW = 10  # The *slow* windows, of 6 and 24 hours, are compared with earlier days.


@kernel_helper
def summarize_window(series: Record, window_index: int) -> Span:
    min_count = WINDOW_MIN_OBSERVATIONS[window_index]
    return find_span(series, series["tick_count"], min_count, WINDOW_MIN_MINUTES[window_index])


@kernel_helper
def is_window_complete(window: Span, window_index: int) -> bool:
    """Returns whether `window` has its minimum count and duration, and does not reach back too far."""
    has_count = window.observation_count >= WINDOW_MIN_OBSERVATIONS[window_index]
    return bool(has_count and WINDOW_MIN_MINUTES[window_index] <= window.duration_minutes < MAX_WINDOW_MINUTES)
