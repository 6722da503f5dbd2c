"""Keeping the largest keys of a stream. A key packs a value and its tie-break into one integer."""

import numpy as np

from sparkugc.engine.blocks import Array
from sparkugc.engine.compiled import compiled, compiled_leaf

EMPTY = np.iinfo(np.int64).min
INDEX_BITS = 31
LAST_INDEX = 2**INDEX_BITS - 1


@compiled
def pack_key(value: int, index: int) -> int:
    """Higher values of up to 32 bits come first, and then lower indices."""
    return np.int64(value) << INDEX_BITS | (LAST_INDEX - index)


def unpack_keys(keys: Array) -> tuple[Array, Array]:
    return keys >> INDEX_BITS & 0xFFFFFFFF, (LAST_INDEX - (keys & LAST_INDEX)).astype(np.int32)


@compiled_leaf
def replace_least(heap: Array, key: int) -> None:
    """Put the key in place of `heap[0]`, the least of a full heap. A new heap is all EMPTY."""
    # With unsigned places, numba spares each access its test for a negative one.
    one = np.uint64(1)
    parent, child, size = np.uint64(0), one, np.uint64(len(heap))
    while child < size:
        child += np.uint64(heap[min(child + one, size - one)] < heap[child])
        if heap[child] >= key:
            break
        heap[parent] = heap[child]
        parent, child = child, child + child + one
    heap[parent] = key
