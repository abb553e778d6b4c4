"""Reads the fields of one stream's rows as ids, numbers and timestamps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, StringArray
from streamer.formats.errors import IMPOSSIBLE_TIME, RowErrors
from streamer.formats.mapping.layout import Layout
from streamer.formats.mapping.rows import Rows
from streamer.formats.values.ids import read_ids
from streamer.formats.values.numbers import read_numbers
from streamer.formats.values.numeric_ids import NumericIdNormalizer
from streamer.formats.values.raw import Column
from streamer.formats.values.times import (
    AMBIGUOUS_TIMESTAMP,
    MISSING_TIMESTAMP,
    TimeRules,
    compute_out_of_range_mask,
    has_out_of_range_timestamps,
    read_timestamps,
    validate_timestamps,
)
from streamer.model.events import MIN_TIMESTAMP


class DecodeContext(NamedTuple):
    """What a reader needs to know about a batch, apart from its messages."""

    now_ms: int
    time_rules: TimeRules
    partition: int = 0
    record_timestamps: Array | None = None  # The Kafka timestamp of each message, which is 0 or less if it has none.
    null_values: Sequence[str] | None = None  # Set only for a text file or a frame, whose values are loosely typed.


class FieldReader:
    """Reads fields from `rows` at the paths in `layout`, and collects the rows' errors and repairs."""

    def __init__(self, rows: Rows, layout: Layout, context: DecodeContext, id_normalizer: NumericIdNormalizer) -> None:
        self.rows = rows
        self.layout = layout
        self.context = context
        self.errors = RowErrors()
        self.repair_masks: dict[str, Array] = {}  # The rows that were repaired, by reason.
        self.local_timestamps: Array | None = None  # As in `DecodedBatch`. Set by `read_timestamps`.
        self._id_normalizer = id_normalizer

    def read_column(self, field: str) -> Column | None:
        return self.rows.read_column(self.layout.fields[field], self.context.null_values)

    def read_ids(self, field: str) -> StringArray:
        return self.convert_to_ids(self.read_column(field), len(self.rows), field, self.errors)

    def convert_to_ids(self, column: Column | None, row_count: int, name: str, errors: RowErrors) -> StringArray:
        """Returns `column` as normalized ids. Adds invalid values to `errors`, whose causes call the column `name`."""
        if column is not None:
            column = self._id_normalizer.normalize_ids(column, name, errors, self.context.null_values is not None)
        return read_ids(column, row_count, name, errors)

    def read_numbers(self, field: str, errors: RowErrors) -> Array:
        """Returns `field` as floats, with NaN for a missing value. Adds invalid values to `errors`."""
        return read_numbers(self.read_column(field), len(self.rows), field, errors)

    def read_timestamps(self, has_request_id: Array | None = None) -> Array:
        """Returns the timestamp of each row.

        `has_request_id` marks the interactions that are feedback on a list. They are too valuable to reject for a wrong
        clock, so an out-of-range timestamp is replaced by the record's Kafka timestamp.
        """
        now_ms = self.context.now_ms
        column = self.read_column("timestamp")
        record_timestamps = self.context.record_timestamps
        if record_timestamps is not None:
            record_timestamps = record_timestamps[self.rows.message_indices]
        timestamps, is_local = read_timestamps(column, len(self.rows), self.context.time_rules, record_timestamps)
        if is_local is not None:
            self.local_timestamps = np.where(is_local, timestamps, MIN_TIMESTAMP)
        if (
            has_request_id is not None
            and record_timestamps is not None
            and has_out_of_range_timestamps(timestamps, now_ms)
        ):
            is_parsed = (timestamps > AMBIGUOUS_TIMESTAMP) & (timestamps != MISSING_TIMESTAMP)
            is_repairable = compute_out_of_range_mask(timestamps, now_ms) & ~compute_out_of_range_mask(
                record_timestamps, now_ms
            )
            is_repaired = has_request_id & is_parsed & is_repairable
            self.repair_masks[IMPOSSIBLE_TIME] = is_repaired
            timestamps = np.where(is_repaired, record_timestamps, timestamps)
        timestamps, was_future = validate_timestamps(timestamps, column, record_timestamps, now_ms, self.errors)
        if was_future is not None:
            self.repair_masks["future_time"] = was_future
        return np.ascontiguousarray(timestamps, np.int64)
