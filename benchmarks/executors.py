"""The same run on one executor and on two, each a process with one core."""

import os
import shutil

from benchmarks.processes import measure, sparkugc

MEMORY_MB = 4096


def main(site, options):
    found, cores = [], sorted(os.sched_getaffinity(0))
    for count in (1, 2):
        shutil.rmtree(site.output("executors"), ignore_errors=True)
        properties = {"spark.master": f"local-cluster[{count},1,{MEMORY_MB}]", "spark.executor.memory": f"{MEMORY_MB}m"}
        job = sparkugc(site, "run", site.conf("executors", options.models[-1]), *site.date_option, **properties)
        # Left free, one executor's JVM and its Python would take a core each. The driver shares the executors' cores.
        run = measure(["taskset", "--cpu-list", ",".join(map(str, cores[:count])), *job])
        found.append({name: end - start for name, start, end in run.stages} | {"all": run.seconds})
    for name in ("read", "role_similarity", "train", "recommend", "all"):
        one, two = (each.get(name, float("nan")) for each in found)
        print(f"{name}: {one:.1f} s and {two:.1f} s, {one / two:.2f} times as fast")
