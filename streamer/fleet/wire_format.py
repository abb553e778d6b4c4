"""Turns a tree into bytes and back, at the cost of one copy. Kafka's own checksum guards them on the way.

The bytes are the length of a JSON header, the header, and the arrays. Each part is padded to a multiple of 8 bytes.
"""

import json
import math
from typing import Any

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.serialization import SerializedTree, extract_arrays, insert_array

_WORD = 8


def to_bytes(tree: SerializedTree) -> bytes:
    arrays: list[Any] = []
    parts: list[Any] = []

    def add(path: list[str], array: Array) -> None:
        arrays.append([path, array.dtype.str, array.shape])
        parts.extend([np.ascontiguousarray(array).ravel().data, bytes(-array.nbytes % _WORD)])

    header = json.dumps([extract_arrays(tree, add), arrays], default=np.generic.item).encode()
    header += b" " * (-len(header) % _WORD)
    return b"".join([len(header).to_bytes(_WORD), header, *parts])


def from_bytes(content: bytearray) -> SerializedTree:
    """The arrays use the memory of `content`."""
    start = _WORD + int.from_bytes(content[:_WORD])
    tree, arrays = json.loads(content[_WORD:start])
    for path, kind, shape in arrays:
        array = np.frombuffer(content, kind, math.prod(shape), start).reshape(shape)
        insert_array(tree, path, array)
        start += array.nbytes + -array.nbytes % _WORD
    return dict(tree)
