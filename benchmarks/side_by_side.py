"""sparkugc, Spark ALS and implicit on one generated log, one after another on the same cores.

python -m benchmarks.side_by_side [--shape reddit | --data FOLDER]

A data folder holds train.parquet, test.parquet and items.parquet.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import generate
from benchmarks.peers import PEERS


def timed(*arguments):
    """The wall time of a Python module in a process of its own, and what it printed."""
    started = time.perf_counter()
    printed = subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout
    return time.perf_counter() - started, printed


def ndcg_at_10(lists_folder, test):
    """For each user who has both a list and test pairs."""
    lists = pd.read_parquet(lists_folder, columns=["user_id", "item_id", "rank"], filters=[("rank", "<=", 10)])
    lists = lists.astype({"user_id": str, "item_id": str})
    relevant = test[test.user_id.isin(lists.user_id)].groupby("user_id").size()
    hits = lists.merge(test)
    gains = (1 / np.log2(hits["rank"] + 1)).groupby(hits.user_id).sum().reindex(relevant.index, fill_value=0)
    return gains / np.cumsum(1 / np.log2(np.arange(2, 12)))[np.minimum(relevant, 10) - 1]


def compare(data, work, peers, sampled_users):
    conf = work / "conf.toml"
    places = {
        "input.interactions": data / "train.parquet",
        "input.items": data / "items.parquet",
        "output": work / "sparkugc",
    }
    sections = [f"[{name}]\npath = {json.dumps(str(path))}" for name, path in places.items()]
    conf.write_text("\n".join([*sections, "[model]\nname = 'abcprec'"]))
    test = pd.read_parquet(data / "test.parquet").astype(str)

    total, _ = timed("sparkugc", "run", conf)
    (run,) = pd.read_parquet(work / "sparkugc/runs").itertuples()
    quality = ndcg_at_10(work / "sparkugc/recommendations", test)
    warm = json.loads(timed("benchmarks.warm_stages", conf)[1])
    print(f"{run.users:,} users, {run.items:,} items, {run.pairs:,} pairs")
    print(f"sparkugc: {total:.1f} s, nDCG@10 {quality.mean():.4f}; chose {dict(run.chosen)}")
    print("  stages:", ", ".join(f"{name} {seconds:.1f}" for name, seconds in run.stage_seconds))
    print("  warm:", ", ".join(f"{name} {seconds:.1f}" for name, seconds in warm.items()), flush=True)
    for peer in peers:
        wall, printed = timed("benchmarks.peers", peer, data, work / peer, "--sampled-users", sampled_users)
        times, theirs = json.loads(printed), ndcg_at_10(work / peer, test)
        wall += times["unmeasured"]
        ours, top_n = quality[theirs.index].mean(), times["recommend"]
        print(f"{peer}: {wall:.1f} s (train {times['train']:.1f}, top N {top_n:.1f}) {times.get('blas', '')}")
        print(f"  nDCG@10 {theirs.mean():.4f}; sparkugc on the same {len(theirs):,} users {ours:.4f}")
        print(f"  sparkugc's speed: {wall / total:.2f} times in all, {top_n / warm['recommend']:.2f} in top N")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=generate.SHAPES, default="reddit")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--data", type=Path, help="a folder of real data, in place of a generated log")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--sampled-users", type=int, default=4096, help="for Spark ALS's lists; 0: all")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not options.data:
            generate.write(generate.SHAPES[options.shape], options.seed, Path(folder))
        compare(options.data or Path(folder), Path(folder), options.peers, options.sampled_users)
