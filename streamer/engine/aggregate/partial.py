"""Partial aggregates: the sums that scoring passes to aggregation. Their rows can be added in any grouping."""

from dataclasses import dataclass, field
from typing import Annotated, Final, Self

import numpy as np

from streamer.columnar.columns import Array, Columns, NamedColumns, RaggedArray, StringArray
from streamer.columnar.jit import kernel
from streamer.columnar.serialization import SnapshotKey

# A list is assigned to a bucket by a hash of its user, so that standard errors can be clustered by user.
USER_BUCKET_COUNT = 32
# The second axis of `PartialAggregate.sums`: the sum of a column's values, and the number of lists that have a value.
SUM: Final = 0
COUNT: Final = 1
# The columns of `ItemExposure.sums` for an item, over the lists that held it. NORMALIZED_SUM is Σ 1/√(list length).
SERVE_COUNT, NORMALIZED_SUM, SURPRISAL_SUM = range(3)
# The same columns for an item group: its listed items, those that have a value, and the sum of these values.
# The value is an item's surprisal in the served stage, and its relevance in the settling stage.
GROUP_ITEM_COUNT, GROUP_VALUE_COUNT, GROUP_VALUE_SUM = range(3)
EXPOSURE_COLUMN_COUNT = 3


@dataclass(frozen=True, eq=False)
class ItemExposure(Columns):
    """Sparse sums by item code, or by group code."""

    item: Array  # int32
    sums: Array  # [row, EXPOSURE_COLUMN_COUNT]

    def __len__(self) -> int:
        """Overrides the slower generic method, because this one is on a hot path."""
        return len(self.item)

    @classmethod
    def make_empty(cls) -> Self:
        return cls(np.empty(0, np.int32), np.empty((0, EXPOSURE_COLUMN_COUNT)))


@dataclass(frozen=True, eq=False)
class ListedItems(Columns):
    """A compact ItemExposure for the items of single lists: SERVE_COUNT is 1, and the list gives NORMALIZED_SUM."""

    item: Array  # int32
    surprisal: Array  # float32, which suffices for the causes of alerts, its only use; 0 if missing


ExposureColumns = ListedItems | ItemExposure


@dataclass(frozen=True, eq=False)
class PartialAggregate(Columns):
    """Rows in time order. A row is one list or one outcome; in saved state of format 1 it can be a sum of lists."""

    time: Array  # when the values became known
    served_at: Array
    labels: StringArray
    bucket: Array  # uint8: the user bucket
    observation_kind: Annotated[Array, SnapshotKey("vote")]  # uint8: how drift detection samples the list
    sums: Array  # [row, SUM or COUNT, column of the stage]
    items: Annotated[
        RaggedArray[ExposureColumns], SnapshotKey("shown")
    ]  # the served items or, in the settling stage, the relevant ones
    groups: RaggedArray[ItemExposure]  # by group code
    # In the served stage, the optional columns of `RecommendationBatch`.
    extras: Annotated[NamedColumns, SnapshotKey("extras", is_optional=True)] = field(
        default_factory=lambda: NamedColumns({})
    )

    @classmethod
    def make_empty(cls, column_count: int) -> Self:
        no_timestamps = np.empty(0, np.int64)
        no_bytes = np.empty(0, np.uint8)
        no_labels = StringArray.make_missing(0)
        no_sums = np.empty((0, 2, column_count))
        return cls(
            no_timestamps,
            no_timestamps,
            no_labels,
            no_bytes,
            no_bytes,
            no_sums,
            make_empty_item_lists(0),
            make_empty_exposure_lists(0),
        )


@dataclass(frozen=True, eq=False)
class InteractionSums(Columns):
    """The interaction counts of items and item groups, regardless of segment. Rows are in time order."""

    time: Array
    items: RaggedArray[ExposureColumns]
    groups: RaggedArray[ItemExposure]


@dataclass(frozen=True, eq=False)
class SegmentRows(Columns):
    """The rows of a partial aggregate, with a segment index instead of the labels."""

    time: Array
    segment: Array  # int32
    bucket: Array
    sums: Array


def convert_values_to_sums(values: Array) -> Array:
    """Converts `values`, which is [list, column] with NaN for a missing value, to `PartialAggregate.sums`."""
    sums = np.empty((len(values), 2, values.shape[1]))
    _fill_sums(values, sums)
    return sums


def make_empty_exposure_lists(row_count: int) -> RaggedArray[ItemExposure]:
    return RaggedArray(np.zeros(row_count + 1, np.int64), ItemExposure.make_empty())


def make_empty_item_lists(row_count: int) -> RaggedArray[ExposureColumns]:
    return make_counted_item_lists(np.zeros(row_count + 1, np.int64), np.empty(0, np.int32))


def make_counted_item_lists(offsets: Array, item_codes: Array) -> RaggedArray[ExposureColumns]:
    """Returns lists of items that are only counted, so their surprisal is 0."""
    return RaggedArray(offsets, ListedItems(item_codes, np.zeros(len(item_codes), np.float32)))


def make_served_item_lists(offsets: Array, item_codes: Array, surprisal: Array) -> RaggedArray[ExposureColumns]:
    """Returns lists of served items. `surprisal` is NaN for an item that has none."""
    narrowed_surprisal = surprisal.astype(np.float32)
    narrowed_surprisal[np.isnan(narrowed_surprisal)] = 0
    # `item_codes` is copied because, as a view, it could keep alive all the items that `top_k` has truncated.
    return RaggedArray(offsets, ListedItems(item_codes.copy(), narrowed_surprisal))


def compute_group_sums(offsets: Array, group_codes: Array, values: Array) -> RaggedArray[ItemExposure]:
    """Returns a row of group sums for each listed item and label.

    `group_codes` is [listed item, label]. `values` has each listed item's value, or NaN if it has none.
    """
    label_count = group_codes.shape[1]
    if not label_count:
        return make_empty_exposure_lists(len(offsets) - 1)
    sums = np.stack([np.ones(len(values)), ~np.isnan(values), np.nan_to_num(values)], axis=1)
    return RaggedArray(offsets * label_count, ItemExposure(group_codes.ravel(), np.repeat(sums, label_count, axis=0)))


@kernel
def add_rows_by_segment(totals: Array, segments: Array, sums: Array) -> None:
    """Does `totals[segments[row]] += sums[row]` for every row. Both arrays must be contiguous and three-dimensional."""
    for row in range(len(segments)):
        total = totals[segments[row]]
        addend = sums[row]
        for statistic in range(2):
            for column in range(sums.shape[2]):
                total[statistic, column] += addend[statistic, column]


@kernel
def _fill_sums(values: Array, sums: Array) -> None:
    for row in range(len(values)):
        for column in range(values.shape[1]):
            is_missing = np.isnan(values[row, column])
            sums[row, SUM, column] = 0 if is_missing else values[row, column]
            sums[row, COUNT, column] = not is_missing
