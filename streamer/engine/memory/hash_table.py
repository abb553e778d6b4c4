"""One small hash table for each owner, from a positive int32 key to a positive 47-bit value.

Layout: a table is one entry block in the arena, with open addressing and linear probing. An empty slot has key 0.

Invariants:

- A missing key has the value 0.
- Deletion shifts later entries back, so there are no tombstones.
- A table doubles or halves to keep its load factor between 1/4 and 4/5. An empty table has no block.
"""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, ensure_capacity
from streamer.columnar.hashing import hash_integer
from streamer.columnar.intrinsics import disable_inlining, to_signed
from streamer.columnar.jit import inline_helper, kernel_helper
from streamer.engine.memory.arena import WORDS_PER_LINE, Arena, allocate_block, free_block
from streamer.engine.memory.entry_blocks import Block, get_block_capacity, get_entry_value, set_entry

TABLE_HEADER_DTYPE = np.dtype([("block", "i4"), ("order", "i4"), ("key_count", "i4")])


class HashTables(NamedTuple):
    headers: Array  # by owner
    arena: Arena


def ensure_owner_capacity(tables: HashTables, owner_count: int) -> HashTables:
    return HashTables(ensure_capacity(tables.headers, owner_count), tables.arena)


@inline_helper
def get_block(records: Array, owner: int) -> Block:
    """`records` may have any dtype with the fields `block` and `order`."""
    return to_signed(records[owner]["block"]), to_signed(records[owner]["order"])


@inline_helper
def _compute_home_slot(order: int, key: int) -> int:
    # The hash is salted with `order`. Otherwise keys inserted or deleted in one table's slot order would cluster in a
    # table of another size.
    return (hash_integer(key + (order << 32)) >> 1) * get_block_capacity(order) >> 31


@kernel_helper
def _find_slot(words: Array, block: Block, key: int) -> int:
    """Returns the slot of `key`, or the empty slot where it would be inserted."""
    disable_inlining()
    slot = _compute_home_slot(block[1], key)
    keys_start = block[0] * WORDS_PER_LINE
    while words[keys_start + slot] != key and words[keys_start + slot] != 0:
        slot = slot + 1 if slot + 1 < get_block_capacity(block[1]) else 0
    return slot


@inline_helper
def get_value(tables: HashTables, owner: int, key: int) -> int:
    block = get_block(tables.headers, owner)
    return get_entry_value(tables.arena.words, block, _find_slot(tables.arena.words, block, key))


@kernel_helper
def put_value(tables: HashTables, owner: int, key: int, value: int) -> None:
    """Sets `key` to `value`, or deletes `key` if `value` is 0."""
    disable_inlining()
    header = tables.headers[owner]
    words = tables.arena.words
    if header["block"] == 0:
        header["block"] = allocate_block(tables.arena, 0)
    first_line, order = block = get_block(tables.headers, owner)
    slot_count = get_block_capacity(order)
    slot = _find_slot(words, block, key)
    header["key_count"] += (value != 0) - (words[first_line * WORDS_PER_LINE + slot] != 0)
    next_slot = slot
    while value == 0:  # Later entries shift back into the gap, unless that would put them before their home slot.
        next_slot = (next_slot + 1) % slot_count
        other_key = words[first_line * WORDS_PER_LINE + next_slot]
        if other_key == 0:
            break
        if (next_slot - _compute_home_slot(order, other_key)) % slot_count >= (next_slot - slot) % slot_count:
            set_entry(words, block, slot, other_key, get_entry_value(words, block, next_slot))
            slot = next_slot
    set_entry(words, block, slot, key if value else 0, value)

    if header["key_count"] == 0:
        clear_table(tables, owner)
    elif 5 * header["key_count"] > 4 * slot_count or (order and 4 * header["key_count"] < slot_count):
        header["order"] += 1 if 2 * header["key_count"] > slot_count else -1
        header["block"] = allocate_block(tables.arena, header["order"])
        new_block = get_block(tables.headers, owner)
        for old_slot in range(slot_count):
            other_key = words[first_line * WORDS_PER_LINE + old_slot]
            if other_key:
                new_slot = _find_slot(words, new_block, other_key)
                set_entry(words, new_block, new_slot, other_key, get_entry_value(words, block, old_slot))
        free_block(tables.arena, first_line, order)


@inline_helper
def clear_table(tables: HashTables, owner: int) -> None:
    header = tables.headers[owner]
    if header["block"]:
        free_block(tables.arena, header["block"], header["order"])
    header["block"] = header["order"] = header["key_count"] = 0
