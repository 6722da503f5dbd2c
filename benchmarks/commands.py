"""The time of each command and interface in a process of its own, and of each model in a warm session."""

import shutil
import sys
import time
from datetime import date
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd

from benchmarks.processes import measure, sparkugc
from sparkugc import Community
from sparkugc.config.loading import load_settings
from sparkugc.config.schema import ModelName
from sparkugc.engine.session import start_spark

DAYS = 60


def main(site, options):
    pairs, timed = pd.read_parquet(site.data / "train.parquet"), site.work / "timed.parquet"
    seconds = np.random.default_rng(0).integers(1, DAYS * 86400, len(pairs))
    pairs.assign(timestamp=pd.Timestamp(date.today()).timestamp() - seconds).to_parquet(timed)
    conf, with_times = site.conf("commands", "abcprec"), f"input.interactions.path={timed}"
    first, last = (str((pd.Timestamp.today() - pd.Timedelta(days=back)).date()) for back in (2, 1))
    one_split = {
        "evaluate.repeats": 1,
        "evaluate.models": ["abcprec", "cprec", "bpr"],
        "evaluate.exhibits": False,
    }
    submit = [
        Path(sys.executable).with_name("spark-submit"),
        "--driver-memory",
        "8g",
        "--conf",
        f"spark.pyspark.python={sys.executable}",
    ]
    jobs = {
        "check": sparkugc(site, "check", conf),
        "features": sparkugc(site, "features", conf, **{"model.name": "blend"}),
        "run through spark-submit": [*submit, Path(__file__).parents[1] / "jobs/nightly.py", conf],
        "recommend": sparkugc(site, "recommend", conf),
        "sql": sparkugc(site, "sql", conf, "SELECT count(DISTINCT item_id) FROM latest_recommendations"),
        "evaluate, 3 factor models on 1 split": sparkugc(site, "evaluate", conf, **one_split),
        "tune, 2 trials": sparkugc(site, "tune", conf, **{"tune.trials": 2}),
        "backfill, 2 dates": sparkugc(site, "backfill", conf, "--from", first, "--to", last, "--set", with_times),
        "demo": [sys.executable, "-m", "sparkugc", "demo", site.work / "demo"],
    }
    shutil.rmtree(site.output("commands"), ignore_errors=True)
    for name, job in jobs.items():
        print(f"{name}: {measure(job).seconds:.0f} s", flush=True)

    spark = start_spark({})
    # The first warms the session.
    for number, model in enumerate(["popularity", *get_args(ModelName)]):
        changes = [*site.overrides, f"model.name={model}", *[with_times] * (model == "trending")]
        started = time.perf_counter()
        with Community(spark=spark, settings=load_settings(conf, changes)) as community:
            community.table("recommendations").write.parquet(str(site.output("api")), mode="overwrite")
        if number:
            print(f"{model} through the Python API: {time.perf_counter() - started:.0f} s", flush=True)
