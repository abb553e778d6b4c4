"""Declares the Prometheus series about the input and the worker, as opposed to those about the recommender."""

import re
from typing import NamedTuple


class SeriesDefinition(NamedTuple):
    """The HELP text and the label names of a series. It is a counter if its name ends in `_total`, else a gauge."""

    description: str
    labels: tuple[str, ...] = ()


# Maps a series name without `streamer_`, and then the label values, to a value. An inapplicable series is omitted.
type MetricSamples = dict[str, dict[tuple[str, ...], float]]

WORKER_SERIES = {
    "rejected_total": SeriesDefinition("Messages that could not be decoded.", ("stream", "reason")),
    "skipped_total": SeriesDefinition("Valid messages that were filtered out, and duplicate lists.", ("stream",)),
    "repaired_total": SeriesDefinition("Messages that were used after a correction.", ("stream", "reason")),
    "late_total": SeriesDefinition("Events that arrived behind the watermark.", ("stream",)),
    "dropped_lists_total": SeriesDefinition("Lists that were not scored because they were over an hour late."),
    "forced_total": SeriesDefinition(
        "Events applied ahead of the watermark because the reorder buffer reached max_waiting."
    ),
    "lists_without_history_total": SeriesDefinition(
        "Lists skipped because Kafka's retention had deleted the interactions of the same period."
    ),
    "waiting_events": SeriesDefinition("Events in the reorder buffer."),
    "lag_messages": SeriesDefinition("Consumer lag: messages in Kafka that have not been read yet.", ("stream",)),
    "clock_delay_seconds": SeriesDefinition("Wall time minus the watermark."),
    "stream_silence_seconds": SeriesDefinition(
        "How long a stream that is read to its end has had no message.", ("stream",)
    ),
    "stream_patience_seconds": SeriesDefinition(
        "The idle timeout, after which a stream no longer holds the watermark back.", ("stream",)
    ),
    "catching_up": SeriesDefinition(
        "1 while the worker is starting or consuming a backlog, so its metric values are stale."
    ),
    "healthy": SeriesDefinition(
        "1 while Kafka responds, the worker makes progress, and timestamps are read in the correct time zone."
    ),
    "input_gaps_total": SeriesDefinition("Ranges of messages that were deleted before they were read.", ("stream",)),
    "id_mismatch": SeriesDefinition("1 if almost none of the ids in lists occur in the interactions.", ("kind",)),
    "zone_offset_seconds": SeriesDefinition(
        "How far a stream whose timestamps have no time zone is ahead of the other.",
        ("stream", "utc_offset", "zone", "repaired"),
    ),
    "snapshot_age_seconds": SeriesDefinition("Age of the last snapshot."),
    "snapshot_bytes": SeriesDefinition("Size of the last snapshot."),
    "snapshot_failing": SeriesDefinition("1 while snapshots cannot be written."),
    "memory_bytes": SeriesDefinition("Resident memory of the worker."),
    "memory_limit_bytes": SeriesDefinition("The effective memory_limit."),
    "memory_sampling": SeriesDefinition("1 while the pair sample is below pair_sample, to stay within memory_limit."),
    "fleet_partitions_missing": SeriesDefinition(
        "Shards that the fleet is waiting for, because their worker is unresponsive."
    ),
}

# Matches the series that are built from a report, apart from those that are named after a metric.
_REPORT_SERIES_PATTERN = re.compile(
    r"(list|group|state|drift|population_drift|difference)(_.*)?|.*_(total|sum|count|seconds)"
    r"|interaction_gini|shown_records|own_metric_info|metric_withheld|window_lists|open_lists|history_filled_ratio|pair_sample_ratio|users|known_items"
)


def is_reserved_series_name(name: str) -> bool:
    """Returns whether a custom metric called `name` could collide with a built-in series."""
    return name in WORKER_SERIES or bool(_REPORT_SERIES_PATTERN.fullmatch(name))
