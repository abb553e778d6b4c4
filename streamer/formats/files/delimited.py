"""Reads CSV, TSV and other delimited text. Every cell is read as a string, so that 007 and a 19-digit id are kept."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute
import pyarrow.csv

from streamer.columnar.columns import Array
from streamer.errors import UnreadableFileError
from streamer.formats import limits
from streamer.formats.errors import MALFORMED_ROW, RowError
from streamer.formats.files.header import UNIT_SEPARATOR, Header
from streamer.formats.files.opening import Chunk, OpenFile
from streamer.formats.mapping.aliases import normalize_name
from streamer.model.events import VERSION
from streamer.settings import Settings

_MAX_LINES_PER_CELL = 1000
_EXCERPT_CHARACTERS = 40
_NUMBER_OR_TIMESTAMP = re.compile(r"\d[-+\d\s:./TZ]*(?:UTC|[AP]M)?\s*")
# Arrow needs valid UTF-8, so an undecodable byte is passed as this noncharacter. It is harmless in an unread column.
_UNDECODABLE_MARKER = "\U0010ffff"
_NEXT_NONEMPTY_LINE = re.compile(r"\n*([^\n]*)")
# These delimiters are common in text, so every writer that uses one also quotes its cells.
_DELIMITERS_WITH_QUOTING = (",", ";", " ")


def _mark_undecodable(error: Any) -> tuple[bytes, int]:
    return _UNDECODABLE_MARKER.encode(), error.end


codecs.register_error("streamer.mark_undecodable", _mark_undecodable)


class _ParsedBlock(NamedTuple):
    """Row numbers start at 1 in each block."""

    batch: Any  # An Arrow RecordBatch of the well-formed rows that are not blank.
    row_numbers: Array
    row_errors: list[tuple[int, RowError]]
    row_count: int  # Includes blank and malformed rows.


def read_delimited(
    file: OpenFile,
    text: TextIO,
    head: str,
    header: Header,
    selected_columns: set[str],
    settings: Settings,
    block_characters: int,
) -> Iterator[Chunk]:
    """Yields the rows that are not blank. `head` has the complete lines that were already read from `text`."""
    for name in selected_columns:
        if name and header.column_names.count(name) > 1:
            raise UnreadableFileError(f"{file.path} has two columns named {name!r}: rename one")
    block = "".join(head.split("\n", header.line_count)[header.line_count :])
    row_offset = header.line_count
    while True:
        block = _extend_to_row_end(block + text.read(block_characters), text)
        parsed = _parse_block(block, header, selected_columns, settings)
        row_errors = [(row_offset + row_number, error) for row_number, error in parsed.row_errors]
        yield Chunk(parsed.batch, row_offset + parsed.row_numbers, row_errors, file.progress)
        row_offset += parsed.row_count
        block = text.read(1)
        if not block:
            return


def _extend_to_row_end(block: str, text: TextIO) -> str:
    """Extends `block` to the end of its last line, or further while a quoted cell continues on the next line."""
    lines = [block, text.readline(limits.MAX_MESSAGE_BYTES)]
    quote_count = sum(line.count('"') for line in lines if '"' in line)
    while quote_count % 2 and lines[-1] and len(lines) < _MAX_LINES_PER_CELL:
        lines.append(text.readline(limits.MAX_MESSAGE_BYTES))
        quote_count += lines[-1].count('"')
    return "".join(lines)


def _find_line_start(block: str, offset: int) -> int:
    return block.rfind("\n", 0, offset) + 1


def _find_line_end(block: str, offset: int) -> int:
    line_end = block.find("\n", offset)
    return len(block) if line_end < 0 else line_end


def _quote_cell(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _escape_leading_quotes(block: str, delimiter: str, column_count: int) -> str:
    """Escapes each quote that starts a cell as literal text.

    TSV has no quoting, although pandas and spreadsheets write some. A leading quote is literal if it does not enclose
    the cell, and both its line and the next have `column_count` cells.
    """
    terminators = f"{re.escape(delimiter)}\n"
    unenclosed_cell = f'"(?<![^{terminators}]")(?!(?:[^"{terminators}]|"")*+" *(?![^{terminators}]))[^{terminators}]*'

    def escape_cell(cell: re.Match[str]) -> str:
        line_end = _find_line_end(block, cell.end())
        line = block[_find_line_start(block, cell.start()) : line_end]
        next_line = _NEXT_NONEMPTY_LINE.match(block, line_end)[1]  # type: ignore[index]
        is_literal = line.count(delimiter) == column_count - 1 and (
            not next_line or next_line.count(delimiter) >= column_count - 1 or cell[0].count('"') % 2 == 0
        )
        return _quote_cell(cell[0]) if is_literal else cell[0]

    return re.sub(unenclosed_cell, escape_cell, block)


def _escape_quotes_spanning_rows(block: str, delimiter: str, column_count: int) -> str:
    """Escapes each literal quote that pairs with a later one, and so would merge the rows between them into one cell.

    Returns `block` itself if there is none. Raises ArrowInvalid for a quote that is never closed, because Arrow would
    read all later rows as one cell.
    """
    separator = re.escape(delimiter)
    quoted_cell = re.compile(rf'(?m)(?:^|(?<={separator}))"((?:[^"]|"")*+)("(?=\s*(?:{separator}|$))|)"?')
    unquoted_cell = re.compile(rf"[^{separator}\r\n]*")
    parts = []
    copied_offset = search_offset = 0
    while cell := quoted_cell.search(block, search_offset):
        search_offset = cell.end()
        content, closing_quote = cell.groups()
        if "\n" not in (content if closing_quote else content.rstrip()):
            continue
        if not closing_quote:
            excerpt = content.partition("\n")[0][:_EXCERPT_CHARACTERS]
            raise pa.ArrowInvalid(f"the quote before {excerpt!r} is never closed, so the rows after it would be lost")
        lines = block[_find_line_start(block, cell.start()) : _find_line_end(block, cell.end())].split("\n")
        if _are_data_rows(lines, delimiter, column_count):
            literal = unquoted_cell.match(block, cell.start())[0]  # type: ignore[index]
            parts += [block[copied_offset : cell.start()], _quote_cell(literal)]
            copied_offset = search_offset = cell.start() + len(literal)
    return "".join([*parts, block[copied_offset:]]) if parts else block


def _are_data_rows(lines: list[str], delimiter: str, column_count: int) -> bool:
    """Returns whether the first line and most others have `column_count` cells and share a numeric or time column."""

    def find_numeric_columns(line: str) -> set[int]:
        cells = re.sub(r'"[^"]*"', "", line).split(delimiter)
        if len(cells) != column_count:
            return set()
        return {index for index, cell in enumerate(cells) if _NUMBER_OR_TIMESTAMP.fullmatch(cell)}

    numeric_columns = find_numeric_columns(lines[0])
    later_lines = [line for line in lines[1:] if line.strip()]
    matching_count = sum(bool(numeric_columns & find_numeric_columns(line)) for line in later_lines)
    return matching_count > len(later_lines) / 2


def _read_csv(
    block: str, delimiter: str, names: Sequence[str], column_indices: list[int], settings: Settings
) -> tuple[Any, list[Any]]:
    """Returns an Arrow table of the columns at `column_indices`, and the rows that lack a cell for each of `names`."""
    column_count = len(names)
    encoded = block.encode(errors="streamer.mark_undecodable") or b"\n"
    included_columns = list(map(str, column_indices))
    invalid_rows = []

    def skip_row(row: Any) -> str:
        invalid_rows.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.py_buffer(encoded),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(encoded) + 1, column_names=list(map(str, range(column_count)))
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=skip_row
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(included_columns, pa.string()),
            include_columns=included_columns,
            null_values=[word for word in (r"\N", "NULL") if word in settings.null_values],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    if _UNDECODABLE_MARKER.encode() in encoded:
        # The field `version` never makes input invalid, unless it is a label.
        checked_columns = [
            str(index)
            for index in column_indices
            if normalize_name(names[index]) != VERSION or VERSION in settings.labels
        ]
        _reject_undecodable_cells(table.select(checked_columns), settings.encoding)
    return table, invalid_rows


def _reject_undecodable_cells(table: Any, encoding: str) -> None:
    for column in table.columns:
        if cells := column.filter(compute.match_substring(column, _UNDECODABLE_MARKER))[:1].to_pylist():
            excerpt = cells[0][:_EXCERPT_CHARACTERS].replace(_UNDECODABLE_MARKER, "?")
            raise UnicodeError(f"the cell {excerpt!r} is not valid {encoding}")


def _parse_block(block: str, header: Header, selected_columns: set[str], settings: Settings) -> _ParsedBlock:
    """Parses complete rows. The columns that are not in `selected_columns` are null."""
    delimiter = header.delimiter
    names = header.column_names
    if header.has_space_after_delimiter:
        block = block.replace(f'{delimiter} "', f'{delimiter}"')
    if len(delimiter.encode()) > 1:
        block = block.replace(delimiter, UNIT_SEPARATOR)
        delimiter = UNIT_SEPARATOR
    if '"' in block and delimiter not in _DELIMITERS_WITH_QUOTING:
        block = _escape_leading_quotes(block, delimiter, len(names))

    column_indices = [index for index, name in enumerate(names) if name in selected_columns]
    table, invalid_rows = _read_csv(block, delimiter, names, column_indices, settings)
    has_multiline_cells = '"' in block and len(table) + len(invalid_rows) < block.count("\n") + (block[-1] != "\n")
    if has_multiline_cells and (escaped := _escape_quotes_spanning_rows(block, delimiter, len(names))) is not block:
        table, invalid_rows = _read_csv(escaped, delimiter, names, column_indices, settings)

    columns = [compute.utf8_trim_whitespace(column.combine_chunks()) for column in table.columns]
    columns_by_name = dict(zip((names[index] for index in column_indices), columns, strict=True))
    batch = pa.record_batch({name: columns_by_name.get(name, pa.nulls(len(table))) for name in names})
    row_count = len(table) + len(invalid_rows)
    row_numbers = np.delete(np.arange(1, row_count + 1), [row.number - 1 for row in invalid_rows])
    has_value = np.any([np.array(compute.not_equal(column, "").fill_null(False)) for column in columns], axis=0)
    if not has_value.all():
        batch = batch.filter(has_value)
        row_numbers = row_numbers[has_value]
    row_errors = [
        (row.number, RowError(MALFORMED_ROW, f"the row has {row.actual_columns} cells and the header {len(names)}"))
        for row in invalid_rows
        if row.text.replace(delimiter, "").strip()
    ]
    return _ParsedBlock(batch, row_numbers, row_errors, row_count)
