"""The worker across kills, restarts, snapshot failures, backfills and memory limits."""

import random
import resource
import shutil
import stat
import subprocess
import sys

import orjson
import pytest

from streamer.settings.values import DAY_MS, SECOND_MS
from streamer.snapshots.archive import SnapshotReader
from streamer.snapshots.directory import SnapshotDirectory
from tests.worker.harness import (
    DETERMINISTIC_SERIES,
    START_MS,
    assert_score_messages,
    assert_series_totals,
    generate_events,
    select_interactions,
    select_lists,
    split_by_time,
)
from tests.worker.incident import FIRING_LABELS, IncidentScenario, fetch_drift_status

# A long feedback_grace changes no score, and keeps hundreds of lists open at all times.
STEPWISE_SETTINGS = {"lateness": "10d", "feedback_grace": "2d", "snapshot_interval": "200ms"}
# When `kill_worker` sends SIGKILL. A phase is repeated to make a random choice of it more likely.
KILL_PHASES = ["starting", *["reading"] * 2, *["writing"] * 2, *["saved"] * 2, "saved with open lists"]


def list_full_snapshots(worker):
    return sorted(worker.settings["state_dir"].glob("snapshot-*.npz"))


def list_all_snapshots(worker):
    return sorted(worker.settings["state_dir"].glob("*.npz"), key=lambda path: path.name.partition("-")[2])


def load_checkpoint(path):
    with path.open("rb") as file:
        return SnapshotReader(file, path.name).load_checkpoint()


def count_saved_open_lists(worker):
    checkpoint = SnapshotDirectory(worker.settings["state_dir"]).peek_checkpoint()
    return sum(len(load_lists()) for load_lists in checkpoint.engine.scorer.open_lists.values())


def kill_worker(worker, phase):
    """Kills `worker` in one of KILL_PHASES. Returns whether that interrupted the writing of a snapshot."""
    partial_path = worker.settings["state_dir"] / "snapshot.partial"
    previous_paths = list_all_snapshots(worker)
    partial_path.unlink(missing_ok=True)
    if phase == "starting":
        worker.wait_until(lambda: "resuming from the snapshot" in worker.log or "ready" in worker.log, "the restore")
    elif phase == "reading":
        worker.wait_until_ready()
    elif phase == "writing":
        worker.wait_until(partial_path.exists, "a partial snapshot", poll_seconds=0.001)
    else:
        worker.wait_until(lambda: list_all_snapshots(worker) != previous_paths, "a snapshot")
    if phase == "saved with open lists":
        worker.wait_until(lambda: count_saved_open_lists(worker), "a snapshot with open lists")
    worker.kill()
    return partial_path.exists()


def delete_saved_messages(kafka, worker):
    """Deletes from Kafka all messages that the oldest snapshot covers. Returns the open list count of the newest."""
    snapshot_paths = list_full_snapshots(worker)
    if not snapshot_paths:
        return 0
    entries = load_checkpoint(snapshot_paths[0]).reader.positions
    if offsets := {entry.partition: entry.position[0] for entry in entries if entry.position}:
        kafka.delete_records_before(offsets)
    return count_saved_open_lists(worker)


def test_twenty_kills_and_a_broker_restart_give_the_expected_series_and_scores(harness, movietweetings):
    events, expected = movietweetings
    rng = random.Random(5)
    harness.create_topics(interaction_partitions=3, recommendation_partitions=2)
    scores_topic = harness.new_topic("scores", 2)
    worker = harness.create_worker(scores_topic=scores_topic, **STEPWISE_SETTINGS)
    steps = split_by_time(events, 8 * DAY_MS)
    interrupted_write_count = 0
    open_list_counts = []
    harness.send_events(steps[0] + steps[1])
    for index, step in enumerate(steps[2:]):
        harness.send_events(step)
        worker.start()
        if index == 10:
            worker.wait_until_ready()
            harness.kafka.stop()
            harness.kafka.start()
        interrupted_write_count += kill_worker(worker, rng.choice(KILL_PHASES) if index else "saved with open lists")
        open_list_counts.append(delete_saved_messages(harness.kafka, worker))
    assert len(open_list_counts) >= 20 and sum(map(bool, open_list_counts)) >= 18 and interrupted_write_count >= 3
    harness.send_sentinels(events[-1]["timestamp"] + 15 * DAY_MS)
    worker.start().wait_for_value("list_precision_count", len(expected))
    scrape = worker.scrape_metrics()
    worker.stop()
    assert_series_totals(scrape, expected, select_lists(events))
    assert [scrape.sum_series(name) for name in ("interactions_total", "late_total", "input_gaps_total")] == [
        100_000,
        0,
        0,
    ]
    assert_score_messages(harness.kafka.read_messages(scores_topic), expected)


