"""Computes one metric for a batch of lists."""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.metrics.declaration import Metric
from streamer.engine.metrics.guard import FormulaGuard
from streamer.engine.metrics.listed_items import Items
from streamer.model.metrics import MetricFailure

_RANGE_TOLERANCE = 1e-9


class MetricValues(NamedTuple):
    per_list: Array
    per_item: Array | None  # None unless a list's value is the mean or the sum of its items' values


def evaluate_metric(metric: Metric, items: Items, is_scorable: Array | bool, guard: FormulaGuard) -> MetricValues:
    """Returns the values of `metric`, with NaN for each list where `is_scorable` is False.

    An empty list gets NaN too, unless the metric has `include_empty`.

    If a custom metric fails, or a state column that it reads has failed, every list gets NaN and `guard` has the cause.
    """
    has_items = items.lists.length > 0
    has_value = is_scorable & (has_items | metric.include_empty)
    is_custom = not metric.is_built_in
    argument = Items(items.batch, items.context, copy_columns=True) if is_custom else items
    expected_length = len(has_value) if metric.reduce is None else len(items)
    reads_failed_column = is_custom and any(failure.name in metric.reads for failure in guard.failures)
    result = guard.call(metric, argument, expected_length) if has_value.any() and not reads_failed_column else None
    if result is None:
        result = np.full(expected_length, np.nan)
        has_value = np.zeros_like(has_value)

    per_list = result if metric.reduce is None else items.reduce(result, metric.reduce)
    if metric.include_empty and metric.reduce:
        per_list[~has_items] = 0
    per_list = np.where(has_value & np.isfinite(per_list), per_list, np.nan)
    if is_custom and (failure := _check_range(metric, per_list)):
        guard.failures.append(failure)
        per_list[:] = np.nan
    return MetricValues(per_list, result if metric.reduce in ("mean", "sum") else None)


def _check_range(metric: Metric, values: Array) -> MetricFailure | None:
    """Returns a failure if any of `values` is outside the declared range of `metric`."""
    outliers = values[(values < metric.low - _RANGE_TOLERANCE) | (values > metric.high + _RANGE_TOLERANCE)]
    if not len(outliers):
        return None
    cause = f"a list scored {outliers[0]:g}, but its unit, low and high allow {metric.low:g} to {metric.high:g}"
    return MetricFailure(metric.name, cause)
