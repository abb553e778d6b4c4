"""Validates JSON messages, and writes a tape of the members whose names are requested.

The scanner accepts nothing that orjson rejects. It also leaves some rare valid input to orjson: very deep nesting,
numbers near the limits of a float, and an escape in the name of a member that may be requested.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import orjson
from numba.cpython.unsafe.numbers import trailing_zeros

from streamer.columnar.buffers import PADDING
from streamer.columnar.columns import Array
from streamer.columnar.intrinsics import (
    copy_32_bytes,
    find_special_json_bytes,
    load_byte,
    load_word,
    to_signed,
    to_unsigned,
)
from streamer.columnar.jit import inline_helper, kernel, kernel_helper
from streamer.formats import limits
from streamer.formats.scanning.names import IGNORED_NAME, NameTable, assign_name_codes, build_name_table, find_name_code
from streamer.formats.scanning.spans import Spans, measure_utf_8_character
from streamer.formats.scanning.tape import (
    ANY_TEXT,
    ARRAY,
    EMPTY_TEXT,
    ESCAPED_TEXT,
    INTEGER,
    NEEDS_PARSER,
    NULL,
    OBJECT,
    OTHER,
    TAPE_FULL,
    TEXT,
    UNNAMED,
    ScanBuffers,
    ScannedColumn,
    Tape,
    TapeWriter,
    scan_messages,
)

_QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _POINT, _ZERO, _SPACE = b'"\\,:-+.0 '
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT, _E, _U = b"[]{}eu"
_NULL, _TRUE, _FALSE = (int.from_bytes(word, "little") for word in (b"null", b"true", b"false"))
_SHORT_ESCAPES = np.isin(np.arange(256), list(b'"\\/bfnrt'))
_HEX_DIGITS = np.array([int(chr(byte), 16) if byte in b"0123456789abcdefABCDEF" else -1 for byte in range(256)])
_TAB, _LINE_FEED, _CARRIAGE_RETURN = b"\t\n\r"
_LOWERCASE_BIT = 0x20
_MAX_DEPTH = 62  # Each nesting level takes one bit of an int64.
# No number within these limits overflows a float.
_MAX_NUMBER_BYTES = 100
_MAX_EXPONENT = 200
type _Rules = tuple[int, NameTable]  # The maximum message size in bytes, and the requested names.


class JsonScanner:
    """Scans batches of messages. A name that a caller requests from one batch is recorded in all later batches."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._set_names(names)
        self._writer = TapeWriter(_scan_batch)

    def _set_names(self, names: Iterable[str]) -> None:
        name_codes = assign_name_codes(names)
        self._names = name_codes, build_name_table(name_codes)  # One assignment, since other threads may be scanning.

    def scan(self, spans: Spans) -> ScannedColumn:
        """Returns a column of the messages. One that needs the parser has node 0."""
        name_codes, name_table = self._names
        nodes, root_nodes = self._writer.write(spans, (limits.MAX_MESSAGE_BYTES, name_table))

        def get_name_code(name: str) -> int | None:
            if name not in self._names[0]:
                self._set_names([*self._names[0], name])
            return name_codes.get(name)

        return ScannedColumn(Tape(spans.data, nodes, get_name_code, _parse_column), root_nodes)


def _parse_column(column: ScannedColumn) -> list[Any]:
    """Copies the values into one JSON array, and parses that with orjson."""
    max_bytes = int((column.get_node_field("end") - column.get_node_field("start")).sum()) + len("null,") * len(column)
    buffer = np.empty(max_bytes + len(PADDING), np.uint8)
    byte_count = _write_json_array(column.tape.data, column.tape.nodes, column.node_indices, buffer)
    values: list[Any] = orjson.loads(buffer[:byte_count].data)
    return values


@kernel
def _write_json_array(data: Array, nodes: Array, node_indices: Array, target: Array) -> int:
    """Returns the number of bytes written to `target`."""
    target[0] = _OPEN_ARRAY
    end = 1
    for node_index in node_indices:
        node = nodes[node_index]
        quote_bytes = 1 if node.kind & ANY_TEXT else 0
        start = node.start - quote_bytes
        length = node.end - node.start + 2 * quote_bytes
        for offset in range(0, length, 32):
            copy_32_bytes(data, start + offset, target, end + offset)
        if not node_index:  # Node 0 has no bytes in `data`.
            length = 4
            for offset in range(length):
                target[end + offset] = _NULL >> 8 * offset
        target[end + length] = _COMMA
        end += length + 1
    end = max(end, 2)
    target[end - 1] = _CLOSE_ARRAY
    return end


