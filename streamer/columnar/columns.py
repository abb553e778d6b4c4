"""Immutable columns of equal length that are sliced, reordered and concatenated together."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamer.columnar.intrinsics import to_unsigned
from streamer.columnar.jit import kernel

Array = NDArray[Any]
Record = Any  # One element of a structured array, whose fields are read and written by name.


def compute_offsets(lengths: Array) -> Array:
    """Returns the start offset of each row, followed by the end offset of the last row."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ensure_capacity(array: Array, length: int) -> Array:
    """Returns `array` if it has at least `length` rows, or else a zero-padded copy that does."""
    if length <= len(array):
        return array
    resized = np.zeros((max(length, 2 * len(array)), *array.shape[1:]), array.dtype)
    resized[: len(array)].view(np.uint8)[...] = array.view(np.uint8)  # Copying bytes is faster than records.
    return resized


def _concat_column(parts: Sequence[Any], row_counts: Sequence[int] = ()) -> Any:
    if isinstance(parts[0], NamedColumns):
        return NamedColumns.concat(parts, row_counts)
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else type(parts[0]).concat(parts)


@dataclass(frozen=True, eq=False)
class Columns:
    """A table whose fields are arrays or nested Columns. It is indexed by a slice, a mask or row indices."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: slice | Array) -> Self:
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        return self._select_rows(rows)

    def _select_rows(self, rows: slice | Array) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Concatenates the rows of `parts`, which must not be empty."""
        if len(parts) == 1:
            return parts[0]
        row_counts = list(map(len, parts))
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(_concat_column(column_parts, row_counts) for column_parts in columns))


@dataclass(frozen=True, eq=False)
class NamedColumns(Columns):
    """Columns whose names depend on the settings. `concat` fills a missing column with zeros, empty bytes or None."""

    arrays: dict[str, Array]

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values()), ()))

    def _select_rows(self, rows: slice | Array) -> Self:
        return type(self)({name: array[rows] for name, array in self.arrays.items()})

    @classmethod
    def concat(cls, parts: Sequence[Self], row_counts: Sequence[int] = ()) -> Self:
        """`row_counts` has the length of each part. It is required only if a part lacks a column."""
        dtypes = {name: array.dtype for part in parts for name, array in part.arrays.items()}

        def get_column(index: int, name: str) -> Array:
            if name in parts[index].arrays:
                return parts[index].arrays[name]
            if dtypes[name].hasobject:
                return np.full(row_counts[index], None)
            return np.zeros(row_counts[index], dtypes[name])

        return cls({name: np.concatenate([get_column(index, name) for index in range(len(parts))]) for name in dtypes})


@kernel
def _compute_selected_offsets(offsets: Array, rows: Array, selected_offsets: Array) -> None:
    for index, row in enumerate(rows):
        selected_offsets[index + 1] = selected_offsets[index] + offsets[row + 1] - offsets[row]


@kernel
def _expand_row_ranges(offsets: Array, rows: Array, value_indices: Array) -> None:
    """Writes the index of every value of `rows` to `value_indices`."""
    written_count = 0
    for row in rows:
        for value_index in range(offsets[row], offsets[row + 1]):
            value_indices[to_unsigned(written_count)] = value_index
            written_count += 1


@kernel
def _copy_rows(offsets: Array, rows: Array, value_bytes: int, source: Array, target: Array) -> None:
    """Copies the values of `rows`, each `value_bytes` wide, between the uint8 arrays `source` and `target`."""
    written_count = 0
    for row in rows:
        for byte_index in range(to_unsigned(offsets[row] * value_bytes), to_unsigned(offsets[row + 1] * value_bytes)):
            target[to_unsigned(written_count)] = source[byte_index]
            written_count += 1


@dataclass(frozen=True, eq=False)
class RaggedArray[Values](Columns):
    """Row r is `values[offsets[r]:offsets[r + 1]]`, and `offsets[0]` is 0."""

    offsets: Array
    values: Values

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Array:
        return np.subtract(self.offsets[1:], self.offsets[:-1])

    def _select_rows(self, rows: slice | Array) -> Self:
        values: Any = self.values
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : max(start, stop) + 1]
            return type(self)(offsets - offsets[0], values[offsets[0] : offsets[-1]])
        rows = np.ascontiguousarray(rows, np.int64)
        offsets = np.zeros(len(rows) + 1, np.int64)
        _compute_selected_offsets(self.offsets, rows, offsets)
        if isinstance(values, np.ndarray) and values.ndim == 1 and not values.dtype.hasobject:
            selected: Any = np.empty(offsets[-1], values.dtype)
            # Every type is copied as bytes, so that one compiled kernel serves them all.
            source = np.ascontiguousarray(values).view(np.uint8)
            _copy_rows(self.offsets, rows, values.itemsize, source, selected.view(np.uint8))
            return type(self)(offsets, selected)
        value_indices = np.empty(offsets[-1], np.int64)
        _expand_row_ranges(self.offsets, rows, value_indices)
        return type(self)(offsets, values[value_indices])

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        offsets = np.zeros(sum(map(len, parts)) + 1, np.int64)
        row = 0
        for part in parts:
            np.add(part.offsets[1:], offsets[row], out=offsets[row + 1 : row + 1 + len(part)])
            row += len(part)
        return cls(offsets, _concat_column([part.values for part in parts]))


@dataclass(frozen=True, eq=False)
class StringArray(RaggedArray[Array]):
    """A column of NUL-terminated UTF-8 strings. The empty string means a missing value.

    Both arrays are writable and contiguous, because Numba recompiles every kernel for any other array type.
    """

    @classmethod
    def from_strings(cls, strings: Sequence[str]) -> Self:
        """Raises TypeError if an element of `strings` is not a str."""
        if not strings:
            return cls.make_missing(0)
        encoded = bytearray(b"\0")
        encoded += "\0".join(strings).encode()
        encoded.append(0)
        delimited = np.frombuffer(encoded, np.uint8)
        offsets = np.flatnonzero(delimited == 0)
        if len(offsets) != len(strings) + 1:  # A string contains NUL.
            offsets = compute_offsets(np.array([len(string.encode()) + 1 for string in strings]))
        return cls(offsets, delimited[1:])

    @classmethod
    def make_missing(cls, row_count: int) -> Self:
        return cls(np.arange(row_count + 1), np.zeros(row_count, np.uint8))

    @property
    def is_present(self) -> Array:
        return self.lengths > 1

    def clear_rows(self, rows: Array) -> Self:
        """Returns a copy in which `rows` are missing."""
        source_rows = np.arange(len(self))
        source_rows[rows] = len(self)
        return self.concat([self, self.make_missing(1)])[source_rows]

    def tolist(self) -> list[str]:
        encoded = self.values.tobytes()
        strings = encoded.decode().split("\0")[:-1]
        if len(strings) == len(self):
            return strings
        return [encoded[start : end - 1].decode() for start, end in pairwise(self.offsets.tolist())]


def make_empty_string_lists(row_count: int) -> RaggedArray[StringArray]:
    return RaggedArray(np.zeros(row_count + 1, np.int64), StringArray.make_missing(0))
