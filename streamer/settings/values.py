"""Declares a setting, and parses its value from TOML, an environment variable or a flag.

Each parser takes a string or a TOML value, and raises a ValueError that says what it expected. Its `value_type` is the
placeholder that `--help` shows.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC
from functools import partial
from typing import Any

from streamer.settings.epochs import parse_iso_datetime, to_epoch_milliseconds

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
_MS_BY_UNIT = {"ms": 1, "s": SECOND_MS, "m": MINUTE_MS, "h": HOUR_MS, "d": DAY_MS, "w": 7 * DAY_MS}
_MAX_DURATION_MS = 36_500 * DAY_MS


@dataclass(frozen=True)
class Parser[Value]:
    value_type: str
    parse: Callable[[Any], Value]

    def __call__(self, raw_value: Any) -> Value:
        return self.parse(raw_value)


def declare_parser[Value](value_type: str) -> Callable[[Callable[[Any], Value]], Parser[Value]]:
    """Returns a decorator that turns a function into a `Parser` of `value_type`."""
    return partial(Parser, value_type)


def declare_setting[Value](parser: Parser[Value], default: Any, description: str, *, secret: bool = False) -> Value:
    """Declares a setting. `default` is a raw value, as a user types it. A secret has no flag and is never shown."""
    metadata = {"parse": parser, "default": default, "description": description, "secret": secret}
    return field(default_factory=lambda: parser(default), repr=not secret, metadata=metadata)


@declare_parser("TEXT")
def parse_text(raw_value: Any) -> str:
    if not isinstance(raw_value, str) or not raw_value.strip():
        raise ValueError("expected text")
    return raw_value.strip()


@declare_parser("NAME,...")
def parse_names(raw_value: Any) -> tuple[str, ...]:
    """Parses a TOML array, or a comma-separated string. Duplicate and empty names are dropped."""
    parts = raw_value if isinstance(raw_value, list | tuple) else str(raw_value).split(",")
    return tuple(dict.fromkeys(name for part in parts if (name := str(part).strip())))


@declare_parser("DURATION")
def parse_duration(raw_value: Any) -> int:
    """Parses a duration such as `90s`, and returns milliseconds."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d|w)|0", str(raw_value).strip())
    if not match:
        raise ValueError("expected a duration with its unit, such as 90s, 10m or 30d")
    duration_ms = round(float(match[1]) * _MS_BY_UNIT[match[2]]) if match[1] else 0
    if duration_ms > _MAX_DURATION_MS:
        raise ValueError("expected at most 100 years")
    return duration_ms


@declare_parser("DURATION")
def parse_positive_duration(raw_value: Any) -> int:
    if duration_ms := parse_duration(raw_value):
        return duration_ms
    raise ValueError("expected a duration above zero")


@declare_parser("INTEGER")
def parse_count(raw_value: Any) -> int:
    if not re.fullmatch(r"0*[1-9]\d{0,8}", str(raw_value).strip()):
        raise ValueError("expected an integer from 1 to 999999999")
    return int(raw_value)


@declare_parser("NUMBER")
def parse_number(raw_value: Any) -> float:
    with suppress(ValueError):
        if math.isfinite(parsed := float(str(raw_value))):
            return parsed
    raise ValueError("expected a number")


@declare_parser("true|false")
def parse_bool(raw_value: Any) -> bool:
    return make_choice_parser("true", "false")(str(raw_value).lower()) == "true"


class LocalTimestamp(int):
    """Epoch milliseconds of a time that had no zone and was parsed as UTC. `localize_timestamp` applies the zone."""


@declare_parser("TIME")
def parse_timestamp(raw_value: Any) -> int:
    """Parses an epoch number or an ISO 8601 time, and returns epoch milliseconds."""
    if re.fullmatch(r"\d{9,14}", digits := str(raw_value)):
        return to_epoch_milliseconds(int(digits))
    try:
        parsed = parse_iso_datetime(str(raw_value))
    except ValueError:
        raise ValueError("expected a time such as 2026-03-01T12:00:00Z") from None
    timestamp = round(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp() * SECOND_MS)
    return timestamp if parsed.tzinfo else LocalTimestamp(timestamp)


def make_text_parser(value_type: str) -> Parser[str]:
    """Returns a parser of non-empty strings that `--help` shows as `value_type`, such as FILE or URL."""
    return Parser(value_type, parse_text)


def make_choice_parser(*choices: str) -> Parser[str]:
    def parse_choice(raw_value: Any) -> str:
        if raw_value not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return str(raw_value)

    return Parser("|".join(choices), parse_choice)


def make_optional_parser[Value](keyword: str, parser: Parser[Value]) -> Parser[Value | None]:
    """Returns a parser like `parser` that gives None for `keyword`, such as `all` or `none`, and for an empty value."""

    def parse_optional(raw_value: Any) -> Value | None:
        try:
            return None if raw_value in (keyword, None, "") else parser(raw_value)
        except ValueError as error:
            raise ValueError(f"{error}, or {keyword}") from None

    value_type = parser.value_type if keyword == "none" else f"{parser.value_type}|{keyword}"
    return Parser(value_type, parse_optional)
