"""Compresses arrays that must stay in memory but are not read for a while."""

from functools import partial
from typing import Any

import lz4.block
import numpy as np

from streamer.columnar.columns import Array


def compress_arrays(tree: Any) -> Any:
    """Returns `tree` with each numeric array replaced by a function that decompresses a copy of that array."""
    if isinstance(tree, dict):
        return {name: compress_arrays(subtree) for name, subtree in tree.items()}
    if not isinstance(tree, np.ndarray) or tree.dtype.hasobject or not tree.size:
        return tree
    # A byte shuffle: bytes of equal significance are similar, so they compress better when they are adjacent.
    shuffled = np.ascontiguousarray(tree).view(np.uint8).reshape(len(tree), -1).T.tobytes()
    return partial(_decompress_array, lz4.block.compress(shuffled), tree.dtype, tree.shape)


def _decompress_array(compressed: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    shuffled = np.frombuffer(lz4.block.decompress(compressed), np.uint8).reshape(-1, shape[0])
    return shuffled.T.copy().view(dtype).reshape(shape)
