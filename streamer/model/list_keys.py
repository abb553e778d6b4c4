"""Defines which logged rows can be fragments of one recommendation list."""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.hashing import compute_fingerprints
from streamer.model.events import RecommendationBatch


class ListKeys(NamedTuple):
    """The fingerprints of each row's ids, with 0 for an absent id.

    The fragments of one list are equal in all three. Their timestamps and ranks decide whether rows with equal keys are
    one list or several.
    """

    request: Array
    user: Array
    labels: Array


def compute_list_keys(rows: RecommendationBatch) -> ListKeys:
    return ListKeys(*map(compute_fingerprints, (rows.request, rows.user, rows.labels)))


def assign_group_indices(*columns: Array) -> Array:
    """Returns a dense index for each row, which is equal for rows that are equal in all `columns`."""
    group_indices = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        _, codes = np.unique(column, return_inverse=True)
        _, group_indices = np.unique(group_indices * len(codes) + codes, return_inverse=True)
    return group_indices
