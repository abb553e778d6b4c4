"""The code shared by the Avro and Protobuf scanners. Each interprets a program: a table compiled from the schemas."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.intrinsics import load_word
from streamer.columnar.jit import inline_helper, kernel_helper
from streamer.formats.scanning.names import NameTable, assign_name_codes, build_name_table
from streamer.formats.scanning.spans import Spans, measure_utf_8_character
from streamer.formats.scanning.tape import (
    ARRAY,
    EMPTY_TEXT,
    FLOAT,
    INTEGER,
    NEEDS_PARSER,
    OBJECT,
    SYMBOL,
    TEXT,
    ScannedColumn,
    Tape,
    TapeWriter,
)

MAX_DEPTH = 32
_HIGH_BITS = np.int64(np.uint64(0x8080_8080_8080_8080))


class NeedsObjectsError(Exception):
    """A decoding rule needs a complete object or array, but the tape has only its requested members."""


class ScanRules(NamedTuple):
    entry_rows: Array  # The program row at which each message starts, or -1.
    program: Array
    stack: Array
    name_table: NameTable


class Program:
    """A table with a row for each type or field of the schemas that have been added. It only grows."""

    def __init__(
        self,
        scan_kernel: Callable[..., tuple[int, int]],
        names: Iterable[str],
        row_dtype: np.dtype,
        frame_dtype: np.dtype,
    ) -> None:
        """`row_dtype` is the type of the program's rows, and `frame_dtype` that of the kernel's stack frames."""
        self.name_codes = assign_name_codes(names)
        self.rows: list[tuple[int, ...]] = []
        self.symbols: list[Any] = [False, True]  # The `number` of a SYMBOL node is an index into this list.
        self._name_table = build_name_table(self.name_codes)
        self._writer = TapeWriter(scan_kernel)
        self._published_rows = np.empty(0, row_dtype)
        self._frame_dtype = frame_dtype

    def reserve_rows(self, row_count: int) -> int:
        """Appends empty rows, and returns the index of the first."""
        self.rows += [(0,) * len(self._published_rows.dtype)] * row_count
        return len(self.rows) - row_count

    def publish_rows(self) -> None:
        """Makes the new rows visible to `scan`, which other threads may be running."""
        self._published_rows = np.array(self.rows, self._published_rows.dtype)

    def scan(self, spans: Spans, entry_rows: Array) -> ScannedColumn:
        """`entry_rows` has the row at which each message starts, or -1. A message that needs the parser gets node 0."""
        stack = np.empty(MAX_DEPTH + 1, self._frame_dtype)
        nodes, root_nodes = self._writer.write(
            spans, ScanRules(entry_rows, self._published_rows, stack, self._name_table)
        )
        return ScannedColumn(Tape(spans.data, nodes, self.name_codes.get, self._parse_column), root_nodes)

    def _parse_column(self, column: ScannedColumn) -> list[Any]:
        if column.has_any_kind(ARRAY | OBJECT):
            raise NeedsObjectsError
        values = np.full(len(column), None)
        numbers = column.get_node_field("number")
        is_integer, is_symbol, is_float = (
            column.match_kinds(INTEGER),
            column.match_kinds(SYMBOL),
            column.match_kinds(FLOAT),
        )
        values[is_integer] = numbers[is_integer]
        values[is_symbol] = np.array([self.symbols[index] for index in numbers[is_symbol].tolist()], object)
        if column.has_any_kind(FLOAT):
            is_float32 = column.get_node_field("end") - column.get_node_field("start") == 4
            with np.errstate(invalid="ignore"):
                floats = np.where(is_float32, numbers.astype(np.int32).view(np.float32), numbers.view(np.float64))
            values[is_float] = floats[is_float]
        string_rows = np.flatnonzero(column.match_kinds(TEXT | EMPTY_TEXT))
        strings = column.take(string_rows).to_strings()
        values[string_rows] = np.array(strings.tolist() if strings else [], object)
        return list(values)


@kernel_helper
def _is_utf_8(data: Array, offset: int, end: int) -> bool:
    while offset < end:
        length = 1 if data[offset] < 128 else measure_utf_8_character(data, offset)
        if not length:
            return False
        offset += length
    return offset == end


@inline_helper
def classify_string(data: Array, start: int, end: int) -> int:
    """Returns TEXT or EMPTY_TEXT, or NEEDS_PARSER if `data[start:end]` is not valid UTF-8."""
    bits = 0
    for offset in range(start, end, 8):
        bits |= load_word(data, offset) << (64 - 8 * min(end - offset, 8))
    if bits & _HIGH_BITS and not _is_utf_8(data, start, end):
        return NEEDS_PARSER
    return TEXT if end > start else EMPTY_TEXT
