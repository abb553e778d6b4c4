"""Restores integer ids that pandas or a spreadsheet has formatted as numbers: `17850.0` or `17,850` for `17850`."""

from typing import Any

import numpy as np

from streamer.errors import AmbiguousInputError
from streamer.formats.errors import INEXACT_ID, RowErrors
from streamer.formats.values.raw import Column, PythonColumn, has_any_byte, import_arrow, is_arrow_string
from streamer.messages import Suggestion

_SEPARATOR_BYTES = b".,+ \xa0\xaf"  # Includes the last UTF-8 byte of the two no-break spaces.
_INTEGRAL_FLOAT = r"^(-?(?:0|[1-9]\d*))(?:\.0+|,00?)$"
_GROUPED_INTEGER = r"^[1-9]\d{0,2}([, \x{a0}\x{202f}]\d{3})+$"
_SEPARATED_DIGITS = r"^-?\d+([., \x{a0}\x{202f}]\d+)+$"
_SCIENTIFIC_NOTATION = r"^\d([.,]\d*)?[eE]\+\d+$"


class NumericIdNormalizer:
    """Applies the `id_spelling` setting to the id columns of one input.

    With `auto`, number formatting is removed only while the data is consistent with a column of integers. Evidence
    against that raises AmbiguousInputError, because earlier batches or the other stream may already be normalized.
    """

    def __init__(self, id_spelling: str) -> None:
        self._id_spelling = id_spelling
        # For each field, the first id that was normalized, and the first one with separators that is no integer.
        self._formatted_examples: dict[str, str] = {}
        self._literal_examples: dict[str, str] = {}

    def normalize_ids(self, ids: Column, field_name: str, errors: RowErrors, is_text_or_frame: bool) -> Column:
        """Returns `ids` without number formatting. Adds an error for each id that has lost digits to an exponent."""
        if self._id_spelling == "exact" or (self._id_spelling == "auto" and not is_text_or_frame):
            return ids
        if not isinstance(ids, PythonColumn):
            return self._normalize_strings(ids, field_name, errors) if is_arrow_string(ids) else ids
        value_types = set(map(type, ids))
        if str not in value_types:
            return ids
        has_only_strings = value_types <= {str, type(None)}
        pa, _ = import_arrow()
        try:
            strings = pa.array(ids if has_only_strings else list(map(_keep_string, ids)), pa.string())
        except UnicodeEncodeError:
            strings = pa.array(list(map(_keep_ascii_string, ids)), pa.string())
            has_only_strings = False
        normalized = self._normalize_strings(strings, field_name, errors)
        if has_only_strings:
            return normalized
        return [value if text is None else text for value, text in zip(ids, normalized.to_pylist(), strict=True)]

    def _normalize_strings(self, ids: Column, field_name: str, errors: RowErrors) -> Column:
        if not has_any_byte(ids, _SEPARATOR_BYTES):
            return ids
        _, compute = import_arrow()
        encoded = ids.dictionary_encode()
        spellings = normalized = encoded.dictionary
        if (is_rounded := compute.match_substring_regex(spellings, _SCIENTIFIC_NOTATION)).true_count:
            cause = f"{field_name} was saved with an exponent and has lost digits: save it as text"
            errors.add(np.array(is_rounded.take(encoded.indices).fill_null(False)), INEXACT_ID, cause)
        if (is_grouped := compute.match_substring_regex(spellings, _GROUPED_INTEGER)).true_count:
            normalized = compute.if_else(is_grouped, compute.replace_substring_regex(spellings, r"\D", ""), spellings)
        normalized = compute.replace_substring_regex(normalized, _INTEGRAL_FLOAT, r"\1")
        if self._id_spelling == "auto":
            self._require_integer_column(spellings, normalized, field_name)
        return normalized.take(encoded.indices)

    def _require_integer_column(self, spellings: Column, normalized: Column, field_name: str) -> None:
        """Raises AmbiguousInputError if the separators may be part of the ids. `spellings` has no duplicates."""
        _, compute = import_arrow()
        is_formatted = compute.not_equal(spellings, normalized)
        if is_formatted.true_count:
            self._formatted_examples.setdefault(field_name, spellings.filter(is_formatted)[0].as_py())
        if (is_literal := compute.match_substring_regex(normalized, _SEPARATED_DIGITS)).true_count:
            self._literal_examples.setdefault(field_name, spellings.filter(is_literal)[0].as_py())
        if field_name in self._formatted_examples and field_name in self._literal_examples:
            raise _build_error(field_name, self._formatted_examples[field_name], self._literal_examples[field_name])
        if is_formatted.true_count and len(counts := normalized.value_counts()) < len(spellings):
            merged_id = counts.field("values").filter(compute.greater(counts.field("counts"), 1))[0]
            raise _build_error(field_name, *spellings.filter(compute.equal(normalized, merged_id))[:2].to_pylist())


def _keep_string(value: Any) -> str | None:
    return value if type(value) is str else None


def _keep_ascii_string(value: Any) -> str | None:
    return value if type(value) is str and value.isascii() else None


def _build_error(field_name: str, first_id: str, second_id: str) -> AmbiguousInputError:
    return AmbiguousInputError(
        t"{field_name} is {first_id!r} in one row and {second_id!r} in another, so the ids may be text or formatted "
        t"numbers. To keep each id as it is written, give {Suggestion('id_spelling', 'exact')}. To read 30.0 and "
        t"1,030 as 30 and 1030, give {Suggestion('id_spelling', 'loose')}"
    )
