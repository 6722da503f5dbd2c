"""Batch recommendations for sites whose users both consume and create."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparkugc.errors import InputError, SparkugcError

if TYPE_CHECKING:
    from sparkugc.pipeline.api import Community
    from sparkugc.pipeline.erase import erase
    from sparkugc.pipeline.export import export
    from sparkugc.pipeline.report import report
    from sparkugc.pipeline.show import show

__all__ = ["Community", "InputError", "SparkugcError", "erase", "export", "report", "show"]

# It is about pandas UDFs and the pandas API on Spark. Tasks here exchange Arrow batches, which work with any pandas.
warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)


def __getattr__(name: str) -> Any:
    # Imported late, so that the numeric code works on a machine without Spark.
    if name in __all__:
        return getattr(import_module(f"sparkugc.pipeline.{'api' if name == 'Community' else name}"), name)
    raise AttributeError(name)
