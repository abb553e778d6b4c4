"""Checks that the two streams of a sample can be joined: their ids overlap, and clicks match their lists."""

import reprlib
from bisect import bisect_right
from collections import Counter, defaultdict
from enum import StrEnum
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from streamer.event_time.list_assembly import assemble_all_lists
from streamer.model.events import MAX_LATENESS_MS, RELEVANT, InteractionBatch, RecommendationBatch
from streamer.offline.check.sample import Sample
from streamer.offline.printer import Printer
from streamer.settings import Settings

# Ids match if the streams have in common this share of the distinct ids in the lists, or of those in the interactions.
_MIN_LISTED_ID_OVERLAP = 0.02
_MIN_INTERACTED_ID_OVERLAP = 0.1
_MAX_MISTIMED_CLICK_SHARE = 0.1
_MAX_CANDIDATE_LIST_COUNT = 100  # A click is compared with at most this many lists on each side of its timestamp.


class _JoinResult(StrEnum):
    """What happens to one click, in the order of the printed table."""

    JOINED = "credits a list"
    SKEWED = "credits the list that it names, but has an earlier timestamp"
    EARLY = "has a timestamp over an hour before its list"
    LATE = "came after feedback_window"
    NO_ITEM = "is for an item that was not listed"
    NO_LIST = "has no list"


class _ServedList(NamedTuple):
    timestamp: int
    request_id: str
    item_ids: frozenset[str]


def print_join_findings(printer: Printer, sample: Sample, settings: Settings, has_zone_offset: bool) -> list[str]:
    """Prints how well the streams match, and returns the warnings.

    With `has_zone_offset`, it omits the warnings about feedback, because the offset already explains them.
    """
    chunks = [chunk for source_chunks in sample.decoded.values() for chunk in source_chunks]
    interactions = InteractionBatch.concat([InteractionBatch.empty(), *(chunk.interactions for chunk in chunks)])
    lists = assemble_all_lists(
        RecommendationBatch.concat([RecommendationBatch.empty(), *(chunk.lists for chunk in chunks)])
    )
    if not len(interactions) or not len(lists):
        return []
    printer.print_line("join of the two streams", "bold")
    warnings = _print_id_overlap(printer, "item", lists.items.values.tolist(), interactions.item.tolist())
    warnings += _print_id_overlap(printer, "user", lists.user.tolist(), interactions.user.tolist())
    feedback_warnings = _print_feedback(printer, interactions, lists, settings.feedback_window)
    return warnings if has_zone_offset else warnings + feedback_warnings


def _print_id_overlap(printer: Printer, kind: str, listed_ids: list[str], interacted_ids: list[str]) -> list[str]:
    """`kind` is "item" or "user". Compares distinct ids, since the samples are too short to have a history."""
    distinct_listed = dict.fromkeys(filter(None, listed_ids))
    distinct_interacted = dict.fromkeys(filter(None, interacted_ids))
    if not distinct_listed:
        printer.print_line(f"{kind}s: the lists have none")
        return ["no list has a user id, so every user looks new: map user_id in list_fields"] if kind == "user" else []
    common_count = len(distinct_listed.keys() & distinct_interacted.keys())
    overlap = common_count / len(distinct_listed)
    printer.print_line(
        f"{kind}s: {overlap:.1%} of the {len(distinct_listed):,} in the lists occur among the interactions"
    )
    if overlap >= _MIN_LISTED_ID_OVERLAP or common_count >= _MIN_INTERACTED_ID_OVERLAP * len(distinct_interacted) > 0:
        return []
    listed_examples, interacted_examples = (
        reprlib.repr(list(islice(ids, 3))) for ids in (distinct_listed, distinct_interacted)
    )
    return [
        f"{kind} ids do not match across the streams, so everything looks novel: lists have {listed_examples} and "
        f"interactions {interacted_examples}. Map the same id in list_fields and interaction_fields"
    ]


