"""Lists that an earlier run made, under today's rules. Spark brings each row its facts, and `is_eligible` decides."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkugc.engine.blocks import NOBODY, Array
from sparkugc.engine.ids import factorize
from sparkugc.engine.sparse import Ragged, places_in_rows
from sparkugc.engine.tasks import Batches, as_task
from sparkugc.engine.workers import ROWS_PER_BATCH
from sparkugc.output.layout import LIST_TABLES
from sparkugc.output.ranks import with_closed_ranks
from sparkugc.pipeline.bans import Bans
from sparkugc.retrieval.eligibility import NO_OWNER, Eligibility, are_eligible, as_memberships

ROWS_PER_TASK = 2_000_000


def eligible_rows(lists: DataFrame, table: str, bans: Bans, known: DataFrame | None = None) -> DataFrame:
    """Ranks close up, and a reason that may no longer be named becomes null. `known` has further blocked creators."""
    keys, rules = LIST_TABLES[table], bans.rules
    if table == "recommendations" and "because_item_id" not in lists.columns:
        # Those of release 0.4.0 and before may lack it, and not every engine reads dates that differ in their columns.
        blank = F.lit(None).cast(lists.schema["item_id"].dataType).alias("because_item_id")
        lists = lists.select(*(name for name in lists.columns if name != "run_id"), blank, "run_id")
    rows = _with_facts(bans.without_excluded_users(lists), table, bans)
    if "user_id" in keys:
        blocks = (each for each in (rules.tables.get("blocked_creators"), known) if each is not None)
        for rule in (*blocks, *([rules.tables["memberships"]] if "memberships" in rules.tables else [])):
            rows = rows.unionByName(rule, allowMissingColumns=True)
    owner = [key for key in keys if key.endswith("_id")]
    tasks = (
        (lists.count() + sum(rules.counts(("blocked_creators", "memberships")).values())) // ROWS_PER_TASK + 1
        if owner
        else 1
    )
    rows = rows.repartitionByRange(tasks, *owner) if tasks > 1 else rows.repartition(1)
    return rows.mapInArrow(partial(as_task, partial(_decide, keys, lists.columns)), lists.schema.toNullable())


def _with_facts(lists: DataFrame, table: str, bans: Bans) -> DataFrame:
    """A row is eligible through any of its `options`, each of which is an array of audiences."""

    def with_item(frame: DataFrame, column: str, role: str) -> DataFrame:
        facts = bans.rules.frames.lookup(bans.items, bans.item_count).toDF(column, f"{role}_creator", role)
        return frame.join(facts, column, "left").withColumn(role, F.coalesce(role, if_unknown))

    if_unknown: Column = F.array(*[F.lit(NOBODY)] * (bans.listed is not None)).cast("array<long>")
    if table == "recommended_creators":
        sets = bans.items.groupBy("creator_id").agg(F.collect_set("audiences").alias("options"))
        has_public = F.exists("options", lambda each: F.size(each) == 0)
        sets = sets.withColumn("options", F.filter("options", lambda each: ~has_public | (F.size(each) == 0)))
        rows = lists.join(bans.rules.frames.lookup(sets, bans.item_count), "creator_id", "left")
        return rows.withColumn("options", F.coalesce("options", F.array(if_unknown)))
    rows = with_item(lists, "similar_item_id" if table == "similar_items" else "item_id", "required")
    rows = rows.withColumn("options", F.array("required")).drop("required")
    if table == "similar_items":
        return with_item(rows, "item_id", "anchor")
    return with_item(rows, "because_item_id", "reason") if table == "recommendations" else rows


def _decide(keys: list[str], columns: list[str], batches: Batches) -> Iterator[pa.RecordBatch]:
    """Rows without a rank are a user's blocked creators and memberships."""
    if not (given := list(batches)):
        return
    everything = pa.Table.from_batches(given)
    rows = everything.filter(pc.field("rank").is_valid())
    rows = rows.sort_by([(key, "ascending") for key in (*sorted(keys, key="user_id".__ne__), "rank")])
    # Each row's item is given the row's own number.
    row, creator, reason_creator = np.zeros(len(rows), np.int32), *np.full((2, len(rows)), -1, np.int32)
    rules, is_kept = Eligibility.without_owners(1), np.ones(len(rows), bool)
    if "anchor" in rows.schema.names:
        anchors, row = _as_matrix(rows["anchor"]), np.arange(len(rows), dtype=np.int32)
        rules, is_kept = Eligibility.without_owners(len(rows), as_memberships(anchors)), (anchors != NOBODY).all(axis=1)
    elif "user_id" in keys:
        rules, row, creator, reason_creator = _rules_of_users(rows, everything.filter(pc.field("rank").is_null()))

    options = rows["options"].combine_chunks()
    owner = pc.list_parent_indices(options).to_numpy()
    found = _are_eligible(rules, row[owner], creator[owner], pc.list_flatten(options))
    is_kept &= np.bincount(owner, found, len(rows)) > 0
    if "reason" in rows.schema.names:
        # A reason may be the user's own post.
        may_name = _are_eligible(
            rules._replace(users=np.full_like(rules.users, NO_OWNER)), row, reason_creator, rows["reason"]
        )
        reasons = pc.if_else(may_name, rows["because_item_id"], pa.scalar(None, rows.field("because_item_id").type))
        rows = rows.drop_columns("because_item_id").append_column("because_item_id", reasons)
    yield from with_closed_ranks(rows.select(columns).filter(is_kept), keys).to_batches(ROWS_PER_BATCH)


def _rules_of_users(rows: pa.Table, rules: pa.Table) -> tuple[Eligibility, Array, Array, Array]:
    """Also the numbers of each row's user, its creator and its reason's."""
    reasons = rows["reason_creator"] if "reason" in rows.schema.names else rows["creator_id"]
    named = rows["user_id"], rows["creator_id"], reasons, rules["user_id"], rules["creator_id"]
    ids, (user, creator, reason_creator, owner, unwelcome) = factorize(*(each.combine_chunks() for each in named))
    blocked = Ragged.sorted_from(owner[unwelcome >= 0], len(ids), {"creator": unwelcome[unwelcome >= 0]}, "creator")
    key = rules["audience"].fill_null(NOBODY).to_numpy() if "audience" in rules.schema.names else np.empty(0, np.int64)
    held = np.flatnonzero(key != NOBODY)
    memberships = Ragged.of_distinct(owner[held], len(ids), "audience", key[held])
    return (
        Eligibility.of(np.arange(len(ids), dtype=np.int32), None, blocked, memberships),
        user,
        creator,
        reason_creator,
    )


def _are_eligible(rules: Eligibility, rows: Array, creators: Array, audiences: pa.Array) -> Array:
    items = {"item": np.arange(len(rows), dtype=np.int32), "audiences": _as_matrix(audiences)}
    return are_eligible(rules.for_items(items), rows, items["item"], creators)


def _as_matrix(lists: pa.Array) -> Array:
    rows = np.repeat(np.arange(len(lists)), lengths := pc.list_value_length(lists).to_numpy())
    matrix = np.zeros((len(lists), lengths.max(initial=1)), np.int64)
    matrix[rows, places_in_rows(rows)] = pc.list_flatten(lists).to_numpy()
    return matrix
