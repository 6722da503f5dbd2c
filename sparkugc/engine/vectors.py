"""Rows of a matrix as vectors."""

import numpy as np

from sparkugc.engine.blocks import Array
from sparkugc.engine.compiled import compiled_unordered


def norms(vectors: Array) -> Array:
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def unit_length(vectors: Array) -> Array:
    return vectors / np.maximum(norms(vectors), 1e-18)[:, None]


@compiled_unordered
def dot(queries: Array, row: int, keys: Array, item: int) -> float:
    total = np.float32(0)
    for place in range(keys.shape[1]):
        total += queries[row, place] * keys[item, place]
    return total  # type: ignore[return-value]
