"""Reads values in the Schema Registry's wire format.

A *frame* identifies the schema: the magic byte 0 and a 4-byte id, or the magic byte 1 and a 16-byte GUID. For Protobuf,
the indices of the message type follow. The frame precedes the payload, or is in a header. A value without a frame is
plain JSON.
"""

from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import orjson
from confluent_kafka.schema_registry.serde import SchemaId

from streamer.columnar.buffers import join_padded
from streamer.columnar.columns import Array, compute_offsets
from streamer.columnar.jit import kernel
from streamer.formats import limits
from streamer.formats.errors import UNDECODABLE, InvalidValueError, RowErrors
from streamer.formats.mapping.layout import Layout, collect_member_names
from streamer.formats.registry.avro import build_avro_parser
from streamer.formats.registry.protobuf import ProtobufFile, build_field_tree
from streamer.formats.registry.schemas import SchemaDefinition, SchemaFetcher
from streamer.formats.scanning.avro_scanner import AvroProgram
from streamer.formats.scanning.binary import Program
from streamer.formats.scanning.json_scanner import JsonScanner
from streamer.formats.scanning.parsing import parse_messages
from streamer.formats.scanning.protobuf_scanner import ProtobufProgram
from streamer.formats.scanning.records import PackedRecords, Record
from streamer.formats.scanning.spans import Spans, are_bytes_equal
from streamer.formats.scanning.tape import ScannedColumn

type ParseFunction = Callable[[bytes], Any]

_ID_PREFIX_BYTES = {b"\0": 5, b"\1": 17}  # By magic byte: the size of that byte together with the id or GUID.
_MAX_CACHED_SCHEMA_COUNT = 1000
_NO_ENTRY_POINT = -1


class _CompiledSchema(NamedTuple):
    parse_payload: ParseFunction
    program: Program | None = None  # The scanner's program. None for JSON.
    entry_point: int = 0  # The schema's first row in `program`, or _NO_ENTRY_POINT if it cannot be scanned.


