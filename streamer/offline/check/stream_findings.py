"""Prints how each stream of a sample is read: its fields, event types, segments and timestamps."""

import math
import reprlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamer.columnar.columns import Array
from streamer.event_time.progress import SHORT_WINDOW_MESSAGES
from streamer.formats.decoding.event_types import IGNORED, EventClassifier
from streamer.formats.mapping.layout import ARRAY_FIELDS, Layout
from streamer.formats.mapping.paths import FieldPath, format_paths
from streamer.formats.mapping.rows import Rows
from streamer.formats.values import raw
from streamer.model.events import (
    ERASURE,
    INTERACTIONS,
    IRRELEVANT,
    LABEL_SEPARATOR,
    MAX_LATENESS_MS,
    MIN_TIMESTAMP,
    RELEVANT,
    InteractionBatch,
    RecommendationBatch,
)
from streamer.offline.check.sample import Sample
from streamer.offline.printer import Printer
from streamer.settings import Settings
from streamer.settings.epochs import EPOCH_UNITS, infer_epoch_unit
from streamer.wall_time import format_timestamp

_KIND_DESCRIPTIONS = {
    RELEVANT: "relevant",
    IRRELEVANT: "history only",
    ERASURE: "erases the user",
    IGNORED: "ignored",
}
_ALWAYS_SHOWN_FIELDS = ("user_id", "timestamp", "request_id")
_EXAMPLE_EVENT_COUNT = 3
_MAX_EXAMPLE_LENGTH = 72
_MAX_SHARE_COUNT = 8
_TIME_UNIT_SAMPLE_SIZE = 1000
_TOLERATED_LATE_SHARE = 0.001

type _ParsedChunks = list[tuple[Layout, Rows]]


def print_stream_findings(printer: Printer, sample: Sample, stream: str, settings: Settings) -> list[str]:
    """Prints how `stream` is read, and returns the warnings."""
    parsed = [(reader.layouts[stream], rows[stream]) for reader, rows in sample.parsed if len(rows.get(stream, ()))]
    if not parsed:
        return []
    printer.print_table(["field", "read from", "example", "present"], _describe_fields(parsed), 3)
    printer.print_line()
    batches_by_source = [[chunk.get_events(stream) for chunk in chunks] for chunks in sample.decoded.values()]
    batches = [batch for source_batches in batches_by_source for batch in source_batches if len(batch)]
    if batches:
        for line in _format_events(batches[0][:_EXAMPLE_EVENT_COUNT], settings):
            printer.print_line(f"  {line}")

    warnings = _print_event_types(printer, parsed, settings) if stream == INTERACTIONS else []
    if list_batches := [batch for batch in batches if isinstance(batch, RecommendationBatch)]:
        warnings += _print_segments(printer, RecommendationBatch.concat(list_batches), settings)

    unit_counts = sum((_count_time_units(layout, rows) for layout, rows in parsed), Counter())
    printer.print_line(f"time unit: {_format_shares(unit_counts)}")
    local_times = [
        chunk.local_timestamps.get(stream, np.empty(0)) for chunks in sample.decoded.values() for chunk in chunks
    ]
    if local_count := sum(np.count_nonzero(timestamps > MIN_TIMESTAMP) for timestamps in local_times):
        local_share = local_count / sum(map(len, batches))
        printer.print_line(f"time zone: {local_share:.1%} have none, and are read as {settings.input_timezone}")

    timestamps_by_source = [np.concatenate([batch.time for batch in batches]) for batches in batches_by_source]
    timestamps_by_source = [timestamps for timestamps in timestamps_by_source if len(timestamps)]
    return warnings + _print_disorder(printer, stream, timestamps_by_source, sample.is_from_kafka, settings)


def _describe_fields(parsed: _ParsedChunks) -> Iterator[list[str]]:
    """Yields a table row for each field: its name, its paths, an example, and the share of rows that have it."""
    first_layout, _ = parsed[0]
    row_count = sum(len(rows) for _, rows in parsed)
    for name, configured_paths in (first_layout.fields | first_layout.labels).items():
        present_count = 0
        example = ""
        used_paths = dict[FieldPath, None]()
        for layout, rows in parsed:
            paths = (layout.fields | layout.labels)[name]
            is_present = rows.compute_presence_mask(paths)
            present_count += int(is_present.sum())
            used_paths |= dict.fromkeys(path for path in paths if rows.compute_presence_mask([path]).any())
            if is_present.any() and not example:
                first_row = rows.filter_rows(np.arange(len(rows)) == is_present.argmax())
                example = _format_value(first_row, paths, name in ARRAY_FIELDS)
        if present_count or name in (*first_layout.user_mapped, *first_layout.labels, *_ALWAYS_SHOWN_FIELDS):
            source = format_paths(*(used_paths or configured_paths))
            yield [name, source, example[:_MAX_EXAMPLE_LENGTH], f"{present_count / row_count:.1%}"]


def _format_value(row: Rows, paths: tuple[FieldPath, ...], is_array: bool) -> str:
    """Formats the value at `paths` in `row`, which holds one row."""
    if is_array and (arrays := row.read_arrays(paths, raw.flatten_elements)):
        lengths, elements = arrays
        if lengths[0] >= 0:
            return reprlib.repr(raw.to_list(elements))
    column = row.read_column(paths)
    return "" if column is None else reprlib.repr(raw.to_display_values(column)[0])


