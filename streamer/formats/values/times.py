"""Reads and validates timestamps, as epoch milliseconds. The unit of an epoch number follows from its magnitude.

The private converters return local times with LOCAL_TIME_TAG added. `read_timestamps` then applies the zone to those.
"""

import math
import re
import reprlib
import struct
from contextlib import suppress
from datetime import UTC, date, datetime, tzinfo
from decimal import Decimal
from typing import Any, NamedTuple, Self

import numpy as np

from streamer.columnar.columns import Array, StringArray
from streamer.formats.errors import IMPOSSIBLE_TIME, MISSING_FIELD, UNREADABLE_TIME, RowErrors
from streamer.formats.scanning.tape import INTEGER, ScannedColumn
from streamer.formats.values.dates import (
    DAY_FIRST,
    MONTH_FIRST,
    AmbiguousDateError,
    convert_datetime,
    parse_datetime,
    parse_with_pattern,
)
from streamer.formats.values.ids import convert_arrow_strings, convert_simple_values
from streamer.formats.values.local_times import LOCAL_TIME_TAG, MAX_ZONED_TIMESTAMP, convert_local_times
from streamer.formats.values.raw import (
    Column,
    PythonColumn,
    encode_dictionary,
    import_arrow,
    is_arrow_string,
    is_arrow_temporal,
    take_rows,
    to_display_values,
)
from streamer.formats.values.time_kernels import EMPTY_STRING, EPOCH_INTEGER, OTHER_FORMAT, parse_common_formats
from streamer.messages import MessageSource, Suggestion, UserMessage, join_messages
from streamer.model.events import MIN_TIMESTAMP
from streamer.settings import Settings
from streamer.settings.epochs import DIVISORS, EPOCH_UNIT_THRESHOLDS, MULTIPLIERS, to_epoch_milliseconds
from streamer.settings.values import DAY_MS, MINUTE_MS

# Sentinels in place of a timestamp. Comparisons rely on their order.
MISSING_TIMESTAMP = MIN_TIMESTAMP
UNREADABLE_TIMESTAMP = MIN_TIMESTAMP + 1
AMBIGUOUS_TIMESTAMP = MIN_TIMESTAMP + 2
# The suggestions for a row that is rejected because its date could have the day or the month first.
DATE_ORDER_SUGGESTIONS = (Suggestion("time_format", DAY_FIRST), Suggestion("time_format", MONTH_FIRST))

_MIN_VALID_TIMESTAMP = 315_532_800_000  # 1980-01-01
_UNIT_THRESHOLDS, _MULTIPLIERS, _DIVISORS = map(np.array, (EPOCH_UNIT_THRESHOLDS, MULTIPLIERS, DIVISORS))
_MILLISECONDS_THRESHOLD, _MICROSECONDS_THRESHOLD, _ = EPOCH_UNIT_THRESHOLDS
_MAX_EPOCH_NUMBER = 9 * 10**18  # Larger numbers are clipped, so that they fit in an int64.
_ARROW_UNITS = ("s", "ms", "us", "ns")  # In the order of EPOCH_UNITS.
# The values of `time_format` with which the format is detected. Any other is "spreadsheet" or a strptime pattern.
_DATE_ORDERS = (None, DAY_FIRST, MONTH_FIRST)
_EPOCH_NUMBER = re.compile(r"-?\d{1,30}([.,]\d{1,30})?([eE]\+?\d\d?)?", re.ASCII)
_COMPACT_DATE = re.compile(r"(?:19|20)\d\d[01]\d[0-3]\d((?:\d\d){0,3})")  # YYYYMMDD[HH[MM[SS]]]
_DATE_AND_HOUR = re.compile(r"([^:]{5,32}?) ([01]?\d|2[0-3])(?:\.0)?" + r"(?: ([0-5]?\d)(?:\.0)?)?" * 2, re.ASCII)
# Spreadsheets store a date as a serial number of days.
_SPREADSHEET_EPOCH_DAY = 25_569  # 1970-01-01
_VALID_SPREADSHEET_DAYS = range(29_221, 73_051)  # 1980 to 2100


class TimeRules(NamedTuple):
    """The settings `time_format` and `input_timezone`."""

    time_format: str | None = None
    zone: tzinfo = UTC

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(settings.time_format, settings.input_timezone)


