"""The scanners of Avro and Protobuf must give exactly what the libraries give, for random schemas and corrupt bytes."""

import contextlib
import io
import json
import random
from itertools import compress

import fastavro
import numpy as np
import pytest
from confluent_kafka.schema_registry import Schema, topic_subject_name_strategy
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2, wrappers_pb2

from streamer.formats.decoding.decoder import Decoder
from streamer.formats.errors import RowErrors
from streamer.formats.mapping.paths import VALUE_ROOT
from streamer.formats.scanning.tape import ARRAY, OBJECT
from streamer.settings import Settings
from tests.formats.messages import (
    BOTH_STREAMS,
    INTERACTION_STREAM,
    LIST_STREAM,
    NOW_MS,
    START_MS,
    get_rejection_reasons,
    make_click,
    pack_records,
    to_comparable,
)

FIELD_NAMES = [
    "user_id",
    "item_id",
    "request_id",
    "timestamp",
    "event",
    "value",
    "items",
    "scores",
    "model",
    "a",
    "x",
    "y",
]
MAPPING = {"fields": "user_id=user_id|a.user_id,items=items[].item_id|a.items|items", "min_value": 1}
STRINGS, NUMBERS = ["", "u", "click", "é😀", "z" * 40, str(START_MS)], [0, 1, -1, 300, START_MS // 1000, 2**31 - 1]
SCHEMA_COUNT = 40
Field = descriptor_pb2.FieldDescriptorProto


def make_avro_type(rng, name, depth):
    def make_child_type():
        return make_avro_type(rng, name + "_", depth + 1)

    def make_record_type():
        names = rng.sample(FIELD_NAMES, 10 if not depth else rng.randrange(4))
        fields = [
            {"name": field_name, "type": make_avro_type(rng, f"{name}_{field_name}", depth + 1)} for field_name in names
        ]
        return {"type": "record", "name": name, "fields": fields}

    kind = rng.choices(["plain", "optional", "array", "map", "record", "enum", "rare"], [12 * depth, 4, 2, 1, 1, 1, 1])
    if not depth or kind == ["record"]:
        return make_record_type()
    if name.endswith(("items", "scores")) or kind == ["array"]:
        return {"type": "array", "items": make_record_type() if rng.random() < 0.3 else make_child_type()}
    if kind == ["optional"]:
        return ["null", *rng.sample(["string", "long", "double", "Root"], 2)]
    if kind == ["map"]:
        return {"type": "map", "values": make_child_type()}
    if kind == ["enum"]:
        return {"type": "enum", "name": name, "symbols": ["click", "impression", "other"]}
    if kind == ["rare"]:
        return rng.choice(["bytes", {"type": "fixed", "name": name, "size": 3}, {"type": "int", "logicalType": "date"}])
    return rng.choice(["string"] * 5 + ["long"] * 3 + ["int", "float", "double", "boolean", "null"])


def make_avro_value(rng, schema, root, depth=0):
    def make_child_value(schema):
        return make_avro_value(rng, schema, root, depth + 1)

    if isinstance(schema, list):
        return make_child_value(rng.choice(schema)) if depth < 4 else None
    match schema if isinstance(schema, str) else schema["type"]:
        case "Root":
            return make_child_value(root)
        case "record":
            return {field["name"]: make_child_value(field["type"]) for field in schema["fields"]}
        case "array":
            return [make_child_value(schema["items"]) for _ in range(rng.randrange(4))]
        case "map":
            return {key: make_child_value(schema["values"]) for key in rng.sample(FIELD_NAMES, 3)}
        case kind:
            values = {
                "string": STRINGS,
                "int": NUMBERS,
                "long": [*NUMBERS, START_MS, -(2**63)],
                "boolean": [False, True],
            }
            values |= {"enum": ["click", "other"], "bytes": [b"abc"], "fixed": [b"\xff\0a"], "null": [None]}
            return rng.choice(values.get(kind, [0.0, 0.1, 7.0, START_MS / 1000]))


def make_avro_writer(rng, registry):
    schema = make_avro_type(rng, "Root", 0)
    prefix = b"\0" + registry.client.register_schema("avro", Schema(json.dumps(schema), "AVRO")).to_bytes(4)
    parsed = fastavro.parse_schema(schema)

    def write_message():
        fastavro.schemaless_writer(encoded := io.BytesIO(), parsed, make_avro_value(rng, schema, schema))
        return prefix + encoded.getvalue()

    return write_message


def fill_message(rng, message, depth=0):
    for field in message.DESCRIPTOR.fields:
        if rng.random() < 0.15 or (field.message_type and depth > 1):
            continue
        count = rng.randrange(4)
        field_value = getattr(message, field.name)
        if field.message_type:
            for child in [field_value.add() for _ in range(count)] if field.is_repeated else [field_value]:
                fill_message(rng, child, depth + 1)
            continue
        values_by_type = {Field.TYPE_STRING: STRINGS, Field.TYPE_BYTES: [b"\xff"], Field.TYPE_BOOL: [False, True]}
        values_by_type |= {
            Field.TYPE_ENUM: [0, 5],
            Field.TYPE_DOUBLE: [0.0, -0.0, 0.1],
            Field.TYPE_FLOAT: [0.0, -0.0, 7.0],
        }
        values = rng.choices(values_by_type.get(field.type, NUMBERS), k=count + 1)
        with contextlib.suppress(ValueError):  # The type has no negative numbers.
            field_value.extend(values[1:]) if field.is_repeated else setattr(message, field.name, values[0])


def make_protobuf_writer(rng, registry):
    file = descriptor_pb2.FileDescriptorProto(name="log.proto", syntax=rng.choice(["proto2", "proto3", "proto3"]))
    pool = descriptor_pool.DescriptorPool()
    for module in (timestamp_pb2, wrappers_pb2):
        file.dependency.append(pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb).name)
    events = file.enum_type.add(name="Event").value
    events.add(name="click", number=0)
    events.add(name="impression", number=5)
    type_names = [".Event", ".Root", ".Inner", ".Inner", ".google.protobuf.Timestamp", ".google.protobuf.StringValue"]
    scalars = [kind for kind in range(1, 19) if kind not in (Field.TYPE_GROUP, Field.TYPE_MESSAGE, Field.TYPE_ENUM)]
    for name, count in (("Root", 10), ("Inner", 4)):
        message = file.message_type.add(name=name, oneof_decl=[{"name": "choice"}])
        for field_name, number in zip(rng.sample(FIELD_NAMES, count), rng.sample(range(1, 30), count), strict=True):
            field = message.field.add(name=field_name, number=number, label=Field.LABEL_OPTIONAL)
            if rng.random() < 0.2:
                field.type_name = rng.choice(type_names)
                field.type = Field.TYPE_ENUM if field.type_name == ".Event" else Field.TYPE_MESSAGE
            else:
                field.type = rng.choice(scalars + [Field.TYPE_STRING] * 8)
            if len(message.field) <= 2:
                field.oneof_index = 0
            elif field_name in ("items", "scores") or rng.random() < 0.03:
                field.label = Field.LABEL_REPEATED
    pool.Add(file)
    message_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("Root"))
    serialize = ProtobufSerializer(
        message_class, registry.client, {"subject.name.strategy": topic_subject_name_strategy}
    )

    def write_message():
        fill_message(rng, message := message_class())
        encoded = serialize(message, SerializationContext("protobuf", MessageField.VALUE))
        if rng.random() < 0.03:  # Protobuf merges two concatenated messages.
            fill_message(rng, message := message_class())
            encoded += message.SerializeToString()
        return encoded

    return write_message


