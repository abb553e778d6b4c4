"""State that was saved with the fingerprints of format 2 continues like an uninterrupted run. Never rewrite a fixture.

Each fixture has the state after `long_id_log.SAVED_BATCHES`: a standalone worker's chain of one full and two
incremental snapshots in `state_dir`, and the chains of a two-member fleet in `fleet_dir`. The last release with
format 2 wrote them, one with Numba 0.68.1 and one with Numba 0.61.2, which compiled different fingerprints.
"""

import random
import tarfile
from pathlib import Path

import numpy as np
import pytest

from streamer.columnar.columns import StringArray
from streamer.columnar.hashing import compute_fingerprints
from streamer.columnar.serialization import evaluate_tree, serialize
from streamer.engine.engine import Engine
from streamer.engine.shards import ALL_SHARDS, compute_shards
from streamer.fleet.run_checkpoints import Checkpoints
from streamer.fleet.store import Store
from streamer.runtime.runner import Runner
from streamer.settings import Settings
from streamer.snapshots.directory import SnapshotDirectory
from streamer.snapshots.migrations.format_2 import compute_legacy_fingerprints
from streamer.web.exposition import render_exposition
from tests import naive_hashing
from tests.events import collect_score_rows, make_step
from tests.snapshots import long_id_log as log
from tests.snapshots.test_released_formats import ADDED_AFTER_FORMAT_2, omit_keys
from tests.test_hashing import make_random_ids
from tests.worker.process import parse_scrape

SETTINGS = Settings.parse(**log.SETTINGS)
PINNED_NUMBA, OLDEST_NUMBA = "long-ids-format-2", "long-ids-format-2-numba-0.61"


def load_standalone_state(directory):
    return SnapshotDirectory(directory / "state_dir").peek_checkpoint()


def load_fleet_state(directory, shards=ALL_SHARDS):
    checkpoints = Checkpoints(Store(str(directory / "fleet_dir")), directory / "copies")
    return checkpoints.load(checkpoints.newest_sound(checkpoints.store.files()), shards)


def extract_fixture(name, directory):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


def create_runner(checkpoint=None):
    """Without a checkpoint, the runner gets the same events as the fixture did."""
    runner = Runner(Engine(SETTINGS))
    if checkpoint:
        runner.restore(checkpoint)
    else:
        apply_batches(runner, log.SAVED_BATCHES)
    return runner


def apply_batches(runner, batches):
    """Returns the scores of the lists that settle, by their timestamp, user and request.

    Omits the metrics that are newer than the fixtures, because the lists that were open in those have no such values.
    """
    scores = []
    runner.on_result = lambda result: scores.extend(result.scores)
    for events, watermark in batches:
        step = make_step(events, watermark)
        runner.buffer.add(step.interactions)
        runner.buffer.add(step.lists)
        runner.advance_watermark(watermark)
    rows = [omit_keys(row, ADDED_AFTER_FORMAT_2) for row in collect_score_rows(runner.plan, scores)]
    rows_by_list = {(row["timestamp"], row["user_id"], row["request_id"]): row for row in rows}
    assert len(rows_by_list) == len(rows)
    return rows_by_list


def scrape_report(runner):
    """Omits the series of metrics that are newer than the fixtures, and those that depend on what is never saved.

    That is the memory layout, and the table of request ids.
    """
    samples = parse_scrape(render_exposition(runner.build_report(), {}).decode())
    return {
        key: value
        for key, value in samples.items()
        if not key[0].startswith(("state_bytes", "feedback_"))
        and not any(metric in str(key) for metric in ADDED_AFTER_FORMAT_2)
    }


def collect_keys(checkpoint):
    """Returns the fingerprints in the long-lived records, the open lists and the visits."""
    engine = evaluate_tree(serialize(checkpoint.engine))
    keys = {"visits": set(engine["scorer"]["visits"]["key"].tolist())}

    def add_keys(name, columns, *key_names):
        keys.setdefault(name, set()).update(zip(*(columns.get(key, ()) for key in key_names), strict=True))

    for records in filter(None, engine["users"].values()):
        add_keys("last lists", records["last_lists"], "user", "key", "time")
        add_keys("shown", records["shown"]["arrays"], "user", "time")
    for lists in engine["scorer"]["open_lists"].values():
        add_keys("open lists", lists, "user_key", "signature", "time")
    add_keys("waiting outcomes", engine["scorer"]["outcomes"]["waiting"], "user", "time")
    add_keys("shadow partners", engine["state"]["join"]["shadow_partners"], "user", "labels", "time")
    return keys


def compute_id_fingerprints(ids):
    return compute_fingerprints(StringArray.from_strings(ids))


