"""PySpark's daemon, with training's libraries loaded before it forks the workers. They take seconds to import."""

import gc
import os
import runpy
from importlib import import_module

if __name__ == "__main__":
    # A process that forks must have no second thread.
    os.environ["JE_ARROW_MALLOC_CONF"] = "background_thread:false"
    for module in ("engine.workers", "models.factors.partition", "models.registry"):
        import_module(f"sparkugc.{module}")
    gc.freeze()
    runpy.run_module("pyspark.daemon", run_name="__main__")
