"""Parses Protobuf payloads into dicts that have only the fields which the mapping uses."""

import base64
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import confluent_kafka.schema_registry.protobuf  # noqa: F401 (it loads the built-in types that schemas may import)
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from streamer.formats.mapping.layout import Layout
from streamer.formats.mapping.paths import FieldPath, get_array_prefix
from streamer.formats.registry.schemas import SchemaDefinition
from streamer.formats.scanning.protobuf_scanner import (
    EMPTY_IS_A_LIST,
    ZERO_IS_ABSENT,
    FieldTree,
    ProtobufProgram,
    is_empty_a_list,
)

type Converter = Callable[[Any], Any]

# Proto3 cannot distinguish an unset scalar from its zero value. For these fields, zero is read as missing.
_ZERO_IS_MISSING_FIELDS = ("timestamp", "request_id", "value")


def build_field_tree(layouts: Sequence[Layout], root: str) -> FieldTree:
    """Returns the tree of the member names in those paths of `layouts` that start at `root`."""
    field_tree: FieldTree = {}

    def insert_path(path: FieldPath) -> FieldTree:
        """Returns the node of `path`. For a path with another root, the node is not attached to the tree."""
        node = field_tree if path[0] == root else {}
        for step in path[1:]:
            if isinstance(step, str):
                node = node.setdefault(step, {})
        return node

    for layout in layouts:
        for path in layout.paths:
            insert_path(path)
        for field in _ZERO_IS_MISSING_FIELDS:
            for path in layout.fields.get(field, ()):
                insert_path(path)[ZERO_IS_ABSENT] = True
        if item_paths := layout.fields.get("items"):
            array_path = get_array_prefix(item_paths[-1])[:-1] or item_paths[-1]
            excluded_names = _find_other_event_fields(array_path, layout, layouts)
            if excluded_names is not None:
                insert_path(array_path)[EMPTY_IS_A_LIST] = excluded_names
    return field_tree


def _find_other_event_fields(array_path: FieldPath, list_layout: Layout, layouts: Sequence[Layout]) -> set[str] | None:
    """Returns the fields next to the items at `array_path` that may make a message an interaction or a fragment.

    Protobuf cannot distinguish an empty repeated field from an unset one. In a message type with none of these fields,
    it is an empty list. Returns None if the message type does not decide that.
    """
    condition_paths = [path for condition in list_layout.conditions for path in condition.paths]
    is_routed_by_items = any(path[: len(array_path)] == array_path for path in condition_paths)
    if is_routed_by_items:
        if len(layouts) == 1:
            return None  # Nothing is known about the topic's other messages.
        other_paths = [path for layout in layouts for path in layout.fields["item_id"]]
    elif condition_paths:  # The filter excludes interactions, so only fragments remain.
        other_paths = list(list_layout.fields["rank" if list_layout.needs_rank else "item_id"])
    else:  # Every message of the topic is a list.
        other_paths = []

    depth = len(array_path) - 1
    sibling_paths = [path for path in other_paths if len(path) > depth and path[:depth] == array_path[:depth]]
    if is_routed_by_items and len(sibling_paths) < len(other_paths):
        return None
    return {path[depth] for path in sibling_paths}


class ProtobufFile:
    """A registered schema, loaded with its imports into a private descriptor pool."""

    def __init__(self, definition: SchemaDefinition) -> None:
        self._pool = descriptor_pool.DescriptorPool()
        self._loaded_names: set[str] = set()
        for name, encoded_descriptor in {**definition.references, "registered.proto": definition.text}.items():
            file = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(encoded_descriptor))
            file.name = name
            self._load_file(file)
        self._main_file = file

    def build_parser(
        self, type_indices: Sequence[int], field_tree: FieldTree, program: ProtobufProgram
    ) -> tuple[Converter, int]:
        """Adds one message type to `program`. Returns its parser, and its entry point or -1 if it cannot be scanned.

        `type_indices` has the type's index in the file, followed by its index at each level of nesting.
        """
        name_parts = [self._main_file.package]
        message_types = self._main_file.message_type
        for index in type_indices:
            name_parts.append(message_types[index].name)
            message_types = message_types[index].nested_type
        descriptor = self._pool.FindMessageTypeByName(".".join(filter(None, name_parts)))
        parse_payload = message_factory.GetMessageClass(descriptor).FromString
        convert_message = _make_message_converter(descriptor, field_tree)
        entry_point = -1
        with suppress(NotImplementedError, RecursionError):
            entry_point = program.add_schema(descriptor, field_tree)
        return lambda payload: convert_message(parse_payload(payload)), entry_point

    def _load_file(self, file: Any) -> None:
        """Adds `file` to the pool, after the built-in files that it imports."""
        for name in file.dependency:
            if name not in self._loaded_names:
                built_in_descriptor = descriptor_pool.Default().FindFileByName(name).serialized_pb
                self._load_file(descriptor_pb2.FileDescriptorProto.FromString(built_in_descriptor))
        if file.name not in self._loaded_names:
            self._pool.Add(file)
            self._loaded_names.add(file.name)


def _make_message_converter(descriptor: Any, field_tree: FieldTree) -> Converter:
    """Returns a function that converts a message to a dict, or a well-known type to the value that it represents."""
    if descriptor.full_name == "google.protobuf.Timestamp":
        return lambda timestamp: timestamp.seconds * 1000 + timestamp.nanos // 1_000_000
    if descriptor.file.name == "google/protobuf/wrappers.proto":
        return attrgetter("value")
    if descriptor.file.name == "google/protobuf/struct.proto":
        return lambda message: json_format.MessageToDict(message)
    getters = [
        (name, _make_field_getter(field, field_tree[name]))
        for field in descriptor.fields
        for name in {field.name, field.json_name} & field_tree.keys()
    ]
    return lambda message: {name: get_value(message) for name, get_value in getters}


def _make_value_converter(field: Any, field_tree: FieldTree) -> Converter | None:
    """Returns a function that converts one value of `field`, or None if it needs no conversion."""
    if field.message_type:
        return _make_message_converter(field.message_type, field_tree)
    if field.enum_type:
        names_by_number = {value.number: value.name for value in field.enum_type.values}
        return lambda number: names_by_number.get(number, number)
    return None


def _make_field_getter(field: Any, field_tree: FieldTree) -> Converter:
    """Returns a function that gets the converted value of `field` from a message, or None if it is missing."""
    name = field.name
    get_value = attrgetter(name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        value_field = field.message_type.fields_by_name["value"]
        converters = {
            key: _make_value_converter(value_field, subtree) or _return_unchanged
            for key, subtree in field_tree.items()
            if isinstance(key, str)
        }
        return lambda message: {
            key: converters[key](value) for key, value in get_value(message).items() if key in converters
        }
    convert_value = _make_value_converter(field, field_tree)
    if field.is_repeated:
        empty_value: list[Any] | None = [] if is_empty_a_list(field, field_tree) else None
        if convert_value:
            return lambda message: list(map(convert_value, get_value(message))) or empty_value
        return lambda message: get_value(message)[:] or empty_value
    if field.has_presence:
        convert_present_value = convert_value or _return_unchanged
        return lambda message: convert_present_value(get_value(message)) if message.HasField(name) else None
    if convert_value:
        return lambda message: convert_value(get_value(message))
    if ZERO_IS_ABSENT in field_tree:
        return lambda message: get_value(message) or None
    return get_value


def _return_unchanged(value: Any) -> Any:
    return value
