"""Parses Avro payloads into dicts."""

from collections.abc import Callable
from datetime import date
from io import BytesIO
from typing import Any

import fastavro
import numpy as np
import orjson

from streamer.formats.registry.schemas import SchemaDefinition
from streamer.formats.scanning.avro_scanner import AvroProgram

# Custom logical types, which replace standard ones so that fastavro's global readers for those stay unchanged.
_CLAMPED_DATE_TYPE = "streamer-date"
_LOCAL_TIMESTAMP_TYPE = "streamer-local-time"
_LOCAL_TIMESTAMP_UNITS = {"local-timestamp-millis": "ms", "local-timestamp-micros": "us", "local-timestamp-nanos": "ns"}
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_MAX_ORDINAL = date.max.toordinal()


def _read_clamped_date(epoch_days: int, *_: Any) -> date:
    """Clamps a date to Python's range, so that an out-of-range date is an error only as the event's timestamp."""
    return date.fromordinal(min(max(epoch_days + _EPOCH_ORDINAL, 1), _MAX_ORDINAL))


def _read_local_timestamp(value: int, schema: Any, _: Any) -> Any:
    """A local timestamp has no zone, so it must not be mistaken for an epoch number. datetime64 holds any value."""
    return np.datetime64(value, schema["unit"])


fastavro.read.LOGICAL_READERS[f"int-{_CLAMPED_DATE_TYPE}"] = _read_clamped_date
fastavro.read.LOGICAL_READERS[f"long-{_LOCAL_TIMESTAMP_TYPE}"] = _read_local_timestamp


def build_avro_parser(definition: SchemaDefinition, program: AvroProgram) -> tuple[Callable[[bytes], Any], int]:
    """Adds the schema to `program`. Returns the payload parser, and the schema's entry point in `program`."""
    named_schemas: dict[str, Any] = {}
    for reference_text in definition.references.values():
        fastavro.parse_schema(_simplify_schema(orjson.loads(reference_text)), named_schemas)
    # fastavro resolves references only inside a record. A record with one field is encoded exactly like that field.
    fields = [{"name": "value", "type": _simplify_schema(orjson.loads(definition.text))}]
    wrapper = fastavro.parse_schema({"type": "record", "name": "StreamerWrapper", "fields": fields}, named_schemas)
    entry_point = program.add_schema(wrapper["fields"][0]["type"], named_schemas)
    return lambda payload: fastavro.schemaless_reader(BytesIO(payload), wrapper, None)["value"], entry_point


def _simplify_schema(schema: Any) -> Any:
    """Returns `schema` without the defaults and logical types that are not needed for reading, and could fail.

    Registries accept defaults that fastavro rejects. Most logical types are slow to convert and have a narrow range.
    """
    if isinstance(schema, list):
        return list(map(_simplify_schema, schema))
    if not isinstance(schema, dict):
        return schema
    simplified = {
        key: _simplify_schema(value) for key, value in schema.items() if key not in ("default", "logicalType")
    }
    logical_type = schema.get("logicalType")
    if logical_type == "date":
        return simplified | {"logicalType": _CLAMPED_DATE_TYPE}
    if unit := _LOCAL_TIMESTAMP_UNITS.get(str(logical_type)):
        return simplified | {"logicalType": _LOCAL_TIMESTAMP_TYPE, "unit": unit}
    precision = schema.get("precision")
    scale = schema.get("scale", 0)
    has_valid_precision = isinstance(precision, int) and isinstance(scale, int) and 0 <= scale <= precision
    is_decimal = logical_type == "decimal" and has_valid_precision
    is_binary_uuid = logical_type == "uuid" and simplified.get("type") == "fixed"
    return simplified | {"logicalType": logical_type} if is_decimal or is_binary_uuid else simplified
