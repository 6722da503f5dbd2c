"""Each source's best items of the pool for each user. Items are numbered by their place in the pool."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from sparkugc.engine.blocks import NO_CREATOR, Array, Arrays
from sparkugc.engine.compiled import compiled
from sparkugc.engine.heaps import EMPTY, LAST_INDEX
from sparkugc.engine.sparse import Ragged, find, row_starts
from sparkugc.engine.vectors import unit_length
from sparkugc.models.blend.audience_shares import Shares
from sparkugc.models.blend.interests import Interests
from sparkugc.models.blend.signals import CONTENT_SOURCES, ITEM_SIGNALS, SOURCES
from sparkugc.models.naive_bayes.scorer import NaiveBayesScorer
from sparkugc.retrieval.content import offer_by_terms
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.lists import (
    Lists,
    finished_lists,
    items_and_scores,
    of_length,
    offer,
    offer_each,
    offer_ranking,
    score_key,
)
from sparkugc.retrieval.scan import ItemBlock, UserBatch


class Source(NamedTuple):
    # How many items it proposes.
    with_times: int
    without_times: int
    published_as: str


PROPOSED = {
    "abcprec": Source(60, 100, "abcprec"),
    "naive_bayes": Source(20, 40, "naive_bayes"),
    "creator": Source(30, 30, "creator"),
    "trending": Source(120, 10, "trending"),
    "trending_alike": Source(160, 0, "trending"),
    "embedding": Source(0, 50, "abcprec"),
    "terms": Source(20, 50, "content"),
    "content_vector": Source(30, 50, "content"),
}
PROPOSED_BY_SHARE = 30
# A feed of up to this length gets these shares of those numbers, and a longer one more in proportion. One of its groups
# has fewer items worth proposing than the whole site.
SHORT_FEED, SHARE_IN_A_FEED, SHARE_IN_A_GROUP = 10, 0.4, 0.15
# What a cosine of 1 between a user's and an item's embedding is worth, as a logarithm of the decayed count.
LIKENESS_WEIGHT = 5
# The same for content. Without times, popularity says far less of an item, and content may outweigh any.
CONTENT_WEIGHT = (10, 50)
# Content with times, and embeddings without, are searched among this many of the most trending items. Hardly any
# other would get in.
SEARCHED_BY_VECTOR = 2**14
# With times, the first places of a list go to items that are alive.
SEARCHED_FOR_A_SHORT_FEED = 2**13
NOT_PROPOSED = 255


class Ties(NamedTuple):
    """For each user, other users in order, with a count."""

    starts: Array
    others: Array
    counts: Array


class Candidates(NamedTuple):
    """Compressed rows, one for each user."""

    starts: Array
    places: Array
    ranks: Array  # (candidates, sources): from 0, up to NOT_PROPOSED
    naive_bayes: Array  # how far each one's score is above that of the source's last
    best_factor_score: Array  # of each user


@dataclass(frozen=True)
class Sources:
    factors: FactorScorer
    naive_bayes: NaiveBayesScorer
    has_times: bool
    has_content: bool = False
    is_for_feed: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return SOURCES + CONTENT_SOURCES * self.has_content

    @property
    def published_names(self) -> list[str]:
        """The last is that of the audiences' shares."""
        names = [*(PROPOSED[name].published_as for name in self.names), "trending"]
        return ["popularity" if name == "trending" and not self.has_times else name for name in names]

    def sizes(self, top_n: int = 0, share: float = 1) -> list[int]:
        """One source that scores every item proposes enough to fill a list by itself."""
        usual = {name: each.with_times if self.has_times else each.without_times for name, each in PROPOSED.items()}
        sizes = {name: ceil(share * count) for name, count in usual.items()}
        filling = "trending" if self.has_times else "abcprec"
        sizes[filling] = max(sizes[filling], top_n)
        return [sizes[name] for name in self.names]

    def propose(
        self, lists: Lists, batch: UserBatch, follows: Ties, block: ItemBlock,
        interests: Interests | None, shares: Shares | None, of_all_groups: dict[str, Arrays],
    ) -> Candidates:  # fmt: skip
        """From the block's items, under the rules of the lists. What the `shares` propose is the last source."""
        rows, items = batch.personal, block.items
        top_n, share = lists.heaps.shape[1], SHARE_IN_A_GROUP if "groups" in batch.users else SHARE_IN_A_FEED
        sizes = self.sizes(top_n, min(share * max(top_n / SHORT_FEED, 1), 1) if self.is_for_feed else 1)
        heaps = dict(zip(self.names, (of_length(lists, size) for size in sizes), strict=True))
        if shares:
            heaps["audience"], sizes = of_length(lists, PROPOSED_BY_SHARE), [*sizes, PROPOSED_BY_SHARE]
            shares.offer(heaps["audience"], rows, items)
        if len(items["item"]) and len(rows):
            rows_searched = np.arange(len(items["item"]))
            if self.has_times and self.is_for_feed and top_n <= SHORT_FEED and "groups" not in batch.users:
                rows_searched = _most_trending(items, rows_searched, SEARCHED_FOR_A_SHORT_FEED)
            searched = _searched(items, rows_searched, items["vector"][rows_searched], items["bias"][rows_searched])
            self.factors.offer(heaps["abcprec"], batch, searched)
            if of_all_groups:
                for name, found in of_all_groups.items():
                    offer_each(heaps[name], found["row"], found["item"], found["creator"], found["score"])
            else:
                self._offer_by_history(heaps, batch, follows, block)
            offer_ranking(heaps["trending"], rows, items, items["log_trend"], False)
            if self.has_times:
                directions = unit_length(items["embedding"][rows_searched])
                alike = _searched(items, rows_searched, directions, items["log_trend"][rows_searched])
                queries = LIKENESS_WEIGHT * unit_length(batch.users["embedding"])
                self.factors.offer(heaps["trending_alike"], batch.with_users(vector=queries), alike)
            else:
                popular = _most_trending(items, np.arange(len(items["item"])))
                alike = _searched(items, popular, items["embedding"][popular], np.zeros(len(popular), np.float32))
                self.factors.offer(heaps["embedding"], batch.with_users(vector=batch.users["embedding"]), alike)
            if interests:
                self._offer_by_content(heaps, batch, items, interests)

        keys = [np.sort(heap.heaps, axis=1)[:, ::-1] for heap in heaps.values()]
        best, counted = (
            np.where(each != EMPTY, items_and_scores(each)[1], np.inf) for each in (keys[0][:, :1], keys[1])
        )
        with np.errstate(invalid="ignore"):
            above_last = counted - counted.min(axis=1, keepdims=True)
        merged = _merge(
            np.concatenate(keys, axis=1),
            np.append(0, np.cumsum(sizes)),
            above_last,
            int(items["item"].max(initial=0)) + 1,
        )
        return Candidates(*merged, best[:, 0])

    def by_history(self, lists: Lists, batch: UserBatch, follows: Ties, block: ItemBlock) -> dict[str, Arrays]:
        """The rows of the sources that walk each history, which cost as much for one group as for all of a user's."""
        sizes = dict(zip(self.names, self.sizes(), strict=True))
        heaps = {name: of_length(lists, sizes[name]) for name in ("naive_bayes", "creator")}
        if len(block.items["item"]):
            self._offer_by_history(heaps, batch, follows, block)
        found = {name: finished_lists(each) for name, each in heaps.items()}
        creators = (block.items["creator"][find(block.items["item"], rows["item"])] for rows in found.values())
        return {name: rows | {"creator": next(creators)} for name, rows in found.items()}

    def _offer_by_history(self, heaps: dict[str, Lists], batch: UserBatch, follows: Ties, block: ItemBlock) -> None:
        self.naive_bayes.offer(heaps["naive_bayes"], batch, block.only(block.items["counted"]))
        _offer_followed(heaps["creator"], batch.personal, follows, block)

    def _offer_by_content(self, heaps: dict[str, Lists], batch: UserBatch, items: Arrays, interests: Interests) -> None:
        weight, documents = CONTENT_WEIGHT[not self.has_times], interests.documents
        queries = weight * interests.term_queries
        offer_by_terms(heaps["terms"], batch.personal, queries, documents, items, items["log_trend"])
        rows, queries = np.flatnonzero(documents.vector.any(axis=1)[items["item"]]), weight * interests.vector_queries
        if self.has_times:
            rows = _most_trending(items, rows)
        if len(rows):
            block = _searched(items, rows, documents.vector[items["item"][rows]], items["log_trend"][rows])
            askers = batch.with_users(vector=queries, scored=queries.any(axis=1))
            self.factors.offer(heaps["content_vector"], askers, block)


