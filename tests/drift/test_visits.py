"""The sampling of one list per visit."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from streamer.columnar.columns import StringArray
from streamer.columnar.hashing import compute_fingerprints
from streamer.columnar.serialization import deserialize, serialize
from streamer.engine.drift.sampling import (
    COLD_USER,
    FOLLOW_UP,
    NOT_SAMPLED,
    WARM_USER,
    VisitSampler,
    VisitSamplerCheckpoint,
)
from tests.driver import MINUTE_MS, START_MS, round_trip_archive

LIST_COUNT = 1500


def classify_naively(lists):
    """Yields the observation kind of each list."""
    visits = {}
    now = 0
    for timestamp, user, labels, has_items, is_cold_user in lists:
        now = max(now, timestamp)
        visit_start, list_count = visits.get((user, labels), (0, 0))
        if not user or now - visit_start >= 15 * MINUTE_MS:
            visit_start = now
            list_count = 0
        if has_items:
            visits[user, labels] = visit_start, list_count + 1
        if not has_items or list_count > 4:
            yield NOT_SAMPLED
        elif list_count:
            yield FOLLOW_UP
        else:
            yield COLD_USER if is_cold_user else WARM_USER


@settings(max_examples=30)
@given(
    seed=st.integers(0, 1000), user_count=st.sampled_from([3, 40, 2000]), splits=st.lists(st.integers(0, LIST_COUNT))
)
def test_batches_late_lists_and_restarts_change_no_observation_kind(seed, user_count, splits):
    rng = np.random.default_rng(seed)
    timestamps = START_MS + rng.integers(-1, 3, LIST_COUNT).cumsum() * 10_000
    users = rng.integers(user_count, size=LIST_COUNT)
    labels = rng.integers(2, size=LIST_COUNT)
    has_items, is_cold_user = rng.random((2, LIST_COUNT)) < 0.9
    columns = timestamps, users, labels, has_items, is_cold_user

    sampler = VisitSampler()
    kinds = []
    for batch_index, rows in enumerate(np.split(np.arange(LIST_COUNT), sorted(splits))):
        kinds += sampler.classify_lists(*(column[rows] for column in columns)).tolist()
        if batch_index % 2:
            tree = round_trip_archive(serialize(sampler.create_checkpoint()))
            sampler = VisitSampler()
            sampler.restore(deserialize(VisitSamplerCheckpoint, tree))
    assert kinds == list(classify_naively(zip(*(column.tolist() for column in columns), strict=True)))


def test_a_checkpoint_has_no_user_id_and_no_expired_visit():
    sampler = VisitSampler()
    true = np.ones(1, bool)
    for timestamp, user_id in ((START_MS, "alice"), (START_MS + 15 * MINUTE_MS, "bob")):
        user_keys = compute_fingerprints(StringArray.from_strings([user_id]))
        sampler.classify_lists(np.array([timestamp]), user_keys, np.zeros(1, np.int64), true, true)
    (key,) = sampler.create_checkpoint().visit_keys
    assert b"bob" not in key.tobytes()
