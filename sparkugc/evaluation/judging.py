"""One task's verdicts: its users' lists, and where each test pair stands in the whole catalogue."""

from collections.abc import Iterable, Iterator

import numpy as np

from sparkugc.engine.blocks import Array, Arrays, Block, select_rows
from sparkugc.engine.compiled import compiled
from sparkugc.engine.sparse import expand, find, find_unsorted
from sparkugc.retrieval.lists import finished_lists
from sparkugc.retrieval.scan import Audience, DenseScores, ItemBlock, Order, Scorer, fill_lists, meet, new_lists

SCORES_PER_TILE = 2**21


def judge_users(scorer: Scorer, order: Order, part: int, inbox: Iterable[Block]) -> Iterator[Arrays]:
    """Rows of user, item, rank (0: not in the list) and auc (NaN: not a test pair).

    The histories hold the test pairs too, marked `is_test`. The catalogue passes twice, since a
    test pair's own score must be known before the items below it can be counted.
    """
    for everything, catalogue in meet(inbox):
        is_test, rows = everything.history["is_test"], expand(everything.history_starts)
        audience, tests = everything.with_history(~is_test), everything.with_history(is_test)
        lists = new_lists(audience, order)
        scorer, audience = scorer.prepared(lists, audience, catalogue)
        own_scores = np.zeros(np.count_nonzero(is_test), np.float32)
        below, rivals = np.zeros(len(own_scores), np.int64), np.zeros(len(lists.users), np.int64)
        for block in catalogue:
            fill_lists(scorer, lists, audience, block)
            columns = find_unsorted(block.items["item"], tests.history["item"])
            _look_up(scorer, audience, block, rows[is_test], columns, own_scores)
        for block in catalogue:
            columns = find_unsorted(block.items["item"], everything.history["item"])
            for first, scores in _tiles(scorer, audience, block):
                _count_below(
                    scores, first, everything.history_starts, columns, tests.history_starts, own_scores, below, rivals
                )
        test_rows = rows[is_test]
        # A user who consumed the whole catalogue has nothing to rank wrongly.
        auc = np.where(rivals[test_rows] > 0, below / np.maximum(rivals[test_rows], 1), 1)
        yield _merged(finished_lists(lists), lists.users[test_rows], tests.history["item"], auc)


def _tiles(scorer: Scorer, audience: Audience, block: ItemBlock) -> Iterator[tuple[int, Array]]:
    """Every user's score of every item of the block, a few users at a time."""
    score = _scores(scorer, audience, block)
    users, step = len(audience), max(SCORES_PER_TILE // len(block.items["item"]), 1)
    for first in range(0, users, step):
        yield first, score(np.arange(first, min(first + step, users)), slice(None))


def _look_up(scorer: Scorer, audience: Audience, block: ItemBlock, rows: Array, columns: Array, found: Array) -> None:
    score = _scores(scorer, audience, block)
    here = np.flatnonzero(columns >= 0)
    for first in range(0, len(here), 512):
        pairs = here[first : first + 512]
        users, line = np.unique(rows[pairs], return_inverse=True)
        found[pairs] = score(users, columns[pairs])[line, np.arange(len(pairs))]


def _scores(scorer: Scorer, audience: Audience, block: ItemBlock) -> DenseScores:
    """The model's scores, in the order that the lists follow: the fallback where it has none."""
    by_model, items = scorer.dense(audience, block), block.items

    def score(rows: Array, columns: Array | slice) -> Array:
        scores = by_model(rows, columns)
        scores[:, ~items["scored"][columns]] = -np.inf
        scores[~audience.users["scored"][rows]] = items["fallback"][columns]
        return scores

    return score


@compiled
def _count_below(
    scores: Array, first: int, consumed_starts: Array, consumed: Array, test_starts: Array,
    own_scores: Array, below: Array, rivals: Array,
) -> None:  # fmt: skip
    for line in range(len(scores)):
        row, line_scores = first + line, scores[line]
        rivals[row] += len(line_scores)
        for column in consumed[consumed_starts[row] : consumed_starts[row + 1]]:
            if column >= 0:
                line_scores[column] = np.inf
                rivals[row] -= 1
        for pair in range(test_starts[row], test_starts[row + 1]):
            own, count = own_scores[pair], 0
            for column in range(len(line_scores)):
                count += line_scores[column] < own
            below[pair] += count


def _merged(lists: Arrays, test_users: Array, test_items: Array, auc: Array) -> Arrays:
    test_keys = test_users.astype(np.int64) << 32 | test_items
    hit = find(test_keys, lists["user"].astype(np.int64) << 32 | lists["item"])
    test_ranks = np.zeros(len(test_keys), np.int32)
    test_ranks[hit[hit >= 0]] = lists["rank"][hit >= 0]
    misses = select_rows(lists, hit < 0)
    return {
        "user": np.append(test_users, misses["user"]),
        "item": np.append(test_items, misses["item"]),
        "rank": np.append(test_ranks, misses["rank"]),
        "auc": np.append(auc, np.full(len(misses["user"]), np.nan)),
    }
