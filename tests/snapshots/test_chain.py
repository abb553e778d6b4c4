"""Chains of incremental snapshots: their content, compaction, corrupt files and erasures."""

import errno
import os
import random
import shutil
import sys

import numpy as np
import pytest

import streamer
from streamer.columnar.columns import RaggedArray, StringArray, make_empty_string_lists
from streamer.columnar.serialization import evaluate_tree, load_deferred, serialize
from streamer.engine.engine import Engine
from streamer.model.events import LABEL_SEPARATOR, RELEVANT, InteractionBatch, RecommendationBatch
from streamer.runtime.runner import Runner
from streamer.settings import Settings
from streamer.snapshots import chain
from streamer.snapshots.directory import SnapshotDirectory
from tests import naive
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, START_MS, make_interaction, make_recommendation
from tests.engine.test_against_naive import make_random_log, make_random_settings
from tests.engine.test_erasure import contains_id
from tests.events import make_step


@streamer.user_column(combine="sum")
def clicks(interactions):
    return 1


@streamer.metric(unit="clicks", higher_means="more active users")
def activity(items):
    """The user's interactions so far."""
    return items.clicks


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(chain, "MIN_CHAIN_BYTES", 1)
    monkeypatch.setattr(chain, "_MAX_INCREMENTAL_SIZE_RATIO", 100)
    with SnapshotDirectory(tmp_path / "state") as directory:
        yield directory


def apply_events(runner, events, watermark):
    step = make_step(events, watermark)
    runner.buffer.add(step.interactions)
    runner.buffer.add(step.lists)
    runner.advance_watermark(watermark)


def save_snapshot(runner, directory):
    return directory.write_checkpoint(runner.create_checkpoint(allow_incremental=directory.accepts_incremental))


def list_file_prefixes(directory):
    return [
        path.name.partition("-")[0] for path in sorted(directory.path.glob("*.npz"), key=lambda path: path.name[-14:])
    ]


