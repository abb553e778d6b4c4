"""Formats label sets in the Prometheus text format."""

import functools

from prometheus_client import Metric, generate_latest


class _SingleMetricCollector:
    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def collect(self) -> list[Metric]:
        return [self._metric]


def format_metric(metric: Metric) -> str:
    """Returns the HELP line, the TYPE line and the sample lines of `metric`."""
    return generate_latest(_SingleMetricCollector(metric)).decode()


@functools.lru_cache(maxsize=2**16)
def format_labels(**labels: str) -> str:
    """Returns text such as `{model="als",window="5m"}`. It is cached, because escaping is most of a scrape's cost."""
    metric = Metric("series", "", "gauge")
    metric.add_sample("series", labels, 0)
    _help_line, _type_line, sample_line, *_ = format_metric(metric).split("\n")
    return sample_line.removeprefix("series").rpartition(" ")[0]
