"""Detects leftover syntax, such as scores and brackets, in the strings that a cell was split into.

Only Arrow string columns are examined. `lengths` has the number of strings in each row.
"""

import re

import numpy as np

from streamer.columnar.columns import Array, compute_offsets
from streamer.errors import AmbiguousInputError
from streamer.formats.decoding.elements import suggest_element_mapping
from streamer.formats.mapping.paths import FieldPath
from streamer.formats.values.raw import Column, has_any_byte, import_arrow, is_arrow_string

_ID_WITH_SCORE = re.compile(r"^(.+?)\s*(?::|=|->|\s\()\s*-?\d+(\.\d+|(\.\d+)?[eE]-\d+)?\)?$")
_FRACTION_SUFFIX = re.compile(r"(\.\d+|[eE]-\d+)\)?$")
_ID_WITH_INTEGER = re.compile(r"(?P<id>.+)(?:-(?P<click>[01])|:(?P<score>\d+))")
_PATTERN_SAMPLE_SIZE = 50  # This many strings must all match _ID_WITH_SCORE.
_PREFIX_SAMPLE_SIZE = 1000  # This many strings are compared by their prefixes.
_MAX_SUFFIX_DIGITS = 18
_UNPARSED_SYNTAX = "|".join(
    [
        r"^[^(\[{]*[)\]}]|[(\[{][^)\]}]*$",  # An unbalanced bracket.
        r"^<[A-Za-z_].*[\s.].*>?$|^<[a-z]\w+$|…",  # A Python repr in <>, or the ellipsis with which Polars truncates.
        r"^[(\[{].*,.*[)\]}]$|^(integer|character|numeric)\(0\)$",  # An entire array, or R's empty vector.
        r"^[-=>/]+$|^[‘“].*[’”]$|\n",  # A separator, typographic quotes, or a line break.  # noqa: RUF001
    ]
)
# A column without any of these bytes is not searched. \xe2 starts the ellipsis and the typographic quotes in UTF-8.
_SYNTAX_BYTES = b"()[]{}<>=/\n\xe2"


def check_ids_have_no_scores(lengths: Array, ids: Column, field: str, array_path: FieldPath) -> None:
    """Raises AmbiguousInputError if the elements of `field`, which is `items` or `tags`, may end in scores."""
    if example := _find_scored_id(lengths, ids):
        without_suffix = suggest_element_mapping(field, array_path, 0)
        with_suffix = suggest_element_mapping(field, array_path)
        raise AmbiguousInputError(
            t"every element of {field} ends in a number, as in {example!r}. If that number is a score, give "
            t"{without_suffix}. If it is part of the id, give {with_suffix}"
        )


def _find_scored_id(lengths: Array, ids: Column) -> str | None:
    """Returns an example if every id may end in a score, as `40:0.9`, `40=0.9` and `40 (0.9)` do. Else returns None.

    The suffix may just as well be part of the id, as in `numpy:1.26`. It certainly is if the elements of an array
    mostly share their prefix, as in `arXiv:2101.00001|arXiv:1706.03762`, since an array has no duplicate ids.
    """
    if not is_arrow_string(ids) or not has_any_byte(ids.slice(0, _PATTERN_SAMPLE_SIZE), b":=>("):
        return None
    sample = ids.slice(0, _PREFIX_SAMPLE_SIZE).to_pylist()
    first_ids = list(filter(None, sample[:_PATTERN_SAMPLE_SIZE]))
    example = next(filter(_FRACTION_SUFFIX.search, first_ids), None)
    if example is None or not all(map(_ID_WITH_SCORE.match, first_ids)):
        return None
    row_indices = np.searchsorted(compute_offsets(lengths.clip(0)), np.arange(len(sample)), side="right").tolist()
    elements = {(row_index, text) for row_index, text in zip(row_indices, sample, strict=True) if text}
    prefixes = {(row_index, _ID_WITH_SCORE.sub(r"\1", text)) for row_index, text in elements}
    return example if len(prefixes) > len(elements) / 2 else None


def has_integer_suffixes(lengths: Array, ids: Column) -> bool:
    """Returns whether the ids seem to end in click labels, as in MIND's `N40-0 N30-1`, or scores, as in `40:5 30:4`."""
    if not is_arrow_string(ids) or not _ID_WITH_INTEGER.fullmatch(ids[0].as_py() or "") or lengths.max() < 2:
        return False
    longest_array = ids.slice(compute_offsets(lengths.clip(0))[lengths.argmax()], lengths.max()).to_pylist()
    matches = [match for text in longest_array if (match := _ID_WITH_INTEGER.fullmatch(text or ""))]
    # Ids such as item-0 and item-1 differ only in their suffix. Ids with a label or a score differ before it.
    if len(matches) < len(longest_array) or len({match["id"] for match in matches}) <= len(matches) / 2:
        return False
    suffixes = [int((match["click"] or match["score"])[:_MAX_SUFFIX_DIGITS]) for match in matches]
    are_descending = suffixes == sorted(suffixes, reverse=True) and suffixes[0] > suffixes[-1]
    are_scores = are_descending and all(match["score"] for match in matches)
    are_click_labels = 0 in suffixes and max(suffixes) <= 1
    return are_scores or are_click_labels


def compute_unparsed_syntax_mask(strings: Column) -> Array:
    """Returns a mask of the `strings` that are parts of a value printed in an unsupported syntax."""
    if not is_arrow_string(strings) or not has_any_byte(strings, _SYNTAX_BYTES):
        return np.zeros(len(strings), bool)
    _, compute = import_arrow()
    return np.array(compute.match_substring_regex(strings, _UNPARSED_SYNTAX).fill_null(False))
