"""Some of the indexed log's pairs with their ids. They travel to their items, which have the ids that they lack."""

from collections.abc import Iterator
from dataclasses import replace

from sparkugc.data.log import Partition
from sparkugc.engine.blocks import Arrays, Block
from sparkugc.engine.sparse import distinct_sorted


def send_named_pairs(partition: Partition, rows: Arrays) -> Iterator[Block]:
    """The rows have an `item`, an `age`, and their `user`'s place here. A user's id goes once to each partition."""
    for block in partition.to_items("pairs", rows):
        users, place = distinct_sorted(block["user"])
        ids = partition["users"]["user_id"].take(users)
        yield replace(block, arrays=block.arrays | {"user": place, "user_id": ids})


def pairs_by_id(partition: Partition) -> Iterator[Arrays]:
    """The rows that were sent, with `user_id`, `item_id` and `time`."""
    for pairs in partition.received("pairs"):
        yield pairs.arrays | {
            "user_id": pairs["user_id"].take(pairs["user"]),
            "item_id": partition["item_ids"]["item_id"].take(pairs["item"] - partition.first("item")),
            "time": partition.log.times(pairs["age"]),
        }
