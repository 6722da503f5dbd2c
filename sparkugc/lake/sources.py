"""Opening an input: a path, a catalog table or a query."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkugc.cluster.jvm import first_data_file, hadoop_path, nanosecond_columns
from sparkugc.config.schema import Source
from sparkugc.errors import InputError
from sparkugc.lake.columns import backticked, quoted
from sparkugc.lake.faults import explained
from sparkugc.lake.text_files import read_csv, read_json

FORMAT_OF_EXTENSION = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv", ".txt"), "csv"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    ".orc": "orc",
}
COMPRESSION_EXTENSIONS = (".gz", ".bz2", ".zst")
UNREAD_EXTENSIONS = (".xlsx", ".xls", ".ods", ".zip")


def open_source(spark: SparkSession, source: Source, setting: str, keys: list[str]) -> DataFrame:
    """`keys` are its columns of ids."""
    origin = "query" if source.query else "table" if source.table else "path"
    with explained(f"{setting}.{origin}"):
        if source.query:
            # As a subquery, a statement that writes is a syntax error and not a side effect.
            return spark.sql(f"SELECT * FROM (\n{source.query.strip().rstrip(';')}\n)")
        if source.table:
            return spark.read.options(**source.options).table(source.table)
        return _read_path(spark, source, setting, keys)


def _read_path(spark: SparkSession, source: Source, setting: str, keys: list[str]) -> DataFrame:
    path = str(source.path)
    options = {name.lower(): value for name, value in source.options.items()}
    file = first_data_file(spark, path, str(options.get("pathglobfilter", "*")))
    file_format = source.format or _format_of(spark, path, file or path, setting)
    if file_format == "csv":
        below = (file or "").removeprefix("" if "basepath" in options else hadoop_path(spark, path)[1].toString())
        return read_csv(spark, path, source.options, setting, keys, re.findall(r"/([^/=]+)=[^/]*(?=/)", below))
    if file_format == "json":
        return read_json(spark, path, source.options, setting)
    frame = spark.read.format(file_format).options(**source.options).load(path)
    for (name, *inner), has_zone in nanosecond_columns(spark, file) if file and file_format == "parquet" else ():
        frame = frame.withColumn(name, _as_times(quoted(name), inner, has_zone))
    return frame


def _format_of(spark: SparkSession, path: str, file: str, setting: str) -> str:
    # Read as plain Parquet, such a table would bring back every row that it has deleted.
    for table_format, mark in (("delta", "_delta_log"), ("iceberg", "metadata/*.metadata.json")):
        file_system, place = hadoop_path(spark, f"{path}/{mark}")
        if file_system.globStatus(place):
            raise InputError(f'{setting}.path is a table of another format. Set {setting}.format = "{table_format}".')
    for name in map(PurePosixPath, (file.lower(), path.lower())):
        extension = name.with_suffix("").suffix if name.suffix in COMPRESSION_EXTENSIONS else name.suffix
        if extension in UNREAD_EXTENSIONS:
            raise InputError(f"{setting}.path: Spark reads no {extension} files. Save the table as CSV or Parquet.")
        if extension in FORMAT_OF_EXTENSION:
            return FORMAT_OF_EXTENSION[extension]
    return "parquet"


def _as_times(column: Column, inner: Sequence[str], has_zone: bool) -> Column:
    """Spark gives Parquet's nanosecond times as bare numbers."""
    if inner:
        return column.withField(backticked(inner[0]), _as_times(column.getField(inner[0]), inner[1:], has_zone))
    instant = F.timestamp_micros(F.floor(column.cast("decimal(19,0)") / 1000).cast("long"))
    return instant if has_zone else F.convert_timezone(F.current_timezone(), F.lit("UTC"), instant)
