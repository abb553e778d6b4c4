"""Exposure metrics, which describe all the items that a segment served in a window, not a single list."""

import math

import numpy as np

from streamer.columnar.columns import Array
from streamer.model.metrics import DISTANCE, NATS, SCORE, MetricDefinition

EXPOSURE_METRICS = (
    MetricDefinition(
        name="coverage",
        description="Share of known items that were served.",
        higher_means="more of the catalogue shown",
    ),
    MetricDefinition(
        name="gini",
        description="How unevenly the known items were served, as a Gini coefficient.",
        higher_means="a narrower choice",
        unit=SCORE,
    ),
    MetricDefinition(
        name="uptake_gini",
        description="How unevenly the known items were interacted with in the lists, as a Gini coefficient.",
        higher_means="a narrower choice by users",
        unit=SCORE,
    ),
    MetricDefinition(
        name="entropy",
        description="How evenly the items were served, as an entropy.",
        higher_means="a more even choice",
        unit=NATS,
        high=math.inf,
    ),
    MetricDefinition(
        name="personalization",
        description="How much two lists differ: one minus their mean cosine.",
        higher_means="lists that differ more",
        unit=DISTANCE,
    ),
)


def measure_exposure(
    serve_counts: Array, normalized_sums: Array, is_known: Array, known_item_count: int, list_count: float
) -> dict[str, float]:
    """Returns the exposure metrics of a window. The arrays have one element for each item that was served.

    With c_i = `serve_counts`, p_i = c_i / Σc and w_i = `normalized_sums`, the sum of 1/√L over the lists that held i:

        entropy         = −Σ p_i ln p_i
        coverage        = served known items / known_item_count
        personalization = 1 − (Σ w_i² − list_count) / (list_count · (list_count − 1))

    Σ w_i² is the sum of the cosines of all ordered pairs of lists, which includes each list paired with itself.

    >>> values = measure_exposure(np.array([2, 2]), np.sqrt([2, 2]), np.array([True, True]), 8, list_count=2)
    >>> {name: round(value, 3) for name, value in values.items()}
    {'entropy': 0.693, 'coverage': 0.25, 'gini': 0.75, 'personalization': 0.0}
    """
    total = serve_counts.sum()
    values = {"entropy": max(math.log(total) - (serve_counts * np.log(serve_counts)).sum() / total, 0)}
    if known_item_count:
        values["coverage"] = np.count_nonzero(is_known) / known_item_count
    if is_known.any():
        values["gini"] = compute_gini(serve_counts[is_known], known_item_count)
    if list_count > 1:
        mean_cosine = ((normalized_sums**2).sum() - list_count) / (list_count * (list_count - 1))
        values["personalization"] = min(max(1 - mean_cosine, 0), 1)
    return {name: float(value) for name, value in values.items()}


def compute_gini(nonzero_counts: Array, item_count: int) -> float:
    """Returns the Gini coefficient of `item_count` counts, of which all but `nonzero_counts` are 0.

    G = Σ_k (2k − n − 1) · c_k / (n · Σc), with n = `item_count` and the counts c_1 to c_n in ascending order.
    """
    weights = np.arange(item_count - 2 * len(nonzero_counts) + 1, item_count, 2)
    return float((weights * np.sort(nonzero_counts)).sum() / (item_count * nonzero_counts.sum()))