def _format_events(batch: InteractionBatch | RecommendationBatch, settings: Settings) -> Iterator[str]:
    for index, (user_id, request_id) in enumerate(zip(batch.user.tolist(), batch.request.tolist(), strict=True)):
        event = batch[index : index + 1]
        if isinstance(event, InteractionBatch):
            details = f"item={event.item.tolist()[0]!r} ({_KIND_DESCRIPTIONS[event.kind[0]]})"
        else:
            labels = zip(settings.labels, event.labels.tolist()[0].split(LABEL_SEPARATOR), strict=False)
            items = f"items={reprlib.repr(event.items.values.tolist())}"
            details = " ".join([items, *(f"{name}={value!r}" for name, value in labels)])
        timestamp = format_timestamp(int(event.time[0]))
        yield f"{timestamp} user={user_id or None!r} request={request_id or None!r} {details}"


def _format_shares(counts: Counter[str]) -> str:
    shares = [f"{name} {count / counts.total():.1%}" for name, count in counts.most_common(_MAX_SHARE_COUNT)]
    if len(counts) > _MAX_SHARE_COUNT:
        shares.append(f"and {len(counts) - _MAX_SHARE_COUNT:,} more")
    return ", ".join(shares)


def _print_event_types(printer: Printer, parsed: _ParsedChunks, settings: Settings) -> list[str]:
    counts = Counter[str]()
    for layout, rows in parsed:
        event_types = rows.read_categorical(layout.fields["event"])
        counts.update(event_types.categories[code] for code in event_types.codes.tolist())
    kinds = dict(zip(counts, map(EventClassifier(settings).classify_event, counts), strict=True))
    described_counts = {
        f"{name or 'none'} ({_KIND_DESCRIPTIONS[kinds[name]]})": count for name, count in counts.items()
    }
    printer.print_line(f"events: {_format_shares(Counter(described_counts))}")
    warnings = [
        f"the event {name!r} counts as an interaction: if it is only a view, add it to ignore_events"
        for name, kind in kinds.items()
        if kind != IGNORED and "impression" in name.lower()
    ]
    if settings.relevant_events and RELEVANT not in kinds.values():
        warnings.append("no event is among relevant_events, so no list can be credited: check that setting")
    return warnings


def _print_segments(printer: Printer, lists: RecommendationBatch, settings: Settings) -> list[str]:
    list_counts = Counter(labels.replace(LABEL_SEPARATOR, "/") for labels in lists.labels.tolist())
    printer.print_line(f"segments: {_format_shares(list_counts)}")
    if len(list_counts) <= settings.max_segments:
        return []
    return [
        f"the lists have {len(list_counts):,} segments, more than max_segments: remove a field from labels, or raise "
        "max_segments"
    ]


def _count_time_units(layout: Layout, rows: Rows) -> Counter[str]:
    column = rows.read_column(layout.fields["timestamp"])
    unit_counts = Counter[str]()
    values: list[Any] = [None] * len(rows) if column is None else raw.to_display_values(column)
    for value in values[:_TIME_UNIT_SAMPLE_SIZE]:
        try:
            unit_counts[f"epoch {EPOCH_UNITS[infer_epoch_unit(float(value))]}"] += 1
        except TypeError, ValueError, OverflowError:
            unit_counts["absent" if value in (None, "") else "date and time"] += 1
    return unit_counts


def _print_disorder(
    printer: Printer, stream: str, timestamps_by_source: list[Array], is_from_kafka: bool, settings: Settings
) -> list[str]:
    """Prints how far the events are out of order. Warns only if that loses events or feedback."""
    if not timestamps_by_source:
        return []
    delays_ms = np.concatenate([_compute_delays(timestamps) for timestamps in timestamps_by_source])
    high_quantile_seconds = float(np.quantile(delays_ms, 1 - _TOLERATED_LATE_SHARE)) / 1000
    printer.print_line(
        f"disorder: {(delays_ms > 0).mean():.1%} of events follow later ones; {1 - _TOLERATED_LATE_SHARE:.1%} are "
        f"within {high_quantile_seconds:,.3f}s, and all within {delays_ms.max() / 1000:,.3f}s"
    )
    late_share = float((delays_ms > settings.lateness).mean())
    if late_share <= _TOLERATED_LATE_SHARE:
        return []
    fix = f"set lateness to {math.ceil(high_quantile_seconds)}s"
    if not is_from_kafka:
        fix += " if Kafka has them in this order (replay and backfill sort them)"
    grace_ms = settings.feedback_grace if stream == INTERACTIONS else MAX_LATENESS_MS
    lost_share = float((delays_ms > settings.lateness + grace_ms).mean())
    if lost_share > _TOLERATED_LATE_SHARE:
        consequence = "may miss their lists" if stream == INTERACTIONS else "are dropped"
        return [f"{lost_share:.1%} of {stream} are so far out of order that they {consequence}: {fix}"]
    printer.print_line(f"{late_share:.1%} are late. They still count; for exact metric values, {fix}")
    return []


def _compute_delays(timestamps: Array) -> Array:
    """Returns how far, in ms, each event is behind the event time that the worker would have reached before it."""
    if len(timestamps) <= SHORT_WINDOW_MESSAGES:
        return np.asarray(np.maximum.accumulate(timestamps) - timestamps)
    progress = np.median(np.lib.stride_tricks.sliding_window_view(timestamps[:-1], SHORT_WINDOW_MESSAGES), axis=1)
    return np.asarray(np.maximum(np.maximum.accumulate(progress) - timestamps[SHORT_WINDOW_MESSAGES:], 0))
