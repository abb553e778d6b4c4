"""Measures the cost of late lists. Only `run` and the Evaluator can get them: `replay` and `score` sort their input."""

import tempfile
import time
import warnings
from dataclasses import replace

import numpy as np

import streamer
from benchmarks.speed.drain import wait_until_scored
from benchmarks.speed.processes import WorkerProcess, sum_series
from benchmarks.speed.workloads import (
    MINUTE_MS,
    START_MS,
    Chunk,
    Workload,
    create_producer,
    create_topics,
    make_sentinel_chunks,
    produce_chunk,
)
from tests.kafka_broker import KafkaBroker

_LOG_DURATION_MS = 50 * MINUTE_MS  # A list that is over an hour late would be dropped.
_END_MS = START_MS + _LOG_DURATION_MS + MINUTE_MS
_LATE_LIST_STRIDE = 10  # Every tenth list is late.


def _split_late_lists(workload: Workload, has_late_lists: bool) -> tuple[list[Chunk], list[Chunk]]:
    """Returns the chunks to send on time, and those to send after the watermark has passed the end of the log."""
    on_time_chunks = []
    late_chunks = []
    late_rows = slice(None, None, _LATE_LIST_STRIDE)
    for stream, partition_keys, messages in replace(workload, duration_ms=_LOG_DURATION_MS).generate_chunks():
        if has_late_lists and stream == "recommendations":
            late_chunks.append(Chunk(stream, partition_keys[late_rows], messages[late_rows]))
            del messages[late_rows]
            partition_keys = np.delete(partition_keys, late_rows)
        on_time_chunks.append(Chunk(stream, partition_keys, messages))
    return on_time_chunks, late_chunks


def _count_messages(chunks: list[Chunk]) -> int:
    return sum(len(chunk.messages) for chunk in chunks)


def measure_worker(kafka: KafkaBroker, workload: Workload, has_late_lists: bool) -> float:
    """Returns the CPU seconds that `streamer run` takes to score `workload`."""
    on_time_chunks, late_chunks = _split_late_lists(workload, has_late_lists)
    topics = create_topics(kafka, f"late-{time.time_ns()}", workload.partition_count)
    producer = create_producer(kafka)

    def send_chunks(chunks: list[Chunk]) -> None:
        for chunk in chunks:
            produce_chunk(producer, topics, chunk, workload.partition_count)
        producer.flush()

    send_chunks(on_time_chunks + make_sentinel_chunks(_END_MS, workload.partition_count))
    with tempfile.TemporaryDirectory() as state_directory, WorkerProcess(kafka, topics, state_directory) as worker:
        worker.wait_until_fetching()
        start_cpu_seconds = worker.cpu_seconds
        wait_until_scored(worker, replace(workload, message_count=_count_messages(on_time_chunks)))
        send_chunks(late_chunks)
        wait_until_scored(worker, workload)
        cpu_seconds = worker.cpu_seconds - start_cpu_seconds
        late_count = sum_series(worker.fetch("/metrics"), "late_total")
    expected_late_count = _count_messages(late_chunks)
    if late_count != expected_late_count:
        raise RuntimeError(f"streamer_late_total is {late_count:,.0f}, expected {expected_late_count:,}")
    return cpu_seconds


def measure_evaluator(workload: Workload, has_late_lists: bool) -> float:
    """Returns the CPU seconds that an Evaluator takes to score `workload`."""
    phases = _split_late_lists(workload, has_late_lists)
    evaluator = streamer.Evaluator()
    start_cpu_seconds = time.process_time()
    for chunks in phases:
        for chunk in chunks:
            with warnings.catch_warnings(action="ignore", category=streamer.InputWarning):
                getattr(evaluator, f"add_{chunk.stream}")(chunk.messages)
        evaluator.advance(_END_MS)
    evaluator.finish()
    return time.process_time() - start_cpu_seconds
