"""Counts the accepted, rejected, repaired and skipped rows of a finished log, and checks that the log is usable."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from streamer.diagnostics.join_coverage import JoinProblem, StreamSummary, check_join, sum_traffic
from streamer.diagnostics.timezone.detector import ZoneOffsetDetector
from streamer.errors import NoValidRowsError
from streamer.formats.decoding.results import DecodedBatch
from streamer.formats.errors import IMPOSSIBLE_TIME, MISSING_FIELD, TOO_LARGE, UNREADABLE_TIME
from streamer.formats.files.event_files import EventFiles
from streamer.formats.inference.column_names import CONSTANT_TIMESTAMP_MAPPING
from streamer.formats.mapping.layout import SETTING_PREFIXES
from streamer.messages import MessageSource, Suggestion, UserMessage, join_messages
from streamer.model.events import INTERACTIONS, MAX_LIST_ITEMS, RECOMMENDATIONS, STREAMS
from streamer.model.metric_samples import MetricSamples
from streamer.model.report import Report
from streamer.offline.turnover import TurnoverEstimator
from streamer.runtime.input_counts import (
    REJECTED_SERIES,
    REPAIRED_SERIES,
    SKIPPED_SERIES,
    InputCounts,
    build_count_samples,
)
from streamer.settings import Settings

_MAX_CAUSE_COUNT = 12  # Once a stream has this many distinct causes, further rejections are grouped by reason.


@dataclass
class RejectionCause:
    """A group of rows that were rejected with the same cause, or for the same reason."""

    reason: str
    example: UserMessage  # the cause and the location of the group's first row
    row_count: int = 0
    field: str | None = None  # See `RowError.field`.


@dataclass
class StreamStats(StreamSummary):
    accepted_count: int = 0
    counts: InputCounts = field(default_factory=InputCounts)
    rejection_causes: dict[str, RejectionCause] = field(default_factory=dict)  # by cause or by reason

    @property
    def rejected_by_reason(self) -> Counter[str]:
        return self.counts.get_counts_by_reason(REJECTED_SERIES)

    @property
    def repaired_by_reason(self) -> Counter[str]:
        return self.counts.get_counts_by_reason(REPAIRED_SERIES)

    @property
    def rejected_count(self) -> int:
        return self.rejected_by_reason.total()

    @property
    def skipped_count(self) -> int:
        return self.counts[SKIPPED_SERIES]


class InputStats(dict[str, StreamStats]):
    """The statistics of each stream by its name, and the diagnostics of the log as a whole."""

    def __init__(self, settings: Settings) -> None:
        super().__init__({stream: StreamStats() for stream in STREAMS})
        self.zone_offset_detector = ZoneOffsetDetector(settings, is_finished_log=True)
        self.turnover_estimator = TurnoverEstimator()
        self.join_problems: list[JoinProblem] = []  # `check_join` sets this.

    def add_decoded(self, decoded: DecodedBatch, location_prefix: str) -> None:
        """In messages, a rejected row's index follows `location_prefix`, which is for example `clicks.csv, row`."""
        self.zone_offset_detector.add(decoded, location_prefix)
        self.turnover_estimator.add_interactions(decoded.interactions)
        for stream, stats in self.items():
            stats.counts.add_decoded(decoded, stream)
            stats.add(decoded.get_events(stream))
            stats.accepted_count += len(decoded.get_events(stream))
        for row_index, stream, reason, cause, invalid_field in decoded.rejections:
            causes = self[stream].rejection_causes
            # The cause of an invalid timestamp quotes that timestamp, so it differs from row to row.
            groups_by_reason = reason in (UNREADABLE_TIME, IMPOSSIBLE_TIME) or len(causes) >= _MAX_CAUSE_COUNT
            key = reason if groups_by_reason else cause
            if key not in causes:
                example = UserMessage(t"{cause} ({location_prefix} {row_index})")
                causes[key] = RejectionCause(reason, example, field=invalid_field)
            causes[key].row_count += 1

    def add_dropped_lists(self, counts: Counter[str]) -> None:
        """Reclassifies accepted lists as skipped or rejected. `counts` is from `count_lists_dropped_after_decoding`."""
        stats = self[RECOMMENDATIONS]
        stats.counts.update(counts)
        stats.accepted_count -= counts.total()
        if oversized_count := counts[f"{REJECTED_SERIES} {TOO_LARGE}"]:
            cause = f"the rows of one list have more than {MAX_LIST_ITEMS:,} items"
            stats.rejection_causes[cause] = RejectionCause(TOO_LARGE, UserMessage(cause), oversized_count)

    def raise_if_all_rejected(self, finished_streams: frozenset[str]) -> None:
        """Raises NoValidRowsError if one of the streams, which were read to the end, has only rejected rows."""
        for stream in sorted(finished_streams):
            stats = self[stream]
            if stats.accepted_count or not stats.rejected_by_reason:
                continue
            causes = stats.rejection_causes.values()
            lines: list[MessageSource] = [f"all {stats.rejected_count:,} rows of {stream} were rejected:"]
            lines += [t"  {cause.row_count:,} {cause.reason}: {cause.example}" for cause in causes]
            if any(cause.reason == MISSING_FIELD and cause.field == "timestamp" for cause in causes):
                suggestion = Suggestion(f"{SETTING_PREFIXES[stream]}_fields", CONSTANT_TIMESTAMP_MAPPING)
                lines.append(t"Map timestamp to a column, or to a constant for all rows, as in {suggestion}")
            elif not any(cause.example.suggestions for cause in causes):
                lines.append("See the settings format and fields; streamer check shows how rows are read.")
            invalid_fields = frozenset(cause.field for cause in causes if cause.field)
            raise NoValidRowsError(join_messages("\n", lines), invalid_fields)

    def raise_if_stream_missing(self, inputs: Sequence[EventFiles]) -> None:
        """Raises NoValidRowsError if a stream's files have rows, but none of them is an event of that stream."""
        for files in inputs:
            row_count = sum(self[stream].accepted_count + self[stream].skipped_count for stream in files.streams)
            for stream in sorted(files.streams):
                if self[stream].accepted_count or not row_count:
                    continue
                filter_setting = f"{SETTING_PREFIXES[stream]}_filter"
                hint: MessageSource = f"See format, {filter_setting} and ignore_events"
                if len(files.streams) > 1 and not getattr(files.settings, filter_setting):
                    suggestion = Suggestion(filter_setting, "item_id")
                    hint = t"If a row is both a list and an interaction, select the {stream}, as in {suggestion}"
                raise NoValidRowsError(
                    t"none of the {row_count:,} rows of {files.paths[0]} was read as {stream}. {hint}. "
                    t"For a vendor's events, streamer check finds the format"
                )

    def check_join(self, report: Report, settings: Settings) -> None:
        """Sets `join_problems`. Raises StreamMismatchError if the two streams certainly cannot be joined."""
        if (
            self.zone_offset_detector.detect_offset()
        ):  # A wrong time zone explains a failed join, and has a separate warning.
            return
        traffic = sum_traffic(segment.traffic for segment in report.segments)
        self.join_problems = check_join(self[INTERACTIONS], self[RECOMMENDATIONS], traffic, report.feedback, settings)

    def build_metric_samples(self) -> MetricSamples:
        """Returns the input counters and any time zone offset, as a worker would export them."""
        samples = build_count_samples({stream: stats.counts for stream, stats in self.items()})
        zone_offset = self.zone_offset_detector.detect_offset()
        return samples | zone_offset.build_metric_samples() if zone_offset else samples
