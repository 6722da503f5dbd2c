"""The SQL that names, creates and widens the output's tables. Users' text enters it only quoted."""

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructField, StructType

from sparkugc.data.reading.columns import backticked
from sparkugc.data.reading.faults import explained
from sparkugc.errors import InputError
from sparkugc.output.manifest import Entry

# A table without this property is someone else's.
MARK = "written.by.sparkugc"


def literal(text: str) -> str:
    return "'" + "".join(f"\\u{ord(letter):04x}" if letter in "\\'$" else letter for letter in text) + "'"


class Catalog:
    def __init__(self, spark: SparkSession, database: str) -> None:
        """`database` is `db` or `catalog.db`, in SQL."""
        self.spark, self.database = spark, database

    def name(self, table: str) -> str:
        return f"{self.database}.{backticked(table)}"

    def exists(self, table: str) -> bool:
        return self.spark.catalog.tableExists(self.name(table))

    def sql(self, statement: str, *texts: str) -> DataFrame:
        """Each `{}` at the statement's end stands for one of the texts."""
        pieces = statement.rsplit("{}", len(texts))
        return self.spark.sql(
            pieces[0] + "".join(literal(text) + rest for text, rest in zip(texts, pieces[1:], strict=True))
        )

    def location(self) -> str | None:
        described = self.spark.sql(f"DESCRIBE NAMESPACE EXTENDED {self.database}").collect()
        return next((value for key, value in described if key.lower() == "location"), None)

    def create_database(self) -> None:
        with explained("output.database"):
            self.spark.sql(f"CREATE NAMESPACE IF NOT EXISTS {self.database}")

    def refuse_foreign(self, table: str) -> None:
        for name in (table, f"latest_{table}"):
            if self.exists(name) and not self.is_marked(self.name(name)):
                raise InputError(
                    f"output: {self.name(name)} exists, and no run wrote it. Give the output a place of its own."
                )

    def is_marked(self, name: str) -> bool:
        return any(row.key == MARK for row in self.spark.sql(f"SHOW TBLPROPERTIES {name}").collect())

    def fit(
        self, name: str, schema: StructType, file_format: str, location: str | None = None, **properties: str
    ) -> None:
        """Create the table, partitioned by date, or add the columns that it lacks."""
        marks = ", ".join(f"{literal(key)} = {literal(value)}" for key, value in (properties | {MARK: "true"}).items())
        self.spark.sql(
            f"CREATE TABLE IF NOT EXISTS {name} ({_columns(schema.fields)}, run_date date) USING {file_format} "
            f"PARTITIONED BY (run_date) {f'LOCATION {literal(location)}' if location else ''} TBLPROPERTIES ({marks})"
        )
        known = self.spark.table(name).columns
        if added := [field for field in schema if field.name not in known]:
            self.spark.sql(f"ALTER TABLE {name} ADD COLUMNS ({_columns(added)})")

    def drop_view(self, name: str) -> None:
        """Release 0.8.0 and before had a view in place of each table of the latest lists."""
        if self.is_view(name):
            self.spark.sql(f"DROP VIEW {name}")

    def is_view(self, name: str) -> bool:
        return self.spark.catalog.tableExists(name) and self.spark.catalog.getTable(name).tableType == "VIEW"

    def point_view(self, table: str, run: Entry | None) -> None:
        view = self.name(f"latest_{table}")
        if run is None or not self.exists(table):
            self.spark.sql(f"DROP VIEW IF EXISTS {view}")
            return
        # ALTER keeps the view in place, where REPLACE would drop it for a moment.
        head = (
            f"ALTER VIEW {view}"
            if self.exists(f"latest_{table}")
            else f"CREATE VIEW {view} TBLPROPERTIES ('{MARK}' = 'true')"
        )
        own = f" AND run_id = {literal(run.run_id)}" if table == "runs" else ""
        self.sql(f"{head} AS SELECT * FROM {self.name(table)} WHERE run_date = DATE {{}}{own}", run.run_date)


def _columns(fields: list[StructField]) -> str:
    return ", ".join(f"{backticked(field.name)} {field.dataType.simpleString()}" for field in fields)
