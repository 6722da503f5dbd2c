"""|C_u|, |P_u| and their overlap, as unions of bitmaps over one shard of users at a time."""

from collections.abc import Iterable, Iterator

import numpy as np

from sparkugc.engine.blocks import Array, Arrays, Block, as_streamed
from sparkugc.engine.compiled import compiled
from sparkugc.engine.sparse import compress, distinct_sorted, find, group_by_key

# A shard's bitmap of users then stays in the first-level cache.
USERS_PER_SHARD = 2**17


def index_roles(parts: int, part: int, rows: Arrays) -> Iterator[Block]:
    """The part's users' items, and for every part each item's `counted` consumers among those users, in shards."""
    yield Block(part, "roles", part, {name: rows[name] for name in ("user", "item", "created")})
    item, (_, consumer) = rows["item"][rows["counted"]], distinct_sorted(rows["user"][rows["counted"]])
    for shard in range(consumer.max(initial=-1) // USERS_PER_SHARD + 1):
        here = consumer // USERS_PER_SHARD == shard
        items, starts, consumers = group_by_key(item[here], consumer[here] % USERS_PER_SHARD)
        arrays = {"items": items, "starts": starts, "consumers": consumers}
        yield from (as_streamed(Block(to, "consumers", shard * parts + part, arrays)) for to in range(parts))


def count_overlaps(user_count: int, parts: int, part: int, inbox: Iterable[Block]) -> Iterator[Arrays]:
    users = np.arange(part, user_count, parts, dtype=np.int32)
    counts = np.zeros((3, len(users)), np.int64)
    # Row 2u holds what user u consumed, and row 2u + 1 what they created.
    starts, items, entries = np.zeros(2 * len(users) + 1, np.int64), np.empty(0, np.int32), np.empty(0, np.int32)
    for block in inbox:
        if block.kind == "roles":
            starts, held = compress(block["user"] // parts * 2 + block["created"], block["item"], 2 * len(users))
            items, entries = distinct_sorted(held)
        else:
            _add_shard(counts, starts, find(block["items"], items)[entries], block["starts"], block["consumers"])
    yield {"user": users, "co_consumers": counts[0], "audience": counts[1], "overlap": counts[2]}


@compiled
def _add_shard(counts: Array, starts: Array, items: Array, consumer_starts: Array, consumers: Array) -> None:
    words = consumers.max() // 64 + 1
    # Merging a ready bitmap beats setting bits once an item has a consumer for every other word.
    popular = np.flatnonzero(2 * np.diff(consumer_starts) > words)
    bitmap_of = np.full(len(consumer_starts), -1, np.int32)
    bitmaps = np.zeros((len(popular), words), np.uint64)
    for row, item in enumerate(popular):
        bitmap_of[item] = row
        _set_bits(bitmaps[row], consumers, consumer_starts[item], consumer_starts[item + 1])

    unions = np.empty((2, words), np.uint64)
    for user in range(counts.shape[1]):
        unions[:] = 0
        for role in range(2):
            union = unions[role]
            for place in range(starts[2 * user + role], starts[2 * user + role + 1]):
                item = items[place]
                if item >= 0 and bitmap_of[item] >= 0:
                    bitmap = bitmaps[bitmap_of[item]]
                    for word in range(words):
                        union[word] |= bitmap[word]
                elif item >= 0:
                    _set_bits(union, consumers, consumer_starts[item], consumer_starts[item + 1])
        co_consumers = audience = overlap = 0
        for word in range(words):
            co_consumers += _ones(unions[0, word])
            audience += _ones(unions[1, word])
            overlap += _ones(unions[0, word] & unions[1, word])
        counts[0, user] += co_consumers
        counts[1, user] += audience
        counts[2, user] += overlap


@compiled
def _set_bits(bitmap: Array, members: Array, first: int, last: int) -> None:
    for place in range(first, last):
        bitmap[members[place] >> 6] |= np.uint64(1) << np.uint64(members[place] & 63)


@compiled
def _ones(word: np.uint64) -> int:
    # LLVM recognises this loop and emits the processor's own instruction.
    ones = 0
    while word:
        word &= word - np.uint64(1)
        ones += 1
    return ones
