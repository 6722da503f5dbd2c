"""The blend in a ranking task. Its catalogue is the pool, followed by the other items where a list needs them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.compiled import compiled, compiled_leaf
from sparkugc.engine.engine import Shared
from sparkugc.engine.sparse import Ragged, expand, find
from sparkugc.models.blend.audience_shares import raise_to_shares
from sparkugc.models.blend.candidates import Sources
from sparkugc.models.blend.proposals import Proposals, load_pool, with_user_model
from sparkugc.models.blend.reranker import Reranker
from sparkugc.models.blend.signals import SOURCES
from sparkugc.retrieval.catalogue import SharedCatalogue
from sparkugc.retrieval.lists import Lists, offer_each, offer_ranking
from sparkugc.retrieval.reasons import most_alike
from sparkugc.retrieval.scan import Catalogue, DenseScores, ItemBlock, ListOptions, Scorer, UserBatch

# For AUC, the items that no source proposed follow the others, in the order of the fallback.
BELOW_CANDIDATES = -1000


@dataclass(frozen=True)
class BlendCatalogue:
    shared_pool: Shared
    others: SharedCatalogue

    @cached_property
    def pool(self) -> ItemBlock:
        return load_pool(self.shared_pool)

    def __iter__(self) -> Iterator[ItemBlock]:
        yield self.pool
        yield from self.others

    def load(self) -> Catalogue:
        return self


@dataclass(frozen=True)
class BlendScorer(Scorer):
    log: IndexedLog
    proposers: Sources
    reranker: Reranker
    # Once it is prepared for an audience: its candidates, and their scores.
    scored: tuple[Proposals, Array] | None = None

    def places_for(self, top_n: int) -> int:
        return super().places_for(top_n) + sum(self.proposers.sizes(top_n))

    def with_model(self, batch: UserBatch, partition: Partition) -> UserBatch:
        return with_user_model(batch, partition, self.proposers.factors.width)

    def prepared(self, lists: Lists, batch: UserBatch, catalogue: Catalogue) -> tuple[Scorer, UserBatch]:
        options, pool = ListOptions(lists.heaps.shape[1], lists.cap), next(iter(catalogue))
        if self.scored:
            proposals = replace(self.scored[0], candidates=self.scored[0].propose(batch))
        else:
            proposals = Proposals.made(self.proposers, options, batch, pool, self.log, self.log.idle_days)
        scores = np.empty(len(proposals.candidates.places), np.float32)
        for entries, signals in proposals.signals():
            scores[entries] = self.reranker.score(signals)
        if proposals.shares:
            raise_to_shares(scores, proposals.candidates.starts, proposals.candidates.places, proposals.shares)
        return replace(self, scored=(proposals, scores)), proposals.batch

    def offer(self, lists: Lists, batch: UserBatch, block: ItemBlock) -> None:
        assert self.scored
        if not _is_pool(block):
            offer_ranking(lists, batch.personal, block.items, block.items["fallback"], True)
            return
        (proposals, scores), places = self.scored, self.scored[0].candidates.places
        offer_each(
            lists,
            expand(proposals.candidates.starts),
            proposals.pool["item"][places],
            proposals.pool["creator"][places],
            scores,
        )

    def dense(self, batch: UserBatch, block: ItemBlock) -> DenseScores:
        assert self.scored
        (proposals, scores), items = self.scored, block.items
        others = BELOW_CANDIDATES + (
            items["log_trend"] if _is_pool(block) else np.log(items["fallback"] + np.float32(1e-37)) - 100
        )
        columns = find(items["item"], proposals.pool["item"])[proposals.candidates.places]
        proposed = Ragged(proposals.candidates.starts, {"column": columns, "score": scores})

        def score(rows: Array, columns: Array | slice) -> Array:
            wanted, column = np.unique(np.arange(len(others))[columns], return_inverse=True)
            column_of = np.full(len(others) + 1, len(wanted))
            column_of[wanted] = np.arange(len(wanted))
            found, own = np.tile(np.append(others[wanted], np.float32(0)), (len(rows), 1)), proposed.take(rows)
            found[own.rows, column_of[own.columns["column"]]] = own.columns["score"]
            return found.take(column, axis=1)

        return score

    def sources(self, starts: Array, items: Array) -> Array:
        """The source that ranked the item highest."""
        assert self.scored
        candidates, pool = self.scored[0].candidates, self.scored[0].pool["item"]
        return _best_sources(
            starts, find(pool, items), candidates.starts, candidates.places, candidates.ranks, len(pool)
        )

    def reasons(self, batch: UserBatch, starts: Array, listed: Arrays, catalogue: Catalogue) -> Array:
        by_creator, pool = listed["source"] == 1 + SOURCES.index("creator"), [next(iter(catalogue))]
        # An item from outside the pool came from the fallback, and gets no reason. Any other may stand in for it.
        items = np.where(listed["source"] > 0, listed["item"], pool[0].items["item"][0])
        reasons = most_alike(lambda block: block.items["embedding"], batch, starts, items, by_creator, pool)
        assert self.scored
        if not (interests := self.scored[0].interests):
            return reasons
        members, edges = pool[0].items["item"], (batch.history, batch.rows["works"])
        keys = [each.rows.astype(np.int64) << 32 | find(members, each.columns["item"]) for each in edges]
        related = interests.most_alike(starts, find(members, items), np.unique(np.concatenate(keys)))
        return np.where((related >= 0) & ~by_creator, members[related], reasons)


def _is_pool(block: ItemBlock) -> bool:
    return "signals" in block.items


@compiled
def _best_sources(
    starts: Array, listed: Array, candidate_starts: Array, candidates: Array, ranks: Array, pool_size: int
) -> Array:
    sources, entry_of = np.zeros(len(listed), np.int32), np.full(pool_size + 1, -1, np.int32)
    for row in range(len(starts) - 1):
        for entry in range(candidate_starts[row], candidate_starts[row + 1]):
            entry_of[candidates[entry]] = entry
        for place in range(starts[row], starts[row + 1]):
            entry = entry_of[listed[place]]
            if entry >= candidate_starts[row]:
                sources[place] = 1 + _first_least(ranks, entry)
    return sources


@compiled_leaf
def _first_least(ranks: Array, row: int) -> int:
    best = 0
    for column in range(1, ranks.shape[1]):
        if ranks[row, column] < ranks[row, best]:
            best = column
    return best
