"""Gigabytes of messages that take a few kilobytes on the broker, interleaved with valid messages."""

import re
import subprocess
import sys
from pathlib import Path

import orjson

from tests.kafka_broker import TIMEOUT_SECONDS
from tests.worker.harness import generate_events, select_interactions, select_lists

OVERSIZED_VALUE = b" " * 8 * 2**20
MEMORY_LIMIT_BYTES = 800 * 2**20


def send_interleaved(kafka, topic, valid_events, batch_bytes):
    """Sends OVERSIZED_VALUE before each of `valid_events`, in record batches of up to `batch_bytes`."""
    linger_ms = 60_000 if batch_bytes > len(OVERSIZED_VALUE) else 0
    batch_config = {"message_max_bytes": 10**9, "batch_size": batch_bytes, "linger_ms": linger_ms}
    values = [value for event in valid_events for value in (OVERSIZED_VALUE, orjson.dumps(event))]
    kafka.produce(topic, values, compression_type="zstd", queue_buffering_max_kbytes=2**21, **batch_config)


def read_peak_memory_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def test_run_and_check_reject_oversized_messages_within_a_memory_limit_and_read_the_rest(harness):
    events = generate_events(268)
    catalogue_topic = harness.new_topic("catalogue")
    dead_letter_topic = harness.new_topic("dead-letters")
    harness.create_topics(1, 1)
    send_interleaved(harness.kafka, harness.interactions_topic, select_interactions(events), 2**20)
    send_interleaved(harness.kafka, harness.recommendations_topic, select_lists(events), 10**9)
    send_interleaved(
        harness.kafka, catalogue_topic, [{"item_id": f"i{item}", "tags": ["a"]} for item in range(31)], 10**9
    )

    worker = harness.create_worker(catalogue_topic=catalogue_topic, dead_letter_topic=dead_letter_topic).start()

    def has_rejected_all():
        assert read_peak_memory_bytes(worker.process) < MEMORY_LIMIT_BYTES
        return worker.sum_series("rejected_total", reason="too_large") == len(events)

    worker.wait_until(has_rejected_all, "the rejections")
    harness.send_sentinels(events[-1]["timestamp"] + 10**6)
    worker.wait_for_value("lists_total", 67)
    assert (worker.sum_series("interactions_total"), worker.sum_series("list_catalogue_missing_share_sum")) == (201, 0)
    assert has_rejected_all()
    worker.stop()
    original_sizes = [
        dict(message.headers())["streamer.truncated_from"] for message in harness.kafka.read_messages(dead_letter_topic)
    ]
    assert original_sizes == [b"%d" % len(OVERSIZED_VALUE)] * len(events)

    topic_flags = [
        f"--interactions-topic={harness.interactions_topic}",
        f"--recommendations-topic={harness.recommendations_topic}",
    ]
    command = ["prlimit", f"--data={MEMORY_LIMIT_BYTES}", sys.executable, "-m", "streamer", "check"]
    command += [f"--brokers={harness.kafka.address}", *topic_flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    output = result.stdout + result.stderr
    assert result.returncode == 0 and "201 of the interactions are rejected as too_large" in output, output
