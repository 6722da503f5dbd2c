"""The indexed log as Spark sees it: what the input held, and tables by id to and from blocks by index.

A *user table* is a block in each partition, whose `user` column has indices of that partition in order. An *item
table* has `item` in the same way.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from math import inf
from operator import or_
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from sparkugc.data.accounts import Account
from sparkugc.data.log import Axis, IndexedLog, Partition
from sparkugc.data.reading.columns import as_type
from sparkugc.engine.blocks import Array, Arrays, Block, joined, select_rows, stacked
from sparkugc.engine.engine import Blocks
from sparkugc.engine.frames import Frames
from sparkugc.engine.ids import places_among, send_by_id
from sparkugc.engine.schemas import schema_of
from sparkugc.engine.serialization import from_column
from sparkugc.engine.spark import Rows, SparkEngine, Table, as_frame, as_rows
from sparkugc.engine.sparse import Ragged, pair_order
from sparkugc.engine.tasks import Batches, chunked
from sparkugc.engine.workers import Reader

ID_KINDS = {"user": "users", "item": "item_ids"}
INDEX_COLUMNS = frozenset({"user", "item", "given_item"})
# Of rows that a task holds while it addresses them.
CHUNK_BYTES = 2**26
PAIR_COLUMNS = "item int, creator int, events int, weight float, age float"

type TableStep = Callable[[Partition], Iterator[Arrays]]


@dataclass(frozen=True)
class Dataset:
    log: IndexedLog
    frames: Frames
    id_types: Mapping[Axis, DataType]
    first_ids: Mapping[Axis, pa.Array]  # the lowest id of each partition that has any
    digest: Sequence[str]  # differs whenever the log, as the run sees it, does
    last_event_age: float = inf
    # For the last month with events: new pairs by the quarters of an hour back from the cut.
    new_pairs: Mapping[int, int] = field(default_factory=dict)
    # What the input held, and the rows left out by cause.
    counts: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    unusual_accounts: Sequence[Account] = ()
    files_with_later_events: Collection[str] = ()
    excluded: Mapping[str, Array] = field(default_factory=dict)  # as `excluded_hashes` gives them
    ban_digests: Mapping[str, int] = field(default_factory=dict)  # of the rules and the items table, as they were read

    @property
    def engine(self) -> SparkEngine:
        return cast(SparkEngine, self.log.engine)

    @property
    def named_types(self) -> dict[str, DataType]:
        """For `schema_of`."""
        return {str(axis): kind for axis, kind in self.id_types.items()}

    @contextmanager
    def scoped(self) -> Iterator[Dataset]:
        """The same log. Whatever is computed from it in the block is freed when the block ends."""
        with closing(self.frames.scope()) as frames, closing(self.engine.quiet_scope()) as engine:
            yield replace(self, frames=frames, log=replace(self.log, engine=engine))

    def tabulate(self, step: TableStep, columns: str, *inputs: Blocks, tasks: int | None = None) -> Table:
        """`columns` is DDL, in which `user` and `item` stand for the types of the ids."""
        schema = schema_of(columns, **self.named_types)
        return self.engine.tabulate(self.log.adapted(step), schema, tasks or self.log.partitions, *inputs)

    def by_id(self, table: Blocks, axis: Axis, columns: str) -> Table:
        """A user table or an item table, by id."""
        return self.tabulate(
            partial(_with_ids, axis), f"{axis}_id {axis}, {columns}", table, self.log.only(ID_KINDS[axis])
        )

    def from_frame(self, frame: Rows, axis: Axis, kind: str) -> Blocks:
        """The reverse, with the indices alone also as KIND_index. Rows with an id that this log lacks are left out."""
        return self.log.run(
            partial(_with_indices, axis, kind), self.addressed(frame, axis, "rows"), self.log.only(ID_KINDS[axis])
        )

    def from_pairs(self, rows: Rows, axis: Axis, other: str, count: str, kind: str) -> Blocks:
        """The same for a `count` of two users or two items, in order. The rows go to the `other` one, and back."""
        ids, keys = self.log.only(ID_KINDS[axis]), (f"{axis}_id", f"{other}_id")
        onward = partial(_with_other_index, axis, other, count, self.addresser(axis, keys[0], "rows", keys))
        halfway = self.log.run(onward, self.addressed(rows, axis, "rows", keys, keys[1]), ids)
        return self.log.run(partial(_as_counted_pairs, axis, other, count, kind), halfway, ids)

    def addressed(self, rows: Rows, axis: Axis, kind: str, repeating: Collection[str] = (), key: str = "") -> Blocks:
        """The rows as Arrow columns, each in the partition whose range of ids holds its own.

        The `repeating` columns travel as dictionaries.
        """
        key, id_type = key or f"{axis}_id", self.id_types[axis]
        if rows.schema[key].dataType != id_type:
            rows = as_frame(rows).withColumns(
                {name: F.col(name).cast("string").try_cast(id_type) for name in {key, f"{axis}_id"}}
            )
        return self.engine.read(self.addresser(axis, key, kind, repeating), rows)

    def routed(self, frame: DataFrame, axis: Axis, kind: str) -> Blocks:
        """Rows that have the index, each in its partition, in no order. Every partition gets a block."""
        blank = self.frames.spark.range(0, 1, 1, 1).select(
            *(F.lit(-1 if each.name == axis else 0).cast(each.dataType) for each in frame.schema)
        )
        return self.engine.read(partial(_address_by_index, self.log.detached(), axis, kind), frame.union(blank))

    @cached_property
    def users(self) -> DataFrame:
        return self._view(partial(_dense, "user"), "user int, user_id user", "users")

    @cached_property
    def items(self) -> DataFrame:
        columns = "item int, item_id item, creator int, creator_id user, shown boolean"
        return self._view(partial(_dense, "item"), columns, "items", "item_ids")

    @cached_property
    def pairs(self) -> DataFrame:
        return self._view(_by_user, f"user int, {PAIR_COLUMNS}", "pairs")

    @cached_property
    def hidden(self) -> DataFrame:
        return self._view(_by_user, "user int, item int", "hidden")

    @cached_property
    def targets(self) -> DataFrame:
        return self.frames.keep(
            self.engine.tabulate(as_rows, schema_of("user int"), self.log.partitions, self.log.only("targets")).frame
        )

    def with_ids(self, frame: DataFrame) -> DataFrame:
        """Replace the index columns, such as `user` or `given_item`, by `user_id` or `given_item_id`."""
        columns = [f"{name}_id" if name in INDEX_COLUMNS else name for name in frame.columns]
        for name in sorted(INDEX_COLUMNS.intersection(frame.columns)):
            frame = frame.join(self._dictionary(name), name, "inner")
        return frame.select(*columns)

    def with_indices(self, frame: DataFrame) -> DataFrame:
        """The reverse of `with_ids`. Rows with an id that this log does not know are left out."""
        indices = {f"{name}_id": name for name in sorted(INDEX_COLUMNS) if f"{name}_id" in frame.columns}
        columns = [indices.get(name, name) for name in frame.columns]
        for key, name in indices.items():
            dictionary = self._dictionary(name)
            if frame.schema[key].dataType != dictionary.schema[key].dataType:
                as_text = F.col(key).cast("string")
                frame, dictionary = frame.withColumn(key, as_text), dictionary.withColumn(key, as_text)
            frame = frame.join(dictionary, key, "inner")
        return frame.select(*columns)

    def per_user(self, frame: DataFrame) -> DataFrame:
        """Mark a frame with at most one row per user as the smaller side of a join."""
        return self.frames.lookup(frame, self.log.users.count)

    def per_item(self, frame: DataFrame) -> DataFrame:
        return self.frames.lookup(frame, self.log.items.count)

    def typed(self, frame: DataFrame) -> DataFrame:
        """With `user_id` and `item_id` of this log's types. An id that does not fit becomes null."""
        return frame.withColumns({f"{axis}_id": as_type(f"{axis}_id", kind) for axis, kind in self.id_types.items()})

    def addresser(self, axis: Axis, key: str, kind: str, repeating: Collection[str] = ()) -> Reader:
        """What `addressed` runs in each task."""
        filled = np.flatnonzero(np.diff(self.log.ranges(axis).starts)).tolist()
        return partial(_address_by_id, key, kind, repeating, self.first_ids[axis][1:], filled)

    def _dictionary(self, name: str) -> DataFrame:
        if name == "user":
            return self.per_user(self.users.toDF(name, f"{name}_id"))
        return self.per_item(self.items.select("item", "item_id").toDF(name, f"{name}_id"))

    def _view(self, step: TableStep, columns: str, *kinds: str) -> DataFrame:
        return self.frames.keep(self.tabulate(step, columns, self.log.only(*kinds)).frame)


