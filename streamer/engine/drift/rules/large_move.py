"""The large-move rule, which is the critical rule of each metric that `drift_page_metrics` names.

Nothing says which direction of such a metric is bad, or how its values are distributed. So the rule applies to both
directions, and keeps the warning rule's seasonal forecast, learned threshold and robust standard error.
"""

import math

from streamer.columnar.columns import Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.drift.comparison import Comparison
from streamer.engine.drift.rules.warning import STARTUP_DAYS, WARNING_Z_SCORE, WarningTest
from streamer.engine.drift.series import STATE_NORMAL
from streamer.engine.drift.thresholds import DISABLED
from streamer.engine.drift.windows import FIRST_SLOW_WINDOW


@kernel_helper
def compute_large_move_limits(
    series: Record, window_index: int, comparison: Comparison, warning: WarningTest
) -> tuple[float, float]:
    """Returns the values below and above which the window's mean is critical. Beyond the expected range, they lie

        fall = max(minimum critical fall · scale, the warning's threshold)
        rise = max(minimum critical rise · scale, learned change · scale, z · robust standard error)

    The rise does not mirror the fall, as a warning's does, because that would hide a rise from 0. While a warning is
    open, the pre-incident level takes the place of the expected range. A move that only undoes one in the other
    direction is not critical: it must end half as far beyond the long-run mean.
    """
    if window_index >= FIRST_SLOW_WINDOW or warning.fall_threshold == DISABLED:
        return -math.inf, math.inf
    thresholds = series["thresholds"]
    long_run_mean = comparison.long_run_mean
    fall_scale = max(comparison.scale, abs(long_run_mean))  # The scale follows an open warning's fall.
    fall = max(thresholds["min_critical_fall"] * fall_scale, warning.fall_threshold)

    relative_rise = max(thresholds["min_critical_rise"], series["learned_thresholds"]["warning"][window_index])
    relative_rise = max(relative_rise, thresholds["min_warning_rise"])
    if series["completed_day_count"] < STARTUP_DAYS:
        relative_rise = max(relative_rise, thresholds["startup_min_rise"])
    sampling_noise = WARNING_Z_SCORE * comparison.robust_standard_error
    rise = max(relative_rise * comparison.scale, sampling_noise, thresholds["min_absolute_change"])

    if series["state"] != STATE_NORMAL:
        return long_run_mean - fall, long_run_mean + rise
    low = comparison.expected_low - fall
    high = comparison.expected_high + rise
    if comparison.reference.is_prior:
        return low, high
    return min(low, long_run_mean - fall / 2), max(high, long_run_mean + rise / 2)
