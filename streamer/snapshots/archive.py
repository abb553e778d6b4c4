"""The snapshot file format: a NumPy `.npz` archive with a CRC-32 for each member. Nothing is pickled.

- The member `manifest` is JSON with the format version, the serialized tree without its arrays, and the key path of
  each array. The arrays are the members `0`, `1` and so on.
- The tree is that of a RunnerCheckpoint, with two more keys: `id` identifies the file, and `follows` is the id of the
  file that an incremental snapshot continues.
- In an incremental snapshot, the string "unchanged" stands for a subtree that is the same as in the preceding file.

`write_snapshot` and `SnapshotReader` work with checkpoints. The `*_archive` functions below them work with any tree.
"""

import functools
import io
import json
import weakref
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, Columns
from streamer.columnar.serialization import (
    Chunks,
    SerializedTree,
    deserialize,
    evaluate_tree,
    extract_arrays,
    insert_array,
    serialize,
)
from streamer.engine.checkpoint.merge import SavedUsers
from streamer.engine.checkpoint.user_records import UserShards
from streamer.engine.memory.id_table import IdTableCheckpoint
from streamer.errors import StateError, StreamerError
from streamer.runtime.checkpoint import RunnerCheckpoint
from streamer.snapshots.migrations import FORMAT_VERSION, migrate_file, migrate_merged_snapshot

_UNCHANGED = "unchanged"

type KeyPath = tuple[str, ...]
type ChunkReferences = dict[KeyPath, list[weakref.ref[Columns]]]


class CorruptSnapshotError(Exception):
    """A snapshot file is truncated or missing, or fails its checksum."""

    def __init__(self, path: str, cause: object) -> None:
        super().__init__(f"{path} is corrupt: {cause}")
        self.file_name = path.rpartition("/")[2]


class Snapshot(NamedTuple):
    """The content of one file."""

    checkpoint: RunnerCheckpoint
    id: str | None = None
    predecessor_id: str | None = None  # None in a full snapshot
    unchanged_paths: Collection[KeyPath] = ()  # the subtrees to omit, because the predecessor has them


def write_snapshot(file: IO[bytes], snapshot: Snapshot) -> None:
    """Evaluates and writes the checkpoint's deferred values one at a time."""
    tree = serialize(snapshot.checkpoint) | {"id": snapshot.id, "follows": snapshot.predecessor_id}
    for *parent_path, key in snapshot.unchanged_paths:
        functools.reduce(dict.__getitem__, parent_path, tree)[key] = _UNCHANGED
    write_archive(file, tree)


def collect_chunk_references(checkpoint: RunnerCheckpoint) -> ChunkReferences:
    """Returns weak references to the non-empty chunks of each `Chunks` value in `checkpoint`, by key path."""
    references: ChunkReferences = {}

    def visit_subtree(subtree: Any, path: KeyPath) -> None:
        if isinstance(subtree, dict):
            for key, child in subtree.items():
                visit_subtree(child, (*path, key))
        elif isinstance(subtree, Chunks):
            references[path] = [weakref.ref(chunk) for chunk in subtree if len(chunk)]

    visit_subtree(serialize(checkpoint), ())
    return references


class SnapshotReader:
    """An open snapshot file. Arrays are read on demand, so `file` must stay open until all needed values are loaded."""

    def __init__(self, file: IO[bytes], name: str, predecessor: SnapshotReader | None = None) -> None:
        """`name` is for error messages. `predecessor` supplies the subtrees that this file marks as unchanged."""
        tree, self.format_version = open_archive(file, name)
        self.id: str | None = tree.get("id")
        self.predecessor_id: str | None = tree.get("follows")
        self._tree: SerializedTree = _fill_unchanged(tree, predecessor._tree) if predecessor else tree

    def load_checkpoint(self) -> RunnerCheckpoint:
        """Reads everything but the fields that are declared `Deferred`. See also `migrate_checkpoint`."""
        return deserialize(RunnerCheckpoint, self._tree)

    def get_saved_users(self) -> SavedUsers:
        """Reads no array. Merging needs nothing else from the older files of a chain."""
        engine = self._tree["engine"]
        shards_type: Any = UserShards
        load_item_ids = functools.partial(deserialize, IdTableCheckpoint, engine["state"]["item_ids"])
        return SavedUsers(deserialize(shards_type, engine["users"]), load_item_ids)


def migrate_checkpoint(checkpoint: RunnerCheckpoint, format_version: int) -> RunnerCheckpoint:
    """Converts a full checkpoint with all shards from the `format_version` of its readers to the current format."""
    if format_version == FORMAT_VERSION:
        return checkpoint
    return deserialize(RunnerCheckpoint, migrate_merged_snapshot(serialize(checkpoint), format_version))


def write_archive(file: IO[bytes], tree: SerializedTree) -> None:
    array_paths: list[list[str]] = []

    def write_member(member_name: str, array: Array) -> None:
        with archive.open(f"{member_name}.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array(member, array, allow_pickle=False)

    def append_array(path: list[str], array: Array) -> None:
        write_member(str(len(array_paths)), array)
        array_paths.append(path)

    with zipfile.ZipFile(file, "w") as archive:
        manifest = {"format": FORMAT_VERSION, "tree": extract_arrays(tree, append_array), "arrays": array_paths}
        write_member("manifest", np.frombuffer(json.dumps(manifest, default=np.generic.item).encode(), np.uint8))


def open_archive(file: IO[bytes], name: str) -> tuple[SerializedTree, int]:
    """Returns the result of `migrate_file`. The tree's arrays are deferred, and can be read while `file` is open."""

    def read_member(member_name: str) -> Array:
        with _translate_read_errors(name):
            content = archive.read(f"{member_name}.npy")  # zipfile verifies the checksum only at the member's end.
            return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)

    with _translate_read_errors(name):
        archive = zipfile.ZipFile(file)
        manifest = json.loads(read_member("manifest").tobytes())
        if manifest["format"] > FORMAT_VERSION:
            raise StateError(
                f"{name} has format {manifest['format']}, and this version of streamer reads up to {FORMAT_VERSION}. "
                "Upgrade streamer, or give it another state_dir."
            )
        tree: SerializedTree = manifest["tree"]
        for index, path in enumerate(manifest["arrays"]):
            insert_array(tree, path, functools.partial(read_member, str(index)))
    return migrate_file(tree, manifest["format"])


def check_archive(file: IO[bytes], name: str) -> None:
    """Verifies the checksum of every member. Raises CorruptSnapshotError if one does not match."""
    with _translate_read_errors(name):
        if zipfile.ZipFile(file).testzip():
            raise ValueError("a checksum does not match")


def read_archive(file: IO[bytes], name: str) -> SerializedTree:
    """Returns the tree in the current layout, with all arrays in memory."""
    deferred_tree, _ = open_archive(file, name)
    tree: SerializedTree = evaluate_tree(deferred_tree)
    return tree


def _fill_unchanged(subtree: Any, predecessor_subtree: Any) -> Any:
    if not isinstance(predecessor_subtree, dict):
        return subtree
    if isinstance(subtree, dict):
        return {key: _fill_unchanged(child, predecessor_subtree.get(key)) for key, child in subtree.items()}
    return predecessor_subtree if isinstance(subtree, str) and subtree == _UNCHANGED else subtree


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except StreamerError, MemoryError, CorruptSnapshotError:
        raise
    except Exception as error:  # zipfile and NumPy raise many types of error, depending on which byte is wrong.
        raise CorruptSnapshotError(name, error) from error
