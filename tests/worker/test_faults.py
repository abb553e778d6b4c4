"""The worker under broker outages, transactions, compaction, retention and changes to its topics."""

import json
import re
import signal
import time

import orjson
import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from streamer.kafka.client import KafkaLoop
from streamer.kafka.cluster import ClusterClient
from streamer.kafka.consumer import KafkaSource, OffsetReset
from streamer.kafka.protocol.batches import HEADER_BYTES
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS, SECOND_MS
from tests.formats.registry_server import FakeSchemaRegistry
from tests.kafka_broker import wait_until
from tests.worker.harness import START_MS, generate_events, select_interactions, select_lists

EAGER_COMPACTION = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}


def wait_for_outage_duration(worker, min_seconds):
    """Waits until /healthz reports that Kafka has not responded for at least `min_seconds`."""

    def get_outage_seconds():
        match = re.search(r"no response from Kafka .*? in (\d+) s", worker.send_request("/healthz")[1])
        return int(match[1]) if match else 0

    worker.wait_until(lambda: get_outage_seconds() >= min_seconds, f"{min_seconds} s without a response from Kafka")


def test_a_one_minute_outage_is_unhealthy_does_not_advance_the_watermark_and_loses_nothing(harness):
    events = generate_events(800)
    harness.create_topics().send_events(events[:400])
    scores_topic = harness.new_topic("scores")
    worker = harness.create_worker(
        lateness="10m", idle_timeout="45s", scores_topic=scores_topic, snapshot_interval="1s"
    ).start()
    timing_out_worker = harness.create_worker(
        "timing-out", lateness="10m", group=f"{scores_topic}-a", outage_timeout="15s"
    ).start()
    stopping_worker = harness.create_worker("stopping", lateness="10m", group=f"{scores_topic}-b").start()
    for started_worker in (worker, timing_out_worker, stopping_worker):
        started_worker.wait_for_value("waiting_events", 400)
    watermark = worker.sum_series("clock_timestamp_seconds")
    harness.kafka.kill()
    try:
        worker.wait_for_value("healthy", 0)
        status_code, body = worker.send_request("/healthz")
        assert (status_code, worker.send_request("/readyz")[0]) == (503, 503) and "no response from Kafka" in body
        stopping_worker.stop()
        assert "no response from Kafka" in timing_out_worker.wait_for_failure()
        wait_for_outage_duration(worker, 60)
        assert worker.sum_series("clock_timestamp_seconds") == watermark
    finally:
        harness.kafka.start()
    worker.wait_for_value("healthy", 1)
    harness.send_events(events[400:])
    harness.drain_and_verify(events, worker, timing_out_worker.start(), stopping_worker.start())
    assert worker.sum_series("late_total") == 0
    worker.stop()
    assert len(worker.log.splitlines()) < 10
    assert len({message.key() for message in harness.kafka.read_messages(scores_topic)}) == 200


def test_a_frozen_broker_does_not_count_as_idle_time_even_with_a_short_idle_timeout(harness):
    harness.create_topics(1, 1)
    worker = harness.create_worker(lateness="0", idle_timeout="2s").start().wait_until_ready()
    sent_at = time.monotonic()
    harness.send_events(generate_events(40))
    worker.wait_until(lambda: worker.sum_series("lists_total"), "scores")
    harness.kafka.process.send_signal(signal.SIGSTOP)
    try:
        # On a slow machine, the streams may really go idle before the broker is frozen. Only that time may count.
        silent_seconds = time.monotonic() - sent_at
        wait_for_outage_duration(worker, 10)
        idle_seconds = silent_seconds if silent_seconds >= 2 else 0
        assert worker.sum_series("clock_timestamp_seconds") <= START_MS / 1000 + 39 + idle_seconds
    finally:
        harness.kafka.process.send_signal(signal.SIGCONT)
    worker.wait_for_value("healthy", 1)


def test_added_partitions_are_read_from_their_start_and_offsets_are_committed(harness):
    events = generate_events(800)
    harness.create_topics(1, 1).send_events(events[:400])
    worker = harness.create_worker(lateness="10m", snapshot_interval="200ms").start().wait_until_ready()
    harness.kafka.add_partitions(harness.interactions_topic, 3)
    harness.kafka.add_partitions(harness.recommendations_topic, 2)
    harness.send_events(events[400:])
    worker.wait_until(
        lambda: worker.sum_series("waiting_events") + worker.sum_series("interactions_total") > 740, "the new messages"
    )
    harness.drain_and_verify(events, worker)
    assert worker.sum_series("late_total") == 0
    consumer = Consumer({"bootstrap.servers": harness.kafka.address, "group.id": worker.settings["group"]})
    partitions = [TopicPartition(harness.recommendations_topic, partition) for partition in range(2)]
    worker.wait_until(lambda: sum(commit.offset for commit in consumer.committed(partitions, 10)) == 215, "commits")
    consumer.close()


