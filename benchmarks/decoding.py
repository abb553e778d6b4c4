"""Measures the messages decoded per CPU second, for each format and two batch sizes.

    python -m benchmarks.decoding [FORMAT...]

Each format encodes the same events, four interactions per list of 10 items, with the fields that its producers write.
"""

import json
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import orjson
from confluent_kafka.schema_registry import SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from benchmarks.markdown import print_row
from benchmarks.speed.workloads import START_MS, STREAMS, Message, Workload
from streamer.formats.decoding.decoder import Decoder
from streamer.kafka.protocol.records import MIN_BUFFERED_RECORDS
from streamer.runtime.warmup import tune_interpreter
from streamer.settings import Settings
from tests.formats.messages import pack_records
from tests.formats.registry_server import FakeSchemaRegistry

MESSAGE_COUNT = 50_000
NOW_MS = START_MS + 10**9  # later than every event
BATCH_SIZES = (10_000, 10)
MAX_BATCH_COUNT = 200
RUN_COUNT = 5


def _format_iso_timestamp(event):
    timestamp = datetime.fromtimestamp(event["timestamp"] / 1000, UTC)
    return timestamp.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _make_item_objects(event, key):
    return [{key: item} for item in event["items"]]


def _to_custom_layout(event):
    common_fields = {"who": {"id": event["user_id"]}, "at": event["timestamp"]}
    if "items" in event:
        return {**common_fields, "recs": event["items"], "rid": event["request_id"], "algo": event["model"]}
    return {**common_fields, "sku": event["item_id"], "type": "click"}


def _to_metarank(event):
    common_fields = {"user": event["user_id"], "timestamp": str(event["timestamp"])}
    if "items" in event:
        return {
            "event": "ranking",
            "id": event["request_id"],
            "items": _make_item_objects(event, "id"),
            **common_fields,
        }
    return {"event": "interaction", "type": "click", "item": event["item_id"], **common_fields}


def _to_segment(event):
    common_fields = {"userId": event["user_id"], "timestamp": _format_iso_timestamp(event)}
    if "items" in event:
        properties = {"list_id": event["model"], "products": _make_item_objects(event, "product_id")}
        return {"event": "Product List Viewed", "properties": properties, **common_fields}
    return {"event": "Product Clicked", "properties": {"product_id": event["item_id"]}, **common_fields}


