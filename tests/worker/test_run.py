"""End-to-end tests of `streamer run` against Apache Kafka."""

import random
import time
from collections import Counter

import orjson
import pytest

from streamer.settings.values import DAY_MS, MINUTE_MS, SECOND_MS
from streamer.wall_time import get_wall_time_ms
from tests.kafka_broker import find_free_port
from tests.offline.commands import load_expected_scores
from tests.worker.harness import (
    START_MS,
    assert_score_messages,
    assert_series_totals,
    generate_events,
    read_json_lines,
    select_lists,
)
from tests.worker.process import EIGHT_CORES_WRAPPER


def test_movietweetings_in_four_codecs_gives_the_expected_scores_and_series(harness, movietweetings):
    events, expected = movietweetings
    harness.create_topics(interaction_partitions=5, recommendation_partitions=3)
    for index, codec in enumerate(["gzip", "snappy", "lz4", "zstd"]):
        harness.send_events(events[index * 30_000 : (index + 1) * 30_000], compression_type=codec)
    harness.send_sentinels(events[-1]["timestamp"] + DAY_MS)
    scores_topic = harness.new_topic("scores", 2)
    worker = harness.create_worker(scores_topic=scores_topic).start()
    worker.wait_for_value("list_precision_count", len(expected))
    worker.wait_for_value("catching_up", 0)
    scrape = worker.scrape_metrics()
    assert_series_totals(scrape, expected, select_lists(events))
    assert scrape.sum_series("interactions_total") == 100_000
    assert [scrape.sum_series(name) for name in ("late_total", "lag_messages", "forced_total", "id_mismatch")] == [
        0
    ] * 4
    assert scrape.sum_series("clock_delay_seconds") == pytest.approx(
        time.time() - events[-1]["timestamp"] / 1000, rel=1e-3
    )
    assert worker.send_request("/healthz") == worker.send_request("/readyz") == (200, "ok\n")
    worker.stop()
    assert " WARNING " not in worker.log and " ERROR " not in worker.log
    messages = harness.kafka.read_messages(scores_topic)
    assert len(messages) == len(expected)
    assert_score_messages(messages, expected)


def test_a_backlog_that_is_decoded_on_many_threads_gives_the_same_scores(harness, movietweetings):
    events, expected = movietweetings
    harness.create_topics(interaction_partitions=5, recommendation_partitions=3).send_events(
        events, compression_type="lz4"
    )
    harness.kafka.produce(harness.interactions_topic, [b"{broken"] * 7)
    harness.send_sentinels(events[-1]["timestamp"] + DAY_MS)
    scores_topic = harness.new_topic("scores", 2)
    worker = harness.create_worker(scores_topic=scores_topic, wrapper=EIGHT_CORES_WRAPPER).start()
    worker.wait_for_value("list_precision_count", len(expected))
    assert worker.sum_series("rejected_total") == 7 and worker.sum_series("late_total") == 0
    worker.stop()
    assert_score_messages(harness.kafka.read_messages(scores_topic), expected)


def test_ranklens_in_one_topic_gives_the_expected_scores(harness, data):
    events = read_json_lines(data / "ranklens" / "events.jsonl.gz")
    expected = load_expected_scores(data / "ranklens")
    harness.create_topics(interaction_partitions=3, recommendation_partitions=0)
    sentinel = {"user": "unused", "timestamp": max(int(event["timestamp"]) for event in events) + DAY_MS}
    events += [sentinel | {"event": "interaction", "type": "click", "item": "unused"}] * 15
    harness.kafka.produce(harness.interactions_topic, map(orjson.dumps, events))
    scores_topic = harness.new_topic("scores")
    item_scores_topic = harness.new_topic("item-scores")
    worker = harness.create_worker(
        format="metarank", scores_topic=scores_topic, item_scores_topic=item_scores_topic
    ).start()
    worker.wait_for_value("list_precision_count", len(expected))
    worker.stop()
    assert_score_messages(harness.kafka.read_messages(scores_topic), expected)
    item_rows = {
        message.key(): orjson.loads(message.value()) for message in harness.kafka.read_messages(item_scores_topic)
    }
    list_length = 24
    precision_by_request = Counter()
    for row in item_rows.values():
        precision_by_request[row["request_id"]] += row["relevant"] / list_length
    assert len(item_rows) == list_length * len(expected)
    assert precision_by_request == pytest.approx({row["request_id"]: row["precision"] for row in expected}, abs=1e-6)


