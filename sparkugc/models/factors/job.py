"""Training as Spark stages."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from math import ceil, log2
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkugc.config.schema import MAX_PARTITIONS, Settings
from sparkugc.data.dataset import Dataset
from sparkugc.engine.blocks import NO_ITEM, NO_USER, Arrays, Block, message, of_kind, read_message
from sparkugc.engine.devices import has_gpu
from sparkugc.engine.exchange import (
    OnSpark,
    collect_blocks,
    every_part,
    exchange,
    gather,
    only,
    pack,
    rows_of,
    table_schema,
    tabulate,
)
from sparkugc.engine.memory_exchange import InMemory
from sparkugc.errors import InputError, TrainingError
from sparkugc.models.factors.equations import FactorModel, factor_model_of
from sparkugc.models.factors.export import Role, export_factors, request_export
from sparkugc.models.factors.plan import STATE_TABLES, Plan
from sparkugc.models.factors.rounds import Course, Training
from sparkugc.models.factors.shard import build_shard

SMALLEST_PARTITION, LARGEST_PARTITION = 1_600_000, 10_000_000
SCHEMA = table_schema(role="int", index="int", vector="vector", bias="float")
STATE_SCHEMA = table_schema(index="int", state="vector")


def default_partitions(pairs: int) -> int:
    """From the data alone, so that a larger cluster gives the same model.

    Each further partition adds traffic and slows convergence a little, so their number grows
    with the root of the data until memory needs more.
    """
    by_root = 2 ** round(log2(max(pairs / SMALLEST_PARTITION, 1)) / 2)
    return min(max(by_root, ceil(pairs / LARGEST_PARTITION)), MAX_PARTITIONS)


def check_device(spark: SparkSession, settings: Settings) -> None:
    """Only a task can tell, since the driver seldom has the executors' hardware."""
    if settings.train.device == "cuda" and factor_model_of(settings.model.name):
        (answer,) = collect_blocks(exchange(_look_for_gpu, 1, pack(spark.range(1), F.lit(0), 1, "one")))
        if not read_message(answer):
            raise InputError('train.device is "cuda", but a task found no GPU. Use "auto" or "cpu".')


def make_plan(dataset: Dataset, model: FactorModel, settings: Settings) -> Plan:
    given: dict[str, Any] = {
        "partitions": default_partitions(dataset.pair_count),
        **({"negatives": 1} if settings.train.loss == "bpr" else {}),
        **({"learning_rate": 0.01} if settings.train.optimizer == "adam" else {}),
        # Drawing users applies the bridge once for each pair, not once for each user.
        **({"bridge": 0.01} if settings.train.sampling == "users" else {}),
        **settings.train.model_dump(exclude_none=True, exclude={"own_items", "warm_start", "window_days"}),
    }
    return Plan(model, dataset.user_count, dataset.item_count, dataset.pair_count, seed=settings.seed, **given)


def train(
    dataset: Dataset, plan: Plan, sim: DataFrame | None, start: Mapping[str, DataFrame]
) -> tuple[DataFrame, dict[str, DataFrame], Course]:
    """The fitted factors as rows of role, index, vector and bias; and the state that a later `start` takes.

    `sim` has user and sim.
    """
    cluster, parts = dataset.cluster, plan.partitions
    weight = (F.col("weight") / dataset.mean_weight).cast("float").alias("weight")
    pairs = dataset.pairs.select("user", "item", "creator", weight, "held_out", (F.col("user") % parts).alias("to"))
    common = dataset.items.where(F.col("item") % plan.common_stride == 0)
    pairs = pairs.union(
        common.select(F.lit(NO_USER), "item", "creator", F.lit(0).cast("float"), F.lit(False), every_part(parts))
    )
    members = dataset.items.select("item", "creator").union(dataset.users.select(F.lit(NO_ITEM), "user"))
    member = F.when(F.col("item") == NO_ITEM, F.col("creator")).otherwise(F.col("item"))
    prepared = gather(pairs, F.col("to"), parts, partial(build_shard, plan)).union(
        gather(members, member % parts, parts, partial(request_export, plan))
    )
    if sim is not None:
        prepared = prepared.union(pack(sim, F.col("user") % parts, parts, "similarity"))
    for name, rows in start.items():
        prepared = prepared.union(pack(rows.toDF("index", "state"), F.col("index") % parts, parts, name))

    if parts == 1:
        # Nothing has to move between rounds, so they all run in one task.
        fitted = cluster.keep(exchange(partial(_fit_alone, plan), 1, prepared))
        course = _course(collect_blocks(only(fitted, "course"))[0])
        factors = cluster.keep(rows_of(only(fitted, *Role.__members__), SCHEMA, parts))
    else:
        prepared = cluster.keep(prepared)
        training = Training(plan, OnSpark(cluster, parts), prepared)
        fitted, course = training.fit(), training.course
        factors = tabulate(partial(_export, plan), SCHEMA, parts, only(fitted, "rows"), only(prepared, "layout"))
        factors = cluster.keep(factors)
        cluster.release(prepared)
    state = {
        name: rows_of(only(fitted, name), STATE_SCHEMA, parts).toDF(index, "state")
        for index, (name, sides) in zip(("user", "item", "row"), STATE_TABLES.items(), strict=True)
        if any(map(plan.model.has, sides))
    }
    return factors, state, course


def _look_for_gpu(part: int, inbox: Iterable[Block]) -> Iterator[Block]:
    yield message("gpu", has_gpu(), to=0)


def _fit_alone(plan: Plan, part: int, inbox: Iterable[Block]) -> Iterator[Block]:
    prepared = list(inbox)
    training = Training(plan, InMemory(), prepared)
    try:
        fitted = training.fit()
        yield from InMemory().only(fitted, *STATE_TABLES)
        yield from export_factors(plan, part, [*of_kind(fitted, "rows"), *of_kind(prepared, "layout")])
        outcome = asdict(training.course)
    except TrainingError as error:
        # Raised here, Spark would retry the task and bury the message in a stack trace.
        outcome = {"error": str(error)}
    yield message("course", outcome, to=0)


def _course(block: Block) -> Course:
    outcome = read_message(block)
    if "error" in outcome:
        raise TrainingError(outcome["error"])
    return Course(**outcome)


def _export(plan: Plan, part: int, inbox: Iterable[Block]) -> Iterator[Arrays]:
    return (block.arrays for block in export_factors(plan, part, inbox))
