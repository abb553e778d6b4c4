"""`streamer simulate`: simulated traffic for any broker."""

import logging
import signal
from threading import Event

from streamer.demo.producer import SIMULATOR_KEY, produce_traffic
from streamer.errors import SettingsError
from streamer.kafka.admin import create_missing_topics
from streamer.kafka.client import KafkaLoop
from streamer.kafka.sampling import sample_latest_records
from streamer.settings import Settings
from streamer.simulator import BestsellerFallback, Simulator, TrafficProfile
from streamer.wall_time import get_wall_time_ms

log = logging.getLogger(__name__)
FAILING_MODEL = "explorer"
_SAMPLE_SIZE = 200


def make_incidents(incident: tuple[int, int] | None, start_ms: int) -> list[BestsellerFallback]:
    """`incident` is the delay after `start_ms` and the duration, both in milliseconds, or None for no incident."""
    if incident is None:
        return []
    delay_ms, duration_ms = incident
    return [BestsellerFallback(start_ms + delay_ms, end=start_ms + delay_ms + duration_ms, model=FAILING_MODEL)]


def simulate(
    settings: Settings,
    seed: int,
    shape: TrafficProfile,
    backlog_ms: int,
    incident: tuple[int, int] | None,
    may_mix: bool,
) -> None:
    """Runs until SIGTERM or SIGINT."""
    topics = {settings.interactions_topic[0]: "interactions_topic"}
    topics[settings.recommendations_topic[0]] = "recommendations_topic"
    with KafkaLoop(settings) as kafka:
        kafka.wait_for_topics({})  # Raises with the cause if no broker responds.
        kafka.submit(create_missing_topics(kafka, topics)).result()
        latest_records = sample_latest_records(settings, topics, _SAMPLE_SIZE)
        for topic in topics:
            keys = {record.key for (name, _), records in latest_records.items() if name == topic for record in records}
            if keys and SIMULATOR_KEY not in keys and not may_mix:
                raise SettingsError(
                    f"the topic {topic} holds messages that are not simulated. Change {topics[topic]}, or give --mix."
                )
        if backlog_ms and any(latest_records.values()):
            log.info(
                "leaving out the backlog, whose events would be late behind the messages that the topics already hold"
            )
            backlog_ms = 0

        start_ms = get_wall_time_ms()
        simulator = Simulator(seed, start_ms - backlog_ms, shape, make_incidents(incident, start_ms))
        stop = Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: stop.set())
        log.info("writing about %g lists a minute to %s", shape.lists_per_minute, " and ".join(topics))
        produce_traffic(kafka, simulator, stop)
