"""The fixed thresholds of each monitored metric: the smallest effects that are worth an alert.

The rules raise these where a series is noisy, or where `calibration` has seen larger changes on ordinary days.
A fall, a rise or a shift is relative to the metric's level unless its name says `absolute`: 0.25 means 25%.
"""

import math
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import numpy as np

from streamer.columnar.columns import Record
from streamer.columnar.jit import jitable
from streamer.engine.drift.observations import list_unsampled_metrics
from streamer.engine.drift.time_units import MINUTES_PER_HOUR
from streamer.engine.drift.windows import FIRST_SLOW_WINDOW, WINDOW_MIN_OBSERVATIONS
from streamer.engine.metrics.plan import MetricPlan
from streamer.settings import Settings
from streamer.settings.values import MINUTE_MS

POPULATION_METRIC = "population"  # the number of users
DISABLED = math.inf  # a threshold that nothing exceeds

_MIN_CHANGE_SHARE_OF_RANGE = 0.02
_MAX_RECENT_NOVELTY_LAG_MINUTES = 6 * MINUTES_PER_HOUR


def _build_window_thresholds(
    threshold: float, min_observations: int = 16, *, include_slow: bool = True
) -> tuple[float, ...]:
    """Returns `threshold` for each window with at least `min_observations`, and DISABLED for the others."""
    thresholds = np.where(min_observations <= WINDOW_MIN_OBSERVATIONS, threshold, DISABLED)
    if not include_slow:
        thresholds[FIRST_SLOW_WINDOW:] = DISABLED
    return tuple(thresholds.tolist())


@dataclass(frozen=True, kw_only=True)
class MetricThresholds:
    """Kernels read these from `series["thresholds"]`, where each is a float. They are not saved in snapshots."""

    min_critical_fall: float = DISABLED
    min_critical_rise: float = DISABLED
    min_warning_fall: tuple[float, ...] = _build_window_thresholds(0.25)  # by window
    min_warning_rise: float = 0  # The warning rule also derives a minimum rise from the minimum fall.
    min_absolute_change: float = 0  # for any alert, in the metric's unit
    floor: float = -math.inf  # the `drift_floor` setting, in the metric's unit
    ceiling: float = math.inf  # the `drift_ceiling` setting

    # The largest change that the day of the week may explain. Until the weekly pattern is known, a warning needs more.
    max_weekly_effect: float = 0.35
    # A warning needs these in a series' first two days, when the daily pattern is unknown too.
    startup_min_fall: float = 0.7
    startup_min_rise: float = 1.0
    # A warning with a smaller shift can become the new normal by itself.
    min_persistent_shift: float = 0.25

    range_low: float = 0
    range_high: float = math.inf
    # Whether healthy traffic has runs of values as low as in a collapse, such as visits that get one fallback list.
    has_heavy_tailed_falls: bool = False
    # Whether the metric is a surprisal in nats, which moves with ln(number of users).
    is_surprisal: bool = False
    observes_every_list: bool = False  # rather than visits; see `user_buckets`
    # Each of these two replaces the critical rule; see `rules`.
    is_serving_metric: bool = False
    has_large_move_rule: bool = False
    is_rise_worse: bool = False  # whether `calibration` learns the critical threshold from rises, rather than falls
    are_changes_absolute: bool = False  # whether falls and rises are in the metric's unit, because its level may be 0
    # How long the metric's values still reflect a stall, or the time before an acceptance.
    lag_minutes: float = 0


THRESHOLDS_DTYPE = np.dtype([(name, "f8", np.shape(value)) for name, value in asdict(MetricThresholds()).items()])

