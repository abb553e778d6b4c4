"""Detects the header row and the delimiter of a delimited text file."""

import csv
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from streamer.errors import MissingHeaderError, UnreadableFileError
from streamer.formats.files.opening import ENCODING_SUGGESTION
from streamer.messages import Suggestion
from streamer.settings import Settings

# Takes the column names of a header, and returns those that the field mapping reads.
type ColumnSelector = Callable[[Sequence[str]], set[str]]

UNIT_SEPARATOR = "\x1f"  # Substitutes for a multi-byte delimiter, which neither Arrow nor `csv` accepts.
_COMMON_DELIMITERS = (",", "\t", ";", "|", "::", " ")
_SAMPLE_LINE_COUNT = 50
_MAX_LINE_CHARACTERS = 65_536
_EXAMPLE_COLUMNS = "user_id,item_id,value,timestamp"
# A data row that holds a printed array or object may contain field names, but is no header.
_PRINTED_COLLECTION = re.compile(r"""[\[{]['"]""")


class Header(NamedTuple):
    column_names: list[str]
    delimiter: str
    line_count: int  # The lines before the first data row, including any title lines.
    has_space_after_delimiter: bool = False


class _Candidate(NamedTuple):
    """One line, split at one delimiter."""

    header: Header
    known_name_count: int

    @property
    def is_space_delimited(self) -> bool:
        return self.header.delimiter == " "


def detect_header(path: Path, head: str, settings: Settings, select_columns: ColumnSelector) -> Header:
    """Returns the header in `head`, the first lines of the file, or else one built from `settings.columns`.

    Raises MissingHeaderError if there is neither, and UnreadableFileError if `settings.columns` fits no line.
    """
    header = _choose_header(path, head, settings, select_columns)
    if any("\0" in name for name in header.column_names):
        raise UnreadableFileError(t"cannot read {path}: a column name contains NUL. {ENCODING_SUGGESTION}")
    return _match_row_width(header, head)


def find_configured_delimiter(head: str, settings: Settings) -> str | None:
    """Returns `settings.delimiter` if the first lines contain it. All inputs share the setting, so some may not."""
    delimiter = settings.delimiter
    return delimiter if delimiter and any(delimiter in line for line in _get_sample_lines(head)) else None


def _get_sample_lines(head: str, first_index: int = 0) -> list[str]:
    end_index = first_index + _SAMPLE_LINE_COUNT
    return [line[:_MAX_LINE_CHARACTERS] for line in head.split("\n", end_index)[first_index:end_index]]


def _match_row_width(header: Header, head: str) -> Header:
    """Adds or removes empty trailing names. Some writers end only the rows, or only the header, with a delimiter."""
    rows = [_split_line(line, header.delimiter) for line in _get_sample_lines(head, header.line_count) if line.strip()]
    row_widths = set(map(len, rows))
    if len(row_widths) != 1:
        return header
    row_width = row_widths.pop()
    names = header.column_names
    if any(names[row_width:]) or any(cell for row in rows for cell in row[len(names) :]):
        return header
    return header._replace(column_names=[*names, *[""] * row_width][:row_width])


def _choose_header(path: Path, head: str, settings: Settings, select_columns: ColumnSelector) -> Header:
    """Returns the line and delimiter that give the most known column names."""
    lines = _get_sample_lines(head)
    configured_delimiter = find_configured_delimiter(head, settings)
    delimiters = [configured_delimiter] if configured_delimiter else _COMMON_DELIMITERS
    candidates = _list_candidates(lines[:1], delimiters, select_columns)
    if not any(candidate.known_name_count > 2 and not candidate.is_space_delimited for candidate in candidates):
        candidates = _list_candidates(lines, delimiters, select_columns)  # The first line may be a title.
    if any(candidate.known_name_count > 1 and not candidate.is_space_delimited for candidate in candidates):
        # A sentence in a data row may contain known names too, such as "title" and "name".
        candidates = [candidate for candidate in candidates if not candidate.is_space_delimited]
    best = max(candidates, key=lambda candidate: candidate.known_name_count, default=None)
    if settings.columns and (best is None or best.known_name_count < 2):
        return _build_configured_header(path, settings.columns, [candidate.header for candidate in candidates])
    if best is None or not best.known_name_count:
        raise MissingHeaderError(
            t"cannot read {path}: no header with a known column name was found. Map the names, as in "
            t"{Suggestion('fields', 'user_id=COLUMN,item_id=COLUMN')}, or for a file with no header give "
            t"{Suggestion('columns', _EXAMPLE_COLUMNS)}; see also delimiter and encoding"
        )
    return best.header


def _build_configured_header(path: Path, column_names: Sequence[str], split_lines: list[Header]) -> Header:
    """Returns a header of `column_names`, with the delimiter of the first of `split_lines` that has as many cells."""
    column_count = len(column_names)
    for line in sorted(split_lines, key=lambda line: len(line.column_names) != column_count):
        if len(line.column_names) >= column_count and not any(line.column_names[column_count:]):
            return line._replace(column_names=list(column_names), line_count=0)
    raise UnreadableFileError(
        t"cannot read {path}: no row has the {column_count} cells that columns names. If the inputs differ, set "
        t"interaction_columns or list_columns, as in {Suggestion('interaction_columns', _EXAMPLE_COLUMNS)}; see "
        t"also delimiter and encoding"
    )


def _list_candidates(lines: list[str], delimiters: Sequence[str], select_columns: ColumnSelector) -> list[_Candidate]:
    candidates = []
    for delimiter in delimiters:
        for line_number, line in enumerate(lines, 1):
            if delimiter in line and len(names := _split_line(line, delimiter)) > 1:
                known_name_count = 0 if _PRINTED_COLLECTION.search(line) else len(select_columns(names))
                header = Header(names, delimiter, line_number, f"{delimiter} " in line)
                candidates.append(_Candidate(header, known_name_count))
    return candidates


def _split_line(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line.replace(delimiter, UNIT_SEPARATOR)], delimiter=UNIT_SEPARATOR, skipinitialspace=True)
    return [cell.replace(UNIT_SEPARATOR, delimiter).strip() for cell in next(reader)]
