"""The requests that aiokafka lacks, and every use of a private name of aiokafka or Faust.

tests/worker/test_internals.py fails if an upgrade changes one of those names.
"""

from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import aiokafka.client
import aiokafka.conn
from aiokafka import AIOKafkaConsumer
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import for_code
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest, MetadataRequest_v4
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
)
from faust.transport.drivers import aiokafka as driver

# Whenever a client refreshes its metadata, aiokafka would let the broker create a topic that has been deleted.
aiokafka.client.MetadataRequest = partial(MetadataRequest, allow_auto_topic_creation=False)
# With the default buffer limit of 64 kB, a connection pauses and resumes many times within each large response.
aiokafka.conn.READER_LIMIT = 2**26

_METADATA_TIMEOUT_MS = 5000
_STRING = CompactString("utf-8")
_BROKER_IDS = CompactArray(Int32)
_TOPIC_ID = ("topic_id", Schema(("high", Int64), ("low", Int64)))


# Only the topic id distinguishes a recreated topic from its predecessor. Metadata returns it from version 10 on,
# which aiokafka does not implement.
class _MetadataResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 10
    _PARTITIONS = CompactArray(
        ("error_code", Int16), ("partition", Int32), ("leader", Int32), ("leader_epoch", Int32),
        ("replicas", _BROKER_IDS), ("isr", _BROKER_IDS), ("offline_replicas", _BROKER_IDS), tagged_fields=(),
    )  # fmt: skip
    _TOPICS = CompactArray(
        ("error_code", Int16), ("topic", _STRING), _TOPIC_ID, ("is_internal", Boolean), ("partitions", _PARTITIONS),
        ("authorized_operations", Int32), tagged_fields=(),
    )  # fmt: skip
    _BROKERS = CompactArray(("node_id", Int32), ("host", _STRING), ("port", Int32), ("rack", _STRING), tagged_fields=())
    SCHEMA = Schema(
        ("throttle_time_ms", Int32), ("brokers", _BROKERS), ("cluster_id", _STRING), ("controller_id", Int32),
        ("topics", _TOPICS),
    )  # fmt: skip


class _MetadataRequest(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 10, _MetadataResponse
    SCHEMA = Schema(
        ("topics", CompactArray(_TOPIC_ID, ("topic", _STRING), tagged_fields=())),
        ("allow_auto_topic_creation", Boolean), ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean), tagged_fields=(),
    )  # fmt: skip


class TopicMetadataRequest(Request[MetadataRequest_v4 | _MetadataRequest]):  # type: ignore[misc]
    """A Metadata request. The broker may create a missing topic only if `auto_create` is set."""

    API_KEY = 3

    def __init__(self, topics: Iterable[str], auto_create: bool = False) -> None:
        self._topics = list(topics)
        self._auto_create = auto_create

    def build(self, request_class: Any) -> Any:
        if request_class is MetadataRequest_v4:
            return request_class(self._topics, self._auto_create)
        return request_class([((0, 0), topic) for topic in self._topics], self._auto_create, False, False)


class EncodedBatch(BatchBuilder):  # type: ignore[misc]
    """An already encoded record batch, which a non-idempotent producer sends unchanged."""

    def __init__(self, encoded: bytes, record_count: int) -> None:
        self._buffer = encoded
        self._relative_offset = record_count
        self._closed = True


class TopicMetadata(NamedTuple):
    leaders: tuple[int, ...]  # the leader's broker id for each partition, or -1 if it has no leader
    topic_id: str | None  # None before Kafka 2.8
    error: type[Exception] | None

    @property
    def partition_count(self) -> int:
        return len(self.leaders)


def parse_topic_metadata(response: Any) -> dict[str, TopicMetadata]:
    return {
        topic["topic"]: TopicMetadata(
            tuple(partition["leader"] for partition in sorted(topic["partitions"], key=itemgetter("partition"))),
            "{high:x}:{low:x}".format(**topic["topic_id"]) if any(topic.get("topic_id", {}).values()) else None,
            for_code(topic["error_code"]) if topic["error_code"] else None,
        )
        for topic in response.to_object()["topics"]
    }


async def describe_topics(
    broker: str, options: dict[str, Any], topics: Iterable[str], auto_create: bool = False
) -> dict[str, TopicMetadata]:
    """Requests metadata over a new connection. Unlike aiokafka's bootstrap, it raises the root cause of a failure."""
    host, port, _ = collect_hosts(broker)[0]
    connection = await create_conn(host, port, request_timeout_ms=_METADATA_TIMEOUT_MS, **options)
    try:
        return parse_topic_metadata(await connection.send(TopicMetadataRequest(topics, auto_create)))
    finally:
        connection.close()


class _OffsetForLeaderEpochResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 23, 3
    _PARTITIONS = Array(("error_code", Int16), ("partition", Int32), ("leader_epoch", Int32), ("end_offset", Int64))
    SCHEMA = Schema(
        ("throttle_time_ms", Int32), ("topics", Array(("topic", String("utf-8")), ("partitions", _PARTITIONS)))
    )


class _OffsetForLeaderEpochRequest(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 23, 3, _OffsetForLeaderEpochResponse
    _PARTITIONS = Array(("partition", Int32), ("current_leader_epoch", Int32), ("leader_epoch", Int32))
    SCHEMA = Schema(("replica_id", Int32), ("topics", Array(("topic", String("utf-8")), ("partitions", _PARTITIONS))))


class OffsetForLeaderEpochRequest(Request[_OffsetForLeaderEpochRequest]):  # type: ignore[misc]
    """Asks for the end offset of a leader epoch. Consumers may send this request from version 3 (Kafka 2.3) on."""

    API_KEY = 23

    def __init__(self, topic: str, partition: int, leader_epoch: int) -> None:
        self._topics = [(topic, [(partition, -1, leader_epoch)])]

    def build(self, request_class: Any) -> Any:
        return request_class(-1, self._topics)


class ConsumerThread(driver.AIOKafkaConsumerThread):
    """Faust's consumer thread, with the aiokafka consumer that a subclass returns from `create_consumer`."""

    def create_consumer(self) -> AIOKafkaConsumer:
        raise NotImplementedError

    @property
    def client(self) -> AIOKafkaConsumer:
        return self._ensure_consumer()

    def _create_worker_consumer(self, transport: Any) -> AIOKafkaConsumer:
        return self.create_consumer()

    async def on_thread_stop(self) -> None:
        if self._consumer and self._consumer._coordinator:  # aiokafka sends no LeaveGroup for a static member.
            self._consumer._coordinator._group_instance_id = None
        await super().on_thread_stop()


class Consumer(driver.Consumer):
    """Faust's consumer, running on an instance of `thread_class`."""

    thread_class: type[ConsumerThread]

    @property
    def thread(self) -> ConsumerThread:
        assert isinstance(self._thread, ConsumerThread)
        return self._thread

    def _new_consumer_thread(self) -> ConsumerThread:
        return self.thread_class(self, loop=self.loop, beacon=self.beacon)
