"""Decodes Kafka records into event batches.

Packed records take the fast path: a scanner locates the values without creating Python objects. Other records, and
batches that the scanner cannot handle, are parsed into objects. Both paths use the same `EventReader`.
"""

import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from streamer.columnar.columns import Array
from streamer.errors import SettingsError
from streamer.formats.decoding.fields import DecodeContext
from streamer.formats.decoding.objects import CHUNK_BYTES, CHUNK_MESSAGE_COUNT, read_objects
from streamer.formats.decoding.reader import EventReader, build_layouts, concat_decoded_batches
from streamer.formats.decoding.results import DecodedBatch
from streamer.formats.errors import RowErrors
from streamer.formats.mapping.layout import collect_member_names
from streamer.formats.mapping.paths import HEADERS_ROOT, KEY_ROOT, VALUE_ROOT, FieldPath
from streamer.formats.scanning.binary import NeedsObjectsError
from streamer.formats.scanning.json_scanner import JsonScanner
from streamer.formats.scanning.parsing import confirm_scan, diagnose_foreign_framing, get_message_parser, parse_messages
from streamer.formats.scanning.records import PackedRecords, Record
from streamer.formats.scanning.tape import ScannedColumn
from streamer.formats.values.raw import Column
from streamer.formats.values.times import TimeRules
from streamer.model.events import STREAMS
from streamer.settings import Settings

if TYPE_CHECKING:
    from streamer.formats.registry.framing import FramedParser
    from streamer.formats.registry.schemas import SchemaFetcher

# A topic carries both streams or one of them.
_STREAM_COMBINATIONS = (frozenset(STREAMS), *(frozenset([stream]) for stream in STREAMS))
_SMALL_BATCH_RECORD_COUNT = 64  # A smaller batch is parsed as one chunk, whatever its size in bytes.
_SIZE_SAMPLE_RECORD_COUNT = 8


