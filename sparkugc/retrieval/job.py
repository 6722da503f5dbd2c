"""Ranking as a Spark stage: blocks of users against a stream of item blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from sparkugc.data.dataset import Dataset
from sparkugc.engine.blocks import NO_ITEM
from sparkugc.engine.exchange import TableStep, pack, route, table_schema, tabulate
from sparkugc.retrieval.layout import Layout
from sparkugc.retrieval.scan import Order, Scorer, rank_users

# What bounds a task's memory: its users' lists and histories, and one block of items.
LIST_ROWS_PER_TASK = 6_400_000
USERS_PER_TASK = 65_536
PAIRS_PER_TASK = 20_000_000
VALUES_PER_BLOCK = 2**24


@dataclass(frozen=True)
class Extra:
    """Further blocks for a scorer: for the users of each task, and for each block of items."""

    own: Sequence[DataFrame] = ()
    streamed: Sequence[DataFrame] = ()

    def __add__(self, other: "Extra") -> "Extra":
        return Extra([*self.own, *other.own], [*self.streamed, *other.streamed])


@dataclass(frozen=True)
class Ranker:
    """A fitted model, as the ranking stage needs it."""

    scorer: Scorer
    sources: Sequence[str]
    # For every reader, `user`; for every item, the columns of `Features.catalogue`. Both also have
    # `scored` and the scorer's own columns, without nulls.
    users: DataFrame
    items: DataFrame
    # How many numbers the scorer needs for the whole catalogue, and how many items it holds for each user.
    values: int = 0
    candidates: int = 0
    history_columns: Sequence[str] = ()
    extra: Callable[[Layout], Extra] = lambda layout: Extra()
    blocks_divisible_by: int = 1
    # Under approximate retrieval: the size of a block, and what makes this many of them from the items.
    values_per_block: int | None = None
    as_blocks: Callable[[DataFrame, int], DataFrame] = lambda items, count: pack(
        items, F.col("item") % count, count, "items"
    )


def recommendations(dataset: Dataset, ranker: Ranker, order: Order) -> DataFrame:
    lists = ranked_lists(dataset, ranker, history_of(dataset, ranker, order.explain), order)
    source = F.array(*map(F.lit, ["fallback", *ranker.sources]))[F.col("source")].alias("source")
    table = with_item_ids(dataset, lists)
    if order.explain:
        cited = dataset.items.select("item", "item_id").toDF("because_item", "because_item_id")
        table = table.join(dataset.per_item(cited), "because_item", "left")
    else:
        table = without_reasons(table)
    table = with_reader_ids(dataset, table, order.top_n)
    return table.select("user_id", "rank", "item_id", "creator_id", "score", source, "because_item_id")


def without_reasons(lists: DataFrame) -> DataFrame:
    """The column stays, since a table whose dates differ in their columns cannot be read whole by every engine."""
    return lists.withColumn("because_item_id", F.lit(None).cast(lists.schema["item_id"].dataType))


def ranked_lists(dataset: Dataset, ranker: Ranker, history: DataFrame, order: Order) -> DataFrame:
    reason = {"because_item": "int"} if order.explain else {}
    schema = table_schema(user="int", rank="int", item="int", score="float", source="int", **reason)
    return scan(dataset, ranker, history, partial(rank_users, ranker.scorer, order), schema, order)


def history_of(dataset: Dataset, ranker: Ranker, explain: bool = False) -> DataFrame:
    """What each user has consumed. With `explain`, `citable` marks the items that may be named as a reason."""
    history = dataset.pairs.select("user", "item", "events", *ranker.history_columns)
    if dataset.hidden is not None:
        history = history.unionByName(dataset.hidden, allowMissingColumns=True).fillna(0)
    if not explain:
        return history
    items = dataset.per_item(dataset.items.select("item", "allowed", F.col("creator").alias("made_by")))
    citable = F.col("allowed") & (F.col("events") > 0)
    marked = history.join(items, "item", "inner")
    if dataset.blocked_creators is not None:
        blocked = dataset.blocked_creators.toDF("user", "made_by").withColumn("blocked", F.lit(True))
        marked, citable = marked.join(blocked, ["user", "made_by"], "left"), citable & F.col("blocked").isNull()
    return marked.select(*history.columns, citable.alias("citable"))


def scan(
    dataset: Dataset, ranker: Ranker, history: DataFrame, step: TableStep, schema: StructType, order: Order
) -> DataFrame:
    """Run a step on each range of users, with their histories and the stream of item blocks."""
    layout = layout_for(dataset, order.top_n, ranker)
    own, streamed = scan_inputs(dataset, ranker, history, layout, order.explain)
    return tabulate(step, schema, layout.parts, *own, streamed=streamed)


def scan_inputs(
    dataset: Dataset, ranker: Ranker, history: DataFrame, layout: Layout, with_unshown: bool = False
) -> tuple[list[DataFrame], list[DataFrame]]:
    """The blocks for each task's users, and those that stream past all tasks."""
    # One row in each part gives a history its columns even where nobody has one.
    blank = dataset.cluster.spark.range(0, layout.parts * layout.users_per_part, layout.users_per_part, 1).select(
        *(
            {"user": F.col("id"), "item": F.lit(NO_ITEM)}.get(field.name, F.lit(0)).cast(field.dataType)
            for field in history.schema
        )
    )
    tables = {"users": ranker.users, "history": history.union(blank), "blocked": dataset.blocked_creators}
    own = [for_users(table, layout, kind) for kind, table in tables.items() if table is not None]
    items = ranker.items if with_unshown else ranker.items.where("shown")
    streamed = ranker.as_blocks(items, layout.blocks)
    extra = ranker.extra(layout)
    return [*own, *extra.own], [streamed, *extra.streamed]


