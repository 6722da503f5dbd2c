"""The engine on Spark. A step is a stage of Arrow tasks, a shuffle carries its blocks, and a broadcast shares them.

Where tasks can open the folder in which results are kept, they read those in place.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import accumulate, groupby, starmap
from operator import or_
from pathlib import Path
from uuid import uuid4

import pyarrow.parquet as pq
from pyspark import Accumulator, AccumulatorParam, Broadcast
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from sparkugc import errors
from sparkugc.engine import workers
from sparkugc.engine.blocks import DRIVER, Arrays, Block, read_message
from sparkugc.engine.engine import Blocks, Engine, Program, Shared, Source, Step
from sparkugc.engine.files import BlockFolder, load_group, write_parquet
from sparkugc.engine.jvm import of_unknown_size
from sparkugc.engine.serialization import SCHEMA, decode, from_bytes, to_bytes
from sparkugc.engine.stores import Kept, Store, temporary_store
from sparkugc.engine.tasks import as_task
from sparkugc.engine.workers import Inboxes, Reader, Reports, TableStep
from sparkugc.progress import Progress

BLOCK_SCHEMA = from_arrow_schema(SCHEMA)
BYTES_FOR_A_TASK = 2**24


@dataclass(frozen=True, eq=False)
class Pending:
    """A step that has yet to run."""

    rows: Callable[[], DataFrame]
    reader: Reader
    channels: Sequence[Accumulator[Reports]]  # for the reports of the steps before it, and last for its own

    @cached_property
    def frame(self) -> DataFrame:
        return self.sending_to(None)

    def sending_to(self, folder: BlockFolder | None) -> DataFrame:
        return self.rows().mapInArrow(
            partial(as_task, partial(workers.send, self.reader, self.channels[-1], folder)), BLOCK_SCHEMA
        )


@dataclass(frozen=True)
class Table:
    """The rows that a step will give."""

    step: TableStep
    schema: StructType
    # Its inputs, in a frame whose size Spark either may guess, or takes to be unknown.
    rows: Callable[[bool], DataFrame]
    inboxes: Inboxes

    @cached_property
    def frame(self) -> DataFrame:
        task = partial(workers.tabulate, self.step, self.inboxes, to_arrow_schema(self.schema))
        return self.rows(True).mapInArrow(partial(as_task, task), self.schema)

    def write_to(self, folder: Path, constants: Mapping[str, str]) -> None:
        """As Parquet, with further columns that have one value."""
        schema = to_arrow_schema(self.schema)
        task = partial(workers.write_table, self.step, self.inboxes, schema, folder, constants)
        self.rows(False).mapInArrow(partial(as_task, task), BLOCK_SCHEMA).collect()
        for draft_of_a_killed_task in folder.glob(".*"):
            draft_of_a_killed_task.unlink(missing_ok=True)
        if not any(folder.glob("*.parquet")):
            write_parquet(folder / "part-00000.parquet", schema, constants, ())


@dataclass(frozen=True)
class StoredTable:
    """Parquet files, which tasks read in place where they can open the folder."""

    read: Callable[[], DataFrame]
    folder: Path | None
    columns: Sequence[str] | None = None  # None: all

    def select(self, *columns: str) -> StoredTable:
        return replace(self, columns=columns)

    @cached_property
    def frame(self) -> DataFrame:
        return self.read().select(*self.columns or ["*"])

    @cached_property
    def files(self) -> list[Path]:
        return sorted(self.folder.glob("[!._]*.parquet")) if self.folder else []

    @property
    def schema(self) -> StructType:
        schema = from_arrow_schema(pq.read_schema(self.files[0])) if self.files else self.frame.schema
        return StructType([schema[name] for name in self.columns or schema.names])


type Rows = DataFrame | Table | StoredTable


def as_frame(rows: Rows) -> DataFrame:
    return rows if isinstance(rows, DataFrame) else rows.frame


class SparkEngine(Engine):
    def __init__(
        self, spark: SparkSession, store: Store | None = None, progress: Progress | None = None, prefix: str = ""
    ) -> None:
        self.spark, self._store, self._prefix = spark, store or temporary_store(spark), prefix
        self.progress = progress or Progress()
        self._kept: list[Kept] = []
        self._broadcasts: list[Broadcast[list[Block]]] = []
        self._scopes: list[SparkEngine] = []

    def run(self, step: Step, tasks: int, *inputs: Blocks) -> Blocks:
        given = sum(inputs, Blocks())
        reader = partial(workers.run_step, step, partial(workers.inboxes, _folders(given), tasks))
        return self._pending(partial(self._deliver, tasks, given), reader, given)

    def read(self, reader: Reader, rows: Rows) -> Blocks:
        """Turn the rows of each of the table's own partitions into blocks. Where they can, they bypass the JVM."""
        if isinstance(rows, Table):
            task = partial(workers.tabulate, rows.step, rows.inboxes, to_arrow_schema(rows.schema))
            return self._pending(partial(rows.rows, False), partial(workers.read_from, task, reader), Blocks())
        if isinstance(rows, StoredTable) and rows.files:
            groups = in_groups(rows.files)
            task = partial(workers.read_files, groups, rows.columns)
            return self._pending(partial(self._turns, len(groups)), partial(workers.read_from, task, reader), Blocks())
        return self._pending(partial(as_frame, rows), reader, Blocks())

    def tabulate(self, step: TableStep, schema: StructType, tasks: int, *inputs: Blocks) -> Table:
        """Like `run`, for a step that gives the columns of a table."""
        given = sum(inputs, Blocks())
        return Table(
            step, schema, partial(self._deliver, tasks, given), partial(workers.inboxes, _folders(given), tasks)
        )

    def keep(self, name: str, blocks: Blocks) -> Blocks:
        name = self._prefix + name
        reports, kept = self._store.recorded(name), self._finished(name)
        if reports is None:
            blocks = replace(blocks, sources=tuple(map(self._from_folder, starmap(Source, _by_result(blocks).items()))))
            if kept.folder:
                self._save(kept.folder, blocks)
            else:
                frame = self._store.write(name, _frame(blocks))
                kept = replace(kept, read=lambda: frame)
            reports = []
            for channel in _channels(blocks):
                reports += [(*address, b64encode(payload).decode()) for address, payload in channel.value.items()]
                channel.value = {}
            self._store.record(name, reports)
        self._kept.append(kept)
        decoded = (
            Block(DRIVER, kind, sender, from_bytes(bytearray(b64decode(text)))) for kind, sender, text in reports
        )
        return Blocks((Source(kept),), tuple(decoded), blocks.figures)

    def release(self, *kept: Blocks) -> None:
        self._free({source.data for blocks in kept for source in blocks.sources}.__contains__)

    def share(self, blocks: Blocks, groups: int = 1) -> Shared:
        if self._store.local_folder(self._prefix + (name := f"shared_{uuid4().hex}")):
            folders = _folders(self.keep(name, blocks) if _channels(blocks) else blocks)
            return Shared([partial(load_group, folders, group, groups) for group in range(groups)])
        frame, loaders = _frame(blocks), []
        for group in range(groups):
            rows = frame.where(F.col("to") % groups == group) if groups > 1 else frame
            self._broadcasts.append(broadcast := self.spark.sparkContext.broadcast(decode(rows.toArrow().to_batches())))
            loaders.append(partial(_load, broadcast, groups == 1))
        return Shared(loaders)

    def scope(self, name: str) -> SparkEngine:
        self._scopes.append(inner := SparkEngine(self.spark, self._store, self.progress, f"{self._prefix}{name}/"))
        return inner

    def quiet_scope(self) -> SparkEngine:
        """For one of many computations inside a stage, whose own stages are not worth a word."""
        inner = self.scope("inner")
        inner.progress = Progress()
        return inner

    def close(self) -> None:
        # Results in the lake stay, for a run that resumes this one.
        self._free(lambda kept: not self._store.outlasts_engine)
        self._unshare()

    def compute(self, name: str, program: Program, *inputs: Blocks, in_one_task: bool = False) -> Blocks:
        with self.progress.stage(self._prefix + name):
            return (self._compute_in_one_task if in_one_task else self._compute_in_stages)(name, program, inputs)

    def together(self, *programs: Callable[[], Blocks]) -> list[Blocks]:
        with ThreadPoolExecutor(len(programs)) as threads:
            return list(threads.map(lambda program: program(), programs))

    def _compute_in_stages(self, name: str, program: Program, inputs: Sequence[Blocks]) -> Blocks:
        inner, finished = self.scope(name), f"{self._prefix}{name}"
        if found := self._store.recorded(finished):
            sources = tuple(Source(self._finished(kept), kinds and tuple(kinds)) for kept, kinds in found["sources"])
            inner._kept += [source.data for source in sources]
            return Blocks(sources, figures=found["figures"])
        result = program(inner, *inputs)
        described = [(data.name, kinds) for data, kinds in result.sources]
        self._store.record(finished, {"sources": described, "figures": result.figures})
        inner._free(lambda kept: all(kept is not source.data for source in result.sources))
        inner._unshare()
        # As a resumed run would read them.
        return Blocks(result.sources, figures=json.loads(json.dumps(result.figures)))

    def _compute_in_one_task(self, name: str, program: Program, inputs: Sequence[Blocks]) -> Blocks:
        def numbered() -> DataFrame:
            frames = (
                frame.withColumn("kind", F.concat(F.lit(f"{place} "), "kind"))
                for place, blocks in enumerate(inputs)
                for frame in _frames(blocks)
            )
            return reduce(DataFrame.union, frames, self._turns(1)).coalesce(1)

        reader = partial(workers.run_program, program, [(_folders(blocks), blocks.figures) for blocks in inputs])
        kept = self.keep(name, self._pending(numbered, reader, Blocks()))
        outcome = read_message(kept.reports[0])
        if "error" in outcome:
            raise getattr(errors, outcome["error"])(outcome["message"])
        return Blocks(kept.sources, figures=outcome["figures"])

    def _pending(self, rows: Callable[[], DataFrame], reader: Reader, given: Blocks) -> Blocks:
        channel: Accumulator[Reports] = self.spark.sparkContext.accumulator({}, _ByAddress())
        return Blocks((Source(Pending(rows, reader, [*_channels(given), channel])),))

    def _from_folder(self, source: Source) -> Source:
        """A result that lies in a folder is copied by a task for each of its receivers."""
        if not (isinstance(source.data, Kept) and source.data.folder):
            return source
        return self.run(workers.unchanged, len(list(source.data.folder.iterdir())) or 1, Blocks((source,))).sources[0]

    def _finished(self, name: str) -> Kept:
        return Kept(name, self._store.local_folder(name), partial(self._store.read, name))

    def _deliver(self, tasks: int, given: Blocks, hides_size: bool = False) -> DataFrame:
        """Spark would take a table from folders to be as small as its turns, and broadcast it in a join."""
        frames = list(_frames(given))
        turns = [self._turns(tasks)] if _folders(given) or not frames else []
        turns = list(map(of_unknown_size, turns)) if hides_size else turns
        if not frames:
            return turns[0]
        frame = reduce(DataFrame.union, frames + turns)
        return frame.coalesce(1) if tasks == 1 and not _channels(given) else frame.repartitionById(tasks, "to")

    def _turns(self, tasks: int) -> DataFrame:
        # One call to the JVM, where each Column would take several.
        empty = f"'{workers.TURN}' AS kind, 0 AS sender, 0 AS piece, X'{to_bytes({}).hex().decode()}' AS payload"
        return self.spark.sql(f"SELECT int(id) AS `to`, {empty} FROM range(0, {tasks}, 1, {tasks})")

    def _save(self, folder: Path, blocks: Blocks) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        steps = (
            (data if isinstance(data, Pending) else self.read(workers.pass_on, data.frame).sources[0].data, kinds)
            for data, kinds in _by_result(blocks).items()
        )
        reduce(DataFrame.union, (step.sending_to(BlockFolder(folder, kinds)) for step, kinds in steps)).collect()

    def _free(self, is_done: Callable[[Kept], bool]) -> None:
        for scope in list(self._scopes):
            scope._free(is_done)
        for kept in [kept for kept in self._kept if is_done(kept)]:
            self._kept.remove(kept)
            self._store.delete(kept)

    def _unshare(self) -> None:
        for scope in list(self._scopes):
            scope._unshare()
        while self._broadcasts:
            self._broadcasts.pop().destroy()


