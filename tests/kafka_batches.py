"""Encodes Kafka record batches field by field, and polls their records as a worker does."""

import gzip
import struct

import cramjam
from aiokafka import codec
from aiokafka.record.util import calc_crc32c, encode_varint_py

from streamer.kafka.cluster import FetchResult
from streamer.kafka.consumer import FetchQueue
from streamer.kafka.positions import ReadPosition
from streamer.kafka.protocol.batches import split_batches

BASE_TIMESTAMP_MS = 1_767_312_000_000  # 2026-01-02
# The codec id and the compression function for each name.
CODECS = {
    "none": (0, bytes),
    "gzip": (1, lambda data: gzip.compress(data, 1)),
    "gzip in two frames": (1, lambda data: gzip.compress(data[:99], 1) + gzip.compress(data[99:], 1)),
    "raw snappy": (2, cramjam.snappy.compress_raw),
    "xerial snappy": (2, codec.snappy_encode),
    "lz4": (3, lambda data: codec.lz4_encode(data, 1)),
    "zstd": (4, codec.zstd_encode),
}


def encode_varint(value):
    encoded = bytearray()
    encode_varint_py(value, encoded.append)
    return bytes(encoded)


def prefix_length(data):
    return encode_varint(-1) if data is None else encode_varint(len(data)) + data


def encode_record(delta, value, key=None, headers=()):
    """`delta` is both the timestamp delta and the offset delta."""
    fields = [b"\0", encode_varint(delta), encode_varint(delta), prefix_length(key), prefix_length(value)]
    fields.append(encode_varint(len(headers)))
    fields += [prefix_length(name) + prefix_length(header_value) for name, header_value in headers]
    return prefix_length(b"".join(fields))


def encode_batch(base_offset, records, codec_name="none", flags=0, producer_id=-1, leader_epoch=0, corrupt=bytes):
    """Applies `corrupt` to the compressed `records` before computing the checksum, so that the checksum is valid."""
    codec_id, compress = CODECS[codec_name]
    last_delta = max(len(records) - 1, 0)
    timestamps = (BASE_TIMESTAMP_MS, BASE_TIMESTAMP_MS + last_delta)
    body = struct.pack(">hiqqqhii", flags | codec_id, last_delta, *timestamps, producer_id, 0, 0, len(records))
    body += corrupt(bytes(compress(b"".join(records))))
    return struct.pack(">qiibI", base_offset, len(body) + 9, leader_epoch, 2, calc_crc32c(body)) + body


def poll_batches(data, offset=0, aborted_transactions=()):
    """Passes the batches in `data` through a FetchQueue. Yields each poll's result, and checks the lag after it."""
    queue = FetchQueue(ReadPosition(offset, "id"))
    batches = split_batches(data, offset, aborted_transactions)
    end_offset = batches[-1].next_offset
    queue.add_batches(FetchResult(batches, end_offset, end_offset))
    while result := queue.poll_records(8192):
        assert queue.get_lag().unread_count == end_offset - result.next_position.offset
        yield result
    queue.update_end_offsets(end_offset, end_offset)  # Compilation may have taken so long that the offsets are stale.
    assert queue.queued_bytes == 0
    assert queue.get_lag().is_drained
