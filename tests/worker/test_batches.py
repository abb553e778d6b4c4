"""Parsing of record batches, from fetched bytes to records."""

import random
import struct
import tracemalloc

import pytest
from aiokafka.errors import CorruptRecordException
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder

from streamer.formats import limits
from streamer.formats.scanning.records import UnreadableMessage
from streamer.kafka.positions import ReadPosition
from streamer.kafka.protocol import compression, records
from streamer.kafka.protocol.batches import split_batches
from streamer.kafka.protocol.record_buffer import RecordBuffer
from tests.kafka_batches import BASE_TIMESTAMP_MS, CODECS, encode_batch, encode_record, poll_batches

MIB = 2**20
LOG_APPEND_TIME, TRANSACTIONAL, CONTROL = 8, 16, 48  # batch attributes
ABORT, COMMIT = 0, 1  # marker types


def read_values(data, offset=0, aborted_transactions=()):
    results = poll_batches(data, offset, aborted_transactions)
    return {record.offset: record.value for result in results for record in result.records}


@pytest.mark.parametrize("codec_name", CODECS)
def test_records_are_read_from_any_offset_across_chunk_boundaries(codec_name, monkeypatch):
    for module in (compression, records):
        monkeypatch.setattr(module, "CHUNK_BYTES", 700)
    monkeypatch.setattr(records, "_MAX_CHUNK_RECORDS", 7)
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 2000)
    rng = random.Random(codec_name)
    words = [rng.randbytes(rng.randrange(1, 90)) for _ in range(20)]
    for _ in range(40):
        values = [b"".join(rng.choices(words, k=rng.choice([0, 1, 1, 5, 40, 300]))) for _ in range(30)]
        encoded = [encode_record(index % 15, value) for index, value in enumerate(values)]
        data = encode_batch(0, encoded[:15], codec_name) + encode_batch(15, encoded[15:], codec_name, leader_epoch=3)
        start_offset = rng.randrange(30)
        truncated_batch = data[:70]
        results = list(poll_batches(data + truncated_batch, start_offset))
        polled = [record for result in results for record in result.records]
        assert results[-1].next_position == ReadPosition(30, "id", 3)
        assert [(record.offset, record.timestamp) for record in polled] == [
            (offset, BASE_TIMESTAMP_MS + offset % 15) for offset in range(start_offset, 30)
        ]
        for record in polled:
            expected = values[record.offset]
            if len(encoded[record.offset]) <= 2000:
                assert record.value == expected
            else:
                assert isinstance(record.value, UnreadableMessage)
                assert record.value.reason == "too_large"
                assert record.value.size_bytes == len(expected)
                assert record.value.prefix == expected[:1024]


@pytest.mark.parametrize("codec_name", ["gzip", "raw snappy", "xerial snappy", "lz4", "zstd"])
@pytest.mark.parametrize("sizes", [[100 * MIB], [3 * MIB] * 33], ids=["one message", "many"])
@pytest.mark.slow
def test_memory_stays_bounded_within_one_huge_batch(codec_name, sizes):
    values = [b"first", *map(bytes, sizes), b"last"]
    data = encode_batch(0, [encode_record(index, value) for index, value in enumerate(values)], codec_name)
    list(poll_batches(data, len(values) - 1))  # compiles the kernels
    tracemalloc.start()
    polled_sizes = [
        record.value.size_bytes if isinstance(record.value, UnreadableMessage) else len(record.value)
        for result in poll_batches(data)
        for record in result.records
    ]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert polled_sizes == list(map(len, values))
    assert peak_bytes < 60 * MIB


def test_snappy_copy_distance_may_span_many_chunks(monkeypatch):
    monkeypatch.setattr(compression, "CHUNK_BYTES", 10)
    distant_copy = bytes([3 << 2 | 3]) + (100).to_bytes(4, "little")
    block = bytes([104, 3 << 2]) + b"far!" + (bytes([7 << 2]) + b"12345678") * 12 + distant_copy
    output = b"".join(compression.decompress(compression.SNAPPY, memoryview(block)))
    assert output == b"far!" + b"12345678" * 12 + b"far!"


def test_only_the_unparsable_record_of_a_batch_is_rejected():
    encoded = [
        encode_record(index, b"v%d" % index, headers=[(b"\xff" if index == 3 else b"name", b"")]) for index in range(9)
    ]
    values = read_values(encode_batch(0, encoded, "gzip"))
    rejected = values.pop(3)
    assert (rejected.reason, rejected.prefix) == ("undecodable", b"v3")
    assert list(values.values()) == [b"v%d" % offset for offset in range(9) if offset != 3]