class FramedParser:
    """Parses or scans the values, or the keys, of the topics that have the given layouts."""

    def __init__(
        self, schema_fetcher: SchemaFetcher, layouts: Sequence[Layout], root: str, parse_unframed: ParseFunction
    ) -> None:
        """`root` is VALUE_ROOT or KEY_ROOT. `parse_unframed` parses a value that has no frame."""
        self._schema_fetcher = schema_fetcher
        self._parse_unframed = parse_unframed
        self._field_tree = build_field_tree(layouts, root)
        self._frame_header = f"__{root.removeprefix('$')}_schema_id"
        self._member_names = collect_member_names(layouts, root)
        self._json_scanner = JsonScanner(self._member_names)
        self._reset_caches()

    def scan_records(self, records: PackedRecords) -> ScannedColumn | None:
        """Scans the values that have the batch's most common format, if their schemas are already cached.

        The other values are left to the parser. Returns None if a frame may be in a header.
        """
        if records.may_have_header(self._frame_header):
            return None
        values = records.values
        schemas_by_frame = self._schemas_by_frame | {b"": _CompiledSchema(orjson.loads)}  # b"" matches any value.
        frames = list(schemas_by_frame)
        schemas = list(schemas_by_frame.values())
        frame_lengths = np.array(list(map(len, frames)))
        frame_indices = values.starts.copy()
        _match_frames(
            values.data, values.starts, values.ends, join_padded(frames), compute_offsets(frame_lengths), frame_indices
        )
        program = schemas[np.bincount(frame_indices).argmax()].program
        frame_entry_points = [
            schema.entry_point if schema.program is program else _NO_ENTRY_POINT for schema in schemas
        ]
        entry_points = np.array(frame_entry_points)[frame_indices]
        entry_points[values.ends - values.starts > limits.MAX_MESSAGE_BYTES] = _NO_ENTRY_POINT
        payload_starts = np.where(entry_points < 0, values.ends, values.starts + frame_lengths[frame_indices])
        payloads = Spans(values.data, payload_starts, values.ends)
        return program.scan(payloads, entry_points) if program else self._json_scanner.scan(payloads)

    def parse_records(self, records: Sequence[Record], values: Sequence[Any], errors: RowErrors) -> list[Any]:
        """Parses `values` like `parse_messages`. Raises RetriableDecodeError while the registry is down."""
        framed_values = list(values)
        for index, record in enumerate(records):
            for name, header in record.headers or ():
                if name == self._frame_header and header and isinstance(value := values[index], bytes):
                    framed_values[index] = header + value
        return parse_messages(framed_values, errors, self.make_message_parser())

    def make_message_parser(self) -> ParseFunction:
        """Returns a function that parses one value, which starts with its frame if it has one."""
        # These are cached from the previous value. No valid value starts with the initial frame.
        frame = b"\xff" * 32
        frame_length = 0
        parse_payload = self._parse_unframed

        def parse_message(value: bytes) -> Any:
            nonlocal frame, frame_length, parse_payload
            if not value.startswith(frame):
                if value[:1] not in _ID_PREFIX_BYTES:
                    return self._parse_unframed(value)
                frame, parse_payload = self._resolve_frame(value)
                frame_length = len(frame)
            try:
                return parse_payload(value[frame_length:])
            except Exception as error:  # Each library raises different errors for bytes that do not match the schema.
                cause = f"the message does not match its schema ({type(error).__name__})"
                raise InvalidValueError(UNDECODABLE, cause) from None

        return parse_message

    def _reset_caches(self) -> None:
        self._definitions_by_id_prefix: dict[bytes, SchemaDefinition] = {}
        self._schemas_by_frame: dict[bytes, _CompiledSchema] = {}
        self._avro_program = AvroProgram(self._member_names)
        self._protobuf_program = ProtobufProgram(self._member_names)

    def _resolve_frame(self, value: bytes) -> tuple[bytes, ParseFunction]:
        """Returns the frame at the start of `value`, and the parser of its payload. Fetches the schema if necessary."""
        id_prefix_length = _ID_PREFIX_BYTES[value[:1]]
        id_prefix = value[:id_prefix_length]
        if len(id_prefix) < id_prefix_length:
            raise InvalidValueError(UNDECODABLE, "the message is truncated within its schema id")
        schema_id = str(UUID(bytes=id_prefix[1:])) if id_prefix[0] else int.from_bytes(id_prefix[1:])
        definition = self._definitions_by_id_prefix.get(id_prefix) or self._schema_fetcher.fetch_definition(schema_id)
        if len(self._schemas_by_frame) >= _MAX_CACHED_SCHEMA_COUNT:
            self._reset_caches()
        self._definitions_by_id_prefix[id_prefix] = definition
        try:
            frame, type_indices = _parse_protobuf_frame(value) if definition.is_protobuf else (id_prefix, [])
            if frame not in self._schemas_by_frame:
                self._schemas_by_frame[frame] = self._compile_schema(definition, type_indices)
        except Exception as error:
            cause = f"cannot load the message's type from schema {schema_id}: {error!r:.200}"
            raise InvalidValueError(UNDECODABLE, cause) from None
        return frame, self._schemas_by_frame[frame].parse_payload

    def _compile_schema(self, definition: SchemaDefinition, type_indices: Sequence[int]) -> _CompiledSchema:
        if definition.is_protobuf:
            file = ProtobufFile(definition)
            parse_payload, entry_point = file.build_parser(type_indices, self._field_tree, self._protobuf_program)
            return _CompiledSchema(parse_payload, self._protobuf_program, entry_point)
        if definition.schema_type == "AVRO":
            parse_payload, entry_point = build_avro_parser(definition, self._avro_program)
            return _CompiledSchema(parse_payload, self._avro_program, entry_point)
        return _CompiledSchema(orjson.loads)


def _parse_protobuf_frame(value: bytes) -> tuple[bytes, list[int]]:
    """Returns the frame at the start of `value`, and the indices of the message type in that frame."""
    schema_id = SchemaId("PROTOBUF")
    payload = schema_id.from_bytes(BytesIO(value))
    return value[: payload.tell()], schema_id.message_indexes or [0]


@kernel
def _match_frames(
    data: Array, starts: Array, ends: Array, frames: Array, frame_offsets: Array, frame_indices: Array
) -> None:
    """Writes to `frame_indices` the first of `frames` that each message starts with, or else the last frame."""
    for message_index in range(len(frame_indices)):
        for frame_index in range(len(frame_offsets) - 1):
            frame_length = frame_offsets[frame_index + 1] - frame_offsets[frame_index]
            frame_indices[message_index] = frame_index
            start = starts[message_index]
            is_long_enough = frame_length <= ends[message_index] - start
            if is_long_enough and are_bytes_equal(data, start, frames, frame_offsets[frame_index], frame_length):
                break
