"""Parses messages into Python values."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from streamer.formats import limits
from streamer.formats.errors import NOT_JSON, TOO_LARGE, UNDECODABLE, InvalidValueError, RowError, RowErrors
from streamer.formats.scanning import snowplow
from streamer.formats.scanning.records import Record, UnreadableMessage
from streamer.formats.scanning.tape import ScannedColumn
from streamer.messages import Suggestion, UserMessage
from streamer.settings import Settings

_PROBE_MESSAGE_COUNT = 8  # These are parsed first. If most unscanned messages are valid, they already show it.
# AWS Glue's header is a version byte, a compression byte and a UUID.
_GLUE_PREFIXES = (b"\3\0", b"\3\5")
_GLUE_HEADER_BYTES = 18
_GLUE_CAUSE = "the message is framed for the AWS Glue Schema Registry: only JSON and Confluent's framing can be read"
_APICURIO_CAUSE_TEMPLATE = (
    "the message has {}: let the producer write a content id of 4 bytes and no headers, and set schema_registry to "
    "Apicurio's /apis/ccompat/v7"
)


def get_message_parser(settings: Settings) -> Callable[[Any], Any]:
    """Returns the function that parses one message in the configured format."""
    return snowplow.parse_event if snowplow.PRESET in (settings.format, settings.list_format) else orjson.loads


def parse_messages(values: Sequence[Any], errors: RowErrors, parse: Callable[[Any], Any] = orjson.loads) -> list[Any]:
    """Returns the parsed messages. A tombstone gives None. So does an invalid message, which is added to `errors`."""
    with suppress(TypeError, ValueError):
        if max(map(len, values), default=0) <= limits.MAX_MESSAGE_BYTES:
            return list(map(parse, values))
    parsed: list[Any] = [None] * len(values)
    for index, value in enumerate(values):
        if value is None:
            continue
        if isinstance(value, UnreadableMessage):
            errors[index] = RowError(value.reason, value.cause)
            continue
        if len(value) > limits.MAX_MESSAGE_BYTES:
            errors.add([index], TOO_LARGE, f"the message is larger than {limits.MAX_MESSAGE_BYTES} bytes")
            continue
        try:
            parsed[index] = parse(value)
        except orjson.JSONDecodeError as error:
            errors[index] = _build_json_error(value, error)
        except InvalidValueError as error:
            errors[index] = RowError(error.reason, error.cause)
    return parsed


def confirm_scan(
    scanned: ScannedColumn,
    get_message: Callable[[int], Any],
    errors: RowErrors,
    parse: Callable[[Any], Any] = orjson.loads,
) -> bool:
    """Parses the messages that the scanner left to the parser, and adds their errors to `errors`.

    If one of them is valid, the scan is incomplete: returns False, and adds no error.
    """
    unscanned_rows = np.flatnonzero(scanned.node_indices == 0)
    if not len(unscanned_rows):
        return True
    parse_errors = RowErrors()
    for rows in (unscanned_rows[:_PROBE_MESSAGE_COUNT], unscanned_rows[_PROBE_MESSAGE_COUNT:]):
        group_errors = RowErrors()
        parsed = parse_messages(list(map(get_message, rows.tolist())), group_errors, parse)
        if any(message is not None for message in parsed):
            return False
        parse_errors.add_element_errors(group_errors, rows)
    errors.update(parse_errors)
    return True


def diagnose_foreign_framing(records: Sequence[Record], errors: RowErrors) -> None:
    """Replaces the error of each unparsable message that has the framing of AWS Glue or Apicurio."""
    for index, error in errors.items():
        if error.reason not in (NOT_JSON, UNDECODABLE) or not isinstance(value := records[index].value, bytes):
            continue
        if value.startswith(_GLUE_PREFIXES) and len(value) >= _GLUE_HEADER_BYTES:
            errors[index] = RowError(UNDECODABLE, _GLUE_CAUSE)
        elif any(name.startswith("apicurio.value.") for name, _ in records[index].headers or ()):
            errors[index] = RowError(
                UNDECODABLE, _APICURIO_CAUSE_TEMPLATE.format("its schema id in an Apicurio header")
            )
        elif value.startswith(bytes(5)) and any(value[5:9]):
            errors[index] = RowError(
                UNDECODABLE, _APICURIO_CAUSE_TEMPLATE.format("a schema id of 8 bytes, as Apicurio 2 writes it")
            )


def _build_json_error(value: bytes | str, error: orjson.JSONDecodeError) -> RowError:
    # orjson raises one exception type for all syntax errors, so only its text tells them apart.
    if "depth" in error.msg or "recursion" in error.msg:
        return RowError(TOO_LARGE, f"the message is nested more than {limits.MAX_NESTING_DEPTH} deep")
    if "surrogate" in error.msg and isinstance(value, str):
        suggestion = Suggestion("encoding", "cp1252")
        return RowError(NOT_JSON, UserMessage(t"the line has undecodable bytes: name the encoding, as in {suggestion}"))
    if isinstance(value, bytes) and value.count(b"\t") == len(snowplow.COLUMNS) - 1:
        suggestion = Suggestion("format", snowplow.PRESET)
        return RowError(
            NOT_JSON, UserMessage(t"the message is not JSON, but looks like Snowplow's TSV: give {suggestion}")
        )
    if value[:1] in (b"\0", b"\1"):
        return RowError(
            UNDECODABLE, "the message is not JSON, and starts with a Schema Registry magic byte: set schema_registry"
        )
    return RowError(NOT_JSON, f"the message is not JSON: {error.msg}")