def as_they_are(partition: Partition) -> Iterator[Arrays]:
    """The step for a table whose blocks have its columns already."""
    return as_rows(partition.number, partition.inbox)


def _dense(axis: Axis, partition: Partition) -> Iterator[Arrays]:
    yield reduce(or_, (block.arrays for block in partition.inbox), {str(axis): partition.indices(axis)})


def _by_user(partition: Partition) -> Iterator[Arrays]:
    rows = Ragged.of(partition.inbox[0].arrays)
    yield {"user": rows.rows + partition.first("user")} | rows.columns


def _with_ids(axis: Axis, partition: Partition) -> Iterator[Arrays]:
    ids = partition[ID_KINDS[axis]][f"{axis}_id"]
    for table in (block for block in partition.inbox if block.kind != ID_KINDS[axis]):
        yield table.arrays | {f"{axis}_id": ids.take(table[axis] - partition.first(axis))}


def _address_by_id(
    key: str, kind: str, repeating: Collection[str], splitters: pa.Array, filled: list[int], task: int, batches: Batches
) -> Iterator[Block]:
    for sender, rows in chunked(task, batches, CHUNK_BYTES):
        rows = rows.filter(rows[key].is_valid()) if rows[key].null_count else rows
        columns = {name: rows[name] for name in rows.schema.names if name != "run_id"}
        for block in send_by_id(splitters, kind, sender, rows[key], columns):
            if len(block[key]):
                encoded = {name: pc.dictionary_encode(block[name]) for name in columns if name in repeating}
                yield Block(filled[block.to], kind, sender, block.arrays | encoded)


