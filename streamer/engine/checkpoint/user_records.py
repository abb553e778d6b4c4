"""The long-lived records of each user, in the form in which they are saved. They are nearly all of a large state.

- The records are split into shards by user. Each shard lists the ids of its own users, so shards can be written, merged
  and loaded one at a time.
- Items are codes in the item ids of the same checkpoint. Code 0 is no item.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self

import numpy as np

from streamer.columnar.columns import Array, Columns, NamedColumns, RaggedArray, StringArray
from streamer.columnar.hashing import compute_fingerprints
from streamer.columnar.serialization import Deferred, SnapshotKey
from streamer.engine.memory.id_table import IdTable
from streamer.engine.shards import SHARD_COUNT, compute_shards
from streamer.engine.stores.users.expiry_queues import UserItemRows
from streamer.engine.stores.users.last_lists import LastListRecords

type UserShards = dict[int, Deferred[UserRecords | None]]  # by shard; an empty shard evaluates to None


@dataclass(frozen=True, eq=False)
class Users(Columns):
    id: StringArray
    columns: NamedColumns  # the declared user columns, by their saved names


class ExpiryCutoffs(NamedTuple):
    """For each kind of record in UserRecords, the timestamp before which it has expired."""

    rows: int
    last_lists: int
    impressions: int


@dataclass(frozen=True)
class UserRecords:
    users: Users
    rows: UserItemRows  # the latest interaction of each user with each item; its `user` is a row index of `users`
    last_lists: LastListRecords  # Its `user` is the user's key.
    # The impressions that outcomes are credited to. `user` is the user's key, `key` is the item code, and `labels` is
    # a row index of `impression_labels`.
    impressions: Annotated[NamedColumns, SnapshotKey("shown")]
    impression_labels: Annotated[StringArray, SnapshotKey("shown_labels")]

    @classmethod
    def empty(cls) -> Self:
        no_indices = np.empty(0, np.int32)
        no_columns = NamedColumns({})
        no_strings = StringArray.make_missing(0)
        no_rows = UserItemRows(np.empty(0, np.int64), no_indices, no_indices)
        return cls(Users(no_strings, no_columns), no_rows, LastListRecords.make_empty(), no_columns, no_strings)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Concatenates the records. A user who is in several parts gets one row of `users` for each."""
        parts = parts or [cls.empty()]
        user_offsets = np.cumsum([0, *(len(part.users) for part in parts)], dtype=np.int32)
        rows = UserItemRows.concat([part.rows for part in parts])
        row_users = np.concatenate([part.rows.user + offset for part, offset in zip(parts, user_offsets, strict=False)])
        labels = IdTable()
        impression_parts = [
            _remap_column(part.impressions, "labels", labels.intern_ids(part.impression_labels)) for part in parts
        ]
        return cls(
            Users.concat([part.users for part in parts]),
            replace(rows, user=row_users),
            LastListRecords.concat([part.last_lists for part in parts]),
            NamedColumns.concat(impression_parts, list(map(len, impression_parts))),
            labels.get_ids(np.arange(labels.code_limit)),
        )

    @classmethod
    def merge(cls, versions: Sequence[Self], erased_user_keys: Array, cutoffs: ExpiryCutoffs) -> Self:
        """Returns the latest version of each unexpired record.

        `versions` holds one shard's full records and then its increments, oldest first. The users in
        `erased_user_keys` are removed from all but the newest, whose records are from after their erasure.
        """
        *older, newest = versions
        versions = [*(records._remove_users(erased_user_keys) for records in older), newest]
        full = versions[0]
        combined = cls.concat(versions)

        # A user's declared columns come from the latest version that has the user.
        user_codes = IdTable().intern_ids(combined.users.id)
        latest_row_by_code = np.zeros(user_codes.max(initial=0) + 1, np.int32)
        np.maximum.at(latest_row_by_code, user_codes, np.arange(len(user_codes), dtype=np.int32))
        rows = replace(combined.rows, user=latest_row_by_code[user_codes][combined.rows.user])
        is_latest = mark_latest_rows(rows.user, rows.item, len(full.rows))
        rows = rows[is_latest & (rows.time >= cutoffs.rows) & (rows.item > 0)]

        lists = combined.last_lists
        is_latest = mark_latest_rows(lists.user, lists.segment_key, len(full.last_lists))
        lists = lists[is_latest & (lists.time >= cutoffs.last_lists)]

        impressions = combined.impressions
        if len(impressions):
            is_latest = mark_latest_rows(impressions.arrays["user"], impressions.arrays["key"], len(full.impressions))
            is_unexpired = (impressions.arrays["time"] >= cutoffs.impressions) & (impressions.arrays["key"] > 0)
            impressions = impressions[is_latest & is_unexpired]
        return combined._build_subset(rows, lists, impressions)

    def remap_items(self, code_map: Array) -> Self:
        """Returns the records with each item code `i` replaced by `code_map[i]`."""
        lists = self.last_lists
        return replace(
            self,
            rows=replace(self.rows, item=code_map[self.rows.item]),
            last_lists=replace(lists, items=RaggedArray(lists.items.offsets, code_map[lists.items.values])),
            impressions=_remap_column(self.impressions, "key", code_map),
        )

    def split_into_shards(self) -> UserShards:
        """Returns at once. A shard's records are selected only when that shard is evaluated."""

        @functools.cache
        def get_record_shards() -> list[Array]:
            """Returns the shard of each record in `rows`, `last_lists` and `impressions`."""
            user_shards = compute_shards(compute_fingerprints(self.users.id))
            return [
                user_shards[self.rows.user],
                compute_shards(self.last_lists.user),
                compute_shards(_get_user_keys(self.impressions)),
            ]

        def select_shard(shard: int) -> UserRecords | None:
            rows, lists, impressions = (np.flatnonzero(record_shards == shard) for record_shards in get_record_shards())
            if len(rows) + len(lists) + len(impressions) == 0:
                return None
            return self._build_subset(self.rows[rows], self.last_lists[lists], self.impressions[impressions])

        return defer_shards(select_shard)

    def _remove_users(self, user_keys: Array) -> Self:
        if not len(user_keys):
            return self
        is_user_kept = ~np.isin(compute_fingerprints(self.users.id), user_keys)
        return self._build_subset(
            self.rows[is_user_kept[self.rows.user]],
            self.last_lists[~np.isin(self.last_lists.user, user_keys)],
            self.impressions[~np.isin(_get_user_keys(self.impressions), user_keys)],
        )

    def _build_subset(self, rows: UserItemRows, last_lists: LastListRecords, impressions: NamedColumns) -> Self:
        """The arguments are subsets of this object's records. `users` keeps only the users that `rows` refers to."""
        user_indices, row_users = compact_indices(rows.user)
        return type(self)(
            self.users[user_indices], replace(rows, user=row_users), last_lists, impressions, self.impression_labels
        )


