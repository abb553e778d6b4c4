"""Helpers that build messages, decode them, and convert the decoded events to tuples."""

import dataclasses
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import orjson

from streamer.columnar.columns import Columns
from streamer.formats.decoding.decoder import Decoder
from streamer.formats.decoding.results import DecodedBatch
from streamer.kafka.protocol.batches import HEADER_BYTES
from streamer.kafka.protocol.record_buffer import RecordBuffer
from streamer.model.events import INTERACTIONS, LABEL_SEPARATOR, RECOMMENDATIONS
from streamer.settings import Settings
from streamer.settings.values import DAY_MS
from tests import kafka_batches

START_MS = 1_767_225_600_000  # 2026-01-01, the default timestamp of an event.
NOW_MS = START_MS + 200 * DAY_MS
# The sets of streams that a topic or file may carry.
INTERACTION_STREAM = frozenset([INTERACTIONS])
LIST_STREAM = frozenset([RECOMMENDATIONS])
BOTH_STREAMS = INTERACTION_STREAM | LIST_STREAM


class FakeRecord(NamedTuple):
    value: bytes | None
    key: bytes | None = None
    timestamp: int | None = None
    headers: tuple = ()
    offset: int = 0


def make_record(message, **attributes):
    """Returns a Kafka record whose value is `message`, serialized as JSON unless it is bytes or None."""
    return FakeRecord(message if message is None or isinstance(message, bytes) else orjson.dumps(message), **attributes)


def pack_records(values, key=None, headers=()):
    """Returns `values` as packed records, as a worker receives them from a large fetch."""
    records = [kafka_batches.encode_record(index, value, key, headers) for index, value in enumerate(values)]
    encoded_batch = kafka_batches.encode_batch(0, records)
    return RecordBuffer.from_parts([encoded_batch[:HEADER_BYTES], encoded_batch[HEADER_BYTES:]], len(values))


def decode_as_records(messages, streams=INTERACTION_STREAM, **settings):
    """Decodes `messages`, which are records or arguments for `make_record`, with a new decoder."""
    records = [message if isinstance(message, FakeRecord) else make_record(message) for message in messages]
    return Decoder(Settings.parse(**settings)).decode(records, streams, NOW_MS)


def make_click(**fields):
    return {"user_id": "u", "item_id": "i", "timestamp": START_MS} | fields


def make_recommendation(**fields):
    return {"user_id": "u", "items": ["a", "b"], "timestamp": START_MS} | fields


def get_interaction_tuples(decoded):
    """Returns (user id, item id, timestamp, request id) for each interaction."""
    batch = decoded.interactions
    return list(zip(batch.user.tolist(), batch.item.tolist(), batch.time.tolist(), batch.request.tolist(), strict=True))


def to_nested_lists(ragged):
    values = ragged.values.tolist()
    return [values[start:end] for start, end in pairwise(ragged.offsets.tolist())]


def get_list_tuples(decoded):
    """Returns (user id, item ids, timestamp, request id, labels joined by "/") for each recommendation list."""
    batch = decoded.lists
    labels = [text.replace(LABEL_SEPARATOR, "/") for text in batch.labels.tolist()]
    columns = batch.user.tolist(), to_nested_lists(batch.items), batch.time.tolist(), batch.request.tolist(), labels
    return list(zip(*columns, strict=True))


def get_rejection_reasons(decoded):
    """Returns the rejection reason by message index."""
    return {rejection.index_in_batch: rejection.reason for rejection in decoded.rejections}


def to_comparable(value):
    """Converts a decoded batch, or a part of one, to built-in types that `==` compares bit for bit."""
    if isinstance(value, DecodedBatch):
        return list(map(to_comparable, value))
    if isinstance(value, Columns):
        return [to_comparable(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return {key: to_comparable(member) for key, member in value.items()}
    return (value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value
