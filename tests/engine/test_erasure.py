"""An erased user's earlier events are not applied again, and no snapshot retains the id."""

import pytest

from streamer.columnar.serialization import evaluate_tree, serialize
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS
from streamer.snapshots.directory import SnapshotDirectory
from tests.driver import Driver, make_interaction, make_recommendation
from tests.engine.test_time import advance_streams, get_score_rows
from tests.naive import ERASURE

# A short id is stored inline in its fingerprint, and a long one as a string.
USER_IDS = ["Qz7#kW", "a-person-to-forget"]


def contains_id(checkpoint, user):
    """Returns whether the bytes of the id `user` occur anywhere in the serialized `checkpoint`."""
    tree = evaluate_tree(serialize(checkpoint))
    if isinstance(tree, dict):
        return any(contains_id(value, user) for value in tree.values())
    return user.encode() in (tree.tobytes() if hasattr(tree, "tobytes") else repr(tree).encode())


@pytest.mark.parametrize("restarts", [False, True])
def test_a_late_or_duplicate_click_from_before_the_erasure_is_ignored(restarts):
    driver = Driver()
    driver.send(make_interaction("u", "a", 0), make_interaction("u", None, MINUTE_MS, kind=ERASURE))
    advance_streams(driver, DAY_MS)
    if restarts:
        driver.restart()
    driver.send(
        make_interaction("u", "a", 0),
        make_interaction("u", "b", MINUTE_MS),
        make_interaction("u", "c", MINUTE_MS + 1),
        make_recommendation("u", "abc", 2 * DAY_MS),
    )
    advance_streams(driver, 3 * DAY_MS)
    assert [(row["unseen_share"], row["cold_item_share"]) for row in get_score_rows(driver)] == [(2 / 3, 2 / 3)]


def test_an_erasure_is_retained_only_within_history():
    driver = Driver(history="1d")
    driver.send(make_interaction("u", None, 0, kind=ERASURE))
    erasure_counts = []
    for time in (DAY_MS - HOUR_MS, DAY_MS + HOUR_MS):
        advance_streams(driver, time)
        erasure_counts.append(len(driver.engine.create_checkpoint().stores.erasures.times))
    assert erasure_counts == [1, 0]


@pytest.mark.parametrize("user", USER_IDS)
def test_the_id_is_removed_from_the_stores_and_the_open_lists_immediately(user):
    driver = Driver(profile_size=2)
    driver.send(
        make_recommendation(user, "ab", 0),
        *[make_interaction(user, item, MINUTE_MS) for item in "acdef"],
        make_recommendation(user, "a", 2 * MINUTE_MS),
    )
    advance_streams(driver, 3 * MINUTE_MS)
    assert contains_id(driver.runner.create_checkpoint(), user)
    driver.send(make_interaction(user, None, 4 * MINUTE_MS, kind=ERASURE), make_recommendation(user, "a", MINUTE_MS))
    advance_streams(driver, 5 * MINUTE_MS)
    driver.send(make_recommendation(user, "z", 3 * MINUTE_MS), make_interaction(user, "z", 3 * MINUTE_MS))
    advance_streams(driver, 6 * MINUTE_MS)
    assert not contains_id(driver.runner.create_checkpoint(), user)
    assert driver.engine.build_report().size[:4] == (1, 1, 1, 0)
    advance_streams(driver, HOUR_MS)
    assert [(row["user_id"], row["precision"]) for row in get_score_rows(driver)] == [
        (None, 0.5),
        (None, 0),
        (None, 1),
        (None, None),
    ]


@pytest.mark.parametrize("user", USER_IDS)
def test_the_next_snapshot_replaces_all_files_that_contain_the_id(tmp_path, user):
    driver = Driver()
    driver.send(make_interaction(user, "a", 0))
    advance_streams(driver, MINUTE_MS)
    with SnapshotDirectory(tmp_path) as directory:
        for _ in range(2):
            directory.write_checkpoint(driver.runner.create_checkpoint())
        (tmp_path / "snapshot-0000000000.damaged").write_bytes(directory.full_snapshot_paths[0].read_bytes())
        assert sum(user.encode() in path.read_bytes() for path in tmp_path.iterdir()) == 3
        driver.send(make_interaction(user, None, 2 * MINUTE_MS, kind=ERASURE))
        advance_streams(driver, 3 * MINUTE_MS)
        directory.write_checkpoint(driver.runner.create_checkpoint())
        assert not any(user.encode() in path.read_bytes() for path in tmp_path.iterdir())
        assert len(directory.full_snapshot_paths) == 2
