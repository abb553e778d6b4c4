"""The stores that are keyed by item. They apply the change log, and compute the facts of the lists in it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.encoding import EncodedLists
from streamer.engine.memory.id_table import IdTable
from streamer.engine.metrics.guard import FormulaGuard
from streamer.engine.metrics.plan import MetricPlan
from streamer.engine.stores.changelog import ChangeLog
from streamer.engine.stores.items.declared_columns import DeclaredColumns
from streamer.engine.stores.items.pairs import PairFacts, PairStore, ParallelMap
from streamer.engine.stores.items.popularity import FULL_HISTORY, PopularityFacts, PopularityStore
from streamer.engine.stores.users.store import NO_LISTS


class ItemFacts(NamedTuple):
    """The output columns for a batch of lists. A list's values are filled in when the log reaches its entry."""

    lists: EncodedLists
    popularity: PopularityFacts
    pairs: PairFacts
    declared: Array  # [declared item column, listed item]
    guard: FormulaGuard


@dataclass(frozen=True)
class ItemCounts:
    """The contribution of a set of users to the popularity store and the declared columns."""

    items: Array
    popularity: Array  # [index in `items`, FULL_HISTORY or RECENT_HISTORY]
    user_counts: Array  # [FULL_HISTORY or RECENT_HISTORY]
    new_columns: dict[str, Array]  # the columns that were not in the snapshot, and so were computed from the rows

    def negate_counts(self) -> ItemCounts:
        return ItemCounts(self.items, -self.popularity, -self.user_counts, {})


class ItemStores:
    def __init__(self, plan: MetricPlan, item_ids: IdTable, pair_space_bytes: int) -> None:
        self.popularity = PopularityStore()
        self.columns = DeclaredColumns(plan.state_columns, per_user=False)
        self.pairs: PairStore | None = None
        self.parallel_map = ParallelMap()
        self._item_ids = item_ids
        self._pair_space_bytes = pair_space_bytes

    def allocate_facts(self, lists: EncodedLists, guard: FormulaGuard) -> ItemFacts:
        popularity = PopularityFacts.allocate_columns(lists)
        pairs = PairFacts.allocate_columns(NO_LISTS if self.pairs is None else lists)
        return ItemFacts(lists, popularity, pairs, self.columns.allocate_facts(lists), guard)

    def get_fact_columns(self, facts: ItemFacts) -> dict[str, Array]:
        pair_columns = {} if self.pairs is None else facts.pairs._asdict()
        return facts.popularity._asdict() | pair_columns | self.columns.get_columns_by_name(facts.declared)

    def apply_log(self, log: ChangeLog, facts: ItemFacts) -> None:
        item_limit = self._item_ids.code_limit
        self.popularity.apply_log(log, facts.lists, facts.popularity, item_limit)
        if self.pairs is not None:
            self.pairs.apply_log(log, facts.lists, facts.pairs, item_limit, self.parallel_map.map)
        self.columns.apply_log(log, facts.lists, facts.declared, item_limit, facts.guard)

    def clear_pairs(self) -> None:
        self.pairs = None  # Free the old store before allocating the new one.
        self.pairs = PairStore(self._pair_space_bytes, self.parallel_map.thread_count)

    def add_pairs(self, logs: Iterable[ChangeLog]) -> None:
        """Applies `logs` to the pair store only. Their entries must only add items to profiles."""
        assert self.pairs is not None
        for log in logs:
            facts = PairFacts.allocate_columns(NO_LISTS)
            self.pairs.apply_log(log, NO_LISTS, facts, self._item_ids.code_limit, self.parallel_map.map)

    def export_counts(self, new_columns: Iterable[str]) -> ItemCounts:
        """Returns the counts of all known items, with the values of the declared columns named in `new_columns`."""
        popularity = self.popularity.copy_item_counts(self._item_ids.code_limit)
        items = np.flatnonzero(popularity[:, FULL_HISTORY])
        values = self.columns.copy_values(len(popularity))
        new_values = {
            column.name: values[column.saved_name][items]
            for column in self.columns.columns
            if column.name in new_columns
        }
        return ItemCounts(items, popularity[items], self.popularity.user_counts, new_values)

    def add_counts(self, counts: ItemCounts) -> None:
        """Adds the `counts` of users who are not yet counted in these stores."""
        item_limit = self._item_ids.code_limit
        self.popularity.add_counts(counts.items, counts.popularity, counts.user_counts, item_limit)
        self.columns.merge_rows(counts.items, counts.popularity[:, FULL_HISTORY], counts.new_columns, item_limit)
