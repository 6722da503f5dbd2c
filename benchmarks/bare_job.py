"""python -m benchmarks.bare_job DATA OUTPUT: the least that a job on Spark and PyTorch costs.

It reads the log, shuffles it once, passes it through one Arrow task that imports torch, and writes it.
"""

import sys

from sparkugc.engine.session import start_spark


def import_torch(batches):
    import torch  # noqa: F401

    yield from batches


if __name__ == "__main__":
    events = start_spark({}).read.parquet(f"{sys.argv[1]}/train.parquet")
    events.repartition(1, "user_id").mapInArrow(import_torch, events.schema).write.parquet(sys.argv[2], "overwrite")
