"""Taking some users and items out of stored Parquet files. Each file is replaced whole, under its own name."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import chain
from operator import or_
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark import Broadcast
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.engine.blocks import Array
from sparkugc.engine.files import write_parquet
from sparkugc.engine.session import sql_settings, task_slots
from sparkugc.engine.spark import in_groups
from sparkugc.engine.tasks import Batches, as_task
from sparkugc.engine.workers import ROWS_PER_BATCH, ROWS_PER_GROUP
from sparkugc.output.layout import ERASURE, ITEM_COLUMNS, LIST_TABLES, USER_COLUMNS
from sparkugc.output.ranks import with_closed_ranks
from sparkugc.output.storage import HadoopStorage, Storage

# No task then has more than one file, or a part of one.
WHOLE_FILES = dict.fromkeys(("spark.sql.files.openCostInBytes", "spark.sql.files.maxPartitionBytes"), str(2**50))
OUTCOME, FILE = "json string", "_file"


class Erased(NamedTuple):
    """Ids as text."""

    users: pa.Array
    items: pa.Array


class Outcome(NamedTuple):
    """Of one file. In a table of lists, also whose list its first and its last row then belong to, and their ranks."""

    file: str
    rows: int  # that have changed or gone
    first_list: str | None = None
    first_rank: int | None = None
    last_list: str | None = None
    last_rank: int | None = None


def erase_from_tables(storage: Storage, folders: Sequence[str], erased: Erased, dry_run: bool) -> Counter[str]:
    """Gives the rows that go or lose their reason, for each of these tables that has changed."""
    shared, found = storage.spark.sparkContext.broadcast(erased), Counter[str]()
    rewrite = partial(_through_spark, storage) if isinstance(storage, HadoopStorage) else partial(_in_place, storage)
    try:
        outcomes = sorted(rewrite(folders, {}, shared, dry_run))
        if not dry_run and (first_ranks := _first_ranks(outcomes)):
            outcomes += rewrite(sorted({file.rpartition("/")[0] for file in first_ranks}), first_ranks, shared, False)
    finally:
        shared.destroy()
    for outcome in outcomes:
        found[outcome.file.rpartition("/")[0]] += outcome.rows
    return +found


def _first_ranks(outcomes: Sequence[Outcome]) -> dict[str, int]:
    """For the files that begin within a list which has lost rows in the file before. Old releases split lists."""
    found, last_list, last_rank = dict[str, int](), ("", ""), 0
    for each in outcomes:
        if each.first_rank and each.last_rank:
            folder = each.file.rpartition("/")[0]
            shift = (last_rank + 1 if last_list == (folder, each.first_list) else 1) - each.first_rank
            found |= {each.file: each.first_rank + shift} if shift else {}
            last_list, last_rank = (
                (folder, str(each.last_list)),
                each.last_rank + shift * (each.first_list == each.last_list),
            )
    return found


def without_erased(erased: Erased, file: str, rows: pa.Table, first_rank: int | None) -> tuple[pa.Table, Outcome]:
    """A list that begins in an earlier file keeps its first rank here, unless another is given."""
    keys = LIST_TABLES.get(file.split("/")[-2])

    def list_of(table: pa.Table, row: int) -> tuple[str, int]:
        return repr([table[key][row].as_py() for key in keys or ()]), table["rank"][row].as_py()

    def names(ids: pa.Array, *columns: str) -> Array:
        found = (_is_among(rows[name], ids) for name in columns if name in rows.schema.names)
        return reduce(or_, found, np.zeros(len(rows), bool))

    is_gone = names(erased.users, *USER_COLUMNS) | names(erased.items, *ITEM_COLUMNS)
    if (cites := names(erased.items, "because_item_id")).any():
        field = rows.field("because_item_id")
        reasons = pc.if_else(cites, pa.scalar(None, field.type), rows[field.name])
        rows = rows.set_column(rows.schema.get_field_index(field.name), field, reasons)
    kept, changed = rows.filter(~is_gone) if is_gone.any() else rows, int(np.count_nonzero(is_gone | cites))
    if keys is None or not len(kept):
        return kept, Outcome(file, changed)
    if is_gone.any() or first_rank:
        owner, rank = list_of(rows, 0)
        kept = with_closed_ranks(kept, keys, first_rank or (rank if owner == list_of(kept, 0)[0] else 1))
    return kept, Outcome(file, changed or int(bool(first_rank)), *list_of(kept, 0), *list_of(kept, -1))


def _is_among(ids: pa.ChunkedArray, texts: pa.Array) -> Array:
    if not pa.types.is_string(ids.type):
        distinct = ids.unique().drop_null()
        texts = distinct.filter(pc.is_in(distinct.cast(pa.string()), texts))
    return pc.is_in(ids, texts).to_numpy()


def _in_place(
    storage: Storage, folders: Sequence[str], first_ranks: Mapping[str, int], erased: Broadcast[Erased], dry_run: bool
) -> list[Outcome]:
    names = {path: f"{folder}/{path.name}" for folder in folders for path in storage.stored_table(folder).files}
    for folder in {path.parent for path in names if not dry_run}:
        for draft_of_a_killed_task in (each for each in folder.glob(".*") if each.suffix != ".crc"):
            draft_of_a_killed_task.unlink()
    groups = [{names[path]: path for path in group} for group in in_groups(list(names))]
    task = partial(as_task, partial(_rewrite_files, groups, first_ranks, erased, dry_run))
    return _outcomes(storage.spark.range(0, len(groups), 1, max(len(groups), 1)).mapInArrow(task, OUTCOME))


def _rewrite_files(
    groups: Sequence[Mapping[str, Path]], first_ranks: Mapping[str, int], erased: Broadcast[Erased], dry_run: bool,
    batches: Batches,
) -> Batches:  # fmt: skip
    for name, path in (
        each for batch in batches for group in batch["id"].to_pylist() for each in groups[group].items()
    ):
        with pq.ParquetFile(path) as file:
            rows, outcome = without_erased(erased.value, name, file.read(use_threads=False), first_ranks.get(name))
        if outcome.rows and not dry_run:
            # Hadoop's checksum of the old content would make Spark refuse the new.
            path.with_name(f".{path.name}.crc").unlink(missing_ok=True)
            write_parquet(path, rows.schema, {}, rows.to_batches(ROWS_PER_GROUP))
        yield _as_batch(outcome)


def _through_spark(
    storage: HadoopStorage,
    folders: Sequence[str],
    first_ranks: Mapping[str, int],
    erased: Broadcast[Erased],
    dry_run: bool,
) -> list[Outcome]:
    def look(folder: str) -> list[Outcome]:
        rows = storage.read_table(folder)
        wanted = (name for name in rows.columns if name.endswith("_id") or name in ("feed", "feed_group", "rank"))
        rows = rows.select(F.col("_metadata.file_name").alias(FILE), *wanted)
        return _outcomes(rows.mapInArrow(partial(as_task, partial(_look, folder, first_ranks, erased)), OUTCOME))

    def rewrite(file: str) -> None:
        rows, draft = storage.read_table(file), f"{ERASURE}/drafts/{uuid4().hex}"
        task = partial(as_task, partial(_kept, file, first_ranks.get(file), erased))
        storage.write_table(rows.mapInArrow(task, rows.schema), draft)
        (written,) = (each for each in storage.children(draft) if each.endswith(".parquet"))
        storage.replace_file(f"{draft}/{written}", file)

    with sql_settings(storage.spark, WHOLE_FILES), ThreadPoolExecutor(task_slots(storage.spark)) as threads:
        outcomes = list(chain.from_iterable(threads.map(look, folders)))
        list(threads.map(rewrite, [each.file for each in outcomes if each.rows and not dry_run]))
    return outcomes


def _look(folder: str, first_ranks: Mapping[str, int], erased: Broadcast[Erased], batches: Batches) -> Batches:
    if given := list(batches):
        file = f"{folder}/{given[0][FILE][0].as_py()}"
        yield _as_batch(without_erased(erased.value, file, pa.Table.from_batches(given), first_ranks.get(file))[1])


def _kept(file: str, first_rank: int | None, erased: Broadcast[Erased], batches: Batches) -> Batches:
    if given := list(batches):
        rows, _ = without_erased(erased.value, file, pa.Table.from_batches(given), first_rank)
        yield from rows.to_batches(ROWS_PER_BATCH)


def _as_batch(outcome: Outcome) -> pa.RecordBatch:
    return pa.record_batch({"json": [json.dumps(outcome)]})


def _outcomes(frame: DataFrame) -> list[Outcome]:
    return [Outcome(*json.loads(row.json)) for row in frame.collect()]
