"""Running a command in the tests' own session, and reading what it published."""

import json

import pandas as pd

from sparkugc.cli import main


def command(name, conf, *rest, date="2024-01-01", **settings):
    overrides = [part for key, value in settings.items() for part in ("--set", f"{key.replace('__', '.')}={value}")]
    return main([name, str(conf), *rest, "--date", date, *overrides])


def current(out):
    return json.loads((out / "current.json").read_text())


def latest(out, table):
    return pd.concat(pd.read_parquet(out / file) for file in current(out)["tables"][table]["files"])
