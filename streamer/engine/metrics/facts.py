"""Declares the *facts*: the columns that a metric can read from `items`.

The stores supply those listed here. derived_columns.py adds those that are computed from them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamer.columnar.columns import Array

# The optional components of the engine. Each runs only if an enabled metric reads one of its columns.
RECENT = "recent"
PAIRS = "pairs"
CONTENT = "content"
FEEDBACK = "feedback"
LAST_LISTS = "last lists"

CREDITED_ITEM_COUNT_COLUMN = "wanted"  # Custom metrics read it by this name.

type Derivation = Callable[[Any], Array]  # Its argument is an `Items`.


@dataclass(frozen=True)
class Fact:
    description: str
    per_list: bool = False  # The column has one value for each list, not one for each item.
    required_component: str | None = None  # the optional component that supplies the column
    derive: Derivation | None = None  # computes the column from other columns
    reads: frozenset[str] = frozenset()  # the names that `derive` references
    is_recomputable: bool = (
        False  # The column can be computed when the list settles, so an open list need not store it.
    )


FACTS = {
    "time": Fact("When the list was served, in epoch milliseconds.", per_list=True, is_recomputable=True),
    "popularity": Fact("pop(i): the number of users who have seen the item."),
    "users": Fact("N: the number of users who have seen any item.", per_list=True),
    "known_items": Fact("The number of items that any user has seen.", per_list=True),
    "ahead": Fact("ahead(i): the number of items that are more popular."),
    "as_popular": Fact("The number of known items that are at least as popular."),
    "recent_popularity": Fact("pop(i) within `recent`.", required_component=RECENT),
    "recent_users": Fact("N within `recent`.", per_list=True, required_component=RECENT),
    "age": Fact("Milliseconds since the user last interacted with the item. NaN if they have not seen it."),
    "profile_size": Fact("The number of items in the user's profile.", per_list=True),
    "seen_items": Fact("The number of items in seen(u).", per_list=True),
    "state_age": Fact("Milliseconds since the first interaction of all. NaN before it.", per_list=True),
    "repeated": Fact(
        "1 if the item was in the user's latest earlier list of this segment, or else 0. NaN if there is no such list.",
        required_component=LAST_LISTS,
    ),
    "distance_min": Fact("The least dist(i,j) over the profile. NaN if that is empty.", required_component=PAIRS),
    "distance_mean": Fact("The mean dist(i,j) over the profile. NaN if that is empty.", required_component=PAIRS),
    "unexpectedness": Fact(
        "(1 − the greatest pmi(i,j)) / 2 over the profile. NaN if that is empty.", required_component=PAIRS
    ),
    "unexpectedness_mean": Fact(
        "(1 − the mean pmi(i,j)) / 2 over the profile. NaN if that is empty.", required_component=PAIRS
    ),
    "inner_cosines": Fact(
        "The sum of 1 − dist(i,j) over the pairs of the list's items.", per_list=True, required_component=PAIRS
    ),
    "described": Fact("Whether the catalogue has tags or an embedding for the item.", required_component=CONTENT),
    "content_distance_min": Fact("The least content distance to the profile, or NaN.", required_component=CONTENT),
    "content_distance_mean": Fact("The mean content distance to the profile, or NaN.", required_component=CONTENT),
    "inner_content_cosines": Fact(
        "The sum of the cosines of the list's described items.", per_list=True, required_component=CONTENT
    ),
    "tag_divergence": Fact("The list's `miscalibration`, or NaN.", per_list=True, required_component=CONTENT),
    "relevant": Fact(
        "rel(i): whether feedback has credited the item.", required_component=FEEDBACK, is_recomputable=True
    ),
    CREDITED_ITEM_COUNT_COLUMN: Fact(
        "The number of distinct items whose feedback credits the list, whether it holds them or not.",
        per_list=True,
        required_component=FEEDBACK,
        is_recomputable=True,
    ),
    "was_shown": Fact(
        "In a shadow's list, 1 if the shown list held the item too, or else 0. NaN in any other list.",
        required_component=FEEDBACK,
        is_recomputable=True,
    ),
}
