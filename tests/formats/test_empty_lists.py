"""Every encoding of a list with no items is decoded as an empty list. test_presets.py covers the presets."""

import io
import json

import fastavro
import pyarrow as pa
import pyarrow.parquet
import pytest
from confluent_kafka.schema_registry import Schema, topic_subject_name_strategy
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from streamer.formats.decoding.decoder import Decoder
from streamer.settings import Settings
from tests.formats.messages import (
    BOTH_STREAMS,
    LIST_STREAM,
    NOW_MS,
    START_MS,
    decode_as_records,
    get_interaction_tuples,
    get_list_tuples,
    get_rejection_reasons,
    make_click,
    make_recommendation,
    make_record,
    pack_records,
)

SCANNED_RECORD_COUNT = 200  # Smaller fetches are parsed, not scanned.
_COMMON_PROTO_FIELDS = """field { name: "user_id" number: 1 type: TYPE_STRING }
    field { name: "timestamp" number: 2 type: TYPE_INT64 }
    field { name: "type" number: 3 type: TYPE_STRING }"""
_ITEM_ID_PROTO_FIELD = 'field { name: "item_id" number: 4 type: TYPE_STRING }'
_ITEMS_PROTO_FIELD = 'field { name: "items" number: 5 label: LABEL_REPEATED type: TYPE_STRING }'
PROTO_FILE = f"""name: "events.proto" syntax: "proto3"
    message_type {{ name: "Click" {_COMMON_PROTO_FIELDS} {_ITEM_ID_PROTO_FIELD} }}
    message_type {{ name: "Served" {_COMMON_PROTO_FIELDS} {_ITEMS_PROTO_FIELD} }}
    message_type {{ name: "Event" {_COMMON_PROTO_FIELDS} {_ITEM_ID_PROTO_FIELD} {_ITEMS_PROTO_FIELD} }}"""


def get_items(decoded):
    assert decoded.rejections == []
    return [items for _, items, *_ in get_list_tuples(decoded)]


def decode_parsed_and_scanned(values, streams, **settings):
    """Returns the items of each list and the count of interactions, which must not depend on the decoding path."""
    decoder = Decoder(Settings.parse(**settings))
    parsed = decoder.decode(list(map(make_record, values)), streams, NOW_MS)  # The scanner needs cached schemas.
    scanned = decoder.decode(pack_records(values * SCANNED_RECORD_COUNT), streams, NOW_MS)
    assert get_items(scanned) == get_items(parsed) * SCANNED_RECORD_COUNT
    assert get_interaction_tuples(scanned) == get_interaction_tuples(parsed) * SCANNED_RECORD_COUNT
    return get_items(parsed), len(parsed.interactions)


def encode_json(*messages):
    return [json.dumps(message).encode() for message in messages]


@pytest.mark.parametrize(
    ("items", "settings"),
    [
        ([], {}),
        ([-1, -1], {}),
        ([], {"list_fields": "items=items[].id"}),
        ([{"id": -1}], {"list_fields": "items=items[].id"}),
        ("", {"item_separator": ","}),
        (None, {"list_fields": "items=items|'[]'"}),
    ],
)
def test_json(items, settings):
    values = encode_json(make_recommendation(items=items))
    assert decode_parsed_and_scanned(values, LIST_STREAM, **settings) == ([[]], 0)


def test_json_in_a_topic_with_both_streams():
    values = encode_json(make_recommendation(items=[]), make_click(), make_recommendation())
    assert decode_parsed_and_scanned(values, BOTH_STREAMS) == ([[], ["a", "b"]], 1)


def test_missing_items_are_rejected_unless_the_mapping_has_a_default():
    messages = [{"user_id": "u", "timestamp": START_MS}, make_recommendation(), make_click(rank=1)]
    assert list(get_rejection_reasons(decode_as_records(messages, LIST_STREAM))) == [0]
    decoded = decode_as_records(messages, LIST_STREAM, list_fields="items=items|'[]'")
    assert get_items(decoded) == [[], ["a", "b"], ["i"]]