class ParsedTimestamps(NamedTuple):
    timestamps: Array  # Epoch milliseconds, or MISSING_TIMESTAMP, UNREADABLE_TIMESTAMP or AMBIGUOUS_TIMESTAMP.
    is_local: Array | None = None  # A mask of the rows that had no zone, or None if there are none.


def read_timestamps(
    column: Column | None, row_count: int, rules: TimeRules, record_timestamps: Array | None = None
) -> ParsedTimestamps:
    """Converts `column`. `record_timestamps`, from Kafka, disambiguate local times at a zone transition."""
    if column is None or not row_count:
        return ParsedTimestamps(np.full(row_count, MISSING_TIMESTAMP))
    timestamps = _convert_column(column, rules.time_format)
    if timestamps.max() <= MAX_ZONED_TIMESTAMP:
        return ParsedTimestamps(timestamps)
    is_local = timestamps > MAX_ZONED_TIMESTAMP
    local_rows = slice(None) if is_local.all() else is_local
    if record_timestamps is not None:
        record_timestamps = record_timestamps[local_rows]
    timestamps[local_rows] = convert_local_times(timestamps[local_rows] - LOCAL_TIME_TAG, rules.zone, record_timestamps)
    return ParsedTimestamps(timestamps, is_local)


def has_out_of_range_timestamps(timestamps: Array, now_ms: int) -> bool:
    """Like `compute_out_of_range_mask(...).any()`, but faster."""
    return bool(len(timestamps)) and bool(timestamps.min() < _MIN_VALID_TIMESTAMP or timestamps.max() > now_ms + DAY_MS)


def compute_out_of_range_mask(timestamps: Array, now_ms: int) -> Array:
    """Returns a mask of the `timestamps` that are sentinels, before 1980, or more than a day after `now_ms`."""
    return np.asarray((timestamps < _MIN_VALID_TIMESTAMP) | (timestamps > now_ms + DAY_MS))


def validate_timestamps(
    timestamps: Array, column: Column | None, record_timestamps: Array | None, now_ms: int, errors: RowErrors
) -> tuple[Array, Array | None]:
    """Adds the rows with an invalid timestamp to `errors`, quoting their raw values from `column`.

    A timestamp that is missing, or more than a minute after its Kafka record's, is replaced by the record's. Returns
    the timestamps, and a mask of those that were replaced for the second reason, or None.
    """
    if has_out_of_range_timestamps(timestamps, now_ms):
        if record_timestamps is not None:
            timestamps = np.where(
                (timestamps == MISSING_TIMESTAMP) & (record_timestamps > 0), record_timestamps, timestamps
            )
        errors.add(timestamps == MISSING_TIMESTAMP, MISSING_FIELD, "timestamp is missing", field="timestamp")
        rows = np.flatnonzero((timestamps != MISSING_TIMESTAMP) & compute_out_of_range_mask(timestamps, now_ms))
        raw_values = [None] * len(rows) if column is None else to_display_values(take_rows(column, rows))
        for row, timestamp, raw_value in zip(rows.tolist(), timestamps[rows].tolist(), raw_values, strict=True):
            subject = "the Kafka record's timestamp" if raw_value is None else f"timestamp {reprlib.repr(raw_value)}"
            reason = UNREADABLE_TIME if timestamp <= AMBIGUOUS_TIMESTAMP else IMPOSSIBLE_TIME
            cause = UserMessage(t"{subject} {_describe_invalid_timestamp(timestamp, raw_value)}")
            errors.add([row], reason, cause, field="timestamp")
    if record_timestamps is None:
        return timestamps, None
    is_ahead = timestamps > record_timestamps + MINUTE_MS
    if not is_ahead.any():
        return timestamps, None
    is_ahead &= record_timestamps >= _MIN_VALID_TIMESTAMP
    return np.where(is_ahead, record_timestamps, timestamps), is_ahead


def _describe_invalid_timestamp(timestamp: int, raw_value: Any) -> MessageSource:
    """Returns the predicate of the error message for `raw_value`, which was converted to `timestamp`."""
    if compact_date := _COMPACT_DATE.fullmatch(str(raw_value)):
        pattern = "%Y%m%d" + "%H%M%S"[: len(compact_date[1])]
        return t"is not a valid epoch number: if it is a date, give {Suggestion('time_format', pattern)}"
    if timestamp == AMBIGUOUS_TIMESTAMP:
        return t"could have the day or the month first: give {join_messages(' or ', DATE_ORDER_SUGGESTIONS)}"
    if timestamp < AMBIGUOUS_TIMESTAMP:
        return "is neither an epoch number nor a date in a known format: see time_format"
    if timestamp // 1000 in _VALID_SPREADSHEET_DAYS:
        return "is before 1980: if it counts days, as spreadsheets do, set time_format to spreadsheet"
    return "is before 1980" if timestamp < _MIN_VALID_TIMESTAMP else "is more than a day in the future"


