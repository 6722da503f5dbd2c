"""A fair part of a member's list for each of their small audiences.

A quiet forum's posts are older and less read than the site's best, and too few for the reranker to learn otherwise.
So if it has the share p of a member's activity, its kth best post stands no lower than at the rank (k - ½) / p.
"""

from typing import NamedTuple, Self

import numpy as np

from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.compiled import compiled
from sparkugc.engine.heaps import EMPTY, LAST_INDEX
from sparkugc.engine.sparse import Ragged, find, place_in_row, row_starts
from sparkugc.retrieval.eligibility import is_eligible
from sparkugc.retrieval.lists import Lists, offer, score_key

# An audience of at least one in this many users competes on equal terms.
LEAST_SCALE = 2
HALF_LIFE_DAYS = 30
# Beside a user's activity count one more item, spread over their audiences, and one that is public.
PRIOR_ITEMS = 2
USERS_SORTED_AT_ONCE = 1024


class Shares(NamedTuple):
    """For each user, the sorted `sections` of their small audiences and each one's share of their activity."""

    starts: Array
    sections: Array
    shares: Array
    section_of: Array  # each of the pool's items, or -1

    @classmethod
    def of(cls, pool: Arrays, memberships: Ragged, edges: tuple[Ragged, Ragged], now: float | None) -> Self:
        """The edges have their item's `place` in the pool, or -1. Without times, `now` is None."""
        first = pool["audiences"][:, 0]
        keys, count = np.unique(first[pool["scale"] > LEAST_SCALE]), len(memberships.starts) - 1
        section_of, held = find(keys, first), find(keys, memberships.columns["audience"])
        row, held = memberships.rows[held >= 0], held[held >= 0]
        activity, total = 1 / np.bincount(row)[row], np.full(count, float(PRIOR_ITEMS))
        for each in (each.where(each.columns["place"] >= 0) for each in edges):
            age, section = each.columns["age"], section_of[each.columns["place"]]
            weight = np.ones(len(age)) if now is None else np.exp2((now - age) / HALF_LIFE_DAYS)
            entry = find(row.astype(np.int64) << 32 | held, each.rows.astype(np.int64) << 32 | section)
            activity += np.bincount(entry[entry >= 0], weight[entry >= 0], len(row))
            total += each.total(weight)
        return cls(row_starts(row, count), held, activity / total[row], section_of)

    def offer(self, lists: Lists, rows: Array, items: Arrays) -> None:
        """Each section's most trending items, by the rank that is due to them. `item` is a place in the pool."""
        section = self.section_of[items["item"]]
        order = np.lexsort((items["item"], -items["log_trend"], section))
        starts = np.searchsorted(section[order], np.arange(self.section_of.max(initial=0) + 2))
        _offer_due(lists, rows, self, starts, items["item"][order], items["creator"][order])


@compiled
def _offer_due(lists: Lists, rows: Array, shares: Shares, starts: Array, items: Array, creators: Array) -> None:
    for row in rows:
        for entry in range(shares.starts[row], shares.starts[row + 1]):
            taken, section = 0, shares.sections[entry]
            for place in range(starts[section], starts[section + 1]):
                key = score_key(-(taken + 0.5) / shares.shares[entry], items[place])
                if key <= lists.heaps[row, 0]:
                    break
                taken += is_eligible(lists.rules, row, items[place], creators[place])
                offer(lists, row, key, items[place], creators[place])


def raise_to_shares(scores: Array, starts: Array, places: Array, shares: Shares) -> None:
    """A candidate that is below its due rank gets a score just above that of the one who is there."""
    members = np.flatnonzero(np.diff(shares.starts))
    for rows in np.array_split(members, len(members) // USERS_SORTED_AT_ONCE + 1):
        # numpy's sort is vectorised, and many times as fast as a compiled loop's.
        keys = _candidate_keys(scores, starts, rows, int(np.diff(starts)[rows].max(initial=0)))
        _raise(scores, starts, places, shares, rows, np.sort(keys, axis=1))


@compiled
def _candidate_keys(scores: Array, starts: Array, rows: Array, longest: int) -> Array:
    keys = np.full((len(rows), longest), EMPTY)
    for line, row in enumerate(rows):
        for candidate in range(starts[row + 1] - starts[row]):
            keys[line, candidate] = score_key(scores[starts[row] + candidate], candidate)
    return keys


@compiled
def _raise(scores: Array, starts: Array, places: Array, shares: Shares, rows: Array, keys: Array) -> None:
    """Each row of `keys` ends with its best candidate's."""
    for line, row in enumerate(rows):
        first, own = shares.starts[row], scores[starts[row] : starts[row + 1]]
        order, taken = (
            LAST_INDEX - (keys[line, ::-1][: len(own)] & LAST_INDEX),
            np.zeros(shares.starts[row + 1] - first),
        )
        ranked = own[order]
        for rank, candidate in enumerate(order):
            section = shares.section_of[places[starts[row] + candidate]]
            entry = place_in_row(shares.starts, shares.sections, row, section) if section >= 0 else -1
            if entry >= 0:
                due = (taken[entry - first] + 0.5) / shares.shares[entry]
                taken[entry - first] += 1
                if due < rank:
                    own[candidate] = np.nextafter(ranked[int(due)], np.float32(np.inf))
