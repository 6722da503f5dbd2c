"""Warm nights against a cold one: training time, and nDCG@10 on held-out pairs.

python -m benchmarks.nights FOLDER [--model abcprec] [--nights 14]

FOLDER has train.parquet, test.parquet and, optionally, items.parquet. The training pairs are dealt out at random over
100 days.
"""

import argparse
import tempfile
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.site import Site
from sparkugc.config.loading import parse_settings
from sparkugc.engine.session import start_spark
from sparkugc.pipeline import night as pipeline

LAST_NIGHT, DAYS = date(2024, 1, 1), 100


def nights(spark, folder, events, out, model, count):
    """The rows of `runs`, and the folder of the last night's lists."""
    sources = {"interactions": {"path": str(events)}}
    if (folder / "items.parquet").exists():
        sources["items"] = {"path": str(folder / "items.parquet")}
    settings = parse_settings(
        {"input": sources, "output": {"path": str(out)}, "model": {"name": model}, "recommend": {"top_n": 10}}
    )
    for back in range(count, 0, -1):
        pipeline.train(pipeline.Night(spark, settings, LAST_NIGHT - timedelta(days=back)))
    pipeline.run(pipeline.Night(spark, settings, LAST_NIGHT))
    return pd.read_parquet(out / "runs").sort_values("started_at"), out / "recommendations"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="abcprec")
    parser.add_argument("--nights", type=int, default=14)
    options = parser.parse_args()
    spark = start_spark({})
    with tempfile.TemporaryDirectory() as scratch:
        pairs, events = pd.read_parquet(options.folder / "train.parquet"), Path(scratch, "events.parquet")
        seconds = np.random.default_rng(0).integers(1, DAYS * 86400, len(pairs))
        pairs.assign(timestamp=pd.Timestamp(LAST_NIGHT).timestamp() - seconds).to_parquet(events)
        for name, count in (("warm", options.nights), ("cold", 0)):
            runs, lists = nights(spark, options.folder, events, Path(scratch, name), options.model, count)
            stages = pd.DataFrame(map(dict, runs.stage_seconds[runs.starting_model.notna() == bool(count)]))
            training = stages.train
            quality = Site(options.folder, Path(scratch), []).ndcg_at_10(lists).mean()
            print(f"{name}: {len(training)} nights, training {training.median():.1f} s, nDCG@10 {quality:.4f}")
