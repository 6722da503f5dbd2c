"""The first pass of the blend: each source's best items for each user."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sparkugc.engine.blocks import NO_CREATOR, Array, select_rows
from sparkugc.engine.compiled import compiled
from sparkugc.engine.heaps import EMPTY, LAST_INDEX
from sparkugc.engine.sparse import expand, find, row_starts
from sparkugc.models.blend.signals import ITEM_SIGNALS, SOURCES, USER_SIGNALS
from sparkugc.models.naive_bayes.scorer import NaiveBayesScorer
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.lists import Lists, items_and_scores, of_length, offer, offer_ranking, score_key
from sparkugc.retrieval.scan import Audience, ItemBlock, Scorer
from sparkugc.retrieval.tiles import unit_length

# How many items each source proposes: with times, and without.
PROPOSED = {
    "abcprec": (60, 100),
    "naive_bayes": (20, 40),
    "creator": (30, 30),
    "trending": (120, 10),
    "trending_alike": (160, 0),
}
# What a cosine of 1 between a user's and an item's taste is worth, as a logarithm of the decayed count.
LIKENESS_WEIGHT = 5
# Under approximate retrieval, trending items of like taste come from this many of a block's.
MOST_TRENDING = 50_000
NOT_PROPOSED = 255


class Ties(NamedTuple):
    """For each user, other users in order, with a count."""

    starts: Array
    others: Array
    counts: Array


class Candidates(NamedTuple):
    """Compressed rows, one for each user."""

    starts: Array
    items: Array
    ranks: Array  # (candidates, sources): from 0, up to NOT_PROPOSED
    naive_bayes: Array  # how far each one's score is above that of the source's last
    best_factor_score: Array  # of each user


@dataclass(frozen=True)
class Sources:
    naive_bayes: NaiveBayesScorer
    has_times: bool
    factors: Scorer = field(default_factory=FactorScorer)

    def sizes(self, top_n: int = 0) -> list[int]:
        """ABCPRec scores every item, so by itself it can fill a list. With times, its items may all be stale."""
        sizes = {name: counts[not self.has_times] for name, counts in PROPOSED.items()}
        for name in ("abcprec", "trending")[: 1 + self.has_times]:
            sizes[name] = max(sizes[name], top_n)
        return [sizes[name] for name in SOURCES]

    def described(self, audience: Audience) -> Audience:
        """With each user's signals. Whoever has neither consumed nor created gets the fallback."""
        told = audience.extra["user_signals"]
        order = np.argsort(told["user"])
        places = find(told["user"][order], audience.users["user"])
        columns = {name: np.zeros((len(audience), *array.shape[1:]), array.dtype) for name, array in told.items()}
        for name, array in told.items():
            columns[name][places >= 0] = array[order[places[places >= 0]]]
        for name in ("coverage", "role_similarity"):
            columns["signals"][:, USER_SIGNALS.index(name)] = audience.users[name]
        return audience.with_users(
            {"scored": columns["known"], "taste": columns["taste"], "signals": columns["signals"]}
        )

    def with_signals(self, block: ItemBlock) -> ItemBlock:
        told = block.extra["item_signals"]
        signals = select_rows(told.arrays, np.searchsorted(told["item"], block.items["item"]))
        return ItemBlock(block.items | signals, block.extra)

    def eligible(self, block: ItemBlock) -> ItemBlock:
        block = self.with_signals(block)
        return block.only(block.items["shown"] & block.items["exists"])

    def propose(self, lists: Lists, audience: Audience, follows: Ties, catalogue: Iterable[ItemBlock]) -> Candidates:
        sizes = self.sizes(lists.heaps.shape[1])
        heaps = dict(zip(SOURCES, (of_length(lists, size) for size in sizes), strict=True))
        rows = audience.personal
        by_taste = audience.with_users({"vector": LIKENESS_WEIGHT * unit_length(audience.users["taste"])})
        for block in map(self.eligible, catalogue):
            items = block.items
            if not len(items["item"]) or not len(rows):
                continue
            self.factors.offer(heaps["abcprec"], audience, block)
            self.naive_bayes.offer(heaps["naive_bayes"], audience, block.only(items["counted"]))
            _offer_followed(heaps["creator"], rows, follows, block)
            offer_ranking(heaps["trending"], rows, items, items["appeal"], False)
            if self.has_times:
                alike = {"vector": unit_length(items["taste"]), "bias": items["appeal"]}
                searched = ItemBlock(items | alike, {})
                if "index" in block.extra and len(items["item"]) > MOST_TRENDING:
                    searched = searched.only(
                        items["appeal"] >= np.partition(items["appeal"], -MOST_TRENDING)[-MOST_TRENDING]
                    )
                self.factors.offer(heaps["trending_alike"], by_taste, searched)
        keys = [np.sort(heap.heaps, axis=1)[:, ::-1] for heap in heaps.values()]
        scores = [np.where(each != EMPTY, items_and_scores(each)[1], np.inf) for each in keys[:2]]
        above_last = np.zeros((len(audience), sum(sizes)), np.float32)
        with np.errstate(invalid="ignore"):
            above_last[:, sizes[0] : sizes[0] + sizes[1]] = scores[1] - scores[1].min(axis=1, keepdims=True)
        rank = np.concatenate([np.minimum(np.arange(size), NOT_PROPOSED - 1) for size in sizes])
        source = np.repeat(np.arange(len(sizes)), sizes)
        return Candidates(*_merge(np.concatenate(keys, axis=1), source, rank, above_last, len(sizes)), scores[0][:, 0])


