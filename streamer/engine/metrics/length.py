"""Metrics of a list's length L. Unlike the metrics of its items, they have a value for an empty list."""

from streamer.columnar.columns import Array
from streamer.engine.metrics.declaration import metric
from streamer.engine.metrics.listed_items import Items
from streamer.model.metrics import SHARE


@metric(unit=SHARE, higher_means="more requests with no result", reduce=None, include_empty=True)
def empty_share(items: Items) -> Array:
    """Share of lists that are empty."""
    return items.lists.length == 0


@metric(unit="items", low=0, higher_means="longer lists", reduce=None, include_empty=True)
def list_length(items: Items) -> Array:
    """Number of distinct items in the list, up to top_k."""
    return items.lists.length
