"""Where a worker's state lives: in its own folder, or with a fleet.

A member's folder holds `fleet.json`, which says where the state has gone.
"""

import hashlib
import inspect
import json
import logging
import socket
import tempfile
from pathlib import Path

from streamer.columnar.serialization import SerializedTree
from streamer.engine.shards import ALL_SHARDS
from streamer.errors import StreamerError
from streamer.fleet.run_checkpoints import Checkpoints
from streamer.fleet.store import Store
from streamer.runtime.checkpoint import RunnerCheckpoint
from streamer.runtime.plugins import load_custom_formulas
from streamer.settings import Settings
from streamer.settings.drift import DriftSettings
from streamer.settings.launch import LaunchSettings
from streamer.settings.reading import ReadingSettings
from streamer.settings.scoring import ScoringSettings
from streamer.snapshots.archive import CorruptSnapshotError
from streamer.snapshots.atomic_write import atomic_write
from streamer.snapshots.directory import SnapshotDirectory

log = logging.getLogger(__name__)
_NOTE = "fleet.json"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def peek_at_fleet(folder: Path) -> RunnerCheckpoint | None:
    """Returns the whole saved state of the fleet that this folder's worker is in, if any. It changes no file."""
    if not (note := folder / _NOTE).exists():
        return None
    with tempfile.TemporaryDirectory() as no_copies:
        checkpoints = Checkpoints(Store(json.loads(note.read_text())["fleet_dir"]), Path(no_copies))
        if not checkpoints.names(files := checkpoints.store.files()):
            return None
        try:
            return checkpoints.load(checkpoints.newest_sound(files), ALL_SHARDS)
        except CorruptSnapshotError as error:
            raise StreamerError(f"{error}. If the fleet has just replaced that file, try again.") from None


class Home:
    def __init__(self, settings: Settings, folder: SnapshotDirectory) -> None:
        if bool(settings.fleet_dir) != bool(settings.fleet_topic):
            raise StreamerError("a fleet needs both fleet_dir and fleet_topic")
        self.snapshot_directory, self._settings, self.note = folder, settings, folder.path / _NOTE
        self._noted = noted = json.loads(self.note.read_text()) if self.note.exists() else {}
        newest = folder.full_snapshot_paths[-1].stat() if folder.full_snapshot_paths else None
        # A snapshot that came after the note is a backup or a backfill, which the user wants to go on from.
        if noted and newest and newest.st_ctime_ns > self.note.stat().st_ctime_ns and not self.has_left:
            self.note.unlink()
            noted.clear()
        if noted and not settings.fleet_dir and noted["group"] != settings.group:
            raise StreamerError(
                f"the state of {folder.path} is with the fleet of the group {noted['group']}. Set group to that, or "
                "use another state_dir."
            )
        # The folder is locked, so no other living worker has this name, even one that started from a copy.
        name = _digest(socket.gethostname(), folder.path.resolve(), folder.path.stat().st_ino)
        url, self.topic = settings.fleet_dir or noted.get("fleet_dir"), settings.fleet_topic or noted.get("fleet_topic")
        self.checkpoints = Checkpoints(Store(url), folder.path / "shards") if url else None
        # This names the snapshot that the worker brings to a fleet. It is None if there is none, or once it has moved.
        self.brought = _digest(name, newest.st_mtime_ns) if newest and (not noted or self.has_left) else None
        topics = sorted(settings.interactions_topic), sorted(settings.recommendations_topic)
        is_member = self.checkpoints and settings.fleet_dir
        self.fleet = _digest(self.store.name, self.topic, topics, _shared_settings(settings)) if is_member else None
        self.instance = f"streamer-{_digest(name, self.fleet, topics)}"

    @property
    def store(self) -> Store:
        assert self.checkpoints
        return self.checkpoints.store

    @property
    def has_left(self) -> bool:
        """Whether the state is back in this worker's folder, while the store may still hold it too."""
        return "has_left" in self._noted

    def refusal(self) -> StreamerError:
        return StreamerError(
            f"both {self.snapshot_directory.path} and the fleet in {self.store.name} have state. "
            "To keep this worker's, stop the fleet, empty fleet_dir and start this worker first. "
            "To keep the fleet's, use an empty state_dir."
        )

    def absence(self) -> str:
        return (
            f"this worker's state went to a fleet, but {self.store.name} holds none. Check fleet_dir, or start the "
            f"worker that took the state back. To do without it, delete {self.note}."
        )

    def settle_in_fleet(self) -> None:
        """Call it once the fleet has saved a checkpoint with this worker in it."""
        self._write_note({"fleet_dir": self.store.url, "fleet_topic": self.topic, "group": self._settings.group})
        self.snapshot_directory.delete_snapshots()  # No later erasure would reach these snapshots.
        if self.brought:
            log.info("the state is now kept in %s", self.store.name)
        self.brought = None

    def leave_fleet(self, saved: RunnerCheckpoint) -> None:
        """Afterwards the caller must empty the store, and then delete the note."""
        try:
            self.snapshot_directory.write_checkpoint(saved)
            self._write_note(self._noted | {"has_left": True})
        except OSError as error:
            raise StreamerError(
                f"cannot write a snapshot in {self.snapshot_directory.path}: {error.strerror}"
            ) from None

    def _write_note(self, note: SerializedTree) -> None:
        if note != self._noted:
            with atomic_write(self.note, self.note.with_suffix(".partial")) as file:
                file.write(json.dumps(note).encode())
            self._noted = note


def _shared_settings(settings: Settings) -> list[object]:
    """Returns what must be the same for all members, because their figures are added together."""
    groups = DriftSettings, LaunchSettings, ReadingSettings, ScoringSettings
    names = ["control", "variant_label", *(name for group in groups for name in inspect.get_annotations(group))]
    return [*(getattr(settings, name) for name in names), *(formula.name for formula in load_custom_formulas(settings))]
