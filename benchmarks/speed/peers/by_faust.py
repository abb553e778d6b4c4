"""Parses and counts the messages with a Faust agent. See harness.py."""

import asyncio

import faust
import harness
import orjson


async def consume_messages():
    app = faust.App(
        harness.GROUP_ID,
        broker=f"kafka://{harness.BROKERS}",
        broker_max_poll_records=10_000,
        stream_buffer_maxsize=65_536,
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_enabled=False,
    )

    @app.agent(app.topic(*harness.TOPICS, value_serializer="raw"))
    async def parse_messages(values):
        async for value in values:
            orjson.loads(value)
            harness.count_messages(1)

    await app.start()
    await asyncio.Future()


asyncio.run(consume_messages())
