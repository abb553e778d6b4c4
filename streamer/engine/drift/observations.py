"""Adds the metric values of sampled lists to the current minute's accumulator of each series.

An *observation* is one sampled list's value of one metric. An *unsampled* metric observes every list.
"""

import math
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, Record
from streamer.columnar.jit import inline_helper, kernel, kernel_helper
from streamer.engine.aggregate.partial import USER_BUCKET_COUNT, PartialAggregate
from streamer.engine.drift.sampling import COLD_USER, FOLLOW_UP, NOT_SAMPLED, OBSERVATION_KIND_COUNT, WARM_USER
from streamer.engine.metrics.plan import MetricPlan
from streamer.engine.metrics.traffic import (
    COLD_ITEMS_COLUMN,
    COLD_USER_COLUMN,
    INTERACTION_GAP_COLUMN,
    SERVED_TRAFFIC_COLUMNS,
)
from streamer.model.events import MAX_TIMESTAMP
from streamer.settings.values import MINUTE_MS

POPULATION_ROW = 0  # the population's row in the series table
NO_SERIES = 0  # marks an unused entry of `series_rows`; no segment maps to the population's row
PERSONALIZATION_TOP_K = 32  # Personalization compares this many items from the top of each list.

# The sums that are kept over any set of observations. The last two are only used to explain an incident.
SUM_NAMES = (
    "count",  # the number of observations; fractional once they are weighted
    "value_sum",
    "cold_item_share_sum",
    "no_history_count",  # observations of users who have no history at all
)
SUMS_DTYPE = np.dtype([(name, "f8") for name in SUM_NAMES])
WEIGHTED_TOTAL_INDEX = NOT_SAMPLED  # This otherwise unused accumulator entry receives the minute's weighted sums.
ACCUMULATOR_FIELDS = [
    ("minute_accumulator", SUMS_DTYPE, OBSERVATION_KIND_COUNT),  # by observation kind
    ("user_checksum", "f8"),  # identifies the set of users in this minute, if they are few
    ("interaction_gap_seconds_sum", "f8"),  # population only: the time from the latest interaction to each list
    ("previous_list_items", "i4", PERSONALIZATION_TOP_K),  # personalization only; padded with 0, which is no item
    ("previous_list_length", "f8"),
    ("bucket_list_counts", "f8", USER_BUCKET_COUNT),  # unsampled metrics only, by user bucket
    ("bucket_value_sums", "f8", USER_BUCKET_COUNT),  # likewise
]

# Each user adds this plus their hash bucket to the checksum, so up to four users' buckets cannot mimic one more user.
_CHECKSUM_PER_USER = 4 * USER_BUCKET_COUNT

# Indices into one row of `PartialAggregate.sums`.
_VALUE = 0
_HAS_VALUE = 1
_COLD_ITEM_SHARE_COLUMN = SERVED_TRAFFIC_COLUMNS.index(COLD_ITEMS_COLUMN)
_NO_HISTORY_COLUMN = SERVED_TRAFFIC_COLUMNS.index(COLD_USER_COLUMN)
_LOG_USER_COUNT_COLUMN = SERVED_TRAFFIC_COLUMNS.index("log_users")
_IN_STALL_COLUMN = SERVED_TRAFFIC_COLUMNS.index("in_stall")
_INTERACTION_GAP_SECONDS_COLUMN = SERVED_TRAFFIC_COLUMNS.index(INTERACTION_GAP_COLUMN)

# Special values of `ObservationBatch.metric_columns`.
_NOT_IN_STAGE = -1
_COMPUTED_FROM_ITEMS = -2


class ObservationBatch(NamedTuple):
    """The lists of one stage, served or settling, in a form that kernels can read."""

    sampled_rows: Array  # in time order
    cursor: Array  # how many of `sampled_rows` have been accumulated, and how many of all rows for unsampled metrics
    is_served_stage: bool
    metric_columns: Array  # each monitored metric's column in `sums`; _NOT_IN_STAGE for an unsampled metric
    unsampled_columns: Array  # for each unsampled metric: its index among the monitored ones, and its column
    # The next four are indexed by row.
    timestamps: Array
    segments: Array
    kinds: Array
    user_buckets: Array
    sums: Array  # [row, _VALUE or _HAS_VALUE, column]
    item_offsets: Array
    items: Array


