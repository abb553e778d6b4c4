"""Builds every Prometheus metric family from a report or from the worker's samples. A missing value has no sample."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from streamer.engine.metrics import METRICS
from streamer.formats.errors import KAFKA_REJECTION_REASONS
from streamer.model.drift import CRITICAL_SEVERITY, Verdict, get_scope_labels
from streamer.model.events import STREAMS, VERSION
from streamer.model.metric_samples import WORKER_SERIES, MetricSamples
from streamer.model.report import Report, SegmentReport
from streamer.web.label_sets import format_labels

SERIES_PREFIX = "streamer_"

# A suffix of a family's name, the family's description, and the function that gets a sample's value from a T.
type _FamilySpec[T] = tuple[str, str, Callable[[T], float | None]]


class MetricFamily(NamedTuple):
    """The samples of one series name. `label_sets`, `values` and `counts` have one element for each sample."""

    name: str  # without SERIES_PREFIX
    description: str
    label_sets: Sequence[str]  # results of `format_labels`
    values: Sequence[float]  # for a summary, the sums
    counts: Sequence[int] | None = None  # only for a summary


def collect_report_families(report: Report) -> Iterator[MetricFamily]:
    yield from _collect_metrics(report)
    yield from _collect_traffic(report.segments)
    yield from _collect_outcomes(report)
    yield from _collect_item_groups(report)
    yield from _collect_verdicts("drift", "the metric", report.drift.verdicts, has_metric_label=True)
    if population := report.drift.population:
        yield from _collect_verdicts("population_drift", "the number of users", [population], has_metric_label=False)
    yield from _collect_deploys(report)
    yield from _collect_differences(report)
    yield from _collect_state(report)


def collect_worker_families(samples: MetricSamples) -> Iterator[MetricFamily]:
    for name, series in WORKER_SERIES.items():
        values = samples.get(name, {})
        # Counters start at zero. Prometheus sees no increase in a first sample, so an alert would miss the first error.
        if name == "rejected_total":
            values = dict.fromkeys(product(STREAMS, KAFKA_REJECTION_REASONS), 0.0) | values
        elif name.endswith("_total") and set(series.labels) <= {"stream"}:
            values = dict.fromkeys(product(STREAMS, repeat=len(series.labels)), 0.0) | values
        labeled_values = [
            (format_labels(**dict(zip(series.labels, label_values, strict=True))), values[label_values])
            for label_values in sorted(values)
        ]
        yield _make_family(name, series.description, labeled_values)


def _make_family(name: str, description: str, samples: Iterable[tuple[str, float | None]]) -> MetricFamily:
    """`samples` are pairs of a formatted label set and a value. A sample whose value is None is omitted."""
    values_by_labels = {labels: value for labels, value in samples if value is not None}
    return MetricFamily(name, description, list(values_by_labels), list(values_by_labels.values()))


def _make_unlabeled_family(name: str, description: str, value: float | None) -> MetricFamily:
    return _make_family(name, description, [("", value)])


def _make_families[T](
    prefix: str, labeled_objects: Sequence[tuple[str, T]], *specs: _FamilySpec[T]
) -> Iterator[MetricFamily]:
    """Yields a family for each of `specs`, with a sample for each pair of a formatted label set and an object."""
    for suffix, description, get_value in specs:
        samples = [(labels, get_value(source)) for labels, source in labeled_objects]
        yield _make_family(prefix + suffix, description, samples)


def _collect_metrics(report: Report) -> Iterator[MetricFamily]:
    windows = [
        (format_labels(**segment.labels, window=window), metric_values)
        for segment in report.segments
        for window, metric_values in segment.rolling.items()
    ]
    segment_label_sets = [format_labels(**segment.labels) for segment in report.segments]
    for name, metric in report.metrics.items():
        if name == "reference_novelty":
            samples = [(format_labels(reference=kind), value) for kind, value in report.references.items()]
            yield _make_family(name, metric.description, samples)
            continue
        label_sets = [labels for labels, metric_values in windows if name in metric_values]
        values = [metric_values[name] for _, metric_values in windows if name in metric_values]
        yield MetricFamily(name, metric.description, label_sets, values)
        if report.segments and name in report.segments[0].totals:
            sums, counts = zip(*[segment.totals[name] for segment in report.segments], strict=True)
            description = f"Per-list values of {name} since the state was created."
            yield MetricFamily(f"list_{name}", description, segment_label_sets, sums, counts)


def _collect_traffic(segments: Sequence[SegmentReport]) -> Iterator[MetricFamily]:
    yield _make_family(
        "lists_total", "Lists scored.", ((format_labels(**segment.labels), segment.lists) for segment in segments)
    )
    yield _make_family(
        "empty_lists_total",
        "Lists with no items.",
        ((format_labels(**segment.labels), segment.empty_lists) for segment in segments),
    )
    yield _make_family(
        "unreachable_lists_total",
        "Lists that could not have received feedback.",
        (
            (format_labels(**segment.labels, reason=reason), list_count)
            for segment in segments
            for reason, list_count in segment.unreachable.items()
        ),
    )
    yield _make_family(
        "window_lists",
        "Lists served in the window.",
        (
            (format_labels(**segment.labels, window=window), list_count)
            for segment in segments
            for window, list_count in segment.rolling_lists.items()
        ),
    )


def _collect_outcomes(report: Report) -> Iterator[MetricFamily]:
    labeled_sums = [
        (format_labels(**segment.labels, outcome=sums.outcome, kind=sums.kind), sums)
        for segment in report.segments
        if segment.labels.get("model") not in report.shadow_models
        for sums in segment.outcomes
    ]
    yield _make_family(
        "outcomes_total", "Outcomes credited to a list.", ((labels, sums.outcomes) for labels, sums in labeled_sums)
    )
    yield _make_family(
        "outcome_value_total",
        "The sum of the values of credited outcomes.",
        ((labels, sums.value) for labels, sums in labeled_sums),
    )
    yield _make_unlabeled_family(
        "shown_records", "Shown (user, item) records that are retained for outcomes.", report.shown_records
    )
    yield _make_unlabeled_family(
        "dropped_shown_records_total",
        "Shown records that were evicted within an outcome's window, because max_shown_records was reached.",
        None if report.shown_records is None else report.dropped_shown_records,
    )


def _collect_item_groups(report: Report) -> Iterator[MetricFamily]:
    labeled_groups = [
        (format_labels(**group.labels, window=group.window, item_label=group.item_label, group=group.group), group)
        for group in report.groups
    ]
    return _make_families(
        "group_",
        labeled_groups,
        ("exposure_share", "The group's share of the listed items.", lambda group: group.exposure_share),
        (
            "interaction_share",
            "The group's share of all interactions on the site.",
            lambda group: group.interaction_share,
        ),
        (
            "relevant_share",
            "The group's share of the listed items that were relevant.",
            lambda group: group.relevant_share,
        ),
        ("novelty", "The mean novelty of the group's listed items.", lambda group: group.novelty),
        ("precision", "The share of the group's listed items that were relevant.", lambda group: group.precision),
    )


def _collect_verdicts(
    name: str, subject: str, verdicts: Sequence[Verdict], has_metric_label: bool
) -> Iterator[MetricFamily]:
    """Yields the families whose names start with `name`. `subject` names the monitored value in their descriptions."""

    def get_labels(verdict: Verdict) -> dict[str, str]:
        return verdict.labels | {"metric": verdict.metric} if has_metric_label else verdict.labels

    labeled_verdicts = [(format_labels(**get_labels(verdict)), verdict) for verdict in verdicts]
    yield from _make_families(
        name,
        labeled_verdicts,
        ("", f"-1 if {subject} is below its expected band, 1 if above, 0 if inside.", lambda verdict: verdict.drift),
        ("_value", f"The value of {subject} that is compared with the band.", lambda verdict: verdict.value),
        ("_expected", f"The expected value of {subject}.", lambda verdict: verdict.expected),
        ("_low", f"The lower bound of the expected band of {subject}.", lambda verdict: verdict.low),
        ("_high", f"The upper bound of the expected band of {subject}.", lambda verdict: verdict.high),
    )
    if has_metric_label:
        yield _make_family(
            f"{name}_paging",
            "1 while a critical incident is open, and otherwise 0.",
            (
                (labels, int(verdict.severity == CRITICAL_SEVERITY))
                for labels, verdict in labeled_verdicts
                if verdict.drift is not None
            ),
        )
    yield _make_family(
        f"{name}_cannot_tell",
        f"1 while the verdict on {subject} is undetermined, with the reason.",
        ((format_labels(**get_labels(verdict), reason=verdict.reason), 1) for verdict in verdicts if verdict.reason),
    )
    yield _make_family(
        f"{name}_start_timestamp_seconds",
        f"The event time at which the open incident of {subject} began.",
        (
            (labels, verdict.incidents[-1].start / 1000)
            for labels, verdict in labeled_verdicts
            if verdict.drift and verdict.incidents
        ),
    )


def _collect_deploys(report: Report) -> Iterator[MetricFamily]:
    latest_deploys = {tuple(get_scope_labels(deploy.labels).values()): deploy for deploy in report.deploys}
    yield _make_family(
        "deploy_timestamp_seconds",
        "The event time of the segment's latest deploy, with its version.",
        (
            (format_labels(**deploy.labels | {VERSION: deploy.version}), deploy.time / 1000)
            for deploy in latest_deploys.values()
        ),
    )
    incident_samples = []
    for verdict in report.drift.verdicts:
        if verdict.drift and verdict.incidents and (deploy := verdict.incidents[-1].preceding_deploy):
            labels = verdict.labels | {"metric": verdict.metric, "preceding_deploy": deploy.version}
            incident_samples.append((format_labels(**labels), deploy.time / 1000))
    yield _make_family(
        "drift_deploy_timestamp_seconds",
        "The event time of the deploy that came shortly before the open incident, with its version.",
        incident_samples,
    )


def _collect_differences(report: Report) -> Iterator[MetricFamily]:
    labeled_differences = [
        (format_labels(**difference.labels, metric=difference.metric, control=difference.control), difference)
        for difference in report.differences
    ]
    return _make_families(
        "difference",
        labeled_differences,
        ("", "The variant's mean minus the control's.", lambda difference: difference.value),
        ("_low", "The lower bound of the difference's confidence interval.", lambda difference: difference.low),
        ("_high", "The upper bound of the difference's confidence interval.", lambda difference: difference.high),
    )


def _collect_state(report: Report) -> Iterator[MetricFamily]:
    size = report.size
    feedback_counts = dict(report.feedback)
    yield _make_unlabeled_family("interactions_total", "Interactions applied.", report.interactions)
    yield _make_family(
        "interaction_gini",
        "Gini coefficient of how often users interacted with the known items, anywhere on the site.",
        ((format_labels(window=window), value) for window, value in report.interaction_gini.items()),
    )
    yield _make_unlabeled_family(
        "feedback_total", "Relevant interactions with a request id.", feedback_counts.pop("total")
    )
    yield _make_family(
        "feedback_outcomes_total",
        "Feedback that matched its list, preceded it, or arrived after it had settled.",
        ((format_labels(outcome=outcome), count) for outcome, count in feedback_counts.items()),
    )
    yield _make_family(
        "own_metric_info",
        "1 for each custom metric, so that a dashboard can list them.",
        ((format_labels(metric=name), 1) for name in report.metrics if name not in METRICS),
    )
    yield _make_family(
        "metric_withheld",
        "1 while a metric has no values, because pair sampling under memory_limit would bias it.",
        ((format_labels(metric=name), 1) for name in report.withheld),
    )
    yield _make_family(
        "metric_errors_total",
        "Batches in which a custom metric has failed.",
        ((format_labels(metric=name), error_count) for name, error_count in report.metric_errors.items()),
    )
    yield _make_unlabeled_family("open_lists", "Lists that are waiting for feedback.", report.open_lists)
    clock_seconds = None if report.clock is None else report.clock / 1000
    yield _make_unlabeled_family(
        "clock_timestamp_seconds", "The watermark. All metric values are as of this event time.", clock_seconds
    )
    yield _make_unlabeled_family(
        "history_filled_ratio", "The share of history that the state covers.", report.history_filled
    )
    yield _make_unlabeled_family(
        "pair_sample_ratio", "The share of users whose item pairs are counted.", report.pair_sample
    )
    yield _make_unlabeled_family("users", "Users with an interaction within history.", size.users)
    yield _make_unlabeled_family("known_items", "Items with an interaction within history.", size.items)
    yield _make_unlabeled_family("state_rows", "Distinct (user, item) rows in the state.", size.rows)
    yield _make_unlabeled_family("state_pairs", "Item pairs in the state.", size.pairs)
    yield _make_family(
        "state_bytes",
        "Memory used by each part of the state.",
        [
            (format_labels(part=part), byte_count)
            for part, byte_count in (
                ("pairs", size.pair_bytes),
                ("lists", size.list_bytes),
                ("other", size.other_bytes),
            )
        ],
    )
