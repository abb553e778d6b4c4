"""Settings of drift detection."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from streamer.settings.values import declare_parser, declare_setting, make_optional_parser, parse_names, parse_number

DEFAULT_DRIFT_METRICS = (
    *("novelty", "novelty_recent", "unexpectedness", "serendipity"),
    *("personalization", "cold_item_share", "fresh_item_share"),
    *("empty_share", "list_length", "traffic"),
)
DEFAULT_METRICS_KEYWORD = "usual"
_EPOCH_DATE = date(1970, 1, 1)


@declare_parser("METRIC=NUMBER,...")
def _parse_bounds(raw_value: Any) -> dict[str, float]:
    """Parses a TOML table, `metric=number` pairs, or a bare number, which applies to novelty."""
    if isinstance(raw_value, Mapping):
        pairs = list(raw_value.items())
    else:
        pairs = [entry.rpartition("=")[::2] for entry in parse_names(raw_value)]
    return {metric.strip() or "novelty": parse_number(bound) for metric, bound in pairs}


@declare_parser("METRIC,...|none")
def _parse_monitored_metrics(raw_value: Any) -> tuple[str, ...]:
    return () if raw_value == "none" else parse_names(raw_value)


@declare_parser("DATE[..DATE],...")
def _parse_date_ranges(raw_value: Any) -> tuple[tuple[int, int], ...]:
    """Returns the first and last day of each range, in days since the epoch."""
    ranges = []
    for entry in parse_names(raw_value):
        endpoints = entry.split("..") if ".." in entry else [entry, entry]
        try:
            first_day, last_day = ((date.fromisoformat(endpoint.strip()) - _EPOCH_DATE).days for endpoint in endpoints)
        except ValueError:
            raise ValueError("expected dates such as 2026-11-27 or 2026-12-24..2026-12-26") from None
        if last_day < first_day:
            raise ValueError(f"expected {entry} to end after it starts")
        ranges.append((first_day, last_day))
    return tuple(ranges)


@dataclass(frozen=True, kw_only=True)
class DriftSettings:
    drift_metrics: tuple[str, ...] | None = declare_setting(
        make_optional_parser("usual", _parse_monitored_metrics),
        "usual",
        "The metrics to monitor for drift. usual is the default set, and may stand beside other names.",
    )
    drift_floor: dict[str, float] | None = declare_setting(
        make_optional_parser("none", _parse_bounds),
        "none",
        "Values below which a segment drifts regardless of its baseline, such as novelty=2.5.",
    )
    drift_ceiling: dict[str, float] | None = declare_setting(
        make_optional_parser("none", _parse_bounds),
        "none",
        "Values above which a segment drifts regardless of its baseline, such as empty_share=0.3.",
    )
    drift_page_metrics: tuple[str, ...] | None = declare_setting(
        make_optional_parser("none", parse_names),
        "none",
        "Further metrics whose large moves, floors and ceilings are critical.",
    )
    drift_excluded_dates: tuple[tuple[int, int], ...] | None = declare_setting(
        make_optional_parser("none", _parse_date_ranges),
        "none",
        "UTC dates to exclude from the drift baseline, such as 2026-11-27..2026-11-30.",
    )
