"""Top N under Naive Bayes: ln P(i) + Σ_j n_uj ln(1 + λ / (1 - λ) · Q(j|i) / P(j))."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkugc.numeric.blocks import Array, Arrays, Block
from sparkugc.numeric.compiled import compiled
from sparkugc.numeric.sparse import find, find_unsorted, pair_order
from sparkugc.ranking.lists import Lists, offer, score_key
from sparkugc.ranking.scan import NO_REASON, Audience, DenseScores, ItemBlock, Passes, Scorer

# At λ = 1 the odds are infinite.
HIGHEST_SMOOTHING = 1 - 1e-6


def index_lifts(block: int, pairs: Arrays) -> Iterator[Block]:
    """For each history item j, the block's candidates i with their lift Q(j|i) / P(j)."""
    order = pair_order(pairs["item"], pairs["given_item"])
    items, firsts = np.unique(pairs["item"][order], return_index=True)
    candidates, candidate = np.unique(pairs["given_item"][order], return_inverse=True)
    arrays = {
        "items": items,
        "starts": np.append(firsts, len(order)),
        "candidates": candidates,
        "candidate": candidate.astype(np.int32),
        "lift": pairs["lift"][order],
    }
    yield Block(block, "lifts", block, arrays)


@dataclass(frozen=True)
class NaiveBayesScorer(Scorer):
    smoothing: float
    count_repeats: bool
    reason_passes = 1

    def offer(self, lists: Lists, audience: Audience, block: ItemBlock) -> None:
        items, extra = block
        order = np.lexsort((items["item"], -items["prior"]))
        ids, creators, priors = (items[name][order] for name in ("item", "creator", "prior"))
        evidence = self._evidence(audience, ids, extra)
        _scan(lists, audience.personal, evidence, ids, creators, priors)

    def dense(self, audience: Audience, block: ItemBlock) -> DenseScores:
        items, extra = block
        evidence = self._evidence(audience, items["item"], extra)
        places = np.arange(len(items["item"]))
        return lambda rows, columns: _dense(evidence, rows, places[columns], items["prior"])

    def reasons(self, audience: Audience, starts: Array, listed: Arrays, passes: Passes) -> Array:
        """The history item with the largest term."""
        reasons = np.full(len(listed["item"]), NO_REASON, np.int32)
        for items, extra in next(passes):
            places = find_unsorted(items["item"], listed["item"])
            evidence = self._evidence(audience, items["item"], extra)
            _find_largest_terms(reasons, starts, places, evidence, audience.history["item"], len(items["item"]))
        return reasons

    def _evidence(self, audience: Audience, ids: Array, extra: dict[str, Block]) -> "Evidence":
        none = np.empty(0, np.int32)
        empty: Arrays = {
            "items": none,
            "starts": np.zeros(1, np.int64),
            "candidates": none,
            "candidate": none,
            "lift": np.empty(0, np.float32),
        }
        lifts = extra["lifts"].arrays if "lifts" in extra else empty
        found = find_unsorted(ids, lifts["candidates"])
        # A candidate that is not in the block, being unlisted, adds to a spare last place.
        place = np.where(found >= 0, found, len(ids)).astype(np.int32)
        events = audience.history["events"]
        return Evidence(
            audience.history_starts,
            find(lifts["items"], audience.history["item"]),
            (events if self.count_repeats else events > 0) * audience.history["weight"].astype(np.float64),
            _odds(audience.users["smoothing"]),
            float(_odds(np.array(self.smoothing))),
            lifts["starts"],
            place[lifts["candidate"]],
            lifts["lift"],
            np.log1p(_odds(np.array(self.smoothing)).astype(np.float32) * lifts["lift"]),
        )


class Evidence(NamedTuple):
    history_starts: Array
    history: Array  # each history item's row of lifts, or -1
    repeats: Array
    odds: Array  # each user's λ / (1 - λ)
    usual_odds: float
    starts: Array
    candidates: Array
    lifts: Array
    usual_terms: Array  # the logarithm under the usual λ, worked out once


def _odds(smoothing: Array) -> Array:
    clamped = np.minimum(smoothing, HIGHEST_SMOOTHING)
    return clamped / (1 - clamped)


@compiled
def _add_evidence(evidence: Evidence, row: int, sums: Array, met: Array) -> int:
    """Add one user's terms to `sums`, all zero before. Lists the places that rose in `met`."""
    count = 0
    odds = evidence.odds[row]
    if odds == 0:
        return 0
    for entry in range(evidence.history_starts[row], evidence.history_starts[row + 1]):
        item = evidence.history[entry]
        if item < 0 or evidence.repeats[entry] == 0:
            continue
        for pair in range(evidence.starts[item], evidence.starts[item + 1]):
            candidate = evidence.candidates[pair]
            term = evidence.usual_terms[pair] if odds == evidence.usual_odds else np.log1p(odds * evidence.lifts[pair])
            met[count] = candidate
            count += (sums[candidate] == 0) & (term > 0)
            sums[candidate] += evidence.repeats[entry] * term
    return count


@compiled
def _find_largest_terms(
    reasons: Array, starts: Array, places: Array, evidence: Evidence, history: Array, block_size: int
) -> None:
    # Like the candidates, items of other blocks have a spare last place.
    entry_of, largest = np.full(block_size + 2, -1), np.zeros(len(reasons))
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            entry_of[places[entry]] = entry
        for cause in range(evidence.history_starts[row], evidence.history_starts[row + 1]):
            item = evidence.history[cause]
            for pair in range(evidence.starts[item], evidence.starts[item + 1] if item >= 0 else 0):
                entry = entry_of[evidence.candidates[pair]]
                if entry >= starts[row]:
                    term = evidence.repeats[cause] * np.log1p(evidence.odds[row] * evidence.lifts[pair])
                    if term > largest[entry]:
                        largest[entry], reasons[entry] = term, history[cause]


@compiled
def _dense(evidence: Evidence, rows: Array, places: Array, priors: Array) -> Array:
    scores = np.empty((len(rows), len(places)), np.float32)
    sums, met = np.zeros(len(priors) + 1), np.empty(len(priors) + 2, np.int32)
    for line, row in enumerate(rows):
        count = _add_evidence(evidence, row, sums, met)
        for column, place in enumerate(places):
            scores[line, column] = priors[place] + sums[place]
        for place in met[:count]:
            sums[place] = 0
    return scores


@compiled
def _scan(lists: Lists, rows: Array, evidence: Evidence, items: Array, creators: Array, priors: Array) -> None:
    sums = np.zeros(len(items) + 1)
    met = np.empty(len(items) + 2, np.int32)
    for row in rows:
        count = _add_evidence(evidence, row, sums, met)
        for place in met[:count]:
            if place < len(items):
                key = score_key(priors[place] + sums[place], items[place])
                if key > lists.heaps[row, 0]:
                    offer(lists, row, key, items[place], creators[place])
        # The other items compete on P(i) alone, and come in its order.
        for place in range(len(items)):
            key = score_key(priors[place], items[place])
            if key <= lists.heaps[row, 0]:
                break
            if sums[place] == 0:
                offer(lists, row, key, items[place], creators[place])
        for place in met[:count]:
            sums[place] = 0
