"""Opening an input: a path, a catalog table or a query."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from sparkugc.cluster.session import hadoop_path
from sparkugc.config.schema import Source
from sparkugc.errors import InputError

FORMAT_OF_EXTENSION = {
    ".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".ndjson": "json", ".orc": "orc",
}  # fmt: skip
COMPRESSION_EXTENSIONS = (".gz", ".bz2", ".zst")
# Spark's conditions for a file that is not what its format says, or is damaged.
UNREADABLE = re.compile(
    r"\[(FAILED_READ_FILE|CANNOT_READ_FILE_FOOTER|MALFORMED_|PARQUET_TYPE_ILLEGAL)|is not a Parquet file"
    r"|No FileSystem for scheme|URISyntaxException|ClassNotFoundException: Class .*FileSystem"
    r"|AccessDeniedException|UnknownStoreException"
)


def open_source(spark: SparkSession, source: Source, setting: str) -> DataFrame:
    origin = "query" if source.query else "table" if source.table else "path"
    with explained(f"{setting}.{origin}"):
        if source.query:
            # As a subquery, a statement that writes is a syntax error and not a side effect.
            return spark.sql(f"SELECT * FROM (\n{source.query.strip().rstrip(';')}\n)")
        if source.table:
            return spark.read.options(**source.options).table(source.table)
        return _read_path(spark, source, setting)


@contextmanager
def explained(setting: str) -> Iterator[None]:
    """Turn Spark's complaints about an input into a short message that names its setting."""
    try:
        yield
    except AnalysisException as error:
        raise InputError(f"{setting}: {first_lines(error)}") from None
    except Exception as error:
        causes = [line.strip() for line in str(error).splitlines() if UNREADABLE.search(line)]
        if not causes:
            raise
        cause = re.sub(r"^.*(Exception|Error): | SQLSTATE: \w+", "", causes[-1])[:500]
        raise InputError(f"{setting}: {cause}\nCheck the path, and its `format`, `options` and credentials.") from None


def first_lines(error: Exception) -> str:
    """Spark's message without the query plan that follows it."""
    return re.sub(r"\s*SQLSTATE: \w+", "", str(error).strip().split("\n")[0]).rstrip(";")


def last_line(error: Exception) -> str:
    """The innermost cause that a failed task's report names."""
    causes = re.findall(r"^(?:Caused by: )?[\w.]*(?:Error|Exception)\b.*", str(error), re.M)
    return causes[-1][:500] if causes else first_lines(error)


def _read_path(spark: SparkSession, source: Source, setting: str) -> DataFrame:
    name = PurePosixPath(str(source.path).lower())
    extension = name.with_suffix("").suffix if name.suffix in COMPRESSION_EXTENSIONS else name.suffix
    file_format = source.format or FORMAT_OF_EXTENSION.get(extension, "parquet")
    if not source.format and file_format == "parquet":
        _refuse_table_folder(spark, str(source.path), setting)
    reader = spark.read.format(file_format)
    if file_format == "csv":
        # Without schema inference every column is text, so that 007 and 7 stay two ids.
        reader = reader.options(header=True, multiLine=True, escape='"', sep="\t" if extension == ".tsv" else ",")
    if file_format == "json":
        reader = reader.options(mode="FAILFAST")
    return reader.options(**source.options).load(source.path)


def _refuse_table_folder(spark: SparkSession, path: str, setting: str) -> None:
    """Read as plain Parquet, such a table would bring back every row that it has deleted."""
    for table_format, mark in (("delta", "_delta_log"), ("iceberg", "metadata/*.metadata.json")):
        file_system, place = hadoop_path(spark, f"{path}/{mark}")
        if file_system.globStatus(place):
            raise InputError(f'{setting}.path is a table of another format. Set {setting}.format = "{table_format}".')
