"""Writes a tape of the requested fields of Protobuf messages. The scanner accepts nothing that the library rejects.

It leaves a message to the library if a requested field occurs more than once, other than as consecutive elements, or
holds bytes, a wrapper or a Struct. It also does so for every message of a type that has a requested map, a required
field or extensions.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.intrinsics import load_word
from streamer.columnar.jit import inline_helper, kernel, kernel_helper
from streamer.columnar.varint import MAX_VARINT32_BYTES, decode_zigzag, read_varint
from streamer.formats.scanning.binary import MAX_DEPTH, Program, ScanRules, classify_string
from streamer.formats.scanning.names import IGNORED_NAME
from streamer.formats.scanning.tape import (
    ARRAY,
    EMPTY_TEXT,
    FLOAT,
    INTEGER,
    NEEDS_PARSER,
    NULL,
    OBJECT,
    OTHER,
    SYMBOL,
    TAPE_FULL,
    UNNAMED,
    ScanBuffers,
    scan_messages,
)

# A tree of the field names to read from a message. Its integer keys are the two flags below.
type FieldTree = dict[Any, Any]
# Without `optional`, proto3 cannot tell an unset field from its default.
ZERO_IS_ABSENT = 0
EMPTY_IS_A_LIST = 1  # Its value is a set of field names; see `is_empty_a_list`.

# Protobuf's type numbers, followed by three that only this scanner uses.
_DOUBLE, _FLOAT, _INT64, _UINT64, _INT32, _FIXED64, _FIXED32, _BOOL, _STRING, _GROUP, _MESSAGE, _BYTES = range(1, 13)
_UINT32, _ENUM, _SFIXED32, _SFIXED64, _SINT32, _SINT64, _TIMESTAMP, _UNSUPPORTED, _UNKNOWN = range(13, 22)
_VARINT, _EIGHT_BYTES, _LENGTH_DELIMITED, _START_GROUP, _FOUR_BYTES = 0, 1, 2, 3, 5
_WIRE_TYPES = {
    **dict.fromkeys((_DOUBLE, _FIXED64, _SFIXED64), _EIGHT_BYTES),
    **dict.fromkeys((_FLOAT, _FIXED32, _SFIXED32), _FOUR_BYTES),
    **dict.fromkeys((_STRING, _MESSAGE, _BYTES), _LENGTH_DELIMITED),
    _GROUP: _START_GROUP,
}
_DEFAULT_KINDS = {_DOUBLE: FLOAT, _FLOAT: FLOAT, _BOOL: SYMBOL, _ENUM: SYMBOL, _STRING: EMPTY_TEXT}
# A row describes one field. `first` and `size` are the range of the rows of a message's fields, or of an enum's values.
# The row of an enum value has its number in `tag` and its symbol index in `first`. `seen_bit` identifies the field, or
# its oneof, in a frame's `seen_mask`. An unset field gets a node of `default_kind`, unless that is 0.
_COLUMNS = ("tag", "type", "first", "size", "name", "seen_bit", "is_repeated", "zero_is_absent", "default_kind")
_ROW = np.dtype([(name, np.int64) for name in _COLUMNS])
# A frame is an open message. `row` is its latest field. `array_node` is that field's node if it is repeated, or else 0.
_FRAME = np.dtype([(name, np.int64) for name in ("first", "size", "end", "node", "seen_mask", "row", "array_node")])
_UNKNOWN_ROW = 0
_MAX_REQUESTED_FIELDS = 62  # Each takes one bit of `seen_mask`.
_MAX_NODES_PER_FRAME = 64  # Closing a frame may write a default for each requested field.


class ProtobufProgram(Program):
    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(_scan_batch, names, _ROW, _FRAME)
        self.rows.append((0, _UNKNOWN, 0, 0, IGNORED_NAME, 0, 0, 0, 0))

    def add_schema(self, descriptor: Any, requested: FieldTree) -> int:
        """Returns the row at which messages of this type start. Raises NotImplementedError if it is not supported."""
        if _classify_message_type(descriptor) != _MESSAGE:
            raise NotImplementedError
        self.rows.append((0, _MESSAGE, *self._compile_message(descriptor, requested, {}), UNNAMED, 0, 0, 0, 0))
        self.publish_rows()
        return len(self.rows) - 1

    def _compile_message(self, descriptor: Any, requested: FieldTree, ignored_types: dict[str, int]) -> tuple[int, int]:
        """Adds a row for each field, in the order of their numbers. Returns the first row and the row count.

        `ignored_types` has the first row of each type with no requested field, since such a type may contain itself.
        """
        fields = sorted(descriptor.fields, key=lambda field: field.number)
        if not requested and descriptor.full_name in ignored_types:
            return ignored_types[descriptor.full_name], len(fields)
        first_row = self.reserve_rows(len(fields))
        if not requested:
            ignored_types[descriptor.full_name] = first_row
        requested_names = [{field.name, field.json_name} & requested.keys() for field in fields]
        requested_fields = [field for field, names in zip(fields, requested_names, strict=True) if names]
        groups = list(dict.fromkeys(map(_get_presence_group, requested_fields)))
        has_field_with_two_names = any(len(names) > 1 for names in requested_names)
        if descriptor.is_extendable or len(groups) > _MAX_REQUESTED_FIELDS or has_field_with_two_names:
            raise NotImplementedError
        for row, (field, names) in enumerate(zip(fields, requested_names, strict=True), first_row):
            group = _get_presence_group(field)
            seen_bit = 1 << groups.index(group) if group in groups else 0
            self.rows[row] = self._compile_field(field, next(iter(names), None), requested, seen_bit, ignored_types)
        return first_row, len(fields)

    def _compile_field(
        self, field: Any, name: str | None, parent_requested: FieldTree, seen_bit: int, ignored_types: dict[str, int]
    ) -> tuple[int, ...]:
        """Returns the row of `field`. `name` is the name by which it is requested, or None if it is ignored."""
        requested = parent_requested.get(name, {})
        field_type = field.type
        child_range = (0, 0)
        is_map = field.message_type and field.message_type.GetOptions().map_entry
        if field.is_required or (name and (is_map or field_type == _BYTES)):
            raise NotImplementedError
        if field_type == _MESSAGE:
            if name:
                field_type = _classify_message_type(field.message_type)
            if field_type == _MESSAGE:
                child_range = self._compile_message(field.message_type, requested, ignored_types)
        elif field_type == _ENUM and name:
            symbols = {value.number: value.name for value in field.enum_type.values}
            child_range = len(self.rows), len(symbols)
            self.rows += [(number, 0, index, *(0,) * 6) for index, number in enumerate(symbols, len(self.symbols))]
            self.symbols += symbols.values()
        has_default = bool(name) and not field.is_repeated and not field.has_presence
        zero_is_absent = has_default and ZERO_IS_ABSENT in requested and field_type != _ENUM
        default_kind = _DEFAULT_KINDS.get(field_type, INTEGER) if has_default and not zero_is_absent else 0
        if field.is_repeated and is_empty_a_list(field, requested):
            default_kind = ARRAY
        tag = field.number << 3 | _WIRE_TYPES.get(field.type, _VARINT)
        name_code = self.name_codes[name] if name else IGNORED_NAME
        return tag, field_type, *child_range, name_code, seen_bit, field.is_repeated, zero_is_absent, default_kind


def is_empty_a_list(field: Any, field_tree: FieldTree) -> bool:
    """Returns whether the repeated `field` is an empty array, and not missing, if it has no elements.

    That requires the flag EMPTY_IS_A_LIST, and that its message type has none of the fields that the flag names.
    """
    excluded_names = field_tree.get(EMPTY_IS_A_LIST)
    return excluded_names is not None and all(
        excluded_names.isdisjoint((sibling.name, sibling.json_name)) for sibling in field.containing_type.fields
    )


def _get_presence_group(field: Any) -> str:
    """Returns the full name of the oneof that contains `field`, or else that of `field`."""
    return str((field.containing_oneof or field).full_name)


def _classify_message_type(descriptor: Any) -> int:
    if descriptor.full_name == "google.protobuf.Timestamp":
        return _TIMESTAMP
    is_unsupported = descriptor.file.name in ("google/protobuf/wrappers.proto", "google/protobuf/struct.proto")
    return _UNSUPPORTED if is_unsupported else _MESSAGE


@kernel_helper
def _read_timestamp(data: Array, offset: int, end: int) -> tuple[int, int]:
    """Returns INTEGER and the epoch milliseconds of a canonically encoded Timestamp, or else NEEDS_PARSER."""
    seconds = nanos = 0
    if offset < end and data[offset] == 1 << 3:
        seconds, offset = read_varint(data, offset + 1)
    if offset < end and data[offset] == 2 << 3:
        nanos, offset = read_varint(data, offset + 1)
    if offset == end and 0 <= seconds < 2**40 and 0 <= nanos < 10**9:
        return INTEGER, seconds * 1000 + nanos // 10**6
    return NEEDS_PARSER, 0


@inline_helper
def _decode_scalar(field: Any, bits: int, program: Array) -> tuple[int, int]:
    """Returns a node's `kind` and `number` for the raw `bits` of a field that is not length-delimited."""
    uint32_value = bits & 0xFFFF_FFFF
    int32_value = (uint32_value ^ 2**31) - 2**31
    if field.type <= _FLOAT:
        is_zero = not bits << (1 if field.type == _DOUBLE else 33)  # Shifts out the sign bit.
        return NULL if is_zero and field.zero_is_absent else FLOAT, bits
    if field.type == _ENUM:
        for row in range(field.first, field.first + field.size):
            if program[row].tag == int32_value:
                return SYMBOL, program[row].first
        return NEEDS_PARSER, 0
    kind = INTEGER
    type_bit = 1 << field.type
    if type_bit & (1 << _INT32 | 1 << _SFIXED32):
        bits = int32_value
    elif type_bit & (1 << _UINT32 | 1 << _FIXED32):
        bits = uint32_value
    elif type_bit & (1 << _SINT32 | 1 << _SINT64):
        bits = decode_zigzag(uint32_value if field.type == _SINT32 else bits)
    elif field.type == _BOOL:
        kind = SYMBOL
        bits = 1 if bits else 0
    elif bits < 0 and type_bit & (1 << _UINT64 | 1 << _FIXED64):
        kind = NEEDS_PARSER
    return NULL if field.zero_is_absent and not bits else kind, bits