@pytest.mark.parametrize(
    ("stream", "other_stream"), [("interactions", "recommendations"), ("recommendations", "interactions")]
)
def test_aborted_transactions_are_skipped_and_an_open_one_blocks_the_watermark(harness, stream, other_stream):
    events = generate_events(600)
    uncommitted = [event for event in events[400:] if ("items" in event) == (stream == "recommendations")]
    harness.create_topics()
    producer = harness.kafka.create_producer(transactional_id=harness.interactions_topic)
    producer.init_transactions(60)
    for start in range(0, 400, 100):
        for end_transaction in (producer.abort_transaction, producer.commit_transaction):
            producer.begin_transaction()
            harness.send_events(events[start : start + 100], producer)
            end_transaction(60)
    producer.begin_transaction()
    harness.send_events(uncommitted, producer)
    worker = harness.create_worker(lateness="0", idle_timeout="200ms").start()
    worker.wait_until(lambda: (worker.sum_series("lists_total") or 0) > 90, "the committed lists")
    worker.wait_until(
        lambda: worker.sum_series("stream_silence_seconds", stream=other_stream) > 1.5, "several idle timeouts"
    )
    assert worker.sum_series("clock_timestamp_seconds") < START_MS / 1000 + 400
    assert worker.sum_series("stream_silence_seconds", stream=stream) == 0
    assert worker.sum_series("lag_messages") == len(uncommitted)
    worker.stop()
    harness.send_events([event for event in events[400:] if event not in uncommitted], producer)
    producer.commit_transaction(60)
    harness.send_sentinels(events[-1]["timestamp"] + 10 * DAY_MS)
    harness.drain_and_verify(events, worker.start(idle_timeout="1h", lateness="1m"))
    worker.wait_for_value("lag_messages", 0)
    assert worker.sum_series("late_total") == 0


def test_offsets_that_compaction_removed_are_not_a_gap(harness):
    events = generate_events(400)
    harness.create_topics(1, 1, EAGER_COMPACTION)
    for start in range(0, 400, 50):
        harness.send_events(events[start : start + 50] * 2)
    harness.send_sentinels(events[-1]["timestamp"] + 10 * DAY_MS)

    def is_compacted():
        harness.send_sentinels(events[-1]["timestamp"] + 10 * DAY_MS)  # Kafka compacts only segments that are closed.
        retained = [message for topic in harness.input_topics for message in harness.kafka.read_messages(topic)]
        return sum(b"unused" not in message.value() for message in retained) == len(events)

    wait_until(is_compacted, "compaction")
    worker = harness.create_worker().start()
    harness.drain_and_verify(events, worker)
    assert worker.sum_series("input_gaps_total") == worker.sum_series("lag_messages") == 0


def test_a_control_batch_that_compaction_has_emptied_is_skipped(harness):
    events = generate_events(40)
    harness.create_topics(1, 0, EAGER_COMPACTION | {"delete.retention.ms": "0"})
    producer = harness.kafka.create_producer(transactional_id=harness.interactions_topic)
    producer.init_transactions(60)
    producer.begin_transaction()
    harness.send_events(events[:1], producer)
    # This aborts the transaction. Its marker is then the producer's last batch, so compaction keeps that header.
    harness.kafka.create_producer(transactional_id=harness.interactions_topic).init_transactions(60)
    harness.send_events(events)

    async def fetch_first_batches(kafka, topics):
        async with ClusterClient(kafka, topics) as cluster:
            partition = (harness.interactions_topic, 0)
            results = await cluster.fetch_batches({partition: 0}, 2**20)
            return results[partition].batches

    def has_empty_control_batch():
        harness.send_sentinels(events[-1]["timestamp"] + 10 * DAY_MS)  # Kafka compacts only segments that are closed.
        batches = kafka.submit(
            fetch_first_batches(kafka, kafka.wait_for_topics({harness.interactions_topic: ""}))
        ).result()
        return any(not batch.parser and len(batch.data) == HEADER_BYTES for batch in batches)

    with KafkaLoop(Settings.parse(brokers=harness.kafka.address)) as kafka:
        wait_until(has_empty_control_batch, "an empty control batch")
    harness.drain_and_verify(events, harness.create_worker().start())


