"""PySpark's daemon, with the tasks' modules loaded before it forks the workers. They take seconds to import."""

import gc
import os
import runpy
from importlib import import_module

PRELOADED = "SPARKUGC_PRELOADED"

if __name__ == "__main__":
    # A process that forks must have no second thread.
    os.environ["JE_ARROW_MALLOC_CONF"] = "background_thread:false"
    for module in os.environ.get(PRELOADED, "").split():
        import_module(module)
    gc.freeze()
    runpy.run_module("pyspark.daemon", run_name="__main__")