def as_rows(partition: int, inbox: list[Block]) -> Iterator[Arrays]:
    return (block.arrays for block in inbox)


class _ByAddress(AccumulatorParam[Reports]):
    """Reports travel with the tasks' results, which spares a job to collect them. A retried task repeats its own."""

    def zero(self, value: Reports) -> Reports:
        return {}

    def addInPlace(self, value1: Reports, value2: Reports) -> Reports:
        value1.update(value2)
        return value1


def in_groups(files: list[Path]) -> list[list[Path]]:
    """A table has a file for each partition, however small it is. A task for each would outlast the reading."""
    ends = accumulate(file.stat().st_size for file in files)
    by_task = groupby(zip(ends, files, strict=True), lambda each: each[0] // BYTES_FOR_A_TASK)
    return [[file for _, file in group] for _, group in by_task]


def _by_result(blocks: Blocks) -> dict[Kept | Pending, tuple[str, ...] | None]:
    """The kinds that are wanted of each."""
    wanted: dict[Kept | Pending, tuple[str, ...] | None] = {}
    for data, kinds in blocks.sources:
        others = wanted.get(data, ())
        wanted[data] = None if kinds is None or others is None else (*others, *kinds)
    return wanted


def _channels(blocks: Blocks) -> list[Accumulator[Reports]]:
    return [channel for data in _by_result(blocks) if isinstance(data, Pending) for channel in data.channels]


def _folders(blocks: Blocks) -> list[BlockFolder]:
    return [
        BlockFolder(data.folder, kinds)
        for data, kinds in _by_result(blocks).items()
        if isinstance(data, Kept) and data.folder
    ]


def _frames(blocks: Blocks) -> Iterator[DataFrame]:
    """Of all that does not lie in a folder."""
    for data, kinds in _by_result(blocks).items():
        if not (isinstance(data, Kept) and data.folder):
            yield data.frame if kinds is None else data.frame.where(_is_of_kind(kinds))


def _frame(blocks: Blocks) -> DataFrame:
    return reduce(DataFrame.union, _frames(blocks))


def _is_of_kind(kinds: tuple[str, ...]) -> Column:
    """In a form that Parquet can use to skip the others."""
    return reduce(or_, (F.col("kind").between(kind, f"{kind}/~") for kind in kinds))


def _load(broadcast: Broadcast[list[Block]], may_stay: bool) -> list[Block]:
    """Spark writes it once to the executor's disk. Under `spark.io.encryption.enabled` a worker gets it whole."""
    return broadcast.value if may_stay or not broadcast._path else broadcast.load_from_path(broadcast._path)
