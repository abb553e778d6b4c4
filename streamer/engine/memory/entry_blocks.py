"""Treats an arena block as an array of entries. An entry is an int32 key and a signed 48-bit value.

Layout: all keys come first, so that they can be scanned as vectors, and then all values.
"""

from streamer.columnar.columns import Array
from streamer.columnar.intrinsics import load_int48, move_bytes, store_int48
from streamer.columnar.jit import inline_helper
from streamer.engine.memory.arena import LINE_BYTES, WORDS_PER_LINE

type Block = tuple[int, int]  # its first line and its order

_KEY_BYTES = 4
_VALUE_BYTES = 6


@inline_helper
def get_block_capacity(order: int) -> int:
    """Returns the number of entries that fit in a block of size class `order`."""
    return (LINE_BYTES << order) // (_KEY_BYTES + _VALUE_BYTES)


@inline_helper
def get_entry_value(words: Array, block: Block, index: int) -> int:
    return int(load_int48(words, block[0] * WORDS_PER_LINE + get_block_capacity(block[1]), index))


@inline_helper
def set_entry(words: Array, block: Block, index: int, key: int, value: int) -> None:
    words[block[0] * WORDS_PER_LINE + index] = key
    store_int48(words, block[0] * WORDS_PER_LINE + get_block_capacity(block[1]), index, value)


@inline_helper
def move_entries(words: Array, source: Block, source_index: int, target: Block, target_index: int, count: int) -> None:
    """Moves `count` entries. The source and target ranges may overlap."""
    source_keys, target_keys = source[0] * LINE_BYTES, target[0] * LINE_BYTES
    move_bytes(
        words, 0, source_keys + _KEY_BYTES * source_index, target_keys + _KEY_BYTES * target_index, _KEY_BYTES * count
    )
    source_value = source_keys + _KEY_BYTES * get_block_capacity(source[1]) + _VALUE_BYTES * source_index
    target_value = target_keys + _KEY_BYTES * get_block_capacity(target[1]) + _VALUE_BYTES * target_index
    move_bytes(words, 0, source_value, target_value, _VALUE_BYTES * count)
