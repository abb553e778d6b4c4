"""Counts the messages of a stream that were rejected, repaired, skipped, late or dropped."""

from collections import Counter
from collections.abc import Mapping

from streamer.event_time.reorder_buffer import AdmissionCounts, ReorderBuffer
from streamer.formats.decoding.results import DecodedBatch
from streamer.formats.errors import TOO_LARGE
from streamer.model.metric_samples import WORKER_SERIES, MetricSamples
from streamer.model.report import Report

# These are names of Prometheus series.
REJECTED_SERIES = "rejected_total"
REPAIRED_SERIES = "repaired_total"
SKIPPED_SERIES = "skipped_total"
GAPS_SERIES = "input_gaps_total"
LATE_SERIES = "late_total"
_DROPPED_LISTS_SERIES = "dropped_lists_total"
_LISTS_WITHOUT_HISTORY_SERIES = "lists_without_history_total"


class InputCounts(Counter[str]):
    """The counters of one stream. A key is a series name, or "NAME REASON" for a series with a `reason` label."""

    def add_decoded(self, decoded: DecodedBatch, stream: str) -> None:
        self[SKIPPED_SERIES] += decoded.skipped_counts[stream]
        self.update(
            f"{REJECTED_SERIES} {rejection.reason}" for rejection in decoded.rejections if rejection.stream == stream
        )
        for (repaired_stream, reason), count in decoded.repair_counts.items():
            if repaired_stream == stream:
                self[f"{REPAIRED_SERIES} {reason}"] += count

    def add_admission(self, admission: AdmissionCounts) -> None:
        self[LATE_SERIES] += admission.late_count
        if admission.dropped_count:
            self[_DROPPED_LISTS_SERIES] += admission.dropped_count
        if admission.without_history_count:
            self[_LISTS_WITHOUT_HISTORY_SERIES] += admission.without_history_count

    def get_counts_by_reason(self, series: str) -> Counter[str]:
        prefix = f"{series} "
        return Counter({key.removeprefix(prefix): count for key, count in self.items() if key.startswith(prefix)})


def count_lists_dropped_after_decoding(report: Report, buffer: ReorderBuffer) -> Counter[str]:
    """Counts the lists that were found to be duplicates, or too long, only after their fragments were assembled."""
    return +Counter(
        {SKIPPED_SERIES: report.repeated_lists, f"{REJECTED_SERIES} {TOO_LARGE}": buffer.oversized_list_count}
    )


def build_count_samples(counts_by_stream: Mapping[str, Counter[str]]) -> MetricSamples:
    """Converts the counters to Prometheus samples. Keys that name no series are ignored."""
    samples: MetricSamples = {}
    for stream, counts in counts_by_stream.items():
        for key, count in counts.items():
            series, *reason = key.split()
            if series in WORKER_SERIES:
                label_values = (stream, *reason) if WORKER_SERIES[series].labels else ()
                samples.setdefault(series, {})[label_values] = count
    return samples
