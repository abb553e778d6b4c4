"""Serializes many rows as JSON, column by column, without a Python object per row. orjson encodes every value."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import orjson

from streamer.columnar.buffers import copy_bytes
from streamer.columnar.columns import Array, RaggedArray, StringArray, compute_offsets
from streamer.columnar.jit import kernel

_NULL = b"null"
_PREFIX_PADDING = bytes(32)  # Lets `copy_bytes` copy a short prefix as one block.


class JsonCells(NamedTuple):
    """A column of serialized values. Row r is `data[starts[r]:ends[r]]`. Rows may share their bytes."""

    data: Array
    starts: Array
    ends: Array

    @classmethod
    def from_ragged_array(cls, rows: RaggedArray[Array]) -> Self:
        return cls(rows.values, rows.offsets[:-1], rows.offsets[1:])

    def take(self, row_indices: Array) -> Self:
        return type(self)(self.data, self.starts.take(row_indices), self.ends.take(row_indices))


def encode_json_cells(column: StringArray | Array) -> JsonCells:
    """Returns each value of `column`, which must not be empty, as JSON. An array has numbers, booleans or strings.

    The result's `data` ends in a `null` that no row uses, for `replace_with_nulls`.
    """
    if isinstance(column, StringArray) or column.dtype == object:
        # With indentation, orjson writes one string per line, and a JSON string cannot contain a line break.
        json_array = orjson.dumps(column.tolist(), option=orjson.OPT_INDENT_2)
        data = _concat_bytes(json_array[len(b"[\n") : -len(b"\n]")], b",\n", _NULL)
        line_ends = np.flatnonzero(data == ord("\n"))
        starts = np.append(-1, line_ends[:-1]) + len(b"\n  ")
        ends = line_ends - len(b",")
    else:
        json_array = orjson.dumps(np.ascontiguousarray(column), option=orjson.OPT_SERIALIZE_NUMPY)
        data = _concat_bytes(memoryview(json_array)[1:-1], b",", _NULL)
        ends = np.flatnonzero(data == ord(","))
        starts = np.append(-1, ends[:-1]) + 1
    return JsonCells(data, starts, ends)


def replace_with_nulls(cells: JsonCells, is_null: Array) -> JsonCells:
    """Points the rows in `is_null` at the `null` that ends the data of `cells`, a result of `encode_json_cells`."""
    data, starts, ends = cells
    return JsonCells(data, np.where(is_null, len(data) - len(_NULL), starts), np.where(is_null, len(data), ends))


def join_cells(columns: Sequence[tuple[bytes, JsonCells]], suffix: bytes) -> RaggedArray[Array]:
    """Returns the bytes of each row: the prefix and the cell of each of `columns`, followed by `suffix`."""
    _, first_cells = columns[0]
    zeros = np.zeros(len(first_cells.starts), np.int64)
    columns = [*columns, (suffix, JsonCells(_concat_bytes(), zeros, zeros))]
    cell_bytes = zeros.copy()
    for _, cells in columns:
        cell_bytes += cells.ends - cells.starts
    row_offsets = compute_offsets(cell_bytes + sum(len(prefix) for prefix, _ in columns))
    write_offsets = row_offsets[:-1].copy()
    output = np.empty(row_offsets[-1], np.uint8)
    for prefix, cells in columns:
        _append_column(_concat_bytes(prefix, _PREFIX_PADDING), len(prefix), *cells, row_offsets, write_offsets, output)
    return RaggedArray(row_offsets, output)


def _concat_bytes(*parts: bytes | memoryview) -> Array:
    return np.frombuffer(bytearray().join(parts), np.uint8)


@kernel
def _append_column(
    prefix: Array, prefix_length: int, data: Array, starts: Array, ends: Array,
    row_offsets: Array, write_offsets: Array, output: Array,
) -> None:  # fmt: skip
    """Writes `prefix` and each row's cell to `output` at the row's entry in `write_offsets`, and advances the entry."""
    for row in range(len(write_offsets)):
        offset = copy_bytes(prefix, 0, prefix_length, output, write_offsets[row], row_offsets[row + 1])
        write_offsets[row] = copy_bytes(data, starts[row], ends[row], output, offset, row_offsets[row + 1])
