"""Estimates what a window's mean should be, and the standard error of the difference. The rules apply the thresholds.

A window has one of three references:

| Reference | Used for | Detects |
|---|---|---|
| the *preceding span*: the observations just before the window | all but the slow windows | steps |
| the *prior*: a range of levels from siblings, or from before a reset | those, while that span is too short | steps |
| the *baseline*: the level of earlier days | the slow windows | slow trends |

Each reference gives two forecasts. The first uses the daily pattern, and the second the weekly pattern too. For the
prior, they are its two ends. Any mean between the two forecasts is as expected.
"""

import math
from typing import NamedTuple

from streamer.columnar.columns import Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.drift.ordinary_levels import estimate_median_mean
from streamer.engine.drift.prefix_sums import Span, find_span
from streamer.engine.drift.series import STATE_NORMAL
from streamer.engine.drift.windows import (
    DISPLAY_WINDOW,
    FIRST_SLOW_WINDOW,
    MAX_WINDOW_MINUTES,
    WINDOW_MIN_MINUTES,
    WINDOW_MIN_OBSERVATIONS,
)

# The preceding span aims at this size, and at this multiple of the window's size.
PRECEDING_TARGET_OBSERVATIONS = 200
PRECEDING_TARGET_MINUTES = 60
PRECEDING_TO_WINDOW_RATIO = 2
PRECEDING_MIN_OBSERVATIONS = 32  # It also needs half of the window's minimum count.

_EPSILON = 1e-12  # keeps a constant series from dividing by 0


class Reference(NamedTuple):
    """What a window is compared with. Means and forecasts are in the metric's unit."""

    mean: float  # NaN if there is no reference yet
    forecast: float
    alternative_forecast: float
    variance: float  # of one observation
    observation_count: float  # infinite for the prior and the baseline, which are taken as exact
    start_minute: float  # of the preceding span; 0 for the other references
    is_prior: bool


class Comparison(NamedTuple):
    """A window's expected value and uncertainty, in the metric's unit."""

    reference: Reference
    expected_low: float  # the range between the two forecasts
    expected_high: float
    expected: float  # the value in that range that is nearest to the window's mean
    long_run_mean: float  # the mean of all kept observations, or the pre-incident level, at this time of day
    scale: float  # A relative change is a share of this.
    standard_error: float
    robust_standard_error: float


@kernel_helper
def compare_window(series: Record, window_index: int, window: Span, history: Span) -> Comparison:
    """Compares `window` with its reference. `history` covers all observations that are kept.

    With n observations in the window and m in the reference, and s² for the variance of one observation:

        standard_error²        = max(s²_reference · (1/n + 1/m), s²_history / n)
        robust_standard_error² = s²_reference · (1/n + 1/m) + max(s²_window − s²_reference, 0) / n

    The first is that of a two-sample z-test under the null hypothesis. The second is Welch's, with the window's
    variance taken as at least the reference's. One outlier raises it as much as it moves the mean, so one outlier is
    never significant.
    """
    thresholds = series["thresholds"]
    reference = _select_reference(series, window_index, window, history)

    is_normal = series["state"] == STATE_NORMAL
    long_run_level = history.mean / history.daily_factor if is_normal else series["pre_incident_level"]
    long_run_mean = min(long_run_level * window.daily_factor, thresholds["range_high"])
    scale = _estimate_scale(thresholds, reference, long_run_mean)

    max_forecast_gap = math.inf if reference.is_prior else thresholds["max_weekly_effect"] * scale
    lower_forecast = min(reference.forecast, reference.alternative_forecast)
    upper_forecast = max(reference.forecast, reference.alternative_forecast)
    expected_low = min(max(lower_forecast, reference.forecast - max_forecast_gap), thresholds["range_high"])
    expected_high = min(upper_forecast, reference.forecast + max_forecast_gap, thresholds["range_high"])
    # A reference far above the median level is an unreported rise, and must not become the level that a fall expects.
    median_mean = estimate_median_mean(series, window.daily_factor, math.inf)
    expected_low = min(expected_low, median_mean * (1 + thresholds["max_weekly_effect"]))

    count = window.observation_count
    null_variance = reference.variance * (1 / count + 1 / reference.observation_count)
    excess_variance = max(window.variance - reference.variance, 0.0) / count
    return Comparison(
        reference=reference,
        expected_low=expected_low,
        expected_high=expected_high,
        expected=min(max(window.mean, expected_low), expected_high),
        long_run_mean=long_run_mean,
        scale=scale,
        standard_error=math.sqrt(max(null_variance, history.variance / count)) + _EPSILON,
        robust_standard_error=math.sqrt(null_variance + excess_variance),
    )


