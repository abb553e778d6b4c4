"""Declares the sums and rates of the configured outcomes. They belong to a segment, not to a single list."""

import hashlib
import math
from dataclasses import dataclass

from streamer.model.metrics import MetricDefinition
from streamer.settings.launch import Outcome

OUTCOME_KINDS = ("familiar", "discovery", "popular")
FAMILIAR, DISCOVERY, POPULAR = range(len(OUTCOME_KINDS))


@dataclass(frozen=True, kw_only=True)
class OutcomeRate(MetricDefinition):
    """The number or value of outcomes per list. A/B comparisons use these rates."""

    saved_name: str


def _compute_revision(outcome: Outcome) -> str:
    """Returns a hash of the outcome's definition. It is part of the saved names, so a change resets the sums."""
    return hashlib.sha256(repr((sorted(outcome.events), outcome.window)).encode()).hexdigest()[:8]


def list_outcome_columns(outcomes: dict[str, Outcome]) -> list[str]:
    """Returns the names of the sums: for each outcome and each of OUTCOME_KINDS, the count and then the value."""
    return [
        f"{name}@{_compute_revision(outcome)} {kind} {measure}"
        for name, outcome in outcomes.items()
        for kind in OUTCOME_KINDS
        for measure in ("count", "value")
    ]


def declare_outcome_rates(outcomes: dict[str, Outcome]) -> list[OutcomeRate]:
    """Returns three rates for each outcome: its count, its value, and its count of the kind `discovery`."""
    rates = []
    for name, outcome in outcomes.items():
        for suffix, subject, higher_means, unit, low in (
            ("", f"Outcomes of the type {name} that are", "more of these outcomes", "outcomes", 0),
            ("_value", f"The value of the {name} outcomes that are", "more value", "value", -math.inf),
            (
                "_discovery",
                f"Outcomes of the type {name} with unseen long-tail items,",
                "more discoveries",
                "outcomes",
                0,
            ),
        ):
            rate = OutcomeRate(
                name=f"{name}{suffix}_per_list",
                saved_name=f"{name}{suffix}@{_compute_revision(outcome)}",
                description=f"{subject} credited to a list, on average.",
                higher_means=higher_means,
                unit=unit,
                low=low,
                high=math.inf,
            )
            rates.append(rate)
    return rates
