"""The columns of `items` that are computed from other columns. Importing this module adds them to FACTS."""

from collections.abc import Callable

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.metrics.code_names import find_referenced_names
from streamer.engine.metrics.declaration import extract_description
from streamer.engine.metrics.facts import FACTS, Derivation, Fact
from streamer.engine.metrics.listed_items import Items


def _declare_derived_column(per_list: bool = False, is_recomputable: bool = False) -> Callable[[Derivation], None]:
    """Returns a decorator that adds a function to FACTS, as the column of the same name."""

    def declare(derive: Derivation) -> None:
        FACTS[derive.__name__] = Fact(
            extract_description(derive), per_list, None, derive, find_referenced_names(derive), is_recomputable
        )

    return declare


@_declare_derived_column(is_recomputable=True)
def item_id(items: Items) -> Array:
    """The item's id, as text. This is slower to read than the other columns."""
    distinct_items, inverse = np.unique(items.batch.items, return_inverse=True)
    return np.array(items.context.item_ids.get_ids(distinct_items).tolist(), object).take(inverse)


@_declare_derived_column(is_recomputable=True)
def rank(items: Items) -> Array:
    """The item's position in its list, from 1."""
    return np.arange(1, len(items) + 1) - items.repeat(items.batch.offsets[:-1])


@_declare_derived_column(per_list=True, is_recomputable=True)
def length(items: Items) -> Array:
    """L: the number of items in the list."""
    return np.diff(items.batch.offsets)


@_declare_derived_column(is_recomputable=True)
def discount(items: Items) -> Array:
    """1 / log2(rank + 1)."""
    return compute_discounts(items.lists.length.max(initial=0)).take(items.rank - 1)


@_declare_derived_column(is_recomputable=True)
def margin(items: Items) -> Array:
    """The item's score minus its baseline score. NaN unless the list gives both."""
    margins = np.full(len(items), np.nan)
    logged_margins = items.batch.margins
    if len(logged_margins.values):
        margins[items.repeat(logged_margins.lengths > 0)] = logged_margins.values
    return margins


@_declare_derived_column(is_recomputable=True)
def published(items: Items) -> Array:
    """The catalogue's `published` time, in epoch milliseconds. NaN if it has none."""
    catalogue, item_ids = items.context.catalogue, items.context.item_ids
    if (times := catalogue.get_column("published")) is None:
        return np.full(len(items), np.nan)
    return times.take(catalogue.translate_item_codes(items.batch.items, item_ids))


@_declare_derived_column()
def seen(items: Items) -> Array:
    """Whether the item is in seen(u)."""
    return items.age >= 0


@_declare_derived_column()
def cold(items: Items) -> Array:
    """Whether no user has seen the item."""
    return items.popularity == 0


@_declare_derived_column()
def long_tail(items: Items) -> Array:
    """Whether the item is cold, or outside the most popular fifth of the known items."""
    return items.cold | (items.as_popular > items.repeat(items.lists.known_items // 5))


@_declare_derived_column()
def surprisal(items: Items) -> Array:
    """−ln(max(pop(i), 1) / N). NaN while N is 0."""
    return compute_surprisal(items, items.popularity, items.lists.users)


def compute_surprisal(items: Items, popularity: Array, user_count: Array) -> Array:
    """Returns ln(user_count) − ln(max(popularity, 1)) for each item. `user_count` has one value for each list."""
    log_user_count = np.log(np.where(user_count > 0, user_count, np.nan))
    return items.repeat(log_user_count) - np.log(np.maximum(popularity, 1))


def compute_discounts(max_rank: int) -> Array:
    """Returns 1 / log2(rank + 1) for the ranks 1 to `max_rank`."""
    return 1 / np.log2(np.arange(max_rank) + 2)
