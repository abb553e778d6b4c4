"""Assigns users to shards by a hash of their id. Saved state depends on the assignment, so it must never change.

A standalone worker has all shards. The workers of a fleet divide them.
"""

from collections.abc import Collection

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.hashing import hash_integers
from streamer.engine.memory.chained_log import PSEUDONYM_TAG

SHARD_COUNT = 48  # divisible by 2, 3, 4, 6, 8, 12, 16 and 24 workers
ALL_SHARDS = frozenset(range(SHARD_COUNT))


def compute_shards(user_keys: Array) -> Array:
    """Key 0, the anonymous user, is in shard 0. A pseudonym contains its user's hash, and so stays in their shard."""
    is_pseudonym = user_keys >> 56 == PSEUDONYM_TAG
    user_hashes = np.where(is_pseudonym, user_keys & 0xFFFFFFFF, hash_integers(user_keys))
    return (user_hashes % SHARD_COUNT).astype(np.uint8)


def is_in_shards(shards: Collection[int], user_keys: Array, request_keys: Array | int = 0) -> Array:
    """Returns a mask of the events that belong to `shards`. A list without a user is assigned by its request id."""
    is_selected_shard = np.isin(np.arange(SHARD_COUNT), list(shards))
    return is_selected_shard[compute_shards(np.where(user_keys != 0, user_keys, request_keys))]
