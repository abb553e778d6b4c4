"""What each worker of a fleet needs, beside one worker on the same log.

python -m benchmarks.fleet [large] [sparse] [dense] [--workers 4] [--scale 1]
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.processes import WorkerProcess, sum_series
from benchmarks.speed.workloads import HOUR_MS, START_MS, Workload, append_log, create_topics
from tests.kafka_broker import KafkaBroker

_LARGE = Workload(message_count=50_000_000, user_count=2_000_000, item_count=400_000, duration_ms=28 * 24 * HOUR_MS)
# Each part has its logs, and its pair sample. The workers stop after each log, and go on from their saved state.
PARTS = {
    "large": ([_LARGE, replace(_LARGE, message_count=2_000_000, list_length=100, duration_ms=24 * HOUR_MS)], 0.1),
    "sparse": ([Workload(message_count=2_000_000, user_count=1_000_000, item_count=400_000, list_length=100)], 0.1),
    "dense": ([Workload(message_count=2_000_000, user_count=40_000, list_length=100, duration_ms=600_000)], 1),
}


class Needs(NamedTuple):
    """Each is that of the worker that needs the most."""

    rows: float
    pairs: float
    peak_bytes: float
    cpu_seconds: float


def cpu_seconds_until_fetching(worker):
    worker.wait_until_fetching()
    return worker.cpu_seconds


def drain(kafka: KafkaBroker, topics, folder, lists, count, pair_sample):
    """Counts from when a worker begins to read until all show this many lists. The peak includes the last snapshot."""
    # Four workers on two cores take longer, and would write more snapshots than on machines of their own.
    flags = [f"--pair-sample={pair_sample}", "--snapshot-interval=1h", "--group", folder.name]
    if count > 1:
        flags += ["--fleet-topic", folder.name, "--fleet-dir", folder / "shared"]
    with ExitStack() as running:
        workers = [WorkerProcess(kafka, topics, folder / str(index), *flags) for index in range(count)]
        with ThreadPoolExecutor(count) as watchers:
            before = list(watchers.map(cpu_seconds_until_fetching, [running.enter_context(each) for each in workers]))
        for worker in workers:
            while sum_series(worker.fetch("/metrics"), "lists_total") < lists:
                time.sleep(1)
        seconds = max(worker.cpu_seconds - start for worker, start in zip(workers, before, strict=True))
        sizes = [
            max(sum_series(each.fetch("/metrics"), f"state_{name}") for each in workers) for name in Needs._fields[:2]
        ]
        for worker in workers:  # A worker that stays would take over the others' shards.
            worker.request_stop()
    return Needs(*sizes, max(worker.peak_bytes for worker in workers), seconds)


def measure(kafka: KafkaBroker, folder, part, workers, scale):
    (workloads, pair_sample), start, lists = PARTS[part], START_MS, 0
    topics = create_topics(kafka, part, workloads[0].partition_count)
    kafka.create_topic(f"{part}-{workers}", config={"cleanup.policy": "compact"})
    for workload in (each.scale(scale) for each in workloads):
        append_log(kafka, topics, workload, start)
        start, lists = start + workload.duration_ms + 2 * HOUR_MS, lists + workload.list_count
        for count in (1, workers):
            rows, pairs, peak, seconds = drain(kafka, topics, folder / f"{part}-{count}", lists, count, pair_sample)
            figures = f"{rows:,.0f} | {pairs:,.0f} | {peak / 1e9:.2f} GB | {seconds:.1f}"
            print(f"| {part}, lists of {workload.list_length} | {count} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    # With a delay, workers that start together get their shards together.
    delay = {"group.initial.rebalance.delay.ms": 6000}
    print("| Log | Workers | Rows | Pairs | Peak memory | CPU seconds |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, KafkaBroker(folder, delay, quick_start=False) as kafka:
        for part in options.parts:
            measure(kafka, Path(folder), part, options.workers, options.scale)


if __name__ == "__main__":
    main()
