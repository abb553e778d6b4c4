"""Decompresses a record batch in chunks, which bounds memory: a few kilobytes may expand to gigabytes."""

import sys
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from functools import partial
from typing import Any

import cramjam
import numpy as np
from lz4.frame import LZ4FrameDecompressor

from streamer.columnar.columns import Array
from streamer.columnar.jit import kernel
from streamer.columnar.varint import encode_varint32

NO_COMPRESSION, GZIP, SNAPPY, LZ4, ZSTD = range(5)  # Kafka's codec ids
CHUNK_BYTES = 4 * 2**20
_XERIAL_MAGIC = b"\x82SNAPPY\0"
_XERIAL_HEADER_BYTES = 16
_MAX_SNAPPY_WINDOW_BYTES = 32 * 2**20
_SNAPPY_LITERAL, _SNAPPY_SHORT_COPY = 0, 1  # element types; 2 and 3 are copies with longer distances
_SNAPPY_LONG_LITERAL_TAG = b"\xfc"  # a literal whose length minus 1 follows in four bytes


def decompress(codec: int, data: memoryview) -> Iterator[bytes]:
    """Yields `data` decompressed, in chunks below 2 * CHUNK_BYTES. Only the last is shorter than CHUNK_BYTES.

    Raises ValueError if `codec` is unknown, or on reaching corrupt data.
    """
    parts = []
    size = 0
    try:
        for part in _DECOMPRESSORS[codec](data):
            parts.append(part)
            size += len(part)
            if size >= CHUNK_BYTES:
                yield b"".join(parts)
                parts = []
                size = 0
    except (KeyError, RuntimeError, zlib.error, zstd.ZstdError, cramjam.DecompressionError) as error:
        raise ValueError(f"cannot decompress: {error}") from None
    yield b"".join(parts)


def _split_chunks(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


def _decompress_frames(create_decompressor: Callable[[], Any], data: bytes | memoryview) -> Iterator[bytes]:
    """Decompresses one or more concatenated gzip, LZ4 or Zstandard frames."""
    while data:
        decompressor = create_decompressor()
        while not decompressor.eof:
            part = decompressor.decompress(data, CHUNK_BYTES)
            yield part
            if not part and not decompressor.eof:
                raise ValueError("the compressed data is truncated")
            data = getattr(decompressor, "unconsumed_tail", b"")  # Only zlib does not buffer its unread input.
        data = decompressor.unused_data


def _decompress_snappy(data: memoryview) -> Iterator[memoryview]:
    """Accepts one raw Snappy block, or the xerial framing of Java clients: many small length-prefixed blocks."""
    if data[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        yield from _decompress_snappy_block(data)
        return
    end = _XERIAL_HEADER_BYTES
    while (start := end + 4) < len(data):
        end = start + int.from_bytes(data[end:start])
        yield from _decompress_snappy_block(data[start:end])


def _decompress_snappy_block(block: memoryview) -> Iterator[memoryview]:
    """Splits a large `block` into self-contained sub-blocks, because cramjam decompresses only complete blocks.

    A block is its uncompressed size as a varint, followed by elements. An element is either a literal or a copy of
    earlier output. Each sub-block therefore starts with the window of output that copies can refer to, as one literal.
    """
    if cramjam.snappy.decompress_raw_len(block) <= CHUNK_BYTES:
        yield memoryview(cramjam.snappy.decompress_raw(block))
        return
    preamble_bytes = next(index for index, byte in enumerate(block) if byte < 128) + 1
    elements = block[preamble_bytes:]
    _, _, max_distance = _measure_snappy_elements(np.frombuffer(elements, np.uint8), sys.maxsize)
    window_bytes = min(max_distance, _MAX_SNAPPY_WINDOW_BYTES)
    window = memoryview(b"")
    while elements:
        input_bytes, output_bytes, _ = _measure_snappy_elements(np.frombuffer(elements, np.uint8), CHUNK_BYTES)
        if not input_bytes:
            raise ValueError("the compressed data is truncated")
        size = len(window) + output_bytes
        window_tag = _SNAPPY_LONG_LITERAL_TAG + (len(window) - 1).to_bytes(4, "little") if window else b""
        output = memoryview(
            cramjam.snappy.decompress_raw(b"".join((encode_varint32(size), window_tag, window, elements[:input_bytes])))
        )
        yield from _split_chunks(output[len(window) :])
        window = output[max(size - window_bytes, 0) :]
        elements = elements[input_bytes:]


@kernel
def _measure_snappy_elements(data: Array, min_output_bytes: int) -> tuple[int, int, int]:
    """Scans complete elements until they expand to `min_output_bytes`, or `data` ends.

    Returns their compressed size, their uncompressed size and their longest copy distance.
    """
    offset = output_bytes = max_distance = 0
    while offset < len(data) and output_bytes < min_output_bytes:
        element_type = data[offset] % 4
        tag_bits = data[offset] // 4
        operand_bytes = max(tag_bits - 59, 0) if element_type == _SNAPPY_LITERAL else 1 << (element_type - 1)
        element_end = offset + 1 + operand_bytes
        if element_end > len(data):
            break
        operand = 0
        for index in range(operand_bytes):
            operand |= data[offset + 1 + index] * (1 << 8 * index)
        if element_type == _SNAPPY_LITERAL:  # The length of a long literal is in the operand.
            length = (operand if operand_bytes else tag_bits) + 1
            element_end += length
        elif element_type == _SNAPPY_SHORT_COPY:  # The tag holds the high bits of the distance.
            length = (tag_bits & 7) + 4
            max_distance = max(max_distance, (tag_bits >> 3) << 8 | operand)
        else:
            length = tag_bits + 1
            max_distance = max(max_distance, operand)
        if element_end > len(data):
            break
        offset = element_end
        output_bytes += length
    return offset, output_bytes, max_distance


_DECOMPRESSORS: dict[int, Callable[[memoryview], Iterator[bytes | memoryview]]] = {
    NO_COMPRESSION: _split_chunks,
    GZIP: partial(_decompress_frames, partial(zlib.decompressobj, zlib.MAX_WBITS | 16)),
    SNAPPY: _decompress_snappy,
    LZ4: partial(_decompress_frames, LZ4FrameDecompressor),
    ZSTD: partial(_decompress_frames, zstd.ZstdDecompressor),
}
