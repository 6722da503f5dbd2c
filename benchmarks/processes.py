"""A command in a process of its own: its time, and for each stage its peak memory and disk, shuffled bytes and jobs."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

KINDS = ("driver", "JVM", "task")
# Between two looks at the scratch folders, which cost the measured cores a little each.
DISK_SECONDS = 2


@dataclass
class Measured:
    seconds: float = 0
    printed: str = ""
    stages: list = field(default_factory=list)  # name, start, end
    memory: list = field(default_factory=list)  # time, bytes by kind
    shuffles: list = field(default_factory=list)  # time, bytes
    disk: list = field(default_factory=list)  # time, bytes
    jobs: list = field(default_factory=list)  # the time at which each Spark job began
    tasks: list = field(default_factory=list)  # stage, start, end

    def peaks(self, start=0, end=float("inf")):
        sampled = [sizes for at, sizes in self.memory if start <= at <= end + 0.5]
        return [max((sizes[kind] for sizes in sampled), default=0) >> 20 for kind in KINDS]

    def shuffled(self, start=0, end=float("inf")):
        return sum(size for at, size in self.shuffles if start <= at < end) >> 20

    def print_stages(self):
        """Stages that ran beside each other share their other figures."""
        print(
            f"  {'':<48}{'seconds':>8}",
            *(f"{name + ' MB':>11}" for name in (*KINDS, "shuffle", "disk")),
            f"{'jobs':>11}",
        )
        for name, start, end in [*self.stages, ("all", time.time() - 10**9, float("inf"))]:
            disk = max((size for at, size in self.disk if start <= at <= end + DISK_SECONDS), default=0) >> 20
            jobs = sum(start <= at < end for at in self.jobs)
            figures = (f"{size:>11,}" for size in (*self.peaks(start, end), self.shuffled(start, end), disk, jobs))
            print(f"  {name:<48}{min(end - start, self.seconds):>8.1f}", *figures)


def event_log(folder):
    """Spark properties under which `measure` can count the shuffled bytes."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    properties = {"enabled": "true", "dir": str(folder), "compress": "false", "rolling.enabled": "false"}
    return {f"spark.eventLog.{name}": value for name, value in properties.items()}


def measure(arguments, events=None, scratch=()):
    """`scratch` has the folders of its intermediate results."""
    found, started = Measured(), time.time()
    job = subprocess.Popen(list(map(str, arguments)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    threading.Thread(target=_watch, args=(job, found.memory), daemon=True).start()
    threading.Thread(target=_watch_disk, args=(job, scratch, found.disk), daemon=True).start()
    for line in job.stdout:
        found.printed += line
        if os.environ.get("VERBOSE"):
            print(line, end="", file=sys.stderr)
        if done := re.search(r"\d\d (.+): done in (.*) s", line):
            found.stages.append((done[1], time.time() - float(done[2]), time.time()))
    if job.wait():
        sys.exit(found.printed[-5000:])
    found.seconds = time.time() - started
    for file in events.iterdir() if events else ():
        lines = file.read_text().splitlines()
        tasks, jobs = (
            [json.loads(line) for line in lines if f"SparkListener{kind}" in line[:40]]
            for kind in ("TaskEnd", "JobStart")
        )
        found.jobs += [job["Submission Time"] / 1000 for job in jobs]
        found.tasks += [
            (task["Stage ID"], *(task["Task Info"][f"{end} Time"] / 1000 for end in ("Launch", "Finish")))
            for task in tasks
        ]
        found.shuffles += [
            (
                task["Task Info"]["Finish Time"] / 1000,
                task["Task Metrics"]["Shuffle Write Metrics"]["Shuffle Bytes Written"],
            )
            for task in tasks
            if "Task Metrics" in task
        ]
    return found


def sparkugc(site, command, conf, *rest, **properties):
    changes = [*site.overrides, *(f"{name}={json.dumps(value)}" for name, value in properties.items())]
    return [
        sys.executable,
        "-m",
        "sparkugc",
        command,
        conf,
        *rest,
        *(part for each in changes for part in ("--set", each)),
    ]


def _watch_disk(job, folders, samples):
    while folders and job.poll() is None:
        # Files come and go while they are counted, which du complains of.
        sizes = subprocess.run(["du", "-sk", *folders], capture_output=True, text=True, check=False).stdout
        samples.append((time.time(), sum(int(line.split()[0]) << 10 for line in sizes.splitlines())))
        time.sleep(DISK_SECONDS)


def _watch(job, samples):
    while job.poll() is None:
        with suppress(psutil.Error):
            driver = psutil.Process(job.pid)
            sizes = Counter(driver=driver.memory_info().rss)
            for child in driver.children(recursive=True):
                # Between its fork and the start of a helper program, a copy of the JVM has another name.
                sizes |= Counter(
                    {"task" if "python" in os.path.basename(child.exe()) else "JVM": child.memory_info().rss}
                )
            samples.append((time.time(), sizes))
        time.sleep(0.5)
