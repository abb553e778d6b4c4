"""Reads categorical fields, which have few distinct values: a list's labels, and an interaction's event type."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, StringArray
from streamer.formats import limits
from streamer.formats.errors import TOO_LARGE, InvalidValueError, RowErrors
from streamer.formats.values.ids import format_id
from streamer.formats.values.raw import Column, encode_dictionary
from streamer.model.events import LABEL_SEPARATOR, UNKNOWN_LABEL

_MAX_ENUMERATED_COMBINATIONS = 1024


class Categorical(NamedTuple):
    """A dictionary-encoded column: row r has the value `categories[codes[r]]`, which is empty if missing or invalid."""

    categories: list[str]
    codes: Array
    errors: dict[int, InvalidValueError]  # The error of each invalid value, by code.

    @classmethod
    def from_column(cls, column: Column | None, row_count: int) -> Categorical:
        values, codes = ([None], np.zeros(row_count, np.int64)) if column is None else encode_dictionary(column)
        categories = []
        errors = {}
        for code, value in enumerate(values):
            try:
                categories.append(_format_category(value))
            except InvalidValueError as error:
                categories.append("")
                errors[code] = error
        return cls(categories, codes, errors)

    def match_categories(self, categories: frozenset[str]) -> Array:
        """Returns a mask of the rows whose value is one of `categories`."""
        return np.array([category in categories for category in self.categories], bool)[self.codes]

    def report_errors(self, field_name: str, row_errors: RowErrors) -> None:
        """Adds each row that has an invalid value to `row_errors`."""
        if self.errors:
            for row in np.flatnonzero(np.isin(self.codes, list(self.errors))).tolist():
                error = self.errors[self.codes[row]]
                row_errors.add([row], error.reason, f"{field_name} {error.cause}")


def _format_category(value: Any) -> str:
    """Returns `value` as a trimmed string in Unicode NFC, or raises InvalidValueError."""
    text = str(value).lower() if isinstance(value, bool | np.bool_) else format_id(value).strip()
    if len(text) > limits.MAX_LABEL_CHARACTERS:
        raise InvalidValueError(TOO_LARGE, f"is longer than {limits.MAX_LABEL_CHARACTERS} characters")
    return unicodedata.normalize("NFC", text)


def join_labels(labels: Mapping[str, Categorical], row_count: int, errors: RowErrors) -> StringArray:
    """Returns each row's label values as one string, as the engine expects. Adds invalid values to `errors`."""
    columns = []
    for label_name, column in labels.items():
        column.report_errors(label_name, errors)
        columns.append(([_escape_label_value(label_name, category) for category in column.categories], column.codes))
    return join_categories(columns, row_count)


def join_categories(columns: Iterable[tuple[list[str], Array]], row_count: int) -> StringArray:
    """Joins each row's values with LABEL_SEPARATOR. Each of `columns` is a pair of categories and row codes."""
    combinations: list[tuple[str, ...]] = [()]
    combination_codes = np.zeros(row_count, np.int64)
    for categories, codes in columns:
        category_count = len(categories)
        combination_codes = combination_codes * category_count + codes
        if len(combinations) * category_count <= min(row_count, _MAX_ENUMERATED_COMBINATIONS):
            combinations = [(*prefix, category) for prefix in combinations for category in categories]
        else:  # The full product is too large, so keep only the combinations that occur.
            used_codes, combination_codes = np.unique(combination_codes, return_inverse=True)
            combinations = [
                (*combinations[code // category_count], categories[code % category_count])
                for code in used_codes.tolist()
            ]
    return StringArray.from_strings(list(map(LABEL_SEPARATOR.join, combinations)))[combination_codes]


def _escape_label_value(label_name: str, value: str) -> str:
    """Replaces what is reserved in label values. An empty `value` becomes UNKNOWN_LABEL."""
    if label_name == "model" and value == "*":  # Drift detection uses "*" for all models together.
        return "(*)"
    return value.replace(LABEL_SEPARATOR, "\N{REPLACEMENT CHARACTER}") or UNKNOWN_LABEL
