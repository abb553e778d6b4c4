"""Parses a record batch into records, a few megabytes at a time.

A corrupt or oversized record is replaced by a placeholder with the same offset and timestamp, whose value is an
`UnreadableMessage`. The decoder rejects the placeholder like any other invalid message, and adjacent records
are not affected.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
from aiokafka.errors import CorruptRecordException, KafkaError
from aiokafka.record.default_records import DefaultRecord, DefaultRecordBatch, DefaultRecordBatchBuilder
from aiokafka.record.util import decode_varint_py

from streamer.columnar.columns import Array
from streamer.columnar.jit import kernel
from streamer.columnar.varint import MAX_VARINT32_BYTES, decode_zigzag, read_varint32
from streamer.formats import limits
from streamer.formats.errors import TOO_LARGE, UNDECODABLE
from streamer.formats.scanning.records import UnreadableMessage
from streamer.kafka.protocol.batches import HEADER_BYTES, MAGIC_V2, RecordBatch, split_batches
from streamer.kafka.protocol.compression import CHUNK_BYTES, NO_COMPRESSION, decompress
from streamer.kafka.protocol.record_buffer import (
    CODEC_MASK,
    INT32,
    NO_TIMESTAMP,
    RECORD_COUNT_POSITION,
    RecordBuffer,
    parse_records,
)

# The records, the Kafka offset after them, and their uncompressed size in bytes.
type RecordChunk = tuple[list[Any] | DecompressedBatch, int, int]

MIN_BUFFERED_RECORDS = 100  # Fewer records are faster to parse as objects than to index in a RecordBuffer.
_MAX_CHUNK_RECORDS = 2**15
_MAX_LEGACY_BATCH_BYTES = 32 * 2**20
_CORRUPTION_ERRORS = (KafkaError, ValueError, IndexError, OverflowError)


@dataclass(slots=True)
class DecompressedBatch:
    """A complete batch whose records are parsed into objects only on iteration."""

    batch: RecordBatch
    record_bytes: bytes | memoryview
    record_count: int

    def __len__(self) -> int:
        return self.record_count

    def __iter__(self) -> Iterator[Any]:
        try:
            return iter(parse_records(self.batch.data[:HEADER_BYTES], self.record_bytes, self.record_count))
        except _CORRUPTION_ERRORS:
            return chain.from_iterable(records for records, _, _ in _read_in_chunks(self.batch))


def read_batch(batch: RecordBatch) -> Iterator[RecordChunk]:
    """Returns the records from `batch.first_offset` on. The last chunk ends at `batch.next_offset`."""
    parser = batch.parser
    # Fast path for a batch that fits in one chunk, because some producers send one batch per message.
    try:
        if type(parser) is DefaultRecordBatch and parser.base_offset >= batch.first_offset:
            payload = batch.data[HEADER_BYTES:]
            (record_count,) = INT32.unpack_from(batch.data, RECORD_COUNT_POSITION)
            codec = parser.compression_type
            record_bytes = next(decompress(codec, payload)) if codec else payload
            if len(record_bytes) < CHUNK_BYTES and 0 < record_count <= _MAX_CHUNK_RECORDS:
                records = DecompressedBatch(batch, record_bytes, record_count)
                return iter([(records, batch.next_offset, len(record_bytes))])
    except _CORRUPTION_ERRORS:
        pass  # The general path isolates the corrupt records.
    return _read_in_chunks(batch)


def concat_records(chunks: list[list[Any] | DecompressedBatch]) -> Sequence[Any]:
    """Returns a RecordBuffer if `chunks` are complete, well-formed batches with enough records, or else a list."""
    complete_batches = [chunk for chunk in chunks if type(chunk) is DecompressedBatch]
    record_count = sum(map(len, complete_batches))
    if record_count >= MIN_BUFFERED_RECORDS and record_count == sum(map(len, chunks)):
        # Python releases the GIL while it joins the parts, but only if they are all of type bytes.
        parts = [
            part for chunk in complete_batches for part in (bytes(chunk.batch.data[:HEADER_BYTES]), chunk.record_bytes)
        ]
        if record_buffer := RecordBuffer.from_parts(parts, record_count):
            return record_buffer
    return list(chain.from_iterable(chunks))


def build_sample_buffer(value: bytes) -> Sequence[Any]:
    """Returns a RecordBuffer of records that all hold `value`, as input for compiling the kernels ahead of time."""
    builder = DefaultRecordBatchBuilder(MAGIC_V2, NO_COMPRESSION, False, -1, -1, -1, CHUNK_BYTES)
    for offset in range(MIN_BUFFERED_RECORDS):
        builder.append(offset, None, None, value, [])
    (batch,) = split_batches(bytes(builder.build()), 0)
    return concat_records([records for records, _, _ in read_batch(batch)])


def _read_in_chunks(batch: RecordBatch) -> Iterator[tuple[list[Any], int, int]]:
    """The general path of `read_batch`. If the rest of the batch is unreadable, one placeholder replaces all of it."""
    offset = batch.first_offset
    try:
        for records, size in _parse_batch(batch):
            if records and records[0].offset < offset:
                records = [record for record in records if record.offset >= offset]
            if records:
                offset = min(records[-1].offset + 1, batch.next_offset)
                yield records, offset, size
        yield [], batch.next_offset, 0
    except _CORRUPTION_ERRORS as error:
        cause = f"its record batch cannot be read from offset {offset} on ({error})"
        placeholder = _create_placeholder(batch.next_offset - 1, NO_TIMESTAMP, UnreadableMessage(UNDECODABLE, cause))
        yield [placeholder], batch.next_offset, 0


def _parse_batch(batch: RecordBatch) -> Iterator[tuple[list[Any], int]]:
    """Yields lists of records, each with its uncompressed size in bytes."""
    if isinstance(batch.parser, DefaultRecordBatch):
        chunks = decompress(batch.parser.compression_type, batch.data[HEADER_BYTES:])
        for record_bytes, record_count in _align_to_records(chunks):
            if record_count:
                yield _parse_or_bisect(batch, record_bytes, record_count), len(record_bytes)
            else:
                cause = f"the message is larger than {limits.MAX_MESSAGE_BYTES} bytes"
                yield [_replace_unreadable_record(batch, record_bytes, TOO_LARGE, cause)], len(record_bytes)
    elif batch.parser:
        yield _parse_legacy_batch(batch)


def _align_to_records(chunks: Iterable[bytes]) -> Iterator[tuple[memoryview, int]]:
    """Splits `chunks` anew at record boundaries, and yields the bytes with their record count.

    A count of 0 marks the prefix of an oversized record, whose remaining bytes are skipped.
    """
    pending = memoryview(b"")
    bytes_to_skip = 0
    for chunk in chunks:
        pending = memoryview(b"".join((pending, chunk[bytes_to_skip:])))
        bytes_to_skip = max(bytes_to_skip - len(chunk), 0)
        while True:
            end, record_count = _measure_records(
                np.frombuffer(pending, np.uint8), _MAX_CHUNK_RECORDS, limits.MAX_RECORD_BYTES
            )
            if not record_count:
                if len(pending) <= limits.MAX_RECORD_BYTES:
                    break
                body_size, body_start = decode_varint_py(pending)
                end = body_start + body_size
                if end <= limits.MAX_RECORD_BYTES:
                    raise ValueError("a record has an invalid length")
            yield pending[:end], record_count
            bytes_to_skip = bytes_to_skip or max(end - len(pending), 0)
            pending = pending[end:]
    if pending:
        raise ValueError("the last record is truncated")


@kernel
def _measure_records(data: Array, max_count: int, max_record_bytes: int) -> tuple[int, int]:
    """Returns the total size and the count of up to `max_count` complete records at the start of `data`.

    Stops before a record that is larger than `max_record_bytes` or has an invalid length.
    """
    end = record_count = 0
    while record_count < max_count:
        encoded_size, body_start = read_varint32(data, end)
        body_size = decode_zigzag(encoded_size)
        if body_size < 0 or body_start + body_size > min(len(data), end + max_record_bytes):
            break
        end = body_start + body_size
        record_count += 1
    return end, record_count


def _parse_or_bisect(batch: RecordBatch, record_bytes: bytes | memoryview, record_count: int) -> list[Any]:
    """Parses the records with aiokafka. If that fails, bisects them to replace only the corrupt ones."""
    try:
        return parse_records(batch.data[:HEADER_BYTES], record_bytes, record_count)
    except CorruptRecordException, UnicodeDecodeError:
        if record_count <= 1:
            cause = "the record is corrupt, or a header name is not UTF-8"
            return [_replace_unreadable_record(batch, record_bytes, UNDECODABLE, cause)]
    middle, left_count = _measure_records(
        np.frombuffer(record_bytes, np.uint8), record_count // 2, limits.MAX_RECORD_BYTES
    )
    left_records = _parse_or_bisect(batch, record_bytes[:middle], left_count)
    return left_records + _parse_or_bisect(batch, record_bytes[middle:], record_count - left_count)


def _replace_unreadable_record(batch: RecordBatch, prefix: bytes | memoryview, reason: str, cause: str) -> Any:
    """Returns the placeholder for the record of `batch` that starts with `prefix`."""
    _record_size, position = decode_varint_py(prefix)
    timestamp_delta, position = decode_varint_py(prefix, position + 1)  # after one byte of attributes
    offset_delta, position = decode_varint_py(prefix, position)
    key_size, position = decode_varint_py(prefix, position)
    position += max(key_size, 0)
    value_size = 0
    if position + MAX_VARINT32_BYTES <= len(prefix):
        value_size, position = decode_varint_py(prefix, position)
        value_size = max(value_size, 0)
    retained_size = min(value_size, limits.DEAD_LETTER_PREFIX_BYTES) if reason == TOO_LARGE else value_size
    value = UnreadableMessage(reason, cause, value_size, bytes(prefix[position : position + retained_size]))
    header = batch.parser
    timestamp = header.max_timestamp if header.timestamp_type else header.first_timestamp + timestamp_delta
    return _create_placeholder(header.base_offset + offset_delta, timestamp, value)


def _create_placeholder(offset: int, timestamp: int, value: UnreadableMessage) -> Any:
    return DefaultRecord(offset, timestamp, 0, None, value, [])


def _parse_legacy_batch(batch: RecordBatch) -> tuple[list[Any], int]:
    """Parses a message set from before Kafka 0.11 in one chunk, because its offsets are known only at its end."""
    magic, attributes = batch.data[16:18]
    codec = attributes & CODEC_MASK
    size = len(batch.data)
    if codec:
        key_position = 26 if magic else 18  # Version 1 has an 8-byte timestamp before the key.
        (key_size,) = INT32.unpack_from(batch.data, key_position)
        compressed = batch.data[key_position + INT32.size + max(key_size, 0) + INT32.size :]
        for size in accumulate(map(len, decompress(codec, compressed))):
            if size > _MAX_LEGACY_BATCH_BYTES:
                cause = f"its batch, in a format before Kafka 0.11, is larger than {_MAX_LEGACY_BATCH_BYTES} bytes"
                return [
                    _create_placeholder(batch.next_offset - 1, NO_TIMESTAMP, UnreadableMessage(TOO_LARGE, cause))
                ], size
    return list(batch.parser), size
