"""Parses and counts the messages with a Pathway table. See harness.py."""

import harness
import pathway


class Message(pathway.Schema):
    user_id: str
    timestamp: harness.TIMESTAMP_TYPE
    item_id: str = pathway.column_definition(default_value="")
    items: list[str] | None = pathway.column_definition(default_value=None)


def read_topic(topic):
    consumer_config = {
        "bootstrap.servers": harness.BROKERS,
        "group.id": harness.GROUP_ID + topic,
        "auto.offset.reset": "earliest",
    }
    return pathway.io.kafka.read(
        consumer_config | harness.LIBRDKAFKA_CONFIG, topic, schema=Message, format="json", autocommit_duration_ms=200
    )


def on_change(key, row, time, is_addition):
    if is_addition:
        harness.count_messages(row["total"] - harness.parsed_count)


pathway.set_license_key(None)  # Without a license key, Pathway sends no telemetry.
messages = pathway.Table.concat_reindex(*map(read_topic, harness.TOPICS))
pathway.io.subscribe(messages.reduce(total=pathway.reducers.count()), on_change)
pathway.run(monitoring_level=pathway.MonitoringLevel.NONE)
