"""DataFrames that a computation holds in the executors: input, rules, and the tables of an evaluation."""

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkugc.engine.session import drop_checkpoint


class Frames:
    def __init__(self, spark: SparkSession, broadcast_rows: int) -> None:
        self.spark, self.broadcast_rows = spark, broadcast_rows
        self._kept: dict[int, DataFrame] = {}
        self._cached: list[DataFrame] = []

    def scope(self) -> Frames:
        """For a computation that frees its own frames."""
        return Frames(self.spark, self.broadcast_rows)

    def keep(self, frame: DataFrame) -> DataFrame:
        """Compute now, and cut the lineage."""
        kept = frame.localCheckpoint()
        self._kept[id(kept)] = kept
        return kept

    def cache(self, frame: DataFrame) -> DataFrame:
        """Compute now, and keep the lineage, so that a lost executor loses nothing."""
        self._cached.append(frame.persist())
        frame.count()
        return frame

    def release(self, *frames: DataFrame) -> None:
        for frame in frames:
            drop_checkpoint(self._kept.pop(id(frame)))

    def close(self) -> None:
        self.release(*self._kept.values())
        while self._cached:
            self._cached.pop().unpersist()

    def lookup(self, frame: DataFrame, rows: int) -> DataFrame:
        """The smaller side of a join, broadcast only below a fixed size."""
        return F.broadcast(frame) if rows <= self.broadcast_rows else frame.hint("merge")
