"""`check`: would tonight's run work, and what would it cost? It writes nothing."""

import platform
from collections.abc import Iterable, Iterator
from importlib.metadata import version

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from sparkugc.data.dataset import Dataset
from sparkugc.data.reading.faults import last_line
from sparkugc.engine.blocks import Block, message, read_message
from sparkugc.engine.exchange import Cluster, collect_blocks, exchange, pack
from sparkugc.engine.outages import unavailable
from sparkugc.errors import InputError
from sparkugc.models.factors.job import check_device
from sparkugc.output.output import check_writable
from sparkugc.output.runs import RunRecord
from sparkugc.pipeline.cost import Workload, estimate_seconds
from sparkugc.pipeline.night import Night, read_community

LIBRARIES = ("sparkugc", "torch", "numba", "faiss-cpu", "numpy", "pyarrow", "scipy")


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
        estimated = estimate_seconds(_workload(dataset, settings.naive_bayes.max_history), settings)
        for stage, seconds in (community.progress.seconds | estimated).items():
            print(f"  {stage:<16}{seconds:>8,.0f} s")


def _workload(dataset: Dataset, longest_history: int) -> Workload:
    length = F.col("count")
    histories = dataset.pairs.groupBy("user").count().where(length <= longest_history)
    companions = histories.agg(F.sum(length * (length - 1))).collect()[0][0] or 0
    sizes = dataset.user_count, dataset.item_count, dataset.pair_count, dataset.readers.count()
    return Workload(*sizes, companions, dataset.cluster.slots)


def _executors_environment(spark: SparkSession) -> dict[str, str]:
    slots = Cluster(spark, 0).slots
    try:
        answers = collect_blocks(
            exchange(_describe_environment, slots, pack(spark.range(slots), F.col("id"), slots, "ask"))
        )
    except Exception as error:
        raise unavailable(error) or InputError(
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
    yield message(f"task {part}", found | {"GPUs": str(torch.cuda.device_count())}, to=0)
