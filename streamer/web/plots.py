"""The responses of /api/traces and /api/details, which the web page requests only for the selected segment.

No result shares an array with the engine, so it can be serialized on another thread.
"""

from collections.abc import Iterable

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.engine import Engine
from streamer.engine.timeline import Timeline
from streamer.model.drift import Verdict, get_scope_labels
from streamer.model.report import Report
from streamer.web.json_encoding import JsonObject, encode_deploy, encode_item_group

_MIN_DECIMALS = 4
_MIN_SIGNIFICANT_DIGITS = 4


def build_traces(engine: Engine, verdicts: Iterable[Verdict]) -> list[JsonObject]:
    """Returns, for each of `verdicts` that has a trace, the evaluated values and the expected band over time."""
    return [
        {
            "labels": verdict.labels,
            "metric": verdict.metric,
            "time": trace.time.copy(),
            "value": _round_values(trace.value),
            "expected": _round_values(trace.expected),
            "low": _round_values(trace.low),
            "high": _round_values(trace.high),
        }
        for verdict in verdicts
        if (trace := engine.get_drift_trace(verdict.labels, verdict.metric))
    ]


def build_details(
    report: Report | None, timeline: Timeline, labels: dict[str, str], range_ms: int | None = None
) -> JsonObject:
    """Returns the metric means over time, the item groups and the deploys of the segment with `labels`.

    The means cover the latest `range_ms`, or the full timeline if `range_ms` is None.
    """
    means = timeline.compute_plot_series(labels, range_ms)
    groups = report.groups if report else ()
    deploys = report.deploys if report else ()
    scope_labels = get_scope_labels(labels)
    return {
        "labels": labels,
        "time": means.timestamps,
        "means": {name: _round_values(values) for name, values in means.values.items() if np.isfinite(values).any()},
        "exposure_window": means.exposure_window,
        "groups": [encode_item_group(group) for group in groups if group.labels == labels],
        "deploys": [encode_deploy(deploy) for deploy in deploys if deploy.matches_labels(scope_labels)],
    }


def _round_values(values: Array) -> Array:
    """Rounds `values` to keep the JSON short. Tiny values keep more decimals, so that their plot is not flat."""
    max_magnitude = np.abs(values).max(initial=0, where=np.isfinite(values)) or 1
    exponent = int(np.floor(np.log10(max_magnitude)))
    decimals = max(_MIN_SIGNIFICANT_DIGITS - 1 - exponent, _MIN_DECIMALS)
    return np.ascontiguousarray(np.round(values, decimals))
