"""Running a command in the tests' own session, and reading what it published."""

import json
from operator import itemgetter

import pandas as pd
import pyarrow.parquet as pq

from sparkugc.cli import main
from sparkugc.cli.arguments import DATED


def command(name, conf, *rest, date="2024-01-01", **settings):
    overrides = [part for key, value in settings.items() for part in ("--set", f"{key.replace('__', '.')}={value}")]
    return main([name, str(conf), *rest, *(["--date", date] if name in DATED else []), *overrides])


def current(out):
    return json.loads((out / "current.json").read_text())


def latest(out, table):
    return pd.concat(pd.read_parquet(out / file) for file in current(out)["tables"][table]["files"])


def lists_on(out, day, table="recommendations"):
    lists = pd.read_parquet(out / f"{table}/run_date={day}").drop(columns="run_id")
    return lists.sort_values(list(lists.columns[:2]), ignore_index=True)


def run_on(out, day):
    """The last row of `runs` for the date."""
    files = (out / f"runs/run_date={day}").glob("*.parquet")
    return pd.Series(
        max((pq.read_table(file, partitioning=None).to_pylist()[0] for file in files), key=itemgetter("finished_at"))
    )
