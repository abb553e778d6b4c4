"""Each delivery fault on Apache Kafka, first from a backlog and then live."""

import time
from contextlib import closing

import numpy as np
import pytest

from streamer.settings.values import HOUR_MS, MINUTE_MS
from tests.delivery.simulation import METRICS, Simulation
from tests.delivery.traffic import FAULTS, assert_close, generate_traffic
from tests.worker.harness import START_MS, KafkaTestHarness, generate_events

PARTITION_COUNT = 3


def send_traffic(harness, traffic, start_ms, end_ms):
    """Sends the messages whose arrival time is in [`start_ms`, `end_ms`)."""
    producer = harness.kafka.create_producer()
    for topic, messages in zip((harness.interactions_topic, harness.recommendations_topic), traffic, strict=True):
        due = messages.sort_by_arrival()
        due = due[(start_ms <= due.arrival_time) & (due.arrival_time < end_ms)]
        for value, user, timestamp in zip(
            due.encode_values(), due.user.tolist(), due.record_time.tolist(), strict=True
        ):
            producer.produce(topic, value, partition=user % PARTITION_COUNT, timestamp=timestamp)
    assert producer.flush(60) == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_metrics_stay_close_to_those_without_faults(kafka, new_topic, tmp_path, fault):
    rng = np.random.default_rng(0)
    start_ms = int(time.time() - 6 * 3600) // 60 * MINUTE_MS
    clean_traffic = generate_traffic(rng, start_ms, 12 * MINUTE_MS, 12_000)
    expected = Simulation(clean_traffic).run_from_backlog(0)
    traffic = FAULTS[fault](clean_traffic, rng)
    with closing(
        KafkaTestHarness(kafka, new_topic, tmp_path).create_topics(PARTITION_COUNT, PARTITION_COUNT)
    ) as harness:
        send_traffic(harness, traffic, 0, start_ms + 6 * MINUTE_MS)
        # This small buffer makes the worker pause partitions, as it does at a thousand lists a second.
        worker = harness.create_worker(max_waiting=12_000).start()
        worker.wait_for_value("catching_up", 0)
        for minute in range(6, 18, 2):
            send_traffic(harness, traffic, start_ms + minute * MINUTE_MS, start_ms + (minute + 2) * MINUTE_MS)
            worker.wait_for_value("lag_messages", 0)
        harness.send_sentinels(start_ms + 3 * HOUR_MS)
        worker.wait_until(
            lambda: (worker.sum_series("clock_timestamp_seconds") or 0) * 1000 > start_ms + 2 * HOUR_MS, "the end"
        )
        worker.wait_for_value("open_lists", 0)
        scrape = worker.scrape_metrics()
        assert (
            scrape.sum_series("healthy"),
            scrape.sum_series("dropped_lists_total"),
            scrape.sum_series("forced_total"),
        ) == (1, 0, 0)
    means = {name: scrape.sum_series(f"list_{name}_sum") / scrape.sum_series(f"list_{name}_count") for name in METRICS}
    assert_close({"lists": scrape.sum_series("lists_total"), **means}, expected)


def test_stalled_worker_with_consumer_lag_is_unhealthy(kafka, new_topic, tmp_path):
    events = generate_events(40)
    clicks = [{"user_id": "u", "item_id": "i", "timestamp": START_MS + HOUR_MS + index} for index in range(30_000)]
    with closing(KafkaTestHarness(kafka, new_topic, tmp_path).create_topics(1, 1)) as harness:
        harness.send_events(events + clicks)
        worker = harness.create_worker(max_waiting=20_000).start()
        worker.wait_until(lambda: "no event has been applied" in worker.log, "the stall warning")
        assert "waits for the recommendations, which are silent" in worker.log
        worker.wait_for_value("healthy", 0)
        consumed_count = (
            worker.sum_series("waiting_events")
            + worker.sum_series("interactions_total")
            + worker.sum_series("lists_total")
        )
        assert worker.sum_series("lag_messages") == len(events + clicks) - consumed_count > 0
        harness.drain_and_verify(events + clicks, worker)
        worker.wait_for_value("healthy", 1)