@inline_helper
def _skip_whitespace(data: Array, offset: int, end: int) -> int:
    byte = load_byte(data, offset)
    while (
        byte <= _SPACE
        and offset < end
        and (byte == _SPACE or byte == _LINE_FEED or byte == _TAB or byte == _CARRIAGE_RETURN)  # noqa: SIM109
    ):
        offset += 1
        byte = load_byte(data, offset)
    return offset


@kernel_helper
def _read_unicode_escape(data: Array, offset: int) -> int:
    r"""Returns the UTF-16 code unit of the `\uXXXX` escape at `offset`, or a negative number if there is none."""
    code_unit = 0 if load_byte(data, offset) == _BACKSLASH and load_byte(data, offset + 1) == _U else -1
    for digit_offset in range(offset + 2, offset + 6):
        code_unit = code_unit << 4 | _HEX_DIGITS[load_byte(data, digit_offset)]
    return code_unit


@kernel_helper
def _scan_any_string(data: Array, offset: int) -> tuple[int, int]:
    """Returns the offset of the closing quote and the kind of the string whose content starts at `offset`."""
    kind = TEXT
    byte = load_byte(data, offset)
    while byte != _QUOTE:
        if byte == _BACKSLASH:
            kind = ESCAPED_TEXT
            length = 2
            if not _SHORT_ESCAPES[load_byte(data, offset + 1)]:
                code_unit = _read_unicode_escape(data, offset)
                is_surrogate_pair = (
                    code_unit >> 10 == 0xD800 >> 10 and _read_unicode_escape(data, offset + 6) >> 10 == 0xDC00 >> 10
                )
                length = 12 if is_surrogate_pair else 0 if code_unit < 0 or 0xD800 <= code_unit < 0xE000 else 6
        elif byte >= 128:
            length = measure_utf_8_character(data, offset)
        else:
            length = trailing_zeros(find_special_json_bytes(data, offset))
        if not length:
            return offset, NEEDS_PARSER
        offset += length
        byte = load_byte(data, offset)
    return offset, kind


@inline_helper
def _clear_lowest_bit(bits: int) -> int:
    """The subtraction is unsigned, because it would overflow if only the sign bit were set."""
    return bits & to_signed(to_unsigned(bits) - to_unsigned(1))


@inline_helper
def _scan_string(data: Array, start: int, block_start: int, special_mask: int) -> tuple[int, int, int, int]:
    """Like `_scan_any_string`, with a fast path for plain ASCII. Also returns the new `block_start` and `special_mask`.

    `special_mask` has the special bytes, of the 64 at `block_start`, that follow the previous string. The first is
    usually this string's opening quote. So several short strings share one vector load, and do not wait for it.
    """
    special_mask = _clear_lowest_bit(special_mask)
    if not special_mask:
        block_start = start
        special_mask = find_special_json_bytes(data, block_start)
        while not special_mask:
            block_start += 64
            special_mask = find_special_json_bytes(data, block_start)
    end = block_start + trailing_zeros(special_mask)
    if load_byte(data, end) != _QUOTE or end < start:
        end, kind = _scan_any_string(data, start)
        return end, kind, 0, 0
    return end, TEXT if end > start else EMPTY_TEXT, block_start, _clear_lowest_bit(special_mask)


@inline_helper
def _scan_digits(data: Array, offset: int) -> tuple[int, int]:
    """Returns the offset after the digits, and their value, which wraps around on overflow."""
    number = 0
    digit = load_byte(data, offset) - _ZERO
    while 0 <= digit <= 9:
        number = to_signed(to_unsigned(10) * to_unsigned(number) + to_unsigned(digit))
        offset += 1
        digit = load_byte(data, offset) - _ZERO
    return offset, number


@inline_helper
def _scan_number(data: Array, start: int) -> tuple[int, int, int]:
    """Returns the offset after the number, its kind, and its value if the kind is INTEGER."""
    digits_start = start + (load_byte(data, start) == _MINUS)
    offset, number = _scan_digits(data, digits_start)
    digit_count = offset - digits_start
    is_valid = digit_count == 1 or (digit_count > 0 and load_byte(data, digits_start) != _ZERO)
    # 19 digits that start with 9 may overflow, and -0 is not an integer.
    fits_int64 = digit_count < 19 or (digit_count == 19 and load_byte(data, digits_start) < _ZERO + 9)
    kind = INTEGER if fits_int64 and (number or digits_start == start) else OTHER
    if load_byte(data, offset) == _POINT:
        fraction_end = _scan_digits(data, offset + 1)[0]
        is_valid = is_valid and fraction_end > offset + 1
        kind = OTHER
        offset = fraction_end
    if load_byte(data, offset) | _LOWERCASE_BIT == _E:
        sign = load_byte(data, offset + 1)
        offset += 1 + (sign == _MINUS) + (sign == _PLUS)
        exponent_end, exponent = _scan_digits(data, offset)
        is_valid = is_valid and 0 < exponent_end - offset < 4 and exponent <= _MAX_EXPONENT
        kind = OTHER
        offset = exponent_end
    kind = kind if is_valid and offset - start <= _MAX_NUMBER_BYTES else NEEDS_PARSER
    return offset, kind, -number if digits_start > start else number


