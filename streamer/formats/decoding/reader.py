"""Reads parsed messages or table rows into event batches: routes each to its stream, and accounts for unused ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamer.columnar.columns import Array
from streamer.formats import limits
from streamer.formats.decoding.event_types import IGNORED, EventClassifier
from streamer.formats.decoding.fields import DecodeContext, FieldReader
from streamer.formats.decoding.interactions import read_interactions
from streamer.formats.decoding.listed_ids import ItemRules
from streamer.formats.decoding.lists import read_lists
from streamer.formats.decoding.results import DecodedBatch, Rejection
from streamer.formats.errors import TOO_LARGE, WRONG_TYPE, RowErrors
from streamer.formats.mapping.layout import ARRAY_FIELDS, Layout
from streamer.formats.mapping.paths import ALL_ELEMENTS, Condition, get_array_prefix
from streamer.formats.mapping.rows import Rows, SplitFunction
from streamer.formats.values import raw
from streamer.formats.values.cells import CellSplitter
from streamer.formats.values.numeric_ids import NumericIdNormalizer
from streamer.model.events import (
    ERASURE,
    INTERACTIONS,
    MIN_TIMESTAMP,
    RECOMMENDATIONS,
    STREAMS,
    InteractionBatch,
    RecommendationBatch,
)
from streamer.settings import Settings

_MAX_UNCHECKED_EVENT_COUNT = 16  # A message with at most this many events is never oversized.
_EMPTY_INTERACTIONS = InteractionBatch.empty()
_EMPTY_LISTS = RecommendationBatch.empty()


def build_layouts(settings: Settings, streams: frozenset[str]) -> list[Layout]:
    """Returns the layout of each of `streams`, in the order of STREAMS."""
    return [Layout.from_settings(settings, stream) for stream in STREAMS if stream in streams]


def concat_decoded_batches(chunks: Sequence[DecodedBatch], chunk_starts: Sequence[int]) -> DecodedBatch:
    """Concatenates `chunks`. `chunk_starts` has the index of each chunk's first message, to offset its rejections."""
    if len(chunks) == 1 and not chunk_starts[0]:
        return chunks[0]
    interaction_batches = [chunk.interactions for chunk in chunks if len(chunk.interactions)]
    list_batches = [chunk.lists for chunk in chunks if len(chunk.lists)]
    return DecodedBatch(
        InteractionBatch.concat(interaction_batches or [_EMPTY_INTERACTIONS]),
        RecommendationBatch.concat(list_batches or [_EMPTY_LISTS]),
        [
            rejection._replace(index_in_batch=start + rejection.index_in_batch)
            for chunk, start in zip(chunks, chunk_starts, strict=True)
            for rejection in chunk.rejections
        ],
        sum((chunk.skipped_counts for chunk in chunks if chunk.skipped_counts), Counter()),
        sum((chunk.repair_counts for chunk in chunks if chunk.repair_counts), Counter()),
        {
            stream: _concat_local_timestamps(chunks, stream)
            for stream in STREAMS
            if any(stream in chunk.local_timestamps for chunk in chunks)
        },
    )


def _concat_local_timestamps(chunks: Sequence[DecodedBatch], stream: str) -> Array:
    return np.concatenate(
        [chunk.local_timestamps.get(stream, np.full(len(chunk.get_events(stream)), MIN_TIMESTAMP)) for chunk in chunks]
    )


