"""What runs in a Python worker around a numeric step."""

import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from zipimport import zipimporter

import pyarrow as pa
from pyspark import TaskContext

Batches = Iterable[pa.RecordBatch]

# Of one task. Their numbers must fit 32 bits.
MOST_CHUNKS = 1024
_modules_when_settled = 0


def as_task(work: Callable[[Batches], Batches], batches: Batches) -> Iterator[pa.RecordBatch]:
    _claim_resources()
    yield from work(batches)
    _settle_worker()


def chunked(task: int, batches: Batches, most_bytes: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    """A task's rows in pieces of about this size, each with a number that no other task's has."""
    held, size, number = [], 0, task * MOST_CHUNKS
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size >= most_bytes and (number + 1) % MOST_CHUNKS:
            yield number, pa.concat_batches(held)
            held, size, number = [], 0, number + 1
    if held:
        yield number, pa.concat_batches(held)


def _claim_resources() -> None:
    """Keep to the cores and the GPU that Spark gave this task."""
    context = TaskContext.get()
    if context is None:
        return
    threads = max(1, int(context.cpus()))
    # Libraries that load later read these. Spark itself sets only the first.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ[name] = str(threads)
    if len(sys.modules) != _modules_when_settled:
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads)
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(threads)
    if gpu := context.resources().get("gpu"):
        os.environ["SPARKUGC_GPU"] = gpu.addresses[0]


def _settle_worker() -> None:
    """Spare the worker's next task two fixed costs, which exceed the work of a small task.

    Between tasks PySpark collects garbage, which walks all of torch's and numba's objects, and
    has each cached zip importer read its archive's whole directory again.
    """
    global _modules_when_settled
    if len(sys.modules) != _modules_when_settled:
        gc.collect()
        gc.freeze()
        _modules_when_settled = len(sys.modules)
    for path, importer in list(sys.path_importer_cache.items()):
        if isinstance(importer, zipimporter):
            del sys.path_importer_cache[path]
