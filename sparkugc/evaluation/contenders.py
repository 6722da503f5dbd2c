"""The models to compare, and fitting and judging each of them on a split."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.loading import variant_settings, with_changes
from sparkugc.config.schema import USUAL_CONTENDERS, Settings
from sparkugc.engine.exchange import Cluster, table_schema
from sparkugc.errors import InputError
from sparkugc.evaluation.judging import judge_users
from sparkugc.evaluation.protocols import Protocol, Split
from sparkugc.models.factors.equations import factor_model_of
from sparkugc.models.factors.job import default_partitions
from sparkugc.models.factors.rounds import Course
from sparkugc.models.registry import recommender_for
from sparkugc.retrieval.job import history_of, scan
from sparkugc.retrieval.scan import Order

SCHEMA = table_schema(user="int", item="int", rank="int", auc="double")


@dataclass(frozen=True)
class Contender:
    name: str
    settings: Settings

    @property
    def dimensions(self) -> int | None:
        return self.settings.model.dimensions if factor_model_of(self.settings.model.name) else None

    @property
    def label(self) -> str:
        return label(self.name, self.dimensions)

    def changed(self, changes: Mapping[str, Any]) -> Contender:
        return Contender(self.name, with_changes(self.settings, changes))


def label(name: str, dimensions: int | None) -> str:
    return name if pd.isna(dimensions) else f"{name}, K = {dimensions}"


def contender_for(protocol: Protocol, name: str) -> Contender:
    settings = variant_settings(protocol.settings, name)
    if settings.model.name == "trending" and protocol.name != "next_day":
        raise InputError(f'{name} can only be judged on a log with times, under evaluate.protocol = "next_day".')
    return Contender(name, settings)


def contenders(protocol: Protocol) -> list[Contender]:
    """Each model of `evaluate.models`, and each factor model at each of `evaluate.dimensions`."""
    found, settings = [], protocol.settings
    allowed = [name for name in USUAL_CONTENDERS if name != "trending" or protocol.name == "next_day"]
    for name in settings.evaluate.models or allowed:
        contender = contender_for(protocol, name)
        sizes = settings.evaluate.dimensions if contender.dimensions else None
        found += [contender.changed({"model.dimensions": size}) for size in sizes] if sizes else [contender]
    return found


def prepare(split: Split, entrants: list[Contender]) -> None:
    """Compute what several of them need once, before they run side by side."""
    _ = split.features.catalogue
    for contender in entrants:
        recommender = recommender_for(contender.settings.model.name)
        for feature in recommender.features_used(contender.settings):
            split.features.table(feature, recommender.counting(contender.settings, split.features.dataset.item_count))


def side_by_side(split: Split, settings: Settings) -> int:
    """How many fits keep the cluster busy. One more covers the moments that each spends on the driver."""
    dataset = split.features.dataset
    return 1 + ceil(dataset.cluster.slots / (settings.train.partitions or default_partitions(dataset.pair_count)))


def judge(split: Split, contender: Contender, top_n: int, keeper: Cluster) -> tuple[DataFrame, Course]:
    """Fit on the training part. The rows, which `keeper` holds, are those of `judge_users`."""
    recommender = recommender_for(contender.settings.model.name)
    with split.features.scoped() as features:
        fitted = recommender.fit(features, contender.settings)
        ranker, dataset = recommender.ranker(fitted, features, contender.settings), features.dataset
        tested = replace(ranker, users=ranker.users.join(split.truth, "user", "left_semi"))
        history = history_of(dataset, ranker).withColumn("is_test", F.lit(False))
        history = history.unionByName(split.truth.withColumn("is_test", F.lit(True)), True).fillna(0)
        order = Order(top_n, contender.settings.recommend.max_per_creator or 0)
        step = partial(judge_users, ranker.scorer, order)
        return keeper.keep(scan(dataset, tested, history, step, SCHEMA, order)), fitted.course