class Decoder:
    """Decodes records with the user's field mapping. Methods take the `streams` that the records' topic carries."""

    def __init__(self, settings: Settings) -> None:
        """Raises SettingsError if the mapping or the Schema Registry settings are invalid."""
        self._time_rules = TimeRules.from_settings(settings)
        self._parse_message = get_message_parser(settings)
        self.readers = {
            streams: EventReader(settings, build_layouts(settings, streams)) for streams in _STREAM_COMBINATIONS
        }
        self._mapped_roots = {
            streams: {path[0] for layout in reader.layouts.values() for path in layout.paths}
            for streams, reader in self.readers.items()
        }
        self._json_scanners = {
            streams: JsonScanner(collect_member_names(reader.layouts.values()))
            for streams, reader in self.readers.items()
        }
        self._schema_fetcher: SchemaFetcher | None = None
        self._framed_parsers: dict[tuple[frozenset[str], str], FramedParser] = {}  # By streams and path root.
        if settings.schema_registry:
            self._set_up_registry(settings)

    def close(self) -> None:
        """Shuts down the Schema Registry thread, if there is one. `decode` must not be called afterwards."""
        if self._schema_fetcher:
            self._schema_fetcher.close()

    def decode(
        self,
        records: Sequence[Record],
        streams: frozenset[str],
        now_ms: int,
        partition: int = 0,
        timestamps: Array | None = None,
    ) -> DecodedBatch:
        """Returns the events, and a rejection for each invalid message.

        `timestamps` overrides the records' Kafka timestamps. Raises RetriableDecodeError while the registry is down.
        """
        if timestamps is None:
            timestamps = get_record_timestamps(records)
        reader = self.readers[streams]
        if isinstance(records, PackedRecords):
            errors = RowErrors()
            if scanned := self._get_confirmed_scan(records, streams, errors):
                roots = self._build_roots(scanned, records, streams, errors)
                context = DecodeContext(now_ms, self._time_rules, partition, timestamps)
                with suppress(NeedsObjectsError):
                    return read_objects(reader, roots, context, errors, records.values)
        chunk_length = _choose_chunk_length(records)
        chunk_starts = range(0, len(records) or 1, chunk_length)
        decoded_chunks = []
        for start in chunk_starts:
            chunk = list(records[start : start + chunk_length])
            values = [record.value for record in chunk]
            context = DecodeContext(now_ms, self._time_rules, partition, timestamps[start : start + chunk_length])
            errors = RowErrors()
            roots = self.parse_records(chunk, values, streams, errors)
            decoded_chunks.append(read_objects(reader, roots, context, errors, values))
        return concat_decoded_batches(decoded_chunks, chunk_starts)

    def parse_records(
        self, records: Sequence[Record], values: Sequence[Any], streams: frozenset[str], errors: RowErrors
    ) -> dict[FieldPath, Column]:
        """Returns a column of the parsed `values`, and columns of the keys and headers if the mapping uses them."""
        if framed_parser := self._framed_parsers.get((streams, VALUE_ROOT)):
            messages = framed_parser.parse_records(records, values, errors)
        else:
            messages = parse_messages(values, errors, self._parse_message)
        return self._build_roots(messages, records, streams, errors)

    def scan_records(self, records: Sequence[Record], streams: frozenset[str]) -> None:
        """Sets `records.scanned` ahead of `decode`, if they can be scanned. Is thread-safe, and releases the GIL."""
        if not isinstance(records, PackedRecords) or records.scanned or self._parse_message is not orjson.loads:
            return
        if framed_parser := self._framed_parsers.get((streams, VALUE_ROOT)):
            records.scanned = framed_parser.scan_records(records)
        else:
            records.scanned = self._json_scanners[streams].scan(records.values)

    def _set_up_registry(self, settings: Settings) -> None:
        try:
            from streamer.formats.registry.framing import FramedParser
            from streamer.formats.registry.schemas import SchemaFetcher
        except ImportError as error:
            raise SettingsError(f"schema_registry needs pip install 'recsys-streamer[registry]': {error}") from None
        self._schema_fetcher = SchemaFetcher(settings)
        self._framed_parsers = {
            (streams, root): FramedParser(self._schema_fetcher, list(reader.layouts.values()), root, parse_unframed)
            for streams, reader in self.readers.items()
            for root, parse_unframed in ((VALUE_ROOT, self._parse_message), (KEY_ROOT, parse_key_or_header))
        }

    def _get_confirmed_scan(
        self, records: PackedRecords, streams: frozenset[str], errors: RowErrors
    ) -> ScannedColumn | None:
        """Returns the scanned message values, or None if the batch must be parsed into objects instead."""
        self.scan_records(records, streams)
        framed_parser = self._framed_parsers.get((streams, VALUE_ROOT))
        parse_message = framed_parser.make_message_parser() if framed_parser else self._parse_message
        scanned = records.scanned
        return scanned if scanned and confirm_scan(scanned, records.values.__getitem__, errors, parse_message) else None

    def _build_roots(
        self, messages: Column, records: Sequence[Record], streams: frozenset[str], errors: RowErrors
    ) -> dict[FieldPath, Column]:
        """Returns the columns at which mapped paths start. Also refines the `errors` of unparsable messages."""
        roots: dict[FieldPath, Column] = {(VALUE_ROOT,): messages}
        diagnose_foreign_framing(records, errors)
        if KEY_ROOT in self._mapped_roots[streams]:
            keys = [record.key for record in records]
            if framed_parser := self._framed_parsers.get((streams, KEY_ROOT)):
                roots[KEY_ROOT,] = framed_parser.parse_records(records, keys, RowErrors())
            else:
                roots[KEY_ROOT,] = list(map(parse_key_or_header, keys))
        if HEADERS_ROOT in self._mapped_roots[streams]:
            roots[HEADERS_ROOT,] = [
                {name: parse_key_or_header(value) for name, value in record.headers or ()} for record in records
            ]
        return roots


def get_record_timestamps(records: Sequence[Record]) -> Array:
    """Returns the Kafka timestamp of each record, or 0 for a record without one."""
    if isinstance(records, PackedRecords):
        return records.times
    timestamps = [record.timestamp for record in records]
    try:
        return np.frombuffer(struct.pack(f"{len(timestamps)}q", *timestamps), np.int64)
    except struct.error:  # A timestamp is None.
        return np.array([timestamp or 0 for timestamp in timestamps], np.int64)


def parse_key_or_header(value: bytes | None) -> Any:
    """Returns `value` as a string, without the quotes that a JSON serializer adds, or unchanged if it is not text."""
    if value is not None:
        with suppress(ValueError):
            return orjson.loads(value) if value.startswith(b'"') else value.decode()
    return value


def _choose_chunk_length(records: Sequence[Record]) -> int:
    """Returns the record count of equal chunks that respect CHUNK_MESSAGE_COUNT and, by a sample, CHUNK_BYTES."""
    if len(records) < _SMALL_BATCH_RECORD_COUNT:
        return _SMALL_BATCH_RECORD_COUNT
    sample = [records[index] for index in range(0, len(records), len(records) // _SIZE_SAMPLE_RECORD_COUNT)]
    mean_bytes = sum(len(record.value) for record in sample if isinstance(record.value, bytes)) / len(sample)
    chunk_count = math.ceil(len(records) * max(mean_bytes / CHUNK_BYTES, 1 / CHUNK_MESSAGE_COUNT))
    return math.ceil(len(records) / chunk_count)
