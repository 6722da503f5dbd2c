"""Opening the output: the folder that holds each run's own files, and the tables by date."""

from dataclasses import dataclass, replace

from pyspark.sql import SparkSession

from sparkugc.config.loading import last_run_date
from sparkugc.config.schema import Settings
from sparkugc.data.reading.columns import backticked
from sparkugc.data.reading.faults import explained
from sparkugc.engine.connectors import check_connectors
from sparkugc.engine.versions import check_spark
from sparkugc.errors import InputError
from sparkugc.output.catalog import Catalog
from sparkugc.output.manifest import Entry, Manifest
from sparkugc.output.places import check_output_apart, check_output_lasts
from sparkugc.output.recovery import rebuilt_manifest
from sparkugc.output.runs import read_record, sample_share
from sparkugc.output.storage import Storage, open_storage
from sparkugc.output.table_formats import Delta, Iceberg
from sparkugc.output.table_writers import Folders, TableWriter


@dataclass(frozen=True)
class Output:
    storage: Storage
    table_writer: TableWriter
    format: str = "parquet"
    database: str | None = None
    last_date: str = "9999"  # a run of a later date was misdated

    def manifest(self) -> Manifest:
        found = Manifest.read(self.storage) or rebuilt_manifest(self.table_writer).withdrawing_after(self.last_date)
        # Parquet folders can enter a catalog later. The other formats' tables are in one place or the other.
        moved = found.database != self.database and (found.database or self.format != "parquet")
        if found.current and (found.format != self.format or moved):
            place = f"database {found.database!r}" if found.database else "no database"
            raise InputError(
                f"output: {self.storage.root} was written with format {found.format!r} and {place}. "
                "Keep those settings, or choose another place."
            )
        return replace(found, format=self.format, database=self.database)

    def had_members(self) -> bool:
        """Whether the current run read memberships."""
        return read_record(self.table_writer, self.manifest().current).get("memberships") is not None

    def refuse_trial(self, settings: Settings, run: Entry) -> None:
        """The tables of a sample of the users must not take the place of everyone's."""
        if settings.input.interactions.sample_users == 1:
            return
        manifest = self.manifest()
        for other in {*manifest.latest().values(), *manifest.dates.get(run.run_date, {}).values()}:
            is_alike = (other.command == "evaluate") == (run.command == "evaluate")
            if is_alike and sample_share(read_record(self.table_writer, other)) == 1:
                raise InputError(
                    f"input.interactions.sample_users makes this a trial, and {self.storage.root} holds the full run "
                    f"{other.run_id}. Give the trial an output.path of its own, and no output.database."
                )


def existing_output(spark: SparkSession, settings: Settings) -> Output | None:
    """Checks the settings and writes nothing. None: it is in a database that has yet to be created."""
    check_spark(spark)
    chosen = settings.output
    if not (chosen.path or chosen.database):
        raise InputError("output.path is not set. Name the folder that the tables are in, or an output.database.")
    if chosen.database and not chosen.path:
        check_connectors(spark, settings)
        _check_catalog(spark, chosen.database, chosen.format)
        if not spark.catalog.databaseExists(_quoted(chosen.database)):
            return None
    return open_output(spark, settings, may_create=False)


def published_output(spark: SparkSession, settings: Settings) -> Output:
    """For a command that reads the current lists."""
    if not (output := existing_output(spark, settings)) or "recommendations" not in output.manifest().latest():
        raise InputError("output: no lists are published there. Check output.path, or start with `sparkugc run`.")
    return output


def check_writable(spark: SparkSession, settings: Settings) -> None:
    if output := existing_output(spark, settings):
        output.storage.check_writable()


def create_database(spark: SparkSession, settings: Settings) -> None:
    if settings.output.database:
        Catalog(spark, _quoted(settings.output.database)).create_database()


def open_output(spark: SparkSession, settings: Settings, may_create: bool = True) -> Output:
    check_connectors(spark, settings)
    chosen, catalog = settings.output, None
    if chosen.database:
        catalog = Catalog(spark, _quoted(chosen.database))
        _check_catalog(spark, chosen.database, chosen.format)
    if may_create:
        create_database(spark, settings)
    with explained("output.database"):
        path = chosen.path or (catalog and (location := catalog.location()) and f"{location}/sparkugc")
    if not path:
        raise InputError(
            f"output.database: {chosen.database} has no location. Set output.path to a folder for each run's own files."
        )
    check_output_apart(spark, settings, path)
    check_output_lasts(spark, path)
    storage = open_storage(spark, path)
    if chosen.format == "parquet":
        table_writer: TableWriter = Folders(storage, catalog)
    else:
        table_writer = (
            Delta(storage, catalog, chosen.keep_days) if chosen.format == "delta" else Iceberg(storage, catalog)
        )
    output = Output(storage, table_writer, chosen.format, chosen.database, last_run_date(settings.timezone).isoformat())
    output.manifest()  # Refuses another program's folder, or a newer format, before any work is done.
    if catalog:
        _refuse_other_outputs_database(table_writer, catalog)
    return output


def _refuse_other_outputs_database(table_writer: TableWriter, catalog: Catalog) -> None:
    """As when a trial is given a path of its own, and keeps the live output's database."""
    if (manifest := Manifest.read(table_writer.storage)) and manifest.database:
        return
    with explained("output.database"):
        if not (catalog.exists("runs") and catalog.is_marked(catalog.name("runs"))):
            return
        run = catalog.spark.table(catalog.name("runs")).select("run_id", "run_date").head()
    if run and not read_record(table_writer, Entry(run.run_id, str(run.run_date), "")):
        raise InputError(
            f"output.database: {catalog.database} holds the tables of another output than {table_writer.storage.root}. "
            "Give each output a database of its own."
        )


def _quoted(database: str) -> str:
    return ".".join(map(backticked, database.split(".")))


def _check_catalog(spark: SparkSession, database: str, table_format: str) -> None:
    name = database.split(".")[0] if "." in database else spark.catalog.currentCatalog()
    plugin = spark.conf.get(f"spark.sql.catalog.{name}", None) or ""
    if name != "spark_catalog" and not plugin:
        raise InputError(f"output.database: Spark has no catalog {name!r}. Define spark.sql.catalog.{name}.")
    if table_format == "iceberg" and "iceberg" not in plugin.lower():
        raise InputError(
            f"output.database: {name} is no Iceberg catalog. "
            "Name one as catalog.db, and define it in spark.sql.catalog.NAME."
        )
    if table_format != "iceberg" and plugin.endswith("iceberg.spark.SparkCatalog"):
        raise InputError(f'output.database: {name} is an Iceberg catalog. Set output.format = "iceberg".')
    if name == "spark_catalog" and spark.conf.get("spark.sql.catalogImplementation") != "hive":
        raise InputError(
            "output.database: this session's catalog is in memory, and would lose the tables when it ends. "
            "Set spark.sql.catalogImplementation = hive."
        )
