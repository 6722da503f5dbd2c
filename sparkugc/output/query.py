"""SQL over the published tables."""

import csv
import re
from typing import TextIO

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import NumericType

from sparkugc.data.reading.faults import explained, first_lines
from sparkugc.engine.outages import unavailable
from sparkugc.errors import InputError
from sparkugc.output.layout import TABLES
from sparkugc.output.output import Output
from sparkugc.output.printing import print_rows

MOST_TABLE_ROWS = 1000
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# By default Spark would leave out the nulls, and cut times to milliseconds.
JSON_OPTIONS = {
    "ignoreNullFields": "false",
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}


def print_query(output: Output, query: str, layout: str, out: TextIO) -> None:
    frame = query_tables(output, query)
    try:
        {"table": print_table, "csv": print_csv, "jsonl": print_json_lines}[layout](frame, out)
    except PySparkException as error:
        raise unavailable(error) or InputError(f"sql: {first_lines(error)}") from None


def query_tables(output: Output, query: str) -> DataFrame:
    """`T` holds all dates, and `latest_T` the current run's."""
    storage, manifest = output.storage, output.manifest()
    published = {table for entries in manifest.dates.values() for table in entries}
    if storage.exists(output.table_writer.records):
        published.add("runs")
    if not published:
        raise InputError(f"output.path: nothing is published in {storage.root}. Start with `sparkugc run`.")
    latest = manifest.latest() | ({"runs": manifest.current} if manifest.current else {})
    available = [table for table in TABLES if table in published]
    # Opening a table lists its files, so only those that the query may name are opened.
    words = set(re.findall(r"\w+", query.lower()))
    for table in available:
        if table in words or "show" in words:
            output.table_writer.read(table).createOrReplaceTempView(table)
        if table in latest and (f"latest_{table}" in words or "show" in words):
            run = latest[table]
            if table == "runs":
                frame = output.table_writer.read(table).where(F.col("run_id") == run.run_id)
            else:
                frame = storage.read_table(run.folder(table)).withColumn("run_date", F.lit(run.run_date).cast("date"))
            frame.createOrReplaceTempView(f"latest_{table}")
    try:
        with explained("sql"):
            return storage.spark.sql(query)
    except InputError as error:
        if "TABLE_OR_VIEW_NOT_FOUND" not in str(error):
            raise
        raise InputError(f"{error}\nPublished: {', '.join(available)}; the current run's as latest_NAME.") from None


def print_table(frame: DataFrame, out: TextIO) -> None:
    rows = _as_text(frame).head(MOST_TABLE_ROWS + 1)
    print_rows(frame.columns, rows[:MOST_TABLE_ROWS], out)
    if len(rows) > MOST_TABLE_ROWS:
        print(f"(The first {MOST_TABLE_ROWS:,} rows. --format csv prints them all.)", file=out)


def print_csv(frame: DataFrame, out: TextIO) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def inert(cell: str | None) -> str | None:
        return f"'{cell}" if cell and cell.lstrip(" \n").startswith(FORMULA_STARTS) else cell

    is_number = [isinstance(field.dataType, NumericType) for field in frame.schema]
    writer = csv.writer(out)
    writer.writerow(map(inert, frame.columns))
    for row in _as_text(frame).toLocalIterator():
        writer.writerow(cell if number else inert(cell) for cell, number in zip(row, is_number, strict=True))


def print_json_lines(frame: DataFrame, out: TextIO) -> None:
    for row in frame.select(F.to_json(F.struct("*"), JSON_OPTIONS)).toLocalIterator():
        print(row[0], file=out)


def _as_text(frame: DataFrame) -> DataFrame:
    numbered = frame.toDF(*(f"column{place}" for place in range(len(frame.columns))))
    return numbered.select(*(F.col(name).cast("string") for name in numbered.columns))