def for_users(table: DataFrame, layout: Layout, kind: str) -> DataFrame:
    return pack(table, _part(layout), layout.parts, kind)


def layout_for(dataset: Dataset, top_n: int, ranker: Ranker | None = None) -> Layout:
    # A candidate takes a quarter of the room of a finished row.
    candidates, values, unit = (
        (ranker.candidates // 4, ranker.values, ranker.blocks_divisible_by) if ranker else (0, 0, 1)
    )
    users_per_task = min(USERS_PER_TASK, LIST_ROWS_PER_TASK // (top_n + candidates))
    needed = max(dataset.reader_limit / users_per_task, dataset.pair_count / PAIRS_PER_TASK)
    parts = dataset.useful_tasks * ceil(needed / dataset.useful_tasks)
    blocks = max(dataset.useful_tasks, item_blocks(dataset, values))
    if ranker and ranker.values_per_block:
        # What an index finds depends on its block, and so that must not depend on the cluster.
        blocks = item_blocks(dataset, values, ranker.values_per_block)
    return Layout(parts, ceil(dataset.reader_limit / parts), unit * ceil(blocks / unit))


def item_blocks(dataset: Dataset, values: int, per_block: int = VALUES_PER_BLOCK) -> int:
    return ceil((values + 8 * dataset.item_count) / per_block)


def with_reader_ids(dataset: Dataset, lists: DataFrame, top_n: int) -> DataFrame:
    """Add `user_id`, and keep the order that lets a reader of the files skip to one user."""
    table = lists.join(dataset.per_user(dataset.readers.select("user", "user_id")), "user", "inner")
    if max(dataset.user_count, dataset.item_count) <= dataset.cluster.broadcast_rows:
        return table
    layout = layout_for(dataset, top_n)
    return route(table.withColumn("to", _part(layout)), layout.parts).sortWithinPartitions("user", "rank")


def with_item_ids(dataset: Dataset, frame: DataFrame) -> DataFrame:
    return frame.join(dataset.per_item(dataset.items.select("item", "item_id", "creator_id")), "item", "inner")


def _part(layout: Layout) -> Column:
    return F.floor(F.col("user") / layout.users_per_part).cast("int")
