"""What the report shows of the log itself, and the variations of Naive Bayes that it plots."""

from collections.abc import Mapping
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.data.dataset import Dataset
from sparkugc.data.samples import hashed_sample
from sparkugc.evaluation.overlaps import count_shared_items
from sparkugc.features.cache import Features

SAMPLED_USERS = 1500
SWEEPS: Mapping[str, list[float]] = {
    "naive_bayes.smoothing": [0.1, 0.3, 0.5, 0.7, 0.9, 0.99],
    "naive_bayes.panel": [0.25, 0.5, 1.0],
}


def similarity_histograms(dataset: Dataset, features: Features) -> dict[str, list[int]]:
    """For each hypothesis, the users with sim 0, and then those in (0, 0.1], (0.1, 0.2] and so on."""
    histograms = {}
    counted = dataset.by_id(features.role_similarity, "user", "co_consumers long, audience long, overlap long").frame
    for name, whole in (("H1", "co_consumers"), ("H2", "audience")):
        # In whole numbers, since 10 × 0.3 is not 3 in floats.
        tenth = F.expr(f"(10 * overlap + greatest({whole}, 1) - 1) div greatest({whole}, 1)")
        counts = dict(map(tuple, counted.groupBy(tenth).count().collect()))
        histograms[name] = [counts.get(bar, 0) for bar in range(11)]
    return histograms


def shared_items(dataset: Dataset, seed: int) -> dict[str, list[float]]:
    sample = dataset.pairs.where(hashed_sample(min(1, SAMPLED_USERS / dataset.log.users.count), seed, "user"))
    blocks = dataset.engine.keep(
        "shared_items", dataset.engine.read(count_shared_items, sample.select("user", "item", "creator").coalesce(1))
    ).reports
    return {name: counts.tolist() for block in blocks for name, counts in block.arrays.items() if counts.any()}


def most_shown_creators(dataset: Dataset, ranks: DataFrame, count: int = 10) -> list[tuple[Any, float]]:
    """Creator ids, each with its share of all places in the lists."""
    shown = ranks.where("rank > 0").join(dataset.per_item(dataset.items.select("item", "creator_id")), "item", "inner")
    places = shown.count()
    top = (
        shown.dropna(subset="creator_id")
        .groupBy("creator_id")
        .count()
        .orderBy(F.desc("count"), "creator_id")
        .head(count)
    )
    return [(creator, times / places) for creator, times in top]