def _most_trending(items: Arrays, rows: Array, count: int = SEARCHED_BY_VECTOR) -> Array:
    return np.sort(rows[np.argsort(-items["log_trend"][rows], kind="stable")[:count]])


def _searched(items: Arrays, rows: Array, vector: Array, bias: Array) -> ItemBlock:
    """These rows of the items, to be searched by these vectors."""
    columns = {name: items[name][rows] for name in ("item", "creator", "audiences") if name in items}
    return ItemBlock(columns | {"vector": vector, "bias": bias}, {})


def followed(pairs: Ragged, older: Ragged | None = None) -> Ties:
    """How many of each creator's items each user has consumed. `older` has further `items` by `creator`."""
    counted = pairs.columns["creator"] != NO_CREATOR
    keys = pairs.rows[counted].astype(np.int64) << 32 | pairs.columns["creator"][counted]
    if older is not None and older.starts[-1]:
        keys = np.append(
            keys, np.repeat(older.rows.astype(np.int64) << 32 | older.columns["creator"], older.columns["items"])
        )
    ties, counts = np.unique(keys, return_counts=True)
    return Ties(row_starts(ties >> 32, len(pairs.starts) - 1), ties.astype(np.int32), counts.astype(np.int32))


def _offer_followed(lists: Lists, rows: Array, follows: Ties, block: ItemBlock) -> None:
    """By the share of the creator's work that the user knows, times the item's decayed count."""
    items = block.items
    score = items["log_trend"] - items["signals"][:, ITEM_SIGNALS.index("creator_works")]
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
            creator, strength = follows.others[tie], np.log(np.float64(follows.counts[tie]))
            for place in range(starts[creator], starts[creator + 1] if creator >= 0 else 0):
                key = score_key(strength + scores[place], items[place])
                if key <= lists.heaps[row, 0]:
                    break
                offer(lists, row, key, items[place], creators[creator])


@compiled
def _merge(keys: Array, source_starts: Array, naive_bayes: Array, pool_size: int) -> tuple[Array, Array, Array, Array]:
    """`keys` has each source's list in order, side by side."""
    sources = len(source_starts) - 1
    starts, places = np.zeros(len(keys) + 1, np.int64), np.empty(keys.size, np.int32)
    ranks, scores = np.full((keys.size, sources), NOT_PROPOSED, np.uint8), np.zeros(keys.size, np.float32)
    # An entry from before this row counts as none.
    entry_of, end = np.full(pool_size, -1, np.int32), 0
    for row in range(len(keys)):
        for source in range(sources):
            for rank, key in enumerate(keys[row, source_starts[source] : source_starts[source + 1]]):
                if key == EMPTY:
                    break
                place = LAST_INDEX - (key & LAST_INDEX)
                if entry_of[place] < starts[row]:
                    entry_of[place], places[end] = end, place
                    end += 1
                ranks[entry_of[place], source] = min(rank, NOT_PROPOSED - 1)
                if source == 1:
                    scores[entry_of[place]] = naive_bayes[row, rank]
        starts[row + 1] = end
    return starts, places[:end], ranks[:end], scores[:end]
