"""Decoding with a Schema Registry. Most messages are produced by confluent-kafka's serializers."""

import io
import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from http.client import HTTPSConnection
from unittest.mock import MagicMock

import fastavro
import pytest
from confluent_kafka import schema_registry
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from streamer.formats.decoding.decoder import Decoder
from streamer.formats.errors import RetriableDecodeError
from streamer.formats.registry import schemas
from streamer.offline.check.sample import sample_records
from streamer.settings import Settings
from streamer.settings.values import DAY_MS
from streamer.worker import app
from tests.certificates import enable_strict_verification, write_certificates
from tests.formats.messages import (
    BOTH_STREAMS,
    INTERACTION_STREAM,
    LIST_STREAM,
    NOW_MS,
    START_MS,
    FakeRecord,
    decode_as_records,
    get_interaction_tuples,
    get_list_tuples,
    get_rejection_reasons,
    make_click,
)
from tests.formats.registry_server import FakeSchemaRegistry
from tests.kafka_broker import find_free_port, wait_until

LARGE_ID = 1234567890123456789
AVRO_CLICK = {
    "type": "record",
    "name": "Click",
    "fields": [
        {"name": "user_id", "type": ["null", "string"]},
        {"name": "item_id", "type": "long"},
        {"name": "timestamp", "type": {"type": "long", "logicalType": "timestamp-micros"}},
    ],
}
PROTO_FILES = [
    """name: "item.proto" package: "shop" syntax: "proto3"
    message_type { name: "Item" field { name: "id" number: 1 type: TYPE_INT64 } }""",
    """name: "events.proto" package: "shop" syntax: "proto3"
    dependency: "item.proto" dependency: "google/protobuf/timestamp.proto"
    enum_type { name: "Event" value { name: "click" number: 0 } value { name: "impression" number: 1 } }
    message_type { name: "Click"
      field { name: "user_id" number: 1 type: TYPE_STRING }
      field { name: "item_id" number: 2 type: TYPE_INT64 }
      field { name: "timestamp" number: 3 type: TYPE_INT64 }
      field { name: "event" number: 4 type: TYPE_ENUM type_name: ".shop.Event" } }
    message_type { name: "Outer" nested_type { name: "Served"
      nested_type { name: "TagsEntry" options { map_entry: true }
        field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type: TYPE_STRING } }
      field { name: "user_id" number: 1 type: TYPE_STRING }
      field { name: "items" number: 2 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".shop.Item" }
      field { name: "timestamp" number: 3 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
      field { name: "scores" number: 4 label: LABEL_REPEATED type: TYPE_DOUBLE }
      field { name: "tags" number: 5 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "TagsEntry" } } }""",
]


@pytest.fixture(scope="module")
def get_message_class():
    """A function that returns the class of a message type in PROTO_FILES."""
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(descriptor_pool.Default().FindFileByName("google/protobuf/timestamp.proto").serialized_pb)
    for text in PROTO_FILES:
        pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    return lambda name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"shop.{name}"))


def _prefix_with_guid(payload, context, schema_id):
    return schema_id.guid_to_bytes() + payload


FRAMINGS = {
    "id": schema_registry.prefix_schema_id_serializer,
    "guid": _prefix_with_guid,
    "header": schema_registry.header_schema_id_serializer,
}


def _make_serializer_config(framing="id"):
    return {
        "schema.id.serializer": FRAMINGS[framing],
        "subject.name.strategy": schema_registry.topic_subject_name_strategy,
    }


def _serialize_record(serializer, message, **attributes):
    context = SerializationContext("topic", MessageField.VALUE, [])
    return FakeRecord(serializer(message, context), headers=tuple(context.headers), **attributes)


def _make_avro_click(registry, framing="id"):
    serializer = AvroSerializer(registry.client, json.dumps(AVRO_CLICK), conf=_make_serializer_config(framing))
    return _serialize_record(serializer, make_click(item_id=LARGE_ID, timestamp=datetime(2026, 1, 1, tzinfo=UTC)))


