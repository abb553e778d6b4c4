"""Creates topics for simulated traffic. The worker itself never creates one."""

from collections.abc import Iterable

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from streamer.errors import ServiceError
from streamer.kafka.client import KafkaLoop

_BROKER_DEFAULT_REPLICATION_FACTOR = -1


async def create_missing_topics(kafka: KafkaLoop, topics: Iterable[str]) -> None:
    """Creates each missing topic with one partition. Ignores a topic that the broker refuses to create."""
    admin = AIOKafkaAdminClient(**kafka.client_options)
    try:
        await admin.start()
        missing_topics = set(topics) - set(await admin.list_topics())
        # Managed clusters accept only their default replication factor. Before Kafka 2.4, it must be explicit.
        for replication_factor in (_BROKER_DEFAULT_REPLICATION_FACTOR, 1):
            if missing_topics:
                response = await admin.create_topics(
                    [_build_topic_spec(name, replication_factor) for name in missing_topics]
                )
                missing_topics = {name for name, error_code, *_ in response.topic_errors if error_code}
    except errors.KafkaError as error:
        raise ServiceError(f"cannot create the topics: {error}") from None
    finally:
        await admin.close()


def _build_topic_spec(name: str, replication_factor: int) -> NewTopic:
    topic = NewTopic(name, num_partitions=1, replication_factor=1)
    topic.replication_factor = replication_factor  # The constructor rejects -1.
    return topic
