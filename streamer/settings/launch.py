"""Settings that help to decide a launch: outcomes, item groups and shadow models."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamer.settings.values import (
    SECOND_MS,
    declare_parser,
    declare_setting,
    parse_count,
    parse_names,
    parse_positive_duration,
)

MAX_OUTCOMES = 8
MAX_SHADOW_OFFSET_MS = 5 * SECOND_MS  # A shadow list and its shown list are at most this far apart.


class Outcome(NamedTuple):
    events: tuple[str, ...]
    window: int  # milliseconds


@declare_parser("NAME=EVENT:DURATION,...")
def _parse_outcomes(raw_value: Any) -> dict[str, Outcome]:
    """Parses a TOML table for each outcome, or `name=event|event:window` with commas between outcomes."""
    tables = raw_value
    if not isinstance(tables, dict):
        matches = [re.fullmatch(r"(.*?)=(.*):(.*)", entry) for entry in parse_names(raw_value)]
        if not all(matches):
            raise ValueError("expected a name, events and a window, such as purchase=buy|order:7d")
        tables = {match[1].strip(): {"events": match[2].split("|"), "window": match[3]} for match in matches if match}
    if len(tables) > MAX_OUTCOMES:
        raise ValueError(f"expected at most {MAX_OUTCOMES} outcomes")
    for name, table in tables.items():
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise ValueError(f"{name!r} cannot name an outcome: use a letter, then letters, digits and _")
        if not isinstance(table, dict) or table.keys() != set(Outcome._fields) or not parse_names(table["events"]):
            raise ValueError(f'{name} needs events and window and nothing else, as in events = ["buy"], window = "7d"')
    return {
        name: Outcome(parse_names(table["events"]), parse_positive_duration(table["window"]))
        for name, table in tables.items()
    }


@declare_parser("FIELD,...")
def _parse_item_labels(raw_value: Any) -> tuple[str, ...]:
    for label in (labels := parse_names(raw_value)):
        if not re.fullmatch(r"\w[\w -]*", label):
            raise ValueError(f"{label!r} is not a field's name. For a path, name the label and map it in list_fields")
    return labels


@dataclass(frozen=True, kw_only=True)
class LaunchSettings:
    outcomes: dict[str, Outcome] = declare_setting(
        _parse_outcomes,
        "",
        "Events that are credited to the list that last showed their item, such as purchase=buy:7d.",
    )
    max_shown_records: int = declare_setting(
        parse_count,
        "50000000",
        "How many shown (user, item) records are retained for outcomes. Above this, the oldest are dropped.",
    )
    item_labels: tuple[str, ...] = declare_setting(
        _parse_item_labels, "", "Fields of a list's items, or columns of the catalogue, by which items are grouped."
    )
    max_groups: int = declare_setting(
        parse_count, "20", "How many groups of each item label are reported. The rest count as other."
    )
    shadow_models: tuple[str, ...] = declare_setting(
        parse_names, "", "The models whose lists were logged but not shown."
    )
