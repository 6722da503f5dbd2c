"""About how long each stage of a run takes. Every stage's cost follows the log, so one rate for each is enough."""

from collections.abc import Mapping
from typing import Any

from sparkugc.config.schema import Settings
from sparkugc.data.log import IndexedLog
from sparkugc.models.factors.equations import factor_model_of
from sparkugc.models.registry import recommender_for

# Core-microseconds for each pair, from the timed site in docs/performance.md. Those of the lists are for each row.
RATES = {"popularity": 0.3, "coverage": 0.2, "role_similarity": 0.7, "cooccurrence": 1.6, "train": 10, "pool": 1.1}
RATE_OF_LISTS, SECONDS_OF_A_STAGE = 2.5, 1


def estimate_seconds(log: IndexedLog, settings: Settings, slots: int) -> dict[str, float]:
    """For a cold run, by the names of `runs.stage_seconds`."""
    name, tasks = settings.model.name, min(slots, log.partitions)
    stages = [
        *recommender_for(name).features_used(settings),
        *["train"] * bool(factor_model_of(name)),
        *["pool"] * (name == "blend"),
    ]
    work = {stage: RATES[stage] * log.pair_count for stage in stages}
    work["recommend"] = RATE_OF_LISTS * log.target_count * settings.recommend.top_n
    return {stage: SECONDS_OF_A_STAGE + microseconds / 1e6 / tasks for stage, microseconds in work.items()}


def scaled_seconds(log: IndexedLog, last: Mapping[str, Any]) -> dict[str, float]:
    """The stages of an earlier run, for a log of this length."""
    return {
        stage: seconds * log.pair_count / last["pairs"]
        for stage, seconds in dict(last["stage_seconds"]).items()
        if "/" not in stage
    }
