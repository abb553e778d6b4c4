"""Converts ids to strings without losing digits. 7, 7.0 and "7" are the same id, and "007" is a different one."""

import math
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID

import numpy as np
import orjson

from streamer.columnar.buffers import copy_bytes
from streamer.columnar.columns import Array, StringArray
from streamer.columnar.jit import kernel
from streamer.formats import limits
from streamer.formats.errors import INEXACT_ID, TOO_LARGE, WRONG_TYPE, InvalidValueError, RowErrors
from streamer.formats.scanning.spans import MAX_INTEGER_BYTES, write_integer
from streamer.formats.scanning.tape import ScannedColumn
from streamer.formats.values.raw import Column, PythonColumn, get_string_buffers, import_arrow, is_arrow_string, to_list

_MIN_KERNEL_ROW_COUNT = 1000  # Formatting fewer integers does not repay the time to load a kernel.
_JSON_PUNCTUATION_TO_NUL = bytes.maketrans(b",[]", b"\0\0\0")


def read_ids(column: Column | None, row_count: int, field_name: str, errors: RowErrors) -> StringArray:
    """Returns the id of each row, which is empty if it is missing. Adds invalid and oversized ids to `errors`."""
    if column is None or not row_count:
        return StringArray.make_missing(row_count)
    ids = convert_simple_values(column) if isinstance(column, PythonColumn) else _convert_arrow_ids(column)
    if ids is None:
        ids = _convert_ids_individually(column, field_name, errors)
    if len(ids.values) > limits.MAX_ID_BYTES:
        is_too_long = ids.lengths > limits.MAX_ID_BYTES + 1  # A length includes the NUL terminator.
        if is_too_long.any():
            errors.add(is_too_long, TOO_LARGE, f"{field_name} is longer than {limits.MAX_ID_BYTES} bytes")
    return ids


def format_id(value: Any) -> str:
    """Returns `value` as an id, which is empty for None and NaN. Raises InvalidValueError if it is not a valid id."""
    if value is None:
        return ""
    if isinstance(value, str):
        if not value.isascii() and value.encode(errors="replace").decode() != value:
            raise InvalidValueError(WRONG_TYPE, "is not valid Unicode")
        return value
    if isinstance(value, int | np.integer | UUID) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return ""
        if abs(float(value)) >= _compute_exact_integer_limit(type(value)):
            raise InvalidValueError(INEXACT_ID, "is a floating-point number too large to be exact: write ids as text")
        return str(int(value) if value == int(value) else value)
    if isinstance(value, Decimal) and value.is_finite():
        return str(int(value)) if value == int(value) else format(value, "f").rstrip("0")
    if isinstance(value, bytes):
        text = value.decode(errors="replace")
        return value.hex() if "\N{REPLACEMENT CHARACTER}" in text else text
    raise InvalidValueError.from_wrong_type(value, "text or a number")


def _compute_exact_integer_limit(float_type: Any) -> int:
    """Returns the magnitude from which a value of `float_type` may be the result of rounding an integer."""
    return int(2 ** (np.finfo(float_type).nmant + 1))


def _convert_ids_individually(column: Column, field_name: str, errors: RowErrors) -> StringArray:
    """The slow path, which calls `format_id` for each row. An invalid id becomes empty, and is added to `errors`."""
    is_arrow_float = not isinstance(column, PythonColumn) and import_arrow()[0].types.is_floating(column.type)
    # Arrow floats keep their NumPy type, because their width determines whether they are exact.
    values = list(column.to_numpy(zero_copy_only=False)) if is_arrow_float else to_list(column)
    ids = []
    for row, value in enumerate(values):
        try:
            ids.append(format_id(value))
        except InvalidValueError as error:
            errors.add([row], error.reason, f"{field_name} {error.cause}")
            ids.append("")
    return StringArray.from_strings(ids)


