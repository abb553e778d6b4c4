"""Seeded event logs with Zipf-distributed users and items, and the functions that load them into Kafka."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
from confluent_kafka import Producer

from tests.kafka_broker import KafkaBroker

type Message = dict[str, Any]
type Topics = dict[str, str]  # topic name by stream

MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
START_MS = 1_767_225_600_000  # 2026-01-01T00:00Z
STREAMS = ("interactions", "recommendations")
INTERACTIONS_PER_LIST = 4
MESSAGES_PER_LIST = INTERACTIONS_PER_LIST + 1
SENTINELS_PER_PARTITION = 3

_CHUNK_MESSAGE_COUNT = 100_000
_MAX_QUEUED_MESSAGES = 200_000
_UUID_BYTES = 16
_TRACKER_FIELDS = {
    "session_id": "0b5c9a0e-5d0c-4a53-9a4e-3f1f0d7c2b61",
    "page": "https://shop.example/catalogue/outdoor/jackets?sort=relevance&page=2",
    "referrer": "https://search.example/results?q=waterproof+jacket+for+spring",
    "user_agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0 Safari/537.36",
    "locale": "en-GB",
    "device": {"type": "desktop", "width": 1920, "height": 1080, "touch": False},
    "campaign": {"source": "newsletter", "medium": "email", "name": "spring-sale"},
    "version": "4.18.2",
}


class Chunk(NamedTuple):
    """Consecutive messages of one stream."""

    stream: str
    partition_keys: np.ndarray  # each message's user index; the partition is this modulo the partition count
    messages: list[Message]


@dataclass(frozen=True)
class Workload:
    """The parameters of a log. The defaults give the *plain log* of docs/performance.md."""

    message_count: int = 5_000_000
    user_count: int = 200_000
    item_count: int = 50_000
    list_length: int = 10
    segment_count: int = 3
    partition_count: int = 6
    duration_ms: int = 24 * HOUR_MS
    has_tracker_fields: bool = False  # UUIDs, ISO timestamps, request ids on clicks and 500 bytes of unmapped fields
    item_skew: float = 0.9  # Zipf exponent
    user_skew: float = 0.5  # Zipf exponent
    seed: int = 0

    @property
    def list_count(self) -> int:
        return self.message_count // MESSAGES_PER_LIST

    def scale(self, factor: float) -> Self:
        """Returns a copy whose `message_count` and `user_count` are multiplied by `factor`."""
        return replace(self, message_count=int(self.message_count * factor), user_count=int(self.user_count * factor))

    def generate_chunks(self, start_ms: int = START_MS, chunk_size: int = _CHUNK_MESSAGE_COUNT) -> Iterator[Chunk]:
        """Yields one chunk per stream for every `chunk_size` messages, in timestamp order."""
        rng = np.random.default_rng(self.seed)
        draw_users = _make_zipf_sampler(rng, self.user_count, self.user_skew)
        draw_items = _make_zipf_sampler(rng, self.item_count, self.item_skew)
        user_ids = self._generate_ids(rng, "u", self.user_count)
        item_ids = self._generate_ids(rng, "i", self.item_count)
        for first_index in range(0, self.message_count, chunk_size):
            list_count = min(chunk_size, self.message_count - first_index) // MESSAGES_PER_LIST
            # In `timestamps` and `users`, column 0 is a list, and the other columns are the interactions after it.
            shape = (list_count, MESSAGES_PER_LIST)
            message_indices = first_index + np.arange(list_count * MESSAGES_PER_LIST).reshape(shape)
            timestamps = start_ms + message_indices * self.duration_ms // self.message_count
            users = draw_users(shape)
            listed_items = draw_items((list_count, self.list_length))
            clicked_items = draw_items((list_count, INTERACTIONS_PER_LIST))
            # After half of the lists, the next interaction is the same user's click on the third item.
            is_clicked = rng.random(list_count) < 0.5
            users[is_clicked, 1] = users[is_clicked, 0]
            clicked_items[is_clicked, 0] = listed_items[is_clicked, 2]
            request_ids = self._generate_ids(rng, f"r{first_index}-", list_count)

            list_users = users[:, 0]
            lists = _build_messages(
                user_id=user_ids[list_users],
                items=item_ids[listed_items],
                timestamp=self.format_timestamps(timestamps[:, 0]),
                request_id=request_ids,
                model=np.char.add("model-", (list_users % self.segment_count).astype(str)),
            )
            interaction_users = users[:, 1:].ravel()
            interactions = _build_messages(
                user_id=user_ids[interaction_users],
                item_id=item_ids[clicked_items.ravel()],
                timestamp=self.format_timestamps(timestamps[:, 1:].ravel()),
                event=np.full(INTERACTIONS_PER_LIST * list_count, "click", object),
                **({"request_id": request_ids.repeat(INTERACTIONS_PER_LIST)} if self.has_tracker_fields else {}),
            )
            yield Chunk("interactions", interaction_users, self._add_tracker_fields(interactions))
            yield Chunk("recommendations", list_users, self._add_tracker_fields(lists))

    def format_timestamps(self, timestamps_ms: np.ndarray) -> np.ndarray:
        if self.has_tracker_fields:
            return np.datetime_as_string(timestamps_ms.astype("datetime64[ms]"), timezone="UTC")
        return timestamps_ms

    def _generate_ids(self, rng: np.random.Generator, prefix: str, count: int) -> np.ndarray:
        if self.has_tracker_fields:
            random_bytes = rng.bytes(_UUID_BYTES * count)
            offsets = range(0, len(random_bytes), _UUID_BYTES)
            uuids = [uuid.UUID(bytes=random_bytes[offset : offset + _UUID_BYTES]) for offset in offsets]
            return np.array(list(map(str, uuids)), object)
        return np.array([f"{prefix}{index}" for index in range(count)], object)

    def _add_tracker_fields(self, messages: list[Message]) -> list[Message]:
        return [message | _TRACKER_FIELDS for message in messages] if self.has_tracker_fields else messages


def _make_zipf_sampler(rng: np.random.Generator, count: int, skew: float) -> Callable[[tuple[int, int]], np.ndarray]:
    """Returns a function that draws an array of indices below `count`, with P(rank) proportional to rank ** -skew."""
    cumulative_weights = np.cumsum(np.arange(1, count + 1) ** -skew)
    index_by_rank = rng.permutation(count)
    return lambda shape: index_by_rank[np.searchsorted(cumulative_weights, rng.random(shape) * cumulative_weights[-1])]


def _build_messages(**columns: np.ndarray) -> list[Message]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def make_sentinel_chunks(timestamp: int | str, partition_count: int) -> list[Chunk]:
    """Returns messages at `timestamp` for every partition of both streams, which advance the watermark."""
    sentinel = {"user_id": "closing", "item_id": "i0", "items": ["i0"], "timestamp": timestamp}
    sentinel_count = SENTINELS_PER_PARTITION * partition_count
    return [Chunk(stream, np.arange(sentinel_count), [sentinel] * sentinel_count) for stream in STREAMS]


def create_topics(kafka: KafkaBroker, prefix: str, partition_count: int) -> Topics:
    topics = {stream: f"{prefix}-{stream}" for stream in STREAMS}
    for topic in topics.values():
        kafka.create_topic(topic, partition_count)
    return topics


def create_producer(kafka: KafkaBroker, linger_ms: int = 50) -> Producer:
    return kafka.create_producer(compression_type="lz4", linger_ms=linger_ms, queue_buffering_max_messages=1_000_000)


def produce_chunk(producer: Producer, topics: Topics, chunk: Chunk, partition_count: int) -> None:
    while len(producer) > _MAX_QUEUED_MESSAGES:
        producer.poll(0.01)
    topic = topics[chunk.stream]
    partitions = (chunk.partition_keys % partition_count).tolist()
    for partition, value in zip(partitions, map(orjson.dumps, chunk.messages), strict=True):
        producer.produce(topic, value, partition=partition)


def load_kafka(kafka: KafkaBroker, prefix: str, workload: Workload, start_ms: int = START_MS) -> Topics:
    """Creates a topic for each stream and produces `workload` to them."""
    topics = create_topics(kafka, prefix, workload.partition_count)
    append_log(kafka, topics, workload, start_ms)
    return topics


def append_log(kafka: KafkaBroker, topics: Topics, workload: Workload, start_ms: int) -> None:
    """Produces `workload`, then sentinels an hour after its end, so that the watermark passes all of its messages."""
    producer = create_producer(kafka)
    for chunk in workload.generate_chunks(start_ms):
        produce_chunk(producer, topics, chunk, workload.partition_count)
    (sentinel_timestamp,) = workload.format_timestamps(np.array([start_ms + workload.duration_ms + HOUR_MS])).tolist()
    for chunk in make_sentinel_chunks(sentinel_timestamp, workload.partition_count):
        produce_chunk(producer, topics, chunk, workload.partition_count)
    producer.flush()
