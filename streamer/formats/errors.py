"""The reasons for rejecting a row, which are Prometheus label values, and the types that record row errors."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.messages import UserMessage, join_messages

NOT_JSON = "not_json"
UNDECODABLE = "undecodable"
MALFORMED_ROW = "malformed_row"
MISSING_FIELD = "missing_field"
WRONG_TYPE = "wrong_type"
INEXACT_ID = "inexact_id"
UNREADABLE_TIME = "unreadable_time"
IMPOSSIBLE_TIME = "impossible_time"
TOO_LARGE = "too_large"
# The reasons that can apply to a Kafka message.
KAFKA_REJECTION_REASONS = (
    NOT_JSON,
    UNDECODABLE,
    MISSING_FIELD,
    WRONG_TYPE,
    INEXACT_ID,
    UNREADABLE_TIME,
    IMPOSSIBLE_TIME,
    TOO_LARGE,
)


_SUMMARIZED_CAUSE_COUNT = 3
_TYPE_DESCRIPTIONS = {dict: "an object", list: "an array", str: "text", bool: "true or false", int: "a number"}


class RowError(NamedTuple):
    """Why one row is rejected."""

    reason: str  # One of the constants above.
    cause: str  # The explanation for the user. It is a `UserMessage` if it has suggestions.
    field: str | None = None  # "timestamp" if the row's timestamp is missing or invalid.


class RowErrors(dict[int, RowError]):
    """Maps the index of each invalid row to its first error."""

    def add(self, rows: Iterable[int] | Array, reason: str, cause: str, field: str | None = None) -> None:
        """Records an error for `rows`, which are row indices or a boolean mask."""
        if isinstance(rows, np.ndarray):
            rows = (rows.nonzero()[0] if rows.dtype == bool else rows).tolist()
        error = RowError(reason, cause, field)
        for row in rows:
            self.setdefault(row, error)

    def add_element_errors(self, element_errors: RowErrors, row_indices: Array) -> None:
        """Copies the errors of elements, such as list items, to their rows. `row_indices` has each element's row."""
        for element_index, error in element_errors.items():
            self.setdefault(int(row_indices[element_index]), error)

    def compute_valid_mask(self, row_count: int) -> Array:
        """Returns a mask of the rows that have no error."""
        is_valid = np.ones(row_count, bool)
        is_valid[list(self)] = False
        return is_valid


def summarize_rejections(causes: Sequence[tuple[int, str]], location: str) -> UserMessage:
    """Lists the most frequent of `causes`, which are (row number, cause) pairs, with their counts and first rows.

    `location` precedes a row number, as "in row" does in "item_id is missing (2, first in row 7)".
    """
    first_rows = {cause: row_number for row_number, cause in reversed(causes)}
    counts = Counter(cause for _, cause in causes).most_common(_SUMMARIZED_CAUSE_COUNT)
    return join_messages(
        "; ", (t"{cause} ({count:,}, first {location} {first_rows[cause]})" for cause, count in counts)
    )


class InvalidValueError(ValueError):
    """One value is invalid. `cause` is a predicate that follows the field's name, as in "is not a number"."""

    def __init__(self, reason: str, cause: str) -> None:
        self.reason = reason
        self.cause = cause

    @classmethod
    def from_wrong_type(cls, value: object, expected: str) -> InvalidValueError:
        """Returns the error for a `value` of the wrong type. `expected` is a phrase such as "a number"."""
        if isinstance(value, InvalidValueError):  # The error replaces a cell that could not be parsed.
            return InvalidValueError(value.reason, value.cause)
        return cls(
            WRONG_TYPE, f"is {_TYPE_DESCRIPTIONS.get(type(value), f'of type {type(value).__name__}')}, not {expected}"
        )


class RetriableDecodeError(Exception):
    """A batch cannot be decoded now, as while the Schema Registry is down. No row was rejected, so retry the batch."""
