"""Whether a night's training can go on from an earlier model, and what is new to that model."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from sparkugc.config.schema import Settings
from sparkugc.data.log import MICROS_A_DAY, MOST_VALIDATED, IndexedLog, Partition
from sparkugc.engine.blocks import Block
from sparkugc.engine.engine import Blocks
from sparkugc.models.factors.training_set import TrainingSet

# Once this share of the log has come since the last cold start, what that start chose from the data is out of date.
MOST_NEW_SINCE_COLD = 0.5
# So that a log that hardly changes also has a cold start now and then.
LEAST_NEW = 0.02
VALIDATED_SHARE_OF_NEW = 0.25

type Figures = Mapping[str, Any]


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
        **({"content": content} if (content := content_settings(settings)) else {}),
    }


def content_settings(settings: Settings) -> dict[str, Any]:
    columns = settings.input.items.content_columns if settings.input.items else {}
    return {**columns, **settings.content.model_dump(exclude_none=True)}


def lineage(log: IndexedLog, start: Figures | None, new_share: float) -> dict[str, Any]:
    """The figures that a later night needs of this one."""
    since_cold = start["new_since_cold"] + max(new_share, LEAST_NEW) if start else 0
    return {"cut": log.cut, "trained_pairs": log.pair_count, "new_since_cold": since_cold}


def days_since(start: Figures, log: IndexedLog) -> float:
    """The age of the earlier model's cut. It has seen no younger pair."""
    return (log.cut - start["cut"]) / MICROS_A_DAY if log.cut is not None else 0


def share_new_to(start: Blocks, log: IndexedLog, popularity: Blocks) -> float | None:
    """The share of the pairs that the model has not seen, or None where a cold start is better."""
    figures = start.figures
    if (
        not figures
        or (figures["cut"] is not None) != log.has_times
        or (log.has_times and days_since(figures, log) <= 0)
    ):
        return None
    step = partial(_count_new, days_since(figures, log))
    inputs = log.only("pairs"), popularity.only("consumption"), start.only("user_state_index", "item_state_index")
    new = max(*log.keep("new_pairs", step, *inputs).totals("new").values(), log.pair_count - figures["trained_pairs"])
    share = new / log.pair_count
    return share if figures["new_since_cold"] + share <= MOST_NEW_SINCE_COLD else None


def validated_on_new(log: IndexedLog, start: Figures, new_share: float) -> TrainingSet:
    """The model has seen the older pairs, so only newer ones can test it. Without times, none can."""
    share = min(VALIDATED_SHARE_OF_NEW, MOST_VALIDATED / max(new_share * log.pair_count, 1))
    return TrainingSet(validated_share=share, validated_days=days_since(start, log))


def _count_new(days: float, partition: Partition) -> Iterator[Block]:
    """The pairs that are younger than the model or by a user whom it lacks, and the same by item."""
    users, items = (partition.look_up(f"{axis}_state_index", axis)["known"] for axis in ("user", "item"))
    by_user, by_item = partition.ragged("pairs"), partition["consumption"]
    yield partition.report(
        "new",
        by_user=np.count_nonzero((by_user.columns["age"] <= days) | ~users[by_user.rows]),
        by_item=np.count_nonzero((by_item["age"] <= days) | ~items[by_item["place"]]),
    )
