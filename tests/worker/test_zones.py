"""A worker that reads lists whose timestamps are in local time and have no zone."""

import re

from streamer.settings.values import HOUR_MS, SECOND_MS
from tests.formats.skewed_traffic import Traffic
from tests.offline.commands import run_cli
from tests.worker.harness import START_MS


def test_the_worker_reports_the_zone_offset_and_scores_correctly_once_input_timezone_is_set(harness):
    harness.create_topics()
    traffic_options = {
        "list_count": 1500,
        "start": START_MS,
        "has_request_ids": False,
        "click_delay_ms": (0, 5 * SECOND_MS),
    }
    clicks, lists = Traffic(**traffic_options, offset_ms=-5 * HOUR_MS).build_messages()
    harness.send_events(clicks + lists)
    worker = harness.create_worker().start()
    worker.wait_for_value(
        "zone_offset_seconds", -5 * HOUR_MS / SECOND_MS, stream="recommendations", utc_offset="UTC-05:00"
    )
    topic_flags = [
        "--interactions-topic",
        harness.interactions_topic,
        "--recommendations-topic",
        harness.recommendations_topic,
    ]
    outputs = [worker.log, worker.send_request("/api/status")[1]]
    outputs.append(run_cli("check", "--brokers", harness.kafka.address, *topic_flags))
    for output in outputs:
        [zone] = re.findall(r"5 h behind .* UTC-05:00: give .*? --input-timezone ([\w/]+)", output)
    assert (worker.sum_series("healthy"), worker.send_request("/healthz")[0]) == (0, 200)

    worker.stop()
    assert worker.start().wait_until_ready().sum_series("healthy") == 0
    worker.stop()
    assert worker.start(input_timezone=zone).wait_until_ready().sum_series("healthy") == 1
    worker.stop()

    worker.start(state_dir=harness.directory / "empty")
    clicks, lists = Traffic(**traffic_options, local_streams=()).build_messages()
    harness.drain_and_verify(clicks + lists, worker)
    assert (worker.sum_series("healthy"), worker.sum_series("zone_offset_seconds")) == (1, None)
    assert "--input-timezone" not in worker.log
