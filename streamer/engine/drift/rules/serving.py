"""The serving rule: lists have become empty, or short. It is the critical rule of `empty_share` and `list_length`.

These *serving metrics* are often constant, so their variance says nothing about chance. They also do not depend on
interactions, so they are evaluated during a stall. Every list is an observation, and a change must pass two tests:

- A binomial test over the window's lists, which holds where requests fail independently of each other.
- A binomial test over the window's users, which holds where all lists of some users are affected.
"""

import math

from streamer.columnar.columns import Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.aggregate.partial import USER_BUCKET_COUNT
from streamer.engine.drift.comparison import PRECEDING_TARGET_OBSERVATIONS, Comparison
from streamer.engine.drift.prefix_sums import Span, summarize_history
from streamer.engine.drift.series import STATE_NORMAL
from streamer.engine.drift.user_buckets import count_buckets_since
from streamer.engine.drift.windows import FIRST_SLOW_WINDOW

LIST_TEST_Z_SCORE = 3.6
USER_TEST_MIN_LOG_LIKELIHOOD_RATIO = 13  # A chance result has a probability of at most e⁻¹³.
MIN_AFFECTED_SHARE = 0.005
AFFECTED_SHARE_SAMPLE_SIZE = 2000  # the horizon of the moving average, in pairs of bucket and minute
LEARNING_MIN_CHANGE = 0.6  # stands in for the learned threshold while there is none

ALWAYS_EMPTY_MIN_LISTS = 32
ALWAYS_EMPTY_MIN_USERS = 12


@kernel_helper
def compute_serving_limits(
    series: Record, window_index: int, window: Span, comparison: Comparison
) -> tuple[float, float]:
    """Returns the values below and above which the window's mean is critical. One of them is infinite.

    A rise of `empty_share` is absolute, and a fall of `list_length` is a share of the reference. It must exceed the
    minimum effect and the learned threshold, and be significantly more than half of the minimum effect. It must also
    end that half beyond the long-run mean, so that the end of an improvement is not critical.
    """
    if window_index >= FIRST_SLOW_WINDOW:
        return -math.inf, math.inf
    thresholds = series["thresholds"]
    reference = comparison.reference
    is_normal = series["state"] == STATE_NORMAL
    has_long_run = not (is_normal and reference.is_prior)
    learned_change = series["learned_thresholds"]["critical"][window_index]
    if learned_change == math.inf:
        learned_change = LEARNING_MIN_CHANGE

    if thresholds["is_rise_worse"]:
        min_rise = thresholds["min_critical_rise"]
        base = reference.alternative_forecast if reference.is_prior else reference.mean
        base = base if is_normal else comparison.long_run_mean
        limit = max(base + max(min_rise, learned_change), _compute_significant_share(base + min_rise / 2, window))
        return -math.inf, max(limit, comparison.long_run_mean + min_rise / 2) if has_long_run else limit

    min_fall = thresholds["min_critical_fall"]
    base = reference.mean if is_normal else comparison.long_run_mean
    limit = base * (1 - max(min_fall, learned_change, _compute_significant_share(min_fall / 2, window)))
    return min(limit, comparison.long_run_mean * (1 - min_fall / 2)) if has_long_run else limit, math.inf


@kernel_helper
def _compute_significant_share(null_share: float, window: Span) -> float:
    """Returns the share that is significantly above `null_share`, by the arcsine transformation, or ∞ if none is.

    share = sin²(arcsin √null_share + z / (2 · √n))
    """
    null_angle = math.asin(math.sqrt(min(max(null_share, 0.0), 1.0)))
    angle = null_angle + LIST_TEST_Z_SCORE / (2 * math.sqrt(window.observation_count))
    return math.sin(angle) ** 2 if angle < math.pi / 2 else math.inf


@kernel_helper
def track_affected_users(series: Record, end_minute: int) -> None:
    """Notes which user buckets are *affected* in the minute that ends at `end_minute`.

    A bucket is affected if the mean of its lists is worse than the normal level by half of the minimum effect.
    """
    thresholds = series["thresholds"]
    level = _estimate_normal_level(series)
    for bucket in range(USER_BUCKET_COUNT):
        list_count = series["bucket_list_counts"][bucket]
        if not list_count:
            continue
        mean = series["bucket_value_sums"][bucket] / list_count
        if thresholds["is_rise_worse"]:
            is_affected = mean >= level + thresholds["min_critical_rise"] / 2
        else:
            is_affected = mean < level * (1 - thresholds["min_critical_fall"] / 2)
        if is_affected:
            series["bucket_affected_minutes"][bucket] = end_minute
        if series["state"] == STATE_NORMAL:
            series["affected_sample_size"] = min(series["affected_sample_size"] + 1, AFFECTED_SHARE_SAMPLE_SIZE)
            series["affected_share"] += (is_affected - series["affected_share"]) / series["affected_sample_size"]


@kernel_helper
def _estimate_normal_level(series: Record) -> float:
    """Returns the pre-incident level, or the prior while observations are few, or else their mean. It may be NaN."""
    if series["state"] != STATE_NORMAL:
        return float(series["pre_incident_level"])
    history = summarize_history(series)
    prior_level = series["prior_high_level"] if series["thresholds"]["is_rise_worse"] else series["prior_low_level"]
    if history.observation_count < PRECEDING_TARGET_OBSERVATIONS and not math.isnan(prior_level):
        return float(prior_level)
    return history.mean


@kernel_helper
def are_enough_users_affected(series: Record, window: Span) -> bool:
    """Tests the share q of the window's n buckets that were affected against the normal share p (Chernoff's bound):

    n · (q · ln(q / p) + (1 − q) · ln((1 − q) / (1 − p))) ≥ 13
    """
    seen_count = count_buckets_since(series["bucket_seen_minutes"], window.start_minute)
    affected_count = count_buckets_since(series["bucket_affected_minutes"], window.start_minute)
    normal_share = max(series["affected_share"], MIN_AFFECTED_SHARE) + 1 / (series["affected_sample_size"] + 1)
    if affected_count <= normal_share * seen_count:
        return False
    log_likelihood_ratio = affected_count * math.log(affected_count / (seen_count * normal_share))
    unaffected_count = seen_count - affected_count
    if unaffected_count:
        log_likelihood_ratio += unaffected_count * math.log(unaffected_count / (seen_count * (1 - normal_share)))
    return log_likelihood_ratio >= USER_TEST_MIN_LOG_LIKELIHOOD_RATIO


@kernel_helper
def is_always_empty(series: Record, history: Span) -> bool:
    """Returns whether all lists since the series' first one are empty. That is critical although nothing has risen."""
    if not series["thresholds"]["is_rise_worse"] or series["first_tick"] or history.mean < 1:
        return False
    user_count = count_buckets_since(series["bucket_seen_minutes"], history.start_minute)
    return history.observation_count >= ALWAYS_EMPTY_MIN_LISTS and user_count >= ALWAYS_EMPTY_MIN_USERS
