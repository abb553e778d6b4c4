"""The engine's input: batches of valid events, with ids as text and times as epoch milliseconds."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, Self

import numpy as np

from streamer.columnar.columns import Array, Columns, NamedColumns, RaggedArray, StringArray, make_empty_string_lists
from streamer.columnar.serialization import SnapshotKey
from streamer.settings.values import HOUR_MS

INTERACTIONS = "interactions"
RECOMMENDATIONS = "recommendations"
STREAMS = (INTERACTIONS, RECOMMENDATIONS)

# The values of `InteractionBatch.kind`. An erasure has a user and needs no item.
IRRELEVANT, RELEVANT, ERASURE = range(3)

LABEL_SEPARATOR = "\x1f"
UNKNOWN_LABEL = "unknown"  # the value of a label that is missing
USER_ACTIVITY = "user_activity"  # the label whose value the engine computes
VERSION = "version"  # the field of a list, which may also be a label, and its column in `RecommendationBatch.extras`
OUTCOME_PREFIX = "outcome "  # of an outcome's mask in `InteractionBatch.extras`
ITEM_LABEL_PREFIX = "label "  # of an item label's column in `CatalogueEntries.attributes`

# Sentinels before and after every real timestamp. Adding a duration to either does not overflow int64.
MIN_TIMESTAMP = -(2**60)
MAX_TIMESTAMP = 2**60
# A count, size or duration that has no limit. Subtracting it from a real timestamp does not overflow int64.
UNLIMITED = 2**60

# A list that is further behind the watermark is dropped. This also bounds the clock skew between a list and the
# interactions that carry its request id.
MAX_LATENESS_MS = HOUR_MS

# A list may be logged as fragments, one for each item. All fragments of a list lie within the span. Where neither a
# request id nor ranks identify the list, each fragment must also follow the previous one within the gap.
MAX_FRAGMENT_SPAN_MS = 5000
MAX_FRAGMENT_GAP_MS = 10
MAX_LIST_ITEMS = 10_000
_ITEMS_PER_EVENT = 4  # This many listed items take about as much memory and time as one interaction.

TopicPartition = tuple[str, int]


@dataclass(frozen=True, eq=False)
class InteractionBatch(Columns):
    time: Array  # int64
    user: StringArray
    item: StringArray
    request: StringArray
    kind: Array  # uint8
    # Optional columns. `delay` is the arrival time minus the event time, if known. With outcomes, there is also
    # `value`, and for each outcome a mask that is named OUTCOME_PREFIX + its name.
    extras: NamedColumns = field(default_factory=lambda: NamedColumns({}))

    @classmethod
    def empty(cls) -> Self:
        no_strings = StringArray.make_missing(0)
        return cls(np.empty(0, np.int64), no_strings, no_strings, no_strings, np.empty(0, np.uint8))

    @property
    def weight(self) -> int:
        """The cost of the batch in memory and time, where one interaction costs 1."""
        return len(self)


@dataclass(frozen=True, eq=False)
class RecommendationBatch(Columns):
    """Served lists as they were logged. The engine drops duplicate items and truncates to `top_k`."""

    time: Array  # int64
    user: StringArray
    request: StringArray
    labels: StringArray  # the values of the `labels` setting, joined by LABEL_SEPARATOR
    items: RaggedArray[StringArray]  # No id is missing.
    margins: RaggedArray[
        Array
    ]  # float64: each item's score minus its baseline score; an empty row unless both are given
    rank: Array  # float64: the rank of a fragment; NaN for a complete list
    # int32: where the list came from, in the caller's own terms. The engine copies it to the list's scores and never
    # interprets it. A worker sets the number of the Kafka partition, and `score` sets the list's index in its input.
    source_tag: Annotated[Array, SnapshotKey("partition")]
    item_labels: RaggedArray[
        StringArray
    ]  # for each item, `name=value` joined by LABEL_SEPARATOR; an empty row if none is read
    # Optional columns. VERSION is there if some list has one, as fixed-width UTF-8 bytes that are empty if missing.
    extras: Annotated[NamedColumns, SnapshotKey("extras", is_optional=True)] = field(
        default_factory=lambda: NamedColumns({})
    )

    @classmethod
    def empty(cls) -> Self:
        no_strings = StringArray.make_missing(0)
        no_string_lists = make_empty_string_lists(0)
        return cls(
            time=np.empty(0, np.int64),
            user=no_strings,
            request=no_strings,
            labels=no_strings,
            items=no_string_lists,
            margins=RaggedArray(np.zeros(1, np.int64), np.empty(0)),
            rank=np.empty(0),
            source_tag=np.empty(0, np.int32),
            item_labels=no_string_lists,
        )

    @property
    def weight(self) -> int:
        """The cost of the batch in memory and time, where one interaction costs 1."""
        return len(self) + len(self.items.values) // _ITEMS_PER_EVENT


class Step(NamedTuple):
    """The engine's unit of work: all events before `watermark` that no earlier step had, in any order.

    An event that is before the previous step's watermark is *late*.
    """

    interactions: InteractionBatch
    lists: RecommendationBatch
    watermark: int
    is_final: bool = False  # The input has ended, so every open list settles now.

    @property
    def event_count(self) -> int:
        return len(self.interactions) + len(self.lists)


@dataclass(frozen=True, eq=False)
class CatalogueEntries(Columns):
    """Each entry replaces all that was known about its item, so an empty entry removes the item."""

    item: StringArray
    title: StringArray
    tags: RaggedArray[StringArray]  # No tag is missing.
    embedding: RaggedArray[Array]  # float32 with a norm of 1; an empty row where there is none
    attributes: NamedColumns  # the other columns that metrics read, as Python objects; None where there is no value
