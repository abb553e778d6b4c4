"""The broker that all tests share. conftest.py loads this as a plugin."""

import itertools

import pytest

from tests.kafka_broker import KafkaBroker, check_broker_prerequisites

_topic_numbers = itertools.count()


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """One broker serves the whole run, so a test that stops it must start it again."""
    if reason := check_broker_prerequisites():
        pytest.skip(reason)
    with KafkaBroker(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


@pytest.fixture
def new_topic(kafka):
    """`new_topic("interactions", partitions=3)` creates a topic with a unique name and returns its name."""

    def create_topic(prefix, partitions=1, config=None):
        name = f"{prefix}-{next(_topic_numbers)}"
        kafka.create_topic(name, partitions, config)
        return name

    return create_topic
