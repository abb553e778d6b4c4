"""Reads a sample of the topics or files, and keeps both the parsed messages and the events decoded from them."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamer.errors import ServiceError
from streamer.formats.decoding.decoder import Decoder
from streamer.formats.decoding.objects import CHUNK_MESSAGE_COUNT, select_object_rows
from streamer.formats.decoding.reader import EventReader
from streamer.formats.decoding.results import DecodedBatch
from streamer.formats.errors import RetriableDecodeError, RowErrors
from streamer.formats.files.event_files import EventFiles
from streamer.formats.mapping.rows import Rows
from streamer.model.events import INTERACTIONS, RECOMMENDATIONS, TopicPartition
from streamer.offline.input_stats import InputStats
from streamer.settings import Settings

_MAX_PARSED_MESSAGE_COUNT = 5000  # The parsed form is kept for about this many messages of each stream.
_PEEK_EVENT_COUNT = 10_000  # A sample smaller than this needs only the start of each file.


class SampleChunk(NamedTuple):
    """Consecutive messages of one file or partition."""

    source: str
    decoded: DecodedBatch
    rows: Rows
    reader: EventReader


@dataclass
class Sample:
    is_from_kafka: bool
    stats: InputStats
    decoded: dict[str, list[DecodedBatch]] = field(
        default_factory=dict
    )  # By file or partition, in the order of reading.
    parsed: list[tuple[EventReader, dict[str, Rows]]] = field(
        default_factory=list
    )  # A chunk's reader, and rows by stream.
    streams: set[str] = field(default_factory=set)
    time_format: str | None = None  # The order of day and month, if the dates of a file determine it.

    def __post_init__(self) -> None:
        # One stream is read before the other, and only the second may have local times.
        self.stats.zone_offset_detector.is_sampling = True

    def add_chunks(self, chunks: Iterable[SampleChunk], position_name: str, max_count: float = math.inf) -> None:
        """Adds chunks until one stream has `max_count` events, or that many messages were rejected or skipped.

        `position_name` is what a rejection's index is called in messages: "row" or "offset".
        """
        counts = Counter[str]()
        parsed_counts = Counter[str]()
        for source, decoded, rows, reader in chunks:
            self.stats.add_decoded(decoded, f"{source}, {position_name}")
            self.decoded.setdefault(source, []).append(decoded)
            rows_by_stream = reader.route_events(rows)
            row_counts = {stream: len(stream_rows) for stream, stream_rows in rows_by_stream.items()}
            if any(count and parsed_counts[stream] < _MAX_PARSED_MESSAGE_COUNT for stream, count in row_counts.items()):
                self.parsed.append((reader, rows_by_stream))
                parsed_counts.update(row_counts)
            counts.update({INTERACTIONS: len(decoded.interactions), RECOMMENDATIONS: len(decoded.lists)})
            counts["unused"] += len(decoded.rejections) + decoded.skipped_counts.total()
            if max(counts.values()) >= max_count:
                return


def sample_files(inputs: Sequence[EventFiles], sample_size: int) -> Sample:
    """Reads about the first `sample_size` events of each input."""
    sample = Sample(is_from_kafka=False, stats=InputStats(inputs[0].settings))
    for files in inputs:
        sample.streams |= files.streams
        parts = (part for path in files.paths for part in files.read(path, peek=sample_size < _PEEK_EVENT_COUNT))
        chunks = (SampleChunk(str(part.path), part.decoded, part.rows, part.reader) for part in parts)
        sample.add_chunks(chunks, "row", sample_size)
        sample.time_format = sample.time_format or files.time_format
    return sample


def sample_records(settings: Settings, records_by_partition: dict[TopicPartition, list[Any]]) -> Sample:
    """Decodes Kafka records that were already fetched."""
    sample = Sample(is_from_kafka=True, stats=InputStats(settings), streams={INTERACTIONS, RECOMMENDATIONS})
    topics_by_stream = {INTERACTIONS: settings.interactions_topic, RECOMMENDATIONS: settings.recommendations_topic}
    with closing(Decoder(settings)) as decoder:
        for (topic, partition), records in records_by_partition.items():
            streams = frozenset(stream for stream, topics in topics_by_stream.items() if topic in topics)
            try:
                sample.add_chunks(_decode_chunks(decoder, f"{topic}[{partition}]", records, streams), "offset")
            except RetriableDecodeError as error:
                raise ServiceError(str(error)) from None
    return sample


def _decode_chunks(decoder: Decoder, source: str, records: list[Any], streams: frozenset[str]) -> Iterator[SampleChunk]:
    """The index of each rejection in the result is its record's Kafka offset."""
    reader = decoder.readers[streams]
    for start in range(0, len(records), CHUNK_MESSAGE_COUNT):
        chunk = records[start : start + CHUNK_MESSAGE_COUNT]
        decoded = decoder.decode(chunk, streams, time.time_ns() // 1_000_000)
        rejections = [
            rejection._replace(index_in_batch=chunk[rejection.index_in_batch].offset)
            for rejection in decoded.rejections
        ]
        values = [record.value for record in chunk]
        rows = select_object_rows(
            reader, decoder.parse_records(chunk, values, streams, RowErrors()), RowErrors(), values
        )
        yield SampleChunk(source, decoded._replace(rejections=rejections), rows, reader)
