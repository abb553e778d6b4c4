"""Measures how fast `streamer run` drains a backlog from preloaded topics."""

import sys
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from benchmarks.speed.options import Options
from benchmarks.speed.processes import FAUST_PEER, PEERS, Cost, WorkerProcess, compute_median_cost, run_peer, sum_series
from benchmarks.speed.results import Result, print_measurements, print_results, write_plot
from benchmarks.speed.workloads import MINUTE_MS, Topics, Workload, load_kafka
from tests.kafka_broker import KafkaBroker

_STREAMER_LABEL = "streamer, full pipeline"
_MAX_FAUST_MESSAGES = 300_000  # The full workload would take Faust minutes.
_RUN_WITH_EIGHT_CORES = "import os, streamer.cli; os.sched_getaffinity = lambda _: range(8); streamer.cli.main()"


class DrainResult(NamedTuple):
    cost: Cost
    max_update_interval_seconds: float  # the longest time in which the counters in /metrics did not rise
    max_scrape_seconds: float


def wait_until_scored(worker: WorkerProcess, workload: Workload) -> tuple[list[float], float]:
    """Polls /metrics until it counts `workload.message_count` messages.

    Returns the `perf_counter` times at which the count had risen, and the duration of the slowest scrape in seconds.
    """
    poll_interval_seconds = 0.05 if workload.segment_count < 100 else 0.25
    update_times = []
    scored_count = 0.0
    max_scrape_seconds = 0.0
    while scored_count < workload.message_count:
        time.sleep(poll_interval_seconds)
        request_time = time.perf_counter()
        scrape = worker.fetch("/metrics")
        if scrape is None:
            raise RuntimeError("GET /metrics failed before the worker had scored every message")
        max_scrape_seconds = max(max_scrape_seconds, time.perf_counter() - request_time)
        current_count = sum_series(scrape, "interactions_total") + sum_series(scrape, "lists_total")
        if current_count > scored_count:
            update_times.append(time.perf_counter())
            scored_count = current_count
    return update_times, max_scrape_seconds


def drain_topics(kafka: KafkaBroker, topics: Topics, workload: Workload, *flags: str) -> DrainResult:
    """Measures a new worker from its first fetch until /metrics counts every message of `workload`."""
    with (
        tempfile.TemporaryDirectory() as state_directory,
        WorkerProcess(kafka, topics, state_directory, *flags) as worker,
    ):
        worker.wait_until_fetching()
        start_time = time.perf_counter()
        start_cpu_seconds = worker.cpu_seconds
        update_times, max_scrape_seconds = wait_until_scored(worker, workload)
        cpu_seconds = worker.cpu_seconds - start_cpu_seconds
    cost = Cost(update_times[-1] - start_time, cpu_seconds, worker.peak_bytes)
    max_update_interval = max(later - earlier for earlier, later in pairwise([start_time, *update_times]))
    return DrainResult(cost, max_update_interval, max_scrape_seconds)


def compare_with_peers(kafka: KafkaBroker, options: Options) -> None:
    """Runs streamer and every peer on the same topics, interleaved, for `options.run_count` rounds."""
    workload = Workload(seed=options.seed, has_tracker_fields=options.has_tracker_fields).scale(options.scale)
    topics = load_kafka(kafka, "peers", workload)
    message_counts = dict.fromkeys([_STREAMER_LABEL, *PEERS], workload.message_count)
    message_counts[FAUST_PEER] = min(_MAX_FAUST_MESSAGES, workload.message_count)
    costs: dict[str, list[Cost]] = {name: [] for name in message_counts}
    for _ in range(options.run_count):
        costs[_STREAMER_LABEL].append(drain_topics(kafka, topics, workload).cost)
        for name in PEERS:
            costs[name].append(run_peer(name, kafka, topics, message_counts[name], workload.has_tracker_fields))
    results = [Result(name, count, compute_median_cost(costs[name])) for name, count in message_counts.items()]
    print_results(results)
    if options.plot_path:
        write_plot(options.plot_path, results)


