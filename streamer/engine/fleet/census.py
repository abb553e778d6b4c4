"""What the users of one engine add to the item stores. A fleet's engines exchange it once, when a run begins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from streamer.columnar.columns import Array, RaggedArray
from streamer.engine.fleet.shared_ids import NewIds, SharedIds
from streamer.engine.memory.id_table import IdTable
from streamer.engine.stores.changelog import ChangeLog, build_profile_logs
from streamer.engine.stores.items.store import ItemCounts, ItemStores


@dataclass(frozen=True)
class Census:
    profiles: RaggedArray[Array]  # those of the pair sample
    counts: ItemCounts | None
    counts_all_users: bool  # The engine was in the run before, so its counts have the users of every shard.
    items: NewIds

    @classmethod
    def of(
        cls, profiles: RaggedArray[Array], counts: ItemCounts | None, counts_all_users: bool, item_ids: IdTable
    ) -> Self:
        items = SharedIds(item_ids).tell(profiles.values, counts.items if counts else profiles.values[:0])
        return cls(profiles, counts, counts_all_users, items)

    def numbers_in(self, item_ids: IdTable) -> Array:
        return SharedIds(item_ids).hear(0, self.items)


def add_counts(stores: ItemStores, censuses: Sequence[Census], item_ids: IdTable) -> None:
    """Takes item stores that count only their own engine's users, and the censuses of all other engines."""
    if whole := [census for census in censuses if census.counts_all_users][:1]:
        stores.add_counts(stores.export_counts(()).negate_counts())
    for census in whole or censuses:
        assert census.counts
        stores.add_counts(replace(census.counts, items=census.numbers_in(item_ids)[census.counts.items]))


def profile_logs(censuses: Sequence[Census], item_ids: IdTable) -> Iterator[ChangeLog]:
    for census in censuses:
        yield from build_profile_logs(
            RaggedArray(census.profiles.offsets, census.numbers_in(item_ids)[census.profiles.values])
        )
