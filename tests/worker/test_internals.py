"""Fails if an upgrade of Faust or aiokafka changes the private behaviour that protocol/internals.py relies on."""

import asyncio

from streamer.engine.shards import ALL_SHARDS, SHARD_COUNT
from streamer.kafka.client import KafkaLoop
from streamer.kafka.group import GroupMember
from streamer.kafka.protocol import internals
from streamer.settings import Settings
from tests.kafka_broker import TIMEOUT_SECONDS, wait_until


def test_topics_are_described_with_their_ids(kafka, new_topic):
    first, second = new_topic("described", 3), new_topic("described")
    topics = asyncio.run(internals.describe_topics(kafka.address, {}, [first, second, "absent"]))
    assert [topics[name].partition_count for name in (first, second, "absent")] == [3, 1, 0]
    assert topics[first].topic_id and topics[first].topic_id != topics[second].topic_id


def test_static_member_joins_through_faust_and_leaves_the_group_on_exit(kafka, new_topic):
    topic = new_topic("assigned", 2)
    # The session timeout exceeds the wait below, so only a LeaveGroup request can empty the group.
    settings = Settings.parse(brokers=kafka.address, recommendations_topic=topic, group=topic, session_timeout="10m")

    def list_instance_ids():
        description = kafka.admin.describe_consumer_groups([topic])[topic].result(TIMEOUT_SECONDS)
        return [member.group_instance_id for member in description.members]

    with KafkaLoop(settings) as kafka_loop, GroupMember(kafka_loop, "test-instance", None, SHARD_COUNT) as group:
        assert (
            wait_until(lambda: kafka_loop.raise_if_failed() or group.assignment, "an assignment").local_shards
            == ALL_SHARDS
        )
        assert list_instance_ids() == ["test-instance"]
    wait_until(lambda: not list_instance_ids(), "the member to leave")


def test_connection_uses_the_raised_reader_limit(kafka):
    async def get_reader_limit():
        host, port = kafka.address.split(":")
        connection = await internals.create_conn(host, int(port))
        try:
            return connection._reader._limit
        finally:
            connection.close()

    assert asyncio.run(get_reader_limit()) == 2**26
