"""The engine on Spark: a step is a stage of Arrow tasks, a shuffle carries its blocks, and a broadcast shares them."""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, Protocol

import pyarrow as pa
from pyspark import Accumulator, AccumulatorParam, Broadcast, TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from sparkugc import errors
from sparkugc.engine.blocks import DRIVER, Arrays, Block, message, read_message
from sparkugc.engine.engine import Blocks, Engine, InMemory, Program, Shared, Source, Step, by_partition
from sparkugc.engine.serialization import SCHEMA, decode, encode, from_bytes, to_bytes, to_column
from sparkugc.engine.session import drop_checkpoint
from sparkugc.engine.tasks import Batches, as_task

BLOCK_SCHEMA = from_arrow_schema(SCHEMA)
ROWS_PER_BATCH = 16_384

type Reports = dict[tuple[str, int], bytes]
# From the number of a task and its rows.
type Reader = Callable[[int, Batches], Iterable[Block]]
type TableStep = Callable[[int, list[Block]], Iterable[Arrays]]


class Store(Protocol):
    """Where kept results lie. A record says that the result of its name is finished, and outlasts the result."""

    def write(self, name: str, frame: DataFrame) -> DataFrame: ...
    def read(self, name: str, schema: StructType) -> DataFrame: ...
    def delete(self, name: str, frame: Callable[[], DataFrame]) -> None: ...
    def record(self, name: str, content: Any) -> None: ...
    def recorded(self, name: str) -> Any: ...


class Checkpoints:
    """In the executors, so nothing is found by a later application."""

    def write(self, name: str, frame: DataFrame) -> DataFrame:
        return frame.localCheckpoint()

    def read(self, name: str, schema: StructType) -> DataFrame:
        raise KeyError(name)

    def delete(self, name: str, frame: Callable[[], DataFrame]) -> None:
        drop_checkpoint(frame())

    def record(self, name: str, content: Any) -> None:
        return

    def recorded(self, name: str) -> Any:
        return None


@dataclass(eq=False)
class Result:
    """Its frame is planned at first use, so a resumed run never looks for a result that has been freed."""

    plan: Callable[[], DataFrame]
    name: str | None = None  # once it is kept
    channels: Sequence[Accumulator[Reports]] = ()  # for the reports of the steps that have yet to run

    @cached_property
    def frame(self) -> DataFrame:
        return self.plan()


class SparkEngine(Engine):
    def __init__(self, spark: SparkSession, store: Store | None = None, prefix: str = "") -> None:
        self.spark, self._store, self._prefix = spark, store or Checkpoints(), prefix
        self._kept: list[Result] = []
        self._broadcasts: list[Broadcast[list[Block]]] = []
        self._scopes: list[SparkEngine] = []

    def run(self, step: Step, tasks: int, *inputs: Blocks) -> Blocks:
        return self._mapped(partial(_deliver, tasks, inputs), partial(_run_step, step), _channels(inputs))

    def read(self, reader: Reader, frame: DataFrame) -> Blocks:
        """Turn the rows of each of the frame's own partitions into blocks."""
        return self._mapped(lambda: frame, reader, [])

    def tabulate(self, step: TableStep, schema: StructType, tasks: int, *inputs: Blocks) -> DataFrame:
        """Like `run`, for a step that gives the columns of a table. `has_COLUMN` marks the rows that are not null."""
        task = partial(_tabulate, step, to_arrow_schema(schema))
        return _deliver(tasks, inputs).mapInArrow(partial(as_task, task), schema)

    def keep(self, name: str, blocks: Blocks) -> Blocks:
        name = self._prefix + name
        if (reports := self._store.recorded(name)) is None:
            frame = self._store.write(name, _frame(blocks))
            reports = []
            for channel in _channels([blocks]):
                reports += [(*address, b64encode(payload).decode()) for address, payload in channel.value.items()]
                channel.value = {}
            self._store.record(name, reports)
            result = self._holding(Result(lambda: frame, name))
        else:
            result = self._finished(name)
        decoded = (
            Block(DRIVER, kind, sender, from_bytes(bytearray(b64decode(text)))) for kind, sender, text in reports
        )
        return Blocks((Source(result),), tuple(decoded), blocks.figures)

    def release(self, *kept: Blocks) -> None:
        self._free({source.data for blocks in kept for source in blocks.sources}.__contains__)

    def share(self, blocks: Blocks, groups: int = 1) -> Shared:
        frame, loaders = _frame(blocks), []
        for group in range(groups):
            rows = frame.where(F.col("to") % groups == group) if groups > 1 else frame
            self._broadcasts.append(self.spark.sparkContext.broadcast(decode(rows.toArrow().to_batches())))
            loaders.append(partial(_load, self._broadcasts[-1], groups == 1))
        return Shared(loaders)

    def scope(self, name: str) -> SparkEngine:
        self._scopes.append(inner := SparkEngine(self.spark, self._store, f"{self._prefix}{name}/"))
        return inner

    def close(self) -> None:
        self._free(lambda result: True)
        self.unshare()

    def unshare(self) -> None:
        for scope in list(self._scopes):
            scope.unshare()
        while self._broadcasts:
            self._broadcasts.pop().destroy()

    def compute(self, name: str, program: Program, *inputs: Blocks, in_one_task: bool = False) -> Blocks:
        if in_one_task:
            return self._compute_in_one_task(name, program, inputs)
        inner, finished = self.scope(name), f"{self._prefix}{name}"
        if found := self._store.recorded(finished):
            sources = (Source(inner._finished(kept), kinds and tuple(kinds)) for kept, kinds in found["sources"])
            return Blocks(tuple(sources), figures=found["figures"])
        result = program(inner, *inputs)
        described = [(data.name, kinds) for data, kinds in result.sources]
        self._store.record(finished, {"sources": described, "figures": result.figures})
        inner._free(lambda kept: all(kept is not source.data for source in result.sources))
        inner.unshare()
        # As a resumed run would read them.
        return Blocks(result.sources, figures=json.loads(json.dumps(result.figures)))

    def _compute_in_one_task(self, name: str, program: Program, inputs: Sequence[Blocks]) -> Blocks:
        def numbered() -> DataFrame:
            frames = (
                _frame(blocks).withColumn("kind", F.concat(F.lit(f"{place} "), "kind"))
                for place, blocks in enumerate(inputs)
                if blocks.sources
            )
            return reduce(DataFrame.union, frames).coalesce(1)

        reader = partial(_run_program, program, [blocks.figures for blocks in inputs])
        kept = self.keep(name, self._mapped(numbered, reader, []))
        outcome = read_message(kept.reports[0])
        if "error" in outcome:
            raise getattr(errors, outcome["error"])(outcome["message"])
        return Blocks(kept.sources, figures=outcome["figures"])

    def _mapped(self, rows: Callable[[], DataFrame], reader: Reader, upstream: list[Accumulator[Reports]]) -> Blocks:
        channel: Accumulator[Reports] = self.spark.sparkContext.accumulator({}, _ByAddress())
        task = partial(as_task, partial(_send, reader, channel))
        result = Result(lambda: rows().mapInArrow(task, BLOCK_SCHEMA), channels=[*upstream, channel])
        return Blocks((Source(result),))

    def _finished(self, name: str) -> Result:
        return self._holding(Result(partial(self._store.read, name, BLOCK_SCHEMA), name))

    def _holding(self, result: Result) -> Result:
        self._kept.append(result)
        return result

    def _free(self, is_done: Callable[[Result], bool]) -> None:
        for scope in list(self._scopes):
            scope._free(is_done)
        for result in [result for result in self._kept if is_done(result)]:
            self._kept.remove(result)
            self._store.delete(result.name or "", result.plan)