@inline_helper
def _scan_message(
    data: Array, offset: int, end: int, _message_index: int, rules: _Rules, nodes: Array, node_count: int
) -> int:
    """Implements the `scan_message` of `scan_messages`. Each iteration of the loop reads one value.

    `object_bits` is a stack with one bit per open container, which is set for an object. The outermost
    `recorded_depth` containers have nodes. While such a container is open, its `subtree_end` points to its parent.
    """
    max_message_bytes, name_table = rules
    if not 0 < end - offset <= max_message_bytes:
        return NEEDS_PARSER
    if node_count + (end - offset) // 2 + _MAX_DEPTH + 2 > len(nodes):
        return TAPE_FULL
    depth = recorded_depth = object_bits = parent_index = block_start = special_mask = 0
    name_code = UNNAMED
    while True:
        # Read a scalar, or the opening bracket of a container.
        value_start = offset = _skip_whitespace(data, offset, end)
        byte = load_byte(data, offset)
        number = 0
        if byte == _QUOTE:
            value_start += 1
            value_end, kind, block_start, special_mask = _scan_string(data, value_start, block_start, special_mask)
            offset = value_end + 1
        else:
            word = load_word(data, offset)
            if (byte == _OPEN_OBJECT) | (byte == _OPEN_ARRAY):
                kind = OBJECT if byte == _OPEN_OBJECT else ARRAY
                offset += 1
            elif word & 0xFFFFFFFF == _NULL or word & 0xFFFFFFFF == _TRUE:
                kind = NULL if word & 0xFFFFFFFF == _NULL else OTHER
                offset += 4
            elif word & 0xFFFFFFFFFF == _FALSE:
                kind = OTHER
                offset += 5
            else:
                offset, kind, number = _scan_number(data, offset)
            value_end = offset
        if kind == NEEDS_PARSER or offset > end or depth == _MAX_DEPTH:
            return NEEDS_PARSER

        # Write its node.
        has_just_opened = kind >= ARRAY
        if name_code != IGNORED_NAME:
            node = nodes[np.uint64(node_count)]
            node.kind, node.name, node.start, node.end, node.number = kind, name_code, value_start, value_end, number
            node.subtree_end = parent_index if has_just_opened else node_count + 1
            if name_code == UNNAMED and depth:
                nodes[np.uint64(parent_index)].number += 1
            if has_just_opened:
                parent_index = node_count
                recorded_depth += 1
            node_count += 1
        if has_just_opened:
            depth += 1
            object_bits = object_bits << 1 | (kind == OBJECT)

        # Close the containers that end here, and read the comma.
        offset = _skip_whitespace(data, offset, end)
        while depth and load_byte(data, offset) == (_CLOSE_OBJECT if object_bits & 1 else _CLOSE_ARRAY):
            if recorded_depth == depth:
                node = nodes[np.uint64(parent_index)]
                parent_index = node.subtree_end
                recorded_depth -= 1
                node.subtree_end = node_count
                node.end = offset + 1
            offset = _skip_whitespace(data, offset + 1, end)
            depth -= 1
            object_bits >>= 1
            has_just_opened = False
        if not depth:
            return node_count if offset == end else NEEDS_PARSER
        if not has_just_opened:
            if load_byte(data, offset) != _COMMA:
                return NEEDS_PARSER
            offset = _skip_whitespace(data, offset + 1, end)

        # In an object, read the next member's name.
        name_code = UNNAMED if recorded_depth == depth else IGNORED_NAME
        if object_bits & 1:
            if load_byte(data, offset) != _QUOTE:
                return NEEDS_PARSER
            name_start = offset + 1
            name_end, kind, block_start, special_mask = _scan_string(data, name_start, block_start, special_mask)
            offset = _skip_whitespace(data, name_end + 1, end) + 1
            if kind == NEEDS_PARSER or load_byte(data, offset - 1) != _COLON:
                return NEEDS_PARSER
            if recorded_depth == depth:
                if kind == ESCAPED_TEXT:
                    return NEEDS_PARSER
                name_code = find_name_code(name_table, data, name_start, name_end - name_start)


@kernel
def _scan_batch(buffers: ScanBuffers, node_count: int, first_index: int, rules: _Rules) -> tuple[int, int]:
    return scan_messages(_scan_message, buffers, node_count, first_index, rules)
