"""The rows of the web page's "Input health" section: formatted statistics of the input and the worker."""

from collections.abc import Iterator
from dataclasses import dataclass

from streamer.diagnostics.join_coverage import ID_MISMATCH_WARNINGS, MIN_LIVE_LIST_COUNT, detect_id_mismatches
from streamer.diagnostics.labels import find_missing_labels
from streamer.diagnostics.timezone.offset import ZoneOffset
from streamer.model.events import INTERACTIONS, RECOMMENDATIONS, STREAMS
from streamer.model.metric_samples import MetricSamples
from streamer.model.report import Report, format_withholding_message

_REJECTED_SHARE_THRESHOLD = 0.01
_SILENCE_THRESHOLD_SECONDS = 300
_MIN_FEEDBACK_COUNT = 100
_SECONDS_BY_UNIT = {"d": 86_400, "h": 3600, "min": 60}

# The title and the problem of each series for which any non-zero value is a problem. A zero value has no row.
_ERROR_SERIES = {
    "input_gaps_total": ("Gaps", "Messages were deleted from Kafka before they were read."),
    "dropped_lists_total": ("Lists dropped", "Lists arrived over an hour late, and were not scored."),
    "forced_total": ("Applied early", "Events were applied ahead of the watermark because max_waiting was reached."),
    "snapshot_failing": ("Snapshots failing", "State cannot be saved: the log has the cause."),
    "memory_sampling": ("Pair sample reduced", "Pairs are counted over fewer users to stay within memory_limit."),
    "fleet_partitions_missing": ("Shards missing", "The fleet is waiting for a worker that does not respond."),
}
_BOOLEAN_SERIES = ("snapshot_failing", "memory_sampling")


@dataclass(frozen=True)
class Check:
    group: str  # the heading under which the row is shown
    name: str
    value: str
    problem: str | None = None  # a sentence that says what is wrong; None if the check passes


def build_checks(report: Report | None, samples: MetricSamples, zone_offset: ZoneOffset | None = None) -> list[Check]:
    if report is None:
        return list(_check_worker(samples))
    applied_counts = {
        INTERACTIONS: report.interactions,
        RECOMMENDATIONS: sum(segment.lists for segment in report.segments),
    }
    stream_checks = [
        check for stream in STREAMS for check in _check_stream(stream, applied_counts[stream], samples, zone_offset)
    ]
    return [*stream_checks, *_check_feedback(report), *_check_state(report), *_check_worker(samples)]


def _check_stream(
    stream: str, applied_count: int, samples: MetricSamples, zone_offset: ZoneOffset | None
) -> Iterator[Check]:
    def select_samples(name: str) -> dict[tuple[str, ...], float]:
        """Returns the samples of the series `name` for `stream`, keyed by their other label values."""
        return {labels[1:]: value for labels, value in samples.get(name, {}).items() if labels[0] == stream}

    group = stream.capitalize()
    yield Check(group, "Applied", f"{applied_count:,}")
    late_count = sum(select_samples("late_total").values())
    yield Check(group, "Late", f"{late_count:,.0f}")

    rejected_count = sum(select_samples("rejected_total").values())
    rejected_share = rejected_count / max(applied_count + rejected_count, 1)
    problem = None
    if rejected_share >= _REJECTED_SHARE_THRESHOLD:
        problem = f"{rejected_share:.0%} of {stream} were rejected: streamer check shows why."
    yield Check(group, "Rejected", f"{rejected_count:,.0f}", problem)
    for action in ("rejected", "repaired"):
        for (reason,), count in select_samples(f"{action}_total").items():
            if count:
                yield Check(group, f"{action.capitalize()}: {reason.replace('_', ' ')}", f"{count:,.0f}")

    if zone_offset and zone_offset.stream == stream:
        yield Check(group, "Time zone", zone_offset.utc_offset or "differs", _format_sentence(zone_offset.warning))
    for skipped_count in select_samples("skipped_total").values():
        yield Check(group, "Skipped", f"{skipped_count:,.0f}")
    for lag in select_samples("lag_messages").values():
        yield Check(group, "Consumer lag", f"{lag:,.0f}")
    for silence_seconds in select_samples("stream_silence_seconds").values():
        threshold_seconds = max([_SILENCE_THRESHOLD_SECONDS, *select_samples("stream_patience_seconds").values()])
        duration = _format_duration(silence_seconds)
        problem = f"No {stream} have arrived for {duration}." if silence_seconds > threshold_seconds else None
        yield Check(group, "Silent for", duration, problem)


