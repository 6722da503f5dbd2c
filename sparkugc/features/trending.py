"""A count of each item's consumers that forgets, at the rate that the log itself suggests."""

from dataclasses import dataclass
from functools import partial
from math import ceil

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.data.dataset import Dataset
from sparkugc.engine.blocks import read_message
from sparkugc.engine.exchange import collect_blocks, exchange, gather, only, table_schema, tabulate
from sparkugc.features.decay import choose_half_life, count_decayed, scores_under

ROWS_PER_TASK = 5_000_000
SCHEMA = table_schema(item="int", trend="float")


@dataclass(frozen=True)
class Trending:
    half_life: float  # in days
    scores: DataFrame  # item, trend: for every listed item


def trending(dataset: Dataset) -> Trending:
    """An item's creation counts like a consumer, so that one without events has a place."""
    consumed = dataset.pairs.select("item", "age", (F.col("weight") / dataset.mean_weight).alias("weight"))
    created = dataset.items.where("listed").select("item", "age", F.lit(1.0), F.lit(False))
    rows = consumed.withColumn("is_pair", F.lit(True)).union(created)
    parts = max(dataset.useful_tasks, ceil((dataset.pair_count + 4 * dataset.item_count) / ROWS_PER_TASK))
    counted = dataset.cluster.keep(
        gather(rows, F.col("item") % parts, parts, partial(count_decayed, dataset.idle_days))
    )
    half_life = read_message(collect_blocks(exchange(choose_half_life, 1, only(counted, "leaders")))[0])
    return Trending(half_life, tabulate(partial(scores_under, half_life), SCHEMA, parts, only(counted, "scores")))
