"""Parses and counts the messages with a Bytewax dataflow. See harness.py."""

import gc

import harness
import orjson
from bytewax import operators
from bytewax.connectors.kafka import KafkaSource
from bytewax.dataflow import Dataflow
from bytewax.testing import run_main


def parse_messages(messages):
    for message in messages:
        orjson.loads(message.value)
    harness.count_messages(len(messages))
    return []


flow = Dataflow("parse")
source = KafkaSource([harness.BROKERS], harness.TOPICS, add_config=harness.LIBRDKAFKA_CONFIG, batch_size=1000)
parsed = operators.flat_map_batch("parse", operators.input("kafka", flow, source), parse_messages)
operators.inspect("sink", parsed)  # A dataflow needs an output, even if it receives nothing.
gc.disable()
run_main(flow)