class _ResultBuilder:
    """Records the result of each message of a batch. One with neither an event nor a rejection counts as skipped."""

    def __init__(self, message_count: int, default_stream: str, parse_errors: RowErrors) -> None:
        """Skipped messages and `parse_errors` have no known stream, so they are counted under `default_stream`."""
        self._default_stream = default_stream
        self._is_used = np.zeros(message_count, bool)
        self._rejections = {index: Rejection(index, default_stream, *error) for index, error in parse_errors.items()}
        self._repair_counts = Counter[tuple[str, str]]()
        self._local_timestamps: dict[str, Array] = {}

    def filter_valid_events[Batch: (InteractionBatch, RecommendationBatch)](
        self, batch: Batch, fields: FieldReader
    ) -> Batch:
        """Returns the valid events of `batch`, which was read through `fields`. Records the errors and repairs."""
        stream = fields.layout.stream
        message_indices = fields.rows.message_indices
        repair_masks = fields.repair_masks
        local_timestamps = fields.local_timestamps
        self._is_used[message_indices] = True
        if fields.errors:
            invalid_messages = message_indices[list(fields.errors)].tolist()
            for index, error in zip(invalid_messages, fields.errors.values(), strict=True):
                self._rejections.setdefault(index, Rejection(index, stream, *error))
            is_valid = fields.errors.compute_valid_mask(len(batch))
            batch = batch[is_valid]
            repair_masks = {reason: mask & is_valid for reason, mask in repair_masks.items()}
            if local_timestamps is not None:
                local_timestamps = local_timestamps[is_valid]
        if local_timestamps is not None:
            self._local_timestamps[stream] = local_timestamps
        for reason, mask in repair_masks.items():
            if repair_count := int(np.count_nonzero(mask)):
                self._repair_counts[stream, reason] += repair_count
        return batch

    def reject_messages(self, message_indices: Array, stream: str, reason: str, cause: str) -> None:
        self._rejections.update({index: Rejection(index, stream, reason, cause) for index in message_indices.tolist()})

    def build_result(self, interactions: InteractionBatch, lists: RecommendationBatch) -> DecodedBatch:
        if self._rejections:
            self._is_used[list(self._rejections)] = True
        skipped_count = len(self._is_used) - int(np.count_nonzero(self._is_used))
        skipped_counts = Counter({self._default_stream: skipped_count} if skipped_count else None)
        rejections = sorted(self._rejections.values())
        return DecodedBatch(
            interactions, lists, rejections, skipped_counts, self._repair_counts, self._local_timestamps
        )


