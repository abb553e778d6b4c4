"""Sends Metadata, Fetch, ListOffsets and OffsetForLeaderEpoch requests over aiokafka's connections.

aiokafka's consumer is not used, because it decompresses without a memory bound, hides leader epochs, and fails on an
empty control batch.

A failing broker or partition raises no exception here. The partition is omitted from the result, and the next
`refresh_metadata` looks up its current leader. The caller detects the lack of progress and applies its own timeout.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

from aiokafka import AIOKafkaClient, errors
from aiokafka.client import ConnectionGroup
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest

from streamer.errors import ServiceError
from streamer.kafka.client import KafkaLoop
from streamer.kafka.protocol.batches import RecordBatch, split_batches
from streamer.kafka.protocol.internals import (
    OffsetForLeaderEpochRequest,
    TopicMetadata,
    TopicMetadataRequest,
    parse_topic_metadata,
)
from streamer.model.events import TopicPartition

EARLIEST, LATEST = -2, -1  # the special timestamps of a ListOffsets request
_METADATA_MAX_AGE_SECONDS = 2
_RETRY_BACKOFF_SECONDS = 0.25
_REQUEST_TIMEOUT_MS = 10_000
_MAX_RESPONSE_BYTES = 50 * 2**20
_NO_LEADER = -1
_CONSUMER_REPLICA_ID = -1
_UNDEFINED = -1  # an offset or leader epoch that the broker does not know


class FetchResult(NamedTuple):
    batches: list[RecordBatch]
    last_stable_offset: int  # the first offset of the earliest open transaction, or else the high watermark
    high_watermark: int  # the offset after the last replicated record; unrelated to the event-time watermark


class EpochEndOffset(NamedTuple):
    leader_epoch: int  # the requested epoch or, if the log lacks it, the latest earlier one
    end_offset: int


class RetriableRequestError(Exception):
    """A request gave no usable result. Retry it after `refresh_metadata`."""


class ClusterClient:
    """An async context manager that routes requests to partition leaders. `topics` holds the last known metadata."""

    def __init__(self, kafka: KafkaLoop, topics: Mapping[str, TopicMetadata]) -> None:
        self.topics = dict(topics)
        self.deleted_topics: list[str] = []
        self._kafka = kafka
        self._refresh_lock = asyncio.Lock()
        self._next_refresh_time = 0.0
        # Metadata comes from one broker until that fails, because updates reach the brokers at different times.
        self._metadata_broker_id: int | None = None

    async def __aenter__(self) -> Self:
        self._client = AIOKafkaClient(request_timeout_ms=_REQUEST_TIMEOUT_MS, **self._kafka.client_options)
        while True:
            try:
                await self._client.bootstrap()
            except errors.KafkaError:
                await asyncio.sleep(_RETRY_BACKOFF_SECONDS)
            else:
                self._client.set_topics(list(self.topics))
                return self

    async def __aexit__(self, *exception: object) -> None:
        await self._client.close()

    def list_partitions(self) -> list[TopicPartition]:
        return [(name, index) for name, topic in self.topics.items() for index in range(topic.partition_count)]

    def get_leader(self, partition: TopicPartition) -> int:
        """Returns the broker id of the leader of `partition`, or -1 if it has none."""
        topic, index = partition
        leaders = () if topic in self.deleted_topics else self.topics[topic].leaders
        return leaders[index] if index < len(leaders) else _NO_LEADER

    async def refresh_metadata(self, force: bool = False) -> None:
        """Updates `topics` if it is stale, a request has failed or `force` is set. Retries until a broker responds."""
        async with self._refresh_lock:
            while force or time.monotonic() >= self._next_refresh_time:
                broker_id = self._metadata_broker_id
                if broker_id is None:
                    broker_id = self._client.get_random_node()
                try:
                    # The default connection group may be blocked by a long-polling fetch.
                    response = await self._client.send(
                        broker_id, TopicMetadataRequest(self.topics), group=ConnectionGroup.COORDINATION
                    )
                except errors.KafkaError:
                    self._metadata_broker_id = None
                    await asyncio.sleep(_RETRY_BACKOFF_SECONDS)
                    continue
                self._update_topics(parse_topic_metadata(response))
                self._metadata_broker_id = broker_id
                force = False

    async def fetch_batches(
        self, offsets: Mapping[TopicPartition, int], max_bytes: int, min_bytes: int = 1, max_wait_ms: int = 0
    ) -> dict[TopicPartition, FetchResult | None]:
        """Fetches about `max_bytes` of committed batches per partition. None means that its offset is out of range."""
        # Only the first partition of a request can return a batch larger than `max_bytes`, so the order must vary.
        shuffled_partitions = random.sample(list(offsets), len(offsets))
        responses = await self._send_to_leaders(
            {partition: (offsets[partition], max_bytes) for partition in shuffled_partitions},
            lambda topics: FetchRequest(max_wait_ms, min_bytes, _MAX_RESPONSE_BYTES, True, topics),
            expected_errors=[errors.OffsetOutOfRangeError],
        )
        results: dict[TopicPartition, FetchResult | None] = dict.fromkeys(responses)
        for partition, (error_code, high_watermark, last_stable_offset, *other_fields, data) in responses.items():
            if error_code:
                continue
            # The index of this field depends on the response version.
            aborted_transactions = next((field for field in other_fields if isinstance(field, list)), ())
            try:
                batches = split_batches(data or b"", offsets[partition], aborted_transactions)
            except errors.CorruptRecordException as error:
                raise ServiceError(f"cannot read {partition[0]} partition {partition[1]}: {error.args[0]}") from None
            if last_stable_offset == _UNDEFINED:
                last_stable_offset = high_watermark
            results[partition] = FetchResult(batches, last_stable_offset, high_watermark)
        return results

    async def list_offsets(
        self, partitions: Iterable[TopicPartition], timestamp: int, read_committed: bool = True
    ) -> dict[TopicPartition, int]:
        """Returns the offset of each partition's first record at or after `timestamp`, or -1 if there is none.

        EARLIEST gives the log start offset. LATEST gives the last stable offset with `read_committed`, and the high
        watermark without.
        """
        responses = await self._send_to_leaders(
            dict.fromkeys(partitions, (timestamp,)),
            lambda topics: OffsetRequest(_CONSUMER_REPLICA_ID, read_committed, topics),
        )
        return {partition: fields[-1] for partition, fields in responses.items()}

    async def fetch_offset(self, partition: TopicPartition, timestamp: int) -> int:
        """Like `list_offsets`, for one partition. Raises RetriableRequestError if the request fails."""
        offsets = await self.list_offsets([partition], timestamp)
        if partition not in offsets:
            raise RetriableRequestError
        return offsets[partition]

    async def fetch_epoch_end(self, partition: TopicPartition, leader_epoch: int) -> EpochEndOffset | None:
        """Returns where `leader_epoch` ends in the leader's log, or None if the broker cannot tell.

        Raises RetriableRequestError if the request fails transiently.
        """
        try:
            request = OffsetForLeaderEpochRequest(*partition, leader_epoch)
            response = await self._client.send(self.get_leader(partition), request)
            error_code, _, known_epoch, end_offset = response.topics[0][1][0]
            if error_code:
                raise errors.for_code(error_code)()
        except errors.IncompatibleBrokerVersion, NotImplementedError:
            return None
        except errors.KafkaError as error:
            if not error.retriable:
                return None
            await self._back_off(error)
            raise RetriableRequestError from None
        if _UNDEFINED in (known_epoch, end_offset):
            return None
        return EpochEndOffset(min(known_epoch, leader_epoch), end_offset)

    def _update_topics(self, topics: Mapping[str, TopicMetadata]) -> None:
        """Stores fresh metadata, and schedules the next refresh: sooner while a topic or a leader is missing."""
        for name, topic in topics.items():
            _check_authorization(name, topic.error)
        self.deleted_topics = [name for name, topic in topics.items() if not topic.partition_count]
        self.topics = self.topics | {name: topic for name, topic in topics.items() if topic.partition_count}
        is_complete = not self.deleted_topics and all(_NO_LEADER not in topic.leaders for topic in topics.values())
        delay_seconds = _METADATA_MAX_AGE_SECONDS if is_complete else _RETRY_BACKOFF_SECONDS
        self._next_refresh_time = time.monotonic() + delay_seconds

    async def _send_to_leaders(
        self,
        request_fields: Mapping[TopicPartition, tuple[int, ...]],
        build_request: Callable[[list[Any]], Any],
        expected_errors: Collection[type] = (),
    ) -> dict[TopicPartition, list[Any]]:
        """Sends each leader one request for its partitions. Returns each partition's fields, from the error code on.

        Omits the partitions that fail with an error other than `expected_errors`.
        """
        topics_by_leader: defaultdict[int, defaultdict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for (topic, index), fields in request_fields.items():
            topics_by_leader[self.get_leader((topic, index))][topic].append((index, *fields))
        responses = {}
        last_error = errors.LeaderNotAvailableError()
        for leader in topics_by_leader.keys() - {_NO_LEADER}:
            try:
                response = await self._client.send(leader, build_request(list(topics_by_leader[leader].items())))
            except errors.KafkaError as error:
                last_error = error
                continue
            for topic, partitions in response.topics:
                for index, error_code, *response_fields in partitions:
                    error_type = errors.for_code(error_code)
                    if not error_code or error_type in expected_errors:
                        responses[topic, index] = [error_code, *response_fields]
                    else:
                        _check_authorization(topic, error_type)
                        last_error = error_type(f"{topic} partition {index}")
        if len(responses) < len(request_fields):
            await self._back_off(last_error)
        return responses

    async def _back_off(self, error: Exception) -> None:
        """Records `error`, sleeps, and marks the metadata as stale."""
        self._kafka.record_error(error)
        await asyncio.sleep(_RETRY_BACKOFF_SECONDS)
        self._next_refresh_time = 0


def _check_authorization(topic: str, error_type: type[Exception] | None) -> None:
    if error_type is errors.TopicAuthorizationFailedError:
        raise ServiceError(f"Authorization failed for topic {topic!r}: grant the Read and Describe ACLs.")
