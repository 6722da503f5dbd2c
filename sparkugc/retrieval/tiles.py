"""Arranging a block of items so that most of it can be ruled out for a user without being scored."""

from typing import NamedTuple

import numpy as np

from sparkugc.engine.blocks import Array
from sparkugc.engine.vectors import norms

TILE_ITEMS = 128
ITEMS_PER_CLUSTER, MOST_CLUSTERS, SAMPLED_PER_CLUSTER = 512, 256, 64


class Tiles(NamedTuple):
    """Items that lie around the same centre, the most promising tiles first.

    No score of an item passes `query · centre + |query| · radius + bias`, however well or badly
    the centres were chosen.
    """

    order: Array  # the item in each place. A short tile is filled up with its first item.
    radii: Array  # of each place
    sizes: Array  # of each tile
    clusters: Array  # of each tile
    centres: Array


def arrange(keys: Array, biases: Array, usual_query_norm: float) -> Tiles:
    centres = _centres(keys, min(len(keys) // ITEMS_PER_CLUSTER + 1, MOST_CLUSTERS))
    cluster = _nearest(keys, centres)
    radii = norms(keys - centres[cluster])
    promise = biases + usual_query_norm * radii

    by_cluster = np.lexsort((-promise, cluster))
    members = np.bincount(cluster)
    place = (np.arange(len(keys)) - np.repeat(np.cumsum(members) - members, members)) % TILE_ITEMS
    tile, firsts = np.cumsum(place == 0) - 1, by_cluster[place == 0]
    order = np.repeat(firsts[:, None], TILE_ITEMS, axis=1)
    order[tile, place] = by_cluster
    # Lists then fill early with good items, which rules out more of the later ones.
    visits = np.argsort(-promise[firsts], kind="stable")
    order = order[visits].ravel()
    return Tiles(order, radii[order], np.bincount(tile)[visits], cluster[firsts][visits], centres)


def _centres(keys: Array, count: int) -> Array:
    """A few steps of k-means on a sample. SciPy's takes as long as the tiles that it would save."""
    sample = keys[:: max(len(keys) // (count * SAMPLED_PER_CLUSTER), 1)]
    centres = sample[:: len(sample) // count][:count]
    for _ in range(4):
        members = (_nearest(sample, centres) == np.arange(count)[:, None]).astype(np.float32)
        centres = members @ sample / np.maximum(members.sum(axis=1, keepdims=True), 1)
    return centres


def _nearest(keys: Array, centres: Array) -> Array:
    half_squares = norms(centres) ** 2 / 2
    pieces = np.array_split(keys, len(keys) // 1024 + 1)
    return np.concatenate([np.argmax(piece @ centres.T - half_squares, axis=1) for piece in pieces])
