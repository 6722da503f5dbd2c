"""Which of the log's pairs a training learns from and validates on, and their way to its partitions."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

import numpy as np

from sparkugc.data.log import IndexedLog, validation_share
from sparkugc.engine.blocks import NO_USER, Array, Block, one, select_rows, split_by_part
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


def split_pairs(plan: Plan, chosen: TrainingSet, log: IndexedLog, partition: int, inbox: list[Block]) -> Ragged:
    """The whole histories, in which some pairs are `held_out`."""
    pairs = Ragged.of(one(inbox, "pairs").arrays)
    if chosen.before is not None:
        pairs = pairs.where(pairs.columns["age"] > chosen.before)
    if "held_out" in pairs.columns and chosen == TrainingSet():
        return pairs
    share = chosen.validated_share
    if share is None:
        share = validation_share(int(chosen.latest_share * log.pair_count))
    drawn = hash_fraction("validation", plan.seed, pairs.rows + log.users.first(partition), pairs.columns["item"])
    return pairs.with_columns(held_out=(pairs.columns["age"] <= chosen.validated_days) & (drawn < share))


def send_pairs(plan: Plan, chosen: TrainingSet, log: IndexedLog, partition: int, inbox: list[Block]) -> Iterator[Block]:
    """The rows that `build_shard` takes."""
    pairs = split_pairs(plan, chosen, log, partition, inbox)
    if chosen.latest_share < 1:
        pairs = pairs.where(_is_among_latest(pairs, chosen.latest_share))
    user, columns = pairs.rows + log.users.first(partition), pairs.columns
    rows = {"user": user} | {name: columns[name] for name in ("item", "creator", "held_out")}
    rows["weight"] = columns["weight"] / np.float32(log.mean_weight)

    items = log.items.indices(partition)
    common = select_rows({"item": items, "creator": one(inbox, "items")["creator"]}, items % plan.common_stride == 0)
    blank = {"user": np.int32(NO_USER), "held_out": False, "weight": np.float32(0)}
    common |= {name: np.full(len(common["item"]), value) for name, value in blank.items()}
    for to, own in split_by_part(user, plan.partitions):
        yield Block(
            to, "pairs", partition, {name: np.append(column[own], common[name]) for name, column in rows.items()}
        )


def _is_among_latest(pairs: Ragged, share: float) -> Array:
    rows, age = pairs.rows, pairs.columns["age"]
    # Positive floats are in the order of their bits.
    bits = age.astype(np.float32).view(np.uint32).astype(np.int64)
    keys = rows.astype(np.int64) << 32 | bits
    wanted = np.minimum(np.maximum(np.ceil(share * pairs.lengths), FEWEST_LATEST), pairs.lengths).astype(np.int64)
    return keys <= np.sort(keys)[(pairs.starts[:-1] + wanted - 1)[rows]]