def _convert_column(column: Column, time_format: str | None) -> Array:
    if time_format in _DATE_ORDERS:
        convert_in_bulk = _convert_python_values if isinstance(column, PythonColumn) else _convert_arrow_array
        timestamps = convert_in_bulk(column, time_format)
        if timestamps is not None:
            return timestamps
    return _convert_individually(column, time_format)


def _convert_epoch_integers(numbers: Array) -> Array:
    """Converts each of `numbers` from its inferred unit. Returns the same array if all are milliseconds."""
    if numbers.min() >= _MILLISECONDS_THRESHOLD and numbers.max() < _MICROSECONDS_THRESHOLD:
        return numbers
    unit_indices = _UNIT_THRESHOLDS.searchsorted(numbers, side="right")
    return np.asarray(np.maximum(numbers, 0) * _MULTIPLIERS[unit_indices] // _DIVISORS[unit_indices])


def _convert_epoch_floats(numbers: Array) -> Array:
    is_missing = np.isnan(numbers)
    numbers = np.clip(np.where(is_missing, 0, numbers), 0, float(_MAX_EPOCH_NUMBER))
    is_seconds = numbers < _MILLISECONDS_THRESHOLD
    # A float may store 0.123 seconds as 0.12299, so round to microseconds before truncating to milliseconds.
    microseconds = np.rint(np.minimum(numbers, _MILLISECONDS_THRESHOLD) * 1e6).astype(np.int64)
    timestamps = np.where(is_seconds, microseconds // 1000, _convert_epoch_integers(numbers.astype(np.int64)))
    return np.where(is_missing, MISSING_TIMESTAMP, timestamps)


def _convert_python_values(values: list[Any] | ScannedColumn, date_order: str | None) -> Array | None:
    """Converts non-empty `values` in bulk. Returns None if their types do not allow that."""
    if isinstance(values, ScannedColumn):
        if not values.has_any_kind(~INTEGER):
            return _convert_epoch_integers(values.get_node_field("number"))
        strings = values.to_strings()
        if strings is None:
            return _convert_python_values(values.values, date_order)
        return _convert_strings(strings, values, date_order)
    if type(values[0]) is int:
        with suppress(struct.error, TypeError):
            return _convert_epoch_integers(np.frombuffer(bytearray(struct.pack(f"{len(values)}q", *values)), np.int64))
    if type(values[0]) is float and set(map(type, values)) <= {float, type(None)}:
        return _convert_epoch_floats(np.array(values, float))
    strings = convert_simple_values(values)
    return None if strings is None else _convert_strings(strings, values, date_order)


def _convert_arrow_array(column: Column, date_order: str | None) -> Array | None:
    """Converts `column` in bulk. Returns None if its type does not allow that."""
    pa, _ = import_arrow()
    if is_arrow_string(column):
        return _convert_strings(convert_arrow_strings(column), column, date_order)
    if pa.types.is_floating(column.type):
        return _convert_epoch_floats(np.array(column.cast(pa.float64())))
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if not (pa.types.is_integer(column.type) or pa.types.is_timestamp(column.type)):
        return None
    numbers = np.array(column.cast(pa.int64(), safe=False).fill_null(0))
    if pa.types.is_timestamp(column.type):
        unit_index = _ARROW_UNITS.index(column.type.unit)
        # Clipping keeps a zoned timestamp in seconds from being mistaken for a tagged one after the multiplication.
        clipped = np.clip(numbers // _DIVISORS[unit_index], 0, MAX_ZONED_TIMESTAMP // 1000)
        timestamps = clipped * _MULTIPLIERS[unit_index]
        if not column.type.tz:
            timestamps += LOCAL_TIME_TAG
    else:
        timestamps = _convert_epoch_integers(numbers)
    return np.where(np.array(column.is_null()), MISSING_TIMESTAMP, timestamps) if column.null_count else timestamps


def _convert_strings(strings: StringArray, column: Column, date_order: str | None) -> Array:
    """Converts `strings` with the compiled parsers. Rows in other formats are converted from the original `column`."""
    format_codes, timestamps = parse_common_formats(strings)
    code_bytes = format_codes.tobytes()  # For fast membership tests.
    if EPOCH_INTEGER in code_bytes:
        timestamps = np.where(format_codes == EPOCH_INTEGER, _convert_epoch_integers(timestamps), timestamps)
    if EMPTY_STRING in code_bytes:
        timestamps[format_codes == EMPTY_STRING] = MISSING_TIMESTAMP
    if OTHER_FORMAT in code_bytes:
        other_rows = np.flatnonzero(format_codes == OTHER_FORMAT)
        timestamps[other_rows] = _convert_individually(take_rows(column, other_rows), date_order)
    return timestamps


def _convert_individually(column: Column, time_format: str | None) -> Array:
    """The slow path, which converts each distinct value in Python. `time_format` does not apply to temporal types."""
    if is_arrow_temporal(column):
        timestamps = _convert_arrow_array(column, None)
        return np.full(len(column), UNREADABLE_TIMESTAMP) if timestamps is None else timestamps
    values, codes = encode_dictionary(column)
    return np.array([_convert_value(value, time_format) for value in values], np.int64)[codes]


def _convert_value(value: Any, time_format: str | None) -> int:
    """Returns the timestamp of `value`, or a sentinel."""
    if isinstance(value, np.generic):
        value = (value.astype("datetime64[ms]") if isinstance(value, np.datetime64) else value).item()
    if isinstance(value, str):
        value = value.strip() or None
    if value is None:
        return MISSING_TIMESTAMP
    try:
        if isinstance(value, dict) and "seconds" in value:  # A Protobuf Timestamp.
            seconds = min(max(int(value["seconds"]), 0), _MILLISECONDS_THRESHOLD)
            return seconds * 1000 + int(value.get("nanos") or 0) % 10**9 // 10**6
        if isinstance(value, date):
            return convert_datetime(value if isinstance(value, datetime) else datetime(*value.timetuple()[:3]))
        if time_format and time_format not in _DATE_ORDERS:
            with suppress(ValueError):
                return _parse_with_format(str(value), time_format)
        if isinstance(value, str):
            if not _EPOCH_NUMBER.fullmatch(value):
                return parse_datetime(value, time_format if time_format in _DATE_ORDERS else None)
            value = int(value) if value.isdigit() else float(value.replace(",", "."))
        return _convert_epoch_number(value) if isinstance(value, int | float | Decimal) else UNREADABLE_TIMESTAMP
    except AmbiguousDateError:
        return AMBIGUOUS_TIMESTAMP
    except ValueError, TypeError, ArithmeticError:
        return _parse_date_and_hour(value, time_format) if isinstance(value, str) else UNREADABLE_TIMESTAMP


def _parse_date_and_hour(text: str, time_format: str | None) -> int:
    """Parses `2026-03-04 8` or `2026-03-04 8 26`, which result from joining date, hour and minute columns."""
    match = _DATE_AND_HOUR.fullmatch(text)
    if not match:
        return UNREADABLE_TIMESTAMP
    date_text, *time_parts = match.groups("0")
    try:
        if time_format and time_format not in _DATE_ORDERS:
            midnight = _parse_with_format(date_text, time_format)
        else:
            midnight = parse_datetime(date_text, time_format)
    except AmbiguousDateError:
        return AMBIGUOUS_TIMESTAMP
    except ValueError:
        return UNREADABLE_TIMESTAMP
    hour, minute, second = map(int, time_parts)
    return midnight + ((hour * 60 + minute) * 60 + second) * 1000


def _parse_with_format(text: str, time_format: str) -> int:
    """`time_format` is "spreadsheet" or a strptime pattern. Raises ValueError if `text` does not match it."""
    if time_format != "spreadsheet":
        return parse_with_pattern(text, time_format)
    serial_day = float(text.replace(",", "."))
    if not 0 < serial_day < _VALID_SPREADSHEET_DAYS.stop:
        raise ValueError
    return round((serial_day - _SPREADSHEET_EPOCH_DAY) * DAY_MS) + LOCAL_TIME_TAG


def _convert_epoch_number(number: int | float | Decimal) -> int:
    if isinstance(number, float) and math.isnan(number):
        return MISSING_TIMESTAMP
    number = min(max(number, 0), _MAX_EPOCH_NUMBER)
    if number < _MILLISECONDS_THRESHOLD:  # Seconds may have a fraction.
        return round(number * 10**6) // 1000
    return to_epoch_milliseconds(int(number))
