"""A synthetic report with a value of every kind, and a fake worker.

To regenerate the golden scrape, run `python -m tests.web.fakes > tests/web/golden.prom`.
"""

import sys
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from streamer.engine.metrics import METRICS
from streamer.engine.timeline import Timeline
from streamer.model.drift import Cause, Deploy, DriftReport, Incident, ItemShift, Verdict
from streamer.model.events import Step
from streamer.model.metric_samples import WORKER_SERIES
from streamer.model.report import Difference, Report, SegmentReport, StateSize
from streamer.settings import Settings
from streamer.web.exposition import render_exposition

CLOCK_MS = 1_767_225_600_000
ALS, TRENDING = ({"model": model, "surface": "home"} for model in ("als", "trending"))
# The sum and the count of each traffic column, for 200 lists whose item and user ids are all known.
_TRAFFIC = {
    "length": (2000.0, 200),
    "log_users": (1380.0, 200),
    "strange_items": (0.0, 200),
    "strange_users": (0.0, 200),
}


def make_segment(labels, novelty):
    metric_values = {"novelty": novelty, "serendipity": 0.25, "coverage": 0.5}
    return SegmentReport(
        labels=labels,
        lists=200,
        empty_lists=1,
        unreachable={"unidentified": 2, "stalled": 0},
        totals={"novelty": (novelty * 199, 199), "serendipity": (0.0, 0)},
        traffic=_TRAFFIC,
        latest_traffic=_TRAFFIC,
        rolling={"5m": {}, "1h": metric_values},
        rolling_lists={"5m": 0, "1h": 120},
    )


def make_firing_verdict(labels, item="item-1"):
    cause = Cause((ItemShift(item, None, 0.01, 0.1),), -2.5, -0.25, 0.0, ())
    incident = Incident(CLOCK_MS - 600_000, None, -1, 2.0, 4.75, cause, "page")
    incident = replace(incident, preceding_deploy=Deploy(CLOCK_MS - 720_000, labels, "v3"))
    return Verdict(labels, "novelty", -1, None, 2.0, 4.75, 4.5, 5.0, (incident,), "page")


REPORT = Report(
    clock=CLOCK_MS,
    metrics={name: METRICS[name] for name in ("novelty", "serendipity", "coverage", "gini", "reference_novelty")},
    segments=(make_segment(ALS, 2.0), make_segment(TRENDING, 3.5)),
    references={"popular": 1.25, "recent": 1.5, "random": 7.0},
    drift=DriftReport(
        (
            make_firing_verdict(ALS),
            Verdict(ALS, "serendipity", None, "thin_traffic", None, None, None, None, ()),
            Verdict(TRENDING, "novelty", 0, None, 3.5, 3.25, 3.0, 3.75, ()),
        ),
        Verdict({}, "population", 0, None, 1000.0, 990.0, 900.0, 1100.0, ()),
    ),
    differences=(Difference(ALS, "trending", "novelty", -1.5, -1.75, -1.25, 3.5, 200, 200),),
    interactions=5000,
    feedback={"total": 100, "found": 90, "before_list": 3, "after_settled": 4},
    open_lists=12,
    history_filled=0.25,
    pair_sample=1.0,
    size=StateSize(1000, 300, 4000, 9000, 72_000, 64_000),
    metric_errors={"rare_top_share": 0},
    repeated_lists=0,
    withheld={},
    deploys=(Deploy(CLOCK_MS - 86_400_000, ALS, "v2"), Deploy(CLOCK_MS - 720_000, ALS, "v3")),
)
SAMPLES = {"rejected_total": {("interactions", "not_json"): 3}, "healthy": {(): 1}, "catching_up": {(): 0}}
ALL_SERIES_SAMPLES = {name: {("any",) * len(series.labels): 1} for name, series in WORKER_SERIES.items()}


def make_drifting_report(labels, item="item-1"):
    """Returns a report whose only segment has `labels` and drifts. `item` is also the name of the control."""
    difference = replace(REPORT.differences[0], labels=labels, control=item)
    drift = DriftReport((make_firing_verdict(labels, item),))
    deploys = tuple(replace(deploy, labels=labels) for deploy in REPORT.deploys)
    return replace(
        REPORT, segments=(make_segment(labels, 2.0),), drift=drift, differences=(difference,), deploys=deploys
    )


@dataclass
class FakeWorker:
    """Implements the server's `Worker` protocol. With an `engine` and a `simulator`, it can also process events."""

    report: Report | None = None
    engine: object = None
    metric_samples: dict = field(default_factory=dict)
    zone_offset: object = None
    health_problem: str | None = None
    readiness_problem: str | None = None
    timeline: Timeline = field(default_factory=lambda: Timeline(Settings().windows))
    simulator: object = None

    def advance_to(self, clock):
        self.engine.apply_step(Step(*self.simulator.advance(clock), clock))
        self.report = self.engine.build_report()
        self.timeline.add_report(self.report)

    def get_health_problem(self):
        return self.health_problem

    def get_readiness_problem(self):
        return self.health_problem or self.readiness_problem

    def submit_to_engine(self, function):
        future = Future()
        future.set_result(function(self.engine) if self.engine else [])  # A synthetic report has no traces.
        self.report = self.engine.build_report() if self.engine else self.report
        return future

    def submit_change(self, change):
        change.applied.set_result(self.submit_to_engine(change.function).result())
        change.saved.set_result(True)


if __name__ == "__main__":
    sys.stdout.buffer.write(render_exposition(REPORT, SAMPLES))
