"""A refresh at noon after a timed site's night, from the start of the process."""

import shutil

import pandas as pd

from benchmarks.processes import event_log, measure, sparkugc
from benchmarks.runs import run_peer


def main(site, options):
    # The next night's files also have the day that is to be refreshed.
    later, (_, day), events = site.nights()[1], site.date_option, site.work / "events"
    conf, output = later.conf("refresh", options.models[0]), site.output("refresh")
    shutil.rmtree(output, ignore_errors=True)
    print(f"the night: {measure(sparkugc(site, 'run', conf, '--date', day)).seconds:.1f} s")
    times = []
    # The third deletes the first one's files, and so grades its lists.
    for hour, settings in {12: {}, 13: {"refresh.active_days": 1}, 14: {}}.items():
        found = measure(
            sparkugc(site, "refresh", conf, "--at", f"{day}T{hour}:00", **settings, **event_log(events)), events
        )
        run = pd.read_parquet(output / "runs").sort_values("started_at").iloc[-1]
        work = f"a refresh {settings or ''} of {run.lists:,} lists, after {run.events:,} events"
        print(f"at {hour}:00, {work}: {found.seconds:.1f} s")
        found.print_stages()
        times.append(found.seconds)
    for peer in options.peers:
        print(f"  a refresh is {run_peer(site, peer, options)[0] / times[0]:.2f} times as fast")