def test_the_lag_of_a_partition_with_a_full_queue_follows_its_end_offset(kafka, new_topic):
    topic = new_topic("unread")
    partition = (topic, 0)
    kafka.produce(topic, [bytes(10_000)] * 500)
    with (
        KafkaLoop(Settings.parse(brokers=kafka.address)) as loop,
        KafkaSource(loop, loop.wait_for_topics({topic: ""}), {}) as source,
    ):
        for expected in (500, 1000, 1500):
            wait_until(
                lambda expected=expected: source.get_lags()[partition].unread_count == expected, f"a lag of {expected}"
            )
            kafka.produce(topic, [bytes(10_000)] * 500)
        assert isinstance(source.poll_records(partition, 1), OffsetReset)
        polled_records = source.poll_records(partition, 2000).records
        assert 0 < len(polled_records) < 300
        wait_until(
            lambda: source.get_lags()[partition].unread_count == 2000 - len(polled_records), "the lag after a read"
        )


def test_an_idle_partition_is_fetched_without_waiting_only_while_another_has_a_full_queue(
    kafka, new_topic, monkeypatch
):
    busy_partition = (new_topic("busy"), 0)
    idle_partition = (new_topic("idle"), 0)
    kafka.produce(busy_partition[0], [bytes(10_000)] * 500)
    original_fetch = ClusterClient.fetch_batches
    fetches = []  # (partitions, max_wait_ms) of each request

    async def record_fetch(cluster, offsets, max_bytes, min_bytes, max_wait_ms):
        fetches.append((set(offsets), max_wait_ms))
        return await original_fetch(cluster, offsets, max_bytes, min_bytes, max_wait_ms)

    def is_drained_and_waiting():
        while source.poll_records(busy_partition, 2000):
            source.resume_fetching()
        return source.get_lags()[busy_partition].is_drained and fetches[-1][1] > 0

    monkeypatch.setattr(ClusterClient, "fetch_batches", record_fetch)
    with (
        KafkaLoop(Settings.parse(brokers=kafka.address)) as loop,
        KafkaSource(loop, loop.wait_for_topics({busy_partition[0]: "", idle_partition[0]: ""}), {}) as source,
    ):
        kafka.produce(idle_partition[0], [b"message"])
        wait_until(
            lambda: source.get_lags()[idle_partition].unread_count == 1 and fetches[-1][0] == {idle_partition},
            "the idle partition's message",
        )
        assert fetches[-1] == ({idle_partition}, 0)
        wait_until(is_drained_and_waiting, "a fetch that waits, once the backlog is read")


def test_messages_deleted_by_retention_count_as_a_gap_that_survives_a_restart(harness):
    events = generate_events(600)
    harness.create_topics(1, 1).send_events(events[:200])
    worker = harness.create_worker().start()
    worker.wait_for_value("catching_up", 0)
    worker.stop()
    harness.send_events(events[200:])
    harness.kafka.delete_records_before({(harness.interactions_topic, 0): 300})
    harness.drain_and_verify(events[:200] + select_lists(events[200:400]) + events[400:], worker.start())
    assert "retention deleted 150 messages" in worker.log
    worker.stop()
    worker.start().wait_until_ready()
    assert worker.sum_series("input_gaps_total", stream="interactions") == 1
    assert worker.sum_series("input_gaps_total") == 1


@pytest.mark.parametrize("is_running", [True, False])
def test_a_recreated_topic_is_read_from_its_start_even_if_it_is_longer_than_the_old_one(harness, is_running):
    events = generate_events(500)
    harness.create_topics(2, 1).send_events(events[:100])
    worker = harness.create_worker(lateness="10m").start()
    worker.wait_for_value("waiting_events", 100)
    if not is_running:
        worker.stop()
    harness.kafka.delete_topic(harness.interactions_topic)
    harness.kafka.create_topic(harness.interactions_topic, 1)
    harness.send_events(events[100:])
    if not is_running:
        worker.start()
    harness.drain_and_verify(events, worker)
    assert worker.sum_series("input_gaps_total", stream="interactions") == 1 and "created again" in worker.log


