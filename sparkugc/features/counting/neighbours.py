"""C_ij for a task's items j, pruned while it is counted."""

from collections.abc import Iterable, Iterator

import numpy as np

from sparkugc.numeric.blocks import Array, Arrays, Block
from sparkugc.numeric.compiled import compiled
from sparkugc.numeric.heaps import EMPTY, pack_key, replace_least, unpack_keys
from sparkugc.numeric.sparse import expand, find, group_by_key


def index_consumers(limit: int, part: int, pairs: Arrays) -> Iterator[Block]:
    """Each item's panel consumers, and room for as many neighbours as it can have."""
    items, starts, users = group_by_key(pairs["item"], pairs["user"])
    row = np.searchsorted(items, pairs["item"])
    standing = np.empty(len(items), np.int32)
    standing[row] = pairs["standing"]
    room = np.minimum(np.bincount(row, pairs["others"]), limit).astype(np.int64)
    arrays = {"items": items, "standing": standing, "starts": starts, "users": users, "room": room}
    yield Block(part, "consumers", part, arrays)


def index_histories(piece: int, pairs: Arrays) -> Iterator[Block]:
    """Each panel user's history within one slice of the catalogue."""
    standings, item = np.unique(pairs["standing"], return_inverse=True)
    users, starts, history = group_by_key(pairs["user"], item)
    yield Block(
        piece, "histories", piece, {"standings": standings, "users": users, "starts": starts, "history": history}
    )


def count_neighbours(part: int, inbox: Iterable[Block]) -> Iterator[Arrays]:
    blocks = iter(inbox)
    own = next(blocks)
    if own.kind != "consumers":
        return
    heap_starts = np.concatenate([[0], np.cumsum(own["room"])])
    heaps = np.full(heap_starts[-1], EMPTY)
    users, entries = np.unique(own["users"], return_inverse=True)
    for piece in blocks:
        _count_slice(
            heaps, heap_starts, own["standing"], own["starts"], find(piece["users"], users)[entries],
            piece["standings"], piece["starts"], piece["history"],
        )  # fmt: skip
    found = heaps != EMPTY
    counts, standings = unpack_keys(heaps[found])
    yield {"item": own["items"][expand(heap_starts)[found]], "standing": standings, "users": counts}


@compiled
def _count_slice(
    heaps: Array, heap_starts: Array, own_standing: Array, consumer_starts: Array, consumers: Array,
    standings: Array, history_starts: Array, history: Array,
) -> None:  # fmt: skip
    counts = np.zeros(len(standings), np.int32)
    met = np.empty(len(standings) + 1, np.int32)
    for item in range(len(own_standing)):
        found = 0
        for user in consumers[consumer_starts[item] : consumer_starts[item + 1]]:
            if user >= 0:
                for place in range(history_starts[user], history_starts[user + 1]):
                    other = history[place]
                    met[found] = other
                    found += counts[other] == 0
                    counts[other] += 1
        heap = heaps[heap_starts[item] : heap_starts[item + 1]]
        for other in met[:found]:
            key = pack_key(counts[other], standings[other])
            counts[other] = 0
            if standings[other] != own_standing[item] and key > heap[0]:
                replace_least(heap, key)
