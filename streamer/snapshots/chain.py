"""A chain is a full snapshot followed by incremental snapshots, each with only the changes since its predecessor.

- An incremental snapshot omits the unchanged user records and the unchanged chunks. It has all other state in full.
- *Compaction* merges a chain into a new full snapshot, one shard at a time. It needs nothing from the engine, so it
  runs while the engine goes on.
- An erasure forces a compaction, because the older files may contain the erased user.
"""

import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import IO, NamedTuple

from streamer.columnar.serialization import load_deferred
from streamer.runtime.checkpoint import RunnerCheckpoint
from streamer.snapshots.archive import (
    ChunkReferences,
    KeyPath,
    Snapshot,
    SnapshotReader,
    collect_chunk_references,
    migrate_checkpoint,
)

MIN_CHAIN_BYTES = 2**22  # A smaller state is always saved in full.
# The chain is compacted once it has this many incremental snapshots, or once their total size exceeds this fraction of
# the full snapshot's.
_MAX_INCREMENTAL_FILES = 30
_MAX_INCREMENTAL_SIZE_RATIO = 0.5


class SnapshotFile(NamedTuple):
    name: str
    size_bytes: int


class _ChainTail(NamedTuple):
    """What the next incremental snapshot needs to know about the newest file."""

    id: str
    erasure_count: int
    chunks: ChunkReferences


class SnapshotChain:
    """Writes a chain. Use it from one thread at a time."""

    def __init__(self, write_file: Callable[[Snapshot], SnapshotFile], open_file: Callable[[str], IO[bytes]]) -> None:
        """`write_file` saves a snapshot as a new file, and `open_file` opens such a file by name."""
        self.files: list[SnapshotFile] = []  # oldest first
        self._write_file = write_file
        self._open_file = open_file
        self._tail: _ChainTail | None = None

    @property
    def accepts_incremental(self) -> bool:
        """Whether the next checkpoint may be incremental. After a failed `append`, it must be full."""
        return bool(self.files) and self.files[0].size_bytes >= MIN_CHAIN_BYTES

    def append(self, checkpoint: RunnerCheckpoint) -> int:
        """Writes one file, and returns its size in bytes. A full checkpoint or a compaction starts a new chain."""
        files = self.files
        self.files = []  # It stays empty if the write fails.
        previous = self._tail
        tail = _ChainTail(uuid.uuid4().hex, checkpoint.erasure_count, collect_chunk_references(checkpoint))
        if checkpoint.engine.is_full:
            self.files = [self._write_file(Snapshot(checkpoint, tail.id))]
        else:
            assert previous
            if _is_compaction_due(files) or tail.erasure_count != previous.erasure_count:
                self.files = [self._compact_files(files, checkpoint, tail.id)]
            else:
                unchanged_paths = _find_unchanged_paths(previous.chunks, tail.chunks)
                self.files = [*files, self._write_file(Snapshot(checkpoint, tail.id, previous.id, unchanged_paths))]
        self._tail = tail
        return self.files[-1].size_bytes

    def _compact_files(self, files: Sequence[SnapshotFile], newest: RunnerCheckpoint, snapshot_id: str) -> SnapshotFile:
        with ExitStack() as stack:
            older = [SnapshotReader(stack.enter_context(self._open_file(file.name)), file.name) for file in files]
            return self._write_file(Snapshot(_merge_with_older(newest, older), snapshot_id))


def load_chain(readers: Sequence[SnapshotReader]) -> RunnerCheckpoint:
    """Returns the full checkpoint as of the last of `readers`, in the current format and completely in memory."""
    return load_deferred(migrate_checkpoint(merge_chain(readers), readers[-1].format_version))


def merge_chain(readers: Sequence[SnapshotReader]) -> RunnerCheckpoint:
    """Returns the full checkpoint as of the last of `readers`. Its deferred values need the files to stay open."""
    return _merge_with_older(readers[-1].load_checkpoint(), readers[:-1])


def _merge_with_older(newest: RunnerCheckpoint, older: Sequence[SnapshotReader]) -> RunnerCheckpoint:
    return replace(newest, engine=newest.engine.merge_with_older([reader.get_saved_users() for reader in older]))


def _is_compaction_due(files: Sequence[SnapshotFile]) -> bool:
    full, *incremental = files
    incremental_bytes = sum(file.size_bytes for file in incremental)
    return (
        len(incremental) >= _MAX_INCREMENTAL_FILES or incremental_bytes > _MAX_INCREMENTAL_SIZE_RATIO * full.size_bytes
    )


def _find_unchanged_paths(previous: ChunkReferences, current: ChunkReferences) -> list[KeyPath]:
    """Chunks are immutable, so a value that consists of the same chunk objects, such as an old pane, is unchanged."""
    return [path for path, chunks in current.items() if chunks and chunks == previous.get(path)]
