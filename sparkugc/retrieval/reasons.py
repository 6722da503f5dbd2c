"""For models with vectors, the history item behind a recommendation is the one most like it."""

from collections.abc import Callable

import numpy as np

from sparkugc.engine.blocks import NO_CREATOR, Array
from sparkugc.engine.compiled import compiled
from sparkugc.engine.sparse import find_unsorted
from sparkugc.engine.vectors import dot, unit_length
from sparkugc.retrieval.scan import NO_REASON, Catalogue, ItemBlock, UserBatch

# More than any two cosines differ by.
SAME_CREATOR_BONUS = 3


def most_alike(
    vectors_of: Callable[[ItemBlock], Array], batch: UserBatch, starts: Array, items: Array,
    by_creator: Array, catalogue: Catalogue,
) -> Array:  # fmt: skip
    """By cosine. Where `by_creator` is set, an item of the same creator comes first.

    The first pass collects the listed items' vectors, and the second compares the histories' with them.
    """
    wanted, slots = np.unique(items, return_inverse=True)
    vectors, creators = None, np.empty(len(wanted), np.int32)
    for block in catalogue:
        places, here = find_unsorted(block.items["item"], wanted), vectors_of(block)
        if vectors is None:
            vectors = np.empty((len(wanted), here.shape[1]), np.float32)
        vectors[places >= 0] = unit_length(here[places[places >= 0]])
        creators[places >= 0] = block.items["creator"][places[places >= 0]]
    assert vectors is not None
    reasons, best = np.full(len(items), NO_REASON, np.int32), np.full(len(items), -np.inf)
    favoured = np.where(by_creator & (creators[slots] != NO_CREATOR), creators[slots], NO_CREATOR - 1)
    for block in catalogue:
        _compare(
            reasons, best, starts, slots, vectors, favoured, batch.history.starts,
            find_unsorted(block.items["item"], batch.history.columns["item"]),
            block.items["item"], unit_length(vectors_of(block)), block.items["creator"],
        )  # fmt: skip
    return reasons


@compiled
def _compare(
    reasons: Array, best: Array, starts: Array, slots: Array, listed_vectors: Array, favoured: Array,
    history_starts: Array, history: Array, items: Array, vectors: Array, creators: Array,
) -> None:  # fmt: skip
    for row in range(len(starts) - 1):
        for place in history[history_starts[row] : history_starts[row + 1]]:
            for entry in range(starts[row], starts[row + 1] if place >= 0 else 0):
                likeness = dot(listed_vectors, slots[entry], vectors, place)
                likeness += SAME_CREATOR_BONUS * (favoured[entry] == creators[place])
                if likeness > best[entry] or (likeness == best[entry] and items[place] < reasons[entry]):
                    best[entry], reasons[entry] = likeness, items[place]
