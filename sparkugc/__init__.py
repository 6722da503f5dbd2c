"""Batch recommendations for sites whose users both consume and create."""

import warnings
from typing import TYPE_CHECKING, Any

from sparkugc.errors import InputError, SparkugcError

if TYPE_CHECKING:
    from sparkugc.pipeline.api import Community

__all__ = ["Community", "InputError", "SparkugcError"]

# It is about pandas UDFs and the pandas API on Spark. Tasks here exchange Arrow batches, which work with any pandas.
warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)


def __getattr__(name: str) -> Any:
    # Imported late, so that the numeric code works on a machine without Spark.
    if name == "Community":
        from sparkugc.pipeline.api import Community

        return Community
    raise AttributeError(name)