def test_a_stream_may_come_from_several_topics(harness):
    events = generate_events(400)
    harness.create_topics().send_events(events[::3])
    first_interactions_topic, first_recommendations_topic = harness.input_topics
    harness.send_sentinels(events[-1]["timestamp"] + 10 * DAY_MS)
    harness.create_topics(1, 3).send_events([event for index, event in enumerate(events) if index % 3])
    worker = harness.create_worker(
        interactions_topic=f"{first_interactions_topic},{harness.interactions_topic}",
        recommendations_topic=f"{first_recommendations_topic},{harness.recommendations_topic}",
    )
    harness.drain_and_verify(events, worker.start())


def test_invalid_messages_are_counted_logged_with_a_rate_limit_and_sent_to_the_dead_letter_topic(harness):
    events = generate_events(200)
    harness.create_topics(1, 1).send_events(events[:100])
    invalid_values = [b"\xff not json"] * 50 + [
        b'{"user_id": "u"}',
        b'{"user_id": "u", "item_id": "i", "timestamp": 5}',
    ]
    harness.kafka.produce(harness.interactions_topic, invalid_values)
    oversized = b"[" + bytes(range(256)).hex().encode() * 10 + random.Random(0).randbytes(20_000)
    harness.kafka.produce(harness.recommendations_topic, [b'{"items": 7}', oversized])
    harness.send_events(events[100:])
    dead_letter_topic = harness.new_topic("dead-letters", config={"max.message.bytes": "10000"})
    worker = harness.create_worker(dead_letter_topic=dead_letter_topic).start()
    harness.drain_and_verify(events, worker)
    assert worker.sum_series("rejected_total", stream="interactions") == 52
    assert worker.sum_series("rejected_total", stream="recommendations") == 2
    worker.stop()
    assert worker.log.count("rejected topic") == 5
    assert f"topic {harness.interactions_topic}, partition 0, offset 75 as " in worker.log
    dead_letters = {message.key().decode(): message for message in harness.kafka.read_messages(dead_letter_topic)}
    assert [
        dead_letters[f"{harness.interactions_topic}/0/{75 + index}"].value() for index in range(52)
    ] == invalid_values
    headers = dict(dead_letters[f"{harness.recommendations_topic}/0/25"].headers())
    assert (headers["streamer.topic"].decode(), headers["streamer.offset"]) == (harness.recommendations_topic, b"25")
    assert b"items" in headers["streamer.cause"] and headers["streamer.reason"]
    truncated = dead_letters[f"{harness.recommendations_topic}/0/26"]
    assert oversized.startswith(truncated.value())
    assert int(dict(truncated.headers())["streamer.truncated_from"]) == len(oversized)


def test_start_from_skips_earlier_lists_but_reads_all_interactions(harness):
    events = generate_events(400)
    harness.create_topics().send_events(events)
    worker = harness.create_worker(start_from="2023-11-14T22:16:40Z").start()
    harness.drain_and_verify(
        [event for event in events if "items" not in event or event["timestamp"] >= START_MS + 200 * SECOND_MS], worker
    )
    assert worker.sum_series("late_total") == 0


def test_live_traffic_is_scored_and_settles_while_both_streams_are_silent(harness):
    harness.create_topics().send_events(generate_events(40, start_ms=get_wall_time_ms() - 10 * MINUTE_MS))
    short_timeouts = {"lateness": "1s", "idle_timeout": "1s", "feedback_window": "1s", "feedback_grace": "0"}
    worker = harness.create_worker(start_from="now", **short_timeouts).start().wait_until_ready()
    live_events = generate_events(40, start_ms=get_wall_time_ms(), interval_ms=1)
    harness.send_events(live_events)
    worker.wait_for_value("list_precision_count", 10)
    assert (worker.sum_series("lists_total"), worker.sum_series("interactions_total")) == (10, 60)
    assert worker.sum_series("novelty", window="5m") > 0 and worker.sum_series("clock_delay_seconds") < 60
    harness.send_events(live_events[:4])
    worker.wait_for_value("late_total", 3, stream="interactions")
    worker.wait_for_value("late_total", 1, stream="recommendations")
    assert "user-" not in worker.send_request("/metrics")[1] + worker.send_request("/")[1]


