import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from sparkugc.engine.blocks import Block
from sparkugc.engine.exchange import Cluster, collect_blocks, exchange, pack, route
from sparkugc.engine.numbering import number_rows
from sparkugc.engine.session import sql_settings
from sparkugc.engine.wire import decode_blocks, encode_block


@pytest.mark.parametrize("rows_per_batch", [1, 7, 10_000])
def test_blocks_survive_any_cut_into_batches(rows_per_batch):
    rng = np.random.default_rng(0)
    sent = [
        Block(0, "large", 3, {"matrix": rng.random((70_000, 64)).astype(np.float16).T, "flags": rng.random(5) < 0.5}),
        Block(0, "large", 4, {"empty": np.empty((0, 3), np.int32), "number": np.array(2.5)}),
        Block(1, "bare", 4, {}),
    ]
    table = pa.Table.from_batches([batch for block in sent for batch in encode_block(block)]).combine_chunks()
    received = decode_blocks(table.to_batches(rows_per_batch))
    np.testing.assert_equal([vars(block) for block in received], [vars(block) for block in sent])


@pytest.mark.parametrize("parts", [1, 2, 13])
def test_each_part_gets_a_task_of_its_own(spark, parts):
    routed = route(spark.range(parts).select(F.col("id").cast("int").alias("to")), parts)
    assert sorted(routed.select("to", F.spark_partition_id()).collect()) == [(part, part) for part in range(parts)]


def test_rows_are_numbered_in_order_across_partitions(spark):
    values = spark.range(500).select((F.col("id") * 7919 % 1009).alias("value"))
    with sql_settings(spark, {"spark.sql.adaptive.enabled": "false", "spark.sql.shuffle.partitions": "7"}):
        numbered, count = number_rows(Cluster(spark, 0), values, "place", F.desc("value"))
    assert count == 500
    assert [row.place for row in sorted(numbered.collect(), reverse=True)] == list(range(500))


def test_a_task_uses_one_thread_in_every_library(spark):
    def count_threads(part, inbox):
        import scipy.linalg  # noqa: F401
        import threadpoolctl
        import torch

        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        yield Block(part, "threads", part, {"counts": np.array([torch.get_num_threads(), *pools])})

    (block,) = collect_blocks(exchange(count_threads, 1, pack(spark.range(1), F.lit(0), 1, "rows")))
    assert set(block["counts"]) == {1}


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            "sparkugc.models.factors.partition, sparkugc.retrieval.factor_scan",
            "pyspark",
        ),
        ("sparkugc.cli", "pyspark"),
        ("sparkugc.pipeline.night", "torch"),
    ],
)
def test_numeric_code_and_settings_need_no_spark_and_the_driver_no_torch(modules, absent):
    check = f"import sys, {modules}; print({absent!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "False"
