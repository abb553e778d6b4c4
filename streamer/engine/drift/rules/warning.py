"""The warning rule: a window's mean is further from its expected value than noise and ordinary days explain."""

import math
from typing import NamedTuple

from streamer.columnar.columns import Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.drift.comparison import Comparison
from streamer.engine.drift.prefix_sums import Span
from streamer.engine.drift.time_units import MINUTES_PER_WEEK
from streamer.engine.drift.windows import FIRST_SLOW_WINDOW

WARNING_Z_SCORE = 4.8
STARTUP_DAYS = 2  # Until a series has completed this many days, its daily pattern is unknown.
SLOW_WINDOW_STARTUP_MINUTES = 2 * MINUTES_PER_WEEK  # from the last reset of the baseline
MAX_MIRRORED_FALL = 0.8  # caps the rise that mirrors a fall, which would be infinite at 100%


class WarningTest(NamedTuple):
    """The result of the warning rule for one window. All but `normalized_deviation` are in the metric's unit."""

    deviation: float  # the window's mean minus its expected value
    fall_threshold: float  # positive; infinite if this window cannot warn
    rise_threshold: float
    normalized_deviation: float  # |deviation| / the threshold on its side. The rule fires above 1.


@kernel_helper
def run_warning_test(series: Record, window_index: int, window: Span, comparison: Comparison) -> WarningTest:
    """Measures the window's deviation against the thresholds for a fall and a rise. Relative to the scale, they are

        fall = max(√((z · robust standard error / scale)² + learned fall²), minimum fall)
        rise = max(fall / (1 − fall), learned change, minimum rise)

    So a rise counts by the fall that would undo it: a doubling is as large as a fall of 50%.
    """
    thresholds = series["thresholds"]
    is_startup = series["completed_day_count"] < STARTUP_DAYS
    learned_change = series["learned_thresholds"]["warning"][window_index]
    # No fall can exceed 100%, so the learned change is taken relative to the midpoint of the two levels.
    learned_fall = learned_change / (1 + learned_change / 2) if learned_change < math.inf else learned_change
    sampling_noise = WARNING_Z_SCORE * comparison.robust_standard_error / comparison.scale

    min_fall = thresholds["min_warning_fall"][window_index]
    min_rise = thresholds["min_warning_rise"]
    if comparison.reference.is_prior or not _has_weekly_pattern(series, window_index, window):
        min_fall = max(min_fall, thresholds["max_weekly_effect"])
    if is_startup:
        min_fall = max(min_fall, thresholds["startup_min_fall"])
        min_rise = max(min_rise, thresholds["startup_min_rise"])

    relative_fall = max(math.sqrt(sampling_noise**2 + learned_fall**2), min_fall)
    mirrored_rise = relative_fall / (1 - min(relative_fall, MAX_MIRRORED_FALL))
    relative_rise = max(mirrored_rise, learned_change, min_rise)

    fall_threshold = max(relative_fall * comparison.scale, thresholds["min_absolute_change"])
    rise_threshold = max(relative_rise * comparison.scale, thresholds["min_absolute_change"])
    deviation = window.mean - comparison.expected
    normalized_deviation = max(deviation / rise_threshold, -deviation / fall_threshold)
    return WarningTest(deviation, fall_threshold, rise_threshold, normalized_deviation)


@kernel_helper
def _has_weekly_pattern(series: Record, window_index: int, window: Span) -> bool:
    """Returns whether enough history precedes `window` to forecast the effect of the day of the week."""
    if window_index < FIRST_SLOW_WINDOW:
        return bool(window.start_minute >= series["first_week_end_minute"])
    return bool(window.start_minute >= series["baseline_reset_minute"] + SLOW_WINDOW_STARTUP_MINUTES)
