"""Measures a worker at startup, under a constant message rate, and when idle."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks.speed.drain import wait_until_scored
from benchmarks.speed.options import Options
from benchmarks.speed.processes import STREAMER_COMMAND, WorkerProcess, run_command, sum_series
from benchmarks.speed.results import print_measurements
from benchmarks.speed.workloads import (
    HOUR_MS,
    MESSAGES_PER_LIST,
    SENTINELS_PER_PARTITION,
    STREAMS,
    Topics,
    Workload,
    create_producer,
    create_topics,
    load_kafka,
    produce_chunk,
)
from tests.kafka_broker import KafkaBroker

_MESSAGES_PER_SECOND = 20_000
_SENDS_PER_SECOND = 20
_ALLOWED_LATENESS_SECONDS = 30  # the worker's default: the watermark lags the newest message by this much
_MARGIN_SECONDS = 2
_STEADY_SECONDS = 130  # long enough for two snapshots
_IDLE_TIMEOUT_SECONDS = 65  # After this long without messages, the worker treats both streams as idle.
_IDLE_SECONDS = 30
_REQUEST_COUNT = 9


def _produce_at_constant_rate(kafka: KafkaBroker, topics: Topics, workload: Workload, start_time: float) -> None:
    """Sends each chunk when the wall clock reaches its last timestamp. `start_time` is in epoch seconds."""
    producer = create_producer(kafka, linger_ms=5)
    chunk_size = _MESSAGES_PER_SECOND // _SENDS_PER_SECOND
    for chunk_index, chunk in enumerate(workload.generate_chunks(round(start_time * 1000), chunk_size)):
        send_time = start_time + (chunk_index // len(STREAMS) + 1) / _SENDS_PER_SECOND
        time.sleep(max(send_time - time.time(), 0))
        produce_chunk(producer, topics, chunk, workload.partition_count)
    producer.flush()


def _measure_cpu_utilization[T](worker: WorkerProcess, function: Callable[[], T]) -> tuple[float, T]:
    """Returns the fraction of a core that `worker` uses while `function` runs, and the function's result."""
    start_time = time.perf_counter()
    start_cpu_seconds = worker.cpu_seconds
    result = function()
    return (worker.cpu_seconds - start_cpu_seconds) / (time.perf_counter() - start_time), result


def _sample_latencies(worker: WorkerProcess, start_time: float, backlog_list_count: int) -> list[tuple[float, float]]:
    """Scrapes at random intervals of up to a second, and returns two durations in seconds for each scrape.

    They are the scrape's latency, and the time since the watermark was due to pass the first list that it lacks.
    """
    rng = np.random.default_rng(0)
    samples = []
    while time.time() < start_time + _ALLOWED_LATENESS_SECONDS + _STEADY_SECONDS:
        time.sleep(rng.random())
        request_time = time.time()
        scored_count = sum_series(worker.fetch("/metrics"), "lists_total") - backlog_list_count
        response_time = time.time()
        due_time = start_time + scored_count * MESSAGES_PER_LIST / _MESSAGES_PER_SECOND + _ALLOWED_LATENESS_SECONDS
        samples.append((response_time - request_time, response_time - due_time))
    return samples


