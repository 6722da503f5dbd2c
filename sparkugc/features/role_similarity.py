"""sim(u): how far the users who share u's taste overlap with the audience of u's own work."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Array, Block, joined
from sparkugc.engine.compiled import compiled, compiled_leaf
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.sparse import distinct_sorted, find, group_by_key
from sparkugc.features.sample import is_sampled, sampled_share

COUNTS = ("co_consumers", "audience", "overlap")


def role_similarity(most_users: int, log: IndexedLog, popularity: Blocks) -> Blocks:
    """A user table of co_consumers, audience, overlap, h1 and h2.

    Each item's sampled consumers are shared, and a user's sets are unions of them as bitmaps, so no pair of users is
    formed. The counts are scaled up to all users.
    """
    share = min(sampled_share(log), most_users / log.consumer_count)
    consumers = log.share(partial(_sampled_consumers, share), popularity.only("consumers", "consumption"))
    found = log.keep("counts", partial(_count, share, consumers), log.only("pairs", "works"))
    return found.with_figures(similarity_sample=share)


def _sampled_consumers(share: float, partition: Partition) -> Iterator[Block]:
    pairs = partition["consumers"] | partition["consumption"]
    chosen = is_sampled(share, pairs["user"]) if share < 1 else slice(None)
    items, starts, users = group_by_key(pairs["place"][chosen] + partition.first("item"), pairs["user"][chosen])
    yield partition.block("consumers", {"item": items, "length": np.diff(starts).astype(np.int32), "user": users})


def _count(share: float, shared: Shared, partition: Partition) -> Iterator[Block]:
    sample = joined(shared.blocks())
    consumed, created = [
        (own["starts"], find(sample["item"], own["item"])) for own in (partition["pairs"], partition["works"])
    ]
    users, consumers = distinct_sorted(sample["user"])
    counts = _count_unions(
        consumed, created, np.append(0, np.cumsum(sample["length"])), consumers, len(users) // 64 + 1
    )
    table = {name: np.rint(count / share).astype(np.int64) for name, count in zip(COUNTS, counts, strict=True)}
    table |= {"h1": counts[2] / np.maximum(counts[0], 1), "h2": counts[2] / np.maximum(counts[1], 1)}
    yield partition.block("role_similarity", {"user": partition.indices("user")} | table)


@compiled
def _count_unions(
    consumed: tuple[Array, Array], created: tuple[Array, Array], starts: Array, consumers: Array, words: int
) -> Array:
    # Merging a ready bitmap beats setting bits once an item has a consumer for every fourth word.
    popular = np.flatnonzero(4 * np.diff(starts) > words)
    bitmap_of = np.full(len(starts), -1, np.int32)
    bitmaps = np.zeros((len(popular), words), np.uint64)
    for row, item in enumerate(popular):
        bitmap_of[item] = row
        _set_bits(bitmaps[row], consumers[starts[item] : starts[item + 1]])

    counts, unions = np.empty((3, len(consumed[0]) - 1), np.int64), np.empty((2, words), np.uint64)
    for user in range(counts.shape[1]):
        unions[:] = 0
        for role, (own_starts, items) in enumerate((consumed, created)):
            _unite(unions[role], items[own_starts[user] : own_starts[user + 1]], bitmap_of, bitmaps, starts, consumers)
        co_consumers = audience = overlap = 0
        for word in range(words):
            co_consumers += _ones(unions[0, word])
            audience += _ones(unions[1, word])
            overlap += _ones(unions[0, word] & unions[1, word])
        counts[0, user], counts[1, user], counts[2, user] = co_consumers, audience, overlap
    return counts


@compiled_leaf
def _unite(union: Array, items: Array, bitmap_of: Array, bitmaps: Array, starts: Array, consumers: Array) -> None:
    for item in items:
        if item >= 0 and bitmap_of[item] >= 0:
            bitmap = bitmaps[bitmap_of[item]]
            for word in range(len(union)):
                union[word] |= bitmap[word]
        elif item >= 0:
            _set_bits(union, consumers[starts[item] : starts[item + 1]])


@compiled_leaf
def _set_bits(bitmap: Array, members: Array) -> None:
    for place in range(len(members)):
        member = np.uint64(members[place])
        bitmap[member >> np.uint64(6)] |= np.uint64(1) << (member & np.uint64(63))


@compiled
def _ones(word: np.uint64) -> int:
    # LLVM recognises this loop and emits the processor's own instruction.
    ones = 0
    while word:
        word &= word - np.uint64(1)
        ones += 1
    return ones
