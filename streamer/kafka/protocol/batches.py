"""Splits the bytes fetched from one partition into record batches, without decompressing or parsing their records.

The batch layout is specified at https://kafka.apache.org/documentation/#recordbatch.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import google_crc32c
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.legacy_records import LegacyRecordBatch

HEADER_BYTES = 61
MAGIC_V2 = 2  # the version of the batch format since Kafka 0.11; lower versions are "legacy"
_HEADER_PREFIX = struct.Struct(">8xiib")  # batchLength, partitionLeaderEpoch and magic, after baseOffset
_LOG_OVERHEAD_BYTES = 12  # baseOffset and batchLength, which batchLength does not include
_MIN_LEGACY_BATCH_BYTES = 26
_CRC_START = 21  # The CRC covers the batch from this byte on. aiokafka would take 14 times as long to compute it.
_ABORT_MARKER_TYPE = b"\0\0"


@dataclass(slots=True)
class RecordBatch:
    first_offset: int  # Earlier records are skipped, since a fetch offset may lie inside a batch.
    next_offset: int
    leader_epoch: int | None
    data: memoryview  # including the header
    parser: Any  # aiokafka's view of the batch, or None for a control batch or a batch of an aborted transaction


def split_batches(
    fetched_bytes: bytes, offset: int, aborted_transactions: Iterable[tuple[int, int]] = ()
) -> list[RecordBatch]:
    """Returns the complete batches in `fetched_bytes` that end after `offset`.

    `aborted_transactions` holds the producer id and first offset of each aborted transaction in the fetch response.
    Raises CorruptRecordException if a batch is too short or fails its CRC check.
    """
    batches = []
    view = memoryview(fetched_bytes)
    pending_aborts = sorted(aborted_transactions, key=lambda transaction: -transaction[1])  # earliest last
    aborted_producer_ids = set()
    start = 0
    while start + _HEADER_PREFIX.size <= len(fetched_bytes):
        length, leader_epoch, magic = _HEADER_PREFIX.unpack_from(fetched_bytes, start)
        end = start + _LOG_OVERHEAD_BYTES + length
        if end > len(fetched_bytes):  # A broker may truncate the last batch.
            break
        data = view[start:end]
        is_legacy = magic < MAGIC_V2
        if end - start < (_MIN_LEGACY_BATCH_BYTES if is_legacy else HEADER_BYTES):
            raise CorruptRecordException(f"the record batch at offset {offset} is too short")
        parser = LegacyRecordBatch(data, magic) if is_legacy else DefaultRecordBatch(data)
        if not (parser.validate_crc() if is_legacy else parser.crc == google_crc32c.value(data[_CRC_START:])):
            raise CorruptRecordException(f"the record batch at offset {offset} has a wrong checksum")
        next_offset = parser.next_offset
        while pending_aborts and pending_aborts[-1][1] < next_offset:
            aborted_producer_ids.add(pending_aborts.pop()[0])
        if parser.is_control_batch:
            marker = next(parser, None)  # Log compaction can remove the marker and leave an empty batch.
            if marker and (marker.key or b"")[2:4] == _ABORT_MARKER_TYPE:
                aborted_producer_ids.discard(parser.producer_id)
            parser = None
        elif aborted_producer_ids and parser.is_transactional and parser.producer_id in aborted_producer_ids:
            parser = None
        if next_offset > offset:
            known_epoch = None if is_legacy or leader_epoch < 0 else leader_epoch
            batches.append(RecordBatch(offset, next_offset, known_epoch, data, parser))
            offset = next_offset
        start = end
    return batches
