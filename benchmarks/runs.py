"""Whole runs, from Parquet to Parquet, with the start of the process."""

import json
import shutil

import pandas as pd

from benchmarks.peers import python_for
from benchmarks.processes import event_log, measure, sparkugc
from benchmarks.replay import seconds_on


def run_night(site, model, name, events):
    """Its seconds, and each tested user's nDCG@10."""
    output, scratch = site.output(model), site.work / "scratch"
    properties = event_log(events) | {"spark.local.dir": str(scratch)}
    job = sparkugc(site, "run", site.conf(model), *site.date_option, **properties)
    found = measure(job, events, [scratch, output / "_work"])
    run = pd.read_parquet(output / "runs").sort_values("started_at").iloc[-1]
    lists = pd.read_parquet(
        output / f"recommendations/run_date={run.run_date}",
        columns=["user_id", "rank", "item_id", "creator_id"],
        filters=[("rank", "<=", 10)],
    )
    quality = site.ndcg_at_10(lists)
    print(f"{name} on {run.users:,} users, {run['items']:,} items and {run.pairs:,} pairs:", end=" ")
    print(f"{found.seconds:.1f} s, nDCG@10 {quality.mean():.4f} ± {quality.sem():.4f}")
    print(f"  the top 10s show {lists.item_id.nunique():,} items of {lists.creator_id.nunique():,} creators")
    print("  chose", ", ".join(f"{name} {value:.3g}" for name, value in [*run.chosen, *run.approximations]))
    found.print_stages()
    on_64 = seconds_on(64, found.tasks, found.seconds)
    print(
        f"  its tasks, dealt out over 64 cores, take {on_64:.0f} s: {found.seconds / on_64:.1f} times as fast",
        flush=True,
    )
    return found.seconds, quality


def run_peer(site, peer, options):
    """Its seconds, and each tested user's nDCG@10."""
    events = site.work / "events"
    job = [python_for(peer), "-m", "benchmarks.peers", peer, site.data, site.output(peer), options.sampled_users]
    found = measure([*job, json.dumps(event_log(events))], events)
    times, theirs = json.loads(found.printed.splitlines()[-1]), site.ndcg_at_10(site.output(peer))
    seconds = found.seconds + times.pop("unmeasured", 0)
    print(f"{peer}: {seconds:.1f} s, nDCG@10 {theirs.mean():.4f} on {len(theirs):,} users; {times}")
    print(f"  peak {sum(found.peaks()):,} MB, shuffled {found.shuffled():,} MB")
    return seconds, theirs


def main(site, options):
    events, ours = site.work / "events", {}
    for model in options.models:
        shutil.rmtree(site.output(model), ignore_errors=True)
        for night, name in zip(
            site.nights()[: 1 if options.cold_only else None], (model, f"{model}'s warm night"), strict=False
        ):
            ours[name] = run_night(night, model, name, events)

    for peer in options.peers:
        seconds, theirs = run_peer(site, peer, options)
        for model, (own, quality) in ours.items():
            # A warm night is graded on another day.
            graded = f", with {quality[theirs.index].mean():.4f} on those" if model in options.models else ""
            print(f"  {model} is {seconds / own:.2f} times as fast{graded}", flush=True)
