"""The best of values that lie in many partitions. One task holds them all, at a few bytes each."""

from collections.abc import Iterator

import numpy as np

from sparkugc.engine.blocks import Array, Block, joined, of_kind
from sparkugc.engine.sparse import places_in_rows


def offer_values(partition: int, values: Array, keys: Array | None = None, shared: slice = slice(None)) -> Block:
    """A column for each choice that is to be made.

    With a row of `keys` for each value, the places of the `shared` columns go evenly to each distinct row.
    """
    if keys is None:
        return Block(0, "values", partition, {"values": values})
    is_shared = np.zeros((1, values.shape[1]), bool)
    is_shared[:, shared] = True
    # The keys are hashes, so their sum is one.
    return Block(0, "values", partition, {"values": values, "section": keys.sum(axis=1), "is_shared": is_shared})


def choose_best(count: int, partition: int, inbox: list[Block]) -> Iterator[Block]:
    """Answers each sender with a mask of the `chosen`. Ties go to the earlier row, and -inf is never chosen."""
    offers = of_kind(inbox, "values")
    given = joined(offers)
    chosen = given["values"] > -np.inf
    for number, (column, mask) in enumerate(zip(given["values"].T, chosen.T, strict=True)):
        if np.count_nonzero(mask) > count:
            if "section" in given and given["is_shared"][0, number]:
                order, column = np.lexsort((-column, given["section"])), np.empty(len(column))
                column[order] = np.where(mask[order], -places_in_rows(given["section"][order]), -np.inf)
            least = np.partition(column, -count)[-count]
            mask[:] = column > least
            mask[np.flatnonzero(column == least)[: count - np.count_nonzero(mask)]] = True
    ends = np.cumsum([len(offer["values"]) for offer in offers])
    for offer, own in zip(offers, np.split(chosen, ends[:-1]), strict=True):
        yield Block(offer.sender, "chosen", 0, {"chosen": own})
