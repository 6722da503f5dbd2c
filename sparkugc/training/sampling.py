"""Batches: which users, positives and negatives each step of an epoch looks at."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sparkugc.numeric.blocks import Array
from sparkugc.numeric.compiled import compiled
from sparkugc.numeric.sparse import compress, row_holds, row_starts
from sparkugc.training.plan import Plan

# Positives of one user that share a line of the batch, and so one product with the negatives.
LINE_LENGTH = 8
# Negatives are drawn by this power of popularity, and weighted back to the uniform distribution.
PROPOSAL_POWER = 0.5
# A user who consumed nearly everything gets a masked negative instead of an endless search.
NEGATIVE_TRIES = 16
# Small partitions take smaller batches, so that an epoch still has this many steps, over the root of
# the partitions.
FEWEST_STEPS = 80


@dataclass(frozen=True)
class Batch:
    """Each line is one user. Negatives are either shared by all lines, or one for each line."""

    users: Array  # (lines,)
    lines: Array  # (positives,) the line of each positive
    positives: Array  # (positives,)
    strengths: Array  # (positives,) their weights in the loss
    negatives: Array  # (negatives,)
    # (lines, negatives) when shared, (lines, 1) when not: 0 where the user consumed the negative
    weights: Array


class Sampler:
    """Draws batches from one partition's pairs.

    `mass` is the partition's part of each item's weight as a negative. The parts of one item add
    up to the same total over all partitions, so together they push on the catalogue evenly.
    """

    def __init__(
        self, plan: Plan, user: Array, item: Array, strength: Array, users: int, mass: Array, popularity: Array
    ) -> None:
        self.plan, self.user, self.item, self.strength = plan, user, item, strength
        self.starts = row_starts(user, users)
        self.consumer_starts, self.consumers = compress(item, user, len(mass))
        proposal = mass * popularity.astype(np.float64) ** (PROPOSAL_POWER if plan.negatives > 1 else 0)
        self.cumulative = np.cumsum(proposal)
        self.importance = (mass * self.cumulative[-1] / np.maximum(proposal, 1e-12)).astype(np.float32)
        self.importance /= plan.items if plan.negatives > 1 else self.cumulative[-1]
        self.first_line, self._scratch = np.full(users, -1, np.int32), np.full(len(mass), -1, np.int32)

    def epoch(self, rng: np.random.Generator) -> Iterator[Batch]:
        line_length = LINE_LENGTH if self.plan.negatives > 1 else 1
        pairs, line_starts = self._lines(rng, line_length)
        lines = len(line_starts) - 1
        fewest = min(round(FEWEST_STEPS / self.plan.partitions**0.5), lines // 8)
        steps = max(-(-len(pairs) // self.plan.batch_size), fewest, 1)
        cuts = np.linspace(0, lines, min(steps, lines) + 1).astype(np.int64)
        drawn = self._draw_shared(rng, len(cuts) - 1) if self.plan.negatives > 1 else None
        for step, (first, last) in enumerate(pairwise(cuts)):
            starts = line_starts[first : last + 1]
            users = self.user[pairs[starts[:-1]]]
            yield Batch(
                users,
                np.repeat(np.arange(len(users)), np.diff(starts)),
                self.item[pairs[starts[0] : starts[-1]]],
                self.strength[pairs[starts[0] : starts[-1]]],
                *(self._paired_negatives(rng, users) if drawn is None else self._shared_negatives(drawn[step], users)),
            )

    def _lines(self, rng: np.random.Generator, line_length: int) -> tuple[Array, Array]:
        """An epoch's pairs in their order, and where each line of them begins."""
        lengths = np.diff(self.starts)
        if self.plan.sampling == "users":
            lines = -(-len(self.user) // line_length)
            user = np.repeat(rng.choice(np.flatnonzero(lengths), lines), line_length)
            pairs = self.starts[user] + rng.integers(lengths[user])
            return pairs, np.arange(lines + 1) * line_length
        return _shuffled_lines(self.starts, line_length, rng.random(2 * len(self.user)))

    def _draw(self, points: Array) -> Array:
        return np.searchsorted(self.cumulative, points * self.cumulative[-1], side="right")

    def _draw_shared(self, rng: np.random.Generator, steps: int) -> Array:
        """(steps, negatives). Drawn slice by slice for all steps, the searches stay in the cache."""
        count = self.plan.negatives
        # One draw from each equal slice of the distribution has less variance than free draws.
        return self._draw((np.arange(count)[:, None] + rng.random((count, steps))) / (count + 1e-9)).T

    def _shared_negatives(self, drawn: Array, users: Array) -> tuple[Array, Array]:
        negatives, places = distinct(drawn.copy(), self._scratch)
        repeats, count = np.bincount(places), len(drawn)
        weights = np.empty((len(users), len(negatives)), np.float32)
        weights[:] = self.importance[negatives] * (repeats / count).astype(np.float32)
        _mask_consumed(weights, users, negatives, self.consumer_starts, self.consumers, self.first_line)
        return negatives, weights

    def _paired_negatives(self, rng: np.random.Generator, users: Array) -> tuple[Array, Array]:
        negatives = np.empty(len(users), np.int64)
        pending = np.arange(len(users))
        for _ in range(NEGATIVE_TRIES):
            negatives[pending] = rng.permutation(self._draw(np.sort(rng.random(len(pending)))))
            pending = pending[_consumed(self.starts, self.item, users[pending], negatives[pending])]
            if not len(pending):
                break
        weights = np.ones((len(users), 1), np.float32)
        weights[pending] = 0
        return negatives, weights


@compiled
def _shuffled_lines(starts: Array, line_length: int, random: Array) -> tuple[Array, Array]:
    """Shuffle each history, cut it into lines of near-equal length, and shuffle the lines."""
    count = starts[-1]
    pairs = np.arange(count)
    spans = np.empty((count, 2), np.int64)
    lines = 0
    for user in range(len(starts) - 1):
        first, length = starts[user], starts[user + 1] - starts[user]
        for place in range(first, first + length):
            other = first + int(random[place] * (place - first + 1))
            pairs[place], pairs[other] = pairs[other], pairs[place]
        pieces = -(-length // line_length)
        for piece in range(pieces):
            other = int(random[count + lines] * (lines + 1))
            spans[lines, 0], spans[lines, 1] = spans[other, 0], spans[other, 1]
            spans[other, 0] = first + length * piece // pieces
            spans[other, 1] = first + length * (piece + 1) // pieces
            lines += 1
    ordered = np.empty(count, np.int64)
    line_starts = np.zeros(lines + 1, np.int64)
    for line in range(lines):
        end = line_starts[line]
        for place in range(spans[line, 0], spans[line, 1]):
            ordered[end] = pairs[place]
            end += 1
        line_starts[line + 1] = end
    return ordered, line_starts


@compiled
def _mask_consumed(
    weights: Array, users: Array, negatives: Array, starts: Array, consumers: Array, first_line: Array
) -> None:
    """Zero the weight of each negative in the lines of the users who consumed it."""
    next_line = np.empty(len(users), np.int32)
    for line in range(len(users)):
        next_line[line] = first_line[users[line]]
        first_line[users[line]] = line
    for column in range(len(negatives)):
        item = negatives[column]
        if starts[item + 1] - starts[item] > 16 * len(users):
            # Searching for each of the batch's users beats walking a very popular item's list.
            for line in range(len(users)):
                if row_holds(starts, consumers, item, users[line]):
                    weights[line, column] = 0
            continue
        for place in range(starts[item], starts[item + 1]):
            line = first_line[consumers[place]]
            while line >= 0:
                weights[line, column] = 0
                line = next_line[line]
    for line in range(len(users)):
        first_line[users[line]] = -1


@compiled
def _consumed(starts: Array, history: Array, users: Array, items: Array) -> Array:
    found = np.empty(len(users), np.bool_)
    for place in range(len(users)):
        found[place] = row_holds(starts, history, users[place], items[place])
    return found


@compiled
def distinct(values: Array, seen_at: Array) -> tuple[Array, Array]:
    """The distinct values and each one's position among them. `seen_at` is scratch, all -1."""
    unique = np.empty(len(values), np.int64)
    inverse = np.empty(len(values), np.int64)
    count = 0
    for place in range(len(values)):
        value = values[place]
        if seen_at[value] < 0:
            seen_at[value] = count
            unique[count] = value
            count += 1
        inverse[place] = seen_at[value]
    for place in range(count):
        seen_at[unique[place]] = -1
    return unique[:count], inverse
