"""Between tables by id, as users and stored models have them, and blocks by index.

A table about users is a block in each partition, whose `user` column has indices of that partition in order.
One about items has `item` in the same way.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, StructField, StructType

from sparkugc.data.log import Axis, IndexedLog
from sparkugc.engine.blocks import Arrays, Block, joined, of_kind, one, select_rows
from sparkugc.engine.engine import Blocks
from sparkugc.engine.serialization import from_column
from sparkugc.engine.spark import SparkEngine
from sparkugc.engine.tasks import Batches, chunked

ID_KINDS = {"user": "users", "item": "item_ids"}
# Of stored rows, which a task holds while it addresses them.
CHUNK_BYTES = 2**27


def to_frame(log: IndexedLog, table: Blocks, axis: Axis, id_type: DataType, columns: StructType) -> DataFrame:
    """`table` has one kind of blocks."""
    assert isinstance(log.engine, SparkEngine)
    schema = StructType([StructField(f"{axis}_id", id_type), *columns])
    step = partial(_with_ids, log.detached(), axis)
    return log.engine.tabulate(step, schema, log.partitions, table, log.only(ID_KINDS[axis]))


def from_frame(
    log: IndexedLog, frame: DataFrame, axis: Axis, id_type: DataType, first_ids: pa.Array, kind: str
) -> Blocks:
    """The reverse of `to_frame`. Rows with an id that this log does not know are left out.

    `first_ids` has the lowest id of each partition that has any.
    """
    assert isinstance(log.engine, SparkEngine)
    key = f"{axis}_id"
    typed = F.col(key) if frame.schema[key].dataType == id_type else F.col(key).cast("string").try_cast(id_type)
    rows = frame.withColumn(key, typed).dropna(subset=key)
    addressed = log.engine.read(partial(_address, log.detached(), axis, first_ids), rows)
    return log.run(partial(_with_indices, axis, kind), addressed, log.only(ID_KINDS[axis]))


def _with_ids(log: IndexedLog, axis: Axis, partition: int, inbox: list[Block]) -> Iterator[Arrays]:
    ids = one(inbox, ID_KINDS[axis])[f"{axis}_id"]
    for table in (block for block in inbox if block.kind != ID_KINDS[axis]):
        yield table.arrays | {f"{axis}_id": ids.take(table[axis] - log.ranges(axis).first(partition))}


def _address(log: IndexedLog, axis: Axis, first_ids: pa.Array, task: int, batches: Batches) -> Iterator[Block]:
    filled = np.flatnonzero(np.diff(log.ranges(axis).starts))
    for sender, rows in chunked(task, batches, CHUNK_BYTES):
        ids = rows[f"{axis}_id"]
        owners = pc.search_sorted(first_ids.cast(ids.type), ids, side="right").to_numpy().astype(np.int64) - 1
        for owner in np.unique(owners[owners >= 0]):
            own = rows.filter(owners == owner)
            yield Block(int(filled[owner]), "stored", sender, {name: own[name] for name in own.schema.names})


def _with_indices(axis: Axis, kind: str, log: IndexedLog, partition: int, inbox: list[Block]) -> Iterator[Block]:
    if stored := of_kind(inbox, "stored"):
        rows, ids = dict(joined(stored)), one(inbox, ID_KINDS[axis])[f"{axis}_id"]
        places = pc.index_in(rows.pop(f"{axis}_id"), ids).fill_null(-1).to_numpy()
        known = np.argsort(places, kind="stable")[np.count_nonzero(places < 0) :]
        table: Arrays = {axis: (places[known] + log.ranges(axis).first(partition)).astype(np.int32)}
        columns: dict[str, pa.Array] = select_rows(rows, known)
        for name, column in columns.items():
            table[name] = from_column(column)
            if column.null_count:
                table[f"has_{name}"] = column.is_valid().to_numpy(zero_copy_only=False)
        yield Block(partition, kind, partition, table)