def _address_by_index(log: IndexedLog, axis: Axis, kind: str, task: int, batches: Batches) -> Iterator[Block]:
    for sender, rows in chunked(task, batches, CHUNK_BYTES):
        arrays = {name: from_column(rows[name]) for name in rows.schema.names}
        arrays = select_rows(arrays, arrays[axis] >= 0)
        yield from log.ranges(axis).send(kind, sender, arrays[axis], arrays)


def _with_other_index(axis: Axis, other: str, count: str, send: Reader, partition: Partition) -> Iterable[Block]:
    ids: pa.Array = partition[ID_KINDS[axis]][key := f"{axis}_id"]

    def known(rows: Block) -> pa.RecordBatch:
        place, own = places_among(rows[f"{other}_id"], ids), pc.cast(rows[key], ids.type)
        found = {key: own, other: place + np.int32(partition.first(axis)), count: pc.cast(rows[count], pa.int32())}
        return pa.record_batch(found).filter(place >= 0)

    return send(partition.number, map(known, partition.received("rows")))


def _as_counted_pairs(axis: Axis, other: str, count: str, kind: str, partition: Partition) -> Iterator[Block]:
    ids = partition[ID_KINDS[axis]][f"{axis}_id"]
    pieces: list[Arrays] = [dict.fromkeys((axis, other, count), np.empty(0, np.int32))]
    for rows in partition.received("rows"):
        place = places_among(rows[f"{axis}_id"], ids)
        found = {axis: place + np.int32(partition.first(axis))} | {
            name: from_column(rows[name]) for name in (other, count)
        }
        pieces.append(select_rows(found, place >= 0))
    pairs = stacked(pieces)
    yield partition.block(kind, select_rows(pairs, pair_order(pairs[axis], pairs[other])))


def _with_indices(axis: Axis, kind: str, partition: Partition) -> Iterator[Block]:
    if stored := partition.received("rows"):
        rows, ids = dict(joined(stored)), partition[ID_KINDS[axis]][f"{axis}_id"]
        places = places_among(rows.pop(f"{axis}_id"), ids)
        known = np.argsort(places, kind="stable")[np.count_nonzero(places < 0) :]
        if not len(known):
            return
        table: Arrays = {axis: (places[known] + partition.first(axis)).astype(np.int32)}
        yield partition.block(f"{kind}_index", dict(table))
        columns: dict[str, pa.Array] = select_rows(rows, known)
        for name, column in columns.items():
            table[name] = from_column(column)
            if column.null_count:
                table[f"has_{name}"] = from_column(column.is_valid())
        yield partition.block(kind, table)
