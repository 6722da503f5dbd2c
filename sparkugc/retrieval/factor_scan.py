"""Exact top N of `bias + query · key`.

Two sieves rule most items out, each with a margin that covers its rounding: a bound on a whole
tile, and then the product of vectors rounded to bytes. Each item that is left is scored in full on
its own, so no score, and no tie, depends on its tile. Where a block has an index, or the task a GPU,
those pick the items first, and only the users whom they leave in doubt are scanned.
"""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from sparkugc.data.log import Partition
from sparkugc.engine.blocks import Array, Arrays, select_rows
from sparkugc.engine.compiled import compiled, compiled_leaf
from sparkugc.engine.devices import choose_device, uses_gpu
from sparkugc.engine.sparse import expand, look_up
from sparkugc.engine.vectors import dot, norms
from sparkugc.retrieval.byte_product import GROUP_ITEMS, GROUP_USERS, reaching_floor
from sparkugc.retrieval.candidates import from_device, from_index, offer_candidates
from sparkugc.retrieval.eligibility import by_section, is_public
from sparkugc.retrieval.index import Index
from sparkugc.retrieval.lists import Lists, least_score, least_scores, of_length, offer, score_key
from sparkugc.retrieval.reasons import most_alike
from sparkugc.retrieval.scan import Catalogue, DenseScores, ItemBlock, Scorer, UserBatch
from sparkugc.retrieval.tiles import TILE_ITEMS, Tiles, arrange

# A tile's vectors share one scale when they are rounded.
TILE_USERS = 512
# Keys are stored with this added, since the instruction wants one operand unsigned.
KEY_OFFSET = 64
# Two rounded vectors no longer than this have a product that fits in 16 bits.
LONGEST = 181
LOWEST, HIGHEST = -(2**15), 2**15 - 1
SAMPLE_STRIDE = 16
# Of a section's users and items. Fewer are scored one by one in the time that it takes to prepare a scan.
FEWEST_PAIRS_SCANNED = 2**19
EPSILON = float(np.finfo(np.float32).eps)


class Rounded(NamedTuple):
    """Whole tiles of vectors as small whole numbers. The other fields have one entry for each tile."""

    values: Array
    unit: Array  # what 1 stands for
    longest: Array  # the greatest norm, before or after rounding
    error: Array  # the greatest norm of a rounding error


