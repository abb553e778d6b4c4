"""Messages stored as byte ranges of one buffer, and kernel helpers that hash, compare and write bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.hashing import hash_integer, multiply_add
from streamer.columnar.intrinsics import count_trailing_zeros, load_byte, load_word, to_signed, to_unsigned
from streamer.columnar.jit import inline_helper, kernel_helper

MAX_INTEGER_BYTES = 20  # The length of the longest int64 in decimal, including its sign.


@dataclass(frozen=True, eq=False)
class Spans(Sequence[Any]):
    """Message m is `data[starts[m]:ends[m]]`. A tombstone ends before it starts, and is read as None."""

    data: Array  # A buffer from `join_padded`.
    starts: Array
    ends: Array

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        start, end = self.starts[index], self.ends[index]
        if isinstance(start, np.ndarray):
            return Spans(self.data, start, end)
        return self.data[start:end].tobytes() if end >= start else None


@inline_helper
def hash_bytes(data: Array, start: int, length: int) -> int:
    """Returns a non-negative hash of `length` and of the first and last 8 bytes of the range."""
    first_word = load_word(data, start) << (64 - 8 * min(length, 8)) if length else 0
    last_word = load_word(data, start + length - 8) if length > 8 else 0
    return hash_integer(multiply_add(last_word ^ last_word >> 29, 31, first_word ^ length))


@inline_helper
def are_bytes_equal(data: Array, start: int, other: Array, other_start: int, length: int) -> bool:
    """Compares two byte ranges of padded buffers, 8 bytes at a time."""
    for offset in range(0, length, 8):
        difference = load_word(data, start + offset) ^ load_word(other, other_start + offset)
        if difference << (64 - 8 * min(length - offset, 8)):
            return False
    return True


@kernel_helper
def measure_utf_8_character(data: Array, offset: int) -> int:
    """Returns the byte count of the non-ASCII UTF-8 character at `offset`, or 0 if it is invalid."""
    first_byte, second_byte = load_byte(data, offset), load_byte(data, offset + 1)
    length = 2 + (first_byte >= 0xE0) + (first_byte >= 0xF0)
    # These bounds rule out overlong forms, surrogates, and code points above U+10FFFF.
    min_second_byte = 0xA0 if first_byte == 0xE0 else 0x90 if first_byte == 0xF0 else 0x80
    max_second_byte = 0x9F if first_byte == 0xED else 0x8F if first_byte == 0xF4 else 0xBF
    if not (0xC2 <= first_byte <= 0xF4 and min_second_byte <= second_byte <= max_second_byte):
        return 0
    for index in range(2, length):
        if load_byte(data, offset + index) >> 6 != 2:
            return 0
    return int(length)


@inline_helper
def _compute_eight_digits(number: int) -> int:
    """Returns a word whose bytes are the decimal digits of `number`, which is below 10**8, most significant first.

    Each step divides all parts of the word at once, by multiplying with a fixed-point reciprocal of 100 or 10.
    """
    upper_digits = to_signed(to_unsigned(number) // to_unsigned(10_000))
    word = upper_digits | (number - 10_000 * upper_digits) << 32
    hundreds = word * 10_486 >> 20 & 0x7F_0000_007F
    word = hundreds | (word - 100 * hundreds) << 16
    tens = word * 103 >> 10 & 0xF_000F_000F_000F
    return tens | (word - 10 * tens) << 8


@inline_helper
def _write_digits(word: int, skipped_digit_count: int, target: Array, start: int) -> int:
    word = (word | 0x3030_3030_3030_3030) >> 8 * skipped_digit_count
    for offset in range(8):
        target[to_unsigned(start + offset)] = word >> 8 * offset & 255
    return start + 8 - skipped_digit_count


@kernel_helper
def write_integer(number: int, target: Array, start: int) -> int:
    """Writes `number` in decimal at `start`, and returns the end offset. May overwrite MAX_INTEGER_BYTES bytes."""
    target[start] = ord("-")  # The digits overwrite the sign of a non-negative number.
    base = to_unsigned(10**8)
    magnitude = to_unsigned(abs(number))
    leading_group = (
        magnitude if magnitude < base else magnitude // base if magnitude < base * base else magnitude // (base * base)
    )
    digits = _compute_eight_digits(to_signed(leading_group))
    end = _write_digits(digits, count_trailing_zeros(digits | 1 << 56) >> 3, target, start + (number < 0))
    if magnitude >= base * base:
        end = _write_digits(_compute_eight_digits(to_signed(magnitude // base % base)), 0, target, end)
    if magnitude >= base:
        end = _write_digits(_compute_eight_digits(to_signed(magnitude % base)), 0, target, end)
    return end
