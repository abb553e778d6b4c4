"""Metrics of how many listed items the user already knows. An anonymous visitor has an empty history."""

from streamer.columnar.columns import Array
from streamer.engine.metrics.declaration import metric
from streamer.engine.metrics.listed_items import Items
from streamer.model.metrics import SHARE


@metric(unit=SHARE, higher_means="fewer items that the user knows")
def unseen_share(items: Items) -> Array:
    """Share of items that the user has not interacted with."""
    return ~items.seen


@metric(unit=SHARE, higher_means="lists that change less from one visit to the next")
def repeat_share(items: Items) -> Array:
    """Share of items that were in the user's previous list of this segment."""
    return items.repeated


@metric(unit=SHARE, higher_means="more reminders")
def forgotten_share(items: Items) -> Array:
    """Share of items that the user last saw more than forget_after ago."""
    return items.age > items.settings.forget_after


@metric(unit=SHARE, higher_means="more to discover")
def unknown_share(items: Items) -> Array:
    """Expected share of items that the user does not know."""
    return (1 - items.popularity / items.users) * ~items.seen


@metric(unit=SHARE, higher_means="more new visitors", reduce=None)
def cold_user_share(items: Items) -> Array:
    """Share of lists served to a user with no history."""
    return items.lists.profile_size == 0
