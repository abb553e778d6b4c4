"""Novelty: how unpopular the listed items are among all users.

An item's surprisal is −ln(max(pop, 1) / N), so a cold item counts as seen by one user. `novelty` is its mean over the
list (Zhou et al., 2010, in nats). It has no value while N is 0.
"""

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.metrics.declaration import InteractionRows, item_column, metric
from streamer.engine.metrics.derived_columns import compute_surprisal
from streamer.engine.metrics.listed_items import Items
from streamer.model.metrics import NATS, SHARE


@metric(unit=NATS, low=0, higher_means="less popular items")
def novelty(items: Items) -> Array:
    """How unpopular the items are: the mean of -ln(share of users who know the item)."""
    return items.surprisal


@metric(unit=SHARE, higher_means="less popular items")
def novelty_normalized(items: Items) -> Array:
    """Novelty divided by its greatest possible value, ln(users)."""
    return items.surprisal / items.repeat(np.log(items.lists.users))


@metric(unit=NATS, low=0, higher_means="a less popular top", reduce=None)
def novelty_discounted(items: Items) -> Array:
    """Novelty in which the first items of the list weigh most."""
    return items.reduce(items.surprisal * items.discount) / items.reduce(items.discount)


@metric(unit=SHARE, higher_means="more new items")
def cold_item_share(items: Items) -> Array:
    """Share of items that nobody has interacted with."""
    return items.cold


@metric(unit=SHARE, higher_means="more of the tail")
def long_tail_share(items: Items) -> Array:
    """Share of items outside the most popular fifth."""
    return items.long_tail


@item_column("min")
def known_since(interactions: InteractionRows) -> Array:
    """When the item last stopped being cold."""
    return interactions.time


@metric(unit=SHARE, higher_means="more items that are new to the site", reduce=None)
def fresh_item_share(items: Items) -> Array:
    """Share of items that are cold, or were first seen or published less than fresh_for ago."""
    fresh_for = items.settings.fresh_for
    first_timestamp = np.where(np.isnan(items.published), items.known_since, items.published)
    is_old = first_timestamp <= items.repeat(items.lists.time - fresh_for)
    return np.where(items.lists.state_age >= fresh_for, items.reduce(~is_old), np.nan)


@metric(unit=NATS, low=0, higher_means="less trending items")
def novelty_recent(items: Items) -> Array:
    """Novelty against recent interactions only."""
    return compute_surprisal(items, items.recent_popularity, items.lists.recent_users)


@metric(unit=NATS, low=0, higher_means="less popular relevant items")
def novelty_relevant(items: Items) -> Array:
    """Novelty of the relevant items alone."""
    return np.where(items.relevant, items.surprisal, np.nan)
