"""The experiments of docs/experiments.md, through the commands `tune` and `evaluate`.

python -m benchmarks.sources EXPERIMENT DATA OUTPUT

DATA holds train.parquet and, except for `slides`, items.parquet. For `own_items` it holds a raw
log: interactions.parquet and items.parquet.
"""

import argparse
import tomllib
from pathlib import Path

import tomli_w

from sparkugc.cli import main

CONF = Path(__file__).parents[1] / "conf"
FACTOR_MODELS = ["bpr", "vista", "fm", "cprec", "nbcprec", "abcprec_h1", "abcprec_h2"]


def sparkugc(command, settings, data, output, log="train"):
    sources = {"interactions": {"path": str(data / f"{log}.parquet")}}
    if (data / "items.parquet").exists():
        sources["items"] = {"path": str(data / "items.parquet")}
    output.mkdir(parents=True, exist_ok=True)
    (output / "conf.toml").write_text(tomli_w.dumps(settings | {"input": sources, "output": {"path": str(output)}}))
    if status := main([command, str(output / "conf.toml")]):
        raise SystemExit(status)


def shipped(name):
    return tomllib.loads((CONF / name).read_text())


def table(data, output, options):
    """The paper's protocol with the default trainer. Every model gets the same search, at K = 50."""
    settings = {
        "model": {"dimensions": 50},
        "evaluate": {"protocol": "leave_one_out", "models": ["popularity", *FACTOR_MODELS], "repeats": options.repeats},
        "tune": {"models": FACTOR_MODELS, "trials": options.trials, "minutes": 600},
    }
    sparkugc("tune", settings, data, output)
    tuned = tomllib.loads((output / "tuned.toml").read_text())
    sparkugc("evaluate", tuned, data, output)
    if others := [size for size in options.dimensions if size != 50]:
        tuned["evaluate"] |= {"dimensions": others, "repeats": 1, "exhibits": False}
        sparkugc("evaluate", tuned, data, output / "other-sizes")


def own_items(data, output, options):
    models = ["bpr", "nbcprec", "abcprec_h1", "abcprec_h2"]
    evaluate = {"protocol": "leave_one_out", "models": models, "dimensions": options.dimensions, "repeats": 1}
    for counted in (False, True):
        settings = {"train": {"own_items": counted}, "evaluate": evaluate}
        sparkugc("evaluate", settings, data, output / str(counted).lower(), log="interactions")


def slides(data, output, options):
    sparkugc("evaluate", shipped("movielens.toml"), data, output)


EXPERIMENTS = {experiment.__name__: experiment for experiment in (table, own_items, slides)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--dimensions", type=int, nargs="+", default=[50])
    parser.add_argument("--trials", type=int, default=6, help="for each model of `table`")
    parser.add_argument("--repeats", type=int, default=5, help="of `table` at K = 50; other sizes have one")
    options = parser.parse_args()
    EXPERIMENTS[options.experiment](options.data, options.output, options)
