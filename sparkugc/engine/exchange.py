"""Running numeric steps as ordinary Spark stages, joined by shuffles."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby
from typing import Any, Protocol

import numpy as np
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import (
    BinaryType,
    BooleanType,
    DataType,
    DoubleType,
    FloatType,
    IntegerType,
    LongType,
    StructField,
    StructType,
)

from sparkugc.engine.blocks import STREAMED, Arrays, Block, Step
from sparkugc.engine.session import drop_checkpoint, task_slots
from sparkugc.engine.tasks import Task, read_blocks, read_rows
from sparkugc.engine.wire import BLOCK_SCHEMA, decode_block, encode_block, to_batches

RowStep = Callable[[int, Arrays], Iterable[Block]]
TableStep = Callable[[int, Iterable[Block]], Iterable[Arrays]]

COLUMN_TYPES: dict[str, DataType] = {
    "bool": BooleanType(),
    "int": IntegerType(),
    "long": LongType(),
    "float": FloatType(),
    "double": DoubleType(),
    "vector": BinaryType(),
}


class DurableResults(Protocol):
    """A place for intermediate results outside the executors."""

    slots: int

    def keep(self, frame: DataFrame) -> DataFrame: ...
    def discard(self, frame: DataFrame) -> None: ...
    def remember(self, compute: Callable[[], Any]) -> Any: ...
    def branch(self, name: str | None = None) -> DurableResults: ...


class Cluster:
    """A session, with the intermediate results that one computation keeps: in `durable`, or else in the executors."""

    def __init__(self, spark: SparkSession, broadcast_rows: int, durable: DurableResults | None = None) -> None:
        self.spark, self.broadcast_rows, self.durable = spark, broadcast_rows, durable
        self._kept: dict[int, DataFrame] = {}
        self._cached: list[DataFrame] = []

    @property
    def slots(self) -> int:
        return self.durable.slots if self.durable else task_slots(self.spark)

    def branch(self) -> Cluster:
        """For a computation that may run beside this one, and frees its own results."""
        return Cluster(self.spark, self.broadcast_rows, self.durable and self.durable.branch())

    def beside(self, name: str | None = None) -> Cluster:
        """For another thread, whose results last as long as this one's. Any thread may ask for one by name."""
        other = copy(self)
        other.durable = self.durable and self.durable.branch(name)
        return other

    def broadcasting(self, rows: int) -> Cluster:
        """The same cluster, with another limit."""
        other = copy(self)
        other.broadcast_rows = rows
        return other

    def keep(self, frame: DataFrame) -> DataFrame:
        """Compute now, and cut the lineage, so that many rounds do not grow the plan."""
        if self.durable:
            return self.durable.keep(frame)
        kept = frame.localCheckpoint()
        self._kept[id(kept)] = kept
        return kept

    def cache(self, frame: DataFrame) -> DataFrame:
        """Compute now, and keep the lineage."""
        self._cached.append(frame.persist())
        frame.count()
        return frame

    def release(self, *frames: DataFrame) -> None:
        """Durable results stay, for a run that resumes this one."""
        for frame in () if self.durable else frames:
            drop_checkpoint(self._kept.pop(id(frame)))

    def close(self) -> None:
        self.release(*self._kept.values())
        while self._cached:
            self._cached.pop().unpersist()

    def lookup(self, frame: DataFrame, rows: int) -> DataFrame:
        """The smaller side of a join, broadcast only below a fixed size."""
        return F.broadcast(frame) if rows <= self.broadcast_rows else frame.hint("merge")


def gather(frame: DataFrame, to: Column, parts: int, step: RowStep) -> DataFrame:
    """Bring each part's rows into one task, as arrays in no particular order, and run the step."""
    routed = route(frame.withColumn("to", to.cast("int")), parts)
    return routed.mapInArrow(Task(read_rows, step, encode_block), BLOCK_SCHEMA)


def pack(frame: DataFrame, to: Column, parts: int, kind: str) -> DataFrame:
    """Each part's rows as one block. A part without rows has no block."""
    return gather(frame, to, parts, partial(_as_block, kind))


