"""Holds many records in one buffer, indexed by arrays. A record becomes a Python object only when it is accessed."""

import struct
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, Self

import numpy as np
from aiokafka.record.default_records import DefaultRecordBatch

from streamer.columnar.buffers import join_padded
from streamer.columnar.columns import Array
from streamer.columnar.intrinsics import load_byte, to_signed, to_unsigned
from streamer.columnar.jit import kernel, kernel_helper
from streamer.columnar.varint import read_zigzag
from streamer.formats.scanning.records import PackedRecords
from streamer.formats.scanning.spans import Spans
from streamer.kafka.protocol.batches import HEADER_BYTES

INT32 = struct.Struct(">i")
# Byte positions of fields in a batch header.
_ATTRIBUTES_POSITION = 22  # the low byte
_BASE_TIMESTAMP_POSITION = 27
_MAX_TIMESTAMP_POSITION = 35
RECORD_COUNT_POSITION = HEADER_BYTES - INT32.size
# Bits of a batch's attributes.
CODEC_MASK = 7
_LOG_APPEND_TIME_FLAG = 8

NO_TIMESTAMP = -1
# Rows of a RecordBuffer's index, which has one column per record. All but the first two are byte positions.
_OFFSET, _TIMESTAMP, _VALUE_START, _VALUE_END, _BATCH_START, _RECORD_START, _RECORD_END = range(7)
# Once more than 1 in this many records were accessed, as when most are rejected, parsing all together is faster.
_BULK_PARSE_RATIO = 50


def parse_records(batch_header: Any, record_bytes: Any, record_count: int) -> list[Any]:
    """Parses uncompressed `record_bytes` with aiokafka, under a copy of `batch_header` adjusted to describe them."""
    batch_bytes = bytearray().join((batch_header, record_bytes))
    batch_bytes[_ATTRIBUTES_POSITION] &= ~CODEC_MASK
    INT32.pack_into(batch_bytes, RECORD_COUNT_POSITION, record_count)
    return list(DefaultRecordBatch(batch_bytes))


class RecordBuffer(PackedRecords):
    """Consecutive records of one partition, from one or more decompressed batches."""

    def __init__(self, data: Array, index: Array) -> None:
        self._data = data
        self._index = index
        self._access_count = 0
        self.offsets = index[_OFFSET]
        self.times = index[_TIMESTAMP]
        self.values = Spans(data, index[_VALUE_START], index[_VALUE_END])

    @classmethod
    def from_parts(cls, parts: list[Any], record_count: int) -> Self | None:
        """Indexes `parts`, which alternate between a batch's header and its uncompressed records.

        Returns None if a record is malformed or has a non-ASCII header name. aiokafka must parse such batches.
        """
        data = join_padded(parts)
        part_ends = np.fromiter(map(len, parts), np.int64, len(parts)).cumsum()
        index = np.empty((_RECORD_END + 1, record_count), np.int64)
        return cls(data, index) if _index_records(data, part_ends, index) else None

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            assert rows.step is None
            sliced = RecordBuffer(self._data, self._index[:, rows])
            sliced.scanned = self.scanned and self.scanned.take(rows)
            return sliced
        self._access_count += 1
        if _BULK_PARSE_RATIO * self._access_count > len(self):
            return self._parsed_records[rows]
        return self._parse_range(rows, rows)[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parsed_records)

    def may_have_header(self, name: str) -> bool:
        has_headers = (self._index[_RECORD_END] - self._index[_VALUE_END] > 1).any()
        return bool(has_headers) and name.encode() in self._data.tobytes()

    @cached_property
    def _parsed_records(self) -> list[Any]:
        batch_bounds = np.flatnonzero(np.diff(self._index[_BATCH_START], prepend=-1, append=-1)).tolist()
        return list(chain.from_iterable(self._parse_range(start, end - 1) for start, end in pairwise(batch_bounds)))

    def _parse_range(self, first_row: int, last_row: int) -> list[Any]:
        """Parses the records from `first_row` through `last_row`, which must belong to the same batch."""
        view = self._data.data
        batch_start = self._index[_BATCH_START, first_row]
        record_bytes = view[self._index[_RECORD_START, first_row] : self._index[_RECORD_END, last_row]]
        return parse_records(view[batch_start : batch_start + HEADER_BYTES], record_bytes, last_row - first_row + 1)


