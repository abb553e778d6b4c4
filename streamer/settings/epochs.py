"""The rules for epoch numbers and ISO 8601 times that settings, messages and files share.

The unit of an epoch number follows from its magnitude.
"""

import re
from bisect import bisect_right
from datetime import datetime

EPOCH_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")
# The smallest number that is read as milliseconds, as microseconds and as nanoseconds. Each is a time in 1973.
EPOCH_UNIT_THRESHOLDS = (10**11, 10**14, 10**17)
# For each unit: multiply by the first and divide by the second to get milliseconds.
MULTIPLIERS, DIVISORS = (1000, 1, 1, 1), (1, 1, 1000, 1_000_000)
# A calendar date or a week date, one separator character, and the hour 24.
_ISO_HOUR_24 = re.compile(r"\d{4}-?(?:\d\d-?\d\d|W\d\d(?:-?\d)?)\D24")


def infer_epoch_unit(number: float) -> int:
    """Returns an index into EPOCH_UNITS."""
    return bisect_right(EPOCH_UNIT_THRESHOLDS, number)


def to_epoch_milliseconds(number: int) -> int:
    unit = infer_epoch_unit(number)
    return number * MULTIPLIERS[unit] // DIVISORS[unit]


def parse_iso_datetime(text: str) -> datetime:
    """Like `datetime.fromisoformat`, but raises ValueError for the hour 24, as the other time parsers do.

    Python reads 24:00 as the next day's midnight, but clocks that count hours from 1 to 24 mean the same day's.
    """
    if _ISO_HOUR_24.match(text):
        raise ValueError(f"the hour of {text!r} must be in 0..23")
    return datetime.fromisoformat(text)
