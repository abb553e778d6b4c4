"""Writes a tape of the requested fields of Avro messages. The scanner accepts nothing that fastavro rejects.

It leaves a message to fastavro if a requested field holds bytes, a date, a local time or a decimal.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.intrinsics import load_byte, load_word
from streamer.columnar.jit import inline_helper, kernel
from streamer.columnar.varint import read_zigzag
from streamer.formats.scanning.binary import MAX_DEPTH, Program, ScanRules, classify_string
from streamer.formats.scanning.names import IGNORED_NAME, find_name_code
from streamer.formats.scanning.tape import (
    ARRAY,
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

# The kernel compares ranges of these codes. All types from _LONG on start with a zigzag varint.
_NULL, _BOOLEAN, _FLOAT, _FIXED, _RECORD, _ARRAY, _MAP, _LONG, _LOGICAL_LONG, _STRING, _BYTES, _ENUM, _UNION = range(13)
_PRIMITIVES = {
    "null": (_NULL, 0, 0),
    "boolean": (_BOOLEAN, 0, 0),
    "float": (_FLOAT, 0, 4),
    "double": (_FLOAT, 0, 8),
    "int": (_LONG, 0, 0),
    "long": (_LONG, 0, 0),
    "string": (_STRING, 0, 0),
    "bytes": (_BYTES, 0, 0),
}
# A row describes one type. `first` and `size` are the range of the rows of its fields, branches or elements. For an
# enum they are the range of its symbols, and for a fixed-width type `size` is the byte count.
_ROW = np.dtype([(name, np.int64) for name in ("type", "first", "size", "name")])
# A frame is an open record, array or map. `row` describes its next child, and `remaining` counts its unread fields, or
# the unread elements of the current block. `node` is 0 if the container is ignored.
_FRAME = np.dtype([(name, np.int64) for name in ("type", "row", "remaining", "node")])
# Nulls take no bytes, so the size of a message does not bound the length of an array. These bound the work instead.
_MAX_VALUES_PER_BYTE = 8
_MAX_EXTRA_VALUES = 1000


class AvroProgram(Program):
    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(_scan_batch, names, _ROW, _FRAME)

    def add_schema(self, schema: Any, named_schemas: dict[str, Any]) -> int:
        """Compiles `schema`, as fastavro has parsed it, and returns the row at which its messages start."""
        first_row_by_record: dict[str, int] = {}

        def add_rows(schemas: list[Any], name_codes: list[int], record_name: str = "") -> int:
            """Adds consecutive rows for `schemas`, and returns the index of the first."""
            first_row = self.reserve_rows(len(schemas))
            first_row_by_record[record_name] = first_row  # Set before recursing, since a record may contain itself.
            for row, (child_schema, name_code) in enumerate(zip(schemas, name_codes, strict=True), first_row):
                self.rows[row] = *compile_type(child_schema), name_code
            return first_row

        def compile_type(schema: Any) -> tuple[int, int, int]:
            """Returns the `type`, `first` and `size` of the row for `schema`."""
            if isinstance(schema, list):
                return _UNION, add_rows(schema, [UNNAMED] * len(schema)), len(schema)
            if isinstance(schema, str):
                return _PRIMITIVES.get(schema) or compile_type(named_schemas[schema])
            match schema["type"]:
                case "record" | "error":
                    fields, record_name = schema["fields"], schema["name"]
                    name_codes = [self.name_codes.get(field["name"], IGNORED_NAME) for field in fields]
                    field_schemas = [field["type"] for field in fields]
                    first_row = first_row_by_record.get(record_name) or add_rows(field_schemas, name_codes, record_name)
                    return _RECORD, first_row, len(fields)
                case "array":
                    return _ARRAY, add_rows([schema["items"]], [UNNAMED]), 0
                case "map":
                    return _MAP, add_rows([schema["values"]], [UNNAMED]), 0
                case "enum":
                    self.symbols += schema["symbols"]
                    return _ENUM, len(self.symbols) - len(schema["symbols"]), len(schema["symbols"])
                case "fixed":
                    return _FIXED, 0, min(max(int(schema["size"]), 0), 2**32)
                case "int" | "long" if "logicalType" in schema:
                    return _LOGICAL_LONG, 0, 0
            return compile_type(schema["type"])

        entry_row = add_rows([schema], [UNNAMED])
        self.publish_rows()
        return entry_row


@inline_helper
def _scan_message(
    data: Array, offset: int, end: int, message_index: int, rules: ScanRules, nodes: Array, node_count: int
) -> int:
    """Implements the `scan_message` of `scan_messages`. Each iteration of the loop reads one value."""
    entry_rows, program, stack, name_table = rules
    row = entry_rows[message_index]
    if row < 0:
        return NEEDS_PARSER
    depth = 0
    name_code = UNNAMED
    for _ in range(_MAX_VALUES_PER_BYTE * (end - offset) + _MAX_EXTRA_VALUES):
        # Read a value of the type that `row` describes.
        schema = program[np.uint64(row)]
        start = offset
        number = 0
        if schema.type >= _LONG:
            number, offset = read_zigzag(data, offset)
        if offset > end:
            return NEEDS_PARSER
        # From _STRING on, `number` is a length. From _ENUM on, it is the index of a symbol or a branch.
        if schema.type >= _STRING and not 0 <= number < (schema.size if schema.type >= _ENUM else end):
            return NEEDS_PARSER
        if schema.type == _UNION:
            row = schema.first + number
            continue
        kind = OTHER
        if schema.type == _STRING or schema.type == _BYTES:
            start = offset
            offset += number
            number = 0
            if schema.type == _STRING and offset <= end:
                kind = classify_string(data, start, offset)
        elif schema.type == _LONG:
            kind = INTEGER
        elif schema.type == _ENUM:
            kind = SYMBOL
            number += schema.first
        elif schema.type == _BOOLEAN:
            kind = SYMBOL
            number = min(load_byte(data, offset), 1)
            offset += 1
        elif schema.type == _NULL:
            kind = NULL
        elif schema.type <= _FIXED:
            kind = FLOAT if schema.type == _FLOAT else OTHER
            number = load_word(data, offset)
            offset += schema.size
        elif schema.type <= _MAP:
            kind = ARRAY if schema.type == _ARRAY else OBJECT
        if kind == NEEDS_PARSER or offset > end or depth == MAX_DEPTH or (kind == OTHER and name_code != IGNORED_NAME):
            return NEEDS_PARSER

        # Write its node, and open it if it is a container.
        node_index = 0
        if name_code != IGNORED_NAME:
            if node_count == len(nodes):
                return TAPE_FULL
            node_index = node_count
            node_count += 1
            node = nodes[np.uint64(node_index)]
            node.kind, node.name, node.start, node.end, node.number = kind, name_code, start, offset, number
            node.subtree_end = node_count
        if kind >= ARRAY:
            depth += 1
            frame = stack[np.uint64(depth)]
            frame.type, frame.row, frame.remaining, frame.node = schema.type, schema.first, schema.size, node_index

        # Close the containers that end here.
        while depth:
            frame = stack[np.uint64(depth)]
            if not frame.remaining and frame.type != _RECORD:
                frame.remaining, offset = read_zigzag(data, offset)
                if frame.remaining < 0:  # A negative count is followed by the size of the block in bytes.
                    frame.remaining = -frame.remaining
                    offset = read_zigzag(data, offset)[1]
                if offset > end or frame.remaining < 0:
                    return NEEDS_PARSER
            if frame.remaining:
                break
            if frame.node:
                nodes[np.uint64(frame.node)].subtree_end = node_count
            depth -= 1
        if not depth:
            return node_count

        # Advance to the next field or element.
        frame = stack[np.uint64(depth)]
        row = frame.row
        frame.remaining -= 1
        name_code = program[np.uint64(row)].name
        if frame.type == _RECORD:
            frame.row += 1
        elif frame.type == _MAP:
            key_bytes, offset = read_zigzag(data, offset)
            if not 0 <= key_bytes <= end - offset or classify_string(data, offset, offset + key_bytes) == NEEDS_PARSER:
                return NEEDS_PARSER
            name_code = find_name_code(name_table, data, offset, key_bytes)
            offset += key_bytes
        elif frame.node:
            nodes[np.uint64(frame.node)].number += 1
        if not frame.node:
            name_code = IGNORED_NAME
    return NEEDS_PARSER


@kernel
def _scan_batch(buffers: ScanBuffers, node_count: int, first_index: int, rules: ScanRules) -> tuple[int, int]:
    return scan_messages(_scan_message, buffers, node_count, first_index, rules)
