"""Checkpoints survive serialization, and their keys in snapshot files do not depend on field names."""

from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, Columns, RaggedArray
from streamer.columnar.serialization import (
    Chunks,
    Deferred,
    SnapshotKey,
    copy_containers,
    deserialize,
    evaluate_tree,
    get_saved_fields,
    serialize,
    split_type,
)
from streamer.runtime.checkpoint import RunnerCheckpoint

GOLDEN_KEYS_PATH = Path(__file__).with_name("snapshot_keys.txt")


@dataclass(frozen=True, eq=False)
class Rows(Columns):
    timestamp: Annotated[Array, SnapshotKey("time")]


@dataclass(frozen=True)
class Note:
    message: Annotated[str, SnapshotKey("text")]


class NumberedNote(NamedTuple):
    number: int
    note: Note


type RowsByShard = dict[int, Deferred[Rows | None]]


@dataclass(frozen=True)
class ExampleCheckpoint:
    row_lists: Annotated[Chunks[RaggedArray[Rows]], SnapshotKey("lists")]
    shards: RowsByShard
    notes: list[NumberedNote]
    warning: Annotated[Note | None, SnapshotKey("warning", omit_if_none=True)] = None


def make_checkpoint(load_shard=lambda: None):
    chunks = Chunks(RaggedArray(np.array([0, 1]), Rows(np.array([timestamp]))) for timestamp in (5, 6))
    return ExampleCheckpoint(chunks, {3: load_shard}, [NumberedNote(1, Note("first"))])


def collect_key_paths(value_type, path):
    """Returns the path of each key that `value_type` declares, at any depth. `*` stands for a dict key or an index."""
    origin, arguments = split_type(value_type)
    if is_dataclass(origin):
        children = [(field.value_type, f"{path}/{field.key}") for field in get_saved_fields(value_type)]
    elif isinstance(origin, type) and issubclass(origin, tuple) and origin is not tuple:
        children = [(hint, f"{path}/{index}") for index, hint in enumerate(origin.__annotations__.values())]
    elif origin in (dict, list, tuple):
        children = [(argument, f"{path}/*") for argument in arguments]
    else:
        children = [(argument, path) for argument in arguments]
    key_paths = set() if path.endswith("*") or not path else {path}
    return key_paths.union(*(collect_key_paths(*child) for child in children))


def test_fields_are_saved_under_their_snapshot_keys():
    expected = {
        "lists": {"offsets": [0, 1, 2], "values": {"time": [5, 6]}},
        "shards": {"3": None},
        "notes": [[1, {"text": "first"}]],
    }
    tree = evaluate_tree(serialize(make_checkpoint()))
    np.testing.assert_equal(tree, expected)
    restored = deserialize(ExampleCheckpoint, tree)
    assert restored.row_lists[0].values.timestamp.tolist() == [5, 6]
    assert restored.notes[0].note == Note("first")
    assert restored.warning is None


def test_a_deferred_field_is_evaluated_only_when_it_is_called():
    calls = []

    def load_shard():
        calls.append("loaded")
        return Rows(np.array([7]))

    restored = deserialize(ExampleCheckpoint, serialize(copy_containers(make_checkpoint(load_shard))))
    assert calls == []
    assert restored.shards[3]().timestamp.tolist() == [7]


def test_copy_containers_isolates_a_checkpoint_from_later_changes():
    original = make_checkpoint()
    copied = copy_containers(original)
    original.shards.clear()
    original.notes.clear()
    assert list(copied.shards) == [3]
    assert len(copied.notes) == 1


def test_the_declared_keys_equal_the_golden_list():
    """A renamed field needs a SnapshotKey. Adding or removing a key needs a new file format and a migration."""
    key_paths = collect_key_paths(RunnerCheckpoint, "")
    assert sorted(key_paths) == GOLDEN_KEYS_PATH.read_text().splitlines()
