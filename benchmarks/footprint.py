"""Each stage of one `sparkugc run`: its time, and the peak memory of the driver's Python and of any one Python worker.

python -m benchmarks.footprint CONF.toml [--set key=value]...
"""

import re
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from sparkugc.config.loading import load_settings


def size_of(folder):
    total = 0
    for file in folder.rglob("*.parquet"):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def watch(job, output, peaks):
    while job.poll() is None:
        with suppress(psutil.Error, FileNotFoundError):
            driver = psutil.Process(job.pid)
            workers = [child for child in driver.children(recursive=True) if child.name() != "java"]
            now = {
                "driver": driver.memory_info().rss,
                "worker": max((worker.memory_info().rss for worker in workers), default=0),
                "_work": size_of(output / "_work"),
            }
            peaks |= Counter(now)
        time.sleep(0.3)


if __name__ == "__main__":
    output, peaks = Path(load_settings(sys.argv[1], sys.argv[3::2]).output.path), Counter()
    started = time.perf_counter()
    job = subprocess.Popen([sys.executable, "-m", "sparkugc", "run", *sys.argv[1:]], stderr=subprocess.PIPE, text=True)
    threading.Thread(target=watch, args=(job, output, peaks), daemon=True).start()
    for line in job.stderr:
        if done := re.search(r" ([\w ]+): done in (.*)", line):
            print(
                f"{done[1]:<24}{done[2]:>9}", *(f"{name} {size >> 20} MB" for name, size in peaks.items()), flush=True
            )
            peaks.clear()
    print(f"status {job.wait()}, {time.perf_counter() - started:.0f} s, published {size_of(output / '_runs') >> 20} MB")
