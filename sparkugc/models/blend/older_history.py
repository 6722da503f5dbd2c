"""What the blend needs of the pairs and works that a condensed log drops: a few sums for each user, and their
strongest ties to creators. With those, a refresh gives the signals that the whole log would."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import NO_CREATOR, Array, Arrays, Block, joined
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.sparse import distinct_sorted, expand, find, pair_order
from sparkugc.features.trending import decayed_counts
from sparkugc.models.blend.candidates import followed
from sparkugc.models.blend.signals import HALF_LIVES

# Of each user. So a refresh costs no more for a user who has been there for years.
MOST_TIES = 32
# After a longer silence, nothing is left of the activity in single precision.
MOST_IDLE_DAYS = 800
NO_OLDER_HISTORY: dict[str, Any] = {
    **dict.fromkeys(("pairs", "works", "audience", "weight", "activity"), np.float32(0)),
    "age": np.inf,
}
OLDER_TABLES = ("older_history", "older_ties", "outside_content")


def older_history(log: IndexedLog, kept: Shared, popularity: Blocks) -> Blocks:
    """`older_history` is a user table. `older_ties` has a `user_id`, a `creator_id` and the `items` that tie them."""
    audiences = log.run(partial(_send_audiences, kept), log.only("items"), popularity.only("popularity"))
    summed = log.keep("sums", partial(_sum_up, kept), log.only("users", "pairs", "works"), audiences)
    return summed.only("older_history") + log.keep("ties", _name_creators, summed.only("ties"), log.only("users"))


def older_columns(partition: Partition, days_since: float) -> Arrays:
    """For each of the partition's users, as of a cut this much later. A whole log has no older history."""
    found = partition.look_up("older_history", "user", **NO_OLDER_HISTORY)
    elapsed = max(days_since - partition.log.idle_days, -MOST_IDLE_DAYS)
    found |= {"age": found["age"] + days_since, "activity": found["activity"] * 2 ** (-elapsed / HALF_LIVES["week"])}
    return {f"older_{name}": found[name] for name in NO_OLDER_HISTORY}


def older_ties(partition: Partition) -> Arrays:
    none = dict.fromkeys(("user", "creator", "items"), np.empty(0, np.int32))
    return partition["older_ties"] if partition.received("older_ties") else none


def _is_dropped(kept: Shared, items: Array) -> Array:
    return find(joined(kept.blocks())["item"], items) < 0


def _send_audiences(kept: Shared, partition: Partition) -> Iterator[Block]:
    creator = partition["items"]["creator"]
    counted = _is_dropped(kept, partition.indices("item")) & (creator != NO_CREATOR)
    users, place = distinct_sorted(creator[counted])
    consumers = partition.look_up("popularity", "item", consumers=0)["consumers"][counted]
    return partition.to_users("audiences", {"user": users, "pairs": np.bincount(place, consumers).astype(float)})


def _sum_up(kept: Shared, partition: Partition) -> Iterator[Block]:
    log, size, audiences = partition.log, partition.size("user"), partition["audiences"]
    pairs, works = (
        each.where(_is_dropped(kept, each.columns["item"])) for each in map(partition.ragged, ("pairs", "works"))
    )
    weight, rows, age = pairs.columns["weight"] / np.float32(log.mean_weight), pairs.rows, np.full(size, np.inf)
    np.minimum.at(age, rows, pairs.columns["age"].astype(float))
    np.minimum.at(age, works.rows, log.known_ages(works.columns["age"]))
    sums = {
        "pairs": pairs.lengths,
        "works": works.lengths,
        "audience": np.bincount(audiences["user"] - partition.first("user"), audiences["pairs"], size),
        "weight": pairs.total(weight),
        "activity": decayed_counts(rows, pairs.columns["age"], weight, size, 0, HALF_LIVES["week"]),
    }
    sums = {name: values.astype(np.float32) for name, values in sums.items()}
    yield partition.block("older_history", {"user": partition.indices("user"), "age": age} | sums)

    # Of equal ties, those to the creators whose items the user met last.
    ties = followed(pairs)
    row, latest = expand(ties.starts), np.full(len(ties.others), np.inf, np.float32)
    keys = (
        np.left_shift(users, 32, dtype=np.int64) | others
        for users, others in ((row, ties.others), (rows, pairs.columns["creator"]))
    )
    tie = find(*keys)
    np.minimum.at(latest, tie[tie >= 0], pairs.columns["age"][tie >= 0])
    weakness = 4096 * (ties.counts.max(initial=0) - ties.counts).astype(np.int64) + latest.clip(0, 4095).astype(
        np.int64
    )
    order = pair_order(row, weakness)
    order = np.sort(order[np.arange(len(order)) - ties.starts[row] < MOST_TIES])
    strongest = {
        "user": row[order] + partition.first("user"),
        "creator": ties.others[order],
        "items": ties.counts[order],
    }
    for block in partition.to_users("ties", strongest, "creator"):
        users, place = distinct_sorted(block["user"])
        ids = partition["users"]["user_id"].take(users - partition.first("user"))
        yield Block(block.to, "ties", block.sender, block.arrays | {"user": place, "user_id": ids})


def _name_creators(partition: Partition) -> Iterator[Block]:
    for ties in partition.received("ties"):
        creators = partition["users"]["user_id"].take(ties["creator"] - partition.first("user"))
        named = {"user_id": ties["user_id"].take(ties["user"]), "creator_id": creators, "items": ties["items"]}
        yield Block(partition.number, "older_ties", ties.sender, named)
