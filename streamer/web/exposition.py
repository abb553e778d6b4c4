"""Renders the response of /metrics in the Prometheus text format.

prometheus-client formats every header and label set once, and a scrape only fills in the values. Passing each of
35,000 samples through that library would hold the GIL, and so block decoding, many times as long.
"""

import functools
from collections.abc import Iterable, Sequence

import orjson
from prometheus_client import Metric

from streamer.model.metric_samples import MetricSamples
from streamer.model.report import Report
from streamer.web.exported_series import SERIES_PREFIX, MetricFamily, collect_report_families, collect_worker_families
from streamer.web.label_sets import format_metric


class ExpositionRenderer:
    """Caches the text of the latest report, because several scrapers may request it."""

    def __init__(self) -> None:
        self._cached_report: Report | None = None
        self._cached_text = b""

    def render_metrics(self, report: Report | None, samples: MetricSamples) -> bytes:
        if report is not self._cached_report:
            self._cached_text = _format_families(collect_report_families(report) if report else ())
            self._cached_report = report
        return self._cached_text + _format_families(collect_worker_families(samples))


def render_exposition(report: Report | None, samples: MetricSamples) -> bytes:
    """Renders one scrape, with no cache."""
    return ExpositionRenderer().render_metrics(report, samples)


def _get_metric_type(family: MetricFamily) -> str:
    if family.counts is not None:
        return "summary"
    return "counter" if family.name.endswith("_total") else "gauge"


def _format_families(families: Iterable[MetricFamily]) -> bytes:
    parts = []
    for family in families:
        name = SERIES_PREFIX + family.name
        if family.counts is None:
            sample_lines = _format_samples(name, family.label_sets, family.values)
        else:
            sample_lines = _format_samples(f"{name}_sum", family.label_sets, family.values)
            sample_lines += _format_samples(f"{name}_count", family.label_sets, family.counts)
        if sample_lines:
            parts += [_format_header(name, family.description, _get_metric_type(family)), sample_lines]
    return "".join(parts).encode()


@functools.cache
def _format_header(name: str, description: str, metric_type: str) -> str:
    return format_metric(Metric(name.removesuffix("_total"), description, metric_type))


def _format_samples(name: str, label_sets: Sequence[str], values: Sequence[float]) -> str:
    """Returns one line for each finite value."""
    if not values:
        return ""
    # orjson formats numbers several times as fast as `repr`, and writes null for NaN and infinity.
    numbers = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].decode().split(",")
    return "".join(
        [f"{name}{labels} {number}\n" for labels, number in zip(label_sets, numbers, strict=True) if number != "null"]
    )
