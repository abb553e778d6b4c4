"""Converts typed checkpoints to the serialized tree that a snapshot file holds, and back.

A checkpoint is a dataclass whose type hints describe everything that is saved. Its serialized tree consists of nested
dicts whose leaves are arrays and JSON values.

- A field is saved under its name, or under the key in its `SnapshotKey` annotation. A key never changes within a file
  format, so a field that is renamed keeps its old key: `row_count: Annotated[int, SnapshotKey("rows")]`.
- Lists and tuples are saved by position as JSON, so they cannot contain arrays.
- Expensive work is deferred. A function without parameters may stand for any subtree, and is called only when that
  subtree is written. Capturing a checkpoint is therefore fast, and writing needs memory for one subtree at a time.
"""

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeAliasType, get_args, get_origin, get_type_hints

import numpy as np

from streamer.columnar.columns import Array, Columns

type SerializedTree = dict[str, Any]
type Deferred[Value] = Callable[[], Value]


@dataclasses.dataclass(frozen=True)
class SnapshotKey:
    """Annotates a dataclass field with its key in snapshot files."""

    key: str
    omit_if_none: bool = False  # If true, the key is absent from the file while the field is None.
    is_optional: bool = False  # If true, a file may lack the key, and the field then has its default.


class SavedField(NamedTuple):
    name: str
    value_type: Any
    key: str
    omit_if_none: bool
    is_optional: bool


class Chunks[Chunk: Columns](list[Chunk]):
    """One or more immutable chunks that are saved as their concatenation, and are loaded as a single chunk.

    Concatenating is slow, so it is deferred: calling the list returns its serialized tree.
    """

    def __call__(self) -> Any:
        return serialize(type(self[0]).concat(self))