def convert_simple_values(values: list[Any] | ScannedColumn) -> StringArray | None:
    """Converts `values` to strings in bulk if each is a string, an integer or None. Otherwise returns None."""
    if isinstance(values, ScannedColumn):
        strings = values.to_strings()
        return convert_simple_values(values.values) if strings is None else strings
    try:
        try:
            return StringArray.from_strings(values)
        except TypeError:
            value_types = set(map(type, values))
        if value_types <= {str, NoneType}:
            return StringArray.from_strings([value or "" for value in values])
        if value_types <= {int, NoneType}:
            # `[1,null,23]` becomes `\0 1 \0 \0 23 \0`, which is a StringArray's buffer after its first byte.
            delimited = orjson.dumps(values).translate(_JSON_PUNCTUATION_TO_NUL, delete=b"nul")
            buffer = np.frombuffer(bytearray(delimited), np.uint8)
            return StringArray(np.flatnonzero(buffer == 0), buffer[1:])
        if value_types <= {str, int, NoneType}:
            return StringArray.from_strings(["" if value is None else str(value) for value in values])
    except UnicodeEncodeError, orjson.JSONEncodeError:
        pass
    return None


def _convert_arrow_ids(column: Column) -> StringArray | None:
    """Converts an Arrow array to ids in bulk. Returns None if its values must be checked individually."""
    pa, _ = import_arrow()
    if pa.types.is_floating(column.type):
        numbers = column.to_numpy(zero_copy_only=False)
        is_missing = np.isnan(numbers)
        numbers = np.where(is_missing, 0, numbers)
        if np.abs(numbers).max() >= _compute_exact_integer_limit(numbers.dtype) or (numbers != np.floor(numbers)).any():
            return None
        column = pa.array(numbers.astype(np.int64), mask=is_missing)
    elif pa.types.is_decimal(column.type) and column.type.scale == 0:
        column = column.cast(pa.string())
    if pa.types.is_signed_integer(column.type) and not column.null_count and len(column) >= _MIN_KERNEL_ROW_COUNT:
        return _format_integers(np.array(column, np.int64))
    if pa.types.is_integer(column.type) or pa.types.is_null(column.type):
        column = column.cast(pa.string())
    return convert_arrow_strings(column) if is_arrow_string(column) else convert_simple_values(to_list(column))


def _format_integers(numbers: Array) -> StringArray:
    offsets = np.zeros(len(numbers) + 1, np.int64)
    encoded = np.empty((MAX_INTEGER_BYTES + 1) * len(numbers), np.uint8)
    _write_integers(numbers, offsets, encoded)
    return StringArray(offsets, encoded[: offsets[-1]].copy())


@kernel
def _write_integers(numbers: Array, offsets: Array, encoded: Array) -> None:
    """Fills `offsets` and `encoded` as a StringArray of `numbers` in decimal. `offsets[0]` must be 0."""
    for row in range(len(numbers)):
        end = write_integer(numbers[row], encoded, offsets[row])
        encoded[end] = 0
        offsets[row + 1] = end + 1


def convert_arrow_strings(column: Column) -> StringArray:
    """Converts an Arrow string array. A null becomes the empty string."""
    arrow_offsets, content = get_string_buffers(column.fill_null("") if column.null_count else column)
    # Start at 0, and add one byte for the terminator of each preceding string.
    offsets = arrow_offsets + np.arange(-arrow_offsets[0], len(arrow_offsets) - arrow_offsets[0])
    encoded = np.empty(offsets[-1], np.uint8)
    _copy_with_terminators(content, offsets, encoded)
    return StringArray(offsets, encoded)


@kernel
def _copy_with_terminators(content: Array, offsets: Array, encoded: Array) -> None:
    """Copies the contiguous strings of `content` to their `offsets` in `encoded`, with a NUL after each."""
    for row in range(len(offsets) - 1):
        start = offsets[row] - row
        end = offsets[row + 1] - row - 1
        terminator_offset = copy_bytes(content, start, end, encoded, offsets[row], len(encoded))
        encoded[terminator_offset] = 0
