"""The messages of the output topics: scores, and dead letters for rejected input.

A message's key is determined by the input, so a duplicate that is sent after a crash has the same key.
"""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.hashing import compute_fingerprints
from streamer.engine.metrics.plan import MetricPlan
from streamer.formats import limits
from streamer.formats.decoding.results import Rejection
from streamer.formats.output.json_rows import JsonCells, encode_json_cells, join_cells
from streamer.formats.output.scores import build_output_columns, encode_json_objects, split_into_blocks
from streamer.formats.scanning.records import UnreadableMessage
from streamer.kafka.producer import KafkaSink
from streamer.kafka.protocol.compression import NO_COMPRESSION
from streamer.kafka.protocol.outgoing import Message, MessageColumns, MessageObjects
from streamer.model.events import TopicPartition
from streamer.model.report import Scores
from streamer.settings import Settings

log = logging.getLogger(__name__)
_REJECTION_LOG_INTERVAL_SECONDS = 30


def encode_score_messages(
    scores: Scores, plan: MetricPlan, settings: Settings, per_item: bool
) -> Iterator[MessageColumns]:
    """Yields blocks of messages, with one message per list or, if `per_item`, per listed item.

    A key is the JSON array [request id, user id, labels, timestamp, source tag, occurrence index]. The key of an item's
    message also has its rank.
    """
    key_columns: tuple[Any, ...] = (
        scores.request,
        scores.user,
        scores.labels,
        scores.time,
        scores.source_tag,
        _compute_occurrence_indices(scores),
    )
    prefix_parts = [(b"," if index else b"[", encode_json_cells(column)) for index, column in enumerate(key_columns)]
    key_prefixes = JsonCells.from_ragged_array(join_cells(prefix_parts, b""))
    for block in split_into_blocks(scores, per_item):
        block_scores = scores[block]
        list_indices = np.arange(block.start, block.stop)
        if per_item:
            list_indices = list_indices.repeat(block_scores.items.lengths)
        key_parts = [(b"", key_prefixes.take(list_indices))]
        value_columns = build_output_columns(block_scores, plan, settings, per_item)
        if per_item:
            key_parts.append((b",", encode_json_cells(block_scores.items.values.arrays["rank"].astype(np.int64))))
        yield MessageColumns.from_columns(join_cells(key_parts, b"]"), encode_json_objects(value_columns))


def warm_up_score_encoding() -> None:
    """Compiles the kernels that encode score messages, or loads them from the cache."""
    rows = join_cells([(b"", encode_json_cells(np.zeros(1)))], b"")
    MessageColumns.from_columns(rows, rows).split_by_partition(1)[0].encode_first_batch(NO_COMPRESSION)


def _compute_occurrence_indices(scores: Scores) -> Array:
    """Returns each list's index, from 0, among the lists that differ from it only in their items.

    Such lists settle in the same step, so they are all in `scores`.
    """
    fingerprints = map(compute_fingerprints, (scores.request, scores.user, scores.labels))
    sort_keys = np.stack([*fingerprints, scores.source_tag, scores.time])
    order = np.lexsort(sort_keys)
    row_indices = np.arange(len(scores))
    is_group_start = np.append(True, np.diff(sort_keys[:, order]).any(axis=0))
    group_starts = np.maximum.accumulate(row_indices * is_group_start)
    occurrence_indices = np.empty_like(row_indices)
    occurrence_indices[order] = row_indices - group_starts
    return occurrence_indices


def build_dead_letter(partition: TopicPartition, record: Any, rejection: Rejection) -> Message:
    """Returns a copy of `record`, with headers that say where it was and why it was rejected.

    The value is truncated if it was too large to read, or if the dead letter topic refuses it in full.
    """
    topic, partition_index = partition
    header_values = {
        "topic": topic,
        "partition": partition_index,
        "offset": record.offset,
        "timestamp": record.timestamp,
        "stream": rejection.stream,
        "reason": rejection.reason,
        "cause": rejection.cause,
    }
    headers = [(f"streamer.{name}", str(value).encode(errors="replace")) for name, value in header_values.items()]
    key = f"{topic}/{partition_index}/{record.offset}".encode()
    value = record.value or b""
    if isinstance(value, UnreadableMessage):
        size_bytes = value.size_bytes
        value = value.prefix
    else:
        size_bytes = len(value)
    truncated_headers = [*headers, ("streamer.truncated_from", b"%d" % size_bytes)]
    truncated_message = Message(key, value[: limits.DEAD_LETTER_PREFIX_BYTES], truncated_headers)
    if len(value) != size_bytes:
        return truncated_message
    return Message(key, value, [*record.headers, ("streamer.key", record.key), *headers], fallback=truncated_message)


class RejectionReporter:
    """Copies rejected messages to `dead_letter_topic`, and logs them with a rate limit for each stream and reason."""

    def __init__(self, sink: KafkaSink, dead_letter_topic: str | None) -> None:
        self._sink = sink
        self._dead_letter_topic = dead_letter_topic
        self._dead_letters: list[Message] = []
        # The keys of these two are (stream, reason).
        self._next_log_at: dict[tuple[str, str], float] = {}
        self._suppressed_counts: Counter[tuple[str, str]] = Counter()

    def add_rejection(self, partition: TopicPartition, record: Any, rejection: Rejection) -> None:
        if self._dead_letter_topic:
            self._dead_letters.append(build_dead_letter(partition, record, rejection))
        now = time.monotonic()
        log_key = (rejection.stream, rejection.reason)
        if now < self._next_log_at.get(log_key, 0):
            self._suppressed_counts[log_key] += 1
            return
        self._next_log_at[log_key] = now + _REJECTION_LOG_INTERVAL_SECONDS
        suppressed_count = self._suppressed_counts.pop(log_key, 0)
        suffix = f" ({suppressed_count} similar rejections were not logged)" if suppressed_count else ""
        log.warning(
            "rejected topic %s, partition %d, offset %d as %s: %s%s",
            *partition,
            record.offset,
            rejection.reason,
            rejection.cause,
            suffix,
        )

    def send_dead_letters(self) -> None:
        if self._dead_letter_topic:
            self._sink.send(self._dead_letter_topic, MessageObjects(self._dead_letters))
            self._dead_letters = []
