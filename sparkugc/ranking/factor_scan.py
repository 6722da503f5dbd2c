"""Exact top N of `bias + query · key`, a tile at a time, each scanned while it is still in cache."""

import numpy as np

from sparkugc.numeric.blocks import Array, Arrays, Block
from sparkugc.numeric.compiled import compiled, compiled_unordered
from sparkugc.ranking.lists import Lists, least_score, offer, score_key
from sparkugc.ranking.scan import Audience

TILE_USERS = 256
TILE_ITEMS = 512
EPSILON = float(np.finfo(np.float32).eps)


class FactorScorer:
    """The matrix product only nominates items. A nominee is scored again on its own, so that its
    score, and with it every tie, does not depend on the tile in which it fell."""

    def offer(self, lists: Lists, audience: Audience, items: Arrays, extra: dict[str, Block]) -> None:
        queries = audience.users["vector"]
        query_norms, norms = _norms(queries), _norms(items["vector"])
        rows = audience.personal
        rows = rows[np.argsort(query_norms[rows], kind="stable")]
        # The most promising items first: lists fill early, and the last tiles can be skipped.
        order = np.argsort(-(items["bias"] + np.median(query_norms[rows]) * norms), kind="stable")
        _scan(
            lists, rows, queries, query_norms, items["vector"][order], items["bias"][order], norms[order],
            items["item"][order], items["creator"][order],
        )  # fmt: skip


def _norms(vectors: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


@compiled
def _scan(
    lists: Lists, rows: Array, queries: Array, query_norms: Array,
    keys: Array, biases: Array, norms: Array, items: Array, creators: Array,
) -> None:  # fmt: skip
    width = keys.shape[1]
    product = np.empty(TILE_USERS * TILE_ITEMS, np.float32)
    active = np.full(TILE_USERS, -1)
    tile_queries = np.empty((TILE_USERS, width), np.float32)
    # Bounds the rounding error of both products.
    rounding = 2 * (width + 2) * EPSILON
    largest_norm, largest_bias = norms.max(), np.abs(biases).max()
    for first_row in range(0, len(rows), TILE_USERS):
        tile_rows = rows[first_row : first_row + TILE_USERS]
        longest_query = query_norms[tile_rows].max()
        margin = rounding * (longest_query * largest_norm + largest_bias)
        for first in range(0, len(keys), TILE_ITEMS):
            last = min(first + TILE_ITEMS, len(keys))
            # By Cauchy-Schwarz no score of the tile passes this ceiling.
            ceiling = _highest(biases[first:last], norms[first:last], longest_query) + margin
            count = 0
            for row in tile_rows:
                if ceiling >= least_score(lists.heaps[row]):
                    if active[count] != row:
                        active[count] = row
                        tile_queries[count] = queries[row]
                    count += 1
            if not count:
                continue
            scores = product[: count * (last - first)].reshape(count, last - first)
            np.dot(tile_queries[:count], keys[first:last].T, scores)
            for line in range(count):
                row = active[line]
                floor = np.float32(least_score(lists.heaps[row]) - margin)
                if not _reaching(scores[line], biases[first:last], floor):
                    continue
                for item in range(first, last):
                    if scores[line, item - first] + biases[item] >= floor:
                        score = _dot(queries[row], keys[item]) + biases[item]
                        offer(lists, row, score_key(score, items[item]), items[item], creators[item])
                        floor = np.float32(least_score(lists.heaps[row]) - margin)


@compiled
def _highest(biases: Array, norms: Array, query_norm: float) -> float:
    highest = -np.inf
    for item in range(len(biases)):
        highest = max(highest, biases[item] + query_norm * norms[item])
    return highest


@compiled
def _reaching(products: Array, biases: Array, floor: float) -> bool:
    # No early exit, so that the loop is vectorised.
    reached = False
    for item in range(len(products)):
        reached |= products[item] + biases[item] >= floor
    return reached


@compiled_unordered
def _dot(query: Array, key: Array) -> float:
    total = np.float32(0)
    for place in range(len(query)):
        total += query[place] * key[place]
    return total  # type: ignore[return-value]