def measure_steady_state(kafka: KafkaBroker, options: Options) -> None:
    """Measures CPU use and latency at a constant message rate, after the worker has drained the plain log."""
    backlog = Workload(seed=options.seed).scale(options.scale)
    backlog_start_ms = round(time.time() * 1000) - backlog.duration_ms - 2 * HOUR_MS
    backlog_list_count = backlog.list_count + SENTINELS_PER_PARTITION * backlog.partition_count
    live_seconds = _ALLOWED_LATENESS_SECONDS + _STEADY_SECONDS + _MARGIN_SECONDS
    live_workload = replace(backlog, message_count=_MESSAGES_PER_SECOND * live_seconds, duration_ms=1000 * live_seconds)
    topics = load_kafka(kafka, "steady", backlog, backlog_start_ms)
    with (
        tempfile.TemporaryDirectory() as state_directory,
        WorkerProcess(kafka, topics, state_directory) as worker,
        ThreadPoolExecutor() as executor,
    ):
        worker.wait_until_ready()
        wait_until_scored(worker, backlog)
        start_time = time.time() + 1
        producer_future = executor.submit(_produce_at_constant_rate, kafka, topics, live_workload, start_time)
        time.sleep(_ALLOWED_LATENESS_SECONDS + _MARGIN_SECONDS)
        steady_utilization, latencies = _measure_cpu_utilization(
            worker, lambda: _sample_latencies(worker, start_time, backlog_list_count)
        )
        producer_future.result()
        time.sleep(_IDLE_TIMEOUT_SECONDS)
        idle_utilization, _ = _measure_cpu_utilization(worker, lambda: time.sleep(_IDLE_SECONDS))
    scrape_seconds, delay_seconds = np.percentile(latencies, 99, axis=0)
    print_measurements(
        {
            f"CPU at {_MESSAGES_PER_SECOND:,} messages/s, snapshots included": f"{steady_utilization:.0%} of a core",
            "from the watermark passing a list to /metrics, 99th percentile": f"{delay_seconds:.2f} s",
            "scrape latency, 99th percentile": f"{scrape_seconds * 1000:.0f} ms",
            "CPU when idle": f"{idle_utilization:.1%} of a core",
        }
    )


def _measure_request(worker: WorkerProcess, path: str) -> float:
    """Returns the latency of GET `path` in seconds."""
    start_time = time.perf_counter()
    if worker.fetch(path) is None:
        raise RuntimeError(f"GET {path} failed")
    return time.perf_counter() - start_time


def _measure_stateless_start(kafka: KafkaBroker, topics: Topics, use_jit_cache: bool) -> float:
    """Returns the seconds until a worker with no saved state is ready."""
    with tempfile.TemporaryDirectory() as directory:
        environment = {} if use_jit_cache else {"NUMBA_CACHE_DIR": directory}
        with WorkerProcess(kafka, topics, f"{directory}/state", extra_environment=environment) as worker:
            return worker.wait_until_ready()


def _measure_restart(kafka: KafkaBroker, topics: Topics, state_directory: str) -> float:
    """Returns the seconds until a worker that restores `state_directory` is ready."""
    with WorkerProcess(kafka, topics, state_directory) as worker:
        return worker.wait_until_ready()


def measure_startup(kafka: KafkaBroker, options: Options) -> None:
    """Measures the time to readiness, and the latency of HTTP requests at 200 segments."""
    runs = range(options.run_count)
    empty_topics = create_topics(kafka, "empty", Workload.partition_count)
    durations = {
        "`--help`": [run_command(*STREAMER_COMMAND, "--help")[0].wall_seconds for _ in runs],
        "ready, the first time": [_measure_stateless_start(kafka, empty_topics, use_jit_cache=False) for _ in runs],
        "ready, once compiled": [_measure_stateless_start(kafka, empty_topics, use_jit_cache=True) for _ in runs],
    }
    # 6.25 million messages hold 5 million interactions.
    workload = Workload(message_count=6_250_000, segment_count=200, seed=options.seed).scale(options.scale)
    interaction_count = workload.message_count - workload.list_count
    topics = load_kafka(kafka, "restored", workload)
    with tempfile.TemporaryDirectory() as state_directory:
        with WorkerProcess(kafka, topics, state_directory) as worker:
            worker.wait_until_ready()
            wait_until_scored(worker, workload)
            for path in ("/metrics", "/api/status"):
                durations[f"{path} at 200 segments"] = [_measure_request(worker, path) for _ in range(_REQUEST_COUNT)]
        durations[f"ready, restoring {interaction_count:,} interactions"] = [
            _measure_restart(kafka, topics, state_directory) for _ in runs
        ]
    print_measurements({name: f"{median(seconds):.3g} s" for name, seconds in durations.items()})
