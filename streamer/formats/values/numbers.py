"""Reads numeric fields: interaction values, ranks and scores."""

import math
import re
import struct
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from streamer.columnar.columns import Array
from streamer.formats.errors import WRONG_TYPE, InvalidValueError, RowErrors
from streamer.formats.values.raw import Column, PythonColumn, import_arrow, is_arrow_string, to_list

# The meaning of the comma is clear in 1,234.5 and in 4,5. It is ambiguous in 1,234, which neither pattern matches.
_WITH_THOUSANDS_SEPARATOR = re.compile(r"[-+]?\d{1,3}([,.'\s])\d{3}(\1\d{3})*(?!\1)[.,]\d+")
_WITH_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+,\d+([eE][-+]?\d+)?")


def read_numbers(column: Column | None, row_count: int, field_name: str, errors: RowErrors) -> Array:
    """Returns a float for each row, which is NaN if it is missing or invalid. Adds invalid values to `errors`."""
    if column is None:
        return np.full(row_count, np.nan)
    if isinstance(column, PythonColumn):
        with suppress(struct.error, TypeError, OverflowError):
            return np.frombuffer(bytearray(struct.pack(f"{row_count}d", *column)))
    else:
        pa, compute = import_arrow()
        if is_arrow_string(column):
            column = compute.if_else(compute.equal(column, ""), None, column)
        with suppress(pa.ArrowException):
            return np.array(column.cast(pa.float64(), safe=False), float)
    numbers = []
    for row, value in enumerate(to_list(column)):
        try:
            numbers.append(math.nan if value is None else _parse_number(value))
        except InvalidValueError as error:
            errors.add([row], error.reason, f"{field_name} {error.cause}")
            numbers.append(math.nan)
    return np.array(numbers)


def _normalize_separators(text: str) -> str:
    """Removes thousands separators from the number `text`, and replaces a decimal comma with a point."""
    if match := _WITH_THOUSANDS_SEPARATOR.fullmatch(text):
        return text.replace(match[1], "").replace(",", ".")
    return text.replace(",", ".") if _WITH_DECIMAL_COMMA.fullmatch(text) else text


def _parse_number(value: Any) -> float:
    """Returns `value` as a float, or raises InvalidValueError. Accepts a rank such as #1 and a score such as 80%."""
    if not isinstance(value, str | float | int | Decimal | np.number):
        raise InvalidValueError.from_wrong_type(value, "a number")
    divisor = 100 if isinstance(value, str) and value.endswith("%") else 1
    if isinstance(value, str):
        text = (value.strip() or "nan").removeprefix("#").removesuffix("%").strip()
        value = _normalize_separators(text).replace("\N{MINUS SIGN}", "-")
    try:
        return float(value) / divisor
    except ValueError, OverflowError:
        raise InvalidValueError(WRONG_TYPE, "is not a plain number such as 4.5") from None
