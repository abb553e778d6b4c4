"""Broker 1 is also the controller. Brokers 2 and 3 hold the topics, and are killed in turn."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from streamer.kafka.protocol.internals import describe_topics
from streamer.settings.values import DAY_MS
from tests.kafka_broker import KafkaBroker, check_broker_prerequisites, wait_until
from tests.worker.harness import START_MS, KafkaTestHarness, generate_events

pytestmark = pytest.mark.kafka


@pytest.fixture
def brokers(tmp_path):
    if reason := check_broker_prerequisites():
        pytest.skip(reason)
    properties = {"offsets.topic.replication.factor": 3, "unclean.leader.election.enable": "true"}
    first = KafkaBroker(tmp_path / "1", properties)
    brokers = [
        first,
        *(KafkaBroker(tmp_path / str(node), properties | {"node.id": node}, seed_broker=first) for node in (2, 3)),
    ]
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            list(pool.map(stack.enter_context, brokers))
        yield brokers


def test_a_killed_leader_loses_nothing_and_an_unclean_election_is_a_gap(brokers, tmp_path):
    first, second, third = brokers

    def new_topic(name, partitions=1, config=None):
        first.create_topic(name, partitions, config, replicas=(2, 3))
        return name

    def wait_for_leader(node_id):
        """Waits until every running broker reports `node_id` as the leader of every partition."""

        def fetch_leaders():
            topic_names = ["interactions", "recommendations", "scores"]
            addresses = [broker.address for broker in brokers if broker.process.poll() is None]
            responses = [asyncio.run(describe_topics(address, {}, topic_names)) for address in addresses]
            return {topic.leaders for topics in responses for topic in topics.values()}

        wait_until(lambda: fetch_leaders() == {(node_id,)}, f"broker {node_id} to be the leader")

    with closing(KafkaTestHarness(first, new_topic, tmp_path)) as harness:
        events = generate_events(800)
        scores_topic = harness.create_topics(1, 1).new_topic("scores")
        wait_for_leader(2)
        harness.send_events(events[:400])
        running_worker = harness.create_worker("running", lateness="10m", scores_topic=scores_topic).start()
        restarted_worker = harness.create_worker("restarted", lateness="10m", group="restarted").start()
        for worker in (running_worker, restarted_worker):
            worker.wait_for_value("waiting_events", 400)
        second.kill()
        wait_for_leader(3)
        harness.send_events(events[400:])
        harness.drain_and_verify(events, running_worker, restarted_worker)
        wait_until(lambda: len({message.key() for message in first.read_messages(scores_topic)}) == 200, "every score")
        assert running_worker.sum_series("input_gaps_total") == restarted_worker.sum_series("input_gaps_total") == 0
        interaction_count = (
            running_worker.sum_series("interactions_total") + running_worker.sum_series("waiting_events") // 2
        )

        restarted_worker.stop()
        third.kill()
        second.start()  # It has only the first 400 events.
        wait_for_leader(2)
        running_worker.wait_for_value("input_gaps_total", 2)
        # These extend past the old end offset, so the stopped worker's read position is in range again.
        later_events = generate_events(800, START_MS + 11 * DAY_MS)
        harness.send_events(later_events)
        harness.send_sentinels(START_MS + 30 * DAY_MS)
        for worker in (running_worker, restarted_worker.start()):
            worker.wait_for_value("interactions_total", interaction_count + 600)
            assert worker.sum_series("input_gaps_total", stream="interactions") == 1
            assert worker.sum_series("input_gaps_total") == 2 and "resuming at offset 300 " in worker.log
