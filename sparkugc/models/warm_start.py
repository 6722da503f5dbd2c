"""Whether a night's training can go on from an earlier model, and what is new to that model."""

from dataclasses import replace
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.data.dataset import Dataset
from sparkugc.data.log import MICROS_A_DAY
from sparkugc.data.splits import MOST_VALIDATED, hashed_sample
from sparkugc.models.base import Fitted

# Once this share of the log has come since the last cold start, what that start chose from the data is out of date.
MOST_NEW_SINCE_COLD = 0.5
# So that a log that hardly changes also has a cold start now and then.
LEAST_NEW = 0.02
VALIDATED_SHARE_OF_NEWS = 0.25


def fingerprint(settings: Settings) -> dict[str, Any]:
    """The settings that a model must share with the one that it goes on from."""
    names = settings.input.interactions
    return {
        **settings.model_dump(include={"seed", "model"}),
        # Each night counts anew, and the automatic number moves with the catalogue, so it passes for the usual one.
        "naive_bayes": settings.naive_bayes.with_neighbours().model_dump(),
        "train": settings.train.model_dump(exclude={"device", "partitions", "warm_start"}, exclude_none=True),
        "weights": names.weights,
        **names.model_dump(include={"sample_users"}, exclude_defaults=True),
    }


def lineage(dataset: Dataset, start: Fitted | None, new_share: float) -> dict[str, Any]:
    """The figures that a later night needs of this one."""
    since_cold = start.figures["new_since_cold"] + max(new_share, LEAST_NEW) if start else 0
    return {"cut": dataset.cut, "trained_pairs": dataset.pair_count, "new_since_cold": since_cold}


def days_since(start: Fitted, dataset: Dataset) -> float:
    """The age of the earlier model's cut. It has seen no younger pair."""
    return (dataset.cut - start.figures["cut"]) / MICROS_A_DAY if dataset.cut is not None else 0


def share_new_to(start: Fitted, dataset: Dataset) -> float | None:
    """The share of the pairs that the model has not seen, or None where a cold start is better."""
    if (start.figures["cut"] is not None) != dataset.has_times or (
        dataset.has_times and days_since(start, dataset) <= 0
    ):
        return None
    pairs, is_new = dataset.pairs, _is_news(start, dataset)
    for name, lookup in (("user", dataset.per_user), ("item", dataset.per_item)):
        known = start.tables[f"{name}_state"].select(name, F.lit(True).alias(f"known_{name}"))
        pairs, is_new = pairs.join(lookup(known), name, "left"), is_new | F.col(f"known_{name}").isNull()
    new = max(pairs.where(is_new).count(), dataset.pair_count - start.figures["trained_pairs"])
    share = new / dataset.pair_count
    return share if start.figures["new_since_cold"] + share <= MOST_NEW_SINCE_COLD else None


def validated_on_news(dataset: Dataset, start: Fitted, new_share: float, seed: int) -> Dataset:
    """The model has seen the older pairs, so only newer ones can test it. Without times, none can."""
    share = min(VALIDATED_SHARE_OF_NEWS, MOST_VALIDATED / max(new_share * dataset.pair_count, 1))
    held_out = _is_news(start, dataset) & hashed_sample(share, seed, "user", "item")
    return replace(dataset, pairs=dataset.pairs.withColumn("held_out", held_out))


def _is_news(start: Fitted, dataset: Dataset) -> Column:
    return F.col("age") <= days_since(start, dataset)
