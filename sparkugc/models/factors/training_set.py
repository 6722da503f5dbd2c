"""Which of the log's pairs a training learns from and validates on, and their way to its partitions."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

import numpy as np

from sparkugc.data.log import Partition, validation_share
from sparkugc.engine.blocks import NO_USER, Array, Arrays, Block, select_rows, split_by_part
from sparkugc.engine.hashing import hash_fraction
from sparkugc.engine.sparse import Ragged
from sparkugc.models.factors.plan import Plan

# However small the share of a history that is learned from, a user keeps this many pairs.
FEWEST_LATEST = 8


@dataclass(frozen=True)
class TrainingSet:
    # Of the pairs that are no older than `validated_days`. None: the usual share, or those that the log marks.
    validated_share: float | None = None
    validated_days: float = inf
    # The pairs are those from before this many days before the cut, and of those each user's latest.
    before: float | None = None
    latest_share: float = 1.0


def to_owners(plan: Plan, partition: Partition, kind: str, rows: Arrays) -> Iterator[Block]:
    """By the index in the first column."""
    for owner, own in split_by_part(next(iter(rows.values())), plan.partitions):
        yield partition.block(kind, select_rows(rows, own), to=owner)


def split_pairs(plan: Plan, chosen: TrainingSet, partition: Partition) -> Ragged:
    """The whole histories, in which some pairs are `held_out`."""
    pairs = partition.ragged("pairs")
    if chosen.before is not None:
        pairs = pairs.where(pairs.columns["age"] > chosen.before)
    if "held_out" in pairs.columns and chosen == TrainingSet():
        return pairs
    share = chosen.validated_share
    if share is None:
        share = validation_share(int(chosen.latest_share * partition.log.pair_count))
    drawn = hash_fraction("validation", plan.seed, pairs.rows + partition.first("user"), pairs.columns["item"])
    return pairs.with_columns(held_out=(pairs.columns["age"] <= chosen.validated_days) & (drawn < share))


def send_pairs(plan: Plan, chosen: TrainingSet, partition: Partition) -> Iterator[Block]:
    """The rows that `build_shard` takes."""
    pairs = split_pairs(plan, chosen, partition)
    if chosen.latest_share < 1:
        pairs = pairs.where(_is_among_latest(pairs, chosen.latest_share))
    user, columns = pairs.rows + partition.first("user"), pairs.columns
    rows = {"user": user} | {name: columns[name] for name in ("item", "creator", "held_out")}
    rows["weight"] = columns["weight"] / np.float32(partition.log.mean_weight)

    items = partition.indices("item")
    common = select_rows({"item": items, "creator": partition["items"]["creator"]}, items % plan.common_stride == 0)
    blank = {"user": np.int32(NO_USER), "held_out": False, "weight": np.float32(0)}
    common |= {name: np.full(len(common["item"]), value) for name, value in blank.items()}
    for to, own in split_by_part(user, plan.partitions):
        yield partition.block(
            "pairs", {name: np.append(column[own], common[name]) for name, column in rows.items()}, to=to
        )


def _is_among_latest(pairs: Ragged, share: float) -> Array:
    rows, age = pairs.rows, pairs.columns["age"]
    # Positive floats are in the order of their bits.
    bits = age.astype(np.float32).view(np.uint32).astype(np.int64)
    keys = rows.astype(np.int64) << 32 | bits
    wanted = np.minimum(np.maximum(np.ceil(share * pairs.lengths), FEWEST_LATEST), pairs.lengths).astype(np.int64)
    return keys <= np.sort(keys)[(pairs.starts[:-1] + wanted - 1)[rows]]