class EventReader:
    """Reads the events of one topic or file. Has a layout for each stream that the topic or file carries."""

    def __init__(
        self, settings: Settings, layouts: Sequence[Layout], has_string_arrays: bool = False, infers_ids: bool = False
    ) -> None:
        """With `infers_ids`, a list's element may be an object or a pair that contains the id.

        With `has_string_arrays`, which implies `infers_ids`, an array may be written as a string, as in a CSV cell.
        """
        self.layouts = {layout.stream: layout for layout in layouts}
        self._classifier = EventClassifier(settings)
        self._min_value = settings.min_value
        # If both streams share a source and have no filters, a message with items is a list, and any other message is
        # an interaction.
        self._fallback_stream: str | None = None
        if len(layouts) > 1:
            if not self.layouts[INTERACTIONS].conditions:
                self._fallback_stream = INTERACTIONS
            list_layout = self.layouts[RECOMMENDATIONS]
            if not list_layout.conditions:
                has_items = Condition(list_layout.fields["items"], None, False)
                self.layouts[RECOMMENDATIONS] = replace(list_layout, conditions=(has_items,))
        self._field_splitters = _make_splitters(ARRAY_FIELDS, settings, has_string_arrays)
        self._event_splitters = {
            layout.stream: _make_splitters(layout.event_arrays, settings, has_string_arrays) for layout in layouts
        }
        self._item_rules = ItemRules.from_settings(settings, infers_ids or has_string_arrays)
        self._id_normalizer = NumericIdNormalizer(settings.id_spelling)
        self._next_row_number = 0  # Orders the list fragments that have neither a rank nor a score.

    def read_messages(
        self, messages: Rows, message_count: int, context: DecodeContext, parse_errors: RowErrors | None = None
    ) -> DecodedBatch:
        """Decodes a batch of `message_count` messages. Those in neither `messages` nor `parse_errors` are skipped."""
        result = _ResultBuilder(message_count, next(iter(self.layouts)), parse_errors or RowErrors())
        rows_by_stream = self._route_messages(messages, message_count, result)
        interactions = _EMPTY_INTERACTIONS
        if interaction_rows := rows_by_stream.get(INTERACTIONS):
            interactions = self._read_interactions(interaction_rows, context, result)
        lists = _EMPTY_LISTS
        if list_rows := rows_by_stream.get(RECOMMENDATIONS):
            lists = self._read_lists(list_rows, context, result)
        return result.build_result(interactions, lists)

    def route_events(self, messages: Rows) -> dict[str, Rows]:
        """Returns the rows that each stream would read, including events of ignored types."""
        message_count = int(messages.message_indices.max(initial=-1)) + 1
        return self._route_messages(messages, message_count, _ResultBuilder(message_count, INTERACTIONS, RowErrors()))

    def explode_events(self, messages: Rows, stream: str) -> Rows:
        """Returns a row for each event of `messages`, before any filter is applied."""
        event_rows, _ = messages.explode_arrays(self._event_splitters[stream])
        return event_rows

    def read_fragments(self, messages: Rows, context: DecodeContext) -> tuple[Rows, RecommendationBatch]:
        """Returns the valid rows that are list fragments with one item, and the fragment that is read from each."""
        rows = self.route_events(messages)[RECOMMENDATIONS]
        if not rows:
            return rows, _EMPTY_LISTS
        fields = FieldReader(rows, self.layouts[RECOMMENDATIONS], context, self._id_normalizer)
        lists = read_lists(fields, self._field_splitters, self._item_rules, first_row_number=0)
        is_fragment = fields.errors.compute_valid_mask(len(lists)) & ~np.isnan(lists.rank) & (lists.items.lengths == 1)
        return rows.filter_rows(is_fragment), lists[is_fragment]

    def _read_interactions(self, rows: Rows, context: DecodeContext, result: _ResultBuilder) -> InteractionBatch:
        layout = self.layouts[INTERACTIONS]
        kinds = self._classifier.classify_column(rows.read_categorical(layout.fields["event"]))
        item_paths = layout.fields["item_id"]
        if self._item_rules.padding and item_paths and item_paths[-1][-1] is ALL_ELEMENTS:
            # The items are a history array, which may be padded. pandas saves a padded history as floats.
            padding = frozenset(item_id + suffix for item_id in self._item_rules.padding for suffix in ("", ".0"))
            kinds[rows.read_categorical(item_paths).match_categories(padding)] = IGNORED
        if IGNORED in kinds.tobytes():
            is_kept = kinds != IGNORED
            rows = rows.filter_rows(is_kept)
            kinds = kinds[is_kept]
        if not rows:
            return _EMPTY_INTERACTIONS
        fields = FieldReader(rows, layout, context, self._id_normalizer)
        return result.filter_valid_events(read_interactions(fields, kinds, self._classifier, self._min_value), fields)

    def _read_lists(self, rows: Rows, context: DecodeContext, result: _ResultBuilder) -> RecommendationBatch:
        # Row numbers start at the current time in microseconds, so that they keep increasing after a restart.
        self._next_row_number = self._next_row_number or context.now_ms * 1000
        fields = FieldReader(rows, self.layouts[RECOMMENDATIONS], context, self._id_normalizer)
        lists = read_lists(fields, self._field_splitters, self._item_rules, self._next_row_number)
        self._next_row_number += len(rows)
        return result.filter_valid_events(lists, fields)

    def _route_messages(self, messages: Rows, message_count: int, result: _ResultBuilder) -> dict[str, Rows]:
        """Returns the event rows of each stream. The fallback stream gets the messages that have no list."""
        rows_by_stream = {
            stream: self._select_events(messages, layout, result)
            for stream, layout in self.layouts.items()
            if stream != self._fallback_stream
        }
        if self._fallback_stream:
            is_routed = np.zeros(message_count, bool)
            is_routed[rows_by_stream[RECOMMENDATIONS].message_indices] = True
            unrouted_messages = messages.filter_rows(~is_routed[messages.message_indices])
            fallback_layout = self.layouts[self._fallback_stream]
            rows_by_stream[self._fallback_stream] = self._select_events(unrouted_messages, fallback_layout, result)
        return rows_by_stream

    def _select_events(self, messages: Rows, layout: Layout, result: _ResultBuilder) -> Rows:
        """Returns a row for each event in `messages` that satisfies the conditions of `layout`."""
        if not layout.event_arrays:
            return self._apply_conditions(messages, layout.conditions, layout)
        # Conditions on the message are applied before those on its events, so that fewer messages are exploded.
        event_conditions = [condition for condition in layout.conditions if any(map(get_array_prefix, condition.paths))]
        message_conditions = [condition for condition in layout.conditions if condition not in event_conditions]
        messages = self._apply_conditions(messages, message_conditions, layout)
        event_rows, mismatched_messages = messages.explode_arrays(self._event_splitters[layout.stream])
        if len(mismatched_messages):
            cause = "the message's parallel arrays of events differ in length"
            result.reject_messages(mismatched_messages, layout.stream, WRONG_TYPE, cause)
            event_rows = event_rows.filter_rows(~np.isin(event_rows.message_indices, mismatched_messages))
        if len(event_rows) > len(messages) + _MAX_UNCHECKED_EVENT_COUNT:
            oversized_messages = _find_oversized_messages(messages, event_rows, layout)
            if len(oversized_messages):
                cause = (
                    f"the message has more than {limits.MAX_EVENTS_PER_MESSAGE} events, or they share very long fields"
                )
                result.reject_messages(oversized_messages, layout.stream, TOO_LARGE, cause)
                event_rows = event_rows.filter_rows(~np.isin(event_rows.message_indices, oversized_messages))
        return self._apply_conditions(event_rows, event_conditions, layout)

    def _apply_conditions(self, rows: Rows, conditions: Sequence[Condition], layout: Layout) -> Rows:
        """Returns the `rows` that satisfy all `conditions`. An erasure passes every filter."""
        if not conditions:
            return rows
        is_kept = rows.match_conditions(conditions)
        if is_kept.all():
            return rows
        if layout.stream == INTERACTIONS:
            filtered_event_types = rows.filter_rows(~is_kept).read_categorical(layout.fields["event"])
            is_kept[~is_kept] = self._classifier.classify_column(filtered_event_types) == ERASURE
        return rows.filter_rows(is_kept)


