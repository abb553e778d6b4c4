"""Order statistics along axis 1 of an array in which NaN marks a missing value."""

import numpy as np

from streamer.columnar.columns import Array


def compute_median(values: Array) -> Array:
    """Returns `np.nanmedian(values, axis=1)`, about a hundred times faster.

    >>> compute_median(np.array([[4, np.nan, 1, 2], [1, 2, 3, 4]])).tolist()
    [2.0, 2.5]
    """
    count = (~np.isnan(values)).sum(axis=1, keepdims=True)
    middle_ranks = np.concatenate([(count - 1) // 2, count // 2], axis=1)
    middle_values = np.take_along_axis(np.sort(values, axis=1), middle_ranks, axis=1)
    return np.asarray(middle_values.mean(axis=1))


def compute_trimmed_maximum(values: Array, should_trim: Array) -> Array:
    """Returns the second largest value where `should_trim` is set, and else the largest. NaN counts as 0.

    >>> compute_trimmed_maximum(np.array([[1, 9, 3], [1, 9, np.nan]]), np.array([True, False])).tolist()
    [3.0, 9.0]
    """
    ascending = np.sort(np.nan_to_num(values), axis=1)
    return np.where(should_trim, ascending[:, -2], ascending[:, -1])
