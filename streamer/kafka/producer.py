"""Produces messages with at-least-once delivery. Retriable errors, as in an outage, are retried indefinitely."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Self

from aiokafka import AIOKafkaProducer, errors
from aiokafka.producer.message_accumulator import BatchBuilder

from streamer.errors import ServiceError
from streamer.kafka.client import KafkaLoop
from streamer.kafka.protocol.compression import NO_COMPRESSION, SNAPPY
from streamer.kafka.protocol.internals import TopicMetadataRequest
from streamer.kafka.protocol.outgoing import OutgoingMessages

_MAX_PENDING_BYTES = 2**26
_MAX_REQUEST_BYTES = 1_000_000  # Azure Event Hubs closes the connection on a slightly larger request.
_REQUEST_TIMEOUT_MS = 25_000  # Azure Event Hubs may take 20 seconds to respond.
_RETRY_BACKOFF_SECONDS = 0.25


class KafkaSink:
    """A context manager for use from one thread. It connects on the first send."""

    def __init__(self, kafka: KafkaLoop, use_compression: bool = True) -> None:
        self._kafka = kafka
        self._pending: deque[tuple[Future[None], int]] = deque()  # each delivery and its size in bytes
        self._producer: AIOKafkaProducer | None = None
        self._topic_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._connect_lock = asyncio.Lock()
        self._codec = SNAPPY if use_compression else NO_COMPRESSION  # aiokafka would run LZ4 at its slowest level.
        self._in_flight_bytes = 0
        self._ack_event = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close(self.pending_deliveries)

    def close(self, deliveries: Iterable[Future[None]]) -> None:
        """Cancels `deliveries` and stops the producer."""
        for delivery in deliveries:
            delivery.cancel()
        if self._producer:
            self._kafka.run_shutdown(self._producer.stop())

    @property
    def pending_deliveries(self) -> list[Future[None]]:
        """The futures to wait for. Once they all succeed, Kafka has acknowledged every message sent so far."""
        while self._pending and _has_succeeded(self._pending[0][0]):
            self._pending.popleft()
        return [delivery for delivery, _ in self._pending]

    @property
    def is_full(self) -> bool:
        """Whether the caller should apply backpressure."""
        return bool(self.pending_deliveries) and sum(size for _, size in self._pending) > _MAX_PENDING_BYTES

    def send(self, topic: str, messages: OutgoingMessages) -> None:
        """Starts the delivery without waiting. Messages with the same key go to the same partition, in order."""
        if messages:
            self._pending.append((self._kafka.spawn(self.deliver(topic, messages)), messages.nbytes))

    async def deliver(self, topic: str, messages: OutgoingMessages) -> None:
        """Returns once Kafka has acknowledged all `messages`. Must run on the KafkaLoop."""
        async with self._topic_locks[topic]:
            while True:
                codec = self._codec
                try:
                    messages_by_partition = messages.split_by_partition(await self._count_partitions(topic))
                    writes = [self._write_partition(topic, *item) for item in messages_by_partition.items()]
                    for failure in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
                        raise failure
                    return
                except errors.KafkaError as error:
                    if not (error.retriable or isinstance(error, errors.KafkaTimeoutError)):
                        if codec == NO_COMPRESSION:
                            raise ServiceError(f"Kafka refuses to let this client write to {topic}: {error}") from None
                        self._codec = NO_COMPRESSION  # Azure Event Hubs rejects Snappy.
                await asyncio.sleep(_RETRY_BACKOFF_SECONDS)

    async def _write_partition(self, topic: str, partition: int, messages: OutgoingMessages) -> None:
        """Sends `messages` in order. Bisects a batch that is too large, down to a single message and its fallback."""
        while messages:
            batch = messages.encode_first_batch(self._codec)
            record_count = batch.record_count()
            batched, messages = messages[:record_count], messages[record_count:]
            try:
                await self._send_batch(batch, topic, partition)
            except errors.MessageSizeTooLargeError:
                if record_count > 1:
                    await self._write_partition(topic, partition, batched[: record_count // 2])
                    await self._write_partition(topic, partition, batched[record_count // 2 :])
                elif fallback := batched.substitute_fallback():
                    await self._write_partition(topic, partition, fallback)
                else:
                    raise
            except errors.KafkaConnectionError:
                if batch.size() <= _MAX_REQUEST_BYTES or not (fallback := batched.substitute_fallback()):
                    raise
                await self._write_partition(topic, partition, fallback)

    async def _send_batch(self, batch: BatchBuilder, topic: str, partition: int) -> None:
        """Limits the bytes in flight to _MAX_REQUEST_BYTES, since aiokafka puts all queued batches in one request."""
        size = batch.size()
        producer = await self._ensure_producer()
        while self._in_flight_bytes and self._in_flight_bytes + size > _MAX_REQUEST_BYTES:
            self._ack_event.clear()
            await self._ack_event.wait()
        self._in_flight_bytes += size
        try:
            acknowledgement = await producer.send_batch(batch, topic, partition=partition)
            await acknowledgement
        finally:
            self._in_flight_bytes -= size
            self._ack_event.set()

    async def _count_partitions(self, topic: str) -> int:
        """Also lets a broker with automatic topic creation create `topic`, but only if it is an output topic."""
        producer = await self._ensure_producer()
        client = producer.client
        settings = self._kafka.settings
        output_topics = (settings.scores_topic, settings.item_scores_topic, settings.dead_letter_topic)
        if topic in output_topics and not client.cluster.partitions_for_topic(topic):
            await client.send(client.get_random_node(), TopicMetadataRequest([topic], auto_create=True))
        return len(await producer.partitions_for(topic))

    async def _ensure_producer(self) -> AIOKafkaProducer:
        async with self._connect_lock:
            if not self._producer:
                producer = AIOKafkaProducer(
                    acks="all", request_timeout_ms=_REQUEST_TIMEOUT_MS, **self._kafka.client_options
                )
                try:
                    await producer.start()
                except BaseException:
                    await producer.stop()
                    raise
                self._producer = producer
        return self._producer


def _has_succeeded(future: Future[None]) -> bool:
    return future.done() and not (future.cancelled() or future.exception())
