"""A buddy allocator for millions of small blocks that resize independently, so that no large array is ever copied.

Layout:

- The arena is an array of int32 *words*. A *line* is 16 words, which is one cache line.
- A block's *order* is its size class: it has 2**order lines. A block is identified by the index of its first line.
- The free blocks of each order form a doubly linked free list, whose links are stored in the blocks themselves.

Invariants:

- A block is aligned to its size, so its buddy is at `block ^ (1 << order)`.
- Line 0 is never allocated and stays zero. An owner without a block points to it.
- `free_tags[block]` is order + 1 if a free block starts at that line, and 0 otherwise.
"""

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.intrinsics import disable_inlining
from streamer.columnar.jit import kernel_helper

WORDS_PER_LINE = 16
LINE_BYTES = 4 * WORDS_PER_LINE
_ORDER_COUNT = 31
_MADV_POPULATE_WRITE = 23
# The elements of `Arena.header` after the free-list heads. Both are counted in lines.
_HIGH_WATER_MARK, _ALLOCATED_LINES = _ORDER_COUNT, _ORDER_COUNT + 1
# The words of a free block that hold its links.
_NEXT, _PREVIOUS = range(2)


class Arena(NamedTuple):
    words: Array
    free_tags: Array  # by line
    header: Array  # the head of each order's free list, then _HIGH_WATER_MARK and _ALLOCATED_LINES


def get_physical_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def reserve_array(dtype: np.dtype[Any], size_bytes: int) -> Array:
    """Reserves address space for an array of zeros that never has to move. Only touched pages use physical memory."""
    size_bytes = min(size_bytes, get_physical_memory_bytes() * 9 // 10)
    length = min(size_bytes // dtype.itemsize, 2**31 - 1)
    mapping = mmap.mmap(-1, length * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Access is random, so with small pages every lookup would miss the TLB.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, dtype)


def prefault_pages(array: Array, used_bytes: int, prefault_bytes: int) -> None:
    """Faults in the next `prefault_bytes` of a reserved array. No value changes, so any thread may call it."""
    if sys.platform == "linux" and used_bytes + prefault_bytes <= array.nbytes:
        # mmap.madvise would hold the GIL, and ctypes releases it. Linux before 5.14 returns a harmless error.
        start = ctypes.c_void_p(array.ctypes.data + used_bytes - used_bytes % mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(prefault_bytes), _MADV_POPULATE_WRITE)


def create_arena(size_bytes: int) -> Arena:
    lines = reserve_array(np.dtype((np.int32, WORDS_PER_LINE)), size_bytes)
    header = np.zeros(_ORDER_COUNT + 2, np.int64)
    header[_HIGH_WATER_MARK] = 1
    return Arena(lines.reshape(-1), np.zeros(len(lines), np.int8), header)


def get_high_water_bytes(arena: Arena) -> int:
    """Returns the byte offset of the end of the highest block that was ever allocated."""
    return int(arena.header[_HIGH_WATER_MARK]) * LINE_BYTES


def get_allocated_bytes(arena: Arena) -> int:
    return int(arena.header[_ALLOCATED_LINES]) * LINE_BYTES


@kernel_helper
def _unlink_free_block(arena: Arena, block: int, order: int) -> None:
    next_block, previous_block = (
        arena.words[block * WORDS_PER_LINE + _NEXT],
        arena.words[block * WORDS_PER_LINE + _PREVIOUS],
    )
    if previous_block:
        arena.words[previous_block * WORDS_PER_LINE + _NEXT] = next_block
    else:
        arena.header[order] = next_block
    if next_block:
        arena.words[next_block * WORDS_PER_LINE + _PREVIOUS] = previous_block
    arena.free_tags[block] = 0


@kernel_helper
def free_block(arena: Arena, block: int, order: int) -> None:
    """Coalesces `block` with its free buddies, and pushes the result onto its free list."""
    disable_inlining()
    arena.header[_ALLOCATED_LINES] -= 1 << order
    while arena.free_tags[block ^ (1 << order)] == order + 1:
        _unlink_free_block(arena, block ^ (1 << order), order)
        block &= ~(1 << order)
        order += 1
    next_block = arena.header[order]
    arena.words[block * WORDS_PER_LINE + _NEXT] = next_block
    arena.words[block * WORDS_PER_LINE + _PREVIOUS] = 0
    if next_block:
        arena.words[next_block * WORDS_PER_LINE + _PREVIOUS] = block
    arena.header[order] = block
    arena.free_tags[block] = order + 1


@kernel_helper
def allocate_block(arena: Arena, order: int) -> int:
    """Returns a zeroed block of 2**order lines."""
    disable_inlining()
    free_order = order
    while free_order < _ORDER_COUNT and arena.header[free_order] == 0:
        free_order += 1
    if free_order < _ORDER_COUNT:  # Split the smallest free block that is large enough.
        block = arena.header[free_order]
        _unlink_free_block(arena, block, free_order)
        arena.header[_ALLOCATED_LINES] += 1 << free_order
        for buddy_order in range(order, free_order):
            free_block(arena, block + (1 << buddy_order), buddy_order)
    else:
        if arena.header[_HIGH_WATER_MARK] + (4 << order) > len(arena.free_tags):
            raise MemoryError("the state has outgrown its address space")
        old_mark = block = arena.header[_HIGH_WATER_MARK]
        for padding_order in range(order):  # Align the block, and put the padding on the free lists.
            if block & (1 << padding_order):
                free_block(arena, block, padding_order)
                block += 1 << padding_order
        arena.header[_HIGH_WATER_MARK] = block + (1 << order)
        arena.header[_ALLOCATED_LINES] += arena.header[_HIGH_WATER_MARK] - old_mark
    words = arena.words[block * WORDS_PER_LINE : (block + (1 << order)) * WORDS_PER_LINE]
    for index in range(len(words)):
        words[index] = 0
    return int(block)