def _make_splitters[Key](
    array_keys: Sequence[Key], settings: Settings, has_string_arrays: bool
) -> dict[Key, SplitFunction]:
    """Returns a separate split function for each array, because each may detect a different separator."""
    splits_strings = has_string_arrays or settings.item_separator
    return {
        key: CellSplitter(settings.item_separator).split_column if splits_strings else raw.flatten_elements
        for key in array_keys
    }


def _find_oversized_messages(messages: Rows, event_rows: Rows, layout: Layout) -> Array:
    """Returns the indices of the messages that exceed MAX_EVENTS_PER_MESSAGE or MAX_EXPLODED_BYTES.

    Such a message would need far more memory as events than as bytes, since each event repeats the shared fields.
    """
    event_counts = np.bincount(event_rows.message_indices, minlength=messages.message_indices.max() + 1)[
        messages.message_indices
    ]
    has_many_events = event_counts > _MAX_UNCHECKED_EVENT_COUNT
    messages = messages.filter_rows(has_many_events)
    event_counts = event_counts[has_many_events]
    shared_paths = {
        path[:end]
        for path in layout.without_version.paths
        for end in range(1, len(path) + 1)
        if ALL_ELEMENTS not in path[:end]
    }
    shared_sizes = np.zeros(len(event_counts), np.int64)
    for path in shared_paths:
        if (*path, ALL_ELEMENTS) in layout.event_arrays:
            continue
        column = messages.read_column([path])
        if isinstance(column, raw.PythonColumn):
            shared_sizes += np.array([len(value) if isinstance(value, str | list) else 0 for value in column], np.int64)
    is_oversized = (event_counts > limits.MAX_EVENTS_PER_MESSAGE) | (
        shared_sizes * event_counts > limits.MAX_EXPLODED_BYTES
    )
    return np.asarray(messages.message_indices[is_oversized])
