"""What does not follow the log: a small run against a bare Spark job, and the bytes that more task slots move."""

import shutil
import sys
from statistics import median

from benchmarks.processes import event_log, measure, sparkugc

REPEATS = 3


def main(site, options):
    def night(events=None, **properties):
        shutil.rmtree(site.output("overheads"), ignore_errors=True)
        return measure(
            sparkugc(site, "run", site.conf("overheads", options.models[0]), *site.date_option, **properties), events
        )

    bare = [sys.executable, "-m", "benchmarks.bare_job", site.data, site.output("bare")]
    ours, theirs = map(median, zip(*((night().seconds, measure(bare).seconds) for _ in range(REPEATS)), strict=True))
    print(f"a run: {ours:.1f} s; a bare job: {theirs:.1f} s; {ours / theirs:.2f} times as long", flush=True)

    events, moved = site.work / "events", []
    for slots in (2, 64):
        declared = dict.fromkeys(("spark.default.parallelism", "spark.sql.shuffle.partitions"), slots)
        moved.append(night(events, **event_log(events), **declared).shuffled())
    few, many = moved
    print(f"shuffled with 2 slots: {few:,} MB; with 64: {many:,} MB; {many / max(few, 1):.2f} times as much")
