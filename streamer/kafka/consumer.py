"""Prefetches record batches into a small queue per partition, from which the decoder polls records.

- Each broker has its own fetch loop, so a slow broker delays only the partitions that it leads.
- A partition whose queue is full is not fetched. Its end offsets are still requested, so that its lag stays accurate.
- While a queue is full, fetches do not wait at the broker. Otherwise one idle partition would slow down a backlog.
- If the log does not continue from the read position, because of retention, a recreated topic or truncation by a new
  leader, an OffsetReset is queued in order with the batches.
- After a failed request or a change of leader epoch, the topic id is checked before more records are queued.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, Self

from streamer.kafka.client import KafkaLoop
from streamer.kafka.cluster import EARLIEST, LATEST, ClusterClient, FetchResult, RetriableRequestError
from streamer.kafka.positions import ReadPosition
from streamer.kafka.protocol.batches import RecordBatch
from streamer.kafka.protocol.compression import CHUNK_BYTES
from streamer.kafka.protocol.internals import TopicMetadata
from streamer.kafka.protocol.records import RecordChunk, concat_records, read_batch
from streamer.model.events import TopicPartition

# With little traffic these give five fetches a second. With a backlog, the broker responds immediately.
_FETCH_MAX_WAIT_MS = 200
_FETCH_MIN_BYTES = 2**19
# The partitions divide this budget evenly, within the bounds below. A queue is full once it holds its share.
_TOTAL_FETCH_BYTES = 2**25
_MIN_PARTITION_FETCH_BYTES = 2**16
_MAX_PARTITION_FETCH_BYTES = 2**20
_LOW_LATENCY_FETCH_BYTES = 2**23
_END_OFFSETS_INTERVAL_SECONDS = 1
_MAX_RESPONSE_AGE_SECONDS = 3  # An older response does not prove that a partition is drained.
_LOOP_INTERVAL_SECONDS = 0.25
_DRAIN_INTERVAL_SECONDS = 0.02
_MAX_POLL_RECORDS = 10_000

type _FetchQueues = dict[TopicPartition, FetchQueue]


class PollResult(NamedTuple):
    records: Sequence[Any]
    next_position: (
        ReadPosition  # may be well past the last record, since markers and aborted transactions also use offsets
    )


class OffsetReset(NamedTuple):
    new_position: ReadPosition
    loss_reason: str | None  # why messages were lost, or None when a partition is read for the first time


class PartitionLag(NamedTuple):
    unread_count: int | None  # offsets from the poll position to the last stable offset, or None while unknown
    last_stable_offset: int
    uncommitted_count: int  # offsets from the last stable offset to the high watermark, behind an open transaction
    response_age_seconds: float  # the age of the broker's last response
    is_drained: bool  # A recent response shows that all committed records have been polled.
    response_time_ms: int = 0  # the wall time of the broker's last response


class FetchQueue:
    """The batches of one partition that are fetched but not yet decoded, and the partition's end offsets.

    One thread at a time calls `poll_records` or `get_lag`. The event loop thread calls the other methods.
    """

    def __init__(self, position: ReadPosition | None) -> None:
        self.fetch_position = position  # None until the log start offset is known
        self.queued_bytes = 0  # before decompression
        self.last_response_time = time.monotonic()
        self._topic_id = position and position.topic_id  # of the records at the head of the queue
        self._entries: deque[RecordBatch | OffsetReset] = deque()
        self._remaining_chunks: Iterator[RecordChunk] | None = None  # of the first batch, if it is partly polled
        self._queued_offset_count = 0
        self._end_offsets: tuple[int, int] | None = None  # the last stable offset and the high watermark
        self._last_response_wall_seconds = 0.0
        self._lock = threading.Lock()

    @property
    def has_unfetched_records(self) -> bool:
        """Whether the broker had committed records beyond `fetch_position`, as of its last response."""
        return bool(self.fetch_position and self._end_offsets and self.fetch_position.offset < self._end_offsets[0])

    def add_batches(self, result: FetchResult) -> None:
        assert self.fetch_position
        with self._lock:
            if result.batches:
                last_batch = result.batches[-1]
                self._entries += result.batches
                self.queued_bytes += sum(len(batch.data) for batch in result.batches)
                self._queued_offset_count += last_batch.next_offset - self.fetch_position.offset
                topic_id = self.fetch_position.topic_id
                self.fetch_position = ReadPosition(last_batch.next_offset, topic_id, last_batch.leader_epoch)
            self._set_end_offsets(result.last_stable_offset, result.high_watermark)

    def add_reset(self, reset: OffsetReset) -> None:
        with self._lock:
            self._entries.append(reset)
            self.fetch_position = reset.new_position
            self._end_offsets = None

    def update_end_offsets(self, last_stable_offset: int, high_watermark: int) -> None:
        with self._lock:
            self._set_end_offsets(last_stable_offset, high_watermark)

    def poll_records(self, max_records: int) -> PollResult | OffsetReset | None:
        """Removes and returns the next reset, or about `max_records` records, or fewer if they are large."""
        entries = self._entries
        if entries and isinstance(reset := entries[0], OffsetReset):
            entries.popleft()
            self._topic_id = reset.new_position.topic_id
            return reset
        polled_chunks = []
        last_batch = None
        record_count = uncompressed_bytes = freed_bytes = offset_count = 0
        while entries and record_count < max_records and uncompressed_bytes < CHUNK_BYTES:
            batch = entries[0]
            if not isinstance(batch, RecordBatch):
                break
            chunks = self._remaining_chunks or read_batch(batch)
            records, next_offset, size = next(chunks)
            polled_chunks.append(records)
            record_count += len(records)
            uncompressed_bytes += size
            offset_count += next_offset - batch.first_offset
            if next_offset < batch.next_offset:
                self._remaining_chunks = chunks
                batch.first_offset = next_offset
            else:
                self._remaining_chunks = None
                freed_bytes += len(batch.data)
                entries.popleft()
            last_batch = batch
        if not last_batch:
            return None
        with self._lock:
            self.queued_bytes -= freed_bytes
            self._queued_offset_count -= offset_count
        return PollResult(
            concat_records(polled_chunks), ReadPosition(next_offset, self._topic_id, last_batch.leader_epoch)
        )

    def get_lag(self) -> PartitionLag:
        with self._lock:
            response_age_seconds = time.monotonic() - self.last_response_time
            if not self.fetch_position or not self._end_offsets:
                return PartitionLag(None, 0, 0, response_age_seconds, False)
            last_stable_offset, high_watermark = self._end_offsets
            unread_count = max(last_stable_offset - self.fetch_position.offset, 0) + self._queued_offset_count
            is_drained = not unread_count and not self._entries and response_age_seconds < _MAX_RESPONSE_AGE_SECONDS
            return PartitionLag(
                unread_count,
                last_stable_offset,
                high_watermark - last_stable_offset,
                response_age_seconds,
                is_drained,
                round(1000 * self._last_response_wall_seconds),
            )

    def _set_end_offsets(self, last_stable_offset: int, high_watermark: int) -> None:
        self._end_offsets = (last_stable_offset, max(high_watermark, last_stable_offset))
        self._last_response_wall_seconds = time.time()
        self.last_response_time = time.monotonic()


class KafkaSource:
    """A context manager that reads each partition of `topics` from its entry in `positions`, or else from its start.

    With `low_latency_event`, fetches return as soon as one message is available, and new records set that event
    instead of `kafka.wakeup_event`.
    """

    def __init__(
        self,
        kafka: KafkaLoop,
        topics: Mapping[str, TopicMetadata],
        positions: Mapping[TopicPartition, ReadPosition],
        low_latency_event: threading.Event | None = None,
    ) -> None:
        self._kafka = kafka
        self._wakeup_event = low_latency_event or kafka.wakeup_event
        self._cluster = ClusterClient(kafka, topics)
        self._queues: _FetchQueues = {}
        for partition in self._cluster.list_partitions():
            position = positions.get(partition)
            if position and not position.topic_id:  # The position was saved before the brokers had topic ids.
                position = ReadPosition(position.offset, topics[partition[0]].topic_id, position.leader_epoch)
            self._queues[partition] = FetchQueue(position)
        bytes_per_partition = _TOTAL_FETCH_BYTES // len(self._queues)
        self._max_fetch_bytes = min(max(bytes_per_partition, _MIN_PARTITION_FETCH_BYTES), _MAX_PARTITION_FETCH_BYTES)
        self._min_fetch_bytes = min(_FETCH_MIN_BYTES, self._max_fetch_bytes // 2)
        if low_latency_event:
            self._max_fetch_bytes = _LOW_LATENCY_FETCH_BYTES
            self._min_fetch_bytes = 1
        self._capacity_event = asyncio.Event()
        self._has_freed_capacity = False

    def __enter__(self) -> Self:
        self._supervisor = self._kafka.spawn(self._supervise_fetch_loops())
        return self

    def __exit__(self, *exception: object) -> None:
        self._supervisor.cancel()

    @property
    def partition_counts(self) -> dict[str, int]:
        return {name: topic.partition_count for name, topic in self._cluster.topics.items()}

    @property
    def deleted_topics(self) -> list[str]:
        return self._cluster.deleted_topics

    def poll_records(self, partition: TopicPartition, max_records: int) -> PollResult | OffsetReset | None:
        """Removes and returns the next reset, or about `max_records` records, or fewer if they are large."""
        queue = self._queues.get(partition)
        if not queue:
            return None
        was_full = self._is_full(queue)
        result = queue.poll_records(max_records)
        if was_full and not self._is_full(queue):
            self._has_freed_capacity = True
        return result

    def resume_fetching(self) -> None:
        """Resumes the queues that were full. Call it after polling all partitions, so that they share one fetch."""
        if self._has_freed_capacity:
            self._has_freed_capacity = False
            self._kafka.submit(self._notify_capacity())

    def poll_all_records(self) -> Iterator[Any]:
        """Yields all fetched records of all partitions, ignoring offset resets."""
        for partition in list(self._queues):
            while result := self.poll_records(partition, _MAX_POLL_RECORDS):
                if isinstance(result, PollResult):
                    yield from result.records
        self.resume_fetching()

    def get_lags(self) -> dict[TopicPartition, PartitionLag]:
        return {partition: queue.get_lag() for partition, queue in self._queues.items()}

    def _is_full(self, queue: FetchQueue) -> bool:
        return queue.queued_bytes >= self._max_fetch_bytes

    async def _notify_capacity(self) -> None:
        self._capacity_event.set()  # wakes only the loops that are already waiting
        self._capacity_event.clear()

    async def _supervise_fetch_loops(self) -> None:
        """Creates a queue for each new partition, and starts a fetch loop for each new leader."""
        fetch_loops: dict[int, Future[None]] = {}
        async with self._cluster as cluster:
            try:
                while True:
                    await cluster.refresh_metadata()
                    self._queues = {
                        partition: self._queues.get(partition) or FetchQueue(None)
                        for partition in cluster.list_partitions()
                    }
                    for leader in set(map(cluster.get_leader, self._queues)) - fetch_loops.keys():
                        fetch_loops[leader] = self._kafka.spawn(self._run_fetch_loop(leader))
                    await asyncio.sleep(_LOOP_INTERVAL_SECONDS)
            finally:
                for fetch_loop in fetch_loops.values():
                    fetch_loop.cancel()

    async def _run_fetch_loop(self, leader: int) -> None:
        """Fetches whichever partitions the broker with the id `leader` currently leads."""
        cluster = self._cluster
        while True:
            await cluster.refresh_metadata()
            queues = {
                partition: queue for partition, queue in self._queues.items() if cluster.get_leader(partition) == leader
            }
            await self._initialize_positions(queues)
            await self._refresh_end_offsets(
                {partition: queue for partition, queue in queues.items() if self._is_full(queue)}
            )
            fetchable_queues = {partition: queue for partition, queue in queues.items() if not self._is_full(queue)}
            max_wait_ms = _FETCH_MAX_WAIT_MS if fetchable_queues == queues else 0
            has_fetched = await self._fetch_into_queues(fetchable_queues, max_wait_ms)
            if not has_fetched or self._is_blocked_by_full_queues(queues):
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOP_INTERVAL_SECONDS):
                        await self._capacity_event.wait()

    def _is_blocked_by_full_queues(self, queues: _FetchQueues) -> bool:
        """Returns whether some `queues` are full, and the broker has no more records for the others."""
        fetchable = [queue for queue in queues.values() if not self._is_full(queue)]
        return len(fetchable) < len(queues) and not any(queue.has_unfetched_records for queue in fetchable)

    def _get_fetch_position(self, partition: TopicPartition, queue: FetchQueue) -> ReadPosition | None:
        """Returns the position of the next fetch, or None if the partition is new or its topic was recreated."""
        position = queue.fetch_position
        return None if not position or _is_topic_recreated(self._cluster, partition, position) else position

    async def _initialize_positions(self, queues: _FetchQueues) -> None:
        """Resets each of `queues` that has no valid fetch position to its log start offset."""
        topics = self._cluster.topics
        partitions = [
            partition for partition, queue in queues.items() if not self._get_fetch_position(partition, queue)
        ]
        for partition, log_start_offset in (await self._cluster.list_offsets(partitions, EARLIEST)).items():
            queue = queues[partition]
            if not self._get_fetch_position(partition, queue):  # Another fetch loop may have set it meanwhile.
                loss_reason = "the topic was deleted and created again" if queue.fetch_position else None
                queue.add_reset(OffsetReset(ReadPosition(log_start_offset, topics[partition[0]].topic_id), loss_reason))
                self._wakeup_event.set()

    async def _refresh_end_offsets(self, queues: _FetchQueues) -> None:
        now = time.monotonic()
        if any(now - queue.last_response_time >= _END_OFFSETS_INTERVAL_SECONDS for queue in queues.values()):
            # In this order, messages that arrive between the two requests do not look like an open transaction.
            high_watermarks = await self._cluster.list_offsets(queues, LATEST, read_committed=False)
            last_stable_offsets = await self._cluster.list_offsets(high_watermarks, LATEST)
            for partition, last_stable_offset in last_stable_offsets.items():
                queues[partition].update_end_offsets(last_stable_offset, high_watermarks[partition])

    async def _fetch_into_queues(self, queues: _FetchQueues, max_wait_ms: int) -> bool:
        """Fetches once. Returns False if none of `queues` had a position to fetch from."""
        positions = {
            partition: position
            for partition, queue in queues.items()
            if (position := self._get_fetch_position(partition, queue))
        }
        offsets = {partition: position.offset for partition, position in positions.items()}
        results = await self._cluster.fetch_batches(offsets, self._max_fetch_bytes, self._min_fetch_bytes, max_wait_ms)
        for partition, result in results.items():
            queue = queues[partition]
            with suppress(RetriableRequestError):
                reset = await _validate_position(self._cluster, partition, positions[partition], result)
                if self._get_fetch_position(partition, queue) is not positions[partition]:
                    continue  # The fetch loop of a new leader has already advanced the position.
                if reset:
                    queue.add_reset(reset)
                elif result:
                    queue.add_batches(result)
                if reset or (result and result.batches):
                    self._wakeup_event.set()
        return bool(positions)


def read_all_records(kafka: KafkaLoop, topics: Mapping[str, TopicMetadata]) -> Iterator[Any]:
    """Yields every record of `topics`, until all partitions are drained."""
    with KafkaSource(kafka, topics, {}) as source:
        while not all(lag.is_drained for lag in source.get_lags().values()):
            kafka.raise_if_failed()
            time.sleep(_DRAIN_INTERVAL_SECONDS)
            yield from source.poll_all_records()


def _is_topic_recreated(cluster: ClusterClient, partition: TopicPartition, position: ReadPosition) -> bool:
    topic_id = cluster.topics[partition[0]].topic_id
    return bool(topic_id and position.topic_id and topic_id != position.topic_id)


async def _validate_position(
    cluster: ClusterClient, partition: TopicPartition, position: ReadPosition, result: FetchResult | None
) -> OffsetReset | None:
    """Returns None if `result` continues the log from `position`, or else the reset that says where to resume.

    `result` is None if the offset was out of range. Raises RetriableRequestError if the fetch must be repeated.
    """
    if result and (not result.batches or position.leader_epoch in (None, result.batches[0].leader_epoch)):
        return None
    await cluster.refresh_metadata(force=True)
    if _is_topic_recreated(cluster, partition, position):
        raise RetriableRequestError
    if result:
        return await _detect_truncation(cluster, partition, position)
    topic_id = position.topic_id
    start_offset = await cluster.fetch_offset(partition, EARLIEST)
    end_offset = await cluster.fetch_offset(partition, LATEST)
    if position.offset < start_offset:
        loss_reason = f"retention deleted {start_offset - position.offset} messages before they were read"
        return OffsetReset(ReadPosition(start_offset, topic_id), loss_reason)
    if position.offset <= end_offset:  # The log has grown since the fetch.
        raise RetriableRequestError
    loss_reason = f"its end offset decreased from {position.offset} to {end_offset}"
    if not topic_id:  # The likeliest cause is a recreated topic.
        return OffsetReset(ReadPosition(start_offset, topic_id), loss_reason)
    truncation = await _detect_truncation(cluster, partition, position)
    return truncation or OffsetReset(ReadPosition(end_offset, topic_id), loss_reason)


async def _detect_truncation(
    cluster: ClusterClient, partition: TopicPartition, position: ReadPosition
) -> OffsetReset | None:
    """Returns a reset if the leader's log has diverged from what was read, as in Kafka's KIP-320.

    A new leader that had not replicated everything writes new messages at offsets that were already read. Each batch
    carries the epoch of the leader that wrote it, so a next batch with the epoch of `position` proves that the log is
    intact. Otherwise the log was truncated if, according to the leader, that epoch ends before `position`.
    """
    if position.leader_epoch is None:
        return None
    epoch_end = await cluster.fetch_epoch_end(partition, position.leader_epoch)
    if not epoch_end or (epoch_end.leader_epoch == position.leader_epoch and epoch_end.end_offset >= position.offset):
        return None
    offset = min(epoch_end.end_offset, position.offset)
    loss_reason = (
        f"a new leader lacks messages that were read; resuming at offset {offset} instead of {position.offset}"
    )
    return OffsetReset(ReadPosition(offset, position.topic_id, epoch_end.leader_epoch), loss_reason)
