"""What the settings that limit the work save on a timed site's cold night, and what a backfill's dates take."""

import shutil

import pandas as pd

from benchmarks.processes import measure, sparkugc

STAGES = ("read", "role_similarity", "cooccurrence", "train", "pool", "recommend")


def main(site, options):
    conf, output = site.conf("limits", options.models[0]), site.output("limits")
    users = pd.read_parquet(site.data / "train.parquet", columns=["user_id"]).drop_duplicates()
    users.sample(frac=0.1, random_state=0).to_parquet(targets := site.work / "targets.parquet", index=False)
    limits = {
        "recommend.active_days": 1,
        "input.target_users.path": str(targets),
        "recommend.max_age_days": 7,
        "train.window_days": 30,
    }

    def run(name, command, *rest, **settings):
        shutil.rmtree(output, ignore_errors=True)
        print(f"{name}: {measure(sparkugc(site, command, conf, *rest, **settings)).seconds:.1f} s")
        for night in pd.read_parquet(output / "runs").sort_values("started_at").itertuples():
            stages = ", ".join(f"{stage} {dict(night.stage_seconds).get(stage, 0):.1f}" for stage in STAGES)
            print(f"  {night.pairs:,} pairs, {night.lists:,} lists: {stages}", flush=True)

    for setting, value in limits.items():
        run(setting, "run", *site.date_option, **{setting: value})
    first, second = site.nights()
    conf = second.conf("limits", options.models[0])
    run("backfill, without limits", "backfill", "--from", first.date_option[1], "--to", second.date_option[1])