def test_kills_before_and_during_an_incident_give_the_alerts_of_an_uninterrupted_run(harness):
    incident = IncidentScenario()
    rng = random.Random(1)
    harness.create_topics()
    worker = harness.create_worker(**incident.settings)
    for step in incident.steps:
        incident.send_step(harness, step)
        worker.start()
        if step is incident.firing_step:
            worker.wait_for_value("drift", -1, **FIRING_LABELS)
            worker.stop()
            worker.start().wait_until(lambda: worker.sum_series("interactions_total"), "the restored metric values")
            assert worker.sum_series("drift", **FIRING_LABELS) == -1
        kill_worker(worker, rng.choice(KILL_PHASES))
        delete_saved_messages(harness.kafka, worker)
    incident.advance_to_end(harness, worker.start())
    assert fetch_drift_status(worker) == incident.expected_drift_status


def test_a_clean_stop_writes_private_snapshots_and_a_corrupt_one_falls_back_to_the_previous(harness):
    events = generate_events(600)
    harness.create_topics().send_events(events[:200])
    worker = harness.create_worker(lateness="10m", snapshot_interval="1h").start()
    for sent_count in (200, 400):
        worker.wait_for_value("waiting_events", sent_count)
        worker.stop()
        harness.send_events(events[sent_count : sent_count + 200])
        if sent_count == 200:
            worker.start()
    assert [stat.S_IMODE(path.stat().st_mode) for path in list_full_snapshots(worker)] == [0o600] * 2
    newest_path = list_full_snapshots(worker)[-1]
    newest_path.write_bytes(newest_path.read_bytes()[:-100])
    harness.drain_and_verify(events, worker.start(windows="10m,2h"))
    assert "is corrupt" in worker.log
    assert (
        "another streamer is using"
        in harness.create_worker("duplicate", state_dir=newest_path.parent).start().wait_for_failure()
    )
    worker.stop()
    original_contents = [path.read_bytes() for path in list_full_snapshots(worker)]
    assert "top_k was not set and is 3" in worker.start(top_k=3).wait_for_failure()
    assert [path.read_bytes() for path in list_full_snapshots(worker)] == original_contents


def test_a_failing_snapshot_write_is_reported_and_leaves_older_snapshots_intact(harness):
    events = generate_events(400)
    harness.create_topics().send_events(events[:200])
    worker = harness.create_worker(lateness="10m", snapshot_interval="200ms").start()
    worker.wait_until(lambda: len(list_full_snapshots(worker)) == 2, "snapshots")
    # Past this limit a write fails part of the way through, as on a full disk.
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))
    worker.wait_for_value("snapshot_failing", 1)
    original_contents = {path: path.read_bytes() for path in list_full_snapshots(worker)}
    harness.send_events(events[200:])
    harness.drain_and_verify(events, worker)
    assert len(original_contents) == 2 and original_contents == {
        path: path.read_bytes() for path in list_full_snapshots(worker)
    }
    assert worker.log.count("cannot write a snapshot") == 1
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    worker.wait_for_value("snapshot_failing", 0)
    assert worker.sum_series("snapshot_bytes") > 4000 and worker.sum_series("snapshot_age_seconds") < 60


def test_a_replica_from_a_copied_snapshot_agrees_and_a_second_worker_in_the_group_is_rejected(harness):
    events = generate_events(1200)
    harness.create_topics().send_events(events[:600])
    first = harness.create_worker("first", lateness="5m", snapshot_interval="200ms").start()
    first.wait_until(lambda: first.sum_series("lists_total"), "scores")
    first.stop()
    shutil.copytree(harness.directory / "first", harness.directory / "replica")
    shutil.copytree(harness.directory / "first", harness.directory / "duplicate")
    delete_saved_messages(harness.kafka, first)
    first.start().wait_until_ready()
    duplicate = harness.create_worker("duplicate")
    original_contents = [path.read_bytes() for path in list_full_snapshots(duplicate)]
    assert "same fleet_dir" in duplicate.start().wait_for_failure()
    assert [path.read_bytes() for path in list_full_snapshots(duplicate)] == original_contents
    replica = harness.create_worker("replica", lateness="5m", group=f"replica-{harness.interactions_topic}").start()
    for step in split_by_time(events[600:], 200 * SECOND_MS):
        harness.send_events(step)
    harness.drain_and_verify(events, first, replica)
    series_pattern = rf"{DETERMINISTIC_SERIES}|novelty|serendipity|coverage|gini"
    assert replica.scrape_metrics().select_series(series_pattern) == pytest.approx(
        first.scrape_metrics().select_series(series_pattern)
    )
    assert " ERROR " not in first.log


