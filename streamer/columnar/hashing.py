"""Hash functions for ids and integers.

- Saved state contains fingerprints. Shards, the pair sample and A/B buckets follow from `hash_integer` of a
  fingerprint. Changing either function therefore needs a new snapshot format.
- All arithmetic that can overflow is unsigned. Numba compiles signed overflow as undefined behaviour, so the result
  would depend on the LLVM version. Arguments and results are int64 with the same bits.
"""

import numpy as np

from streamer.columnar.columns import Array, StringArray
from streamer.columnar.intrinsics import load_word, to_signed, to_unsigned
from streamer.columnar.jit import inline_helper, kernel

_WORD_BYTES = 8
_SIGN_BIT = to_unsigned(1 << 63)
_MULTIPLIER = to_unsigned(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio
_INVERSE_MULTIPLIER = to_unsigned(pow(int(_MULTIPLIER), -1, 2**64))


@inline_helper
def multiply_add(value: int, factor: int, addend: int) -> int:
    """Returns `value * factor + addend` modulo 2**64."""
    return to_signed(to_unsigned(value) * to_unsigned(factor) + to_unsigned(addend))


@inline_helper
def mix_bits(value: int) -> int:
    """Returns a 64-bit hash of `value`. It is a bijection that maps 0 to 0, and its high bits are the best mixed."""
    product = to_unsigned(value) * _MULTIPLIER
    return to_signed((product ^ product >> 32) * _MULTIPLIER)


@inline_helper
def _unmix_bits(mixed: int) -> int:
    """The inverse of `mix_bits`."""
    product = to_unsigned(mixed) * _INVERSE_MULTIPLIER
    return to_signed((product ^ product >> 32) * _INVERSE_MULTIPLIER)


@inline_helper
def hash_integer(value: int) -> int:
    """Returns a non-negative 32-bit hash of `value`. It selects buckets and samples, and is too short for a key."""
    return to_signed(to_unsigned(mix_bits(value)) >> 32)


@inline_helper
def _mix_word(state: int, word: int) -> int:
    mixed = to_unsigned(mix_bits(state ^ word))
    return to_signed(mixed ^ mixed >> 29)


@inline_helper
def _has_shorter_alias(previous_word: int, last_word: int, tail_bytes: int) -> bool:
    """Returns whether a shorter id also ends in these two words, with fewer than `tail_bytes` after `previous_word`."""
    shift = 8
    while shift < 8 * tail_bytes:
        if to_unsigned(previous_word ^ last_word << shift) >> shift == 0:
            return True
        shift += 8
    return False


@inline_helper
def _mix_in_length(fingerprint: int, tail_bytes: int) -> int:
    """Returns another negative fingerprint with the same `hash_integer`. Each `tail_bytes` gives a different one."""
    mixed = mix_bits(fingerprint)
    salt = tail_bytes
    while _unmix_bits(mixed ^ salt) >= 0:
        salt += _WORD_BYTES
    return _unmix_bits(mixed ^ salt)


@inline_helper
def compute_fingerprint(text: Array, start: int, end: int) -> int:
    """Returns the 64-bit key of the id `text[start:end]`.

    An id of under 8 bytes is packed into the key with its length in the top byte, so the empty id gives 0.

    A longer id gives a negative 63-bit hash of its 8-byte words. The last word overlaps the previous one, so ids of
    different lengths can have the same words, as `100000001` and `1000000001` do. All but the shortest of such ids
    also have their length mixed in. Mixing it into every id would change every key in released snapshots, many of
    which are saved without their id.
    """
    length = end - start
    if length < _WORD_BYTES:
        if start + _WORD_BYTES <= len(text):
            return int(load_word(text, start) & ((1 << 8 * length) - 1) | length << 56)
        packed = length << 56
        for index in range(length):
            packed |= to_signed(text[start + index]) << 8 * index
        return packed
    state = to_signed(_SIGN_BIT)
    offset = start
    while end - offset > _WORD_BYTES:
        state = _mix_word(state, load_word(text, offset))
        offset += _WORD_BYTES
    last_word = load_word(text, end - _WORD_BYTES)
    fingerprint = _mix_word(state, last_word) | to_signed(_SIGN_BIT)
    if offset > start and _has_shorter_alias(load_word(text, offset - _WORD_BYTES), last_word, end - offset):
        return _mix_in_length(fingerprint, end - offset)
    return fingerprint


@kernel
def _fill_fingerprints(offsets: Array, text: Array, fingerprints: Array) -> None:
    for row in range(len(fingerprints)):
        fingerprints[row] = compute_fingerprint(text, offsets[row], offsets[row + 1] - 1)


def compute_fingerprints(ids: StringArray) -> Array:
    """Returns `compute_fingerprint` of each id."""
    fingerprints = np.empty(len(ids), np.int64)
    _fill_fingerprints(ids.offsets, ids.values, fingerprints)
    return fingerprints


@kernel
def _fill_mixed_bits(values: Array, hashes: Array) -> None:
    for row in range(len(values)):
        hashes[row] = mix_bits(values[row])


def mix_integers(values: Array) -> Array:
    """Returns `mix_bits` of each int64 value."""
    hashes = np.empty(len(values), np.int64)
    _fill_mixed_bits(np.ascontiguousarray(values), hashes)
    return hashes


def hash_integers(values: Array) -> Array:
    """Returns `hash_integer` of each int64 value."""
    hashes = mix_integers(values)
    unsigned_hashes = hashes.view(np.uint64)
    unsigned_hashes >>= 32
    return hashes


def hash_pairs(first: Array, second: Array) -> Array:
    """Returns a 64-bit hash of each ordered pair of int64 values."""
    return mix_integers(mix_integers(first) ^ second)


def encode_dictionary(strings: StringArray) -> tuple[list[str], Array]:
    """Returns the distinct strings, and each row's index among them. It is meant for a low-cardinality column."""
    _, first_rows, codes = np.unique(compute_fingerprints(strings), return_index=True, return_inverse=True)
    return strings[first_rows].tolist(), codes
