"""Where users' vectors start on a large log: near the leading singular vectors of its pairs.

From noise, the first epochs only find those directions, and many partitions need a round for each step toward them.
A sample of the users gives them in one task.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Block, joined, one
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.hashing import hash_fraction
from sparkugc.engine.sparse import Ragged, distinct_sorted, find
from sparkugc.engine.vectors import unit_length
from sparkugc.models.factors.plan import Plan
from sparkugc.models.factors.training_set import TrainingSet, split_pairs, to_owners

# What counts is that most of a user's items have a vector. A larger sample or more steps gain little.
SAMPLED_PAIRS, POPULAR_ITEMS, POWER_STEPS = 3_000_000, 2**18, 5
# About that of a trained vector.
SEED_NORM = 2.5


def seed_users(plan: Plan, chosen: TrainingSet, log: IndexedLog) -> Blocks:
    """`seeds` for the owners of the users' rows."""
    sample = log.run(partial(_send_sample, plan, chosen), log.only("pairs"))
    items = log.engine.share(log.engine.run(partial(_decompose, plan), 1, sample))
    return log.run(partial(_fold_in, plan, chosen, items), log.only("pairs"))


def _learned(plan: Plan, chosen: TrainingSet, partition: Partition) -> Ragged:
    pairs = split_pairs(plan, chosen, partition)
    return Ragged(pairs.starts, {"item": pairs.columns["item"]}).where(~pairs.columns["held_out"])


def _send_sample(plan: Plan, chosen: TrainingSet, partition: Partition) -> Iterator[Block]:
    is_sampled = hash_fraction("seeds", plan.seed, partition.indices("user")) < SAMPLED_PAIRS / partition.log.pair_count
    pairs = _learned(plan, chosen, partition).take(np.flatnonzero(is_sampled))
    yield partition.block("sample", {"length": pairs.lengths} | pairs.columns, to=0)


def _decompose(plan: Plan, partition: int, inbox: list[Block]) -> Iterator[Block]:
    sample = joined(inbox)
    items, place = distinct_sorted(sample["item"])
    popular = np.sort(items[np.argsort(-np.bincount(place), kind="stable")[:POPULAR_ITEMS]])
    matrix = _matrix(Ragged(np.append(0, np.cumsum(sample["length"])), {"item": sample["item"]}), popular)
    # The mean keeps a few users who share only their own items from taking a direction to themselves.
    of_users, of_items = (
        (count + np.float32(1 + matrix.nnz / max(len(count), 1))) ** -0.5 for count in (matrix.sum(1), matrix.sum(0))
    )
    matrix = csr_array(matrix * of_users[:, None] * of_items)
    vectors = np.random.default_rng(plan.seed).standard_normal((len(popular), plan.model.dimensions), np.float32)
    # A rough basis is enough, and the Gram matrix gives one in a fraction of the time of a library's QR.
    for _ in range(POWER_STEPS):
        vectors = matrix.T @ (matrix @ vectors)
        squares, axes = np.linalg.eigh(vectors.T @ vectors)
        vectors = vectors @ (axes / np.sqrt(np.maximum(squares, 1e-6 * squares[-1] + 1e-30)))
    yield Block(0, "popular", 0, {"item": popular, "vector": vectors * of_items[:, None]})


def _matrix(pairs: Ragged, popular: np.ndarray) -> csr_array:
    place = find(popular, pairs.columns["item"])
    starts, columns = pairs.with_columns(item=place).where(place >= 0)
    return csr_array((np.ones(starts[-1], np.float32), columns["item"], starts), (len(starts) - 1, len(popular)))


def _fold_in(plan: Plan, chosen: TrainingSet, shared: Shared, partition: Partition) -> Iterator[Block]:
    popular, user = one(shared.blocks(), "popular"), partition.indices("user")
    seeds = unit_length(_matrix(_learned(plan, chosen, partition), popular["item"]) @ popular["vector"])
    return to_owners(plan, partition, "seeds", {"user": user, "seed": (SEED_NORM * seeds).astype(np.float16)})