@kernel_helper
def _select_reference(series: Record, window_index: int, window: Span, history: Span) -> Reference:
    if window_index >= FIRST_SLOW_WINDOW:
        return _build_baseline_reference(series, window, history)
    min_count = max(PRECEDING_MIN_OBSERVATIONS, WINDOW_MIN_OBSERVATIONS[window_index] / 2)
    preceding = _find_preceding_span(series, window_index, window, min_count)
    if preceding.observation_count >= min_count and preceding.duration_minutes >= WINDOW_MIN_MINUTES[window_index]:
        return _build_preceding_reference(window, preceding)
    return _build_prior_reference(series, window_index, window, history)


@kernel_helper
def _find_preceding_span(series: Record, window_index: int, window: Span, min_count: float) -> Span:
    target_count = max(PRECEDING_TARGET_OBSERVATIONS, PRECEDING_TO_WINDOW_RATIO * WINDOW_MIN_OBSERVATIONS[window_index])
    target_minutes = max(PRECEDING_TARGET_MINUTES, PRECEDING_TO_WINDOW_RATIO * WINDOW_MIN_MINUTES[window_index])
    preceding = find_span(series, window.start_tick, target_count, target_minutes)
    if preceding.duration_minutes > MAX_WINDOW_MINUTES:  # Over weeks, a gradual trend would look like a step.
        return find_span(series, window.start_tick, min_count, MAX_WINDOW_MINUTES)
    return preceding


@kernel_helper
def _build_preceding_reference(window: Span, preceding: Span) -> Reference:
    """forecast = preceding mean · the window's seasonal factor / the preceding span's seasonal factor"""
    return Reference(
        mean=preceding.mean,
        forecast=preceding.mean * window.daily_factor / preceding.daily_factor,
        alternative_forecast=preceding.mean * window.combined_seasonal_factor / preceding.combined_seasonal_factor,
        variance=preceding.variance,
        observation_count=preceding.observation_count,
        start_minute=preceding.start_minute,
        is_prior=False,
    )


@kernel_helper
def _build_prior_reference(series: Record, window_index: int, window: Span, history: Span) -> Reference:
    """forecast = prior level · the window's daily factor

    A window longer than DISPLAY_WINDOW gets no reference, unless its observations are lists rather than visits.
    """
    has_reference = window_index <= DISPLAY_WINDOW or series["thresholds"]["observes_every_list"]
    forecast = series["prior_low_level"] * window.daily_factor if has_reference else math.nan
    return Reference(
        mean=forecast,
        forecast=forecast,
        alternative_forecast=series["prior_high_level"] * window.daily_factor,
        variance=history.variance,
        observation_count=math.inf,
        start_minute=0.0,
        is_prior=True,
    )


@kernel_helper
def _build_baseline_reference(series: Record, window: Span, history: Span) -> Reference:
    """forecast = baseline level · the window's seasonal factor"""
    forecast = series["baseline_level"] * window.daily_factor
    return Reference(
        mean=forecast,
        forecast=forecast,
        alternative_forecast=series["weekly_baseline_level"] * window.combined_seasonal_factor,
        variance=history.variance,
        observation_count=math.inf,
        start_minute=0.0,
        is_prior=False,
    )


@kernel_helper
def _estimate_scale(thresholds: Record, reference: Reference, long_run_mean: float) -> float:
    """Returns the denominator of relative changes: the magnitude of the reference, kept away from 0.

    scale = max(|reference mean|, |forecast|, |long-run mean| / 2, s if values can be negative, min_absolute_change)

    It is 1 for a metric whose changes are absolute.
    """
    if thresholds["are_changes_absolute"]:
        return 1.0
    magnitude = max(abs(reference.mean), abs(reference.forecast), abs(long_run_mean) / 2)
    standard_deviation = math.sqrt(reference.variance) if thresholds["range_low"] < 0 else 0.0
    return float(max(magnitude, standard_deviation, thresholds["min_absolute_change"], _EPSILON))