@dataclass(frozen=True)
class FactorScorer(Scorer):
    width: int
    device: str = "cpu"

    def with_model(self, batch: UserBatch, partition: Partition) -> UserBatch:
        blank = {"consumer_vector": np.zeros(self.width, np.float32), "has_consumer_vector": True}
        found = look_up(partition.inbox, "user_vectors", "user", batch.users["user"], **blank)
        return batch.with_users(vector=found["consumer_vector"], scored=found["known"] & found["has_consumer_vector"])

    def offer(self, lists: Lists, batch: UserBatch, block: ItemBlock) -> None:
        queries, rows, items = batch.users["vector"], batch.personal, block.items
        if "audiences" not in items:
            self._offer_to(lists, rows, queries, block)
            return
        order, (starts, firsts, lasts) = by_section(lists.rules, rows, items, np.arange(len(items["item"])))
        rows, sizes = rows[expand(starts)], lasts - firsts
        # A block's index holds its public items.
        is_indexed = is_public(items)[order[firsts]] & ("index" in block.extra)
        is_large = is_indexed | (sizes >= TILE_ITEMS) & (sizes * np.bincount(firsts)[firsts] >= FEWEST_PAIRS_SCANNED)
        for search in np.flatnonzero(is_large)[np.unique(firsts[is_large], return_index=True)[1]]:
            section = select_rows(items, order[firsts[search] : lasts[search]])
            extra = block.extra if is_indexed[search] else {}
            self._offer_to(lists, rows[firsts == firsts[search]], queries, ItemBlock(section, extra))
        # By section, so that its vectors stay in the cache.
        small = np.flatnonzero(~is_large)[np.argsort(firsts[~is_large], kind="stable")]
        columns = (items[name] for name in ("vector", "bias", "item", "creator"))
        _score_each(lists, rows[small], firsts[small], lasts[small], order, queries, *columns)

    def _offer_to(self, lists: Lists, rows: Array, queries: Array, block: ItemBlock) -> None:
        top_n, items = lists.heaps.shape[1], block.items
        if "index" in block.extra:
            index = Index.from_arrays(block.extra["index"])
            rows = offer_candidates(lists, rows, queries, items, from_index(index, items), index.share_of(top_n))
        elif uses_gpu(self.device):
            rows = offer_candidates(lists, rows, queries, items, from_device(choose_device(self.device), items), top_n)
        elif top_n >= SAMPLE_STRIDE and len(items["item"]) >= top_n * SAMPLE_STRIDE and not lists.cap:
            rows = self._scan_above_guesses(lists, rows, queries, items)
        self._scan(lists, rows, queries, items)

    def _scan_above_guesses(self, lists: Lists, rows: Array, queries: Array, items: Arrays) -> Array:
        """Most items that enter an empty list leave it again, so a sample guesses a score that the list will reach.

        Gives the rows whose guess was too high, with their lists as they were.
        """
        expected = lists.heaps.shape[1] / SAMPLE_STRIDE
        trial, is_open = of_length(lists, ceil(expected + 3 * expected**0.5)), lists.heaps[rows, 0] < 0
        sample = {name: column[::SAMPLE_STRIDE] for name, column in items.items()}
        self._scan(trial, rows[is_open], queries, sample)
        guesses, before = least_scores(trial.heaps, rows), lists.heaps[rows[is_open]]
        self._scan(lists, rows, queries, items, guesses)
        fell_short = least_scores(lists.heaps, rows) < guesses
        lists.heaps[rows[fell_short]] = before[fell_short[is_open]]
        return rows[fell_short]

    def _scan(self, lists: Lists, rows: Array, queries: Array, items: Arrays, lowest: Array | float = -np.inf) -> None:
        """Each of the rows is offered the items that reach its `lowest` score."""
        if not len(rows):
            return
        query_norms = norms(queries[rows])
        by_norm = np.argsort(query_norms, kind="stable")
        rows, least = rows[by_norm], np.maximum(least_scores(lists.heaps, rows), lowest)[by_norm]
        tiles = arrange(items["vector"], items["bias"], float(np.median(query_norms)))
        queries, keys = queries[rows], items["vector"][tiles.order]

        small_queries, small_keys = _round(queries, TILE_USERS, 127), _round(keys, TILE_ITEMS, KEY_OFFSET - 1)
        starts = (-KEY_OFFSET * small_queries.values.sum(axis=1, dtype=np.int64)).astype(np.int16)
        doubled = np.repeat(small_queries.values.view(np.int16), 2, axis=1).view(np.int32)
        grouped = (small_keys.values + np.int8(KEY_OFFSET)).view(np.int16).reshape(-1, GROUP_ITEMS, doubled.shape[1])
        _scan(
            lists, rows, least, queries, small_queries._replace(values=doubled), starts,
            tiles, tiles.centres @ queries.T, keys, small_keys._replace(values=grouped.transpose(0, 2, 1).copy()),
            items["bias"][tiles.order], items["item"][tiles.order], items["creator"][tiles.order],
        )  # fmt: skip

    def dense(self, batch: UserBatch, block: ItemBlock) -> DenseScores:
        # Rounded from double precision, equal items tie wherever they fall in the product.
        queries = np.column_stack([batch.users["vector"], np.ones(len(batch))])
        keys = np.column_stack([block.items["vector"], block.items["bias"].astype(np.float64)])
        return lambda rows, columns: (queries[rows] @ keys[columns].T).astype(np.float32)

    def reasons(self, batch: UserBatch, starts: Array, listed: Arrays, catalogue: Catalogue) -> Array:
        by_creator = np.zeros(len(listed["item"]), bool)
        return most_alike(lambda block: block.items["vector"], batch, starts, listed["item"], by_creator, catalogue)


