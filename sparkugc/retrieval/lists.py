"""The lists that one task fills, as it goes through blocks of items."""

from typing import NamedTuple

import numpy as np

from sparkugc.engine.blocks import NO_CREATOR, Array, Arrays
from sparkugc.engine.compiled import compiled, compiled_leaf
from sparkugc.engine.heaps import EMPTY, INDEX_BITS, pack_key, replace_least, unpack_keys
from sparkugc.engine.sparse import Ragged
from sparkugc.retrieval.eligibility import Eligibility, Searches, by_section, is_eligible

SIGN = 0x80000000
ALL_BITS = 0xFFFFFFFF


class Lists(NamedTuple):
    """One heap of keys for each user. A fallback key is negative, so any score of the model beats it."""

    heaps: Array  # (users, top_n)
    rules: Eligibility
    # Under a cap, a row of `heaps` only keeps its least key first, and `creators` has each key's creator.
    cap: int  # 0: none
    creators: Array


def empty_lists(rules: Eligibility, length: int, cap: int = 0) -> Lists:
    count = len(rules.users)
    return Lists(
        np.full((count, length), EMPTY), rules, cap, np.full((count, length if cap else 0), NO_CREATOR, np.int32)
    )


def of_length(lists: Lists, length: int) -> Lists:
    """Empty lists for the same users, under the same rules."""
    return empty_lists(lists.rules, length, lists.cap)


def impersonal_lists(count: int, length: int, cap: int, memberships: Ragged | None = None) -> Lists:
    return empty_lists(Eligibility.without_owners(count, memberships), length, cap)


def for_items(lists: Lists, items: Arrays) -> Lists:
    """The same lists, ready to be offered these items."""
    return lists._replace(rules=lists.rules.for_items(items))


def finished_lists(lists: Lists) -> Arrays:
    keys = np.sort(lists.heaps, axis=1)[:, ::-1]
    row, place = np.nonzero(keys != EMPTY)
    keys = keys[row, place]
    items, scores = items_and_scores(keys)
    return {
        "row": row,
        "rank": (place + 1).astype(np.int32),
        "item": items,
        "score": scores,
        "source": (keys >= 0).astype(np.int32),
    }


def items_and_scores(keys: Array) -> tuple[Array, Array]:
    ordered, items = unpack_keys(keys)
    return items, np.where(ordered & SIGN, ordered ^ SIGN, ordered ^ ALL_BITS).astype(np.uint32).view(np.float32)


@compiled
def score_key(score: float, item: int) -> int:
    """Orders as the score does in single precision, and then by the lower item."""
    bits = np.int64(np.float32(np.float32(score) + np.float32(0)).view(np.uint32))
    return pack_key(bits ^ ALL_BITS if bits & SIGN else bits | SIGN, item)  # type: ignore[arg-type]


@compiled_leaf
def least_score(heap: Array) -> float:
    """What a score of the model must reach to enter this list."""
    if heap[0] < 0:
        return -np.inf
    ordered = heap[0] >> INDEX_BITS
    return np.uint32(ordered ^ SIGN if ordered & SIGN else ordered ^ ALL_BITS).view(np.float32)  # type: ignore[return-value]


@compiled
def least_scores(heaps: Array, rows: Array) -> Array:
    return np.array([least_score(heaps[row]) for row in rows])


@compiled_leaf
def offer(lists: Lists, row: int, key: int, item: int, creator: int) -> None:
    """Add an item to a user's list if it is good enough and eligible."""
    if key > lists.heaps[row, 0] and is_eligible(lists.rules, row, item, creator):
        if lists.cap:
            _admit_under_cap(lists.heaps[row], lists.creators[row], lists.cap, key, creator)
        else:
            replace_least(lists.heaps[row], key)


@compiled_leaf
def _admit_under_cap(keys: Array, creators: Array, cap: int, key: int, creator: int) -> None:
    """A creator who is at the cap can only displace their own weakest item.

    In whatever order items come, this ends in the list that walking the whole ranking would give.
    """
    held, weakest = 0, 0
    for place in range(len(keys) if creator != NO_CREATOR else 0):
        if creators[place] == creator:
            if not held or keys[place] < keys[weakest]:
                weakest = place
            held += 1
    leaving = weakest if held >= cap else 0
    if key > keys[leaving]:
        keys[leaving], creators[leaving] = key, creator
        least = np.argmin(keys)
        keys[0], keys[least] = keys[least], keys[0]
        creators[0], creators[least] = creators[least], creators[0]


@compiled
def offer_each(lists: Lists, rows: Array, items: Array, creators: Array, scores: Array) -> None:
    for entry in range(len(rows)):
        key = score_key(scores[entry], items[entry])
        if key > lists.heaps[rows[entry], 0]:
            offer(lists, rows[entry], key, items[entry], creators[entry])


def offer_ranking(lists: Lists, rows: Array, items: Arrays, scores: Array, is_fallback: bool) -> None:
    """Offer the same scores to each of these users."""
    if is_fallback and not len(rows := rows[lists.heaps[rows, 0] < 0]):
        return
    order, searches = by_section(lists.rules, rows, items, np.lexsort((items["item"], -scores)))
    in_order = items["item"][order], items["creator"][order], scores[order]
    _offer_in_order(for_items(lists, items), rows, searches, *in_order, EMPTY if is_fallback else 0)


@compiled
def _offer_in_order(
    lists: Lists, rows: Array, searches: Searches, items: Array, creators: Array, scores: Array, tier: int
) -> None:
    for line, row in enumerate(rows):
        for search in range(searches.starts[line], searches.starts[line + 1]):
            for place in range(searches.firsts[search], searches.lasts[search]):
                key = score_key(scores[place], items[place]) | tier
                if key <= lists.heaps[row, 0]:
                    break
                offer(lists, row, key, items[place], creators[place])