class _ByAddress(AccumulatorParam[Reports]):
    """Reports travel with the tasks' results, which spares a job to collect them. A retried task repeats its own."""

    def zero(self, value: Reports) -> Reports:
        return {}

    def addInPlace(self, value1: Reports, value2: Reports) -> Reports:
        value1.update(value2)
        return value1


def _channels(inputs: Sequence[Blocks]) -> list[Accumulator[Reports]]:
    return [channel for blocks in inputs for source in blocks.sources for channel in source.data.channels]


def _frame(*inputs: Blocks) -> DataFrame:
    kinds_of: dict[Result, list[tuple[str, ...] | None]] = {}
    for data, kinds in (source for blocks in inputs for source in blocks.sources):
        kinds_of.setdefault(data, []).append(kinds)
    frames = (
        data.frame
        if None in wanted
        else data.frame.where(F.col("kind").isin([k for each in wanted for k in each or ()]))
        for data, wanted in kinds_of.items()
    )
    return reduce(DataFrame.union, frames)


def _deliver(tasks: int, inputs: Sequence[Blocks]) -> DataFrame:
    frame = _frame(*inputs)
    return frame.coalesce(1) if tasks == 1 and not _channels(inputs) else frame.repartitionById(tasks, "to")


def _load(broadcast: Broadcast[list[Block]], may_stay: bool) -> list[Block]:
    """Spark writes it once to the executor's disk. Under `spark.io.encryption.enabled` a worker gets it whole."""
    return broadcast.value if may_stay or not broadcast._path else broadcast.load_from_path(broadcast._path)


def _send(reader: Reader, channel: Accumulator[Reports], batches: Batches) -> Iterator[pa.RecordBatch]:
    context = TaskContext.get()
    for block in reader(context.partitionId() if context else 0, batches):
        if block.to == DRIVER:
            channel.add({(block.kind, block.sender): to_bytes(block.arrays).to_pybytes()})
        else:
            yield from encode(block)


def _run_step(step: Step, task: int, batches: Batches) -> Iterator[Block]:
    for partition, inbox in by_partition(decode(batches)):
        yield from step(partition, inbox)


def _run_program(program: Program, figures: list[Mapping[str, Any]], task: int, batches: Batches) -> Iterator[Block]:
    given: list[list[Block]] = [[] for _ in figures]
    for block in decode(batches):
        place, _, kind = block.kind.partition(" ")
        given[int(place)].append(replace(block, kind=kind))
    inputs = (InMemory.holding(blocks).with_figures(**each) for blocks, each in zip(given, figures, strict=True))
    try:
        result = program(InMemory(), *inputs)
    except errors.SparkugcError as error:
        # Raised here, Spark would retry the task and bury the message in a stack trace.
        yield message("outcome", {"error": type(error).__name__, "message": str(error)})
    else:
        yield from InMemory.listed(result)
        yield message("outcome", {"figures": result.figures})


def _tabulate(step: TableStep, schema: pa.Schema, batches: Batches) -> Iterator[pa.RecordBatch]:
    for partition, inbox in by_partition(decode(batches)):
        for table in step(partition, inbox):
            for first in range(0, len(table[schema.names[0]]), ROWS_PER_BATCH):
                rows = {name: array[first : first + ROWS_PER_BATCH] for name, array in table.items()}
                columns = [to_column(rows[each.name], each.type, rows.get(f"has_{each.name}")) for each in schema]
                yield pa.record_batch(columns, schema=schema)
