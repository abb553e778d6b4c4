"""Variable-length integers, as Kafka, Avro, Protobuf and Snappy encode them.

A varint stores seven bits per byte, least significant first. The high bit of a byte is set if another byte follows.
Zigzag encoding first maps the signed integers 0, -1, 1, -2, ... to 0, 1, 2, 3, ...
"""

from streamer.columnar.buffers import PADDING
from streamer.columnar.columns import Array
from streamer.columnar.intrinsics import compute_bit_length, load_byte
from streamer.columnar.jit import inline_helper

MAX_VARINT32_BYTES = 5


@inline_helper
def read_varint(data: Array, offset: int) -> tuple[int, int]:
    """Returns the varint at `offset` of the padded buffer `data`, and the offset after it.

    If the value exceeds 64 bits, the returned offset is inside the padding, and so past the end of any message.
    """
    value = shift = 0
    while shift < 70:
        byte = load_byte(data, offset)
        value |= (byte & 127) << shift
        shift += 7
        offset += 1
        if byte < (128 if shift < 70 else 2):  # The tenth byte holds only bit 63.
            return value, offset
    return 0, len(data) - len(PADDING) + 1


@inline_helper
def read_varint32(data: Array, offset: int) -> tuple[int, int]:
    """Like `read_varint`, for a buffer without padding.

    If the varint is truncated or longer than MAX_VARINT32_BYTES, the returned offset is past the end of `data`.
    """
    value = 0
    for index in range(min(len(data) - offset, MAX_VARINT32_BYTES)):
        byte = load_byte(data, offset + index)
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, offset + index + 1
    return 0, len(data) + 1


@inline_helper
def decode_zigzag(encoded: int) -> int:
    """Returns the signed integer for `encoded`, whose lowest bit is the sign."""
    return (encoded >> 1 & 0x7FFF_FFFF_FFFF_FFFF) ^ -(encoded & 1)


@inline_helper
def read_zigzag(data: Array, offset: int) -> tuple[int, int]:
    """Like `read_varint`, for the zigzag-encoded signed integers of Kafka and Avro."""
    encoded, offset = read_varint(data, offset)
    return decode_zigzag(encoded), offset


@inline_helper
def count_zigzag_bytes(value: int) -> int:
    """Returns the number of bytes that `write_zigzag` writes for `value`."""
    return int(compute_bit_length(value) // 7 + 1)


@inline_helper
def write_zigzag(value: int, target: Array, offset: int) -> int:
    """Writes the non-negative `value` as a zigzag varint at `offset`, and returns the offset after it."""
    encoded = 2 * value
    while encoded > 127:
        target[offset] = encoded & 127 | 128
        encoded >>= 7
        offset += 1
    target[offset] = encoded
    return offset + 1


def encode_varint32(value: int) -> bytes:
    """Returns the unsigned 32-bit `value` as a varint of exactly MAX_VARINT32_BYTES."""
    return bytes([*(value >> shift & 127 | 128 for shift in (0, 7, 14, 21)), value >> 28])
