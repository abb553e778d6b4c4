"""A fleet on Apache Kafka and a real S3 server."""

import os
import random
import re
import signal

import pytest

from streamer.settings.values import DAY_MS
from tests.fleet.s3_server import S3Server
from tests.fleet.workers import fleet_settings, until_shared_out
from tests.worker.harness import (
    assert_score_messages,
    assert_series_totals,
    generate_events,
    select_lists,
    split_by_time,
)
from tests.worker.process import stop_workers


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


def test_joins_kills_a_pause_and_a_store_outage_end_on_every_expected_score(harness, s3, movietweetings):
    (events, expected), rng = movietweetings, random.Random(int(os.environ.get("CHAOS_SEED", 0)))
    harness.create_topics(interaction_partitions=3, recommendation_partitions=1)
    fleet, scores = fleet_settings(harness) | {"fleet_dir": "s3://bucket/chaos"}, harness.new_topic("scores", 2)
    # A long grace changes no score, and keeps hundreds of lists open at every handover.
    common = {"lateness": "20d", "feedback_grace": "2d", "snapshot_interval": "1s", "scores_topic": scores}
    workers = a, b, c = [harness.create_worker(name, s3.environment, **common, session_timeout="4s") for name in "abc"]
    steps = iter(split_by_time(events, 15 * DAY_MS))

    def feed(*workers):
        harness.send_events(step := next(steps))
        for worker in workers:
            watermark = (step[-1]["timestamp"] - 21 * DAY_MS) / 1000
            worker.wait_until(
                lambda w=worker, t=watermark: (w.sum_series("clock_timestamp_seconds") or 0) > t, "the step"
            )
            worker.wait_until(lambda w=worker: w.sum_series("open_lists") > 20, "open lists")

    def one_and_the_rest():
        one, *rest = rng.sample(workers, len(workers))
        return one, rest

    def join():
        leaver, rest = one_and_the_rest()
        before = [worker.log.count("stay in memory") for worker in rest]
        leaver.stop()
        feed(*rest)
        until_shared_out(*rest, leaver.start())
        for worker, count in zip(rest, before, strict=True):  # Neither change sends them back to the files.
            assert re.findall(r"(\d+) shards stay in memory", worker.log)[count:] == ["16", "16"]

    def kill():
        victim, rest = one_and_the_rest()
        feed()
        victim.kill()  # It is in the middle of a step.
        if rng.random() < 0.5:  # Otherwise it is back before the group has missed it.
            until_shared_out(*rest)
        until_shared_out(*rest, victim.start())

    def pause():
        sleeper, rest = one_and_the_rest()
        sleeper.process.send_signal(signal.SIGSTOP)
        until_shared_out(*rest)
        feed(*rest)
        runs = sleeper.log.count("keeping")
        sleeper.process.send_signal(signal.SIGCONT)
        sleeper.wait_until(lambda: sleeper.log.count("keeping") > runs, "a new run")
        until_shared_out(*workers)

    def outage():
        victim, rest = one_and_the_rest()
        s3.kill()
        feed(*workers)
        victim.wait_for_value("snapshot_failing", 1)
        victim.kill()
        for worker in rest:
            worker.wait_until(lambda w=worker: "cannot use fleet_dir" in w.send_request("/healthz")[1], "the cause")
            assert worker.sum_series("healthy") == 0 and worker.sum_series("lists_total")
        s3.start()
        until_shared_out(*rest, victim.start())
        assert not any("corrupt" in worker.log or "empty" in worker.log for worker in workers)

    feed(), feed()
    feed(a.start())  # It works alone at first.
    a.stop()
    until_shared_out(*(worker.start(**fleet) for worker in (b, c, a)))
    a.wait_until(lambda: not any(a.settings["state_dir"].glob("snapshot-*")), "its own snapshots to go")
    harness.kafka.add_partitions(harness.recommendations_topic, 5)
    for fault in rng.sample([join, kill, pause, outage], 4):
        fault()
    feed(*workers)
    rows = [worker.sum_series("state_rows") for worker in workers]
    assert max(rows) < 0.4 * sum(rows)
    for worker in workers:
        assert worker.sum_series("late_total") == worker.sum_series("input_gaps_total") == 0
        worker.wait_for_value("fleet_partitions_missing", 0)
        worker.wait_for_value("snapshot_failing", 0)
    stop_workers(*workers)
    runs = {path.split("-")[1] for path in s3.files.ls("bucket/chaos")}
    assert 1 <= len(runs) <= 2  # The files of earlier runs are gone.

    b.start(fleet_dir=None, fleet_topic=None)  # It works alone again.
    b.wait_until(lambda: "the state has moved" in b.log, "the state")
    for step in steps:
        harness.send_events(step)
        b.wait_for_value("lag_messages", 0)
    harness.send_sentinels(events[-1]["timestamp"] + 30 * DAY_MS)
    b.wait_for_value("list_precision_count", len(expected))
    scrape = b.scrape_metrics()
    b.stop()
    assert_series_totals(scrape, expected, select_lists(events))
    assert [scrape.sum_series(name) for name in ("interactions_total", "late_total", "input_gaps_total")] == [
        100_000,
        0,
        0,
    ]
    assert_score_messages(harness.kafka.read_messages(scores), expected)
    assert "holds none" in a.start().wait_for_failure()


@pytest.mark.parametrize("attempt", range(int(os.environ.get("FLEET_STARTS", 1))))
def test_workers_that_start_at_once_all_come_up(harness, s3, attempt):
    harness.create_topics().send_events(events := generate_events(400))
    settings = fleet_settings(harness) | {"fleet_dir": f"s3://bucket/start-{attempt}", "lateness": "10m"}
    workers = [harness.create_worker(name, s3.environment, **settings).start() for name in "abc"]
    until_shared_out(*workers)
    harness.drain_and_verify(events, *workers)