@pytest.mark.parametrize("load_state", [load_standalone_state, load_fleet_state])
@pytest.mark.slow
def test_scores_and_report_equal_those_of_an_uninterrupted_run(load_state, tmp_path):
    restored = create_runner(load_state(extract_fixture(PINNED_NUMBA, tmp_path)))
    uninterrupted = create_runner()
    expected_keys = collect_keys(uninterrupted.create_checkpoint())
    assert all(expected_keys.values())
    assert collect_keys(restored.create_checkpoint()) == expected_keys
    rows = apply_batches(restored, log.LATER_BATCHES)
    expected_rows = apply_batches(uninterrupted, log.LATER_BATCHES)
    assert rows == {key: pytest.approx(row) for key, row in expected_rows.items()} != {}
    assert restored.build_report().differences
    assert scrape_report(restored) == pytest.approx(scrape_report(uninterrupted), nan_ok=True, abs=1e-9)


@pytest.mark.parametrize("load_state", [load_standalone_state, load_fleet_state])
def test_state_from_the_oldest_numba_loses_only_the_records_of_users_whose_id_is_not_saved(load_state, tmp_path):
    restored = create_runner(load_state(extract_fixture(OLDEST_NUMBA, tmp_path)))
    uninterrupted = create_runner()
    keys, expected_keys = (collect_keys(runner.create_checkpoint()) for runner in (restored, uninterrupted))
    [cold_user_key] = compute_id_fingerprints([log.COLD_USER])
    for name in ("last lists", "shown"):
        assert keys[name] == {key for key in expected_keys[name] if key[0] != cold_user_key} != expected_keys[name]
    rows = apply_batches(restored, log.LATER_BATCHES)
    expected_rows = apply_batches(uninterrupted, log.LATER_BATCHES)
    assert rows.keys() == expected_rows.keys()
    for key, row in rows.items():
        expected_row = expected_rows[key]
        if row["timestamp"] < log.SAVED_BATCHES[-1][1]:  # It was scored with another pair sample.
            expected_row = {name: expected_row[name] for name in ("novelty", "precision", "recall", "repeat_share")}
        elif row["user_id"] == log.COLD_USER:
            expected_row = expected_row | {"repeat_share": None}
        assert {name: row[name] for name in expected_row} == pytest.approx(expected_row)


@pytest.mark.parametrize("fixture_name", [PINNED_NUMBA, OLDEST_NUMBA])
def test_erasures_from_before_and_after_the_upgrade_hold(fixture_name, tmp_path):
    runner = create_runner(load_standalone_state(extract_fixture(fixture_name, tmp_path)))
    apply_batches(runner, log.LATER_BATCHES[:1])
    erased_users = log.ERASED_USERS + log.LATER_ERASED_USERS
    erased_ids = StringArray.from_strings(erased_users)
    erased_keys = {
        *compute_id_fingerprints(erased_users),
        *compute_legacy_fingerprints(erased_ids, fixture_name == OLDEST_NUMBA),
    }
    checkpoint = runner.create_checkpoint()
    keys = collect_keys(checkpoint)
    for name in ("last lists", "shown", "open lists", "waiting outcomes", "shadow partners"):
        assert erased_keys.isdisjoint(key[0] for key in keys[name])
    shards = filter(None, evaluate_tree(serialize(checkpoint.engine))["users"].values())
    saved_ids = {user for records in shards for user in StringArray(**records["users"]["id"]).tolist()}
    assert saved_ids == {*log.USERS, *log.COLLIDING_USERS} - set(erased_users)


@pytest.mark.parametrize("fixture_name", [PINNED_NUMBA, OLDEST_NUMBA])
@pytest.mark.slow
def test_each_fleet_member_gets_the_users_of_its_shards(fixture_name, tmp_path):
    directory = extract_fixture(fixture_name, tmp_path)
    expected_keys = collect_keys(load_standalone_state(directory))
    for shards in (frozenset(range(0, 48, 2)), frozenset(range(1, 48, 2))):
        keys = collect_keys(load_fleet_state(directory, shards))
        assert keys["shown"] == {
            key for key in expected_keys["shown"] if compute_shards(np.array(key[:1]))[0] in shards
        }


@pytest.mark.parametrize("has_length_seed", [False, True])
def test_legacy_fingerprints_equal_the_naive_ones(has_length_seed):
    ids = make_random_ids(random.Random(0), 2000)
    expected = []
    for data in map(str.encode, ids):
        seed = len(data) * naive_hashing.MULTIPLIER % 2**64 if has_length_seed else naive_hashing.SIGN_BIT
        expected.append(naive_hashing.compute_legacy_fingerprint(data, seed))
    assert (
        compute_legacy_fingerprints(StringArray.from_strings(ids), has_length_seed).view(np.uint64).tolist() == expected
    )
