"""Manages a test's topics and worker processes, and compares the workers' output with an engine run in process."""

import gzip
import itertools
from collections import defaultdict

import orjson
import pytest

from streamer.runtime.engines import build_engine
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, SECOND_MS
from streamer.web.exposition import render_exposition
from tests.events import make_step
from tests.worker.process import WorkerProcess, parse_scrape

START_MS = 1_700_000_000_000
# Matches the series that depend only on the events, and not on how they were read.
DETERMINISTIC_SERIES = r"list_\w+_(sum|count)|lists_total"


def read_json_lines(gzip_path):
    with gzip.open(gzip_path) as lines:
        return [orjson.loads(line) for line in lines]


def generate_events(event_count, start_ms=START_MS, interval_ms=SECOND_MS):
    """Returns three interactions per list, over few enough users and items for every metric to have values."""
    events = []
    for index in range(event_count):
        event = {"user_id": f"user-{index * 7 % 23}", "timestamp": start_ms + index * interval_ms}
        if index % 4 == 3:
            items = [f"i{(index + rank * rank) % 31}" for rank in range(5)]
            event |= {"items": items, "request_id": f"r{event['timestamp']}", "model": "ab"[index // 4 % 2]}
        else:
            event["item_id"] = f"i{index * index % 31}"
        events.append(event)
    return events


def select_lists(events):
    return [event for event in events if "items" in event]


def select_interactions(events):
    return [event for event in events if "items" not in event]


def split_by_time(events, span_ms):
    """Splits `events`, which are in timestamp order, into spans of event time. `span_ms` must be below `lateness`."""
    return [list(span) for _, span in itertools.groupby(events, lambda event: event["timestamp"] // span_ms)]


def compute_expected_scrape(events, **settings):
    """Returns the scrape of an engine that applies all `events` in one step, after which every list has settled."""
    engine = build_engine(Settings.parse(**settings))
    watermark = max(event["timestamp"] for event in events) + 5 * DAY_MS
    engine.apply_step(make_step(events, watermark))
    return parse_scrape(render_exposition(engine.build_report(), {}).decode())


def assert_series_totals(scrape, expected_rows, lists):
    """Compares the `_sum` and `_count` series with `expected_rows`, an independent implementation's list scores."""
    model_by_request = {event["request_id"]: event.get("model", "unknown") for event in lists}
    expected_values = defaultdict(list)
    for row in expected_rows:
        for metric, value in row.items():
            if metric != "request_id" and value is not None:
                expected_values[metric, model_by_request[row["request_id"]]].append(value)
    assert len({metric for metric, _ in expected_values}) >= 20
    for (metric, model), values in expected_values.items():
        expected_sum = pytest.approx(sum(values), abs=1e-9 * len(values))
        assert scrape.sum_series(f"list_{metric}_count", model=model) == len(values), metric
        assert scrape.sum_series(f"list_{metric}_sum", model=model) == expected_sum, metric


def assert_score_messages(messages, expected_rows):
    """Asserts that each list has a message, that duplicates share a key and partition, and that all values match."""
    expected_by_request = {row["request_id"]: row for row in expected_rows}
    keys_by_request = defaultdict(set)
    for message in messages:
        row = orjson.loads(message.value())
        request_id = row["request_id"]
        keys_by_request[request_id].add((message.key(), message.partition()))
        for metric, expected in expected_by_request[request_id].items():
            assert row[metric] == expected or abs(row[metric] - expected) < 1e-6, (request_id, metric)
    assert keys_by_request.keys() == expected_by_request.keys()
    assert {len(keys) for keys in keys_by_request.values()} == {1}


class KafkaTestHarness:
    def __init__(self, kafka, new_topic, directory):
        """`new_topic(prefix, partitions, config)` creates a topic and returns its name."""
        self.kafka = kafka
        self.new_topic = new_topic
        self.directory = directory
        self.interactions_topic = None
        self.recommendations_topic = None
        self._workers = []
        self._round_robin_counters = defaultdict(itertools.count)  # one per stream

    def create_topics(self, interaction_partitions=2, recommendation_partitions=2, config=None):
        """Creates the input topics. If `recommendation_partitions` is 0, both streams share one topic."""
        self.interactions_topic = self.new_topic("interactions", interaction_partitions, config)
        self.recommendations_topic = self.interactions_topic
        if recommendation_partitions:
            self.recommendations_topic = self.new_topic("recommendations", recommendation_partitions, config)
        return self

    @property
    def input_topics(self):
        return self.interactions_topic, self.recommendations_topic

    def send_events(self, events, producer=None, **producer_config):
        """Distributes each stream's events round-robin over the partitions of its topic."""
        producer = producer or self.kafka.create_producer(queue_buffering_max_messages=0, **producer_config)
        partition_counts = {topic: self.kafka.count_partitions(topic) for topic in self.input_topics}
        for event in events:
            is_list = "items" in event
            topic = self.recommendations_topic if is_list else self.interactions_topic
            partition = next(self._round_robin_counters[is_list]) % partition_counts[topic]
            producer.produce(topic, orjson.dumps(event), key=str(event["timestamp"]), partition=partition)
        assert producer.flush(120) == 0

    def send_sentinels(self, timestamp):
        """Sends events at `timestamp` to every partition, which advances the watermark to `timestamp - lateness`.

        The sentinels themselves stay in the reorder buffer, unless later events follow. Their ids are "unused".
        """
        sentinel_count = 5 * max(map(self.kafka.count_partitions, self.input_topics))
        sentinel = {"user_id": "unused", "timestamp": timestamp}
        self.send_events([sentinel | {"item_id": "unused"}, sentinel | {"items": ["unused"]}] * sentinel_count)

    def create_worker(self, name="worker", environment=None, wrapper=(), **settings):
        """Returns a worker that is not yet started. By default, all are in one group, with separate `state_dir`s."""
        defaults = {
            "brokers": self.kafka.address,
            "interactions_topic": self.interactions_topic,
            "recommendations_topic": self.recommendations_topic,
            "group": f"group-{self.interactions_topic}",
            "state_dir": self.directory / name,
            "idle_timeout": "1h",
        }
        worker = WorkerProcess(self.directory / f"{name}.log", defaults | settings, environment, wrapper)
        self._workers.append(worker)
        return worker

    def drain_and_verify(self, events, *workers, **settings):
        """Advances the watermark until all lists settle, and asserts that each worker's series match `events`."""
        self.send_sentinels(max(event["timestamp"] for event in events) + 10 * DAY_MS)
        expected = compute_expected_scrape(events, **settings)
        for worker in workers:
            worker.wait_for_value("list_precision_count", expected.sum_series("list_precision_count"))
            worker.wait_for_value("interactions_total", expected.sum_series("interactions_total"))
            assert worker.scrape_metrics().select_series(DETERMINISTIC_SERIES) == pytest.approx(
                expected.select_series(DETERMINISTIC_SERIES)
            )

    def close(self):
        for worker in self._workers:
            if worker.process:
                worker.kill()
