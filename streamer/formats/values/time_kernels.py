"""Compiled parsers for the two most common string formats of a timestamp: an epoch integer, and RFC 3339.

Other strings go to the slower Python code in times.py and dates.py, which gives the same results for these two formats.
"""

import numpy as np

from streamer.columnar.columns import Array, StringArray
from streamer.columnar.jit import kernel, kernel_helper
from streamer.formats.values.dates import MAX_DATETIME_CHARACTERS
from streamer.formats.values.local_times import LOCAL_TIME_TAG

# The format codes.
OTHER_FORMAT, EPOCH_INTEGER, RFC_3339, EMPTY_STRING = range(4)

_ZERO, _PLUS, _MINUS, _COLON, _POINT, _SPACE, _T, _Z, _U, _C = b"0+-:. TZUC"
_DAYS_BEFORE_MONTH = np.array([0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365])  # In a common year.
_INT64_DIGIT_COUNT = 19
_DATE_AND_TIME_BYTES = len("2026-01-01T00:00:00")


def parse_common_formats(strings: StringArray) -> tuple[Array, Array]:
    """Returns the format code and the number of each string.

    For EPOCH_INTEGER, the number keeps its unit. For RFC_3339 it is in epoch milliseconds, with LOCAL_TIME_TAG added if
    the string has no zone. For the other codes it has no meaning.
    """
    format_codes = np.empty(len(strings), np.uint8)
    numbers = np.empty(len(strings), np.int64)
    _parse_strings(strings.offsets, strings.values, format_codes, numbers)
    return format_codes, numbers


@kernel_helper
def _parse_digits(data: Array, start: int, digit_count: int) -> int:
    """Returns the decimal number at `start`, or -1 at the first non-digit, so it never reads past a NUL terminator."""
    number = 0
    for offset in range(start, start + digit_count):
        if not _ZERO <= data[offset] <= _ZERO + 9:
            return -1
        number = 10 * number + (data[offset] - _ZERO)
    return number


@kernel_helper
def _parse_epoch_day(data: Array, start: int) -> int:
    """Parses YYYY-MM-DD into days since 1970. Returns -1 unless it is a valid date from 1970 to 2099."""
    year = _parse_digits(data, start, 4)
    month = _parse_digits(data, start + 5, 2)
    day = _parse_digits(data, start + 8, 2)
    if not (1970 <= year < 2100 and 1 <= month <= 12 and data[start + 4] == data[start + 7] == _MINUS):
        return -1
    is_leap_year = year % 4 == 0  # There is no exception before 2100.
    if not 1 <= day <= _DAYS_BEFORE_MONTH[month] - _DAYS_BEFORE_MONTH[month - 1] + (is_leap_year and month == 2):
        return -1
    days_before_year = 365 * (year - 1970) + (year - 1969) // 4
    return int(days_before_year + _DAYS_BEFORE_MONTH[month - 1] + (is_leap_year and month > 2) + day - 1)


@kernel_helper
def _parse_rfc_3339(data: Array, start: int, end: int) -> int:
    """Parses at least _DATE_AND_TIME_BYTES bytes into epoch milliseconds. The result is negative on failure."""
    epoch_day = _parse_epoch_day(data, start)
    hour = _parse_digits(data, start + 11, 2)
    minute = _parse_digits(data, start + 14, 2)
    second = _parse_digits(data, start + 17, 2)
    has_separator = data[start + 10] == _T or data[start + 10] == _SPACE
    has_colons = data[start + 13] == data[start + 16] == _COLON
    is_in_range = epoch_day >= 0 and 0 <= hour < 24 and 0 <= minute < 60 and 0 <= second < 60
    if not (has_separator and has_colons and is_in_range):
        return -1
    timestamp = (((epoch_day * 24 + hour) * 60 + minute) * 60 + second) * 1000

    offset = start + _DATE_AND_TIME_BYTES
    if data[offset] == _POINT and _parse_digits(data, offset + 1, 1) >= 0:
        offset += 1
        digit_weight_ms = 100
        while _ZERO <= data[offset] <= _ZERO + 9:
            timestamp += (data[offset] - _ZERO) * digit_weight_ms
            digit_weight_ms //= 10
            offset += 1

    # The rest is the zone: nothing, "Z", " UTC", or a UTC offset such as +05, +0530 or +05:30.
    zone_length = end - offset
    first_byte = data[offset]
    if zone_length == 0:
        return timestamp + LOCAL_TIME_TAG
    if zone_length == 1 and first_byte == _Z:
        return timestamp
    if (
        zone_length == 4
        and first_byte == _SPACE
        and data[offset + 1] == _U
        and data[offset + 2] == _T
        and data[offset + 3] == _C
    ):
        return timestamp
    has_valid_length = zone_length == 3 or zone_length == 5 or (zone_length == 6 and data[offset + 3] == _COLON)
    if (first_byte != _PLUS and first_byte != _MINUS) or not has_valid_length:
        return -1
    zone_hours = _parse_digits(data, offset + 1, 2)
    zone_minutes = _parse_digits(data, end - 2, 2) if zone_length > 3 else 0
    if not (0 <= zone_hours < 24 and 0 <= zone_minutes < 60):
        return -1
    return timestamp + (zone_hours * 60 + zone_minutes) * (-60_000 if first_byte == _PLUS else 60_000)


@kernel
def _parse_strings(offsets: Array, data: Array, format_codes: Array, numbers: Array) -> None:
    for row in range(len(numbers)):
        start = offsets[row]
        length = offsets[row + 1] - start - 1
        fits_int64 = length < _INT64_DIGIT_COUNT or (length == _INT64_DIGIT_COUNT and data[start] < _ZERO + 9)
        format_code = EPOCH_INTEGER
        number = _parse_digits(data, start, length) if fits_int64 else -1
        if number < 0 and _DATE_AND_TIME_BYTES <= length <= MAX_DATETIME_CHARACTERS:
            format_code = RFC_3339
            number = _parse_rfc_3339(data, start, start + length)
        format_codes[row] = EMPTY_STRING if length == 0 else OTHER_FORMAT if number < 0 else format_code
        numbers[row] = number