def list_user_records(checkpoint):
    """Returns the sorted user records with item ids, so that item indices and the saved order do not matter."""
    saved_ids = checkpoint.engine.stores.item_ids
    item_ids = dict(zip(saved_ids.codes.tolist(), saved_ids.ids.tolist(), strict=True))
    entries = []
    for records in filter(None, (load_shard() for load_shard in checkpoint.engine.users.values())):
        user_ids = records.users.id.tolist()
        for user, item, timestamp in zip(records.rows.user, records.rows.item, records.rows.time, strict=True):
            entries.append(("row", user_ids[user], item_ids[item], timestamp))
        for column, values in records.users.columns.arrays.items():
            entries += [(column, user_id, value) for user_id, value in zip(user_ids, values, strict=True)]
        lists = records.last_lists
        for index in range(len(lists)):
            items = tuple(item_ids[item] for item in lists.items[index : index + 1].values)
            entries.append(("list", lists.user[index], lists.segment_key[index], lists.time[index], items))
        impressions = records.impressions.arrays
        for index in range(len(records.impressions)):
            labels = records.impression_labels.tolist()[impressions["labels"][index]]
            fields = (impressions[key][index] for key in ("user", "time", "kinds"))
            entries.append(("shown", item_ids[impressions["key"][index]], labels, *fields))
    return sorted(entries, key=repr)


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.slow
def test_a_merged_chain_equals_a_full_snapshot(seed, directory, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(chain, "_MAX_INCREMENTAL_FILES", rng.choice([2, 30]))
    log = make_random_log(rng)
    _, settings = make_random_settings(rng)
    time_scale = rng.choice([1, 100])  # With long gaps, last lists and the records of outcomes expire too.
    log = [event | {"timestamp": START_MS + (event["timestamp"] - START_MS) * time_scale} for event in log]
    settings = Settings.parse(**settings, outcomes={"order": {"events": ["order"], "window": "5s"}})
    arrivals = sorted(log, key=lambda event: event["timestamp"] + rng.choice([0, 0, 0, 30 * SECOND_MS * time_scale]))
    runner = Runner(Engine(settings, [clicks, activity]))
    batch_size = len(arrivals) // 8 + 1
    for start in range(0, len(arrivals), batch_size):
        events = arrivals[start : start + batch_size]
        apply_events(runner, events, max(runner.buffer.watermark, events[-1]["timestamp"]))
        if rng.random() < 0.4:
            runner.call_with_engine(Engine.free_unused_ids)
        save_snapshot(runner, directory)
        expected = load_deferred(runner.create_checkpoint())
        actual = directory.peek_checkpoint()
        assert list_user_records(actual) == list_user_records(expected)
        expected, actual = (evaluate_tree(serialize(checkpoint.engine)) for checkpoint in (expected, actual))
        np.testing.assert_equal(actual["scorer"], expected["scorer"])
        np.testing.assert_equal(actual["aggregator"]["exposure"], expected["aggregator"]["exposure"])


def apply_random_traffic(runner, start_ms, hours, seed):
    """Applies 1,000 interactions and as many single-item lists per hour."""
    rng = np.random.default_rng(seed)
    count = int(1000 * hours)
    timestamps = START_MS + start_ms + np.sort(rng.integers(int(hours * HOUR_MS), size=count))
    users, items = (StringArray.from_strings(list(map(str, rng.integers(size, size=count)))) for size in (20_000, 3000))
    requests = StringArray.make_missing(count)
    runner.buffer.add(InteractionBatch(timestamps, users, items, requests, np.full(count, RELEVANT, np.uint8)))
    labels = StringArray.from_strings([LABEL_SEPARATOR.join("ab")] * count)
    list_items = RaggedArray(np.arange(count + 1), items)
    margins = RaggedArray(np.zeros(count + 1, np.int64), np.empty(0))
    ranks = np.full(count, np.nan)
    partitions = np.zeros(count, np.int32)
    item_labels = make_empty_string_lists(count)
    runner.buffer.add(
        RecommendationBatch(timestamps, users, requests, labels, list_items, margins, ranks, partitions, item_labels)
    )
    runner.advance_watermark(START_MS + start_ms + int(hours * HOUR_MS))


def test_an_incremental_snapshot_omits_old_rows_and_old_panes(directory):
    runner = Runner(Engine(Settings.parse(enabled_metrics="novelty,gini,repeat_share")))
    apply_random_traffic(runner, 0, 360, seed=0)
    full_bytes = save_snapshot(runner, directory)
    apply_random_traffic(runner, 360 * HOUR_MS, 1 / 60, seed=1)
    assert save_snapshot(runner, directory) < full_bytes / 10
    assert list_file_prefixes(directory) == ["snapshot", "changes"]
    restored = Runner(Engine(runner.settings))
    restored.restore(directory.read_checkpoint())
    assert restored.build_report().segments == runner.build_report().segments
    assert restored.build_report().size.rows == runner.build_report().size.rows


def build_chain(directory, snapshot_count=3):
    runner = Runner(Engine(Settings()))
    for minute in range(snapshot_count):
        timestamp = minute * MINUTE_MS
        apply_events(
            runner,
            [make_interaction(f"someone-{minute}", "a", timestamp), make_recommendation("u", ["a"], timestamp)],
            START_MS + timestamp + SECOND_MS,
        )
        save_snapshot(runner, directory)
    return runner


def list_row_users(checkpoint):
    """Returns the user id of each history row."""
    return sorted(entry[1] for entry in list_user_records(checkpoint) if entry[0] == "row")


def test_the_chain_is_compacted_and_the_previous_one_is_retained(directory, monkeypatch):
    monkeypatch.setattr(chain, "_MAX_INCREMENTAL_FILES", 2)
    build_chain(directory, 8)
    assert list_file_prefixes(directory) == ["snapshot", "changes", "changes", "snapshot", "changes"]
    assert len(list_row_users(directory.read_checkpoint())) == 8
    directory.full_snapshot_paths[-1].write_bytes(b"junk")
    assert len(list_row_users(directory.read_checkpoint())) == 6


def test_a_copy_of_the_newest_snapshot_or_of_the_directory_is_a_backup(directory, tmp_path):
    build_chain(directory)
    shutil.copytree(directory.path, tmp_path / "all")
    (tmp_path / "one").mkdir()
    shutil.copy(directory.full_snapshot_paths[-1], tmp_path / "one")
    assert [len(list_row_users(SnapshotDirectory(tmp_path / name).peek_checkpoint())) for name in ("all", "one")] == [
        3,
        1,
    ]


@pytest.mark.parametrize("corrupt_file", [lambda path: path.write_bytes(path.read_bytes()[:-40]), os.unlink])
def test_a_chain_ends_before_a_corrupt_or_missing_file(directory, corrupt_file):
    build_chain(directory, 4)
    corrupt_file(directory.path / "changes-0000000003.npz")
    assert list_row_users(directory.read_checkpoint()) == ["someone-0", "someone-1"]


def test_after_an_erasure_no_file_has_the_user(directory):
    runner = build_chain(directory)
    apply_events(
        runner, [make_interaction("someone-1", None, DAY_MS, kind=naive.ERASURE)], START_MS + DAY_MS + SECOND_MS
    )
    save_snapshot(runner, directory)
    assert list_file_prefixes(directory) == ["snapshot", "snapshot"]
    assert list_row_users(directory.read_checkpoint()) == ["someone-0", "someone-2"]
    assert not contains_id(directory.read_checkpoint(), "someone-1")
    assert not any(b"someone-1" in path.read_bytes() for path in directory.path.iterdir())


def test_a_restart_completes_the_deletion_that_a_crash_after_an_erasure_interrupted(tmp_path, monkeypatch):
    with SnapshotDirectory(tmp_path) as directory:
        runner = build_chain(directory)
        erasure = make_interaction("someone-1", None, DAY_MS, kind=naive.ERASURE)
        apply_events(runner, [erasure], START_MS + DAY_MS + SECOND_MS)
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(directory, "delete_snapshots", lambda keep: sys.exit())
            save_snapshot(runner, directory)
    (tmp_path / "snapshot-0000000000.damaged").write_bytes(b"someone-1")
    with SnapshotDirectory(tmp_path) as directory:
        directory.write_checkpoint(directory.read_checkpoint())
        assert list_file_prefixes(directory) == ["snapshot", "snapshot"]
    assert not any(b"someone-1" in path.read_bytes() for path in tmp_path.iterdir())


def test_after_a_full_disk_the_next_snapshot_is_full(directory, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    runner = build_chain(directory)
    apply_events(runner, [make_interaction("late", "a", HOUR_MS)], START_MS + HOUR_MS + SECOND_MS)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", raise_disk_full)
        save_snapshot(runner, directory)
    assert len(list_row_users(directory.peek_checkpoint())) == 3
    save_snapshot(runner, directory)
    assert "late" in list_row_users(directory.read_checkpoint())
