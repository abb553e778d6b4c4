"""Tests the store of each user's last list, through many compactions of its item pool."""

import random

import numpy as np

from streamer.engine.encoding import EncodedLists
from streamer.engine.stores.users.last_lists import LastLists
from streamer.settings.values import HOUR_MS, MINUTE_MS

ITEM_COUNT = 50
HISTORY_MS = 2 * HOUR_MS


def apply_list(store, user, items, time):
    """Returns the `repeated` column for one list."""
    offsets = np.array([0, len(items)])
    keys = np.full((2, 1), user)
    lists = EncodedLists(np.array([time]), np.zeros(1, np.int32), offsets, np.array(items, np.int32), keys)
    return store.apply_lists(lists, np.ones(1, np.int64), (), time, ITEM_COUNT)


def test_repeated_items_match_a_dict_model_and_memory_stays_bounded():
    rng = random.Random(0)
    store = LastLists(HISTORY_MS)
    last_list_by_user = {}
    for time in range(MINUTE_MS, 3000 * MINUTE_MS, MINUTE_MS):
        user = time // (5 * HOUR_MS) * 10 + rng.randint(1, 40)
        items = rng.sample(range(ITEM_COUNT), rng.randint(1, 30))
        previous_time, previous_items = last_list_by_user.get(user, (-3 * HOUR_MS, ()))
        expected = [item in previous_items if previous_time >= time - HISTORY_MS else np.nan for item in items]
        np.testing.assert_array_equal(apply_list(store, user, items, time), expected)
        last_list_by_user[user] = time, items
        if rng.random() < 0.002:
            checkpoint = store.create_checkpoint(time, changes_only=False)
            store = LastLists(HISTORY_MS)
            store.restore(checkpoint)
        assert store.nbytes < 12_000