def serialize(value: Any) -> Any:
    """Returns the serialized tree of `value`. Arrays are shared, and deferred values stay deferred."""
    if isinstance(value, Chunks):
        return value
    if dataclasses.is_dataclass(value):
        return {
            field.key: serialize(getattr(value, field.name))
            for field in get_saved_fields(value.__class__)
            if not (field.omit_if_none and getattr(value, field.name) is None)
        }
    if isinstance(value, dict):
        return {str(key): serialize(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [serialize(child) for child in value]
    if callable(value):
        return lambda: serialize(value())
    return value


def deserialize[Checkpoint](checkpoint_type: type[Checkpoint], tree: Any) -> Checkpoint:
    """Builds a checkpoint from its serialized tree. Only the fields that are declared `Deferred` stay deferred."""
    checkpoint: Checkpoint = _deserialize_value(checkpoint_type, tree)
    return checkpoint


def copy_containers[Checkpoint](checkpoint: Checkpoint) -> Checkpoint:
    """Returns `checkpoint` with copies of its dicts and lists, so that their owners can go on changing the originals.

    Arrays, columns and deferred values are shared.
    """
    value: Any = checkpoint
    if isinstance(value, Chunks | Columns):
        return checkpoint
    if isinstance(value, dict):
        value = {key: copy_containers(child) for key, child in value.items()}
    elif isinstance(value, list):
        value = [copy_containers(child) for child in value]
    elif dataclasses.is_dataclass(value):
        fields = get_saved_fields(value.__class__)
        value = value.__class__(**{field.name: copy_containers(getattr(value, field.name)) for field in fields})
    copied: Checkpoint = value
    return copied


def load_deferred[Checkpoint](checkpoint: Checkpoint) -> Checkpoint:
    """Returns a copy of `checkpoint` as it would be read from a file, with every deferred value already in memory."""
    return deserialize(type(checkpoint), evaluate_tree(serialize(checkpoint)))


def evaluate_tree(tree: Any) -> Any:
    """Returns a copy of the serialized `tree` in which each deferred subtree is replaced by its result."""
    if callable(tree):
        return evaluate_tree(tree())
    if isinstance(tree, dict):
        return {key: evaluate_tree(subtree) for key, subtree in tree.items()}
    return tree


def extract_arrays(tree: Any, on_array: Callable[[list[str], Array], None], path: Sequence[str] = ()) -> Any:
    """Passes each array and its key path to `on_array`, and returns the JSON-compatible tree with None for each array.

    Deferred subtrees are evaluated one at a time, so only one of their results is in memory.
    """
    if callable(tree):
        return extract_arrays(tree(), on_array, path)
    if isinstance(tree, dict):
        return {key: extract_arrays(subtree, on_array, [*path, str(key)]) for key, subtree in tree.items()}
    if not isinstance(tree, np.ndarray):
        return tree
    on_array(list(path), tree)
    return None


def insert_array(tree: SerializedTree, path: Sequence[str], array: Array | Deferred[Array]) -> None:
    """Puts an array that `extract_arrays` has removed back at its key path."""
    parent = functools.reduce(operator.getitem, path[:-1], tree)
    parent[path[-1]] = array


@functools.cache
def get_saved_fields(dataclass_type: Any) -> tuple[SavedField, ...]:
    """Returns the fields of a dataclass. A generic one may come with its arguments, as in `RaggedArray[Array]`."""
    origin = get_origin(dataclass_type) or dataclass_type
    type_arguments = dict(zip(getattr(origin, "__parameters__", ()), get_args(dataclass_type), strict=False))
    hints = get_type_hints(origin, include_extras=True)
    saved_fields = []
    for field in dataclasses.fields(origin):
        hint = hints[field.name]
        value_type, *metadata = get_args(hint) if get_origin(hint) is Annotated else [hint]
        annotation = next((item for item in metadata if isinstance(item, SnapshotKey)), SnapshotKey(field.name))
        value_type = type_arguments.get(value_type, value_type)
        saved_fields.append(
            SavedField(field.name, value_type, annotation.key, annotation.omit_if_none, annotation.is_optional)
        )
    return tuple(saved_fields)


def split_type(value_type: Any) -> tuple[Any, tuple[Any, ...]]:
    """Returns the origin and the arguments of a type hint. Aliases other than `Deferred` are expanded."""
    origin = get_origin(value_type) or value_type
    arguments = get_args(value_type)
    if isinstance(origin, TypeAliasType) and origin is not Deferred:
        return split_type(origin.__value__[arguments] if arguments else origin.__value__)
    return origin, arguments


def _deserialize_value(value_type: Any, tree: Any) -> Any:
    return _build_deserializer(value_type)(tree)


@functools.cache
def _build_deserializer(value_type: Any) -> Callable[[Any], Any]:
    """Returns the function that converts a serialized tree to `value_type`. Each type is inspected only once."""
    origin, arguments = split_type(value_type)
    if origin is Deferred:
        return lambda tree: functools.partial(_deserialize_value, arguments[0], tree)
    convert = _build_converter(value_type)

    def deserialize_subtree(tree: Any) -> Any:
        while callable(tree):
            tree = tree()
        return tree if tree is None or isinstance(tree, np.ndarray) else convert(tree)

    return deserialize_subtree


def _build_converter(value_type: Any) -> Callable[[Any], Any]:
    """Like `_build_deserializer`, for a tree whose root is not deferred, None or an array."""
    origin, arguments = split_type(value_type)
    if origin is UnionType:
        return _build_deserializer(next(argument for argument in arguments if argument is not NoneType))
    if origin is Chunks:
        return lambda tree: Chunks([_deserialize_value(arguments[0], tree)])
    if origin is dict:
        return lambda tree: {arguments[0](key): _deserialize_value(arguments[1], child) for key, child in tree.items()}
    if origin is list or (origin is tuple and arguments[-1] is Ellipsis):
        return lambda tree: origin(_deserialize_value(arguments[0], child) for child in tree)
    if origin is tuple:
        return lambda tree: tuple(map(_deserialize_value, arguments, tree, strict=True))
    if not isinstance(origin, type):
        return evaluate_tree
    if issubclass(origin, tuple):  # a NamedTuple
        element_types = list(get_type_hints(origin).values())
        return lambda tree: origin(*map(_deserialize_value, element_types, tree, strict=False))
    if issubclass(origin, Counter):
        return origin
    if dataclasses.is_dataclass(origin):
        fields = get_saved_fields(origin[arguments] if arguments else origin)  # type: ignore[index]
        return functools.partial(_deserialize_dataclass, origin, fields)
    return evaluate_tree


def _deserialize_dataclass(dataclass_type: type[Any], fields: Sequence[SavedField], tree: SerializedTree) -> Any:
    values = {}
    for field in fields:
        if field.is_optional and field.key not in tree:
            continue
        subtree = tree.get(field.key) if field.omit_if_none else tree[field.key]
        values[field.name] = _deserialize_value(field.value_type, subtree)
    return dataclass_type(**values)
