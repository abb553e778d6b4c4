"""Interns string ids: maps each id to a dense integer *code*, and back.

Invariants:

- Code 0 is the missing id. An id keeps its code until `retain_codes` frees it for reuse.
- An id of up to seven bytes is its own fingerprint, which is positive. A longer id has a hash as its fingerprint, which
  is negative, and a match is confirmed by comparing the bytes.

Layout: the ids are concatenated in insertion order, and an id's index in that order is its *entry*. A hash table with
open addressing, linear probing and a load factor of at most 1/2 maps each fingerprint to its code and entry.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, StringArray, ensure_capacity
from streamer.columnar.hashing import compute_fingerprint, compute_fingerprints, hash_integer
from streamer.columnar.intrinsics import disable_inlining, load_word, prefetch, to_signed, to_unsigned
from streamer.columnar.jit import inline_helper, kernel, kernel_helper
from streamer.columnar.serialization import SnapshotKey
from streamer.errors import ResourceError

MAX_IDS = 500_000_000
_MIN_SLOT_COUNT = 64
_PREFETCH_DISTANCE = 96
_SLOT_DTYPE = np.dtype([("fingerprint", "i8"), ("code", "i4"), ("entry", "i4")])


class IdStrings(NamedTuple):
    """The ids of an `IdTable`, in the form that kernels take."""

    entry_by_code: Array
    offsets: Array  # by entry
    utf8_bytes: Array  # Each id is followed by a terminator byte.


@kernel_helper
def hash_id(strings: IdStrings, code: int) -> int:
    """Returns a 32-bit hash that depends only on the id, not on its `code`."""
    disable_inlining()
    entry = strings.entry_by_code[code]
    return hash_integer(compute_fingerprint(strings.utf8_bytes, strings.offsets[entry], strings.offsets[entry + 1] - 1))


@kernel_helper
def is_id_greater(strings: IdStrings, code: int, other_code: int) -> bool:
    """Compares two ids lexicographically. UTF-8 bytes sort in the same order as their code points."""
    disable_inlining()
    entry, other_entry = strings.entry_by_code[code], strings.entry_by_code[other_code]
    start, other_start = strings.offsets[entry], strings.offsets[other_entry]
    length, other_length = strings.offsets[entry + 1] - start, strings.offsets[other_entry + 1] - other_start
    for offset in range(min(length, other_length)):
        if strings.utf8_bytes[start + offset] != strings.utf8_bytes[other_start + offset]:
            return bool(strings.utf8_bytes[start + offset] > strings.utf8_bytes[other_start + offset])
    return bool(length > other_length)


@inline_helper
def _matches_entry(strings: IdStrings, entry: int, id_bytes: Array, start: int, length: int) -> bool:
    """Returns whether the id of `entry` equals id_bytes[start : start + length]. `length` is at least 8."""
    stored_start = strings.offsets[to_unsigned(entry)]
    if strings.offsets[to_unsigned(entry + 1)] - stored_start != length:
        return False
    difference = 0
    for offset in range(0, length, 8):
        word_offset = min(offset, length - 8)  # The last word overlaps the one before it.
        stored_word = load_word(strings.utf8_bytes, stored_start + word_offset)
        difference |= stored_word ^ load_word(id_bytes, start + word_offset)
    return difference == 0


@inline_helper
def _find_slot(slots: Array, index: int, fingerprint: int) -> int:
    """Returns the first slot from `index` on that has `fingerprint` or is empty."""
    while slots[to_unsigned(index)]["fingerprint"] != fingerprint and slots[to_unsigned(index)]["fingerprint"] != 0:
        index = (index + 1) & (len(slots) - 1)
    return index


@inline_helper
def _prefetch_ids(slots: Array, strings: IdStrings, fingerprints: Array, row: int, last_row: int) -> None:
    """A long id takes three dependent loads: slot, offset and bytes. So each has its own prefetch distance."""
    mask = len(slots) - 1
    prefetch(slots, hash_integer(fingerprints[to_unsigned(min(row + _PREFETCH_DISTANCE, last_row))]) & mask)
    if fingerprints[to_unsigned(row)] < 0:
        far_fingerprint = fingerprints[to_unsigned(min(row + _PREFETCH_DISTANCE // 2, last_row))]
        near_fingerprint = fingerprints[to_unsigned(min(row + _PREFETCH_DISTANCE // 4, last_row))]
        prefetch(strings.offsets, slots[to_unsigned(hash_integer(far_fingerprint) & mask)]["entry"])
        entry = slots[to_unsigned(hash_integer(near_fingerprint) & mask)]["entry"]
        prefetch(strings.utf8_bytes, strings.offsets[to_unsigned(entry)])
        prefetch(strings.utf8_bytes, strings.offsets[to_unsigned(entry + 1)] - 1)


@kernel
def _encode_rows(
    slots: Array, strings: IdStrings, preassigned_codes: Array, entry_count: int, insert_missing: bool,
    id_offsets: Array, id_bytes: Array, fingerprints: Array, codes: Array, first_row: int,
) -> tuple[int, int]:  # fmt: skip
    """Fills in `codes` from `first_row` on, until the table is full. Returns the next row and the new entry count."""
    mask = len(slots) - 1
    last_row = len(fingerprints) - 1
    for row in range(to_unsigned(first_row), to_unsigned(len(fingerprints))):
        _prefetch_ids(slots, strings, fingerprints, to_signed(row), last_row)
        fingerprint = fingerprints[row]
        start = id_offsets[row]
        length = id_offsets[1:][row] - id_offsets[row]
        if fingerprint == 0:
            codes[row] = 0
            continue
        index = hash_integer(fingerprint) & mask
        while True:
            index = _find_slot(slots, index, fingerprint)
            slot = slots[to_unsigned(index)]
            if fingerprint > 0 or slot["code"] == 0 or _matches_entry(strings, slot["entry"], id_bytes, start, length):
                break
            index = (index + 1) & mask
        if slot["code"] == 0 and insert_missing:
            used_bytes = strings.offsets[entry_count]
            if 2 * entry_count >= len(slots) or used_bytes + length > len(strings.utf8_bytes):
                return to_signed(row), entry_count
            for offset in range(length):
                strings.utf8_bytes[used_bytes + offset] = id_bytes[start + offset]
            strings.offsets[entry_count + 1] = used_bytes + length
            slot["fingerprint"], slot["entry"] = fingerprint, entry_count
            slot["code"] = preassigned_codes[entry_count] if entry_count < len(preassigned_codes) else entry_count
            strings.entry_by_code[slot["code"]] = entry_count
            entry_count += 1
        codes[row] = slot["code"]
    return len(fingerprints), entry_count


@kernel
def _rehash_slots(old_slots: Array, new_slots: Array) -> None:
    mask = len(new_slots) - 1
    for old_index in range(len(old_slots)):
        if old_slots[old_index]["fingerprint"] != 0:
            index = hash_integer(old_slots[old_index]["fingerprint"]) & mask
            while new_slots[index]["fingerprint"] != 0:
                index = (index + 1) & mask
            new_slots[index] = old_slots[old_index]


@dataclass(frozen=True)
class IdTableCheckpoint:
    codes: Annotated[Array, SnapshotKey("numbers")]
    ids: Annotated[StringArray, SnapshotKey("names")]


class IdTable:
    def __init__(self) -> None:
        self.load_ids(StringArray.make_missing(0), np.empty(0, np.int32))

    def __len__(self) -> int:
        return self._entry_count - 1

    @property
    def code_limit(self) -> int:
        """An exclusive upper bound on the codes."""
        return max(self._entry_count, len(self._preassigned_codes))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self._slots, self._preassigned_codes, *self.strings))

    def intern_ids(self, ids: StringArray, fingerprints: Array | None = None) -> Array:
        """Returns the codes of `ids`, and assigns codes to the new ones."""
        return self._encode_ids(ids, fingerprints, insert_missing=True)

    def find_codes(self, ids: StringArray, fingerprints: Array | None = None) -> Array:
        """Returns the codes of `ids`, with 0 for an id that is not in the table."""
        return self._encode_ids(ids, fingerprints, insert_missing=False)

    def get_ids(self, codes: Array) -> StringArray:
        """Returns the ids that have `codes`. Another thread may add ids concurrently."""
        strings = self.strings
        return StringArray(strings.offsets, strings.utf8_bytes)[strings.entry_by_code[codes]]

    def create_checkpoint(self, codes: Array) -> IdTableCheckpoint:
        return IdTableCheckpoint(codes, self.get_ids(codes))

    def retain_codes(self, is_retained: Array) -> None:
        """Frees every code that is not set in the mask `is_retained`."""
        codes = np.flatnonzero(is_retained[1:]) + 1
        self.load_ids(self.get_ids(codes), codes)

    def load_ids(self, ids: StringArray, codes: Array) -> None:
        """Replaces the contents with the distinct `ids` under `codes`. New ids fill the gaps between `codes` first."""
        is_free = np.ones(codes.max(initial=0) + 1, bool)
        is_free[0] = is_free[codes] = False
        # The code for each entry. An entry beyond the end of this array has its own index as its code.
        self._preassigned_codes = np.concatenate([[0], codes, np.flatnonzero(is_free)]).astype(np.int32)
        self._slots = np.zeros(max(_MIN_SLOT_COUNT, 2 << (len(codes) + 1).bit_length()), _SLOT_DTYPE)
        self._entry_count = 1
        self.strings = IdStrings(
            np.zeros(len(is_free), np.int32), np.arange(2), np.zeros(len(ids.values) + 64, np.uint8)
        )
        self._ensure_capacity(0)
        self.intern_ids(ids)

    def _encode_ids(self, ids: StringArray, fingerprints: Array | None, insert_missing: bool) -> Array:
        fingerprints = compute_fingerprints(ids) if fingerprints is None else fingerprints
        codes = np.empty(len(ids), np.int32)
        next_row = 0
        while True:
            next_row, self._entry_count = _encode_rows(
                self._slots, self.strings, self._preassigned_codes, self._entry_count, insert_missing,
                ids.offsets, ids.values, fingerprints, codes, next_row,
            )  # fmt: skip
            if next_row == len(codes):
                return codes
            self._ensure_capacity(ids.offsets[next_row + 1] - ids.offsets[next_row])

    def _ensure_capacity(self, id_length: int) -> None:
        """Ensures capacity for one more id of `id_length` bytes."""
        if 2 * self._entry_count >= len(self._slots):
            if self._entry_count > MAX_IDS:
                raise ResourceError(f"more than {MAX_IDS:,} distinct ids are in use: shorten history")
            new_slots = np.zeros(2 * len(self._slots), _SLOT_DTYPE)
            _rehash_slots(self._slots, new_slots)
            self._slots = new_slots
        entry_by_code, offsets, utf8_bytes = self.strings
        entry_capacity = len(self._slots) // 2 + 1
        self.strings = IdStrings(
            ensure_capacity(entry_by_code, entry_capacity),
            ensure_capacity(offsets, entry_capacity),
            ensure_capacity(utf8_bytes, offsets[self._entry_count] + id_length),
        )
