"""The peers, each from Parquet in to Parquet out. Each runs in its own process and prints its times as JSON."""

import json
import os
import sys
import time
from pathlib import Path

from benchmarks.implicit_process import implicit_python
from benchmarks.site import DIMENSIONS, TOP_N, Site

# The best of small grids on generated logs.
ALPHA, SPARK_REGULARISATION, IMPLICIT_REGULARISATION = 20.0, 1.0, 100.0
WARM_UP_USERS = 512
# sparkugc's own options trade the speed of compiled code for a quicker start.
FOR_A_LONG_JOB = "-XX:+UseParallelGC -XX:+UseTransparentHugePages -XX:MetaspaceSize=512m -XX:InitialRAMPercentage=25"


def spark_als(data, output, sampled_users, properties):
    """10 iterations, and lists for a sample of users, whose time is scaled up to all of them."""
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "PYSPARK_PYTHON": sys.executable}
    from pyspark.ml.recommendation import ALS
    from pyspark.sql import Window
    from pyspark.sql import functions as F

    from sparkugc.engine.session import start_spark

    spark = start_spark(properties | {"spark.driver.defaultJavaOptions": FOR_A_LONG_JOB})
    started = time.perf_counter()
    train, listed = spark.read.parquet(str(data / "train.parquet")), data / "items.parquet"
    unattributed = train.select("item_id", F.lit(None).cast("string").alias("creator_id")).distinct()
    items = spark.read.parquet(str(listed)) if listed.exists() else unattributed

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
        found = found.join(F.broadcast(catalogue), "item").where("NOT user_id <=> creator_id")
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
    return {
        "train": round(trained - started, 1),
        "recommend": round(scoring, 1),
        "unmeasured": scoring - measured,
        "blas": blas,
    }


def implicit_als(data, output, sampled_users, properties):
    """15 iterations and every user's list, without Spark."""
    from benchmarks import with_implicit

    started = time.perf_counter()
    log = Site(data, output, []).indexed
    options = {"regularization": IMPLICIT_REGULARISATION, "alpha": ALPHA, "iterations": 15}
    _, queries, keys = with_implicit.fit(log, "ALS", options)
    training = time.perf_counter() - started
    return {"train": round(training, 1), "recommend": round(with_implicit.write_lists(log, queries, keys, output), 1)}


def python_for(peer):
    return implicit_python() if peer == "implicit_als" else sys.executable


PEERS = {"spark_als": spark_als, "implicit_als": implicit_als}

if __name__ == "__main__":
    peer, data, output, sampled_users, properties = sys.argv[1:]
    print(json.dumps(PEERS[peer](Path(data), Path(output), int(sampled_users), json.loads(properties))))