def _check_feedback(report: Report) -> Iterator[Check]:
    total_count = report.feedback["total"]
    matched_count = report.feedback["found"]
    early_count = report.feedback["before_list"]
    late_count = report.feedback["after_settled"]
    yield Check("Feedback", "With a request id", f"{total_count:,}")
    if total_count:
        is_mostly_unmatched = total_count >= _MIN_FEEDBACK_COUNT and matched_count + early_count < total_count / 2
        problem = "Most feedback matches no list, so serendipity is underestimated." if is_mostly_unmatched else None
        yield Check("Feedback", "Matched a list", f"{matched_count / total_count:.1%}", problem)
        yield Check("Feedback", "Arrived before its list", f"{early_count / total_count:.1%}")
        yield Check("Feedback", "Arrived after its list settled", f"{late_count / total_count:.1%}")
    yield Check("Feedback", "Open lists", f"{report.open_lists:,}")
    unreachable_count = sum(sum(segment.unreachable.values()) for segment in report.segments)
    yield Check("Feedback", "Unreachable lists", f"{unreachable_count:,}")


def _check_state(report: Report) -> Iterator[Check]:
    size = report.size
    is_mismatched = detect_id_mismatches(report)
    for kind, count in (("users", size.users), ("items", size.items)):
        problem = f"{ID_MISMATCH_WARNINGS[kind].capitalize()}." if is_mismatched[kind] else None
        yield Check("State", kind.capitalize(), f"{count:,}", problem)
    if report.history_filled is not None:
        yield Check("State", "History filled", f"{report.history_filled:.0%}")
    if report.pair_sample is not None:
        yield Check("State", "Item pairs", f"{size.pairs:,}")
        yield Check("State", "Pair sample", f"{report.pair_sample:.0%}")
    if report.shown_records is not None:
        problem = None
        if report.dropped_shown_records:
            problem = "Outcomes are undercounted, because impressions were evicted early: raise max_shown_records."
        yield Check("State", "Impressions", f"{report.shown_records:,}", problem)
    for name, suggestion in find_missing_labels(report, MIN_LIVE_LIST_COUNT).items():
        yield Check("State", f"Missing: {name}", "yes", _format_sentence(suggestion))
    for name, shift in report.withheld.items():
        yield Check("State", f"Withheld: {name}", "yes", format_withholding_message(name, shift))
    for name, error_count in report.metric_errors.items():
        if error_count:
            problem = f"{name} has failed: the log has the cause."
            yield Check("State", f"Failures of {name}", f"{error_count:,}", problem)
    yield Check("State", "Size", _format_megabytes(size.pair_bytes + size.other_bytes))


def _check_worker(samples: MetricSamples) -> Iterator[Check]:
    for name, title, format_value in (
        ("clock_delay_seconds", "Watermark lag", _format_duration),
        ("snapshot_age_seconds", "Snapshot age", _format_duration),
        ("memory_bytes", "Memory", _format_megabytes),
        ("memory_limit_bytes", "Memory limit", _format_megabytes),
    ):
        for value in samples.get(name, {}).values():
            yield Check("Worker", title, format_value(value))
    if any(samples.get("catching_up", {}).values()):
        yield Check("Worker", "Catching up", "yes", "The worker is reading a backlog: metric values are not current.")
    for name, (title, problem) in _ERROR_SERIES.items():
        if total := sum(samples.get(name, {}).values()):
            yield Check("Worker", title, "yes" if name in _BOOLEAN_SERIES else f"{total:,.0f}", problem)


def _format_sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _format_duration(seconds: float) -> str:
    """Uses the largest unit in which the duration is at least 2."""
    for unit, unit_seconds in _SECONDS_BY_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:,.0f} s"


def _format_megabytes(byte_count: float) -> str:
    return f"{byte_count / 1e6:,.0f} MB"
