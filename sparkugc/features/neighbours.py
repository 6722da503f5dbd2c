"""C_ij for a task's items j, pruned while it is counted."""

from collections.abc import Iterable, Iterator

import numpy as np

from sparkugc.engine.blocks import Array, Arrays, Block
from sparkugc.engine.compiled import compiled
from sparkugc.engine.heaps import EMPTY, pack_key, replace_least, unpack_keys
from sparkugc.engine.sparse import compress, distinct_sorted, find, group_by_key


def index_items(limit: int, part: int, pairs: Arrays) -> Iterator[Block]:
    """The part's items with their panel consumers and totals, and the panel's histories within those items.

    `others` is the length of the user's history less one, or -1 outside the panel.
    """
    items, row = distinct_sorted(pairs["item"])
    standing, in_panel = np.empty(len(items), np.int32), pairs["others"] >= 0
    standing[row] = pairs["standing"]
    consumers, row, user = np.bincount(row), row[in_panel], pairs["user"][in_panel]
    companions = np.bincount(row, pairs["others"][in_panel], len(items)).astype(np.int64)
    starts, users = compress(row, user, len(items))
    known = {"item": items, "standing": standing, "panel_consumers": np.diff(starts)}
    yield Block(part, "totals", part, known | {"consumers": consumers, "companions": companions})
    yield Block(part, "sums", part, {"panel_consumers": np.array(starts[-1]), "companions": np.array(companions.sum())})
    yield Block(
        part, "consumers", part, known | {"starts": starts, "users": users, "room": np.minimum(companions, limit)}
    )
    if len(user):
        users, starts, history = group_by_key(user, row)
        yield Block(part, "histories", part, known | {"users": users, "starts": starts, "history": history})


def count_neighbours(consumed_items: int, part: int, inbox: Iterable[Block]) -> Iterator[Block]:
    blocks = iter(inbox)
    own = next(blocks)
    if own.kind != "consumers":
        return
    heap_starts = np.concatenate([[0], np.cumsum(own["room"])])
    heaps = np.full(heap_starts[-1], EMPTY)
    users, entries = distinct_sorted(own["users"])
    item_of, consumers_of = np.zeros((2, consumed_items), np.int32)
    for piece in blocks:
        item_of[piece["standing"]], consumers_of[piece["standing"]] = piece["item"], piece["panel_consumers"]
        _count_slice(
            heaps, heap_starts, own["standing"], own["starts"], find(piece["users"], users)[entries],
            piece["standing"], piece["starts"], piece["history"],
        )  # fmt: skip
    found = heaps != EMPTY
    counts, standings = unpack_keys(heaps[found])
    rows = {"item": np.repeat(own["item"], own["room"])[found], "given_item": item_of[standings]}
    yield Block(
        part, "neighbours", part, rows | {"users": counts.astype(np.int32), "p_s": counts / consumers_of[standings]}
    )
    yield Block(part, "sums", -1 - part, {"neighbours": np.array(len(counts))})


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
