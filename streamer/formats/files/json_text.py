"""Reads JSON Lines, a JSON array, or concatenated indented objects, without holding the whole file in memory."""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import numpy as np
import orjson

from streamer.columnar.buffers import join_padded
from streamer.errors import UnreadableFileError
from streamer.formats import limits
from streamer.formats.decoding.objects import CHUNK_BYTES, CHUNK_MESSAGE_COUNT
from streamer.formats.errors import RowErrors
from streamer.formats.files.opening import Chunk, OpenFile
from streamer.formats.scanning.json_scanner import JsonScanner
from streamer.formats.scanning.parsing import confirm_scan, parse_messages
from streamer.formats.scanning.spans import Spans
from streamer.formats.values import raw

_LINES_BEFORE_SCANNING = 20_000  # For a shorter file, loading or compiling the scanner costs more than it saves.
_SCAN_BLOCK_CHARACTERS = 2**20
_SAMPLE_CHARACTERS = 65_536
_SAMPLE_LINE_COUNT = 5
_JSON_START = re.compile(r"\s*(\{|\[\s*[\[{\]])")
_JSON_LINE = re.compile(r'\s*(\{\s*".*\}|[\[{])\s*$')
_SINGLE_LINE_OBJECT = re.compile(r"^\{.*\}$", re.MULTILINE)
_VALUE_SEPARATORS = re.compile(r"[\s,\[\]]*")


def is_json(head: str) -> bool:
    """Returns whether a file that starts with `head` is JSON, even if its first line is truncated or is a title."""
    first_lines = head[:_SAMPLE_CHARACTERS].split("\n")[:_SAMPLE_LINE_COUNT]
    return bool(_JSON_START.match(head)) or any(map(_JSON_LINE.match, first_lines))


def read_json(file: OpenFile, text: TextIO, head: str) -> Iterator[Chunk]:
    """Yields the parsed objects in chunks. `head` was already read from `text`."""
    if len(_SINGLE_LINE_OBJECT.findall(head[:_SAMPLE_CHARACTERS])) > 1:
        return read_lines(file, text, head)  # JSON Lines, whatever the first line holds.
    first_line, second_line, *_ = [*head.lstrip().split("\n", 2), ""]
    opening_line = first_line if first_line.startswith(("[", "{")) else second_line
    is_indented = opening_line.strip() in ("[", "{")
    is_single_array = first_line.startswith("[") and not second_line.lstrip().startswith("[")
    return _read_value_stream(file, text, head) if is_indented or is_single_array else read_lines(file, text, head)


def read_lines(
    file: OpenFile, text: TextIO, buffer: str, parse: Callable[[Any], Any] = orjson.loads
) -> Iterator[Chunk]:
    """Parses each line as one message. `buffer` was already read from `text`.

    After _LINES_BEFORE_SCANNING lines, JSON is scanned, so that only the requested fields become Python objects.
    """
    line_number = 1
    scanner = JsonScanner()
    while True:
        uses_scanner = parse is orjson.loads and line_number > _LINES_BEFORE_SCANNING
        next_block = text.read(_SCAN_BLOCK_CHARACTERS if uses_scanner else CHUNK_BYTES)
        complete_lines, newline, partial_line = buffer.rpartition("\n") if next_block else (buffer, "\n", "")
        # Of an oversized line, only enough is kept to reject it.
        buffer = partial_line[: limits.MAX_MESSAGE_BYTES + 1] + next_block
        if newline:
            if uses_scanner and (scan_result := _scan_lines(scanner, complete_lines, line_number, file.progress)):
                chunk, line_count = scan_result
                yield chunk
            else:
                lines = complete_lines.split("\n")
                line_count = len(lines)
                yield from _parse_lines(lines, line_number, file.progress, parse)
            line_number += line_count
        if not next_block:
            return


def _scan_lines(scanner: JsonScanner, text: str, first_line_number: int, progress: float) -> tuple[Chunk, int] | None:
    """Returns the chunk and the line count of `text`, or None if the scanner cannot handle a valid line."""
    data = join_padded([text.encode(errors="surrogatepass"), b"\n"])
    line_ends = np.flatnonzero(data == ord("\n"))
    lines = Spans(data, np.append(0, line_ends[:-1] + 1), line_ends)

    def get_line(index: int) -> str:
        return str(lines[index], errors="surrogatepass")

    scanned = scanner.scan(lines)
    errors = RowErrors()
    if not confirm_scan(scanned, get_line, errors):
        return None
    return _build_chunk(scanned, errors, get_line, first_line_number, progress), len(lines)


def _parse_lines(
    lines: list[str], first_line_number: int, progress: float, parse: Callable[[Any], Any]
) -> Iterator[Chunk]:
    """Yields the parsed `lines` in chunks of equal size."""
    chunk_count = math.ceil(len(lines) / CHUNK_MESSAGE_COUNT)
    for chunk_index in range(chunk_count):
        start = len(lines) * chunk_index // chunk_count
        end = len(lines) * (chunk_index + 1) // chunk_count
        chunk_lines = lines[start:end]
        errors = RowErrors()
        values = parse_messages(chunk_lines, errors, parse)
        yield _build_chunk(values, errors, chunk_lines.__getitem__, first_line_number + start, progress)


def _build_chunk(
    values: raw.Column, errors: RowErrors, get_line: Callable[[int], str], first_line_number: int, progress: float
) -> Chunk:
    """Separates the valid lines from those in `errors`. A blank line is neither a row nor an error."""
    if not errors:
        return Chunk(values, first_line_number + np.arange(len(values)), [], progress)
    valid_indices = np.flatnonzero(errors.compute_valid_mask(len(values)))
    row_errors = [(first_line_number + index, error) for index, error in errors.items() if get_line(index).strip()]
    return Chunk(raw.take_rows(values, valid_indices), first_line_number + valid_indices, row_errors, progress)


def _read_value_stream(file: OpenFile, text: TextIO, buffer: str) -> Iterator[Chunk]:
    """Reads values that are not one per line. Uses `json`, because orjson cannot stop after one value."""
    decode_value = json.JSONDecoder().raw_decode
    is_array = buffer.lstrip().startswith("[")
    last_character = buffer.rstrip()[-1:]
    offset = 0
    first_row_number = 1
    values: list[Any] = []
    while True:
        offset = _VALUE_SEPARATORS.match(buffer, offset).end()  # type: ignore[union-attr]
        try:
            value, offset = decode_value(buffer, offset)
        except (ValueError, RecursionError) as error:
            next_block = text.read(CHUNK_BYTES) if len(buffer) - offset <= limits.MAX_MESSAGE_BYTES else ""
            if not next_block and (offset < len(buffer) or (is_array and last_character != "]")):
                cause = getattr(error, "msg", "Too deep or too large")
                raise UnreadableFileError(
                    f"{file.path} is not valid JSON, or is truncated: {cause} in or after object "
                    f"{first_row_number + len(values)}"
                ) from None
            if not next_block:
                break
            buffer = buffer[offset:] + next_block
            offset = 0
            last_character = next_block.rstrip()[-1:] or last_character
            continue
        values.append(value)
        if len(values) == CHUNK_MESSAGE_COUNT:
            yield Chunk(values, first_row_number + np.arange(CHUNK_MESSAGE_COUNT), [], file.progress)
            values = []
            first_row_number += CHUNK_MESSAGE_COUNT
    yield Chunk(values, first_row_number + np.arange(len(values)), [], 1)