def followed(audience: Audience) -> Ties:
    """How many of each creator's items each user has consumed."""
    counted = (audience.history["events"] > 0) & (audience.history["creator"] != NO_CREATOR)
    rows = expand(audience.history_starts)[counted].astype(np.int64)
    ties, counts = np.unique(rows << 32 | audience.history["creator"][counted], return_counts=True)
    return Ties(row_starts(ties >> 32, len(audience)), ties.astype(np.int32), counts)


def _offer_followed(lists: Lists, rows: Array, follows: Ties, block: ItemBlock) -> None:
    """By the share of the creator's work that the user knows, times the item's decayed count."""
    items = block.items
    score = items["appeal"] - items["signals"][:, ITEM_SIGNALS.index("creator_works")]
    order = np.lexsort((items["item"], -score, items["creator"]))
    creators, firsts = np.unique(items["creator"][order], return_index=True)
    by_place = follows._replace(others=find(creators, follows.others))
    _scan_followed(lists, rows, by_place, creators, np.append(firsts, len(order)), items["item"][order], score[order])


@compiled
def _scan_followed(
    lists: Lists, rows: Array, follows: Ties, creators: Array, starts: Array, items: Array, scores: Array
) -> None:
    for row in rows:
        for tie in range(follows.starts[row], follows.starts[row + 1]):
            creator, strength = follows.others[tie], np.log(follows.counts[tie])
            for place in range(starts[creator], starts[creator + 1] if creator >= 0 else 0):
                key = score_key(strength + scores[place], items[place])
                if key <= lists.heaps[row, 0]:
                    break
                offer(lists, row, key, items[place], creators[creator])


@compiled
def _merge(keys: Array, source: Array, rank: Array, values: Array, sources: int) -> tuple[Array, Array, Array, Array]:
    starts, items = np.zeros(len(keys) + 1, np.int64), np.empty(keys.size, np.int32)
    ranks, summed = np.full((keys.size, sources), NOT_PROPOSED, np.uint8), np.zeros(keys.size, np.float32)
    slots = np.full(4 * keys.shape[1], -1)
    end = 0
    for row in range(len(keys)):
        for column in range(keys.shape[1]):
            if keys[row, column] == EMPTY:
                continue
            # A hash table in which any entry from before this row counts as free.
            item = LAST_INDEX - (keys[row, column] & LAST_INDEX)
            slot = item * 2654435761 % len(slots)
            while slots[slot] >= starts[row] and items[slots[slot]] != item:
                slot = (slot + 1) % len(slots)
            if slots[slot] < starts[row]:
                slots[slot], items[end] = end, item
                end += 1
            ranks[slots[slot], source[column]] = rank[column]
            summed[slots[slot]] += values[row, column]
        starts[row + 1] = end
    return starts, items[:end], ranks[:end], summed[:end]
