"""Parses the name of a time zone, and applies that zone to a time setting that has none."""

import difflib
import zoneinfo
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from typing import Any

from streamer.settings.values import SECOND_MS, LocalTimestamp, declare_parser, parse_text


@declare_parser("ZONE")
def parse_time_zone(raw_value: Any) -> tzinfo:
    """Parses an IANA name. A `ZoneInfo` is accepted too, because `str` returns its name."""
    name = parse_text(str(raw_value))
    if name.upper() == "UTC":
        return UTC
    with suppress(zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        return zoneinfo.ZoneInfo(name)
    zone_names = [zone for zone in sorted(zoneinfo.available_timezones()) if "/" in zone]
    by_spelling = {spelling.lower(): zone for zone in zone_names for spelling in (zone, zone.rpartition("/")[2])}
    close_matches = difflib.get_close_matches(name.lower(), by_spelling, n=1, cutoff=0.8)
    hint = f"; did you mean {by_spelling[close_matches[0]]}?" if close_matches else ""
    raise ValueError(f"expected the IANA name of a time zone, such as Europe/Berlin or America/New_York{hint}")


def localize_timestamp(timestamp: int, zone: tzinfo) -> int:
    """Returns the epoch milliseconds of `timestamp`, reinterpreted in `zone` if it is a `LocalTimestamp`."""
    if not isinstance(timestamp, LocalTimestamp):
        return timestamp
    return round(datetime.fromtimestamp(timestamp / SECOND_MS, UTC).replace(tzinfo=zone).timestamp() * SECOND_MS)
