"""Tests the log of recent records, and the checkpoints that share its memory."""

import random
import tracemalloc

import numpy as np

from streamer.columnar.serialization import evaluate_tree
from streamer.engine.memory.chained_log import ChainedLog, make_record_dtype
from streamer.model.events import ERASURE
from tests.driver import MINUTE_MS, Driver, make_interaction, make_recommendation, round_trip_archive


def append_records(log, times):
    log.extend({"time": np.array(times), "key": np.ones((len(times), 2), np.int64)})


def test_an_unwritten_checkpoint_is_isolated_from_later_changes():
    rng = random.Random(0)
    log = ChainedLog(make_record_dtype(), 4096)
    expected_times = []
    pending_checkpoints = []
    for _ in range(3000):
        new_times = [rng.randrange(1, 1000) for _ in range(rng.randrange(1, 20))]
        append_records(log, new_times)
        evicted_count = rng.randrange(len(expected_times) // 4 + 1)
        log.evict_oldest(evicted_count)
        expected_times = (expected_times + new_times)[evicted_count:]
        if rng.random() < 0.1:
            log.unshare_records()
            log.records["time"][0] = expected_times[0] = 0
        if rng.random() < 0.2:
            pending_checkpoints.append((log.create_checkpoint(len(log)), expected_times.copy()))
        if pending_checkpoints and rng.random() < 0.3:
            checkpoint, checkpoint_times = pending_checkpoints.pop(0)
            assert evaluate_tree(checkpoint)["time"].tolist() == checkpoint_times
            del checkpoint  # A live reference would keep the records shared.
        assert log.records["time"].tolist() == expected_times


def test_neither_a_checkpoint_nor_a_change_after_its_release_copies_the_records():
    log = ChainedLog(make_record_dtype(), 4096)
    append_records(log, range(100_000))
    tracemalloc.start()
    checkpoint = log.create_checkpoint(len(log))
    del checkpoint
    log.unshare_records()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < log.records.nbytes / 100


def test_an_erasure_does_not_change_an_unwritten_checkpoint():
    driver = Driver()
    driver.send(make_recommendation("ann", "ab", 0), make_interaction("ann", "a", 1))
    driver.runner.advance_watermark(driver.buffer.earliest_timestamp + MINUTE_MS)
    written = round_trip_archive(driver.runner.create_checkpoint())
    unwritten = driver.runner.create_checkpoint()
    driver.send(make_interaction("ann", None, 2 * MINUTE_MS, kind=ERASURE))
    driver.runner.advance_watermark(driver.buffer.earliest_timestamp + MINUTE_MS)
    written_keys, unwritten_keys, erased_keys = (
        round_trip_archive(checkpoint).engine.stores.join.interactions["key"][0].tolist()
        for checkpoint in (written, unwritten, driver.runner.create_checkpoint())
    )
    assert written_keys == unwritten_keys != erased_keys
