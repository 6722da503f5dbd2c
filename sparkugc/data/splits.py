"""Holding pairs out for a test. Every choice is a hash of the pair, so none depends on the order of the input."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from pyspark.sql import DataFrame

from sparkugc.data.dataset import Dataset, as_they_are
from sparkugc.data.log import MOST_VALIDATED, Partition, count_pairs
from sparkugc.engine.blocks import Array, Block
from sparkugc.engine.engine import Blocks
from sparkugc.engine.hashing import hash_fraction
from sparkugc.engine.sparse import Ragged


class Draw(NamedTuple):
    """The pairs on which any of some repeats tests.

    A repeat takes the `share` of each user's pairs, and at least one from a user who has three. All repeats draw from
    the same half of a user's pairs, which is itself drawn at random. So each is a fair draw, and however many there
    are, half the log is never tested and can be tuned on.
    """

    purpose: str
    seed: int
    share: float
    repeats: Sequence[int]

    def marks(self, pairs: Ragged, first_user: int) -> Array:
        keys = pairs.rows + first_user, pairs.columns["item"]
        wanted, testable = (sizes[pairs.rows] for sizes in _test_sizes(pairs.lengths, self.share))
        is_testable = _places(pairs, hash_fraction(self.purpose, self.seed, *keys)) < testable
        is_drawn = np.zeros_like(is_testable)
        for repeat in self.repeats:
            shuffled = hash_fraction(f"{self.purpose} {repeat}", self.seed, *keys)
            is_drawn |= _places(pairs, (shuffled + ~is_testable) / 2) < wanted
        return is_testable & is_drawn


def hold_out(
    dataset: Dataset, tested: Draw, unused: Draw | None, validates_one_each: bool
) -> tuple[Dataset, DataFrame]:
    """The training part, and the `user` and `item` of each test pair. The `unused` pairs are in neither."""
    kept = dataset.log.keep("split", partial(_split, tested, unused, validates_one_each), dataset.log.only("pairs"))
    # The test pairs come from all times, so freshness says nothing about them. Each was consumed, however often it had
    # been shown.
    log = dataset.log.with_pairs(kept, cut=None, idle_days=0).replacing("cooled", Blocks())
    return replace(dataset, log=log), dataset.tabulate(as_they_are, "user int, item int", kept.only("tests")).frame


def expected_overlap(dataset: Dataset, share: float) -> float:
    """The share of a user's test pairs that two repeats have in common, on average."""
    log = dataset.log
    sums = log.keep("overlap", partial(_sum_overlaps, share), log.only("pairs")).totals("overlap")
    return round(sums["shares"] / max(sums["users"], 1), 6)


def _split(tested: Draw, unused: Draw | None, validates_one_each: bool, partition: Partition) -> Iterator[Block]:
    pairs, first = partition.ragged("pairs"), partition.first("user")
    if unused:
        pairs = pairs.where(~unused.marks(pairs, first))
    is_test = tested.marks(pairs, first)
    yield partition.block("tests", {"user": pairs.rows[is_test] + first, "item": pairs.columns["item"][is_test]})
    pairs = pairs.where(~is_test)
    if validates_one_each:
        user, purpose = pairs.rows + first, f"validation {tested.purpose} {tested.repeats[0]}"
        is_first = _places(pairs, hash_fraction(purpose, tested.seed, user, pairs.columns["item"])) == 0
        is_sampled = hash_fraction(purpose, tested.seed, user) < MOST_VALIDATED / partition.log.users.count
        pairs = pairs.with_columns(held_out=is_first & is_sampled)
    yield from count_pairs(partition, pairs)


def _sum_overlaps(share: float, partition: Partition) -> Iterator[Block]:
    wanted, testable = _test_sizes(partition.ragged("pairs").lengths, share)
    shares = np.minimum(wanted, testable)[wanted > 0] / np.maximum(testable[wanted > 0], 1)
    yield partition.report("overlap", shares=shares.sum(), users=len(shares))


def _test_sizes(lengths: Array, share: float) -> tuple[Array, Array]:
    """For each history: how many pairs a repeat tests, and how many it draws them from."""
    return np.maximum(np.floor(lengths * share + 0.5), lengths >= 3), lengths // 2


def _places(pairs: Ragged, fractions: Array) -> Array:
    """Each pair's place, from 0, when its user's pairs are sorted by these numbers from 0 to 1."""
    places = np.empty(len(fractions), np.int64)
    places[np.argsort(2 * pairs.rows.astype(float) + fractions)] = np.arange(len(fractions))
    return places - pairs.starts[pairs.rows]
