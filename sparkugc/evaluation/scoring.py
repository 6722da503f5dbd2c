"""One task's ranks: its users' lists, and where each test pair stands in the whole catalogue."""

from collections.abc import Iterator

import numpy as np

from sparkugc.data.log import Partition
from sparkugc.engine.blocks import Array, Arrays, select_rows
from sparkugc.engine.compiled import compiled
from sparkugc.engine.hashing import hash_fraction
from sparkugc.engine.sparse import Ragged, find
from sparkugc.retrieval.lists import finished_lists
from sparkugc.retrieval.ranker import Ranking
from sparkugc.retrieval.scan import (
    Catalogue,
    DenseScores,
    ItemBlock,
    ListOptions,
    Scorer,
    UserBatch,
    fill_lists,
    new_lists,
)

SCORES_PER_TILE = 2**21


def score_users(ranking: Ranking, options: ListOptions, auc_share: float, partition: Partition) -> Iterator[Arrays]:
    """Rows of user, item, rank (0: not in the list) and auc (NaN: not a test pair), for the users who have `tests`.

    AUC holds each test item against this share of the items, which is the same for every model.
    """
    everyone = UserBatch.of(partition).with_table("tests", partition["tests"], "item")
    catalogue = ranking.load_catalogue()
    for batch in ranking.batches(
        options.top_n, everyone.take(np.flatnonzero(everyone.rows["tests"].lengths)), partition
    ):
        yield _score_batch(ranking.scorer, options, auc_share, batch, catalogue)


def _score_batch(
    scorer: Scorer, options: ListOptions, auc_share: float, batch: UserBatch, catalogue: Catalogue
) -> Arrays:
    """It reads the catalogue twice, since the items below a test pair can be counted only once its score is known."""
    lists, tests, history = new_lists(batch, options), batch.rows["tests"], batch.history
    consumed = Ragged(history.starts, {"item": history.columns["item"]}).merged(tests.rows, tests.columns, "item")
    scorer, batch = scorer.prepared(lists, batch, catalogue)
    own_scores = np.zeros(tests.starts[-1], np.float32)
    below = np.zeros(tests.starts[-1], np.int64)
    rivals = np.zeros(len(batch), np.int64)
    for block in _shown(catalogue):
        fill_lists(scorer, lists, batch, block)
        if auc_share:
            _look_up(scorer, batch, block, tests.rows, find(block.items["item"], tests.columns["item"]), own_scores)
    for block in _shown(catalogue, auc_share):
        columns = find(block.items["item"], consumed.columns["item"])
        for first, scores in _tiles(scorer, batch, block):
            _count_below(scores, first, consumed.starts, columns, tests.starts, own_scores, below, rivals)

    # A user who consumed the whole catalogue has nothing to rank wrongly.
    auc, listed = np.where(rivals[tests.rows] > 0, below / np.maximum(rivals[tests.rows], 1), 1), finished_lists(lists)
    users = batch.users["user"]
    return _merged(listed | {"user": users[listed["row"]]}, users[tests.rows], tests.columns["item"], auc)


def _shown(catalogue: Catalogue, share: float = 1) -> Iterator[ItemBlock]:
    for block in catalogue:
        if (is_wanted := block.items["shown"] & (hash_fraction("auc", 0, block.items["item"]) < share)).any():
            yield block.only(is_wanted)


def _tiles(scorer: Scorer, batch: UserBatch, block: ItemBlock) -> Iterator[tuple[int, Array]]:
    """Every user's score of every item of the block, a few users at a time."""
    score = _scores(scorer, batch, block)
    users, step = len(batch), max(SCORES_PER_TILE // len(block.items["item"]), 1)
    for first in range(0, users, step):
        yield first, score(np.arange(first, min(first + step, users)), slice(None))


def _look_up(scorer: Scorer, batch: UserBatch, block: ItemBlock, rows: Array, columns: Array, found: Array) -> None:
    score = _scores(scorer, batch, block)
    here = np.flatnonzero(columns >= 0)
    for first in range(0, len(here), 512):
        pairs = here[first : first + 512]
        users, line = np.unique(rows[pairs], return_inverse=True)
        found[pairs] = score(users, columns[pairs])[line, np.arange(len(pairs))]


def _scores(scorer: Scorer, batch: UserBatch, block: ItemBlock) -> DenseScores:
    """The model's scores, in the order that the lists follow: the fallback where it has none."""
    by_model, items = scorer.dense(batch, block), block.items

    def score(rows: Array, columns: Array | slice) -> Array:
        scores = by_model(rows, columns)
        scores[:, ~items["scored"][columns]] = -np.inf
        scores[~batch.users["scored"][rows]] = items["fallback"][columns]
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
            if column >= 0 and line_scores[column] != np.inf:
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
