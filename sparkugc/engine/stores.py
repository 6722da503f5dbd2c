"""Where an engine's kept results lie."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4

from pyspark import SparkFiles
from pyspark.sql import DataFrame, SparkSession

from sparkugc.engine.session import drop_checkpoint

# Deleting takes about a second for each gigabyte, for which no task should wait.
deleter = ThreadPoolExecutor(1)


@dataclass(frozen=True, eq=False)
class Kept:
    """A folder that tasks can open by its path, or else a frame."""

    name: str
    folder: Path | None
    # Called at first use, so that a resumed run never looks for a result that has been freed.
    read: Callable[[], DataFrame]

    @cached_property
    def frame(self) -> DataFrame:
        return self.read()


class Store:
    """In the executors, so nothing is found by a later application."""

    outlasts_engine = False

    def local_folder(self, name: str) -> Path | None:
        return None

    def write(self, name: str, frame: DataFrame) -> DataFrame:
        return frame.localCheckpoint()

    def read(self, name: str) -> DataFrame:
        raise KeyError(name)

    def delete(self, kept: Kept) -> None:
        drop_checkpoint(kept.frame)

    def record(self, name: str, content: Any) -> None:
        """Says that the result of this name is finished, and outlasts the result."""

    def recorded(self, name: str) -> Any:
        return None


class ScratchFolder(Store):
    """In Spark's own scratch space, which it deletes when it stops."""

    def local_folder(self, name: str) -> Path:
        return Path(SparkFiles.getRootDirectory(), f"sparkugc-{uuid4().hex}")

    def delete(self, kept: Kept) -> None:
        deleter.submit(shutil.rmtree, str(kept.folder), ignore_errors=True)


def temporary_store(spark: SparkSession) -> Store:
    """Only in local mode do tasks share the driver's disk, and only the JVM can encrypt what it puts there."""
    is_encrypted = spark.conf.get("spark.io.encryption.enabled", "false") != "false"
    return (
        ScratchFolder() if str(spark.sparkContext.master).partition("[")[0] == "local" and not is_encrypted else Store()
    )


def finish_deleting() -> None:
    deleter.submit(int).result()
