"""What a hit is worth at each rank of a list, as in DCG."""

import numpy as np

from sparkugc.engine.blocks import Array


def discount(ranks: Array, cutoff: int) -> Array:
    """Ranks count from 0, and may be estimates that are not whole."""
    return (ranks < cutoff) / np.log2(ranks + 2)


def ideal_dcg(relevant: Array, cutoff: int) -> Array:
    """Of a list that begins with all its relevant items."""
    return np.cumsum(discount(np.arange(cutoff), cutoff))[np.minimum(relevant, cutoff) - 1]
