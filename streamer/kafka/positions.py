"""The read position and the message counts of each stream in each partition."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from streamer.model.events import INTERACTIONS, RECOMMENDATIONS, TopicPartition
from streamer.runtime.checkpoint import PartitionCheckpoint
from streamer.runtime.input_counts import InputCounts
from streamer.settings import Settings

_PARTITION_INDEX_BITS = 20


class ReadPosition(NamedTuple):
    offset: int
    topic_id: str | None  # None if the broker has no topic ids
    leader_epoch: int | None = None  # of the message before `offset`, if known


@dataclass
class PartitionProgress:
    position: ReadPosition | None = None  # of the next message to read
    counts: InputCounts = field(default_factory=InputCounts)


class ReadProgress(dict[tuple[str, TopicPartition], PartitionProgress]):
    """Keyed by (stream, partition), since two streams in one topic may have different positions after an upgrade."""

    def __missing__(self, key: tuple[str, TopicPartition]) -> PartitionProgress:
        return self.setdefault(key, PartitionProgress())

    def get_offsets(self) -> dict[TopicPartition, int]:
        return {partition: progress.position.offset for (_, partition), progress in self.items() if progress.position}

    def sum_counts(self, stream: str) -> Counter[str]:
        return sum((progress.counts for (name, _), progress in self.items() if name == stream), Counter())

    def create_checkpoint(self) -> list[PartitionCheckpoint]:
        return [
            PartitionCheckpoint(stream, partition, progress.position, dict(progress.counts))
            for (stream, partition), progress in self.items()
        ]

    def restore(self, checkpoints: Iterable[PartitionCheckpoint], settings: Settings) -> None:
        """Omits the topics that `settings` no longer assigns to the saved stream."""
        for saved in checkpoints:
            topic, _ = saved.partition
            if saved.stream in map_topics_to_streams(settings).get(topic, ()):
                position = ReadPosition(*saved.position) if saved.position else None
                self[saved.stream, saved.partition] = PartitionProgress(position, InputCounts(saved.counts))


def map_topics_to_streams(settings: Settings) -> dict[str, frozenset[str]]:
    topics = {INTERACTIONS: settings.interactions_topic, RECOMMENDATIONS: settings.recommendations_topic}
    return {
        topic: frozenset(stream for stream in topics if topic in topics[stream])
        for names in topics.values()
        for topic in names
    }


def encode_partition(partition: TopicPartition, settings: Settings) -> int:
    """Packs the topic and index of `partition` into one integer, for the `partition` column of a list."""
    topic, index = partition
    return sorted(settings.recommendations_topic).index(topic) << _PARTITION_INDEX_BITS | index
