"""Delta and Iceberg tables, in which replacing a date is one commit."""

import time
from abc import abstractmethod
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from sparkugc.data.reading.columns import backticked
from sparkugc.engine.connectors import CLASSES
from sparkugc.engine.jvm import cut_delta_log, cut_iceberg_history, iceberg_table
from sparkugc.engine.session import sql_settings, task_slots
from sparkugc.errors import InputError
from sparkugc.output.catalog import MARK, Catalog
from sparkugc.output.manifest import Entry, Manifest
from sparkugc.output.storage import FILE_BY_FILE, Storage
from sparkugc.output.table_writers import TableWriter, date_folder
from sparkugc.progress import log

# How long a query may go on reading a snapshot after it has been replaced. It ends before the next night.
QUERY_HOURS = 12
DELETES_METADATA = "write.metadata.delete-after-commit.enabled"


class TableFormat(TableWriter):
    """In `catalog` if there is one, and else in the folder OUTPUT/T."""

    has_snapshots = True
    using: str
    properties: dict[str, str]

    def __init__(self, storage: Storage, catalog: Catalog | None) -> None:
        super().__init__(storage, catalog)
        self.names = catalog or self._by_path()

    def refuse_foreign(self, table: str, day: str, manifest: Manifest) -> None:
        if self.catalog:
            self.catalog.refuse_foreign(table)
        elif self.storage.children(table) and not (
            self.names.exists(table) and self.names.is_marked(self.names.name(table))
        ):
            raise InputError(
                f"output.path: {self.storage.url(table)} exists, and no run wrote it. Choose another folder."
            )

    def install(self, day: str, tables: list[str], manifest: Manifest) -> None:
        for table in tables:
            self.storage.check_lock()
            if run := manifest.dates.get(day, {}).get(table):
                self._replace(table, day, run.folder(table))
            elif self.names.exists(table):
                self.names.sql(f"DELETE FROM {self.names.name(table)} WHERE run_date = DATE {{}}", day)

    def install_records(self, day: str) -> None:
        self._replace("runs", day, date_folder(self.records, day))

    def _point_latest_table(self, name: str, table: str, run: Entry | None) -> None:
        if run is None or not self.names.exists(table):
            self._drop(name)
            return
        with sql_settings(self.spark, FILE_BY_FILE):
            rows = self.read(table).where(
                (F.col("run_date") == F.lit(run.run_date).cast("date")) & (F.col("run_id") == run.run_id)
            )
            self._overwrite(name, rows, F.lit(True))

    def read(self, table: str) -> DataFrame:
        return self.spark.table(self.names.name(table))

    def _own(self, table: str) -> list[str]:
        """The names in SQL of the table and its latest_, if a run wrote them. A database may hold others' too."""
        tables = (table, f"latest_{table}") if self.catalog else (table,)
        names = (self.names.name(each) for each in tables if self.names.exists(each))
        return [
            name for name in names if self.names.is_marked(name) and not (self.catalog and self.catalog.is_view(name))
        ]

    def _replace(self, table: str, day: str, folder: str) -> None:
        run_date = F.lit(day).cast("date")
        with sql_settings(self.spark, FILE_BY_FILE):
            rows = self.storage.read_table(folder, all_dates=table == "runs").withColumn("run_date", run_date)
            self._overwrite(self.names.name(table), rows, F.col("run_date") == run_date)

    def _overwrite(self, name: str, rows: DataFrame, replaced: Column) -> None:
        """S3 Tables and Glue's REST catalog cannot create a table and fill it in one step."""
        self._fit(name, rows.drop("run_date").schema)
        columns = (
            F.col(field.name) if field.name in rows.columns else F.lit(None).cast(field.dataType).alias(field.name)
            for field in self.spark.table(name).schema
        )
        rows.select(*columns).writeTo(name).overwrite(replaced)

    def _fit(self, name: str, schema: StructType) -> None:
        self.names.fit(name, schema, self.using, **self.properties)

    def _drop(self, name: str) -> None:
        self.spark.sql(f"DROP TABLE IF EXISTS {name}")

    @abstractmethod
    def _by_path(self) -> Catalog: ...


class DeltaPaths(Catalog):
    def __init__(self, storage: Storage) -> None:
        super().__init__(storage.spark, "delta")
        self.storage = storage

    def name(self, table: str) -> str:
        return f"delta.{backticked(self.storage.url(table))}"

    def exists(self, table: str) -> bool:
        return any(name.endswith(".json") for name in self.storage.children(f"{table}/_delta_log"))


