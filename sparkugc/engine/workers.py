"""The tasks of the engine on Spark: from Arrow batches to a step's inboxes, and from its results to where they go."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import Accumulator, TaskContext

from sparkugc import errors
from sparkugc.engine.blocks import DRIVER, Arrays, Block, message
from sparkugc.engine.engine import InMemory, Program, Step, by_partition
from sparkugc.engine.files import BlockFolder, load_group, write_parquet
from sparkugc.engine.serialization import decode, encode, to_bytes, to_column
from sparkugc.engine.tasks import Batches

# The kind of an empty block that tells a task which partitions to read from folders.
TURN = "turn"
# Spark holds a batch as it writes its rows. A row group is what a reader can skip.
ROWS_PER_BATCH, ROWS_PER_GROUP = 2**14, 2**19

type Reports = dict[tuple[str, int], bytes]
# From the number of a task and its rows.
type Reader = Callable[[int, Batches], Iterable[Block]]
type TableStep = Callable[[int, list[Block]], Iterable[Arrays]]
type Inboxes = Callable[[Batches], list[tuple[int, list[Block]]]]


def inboxes(folders: Sequence[BlockFolder], tasks: int, batches: Batches) -> list[tuple[int, list[Block]]]:
    received = decode(batches)
    stored = (block for turn in received if turn.kind == TURN for block in load_group(folders, turn.to, tasks))
    return by_partition([*(block for block in received if block.kind != TURN), *stored])


def send(reader: Reader, channel: Accumulator[Reports], folder: BlockFolder | None, batches: Batches) -> Batches:
    """To the driver, and to the folder or else to Spark."""
    context = TaskContext.get()
    for block in reader(context.partitionId() if context else 0, batches):
        if block.to == DRIVER:
            channel.add({(block.kind, block.sender): to_bytes(block.arrays).to_pybytes()})
        elif folder:
            folder.save(block)
        else:
            yield from encode(block)


def read_from(source: Callable[[Batches], Batches], reader: Reader, task: int, batches: Batches) -> Iterable[Block]:
    return reader(task, source(batches))


def read_files(groups: Sequence[Sequence[Path]], columns: Sequence[str] | None, turns: Batches) -> Batches:
    for path in (path for turn in decode(turns) for path in groups[turn.to]):
        with pq.ParquetFile(path) as file:
            yield from file.iter_batches(columns=columns, use_threads=False)


def pass_on(task: int, batches: Batches) -> list[Block]:
    return decode(batches)


def unchanged(partition: int, inbox: list[Block]) -> list[Block]:
    return inbox


def run_step(step: Step, given: Inboxes, task: int, batches: Batches) -> Iterator[Block]:
    for partition, inbox in given(batches):
        yield from step(partition, inbox)


def run_program(
    program: Program, inputs: Sequence[tuple[Sequence[BlockFolder], Mapping[str, Any]]], task: int, batches: Batches
) -> Iterator[Block]:
    """Each input has its folders and figures. The kind of a block that Spark brings begins with its input's place."""
    given = [load_group(folders, 0, 1) for folders, _ in inputs]
    for block in (block for block in decode(batches) if block.kind != TURN):
        place, _, kind = block.kind.partition(" ")
        given[int(place)].append(replace(block, kind=kind))
    held = (
        InMemory.holding(blocks).with_figures(**figures) for blocks, (_, figures) in zip(given, inputs, strict=True)
    )
    try:
        result = program(InMemory(), *held)
    except errors.SparkugcError as error:
        # Raised here, Spark would retry the task and bury the message in a stack trace.
        yield message("outcome", {"error": type(error).__name__, "message": str(error)})
    else:
        yield from InMemory.listed(result)
        yield message("outcome", {"figures": result.figures})


def tabulate(step: TableStep, given: Inboxes, schema: pa.Schema, batches: Batches) -> Batches:
    for partition, inbox in given(batches):
        yield from _as_batches(step(partition, inbox), schema, ROWS_PER_BATCH)


def write_table(
    step: TableStep, given: Inboxes, schema: pa.Schema, folder: Path, constants: Mapping[str, str], batches: Batches
) -> Batches:
    """A file for each partition that has rows."""
    for partition, inbox in given(batches):
        rows = _as_batches(step(partition, inbox), schema, ROWS_PER_GROUP)
        if (first := next(rows, None)) is not None:
            write_parquet(folder / f"part-{partition:05}.parquet", schema, constants, chain([first], rows))
    return ()


def _as_batches(tables: Iterable[Arrays], schema: pa.Schema, size: int) -> Iterator[pa.RecordBatch]:
    """A column that the step does not give is null, and so is one in the rows that `has_COLUMN` does not mark."""
    for table in tables:
        for first in range(0, len(table[schema.names[0]]), size):
            rows = {name: array[first : first + size] for name, array in table.items()}
            columns = [
                to_column(rows[name], kind, rows.get(f"has_{name}"))
                if name in rows
                else pa.nulls(len(rows[schema.names[0]]), kind)
                for name, kind in zip(schema.names, schema.types, strict=True)
            ]
            yield pa.record_batch(columns, schema=schema)
