"""Embeddings on the graph of pairs and authorships as of one moment, between users and the pool's items.

They start from ABCPRec's consumer vectors, and so reach the items and users that it never saw. What decides tomorrow is
mostly the community that an item is in, which plain means bring out. What decides a held-out pair of a log without
times is finer, and needs least squares.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from sparkugc.data.log import IndexedLog
from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.sparse import Ragged, find
from sparkugc.engine.vectors import unit_length
from sparkugc.models.blend.least_squares import improved

# More sweeps of means would blur the communities. Least squares gains from more, most of all on a small log.
MEAN_SWEEPS = 2
FEWEST_SWEEPS, MOST_SWEEPS, EDGES_SWEPT = 4, 14, 6_000_000
# Of conjugate gradients: in a sweep, and for a user who starts from nothing.
SWEEP_STEPS, FOLDING_STEPS = 2, 6
NOISE, NOISE_ROWS = 0.01, 4099
# What an item outside the pool counts for in its user's mean, where the user's own starting vector stands in for it.
OUTSIDE_WEIGHT = 3
# The confidence in an edge grows with the root of the graph's sparsity, and L2 with the confidence.
CONFIDENCE_SCALE, L2_PER_CONFIDENCE = 1.7, 5


class Graph(NamedTuple):
    """Some users' edges."""

    weights: csr_array  # (users, places in the pool)
    outside: Array  # each user's weight on other items

    @classmethod
    def of(cls, pairs: Ragged, works: Ragged, size: int, users: Arrays) -> "Graph":
        """The edges have their item's `place` in a pool of this size, or -1."""
        shape = len(pairs.starts) - 1, size
        weights, outside = csr_array(shape, dtype=np.float32), users["older_weight"] + users["older_works"]
        for edges in (pairs, works):
            inside = edges.where(edges.columns["place"] >= 0)
            weights += csr_array((inside.columns["weight"], inside.columns["place"], inside.starts), shape)
            outside += edges.total(edges.columns["weight"] * (edges.columns["place"] < 0))
        return cls(weights, outside)


def edges_before(log: IndexedLog, pairs: Ragged, works: Ragged, pool: Arrays, now: float) -> tuple[Ragged, Ragged]:
    """With each edge's relative `weight`, and its item's `place` among the pool's members, or -1."""
    works = works.with_columns(age=log.known_ages(works.columns["age"]), weight=np.ones(works.starts[-1], np.float32))
    pairs = pairs.with_columns(weight=pairs.columns["weight"] / np.float32(log.mean_weight))
    place_of = np.append(np.where(pool["member"], np.arange(len(pool["member"]), dtype=np.int32), -1), np.int32(-1))
    first, second = (edges.where(edges.columns["age"] > now) for edges in (pairs, works))
    return (
        first.with_columns(place=place_of[find(pool["item"], first.columns["item"])]),
        second.with_columns(place=place_of[find(pool["item"], second.columns["item"])]),
    )


def user_means(graph: Graph, user: Array, vectors: Array, items: Array | None) -> Array:
    """From the `items`' embeddings, or before the first sweep from the users' own `vectors` alone."""
    # Faint noise lets a group that is newer than the factor model find a direction of its own.
    start = unit_length(vectors) + np.float32(NOISE) * _noise(vectors.shape[1])[user % NOISE_ROWS]
    if items is None:
        return start
    return unit_length(graph.weights @ items + (np.float32(OUTSIDE_WEIGHT) * graph.outside)[:, None] * start)


@cache
def _noise(width: int) -> Array:
    return np.random.default_rng(0).standard_normal((NOISE_ROWS, width), np.float32)


class LeastSquares(NamedTuple):
    items: Array
    confidence: float

    @classmethod
    def solved(cls, weights: csr_array, users: Array) -> "LeastSquares":
        confidence = CONFIDENCE_SCALE * (weights.shape[0] * weights.shape[1] / max(weights.nnz, 1)) ** 0.5
        by_item, items = csr_array(weights.T), np.zeros((weights.shape[1], users.shape[1]), np.float32)
        users = users * (np.diff(weights.indptr) > 0)[:, None]
        for left in reversed(range(min(max(EDGES_SWEPT // max(weights.nnz, 1), FEWEST_SWEEPS), MOST_SWEEPS))):
            items = _half_sweep(items, by_item, users, confidence)
            users = _half_sweep(users, weights, items, confidence) if left else users
        return cls(items, confidence)

    def users(self, weights: csr_array) -> Array:
        blank = np.zeros((weights.shape[0], self.items.shape[1]), np.float32)
        return _half_sweep(blank, weights, self.items, self.confidence, FOLDING_STEPS)


def _half_sweep(
    vectors: Array, weights: csr_array, others: Array, confidence: float, steps: int = SWEEP_STEPS
) -> Array:
    edges = weights.indptr.astype(np.int64), weights.indices.astype(np.int32), 1 + np.float32(confidence) * weights.data
    return improved(
        vectors, *edges, others, (others.T @ others).astype(np.float64), L2_PER_CONFIDENCE * confidence, steps
    )
