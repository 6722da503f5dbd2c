"""The lists that belong to no user: the fallback, and each item's neighbours."""

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from sparkugc.config.schema import Recommend
from sparkugc.data.dataset import Dataset
from sparkugc.engine.blocks import NO_CREATOR
from sparkugc.features.cooccurrence import Cooccurrence
from sparkugc.retrieval.job import with_item_ids


def fallback(dataset: Dataset, catalogue: DataFrame, chosen: Recommend) -> DataFrame:
    order = [F.desc("score"), F.col("item")]
    shown = catalogue.where("shown").select("item", "creator", F.col("fallback").alias("score"))
    best = _capped(shown, [], order, chosen.max_per_creator).orderBy(*order).limit(chosen.top_n)
    # A sort with a limit ends in one partition, where the increasing id counts from 0.
    ranked = best.select((F.monotonically_increasing_id() + 1).cast("int").alias("rank"), "item", "score")
    return (
        with_item_ids(dataset, ranked)
        .select("rank", "item_id", "creator_id", "score")
        .repartition(1)
        .sortWithinPartitions("rank")
    )


def similar_items(dataset: Dataset, found: Cooccurrence, length: int, chosen: Recommend) -> DataFrame:
    """By the cosine of two items' consumers. A pair with fewer users behind it could show one person's history."""
    items = dataset.items.join(found.totals.select("item", "panel_consumers"), "item", "inner")
    # max_age_days does not apply: an old item's neighbours are of its own time, so it would be left with none.
    items = items.where("allowed")
    anchors = items.select("item", F.col("panel_consumers").alias("own"))
    others = items.select(F.col("item").alias("given_item"), "creator", "panel_consumers")
    pairs = (
        found.counts.where(F.col("users") >= chosen.similar_min_users)
        .join(dataset.per_item(anchors), "item", "inner")
        .join(dataset.per_item(others), "given_item", "inner")
        .withColumn("score", (F.col("users") / F.sqrt(F.col("own") * F.col("panel_consumers"))).cast("float"))
    )
    order = [F.desc("score"), F.col("given_item")]
    rank = F.row_number().over(Window.partitionBy("item").orderBy(*order)).alias("rank")
    ranked = _capped(pairs, ["item"], order, chosen.max_per_creator).select(
        "item", rank, F.col("given_item").alias("similar_item"), "score"
    )
    return dataset.with_ids(ranked.where(F.col("rank") <= length)).orderBy("item_id", "rank")


def _capped(rows: DataFrame, list_key: list[str], order: list[Column], cap: int | None) -> DataFrame:
    if cap is None:
        return rows
    place = F.row_number().over(Window.partitionBy(*list_key, "creator").orderBy(*order))
    attributed = rows.where(F.col("creator") != NO_CREATOR).withColumn("place", place).where(F.col("place") <= cap)
    return attributed.drop("place").union(rows.where(F.col("creator") == NO_CREATOR))
