"""Training as Spark stages."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from math import ceil, log2
from typing import Any

import numpy as np
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkugc.cluster.exchange import (
    Cluster,
    collect_blocks,
    every_part,
    exchange,
    gather,
    only,
    pack,
    table_schema,
    tabulate,
)
from sparkugc.config.schema import MAX_PARTITIONS, Settings
from sparkugc.dataset.dataset import Dataset
from sparkugc.errors import InputError, TrainingError
from sparkugc.models.factors import FACTOR_MODELS, FactorModel
from sparkugc.numeric.blocks import Arrays, Block, Step, of_kind
from sparkugc.training.export import NO_ITEM, export_factors, request_export
from sparkugc.training.plan import Plan
from sparkugc.training.rounds import Course, Deferred, InMemory, Training
from sparkugc.training.shard import NO_USER, build_shard

SMALLEST_PARTITION, LARGEST_PARTITION = 500_000, 10_000_000
SCHEMA = table_schema(role="int", index="int", vector="vector", bias="float")


def default_partitions(pairs: int) -> int:
    """From the data alone, so that a larger cluster gives the same model.

    Each further partition adds traffic and slows convergence a little, so their number grows
    with the root of the data until memory needs more.
    """
    by_root = 2 ** round(log2(max(pairs / SMALLEST_PARTITION, 1)) / 2)
    return min(max(by_root, ceil(pairs / LARGEST_PARTITION)), MAX_PARTITIONS)


def check_device(spark: SparkSession, settings: Settings) -> None:
    """Only a task can tell, since the driver seldom has the executors' hardware."""
    if settings.train.device == "cuda" and settings.model.name in FACTOR_MODELS:
        (answer,) = collect_blocks(
            exchange(Deferred("rows.look_for_gpu", ()), 1, pack(spark.range(1), F.lit(0), 1, "one"))
        )
        if not answer["found"]:
            raise InputError('train.device is "cuda", but a task found no GPU. Use "auto" or "cpu".')


def make_plan(dataset: Dataset, model: FactorModel, settings: Settings) -> Plan:
    given: dict[str, Any] = {
        "partitions": default_partitions(dataset.pair_count),
        **({"negatives": 1} if settings.train.loss == "bpr" else {}),
        **({"learning_rate": 0.01} if settings.train.optimizer == "adam" else {}),
        # Drawing users applies the bridge once for each pair, not once for each user.
        **({"bridge": 0.01} if settings.train.sampling == "users" else {}),
        **settings.train.model_dump(exclude_none=True, exclude={"own_items"}),
    }
    return Plan(model, dataset.user_count, dataset.item_count, dataset.pair_count, seed=settings.seed, **given)


def train(dataset: Dataset, plan: Plan, sim: DataFrame | None) -> tuple[DataFrame, Course]:
    """The fitted factors as rows of role, index, vector and bias. `sim` has user and sim."""
    cluster, parts = dataset.cluster, plan.partitions
    pairs = dataset.pairs.select("user", "item", "creator", "held_out", (F.col("user") % parts).alias("to"))
    common = dataset.items.where(F.col("item") % plan.common_stride == 0)
    pairs = pairs.union(common.select(F.lit(NO_USER), "item", "creator", F.lit(False), every_part(parts)))
    members = dataset.items.select("item", "creator").union(dataset.users.select(F.lit(NO_ITEM), "user"))
    member = F.when(F.col("item") == NO_ITEM, F.col("creator")).otherwise(F.col("item"))
    prepared = gather(pairs, F.col("to"), parts, partial(build_shard, plan)).union(
        gather(members, member % parts, parts, partial(request_export, plan))
    )
    if sim is not None:
        prepared = prepared.union(pack(sim, F.col("user") % parts, parts, "similarity"))

    if parts == 1:
        # Nothing has to move between rounds, so they all run in one task.
        prepared = fitted = cluster.keep(exchange(partial(_fit_alone, plan), 1, prepared))
        course = _course(collect_blocks(only(fitted, "course"))[0])
    else:
        prepared = cluster.keep(prepared)
        training = Training(plan, OnSpark(cluster, parts), prepared)
        fitted, course = training.fit(), training.course
    factors = tabulate(partial(_export, plan), SCHEMA, parts, only(fitted, "rows"), only(prepared, "layout"))
    factors = cluster.keep(factors)
    cluster.release(*{id(frame): frame for frame in (prepared, fitted)}.values())
    return factors, course


@dataclass(frozen=True)
class OnSpark:
    """Each step is a stage, and a shuffle carries its blocks to the next."""

    cluster: Cluster
    parts: int

    def run(self, step: Step, *inputs: DataFrame) -> DataFrame:
        return exchange(step, self.parts, *inputs)

    def keep(self, blocks: DataFrame) -> DataFrame:
        return self.cluster.keep(blocks)

    def release(self, blocks: DataFrame) -> None:
        self.cluster.release(blocks)

    def only(self, blocks: DataFrame, *kinds: str) -> DataFrame:
        return only(blocks, *kinds)

    def collect(self, blocks: DataFrame) -> list[Block]:
        return collect_blocks(blocks)


def _fit_alone(plan: Plan, part: int, inbox: Iterable[Block]) -> Iterator[Block]:
    prepared = list(inbox)
    training = Training(plan, InMemory(), prepared)
    try:
        yield from of_kind(training.fit(), "rows") + of_kind(prepared, "layout")
        outcome = asdict(training.course)
    except TrainingError as error:
        # Raised here, Spark would retry the task and bury the message in a stack trace.
        outcome = {"error": str(error)}
    yield Block(part, "course", part, {"json": np.frombuffer(json.dumps(outcome).encode(), np.uint8)})


def _course(block: Block) -> Course:
    outcome = json.loads(block["json"].tobytes())
    if "error" in outcome:
        raise TrainingError(outcome["error"])
    return Course(**outcome)


def _export(plan: Plan, part: int, inbox: Iterable[Block]) -> Iterator[Arrays]:
    return (block.arrays for block in export_factors(plan, part, inbox))
