"""The best of values that lie in many partitions. One task holds them all, at a few bytes each."""

from collections.abc import Iterator

import numpy as np

from sparkugc.engine.blocks import Array, Block, joined, of_kind


def offer_values(partition: int, values: Array) -> Block:
    """A column for each choice that is to be made."""
    return Block(0, "values", partition, {"values": values})


def choose_best(count: int, partition: int, inbox: list[Block]) -> Iterator[Block]:
    """Answers each sender with a mask of the `chosen`. Ties go to the earlier row, and -inf is never chosen."""
    offers = of_kind(inbox, "values")
    values = joined(offers)["values"]
    chosen = values > -np.inf
    for column, mask in zip(values.T, chosen.T, strict=True):
        if np.count_nonzero(mask) > count:
            least = np.partition(column, -count)[-count]
            mask[:] = column > least
            mask[np.flatnonzero(column == least)[: count - np.count_nonzero(mask)]] = True
    ends = np.cumsum([len(offer["values"]) for offer in offers])
    for offer, own in zip(offers, np.split(chosen, ends[:-1]), strict=True):
        yield Block(offer.sender, "chosen", 0, {"chosen": own})
