"""The snapshot directory: retention, corrupt files, write failures and its lock."""

import errno
import io
import os
import stat
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from streamer.columnar.serialization import evaluate_tree, serialize
from streamer.engine.engine import Engine
from streamer.errors import StreamerError
from streamer.runtime.runner import Runner
from streamer.settings import Settings
from streamer.snapshots import archive
from streamer.snapshots.archive import CorruptSnapshotError, check_archive, read_archive, write_archive
from streamer.snapshots.directory import SnapshotDirectory


@pytest.fixture
def directory(tmp_path):
    with SnapshotDirectory(tmp_path / "state") as directory:
        yield directory


def make_checkpoint(version):
    """Returns an empty state that has `version` in a JSON value, and multiples of it in an array."""
    checkpoint = Runner(Engine(Settings())).create_checkpoint()
    engine = replace(checkpoint.engine, erased_user_keys=np.arange(5) * version)
    return replace(checkpoint, settings={"version": version}, engine=engine)


def read_version(directory):
    return directory.read_checkpoint().settings["version"]


def flip_bit(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


def test_the_newest_snapshot_is_read_and_two_are_retained_with_owner_only_permissions(directory):
    assert directory.read_checkpoint() is None
    for version in range(4):
        directory.write_checkpoint(make_checkpoint(version))
    assert directory.read_checkpoint().engine.erased_user_keys.tolist() == [0, 3, 6, 9, 12]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (directory.path, *directory.full_snapshot_paths)]
    assert modes == [0o700, 0o600, 0o600]


def test_a_flipped_bit_at_any_offset_is_detected_or_harmless():
    tree = {"number": 2, "nested": {"array": np.arange(5), "empty": {}}}
    write_archive(file := io.BytesIO(), tree)
    content = file.getvalue()
    harmless_count = 0
    for offset in range(len(content)):
        file = io.BytesIO(flip_bit(content, offset))
        with suppress(CorruptSnapshotError):
            check_archive(file, "snapshot")
            np.testing.assert_equal(read_archive(file, "snapshot"), tree)
            harmless_count += 1
    assert harmless_count < len(content)


@pytest.mark.slow
def test_a_corrupt_snapshot_falls_back_to_the_previous_one(directory):
    checkpoints = {version: make_checkpoint(version) for version in (1, 2)}
    for checkpoint in checkpoints.values():
        directory.write_checkpoint(checkpoint)
    newest_path = directory.full_snapshot_paths[-1]
    content = newest_path.read_bytes()
    flipped_contents = (flip_bit(content, offset) for offset in range(0, len(content), len(content) // 50))
    versions = []
    for corrupt_content in (b"", content[:-30], *flipped_contents):
        newest_path.write_bytes(corrupt_content)
        checkpoint = directory.read_checkpoint()
        versions.append(checkpoint.settings["version"])
        np.testing.assert_equal(
            evaluate_tree(serialize(checkpoint)), evaluate_tree(serialize(checkpoints[versions[-1]]))
        )
    assert versions[:2] == [1, 1]
    assert 1 in versions[2:]


def test_a_corrupt_snapshot_does_not_evict_the_intact_one(directory):
    directory.write_checkpoint(make_checkpoint(1))
    for version in (2, 3):
        directory.write_checkpoint(make_checkpoint(version))
        directory.full_snapshot_paths[-1].write_bytes(b"junk")
        assert read_version(directory) == 1


def test_reading_keeps_failing_while_every_snapshot_is_corrupt(directory):
    directory.write_checkpoint(make_checkpoint(1))
    directory.full_snapshot_paths[0].write_bytes(b"junk")
    for _ in range(2):
        with pytest.raises(StreamerError, match="every snapshot"):
            directory.read_checkpoint()


def test_a_pickle_is_never_loaded(directory):
    with (directory.path / "snapshot-0000000001.npz").open("wb") as file:
        np.savez(file, manifest=np.array([{"format": 1}], object))
    with pytest.raises(StreamerError, match="corrupt"):
        directory.read_checkpoint()


def test_a_newer_format_is_refused_and_its_file_is_kept(directory, monkeypatch):
    directory.write_checkpoint(make_checkpoint(1))
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", archive.FORMAT_VERSION + 1)
        directory.write_checkpoint(make_checkpoint(2))
    with pytest.raises(StreamerError, match="Upgrade streamer"):
        directory.read_checkpoint()
    assert len(directory.full_snapshot_paths) == 2


def test_a_full_disk_leaves_the_previous_snapshot_intact(directory, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    directory.write_checkpoint(make_checkpoint(1))
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        directory.write_checkpoint(make_checkpoint(2))
    assert read_version(directory) == 1
    assert len(list(directory.path.iterdir())) == 2


def test_a_locked_directory_cannot_be_opened_again(directory):
    with pytest.raises(StreamerError, match="another streamer"), SnapshotDirectory(directory.path):
        pass
