"""Detects that the two streams cannot be joined, because their ids or their time ranges do not match.

Such input is valid, but every list looks novel and gets no feedback, so the metric values are meaningless.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from streamer.engine.metrics.traffic import COLD_ITEMS_COLUMN, COLD_USER_COLUMN
from streamer.errors import StreamMismatchError
from streamer.messages import MessageSource, Suggestion
from streamer.model.events import MAX_TIMESTAMP, MIN_TIMESTAMP, InteractionBatch, RecommendationBatch
from streamer.model.report import Report
from streamer.settings import Settings
from streamer.wall_time import format_timestamp

# By the kind of id, the per-list column with the share of such ids that no interaction has.
_COLD_COLUMNS = {"items": COLD_ITEMS_COLUMN, "users": COLD_USER_COLUMN}
# The per-list columns that the checks need. `log_users` has a value only if the history is not empty.
TRAFFIC_COLUMNS = ("length", "log_users", *_COLD_COLUMNS.values())
type TrafficSums = Mapping[str, Any]  # The (sum, count) of each of those columns over a set of lists.

ID_MISMATCH_WARNINGS = {
    "items": "hardly any listed item occurs among the interactions, so every list looks novel: "
    "check that both streams spell item ids the same way (streamer check shows examples)",
    "users": "hardly any list's user occurs among the interactions, so every user looks new: "
    "check that both streams use the same user id (streamer check shows examples)",
}

MIN_LIVE_LIST_COUNT = 100  # A running worker reports no problem with its input before it has scored this many lists.
_MIN_EVENT_COUNT = 20  # In a finished log with fewer events, a mismatch may be chance, so it is never an error.
_MISMATCH_MIN_UNKNOWN_SHARE = 0.99
_EXAMPLE_ID_COUNT = 100
_INTEGRAL_FLOAT = re.compile(r"-?(0|[1-9]\d*)\.0+")


class _MinSampleSize(NamedTuple):
    """How much input the id mismatch test needs."""

    interaction_count: int
    list_count: int
    listed_id_count: int


# In a running worker, every id is unknown until the history has filled, so the test waits for more input.
_LIVE_SAMPLE_SIZE = _MinSampleSize(interaction_count=500, list_count=MIN_LIVE_LIST_COUNT, listed_id_count=0)
_FINISHED_LOG_SAMPLE_SIZE = _MinSampleSize(_MIN_EVENT_COUNT, list_count=1, listed_id_count=_MIN_EVENT_COUNT)


@dataclass
class StreamSummary:
    """The size, the time range and a few example ids of one stream."""

    event_count: int = 0
    first_timestamp: int = MAX_TIMESTAMP
    last_timestamp: int = MIN_TIMESTAMP
    last_timestamp_with_request_id: int = MIN_TIMESTAMP
    has_user_ids: bool = False
    example_ids: dict[str, list[str]] = field(default_factory=dict)  # by kind: "item", "user" or "request"

    def add(self, batch: InteractionBatch | RecommendationBatch) -> None:
        if not len(batch):
            return
        # A string array stores a terminator for each row, so it has an id if it has more bytes than rows.
        item_ids = batch.items.values if isinstance(batch, RecommendationBatch) else batch.item
        for kind, ids in (("item", item_ids), ("user", batch.user), ("request", batch.request)):
            if kind not in self.example_ids and len(ids.values) > len(ids):
                self.example_ids[kind] = ids[np.flatnonzero(ids.is_present)[:_EXAMPLE_ID_COUNT]].tolist()
        self.event_count += len(batch)
        self.first_timestamp = min(self.first_timestamp, int(batch.time.min()))
        self.last_timestamp = max(self.last_timestamp, int(batch.time.max()))
        self.has_user_ids |= len(batch.user.values) > len(batch)
        if len(batch.request.values) > len(batch):
            last_timestamp = int(batch.time[batch.request.is_present].max())
            self.last_timestamp_with_request_id = max(self.last_timestamp_with_request_id, last_timestamp)


class JoinProblem(NamedTuple):
    message: MessageSource
    is_fatal: bool = False
    mismatched_id_kind: str | None = None  # "items" or "users" if the id mismatch test found the problem.


def sum_traffic(segment_sums: Iterable[TrafficSums]) -> TrafficSums:
    """Adds up the sums of several segments."""
    segment_sums = list(segment_sums)
    return {
        column: (sum(sums[column][0] for sums in segment_sums), sum(sums[column][1] for sums in segment_sums))
        for column in TRAFFIC_COLUMNS
    }


def detect_id_mismatches(report: Report) -> dict[str, bool]:
    """Returns whether the "items" and the "users" of a running engine's lists are missing from its interactions.

    The test uses the lists of the shortest window, or all lists if that window has too few.
    """
    recent_traffic = sum_traffic(segment.latest_traffic for segment in report.segments)
    total_traffic = sum_traffic(segment.traffic for segment in report.segments)
    is_mismatched = {}
    for kind in ID_MISMATCH_WARNINGS:
        _, recent_list_count = recent_traffic[_COLD_COLUMNS[kind]]
        traffic = recent_traffic if recent_list_count >= _LIVE_SAMPLE_SIZE.list_count else total_traffic
        is_mismatched[kind] = _are_ids_mismatched(kind, traffic, report.interactions, _LIVE_SAMPLE_SIZE)
    return is_mismatched


def check_join(
    interactions: StreamSummary,
    lists: StreamSummary,
    traffic: TrafficSums,
    feedback_counts: Mapping[str, int],
    settings: Settings,
) -> list[JoinProblem]:
    """Checks a finished log. `feedback_counts` is `Report.feedback`.

    Raises StreamMismatchError for the first fatal problem. Otherwise returns the problems, which are warnings.
    """
    if not interactions.event_count or not lists.event_count:
        return []
    problems = [
        *_check_id_spelling(interactions, lists),
        *_check_time_ranges(interactions, lists, traffic, settings),
        *_check_request_ids(interactions, lists, feedback_counts),
        *_check_user_and_item_ids(interactions, lists, traffic, settings),
    ]
    for problem in problems:
        if problem.is_fatal:
            raise StreamMismatchError(problem.message)
    return problems


def _are_ids_mismatched(kind: str, traffic: TrafficSums, interaction_count: int, minimum: _MinSampleSize) -> bool:
    """Returns whether the sample is large enough, and nearly all its listed ids of this `kind` are unknown."""
    unknown_share_sum, list_count = traffic[_COLD_COLUMNS[kind]]
    listed_id_count = traffic["length"][0] if kind == "items" else list_count
    return bool(
        interaction_count >= minimum.interaction_count
        and list_count >= minimum.list_count
        and listed_id_count >= minimum.listed_id_count
        and unknown_share_sum >= _MISMATCH_MIN_UNKNOWN_SHARE * list_count
    )


def _check_id_spelling(interactions: StreamSummary, lists: StreamSummary) -> Iterator[JoinProblem]:
    """Detects "7.0" in one stream and "7" in the other. pandas converts an integer column with a null to floats."""
    for kind in sorted(interactions.example_ids.keys() & lists.example_ids.keys()):
        interaction_ids, list_ids = interactions.example_ids[kind], lists.example_ids[kind]
        for stream, ids, other_ids in (
            ("interactions", interaction_ids, list_ids),
            ("lists", list_ids, interaction_ids),
        ):
            float_ids = list(filter(_INTEGRAL_FLOAT.fullmatch, ids))
            if len(float_ids) > len(ids) / 2 and sum(map(str.isdecimal, other_ids)) > len(other_ids) / 2:
                yield JoinProblem(
                    t"the {stream} have {kind} ids such as the string {float_ids[0]!r}, but the other stream has "
                    t"integers, so the ids do not match. Give {Suggestion('id_spelling', 'loose')}",
                    is_fatal=True,
                )


def _check_time_ranges(
    interactions: StreamSummary, lists: StreamSummary, traffic: TrafficSums, settings: Settings
) -> Iterator[JoinProblem]:
    """Finds the cause if every list was scored against an empty history."""
    _, lists_with_history_count = traffic["log_users"]
    _, scored_list_count = traffic["length"]
    if lists_with_history_count or not scored_list_count or not interactions.has_user_ids:
        return
    has_enough_events = interactions.event_count >= _MIN_EVENT_COUNT
    starts = (
        f"the interactions start at {format_timestamp(interactions.first_timestamp)} "
        f"and the lists at {format_timestamp(lists.first_timestamp)}"
    )
    if settings.history and interactions.first_timestamp + settings.history <= lists.last_timestamp:
        yield JoinProblem(
            t"every interaction had expired from the history when the lists were served: {starts}. Give "
            t"{Suggestion('history', 'all')}, or correct the timestamps",
            is_fatal=has_enough_events,
        )
    elif interactions.first_timestamp >= lists.last_timestamp and has_enough_events:
        # A log may have only the clicks on its lists. Then precision is correct, and the other metrics have no value.
        is_only_feedback = (
            lists.last_timestamp < interactions.last_timestamp
            and interactions.first_timestamp <= lists.last_timestamp + settings.feedback_window
        )
        yield JoinProblem(
            f"no interaction is earlier than a list, so every user and item is new: {starts}. Give the lists a "
            "timestamp after those of the history",
            is_fatal=not is_only_feedback,
        )


def _check_request_ids(
    interactions: StreamSummary, lists: StreamSummary, feedback_counts: Mapping[str, int]
) -> Iterator[JoinProblem]:
    total_count = feedback_counts.get("total", 0)
    has_match = any(feedback_counts.get(name, 0) for name in ("found", "before_list", "after_settled"))
    if (
        total_count
        and not has_match
        and lists.last_timestamp_with_request_id > MIN_TIMESTAMP
        and interactions.last_timestamp_with_request_id >= lists.first_timestamp
    ):
        yield JoinProblem(
            t"none of the {total_count:,} interactions that have a request id matches a list, so no list gets "
            t"feedback. Map request_id to the same id in both streams, or join by user and item with "
            t"{Suggestion('interaction_fields', 'request_id=none')}",
            is_fatal=total_count >= _MIN_EVENT_COUNT,
        )


def _check_user_and_item_ids(
    interactions: StreamSummary, lists: StreamSummary, traffic: TrafficSums, settings: Settings
) -> Iterator[JoinProblem]:
    for kind, message in ID_MISMATCH_WARNINGS.items():
        if _are_ids_mismatched(kind, traffic, interactions.event_count, _FINISHED_LOG_SAMPLE_SIZE):
            yield JoinProblem(message, mismatched_id_kind=kind)
    is_anonymous_by_setting = (settings.fields | settings.list_fields).get("user_id") == "none"
    if (
        interactions.event_count >= _MIN_EVENT_COUNT
        and interactions.has_user_ids
        and not lists.has_user_ids
        and not is_anonymous_by_setting
    ):
        yield JoinProblem(
            t"no list has a user id, so each is scored as if its user were new. Give "
            t"{Suggestion('list_fields', 'user_id=COLUMN')}, or {Suggestion('list_fields', 'user_id=none')} if the "
            t"lists are anonymous"
        )
