"""librdkafka's embedded broker: the Kafka protocol on loopback, with no Java. It keeps a few MB per partition."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from streamer.errors import SettingsError

_METADATA_TIMEOUT_SECONDS = 30


@contextmanager
def run_embedded_broker(topics: Iterable[str]) -> Iterator[str]:
    """Starts the broker with `topics`, and yields its address."""
    try:
        from confluent_kafka import Producer
    except ImportError:
        raise SettingsError(
            "the demo's broker is in the extra named demo: pip install 'confluent-kafka>=2.12.2', or run make demo"
        ) from None
    # The broker lives as long as this client, which writes nothing itself.
    client = Producer({"test.mock.num.brokers": 1, "log_level": 3})
    for topic in topics:
        client.list_topics(topic, timeout=_METADATA_TIMEOUT_SECONDS)  # The request creates the topic.
    (broker,) = client.list_topics(timeout=_METADATA_TIMEOUT_SECONDS).brokers.values()
    yield f"{broker.host}:{broker.port}"