def _to_personalize(event):
    if "items" in event:
        list_fields = {"itemList": _make_item_objects(event, "itemId"), "recommendationId": event["request_id"]}
        return {"userId": event["user_id"], "timestamp": event["timestamp"], **list_fields}
    fields = {"eventType": "click", "itemId": event["item_id"]}
    return {"userId": event["user_id"], "eventList": [{"sentAt": event["timestamp"] // 1000, **fields}]}


def _to_google_retail(event):
    common_fields = {"visitorId": event["user_id"], "eventTime": _format_iso_timestamp(event)}
    if "items" in event:
        return {"results": _make_item_objects(event, "id"), "attributionToken": event["request_id"], **common_fields}
    return {"eventType": "detail-page-view", "productDetails": [{"product": {"id": event["item_id"]}}], **common_fields}


def _to_ubi(event):
    common_fields = {"client_id": event["user_id"], "timestamp": _format_iso_timestamp(event)}
    if "items" in event:
        return {"query_id": event["request_id"], "query_response_hit_ids": event["items"], **common_fields}
    return {"action_name": "click", "event_attributes": {"object": {"object_id": event["item_id"]}}, **common_fields}


def _to_gorse(event):
    if "items" in event:
        return event
    return [
        {
            "FeedbackType": "click",
            "UserId": event["user_id"],
            "ItemId": event["item_id"],
            "Timestamp": _format_iso_timestamp(event),
        }
    ]


def _to_integer_ids(event):
    ids = {name: int(event[name][1:]) for name in ("user_id", "item_id") if name in event}
    return event | ids | ({"items": [int(item[1:]) for item in event["items"]]} if "items" in event else {})


CUSTOM_FIELD_MAPPING = "user_id=who.id,timestamp=at,items=recs,request_id=rid,model=algo,item_id=sku,event=type"
# Name: the function that converts a native event, and the settings that decode the result.
JSON_FORMATS: dict[str, tuple[Callable[[Message], Any], dict[str, Any]]] = {
    "native": (dict, {}),
    "integer-ids": (_to_integer_ids, {}),
    "iso-times": (lambda event: event | {"timestamp": _format_iso_timestamp(event)}, {}),
    "trackers": (dict, {}),
    "own-mapping": (_to_custom_layout, {"fields": CUSTOM_FIELD_MAPPING}),
    "metarank": (_to_metarank, {"format": "metarank"}),
    "segment": (_to_segment, {"format": "segment"}),
    "personalize": (_to_personalize, {"format": "personalize"}),
    "google-retail": (_to_google_retail, {"format": "google-retail"}),
    "ubi": (_to_ubi, {"format": "ubi"}),
    "gorse": (_to_gorse, {"format": "gorse"}),
}


def _make_avro_serializer(client, example_event, config):
    avro_types = {
        str: "string",
        int: {"type": "long", "logicalType": "timestamp-millis"},
        list: {"type": "array", "items": "string"},
    }
    fields = [{"name": name, "type": avro_types[type(value)]} for name, value in example_event.items()]
    return AvroSerializer(client, json.dumps({"type": "record", "name": "Event", "fields": fields}), conf=config)


def _make_protobuf_serializer(client, example_event, config):
    file = descriptor_pb2.FileDescriptorProto(name="event.proto", syntax="proto3")
    fields = file.message_type.add(name="Event").field
    for field_number, (name, value) in enumerate(example_event.items(), 1):
        label = "LABEL_REPEATED" if isinstance(value, list) else "LABEL_OPTIONAL"
        field_type = "TYPE_INT64" if isinstance(value, int) else "TYPE_STRING"
        fields.add(name=name, number=field_number, type=field_type, label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    message_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("Event"))
    serialize = ProtobufSerializer(message_class, client, config)
    return lambda event, context: serialize(message_class(**event), context)


def _make_json_schema_serializer(client, example_event, config):
    return JSONSerializer('{"title": "Event"}', client, conf=config | {"validate": False})


# Name: the function that returns a Confluent serializer for events that have the fields of `example_event`.
REGISTRY_FORMATS = {
    "avro": _make_avro_serializer,
    "protobuf": _make_protobuf_serializer,
    "json-schema": _make_json_schema_serializer,
}


def _encode_events(format_name: str, stream: str, events: list[Message], registry: FakeSchemaRegistry) -> list[bytes]:
    if format_name in JSON_FORMATS:
        convert_event, _ = JSON_FORMATS[format_name]
        return [orjson.dumps(convert_event(event)) for event in events]
    config = {"subject.name.strategy": topic_subject_name_strategy}
    serialize = REGISTRY_FORMATS[format_name](SchemaRegistryClient({"url": registry.url}), events[0], config)
    context = SerializationContext(f"{format_name}-{stream}", MessageField.VALUE)
    return [serialize(event, context) for event in events]


def _make_decoder(format_name: str, registry: FakeSchemaRegistry) -> Decoder:
    settings = JSON_FORMATS[format_name][1] if format_name in JSON_FORMATS else {"schema_registry": registry.url}
    return Decoder(Settings.parse(**settings))


def _measure_decoding(decoder: Decoder, stream: str, values: list[bytes], batch_size: int) -> float:
    """Returns the CPU seconds per message, as the minimum of RUN_COUNT runs."""
    start_indices = range(0, len(values), batch_size)[:MAX_BATCH_COUNT]
    batches = [pack_records(values[start_index : start_index + batch_size]) for start_index in start_indices]
    if batch_size < MIN_BUFFERED_RECORDS:  # As in a worker, a small batch is a list of objects and not one buffer.
        batches = list(map(list, batches))
    message_count = sum(map(len, batches))
    streams = frozenset([stream])
    durations = []
    for _ in range(RUN_COUNT):
        batch_copies = [batch[:] for batch in batches]  # A record buffer caches the result of its scan.
        start_cpu_seconds = time.process_time()
        results = [decoder.decode(batch, streams, NOW_MS) for batch in batch_copies]
        durations.append(time.process_time() - start_cpu_seconds)
    assert sum(len(result.interactions) + len(result.lists) for result in results) == message_count
    return min(durations) / message_count


def _generate_events(has_tracker_fields: bool) -> dict[str, list[Message]]:
    """Returns the events by stream. MESSAGE_COUNT is small enough for one chunk per stream."""
    workload = Workload(MESSAGE_COUNT, has_tracker_fields=has_tracker_fields)
    return {chunk.stream: chunk.messages for chunk in workload.generate_chunks()}


def main(format_names: list[str]) -> None:
    plain_events = _generate_events(has_tracker_fields=False)
    tracker_events = _generate_events(has_tracker_fields=True)
    print_row("Format", *(f"Batches of {batch_size:,}" for batch_size in BATCH_SIZES))
    print("|---|" + "--:|" * len(BATCH_SIZES))
    with FakeSchemaRegistry() as registry:
        for format_name in format_names or [*JSON_FORMATS, *REGISTRY_FORMATS]:
            events = tracker_events if format_name == "trackers" else plain_events
            decoder = _make_decoder(format_name, registry)
            values = {stream: _encode_events(format_name, stream, events[stream], registry) for stream in STREAMS}
            tune_interpreter()
            rates = []
            for batch_size in BATCH_SIZES:
                cpu_seconds = sum(
                    _measure_decoding(decoder, stream, values[stream], batch_size) * len(values[stream])
                    for stream in STREAMS
                )
                rates.append(f"{round(MESSAGE_COUNT / cpu_seconds, -3):,.0f}")
            print_row(format_name, *rates)


if __name__ == "__main__":
    main(sys.argv[1:])
