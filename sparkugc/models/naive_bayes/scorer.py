"""Top N under Naive Bayes: ln P(i) + Σ_j n_uj ln(1 + λ / (1 - λ) · Q(j|i) / P(j))."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.compiled import compiled
from sparkugc.engine.sparse import find, find_unsorted
from sparkugc.retrieval.eligibility import Searches, by_section
from sparkugc.retrieval.lists import Lists, offer, score_key
from sparkugc.retrieval.scan import NO_REASON, Catalogue, DenseScores, ItemBlock, Scorer, UserBatch

# At λ = 1 the odds are infinite.
HIGHEST_SMOOTHING = 1 - 1e-6


def neighbour_rows(pairs: Arrays, totals: Arrays) -> Arrays:
    """From co-occurrence counts in the order of their item: the history items j, each with P(j) and its counts C_ij."""
    firsts = np.flatnonzero(np.diff(pairs["item"], prepend=-1))
    items = pairs["item"][firsts]
    return {
        "item": items,
        "p": np.append(totals["p"], 0)[find(totals["item"], items)],
        "length": np.diff(firsts, append=len(pairs["item"])).astype(np.int32),
        "candidate": pairs["given_item"],
        "users": pairs["users"].astype(np.int32),
    }


@dataclass(frozen=True)
class NaiveBayesScorer(Scorer):
    smoothing: float
    count_repeats: bool

    def offer(self, lists: Lists, batch: UserBatch, block: ItemBlock) -> None:
        order = np.lexsort((block.items["item"], -block.items["prior"]))
        order, searches = by_section(lists.rules, batch.personal, block.items, order)
        items = {name: block.items[name][order] for name in ("item", "creator", "prior", "whole")}
        evidence = self._evidence(batch, ItemBlock(items, block.extra))
        _scan(lists, batch.personal, searches, evidence, items["item"], items["creator"], items["prior"])

    def dense(self, batch: UserBatch, block: ItemBlock) -> DenseScores:
        items, evidence = block.items, self._evidence(batch, block)
        places = np.arange(len(items["item"]))
        return lambda rows, columns: _dense(evidence, rows, places[columns], items["prior"])

    def reasons(self, batch: UserBatch, starts: Array, listed: Arrays, catalogue: Catalogue) -> Array:
        """The history item with the largest term."""
        reasons = np.full(len(listed["item"]), NO_REASON, np.int32)
        for block in catalogue:
            items, evidence = block.items, self._evidence(batch, block)
            places = find_unsorted(items["item"], listed["item"])
            _find_largest_terms(reasons, starts, places, evidence, batch.history.columns["item"], len(items["item"]))
        return reasons

    def _evidence(self, batch: UserBatch, block: ItemBlock) -> "Evidence":
        counts, items = block.extra["neighbours"], block.items
        history = find(counts["item"], batch.history.columns["item"])
        # Only the rows that some history reads are worked out. An item that the model lacks has no P(j).
        is_read = np.zeros(len(counts["item"]) + 1, bool)
        is_read[history] = True
        is_read = is_read[:-1] & (counts["p"] > 0)
        length, entries = counts["length"] * is_read, np.repeat(is_read, counts["length"])
        # A candidate that is not in the block, being unlisted, adds to a spare last place.
        place = find_unsorted(items["item"], counts["candidate"][entries]) % np.int32(len(items["item"]) + 1)
        whole = np.append(np.where(items["whole"] > 0, items["whole"], np.inf), np.inf)
        lifts = (counts["users"][entries] / whole[place] / np.repeat(counts["p"], length)).astype(np.float32)
        events, usual_odds = batch.history.columns["events"], _odds(np.array(self.smoothing))
        return Evidence(
            batch.history.starts,
            history,
            (events if self.count_repeats else events > 0) * batch.history.columns["weight"].astype(np.float64),
            _odds(np.nan_to_num(batch.users["smoothing"], nan=self.smoothing)),
            float(usual_odds),
            np.append(0, np.cumsum(length)),
            place,
            lifts,
            np.log1p(usual_odds.astype(np.float32) * lifts),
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
def _scan(
    lists: Lists, rows: Array, searches: Searches, evidence: Evidence, items: Array, creators: Array, priors: Array
) -> None:
    sums = np.zeros(len(items) + 1)
    met = np.empty(len(items) + 2, np.int32)
    for line, row in enumerate(rows):
        count = _add_evidence(evidence, row, sums, met)
        for place in met[:count]:
            if place < len(items):
                key = score_key(priors[place] + sums[place], items[place])
                if key > lists.heaps[row, 0]:
                    offer(lists, row, key, items[place], creators[place])
        # The other items compete on P(i) alone, and come in its order.
        for search in range(searches.starts[line], searches.starts[line + 1]):
            for place in range(searches.firsts[search], searches.lasts[search]):
                key = score_key(priors[place], items[place])
                if key <= lists.heaps[row, 0]:
                    break
                if sums[place] == 0:
                    offer(lists, row, key, items[place], creators[place])
        for place in met[:count]:
            sums[place] = 0
