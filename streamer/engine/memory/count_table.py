"""One small hash table of counts for each owner. A key is positive and no greater than its owner's code.

Layout:

- A table is one arena block, with open addressing. Each line is a bucket of 16 slots, and lines are probed linearly.
- A slot is one word. The key takes as many low bits as the owner's code has, and the count takes the remaining bits.
  The *key mask* selects the key's bits. An empty slot is 0.
- A count that does not fit saturates, and the excess is stored in a separate hash table.

Invariants:

- A key is in its *home line*, unless that line was full on insertion. So a lookup nearly always reads one cache line.
- A full line stays full, because later lines may hold its keys: a count of 0 leaves a tombstone. In any other line, a
  count of 0 frees the slot.
- A table doubles or halves to keep between 3 and 10 used slots per line on average. An empty table has no block.

Callers compute home lines and key masks themselves, a vector of keys at a time.
"""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, Record, ensure_capacity
from streamer.columnar.intrinsics import (
    Lanes,
    compute_bit_length,
    compute_lane_bit_lengths,
    compute_lane_bitmask,
    count_trailing_zeros,
    disable_inlining,
    is_unlikely,
    load_lanes,
    to_unsigned,
)
from streamer.columnar.jit import inline_helper, kernel_helper
from streamer.engine.memory import hash_table
from streamer.engine.memory.arena import WORDS_PER_LINE, allocate_block, create_arena, free_block
from streamer.engine.memory.hash_table import TABLE_HEADER_DTYPE, HashTables, get_value, put_value

_MIN_KEYS_PER_LINE = 3
_MAX_KEYS_PER_LINE = 10
_MAX_KEYS_PER_LINE_AFTER_REHASH = 8
_WORD_MASK = 0xFFFFFFFF
_FIBONACCI_MULTIPLIER = 0x9E3779B1  # about 2**32 divided by the golden ratio
_HEADER_DTYPE = np.dtype(
    [
        ("block", "u4"),
        ("order", "u4"),
        ("used_slot_count", "i4"),  # including tombstones
        ("key_count", "i4"),  # the keys with a positive count
    ]
)


class CountTables(NamedTuple):
    """A table is identified by its index in `headers`."""

    headers: Array
    excess: HashTables  # the excess of saturated counts; its arena holds both kinds of table
    line_lengths: Array  # scratch space for `_rehash_table`: the number of keys in each new line


def create_count_tables(address_space_bytes: int) -> CountTables:
    excess = HashTables(np.zeros(1, TABLE_HEADER_DTYPE), create_arena(address_space_bytes))
    return CountTables(np.zeros(1, _HEADER_DTYPE), excess, np.zeros(1, np.uint8))


