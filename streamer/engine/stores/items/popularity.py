"""The popularity store: each item's number of users, and the total user count, over the full and the recent history.

Invariants:

- `tail_counts[c]` is the number of items whose popularity exceeds c. A popularity changes by at most 1 for each entry,
  so an update changes one element, and an item's rank costs one read.
- The store has no checkpoint, because the log of a restored user store rebuilds it.
"""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, ensure_capacity
from streamer.columnar.intrinsics import to_unsigned
from streamer.columnar.jit import kernel
from streamer.engine.encoding import EncodedLists
from streamer.engine.stores.changelog import LIST_ENTRY, ChangeLog

# The column indices of the item counts and the user counts.
FULL_HISTORY, RECENT_HISTORY = range(2)


class PopularityFacts(NamedTuple):
    """The field names are the column names that metrics read."""

    # One value for each listed item:
    popularity: Array
    recent_popularity: Array
    ahead: Array  # the number of items with a greater popularity
    as_popular: Array  # the number of known items with an equal or greater popularity
    # One value for each list:
    users: Array
    recent_users: Array
    known_items: Array  # the number of items with a positive popularity

    @classmethod
    def allocate_columns(cls, lists: EncodedLists) -> PopularityFacts:
        """Allocates each column separately, so that an open list that retains one does not keep the others alive."""
        return cls(*(np.empty(length, np.int32) for length in [len(lists.items)] * 4 + [len(lists.time)] * 3))


class PopularityStore:
    def __init__(self) -> None:
        self._item_counts = np.zeros((1, 2), np.int32)  # [item, FULL_HISTORY or RECENT_HISTORY]
        self._tail_counts = np.zeros(1, np.int32)
        self._user_counts = np.zeros(2, np.int64)

    @property
    def user_count(self) -> int:
        return int(self._user_counts[FULL_HISTORY])

    @property
    def known_item_count(self) -> int:
        return int(self._tail_counts[0])

    @property
    def user_counts(self) -> Array:
        return self._user_counts.copy()

    def add_counts(self, items: Array, item_counts: Array, user_counts: Array, item_limit: int) -> None:
        """Adds the counts of many users at once. `items` must be distinct."""
        self._item_counts = ensure_capacity(self._item_counts, item_limit)
        self._item_counts[items] += item_counts
        self._user_counts += user_counts
        cumulative_counts = np.bincount(self._item_counts[:, FULL_HISTORY]).cumsum()
        self._tail_counts = (len(self._item_counts) - cumulative_counts).astype(np.int32)

    def copy_item_counts(self, item_limit: int) -> Array:
        """Returns a copy of the popularities, indexed by [item, FULL_HISTORY or RECENT_HISTORY]."""
        return ensure_capacity(self._item_counts, item_limit)[:item_limit].copy()

    def apply_log(self, log: ChangeLog, lists: EncodedLists, facts: PopularityFacts, item_limit: int) -> None:
        """Applies `log`, and fills in `facts` for the lists in it. Every item code is below `item_limit`."""
        self._item_counts = ensure_capacity(self._item_counts, item_limit)
        self._tail_counts = ensure_capacity(self._tail_counts, self.user_count + len(log.entries) + 1)
        _apply_entries(self._item_counts, self._tail_counts, self._user_counts, log.entries, lists, facts)


@kernel
def _apply_entries(
    item_counts: Array, tail_counts: Array, user_counts: Array, entries: Array, lists: EncodedLists,
    facts: PopularityFacts,
) -> None:  # fmt: skip
    for entry_index in range(len(entries)):
        entry = entries[entry_index]
        if entry["kind"] != LIST_ENTRY:
            item = to_unsigned(entry["item"])
            delta = entry["popularity"]
            old_popularity = item_counts[item, FULL_HISTORY]
            tail_counts[to_unsigned(min(old_popularity, old_popularity + delta))] += delta
            item_counts[item, FULL_HISTORY] += delta
            item_counts[item, RECENT_HISTORY] += entry["recent_popularity"]
            user_counts[FULL_HISTORY] += entry["users"]
            user_counts[RECENT_HISTORY] += entry["recent_users"]
            continue
        row = entry["item"]
        facts.users[row], facts.recent_users[row] = user_counts[FULL_HISTORY], user_counts[RECENT_HISTORY]
        facts.known_items[row] = tail_counts[0]
        for index in range(to_unsigned(lists.offsets[row]), to_unsigned(lists.offsets[row + 1])):
            item = to_unsigned(lists.items[index])
            popularity = facts.popularity[index] = item_counts[item, FULL_HISTORY]
            facts.recent_popularity[index] = item_counts[item, RECENT_HISTORY]
            facts.ahead[index] = tail_counts[to_unsigned(popularity)]
            facts.as_popular[index] = tail_counts[to_unsigned(max(popularity - 1, 0))]