def test_a_topic_that_is_far_ahead_of_the_watermark_is_paused(harness):
    harness.create_topics(1, 1)
    lists = [{"user_id": "u", "items": ["i"], "timestamp": START_MS + index * SECOND_MS} for index in range(150_000)]
    harness.send_events(lists)
    worker = harness.create_worker(max_waiting=40_000).start().wait_until_ready()
    worker.wait_until(lambda: worker.sum_series("waiting_events"), "the first lists")
    harness.send_events([{"user_id": "u", "item_id": "i", "timestamp": START_MS + 1030 * SECOND_MS}] * 5)
    worker.wait_for_value("lists_total", 1000)
    assert worker.sum_series("waiting_events") < 40_000 and worker.sum_series("lag_messages") > 100_000
    harness.send_sentinels(START_MS + 10 * DAY_MS)
    worker.wait_for_value("lists_total", len(lists))
    assert worker.sum_series("forced_total") == worker.sum_series("late_total") == 0


def test_an_id_mismatch_between_the_streams_is_reported(harness):
    events = [
        event | ({"item_id": f"sku-{event['item_id']}"} if "item_id" in event else {})
        for event in generate_events(1200)
    ]
    harness.create_topics().send_events(events)
    harness.send_sentinels(START_MS + DAY_MS)
    worker = harness.create_worker().start()
    worker.wait_for_value("id_mismatch", 1, kind="items")
    assert worker.sum_series("id_mismatch", kind="users") == 0 and "spell item ids" in worker.log


def test_lists_older_than_the_retained_interactions_are_skipped_and_counted(harness):
    events = generate_events(400)
    harness.create_topics(1, 2).send_events(events)
    harness.kafka.delete_records_before({(harness.interactions_topic, 0): 150})
    worker = harness.create_worker().start()
    harness.drain_and_verify(events[200:], worker)
    assert (worker.sum_series("lists_without_history_total"), worker.sum_series("input_gaps_total")) == (50, 0)


def test_the_error_distinguishes_an_unreachable_broker_from_a_missing_topic(harness):
    harness.create_topics()
    unused_address = f"127.0.0.1:{find_free_port()}"
    worker_without_broker = harness.create_worker("a", brokers=unused_address, connect_timeout="1s").start()
    worker_without_topic = harness.create_worker("b", recommendations_topic="mistyped", connect_timeout="1s").start()
    assert f"No Kafka broker answers: {unused_address}" in worker_without_broker.wait_for_failure()
    error_message = worker_without_topic.wait_for_failure()
    assert "mistyped does not exist" in error_message and "recommendations_topic" in error_message
    assert harness.kafka.count_partitions("mistyped") == 0
    retrying_worker = harness.create_worker("c", brokers=unused_address, connect_timeout="10m").start()
    retrying_worker.wait_until(lambda: "No Kafka broker" in retrying_worker.log, "a warning")
    assert (retrying_worker.send_request("/healthz")[0], retrying_worker.send_request("/readyz")[0]) == (200, 503)
    retrying_worker.stop()


def test_a_stateful_custom_metric_survives_a_restart_and_a_failing_one_does_not_stop_the_worker(harness, tmp_path):
    module_path = tmp_path / "custom_metrics.py"
    module_path.write_text(
        "import streamer\n"
        "@streamer.item_column('sum')\ndef clicks(interactions): return interactions.relevant\n"
        "@streamer.metric\ndef demand(items): return items.clicks\n"
        "@streamer.metric\ndef broken(items): return 1 / 0\n"
    )
    events = generate_events(400)
    worker = harness.create_topics().create_worker(metric_modules=module_path)
    harness.send_events(events[:200])
    worker.start().wait_until(lambda: worker.sum_series("list_demand_count"), "the first lists")
    worker.stop()
    harness.send_events(events[200:])
    harness.drain_and_verify(events, worker.start(), metric_modules=str(module_path))
    assert worker.sum_series("list_demand_sum") > 0 and worker.sum_series("metric_errors_total", metric="broken") > 0
    assert "broken has failed" in worker.log and worker.sum_series("healthy") == 1