def list_unsampled_metrics(plan: MetricPlan) -> list[str]:
    """Returns the metrics that have a value for an empty list when it is served."""
    return [metric.name for metric in plan.served.formulas if metric.include_empty]


def build_observation_batch(
    plan: MetricPlan, lists: PartialAggregate, segments: Array, *, is_served_stage: bool
) -> ObservationBatch:
    """Selects the sampled rows of `lists`. Follow-ups count only in the settling stage, which has feedback metrics."""
    is_sampled = lists.observation_kind != NOT_SAMPLED
    if is_served_stage:
        is_sampled &= lists.observation_kind != FOLLOW_UP
        column_by_metric = plan.served.metric_indices | {"personalization": _COMPUTED_FROM_ITEMS}
    else:
        column_by_metric = plan.settling.metric_indices
    sampled_rows = np.flatnonzero(is_sampled)
    metric_columns = np.array(
        [column_by_metric.get(metric, _NOT_IN_STAGE) for metric in plan.monitored_metrics], np.int64
    )
    unsampled_indices = np.flatnonzero(np.isin(plan.monitored_metrics, list_unsampled_metrics(plan)) & is_served_stage)
    unsampled_columns = np.column_stack([unsampled_indices, metric_columns[unsampled_indices]])
    metric_columns[unsampled_indices] = _NOT_IN_STAGE
    if _COMPUTED_FROM_ITEMS in metric_columns:
        sampled_rows = _sort_by_time_and_content(lists, sampled_rows)
    return ObservationBatch(
        sampled_rows=sampled_rows,
        cursor=np.zeros(2, np.int64),
        is_served_stage=is_served_stage,
        metric_columns=metric_columns,
        unsampled_columns=unsampled_columns,
        timestamps=lists.time,
        segments=segments,
        kinds=lists.observation_kind,
        user_buckets=lists.bucket,
        sums=lists.sums,
        item_offsets=lists.items.offsets,
        items=lists.items.values.item,
    )


def _sort_by_time_and_content(lists: PartialAggregate, rows: Array) -> Array:
    """Personalization compares consecutive lists, so the order of arrival must not break ties between timestamps."""
    content_checksums = np.einsum("ij->i", lists.sums[:, _VALUE]) + lists.bucket
    # Complex numbers sort by their real part first. That is far faster than `lexsort` on timestamps that are in order.
    sort_keys = lists.time + 1j * content_checksums
    order: Array = np.argsort(sort_keys[rows], kind="stable")
    return rows[order]


@kernel
def accumulate_observations(table: Array, series_rows: Array, batch: ObservationBatch, minute: int) -> int:
    """Accumulates the observations of `batch` up to the end of `minute`, and advances the batch's cursor.

    `series_rows[segment, metric]` has the rows of `table` that an observation belongs to.
    Returns the minute of the next observation, or MAX_TIMESTAMP if there is none.
    """
    next_list_minute = _accumulate_unsampled_metrics(table, series_rows, batch, minute)
    for row in batch.sampled_rows[batch.cursor[0] :]:
        row_minute = batch.timestamps[row] // MINUTE_MS
        if row_minute > minute:
            return int(min(row_minute, next_list_minute))
        batch.cursor[0] += 1
        sums = batch.sums[row]
        if batch.is_served_stage:
            _add_population_observation(table[POPULATION_ROW], sums)
        for metric_index, column in enumerate(batch.metric_columns):
            has_value = column == _COMPUTED_FROM_ITEMS or (column != _NOT_IN_STAGE and sums[_HAS_VALUE, column] != 0)
            if not has_value:
                continue
            for series_row in series_rows[batch.segments[row], metric_index]:
                if series_row != NO_SERIES:
                    _add_observation(table[series_row], batch, row, column)
    return next_list_minute


