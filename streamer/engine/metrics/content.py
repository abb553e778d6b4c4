"""Content distances, from the catalogue's embeddings or tags. Unlike co-occurrence, they also work for new items.

Distance is 1 − the cosine of two embeddings, or of two sets of tags. `miscalibration` is the Jensen-Shannon divergence
between the tag shares of the list and of the profile, where each item is split evenly among its tags (after Steck,
2018). An item that the catalogue does not describe is left out of both list and profile. A metric has no value if
nothing is left to compare.
"""

from streamer.columnar.columns import Array
from streamer.engine.metrics.declaration import metric
from streamer.engine.metrics.distance import FURTHER_FROM_PROFILE, compute_mean_distance
from streamer.engine.metrics.listed_items import Items
from streamer.model.metrics import DISTANCE, SHARE


@metric(unit=DISTANCE, low=0, high=2, higher_means=FURTHER_FROM_PROFILE)
def content_distance_min(items: Items) -> Array:
    """Mean content distance from each item to the nearest one in the profile."""
    return items.content_distance_min


@metric(unit=DISTANCE, low=0, high=2, higher_means=FURTHER_FROM_PROFILE)
def content_distance_mean(items: Items) -> Array:
    """Mean content distance from each item to all of the user's profile."""
    return items.content_distance_mean


@metric(unit=DISTANCE, low=0, high=2, higher_means="a more varied list", reduce=None)
def content_diversity(items: Items) -> Array:
    """Mean content distance between the list's own items."""
    return compute_mean_distance(items.lists.inner_content_cosines, items.reduce(items.described, "sum"))


@metric(unit="bits", low=0, high=1, higher_means="a mix less like the user's", reduce=None)
def miscalibration(items: Items) -> Array:
    """How far the list's mix of tags is from the profile's, as a Jensen-Shannon divergence."""
    return items.lists.tag_divergence


@metric(unit=SHARE, higher_means="more items left out")
def catalogue_missing_share(items: Items) -> Array:
    """Share of items that the catalogue does not describe."""
    return ~items.described
