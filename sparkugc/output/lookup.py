"""One user's or one item's current list, with titles. A run's own files are Parquet whatever the output's format."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq
lazy from pyspark.sql import functions as F

from sparkugc.errors import InputError
from sparkugc.output.layout import TITLES
from sparkugc.output.manifest import FILE, Entry, Manifest
lazy from sparkugc.output.output import Output
lazy from sparkugc.output.storage import Storage

type Row = dict[str, Any]
# From a run's folder, a column and some ids to the rows that have one of them. Without a column it gives all rows.
type Reader = Callable[[str, str | None, Collection[str]], list[Row]]


class Listing(NamedTuple):
    run: Entry
    rows: list[Row]  # rank, item_id, title, score, and of a user's list source, because_item_id, because_title
    is_fallback: bool = False


@dataclass(frozen=True)
class Lookup:
    manifest: Manifest
    read: Reader

    @classmethod
    def on_disk(cls, path: str | None) -> Self | None:
        """Without Spark. None, unless this machine's disk has the output."""
        if not path or urlsplit(path).scheme not in ("", "file"):
            return None
        folder = Path(path.removeprefix("file:").removeprefix("//") if path.startswith("file:") else path)
        manifest = Manifest.parsed(file.read_bytes(), str(file)) if (file := folder / FILE).is_file() else None
        return cls(manifest, partial(_read_in_place, folder)) if manifest else None

    @classmethod
    def through_spark(cls, output: Output) -> Self:
        return cls(output.manifest(), partial(_read_with_spark, output.storage))

    def of_user(self, user_id: str) -> Listing:
        """For a user without a list, the fallback."""
        run = self._run("recommendations", "Start with `sparkugc run`.")
        rows = self.read(run.folder("recommendations"), "user_id", [user_id])
        listed = rows or [row | {"source": "fallback"} for row in self.read(run.folder("fallback"), None, ())]
        return Listing(run, self._titled(listed, "item_id"), not rows)

    def of_item(self, item_id: str) -> Listing:
        run = self._run("similar_items", "Set recommend.similar_items to the length of its lists, and run a night.")
        return Listing(
            run, self._titled(self.read(run.folder("similar_items"), "item_id", [item_id]), "similar_item_id")
        )

    def of_items(self, name: str, ids: set[str]) -> dict[str, Row]:
        """From TITLES or ITEM_FACTS. A refresh stores the items that it has read, and the night has the others."""
        found: dict[str, Row] = {}
        for manifest in (self.manifest, self.manifest.without_refreshes()):
            if (run := manifest.latest().get("recommendations")) and (missing := ids - found.keys()):
                found |= {str(row["item_id"]): row for row in self.read(run.folder(name), "item_id", missing)}
        return found

    def _run(self, table: str, remedy: str) -> Entry:
        if not (run := self.manifest.latest().get(table)):
            raise InputError(f"output: the table {table} is not published. {remedy}")
        return run

    def _titled(self, rows: list[Row], column: str) -> list[Row]:
        wanted = {str(row[name]) for row in rows for name in (column, "because_item_id") if row.get(name) is not None}
        titles = self.of_items(TITLES, wanted)

        def described(row: Row) -> Row:
            item, reason = (titles.get(str(row.get(name)), {}) for name in (column, "because_item_id"))
            found = {"rank": row["rank"], "item_id": row[column], "title": item.get("title"), "score": row["score"]}
            found |= {name: row.get(name) for name in ("source", "because_item_id")}
            return found | {"because_title": reason.get("title")}

        return sorted(map(described, rows), key=itemgetter("rank"))


def _read_in_place(root: Path, folder: str, column: str | None, ids: Collection[str]) -> list[Row]:
    """Only the row groups whose range of ids may hold one. Arrow's own filters would import pandas, which takes longer
    than all the rest."""
    found = []
    for path in sorted((root / folder).glob("[!._]*.parquet")):
        with pq.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                if column is None:
                    found += file.read_row_group(group).to_pylist()
                elif _may_hold(file.metadata.row_group(group).column(file.schema.names.index(column)).statistics, ids):
                    encoded = file.read_row_group(group, [column])[column].combine_chunks().dictionary_encode()
                    wanted = [str(each) in ids for each in encoded.dictionary.to_pylist()]
                    if any(wanted):
                        marks = pa.Array.from_buffers(pa.uint8(), len(wanted), [None, pa.py_buffer(bytes(wanted))])
                        found += (
                            file.read_row_group(group).filter(marks.cast(pa.bool_()).take(encoded.indices)).to_pylist()
                        )
    return found


def _may_hold(statistics: Any, ids: Collection[str]) -> bool:
    if not (statistics and statistics.has_min_max):
        return True
    low, high = statistics.min, statistics.max
    typed = ids if isinstance(low, str) else (int(each) for each in ids if each.removeprefix("-").isdecimal())
    return any(low <= each <= high for each in typed)


def _read_with_spark(storage: Storage, folder: str, column: str | None, ids: Collection[str]) -> list[Row]:
    if not storage.children(folder):
        return []
    rows = storage.read_table(folder)
    if column:
        rows = rows.where(F.col(column).isin([F.lit(each).try_cast(rows.schema[column].dataType) for each in ids]))
    return [row.asDict() for row in rows.collect()]
