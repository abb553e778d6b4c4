"""With bounds checking on, a load or store raises IndexError if any of its bytes is outside the array."""

import numba
import numpy as np
import pytest

from streamer.columnar import intrinsics

ARRAY_BYTES = 256
WORD_COUNT = ARRAY_BYTES // 4

# For each access: the array's dtype, the largest valid index, and a function that performs the access at an index.
ACCESSES = {
    "load a byte": (np.uint8, ARRAY_BYTES - 1, lambda array, index: intrinsics.load_byte(array, index)),
    "load a word": (np.uint8, ARRAY_BYTES - 8, lambda array, index: intrinsics.load_word(array, index)),
    "scan JSON": (np.uint8, ARRAY_BYTES - 64, lambda array, index: intrinsics.find_special_json_bytes(array, index)),
    "copy from": (np.uint8, ARRAY_BYTES - 32, lambda array, index: intrinsics.copy_32_bytes(array, index, array, 0)),
    "copy to": (np.uint8, ARRAY_BYTES - 32, lambda array, index: intrinsics.copy_32_bytes(array, 0, array, index)),
    "load an int48": (np.uint32, ARRAY_BYTES // 6 - 1, lambda array, index: intrinsics.load_int48(array, 0, index)),
    "store an int48": (np.uint32, WORD_COUNT - 2, lambda array, index: intrinsics.store_int48(array, index, 0, 7)),
    "move from": (np.uint32, ARRAY_BYTES - 10, lambda array, index: intrinsics.move_bytes(array, 0, index, 0, 10)),
    "move to": (np.uint32, ARRAY_BYTES - 10, lambda array, index: intrinsics.move_bytes(array, 0, 0, index, 10)),
    "move a count": (np.uint32, ARRAY_BYTES - 4, lambda array, index: intrinsics.move_bytes(array, 1, 0, 0, index)),
    "load lanes": (
        np.uint32,
        WORD_COUNT - intrinsics.LANE_COUNT,
        lambda array, index: intrinsics.compute_lane_bitmask(intrinsics.load_lanes(array, index)),
    ),
    "load masked lanes": (
        np.uint32,
        WORD_COUNT,
        lambda array, index: intrinsics.compute_lane_bitmask(intrinsics.load_lanes_masked(array, index)),
    ),
    "store lanes": (
        np.uint32,
        WORD_COUNT - intrinsics.LANE_COUNT,
        lambda array, index: intrinsics.store_lanes(array, index, intrinsics.load_lanes(array, 0)),
    ),
}


@pytest.mark.parametrize("access", ACCESSES)
def test_checked_access_raises_outside_the_array(access, monkeypatch):
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    dtype, max_index, function = ACCESSES[access]
    compiled = numba.njit(function)
    array = np.zeros(ARRAY_BYTES, np.uint8).view(dtype)
    compiled(array, 0)
    compiled(array, max_index)
    for index in (-1, max_index + 1):
        with pytest.raises(IndexError, match="out of bounds"):
            compiled(array, index)


def test_prefetches_are_never_checked(monkeypatch):
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)

    @numba.njit
    def prefetch_all(array, index):
        intrinsics.prefetch(array, index)
        intrinsics.prefetch_record(array, index)
        intrinsics.prefetch_to_outer_cache(array, index)

    prefetch_all(np.zeros(1), 1000)


def test_loads_are_unchecked_by_default(monkeypatch):
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", None)
    buffer = np.arange(16, dtype=np.uint8)
    load_word = numba.njit(lambda array, index: intrinsics.load_word(array, index))
    assert load_word(buffer[:4], 0) == int.from_bytes(buffer[:8].tobytes(), "little")
