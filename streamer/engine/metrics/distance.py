"""Co-occurrence distances from the listed items to the user's profile, and among the listed items.

Distance is 1 − cosine (Vargas and Castells, 2011). Unexpectedness is (1 − normalised PMI) / 2 (Kaminskas and Bridge,
2014, reversed so that higher is more unexpected). Items that never occur together are 1 apart in both. An empty
profile gives no value, and a list of one item has no diversity.
"""

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.metrics.declaration import metric
from streamer.engine.metrics.listed_items import Items
from streamer.model.metrics import DISTANCE

FURTHER_FROM_PROFILE = "further from the user's taste"


@metric(unit=DISTANCE, low=0, high=1, higher_means=FURTHER_FROM_PROFILE)
def distance_min(items: Items) -> Array:
    """How far each item is from the nearest one in the user's profile, by cosine."""
    return items.distance_min


@metric(unit=DISTANCE, low=0, high=1, higher_means=FURTHER_FROM_PROFILE)
def distance_mean(items: Items) -> Array:
    """How far each item is from all of the user's profile, by cosine."""
    return items.distance_mean


@metric(unit=DISTANCE, low=0, high=1, higher_means=FURTHER_FROM_PROFILE)
def unexpectedness(items: Items) -> Array:
    """How rarely each item goes together with the nearest one in the user's profile, by PMI."""
    return items.unexpectedness


@metric(unit=DISTANCE, low=0, high=1, higher_means=FURTHER_FROM_PROFILE)
def unexpectedness_mean(items: Items) -> Array:
    """How rarely each item goes together with those in the user's profile, by PMI."""
    return items.unexpectedness_mean


@metric(unit=DISTANCE, low=0, high=1, higher_means="a more varied list", reduce=None)
def diversity(items: Items) -> Array:
    """How unlike each other the list's own items are, by cosine."""
    return compute_mean_distance(items.lists.inner_cosines, items.lists.length)


def compute_mean_distance(cosine_sum: Array, item_count: Array) -> Array:
    """Returns 1 − the mean cosine, where `cosine_sum` is over all unordered pairs of `item_count` items.

    >>> compute_mean_distance(np.array([1.5]), np.array([3]))
    array([0.5])
    """
    return np.maximum(1 - 2 * cosine_sum / (item_count * (item_count - 1)), 0)
