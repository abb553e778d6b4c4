"""Relevant items that a list of bestsellers would not have offered.

An item gains as much as the list ranks it above a list of bestsellers (Murakami et al., 2008). S is the number of known
items, or the list's length if that is greater, and a cold item is last among the bestsellers. `serendipity` compares
the logarithms of the ranks, because in a large catalogue nearly every item that sells at all is near the top. It leaves
out what the user had seen, so that "buy it again" scores about 0. An empty list is a miss, so it scores 0.
"""

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.metrics.declaration import metric
from streamer.engine.metrics.listed_items import Items
from streamer.model.metrics import SHARE

_HIGHER_MEANS = "more unexpected hits"


def _compute_bestseller_ranks(items: Items, hit_indices: Array) -> tuple[Array, Array]:
    """Returns the popularity rank, from 1, and S for the items at `hit_indices`. Relevant items are a small subset."""
    list_indices = items.batch.offsets.searchsorted(hit_indices, "right") - 1
    scale = np.maximum(items.lists.known_items[list_indices], items.lists.length[list_indices])
    return np.where(items.cold[hit_indices], scale, items.ahead[hit_indices]) + 1, scale


@metric(unit="items", low=0, higher_means=_HIGHER_MEANS, reduce="sum", include_empty=True, revision="2")
def serendipity(items: Items) -> Array:
    """Relevant items that the user had not seen. The less obvious one is, the more it counts.

    The sum of max(ln(bestseller rank / list rank), 0) / ln(1 + S) over those items.
    """
    gains = np.zeros(len(items))
    hit_indices = np.flatnonzero(items.relevant & ~items.seen)
    bestseller_ranks, scale = _compute_bestseller_ranks(items, hit_indices)
    gains[hit_indices] = np.maximum(np.log(bestseller_ranks / items.rank[hit_indices]), 0) / np.log1p(scale)
    return gains


@metric(unit="items", low=0, higher_means=_HIGHER_MEANS, reduce="sum", include_empty=True, revision="2")
def serendipity_discounted(items: Items) -> Array:
    """Serendipity in which the first items of the list weigh most."""
    return serendipity(items) * items.discount


@metric(unit="items", low=0, higher_means=_HIGHER_MEANS, reduce="sum", include_empty=True)
def serendipity_murakami(items: Items) -> Array:
    """Serendipity as Murakami published it: over all items, and from scores where they are given.

    The sum of max(margin, 0) over the relevant items. Without scores, the margin is (bestseller rank − list rank) / S.
    """
    gains = np.zeros(len(items))
    hit_indices = np.flatnonzero(items.relevant)
    bestseller_ranks, scale = _compute_bestseller_ranks(items, hit_indices)
    score_margins = items.margin[hit_indices]
    rank_margins = (bestseller_ranks - items.rank[hit_indices]) / scale
    gains[hit_indices] = np.where(np.isnan(score_margins), rank_margins, score_margins).clip(0)
    return gains


@metric(unit=SHARE, higher_means=_HIGHER_MEANS, include_empty=True)
def serendipity_cooccurrence(items: Items) -> Array:
    """Mean of unexpectedness times relevance."""
    return items.unexpectedness * items.relevant


@metric(unit=SHARE, higher_means=_HIGHER_MEANS, include_empty=True)
def serendipity_ge(items: Items) -> Array:
    """Share of items that were relevant and not among the bestsellers."""
    return items.relevant & (items.cold | (items.ahead >= items.length))