def _round(vectors: Array, tile: int, largest: int) -> Rounded:
    count, width = vectors.shape
    tiles = np.zeros((-(-count // tile), tile, width + width % 2), np.float32)
    tiles.reshape(-1, tiles.shape[2])[:count, :width] = vectors
    longest = norms(tiles).max(axis=1)
    peak = np.maximum(tiles.max(axis=(1, 2)), -tiles.min(axis=(1, 2)))
    # Rounding lengthens a vector by at most half the root of its width.
    unit = np.maximum(np.maximum(peak / largest, longest / (LONGEST - 0.51 * width**0.5)), 1e-12).astype(np.float32)
    tiles /= unit[:, None, None]
    whole = np.rint(tiles)
    tiles -= whole
    error = (norms(tiles).max(axis=1) + 0.01) * unit
    return Rounded(whole.astype(np.int8).reshape(-1, tiles.shape[2]), unit, longest + error, error)


@compiled
def _score_each(
    lists: Lists, rows: Array, firsts: Array, lasts: Array, order: Array,
    queries: Array, keys: Array, biases: Array, items: Array, creators: Array,
) -> None:  # fmt: skip
    for search, row in enumerate(rows):
        for place in order[firsts[search] : lasts[search]]:
            key = score_key(dot(queries, row, keys, place) + biases[place], items[place])
            if key > lists.heaps[row, 0]:
                offer(lists, row, key, items[place], creators[place])


@compiled
def _scan(
    lists: Lists, rows: Array, least: Array, queries: Array, small_queries: Rounded, starts: Array,
    tiles: Tiles, centre_scores: Array, keys: Array, small_keys: Rounded, biases: Array, items: Array, creators: Array,
) -> None:  # fmt: skip
    floors, small_biases = np.empty(len(rows), np.int16), np.full(len(keys), LOWEST, np.int16)
    active = np.empty(TILE_USERS + GROUP_USERS, np.int64)
    candidates = np.empty((TILE_USERS + GROUP_USERS) * TILE_ITEMS, np.int64)
    for user_tile, first_user in enumerate(range(0, len(rows), TILE_USERS)):
        query_norm, query_error = small_queries.longest[user_tile], small_queries.error[user_tile]
        for tile, first in enumerate(range(0, len(keys), TILE_ITEMS)):
            last, key_norm = first + tiles.sizes[tile], small_keys.longest[tile]
            top_bias = reach = -np.inf
            widest = 0.0
            for item in range(first, last):
                top_bias, widest = max(top_bias, biases[item]), max(widest, tiles.radii[item])
                reach = max(reach, biases[item] + query_norm * tiles.radii[item])
            rounding = 2 * (keys.shape[1] + 4) * EPSILON * (query_norm * (key_norm + widest) + abs(top_bias))
            count, toward_centre = 0, centre_scores[tiles.clusters[tile]]
            for user in range(first_user, min(first_user + TILE_USERS, len(rows))):
                active[count] = user
                count += toward_centre[user] + reach + rounding >= least[user]
            if not count:
                continue

            # Biases are rounded up and floors down, so that a doubt always keeps the item.
            margin = query_norm * small_keys.error[tile] + query_error * key_norm + rounding
            scale = 1 / (np.float64(small_queries.unit[user_tile]) * small_keys.unit[tile])
            for item in range(first, last):
                small_biases[item] = max(np.ceil((biases[item] - top_bias) * scale), LOWEST)
            for user in active[:count]:
                floors[user] = min(max(np.floor((least[user] - margin - top_bias) * scale), LOWEST), HIGHEST)
            active[count : count + GROUP_USERS] = active[0]
            found = _propose(
                candidates,
                active,
                count,
                first,
                last,
                small_queries.values,
                starts,
                floors,
                small_keys.values,
                small_biases,
            )
            for candidate in candidates[:found]:
                user, item = candidate >> 32, candidate & 0xFFFFFFFF
                score = dot(queries, user, keys, item) + biases[item]
                if item < last and score >= least[user]:
                    offer(lists, rows[user], score_key(score, items[item]), items[item], creators[item])
                    least[user] = max(least[user], least_score(lists.heaps[rows[user]]))


@compiled_leaf
def _propose(
    candidates: Array, users: Array, count: int, first: int, last: int,
    queries: Array, starts: Array, floors: Array, keys: Array, biases: Array,
) -> int:  # fmt: skip
    """List the pairs of a user and an item whose rounded score reaches the user's floor."""
    found = 0
    for place in range(0, count, GROUP_USERS):
        for item in range(first, last, GROUP_ITEMS):
            masks = reaching_floor(queries, starts, floors, users, place, keys, biases, item)
            if max(masks):
                for offset in range(min(GROUP_USERS, count - place)):
                    mask = np.int64(masks[offset])
                    while mask:
                        candidates[found] = users[place + offset] << 32 | (item + trailing_zeros(mask))
                        found += 1
                        mask &= mask - 1
    return found
