"""The responses of /api/status, from which the web page is rendered, and of /api/drift."""

import math

from streamer.diagnostics.timezone.offset import ZoneOffset
from streamer.engine.metrics import HEADLINE_METRICS, METRICS
from streamer.engine.timeline import PLOT_RANGES_MS, POPULATION_DEFINITION
from streamer.model.drift import TRAFFIC_METRIC, DriftReport, Verdict
from streamer.model.metric_samples import MetricSamples
from streamer.model.metrics import MetricDefinition
from streamer.model.report import Report
from streamer.web.checks import build_checks
from streamer.web.json_encoding import (
    JsonObject,
    encode_difference,
    encode_metric_definition,
    encode_segment,
    encode_verdict,
)

_TRAFFIC_DEFINITION = MetricDefinition(
    name=TRAFFIC_METRIC,
    description="The rate at which all models together serve lists, including empty ones.",
    higher_means="more requests",
    unit="lists per minute",
    high=math.inf,
)


def build_status(
    report: Report | None, samples: MetricSamples, problem: str | None = None, zone_offset: ZoneOffset | None = None
) -> JsonObject:
    """`report` is None until the engine has started. `problem` says why the worker is unhealthy or not ready."""
    metrics = report.metrics if report else {}
    outcome_rates = report.outcome_rates if report else {}
    definitions = [*metrics.values(), *outcome_rates.values(), POPULATION_DEFINITION, _TRAFFIC_DEFINITION]
    custom_metric_names = [name for name in metrics if name not in METRICS]
    return build_drift_status(report) | {
        "problem": problem,
        "catching_up": any(samples.get("catching_up", {}).values()),
        "checks": [
            {"group": check.group, "name": check.name, "value": check.value, "problem": check.problem}
            for check in build_checks(report, samples, zone_offset)
        ],
        "ranges": PLOT_RANGES_MS,
        "metrics": {metric.name: encode_metric_definition(metric) for metric in definitions},
        "headline": [*(name for name in HEADLINE_METRICS if name in metrics), *custom_metric_names],
        "delays": report.delays if report else {},
        "variant_label": report.variant_label if report else None,
        "shadow_models": report.shadow_models if report else (),
        "segments": [encode_segment(segment) for segment in report.segments] if report else [],
        "references": report.references if report else {},
        "differences": [encode_difference(difference) for difference in report.differences] if report else [],
    }


def build_drift_status(report: Report | None) -> JsonObject:
    drift = report.drift if report else DriftReport()
    return {
        "clock": report.clock if report else None,
        "verdicts": [encode_verdict(verdict) for verdict in drift.verdicts],
        "population": encode_verdict(drift.population) if drift.population else None,
    }


def list_verdicts(report: Report | None) -> list[Verdict]:
    """Returns the verdicts of all segments, followed by the population's verdict if there is one."""
    if report is None:
        return []
    drift = report.drift
    return [*drift.verdicts, drift.population] if drift.population else list(drift.verdicts)
