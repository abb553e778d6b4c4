import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.request import urlopen

import pytest
from confluent_kafka import Producer

from streamer.demo.app import load_backdated_traffic, make_demo_incident
from streamer.demo.broker import run_embedded_broker
from streamer.demo.producer import get_wall_time_ms
from streamer.engine.engine import Engine
from streamer.engine.timeline import Timeline
from streamer.errors import StreamerError
from streamer.kafka.sampling import sample_latest_records
from streamer.model.events import Step
from streamer.runtime.runner import Runner
from streamer.settings import Settings
from streamer.settings.values import HOUR_MS, MINUTE_MS, SECOND_MS
from tests.kafka_broker import TIMEOUT_SECONDS, find_free_port, wait_until
from tests.tools import ROOT
from tests.web.fakes import CLOCK_MS
from tests.worker.process import parse_scrape

pytestmark = pytest.mark.slow


@contextmanager
def run_command(log, *arguments, **environment):
    """Yields a function that waits for a condition while the command runs. It must then stop cleanly."""
    with log.open("w") as output:
        command = [sys.executable, "-m", "streamer", *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT, env=os.environ | environment)

    def wait_while_running(condition, description):
        def is_met():
            assert process.poll() is None, log.read_text()
            return condition()

        return wait_until(is_met, lambda: f"{description}:\n{log.read_text()}", 240)

    try:
        yield wait_while_running
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) == 0, log.read_text()
        assert "Traceback" not in log.read_text()
    finally:
        process.kill()


def test_the_demo_has_gauges_takes_messages_and_leaves_nothing_behind(tmp_path):
    log, temporary, real_state = tmp_path / "log", tmp_path / "temporary", tmp_path / "real-state"
    temporary.mkdir()
    environment = {"STREAMER_STATE_DIR": str(real_state), "STREAMER_BROKERS": f"127.0.0.1:{find_free_port()}"}
    with run_command(log, "demo", "--listen=127.0.0.1:0", TMPDIR=str(temporary), **environment) as wait_while_running:
        url, broker = wait_while_running(
            lambda: re.search(r"Metrics +(\S+)\nBroker +(\S+)", log.read_text()), "addresses"
        ).groups()

        def scrape_total(name, **labels):
            with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                lines = re.findall(rf"^streamer_{name}\b.*\n", response.read().decode(), re.MULTILINE)
            return parse_scrape("".join(lines)).sum_series(name, **labels)

        wait_while_running(
            lambda: scrape_total("novelty", window="5m") and scrape_total("serendipity", window="1h"), "gauges"
        )
        backdated_list_count = scrape_total("lists_total")
        wait_while_running(lambda: scrape_total("lists_total") > backdated_list_count, "the live traffic")
        producer = Producer({"bootstrap.servers": broker})
        producer.produce("recommendations", json.dumps({"user_id": "me", "items": ["item-900"], "model": "mine"}))
        producer.flush(TIMEOUT_SECONDS)
        wait_while_running(lambda: scrape_total("novelty", model="mine"), "the user's own list")
        assert scrape_total("rejected_total") == 0
    assert "lateness = 2s" in log.read_text()
    assert "Ignored  brokers, state_dir" in log.read_text()
    assert not real_state.exists()
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize("offset_ms", [0, 29 * HOUR_MS + 59 * SECOND_MS, 63 * HOUR_MS + 30 * SECOND_MS])
def test_the_demos_incident_fires_within_a_minute_of_going_live_and_two_of_its_start(offset_ms):
    engine, live_start_ms = Engine(Settings()), CLOCK_MS + offset_ms
    with Runner(engine) as runner:
        simulator = load_backdated_traffic(runner, Timeline(runner.settings.windows), 1, live_start_ms)
    engine.apply_step(Step(*simulator.advance(live_start_ms + MINUTE_MS), live_start_ms + MINUTE_MS))
    firing = [
        verdict for verdict in engine.build_report().drift.verdicts if verdict.drift and verdict.labels["model"] != "*"
    ]
    assert {(verdict.labels["model"], verdict.drift) for verdict in firing} == {("explorer", -1)}
    assert (firing[0].metric, firing[0].severity) == ("novelty", "page")
    watermark_delay_ms = 5 * SECOND_MS
    assert firing[0].incidents[-1].start + watermark_delay_ms - make_demo_incident(live_start_ms).start < 2 * MINUTE_MS


def test_the_demos_past_follows_the_settings_about_event_types():
    settings = Settings.parse(ignore_events="view", outcomes={"taken": {"events": ["click"], "window": "1h"}})
    with Runner(Engine(settings)) as runner:
        load_backdated_traffic(runner, Timeline(settings.windows), 1, CLOCK_MS)
        report = runner.build_report()
    credited = sum(sums.outcomes for segment in report.segments for sums in segment.outcomes)
    assert report.interactions == report.feedback["total"] >= credited > 0.9 * report.interactions


def test_without_the_extra_the_demo_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    with pytest.raises(StreamerError, match="extra named demo"), run_embedded_broker([]):
        pass


def test_simulate_creates_topics_writes_its_backlog_once_and_goes_on_live(kafka, tmp_path):
    flags = [f"--brokers={kafka.address}", "--interactions-topic=shop-clicks", "--recommendations-topic=shop-lists"]
    settings, log = Settings.parse(brokers=kafka.address), tmp_path / "log"

    def read_timestamps():
        (records,) = sample_latest_records(settings, ["shop-lists"], 100_000).values()
        return [json.loads(record.value)["timestamp"] for record in records]

    for _ in range(2):
        with run_command(log, "simulate", *flags, "--backlog=5m", "--lists-per-minute=600") as wait_while_running:
            wait_while_running(lambda: "writing" in log.read_text(), "its start")
            started = get_wall_time_ms()
            wait_while_running(lambda started=started: max(read_timestamps(), default=0) > started, "live lists")
    assert "leaving out the backlog" in log.read_text()
    assert (timestamps := read_timestamps()) == sorted(timestamps)
    assert timestamps[-1] - timestamps[0] > 4 * MINUTE_MS


def test_simulate_keeps_out_of_real_traffic(kafka, new_topic):
    topics = [new_topic(name) for name in ("interactions", "recommendations")]
    kafka.produce(topics[1], [b'{"items": ["real"]}'])
    flags = [f"--brokers={kafka.address}", f"--interactions-topic={topics[0]}", f"--recommendations-topic={topics[1]}"]
    command = [sys.executable, "-m", "streamer", "simulate", *flags]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 1
    assert f"{topics[1]} holds messages that are not simulated" in result.stderr
    assert sum(map(len, sample_latest_records(Settings.parse(brokers=kafka.address), topics, 10).values())) == 1
