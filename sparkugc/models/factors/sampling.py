"""Batches: which users, positives and negatives each step of an epoch looks at."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sparkugc.engine.blocks import Array
from sparkugc.engine.compiled import compiled
from sparkugc.engine.sparse import row_holds, row_starts
from sparkugc.models.factors.plan import Plan

# Positives of one user that share a line of the batch, and so one product with the negatives.
LINE_LENGTH = 8
# Besides its positives a group has at least this many drawn items, which reach those that the partition lacks.
FEWEST_DRAWN = 32
# They are drawn by this power of popularity.
PROPOSAL_POWER = 0.5
# A user who consumed nearly everything gets a masked negative instead of an endless search.
NEGATIVE_TRIES = 16
# Small partitions take smaller batches, so that an epoch still has this many steps, over the root of
# the partitions.
FEWEST_STEPS = 80


@dataclass(frozen=True)
class Batch:
    """Groups of lines, each line one user. Every line is scored against all the items of its group.

    A group's positives are each other's negatives. An item is then pushed down in the step that pushes it up,
    and the two cancel, where drawn negatives would strike it seldom and hard. A *cell* is a place among the
    flattened scores, which are (groups, lines, items).
    """

    users: Array  # (groups, lines)
    items: Array  # (groups, items)
    # (groups, items): with these, a line's sum estimates the mean over the items that its user never consumed
    weights: Array
    positives: Array  # cells
    strengths: Array  # of each positive: its weight in the loss
    consumed: Array  # the cells that are no negatives, the positives among them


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
        proposal = mass * popularity.astype(np.float64) ** (PROPOSAL_POWER if plan.negatives > 1 else 0)
        self.cumulative = np.cumsum(proposal)
        shown = np.bincount(item, 1 / np.diff(self.starts)[user] if plan.sampling == "users" else None, len(mass))
        # Each item's weight, and its chances of being a positive and of being drawn.
        self.odds = np.column_stack([mass / plan.items, shown / shown.sum(), proposal / proposal.sum()])
        self._last_column = np.full(len(mass), -1, np.int32)

    def epoch(self, rng: np.random.Generator) -> Iterator[Batch]:
        is_shared = self.plan.negatives > 1
        pairs, line_starts = self._lines(rng, LINE_LENGTH if is_shared else 1)
        lines = len(line_starts) - 1
        fewest = min(round(FEWEST_STEPS / self.plan.partitions**0.5), lines // 8)
        steps = max(-(-len(pairs) // self.plan.batch_size), fewest, 1)
        users, items, strengths = self.user[pairs[line_starts[:-1]]], self.item[pairs], self.strength[pairs]
        for first, last in pairwise(np.linspace(0, lines, min(steps, lines) + 1).astype(np.int64)):
            shown, starts = slice(line_starts[first], line_starts[last]), line_starts[first : last + 1]
            if is_shared:
                yield self._grouped(rng, users[first:last], starts - starts[0], items[shown], strengths[shown])
            else:
                yield self._paired(rng, users[first:last], items[shown], strengths[shown])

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

    def _grouped(self, rng: np.random.Generator, users: Array, starts: Array, liked: Array, strengths: Array) -> Batch:
        groups = -(-len(liked) // max(self.plan.negatives, FEWEST_DRAWN))
        height = -(-len(users) // groups)
        groups = -(-len(users) // height)
        sizes = np.diff(starts[np.minimum(np.arange(groups + 1) * height, len(users))])
        width = max(sizes.max() + FEWEST_DRAWN, self.plan.negatives)
        # One draw from each equal slice of the distribution has less variance than free draws.
        count = groups * width - len(liked)
        drawn = rng.permutation(self._draw((np.arange(count) + rng.random(count)) / (count + 1e-9)))
        # The lines that fill up the last group have no positives, and so no effect.
        users = np.resize(users, (groups, height))
        items, weights, positives = _fill_groups(starts, liked, drawn, sizes, height, width, self.odds)
        consumed = _consumed_cells(users, items, self.starts, self.item, self._last_column)
        return Batch(users, items, weights, positives, strengths, consumed)

    def _paired(self, rng: np.random.Generator, users: Array, liked: Array, strengths: Array) -> Batch:
        """Each positive is a group, with one negative of its own."""
        items = np.column_stack([liked, liked]).astype(np.int64)
        pending = np.arange(len(users))
        for _ in range(NEGATIVE_TRIES):
            items[pending, 1] = rng.permutation(self._draw(np.sort(rng.random(len(pending)))))
            pending = pending[_has_consumed(self.starts, self.item, users[pending], items[pending, 1])]
            if not len(pending):
                break
        positives, weights = 2 * np.arange(len(users)), np.ones(items.shape, np.float32)
        return Batch(users[:, None], items, weights, positives, strengths, np.append(positives, 2 * pending + 1))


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
def _fill_groups(
    starts: Array, liked: Array, drawn: Array, sizes: Array, height: int, width: int, odds: Array
) -> tuple[Array, Array, Array]:
    """The groups' items, positives first; their weights, by how often each comes either way; the positives' cells."""
    items, weights = np.empty((len(sizes), width), np.int64), np.empty((len(sizes), width), np.float32)
    positives, taken = np.empty(len(liked), np.int64), 0
    for group, size in enumerate(sizes):
        first = starts[group * height]
        items[group, :size] = liked[first : first + size]
        items[group, size:] = drawn[taken : taken + width - size]
        taken += width - size
        for line in range(group * height, min((group + 1) * height, len(starts) - 1)):
            for place in range(starts[line], starts[line + 1]):
                positives[place] = line * width + place - first
        for column, item in enumerate(items[group]):
            weights[group, column] = odds[item, 0] / (size * odds[item, 1] + (width - size) * odds[item, 2])
    return items, weights, positives


@compiled
def _consumed_cells(users: Array, items: Array, starts: Array, history: Array, last_column: Array) -> Array:
    """`last_column` is scratch, all -1."""
    (groups, height), width = users.shape, items.shape[1]
    cells, column_before, count = np.empty(users.size * width, np.int64), np.empty(width, np.int32), 0
    # Unlike `last_column` this stays in the first-level cache, and it turns nearly every item away.
    may_be_here = np.zeros(2**14, np.bool_)
    for group in range(groups):
        for column, item in enumerate(items[group]):
            column_before[column], last_column[item], may_be_here[item & 2**14 - 1] = last_column[item], column, True
        for line, user in enumerate(users[group]):
            first_cell = (group * height + line) * width
            if starts[user + 1] - starts[user] > 32 * width:
                # Searching for each of the group's items beats walking a bot's history.
                for column, item in enumerate(items[group]):
                    if row_holds(starts, history, user, item):
                        cells[count] = first_cell + column
                        count += 1
                continue
            for item in history[starts[user] : starts[user + 1]]:
                column = last_column[item] if may_be_here[item & 2**14 - 1] else -1
                while column >= 0:
                    cells[count] = first_cell + column
                    count, column = count + 1, column_before[column]
        for item in items[group]:
            last_column[item], may_be_here[item & 2**14 - 1] = -1, False
    return cells[:count]


@compiled
def _has_consumed(starts: Array, history: Array, users: Array, items: Array) -> Array:
    found = np.empty(len(users), np.bool_)
    for place in range(len(users)):
        found[place] = row_holds(starts, history, users[place], items[place])
    return found
