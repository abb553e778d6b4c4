"""Reads parsed or scanned messages into event batches, and rejects those that are not objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streamer.columnar.columns import Array
from streamer.formats.decoding.fields import DecodeContext
from streamer.formats.decoding.reader import EventReader
from streamer.formats.decoding.results import DecodedBatch
from streamer.formats.errors import WRONG_TYPE, InvalidValueError, RowErrors
from streamer.formats.mapping.paths import ALL_ELEMENTS, VALUE_ROOT, FieldPath
from streamer.formats.mapping.rows import Rows
from streamer.formats.scanning.tape import ARRAY, OBJECT, ScannedColumn
from streamer.formats.values import raw
from streamer.formats.values.raw import Column

# The limits on how much is parsed at a time. A small chunk fits in the CPU cache and holds the GIL only briefly.
CHUNK_MESSAGE_COUNT = 2000
CHUNK_BYTES = 200_000


def read_objects(
    reader: EventReader,
    roots: dict[FieldPath, Column],
    context: DecodeContext,
    errors: RowErrors,
    raw_values: Sequence[Any] | Array,
) -> DecodedBatch:
    """Decodes the messages in `roots`. `errors` has their parse errors.

    `raw_values` has the input of each message. None marks a tombstone, which is skipped.
    """
    return reader.read_messages(select_object_rows(reader, roots, errors, raw_values), len(raw_values), context, errors)


def select_object_rows(
    reader: EventReader, roots: dict[FieldPath, Column], errors: RowErrors, raw_values: Sequence[Any] | Array
) -> Rows:
    """Returns a row for each message that is an object, or an array if the mapping reads events from one.

    Adds the other messages to `errors`, except tombstones.
    """
    messages = roots[VALUE_ROOT,]
    rows = Rows(dict(roots), np.arange(len(messages)))
    allows_arrays = any((VALUE_ROOT, ALL_ELEMENTS) in layout.event_arrays for layout in reader.layouts.values())
    is_object = _compute_object_mask(messages, allows_arrays)
    if is_object.all():
        return rows
    invalid_indices = np.flatnonzero(~is_object)
    for index, message in zip(invalid_indices.tolist(), raw.take_rows(messages, invalid_indices), strict=True):
        if raw_values[index] is not None:
            cause = "is null" if message is None else InvalidValueError.from_wrong_type(message, "an object").cause
            errors.add([index], WRONG_TYPE, f"the message {cause}")
    return rows.filter_rows(is_object)


def _compute_object_mask(messages: list[Any] | ScannedColumn, allows_arrays: bool) -> Array:
    if isinstance(messages, ScannedColumn):
        return messages.match_kinds(OBJECT | ARRAY if allows_arrays else OBJECT)
    message_types = set(map(type, messages))
    if message_types == {dict}:
        return np.ones(len(messages), bool)
    allowed_types = {
        message_type
        for message_type in message_types
        if issubclass(message_type, Mapping) or (message_type is list and allows_arrays)
    }
    return np.array([type(message) in allowed_types for message in messages], bool)
