"""The engine's contract, on Spark and in memory."""

import subprocess
import sys
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from logs import random_log
from pyspark import SparkFiles, TaskContext

from sparkugc import Community
from sparkugc.engine.blocks import Block, joined, of_kind, report
from sparkugc.engine.engine import InMemory
from sparkugc.engine.serialization import decode, encode
from sparkugc.engine.spark import SparkEngine
from sparkugc.engine.stores import ScratchFolder, Store, finish_deleting
from sparkugc.errors import TrainingError


@pytest.mark.parametrize("rows_per_batch", [1, 7, 10_000])
def test_blocks_survive_any_order_and_any_cut_into_batches(rows_per_batch):
    rng = np.random.default_rng(0)
    sent = [
        Block(0, "large", 3, {"matrix": rng.random((70_000, 64)).astype(np.float16).T, "flags": rng.random(5) < 0.5}),
        Block(0, "large", 4, {"empty": np.empty((0, 3), np.int32), "number": np.array(2.5)}),
        Block(1, "bare", 4, {}),
        Block(1, "even", 4, {"all": np.full(500, 3, np.int16), "nearly": np.arange(500) == 7, "one": np.ones((1, 1))}),
    ]
    ids = Block(2, "ids", 0, {"id": pa.array(["skipped", "é", None])[1:]})
    table = pa.Table.from_batches([batch for block in [*sent, ids] for batch in encode(block)]).combine_chunks()
    *received, with_ids = decode(table.to_batches(rows_per_batch)[::-1])
    np.testing.assert_equal([vars(block) for block in received], [vars(block) for block in sent], strict=True)
    assert received[0]["matrix"].flags.writeable
    assert with_ids["id"].to_pylist() == ["é", None]


@pytest.mark.parametrize(("way", "store"), [("memory", None), *product(["stages", "one task"], [Store, ScratchFolder])])
def test_a_program_gives_the_same_result_wherever_it_runs_and_frees_the_rest(spark, way, store):
    def held():
        finish_deleting()
        return {*spark.sparkContext._jsc.getPersistentRDDs(), *Path(SparkFiles.getRootDirectory()).iterdir()}

    def numbers(task, batches):
        yield from (Block(to, "number", 0, {"value": np.array([to + 1])}) for to in range(3))

    def spread(partition, inbox):
        yield report("count", partition, seen=len(inbox))
        yield from (Block(to, "number", partition, inbox[0].arrays) for to in range(3))

    def add(shared, partition, inbox):
        total = joined(of_kind(inbox, "number"))["value"].sum() + len(shared.blocks())
        yield Block(partition, "sum", partition, {"value": np.array([total])})

    def program(engine, given):
        copies = engine.keep("copies", engine.run(spread, 3, given))
        sums = engine.keep("sums", engine.run(partial(add, engine.share(copies, groups=2)), 3, copies))
        return sums.with_figures(seen=copies.totals("count")["seen"] * given.figures["times"])

    def failing(engine, given):
        raise TrainingError("Too far.")

    before = held()
    engine = InMemory() if way == "memory" else SparkEngine(spark, store())
    given = InMemory.holding(numbers(0, [])) if way == "memory" else engine.read(numbers, spark.range(0, 1, 1, 1))
    given = engine.keep("given", given).with_figures(times=10)
    result = engine.compute("program", program, given, in_one_task=way == "one task")
    assert result.figures == {"seen": 30}
    assert list(joined(engine.share(result).blocks())["value"]) == [6 + 9] * 3
    assert len(held() - before) == (0 if way == "memory" else 2)
    with pytest.raises(TrainingError, match=r"^Too far\.$"):
        engine.compute("failing", failing, given, in_one_task=way == "one task")
    engine.close()
    assert held() <= before


@pytest.mark.parametrize("tasks", [2, 13])
def test_each_partition_gets_a_task_of_its_own(spark, tasks):
    def spread(task, batches):
        return (Block(to, "any", 0, {}) for to in range(tasks))

    def tell(partition, inbox):
        yield report("task", partition, number=TaskContext.get().partitionId())

    with closing(SparkEngine(spark)) as engine:
        told = engine.keep("told", engine.run(tell, tasks, engine.read(spread, spark.range(0, 1, 1, 1)))).reports
    assert sorted((each.sender, each["number"]) for each in told) == [(task, task) for task in range(tasks)]


def test_a_task_uses_one_thread_in_every_library(spark):
    def count_threads(task, batches):
        import scipy.linalg  # noqa: F401
        import threadpoolctl
        import torch

        yield report(
            "threads",
            0,
            counts=[torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())],
        )

    with closing(SparkEngine(spark)) as engine:
        (told,) = engine.keep("told", engine.read(count_threads, spark.range(0, 1, 1, 1))).reports
    assert set(told["counts"]) == {1}


@pytest.mark.usefixtures("as_a_large_log")
def test_a_table_goes_from_ids_to_indices_and_back(spark):
    rows = [("a stranger", [0.0, 0.0], 0), ("u1", [1.0, 2.0], 5), ("u25", None, 6), ("u9", [3.0, 4.0], 7)]
    stored = spark.createDataFrame(rows, "user_id string, vector array<float>, number long")
    with Community(*random_log(0).frames(spark)) as community:
        dataset = community.dataset
        table = dataset.from_frame(stored, "user", "table").only("table")
        assert dataset.log.partitions == 2
        assert list(map(tuple, dataset.by_id(table, "user", "vector vector, number long").frame.collect())) == rows[1:]


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            "sparkugc.models.factors.partition, sparkugc.models.registry",
            "pyspark",
        ),
        ("sparkugc.models.factors.trainer, sparkugc.retrieval.factor_scan", "pydantic"),
        ("sparkugc.cli", "pyspark"),
        ("sparkugc.cli.night", "torch"),
    ],
)
def test_numeric_code_and_settings_need_no_spark_and_the_driver_no_torch(modules, absent):
    check = f"import sys, {modules}; print({absent!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "False"


def test_spark_does_not_take_a_table_that_lies_in_folders_for_a_small_one(spark):
    with Community(*random_log(0).frames(spark), settings={"model": {"name": "popularity"}}) as community:
        lists, pairs = community.table("recommendations"), community.dataset.pairs
        for joined_with_itself in (lists.join(lists, "user_id"), pairs.join(pairs, ["user", "item"], "left_anti")):
            assert "Broadcast" not in joined_with_itself._jdf.queryExecution().executedPlan().toString()
