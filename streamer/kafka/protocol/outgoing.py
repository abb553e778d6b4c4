"""Outgoing messages, and their encoding as record batches.

A message goes to the partition `crc32(key) % partition_count`. Small numbers of messages are objects, which aiokafka
encodes. Large numbers are stored as columns, which a kernel encodes.
"""

import struct
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import google_crc32c
import numpy as np
from aiokafka.codec import snappy_encode
from aiokafka.producer.message_accumulator import BatchBuilder

from streamer.columnar.buffers import copy_bytes
from streamer.columnar.columns import Array, RaggedArray
from streamer.columnar.intrinsics import to_unsigned
from streamer.columnar.jit import kernel
from streamer.columnar.varint import count_zigzag_bytes, write_zigzag
from streamer.kafka.protocol.batches import MAGIC_V2
from streamer.kafka.protocol.compression import SNAPPY
from streamer.kafka.protocol.internals import EncodedBatch
from streamer.wall_time import get_wall_time_ms

_MAX_BATCH_BYTES = 3 * 2**18  # Even if Snappy expands a batch, it stays under Kafka's default limit of 1 MB.
_MAX_RECORD_OVERHEAD_BYTES = 24  # A record has four varints of up to five bytes each, and three single bytes.
_OBJECT_OVERHEAD_BYTES = 200  # the estimated memory of a Message, apart from its value and header values
# baseOffset, batchLength, partitionLeaderEpoch, magic, and the CRC of the rest of the batch
_HEADER_PREFIX = struct.Struct(">qiibI")
_PREFIX_BYTES_IN_LENGTH = 9  # batchLength includes the last three fields of the prefix.
# attributes, lastOffsetDelta, baseTimestamp, maxTimestamp, producerId, producerEpoch, baseSequence, record count
_HEADER_SUFFIX = struct.Struct(">hiqqqhii")
_CRC32_TABLE = np.array([zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)])

type OutgoingMessages = MessageObjects | MessageColumns


class Message(NamedTuple):
    key: bytes
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]] = ()
    fallback: Message | None = None  # sent instead if the broker rejects this message as too large


@dataclass(frozen=True)
class MessageObjects:
    messages: Sequence[Message]

    def __len__(self) -> int:
        return len(self.messages)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.messages[rows])

    @property
    def nbytes(self) -> int:
        value_bytes = sum(len(message.value or b"") for message in self.messages)
        header_bytes = sum(len(value or b"") for message in self.messages for _, value in message.headers)
        return value_bytes + header_bytes + _OBJECT_OVERHEAD_BYTES * len(self)

    def split_by_partition(self, partition_count: int) -> dict[int, Self]:
        groups = defaultdict(list)
        for message in self.messages:
            groups[zlib.crc32(message.key) % partition_count].append(message)
        return {partition: type(self)(messages) for partition, messages in groups.items()}

    def encode_first_batch(self, codec: int) -> BatchBuilder:
        """Returns a batch of as many leading messages as fit, and at least one."""
        batch = BatchBuilder(_MAX_BATCH_BYTES, codec)
        for key, value, headers, _ in self.messages:
            if batch.append(timestamp=None, key=key, value=value, headers=list(headers)) is None:
                break
        return batch

    def substitute_fallback(self) -> Self | None:
        """Returns a copy with the first message replaced by its fallback, or None if it has no fallback."""
        fallback = self.messages[0].fallback
        return type(self)([fallback, *self.messages[1:]]) if fallback else None


@dataclass(frozen=True)
class MessageColumns:
    """The messages at the indices `rows` of `keys` and `values`, with the same methods as MessageObjects."""

    keys: RaggedArray[Array]
    values: RaggedArray[Array]
    rows: Array

    @classmethod
    def from_columns(cls, keys: RaggedArray[Array], values: RaggedArray[Array]) -> Self:
        return cls(keys, values, np.arange(len(keys)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, rows=self.rows[rows])

    @property
    def nbytes(self) -> int:
        return len(self.keys.values) + len(self.values.values)

    def split_by_partition(self, partition_count: int) -> dict[int, Self]:
        checksums = np.empty(len(self), np.int64)
        _compute_crc32(self.keys.offsets, self.keys.values, self.rows, _CRC32_TABLE, checksums)
        # Narrow integers sort faster.
        partitions = (checksums % partition_count).astype(np.min_scalar_type(partition_count))
        groups = np.split(self.rows[np.argsort(partitions, kind="stable")], np.bincount(partitions).cumsum()[:-1])
        return {partition: replace(self, rows=rows) for partition, rows in enumerate(groups) if len(rows)}

    def encode_first_batch(self, codec: int) -> BatchBuilder:
        keys, values = self.keys, self.values
        first_row = self.rows[0]
        first_bytes = sum(int(column.offsets[first_row + 1] - column.offsets[first_row]) for column in (keys, values))
        buffer = np.empty(max(_MAX_BATCH_BYTES, first_bytes + _MAX_RECORD_OVERHEAD_BYTES), np.uint8)
        record_count, size = _write_records(keys.offsets, keys.values, values.offsets, values.values, self.rows, buffer)
        payload = snappy_encode(buffer.data[:size], xerial_blocksize=size) if codec == SNAPPY else buffer.data[:size]
        timestamp = get_wall_time_ms()
        body = _HEADER_SUFFIX.pack(codec, record_count - 1, timestamp, timestamp, -1, -1, 0, record_count) + payload
        prefix = _HEADER_PREFIX.pack(0, _PREFIX_BYTES_IN_LENGTH + len(body), -1, MAGIC_V2, google_crc32c.value(body))
        return EncodedBatch(prefix + body, record_count)

    def substitute_fallback(self) -> None:
        return None


@kernel
def _compute_crc32(key_offsets: Array, keys: Array, rows: Array, table: Array, checksums: Array) -> None:
    for index, row in enumerate(rows):
        remainder = 0xFFFFFFFF
        for position in range(to_unsigned(key_offsets[row]), to_unsigned(key_offsets[row + 1])):
            remainder = table[(remainder ^ keys[position]) & 255] ^ remainder >> 8
        checksums[index] = remainder ^ 0xFFFFFFFF


@kernel
def _write_records(
    key_offsets: Array, keys: Array, value_offsets: Array, values: Array, rows: Array, buffer: Array
) -> tuple[int, int]:
    """Encodes as many of `rows` as fit into `buffer`. Returns the record count and the number of bytes written."""
    position = 0
    for offset_delta, row in enumerate(rows):
        key_size = key_offsets[row + 1] - key_offsets[row]
        value_size = value_offsets[row + 1] - value_offsets[row]
        if position + key_size + value_size + _MAX_RECORD_OVERHEAD_BYTES > len(buffer):
            return offset_delta, position
        varint_bytes = count_zigzag_bytes(offset_delta) + count_zigzag_bytes(key_size) + count_zigzag_bytes(value_size)
        position = write_zigzag(3 + varint_bytes + key_size + value_size, buffer, position)
        buffer[position] = 0  # attributes
        buffer[position + 1] = 0  # timestamp delta
        position = write_zigzag(offset_delta, buffer, position + 2)
        position = write_zigzag(key_size, buffer, position)
        position = copy_bytes(keys, key_offsets[row], key_offsets[row + 1], buffer, position, len(buffer))
        position = write_zigzag(value_size, buffer, position)
        position = copy_bytes(values, value_offsets[row], value_offsets[row + 1], buffer, position, len(buffer))
        buffer[position] = 0  # header count
        position += 1
    return len(rows), position
