"""Accuracy metrics. An item is relevant if an interaction credited it within the feedback window.

An empty list is a miss, so it scores 0.
"""

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.metrics.declaration import metric
from streamer.engine.metrics.derived_columns import compute_discounts
from streamer.engine.metrics.listed_items import Items
from streamer.model.metrics import SHARE


@metric(unit=SHARE, higher_means="more relevant items", include_empty=True)
def precision(items: Items) -> Array:
    """Share of items that were relevant."""
    return items.relevant


@metric(unit=SHARE, higher_means="more lists with a hit", reduce="max", include_empty=True)
def hit_rate(items: Items) -> Array:
    """Share of lists with a relevant item."""
    return items.relevant


@metric(low=0, high=1, higher_means="earlier hits", reduce="max", include_empty=True)
def reciprocal_rank(items: Items) -> Array:
    """One divided by the rank of the first relevant item."""
    return items.relevant / items.rank


@metric(low=0, high=1, higher_means="more hits, in a better order", reduce=None, include_empty=True, revision="2")
def ndcg(items: Items) -> Array:
    """Hits, of which the early ones count most, as a share of the best possible list's."""
    ideal_hit_count = np.minimum(items.lists.wanted, items.lists.length)
    # With no possible hit, the DCG is 0. It is then divided by 1, so that the list scores 0.
    ideal_dcg = np.append(1, compute_discounts(ideal_hit_count.max(initial=0)).cumsum())[ideal_hit_count]
    return items.reduce(items.relevant * items.discount, "sum") / ideal_dcg


@metric(unit=SHARE, higher_means="fewer relevant items missed", reduce=None, include_empty=True)
def recall(items: Items) -> Array:
    """Share of the items that the user interacted with which were in the list."""
    return items.reduce(items.relevant, "sum") / items.lists.wanted


@metric(unit=SHARE, higher_means="a shadow that is more like what was shown")
def shadow_overlap(items: Items) -> Array:
    """Share of a shadow model's items that were also in the list that was shown."""
    return items.was_shown
