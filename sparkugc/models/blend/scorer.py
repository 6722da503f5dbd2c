"""The blend in a ranking task."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.compiled import compiled
from sparkugc.models.blend.candidates import Sources
from sparkugc.models.blend.pairs import Described, Shortlists
from sparkugc.models.blend.reranker import Network
from sparkugc.models.blend.signals import SOURCES
from sparkugc.retrieval.lists import Lists, offer, score_key
from sparkugc.retrieval.reasons import most_alike
from sparkugc.retrieval.scan import Audience, Catalogue, DenseScores, ItemBlock, Scorer

# For AUC, the items that no source proposed follow the others, in the order of the fallback.
BELOW_CANDIDATES = -1000


@dataclass(frozen=True)
class BlendScorer(Scorer):
    proposers: Sources
    network: Network
    drawn_up: Shortlists | None = None
    reads_ahead = True

    @property
    def shortlists(self) -> Shortlists:
        assert self.drawn_up
        return self.drawn_up

    def prepared(self, lists: Lists, audience: Audience, catalogue: Catalogue) -> tuple[Scorer, Audience]:
        shortlists = Shortlists.drawn_up(self.proposers, lists, audience, catalogue)
        return replace(self, drawn_up=shortlists), shortlists.audience

    def offer(self, lists: Lists, audience: Audience, block: ItemBlock) -> None:
        items = block.items
        for found, scores in self._scored(self.proposers.with_signals(block), audience.personal):
            _offer_each(lists, found.rows, found.places, scores, items["item"], items["creator"])

    def dense(self, audience: Audience, block: ItemBlock) -> DenseScores:
        block = self.proposers.with_signals(block)
        others = BELOW_CANDIDATES + block.items["appeal"]
        by_user = {
            int(rows[0]): (places.copy(), each)
            for found, scores in self._scored(block, audience.personal)
            for rows, places, each in _by_row(found, scores)
        }

        def score(rows: Array, columns: Array | slice) -> Array:
            wanted, column = np.unique(np.arange(len(others))[columns], return_inverse=True)
            column_of = np.full(len(others), len(wanted))
            column_of[wanted] = np.arange(len(wanted))
            scores = np.tile(np.append(others[wanted], np.float32(0)), (len(rows), 1))
            for line, row in enumerate(rows.tolist()):
                if row in by_user:
                    scores[line, column_of[by_user[row][0]]] = by_user[row][1]
            return scores.take(column, axis=1)

        return score

    def sources(self, rows: Array, items: Array) -> Array:
        """The source that ranked the item highest."""
        candidates = self.shortlists.candidates
        return _best_sources(rows, items, candidates.starts, candidates.items, candidates.ranks)

    def reasons(self, audience: Audience, starts: Array, listed: Arrays, catalogue: Catalogue) -> Array:
        def tastes(block: ItemBlock) -> Array:
            return self.proposers.with_signals(block).items["taste"]

        by_creator = listed["source"] == 1 + SOURCES.index("creator")
        return most_alike(tastes, audience, starts, listed["item"], by_creator, catalogue)

    def _scored(self, block: ItemBlock, rows: Array) -> Iterator[tuple[Described, Array]]:
        for found in self.shortlists.describe(block, rows):
            yield found, self.network.score(found.signals)


def _by_row(found: Described, scores: Array) -> Iterator[tuple[Array, Array, Array]]:
    cuts = np.flatnonzero(np.diff(found.rows)) + 1
    if len(scores):
        yield from zip(*(np.split(array, cuts) for array in (found.rows, found.places, scores)), strict=True)


@compiled
def _offer_each(lists: Lists, rows: Array, places: Array, scores: Array, items: Array, creators: Array) -> None:
    for entry in range(len(rows)):
        row, place = rows[entry], places[entry]
        key = score_key(scores[entry], items[place])
        if key > lists.heaps[row, 0]:
            offer(lists, row, key, items[place], creators[place])


@compiled
def _best_sources(rows: Array, items: Array, starts: Array, candidates: Array, ranks: Array) -> Array:
    sources = np.zeros(len(items), np.int32)
    for entry in range(len(items)):
        for place in range(starts[rows[entry]], starts[rows[entry] + 1]):
            if candidates[place] == items[entry]:
                sources[entry] = 1 + np.argmin(ranks[place])
                break
    return sources
