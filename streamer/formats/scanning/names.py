"""A hash table of the member names that a scanner records, which kernels can search."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from streamer.columnar.buffers import join_padded
from streamer.columnar.columns import Array, StringArray
from streamer.columnar.intrinsics import load_byte
from streamer.columnar.jit import inline_helper
from streamer.formats.scanning.spans import are_bytes_equal
from streamer.formats.scanning.tape import UNNAMED

IGNORED_NAME = -1  # The name code of a member that gets no node.
_BUCKET_COUNT = 256


class NameTable(NamedTuple):
    """A chained hash table, keyed by a name's length and first byte. IGNORED_NAME ends a chain."""

    offsets: Array
    encoded: Array
    bucket_heads: Array  # The first name code of each bucket.
    next_codes: Array  # For each name code, the next one in its bucket.


def assign_name_codes(names: Iterable[str]) -> dict[str, int]:
    return {name: code for code, name in enumerate(dict.fromkeys(names), UNNAMED + 1)}


def build_name_table(name_codes: dict[str, int]) -> NameTable:
    names = StringArray.from_strings(["", *name_codes])
    bucket_heads = np.full(_BUCKET_COUNT, IGNORED_NAME)
    next_codes = np.full(len(names), IGNORED_NAME)
    for name, code in name_codes.items():
        first_byte = f'{name}"'.encode()[0]  # In JSON, an empty name starts with its closing quote.
        bucket = _compute_bucket.py_func(len(name.encode()), first_byte)  # type: ignore[attr-defined]
        next_codes[code] = bucket_heads[bucket]
        bucket_heads[bucket] = code
    return NameTable(names.offsets, join_padded([names.values.data]), bucket_heads, next_codes)


@inline_helper
def _compute_bucket(length: int, first_byte: int) -> int:
    return (length * 37 + first_byte) & (_BUCKET_COUNT - 1)


@inline_helper
def find_name_code(table: NameTable, data: Array, start: int, length: int) -> int:
    """Returns the code of the name `data[start : start + length]`, or IGNORED_NAME if it is not in `table`."""
    code = table.bucket_heads[_compute_bucket(length, load_byte(data, start))]
    while code != IGNORED_NAME:
        name_start = table.offsets[code]
        has_same_length = table.offsets[code + 1] - name_start == length + 1
        if has_same_length and are_bytes_equal(data, start, table.encoded, name_start, length):
            break
        code = table.next_codes[code]
    return int(code)