def defer_shards(load_shard: Callable[[int], UserRecords | None]) -> UserShards:
    return {shard: functools.partial(load_shard, shard) for shard in range(SHARD_COUNT)}


def concat_shards(shards: UserShards) -> UserRecords:
    """Evaluates every shard, and returns their concatenation."""
    return UserRecords.concat([records for load_records in shards.values() if (records := load_records())])


def compact_indices(indices: Array) -> tuple[Array, Array]:
    """Returns the distinct values of `indices` in ascending order, and the position of each element among them."""
    is_used = np.zeros(indices.max(initial=0) + 1, bool)
    is_used[indices] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used, dtype=np.int32) - 1)[indices]


def mark_latest_rows(users: Array, keys: Array, distinct_row_count: int) -> Array:
    """Returns a mask of the last row of each (user, key) pair.

    The first `distinct_row_count` rows are known to be distinct, so only the users of the later rows are examined.
    """
    rows = np.flatnonzero(np.isin(users, users[distinct_row_count:]))
    rows = rows[np.lexsort([keys[rows], users[rows]])]
    is_superseded = (np.diff(users[rows]) == 0) & (np.diff(keys[rows]) == 0)
    is_latest = np.ones(len(users), bool)
    is_latest[rows[:-1][is_superseded]] = False
    return is_latest


def _get_user_keys(impressions: NamedColumns) -> Array:
    return impressions.arrays.get("user", np.empty(0, np.int64))


def _remap_column(columns: NamedColumns, name: str, code_map: Array) -> NamedColumns:
    return NamedColumns(columns.arrays | {name: code_map[columns.arrays[name]]}) if columns.arrays else columns
