"""Filling lists from a few candidates for each user, which an index or a GPU picks out of a block."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.compiled import compiled, prefetch_row
from sparkugc.engine.sparse import expand, find_unsorted
from sparkugc.engine.vectors import dot, norms
from sparkugc.retrieval.index import Index
from sparkugc.retrieval.lists import Lists, least_score, offer, score_key

if TYPE_CHECKING:
    import torch

# From queries and a count to about that many places in the block for each (or -1), and a bound on the
# scores of the other places.
type Proposer = Callable[[Array, int], tuple[Array, Array]]

# A longer history is left to the scan, which skips consumed items as it meets them.
MOST_CONSUMED = 2048
# A cap on creators turns many candidates away.
TIMES_UNDER_A_CAP = 3
CANDIDATES_AT_ONCE, SCORES_ON_DEVICE = 2**22, 2**26
# So that the bound is mostly below the list's last score, even after own and blocked items.
SPARE_ON_DEVICE = 16


def offer_candidates(lists: Lists, rows: Array, queries: Array, items: Arrays, propose: Proposer, share: int) -> Array:
    """Gives the rows that the candidates could not settle. Their lists are left as they were.

    Once a list is full, the block is taken to hold no more than `share` of a list's items.
    """
    is_here = find_unsorted(items["item"], lists.rules.history) >= 0
    consumed = np.bincount(expand(lists.rules.history_starts)[is_here], minlength=len(lists.heaps))[rows]
    # Candidates are asked for in a few sizes, each with room for its users' consumed items.
    room = 2 ** np.ceil(np.log2(np.maximum(consumed, 8))).astype(np.int64)
    counts = room + np.where(lists.heaps[rows, 0] >= 0, share, lists.heaps.shape[1]) * (
        TIMES_UNDER_A_CAP if lists.cap else 1
    )
    unsettled = [rows[room > MOST_CONSUMED]]
    for count in np.unique(counts[room <= MOST_CONSUMED]).tolist():
        alike = rows[(counts == count) & (room <= MOST_CONSUMED)]
        for some in np.array_split(alike, -(-len(alike) * count // CANDIDATES_AT_ONCE)):
            before = lists.heaps[some], lists.creators[some]
            places, bounds = propose(queries[some], count)
            columns = (items[name] for name in ("vector", "bias", "item", "creator"))
            in_doubt = bounds >= _offer_places(lists, some, places, queries, *columns)
            lists.heaps[some[in_doubt]], lists.creators[some[in_doubt]] = (kept[in_doubt] for kept in before)
            unsettled.append(some[in_doubt])
    return np.concatenate(unsettled)


def from_index(index: Index, items: Arrays) -> Proposer:
    """It claims nothing of the other items, so only a list that is not full stays in doubt."""
    place_of = np.append(find_unsorted(items["item"], index.items), np.int32(-1))
    return lambda queries, count: (place_of[index.search(queries, count)], np.full(len(queries), -np.inf))


def from_device(device: "torch.device", items: Arrays) -> Proposer:
    """By one matrix product and a selection. The bound covers its rounding, so the lists stay exact."""
    import torch

    keys, biases = (torch.from_numpy(items[name]).float().to(device) for name in ("vector", "bias"))
    longest, widest = norms(items["vector"]).max(), np.abs(items["bias"]).max()

    def propose(queries: Array, count: int) -> tuple[Array, Array]:
        count = min(count + SPARE_ON_DEVICE, len(keys))
        tiles = torch.split(torch.from_numpy(queries).to(device), max(SCORES_ON_DEVICE // len(keys), 1))
        best = [torch.addmm(biases, tile, keys.T).topk(count, sorted=False) for tile in tiles]
        lowest = torch.cat([found.values.amin(dim=1) for found in best]).cpu().numpy()
        rounding = 2 * (keys.shape[1] + 4) * np.finfo(np.float32).eps * (norms(queries) * longest + widest)
        return torch.cat([found.indices for found in best]).int().cpu().numpy(), lowest + rounding

    return propose


@compiled
def _offer_places(
    lists: Lists, rows: Array, places: Array, queries: Array, keys: Array, biases: Array, items: Array, creators: Array
) -> Array:
    """Gives what a score must then reach to enter each list."""
    least = np.empty(len(rows))
    for line, row in enumerate(rows):
        for at, place in enumerate(places[line]):
            prefetch_row(keys, places[line], at)
            if place >= 0:
                key = score_key(dot(queries, row, keys, place) + biases[place], items[place])
                if key > lists.heaps[row, 0]:
                    offer(lists, row, key, items[place], creators[place])
        least[line] = least_score(lists.heaps[row])
    return least
