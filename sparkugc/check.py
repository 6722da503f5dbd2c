"""`check`: would tonight's run work, and what would it cost? It writes nothing."""

import platform
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from math import ceil

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from sparkugc.api import Community
from sparkugc.blending.job import graph_parts
from sparkugc.cluster.exchange import Cluster, collect_blocks, exchange, pack
from sparkugc.dataset.dataset import Dataset
from sparkugc.errors import InputError
from sparkugc.lake.faults import last_line
from sparkugc.lake.output import check_writable
from sparkugc.lake.runs import RunRecord
from sparkugc.models.factors import factor_model_of
from sparkugc.numeric.blocks import Block, message, read_message
from sparkugc.pipeline import Night, read_community
from sparkugc.recommenders import recommender_for
from sparkugc.training.job import check_device, default_partitions

LIBRARIES = ("sparkugc", "torch", "numba", "faiss-cpu", "numpy", "pyarrow", "scipy")
USUAL_EPOCHS = 14


def check(night: Night) -> None:
    spark, settings = night.spark, night.settings
    check_writable(spark, settings)
    print("Executors:", ", ".join(f"{name} {found}" for name, found in _executors_environment(spark).items()))
    check_device(spark, settings)
    with read_community(night, RunRecord()) as community:
        dataset = community.dataset
        print("Input:", ", ".join(f"{count:,} {name}" for name, count in dataset.counts.items()))
        print("Left out:", ", ".join(f"{count:,} {name}" for name, count in dataset.dropped.items()) or "nothing")
        print(f"A cold run on {dataset.cluster.slots} task slots takes about:")
        for stage, seconds in estimate_seconds(community).items():
            print(f"  {stage:<16}{seconds:>8,.0f} s")


def estimate_seconds(community: Community) -> dict[str, float]:
    """Each stage's fixed cost, and its work in core-seconds over the tasks that can share it. The rates are
    those of docs/performance.md's machine."""
    dataset, settings = community.dataset, community.settings
    name, slots, pairs = settings.model.name, dataset.useful_tasks, dataset.pair_count
    used, width = recommender_for(name).features_used(settings), settings.model.dimensions / 64
    fits, readers = 2 if name == "blend" else 1, dataset.readers.count()
    seconds = {"read": community.progress.seconds["read"]}
    if "role_similarity" in used:
        seconds["role_similarity"] = 3 + fits * pairs * (1.5e-6 + 1e-11 * dataset.user_count) / slots
    neighbours = 0.0
    if "cooccurrence" in used or settings.recommend.similar_items:
        counting = recommender_for(name).counting(settings, dataset)
        neighbours = _neighbours(dataset, counting.neighbours, counting.max_history)
        seconds["cooccurrence"] = fits * (2 + neighbours * 8e-7 / slots)
    if factor_model_of(name):
        parts = settings.train.partitions or default_partitions(pairs)
        epoch = (parts > 1) + width * (3e-6 * pairs + 5e-6 * dataset.item_count) / parts * ceil(
            parts / dataset.cluster.slots
        )
        seconds["train"] = 4 + ((settings.train.epochs or USUAL_EPOCHS) + 2 * (fits - 1)) * epoch
    if name == "blend":
        seconds["blend"] = 10 + neighbours * 1e-6 / slots + 1e-5 * pairs / min(graph_parts(dataset), slots)
    scoring = 7e-10 * width * readers * dataset.item_count if factor_model_of(name) else 0
    rows = readers * settings.recommend.top_n * (5e-6 if name == "blend" else 2e-6)
    seconds["recommend"] = 2 + (scoring + rows + neighbours * 1.5e-6) / slots
    return seconds


def _neighbours(dataset: Dataset, most: int, longest_history: int) -> float:
    """About how many pairs the co-occurrence table holds."""
    lengths = dataset.pairs.groupBy("user").count().where(F.col("count") <= longest_history)
    companions = (
        dataset.pairs.join(dataset.per_user(lengths), "user", "inner")
        .groupBy("item")
        .agg(F.sum("count").alias("others"))
    )
    return companions.agg(F.sum(F.least("others", F.lit(most or dataset.item_count)))).collect()[0][0] or 0


def _executors_environment(spark: SparkSession) -> dict[str, str]:
    slots = Cluster(spark, 0).slots
    try:
        answers = collect_blocks(
            exchange(_describe_environment, slots, pack(spark.range(slots), F.col("id"), slots, "ask"))
        )
    except Exception as error:
        raise InputError(
            f"A task could not run sparkugc: {last_line(error)}\nEvery executor needs a Python in which it is "
            "installed, named by PYSPARK_PYTHON or spark.pyspark.python."
        ) from None
    for found in map(read_message, answers):
        if found["sparkugc"] != version("sparkugc"):
            raise InputError(
                f"An executor has sparkugc {found['sparkugc']}, and the driver {version('sparkugc')}. "
                "Install the same release."
            )
    return dict(found)


def _describe_environment(part: int, inbox: Iterable[Block]) -> Iterator[Block]:
    import torch

    found = {"Python": platform.python_version(), **{name: version(name) for name in LIBRARIES}}
    yield message(f"task {part}", found | {"GPUs": str(torch.cuda.device_count())})
