"""A timed site's cold and warm night, with and without a category, tags and an embedding for each item."""

import shutil
from dataclasses import replace

from benchmarks.runs import run_night
from benchmarks.timed import CONTENT_COLUMNS


def main(site, options):
    warm = []
    for columns in ((), CONTENT_COLUMNS):
        shutil.rmtree(site.output("blend"), ignore_errors=True)
        for night, name in zip(site.nights(), ("a cold night", "a warm night"), strict=True):
            described = [
                f"input.items.path={night.data / 'described.parquet'}",
                *(f"input.items.{each}={each}" for each in columns),
            ]
            night = replace(night, overrides=[*night.overrides, *(described if columns else ())])
            seconds, _ = run_night(
                night, "blend", f"{name} {'with' if columns else 'without'} content", site.work / "events"
            )
        warm.append(seconds)
    print(f"With content, the warm night takes {warm[1] / warm[0]:.2f} times as long.")