def get_record_offset(records: Sequence[Any], index: int) -> int:
    """Returns the Kafka offset of `records[index]`, without parsing a record of a RecordBuffer."""
    return int(records.offsets[index] if isinstance(records, RecordBuffer) else records[index].offset)


def count_records_before(records: Sequence[Any], offset: int) -> int:
    """Returns the number of `records` whose Kafka offset is below `offset`."""
    if isinstance(records, RecordBuffer):
        return int(records.offsets.searchsorted(offset))
    return bisect_left(records, offset, key=attrgetter("offset"))


@kernel_helper
def _add_delta(base: int, delta: int) -> int:
    """Adds modulo 2**64, as Kafka's Java client does. A producer can make the sum overflow, which must be defined."""
    return to_signed(to_unsigned(base) + to_unsigned(delta))


@kernel_helper
def _read_big_endian(data: Array, start: int, length: int) -> int:
    value = 0
    for position in range(start, start + length):
        value = value << 8 | load_byte(data, position)
    return value


@kernel_helper
def _skip_field(data: Array, position: int, record_end: int) -> tuple[int, int]:
    """Returns the size (-1 for null) of the length-prefixed key or value at `position`, and the position after it.

    For a malformed field, the returned position is past `record_end`.
    """
    size, position = read_zigzag(data, min(position, record_end))
    return size, position + max(size, 0) if -1 <= size <= record_end else record_end + 1


@kernel
def _index_records(data: Array, part_ends: Array, index: Array) -> bool:
    """Fills `index`. Returns False if a record is malformed or has a non-ASCII header name."""
    row = 0
    for part_index in range(0, len(part_ends), 2):
        position = part_ends[part_index]
        batch_start = position - HEADER_BYTES
        batch_end = part_ends[part_index + 1]
        has_log_append_time = load_byte(data, batch_start + _ATTRIBUTES_POSITION) & _LOG_APPEND_TIME_FLAG
        timestamp_position = _MAX_TIMESTAMP_POSITION if has_log_append_time else _BASE_TIMESTAMP_POSITION
        base_timestamp = _read_big_endian(data, batch_start + timestamp_position, 8)
        base_offset = _read_big_endian(data, batch_start, 8)
        for _ in range(_read_big_endian(data, batch_start + RECORD_COUNT_POSITION, 4)):
            index[_BATCH_START, row] = batch_start
            index[_RECORD_START, row] = position
            record_size, position = read_zigzag(data, position)
            if not 0 < record_size <= batch_end - position or load_byte(data, position) >= 128:
                return False
            record_end = position + record_size
            index[_RECORD_END, row] = record_end

            timestamp_delta, position = read_zigzag(data, position + 1)  # after one byte of attributes
            timestamp = base_timestamp if has_log_append_time else _add_delta(base_timestamp, timestamp_delta)
            index[_TIMESTAMP, row] = 0 if timestamp == NO_TIMESTAMP else timestamp
            offset_delta, position = read_zigzag(data, position)
            index[_OFFSET, row] = _add_delta(base_offset, offset_delta)

            _key_size, position = _skip_field(data, position, record_end)
            value_size, position = _skip_field(data, position, record_end)
            index[_VALUE_START, row] = position - value_size
            index[_VALUE_END, row] = position

            header_count, position = read_zigzag(data, min(position, record_end))
            while header_count > 0 and position < record_end:
                name_size, position = _skip_field(data, position, record_end)
                if name_size < 0 or position > record_end:
                    return False
                for name_position in range(position - name_size, position):
                    if load_byte(data, name_position) >= 128:
                        return False
                _header_value_size, position = _skip_field(data, position, record_end)
                header_count -= 1
            if header_count or position != record_end:
                return False
            row += 1
        if position != batch_end:
            return False
    return True
