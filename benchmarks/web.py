"""Measures the CPU time of rendering a scrape, the web page and the report file at 200 segments.

python -m benchmarks.web
"""

import gzip
import statistics
import time
from collections.abc import Callable, Sized

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from streamer.engine.engine import Engine
from streamer.engine.timeline import Timeline
from streamer.model.events import Step
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS
from streamer.simulator import Simulator, TrafficProfile
from streamer.web.exposition import render_exposition
from streamer.web.page import render_page
from streamer.web.standalone import render_standalone_page
from streamer.web.status import build_status

START_MS = 20_000 * DAY_MS
END_MS = START_MS + 42 * HOUR_MS
SURFACE_COUNT = 67  # With the simulator's three models, this gives 201 segments.


class ParsedScrapeCollector:
    """A prometheus-client collector that holds the samples of `scrape`."""

    def __init__(self, scrape: bytes) -> None:
        self._families = list(text_string_to_metric_families(scrape.decode()))

    def collect(self) -> list[Metric]:
        return self._families


def measure_rendering(name: str, render_output: Callable[[], Sized], run_count: int) -> None:
    """Prints the CPU milliseconds of the first run, the median run and the slowest later run, and the output size."""
    durations_ms = []
    for _ in range(run_count):
        start_cpu_seconds = time.process_time()
        output = render_output()
        durations_ms.append(1000 * (time.process_time() - start_cpu_seconds))
    median_ms = statistics.median(durations_ms)
    max_ms = max(durations_ms[1:])
    print(f"{name:<34}{durations_ms[0]:>9.0f}{median_ms:>9.0f}{max_ms:>9.0f}{len(output) / 1e6:>9.2f}")


def main() -> None:
    engine = Engine(Settings.parse(control="trending"))
    surfaces = tuple(f"page-{index}" for index in range(SURFACE_COUNT))
    simulator = Simulator(1, START_MS, TrafficProfile(lists_per_minute=400, surfaces=surfaces))
    timeline = Timeline(engine.settings.windows)
    for watermark in range(START_MS + HOUR_MS, END_MS, HOUR_MS):
        interactions, lists = simulator.advance(watermark)
        engine.apply_step(Step(interactions, lists, watermark))
        timeline.add_report(engine.build_report())
    report = engine.build_report()

    print(f"{'':<34}{'first ms':>9}{'median':>9}{'max':>9}{'MB':>9}")
    measure_rendering("scrape", lambda: render_exposition(report, {}), 100)
    measure_rendering("scrape, gzipped", lambda: gzip.compress(render_exposition(report, {}), compresslevel=1), 100)
    collector = ParsedScrapeCollector(render_exposition(report, {}))
    measure_rendering("same samples by prometheus-client", lambda: generate_latest(collector), 5)
    measure_rendering("web page", lambda: render_page(build_status(report, {})), 20)
    measure_rendering("report file", lambda: render_standalone_page(engine, report, {}, timeline, []), 3)
    print(f"{len(report.segments)} segments, {sum(len(family.samples) for family in collector.collect()):,} samples")


if __name__ == "__main__":
    main()
