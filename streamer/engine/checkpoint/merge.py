"""Merges the user records of a full checkpoint with those of the incremental checkpoints after it.

Each checkpoint assigns its own item codes, so items are matched by id. The merge is deferred: it loads, merges and
releases one shard at a time.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.serialization import Deferred
from streamer.engine.checkpoint.user_records import ExpiryCutoffs, UserRecords, UserShards, defer_shards
from streamer.engine.memory.id_table import IdTable, IdTableCheckpoint


class SavedUsers(NamedTuple):
    """All that is needed from an older checkpoint: its user records, and the ids behind their item codes."""

    shards: UserShards
    load_item_ids: Deferred[IdTableCheckpoint]


def merge_user_shards(checkpoints: Sequence[SavedUsers], erased_user_keys: Array, cutoffs: ExpiryCutoffs) -> UserShards:
    """`checkpoints` is ordered oldest first. The result uses the item codes of the newest."""

    @functools.cache
    def get_item_code_maps() -> list[Array]:
        """An item that the newest checkpoint does not have maps to code 0. All of its records have expired."""
        newest_items = build_id_table(checkpoints[-1].load_item_ids())
        all_item_ids = (checkpoint.load_item_ids() for checkpoint in checkpoints)
        return [build_code_map(item_ids, newest_items.find_codes(item_ids.ids)) for item_ids in all_item_ids]

    def merge_shard(shard: int) -> UserRecords | None:
        versions = [
            load_shard(checkpoint.shards, shard, item_code_map)
            for checkpoint, item_code_map in zip(checkpoints, get_item_code_maps(), strict=True)
        ]
        if not any(versions):
            return None
        return UserRecords.merge([records or UserRecords.empty() for records in versions], erased_user_keys, cutoffs)

    return defer_shards(merge_shard)


def build_id_table(ids: IdTableCheckpoint) -> IdTable:
    table = IdTable()
    table.load_ids(ids.ids, ids.codes)
    return table


def build_code_map(old_ids: IdTableCheckpoint, new_codes: Array) -> Array:
    """Returns an array that maps each code in `old_ids` to the corresponding element of `new_codes`."""
    code_map = np.zeros(old_ids.codes.max(initial=0) + 1, np.int32)
    code_map[old_ids.codes] = new_codes
    return code_map


def load_shard(shards: UserShards, shard: int, item_code_map: Array) -> UserRecords | None:
    """Returns the records of `shard` with remapped item codes, or None if the shard is empty."""
    records = shards[shard]()
    return records.remap_items(item_code_map) if records else None