@pytest.mark.parametrize("framing", FRAMINGS)
def test_one_topic_may_mix_all_schema_types_in_any_framing(registry, get_message_class, framing):
    json_serializer = JSONSerializer(
        '{"title": "Click", "type": "object"}', registry.client, conf=_make_serializer_config(framing)
    )
    protobuf_serializer = ProtobufSerializer(
        get_message_class("Click"), registry.client, _make_serializer_config(framing)
    )
    records = [
        _make_avro_click(registry, framing),
        _serialize_record(json_serializer, make_click(item_id=LARGE_ID)),
        _serialize_record(protobuf_serializer, get_message_class("Click")(**make_click(item_id=LARGE_ID))),
        make_click(item_id=LARGE_ID),
    ]
    decoded = decode_as_records(records * 3, schema_registry=registry.url)
    assert (get_interaction_tuples(decoded), decoded.rejections) == ([("u", str(LARGE_ID), START_MS, "")] * 12, [])


def test_protobuf_with_imports_nested_types_maps_and_defaults(registry, get_message_class):
    list_class = get_message_class("Outer.Served")
    click_class = get_message_class("Click")
    list_serializer = ProtobufSerializer(list_class, registry.client, _make_serializer_config())
    click_serializer = ProtobufSerializer(click_class, registry.client, _make_serializer_config())
    timestamp = {"seconds": START_MS // 1000, "nanos": 5_000_000}
    records = [
        _serialize_record(
            list_serializer,
            list_class(user_id="u", items=[{"id": 0}, {"id": 2}], timestamp=timestamp, tags={"model": "als"}),
        ),
        _serialize_record(click_serializer, click_class(user_id="u", item_id=0), timestamp=START_MS + 9),
        _serialize_record(
            click_serializer, click_class(user_id="u", item_id=2, event="impression"), timestamp=START_MS
        ),
    ]
    settings = {"schema_registry": registry.url, "list_fields": "user_id=userId,items=items[].id,model=tags.model"}
    decoded = decode_as_records(records, BOTH_STREAMS, **settings)
    assert get_list_tuples(decoded) == [("u", ["0", "2"], START_MS + 5, "", "als/unknown")]
    assert (get_interaction_tuples(decoded), decoded.skipped_counts.total(), decoded.repair_counts) == (
        [("u", "0", START_MS + 9, "")],
        1,
        {},
    )
    assert (
        get_list_tuples(
            decode_as_records(
                [_serialize_record(list_serializer, list_class(timestamp=timestamp))], LIST_STREAM, **settings
            )
        )[0][1]
        == []
    )


def test_avro_references_and_keys(registry):
    registry.client.register_schema("click", Schema(json.dumps(AVRO_CLICK), "AVRO"))
    fields = [{"name": "clicks", "type": {"type": "array", "items": "Click"}}]
    batch_schema = json.dumps({"type": "record", "name": "Batch", "fields": fields})
    serializer = AvroSerializer(
        registry.client,
        Schema(batch_schema, "AVRO", [SchemaReference("Click", "click", 1)]),
        conf=_make_serializer_config(),
    )
    key_serializer = AvroSerializer(registry.client, '"string"', conf=_make_serializer_config())
    key = key_serializer("k", SerializationContext("topic", MessageField.KEY))
    message = _serialize_record(
        serializer, {"clicks": [make_click(item_id=1), make_click(item_id=2)]}, key=key, timestamp=START_MS
    )
    decoded = decode_as_records([message], schema_registry=registry.url, fields="item_id=clicks[].item_id,user_id=$key")
    assert get_interaction_tuples(decoded) == [("k", "1", START_MS, ""), ("k", "2", START_MS, "")]


def test_invalid_frames_and_payloads_are_rejected_without_affecting_their_batch(registry):
    valid_record = _make_avro_click(registry)
    unknown_schema_value = b"\0\0\0\0\x63abc"
    decoded = decode_as_records(
        [valid_record.value[:-3], valid_record, b"\0\0", *[unknown_schema_value] * 50, b"junk", None, valid_record],
        schema_registry=registry.url,
    )
    assert get_rejection_reasons(decoded) == {
        0: "undecodable",
        **dict.fromkeys(range(2, 53), "undecodable"),
        53: "not_json",
    }
    assert len(decoded.interactions) == 2
    assert registry.get_request_count < 5


def test_an_impossible_schema_id_or_an_unsupported_guid_is_rejected_and_not_retried(registry):
    registry.supports_guids = False
    valid_record = _make_avro_click(registry)
    unframed_values = [b"\1 is the first byte of this message", b"\0\x80\0\0\0 has a large id"]
    decoded = decode_as_records([*unframed_values, valid_record], schema_registry=registry.url)
    assert (get_rejection_reasons(decoded), len(decoded.interactions)) == ({0: "undecodable", 1: "undecodable"}, 1)


def test_a_schema_with_a_missing_reference_is_rejected(registry):
    registry.client.register_schema("events", Schema('["Click"]', "AVRO", [SchemaReference("Click", "gone", 1)]))
    (rejection,) = decode_as_records([b"\0\0\0\0\1\0"], schema_registry=registry.url).rejections
    assert rejection.cause == "schema 1 references a schema that is not in the registry"


def test_an_avro_union_of_references_carries_several_event_types(registry):
    fields = [{"name": "user_id", "type": "string"}, {"name": "items", "type": {"type": "array", "items": "long"}}]
    list_schema = {"type": "record", "name": "Served", "namespace": "shop", "fields": fields}
    for subject, schema in (("click", AVRO_CLICK), ("served", list_schema)):
        registry.client.register_schema(subject, Schema(json.dumps(schema), "AVRO"))
    references = [SchemaReference("Click", "click", 1), SchemaReference("shop.Served", "served", 1)]
    registry.client.register_schema("events", Schema('["Click", "shop.Served"]', "AVRO", references))
    messages = [make_click(item_id=7), {"user_id": "u", "items": [7]}]
    records = [
        FakeRecord(_encode_framed_avro(3, [AVRO_CLICK, list_schema], message), timestamp=START_MS)
        for message in messages
    ]
    decoded = decode_as_records(records, BOTH_STREAMS, schema_registry=registry.url)
    assert (get_interaction_tuples(decoded)[0][:2], get_list_tuples(decoded)[0][:2], decoded.rejections) == (
        ("u", "7"),
        ("u", ["7"]),
        [],
    )


def _encode_framed_avro(schema_id, schema, message):
    payload = io.BytesIO()
    fastavro.schemaless_writer(payload, schema, message)
    return schema_id.to_bytes(5) + payload.getvalue()


@pytest.mark.parametrize(
    ("base_type", "overrides", "value"),
    [
        ("int", {"type": {"type": "int", "logicalType": "date"}}, 2**31 - 1),
        ("int", {"type": ["int", "null"], "default": None}, 1),
        ("int", {"type": {"type": "int", "logicalType": "time-millis"}}, -1),
        ("long", {"logicalType": "timestamp-millis"}, 1),
        ("bytes", {"type": {"type": "bytes", "logicalType": "decimal", "precision": 2, "scale": 4}}, b"1"),
        ("string", {"default": None}, "text"),
    ],
)
def test_an_invalid_default_or_logical_type_in_an_unmapped_avro_field_is_ignored(registry, base_type, overrides, value):
    base_field = {"name": "unmapped", "type": base_type}
    # The message is written without the overrides, which fastavro may reject. Only a union changes the encoding.
    is_union = isinstance(overrides.get("type"), list)
    writer_field = base_field | {"type": overrides["type"]} if is_union else base_field
    writer_schema = AVRO_CLICK | {"fields": [*AVRO_CLICK["fields"], writer_field]}
    registered_schema = AVRO_CLICK | {"fields": [*AVRO_CLICK["fields"], base_field | overrides]}
    registry.client.register_schema("unmapped", Schema(json.dumps(registered_schema), "AVRO"))
    message = _encode_framed_avro(1, writer_schema, make_click(item_id=7, timestamp=START_MS * 1000, unmapped=value))
    assert get_interaction_tuples(decode_as_records([message], schema_registry=registry.url)) == [
        ("u", "7", START_MS, "")
    ]


def test_an_avro_date_is_read_as_a_timestamp_unless_it_is_out_of_range(registry):
    date_field = {"name": "timestamp", "type": {"type": "int", "logicalType": "date"}}
    schema = AVRO_CLICK | {"fields": [*AVRO_CLICK["fields"][:2], date_field]}
    registry.client.register_schema("dated", Schema(json.dumps(schema), "AVRO"))
    messages = [
        _encode_framed_avro(1, schema, make_click(item_id=7, timestamp=days))
        for days in (START_MS // DAY_MS, 2**31 - 1, -(2**31))
    ]
    decoded = decode_as_records(messages, schema_registry=registry.url)
    assert (get_interaction_tuples(decoded), get_rejection_reasons(decoded)) == (
        [("u", "7", START_MS, "")],
        dict.fromkeys((1, 2), "impossible_time"),
    )


def test_protobuf_schemas_returned_as_source_text_are_compiled(registry, get_message_class):
    item_source = 'syntax = "proto3"; package shop; message Item { int64 id = 1; }'
    events_source = """syntax = "proto3"; package shop;
        import "shop/item.proto"; import "google/protobuf/timestamp.proto"; import "google/type/money.proto";
        message Price { google.type.Money amount = 1; }
        message Outer { message Served {
          string user_id = 1; repeated Item items = 2; google.protobuf.Timestamp timestamp = 3;
          map<string, string> tags = 5; } }"""
    registry.returns_source_text = True
    registry.client.register_schema("item", Schema(item_source, "PROTOBUF"))
    registry.client.register_schema(
        "events", Schema(events_source, "PROTOBUF", [SchemaReference("shop/item.proto", "item", 1)])
    )
    registry.client.register_schema("broken", Schema("message {", "PROTOBUF"))
    message = get_message_class("Outer.Served")(
        user_id="u", items=[{"id": 2}], timestamp={"seconds": START_MS // 1000}, tags={"model": "als"}
    )
    records = [FakeRecord(schema_id.to_bytes(5) + b"\4\2\0" + message.SerializeToString()) for schema_id in (2, 3)]
    fields = "user_id=userId,items=items[].id,model=tags.model"
    decoded = _decode_with_retries(
        Decoder(Settings.parse(schema_registry=registry.url, list_fields=fields)), records, LIST_STREAM
    )
    assert get_list_tuples(decoded) == [("u", ["2"], START_MS, "", "als/unknown")]
    assert decoded.rejections[0].cause.startswith("schema 3 does not compile: 1:9: Expected")


@pytest.mark.parametrize("has_registry", [True, False])
def test_a_rejection_identifies_glue_and_apicurio_framing(registry, has_registry):
    apicurio = FakeRecord(b"\2u\x0e", headers=(("apicurio.value.globalId", (7).to_bytes(8)),))
    records = [b"\3\0" + bytes(range(20)), b"\3\5" + bytes(range(20)), (7).to_bytes(9) + b"\2u", apicurio]
    rejections = decode_as_records(records, schema_registry=registry.url if has_registry else "none").rejections
    for rejection, hint in zip(rejections, ["AWS Glue", "AWS Glue", "8 bytes", "Apicurio header"], strict=True):
        assert rejection.reason == "undecodable" and hint in rejection.cause


def test_a_certificate_like_strimzis_is_trusted_on_python_3_13(tmp_path, monkeypatch):
    ca_file, ssl_context = write_certificates(tmp_path)
    enable_strict_verification(monkeypatch)
    with FakeSchemaRegistry(ssl_context) as registry:
        with pytest.raises(OSError, match="Missing Authority Key Identifier"):
            HTTPSConnection(*registry.server_address, context=ssl.create_default_context(cafile=ca_file)).connect()
        settings = {"schema_registry": registry.url, "schema_registry_ca": ca_file}
        assert decode_as_records([b"\0\0\0\0\1"], **settings).rejections[0].cause == "the registry has no schema 1"


def _decode_with_retries(decoder, records, streams=INTERACTION_STREAM):
    def try_decode():
        try:
            return decoder.decode(records, streams, NOW_MS)
        except RetriableDecodeError:
            return None

    return wait_until(try_decode, "the registry's response")


@pytest.mark.parametrize(
    ("outage", "framing"), [*((outage, "id") for outage in (500, 503, 429, 404, 401, "hang")), (404, "guid")]
)
def test_an_outage_raises_a_retriable_error_and_rejects_nothing(registry, outage, framing):
    records = [_make_avro_click(registry, framing)]
    decoder = Decoder(Settings.parse(schema_registry=registry.url))
    registry.outage = outage
    with pytest.raises(RetriableDecodeError, match=registry.url):
        decoder.decode(records, INTERACTION_STREAM, NOW_MS)
    registry.outage = None
    registry.unblock_event.set()
    assert len(_decode_with_retries(decoder, records).interactions) == 1
    registry.outage = 500
    assert len(decoder.decode(records, INTERACTION_STREAM, NOW_MS).interactions) == 1


def test_credentials_are_sent_and_omitted_from_errors(registry):
    records = [_make_avro_click(registry)]
    registry.required_credentials = "me:hunter2"
    assert (
        len(decode_as_records(records, schema_registry=registry.url, schema_registry_auth="me:hunter2").interactions)
        == 1
    )
    for url in (registry.url, f"http://127.0.0.1:{find_free_port()}"):
        with pytest.raises(RetriableDecodeError) as raised:
            decode_as_records(records, schema_registry=url.replace("//", "//me:wrong-one@"))
        assert "wrong-one" not in str(raised.value)


@pytest.fixture
def registry_pools(monkeypatch):
    """The thread pools that schema fetchers create during the test."""
    pools = []

    def create_pool(*arguments):
        pools.append(ThreadPoolExecutor(*arguments))
        return pools[-1]

    monkeypatch.setattr(schemas, "ThreadPoolExecutor", create_pool)
    return pools


def _assert_shut_down(pool):
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)


def test_closing_a_decoder_during_an_outage_cancels_queued_requests(registry, registry_pools):
    registry.outage = "hang"
    decoder = Decoder(Settings.parse(schema_registry=registry.url))
    for schema_id in (1, 2):
        with pytest.raises(RetriableDecodeError):
            decoder.decode([FakeRecord(schema_id.to_bytes(5))], INTERACTION_STREAM, NOW_MS)
    decoder.close()
    (pool,) = registry_pools
    _assert_shut_down(pool)
    registry.unblock_event.set()
    pool.shutdown()  # Waits for the request that was in flight.
    assert registry.get_request_count == 1


def test_a_worker_shuts_down_the_registry_pool(registry, registry_pools, tmp_path, monkeypatch):
    monkeypatch.setattr(app, "KafkaLoop", MagicMock())
    monkeypatch.setattr(app, "_Lifecycle", MagicMock())
    app.run_worker(Settings.parse(schema_registry=registry.url, state_dir=str(tmp_path), listen="127.0.0.1:0"))
    (pool,) = registry_pools
    _assert_shut_down(pool)


def test_sampling_records_shuts_down_the_registry_pool(registry, registry_pools):
    settings = Settings.parse(schema_registry=registry.url, interactions_topic="clicks")
    sample_records(settings, {("clicks", 0): [_make_avro_click(registry)]})
    (pool,) = registry_pools
    _assert_shut_down(pool)