_FEEDBACK_OVERRIDES: dict[str, Any] = {
    "min_warning_fall": _build_window_thresholds(0.3, min_observations=128),
    "max_weekly_effect": 0.6,
}
_LARGE_MOVE_OVERRIDES: dict[str, Any] = {
    "has_large_move_rule": True,
    "min_critical_fall": 1 / 3,
    "min_critical_rise": 0.5,
}
_OVERRIDES_BY_METRIC: dict[str, dict[str, Any]] = {
    "novelty": {
        "min_critical_fall": 0.18,
        "min_warning_fall": (*[DISABLED] * 4, 0.095, 0.075, 0.06, 0.048, 0.038, 0.033, 0.06, 0.05),
        "min_warning_rise": 0.1,
        "max_weekly_effect": 0.18,
        "startup_min_fall": 0,
        "is_surprisal": True,
    },
    "personalization": {
        "min_critical_fall": 0.8,
        "min_warning_fall": _build_window_thresholds(0.45),
        "min_absolute_change": 0.15,
        "has_heavy_tailed_falls": True,
    },
    "novelty_recent": {  # It follows the last hour's traffic, so it varies more.
        "min_warning_fall": _build_window_thresholds(0.3),
        "max_weekly_effect": 0.5,
    },
    "cold_item_share": {
        "min_absolute_change": 0.2,
    },
    "fresh_item_share": {
        "min_warning_fall": _build_window_thresholds(0.5),
        "min_warning_rise": DISABLED,  # Retraining raises it.
        "min_absolute_change": 0.2,
    },
    "empty_share": {
        "min_critical_rise": 0.2,
        "min_warning_fall": _build_window_thresholds(0.1),  # Only the rise that mirrors it counts.
        "max_weekly_effect": 0.2,
        "is_serving_metric": True,
        "is_rise_worse": True,
        "are_changes_absolute": True,
    },
    "list_length": {
        "min_critical_fall": 0.45,  # It is under a half, so that a halving exceeds it.
        "min_warning_rise": DISABLED,
        "is_serving_metric": True,
    },
    POPULATION_METRIC: {
        "min_warning_fall": _build_window_thresholds(0.14, include_slow=False),
        "max_weekly_effect": 0.14,
        "startup_min_fall": 0,
        "startup_min_rise": 0,
        "min_persistent_shift": DISABLED,
    },
}


def build_thresholds(metric: str, settings: Settings, plan: MetricPlan) -> Record:
    """Returns the thresholds of `metric`, as a record of THRESHOLDS_DTYPE."""
    thresholds = MetricThresholds(
        floor=(settings.drift_floor or {}).get(metric, -math.inf),
        ceiling=(settings.drift_ceiling or {}).get(metric, math.inf),
    )
    if metric != POPULATION_METRIC:
        declaration = plan.enabled_metrics[metric]
        thresholds = replace(thresholds, range_low=declaration.low, range_high=declaration.high)
        thresholds = replace(thresholds, observes_every_list=metric in list_unsampled_metrics(plan))
    range_width = thresholds.range_high - thresholds.range_low
    if metric in plan.settling.metric_indices:
        lag_minutes = (settings.feedback_window + settings.feedback_grace) // MINUTE_MS + 1
        thresholds = replace(thresholds, lag_minutes=lag_minutes, **_FEEDBACK_OVERRIDES)
    elif math.isfinite(range_width):
        thresholds = replace(thresholds, min_absolute_change=_MIN_CHANGE_SHARE_OF_RANGE * range_width)
    if metric == "novelty_recent":
        lag_minutes = min(settings.recent // MINUTE_MS, _MAX_RECENT_NOVELTY_LAG_MINUTES)
        thresholds = replace(thresholds, lag_minutes=lag_minutes)
    thresholds = replace(thresholds, **_OVERRIDES_BY_METRIC.get(metric, {}))
    has_critical_rule = min(thresholds.min_critical_fall, thresholds.min_critical_rise) < DISABLED
    if metric in (settings.drift_page_metrics or ()) and not has_critical_rule:
        thresholds = replace(thresholds, **_LARGE_MOVE_OVERRIDES)
    return np.array(astuple(thresholds), THRESHOLDS_DTYPE)


@jitable
def can_be_critical(thresholds: Record) -> bool:
    return bool(thresholds["min_critical_fall"] < DISABLED or thresholds["min_critical_rise"] < DISABLED)