def measure_variants(kafka: KafkaBroker, options: Options) -> None:
    """Drains the plain log, and variants that differ from it in one setting or one property of the workload."""
    plain = Workload(seed=options.seed).scale(options.scale)
    variants: dict[str, tuple[Workload, *tuple[str, ...]]] = {
        "the plain log": (plain,),
        "while history expires (`history` 6h of a 24h log)": (plain, "--history", "6h"),
        "novelty only": (plain, "--enabled-metrics", "novelty"),
        "UUIDs, ISO timestamps, request ids, 500 more bytes": (replace(plain, has_tracker_fields=True),),
        "200 segments": (replace(plain, segment_count=200),),
        "48 partitions per topic": (replace(plain, partition_count=48),),
        "lists of 100": (replace(plain, list_length=100),),
        "all within 10 minutes, so no list settles": (replace(plain, duration_ms=10 * MINUTE_MS),),
        "2,000 messages per second of event time": (replace(plain, duration_ms=plain.message_count // 2),),
        "over 60 days": (replace(plain, duration_ms=60 * plain.duration_ms),),
        "less skewed items, uniform users": (replace(plain, item_skew=0.6, user_skew=0),),
        "more skewed items and users": (replace(plain, item_skew=1.1, user_skew=0.9),),
    }
    topics_by_workload: dict[Workload, Topics] = {}
    results = []
    for name, (workload, *flags) in variants.items():
        if workload not in topics_by_workload:
            topics_by_workload[workload] = load_kafka(kafka, f"variant-{len(topics_by_workload)}", workload)
        topics = topics_by_workload[workload]
        costs = [drain_topics(kafka, topics, workload, *flags).cost for _ in range(options.run_count)]
        results.append(Result(name, workload.message_count, compute_median_cost(costs)))
    print_results(results)


def measure_thread_balance(kafka: KafkaBroker, options: Options) -> None:
    """Prints the busiest thread's share of the CPU time of a worker whose core count is patched to 8.

    That share bounds the speedup on a machine that has so many cores.
    """
    base_command = [sys.executable, "-c", _RUN_WITH_EIGHT_CORES]
    plain = Workload(seed=options.seed).scale(options.scale)
    workloads = {"plain": plain, "tracker": replace(plain, has_tracker_fields=True).scale(0.5)}
    measurements = {}
    for name, workload in workloads.items():
        topics = load_kafka(kafka, f"threads-{name}", workload)
        runs = []
        for _ in range(options.run_count):
            with (
                tempfile.TemporaryDirectory() as state_directory,
                WorkerProcess(kafka, topics, state_directory, base_command=base_command) as worker,
            ):
                worker.wait_until_fetching()
                start_seconds_by_thread = worker.cpu_seconds_by_thread
                wait_until_scored(worker, workload)
                runs.append(worker.cpu_seconds_by_thread - start_seconds_by_thread)
        busiest_share = median(max(run.values()) / run.total() for run in runs)
        cpu_seconds = median(run.total() for run in runs)
        measurements[f"The busiest thread on the {name} log"] = f"{busiest_share:.0%} of {cpu_seconds:.1f} CPU seconds"
    print_measurements(measurements)


def measure_tenfold_workload(kafka: KafkaBroker, options: Options) -> None:
    """Drains ten times the plain log's messages and users, over 400,000 items."""
    workload = Workload(item_count=400_000, seed=options.seed).scale(10 * options.scale)
    topics = load_kafka(kafka, "tenfold", workload)
    runs = [drain_topics(kafka, topics, workload) for _ in range(options.run_count)]
    cost = compute_median_cost(run.cost for run in runs)
    print_results([Result("ten times the plain log", workload.message_count, cost)])
    print(
        f"longest interval between /metrics updates {max(run.max_update_interval_seconds for run in runs):.2f} s,",
        f"slowest scrape {max(run.max_scrape_seconds for run in runs):.2f} s",
    )
