"""Byte buffers that kernels read and write a whole vector at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.intrinsics import copy_32_bytes, to_unsigned
from streamer.columnar.jit import inline_helper

# A padded buffer ends in these bytes, so a kernel may load a whole vector at any offset, and a zero ends every loop.
PADDING = bytes(64)


def join_padded(parts: Iterable[Any]) -> Array:
    """Concatenates the bytes-like `parts` and PADDING into a writable uint8 array."""
    return np.frombuffer(bytearray().join((*parts, PADDING)), np.uint8)


@inline_helper
def copy_bytes(source: Array, start: int, end: int, target: Array, offset: int, limit: int) -> int:
    """Copies `source[start:end]` into `target` at `offset`, and returns the offset after the copy.

    May overwrite `target` from the returned offset up to `limit`, because it copies 32-byte blocks.
    """
    target_end = offset + end - start
    while start < end and start + 32 <= len(source) and offset + 32 <= limit:
        copy_32_bytes(source, start, target, offset)
        start += 32
        offset += 32
    while start < end:
        target[to_unsigned(offset)] = source[to_unsigned(start)]
        start += 1
        offset += 1
    return target_end
