"""Batch recommendations for sites whose users both consume and create."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparkugc.errors import InputError, SparkugcError

if TYPE_CHECKING:
    from sparkugc.pipeline.api import Community
    from sparkugc.pipeline.erase import erase

__all__ = ["Community", "InputError", "SparkugcError", "erase"]

# It is about pandas UDFs and the pandas API on Spark. Tasks here exchange Arrow batches, which work with any pandas.
warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)


def __getattr__(name: str) -> Any:
    # Imported late, so that the numeric code works on a machine without Spark.
    if module := {"Community": "api", "erase": "erase"}.get(name):
        return getattr(import_module(f"sparkugc.pipeline.{module}"), name)
    raise AttributeError(name)
