"""The results of drift detection. Times are timestamps in milliseconds, and field names are released as JSON."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

from streamer.columnar.columns import Array
from streamer.columnar.serialization import SnapshotKey
from streamer.model.events import VERSION

# The released spellings of the critical and the warning severity.
CRITICAL_SEVERITY = "page"
WARNING_SEVERITY = "notice"

TRAFFIC_METRIC = "traffic"  # the lists per minute of all models together; it is monitored, but is no list metric
NO_RECENT_LISTS_REASON = "no_recent_lists"


@dataclass(frozen=True)
class Deploy:
    """A segment's first list with a new `version`, or with an earlier one that has returned."""

    time: int
    labels: dict[str, str]  # the segment's
    version: str

    def matches_labels(self, labels: dict[str, str]) -> bool:
        """Returns whether the deploy's segment has each of `labels`, in which `*` stands for any value."""
        return all(value in ("*", self.labels.get(name)) for name, value in labels.items())


def get_scope_labels(labels: dict[str, str]) -> dict[str, str]:
    """Returns `labels` without `version`. Segments that differ only in that label have the same deploys."""
    return {name: value for name, value in labels.items() if name != VERSION}


@dataclass(frozen=True)
class ItemShift:
    """An item's share of all served items, before and during an incident."""

    item: str
    title: str | None
    share_before: float
    share_now: float


@dataclass(frozen=True)
class Cause:
    """The three `from_` parts are in the metric's unit, and add up to the incident's value minus its expected value."""

    items: tuple[ItemShift, ...]  # the items whose exposure changed most
    from_items: float
    from_popularity: float
    from_traffic: float
    remarks: tuple[str, ...]  # sentences, such as on a jump in cold items or cold users


@dataclass(frozen=True)
class Alert:
    """Reports that an incident has opened, become critical or been resolved."""

    time: int  # the event time of the decision
    labels: dict[str, str]
    metric: str  # a list metric, `traffic` or `population`
    state: str  # `firing` or `resolved`
    value: float
    expected: float
    severity: str
    # For a firing alert, the latest deploy shortly before it.
    preceding_deploy: Annotated[Deploy | None, SnapshotKey("preceding_deploy", omit_if_none=True)] = None


@dataclass(frozen=True)
class Incident:
    start: int
    end: int | None  # None while the incident is open
    direction: int  # −1 for a fall, 1 for a rise
    value: float
    expected: float
    cause: Cause | None
    severity: str  # the highest severity so far
    floor: float | None = None  # the `drift_floor` that the value is below, if any
    accepted: bool = False  # whether the incident ended because its level was accepted as normal
    # The `drift_ceiling` that the value is above, if any.
    ceiling: Annotated[float | None, SnapshotKey("ceiling", omit_if_none=True)] = None
    # That of the latest alert that has one. It is set only in a report.
    preceding_deploy: Annotated[Deploy | None, SnapshotKey("preceding_deploy", omit_if_none=True)] = None

    def with_values(self, value: float, expected: float) -> Self:
        """Returns a copy with `value` and `expected`. Each part of the cause keeps its share of their difference."""
        cause = self.cause
        if cause:
            deviation = value - expected
            previous_deviation = self.value - self.expected
            factor = deviation / (previous_deviation or math.inf)
            from_popularity = cause.from_popularity * factor
            from_traffic = cause.from_traffic * factor
            from_items = deviation - from_popularity - from_traffic
            cause = Cause(cause.items, from_items, from_popularity, from_traffic, cause.remarks)
        return replace(self, value=value, expected=expected, cause=cause)


@dataclass(frozen=True, eq=False)
class Trace:
    """Arrays of equal length for plotting, oldest first, with NaN for an unknown value."""

    time: Array
    value: Array
    expected: Array
    low: Array
    high: Array


@dataclass(frozen=True)
class Verdict:
    """The current state of one metric in one segment. The *band* is the range from `low` to `high`."""

    labels: dict[str, str]  # `model` is `*` for all models together
    metric: str
    drift: int | None  # −1 below the band, 1 above it, 0 inside it; None if undetermined
    reason: str | None  # why `drift` is undetermined: `learning`, `thin_traffic`, `no_recent_lists` or `stalled`
    value: float | None
    expected: float | None
    low: float | None
    high: float | None
    incidents: tuple[Incident, ...]  # oldest first; only the last can be open
    severity: str | None = None  # of the open incident
    accepted_at: int | None = None  # the time of the latest acceptance, which can be undone
    judged_share: float | None = None  # the share of the minutes with observations in which `drift` was determined
    value_since: int | None = None  # `value` is the mean of the observations since this time.


@dataclass(frozen=True)
class DriftReport:
    verdicts: tuple[Verdict, ...] = ()
    population: Verdict | None = None  # the verdict on the number of users, which has no labels