def corrupt_message(rng, message):
    offset = rng.randrange(5, len(message) + 1)
    inserted = rng.choice([b"", b"\1", b"\xff" * 10, b"\xf8\1\7", rng.randbytes(1), rng.randbytes(1)])
    return message[:offset] + inserted + (b"" if rng.random() < 0.1 else message[offset + rng.randrange(2) :])


def assert_same_values(scanned, values):
    """Compares a scanned column with parsed `values`, recursing into all arrays and all requested members."""
    is_array, is_object = (np.array([type(value) is kind for value in values], bool) for kind in (list, dict))
    assert (scanned.match_kinds(ARRAY) == is_array).all() and (scanned.match_kinds(OBJECT) == is_object).all()
    scalar_rows = np.flatnonzero(~is_array & ~is_object)
    assert repr(scanned.take(scalar_rows).values) == repr([values[row] for row in scalar_rows])
    if is_array.any():
        lengths, elements = scanned.take(np.flatnonzero(is_array)).flatten_elements()
        assert lengths.tolist() == list(map(len, compress(values, is_array)))
        assert_same_values(elements, [element for array in compress(values, is_array) for element in array])
    for name in FIELD_NAMES if is_object.any() else ():
        if (members := scanned.take(np.flatnonzero(is_object)).get_child(name)) is not None:
            assert_same_values(members, [value.get(name) for value in compress(values, is_object)])


@pytest.mark.parametrize("make_writer", [make_avro_writer, make_protobuf_writer])
@pytest.mark.slow
def test_packed_records_decode_like_record_objects(make_writer, registry):
    rng = random.Random(0)
    scan_count = 0
    scanning_decoder, parsing_decoder = (
        Decoder(Settings.parse(schema_registry=registry.url, **MAPPING)) for _ in range(2)
    )
    for _ in range(SCHEMA_COUNT):
        writers = [make_writer(rng, registry)] * 19 + [make_writer(rng, registry)]
        streams = rng.choice([INTERACTION_STREAM, LIST_STREAM, BOTH_STREAMS])
        for _ in range(20):
            messages = [rng.choice(writers)() for _ in range(rng.randrange(1, 4))]
            records = pack_records(
                [corrupt_message(rng, message) if rng.random() < 0.25 else message for message in messages]
            )
            assert to_comparable(scanning_decoder.decode(records, streams, NOW_MS)) == to_comparable(
                parsing_decoder.decode(list(records), streams, NOW_MS)
            )
            if scanned := scanning_decoder._get_confirmed_scan(records, streams, RowErrors()):
                scan_count += 1
                assert_same_values(
                    scanned,
                    parsing_decoder.parse_records(list(records), list(records.values), streams, RowErrors())[
                        VALUE_ROOT,
                    ],
                )
    assert scan_count > 8 * SCHEMA_COUNT


def test_framed_json_is_scanned_but_a_frame_in_a_header_is_not_overlooked(registry):
    prefix = b"\0" + registry.client.register_schema("json", Schema("{}", "JSON")).to_bytes(4)
    decoder = Decoder(Settings.parse(schema_registry=registry.url))
    message = json.dumps(make_click()).encode()
    values = [prefix + message, message, None, prefix + b"{", b"\0\0\0\0\x09" + message]
    first, second = (decoder.decode(pack_records(values), INTERACTION_STREAM, NOW_MS) for _ in range(2))
    assert to_comparable(first) == to_comparable(second) and get_rejection_reasons(second) == {
        3: "undecodable",
        4: "undecodable",
    }
    unknown = pack_records([message], headers=[(b"__value_schema_id", b"\0\0\0\0\x09")])
    assert get_rejection_reasons(decoder.decode(unknown, INTERACTION_STREAM, NOW_MS)) == {0: "undecodable"}