class Delta(TableFormat):
    using = "delta"

    def __init__(self, storage: Storage, catalog: Catalog | None, keep_days: int | None) -> None:
        super().__init__(storage, catalog)
        # The log holds the least and greatest id of each file.
        retention = {
            "delta.logRetentionDuration": f"interval {keep_days} days",
            "delta.deletedFileRetentionDuration": f"interval {QUERY_HOURS} hours",
        }
        self.properties = retention if keep_days else {}

    def describe(self, table: str) -> dict[str, Any]:
        return {"snapshot": self.spark.sql(f"DESCRIBE HISTORY {self.names.name(table)} LIMIT 1").collect()[0].version}

    def purge(self, table: str) -> None:
        self._vacuum(table, QUERY_HOURS)

    def drop_history(self, table: str) -> None:
        self._vacuum(table, 0)

    def erase_history(self, table: str) -> None:
        self.drop_history(table)
        for name in self._own(table):
            # The commit that wrote the present files also describes those that it removed, so another must follow it.
            self.spark.sql(f"ALTER TABLE {name} SET TBLPROPERTIES ('{MARK}' = 'true')")
            cut_delta_log(self.spark, self.spark.sql(f"DESCRIBE DETAIL {name}").collect()[0].location)

    def _vacuum(self, table: str, hours: int) -> None:
        settings = {
            "spark.databricks.delta.retentionDurationCheck.enabled": "false",
            # Otherwise 10,000 tasks list the table's few folders.
            "spark.sql.sources.parallelPartitionDiscovery.parallelism": str(task_slots(self.spark)),
        }
        with sql_settings(self.spark, settings):
            for name in self._own(table):
                self.spark.sql(f"VACUUM {name} RETAIN {hours} HOURS")

    def _by_path(self) -> Catalog:
        return DeltaPaths(self.storage)


class Iceberg(TableFormat):
    using = "iceberg"
    properties = {  # noqa: RUF012
        # Otherwise all of a date's rows would be shuffled into one task, out of their order.
        "write.distribution-mode": "none",
        "write.metadata.metrics.default": "full",
    }

    def describe(self, table: str) -> dict[str, Any]:
        return {"snapshot": iceberg_table(self.spark, self.names.name(table)).currentSnapshot().snapshotId()}

    def purge(self, table: str) -> None:
        for name in filter(self._may_delete_files, self._own(table)):
            found = iceberg_table(self.spark, name)
            # A file goes only with the snapshot that removed it, and the last snapshot always stays.
            found.newAppend().commit()
            # Iceberg goes by when a snapshot was made, but a query may have begun on it until it was replaced.
            oldest_query = 1000 * (time.time() - 3600 * QUERY_HOURS)
            made = [
                at for snapshot in found.snapshots().iterator() if (at := snapshot.timestampMillis()) <= oldest_query
            ]
            if made:
                found.expireSnapshots().expireOlderThan(max(made)).commit()

    def drop_history(self, table: str) -> None:
        for name in filter(self._may_delete_files, self._own(table)):
            found = iceberg_table(self.spark, name)
            found.expireSnapshots().expireOlderThan(int(1000 * time.time())).commit()

    def erase_history(self, table: str) -> None:
        for name in self._own(table):
            if self._may_delete_files(name):
                cut_iceberg_history(self.spark, name)
            else:
                log.warning("%s has gc.enabled = false, so its old files stay until the catalog collects them.", name)

    def _may_delete_files(self, name: str) -> bool:
        return _collects_garbage(iceberg_table(self.spark, name).properties())

    def _fit(self, name: str, schema: StructType) -> None:
        super()._fit(name, schema)
        properties = iceberg_table(self.spark, name).properties()
        if _collects_garbage(properties) and not properties.get(DELETES_METADATA):
            self.spark.sql(f"ALTER TABLE {name} SET TBLPROPERTIES ('{DELETES_METADATA}' = 'true')")

    def _drop(self, name: str) -> None:
        if self.spark.catalog.tableExists(name):
            self.spark.sql(f"DROP TABLE {name} {'PURGE' if self._may_delete_files(name) else ''}")

    def _has_latest_table(self, table: str) -> bool:
        """Not every Iceberg catalog has views."""
        return True

    def _by_path(self) -> Catalog:
        """Iceberg creates tables only through a catalog, so the folder becomes one for this session."""
        name = f"sparkugc_{sha256(self.storage.root.encode()).hexdigest()[:12]}"
        properties = {
            "": CLASSES["iceberg"],
            ".type": "hadoop",
            ".warehouse": self.storage.root,
            ".cache-enabled": "false",
        }
        for key, value in properties.items():
            self.spark.conf.set(f"spark.sql.catalog.{name}{key}", value)
        return Catalog(self.spark, name)


def _collects_garbage(properties: Mapping[str, str]) -> bool:
    """Nessie forbids deleting an Iceberg table's files, since its other branches may use them."""
    return str(properties.get("gc.enabled")).lower() != "false"
