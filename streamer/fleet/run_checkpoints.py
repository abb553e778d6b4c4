"""A fleet's checkpoints. In each, all members have saved their state after the same step.

- Each member keeps a chain of its own, in files named `shards-RUN-…`. It has a copy of them on its own disk.
- Then the leader writes `checkpoint-RUN-SAVE.json`, which names those files. Until then, they count for nothing.
- A new run has a greater number than every file, and deletes only files of its own or of earlier runs. So a worker
  that has been left behind cannot harm the checkpoints of those that went on.
"""

import io
import json
import logging
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from streamer.columnar.serialization import SerializedTree, load_deferred
from streamer.engine.engine import EngineCheckpoint
from streamer.engine.fleet.resharding import of_shards
from streamer.engine.shards import ALL_SHARDS
from streamer.errors import StreamerError
from streamer.fleet import format_1
from streamer.fleet.member_run import Run
from streamer.fleet.store import Store, StoreError
from streamer.runtime.checkpoint import RunnerCheckpoint
from streamer.snapshots.archive import (
    CorruptSnapshotError,
    Snapshot,
    SnapshotReader,
    migrate_checkpoint,
    write_snapshot,
)
from streamer.snapshots.chain import SnapshotChain, SnapshotFile, merge_chain
from streamer.snapshots.migrations import FORMAT_VERSION

log = logging.getLogger(__name__)
_FILE = re.compile(r"(checkpoint|shards)-(\d{10})-.+")
_SAVED, _COMMITTED = "saved", "committed"


class Checkpoints:
    def __init__(self, store: Store, copies: Path) -> None:
        """`copies` is a folder for this worker's own files."""
        self.store, self._copies = store, copies

    def names(self, files: Sequence[str]) -> list[str]:
        """Returns the checkpoints among the store's files, newest first."""
        return [name for name in reversed(files) if name.startswith("checkpoint-") and name.endswith(".json")]

    def next_run(self, files: Sequence[str]) -> int:
        return max((int(match[2]) for match in map(_FILE.fullmatch, files) if match), default=0) + 1

    def newest_sound(self, files: Sequence[str], damaged: Collection[str] = ()) -> SerializedTree:
        """Returns the newest checkpoint that needs none of the damaged files."""
        for name in self.names(files):
            with self.store.open(name) as file:
                try:
                    checkpoint = dict(json.load(file)) | {"name": name}
                except ValueError as error:
                    log.error("%s", CorruptSnapshotError(f"{self.store.name}/{name}", error))
                    continue
            if _files_of(checkpoint).isdisjoint(damaged):
                return checkpoint
        raise StreamerError(f"every checkpoint in {self.store.name} is corrupt. Restore the folder from a backup.")

    def load(
        self, checkpoint: SerializedTree, shards: frozenset[int], own: EngineCheckpoint | None = None
    ) -> RunnerCheckpoint:
        """Returns a snapshot with the users of these shards. It reads no other users' records.

        `own` takes the place of this worker's files, if its engine is still as it was saved.
        """
        try:
            with ExitStack() as stack:

                def open_chain(names: Sequence[str]) -> list[SnapshotReader]:
                    readers: list[SnapshotReader] = []
                    for name in names:
                        file, predecessor = stack.enter_context(self.open(name)), readers[-1] if readers else None
                        readers.append(SnapshotReader(file, f"{self.store.name}/{name}", predecessor))
                    return readers

                chains = list(map(open_chain, checkpoint["files"]))
                members = list(map(merge_chain, chains))
                if (format_version := chains[0][-1].format_version) != FORMAT_VERSION:  # A migration needs all shards.
                    merged = replace(members[0], engine=of_shards([member.engine for member in members], ALL_SHARDS))
                    members = [migrate_checkpoint(merged, format_version)]
                engines = [each.engine for each in members if not own or each.engine.shards != own.shards]
                return load_deferred(replace(members[0], engine=of_shards([own, *engines] if own else engines, shards)))
        except CorruptSnapshotError as error:
            if not (copy := self._copies / error.file_name).exists():
                raise
        copy.unlink()  # The store's own file may be sound.
        return self.load(checkpoint, shards, own)

    def found(self, saved: RunnerCheckpoint, run: int, origin: str | None) -> None:
        """Makes one worker's snapshot a checkpoint. `origin` says whose state it is, and is None if it is empty."""
        try:
            name, _ = self.write_file(run, Snapshot(saved))
        except OSError as error:
            raise StreamerError(f"cannot write in {self._copies}: {error.strerror}") from None
        self.commit(run, 0, [[name]], saved.erasure_count, origin)

    def open(self, name: str) -> IO[bytes]:
        if (self._copies / name).exists():
            return (self._copies / name).open("rb")
        try:
            return self.store.open(name)
        except StoreError:
            if (files := self.store.files()) and name not in files:  # A store that is away lists nothing.
                raise CorruptSnapshotError(f"{self.store.name}/{name}", "it is not there") from None
            raise

    def write_file(self, run: int, saved: Snapshot) -> SnapshotFile:
        self._copies.mkdir(mode=0o700, exist_ok=True)
        path = self._copies / f"shards-{run:010}-{uuid.uuid4().hex}.npz"
        try:
            with path.open("w+b") as file:
                write_snapshot(file, saved)
                size = file.tell()
                file.seek(0)
                self.store.write(path.name, file)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return SnapshotFile(path.name, size)

    def commit(self, run: int, save: int, files: list[list[str]], erasures: int, origin: str | None) -> SerializedTree:
        name = f"checkpoint-{run:010}-{save:010}.json"
        checkpoint = {"files": files, "erasures": erasures, "origin": origin, "is_founding": save == 0}
        self.store.write(name, io.BytesIO(json.dumps(checkpoint).encode()))
        return checkpoint | {"name": name}

    def prune(self, kept: Sequence[SerializedTree], run: int | None) -> None:
        """Deletes the files of this and earlier runs that these checkpoints do not need, the JSON files first."""
        needed, files = {name for each in kept for name in _files_of(each)}, self.store.files()
        own = [match[0] for match in map(_FILE.fullmatch, files) if match and (run is None or int(match[2]) <= run)]
        self.store.remove([name for name in own if name not in needed] + format_1.files_among(files))

    def discard(self, names: Sequence[str]) -> None:
        """Deletes files that no checkpoint names."""
        for name in names:
            (self._copies / name).unlink(missing_ok=True)
        with suppress(StoreError):  # The next checkpoint deletes them then.
            self.store.remove(names)

    def keep_copies(self, names: Collection[str] = ()) -> None:
        if not names:
            shutil.rmtree(self._copies, ignore_errors=True)
        for path in self._copies.glob("*"):
            if path.name not in names:
                path.unlink()


