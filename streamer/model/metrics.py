"""Describes metrics to the code that displays them, without their implementation."""

from dataclasses import dataclass
from typing import NamedTuple

# Units.
SHARE = "share"
NATS = "nats"
DISTANCE = "distance"
SCORE = "score"


@dataclass(frozen=True, kw_only=True)
class MetricDefinition:
    """The name, help text, unit and range of a metric."""

    name: str
    description: str
    higher_means: str  # completes the sentence "Higher means ..."
    unit: str = SHARE
    low: float = 0
    high: float = 1


class MetricFailure(NamedTuple):
    """An error in a custom metric or custom state column, for one batch."""

    name: str
    cause: str
