"""Parses and counts the messages with a Quix Streams application. See harness.py."""

import harness
from quixstreams import Application

app = Application(
    harness.BROKERS,
    auto_create_topics=False,
    auto_offset_reset="earliest",
    consumer_extra_config=harness.LIBRDKAFKA_CONFIG,
    consumer_group=harness.GROUP_ID,
    loglevel="ERROR",
)
for topic in harness.TOPICS:
    app.dataframe(app.topic(topic, value_deserializer="json")).update(lambda _: harness.count_messages(1))
app.run()