@pytest.mark.parametrize("codec_name", list(CODECS)[1:])
@pytest.mark.parametrize("corrupt", [lambda data: data[:-12], lambda data: b"\xff" * 30], ids=["truncated", "garbled"])
def test_batch_that_cannot_be_decompressed_is_rejected_and_the_next_is_read(codec_name, corrupt):
    encoded = [encode_record(index, b"value %d" % index * 9) for index in range(3)]
    corrupt_batch = encode_batch(0, encoded, codec_name, corrupt=corrupt)
    values = read_values(corrupt_batch + encode_batch(3, [encode_record(0, b"next")], codec_name))
    assert (values[2].reason, values[3]) == ("undecodable", b"next")


def test_record_buffer_matches_aiokafka_even_on_corrupt_bytes(monkeypatch):
    rng = random.Random(0)

    def get_fields(polled):
        return [(record.offset, record.timestamp, record.key, record.value, list(record.headers)) for record in polled]

    def poll_once(data, min_buffered_records):
        monkeypatch.setattr(records, "MIN_BUFFERED_RECORDS", min_buffered_records)
        (result,) = poll_batches(data)
        return result.records

    def corrupt_randomly(data):
        index = rng.randrange(len(data))
        return data[:index] + rng.randbytes(rng.randrange(3)) + data[index + 1 :] if rng.random() < 0.2 else data

    def draw_bytes():
        return rng.choice([None, b"", rng.randbytes(5), rng.randbytes(200)])

    buffer_count = 0
    for _ in range(1500):
        data = b""
        for offset in (0, 10, 20):
            headers = [(rng.choices([b"name", "ä".encode()], [30, 1])[0], draw_bytes())] * rng.randrange(3)
            encoded = [
                encode_record(2 * index, draw_bytes(), draw_bytes(), headers) for index in range(rng.randrange(1, 4))
            ]
            data += encode_batch(offset, encoded, flags=rng.choice([0, LOG_APPEND_TIME]), corrupt=corrupt_randomly)
        expected = poll_once(data, min_buffered_records=10**9)
        actual = poll_once(data, min_buffered_records=1)
        assert get_fields(actual) == get_fields(expected)
        if isinstance(actual, RecordBuffer):
            buffer_count += 1
            index = rng.randrange(len(actual))
            assert list(actual.values) == [record.value for record in expected]
            assert actual.offsets.tolist() == [record.offset for record in expected]
            assert actual.times.tolist() == [record.timestamp or 0 for record in expected]
            assert get_fields([*actual[:index], actual[index], *actual[index + 1 :]]) == get_fields(expected)
    assert 700 < buffer_count < 1400


def test_wrong_checksum_raises():
    with pytest.raises(CorruptRecordException, match="offset 7 has a wrong checksum"):
        split_batches(encode_batch(7, [encode_record(0, b"valid")]).replace(b"valid", b"wrong"), 7)


def test_aborted_and_control_batches_only_advance_the_position():
    def encode_transactional(offset, producer_id):
        return encode_batch(offset, [encode_record(0, b"value")], flags=TRANSACTIONAL, producer_id=producer_id)

    def encode_marker(offset, producer_id, marker_type):
        marker = encode_record(0, bytes(6), struct.pack(">hh", 0, marker_type))
        return encode_batch(offset, [marker], flags=CONTROL, producer_id=producer_id)

    empty_control_batch = encode_batch(0, [], flags=CONTROL, producer_id=9)
    log = [
        empty_control_batch,
        encode_transactional(1, 1),
        encode_transactional(2, 2),
        encode_transactional(3, 1),
        encode_marker(4, 1, ABORT),
        encode_transactional(5, 1),
        encode_marker(6, 1, COMMIT),
        encode_marker(7, 2, COMMIT),
    ]
    assert read_values(b"".join(log), aborted_transactions=[(1, 1)]) == {2: b"value", 5: b"value"}
    assert read_values(b"".join(log[3:]), 3, aborted_transactions=[(1, 1)]) == {5: b"value"}
    assert [result.next_position.offset for result in poll_batches(empty_control_batch)] == [1]


@pytest.mark.parametrize(("magic", "codec_id"), [(0, 0), (1, 0), (0, 1), (1, 2)])
def test_legacy_batches_are_read_with_a_size_limit(magic, codec_id):
    def encode_legacy_batch(values):
        builder = LegacyRecordBatchBuilder(magic, codec_id, 2**30)
        for offset, value in enumerate(values):
            builder.append(offset, BASE_TIMESTAMP_MS, None, value)
        data = builder.build()
        return struct.pack(">q", len(values) - 1 if codec_id else 0) + data[8:]

    assert read_values(encode_legacy_batch([b"a", b"b", b"c"]), 1) == {1: b"b", 2: b"c"}
    if codec_id:
        assert isinstance(read_values(encode_legacy_batch([bytes(40 * MIB)]))[0], UnreadableMessage)