def exchange(step: Step, parts: int, *inputs: DataFrame, streamed: Sequence[DataFrame] = ()) -> DataFrame:
    """Run the step on the blocks addressed to each part.

    The `streamed` blocks go to every part. They follow its own blocks in the order
    of their senders, and are decoded one at a time, so a task never holds them all.
    """
    return _deliver(parts, inputs, streamed).mapInArrow(Task(read_blocks, step, encode_block), BLOCK_SCHEMA)


def tabulate(
    step: TableStep, schema: StructType, parts: int, *inputs: DataFrame, streamed: Sequence[DataFrame] = ()
) -> DataFrame:
    """Like `exchange`, for a step that gives the columns of a table."""
    write = partial(to_batches, schema=to_arrow_schema(schema))
    return _deliver(parts, inputs, streamed).mapInArrow(Task(read_blocks, step, write), schema)


def rows_of(blocks: DataFrame, schema: StructType, parts: int) -> DataFrame:
    """The reverse of `pack`."""
    return tabulate(_as_rows, schema, parts, blocks)


@dataclass(frozen=True)
class OnSpark:
    """An `Exchange` in which each step is a stage, and a shuffle carries its blocks to the next."""

    cluster: Cluster
    parts: int

    def run(self, step: Step, *inputs: DataFrame, streamed: Sequence[DataFrame] = ()) -> DataFrame:
        return exchange(step, self.parts, *inputs, streamed=streamed)

    def keep(self, blocks: DataFrame) -> DataFrame:
        return self.cluster.keep(blocks)

    def release(self, blocks: DataFrame) -> None:
        (self.cluster.durable.discard if self.cluster.durable else self.cluster.release)(blocks)

    def only(self, blocks: DataFrame, *kinds: str) -> DataFrame:
        return only(blocks, *kinds)

    def collect(self, blocks: DataFrame) -> list[Block]:
        if not self.cluster.durable:
            return collect_blocks(blocks)

        def plain() -> list[Any]:
            return [
                (b.to, b.kind, b.sender, {name: a.tolist() for name, a in b.arrays.items()})
                for b in collect_blocks(blocks)
            ]

        remembered = self.cluster.durable.remember(plain)
        return [
            Block(to, kind, sender, {name: np.array(a) for name, a in arrays.items()})
            for to, kind, sender, arrays in remembered
        ]


def table_schema(**types: str) -> StructType:
    """A schema from names such as `int`, built without a running session."""
    return StructType([StructField(name, COLUMN_TYPES[kind]) for name, kind in types.items()])


def every_part(parts: int) -> Column:
    """Repeats a row with each part's number."""
    return F.explode(F.sequence(F.lit(0), F.lit(parts - 1)))


def only(blocks: DataFrame, *kinds: str) -> DataFrame:
    return blocks.where(F.col("kind").isin(*kinds))


def collect_blocks(blocks: DataFrame) -> list[Block]:
    """Bring blocks to the driver. For summaries of a fixed size only."""
    pieces = sorted(blocks.collect())
    return [
        decode_block(to, kind, sender, bytearray().join(piece.payload for piece in same))
        for (to, kind, sender), same in groupby(pieces, key=lambda piece: piece[:3])
    ]


def route(frame: DataFrame, parts: int) -> DataFrame:
    """One Spark partition for each value of `to`. Hashing it would leave tasks idle."""
    return frame.repartitionById(parts, "to")


def _deliver(parts: int, inputs: Sequence[DataFrame], streamed: Sequence[DataFrame]) -> DataFrame:
    frames = list(inputs)
    if streamed:
        stream = reduce(DataFrame.unionByName, streamed)
        frames.append(stream.withColumn("to", every_part(parts)).withColumn("sender", F.col("sender") + STREAMED))
    routed = route(reduce(DataFrame.unionByName, frames), parts)
    return routed.sortWithinPartitions("to", "sender", "kind", "piece")


def _as_block(kind: str, part: int, rows: Arrays) -> list[Block]:
    return [Block(part, kind, part, rows)]


def _as_rows(part: int, inbox: Iterable[Block]) -> Iterable[Arrays]:
    return (block.arrays for block in inbox)
