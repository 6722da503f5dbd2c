"""The engine's contract, on Spark and in memory."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from sparkugc.engine.blocks import Block, joined, of_kind, report
from sparkugc.engine.engine import InMemory
from sparkugc.engine.serialization import decode, encode
from sparkugc.engine.spark import SparkEngine
from sparkugc.errors import TrainingError


@pytest.mark.parametrize("rows_per_batch", [1, 7, 10_000])
def test_blocks_survive_any_order_and_any_cut_into_batches(rows_per_batch):
    rng = np.random.default_rng(0)
    sent = [
        Block(0, "large", 3, {"matrix": rng.random((70_000, 64)).astype(np.float16).T, "flags": rng.random(5) < 0.5}),
        Block(0, "large", 4, {"empty": np.empty((0, 3), np.int32), "number": np.array(2.5)}),
        Block(1, "bare", 4, {}),
    ]
    ids = Block(2, "ids", 0, {"id": pa.array(["skipped", "é", None])[1:]})
    table = pa.Table.from_batches([batch for block in [*sent, ids] for batch in encode(block)]).combine_chunks()
    *received, with_ids = decode(table.to_batches(rows_per_batch)[::-1])
    np.testing.assert_equal([vars(block) for block in received], [vars(block) for block in sent])
    assert received[0]["matrix"].flags.writeable
    assert with_ids["id"].to_pylist() == ["é", None]


@pytest.mark.parametrize("way", ["memory", "stages", "one task"])
def test_a_program_gives_the_same_result_wherever_it_runs_and_frees_the_rest(spark, way):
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

    before = set(spark.sparkContext._jsc.getPersistentRDDs())
    engine = InMemory() if way == "memory" else SparkEngine(spark)
    given = InMemory.holding(numbers(0, [])) if way == "memory" else engine.read(numbers, spark.range(0, 1, 1, 1))
    given = engine.keep("given", given).with_figures(times=10)
    result = engine.compute("program", program, given, in_one_task=way == "one task")
    assert result.figures == {"seen": 30}
    assert list(joined(engine.share(result).blocks())["value"]) == [6 + 9] * 3
    assert len(set(spark.sparkContext._jsc.getPersistentRDDs()) - before) == (0 if way == "memory" else 2)
    with pytest.raises(TrainingError, match=r"^Too far\.$"):
        engine.compute("failing", failing, given, in_one_task=way == "one task")
    engine.close()
    assert set(spark.sparkContext._jsc.getPersistentRDDs()) <= before
