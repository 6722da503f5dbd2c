"""Erasing 100 users from seven nights, against one cold night. Six of the nights are copies of that one's files."""

import json
import os
import shutil
from datetime import date, timedelta

import pandas as pd

from benchmarks.processes import measure, sparkugc
from benchmarks.runs import run_night

USERS, NIGHTS = 100, 7


def main(site, options):
    output = site.output("blend")
    shutil.rmtree(output, ignore_errors=True)
    night, _ = run_night(site, "blend", "a cold night", site.work / "events")
    manifest = json.loads((output / "current.json").read_text())
    ((day, tables),), run = manifest["dates"].items(), manifest["run_id"]
    for back in range(1, NIGHTS):
        earlier, copy = str(date.fromisoformat(day) - timedelta(days=back)), f"{run[:-8]}{back:08}"
        shutil.copytree(output / "_runs" / run, output / "_runs" / copy)
        manifest["dates"][earlier] = {name: entry | {"run_id": copy} for name, entry in tables.items()}
        for name in tables.keys() - {"model"}:
            shutil.copytree(
                output / "_runs" / copy / name, output / name / f"run_date={earlier}", copy_function=os.link
            )
    (output / "current.json").write_text(json.dumps(manifest))
    users = pd.read_parquet(output / "coverage" / f"run_date={day}", columns=["user_id"])
    users.sample(USERS, random_state=options.seed).to_parquet(erased := site.work / "erased.parquet", index=False)
    found = measure(sparkugc(site, "erase", site.conf("blend"), **{"input.erased_users.path": str(erased)}))
    print(f"{found.printed}It takes {found.seconds:.1f} s, which is {found.seconds / night:.2f} of the cold night.")
