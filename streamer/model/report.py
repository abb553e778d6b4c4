"""The engine's output: the result of each step, and the report of all metric values at one watermark.

A report is immutable, so any thread may read it. `Evaluator.report()` returns one, so its field names are public.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from streamer.columnar.columns import Array, Columns, NamedColumns, RaggedArray, StringArray
from streamer.model.drift import Alert, Deploy, DriftReport
from streamer.model.metrics import MetricDefinition, MetricFailure

UNBOUNDED_WINDOW = "all"  # the name of the unbounded window, which starts when the state was created


@dataclass(frozen=True, eq=False)
class Scores(Columns):
    """The scores of settled lists, in the order in which the lists were applied. A missing value is NaN."""

    time: Array
    user: StringArray
    request: StringArray
    labels: StringArray
    source_tag: Array  # as in RecommendationBatch
    served: Array  # [list, Plan.served.columns]
    settling: Array  # [list, Plan.settling.columns]
    items: RaggedArray[NamedColumns]  # the columns of the item scores, if the engine keeps them

    @classmethod
    def empty(cls, served_column_count: int, settling_column_count: int) -> Self:
        no_strings = StringArray.make_missing(0)
        return cls(
            np.empty(0, np.int64),
            no_strings,
            no_strings,
            no_strings,
            np.empty(0, np.int32),
            np.empty((0, served_column_count)),
            np.empty((0, settling_column_count)),
            RaggedArray(np.zeros(1, np.int64), NamedColumns({})),
        )


class StepResult(NamedTuple):
    scores: list[Scores]  # Each has at least one list.
    alerts: list[Alert]
    failures: list[MetricFailure]  # of custom metrics and state columns


class StateSize(NamedTuple):
    """Counts of what the stores hold, and their memory use."""

    users: int  # N: the users with at least one interaction in the history
    items: int  # the items with at least one such interaction
    rows: int  # distinct (user, item) combinations
    pairs: int  # distinct item pairs that share a profile
    pair_bytes: int
    other_bytes: int
    list_bytes: int = 0  # open lists, recent feedback and the records of earlier lists
    pair_space_used: float = 0  # the used share of the address space that is reserved for pairs


@dataclass(frozen=True)
class Difference:
    """A variant's difference from the control. [`low`, `high`] is an always-valid 95% confidence interval."""

    labels: dict[str, str]  # the variant's segment
    control: str
    metric: str
    value: float  # variant minus control
    low: float
    high: float
    control_value: float
    lists: int
    control_lists: int


class OutcomeSums(NamedTuple):
    outcome: str
    kind: str  # familiar, discovery or popular
    outcomes: int  # the count
    value: float


@dataclass(frozen=True)
class GroupReport:
    """One value of an item label, within one segment. A missing value is None."""

    labels: dict[str, str]  # the segment's
    window: str  # the longest of the windows, or UNBOUNDED_WINDOW
    item_label: str
    group: str
    items: int  # the number of times that one of the group's items was listed
    exposure_share: float
    interaction_share: float | None  # among all interactions on the site; only for a label of the catalogue
    relevant_share: float | None  # among the segment's relevant items
    novelty: float | None
    precision: float | None


@dataclass(frozen=True)
class SegmentReport:
    labels: dict[str, str]
    lists: int
    empty_lists: int
    unreachable: dict[str, int]  # the count of lists that feedback could not have reached, by reason
    totals: dict[str, tuple[float, int]]  # metric: sum and count since the state began
    traffic: dict[str, tuple[float, int]]  # the same for columns that are not metrics
    latest_traffic: dict[str, tuple[float, int]]  # the same within the shortest window
    rolling: dict[str, dict[str, float]]  # window: metric: value; a metric with no value is left out
    rolling_lists: dict[str, int]  # window: lists served in it
    outcomes: tuple[OutcomeSums, ...] = ()  # since the state began


class TimelineSample(NamedTuple):
    """The subset of a report that the timeline records for plots."""

    clock: int | None  # the watermark
    segments: tuple[SegmentReport, ...]
    size: StateSize


@dataclass(frozen=True)
class Report:
    clock: int | None  # the watermark; None until it first moves
    metrics: dict[str, MetricDefinition]  # the enabled metrics, in declaration order
    segments: tuple[SegmentReport, ...]
    references: dict[str, float]  # popular, recent, random: the novelty that such a list would score
    drift: DriftReport
    differences: tuple[Difference, ...]
    interactions: int
    feedback: dict[str, int]  # relevant interactions with a request id: total, found, before_list, after_settled
    repeated_lists: int  # duplicates that were skipped
    open_lists: int
    history_filled: float | None  # the share of `history` that the state covers; None if history is `all`
    pair_sample: float | None  # the share of users whose pairs are counted; None if pairs are off
    size: StateSize
    metric_errors: dict[str, int]  # the count of failed batches, by custom metric or state column
    withheld: dict[str, float | None]  # metrics that pair sampling biases too much, with the relative bias if known
    interaction_gini: dict[str, float] = field(default_factory=dict)  # by window
    groups: tuple[GroupReport, ...] = ()
    item_labels: tuple[str, ...] = ()
    outcome_rates: dict[str, MetricDefinition] = field(default_factory=dict)  # also compared in `differences`
    shown_records: int | None = None  # (user, item) records that can be credited; None without outcomes
    dropped_shown_records: int = 0
    shadow_models: tuple[str, ...] = ()
    variant_label: str = "model"
    delays: dict[str, int] = field(default_factory=dict)  # milliseconds from serving to settling, by feedback metric
    deploys: tuple[Deploy, ...] = ()  # the latest ones of every segment, oldest first


def format_withholding_message(metric: str, relative_bias: float | None) -> str:
    reason = (
        "no recent list could show that it stays the same"
        if relative_bias is None
        else f"that moved it by {relative_bias:+.1%}"
    )
    return (
        f"{metric} is withheld: pairs are counted over fewer users to save memory, and {reason}. "
        "Raise memory_limit, or set pair_sample to accept an estimate."
    )
