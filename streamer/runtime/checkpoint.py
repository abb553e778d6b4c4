"""The root of the checkpoint types. Everything in a snapshot file is reachable by type hints from RunnerCheckpoint.

A *checkpoint* is the state at one instant, in memory. A *snapshot* is a checkpoint in a file.
`worker/checkpoint_writer.py` has the protocol that turns one into the other.
"""

from dataclasses import dataclass
from typing import Annotated, Any

from streamer.columnar.serialization import SnapshotKey
from streamer.diagnostics.timezone.detector import ZoneOffsetCheckpoint
from streamer.engine.engine import EngineCheckpoint
from streamer.event_time.reorder_buffer import BufferCheckpoint
from streamer.event_time.watermark import MergerCheckpoint


@dataclass(frozen=True)
class PartitionCheckpoint:
    """How far one stream has been read in one partition."""

    stream: str
    partition: tuple[str, int]  # the topic and the partition index
    position: tuple[Any, ...] | None  # the fields of ReadPosition; older snapshots lack the leader epoch
    counts: dict[str, int]  # the InputCounts


@dataclass(frozen=True)
class MemoryLimitCheckpoint:
    limit_bytes: Annotated[int, SnapshotKey("limit")]
    reduced_pair_sample: Annotated[float | None, SnapshotKey("reduced_to")]  # None if the limit has not reduced it


@dataclass(frozen=True)
class ReaderCheckpoint:
    """What a worker needs, besides its runner, to resume reading from Kafka."""

    positions: list[PartitionCheckpoint]
    merger: MergerCheckpoint
    memory: MemoryLimitCheckpoint
    zone_offset: Annotated[ZoneOffsetCheckpoint | None, SnapshotKey("zone_offset", omit_if_none=True)]


@dataclass(frozen=True)
class RunnerCheckpoint:
    """Each accepted event before the read positions of `reader` is applied in `engine` or waiting in `buffer`."""

    settings: dict[str, Any]  # the values of the settings that the state depends on, by name
    engine: EngineCheckpoint
    buffer: BufferCheckpoint
    reader: ReaderCheckpoint | None  # None after a backfill. Such a checkpoint suits any topics.
    erasure_count: Annotated[int, SnapshotKey("erasures")]  # When it rises, older snapshot files must be deleted.
