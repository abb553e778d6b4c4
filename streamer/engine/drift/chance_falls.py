"""Bounds the fall that a window can show by chance, from the distribution of single observations.

A z-test assumes that a window's mean is normally distributed. If a few percent of the visits get a fallback list, the
mean of a few observations is far from that. A run of such visits then comes about once a month, which is too rare to
show in the median of the daily maxima. But the share of such visits shows every day, and gives the run's probability.

A histogram counts observations by their fall, which is (reference mean − value) / scale. Only ticks with exactly one
observation are counted. They are a sample of all observations, and are frequent wherever windows are small.
"""

import math

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.jit import kernel_helper
from streamer.engine.drift.windows import WINDOW_MIN_OBSERVATIONS

MAX_CHANCE_FALLS_PER_DAY = 0.002  # for each window; the bound is loose, so the actual rate is lower

FALL_BIN_COUNT = 61
FALL_BIN_WIDTH = 0.025
MIN_BIN_FALL = -0.5  # A larger rise counts as this one.
_BIN_FALLS = MIN_BIN_FALL + FALL_BIN_WIDTH * np.arange(FALL_BIN_COUNT)  # the upper edges, up to 1
_LAMBDAS = np.geomspace(0.5, 100, 24)


@kernel_helper
def find_fall_bin(fall: float) -> int:
    """Returns the index of the lowest bin whose upper edge is at least `fall`."""
    return min(max(math.ceil((fall - MIN_BIN_FALL) / FALL_BIN_WIDTH), 0), FALL_BIN_COUNT - 1)


def bound_chance_falls(histograms: Array, daily_test_counts: Array) -> Array:
    """Returns the relative fall, as [series, window], that chance exceeds at most MAX_CHANCE_FALLS_PER_DAY times a day.

    It inverts the Chernoff bound for the mean of n independent falls X, with T tests a day:

        fall = min over λ of (ln E[exp(λ · X)] + ln(T / MAX_CHANCE_FALLS_PER_DAY) / n) / λ

    `histograms` is [series, bin], and `daily_test_counts` is [series, window]. An empty histogram gives NaN.
    """
    shares = histograms / histograms.sum(axis=1, keepdims=True)
    # Unlike a matrix product, `einsum` gives each series the same result whichever others are refitted with it.
    cumulants = np.log(np.einsum("sb,bl->sl", shares, np.exp(np.outer(_BIN_FALLS, _LAMBDAS))))
    exponents = np.log(daily_test_counts / MAX_CHANCE_FALLS_PER_DAY) / WINDOW_MIN_OBSERVATIONS
    return np.asarray(((cumulants[:, None, :] + exponents[:, :, None]) / _LAMBDAS).min(axis=2))
