"""Recognizes nulls and arrays in the string cells of a table."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from streamer.columnar.columns import Array, compute_offsets
from streamer.formats.values.array_literals import NULL_LITERALS, ArrayLiteralError, parse_array_literal
from streamer.formats.values.raw import (
    MISSING_ARRAY,
    Column,
    PythonColumn,
    flatten_elements,
    has_any_byte,
    import_arrow,
    is_arrow_string,
    to_list,
)

SEPARATORS = ("|", ";", "\t", ",", "\n", " ")  # In order of precedence.

# An array literal starts with a bracket, a quote or the name of its type.
_LITERAL_START = r"""^(?:[\[({"']|[\w.]+\([\[{]|(?:c|set|list|List|Vector|\w*Array\w*)\()"""
_PRINTED_FRAME_END = r"dtype: \w+$|\n\d+  +\S+  +\S+$"  # The last line of a printed pandas Series or DataFrame.
_SIMPLE_WORD = r"""[^"'\\\s,;|=(){}\[\]]+"""
_SIMPLE_ELEMENT = rf"""(?:"{_SIMPLE_WORD}"|'{_SIMPLE_WORD}'|{_SIMPLE_WORD})"""
# An empty cell, or an array literal without nesting, escapes or keys.
_FLAT_LITERAL_TEMPLATE = rf"""^(?:[\[{{]\s*(?:{_SIMPLE_ELEMENT}{{separator}})*{_SIMPLE_ELEMENT}?\s*[\]}}])?$"""
_ENCLOSING_BRACKETS = r"""[\s,]*[\]}]$|^[\[{]\s*"""
_ELLIPSIS_OR_KEY = r"""\.\.\.|["']:|:\s"""
_NUMPY_SCALAR = r"np\.(?:u?int|float)\d+\(([-\d.]+)\)"
_COMMA_BEFORE_ANY_QUOTE = r"^[\[{][^'\"]*,"


def replace_null_strings(column: Column, null_values: Sequence[str]) -> Column:
    """Returns `column` with a null in place of each string that is in `null_values`."""
    if isinstance(column, PythonColumn):
        return [None if type(value) is str and value in null_values else value for value in column]
    pa, compute = import_arrow()
    if not is_arrow_string(column):
        return column
    first_bytes = b"".join(null_value.encode()[:1] for null_value in null_values)
    if has_any_byte(column, first_bytes):
        is_null = compute.is_in(column, pa.array(null_values, pa.string()))
    elif "" in null_values:
        is_null = compute.equal(compute.binary_length(column), 0)
    else:
        return column
    return compute.if_else(is_null, None, column) if is_null.true_count else column


class CellSplitter:
    """Splits cells that contain separated values, such as `a|b`, or array literals.

    If `separator` is None, the first one that is detected applies to all later columns too. With `has_phrases`, as for
    tags, a space in an array literal never separates two strings.
    """

    def __init__(self, separator: str | None, has_phrases: bool = False) -> None:
        self._separator = separator
        self._has_phrases = has_phrases

    def split_column(self, column: Column) -> tuple[Array, Column]:
        """Returns the array lengths and the elements, like `raw.flatten_elements`.

        An invalid cell becomes an array whose only element is an ArrayLiteralError.
        """
        pa, compute = import_arrow()
        if isinstance(column, PythonColumn):
            if not set(map(type, column)) <= {str, type(None)}:
                return flatten_elements([self.parse_cell(cell) if type(cell) is str else cell for cell in column])
            column = pa.array(column, pa.string())
        if not is_arrow_string(column):
            return flatten_elements(column)
        column = compute.utf8_trim_whitespace(column)
        self._separator = self._separator or _detect_separator(column)
        if not _has_literals(column):
            return _split_on_separator(column, self._separator or SEPARATORS[0])
        return self._split_literals(column)

    def _split_literals(self, column: Column) -> tuple[Array, Column]:
        """Splits with Arrow if every cell is a flat array literal, and otherwise parses each cell in Python."""
        pa, compute = import_arrow()
        if has_any_byte(column, b"("):
            column = compute.replace_substring_regex(column, _NUMPY_SCALAR, r"\1")
        # Where commas separate the elements, a space is part of an element.
        self._has_phrases |= bool(_match_pattern(column, _COMMA_BEFORE_ANY_QUOTE).true_count)
        flat_literal = _FLAT_LITERAL_TEMPLATE.replace("{separator}", r",\s*" if self._has_phrases else r"[\s,]+")
        if not _match_pattern(column, flat_literal).false_count:
            contents = compute.replace_substring_regex(column, _ENCLOSING_BRACKETS, "")
            if not _match_pattern(contents, _ELLIPSIS_OR_KEY).true_count:
                return _split_flat_literals(contents)
        arrays = [None if cell is None else self.parse_cell(cell) for cell in to_list(column)]
        lengths, flattened = flatten_elements(arrays)
        if set(map(type, flattened)) <= {str, type(None)}:
            with suppress(UnicodeEncodeError):
                flattened = pa.array(flattened, pa.string())
        return lengths, flattened

    def parse_cell(self, cell: str) -> list[Any] | dict[str, Any]:
        """Returns the array or object in `cell`. An invalid cell gives a list that contains its ArrayLiteralError."""
        cell = cell.strip()
        if not cell:
            return []
        if re.search(_PRINTED_FRAME_END, cell):
            return [ArrayLiteralError("a printed Series or frame: save its tolist(), or one row per item")]
        if re.match(_LITERAL_START, cell):
            with suppress(orjson.JSONDecodeError):
                if isinstance(parsed := orjson.loads(cell), list | dict):
                    return parsed
            try:
                values = parse_array_literal(cell, splits_on_spaces=not self._has_phrases)
            except ArrayLiteralError as error:
                if cell[0] not in "('\"":  # An id or a title may also start with one of these.
                    return [error.with_traceback(None)]
            else:
                is_container = [isinstance(value, list | dict) for value in values]
                is_quoted = cell[0] in "'\"" and cell[0] == cell[-1]
                if all(is_container) or is_quoted or len(values) == 1:
                    return values[0] if is_container == [True] else values
        return [part.strip() for part in cell.split(self._separator or SEPARATORS[0])]


def _match_pattern(column: Column, pattern: str) -> Column:
    """Returns an Arrow mask of the strings that contain a match of `pattern`."""
    _, compute = import_arrow()
    return compute.match_substring_regex(column, pattern)


def _has_literals(column: Column) -> bool:
    """Returns whether any cell looks like an array literal or a printed frame."""
    if not has_any_byte(column, b"[({\"'\n"):
        return False
    return bool(_match_pattern(column, f"{_LITERAL_START}|{_PRINTED_FRAME_END}").true_count)


def _detect_separator(column: Column) -> str | None:
    """Returns the first of SEPARATORS that occurs in `column`, ignoring cells that start with a bracket."""
    if has_any_byte(column, b"[{"):
        column = column.filter(_match_pattern(column, r"^[^\[{]"))
    return next((separator for separator in SEPARATORS if has_any_byte(column, separator.encode())), None)


def _split_flat_literals(contents: Column) -> tuple[Array, Column]:
    """Splits flat array literals. `contents` has the text between their brackets."""
    _, compute = import_arrow()
    comma_separated = compute.replace_substring_regex(contents, r"\s*,\s*|\s+", ",")
    lengths, flattened = _split_on_separator(comma_separated, ",")
    if has_any_byte(flattened, b"."):  # NumPy prints the float 40 as `40.`.
        flattened = compute.replace_substring_regex(flattened, r"^(-?\d+)\.$", r"\1")
    return lengths, compute.utf8_trim(replace_null_strings(flattened, NULL_LITERALS), "\"'")


def _split_on_separator(column: Column, separator: str) -> tuple[Array, Column]:
    """Splits each cell at `separator`, and trims the elements. An empty cell gives an empty array."""
    _, compute = import_arrow()
    arrays = compute.utf8_split_whitespace(column) if separator == " " else compute.split_pattern(column, separator)
    lengths, flattened = flatten_elements(arrays)
    is_empty_cell = np.array(compute.equal(column, "").fill_null(False))
    if is_empty_cell.any():  # Arrow splits an empty string into one empty element.
        starts = compute_offsets(np.where(lengths == MISSING_ARRAY, 0, lengths))[:-1]
        is_kept = np.ones(len(flattened), bool)
        is_kept[starts[is_empty_cell]] = False
        flattened = flattened.filter(is_kept)
        lengths = np.where(is_empty_cell, 0, lengths)
    return lengths, compute.utf8_trim_whitespace(flattened)
