"""Workers that share out the users, on Apache Kafka."""

import orjson
import pytest

from streamer.engine.shards import SHARD_COUNT
from streamer.settings.values import SECOND_MS
from tests.fleet.workers import fleet_settings, share_of, until_shared_out
from tests.offline.commands import run_cli
from tests.worker.harness import DETERMINISTIC_SERIES, START_MS, generate_events, split_by_time
from tests.worker.incident import FIRING_LABELS, IncidentScenario, fetch_drift_status
from tests.worker.process import stop_workers


def test_through_handovers_each_worker_gives_one_workers_alerts_and_series(harness):
    incident = IncidentScenario()
    harness.create_topics(interaction_partitions=2, recommendation_partitions=3)
    settings = incident.settings | fleet_settings(harness) | {"snapshot_interval": "1s"}
    a, b, c = (harness.create_worker(name, **settings) for name in "abc")
    steps = iter(incident.steps)

    def feed(count):
        for _ in range(count):
            incident.send_step(harness, next(steps))

    feed(2)
    until_shared_out(a.start(), b.start())
    feed(3)
    until_shared_out(a, b, c.start())
    assert "16 shards stay in memory" in a.log and "16 shards stay in memory" in b.log
    feed(1)
    for worker in (a, b, c):
        worker.wait_for_value("drift", -1, **FIRING_LABELS)
    a.kill()
    feed(1)
    b.wait_until(lambda: share_of(b) == share_of(c) == (SHARD_COUNT // 2, 1), "the handover")
    assert b.sum_series("drift", **FIRING_LABELS) == c.sum_series("drift", **FIRING_LABELS) == -1
    feed(1)
    incident.advance_to_end(harness, b, c, a.start())
    assert any(name.startswith("difference") for name, _ in incident.expected_scrape)
    own = r"state_\w+|feedback\w+|open_lists"
    expected = {
        key: value
        for key, value in incident.expected_scrape.items()
        if key not in incident.expected_scrape.select_series(own)
    }
    for worker in (a, b, c):
        assert fetch_drift_status(worker) == incident.expected_drift_status
        worker.wait_for_value("open_lists", incident.expected_scrape.sum_series("open_lists"))
        scrape = worker.scrape_metrics()
        assert {key: scrape.get(key) for key in expected} == pytest.approx(expected, rel=1e-5, nan_ok=True)
        assert scrape.select_series(r"feedback\w+") == pytest.approx(
            incident.expected_scrape.select_series(r"feedback\w+"), rel=0.1, abs=50
        )


def test_both_streams_in_one_topic_with_counts_for_all_and_a_worker_that_goes_missing(harness):
    events = generate_events(1600)
    harness.create_topics(interaction_partitions=4, recommendation_partitions=0)
    letters = harness.new_topic("letters")
    settings = fleet_settings(harness) | {"lateness": "10m", "snapshot_interval": "1s", "dead_letter_topic": letters}
    a, b = (harness.create_worker(name, **settings | {"session_timeout": "12s"}).start() for name in "ab")
    until_shared_out(a, b)
    harness.kafka.produce(harness.interactions_topic, [b'{"items": 7}', b'{"item_id": "i"}', b'{"item_id": "i"}'] * 4)
    for step in split_by_time(events[:1000], 500 * SECOND_MS):
        harness.send_events(step)
    for worker in (a, b):
        worker.wait_for_value("rejected_total", 4, stream="recommendations")
        worker.wait_for_value("rejected_total", 8, stream="interactions")
        worker.wait_until(lambda w=worker: w.sum_series("lists_total"), "figures")
    assert len(harness.kafka.read_messages(letters)) == 12
    strangers = harness.create_worker("lone").start(), harness.create_worker("other", **settings, history="7d").start()
    assert all("same fleet_dir" in worker.wait_for_failure() for worker in strangers)
    until_shared_out(a, b)
    a.kill()
    harness.send_events(events[1000:1300])
    b.wait_for_value("fleet_partitions_missing", SHARD_COUNT // 2)
    b.wait_for_value("fleet_partitions_missing", 0)
    harness.send_events(events[1300:])
    harness.drain_and_verify(events, b)
    assert (b.sum_series("rejected_total"), b.sum_series("late_total")) == (12, 0)


def test_late_lists_and_an_erasure_count_as_on_one_worker_and_no_file_keeps_the_user(harness):
    events = generate_events(1200)
    harness.create_topics(interaction_partitions=1, recommendation_partitions=1)
    common = {"lateness": "10s", "snapshot_interval": "1s"}
    fleet = fleet_settings(harness) | common
    a, b = (harness.create_worker(name, **fleet).start() for name in "ab")
    alone = harness.create_worker("alone", **common, group="alone-" + harness.interactions_topic).start()
    until_shared_out(a, b)
    late = [event for event in events[400:800] if event.get("model") == "b"]
    for step in (events[:400], [event for event in events[400:800] if event not in late], late):
        harness.send_events(step)
        lists = sum("items" in event for event in events[:800]) - len(late) * (step is not late)
        for worker in (a, b, alone):
            worker.wait_until(
                lambda w=worker: w.sum_series("lag_messages") == 0 and w.sum_series("lists_total"), "the step"
            )
            worker.wait_until(
                lambda w=worker, n=lists, s=step: s[0] is events[0] or w.sum_series("lists_total") > n - 8, "lists"
            )
    harness.send_events([{"user_id": "user-11", "event": "erasure", "timestamp": START_MS + 1300 * SECOND_MS}])
    harness.send_sentinels(START_MS + 9000 * SECOND_MS)
    for worker in (a, b, alone):
        worker.wait_for_value("list_precision_count", 200)
    assert a.sum_series("late_total") == b.sum_series("late_total") == alone.sum_series("late_total") > 40
    for worker in (a, b):
        assert worker.scrape_metrics().select_series(DETERMINISTIC_SERIES) == pytest.approx(
            alone.scrape_metrics().select_series(DETERMINISTIC_SERIES)
        )

    def files_with(user):
        folders = fleet["fleet_dir"], harness.directory / "a", harness.directory / "b"
        paths = [path for folder in folders for path in folder.rglob("*.npz")]
        try:
            return [path for path in paths if user in path.read_bytes()]
        except FileNotFoundError:
            return None

    a.wait_until(lambda: files_with(b"user-11") == [] and files_with(b"user-12"), "the erasure to reach every file")
    stop_workers(a, b, alone)
    items = [event["item_id"] for event in events[:9] if "item_id" in event]
    flags = "explain", "--user", "user-12", "--json", *items, "--state-dir"
    of_fleet, of_one = (orjson.loads(run_cli(*flags, harness.directory / name)) for name in ("b", "alone"))
    assert of_fleet["scores"] == pytest.approx(of_one["scores"]) and of_fleet["profile"] == of_one["profile"] != []


def test_a_damaged_checkpoint_falls_back_and_a_worker_with_other_state_is_refused(harness):
    events = generate_events(800)
    harness.create_topics().send_events(events[:400])
    other = (
        harness.create_worker("other", group="other-" + harness.interactions_topic, lateness="10m")
        .start()
        .wait_until_ready()
    )
    other.stop()
    settings = fleet_settings(harness) | {"lateness": "10m", "snapshot_interval": "1s"}
    a, b = (harness.create_worker(name, **settings).start() for name in "ab")
    until_shared_out(a, b)
    a.wait_until(lambda: any(settings["fleet_dir"].glob("checkpoint-*2.json")), "two checkpoints")
    stop_workers(a, b)
    assert "have state" in other.start(**settings, group=a.settings["group"]).wait_for_failure()
    newest = orjson.loads(max(settings["fleet_dir"].glob("checkpoint-*")).read_bytes())
    (settings["fleet_dir"] / newest["files"][-1][0]).write_bytes(b"junk")
    harness.send_events(events[400:])
    harness.drain_and_verify(events, a.start(), b.start())
    assert "is corrupt" in a.log + b.log


def test_a_change_accepted_or_undone_on_one_worker_is_so_on_all(harness):
    incident = IncidentScenario()
    harness.create_topics()
    for step in incident.steps[: incident.steps.index(incident.firing_step) + 1]:
        incident.send_step(harness, step)
    settings = incident.settings | fleet_settings(harness) | {"snapshot_interval": "1s"}
    a, b = (harness.create_worker(name, **settings).start() for name in "ab")
    until_shared_out(a, b)
    for worker in (a, b):
        worker.wait_for_value("drift", -1, **FIRING_LABELS)
        worker.wait_for_value("catching_up", 0)
    request = orjson.dumps({"labels": {"model": "als"}, "metric": "novelty"})
    assert a.send_request("/api/accept", request, {"Content-Type": "application/json"})[0] == 200
    b.wait_until(lambda: b.sum_series("drift", **FIRING_LABELS) != -1, "the change to be accepted")
    assert b.send_request("/api/undo", request, {"Content-Type": "application/json"})[0] == 200
    for worker in (a, b):
        worker.wait_for_value("drift", -1, **FIRING_LABELS)
