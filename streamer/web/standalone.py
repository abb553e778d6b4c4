"""The web page as one self-contained HTML file, with every plot and every incident of a replayed log."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from streamer.diagnostics.timezone.offset import ZoneOffset
from streamer.engine.engine import Engine
from streamer.engine.timeline import Timeline
from streamer.model.drift import Alert, DriftReport, Incident, Verdict
from streamer.model.metric_samples import MetricSamples
from streamer.model.report import Report
from streamer.web.page import render_page
from streamer.web.plots import build_details, build_traces
from streamer.web.status import build_status, list_verdicts

type _SeriesKey = tuple[tuple[tuple[str, str], ...], str]  # the segment's label pairs, and the metric's name


def render_standalone_page(
    engine: Engine,
    report: Report,
    samples: MetricSamples,
    timeline: Timeline,
    alerts: Sequence[Alert],
    zone_offset: ZoneOffset | None = None,
) -> str:
    """`report` is the final report of `engine`, and is added to `timeline`. `alerts` are all that `engine` raised."""
    timeline.add_report(report)
    report = replace(report, drift=_restore_dropped_incidents(report, alerts))
    verdicts = list_verdicts(report)
    label_sets = [*(segment.labels for segment in report.segments), *(verdict.labels for verdict in verdicts)]
    distinct_label_sets = {tuple(labels.items()): labels for labels in label_sets}.values()
    alert_counts = Counter(alert.severity for alert in alerts if alert.state == "firing")
    status = build_status(report, samples, zone_offset=zone_offset) | {"alerts": alert_counts}
    details = [build_details(report, timeline, labels) for labels in distinct_label_sets]
    return render_page(status, {"traces": build_traces(engine, verdicts), "details": details})


def _restore_dropped_incidents(report: Report, alerts: Sequence[Alert]) -> DriftReport:
    """Returns `report.drift` with the incidents that only `alerts` still record.

    The engine keeps only the latest incidents of each series, and none of a segment that it has evicted.
    """
    verdicts = {(tuple(verdict.labels.items()), verdict.metric): verdict for verdict in list_verdicts(report)}
    for (labels, metric), incidents in _reconstruct_incidents(alerts).items():
        evicted_verdict = Verdict(dict(labels), metric, None, "gone", None, None, None, None, ())
        verdict = verdicts.get((labels, metric), evicted_verdict)
        dropped_count = max(len(incidents) - len(verdict.incidents), 0)
        verdicts[labels, metric] = replace(verdict, incidents=(*incidents[:dropped_count], *verdict.incidents))
    population = verdicts.pop(((), "population"), None)
    return DriftReport(tuple(verdicts.values()), population)


def _reconstruct_incidents(alerts: Sequence[Alert]) -> dict[_SeriesKey, list[Incident]]:
    """Returns the incidents of each series, oldest first. They have no cause, because alerts carry none."""
    incidents_by_series = defaultdict[_SeriesKey, list[Incident]](list)
    for alert in alerts:
        incidents = incidents_by_series[tuple(alert.labels.items()), alert.metric]
        if incidents and incidents[-1].end is None:
            end = alert.time if alert.state == "resolved" else None
            incidents[-1] = replace(incidents[-1], end=end, severity=alert.severity)
        elif alert.state == "firing":
            direction = 1 if alert.value > alert.expected else -1
            incidents.append(Incident(alert.time, None, direction, alert.value, alert.expected, None, alert.severity))
        if alert.preceding_deploy:
            incidents[-1] = replace(incidents[-1], preceding_deploy=alert.preceding_deploy)
    return incidents_by_series
