"""Samples that depend on nothing but what is sampled."""

from zlib import crc32

import numpy as np

from sparkugc.engine.blocks import Array


def hash_fraction(purpose: str, seed: int, *keys: Array) -> Array:
    """A number from 0 to 1 for each row of the keys, by SplitMix64's mixing function."""
    state = np.full(len(keys[0]), crc32(purpose.encode()) << 32 | seed, np.uint64)
    for key in keys:
        state += (key.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state ^= state >> np.uint64(shift)
            state *= np.uint64(factor)
    return (state >> np.uint64(11)) / 2**53