def ensure_count_table_capacity(tables: CountTables, table_count: int, max_key_count: int) -> CountTables:
    """Returns `tables` with capacity for `table_count` tables of up to `max_key_count` keys each."""
    return CountTables(
        ensure_capacity(tables.headers, table_count),
        hash_table.ensure_owner_capacity(tables.excess, table_count),
        ensure_capacity(tables.line_lengths, 2 * max_key_count // _MAX_KEYS_PER_LINE_AFTER_REHASH + 1),
    )


@inline_helper
def compute_home_line(block: Lanes, order: Lanes, key: Lanes) -> Lanes:
    """Accepts integers or vectors. Returns line 0 for an empty table."""
    return block + ((key * _FIBONACCI_MULTIPLIER & _WORD_MASK) >> 1 >> 31 - order)


@inline_helper
def compute_key_masks(owners: Lanes) -> Lanes:
    return (1 << compute_lane_bit_lengths(owners)) - 1


@inline_helper
def _find_slot(words: Array, header: Record, line: int, key_mask: int, key: int) -> tuple[int, int]:
    """Returns the word index of the slot of `key`, or of an empty slot for it, and a mask of its line's empty slots."""
    while True:
        slots = load_lanes(words, line * WORDS_PER_LINE)
        empty_slots = compute_lane_bitmask(slots == 0)
        candidates = (
            compute_lane_bitmask(slots & key_mask == key) | empty_slots << WORDS_PER_LINE
        )  # A match has the lower bit, so it wins.
        if not is_unlikely(candidates == 0):
            return line * WORDS_PER_LINE + (count_trailing_zeros(candidates) & WORDS_PER_LINE - 1), empty_slots
        line = header["block"] + (line + 1 & (1 << header["order"]) - 1)


@kernel_helper
def _add_excess(excess: HashTables, table: int, key: int, delta: int) -> int:
    """Returns the excess of `key` plus `delta`, and stores that unless it is −1."""
    disable_inlining()
    value = get_value(excess, table, key) + delta
    if delta and value >= 0:
        put_value(excess, table, key, value)
    return value


@inline_helper
def get_count(tables: CountTables, table: int, line: int, key_mask: int, key: int) -> int:
    """Returns the exact count of `key`, whose home line is `line`."""
    words = tables.excess.arena.words
    word = words[to_unsigned(_find_slot(words, tables.headers[table], line, key_mask, key)[0])] & _WORD_MASK
    excess = _add_excess(tables.excess, table, key, 0) if word | key_mask == _WORD_MASK else 0
    return int((word >> compute_bit_length(key_mask)) + excess)


@inline_helper
def peek_word(words: Array, line: int, key_mask: int, key: int) -> int:
    """Returns the word of `key` in its home line, or else the last word of that line. `decode_counts` decodes it."""
    matches = compute_lane_bitmask(load_lanes(words, line * WORDS_PER_LINE) & key_mask == key)
    return int(words[to_unsigned(line * WORDS_PER_LINE + count_trailing_zeros(matches | 1 << WORDS_PER_LINE - 1))])


@inline_helper
def decode_counts(peeked_words: Lanes, masks: Lanes, keys: Lanes) -> tuple[Lanes, int]:
    """Returns the counts, and a mask of the lanes that need `get_count` due to a full line or a saturated count."""
    needs_lookup = ((peeked_words & masks != keys) & (peeked_words != 0)) | (peeked_words | masks == _WORD_MASK)
    return peeked_words >> compute_lane_bit_lengths(masks), compute_lane_bitmask(needs_lookup)


@kernel_helper
def _rehash_table(tables: CountTables, header: Record, key_mask: int, key_count: int) -> None:
    """Moves the live keys to a new block sized for `key_count` keys. If `key_count` is 0, only frees the old block."""
    disable_inlining()
    arena = tables.excess.arena
    line_lengths = tables.line_lengths
    old_block, old_order = header["block"], header["order"]
    block = order = 0
    if key_count:
        order = compute_bit_length((key_count - 1) // _MAX_KEYS_PER_LINE_AFTER_REHASH)
        block = allocate_block(arena, order)
        for line in range(to_unsigned(1 << order)):
            line_lengths[line] = 0
        for start in range(old_block * WORDS_PER_LINE, (old_block + (1 << old_order)) * WORDS_PER_LINE, WORDS_PER_LINE):
            live_slots = compute_lane_bitmask(load_lanes(arena.words, start) & ~key_mask)
            while live_slots:
                word = arena.words[to_unsigned(start + count_trailing_zeros(live_slots))]
                new_line = compute_home_line(0, order, word & key_mask)
                while is_unlikely(line_lengths[to_unsigned(new_line)] == WORDS_PER_LINE):
                    new_line = new_line + 1 & (1 << order) - 1
                arena.words[to_unsigned((block + new_line) * WORDS_PER_LINE + line_lengths[to_unsigned(new_line)])] = (
                    word
                )
                line_lengths[to_unsigned(new_line)] += 1
                live_slots &= live_slots - 1
    header["block"], header["order"] = block, order
    header["used_slot_count"] = header["key_count"]
    if old_block:
        free_block(arena, old_block, old_order)


@inline_helper
def add_count(tables: CountTables, table: int, line: int, key_mask: int, key: int, delta: int) -> bool:
    """Adds `delta` to the count of `key`, whose home line is `line`. Returns whether the table was reallocated.

    `delta` is 1, or −1 for a key with a positive count.
    """
    header = tables.headers[to_unsigned(table)]
    words = tables.excess.arena.words
    is_new_table = line == 0
    if is_unlikely(is_new_table):
        _rehash_table(tables, header, key_mask, 1)
        line = header["block"]
    slot, empty_slots = _find_slot(words, header, line, key_mask, key)
    old_word = words[to_unsigned(slot)] & _WORD_MASK
    if is_unlikely(old_word | key_mask == _WORD_MASK) and _add_excess(tables.excess, table, key, delta) >= 0:
        return False
    # The lowest bit of the count is key_mask + 1.
    if delta > 0:
        words[to_unsigned(slot)] = (old_word | key) + key_mask + 1
        header["key_count"] += old_word <= key_mask
        header["used_slot_count"] += old_word == 0
        needs_rehash = header["used_slot_count"] > _MAX_KEYS_PER_LINE << header["order"]
    else:
        new_word = old_word - key_mask - 1
        is_freed = (new_word == key) & (empty_slots != 0)
        words[to_unsigned(slot)] = new_word & is_freed - 1  # 0 if `is_freed`, without a branch
        header["key_count"] -= new_word == key
        header["used_slot_count"] -= is_freed
        needs_rehash = header["key_count"] <= (_MIN_KEYS_PER_LINE << header["order"]) - _MIN_KEYS_PER_LINE
    if is_unlikely(needs_rehash):
        _rehash_table(tables, header, key_mask, header["key_count"])
    return bool(needs_rehash or is_new_table)
