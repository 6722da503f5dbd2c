"""Creators to follow: a ranking in which each creator stands for all their items that may be shown."""

from collections.abc import Iterable, Iterator

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.data.dataset import Dataset
from sparkugc.engine.blocks import NO_CREATOR, Arrays, Block, select_rows
from sparkugc.engine.exchange import pack, table_schema, tabulate
from sparkugc.engine.sparse import pair_order
from sparkugc.retrieval.job import Ranker, item_blocks, ranked_lists, with_reader_ids
from sparkugc.retrieval.scan import Order

SCHEMA = table_schema(item="int", fallback="float", scored="bool", bias="float", vector="vector")


def recommended_creators(dataset: Dataset, factors: Ranker, length: int) -> DataFrame:
    """`factors` ranks items with vectors. A user's own name and creators whose work they know are left out."""
    items = factors.items.where(F.col("shown") & (F.col("creator") != NO_CREATOR))
    parts = max(dataset.useful_tasks, item_blocks(dataset, factors.values))
    creators = tabulate(summarise_creators, SCHEMA, parts, pack(items, F.col("creator") % parts, parts, "items"))
    creators = creators.withColumns({"creator": F.col("item"), "shown": F.lit(True)})
    known = dataset.pairs.select("user", "creator", "events")
    if dataset.hidden is not None:
        hidden = dataset.hidden.join(dataset.per_item(dataset.items), "item", "inner")
        known = known.union(hidden.select("user", "creator", F.lit(0)))
    history = known.groupBy("user", "creator").agg(F.sum("events")).toDF("user", "item", "events")
    # Someone who knows only items without a creator still has a taste: their own name is a history of one.
    history = history.withColumn("item", F.when(F.col("item") == NO_CREATOR, F.col("user")).otherwise(F.col("item")))
    ranker = Ranker(factors.scorer, factors.sources, factors.users, creators, factors.values)
    lists = ranked_lists(dataset, ranker, history, Order(length))
    names = dataset.per_user(dataset.users.select("user", "user_id").toDF("item", "creator_id"))
    table = with_reader_ids(dataset, lists.join(names, "item", "inner"), length)
    return table.select("user_id", "rank", "creator_id", "score")


def summarise_creators(part: int, inbox: Iterable[Block]) -> Iterator[Arrays]:
    """ln Σ_i exp(b_i + c·k_i) over a creator's items is, to first order in c, ln Σ exp(b_i) plus c times the
    mean of the k_i weighted by exp(b_i)."""
    for block in inbox:
        items = select_rows(block.arrays, pair_order(block["creator"], block["item"]))
        creators, firsts = np.unique(items["creator"], return_index=True)
        appeal = np.exp(items["bias"].astype(np.float64)) * items["scored"]
        total = np.add.reduceat(appeal, firsts)
        divisor = np.where(total > 0, total, 1)
        yield {
            "item": creators,
            "fallback": np.add.reduceat(items["fallback"], firsts),
            "scored": total > 0,
            "bias": np.log(divisor).astype(np.float32),
            "vector": (np.add.reduceat(items["vector"] * appeal[:, None], firsts) / divisor[:, None]).astype(
                np.float32
            ),
        }
