"""Compares messages built from columns with a naive writer, aiokafka's decoder and an independent consumer."""

import math
import os
import random
import zlib
from collections import Counter
from itertools import pairwise

import numpy as np
import orjson
import pytest
from aiokafka.record.default_records import DefaultRecordBatch

from streamer.columnar.columns import RaggedArray, compute_offsets
from streamer.engine.engine import Engine
from streamer.errors import StreamerError
from streamer.formats.output.scores import build_arrow_table, build_output_columns, build_score_rows
from streamer.kafka.client import KafkaLoop
from streamer.kafka.producer import KafkaSink
from streamer.kafka.protocol.compression import NO_COMPRESSION, SNAPPY
from streamer.kafka.protocol.outgoing import MessageColumns
from streamer.settings import Settings
from streamer.wall_time import get_wall_time_ms
from streamer.worker.outputs import encode_score_messages
from tests.events import make_step
from tests.kafka_broker import TIMEOUT_SECONDS

START_MS = 1_767_225_600_000
EDGE_CASE_STRINGS = ["a", "b", "null", 'say "hi",\n  "you"', "back\\slash", "naïve 🎬", "\0\t", "%b", "x" * 200]


def split_byte_rows(column):
    return [column.values[start:end].tobytes() for start, end in pairwise(column.offsets)]


def make_byte_column(rows):
    offsets = compute_offsets(np.array([len(row) for row in rows]))
    return RaggedArray(offsets, np.frombuffer(bytearray().join(rows), np.uint8))


def make_message_columns(pairs):
    keys, values = zip(*pairs, strict=True)
    return MessageColumns.from_columns(make_byte_column(keys), make_byte_column(values))


def make_edge_case_scores(seed):
    """Returns an engine and its scores for lists with missing ids, ids that need escaping, and equal key fields."""
    rng = random.Random(seed)
    engine = Engine(Settings(), item_scores=True)
    events = [
        {
            "timestamp": START_MS + rng.randrange(9),
            "user_id": rng.choice(EDGE_CASE_STRINGS),
            "item_id": rng.choice(EDGE_CASE_STRINGS),
        }
        for _ in range(30)
    ]
    for _ in range(rng.choice([1, 5, 150])):
        ids = {name: rng.choice(EDGE_CASE_STRINGS[rng.choice([0, 7]) :]) for name in ("user_id", "request_id", "model")}
        present_ids = {name: value for name, value in ids.items() if rng.random() < 0.5}
        events.append(
            present_ids
            | {"timestamp": START_MS + rng.choice([3, 7]), "items": rng.sample(EDGE_CASE_STRINGS, rng.randrange(5))}
        )
    [scores] = engine.apply_step(make_step(events, START_MS + 10, is_final=True)).scores
    return engine, scores


@pytest.mark.parametrize("per_item", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_keys_and_values_match_a_naive_writer(seed, per_item, monkeypatch):
    monkeypatch.setattr("streamer.formats.output.scores._BLOCK_ROWS", [1, 7, 8192][seed % 3])
    engine, scores = make_edge_case_scores(seed)
    expected_keys = []
    occurrence_counts = Counter()
    columns = scores.request, scores.user, scores.labels, scores.time, scores.source_tag, scores.items.lengths
    for *key_fields, length in zip(*(column.tolist() for column in columns), strict=True):
        key = [*key_fields, occurrence_counts[tuple(key_fields)]]
        expected_keys += [[*key, rank] for rank in range(1, length + 1)] if per_item else [key]
        occurrence_counts[tuple(key_fields)] += 1
    expected_rows = build_arrow_table(build_output_columns(scores, engine.plan, engine.settings, per_item)).to_pylist()
    blocks = list(encode_score_messages(scores, engine.plan, engine.settings, per_item))
    assert [key for block in blocks for key in split_byte_rows(block.keys)] == list(map(orjson.dumps, expected_keys))
    assert [value for block in blocks for value in split_byte_rows(block.values)] == list(
        map(orjson.dumps, expected_rows)
    )
    assert len(set(map(tuple, expected_keys))) == len(expected_keys)
    assert per_item or build_score_rows(scores, engine.plan, engine.settings.labels) == expected_rows


@pytest.mark.parametrize("codec", [NO_COMPRESSION, SNAPPY])
def test_aiokafka_decodes_records_around_each_size_at_which_a_varint_length_grows(codec):
    sizes = [size + extra_bytes for size in (0, 28, 58, 8184, 3 * 2**18 - 80, 2**20 - 12) for extra_bytes in range(14)]
    pairs = [(b"k" * (size % 70), os.urandom(size)) for size in sizes] + [(b"", b"")] * 9000
    messages = make_message_columns(pairs)
    decoded_pairs = []
    while messages:
        batch = messages.encode_first_batch(codec)
        parser = DefaultRecordBatch(batch._build())
        messages = messages[batch.record_count() :]
        assert parser.validate_crc()
        records = list(parser)
        assert [record.offset for record in records] == list(range(batch.record_count()))
        decoded_pairs += [(record.key, record.value) for record in records]
    assert decoded_pairs == pairs


def test_messages_are_delivered_in_order_to_the_partition_of_their_key_even_if_batches_must_shrink(kafka, new_topic):
    topic = new_topic("columns") + "-small"
    rng = random.Random(0)
    kafka.create_topic(topic, 5, {"max.message.bytes": "20000"})
    pairs = [(b"%d" % rng.randrange(900), rng.randbytes(rng.randrange(1, 300))) for _ in range(3000)]
    with KafkaLoop(Settings.parse(brokers=kafka.address)) as loop, KafkaSink(loop) as sink:
        loop.submit(sink.deliver(topic, make_message_columns(pairs))).result(TIMEOUT_SECONDS)
        with pytest.raises(StreamerError, match="MessageSizeTooLarge"):
            loop.submit(sink.deliver(topic, make_message_columns([(b"key", os.urandom(30_000))]))).result(
                TIMEOUT_SECONDS
            )
    consumed = sorted(kafka.read_messages(topic), key=lambda message: (message.partition(), message.offset()))
    expected = sorted(((zlib.crc32(key) % 5, key, value) for key, value in pairs), key=lambda entry: entry[0])
    assert [(message.partition(), message.key(), message.value()) for message in consumed] == expected
    assert math.isclose(consumed[0].timestamp()[1], get_wall_time_ms(), abs_tol=1000 * TIMEOUT_SECONDS)
