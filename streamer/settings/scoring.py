"""Settings that define the metrics and the watermark. Durations are in milliseconds. None means `all` or `none`."""

import re
from dataclasses import dataclass
from typing import Any

from streamer.settings.values import (
    SECOND_MS,
    declare_parser,
    declare_setting,
    make_optional_parser,
    parse_count,
    parse_duration,
    parse_names,
    parse_number,
    parse_positive_duration,
)

# The exported series, the alerts, the score rows or Prometheus itself use these names. An id must never become a label.
_RESERVED_LABELS = {
    *("window", "metric", "reason", "control", "le", "quantile", "job", "instance", "pod", "alertname", "severity"),
    *("state", "value", "expected", "timestamp", "request_id", "user_id", "item_id", "items", "preceding_deploy"),
}


@declare_parser("DURATION,...")
def _parse_windows(raw_value: Any) -> dict[str, int]:
    durations_ms = {name: parse_duration(name) for name in parse_names(raw_value)}
    if not durations_ms or min(durations_ms.values()) < SECOND_MS:
        raise ValueError("expected one or more durations of at least 1s")
    return durations_ms


@declare_parser("FIELD,...")
def _parse_labels(raw_value: Any) -> tuple[str, ...]:
    for label in (labels := parse_names(raw_value)):
        if not re.fullmatch(r"[A-Za-z]\w*", label, re.ASCII):
            raise ValueError(f"{label!r} is not a Prometheus label name: use letters, digits and underscores")
        if label in _RESERVED_LABELS:
            raise ValueError(f"{label!r} is reserved: map the field to another name")
    return labels


@declare_parser("FRACTION")
def _parse_fraction(raw_value: Any) -> float:
    if not 0 < (share := parse_number(raw_value)) <= 1:
        raise ValueError("expected a share above 0 and at most 1")
    return share


@dataclass(frozen=True, kw_only=True)
class ScoringSettings:
    history: int | None = declare_setting(
        make_optional_parser("all", parse_positive_duration),
        "30d",
        "How long an interaction is retained, or all for no limit.",
    )
    recent: int = declare_setting(
        parse_positive_duration, "1h", "The shorter history that novelty_recent uses. At most history."
    )
    profile_size: int | None = declare_setting(
        make_optional_parser("all", parse_count),
        "50",
        "How many of a user's latest items make up their profile, or all.",
    )
    top_k: int | None = declare_setting(
        make_optional_parser("all", parse_count), "all", "Score only this many items from the top of each list."
    )
    feedback_window: int = declare_setting(
        parse_duration, "10m", "How long after a list an interaction counts as feedback on it."
    )
    feedback_grace: int = declare_setting(
        parse_duration, "5m", "How much longer a list waits for feedback that arrives late."
    )
    forget_after: int = declare_setting(
        parse_duration, "14d", "An item that a user last saw this long ago counts as forgotten."
    )
    fresh_for: int = declare_setting(parse_positive_duration, "3d", "How long a new item counts as fresh.")
    enabled_metrics: tuple[str, ...] | None = declare_setting(
        make_optional_parser("all", parse_names), "all", "The metrics to compute and export."
    )
    windows: dict[str, int] = declare_setting(
        _parse_windows, "5m,1h,24h", "The lengths of the rolling windows of the gauges."
    )
    labels: tuple[str, ...] = declare_setting(
        _parse_labels, "model,surface", "The fields by which lists are grouped into segments."
    )
    max_segments: int = declare_setting(
        parse_count, "200", "The maximum number of segments. Lists of any further segment get the label value other."
    )
    pair_sample: float = declare_setting(
        _parse_fraction, "1", "The share of users for whom item pairs (co-occurrence) are counted."
    )


@dataclass(frozen=True, kw_only=True)
class WatermarkSettings:
    lateness: int = declare_setting(parse_duration, "30s", "How long to wait for events that arrive out of order.")
    idle_timeout: int = declare_setting(
        parse_positive_duration, "1m", "After this long with no message, a stream no longer holds back the watermark."
    )
    max_waiting: int = declare_setting(
        parse_count, "4000000", "The reorder buffer's capacity in events. Above this, the oldest are applied early."
    )
