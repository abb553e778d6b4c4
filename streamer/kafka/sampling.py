"""Reads the first or last records of topics, without joining a consumer group or committing offsets."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamer.errors import ServiceError
from streamer.formats.scanning.records import UnreadableMessage
from streamer.kafka.client import KafkaLoop
from streamer.kafka.cluster import EARLIEST, LATEST, ClusterClient
from streamer.kafka.protocol.batches import RecordBatch
from streamer.kafka.protocol.internals import TopicMetadata
from streamer.kafka.protocol.records import read_batch
from streamer.model.events import TopicPartition
from streamer.settings import Settings

type Offsets = dict[TopicPartition, int]

_READ_TIMEOUT_SECONDS = 60
_FETCH_MAX_BYTES = 2**20
_FETCH_MAX_WAIT_MS = 50
# A sample's memory budget is the larger of these two.
_BUDGET_BYTES_PER_TOPIC = 2**26
_BUDGET_BYTES_PER_RECORD = 2048
_OBJECT_OVERHEAD_BYTES = 100  # Python's approximate overhead for a record or a header


class PartitionHead(NamedTuple):
    has_deleted_records: bool  # The log start offset is above 0, so earlier messages have been deleted.
    records: list[Any]


def sample_latest_records(settings: Settings, topics: Iterable[str], limit: int) -> dict[TopicPartition, list[Any]]:
    """Returns the last `limit` records of each topic, spread over its partitions, or fewer if they are large."""

    async def read_tails(kafka: KafkaLoop, metadata: Mapping[str, TopicMetadata]) -> dict[TopicPartition, list[Any]]:
        async with _open_reader(kafka, metadata) as reader:
            starts = await reader.list_offsets(EARLIEST)
            ends = await reader.list_offsets(LATEST)
            for topic in metadata:
                # Shortest first, so that longer partitions make up for those that cannot fill an equal share.
                partitions = [partition for partition in starts if partition[0] == topic]
                partitions.sort(key=lambda partition: ends[partition] - starts[partition])
                remaining_count = limit
                for rank, partition in enumerate(partitions):
                    share = remaining_count // (len(partitions) - rank)
                    starts[partition] = max(starts[partition], ends[partition] - share)
                    remaining_count -= ends[partition] - starts[partition]
            return await reader.read_ranges(starts, ends, limit)

    setting_by_topic = {
        topic: "recommendations_topic" if topic in settings.recommendations_topic else "interactions_topic"
        for topic in topics
    }
    with KafkaLoop(settings) as kafka:
        return kafka.submit(read_tails(kafka, kafka.wait_for_topics(setting_by_topic))).result()


async def read_partition_heads(
    kafka: KafkaLoop, topics: Mapping[str, TopicMetadata], limit: int
) -> dict[TopicPartition, PartitionHead]:
    """Returns the first `limit` records of each partition, or fewer if they are large."""
    async with _open_reader(kafka, topics) as reader:
        starts = await reader.list_offsets(EARLIEST)
        ends = await reader.list_offsets(LATEST)
        records = await reader.read_ranges(starts, ends, limit)
    return {partition: PartitionHead(start > 0, records[partition]) for partition, start in starts.items()}


async def fetch_end_offsets(kafka: KafkaLoop, topics: Mapping[str, TopicMetadata]) -> Offsets:
    async with _open_reader(kafka, topics) as reader:
        return await reader.list_offsets(LATEST)


async def fetch_offsets_for_time(kafka: KafkaLoop, topics: Mapping[str, TopicMetadata], timestamp: int) -> Offsets:
    """Returns, for each partition, an offset before which every record is older than `timestamp`."""
    async with _open_reader(kafka, topics) as reader:
        ends = await reader.list_offsets(LATEST)
        offsets = await reader.list_offsets(timestamp)
    return {partition: end if offsets[partition] < 0 else offsets[partition] for partition, end in ends.items()}


@dataclass
class _PartitionSample:
    """Collects records from `offset` on, until it reaches `end_offset`, `max_records` or its memory budget."""

    offset: int
    end_offset: int
    max_records: int
    remaining_bytes: int
    records: list[Any] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return self.offset >= self.end_offset or len(self.records) >= self.max_records or self.remaining_bytes <= 0

    def add_batches(self, batches: list[RecordBatch]) -> None:
        for record in _iter_records(batches):
            self.offset = record.offset
            if self.is_complete:
                return
            self.records.append(record)
            self.remaining_bytes -= _estimate_memory_bytes(record)
        self.offset = batches[-1].next_offset


def _iter_records(batches: list[RecordBatch]) -> Iterator[Any]:
    return (record for batch in batches for records, _, _ in read_batch(batch) for record in records)


def _estimate_memory_bytes(record: Any) -> int:
    retained_value = record.value.prefix if isinstance(record.value, UnreadableMessage) else record.value
    pairs = [(record.key, retained_value), *record.headers]
    return sum(_OBJECT_OVERHEAD_BYTES + len(key or b"") + len(value or b"") for key, value in pairs)


class _Reader:
    """Retries each request until every partition has responded. A fetch that returns records restarts the timeout."""

    def __init__(self, cluster: ClusterClient, timeout: asyncio.Timeout) -> None:
        self._cluster = cluster
        self._timeout = timeout
        self._partitions = cluster.list_partitions()

    async def list_offsets(self, timestamp: int) -> Offsets:
        offsets: Offsets = {}
        while pending_partitions := [partition for partition in self._partitions if partition not in offsets]:
            await self._cluster.refresh_metadata()
            offsets |= await self._cluster.list_offsets(pending_partitions, timestamp)
        return {partition: offsets[partition] for partition in self._partitions}

    async def read_ranges(self, starts: Offsets, ends: Offsets, limit: int) -> dict[TopicPartition, list[Any]]:
        """Reads up to `limit` records of each partition, from its offset in `starts` to its offset in `ends`."""
        record_counts = {partition: min(ends[partition] - start, limit) for partition, start in starts.items()}
        topic_record_counts = Counter[str]()
        for (topic, _), count in record_counts.items():
            topic_record_counts[topic] += count
        bytes_per_record = {
            topic: max(_BUDGET_BYTES_PER_TOPIC // (count or 1), _BUDGET_BYTES_PER_RECORD)
            for topic, count in topic_record_counts.items()
        }
        samples = {
            partition: _PartitionSample(
                starts[partition], ends[partition], limit, count * bytes_per_record[partition[0]]
            )
            for partition, count in record_counts.items()
        }
        while offsets := {partition: sample.offset for partition, sample in samples.items() if not sample.is_complete}:
            await self._cluster.refresh_metadata()
            results = await self._cluster.fetch_batches(offsets, _FETCH_MAX_BYTES, max_wait_ms=_FETCH_MAX_WAIT_MS)
            for partition, result in results.items():
                if not result:  # Retention has advanced the log start offset, or the log was truncated.
                    start = (await self.list_offsets(EARLIEST))[partition]
                    samples[partition].offset = start if start > offsets[partition] else ends[partition]
                elif result.batches:
                    samples[partition].add_batches(result.batches)
                    self._timeout.reschedule(asyncio.get_running_loop().time() + _READ_TIMEOUT_SECONDS)
        return {partition: sample.records for partition, sample in samples.items()}


@asynccontextmanager
async def _open_reader(kafka: KafkaLoop, topics: Mapping[str, TopicMetadata]) -> AsyncIterator[_Reader]:
    try:
        async with asyncio.timeout(_READ_TIMEOUT_SECONDS) as timeout, ClusterClient(kafka, topics) as cluster:
            yield _Reader(cluster, timeout)
    except TimeoutError:
        raise ServiceError(f"cannot read {', '.join(topics)}: timed out{kafka.last_error_suffix}") from None