class RunCheckpoints:
    """Saves the checkpoints of one run. Each member calls `save` after the same step, on a thread that may wait."""

    def __init__(self, checkpoints: Checkpoints, run: Run, on_saved: Callable[[], None]) -> None:
        self._checkpoints, self._run, self._on_saved, self._saves = checkpoints, run, on_saved, 0
        self._kept = [run.start.checkpoint]  # oldest first
        self.is_writing_file = False
        self.last_name: str | None = None  # that of the latest save's checkpoint, unless it has failed
        self._chain = SnapshotChain(lambda saved: checkpoints.write_file(run.start.number, saved), checkpoints.open)

    @property
    def takes_changes(self) -> bool:
        return self._chain.accepts_incremental

    def save(self, saved: RunnerCheckpoint, confirm_membership: Callable[[], None]) -> int:
        """Returns the bytes that this member has written, once the checkpoint counts. Raises StoreError if it fails."""
        own: SerializedTree = {}
        run, size, self.last_name = self._run, 0, None
        self._saves = number = self._saves + 1
        if not run.is_leader:  # These parts are the same for all members.
            omitted: Any = None
            saved = replace(saved, buffer=omitted, reader=None, engine=replace(saved.engine, aggregator=None))
        try:
            self.is_writing_file = True
            size = self._chain.append(saved)
        except (OSError, MemoryError, StoreError, CorruptSnapshotError) as error:
            own["failure"] = str(error) or "out of memory"
        finally:
            self.is_writing_file = False
        own["files"] = [file.name for file in self._chain.files]
        if run.is_leader:
            members = [each or own for each in run.gather(_SAVED, number)]
            run.share(_COMMITTED, number, outcome := self._commit(members, saved.erasure_count, confirm_membership))
        else:
            run.share(_SAVED, number, own)
            outcome = run.receive(_COMMITTED, number, 0)
        if outcome["may_count"]:
            self._checkpoints.keep_copies(own["files"])
        else:  # Otherwise each failed save would leave a whole snapshot behind.
            self._checkpoints.discard(own["files"][-1:])
        if outcome["failure"]:
            raise StoreError(outcome["failure"])
        self._on_saved()
        self.last_name = outcome["name"]
        return size

    def _commit(
        self, members: Sequence[SerializedTree], erasures: int, confirm_membership: Callable[[], None]
    ) -> SerializedTree:
        checkpoints, number, may_count = self._checkpoints, self._run.start.number, False
        files = [each["files"] for each in members]
        try:
            if failure := next((each["failure"] for each in members if "failure" in each), None):
                raise StoreError(failure)
            has_later_run = checkpoints.next_run(checkpoints.store.files()) > number + 1
            confirm_membership()
            if has_later_run:
                raise StoreError(f"another group also uses {checkpoints.store.name}: give each its own fleet_dir")
            may_count = True
            newest = checkpoints.commit(number, self._saves, files, erasures, self._kept[-1]["origin"])
            # In case of damage, it keeps those back to one that shares no file with the newest. But none is kept that
            # may hold a user who has been erased since.
            older = [each for each in self._kept if each["erasures"] == erasures]
            apart = [index for index, each in enumerate(older) if _files_of(each).isdisjoint(_files_of(newest))]
            self._kept = [*older[max(apart, default=0) :], newest]
            checkpoints.prune(self._kept, number)
        except StoreError as error:
            return {"failure": str(error), "may_count": may_count}
        return {"failure": None, "may_count": True, "name": newest["name"]}


def _files_of(checkpoint: SerializedTree) -> set[str]:
    return {checkpoint["name"], *(name for names in checkpoint["files"] for name in names)}
