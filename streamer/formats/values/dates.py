"""Parses one date and time from a string: ISO 8601, or any other format that is not ambiguous.

Results are epoch milliseconds. A time without a zone is parsed as UTC and has LOCAL_TIME_TAG added.
"""

import functools
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from streamer.formats.values.local_times import LOCAL_TIME_TAG
from streamer.settings.epochs import parse_iso_datetime

DAY_FIRST = "day-first"
MONTH_FIRST = "month-first"
MAX_DATETIME_CHARACTERS = 64

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
# The groups are the hour, minute, second, fraction, A or P, UTC designator, the UTC offset's sign, hours and minutes,
# and the IANA zone name. Only a year may follow, as in `Thu Jan 01 00:00:00 +0000 2026`.
_TIME_OF_DAY = re.compile(
    r"(?:[ T_]|(?<=\d{4}):)(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?\s*(?:([AP])\.?M\.?)?"
    r"\s*(Z|UTC|GMT)?\s*(?:([-+])(\d\d?):?(\d\d)?)?(?: UTC| ?\[([\w/+-]+)\])?(?= \d{4}$|$)",
    re.IGNORECASE | re.ASCII,
)
_YEAR_LAST_DATE = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])", re.ASCII)
# A weekday, the suffix of an ordinal, or the "at" before a time of day.
_IGNORED_WORD = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|\bat$", re.IGNORECASE)
_UTC_DESIGNATOR = re.compile(r"(?<![A-Z])(Z|UTC|GMT)(?![A-Z])", re.IGNORECASE)
_DATE_PATTERNS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")


class AmbiguousDateError(ValueError):
    """The date is valid both with the day first and with the month first."""


def convert_datetime(value: datetime) -> int:
    """Returns `value` as epoch milliseconds, tagged as local if it is naive."""
    if value.tzinfo:
        return (value - _EPOCH) // _MILLISECOND
    return (value.replace(tzinfo=UTC) - _EPOCH) // _MILLISECOND + LOCAL_TIME_TAG


def parse_with_pattern(text: str, pattern: str) -> int:
    """Parses `text` with the strptime `pattern`, or raises ValueError."""
    parsed = datetime.strptime(text, pattern)
    # strptime sets no zone for %Z, or for a literal Z in the pattern.
    if not parsed.tzinfo and _UTC_DESIGNATOR.search(text):
        parsed = parsed.replace(tzinfo=UTC)
    return convert_datetime(parsed)


def parse_datetime(text: str, date_order: str | None) -> int:
    """Parses a date with an optional time of day, or raises ValueError.

    `date_order` is DAY_FIRST, MONTH_FIRST or None. With None, a date such as 03/04/2026 raises AmbiguousDateError.
    """
    if len(text) > MAX_DATETIME_CHARACTERS:
        raise ValueError
    with suppress(ValueError):
        return convert_datetime(parse_iso_datetime(text))
    text = " ".join(text.split())
    match = _TIME_OF_DAY.search(text)
    if not match:
        return _parse_date(text, date_order)
    hour, minute, second, fraction, am_pm, utc_designator, sign, zone_hours, zone_minutes, zone_name = match.groups("")
    if int(hour) > (12 if am_pm else 23) or int(minute) > 59 or int(second or 0) > 60:
        raise ValueError
    hour_of_day = int(hour) % 12 + 12 * (am_pm in "Pp") if am_pm else int(hour)
    utc_offset_minutes = int(f"{sign}1") * (int(zone_hours or 0) * 60 + int(zone_minutes or 0))
    seconds_since_midnight = (hour_of_day * 60 + int(minute) - utc_offset_minutes) * 60 + int(second or 0)
    midnight = _parse_date(text[: match.start()] + text[match.end() :], date_order)
    tagged_time = midnight + seconds_since_midnight * 1000 + int(fraction[:3].ljust(3, "0"))
    if utc_designator or sign:
        return tagged_time - LOCAL_TIME_TAG
    return _apply_named_zone(tagged_time - LOCAL_TIME_TAG, zone_name) if zone_name else tagged_time


def _apply_named_zone(local_time: int, zone_name: str) -> int:
    """Converts an untagged `local_time` to epoch milliseconds. Raises ValueError if `zone_name` is unknown."""
    try:
        return convert_datetime((_EPOCH + local_time * _MILLISECOND).replace(tzinfo=ZoneInfo(zone_name)))
    except ZoneInfoNotFoundError, OSError:
        raise ValueError from None


def infer_date_order(text: str) -> str | None:
    """Returns DAY_FIRST or MONTH_FIRST if `text` is valid in only that order, as 25/04/2026 is, and otherwise None."""
    match = _YEAR_LAST_DATE.match(text.strip())
    if not match:
        return None
    first_number, second_number = int(match[1]), int(match[3])
    if second_number <= 12 < first_number <= 31:
        return DAY_FIRST
    if first_number <= 12 < second_number <= 31:
        return MONTH_FIRST
    return None


@functools.lru_cache(4096)
def _parse_date(text: str, date_order: str | None) -> int:
    """Returns the midnight of the date `text`, tagged as local, or raises ValueError."""
    text = text.strip(" ,")
    if match := _YEAR_LAST_DATE.fullmatch(text):
        first_number, separator, second_number, year = match.groups()
        date_order = date_order or infer_date_order(text)
        if date_order is None:
            # By convention a date with periods has the day first. With equal numbers, the order does not matter.
            if separator != "." and int(first_number) != int(second_number):
                raise AmbiguousDateError
            date_order = DAY_FIRST
        day, month = (first_number, second_number) if date_order == DAY_FIRST else (second_number, first_number)
        pattern = "%d %m %Y" if len(year) == 4 else "%d %m %y"
        return convert_datetime(datetime.strptime(f"{day} {month} {year}", pattern))
    words = re.split(r"[-/., ]+", _IGNORED_WORD.sub("", text))
    normalized = " ".join(words).strip().replace("Sept ", "Sep ")
    for pattern in _DATE_PATTERNS:
        with suppress(ValueError):
            return convert_datetime(datetime.strptime(normalized, pattern))
    raise ValueError