@pytest.mark.slow
def test_avro(registry):
    types = {"user_id": "string", "timestamp": "long", "items": {"type": "array", "items": "string"}}
    schema = {"type": "record", "name": "Served", "fields": [{"name": name, "type": types[name]} for name in types]}
    schema_id = registry.client.register_schema("served", Schema(json.dumps(schema), "AVRO"))
    payload = io.BytesIO()
    fastavro.schemaless_writer(payload, schema, make_recommendation(items=[]))
    values = [schema_id.to_bytes(5) + payload.getvalue()]
    for streams in (LIST_STREAM, BOTH_STREAMS):
        assert decode_parsed_and_scanned(values, streams, schema_registry=registry.url) == ([[]], 0)


@pytest.mark.parametrize(
    ("list_type", "click_type", "streams", "settings", "expected"),
    [
        ("Served", None, LIST_STREAM, {}, ([[]], 0)),
        ("Served", "Click", BOTH_STREAMS, {}, ([[]], 1)),
        ("Event", "Event", LIST_STREAM, {"list_filter": "type=served"}, ([[]], 0)),
        ("Event", "Event", BOTH_STREAMS, {"list_filter": "type=served"}, ([[]], 1)),
        # Without a filter on the type, an interaction must not be taken for an empty list.
        (None, "Event", BOTH_STREAMS, {}, ([], 1)),
        (None, "Event", BOTH_STREAMS, {"list_filter": "items"}, ([], 1)),
    ],
)
@pytest.mark.slow
def test_protobuf(registry, list_type, click_type, streams, settings, expected):
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(PROTO_FILE, descriptor_pb2.FileDescriptorProto()))

    def serialize(type_name, fields):
        message_class = message_factory.GetMessageClass(pool.FindMessageTypeByName(type_name))
        config = {"subject.name.strategy": topic_subject_name_strategy}
        serializer = ProtobufSerializer(message_class, registry.client, config)
        return serializer(message_class(**fields), SerializationContext("topic", MessageField.VALUE))

    messages = [(list_type, make_recommendation(items=[], type="served")), (click_type, make_click(type="click"))]
    values = [serialize(type_name, fields) for type_name, fields in messages if type_name]
    assert decode_parsed_and_scanned(values, streams, schema_registry=registry.url, **settings) == expected


@pytest.mark.parametrize(
    ("columns", "full_cells", "empty_cells"),
    [
        ("items", "1|2", ""),
        ("items", '"[1, 2]"', "[]"),
        ("items", '"[1, 2]"', ""),
        ("items", '"{1,2}"', "{}"),
        ("items", '"(1, 2)"', "()"),
        ("items", '"tensor([1, 2])"', "tensor([])"),
        ("items", '"[(1, 0.9), (2, 0.5)]"', "[]"),
        ("items", "1|2", "-1|-1"),
        ("rec_1,rec_2", "1,2", ","),
    ],
)
def test_csv(read_lists, columns, full_cells, empty_cells):
    header = f"user_id,timestamp,{columns}\n"
    empty_row = f"u,{START_MS},{empty_cells}\n"
    assert get_items(read_lists(f"{header}{empty_row}v,{START_MS + 1},{full_cells}\n")) == [[], ["1", "2"]]
    assert get_items(read_lists(header + empty_row)) == [[]]


def test_a_fragment_with_padding(read_lists):
    content = f"user_id,timestamp,item_id,rank\nu,{START_MS},-1,1\nv,{START_MS + 1},7,1\n"
    assert get_items(read_lists(content)) == [[], ["7"]]


@pytest.mark.parametrize(
    ("column", "settings"),
    [
        (pa.array([[], ["a"]]), {}),
        (pa.array([[], []]), {}),
        (pa.array([[], []], pa.list_(pa.int64())), {}),
        (pa.array([[], [{"id": "a"}]]), {"list_fields": "items=items[].id"}),
        (pa.array([None, ["a"]]), {"list_fields": "items=items|'[]'"}),
    ],
)
def test_parquet(read_lists, column, settings):
    file = io.BytesIO()
    table = pa.table({"user_id": ["u", "v"], "timestamp": [START_MS, START_MS + 1], "items": column})
    pyarrow.parquet.write_table(table, file)
    assert get_items(read_lists(file.getvalue(), **settings)) == [[], ["a"] * len(column[1])]
