"""Exact top N of `bias + query · key`.

Vectors rounded to bytes rule most items out, with a margin that covers all their rounding. Each
item that is left is scored in full on its own, so no score, and no tie, depends on its tile.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from sparkugc.numeric.blocks import Array, Arrays, Block
from sparkugc.numeric.compiled import compiled, compiled_unordered
from sparkugc.ranking.byte_product import GROUP_ITEMS, GROUP_USERS, reaching_floor
from sparkugc.ranking.lists import Lists, least_score, offer, score_key
from sparkugc.ranking.scan import Audience, DenseScores

# A tile's vectors share one scale. A tile of rounded keys stays in the first-level cache.
TILE_USERS, TILE_ITEMS = 128, 256
# Keys are stored with this added, since the instruction wants one operand unsigned.
KEY_OFFSET = 64
# Two rounded vectors no longer than this have a product that fits in 16 bits.
LONGEST = 181
LOWEST, HIGHEST = -(2**15), 2**15 - 1
EPSILON = float(np.finfo(np.float32).eps)


class Rounded(NamedTuple):
    """Whole tiles of vectors as small whole numbers. The other fields have one entry for each tile."""

    values: Array
    unit: Array  # what 1 stands for
    longest: Array  # the greatest norm, before or after rounding
    error: Array  # the greatest norm of a rounding error


class FactorScorer:
    def offer(self, lists: Lists, audience: Audience, items: Arrays, extra: dict[str, Block]) -> None:
        queries, rows = audience.users["vector"], audience.personal
        query_norms = _norms(queries)[rows]
        rows = rows[np.argsort(query_norms, kind="stable")]
        # The most promising items first: lists fill early, and the last tiles can be skipped.
        order = np.argsort(-(items["bias"] + np.median(query_norms) / 2 * _norms(items["vector"])), kind="stable")
        keys = items["vector"][order]

        small_queries, small_keys = _round(queries[rows], TILE_USERS, 127), _round(keys, TILE_ITEMS, KEY_OFFSET - 1)
        starts = (-KEY_OFFSET * small_queries.values.sum(axis=1, dtype=np.int64)).astype(np.int16)
        doubled = np.repeat(small_queries.values.view(np.int16), 2, axis=1).view(np.int32)
        grouped = (small_keys.values + np.int8(KEY_OFFSET)).view(np.int16).reshape(-1, GROUP_ITEMS, doubled.shape[1])
        _scan(
            lists, rows, queries, small_queries._replace(values=doubled), starts,
            keys, small_keys._replace(values=grouped.transpose(0, 2, 1).copy()),
            items["bias"][order], items["item"][order], items["creator"][order],
        )  # fmt: skip

    def dense(self, audience: Audience, items: Arrays, extra: dict[str, Block]) -> DenseScores:
        # Rounded from double precision, equal items tie wherever they fall in the product.
        queries = np.column_stack([audience.users["vector"], np.ones(len(audience.users["user"]))])
        keys = np.column_stack([items["vector"], items["bias"].astype(np.float64)])
        return lambda rows, columns: (queries[rows] @ keys[columns].T).astype(np.float32)


def _norms(vectors: Array) -> Array:
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def _round(vectors: Array, tile: int, largest: int) -> Rounded:
    count, width = vectors.shape
    tiles = np.zeros((-(-count // tile), tile, width + width % 2), np.float32)
    tiles.reshape(-1, tiles.shape[2])[:count, :width] = vectors
    longest = _norms(tiles).max(axis=1)
    peak = np.maximum(tiles.max(axis=(1, 2)), -tiles.min(axis=(1, 2)))
    # Rounding lengthens a vector by at most half the root of its width.
    unit = np.maximum(np.maximum(peak / largest, longest / (LONGEST - 0.51 * width**0.5)), 1e-12).astype(np.float32)
    tiles /= unit[:, None, None]
    whole = np.rint(tiles)
    tiles -= whole
    error = (_norms(tiles).max(axis=1) + 0.01) * unit
    return Rounded(whole.astype(np.int8).reshape(-1, tiles.shape[2]), unit, longest + error, error)


@compiled
def _scan(
    lists: Lists, rows: Array, queries: Array, small_queries: Rounded, starts: Array,
    keys: Array, small_keys: Rounded, biases: Array, items: Array, creators: Array,
) -> None:  # fmt: skip
    floors = np.full(len(starts), HIGHEST, np.int16)
    small_biases = np.full(len(small_keys.unit) * TILE_ITEMS, LOWEST, np.int16)
    least = np.array([least_score(lists.heaps[row]) for row in rows])
    top_biases = np.array([biases[first : first + TILE_ITEMS].max() for first in range(0, len(keys), TILE_ITEMS)])
    nominees = np.empty(TILE_USERS * TILE_ITEMS, np.int64)
    query_bytes, key_bytes = small_queries.values, small_keys.values
    for user_tile, first_user in enumerate(range(0, len(rows), TILE_USERS)):
        last_user = min(first_user + TILE_USERS, len(rows))
        query_norm, query_error = small_queries.longest[user_tile], small_queries.error[user_tile]
        for tile, first in enumerate(range(0, len(keys), TILE_ITEMS)):
            last = min(first + TILE_ITEMS, len(keys))
            top_bias, reach = np.float64(top_biases[tile]), query_norm * small_keys.longest[tile]
            margin = query_norm * small_keys.error[tile] + query_error * small_keys.longest[tile]
            margin += (keys.shape[1] + 4) * EPSILON * (reach + abs(top_bias))
            # By Cauchy-Schwarz no product of the two tiles passes `reach`.
            if top_bias + reach + margin < least[first_user:last_user].min():
                continue
            # Biases are rounded up and floors down, so that a doubt always keeps the item.
            scale = 1 / (np.float64(small_queries.unit[user_tile]) * small_keys.unit[tile])
            for item in range(first, last):
                small_biases[item] = max(np.ceil((biases[item] - top_bias) * scale), LOWEST)
            for user in range(first_user, last_user):
                floors[user] = min(max(np.floor((least[user] - margin - top_bias) * scale), LOWEST), HIGHEST)

            found = 0
            for user in range(first_user, last_user, GROUP_USERS):
                for item in range(first, last, GROUP_ITEMS):
                    masks = reaching_floor(query_bytes, starts, floors, user, key_bytes, small_biases, item)
                    if masks[0] | masks[1] | masks[2] | masks[3]:
                        for offset in range(GROUP_USERS):
                            mask = np.int64(masks[offset])
                            while mask:
                                nominees[found] = (user + offset) << 32 | (item + trailing_zeros(mask))
                                found += 1
                                mask &= mask - 1
            for place in range(found):
                user, item = nominees[place] >> 32, nominees[place] & 0xFFFFFFFF
                if user < last_user and item < last:
                    score = _dot(queries, rows[user], keys, item) + biases[item]
                    if score >= least[user]:
                        offer(lists, rows[user], score_key(score, items[item]), items[item], creators[item])
                        least[user] = least_score(lists.heaps[rows[user]])


@compiled_unordered
def _dot(queries: Array, row: int, keys: Array, item: int) -> float:
    total = np.float32(0)
    for place in range(keys.shape[1]):
        total += queries[row, place] * keys[item, place]
    return total  # type: ignore[return-value]
