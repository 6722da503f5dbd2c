"""Whether a run retrieves approximately, and the stage that builds its indexes."""

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

from sparkugc.config.schema import Settings
from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Block, joined, of_kind, read_message, select_rows
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.hashing import hash_fraction
from sparkugc.retrieval.eligibility import is_public
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.index import Trial, index_block, measure_recall
from sparkugc.retrieval.scan import AUDIENCE_KINDS, UserBatch

MOST_EXACT_PAIRS = 10**12
# Each group of items costs every user a search, so these are larger than those of the exact scan.
INDEX_BYTES = 2**28
TRIED_USERS, MOST_TRIED_HISTORY = 400, 500


def is_approximate(log: IndexedLog, settings: Settings) -> bool:
    chosen = settings.recommend.retrieval
    return log.target_count * log.shown_count > MOST_EXACT_PAIRS if chosen == "auto" else chosen == "approximate"


def with_indexes(
    scorer: FactorScorer, settings: Settings, groups: int, log: IndexedLog, items: Blocks, users: Blocks
) -> Blocks:
    """The catalogue's `items` with an `index` for each group, and their `retrieval_recall` if it could be measured."""
    tried = log.share(partial(_draw_users, scorer, settings.seed), log.only(*AUDIENCE_KINDS), users)
    made = log.engine.keep(
        "indexes", log.engine.run(partial(_index, tried, settings.recommend.top_n, groups), groups, items)
    )
    measured = log.engine.run(partial(measure_recall, settings.recommend.top_n), 1, made.only("trial"))
    reports, indexed = log.engine.keep("recall", measured).reports, made.only("items", "index")
    return indexed.with_figures(retrieval_recall=read_message(reports[0])) if reports else indexed


def _draw_users(scorer: FactorScorer, seed: int, partition: Partition) -> Iterator[Block]:
    batch = scorer.with_model(UserBatch.of(partition), partition)
    order = np.argsort(hash_fraction("trial", seed, batch.users["user"][batch.personal]))
    drawn = batch.take(batch.personal[order[: -(-TRIED_USERS // partition.log.partitions)]])
    history = drawn.history
    history = history.where(np.arange(history.starts[-1]) - history.starts[history.rows] < MOST_TRIED_HISTORY)
    yield partition.block(
        "tried", {"vector": drawn.users["vector"], "length": history.lengths, "item": history.columns["item"]}
    )


def _index(tried: Shared, top_n: int, groups: int, group: int, inbox: list[Block]) -> Iterator[Block]:
    users, items = joined(tried.blocks()), joined(of_kind(inbox, "items"))
    yield Block(group, "items", group, items)
    # Each audience's own items are searched exactly.
    items = select_rows(items, is_public(items))
    # On macOS, torch and FAISS each bring an OpenMP runtime, and a worker that loads both can crash.
    if len(users["length"]) >= 2 and len(items["item"]) and sys.platform != "darwin":
        rows = np.repeat(np.arange(len(users["length"])), users["length"])
        yield from index_block(Trial(users["vector"], rows, users["item"], top_n, groups), group, items)
