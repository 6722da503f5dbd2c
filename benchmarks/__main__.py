"""sparkugc and its peers, one after another on the same cores.

python -m benchmarks [WORK ...] [--shape reddit | --data FOLDER] [--set key=value]...

A data folder holds train.parquet, test.parquet and, optionally, items.parquet. VERBOSE=1 shows each run's progress.
"""

import argparse
import random
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import generate, timed
from benchmarks.peers import PEERS
from benchmarks.site import Site

WORK = {
    "runs": "whole runs against Spark ALS and implicit: each stage's time, memory, shuffle, disk and jobs, and quality",
    "refresh": "a refresh at noon on a timed site, against the peers' whole runs",
    "content": "a timed site's nights with and without content",
    "rules": "a timed site's warm night with and without audiences, impressions and feeds",
    "erasure": "erasing 100 users from seven nights, against one cold night",
    "serving": "the export against one COPY and one pipelined Redis client, and `show`",
    "stages": "top N, sim(u) and co-occurrence, warm, against implicit and plain Spark joins",
    "training": "the time to reach implicit's list quality, without Spark",
    "partitions": "quality, a task's rows and a round's bytes at 1 and 32 partitions, without Spark",
    "retrieval": "the index against exact scoring on the vectors of the last run, without Spark",
    "executors": "a run on one executor and on two",
    "overheads": "a run against a bare Spark job, and the bytes moved with 2 and with 64 task slots declared",
    "limits": "what the settings that limit the work save on a timed site, and a backfill of two dates",
    "sampling": "the error of sim(u) and co-occurrence from a sample of the users, without Spark",
    "commands": "every command, model and interface",
    "devices": "training and scoring on the CPU and the GPU, without Spark",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:<12}{purpose}" for name, purpose in WORK.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("work", nargs="*", metavar="WORK", help="default: runs stages")
    parser.add_argument("--shape", choices=generate.SHAPES | timed.SHAPES, default="reddit")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the log; default: a fresh one")
    parser.add_argument("--data", type=Path, help="a folder of real data, in place of a generated log")
    parser.add_argument("--models", nargs="*", default=["blend", "abcprec"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--sampled-users", type=int, default=4096, help="for a peer's slowest stages; 0: all")
    parser.add_argument("--cold-only", action="store_true", help="in `runs`, leave out the warm night")
    parser.add_argument("--top-n-only", action="store_true", help="in `stages`, leave out the slow joins")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of sparkugc")
    parser.add_argument("--keep", type=Path, help="a folder for the log and the tables, which a later call takes up")
    options = parser.parse_args()
    if unknown := set(options.work) - WORK.keys():
        parser.error(f"no such work: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if not options.data and not (folder / "train.parquet").exists():
            print(f"Generating {options.shape} with seed {options.seed}.", flush=True)
            maker = timed if options.shape in timed.SHAPES else generate
            maker.write(maker.SHAPES[options.shape], options.seed, folder)
        for name in options.work or ["runs", "stages"]:
            print(f"\n== {name}", flush=True)
            import_module(f"benchmarks.{name}").main(Site(options.data or folder, folder, options.set), options)
