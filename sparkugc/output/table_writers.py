"""The tables by date that users query. Each date of each is a copy of a run's own files."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from pyspark.sql import DataFrame

from sparkugc.errors import InputError
from sparkugc.output.catalog import Catalog
from sparkugc.output.layout import LIST_TABLES
from sparkugc.output.manifest import Entry, Manifest
from sparkugc.output.storage import Storage

STAGING = "_staging"


class TableWriter(ABC):
    # Where each run's record is first written.
    records = "_runs/records"
    # Whether a query goes on reading the state in which it found a table.
    has_snapshots = False

    def __init__(self, storage: Storage, catalog: Catalog | None = None) -> None:
        self.storage, self.spark, self.catalog = storage, storage.spark, catalog

    @abstractmethod
    def refuse_foreign(self, table: str, day: str, manifest: Manifest) -> None:
        """Raise if installing this would replace something that no run wrote."""

    @abstractmethod
    def install(self, day: str, tables: list[str], manifest: Manifest) -> None:
        """Make the date of these tables match the manifest, which may lack it. Safe to repeat."""

    @abstractmethod
    def install_records(self, day: str) -> None: ...

    def point_latest(self, table: str, run: Entry | None) -> None:
        """Make the catalog's latest_T show this run's table."""
        if not (catalog := self.catalog):
            return
        if self._has_latest_table(table):
            catalog.drop_view(name := catalog.name(f"latest_{table}"))
            self._point_latest_table(name, table, run)
        else:
            catalog.point_view(table, run)

    @abstractmethod
    def read(self, table: str) -> DataFrame: ...

    def describe(self, table: str) -> dict[str, Any]:
        """What current.json says of the table, besides its files."""
        return {}

    def purge(self, table: str) -> None:
        """Free the files that only the table's history holds, once no query can still be reading them."""
        return

    def drop_history(self, table: str) -> None:
        """The same for all but its present state, however recent."""
        return

    def erase_history(self, table: str) -> None:
        """Also the table's metadata of earlier states, which holds each file's least and greatest id."""
        return

    def _has_latest_table(self, table: str) -> bool:
        """In place of a view. Other engines cannot read Spark's views, and must be able to read the lists."""
        return table in LIST_TABLES

    @abstractmethod
    def _point_latest_table(self, name: str, table: str, run: Entry | None) -> None:
        """`name` is that of latest_T in SQL."""


class Folders(TableWriter):
    """Parquet, as OUTPUT/T/run_date=D. A catalog's partitions point at the runs' own files, which never change."""

    records = "runs"

    def refuse_foreign(self, table: str, day: str, manifest: Manifest) -> None:
        if table not in manifest.dates.get(day, {}) and self.storage.children(date_folder(table, day)):
            raise InputError(
                f"output.path: {self.storage.url(date_folder(table, day))} exists, and current.json does not "
                "know it. Move it away, or choose another folder."
            )
        if self.catalog:
            self.catalog.refuse_foreign(table)

    def install(self, day: str, tables: list[str], manifest: Manifest) -> None:
        entries = manifest.dates.get(day, {})
        (self._swap if self.storage.renames_folders else self._rewrite)(day, tables, entries)
        for table in tables if self.catalog else ():
            folders = {other: found[table].folder(table) for other, found in manifest.dates.items() if table in found}
            self._register(table, day, folders)

    def install_records(self, day: str) -> None:
        if self.catalog:
            days = [name.partition("=")[2] for name in self.storage.children(self.records)]
            self._register("runs", day, {other: date_folder("runs", other) for other in days})

    def _point_latest_table(self, name: str, table: str, run: Entry | None) -> None:
        """It has one partition."""
        catalog = self.catalog
        assert catalog
        if run is None:
            catalog.sql(f"DROP TABLE IF EXISTS {name}")
            return
        folder = run.folder(table)
        catalog.fit(name, self.storage.read_table(folder).schema, "parquet", self.storage.url(table))
        held = [row[0].partition("=")[2] for row in catalog.sql(f"SHOW PARTITIONS {name}").collect()]
        # Adding one partition and dropping another would show two runs for a moment, or none.
        self._locate(name, day := next(iter(held), run.run_date), folder)
        if day != run.run_date:
            catalog.sql(
                f"ALTER TABLE {name} PARTITION (run_date = {{}}) RENAME TO PARTITION (run_date = {{}})",
                day,
                run.run_date,
            )
        self.spark.catalog.refreshTable(name)

    def read(self, table: str) -> DataFrame:
        return self.storage.read_table(table, all_dates=True)

    def _swap(self, day: str, tables: list[str], entries: Mapping[str, Entry]) -> None:
        storage = self.storage
        storage.delete(STAGING)
        for table in entries.keys() & tables:
            storage.copy_table(entries[table].folder(table), f"{STAGING}/new/{table}")
        for table in tables:
            folder = date_folder(table, day)
            if storage.exists(folder):
                storage.rename(folder, f"{STAGING}/old/{table}")
            if table in entries:
                storage.rename(f"{STAGING}/new/{table}", folder)
            elif not storage.children(table):
                storage.delete(table)
        storage.delete(STAGING)

    def _rewrite(self, day: str, tables: list[str], entries: Mapping[str, Entry]) -> None:
        for table in tables:
            folder = date_folder(table, day)
            self.storage.delete(f"{folder}/_SUCCESS")
            self.storage.delete(folder)
            if table in entries:
                self.storage.copy_table(entries[table].folder(table), folder)

    def _register(self, table: str, day: str, folders: Mapping[str, str]) -> None:
        catalog, storage = self.catalog, self.storage
        assert catalog
        name, is_new = catalog.name(table), not catalog.exists(table)
        if day not in folders:
            if not is_new:
                catalog.sql(f"ALTER TABLE {name} DROP IF EXISTS PARTITION (run_date = {{}})", day)
            return
        catalog.fit(name, storage.read_table(folders[day]).schema, "parquet", storage.url(table))
        for each in folders if is_new else [day]:
            self._locate(name, each, folders[each])
        self.spark.catalog.refreshTable(name)

    def _locate(self, name: str, day: str, folder: str) -> None:
        assert self.catalog
        for change in (
            "ADD IF NOT EXISTS PARTITION (run_date = {}) LOCATION {}",
            "PARTITION (run_date = {}) SET LOCATION {}",
        ):
            self.catalog.sql(f"ALTER TABLE {name} {change}", day, self.storage.url(folder))


def date_folder(table: str, day: str) -> str:
    return f"{table}/run_date={day}"