def _print_feedback(
    printer: Printer, interactions: InteractionBatch, lists: RecommendationBatch, feedback_window_ms: int
) -> list[str]:
    list_request_ids = set(lists.request.tolist()) - {""}
    has_known_request = np.array([request_id in list_request_ids for request_id in interactions.request.tolist()])
    earliest_timestamps = lists.time.min() - MAX_LATENESS_MS * has_known_request
    is_in_range = (interactions.time >= earliest_timestamps) & (
        interactions.time <= lists.time.max() + feedback_window_ms
    )
    if not is_in_range.any():
        printer.print_line("feedback: no sampled interaction is in the time range of the sampled lists")
        return ["the samples do not overlap in time: raise --sample, or check timestamp and input_timezone"]

    counts = _count_join_results(interactions[is_in_range & (interactions.kind == RELEVANT)], lists, feedback_window_ms)
    printer.print_line(f"feedback, of {counts.total():,} relevant interactions in the time range of the lists:")
    for result in _JoinResult:
        printer.print_line(f"  {counts[result] / max(counts.total(), 1):6.1%} {result}")

    warnings = []
    credited_count = counts[_JoinResult.JOINED] + counts[_JoinResult.SKEWED]
    if (
        list_request_ids
        and interactions.request.is_present[is_in_range].any()
        and not has_known_request[is_in_range].any()
    ):
        warnings.append("no interaction's request id is that of a list: map request_id to the same id in both streams")
    elif not credited_count:
        warnings.append(
            "no feedback matches a list, so serendipity is 0: check request_id, user_id and item_id in fields"
        )
    early_count, late_count = counts[_JoinResult.EARLY], counts[_JoinResult.LATE]
    matched_count = credited_count + early_count + late_count
    if late_count > _MAX_MISTIMED_CLICK_SHARE * matched_count:
        warnings.append(
            f"{late_count / matched_count:.0%} of the clicks on a list come too late: raise feedback_window"
        )
    if early_count > _MAX_MISTIMED_CLICK_SHARE * matched_count:
        warnings.append(
            f"{early_count / matched_count:.0%} of clicks have a timestamp over an hour before their list: "
            "map timestamp to a field that a server sets"
        )
    return warnings


def _count_join_results(
    clicks: InteractionBatch, lists: RecommendationBatch, feedback_window_ms: int
) -> Counter[_JoinResult]:
    """Joins each click to the lists by request id, or by user if the click or the list has no request id."""
    lists_by_request, lists_by_user = _index_lists(lists)
    counts = Counter[_JoinResult]()
    for timestamp, user_id, item_id, request_id in zip(
        clicks.time.tolist(), clicks.user.tolist(), clicks.item.tolist(), clicks.request.tolist(), strict=True
    ):
        request_lists = lists_by_request.get(request_id, [])
        candidates = [*_get_lists_until(request_lists, timestamp), *_get_lists_after(request_lists, timestamp)]
        candidates += [
            served
            for served in _get_lists_until(lists_by_user.get(user_id, []), timestamp)
            if timestamp - served.timestamp <= feedback_window_ms and not (request_id and served.request_id)
        ]
        delays_ms = [timestamp - served.timestamp for served in candidates if item_id in served.item_ids]
        if not delays_ms:
            counts[_JoinResult.NO_ITEM if candidates else _JoinResult.NO_LIST] += 1
        elif any(0 <= delay_ms <= feedback_window_ms for delay_ms in delays_ms):
            counts[_JoinResult.JOINED] += 1
        elif any(-MAX_LATENESS_MS <= delay_ms < 0 for delay_ms in delays_ms):
            counts[_JoinResult.SKEWED] += 1
        else:
            counts[_JoinResult.LATE if max(delays_ms) > 0 else _JoinResult.EARLY] += 1
    return counts


def _index_lists(lists: RecommendationBatch) -> tuple[dict[str, list[_ServedList]], dict[str, list[_ServedList]]]:
    """Returns the lists by request id and by user id, each in timestamp order."""
    lists = lists[lists.time.argsort(kind="stable")]
    lists_by_request = defaultdict[str, list[_ServedList]](list)
    lists_by_user = defaultdict[str, list[_ServedList]](list)
    item_ids = lists.items.values.tolist()
    item_ranges = pairwise(lists.items.offsets.tolist())
    for timestamp, user_id, request_id, (start, end) in zip(
        lists.time.tolist(), lists.user.tolist(), lists.request.tolist(), item_ranges, strict=True
    ):
        served = _ServedList(timestamp, request_id, frozenset(item_ids[start:end]))
        if request_id:
            lists_by_request[request_id].append(served)
        if user_id:
            lists_by_user[user_id].append(served)
    return lists_by_request, lists_by_user


def _get_lists_until(lists: list[_ServedList], timestamp: int) -> list[_ServedList]:
    """Returns the latest lists that were served at or before `timestamp`."""
    end = bisect_right(lists, timestamp, key=lambda served: served.timestamp)
    return lists[max(end - _MAX_CANDIDATE_LIST_COUNT, 0) : end]


def _get_lists_after(lists: list[_ServedList], timestamp: int) -> list[_ServedList]:
    """Returns the earliest lists that were served after `timestamp`."""
    start = bisect_right(lists, timestamp, key=lambda served: served.timestamp)
    return lists[start : start + _MAX_CANDIDATE_LIST_COUNT]
