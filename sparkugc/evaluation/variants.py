"""The models to compare, and fitting and scoring each of them on a split."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame

from sparkugc.config.loading import variant_settings, with_changes
from sparkugc.config.schema import USUAL_VARIANTS, Settings
from sparkugc.engine.frames import Frames
from sparkugc.engine.session import task_slots
from sparkugc.errors import InputError
from sparkugc.evaluation.protocols import Protocol, Split
from sparkugc.evaluation.scoring import score_users
from sparkugc.models.factors.equations import factor_model_of
from sparkugc.models.factors.trainer import default_partitions
from sparkugc.models.history import TrainingHistory
from sparkugc.models.registry import recommender_for
from sparkugc.retrieval.scan import ListOptions

COLUMNS = "user int, item int, rank int, auc double"
MOST_EXACT_SCORES, FEWEST_AUC_ITEMS = 2**28, 2**12


@dataclass(frozen=True)
class Variant:
    name: str
    settings: Settings

    @property
    def dimensions(self) -> int | None:
        return self.settings.model.dimensions if factor_model_of(self.settings.model.name) else None

    @property
    def label(self) -> str:
        return label(self.name, self.dimensions)

    def changed(self, changes: Mapping[str, Any]) -> Variant:
        return Variant(self.name, with_changes(self.settings, changes))


def label(name: str, dimensions: int | None) -> str:
    return name if pd.isna(dimensions) else f"{name}, K = {dimensions}"


def variant_for(protocol: Protocol, name: str) -> Variant:
    settings = variant_settings(protocol.settings, name)
    if settings.model.name == "trending" and not protocol.is_by_day:
        raise InputError(f'{name} can only be judged on a log with times, under evaluate.protocol = "next_day".')
    return Variant(name, settings)


def model_variants(protocol: Protocol) -> list[Variant]:
    """Each model of `evaluate.models`, and each factor model at each of `evaluate.dimensions`."""
    found, settings = [], protocol.settings
    if protocol.name == "all_day":
        # Every model costs a ranking for each hour of each day.
        usual: list[str] = list(dict.fromkeys(["trending", settings.model.name]))
    else:
        usual = [name for name in USUAL_VARIANTS if name != "trending" or protocol.is_by_day]
    for name in settings.evaluate.models or usual:
        variant = variant_for(protocol, name)
        sizes = settings.evaluate.dimensions if variant.dimensions else None
        found += [variant.changed({"model.dimensions": size}) for size in sizes] if sizes else [variant]
    return found


def prepare(split: Split, variants: list[Variant]) -> None:
    """Compute what several of them need once, before they run side by side."""
    _ = split.features.trending
    for variant in variants:
        recommender = recommender_for(variant.settings.model.name)
        if split.dataset.log.has_content and variant.settings.model.name == "blend":
            _ = split.features.content
        for feature in recommender.features_used(variant.settings):
            split.features.table(feature, recommender.counting(variant.settings, split.dataset.log.items.count))


def side_by_side(split: Split, settings: Settings) -> int:
    """How many fits keep the cluster busy. One more covers the moments that each spends on the driver."""
    dataset = split.dataset
    return 1 + ceil(
        task_slots(dataset.frames.spark) / (settings.train.partitions or default_partitions(dataset.log.pair_count))
    )


def auc_share(split: Split, metric: str) -> float:
    """Of the items. Scoring all for every user would take longer than training, which only choosing by AUC repays."""
    wanted = max(MOST_EXACT_SCORES / max(split.test_users, 1), FEWEST_AUC_ITEMS)
    return 1 if metric == "auc" else min(wanted / max(split.dataset.log.shown_count, 1), 1)


def fit_and_score(
    split: Split, variant: Variant, top_n: int, auc_share: float, keeper: Frames
) -> tuple[DataFrame, TrainingHistory]:
    """Fit on the training part. The rows, which `keeper` holds, are those of `score_users`."""
    recommender = recommender_for(variant.settings.model.name)
    with split.dataset.scoped() as dataset:
        features, settings = split.features.on(dataset.log), variant.settings
        fitted = recommender.fit(features, settings)
        ranker = recommender.ranker(fitted, features, settings, for_scores=True)
        options = ListOptions(top_n, settings.recommend.max_per_creator or 0)
        step = partial(score_users, ranker.ranking, options, auc_share)
        ranks = dataset.tabulate(
            step, COLUMNS, ranker.inputs(dataset.log), dataset.routed(split.truth, "user", "tests")
        )
        return keeper.keep(ranks.frame), fitted.history
