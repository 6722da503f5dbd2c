"""The peers, each from Parquet in to Parquet out. Each runs in its own process and prints its times as JSON.

python -m benchmarks.peers spark_als|implicit_als DATA OUTPUT
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

DIMENSIONS, TOP_N = 64, 100
# The best of small grids on generated logs.
ALPHA, SPARK_REGULARISATION, IMPLICIT_REGULARISATION = 20.0, 1.0, 100.0
WARM_UP_USERS = 512


def spark_als(data, output, sampled_users):
    """10 iterations, and lists for a sample of users, whose time is scaled up to all of them."""
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "PYSPARK_PYTHON": sys.executable}
    from pyspark.ml.recommendation import ALS
    from pyspark.sql import Window
    from pyspark.sql import functions as F

    from sparkugc.cluster.session import start_spark

    spark = start_spark({})
    started = time.perf_counter()
    train, items = (spark.read.parquet(str(data / f"{name}.parquet")) for name in ("train", "items"))

    def index(name):
        number = F.row_number().over(Window.orderBy(f"{name}_id"))
        return train.select(f"{name}_id").distinct().withColumn(name, number).localCheckpoint()

    users, catalogue = index("user"), index("item")
    user_count = users.count()
    pairs = train.join(F.broadcast(users), "user_id").join(F.broadcast(catalogue), "item_id")
    pairs = pairs.select("user", "item", F.lit(1.0).alias("rating")).localCheckpoint()
    catalogue = catalogue.join(items, "item_id").localCheckpoint()
    cores = spark.sparkContext.defaultParallelism
    model = ALS(
        rank=DIMENSIONS, maxIter=10, implicitPrefs=True, alpha=ALPHA, regParam=SPARK_REGULARISATION,
        numUserBlocks=cores, numItemBlocks=cores, seed=0,
    ).fit(pairs)  # fmt: skip
    trained = time.perf_counter()

    def write_lists(count):
        began = time.perf_counter()
        chosen = users.orderBy(F.xxhash64("user")).limit(count).localCheckpoint()
        # ALS cannot filter, so it is asked for half as many again.
        found = model.recommendForUserSubset(chosen, TOP_N * 3 // 2).select("user", F.inline("recommendations"))
        found = found.join(pairs, ["user", "item"], "left_anti").join(F.broadcast(chosen), "user")
        found = found.join(F.broadcast(catalogue), "item").where("user_id != creator_id")
        ranked = found.withColumn("rank", F.row_number().over(Window.partitionBy("user").orderBy(F.desc("rating"))))
        ranked.where(F.col("rank") <= TOP_N).drop("user", "item").write.parquet(str(output), mode="overwrite")
        return time.perf_counter() - began

    if not sampled_users or sampled_users + WARM_UP_USERS >= user_count:
        measured = scoring = write_lists(user_count)
    else:
        # Only the cost that grows with the users is scaled.
        fixed, larger = write_lists(WARM_UP_USERS), write_lists(WARM_UP_USERS + sampled_users)
        measured, scoring = fixed + larger, fixed + (larger - fixed) * (user_count - WARM_UP_USERS) / sampled_users
    blas = spark._jvm.dev.ludovic.netlib.blas.NativeBLAS.getInstance().getClass().getSimpleName()
    return {"train": trained - started, "recommend": scoring, "unmeasured": scoring - measured, "blas": blas}


def implicit_als(data, output, sampled_users):
    """15 iterations and every user's list, without Spark."""
    import numpy as np
    import pandas as pd
    from implicit.cpu.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix
    from threadpoolctl import threadpool_limits

    started = time.perf_counter()
    train, items = (pd.read_parquet(data / f"{name}.parquet") for name in ("train", "items"))
    (user, user_ids), item = pd.factorize(train.user_id), pd.Index(items.item_id).get_indexer(train.item_id)
    consumed = csr_matrix((np.ones(len(user), np.float32), (user, item)), (len(user_ids), len(items)))
    creator = user_ids.get_indexer(items.creator_id)
    own = csr_matrix(
        (np.ones(np.sum(creator >= 0)), (creator[creator >= 0], np.flatnonzero(creator >= 0))), consumed.shape
    )
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(DIMENSIONS, IMPLICIT_REGULARISATION, ALPHA, iterations=15, random_state=0)
        model.fit(consumed, show_progress=False)
    trained = time.perf_counter()
    found, scores = model.recommend(np.arange(len(user_ids)), (consumed + own).tocsr(), N=TOP_N)
    lists = {
        "user_id": pd.Categorical.from_codes(np.repeat(np.arange(len(user_ids)), TOP_N), user_ids),
        "rank": np.tile(np.arange(1, TOP_N + 1), len(user_ids)),
        "item_id": pd.Categorical.from_codes(found.ravel(), items.item_id),
        "score": scores.ravel(),
    }
    output.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(lists).to_parquet(output / "lists.parquet")
    return {"train": trained - started, "recommend": time.perf_counter() - trained, "unmeasured": 0}


PEERS = {"spark_als": spark_als, "implicit_als": implicit_als}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--sampled-users", type=int, default=4096, help="for Spark ALS's lists; 0: all")
    options = parser.parse_args()
    print(json.dumps(PEERS[options.peer](options.data, options.output, options.sampled_users)))
