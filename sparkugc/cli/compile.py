"""`compile`: the numeric loops to machine code, and Spark's classes into an archive, ahead of the first run."""

import os
import sys
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from tempfile import TemporaryDirectory

from sparkugc.engine.class_archive import record_classes
from sparkugc.engine.code_cache import PORTABLE
from sparkugc.engine.signatures import compile_loop, recorded
from sparkugc.progress import log

# Each one imports torch, and more of them would mostly wait for the loops that all others call.
MOST_PROCESSES = 8


def main(options: Namespace) -> None:
    if options.portable:
        os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"] = PORTABLE
    log.info("Compiling %d loops.", len(loops := recorded()))
    with ProcessPoolExecutor(min(os.process_cpu_count() or 1, MOST_PROCESSES), get_context("spawn")) as pool:
        list(pool.map(compile_loop, loops, loops.values()))
    # The archive fits only this Java and this folder, so a portable install has no use for it, and needs no Java.
    if not options.portable:
        log.info("Running the demo, to archive the classes that Spark loads.")
        with TemporaryDirectory() as folder:
            record_classes([sys.executable, "-m", "sparkugc", "demo", folder])
    log.info("Compiled.")
