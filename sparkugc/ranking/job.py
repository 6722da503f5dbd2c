"""Ranking as a Spark stage: blocks of users against a stream of item blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from sparkugc.cluster.exchange import TableStep, pack, route, table_schema, tabulate
from sparkugc.dataset.dataset import Dataset
from sparkugc.ranking.scan import REPEAT, Scorer, rank_users

# What bounds a task's memory: its users' lists and histories, and one block of items.
LIST_ROWS_PER_TASK = 6_400_000
USERS_PER_TASK = 65_536
PAIRS_PER_TASK = 20_000_000
VALUES_PER_BLOCK = 2**24
SCHEMA = table_schema(user="int", rank="int", item="int", score="float", is_fallback="bool")


@dataclass(frozen=True)
class Ranker:
    """A fitted model, as the ranking stage needs it."""

    scorer: Scorer
    # `user` or `item`, `scored`, and the scorer's own columns, without nulls, for every one.
    users: DataFrame
    items: DataFrame
    # How many numbers the scorer needs for the whole catalogue.
    values: int = 0
    # Further blocks for the scorer, given the number of item blocks. Item i is in block i % n.
    extra: Callable[[int], DataFrame] | None = None


def candidates(dataset: Dataset, popularity: DataFrame) -> DataFrame:
    """item, creator, consumers, fallback: the items that a list may hold, with their fallback score."""
    listed = dataset.items.where("listed").select("item", "creator")
    counted = listed.join(dataset.per_item(popularity.select("item", "consumers")), "item", "left").fillna(0)
    return counted.withColumn("fallback", F.col("consumers").cast("float"))


def recommendations(dataset: Dataset, ranker: Ranker, source: str, top_n: int) -> DataFrame:
    history = dataset.pairs.select("user", "item", "events")
    lists = scan(dataset, ranker, history, partial(rank_users, ranker.scorer, top_n), SCHEMA, top_n)
    table = _with_item_ids(dataset, lists).join(
        dataset.per_user(dataset.users.select("user", "user_id")), "user", "inner"
    )
    if max(dataset.user_count, dataset.item_count) > dataset.cluster.broadcast_rows:
        # Joins by shuffle lose the order that lets a reader skip to one user.
        parts, user_part = _user_ranges(dataset, top_n)
        table = route(table.withColumn("to", user_part), parts).sortWithinPartitions("user", "rank")
    source_column = F.when(F.col("is_fallback"), "fallback").otherwise(source).alias("source")
    return table.select("user_id", "rank", "item_id", "creator_id", "score", source_column)


def fallback(dataset: Dataset, candidates: DataFrame, top_n: int) -> DataFrame:
    best = candidates.orderBy(F.desc("fallback"), "item").limit(top_n)
    # A sort with a limit ends in one partition, where the increasing id counts from 0.
    ranked = best.select(
        (F.monotonically_increasing_id() + 1).cast("int").alias("rank"), "item", F.col("fallback").alias("score")
    )
    return (
        _with_item_ids(dataset, ranked)
        .select("rank", "item_id", "creator_id", "score")
        .repartition(1)
        .sortWithinPartitions("rank")
    )


def scan(
    dataset: Dataset,
    ranker: Ranker,
    history: DataFrame,
    step: TableStep,
    schema: StructType,
    top_n: int,
    twice: bool = False,
) -> DataFrame:
    """Run a step on each range of users, with their histories and the stream of item blocks."""
    parts, user_part = _user_ranges(dataset, top_n)
    blocks = max(dataset.useful_tasks, ceil((ranker.values + 8 * dataset.item_count) / VALUES_PER_BLOCK))
    streamed = pack(ranker.items, F.col("item") % blocks, blocks, "items")
    if ranker.extra:
        streamed = streamed.union(ranker.extra(blocks))
    if twice:
        streamed = streamed.withColumn("sender", F.explode(F.array("sender", F.col("sender") + REPEAT)))
    own = pack(ranker.users, user_part, parts, "users"), pack(history, user_part, parts, "history")
    return tabulate(step, schema, parts, *own, streamed=streamed)


def _user_ranges(dataset: Dataset, top_n: int) -> tuple[int, Column]:
    """How many tasks rank, and each user's. Ranges, not strides: each file then holds its own range of ids."""
    users_per_task = min(USERS_PER_TASK, LIST_ROWS_PER_TASK // top_n)
    needed = max(dataset.user_count / users_per_task, dataset.pair_count / PAIRS_PER_TASK)
    parts = dataset.useful_tasks * ceil(needed / dataset.useful_tasks)
    return parts, F.floor(F.col("user") / ceil(dataset.user_count / parts)).cast("int")


def _with_item_ids(dataset: Dataset, frame: DataFrame) -> DataFrame:
    return frame.join(dataset.per_item(dataset.items.select("item", "item_id", "creator_id")), "item", "inner")
