"""The summary that `replay` and `backfill` print. `check` prints its parts about the input."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from streamer.diagnostics.join_coverage import ID_MISMATCH_WARNINGS, detect_id_mismatches
from streamer.diagnostics.labels import find_missing_labels
from streamer.engine.metrics import HEADLINE_METRICS, METRICS
from streamer.engine.metrics.outcomes import OUTCOME_KINDS
from streamer.messages import UserMessage
from streamer.model.drift import CRITICAL_SEVERITY, NO_RECENT_LISTS_REASON, Alert, Verdict
from streamer.model.report import UNBOUNDED_WINDOW, Difference, Report
from streamer.offline.input_stats import InputStats
from streamer.offline.printer import Printer
from streamer.offline.turnover import describe_half_life, suggest_history_settings
from streamer.settings import Settings
from streamer.wall_time import format_timestamp

_GROUP_METRICS = ("exposure_share", "interaction_share", "relevant_share", "novelty", "precision")
_CONTENT_METRICS = ("catalogue_missing_share", "content_distance_min", "content_diversity", "miscalibration")
_MAX_PRINTED_ALERT_COUNT = 10
_MAX_PRINTED_SILENT_SEGMENT_COUNT = 10
_MIN_EVALUATED_SHARE = 0.5  # A segment is counted in a warning if no metric was evaluated for this share of its time.
_MIN_METRICS_PER_TABLE = 3
_COLUMN_PADDING = 2  # in characters
_LIST_COUNT_COLUMN_WIDTH = 8


def print_input_stats(printer: Printer, stats: InputStats, streams: Iterable[str]) -> None:
    for stream in sorted(streams):
        stream_stats = stats[stream]
        heading = (
            f"{stream}: {stream_stats.accepted_count:,} accepted, {stream_stats.rejected_count:,} rejected, "
            f"{stream_stats.skipped_count:,} skipped"
        )
        if stream_stats.accepted_count:
            heading += f", from {format_timestamp(stream_stats.first_timestamp)}"
            heading += f" to {format_timestamp(stream_stats.last_timestamp)}"
        printer.print_line(heading, "bold")
        for cause in sorted(stream_stats.rejection_causes.values(), key=lambda cause: -cause.row_count):
            printer.print_line(f"  {cause.row_count:,} rejected as {cause.reason}: {cause.example}")
        for reason, row_count in stream_stats.repaired_by_reason.items():
            printer.print_line(f"  {row_count:,} repaired: {reason}")
        if not stream_stats.accepted_count:
            printer.print_warning(f"the input holds no {stream}")


def print_turnover(printer: Printer, stats: InputStats, settings: Settings) -> list[str]:
    """Prints the half-life of item popularity, if it can be estimated. Returns warnings for the caller to print."""
    half_life_ms = stats.turnover_estimator.estimate_half_life_ms()
    if half_life_ms is None:
        return []
    printer.print_line(describe_half_life(half_life_ms))
    warning = suggest_history_settings(half_life_ms, settings)
    return [warning] if warning else []


def print_join_warnings(printer: Printer, stats: InputStats, report: Report) -> None:
    """Prints `stats.join_problems`, except for the id mismatches that `print_report` prints."""
    reported_kinds = {kind for kind, is_mismatched in detect_id_mismatches(report).items() if is_mismatched}
    for problem in stats.join_problems:
        if problem.mismatched_id_kind not in reported_kinds:
            printer.print_warning(UserMessage(problem.message))


def print_report(printer: Printer, report: Report, alerts: Sequence[Alert], settings: Settings) -> None:
    """Prints the metric values by segment, the comparison with the control, the drift results and warnings."""
    printer.print_line(f"history at the end: {report.size.users:,} users and {report.size.items:,} items")
    was_drift_evaluated = any(verdict.judged_share for verdict in report.drift.verdicts)
    if report.drift.verdicts and not was_drift_evaluated:
        printer.print_line(
            "drift could be evaluated for 0% of the time in every segment, so a change would have gone undetected",
            "bold",
        )
    if report.segments:
        for metrics in _select_metric_tables(list(report.segments[0].totals)):
            _print_segment_means(printer, report, metrics)
        _print_outcomes(printer, report)
        _print_item_groups(printer, report)
        _print_silent_segments(printer, report)
    if report.differences:
        _print_differences(printer, report)
    elif settings.control:
        printer.print_warning(
            f"nothing was compared with the control: no segment has {settings.variant_label} = {settings.control}, "
            "no other variant was served beside it, or there are too few lists for an interval"
        )
    if report.shadow_models:
        printer.print_line(
            "A shadow model is credited only for items that users found without it, so feedback favours what was "
            "shown. The lower its shadow_overlap, the more its feedback metrics understate its quality."
        )
    if was_drift_evaluated:
        _print_evaluated_shares(printer, report)
    _print_alerts(printer, alerts)
    _print_report_warnings(printer, report)


def _select_metric_tables(enabled_metrics: list[str]) -> list[list[str]]:
    """Returns the columns of each table: the main metrics, and then any other content metrics and custom metrics."""
    headline_metrics = [name for name in HEADLINE_METRICS if name in enabled_metrics]
    if len(enabled_metrics) > len(HEADLINE_METRICS) and headline_metrics:
        main_metrics = headline_metrics
    else:
        main_metrics = enabled_metrics[: len(HEADLINE_METRICS)]
    content_metrics = [name for name in _CONTENT_METRICS if name in enabled_metrics and name not in main_metrics]
    custom_metrics = [name for name in enabled_metrics if name not in METRICS and name not in main_metrics]
    return [main_metrics, *filter(None, [content_metrics, custom_metrics])]


def _print_segment_means(printer: Printer, report: Report, metrics: list[str]) -> None:
    """Prints a row for each segment. The metrics that exceed the line width continue in further tables."""
    label_names = list(report.segments[0].labels)
    label_widths = [max(len(name), *(len(segment.labels[name]) for segment in report.segments)) for name in label_names]
    available_width = printer.width - _LIST_COUNT_COLUMN_WIDTH - sum(width + _COLUMN_PADDING for width in label_widths)
    column_count = _count_fitting_columns(metrics, available_width, _MIN_METRICS_PER_TABLE)
    printed_metrics = metrics[:column_count]
    rows = [
        [
            *segment.labels.values(),
            f"{segment.lists:,}",
            *(_format_mean(*segment.totals[name]) for name in printed_metrics),
        ]
        for segment in report.segments
    ]
    printer.print_table([*label_names, "lists", *printed_metrics], rows, len(label_names))
    if remaining_metrics := metrics[column_count:]:
        _print_segment_means(printer, report, remaining_metrics)


def _count_fitting_columns(headers: Sequence[str], available_width: int, min_count: int) -> int:
    """Returns how many of the first `headers` fit in `available_width`. The first `min_count` always count."""
    count = len(headers)
    while count > min_count and sum(len(header) + _COLUMN_PADDING for header in headers[:count]) > available_width:
        count -= 1
    return count


def _print_outcomes(printer: Printer, report: Report) -> None:
    rows = []
    for segment in report.segments:
        if segment.labels.get("model") in report.shadow_models:
            continue
        for outcome, sums_by_kind in groupby(segment.outcomes, lambda sums: sums.outcome):
            counts, values = zip(*((sums.outcomes, sums.value) for sums in sums_by_kind), strict=True)
            count_cells = [f"{count:,}" for count in (sum(counts), *counts)]
            value_cells = [f"{sum(values):,.2f}", _format_mean(sum(values), segment.lists)]
            rows.append([*segment.labels.values(), outcome, *count_cells, *value_cells])
    if rows:
        label_names = list(report.segments[0].labels)
        headers = [*label_names, "outcome", "credited", *OUTCOME_KINDS, "value", "value per list"]
        printer.print_table(headers, rows, len(label_names) + 1)


def _print_item_groups(printer: Printer, report: Report) -> None:
    """Prints a table for each item label, without the metrics for which no group has a value."""
    label_names = list(report.segments[0].labels)
    for item_label in report.item_labels:
        groups = [
            group for group in report.groups if group.item_label == item_label and group.window == UNBOUNDED_WINDOW
        ]
        metrics = [name for name in _GROUP_METRICS if any(getattr(group, name) is not None for group in groups)]
        rows = [
            [*group.labels.values(), group.group, *(_format_value(getattr(group, name)) for name in metrics)]
            for group in groups
        ]
        printer.print_table([*label_names, item_label, *metrics], rows, len(label_names) + 1)


def _print_silent_segments(printer: Printer, report: Report) -> None:
    """Names the segments that had stopped serving by the end of the log, which their overall means do not show."""
    silent_labels = [verdict.labels for verdict in report.drift.verdicts if verdict.reason == NO_RECENT_LISTS_REASON]
    names = [
        " ".join(segment.labels.values()) or "all lists"
        for segment in report.segments
        if segment.labels in silent_labels or not any(segment.rolling_lists.values())
    ]
    if not names:
        return
    printer.print_line()
    printer.print_line(f"segments with no recent lists at the end: {len(names):,} of {len(report.segments):,}", "bold")
    for name in names[:_MAX_PRINTED_SILENT_SEGMENT_COUNT]:
        printer.print_line(f"  {name}")


def _print_differences(printer: Printer, report: Report) -> None:
    """Prints the differences in the headline and custom metrics, or all differences if there are none of those."""
    main_differences = [
        difference
        for difference in report.differences
        if difference.metric in HEADLINE_METRICS or difference.metric not in METRICS
    ]
    rows = [
        [
            " ".join(difference.labels.values()),
            difference.metric,
            f"{difference.value:+z.4f}",
            f"{difference.low:+z.4f} to {difference.high:+z.4f}",
            _describe_direction(difference),
        ]
        for difference in main_differences or report.differences
    ]
    printer.print_line()
    printer.print_line(f"against {report.differences[0].control}; --metrics and --report have every metric", "bold")
    printer.print_table(["variant", "metric", "change", "interval", "verdict"], rows, text_column_count=2)


def _describe_direction(difference: Difference) -> str:
    if difference.low > 0:
        return "higher"
    return "lower" if difference.high < 0 else "inconclusive"


def _print_evaluated_shares(printer: Printer, report: Report) -> None:
    """Prints the share of each segment's time in which drift was evaluated.

    Otherwise a backtest that could detect nothing would look the same as one without drift.
    """
    verdicts_by_segment: dict[tuple[str, ...], list[Verdict]] = {
        tuple(segment.labels.values()): [] for segment in report.segments
    }
    for verdict in report.drift.verdicts:
        label_values = tuple(verdict.labels.values())
        if label_values in verdicts_by_segment:
            verdicts_by_segment[label_values].append(verdict)
    verdict_rows = [verdicts for verdicts in verdicts_by_segment.values() if verdicts]
    if not verdict_rows:
        return

    label_names = list(verdict_rows[0][0].labels)
    label_columns = zip(label_names, *verdicts_by_segment, strict=True)
    available_width = printer.width - sum(max(map(len, column)) + _COLUMN_PADDING for column in label_columns)
    metrics = [verdict.metric for verdict in verdict_rows[0]]
    column_count = _count_fitting_columns(metrics, available_width, min_count=1)
    rows = [
        [*verdicts[0].labels.values(), *(f"{verdict.judged_share or 0:.0%}" for verdict in verdicts[:column_count])]
        for verdicts in verdict_rows
    ]
    printer.print_line()
    printer.print_line("share of the time with lists in which drift could be evaluated", "bold")
    printer.print_table([*label_names, *metrics[:column_count]], rows, len(label_names))

    max_shares = [max(verdict.judged_share or 0 for verdict in verdicts) for verdicts in verdict_rows]
    if low_share_count := sum(share < _MIN_EVALUATED_SHARE for share in max_shares):
        printer.print_line(
            f"drift could not be evaluated most of the time in {low_share_count:,} of {len(verdict_rows):,} segments",
            "bold",
        )


def _print_alerts(printer: Printer, alerts: Sequence[Alert]) -> None:
    """Prints the number of alerts that fired, and the latest of them."""
    firing_alerts = [alert for alert in alerts if alert.state == "firing"]
    if not firing_alerts:
        return
    critical_count = sum(alert.severity == CRITICAL_SEVERITY for alert in firing_alerts)
    printer.print_line()
    printer.print_line(f"drift alerts: {len(firing_alerts):,}, of which critical: {critical_count:,}", "bold")
    for alert in firing_alerts[-_MAX_PRINTED_ALERT_COUNT:]:
        severity = "critical" if alert.severity == CRITICAL_SEVERITY else "warning"
        description = f"{alert.metric} was {alert.value:.4f}, expected {alert.expected:.4f} ({severity})"
        if deploy := alert.preceding_deploy:
            description += f", after the deploy of {deploy.version} at {format_timestamp(deploy.time)}"
        printer.print_line(f"  {format_timestamp(alert.time)} {' '.join(alert.labels.values())}: {description}")


def _print_report_warnings(printer: Printer, report: Report) -> None:
    for name, batch_count in report.metric_errors.items():
        if batch_count:
            printer.print_warning(f"{name} has failed in {batch_count:,} batches, whose lists have no value for it")
    for warning in find_missing_labels(report).values():
        printer.print_warning(warning)
    if report.dropped_shown_records:
        printer.print_warning(
            "outcomes are undercounted, because impressions were evicted early: raise max_shown_records"
        )
    for kind, is_mismatched in detect_id_mismatches(report).items():
        if is_mismatched:
            printer.print_warning(ID_MISMATCH_WARNINGS[kind])


def _format_mean(total: float, count: int) -> str:
    return _format_value(total / count if count else None)


def _format_value(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
