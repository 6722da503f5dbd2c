"""The export of a night's lists against one COPY and one pipelined Redis client, and `show`, with process start.

It starts the servers of the tests, so it needs `make test`'s installs.
"""

import os
import statistics
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.processes import measure, sparkugc
from benchmarks.runs import run_night

COLUMNS = (
    "user_id text, rank int, item_id text, creator_id text, score real, source text, because_item_id text, run_id text"
)
USERS_IN_A_PIPELINE = 1000


def one_copy(server, files, scratch):
    """From a CSV file that is ready, which the export has to make itself. The index is built afterwards."""
    with scratch.open("wb") as text:
        for file in files:
            csv.write_csv(pq.read_table(file, partitioning=None), text, csv.WriteOptions(include_header=False))
    started = time.time()
    with server.connect() as database, scratch.open("rb") as text:
        database.execute(f"CREATE TABLE plain ({COLUMNS})")
        with database.cursor().copy("COPY plain FROM STDIN (FORMAT csv)") as copy:
            while piece := text.read(2**20):
                copy.write(piece)
        database.execute("CREATE INDEX ON plain (user_id, rank)")
        seconds = time.time() - started
        database.execute("DROP TABLE plain")
        database.execute("CHECKPOINT")
    scratch.unlink()
    return seconds


def one_client(server, files, scratch):
    started, client = time.time(), server.connect()
    for file in files:
        rows = pq.read_table(file, columns=["user_id", "item_id"], partitioning=None)
        lists = rows.group_by("user_id", use_threads=False).aggregate([("item_id", "list")])
        for batch in lists.to_batches(USERS_IN_A_PIPELINE):
            pipeline = client.pipeline(transaction=False)
            for user, items in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                pipeline.delete(f"plain:{user}").rpush(f"plain:{user}", *items)
            pipeline.execute()
    seconds = time.time() - started
    client.flushall()
    return seconds


def main(site, options):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from servers import PASSWORD, Postgres, Redis

    output, conf = site.output("blend"), site.conf("blend")
    if not (output / "current.json").exists():
        run_night(site, "blend", "a cold night", site.work / "events")
    files = sorted(max((output / "recommendations").iterdir()).glob("*.parquet"))
    print(f"{sum(pq.read_metadata(file).num_rows for file in files):,} rows")
    user = pq.read_table(files[-1], columns=["user_id"], partitioning=None)["user_id"][-1].as_py()
    shown = statistics.median(measure(sparkugc(site, "show", conf, "--user", user)).seconds for _ in range(5))
    print(f"show: {shown:.2f} s")
    for server, plain in ((Postgres(), one_copy), (Redis(), one_client)):
        server.options, os.environ[server.variable] = (), PASSWORD
        with server:
            theirs = plain(server, files, site.work / "lists.csv")
            found = measure(sparkugc(site, "export", conf, **{f"export.{server.name}.url": server.url}))
        inner = sum(end - start for _, start, end in found.stages)
        print(
            f"{server.name}: {found.seconds:.1f} s, of which {inner:.1f} s after the start, against {theirs:.1f} s: "
            f"{found.seconds / theirs:.2f} times as long"
        )