@pytest.mark.parametrize("stream", ["interactions", "recommendations"])
def test_a_stream_that_is_hours_behind_blocks_the_watermark_until_idle_timeout(harness, stream):
    events = generate_events(400, interval_ms=HOUR_MS // 100)
    delayed_events = [event for event in events[100:] if ("items" in event) == (stream == "recommendations")]
    harness.create_topics(1, 1).send_events([event for event in events if event not in delayed_events])
    worker = harness.create_worker().start()
    short_timeout_worker = harness.create_worker(
        "short-timeout", group=f"short-timeout-{harness.interactions_topic}", idle_timeout="1s"
    ).start()
    short_timeout_worker.wait_until(
        lambda: (short_timeout_worker.sum_series("clock_timestamp_seconds") or 0) > (START_MS + 3 * HOUR_MS) / 1000,
        "the watermark",
    )
    worker.wait_until(lambda: worker.sum_series("stream_silence_seconds", stream=stream), "the silence to be reported")
    assert worker.sum_series("clock_timestamp_seconds") < (START_MS + HOUR_MS) / 1000
    harness.send_events(delayed_events)
    harness.drain_and_verify(events, worker)
    assert worker.sum_series("late_total") == 0

    def count_late_or_dropped():
        late_count = short_timeout_worker.sum_series("late_total", stream=stream)
        return late_count + short_timeout_worker.sum_series("dropped_lists_total")

    short_timeout_worker.wait_until(lambda: count_late_or_dropped() > 0.9 * len(delayed_events), "late events")


def test_a_schema_registry_outage_blocks_the_stream_and_rejects_nothing(harness):
    events = generate_events(200)
    harness.create_topics(1, 1).send_events(select_lists(events))
    clicks = select_interactions(events)
    with FakeSchemaRegistry() as registry:
        client = SchemaRegistryClient({"url": registry.url})
        serializer_config = {"subject.name.strategy": topic_subject_name_strategy}

        def serialize_clicks(schema_title, clicks):
            serializer = JSONSerializer(
                json.dumps({"title": schema_title, "type": "object"}), client, conf=serializer_config
            )
            return [serializer(click, SerializationContext("clicks", MessageField.VALUE)) for click in clicks]

        first_messages = serialize_clicks("First", clicks[:75])
        second_messages = serialize_clicks("Second", clicks[75:])
        registry.outage = 503
        harness.kafka.produce(harness.interactions_topic, first_messages)
        worker = harness.create_worker(schema_registry=registry.url, idle_timeout="3s", lateness="200s").start()
        worker.wait_until(
            lambda: "cannot be decoded" in worker.send_request("/healthz")[1], "the outage to be reported"
        )
        registry.outage = None
        worker.wait_for_value("waiting_events", 125)
        registry.outage = 503
        harness.kafka.produce(harness.interactions_topic, second_messages)
        worker.wait_for_value("healthy", 0)
        assert worker.sum_series("lag_messages", stream="interactions") == 75
        registry.outage = None
        harness.drain_and_verify(events, worker)
    assert not worker.sum_series("rejected_total") and not worker.sum_series("late_total")


def test_the_catalogue_topic_is_read_to_its_end_before_scoring_and_tailed_afterwards(harness):
    events = generate_events(200)
    catalogue_topic = harness.new_topic("catalogue", 2, {"cleanup.policy": "compact"})
    producer = harness.create_topics().kafka.create_producer()

    def send_catalogue_records(items, tags):
        for item in items:
            producer.produce(catalogue_topic, tags and orjson.dumps({"item_id": item, "tags": tags}), key=item)
        assert producer.flush(60) == 0

    send_catalogue_records([f"filler-{index}" for index in range(30_000)], ["other"])
    send_catalogue_records([f"i{index}" for index in range(31)], ["drama"])
    harness.send_events(events)
    harness.send_sentinels(START_MS + 250 * SECOND_MS)
    worker = harness.create_worker(catalogue_topic=catalogue_topic).start()
    worker.wait_for_value("list_content_diversity_count", 50)
    assert worker.sum_series("list_catalogue_missing_share_sum") == 0
    worker.stop()
    worker.start().wait_until_ready()
    send_catalogue_records(["unused"], ["comedy"])
    # The same key puts this invalid record in the same partition, so the warning shows that both have been read.
    producer.produce(catalogue_topic, b"not JSON", key="unused")
    assert producer.flush(60) == 0
    worker.wait_until(lambda: "were rejected, as in" in worker.log, "the new records of the catalogue")
    harness.send_sentinels(START_MS + DAY_MS)
    worker.wait_for_value("lists_total", 60)
    assert worker.sum_series("list_catalogue_missing_share_sum") == 0
