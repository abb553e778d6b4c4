"""Parses and counts the messages with a bare aiokafka consumer on uvloop. See harness.py."""

import asyncio
import gc

import harness
import orjson
import uvloop
from aiokafka import AIOKafkaConsumer


async def consume_messages():
    consumer = AIOKafkaConsumer(*harness.TOPICS, bootstrap_servers=harness.BROKERS, auto_offset_reset="earliest")
    await consumer.start()
    gc.disable()
    while True:
        for records in (await consumer.getmany(timeout_ms=50)).values():
            for record in records:
                orjson.loads(record.value)
            harness.count_messages(len(records))


asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
asyncio.run(consume_messages())
