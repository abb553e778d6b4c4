"""The critical rule: a window's mean is far below its reference.

The rule uses no seasonal forecast, only the reference's mean and the levels in `ordinary_levels`. It applies during a
warning too, so that an open warning cannot hide a collapse.
"""

import math

from streamer.columnar.columns import Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.drift.comparison import Comparison
from streamer.engine.drift.ordinary_levels import estimate_median_mean, find_recurring_ratio
from streamer.engine.drift.prefix_sums import Span, summarize_span
from streamer.engine.drift.series import STATE_NORMAL, STATE_WARNING_FALL
from streamer.engine.drift.thresholds import DISABLED
from streamer.engine.drift.time_units import DAYS_PER_WEEK
from streamer.engine.drift.windows import FIRST_RELIABLE_WINDOW, FIRST_SLOW_WINDOW, WINDOW_MIN_OBSERVATIONS

CRITICAL_Z_SCORE = 4.8
SMALL_SAMPLE_Z_SCORE = 3.5
SMALL_SAMPLE_MARGIN_Z_SCORE = 1.5  # A margin above √2 keeps one outlier from firing the rule.
# Factors on the learned threshold.
FIRST_WEEK_FACTOR = 1.4
SINGLE_TEST_FACTOR = 0.5  # The threshold allows for thousands of tests, but a new model's first window is only one.
MIN_ESCALATION_FALL = 0.25

_NO_LIMIT = -math.inf


@kernel_helper
def compute_critical_limit(series: Record, window_index: int, window: Span, comparison: Comparison) -> float:
    """Returns the value below which the window's mean is critical, or −∞ if the rule does not apply.

        limit = (reference mean − critical fall) · (1 − tolerance)

    The tolerance is 0 unless a new model is compared with its siblings. The limit is then lowered so that the end of a
    rise is not critical, raised so that a falling warning can escalate, and lowered during a recurring fall.
    """
    thresholds = series["thresholds"]
    reference = comparison.reference
    if thresholds["min_critical_fall"] == DISABLED or window_index >= FIRST_SLOW_WINDOW:
        return _NO_LIMIT

    tolerance = series["new_model_tolerance"] if reference.is_prior else 0.0
    is_new_model = tolerance > 0
    is_single_test = is_new_model and window.start_tick == series["first_tick"]  # It has all observations.
    # A small sample says little about a new model, or about a mix of models, where all of it may come from one model.
    if _is_small_sample(window) and not is_single_test and (is_new_model or series["is_group"]):
        return _NO_LIMIT

    learned_fall = series["learned_thresholds"]["critical"][window_index]
    adjusted_learned_fall = learned_fall * _get_learned_fall_factor(series, is_single_test)
    critical_fall = _compute_critical_fall(series, window, comparison, adjusted_learned_fall, comparison.scale)
    limit = reference.mean - critical_fall
    limit -= tolerance * max(limit, 0)

    # A fall that only undoes a rise is not critical: it is measured from at most just above the ordinary mean.
    median_mean = estimate_median_mean(series, window.daily_factor, comparison.long_run_mean)
    ordinary_mean = min(comparison.long_run_mean, median_mean)
    if series["state"] != STATE_NORMAL or not reference.is_prior:
        limit = min(limit, ordinary_mean + _compute_min_effect(thresholds, comparison.scale) / 2 - critical_fall)
    # For all models together, a gradual fall is an A/B test that ramps up, so it does not escalate.
    if series["state"] == STATE_WARNING_FALL and not series["is_group"]:
        limit = max(limit, _compute_escalation_limit(series, ordinary_mean, learned_fall))

    recurring_ratio = find_recurring_ratio(series, window.start_minute)
    if recurring_ratio < 1:  # The fall is measured from the level that the same hours had in earlier weeks.
        recurring_mean = recurring_ratio * median_mean
        further_fall = _compute_critical_fall(series, window, comparison, adjusted_learned_fall, recurring_mean)
        limit = min(limit, recurring_mean - further_fall)
    return float(limit)


@kernel_helper
def _compute_min_effect(thresholds: Record, scale: float) -> float:
    return float(max(thresholds["min_critical_fall"] * scale, thresholds["min_absolute_change"]))


@kernel_helper
def _is_small_sample(window: Span) -> bool:
    return bool(window.observation_count < WINDOW_MIN_OBSERVATIONS[FIRST_RELIABLE_WINDOW])


@kernel_helper
def _get_learned_fall_factor(series: Record, is_single_test: bool) -> float:
    if is_single_test:
        return SINGLE_TEST_FACTOR
    if series["completed_day_count"] < DAYS_PER_WEEK:
        return FIRST_WEEK_FACTOR
    return 1.0


@kernel_helper
def _compute_critical_fall(
    series: Record, window: Span, comparison: Comparison, learned_fall: float, scale: float
) -> float:
    """Returns the smallest fall that is unusual, large and significant. `learned_fall` is relative to `scale`.

        fall = max(learned_fall · scale, minimum effect + margin, z · standard error)

    The margin is one standard error. In a small sample of a surprisal, the observations must also agree with each
    other: the margin is at least 1.5 standard errors as estimated from the differences within the window.
    """
    z_score = CRITICAL_Z_SCORE
    margin = comparison.standard_error
    if _is_small_sample(window):
        z_score = SMALL_SAMPLE_Z_SCORE
        if series["thresholds"]["is_surprisal"]:
            # The first tick's difference is the step into the window, so it is left out.
            inner_start_tick = min(window.start_tick + 1, series["tick_count"] - 1)
            inner_variance = summarize_span(series, inner_start_tick, series["tick_count"]).variance
            inner_standard_error = math.sqrt(inner_variance / window.observation_count)
            margin = max(margin, SMALL_SAMPLE_MARGIN_Z_SCORE * inner_standard_error)
    min_effect = _compute_min_effect(series["thresholds"], scale)
    return max(learned_fall * scale, min_effect + margin, z_score * comparison.standard_error)


@kernel_helper
def _compute_escalation_limit(series: Record, pre_incident_mean: float, learned_fall: float) -> float:
    """Returns the value below which a warning has gradually become critical. `learned_fall` is relative.

    limit = pre_incident_mean · (1 − max(min_critical_fall, 0.25)) · (1 − learned_fall)
    """
    thresholds = series["thresholds"]
    min_fall = max(thresholds["min_critical_fall"], MIN_ESCALATION_FALL)
    limit = pre_incident_mean * (1 - min_fall) * (1 - learned_fall)
    if not series["reference_start_minute"]:  # The pre-incident level may be that of siblings.
        limit *= 1 - series["new_model_tolerance"]
    return float(min(limit, pre_incident_mean - thresholds["min_absolute_change"]))
