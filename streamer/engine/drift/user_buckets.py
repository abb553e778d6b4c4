"""Weights and counts the users of a metric that has a value for an empty list. Such a metric observes every list.

Visits cannot be its observations, because `sampling` skips empty lists. Users are told apart by their hash bucket
instead, so a count of users is a lower bound and takes constant memory.
"""

from streamer.columnar.columns import Array, Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.aggregate.partial import USER_BUCKET_COUNT
from streamer.engine.drift.observations import WEIGHTED_TOTAL_INDEX
from streamer.engine.drift.prefix_sums import Span

MAX_LISTS_PER_BUCKET = 4  # within one minute
# A window's lists are roughly independent if it has this many buckets, or this many per list.
SUFFICIENT_BUCKET_COUNT = 20
SUFFICIENT_BUCKETS_PER_LIST = 0.75


@kernel_helper
def finalize_bucket_minute(series: Record, end_minute: int) -> None:
    """Moves the buckets' sums to the entry WEIGHTED_TOTAL_INDEX. Each count is capped, so that no user dominates."""
    total = series["minute_accumulator"][WEIGHTED_TOTAL_INDEX]
    for bucket in range(USER_BUCKET_COUNT):
        list_count = series["bucket_list_counts"][bucket]
        if list_count:
            capped_count = min(list_count, MAX_LISTS_PER_BUCKET)
            total["count"] += capped_count
            total["value_sum"] += series["bucket_value_sums"][bucket] * capped_count / list_count
            series["bucket_seen_minutes"][bucket] = end_minute
            series["bucket_list_counts"][bucket] = 0
            series["bucket_value_sums"][bucket] = 0


@kernel_helper
def count_buckets_since(bucket_minutes: Array, start_minute: float) -> int:
    bucket_count = 0
    for minute in bucket_minutes:
        bucket_count += minute > start_minute
    return bucket_count


@kernel_helper
def has_enough_users(series: Record, window: Span) -> bool:
    """Returns whether the window's observations come from enough users to be tested. Visits always do."""
    if not series["thresholds"]["observes_every_list"]:
        return True
    bucket_count = count_buckets_since(series["bucket_seen_minutes"], window.start_minute)
    return bucket_count >= min(SUFFICIENT_BUCKET_COUNT, SUFFICIENT_BUCKETS_PER_LIST * window.observation_count)