@kernel_helper
def _accumulate_unsampled_metrics(table: Array, series_rows: Array, batch: ObservationBatch, minute: int) -> int:
    """Adds every list up to the end of `minute` to its user's bucket. Returns the minute of the next list."""
    if not len(batch.unsampled_columns):
        return MAX_TIMESTAMP
    for row in range(batch.cursor[1], len(batch.timestamps)):
        if batch.timestamps[row] >= (minute + 1) * MINUTE_MS:
            batch.cursor[1] = row
            return int(batch.timestamps[row] // MINUTE_MS)
        bucket = batch.user_buckets[row]
        for index in range(len(batch.unsampled_columns)):
            metric_index = batch.unsampled_columns[index, 0]
            column = batch.unsampled_columns[index, 1]
            for series_row in series_rows[batch.segments[row], metric_index]:
                if series_row != NO_SERIES and batch.sums[row, _HAS_VALUE, column]:
                    series = table[series_row]
                    series["minute_accumulator"][WARM_USER]["count"] += 1
                    series["bucket_list_counts"][bucket] += 1
                    series["bucket_value_sums"][bucket] += batch.sums[row, _VALUE, column]
    batch.cursor[1] = len(batch.timestamps)
    return MAX_TIMESTAMP


@inline_helper
def _add_population_observation(population: Record, sums: Array) -> None:
    """Adds ln(number of users) and the silence before one list. An unknown silence, or a stall, counts as infinite."""
    accumulator = population["minute_accumulator"][WARM_USER]
    accumulator["count"] += 1
    accumulator["value_sum"] += sums[_VALUE, _LOG_USER_COUNT_COLUMN]
    if sums[_HAS_VALUE, _INTERACTION_GAP_SECONDS_COLUMN] and not sums[_VALUE, _IN_STALL_COLUMN]:
        population["interaction_gap_seconds_sum"] += sums[_VALUE, _INTERACTION_GAP_SECONDS_COLUMN]
    else:
        population["interaction_gap_seconds_sum"] += math.inf


@inline_helper
def _add_observation(series: Record, batch: ObservationBatch, row: int, column: int) -> None:
    sums = batch.sums[row]
    if column == _COMPUTED_FROM_ITEMS:
        items = batch.items[batch.item_offsets[row] : batch.item_offsets[row + 1]]
        value = _measure_personalization(series, items[:PERSONALIZATION_TOP_K])
    else:
        value = sums[_VALUE, column]
    if not math.isfinite(value):
        return
    kind = batch.kinds[row]
    accumulator = series["minute_accumulator"][kind]
    accumulator["count"] += 1
    accumulator["value_sum"] += value
    if kind != FOLLOW_UP:
        series["user_checksum"] += _CHECKSUM_PER_USER + batch.user_buckets[row]
    if batch.is_served_stage:
        accumulator["cold_item_share_sum"] += sums[_VALUE, _COLD_ITEM_SHARE_COLUMN]
        accumulator["no_history_count"] += sums[_VALUE, _NO_HISTORY_COLUMN]


@kernel_helper
def _measure_personalization(series: Record, items: Array) -> float:
    """Returns the cosine distance between `items` and the series' previous list, and stores `items` as that list.

        distance = 1 − |A ∩ B| / √(|A| · |B|)

    The distance of the first list is 0 / 0, which is NaN.
    """
    previous_items = series["previous_list_items"]
    previous_length = series["previous_list_length"]
    shared_item_count = 0
    for item in items:
        for rank in range(PERSONALIZATION_TOP_K):
            shared_item_count += previous_items[rank] == item
    for rank in range(PERSONALIZATION_TOP_K):
        previous_items[rank] = items[rank] if rank < len(items) else 0
    series["previous_list_length"] = len(items)
    return 1 - shared_item_count / math.sqrt(len(items) * previous_length)


@kernel_helper
def has_visits(series: Record) -> bool:
    """Returns whether the current minute has an observation other than a follow-up."""
    accumulator = series["minute_accumulator"]
    return bool(accumulator[WARM_USER]["count"] + accumulator[COLD_USER]["count"] > 0)


@kernel_helper
def add_sums(target: Record, source: Record, weight: float) -> None:
    """Computes `target += weight · source` for each of SUM_NAMES."""
    target["count"] += source["count"] * weight
    target["value_sum"] += source["value_sum"] * weight
    target["cold_item_share_sum"] += source["cold_item_share_sum"] * weight
    target["no_history_count"] += source["no_history_count"] * weight


@kernel_helper
def clear_accumulator(series: Record) -> None:
    for kind in range(OBSERVATION_KIND_COUNT):
        accumulator = series["minute_accumulator"][kind]
        accumulator["count"] = 0
        accumulator["value_sum"] = 0
        accumulator["cold_item_share_sum"] = 0
        accumulator["no_history_count"] = 0
    series["user_checksum"] = 0
    series["interaction_gap_seconds_sum"] = 0
