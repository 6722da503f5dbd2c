"""The lists that one task fills, while blocks of items stream past its users."""

from typing import NamedTuple

import numpy as np

from sparkugc.numeric.blocks import Array, Arrays
from sparkugc.numeric.compiled import compiled, compiled_leaf
from sparkugc.numeric.heaps import EMPTY, INDEX_BITS, pack_key, replace_least, unpack_keys
from sparkugc.numeric.sparse import row_holds

SIGN = 0x80000000
ALL_BITS = 0xFFFFFFFF


class Lists(NamedTuple):
    """One heap of keys for each user. A fallback key is negative, so any score of the model beats it."""

    heaps: Array  # (users, top_n)
    users: Array
    history_starts: Array
    history: Array  # each user's consumed items, sorted


def finished_lists(lists: Lists) -> Arrays:
    keys = np.sort(lists.heaps, axis=1)[:, ::-1]
    row, place = np.nonzero(keys != EMPTY)
    keys = keys[row, place]
    ordered, items = unpack_keys(keys)
    bits = np.where(ordered & SIGN, ordered ^ SIGN, ordered ^ ALL_BITS).astype(np.uint32)
    return {
        "user": lists.users[row],
        "rank": (place + 1).astype(np.int32),
        "item": items,
        "score": bits.view(np.float32),
        "is_fallback": keys < 0,
    }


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


@compiled_leaf
def offer(lists: Lists, row: int, key: int, item: int, creator: int) -> None:
    """Add an item to a user's list if it is good enough and eligible."""
    if (
        key > lists.heaps[row, 0]
        and creator != lists.users[row]
        and not row_holds(lists.history_starts, lists.history, row, item)
    ):
        replace_least(lists.heaps[row], key)


def offer_ranking(lists: Lists, rows: Array, items: Arrays, scores: Array, is_fallback: bool) -> None:
    """Offer the same scores to each of these users."""
    order = np.lexsort((items["item"], -scores))
    _offer_in_order(
        lists, rows, items["item"][order], items["creator"][order], scores[order], EMPTY if is_fallback else 0
    )


@compiled
def _offer_in_order(lists: Lists, rows: Array, items: Array, creators: Array, scores: Array, tier: int) -> None:
    for row in rows:
        for place in range(len(items)):
            key = score_key(scores[place], items[place]) | tier
            if key <= lists.heaps[row, 0]:
                break
            offer(lists, row, key, items[place], creators[place])