@inline_helper
def _append_node(nodes: Array, node_count: int, kind: int, name_code: int, start: int, end: int, number: int) -> int:
    """Returns the new node count."""
    node = nodes[np.uint64(node_count)]
    node.kind, node.name, node.start, node.end, node.number = kind, name_code, start, end, number
    node.subtree_end = node_count + 1
    return node_count + 1


@inline_helper
def _scan_message(
    data: Array, offset: int, end: int, message_index: int, rules: ScanRules, nodes: Array, node_count: int
) -> int:
    """Implements the `scan_message` of `scan_messages`.

    Each iteration of the loop writes the node of the previous value, which is at first the message itself, and reads
    the next value. `end` is the limit of the current value, and `packed_end` that of the current packed array.
    """
    entry_rows, program, stack, _ = rules
    row = entry_rows[message_index]
    if row < 0:
        return NEEDS_PARSER
    depth = packed_end = number = 0
    field = program[row]
    start = offset
    kind = OBJECT
    name_code = UNNAMED
    while True:
        # Write the node of the previous value, and open it if it is a message.
        if node_count + _MAX_NODES_PER_FRAME * (depth + 2) > len(nodes):
            return TAPE_FULL
        node_index = 0
        if name_code != IGNORED_NAME:
            node_index = node_count
            node_count = _append_node(nodes, node_count, kind, name_code, start, offset, number)
        if kind == OBJECT:
            depth += 1
            frame = stack[np.uint64(depth)]
            frame.first, frame.size, frame.row = field.first, field.size, field.first
            frame.end, frame.node, frame.seen_mask, frame.array_node = end, node_index, 0, 0

        # Close the messages that end here, and write the defaults of their unset fields.
        frame = stack[np.uint64(depth)]
        while offset == frame.end:
            if frame.array_node:
                nodes[np.uint64(frame.array_node)].subtree_end = node_count
            if frame.node:
                for row in range(frame.first, frame.first + frame.size):
                    field = program[np.uint64(row)]
                    default_kind = field.default_kind
                    if default_kind and not frame.seen_mask & field.seen_bit:
                        number = program[field.first].first if field.type == _ENUM and default_kind == SYMBOL else 0
                        node_count = _append_node(nodes, node_count, default_kind, field.name, offset, offset, number)
                nodes[np.uint64(frame.node)].subtree_end = node_count
            depth -= 1
            if not depth:
                return node_count
            frame = stack[np.uint64(depth)]

        # Find the row of the next field. An element of a packed array has no tag.
        end = packed_end
        row = frame.row
        start = offset
        wire_type = program[np.uint64(row)].tag & 7 if offset < packed_end else 0
        if offset >= packed_end:
            tag, offset = read_varint(data, offset)
            end = frame.end
            wire_type = tag & 7
            field_number = tag >> 3
            end_row = frame.first + frame.size
            if row == end_row or program[np.uint64(row)].tag >> 3 > field_number:
                row = frame.first
            while row < end_row and program[np.uint64(row)].tag >> 3 < field_number:
                row += 1
            if row == end_row or program[np.uint64(row)].tag >> 3 != field_number:
                row = _UNKNOWN_ROW
            if not 8 <= tag < 2**32 or offset - start > MAX_VARINT32_BYTES or offset > end:
                return NEEDS_PARSER
        field = program[np.uint64(row)]
        start = offset
        if wire_type == _LENGTH_DELIMITED:
            byte_count, offset = read_varint(data, offset)
            if not 0 <= byte_count <= end - offset or offset - start > MAX_VARINT32_BYTES:
                return NEEDS_PARSER
            start = offset
            end = offset + byte_count
            if field.is_repeated and field.tag & 7 != _LENGTH_DELIMITED and byte_count:
                packed_end = end
                wire_type = field.tag & 7
        if row != _UNKNOWN_ROW and wire_type != field.tag & 7:
            return NEEDS_PARSER

        # Consecutive values of a repeated field share one ARRAY node.
        if frame.array_node and row != frame.row:
            nodes[np.uint64(frame.array_node)].subtree_end = node_count
            frame.array_node = 0
        if not frame.array_node:
            if frame.seen_mask & field.seen_bit:
                return NEEDS_PARSER
            if field.is_repeated and field.name != IGNORED_NAME:
                frame.array_node = node_count
                node_count = _append_node(nodes, node_count, ARRAY, field.name, offset, offset, 0)
        frame.seen_mask |= field.seen_bit
        frame.row = max(row, frame.first)
        name_code = field.name
        if frame.array_node:
            nodes[np.uint64(frame.array_node)].number += 1
            name_code = UNNAMED

        # Read the value.
        kind = OTHER
        number = 0
        if wire_type == _LENGTH_DELIMITED:
            if field.type == _MESSAGE:
                kind = OBJECT if depth < MAX_DEPTH else NEEDS_PARSER
            else:
                if field.type == _STRING:
                    kind = classify_string(data, offset, end)
                    kind = NULL if kind == EMPTY_TEXT and field.zero_is_absent else kind
                elif field.type == _TIMESTAMP:
                    kind, number = _read_timestamp(data, offset, end)
                elif field.type == _UNSUPPORTED:
                    kind = NEEDS_PARSER
                offset = end
        else:
            if wire_type == _VARINT:
                number, offset = read_varint(data, offset)
            elif wire_type == _EIGHT_BYTES or wire_type == _FOUR_BYTES:  # noqa: SIM109
                number = load_word(data, offset)
                offset += 8 if wire_type == _EIGHT_BYTES else 4
            else:
                return NEEDS_PARSER
            if name_code != IGNORED_NAME:
                kind, number = _decode_scalar(field, number, program)
        if kind == NEEDS_PARSER or offset > end:
            return NEEDS_PARSER


@kernel
def _scan_batch(buffers: ScanBuffers, node_count: int, first_index: int, rules: ScanRules) -> tuple[int, int]:
    return scan_messages(_scan_message, buffers, node_count, first_index, rules)
