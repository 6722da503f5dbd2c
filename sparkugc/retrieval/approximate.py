"""Whether a run retrieves approximately, and the stage that builds its indexes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.data.dataset import Dataset
from sparkugc.data.splits import lot
from sparkugc.engine.blocks import read_message, select_rows
from sparkugc.engine.exchange import collect_blocks, exchange, gather, only, pack
from sparkugc.engine.sparse import find
from sparkugc.progress import Progress, log
from sparkugc.retrieval.index import Trial, index_block, measure_recall
from sparkugc.retrieval.job import Ranker

MOST_EXACT_PAIRS = 10**12
# Each block costs every user a search, so these are larger than those of the exact scan.
VALUES_PER_INDEX = 5 * 2**24
TRIED_USERS, MOST_TRIED_HISTORY = 400, 500
PROMISED_RECALL = 0.95


def is_approximate(readers: int, items: int, settings: Settings) -> bool:
    chosen = settings.recommend.retrieval
    return readers * items > MOST_EXACT_PAIRS if chosen == "auto" else chosen == "approximate"


def with_indexes(dataset: Dataset, ranker: Ranker, settings: Settings, progress: Progress) -> Ranker:
    """A model without vectors has nothing to index."""
    if "vector" not in ranker.items.columns or not is_approximate(dataset.reader_limit, dataset.item_count, settings):
        return ranker
    if not is_approximate(dataset.readers.count(), dataset.items.where("shown").count(), settings):
        return ranker
    if (trial := _trial(dataset, ranker, settings)) is None:
        return ranker

    def indexed(items: DataFrame, blocks: int) -> DataFrame:
        with progress.stage("index"):
            step = partial(index_block, trial(blocks))
            made = dataset.cluster.keep(gather(items, F.col("item") % blocks, blocks, step))
            measuring = partial(measure_recall, settings.recommend.top_n)
            for recall in map(read_message, collect_blocks(exchange(measuring, 1, only(made, "trial")))):
                progress.figures["retrieval_recall"] = recall
                advice = ' Consider recommend.retrieval = "exact".' if recall < PROMISED_RECALL else ""
                log.info("Retrieval is approximate, and finds %.3f of a sample's exact lists.%s", recall, advice)
        return only(made, "items", "index")

    return replace(ranker, as_blocks=indexed, values_per_block=VALUES_PER_INDEX)


def _trial(dataset: Dataset, ranker: Ranker, settings: Settings) -> Callable[[int], Trial] | None:
    """From the number of blocks. None where too few users have a vector."""
    drawn = (
        ranker.users.where("scored").select("user", "vector").orderBy(lot(settings.seed, "user", salt="trial"), "user")
    )
    users = dataset.cluster.keep(drawn.limit(TRIED_USERS))
    consumed = dataset.pairs.join(dataset.cluster.lookup(users, TRIED_USERS), "user", "left_semi")
    short = consumed.groupBy("user").agg(
        F.slice(F.sort_array(F.collect_list("item")), 1, MOST_TRIED_HISTORY).alias("items")
    )
    history = short.select("user", F.explode("items").alias("item"))
    found = {
        block.kind: block.arrays
        for block in collect_blocks(pack(users, F.lit(0), 1, "users").union(pack(history, F.lit(0), 1, "history")))
    }
    if len(found) < 2 or len(found["users"]["user"]) < 2:
        return None
    tried = select_rows(found["users"], np.argsort(found["users"]["user"]))
    rows = find(tried["user"], found["history"]["user"])
    return partial(Trial, tried["vector"], rows, found["history"]["item"], settings.recommend.top_n)
