"""Writes simulated traffic to Kafka as it happens."""

from concurrent.futures import wait
from threading import Event

from streamer.errors import ServiceError
from streamer.kafka.client import KafkaLoop
from streamer.kafka.producer import KafkaSink
from streamer.kafka.protocol.outgoing import Message, MessageObjects
from streamer.settings.values import HOUR_MS
from streamer.simulator import Simulator, encode_messages
from streamer.wall_time import get_wall_time_ms

# A single key keeps a backlog in order, in one partition, and distinguishes simulated messages from real ones.
SIMULATOR_KEY = b"streamer-simulator"
_POLL_INTERVAL_SECONDS = 0.2


def produce_traffic(kafka: KafkaLoop, simulator: Simulator, stop: Event) -> None:
    """Writes events until `stop` is set: at full speed up to the wall time, and from then on in real time."""
    settings = kafka.settings
    with KafkaSink(kafka) as sink:
        while not stop.is_set():
            wall_time_ms = get_wall_time_ms()
            interactions, lists = simulator.advance(min(simulator.now_ms + HOUR_MS, wall_time_ms))
            for topics, events in (
                (settings.interactions_topic, interactions),
                (settings.recommendations_topic, lists),
            ):
                sink.send(
                    topics[0], MessageObjects([Message(SIMULATOR_KEY, value) for value in encode_messages(events)])
                )
            while wait(sink.pending_deliveries, _POLL_INTERVAL_SECONDS).not_done and not stop.is_set():
                kafka.raise_if_failed()
                if get_wall_time_ms() - wall_time_ms > settings.outage_timeout:
                    raise ServiceError(f"Kafka has accepted no message for outage_timeout{kafka.last_error_suffix}")
            kafka.raise_if_failed()
            if simulator.now_ms >= wall_time_ms:
                stop.wait(_POLL_INTERVAL_SECONDS)
