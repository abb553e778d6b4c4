"""The directory of snapshot files (`state_dir`). One process at a time holds its lock.

- `snapshot-N.npz` is a full snapshot. The `changes-N.npz` after it are the incremental snapshots of its chain. The
  sequence number N increases across both kinds.
- A file gets its name only once it is complete and on disk. Older files are deleted only after that.
- The previous chain is kept as a fallback, unless it may contain an erased user.
"""

import fcntl
import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from streamer.errors import StateError
from streamer.runtime.checkpoint import RunnerCheckpoint
from streamer.snapshots.archive import CorruptSnapshotError, Snapshot, SnapshotReader, check_archive, write_snapshot
from streamer.snapshots.atomic_write import atomic_write
from streamer.snapshots.chain import SnapshotChain, SnapshotFile, load_chain

log = logging.getLogger(__name__)
_RETAINED_CHAIN_COUNT = 2
_FULL_PREFIX = "snapshot"
_INCREMENTAL_PREFIX = "changes"
_SEQUENCE_DIGITS = 10


class SnapshotDirectory:
    """A context manager that holds the directory's lock. The system releases the lock when the process dies."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._temporary_path = self.path / "snapshot.partial"
        self._chain = SnapshotChain(self._write_file, lambda name: (self.path / name).open("rb"))
        # The erasure count when this process last deleted all older files. It starts at 0 even after a restore, because
        # the previous process may have died between writing a snapshot and deleting the files with an erased user.
        self._purged_erasure_count = 0

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock_descriptor = os.open(self.path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise StateError(f"cannot keep state in {self.path}: {error.strerror}. Set state_dir.") from None
        try:
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock_descriptor)
            raise StateError(f"another streamer is using {self.path}. Give each its own state_dir.") from None
        return self

    def __exit__(self, *exc_info: object) -> None:
        os.close(self._lock_descriptor)

    @property
    def full_snapshot_paths(self) -> list[Path]:
        """The paths of the full snapshots, oldest first."""
        return self._list_files(_FULL_PREFIX)

    @property
    def accepts_incremental(self) -> bool:
        """Whether the next checkpoint may be incremental."""
        return self._chain.accepts_incremental

    def read_checkpoint(self) -> RunnerCheckpoint | None:
        """Returns the newest checkpoint whose files are intact, or None if the directory has no snapshot.

        Each corrupt file that it skips is renamed to `*.damaged`, so that it does not count as a retained snapshot.
        """
        checkpoint, corrupt_paths = self._load_newest_checkpoint()
        if corrupt_paths and checkpoint is None:
            raise StateError(
                f"every snapshot in {self.path} is corrupt. Copy in one from a replica or a backup, or move them "
                "away to start again from what Kafka holds."
            )
        for path in corrupt_paths:
            path.replace(path.with_suffix(".damaged"))
            log.warning("resuming from a snapshot older than the corrupt file %s", path.name)
        return checkpoint

    def peek_checkpoint(self) -> RunnerCheckpoint | None:
        """Like `read_checkpoint`, but needs no lock and renames no file, so a worker may be running."""
        while True:
            with suppress(FileNotFoundError):  # The worker has deleted a file since it was listed. Try again.
                checkpoint, corrupt_paths = self._load_newest_checkpoint()
                if corrupt_paths and checkpoint is None:
                    raise StateError(f"every snapshot in {self.path} is corrupt")
                return checkpoint

    def write_checkpoint(self, checkpoint: RunnerCheckpoint) -> int:
        """Writes a snapshot, deletes obsolete files, and returns the snapshot's size in bytes.

        Any thread may call it, one at a time. After an OSError, no saved state is lost.
        """
        size_bytes = self._chain.append(checkpoint)
        if checkpoint.erasure_count == self._purged_erasure_count:
            self._delete_old_chains()
            return size_bytes
        # The older files may contain a user who has been erased since. A copy of the new file becomes the fallback.
        newest_path = self.full_snapshot_paths[-1]
        self.delete_snapshots(keep=newest_path)
        self._purged_erasure_count = checkpoint.erasure_count
        copy_path = self._get_next_path(_FULL_PREFIX)
        with newest_path.open("rb") as source, atomic_write(copy_path, self._temporary_path) as copy:
            shutil.copyfileobj(source, copy)
        return size_bytes

    def delete_snapshots(self, keep: Path | None = None) -> None:
        """Deletes all snapshot files but `keep`, including corrupt and unfinished ones."""
        paths = {*self._list_all_files(), *self.path.glob("*-*.damaged"), self._temporary_path}
        for path in paths - {keep}:
            path.unlink(missing_ok=True)

    def _load_newest_checkpoint(self) -> tuple[RunnerCheckpoint | None, list[Path]]:
        """Also returns the paths of the corrupt files that were skipped."""
        corrupt_paths: list[Path] = []
        for full_path in reversed(self.full_snapshot_paths):
            first_number = _get_sequence_number(full_path)
            incremental_paths = [
                path for path in self._list_files(_INCREMENTAL_PREFIX) if _get_sequence_number(path) > first_number
            ]
            with ExitStack() as stack:
                if readers := _open_chain([full_path, *incremental_paths], stack, corrupt_paths):
                    return load_chain(readers), corrupt_paths
        return None, corrupt_paths

    def _write_file(self, snapshot: Snapshot) -> SnapshotFile:
        path = self._get_next_path(_FULL_PREFIX if snapshot.checkpoint.engine.is_full else _INCREMENTAL_PREFIX)
        with atomic_write(path, self._temporary_path) as file:
            write_snapshot(file, snapshot)
            return SnapshotFile(path.name, file.tell())

    def _delete_old_chains(self) -> None:
        oldest_retained_number = _get_sequence_number(self.full_snapshot_paths[-_RETAINED_CHAIN_COUNT:][0])
        for path in self._list_all_files():
            if _get_sequence_number(path) < oldest_retained_number:
                path.unlink(missing_ok=True)

    def _list_files(self, prefix: str) -> list[Path]:
        return sorted(self.path.glob(f"{prefix}-{'[0-9]' * _SEQUENCE_DIGITS}.npz"))

    def _list_all_files(self) -> list[Path]:
        return sorted(self._list_files(_FULL_PREFIX) + self._list_files(_INCREMENTAL_PREFIX), key=_get_sequence_number)

    def _get_next_path(self, prefix: str) -> Path:
        number = max(map(_get_sequence_number, self._list_all_files()), default=0) + 1
        return self.path / f"{prefix}-{number:0{_SEQUENCE_DIGITS}}.npz"


def _get_sequence_number(path: Path) -> int:
    return int(path.stem.partition("-")[2])


def _open_chain(paths: Sequence[Path], stack: ExitStack, corrupt_paths: list[Path]) -> list[SnapshotReader]:
    """Opens the longest prefix of `paths` in which every file is intact and continues its predecessor.

    `stack` closes the files. If a corrupt file ends the prefix, its path is appended to `corrupt_paths`.
    """
    readers: list[SnapshotReader] = []
    for path in paths:
        predecessor = readers[-1] if readers else None
        try:
            file = stack.enter_context(path.open("rb"))
            check_archive(file, str(path))
            reader = SnapshotReader(file, str(path), predecessor)
        except CorruptSnapshotError as error:
            log.error("%s", error)
            corrupt_paths.append(path)
            break
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not path.is_symlink():
                raise
            raise StateError(f"cannot read {path}: {error.strerror}") from None
        if predecessor and reader.predecessor_id != predecessor.id:
            break
        readers.append(reader)
    return readers