def run_backfill(harness, events):
    """Writes the state of `events` to the `state_dir` that `harness.create_worker` uses by default."""
    command = [sys.executable, "-m", "streamer", "backfill", "--state-dir", harness.directory / "worker"]
    for stream, stream_events in (
        ("interactions", select_interactions(events)),
        ("recommendations", select_lists(events)),
    ):
        path = harness.directory / f"{stream}.jsonl"
        path.write_bytes(b"\n".join(map(orjson.dumps, stream_events)))
        command += [f"--{stream}", path]
    subprocess.run(command, check=True, capture_output=True)


def test_the_worker_resumes_from_a_backfill_that_overlaps_the_messages_in_kafka(harness, movietweetings):
    events, expected = movietweetings
    run_backfill(harness, events[:60_000])
    harness.create_topics(3, 2).send_events(events[50_000:])
    harness.send_sentinels(events[-1]["timestamp"] + DAY_MS)
    worker = harness.create_worker().start()
    worker.wait_for_value("list_precision_count", len(expected))
    scrape = worker.scrape_metrics()
    assert_series_totals(scrape, expected, select_lists(events))
    assert [scrape.sum_series(name) for name in ("interactions_total", "late_total", "input_gaps_total")] == [
        100_000,
        0,
        0,
    ]


def test_a_gap_between_a_backfill_and_kafka_is_reported(harness):
    events = generate_events(400)
    run_backfill(harness, events[:100])
    harness.create_topics().send_events(events[300:])
    worker = harness.create_worker().start()
    worker.wait_for_value("input_gaps_total", 1, stream="interactions")
    assert "the backfill ends at 2023-11-14T22:14:58+00:00, and Kafka starts at 2023-11-14T22:18:20+00:00" in worker.log


def test_near_the_memory_limit_pairs_are_sampled_until_the_limit_is_raised(harness):
    rng = random.Random(0)
    events = [
        {"user_id": f"u{index % 2000}", "item_id": f"i{rng.randrange(20_000)}", "timestamp": START_MS + index}
        for index in range(80_000)
    ]
    events += [
        {"user_id": f"u{index}", "items": [f"i{index + rank}" for rank in range(5)], "timestamp": START_MS + 79_000}
        for index in range(200)
    ]
    harness.create_topics().send_events(events)
    harness.send_sentinels(START_MS + DAY_MS)
    exact_worker = harness.create_worker("exact", group=f"exact-{harness.interactions_topic}").start()
    worker = harness.create_worker(memory_limit="200MB").start()
    for started_worker in (exact_worker, worker):
        started_worker.wait_for_value("list_precision_count", 200)
    worker.wait_for_value("memory_sampling", 1)
    worker.wait_until(lambda: "unexpectedness is withheld" in worker.log, "the reason for withholding")
    assert (
        worker.sum_series("metric_withheld", metric="unexpectedness"),
        exact_worker.sum_series("metric_withheld") or 0,
    ) == (1, 0)
    assert exact_worker.sum_series("memory_sampling") == 0 and worker.sum_series("memory_limit_bytes") == 200e6
    unsampled_pattern = r"list_(novelty|serendipity)_(sum|count)"
    assert worker.scrape_metrics().select_series(unsampled_pattern) == pytest.approx(
        exact_worker.scrape_metrics().select_series(unsampled_pattern)
    )
    worker.stop()
    pair_sample = load_checkpoint(list_full_snapshots(worker)[-1]).engine.stores.pair_sample
    assert pair_sample < 1 and "counting pairs over 50% of the users" in worker.log
    assert (
        worker.start().wait_until_ready().sum_series("pair_sample_ratio") <= pair_sample
        and "over 50%" not in worker.log
    )
    worker.stop()
    assert worker.start(memory_limit="8GB").wait_until_ready().sum_series("pair_sample_ratio") == 1


def test_the_worker_runs_under_an_address_space_limit(harness):
    events = generate_events(400)
    harness.create_topics().send_events(events)
    harness.drain_and_verify(
        events, harness.create_worker(wrapper=("sh", "-c", 'ulimit -v 4000000 && exec "$@"', "sh")).start()
    )
