"""Opening an input: a path, a catalog table or a query."""

import re
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from sparkugc.config.schema import Source
from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.listing import Files, list_files, path_of
from sparkugc.data.reading.parquet_files import read_parquet
from sparkugc.data.reading.text_files import read_csv, read_json
from sparkugc.errors import InputError

FORMAT_OF_EXTENSION = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv", ".txt"), "csv"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    ".orc": "orc",
    ".parquet": "parquet",
}
COMPRESSION_EXTENSIONS = (".gz", ".bz2", ".zst")
UNREAD_EXTENSIONS = (".xlsx", ".xls", ".ods", ".zip")
FILES_IN_SQL = re.compile(r"\b(?:parquet|orc|csv|json|text)\s*\.\s*`([^`]*/[^`]*)`", re.I)


def files_of(spark: SparkSession, source: Source, setting: str) -> Files | None:
    """None for a source that is more than its files."""
    if not source.path or source.format in ("delta", "iceberg"):
        return None
    with explained(f"{setting}.path"):
        return list_files(spark, source.path, _options(source), setting)


def open_source(
    spark: SparkSession, source: Source, files: Files | None, setting: str, keys: list[str], others: list[str]
) -> list[DataFrame]:
    """One frame for each form that its files have. `keys` are its columns of ids, and `others` the rest in use."""
    origin = "query" if source.query else "table" if source.table else "path"
    with explained(f"{setting}.{origin}"):
        for path in FILES_IN_SQL.findall(source.query or source.table or ""):
            _refuse_partly_read(spark, path, setting)
        if source.query:
            # As a subquery, a statement that writes is a syntax error and not a side effect.
            return [spark.sql(f"SELECT * FROM (\n{source.query.strip().rstrip(';')}\n)")]
        if source.table:
            return [spark.read.options(**source.options).table(source.table)]
        if files is None:
            return [spark.read.format(str(source.format)).options(**source.options).load(source.path)]
        return _read_files(files, source, setting, keys, others)


def _refuse_partly_read(spark: SparkSession, path: str, setting: str) -> None:
    """In SQL, Spark lists the files itself."""
    paths = list_files(spark, path, {}, setting).paths
    if missed := set(paths) - {path_of(spark, uri) for uri in spark.read.text(path).inputFiles()}:
        raise InputError(
            f"{setting}: Spark's SQL would pass over {len(missed):,} file(s) in subfolders of {path}, such as "
            f"{min(missed)}. Read the folder by `path`, or name its subfolders too."
        )


def _read_files(files: Files, source: Source, setting: str, keys: list[str], others: list[str]) -> list[DataFrame]:
    spark, path, options = files.spark, str(source.path), _options(source)
    if not files.paths:
        spark.read.text(path)  # Says so if the path does not exist.
        raise InputError(f"{setting} is empty: {path} holds no data, not even a header. Check its path.")
    formats = {file: source.format or _format_of(file, setting) for file in files.paths}
    usual = next(filter(None, formats.values()), None) or _format_of(path, setting) or "parquet"
    by_format = defaultdict(list)
    for file, file_format in formats.items():
        by_format[file_format or usual].append(file)
    frames = []
    for file_format, paths in by_format.items():
        match file_format:
            case "csv":
                frames += read_csv(files.only(paths), options, setting, keys)
            case "json":
                frames.append(read_json(files.only(paths), options, setting))
            case "parquet":
                frames += read_parquet(files.only(paths), options, keys + others)
            case _:
                frames.append(files.only(paths).load(spark.read.options(**options), "orc"))
    return frames


def _options(source: Source) -> dict[str, Any]:
    return {name.lower(): value for name, value in source.options.items()}


def _format_of(path: str, setting: str) -> str | None:
    name = PurePosixPath(path.lower())
    extension = name.with_suffix("").suffix if name.suffix in COMPRESSION_EXTENSIONS else name.suffix
    if extension in UNREAD_EXTENSIONS:
        raise InputError(f"{setting}.path: Spark reads no {extension} files. Save the table as CSV or Parquet: {path}")
    return FORMAT_OF_EXTENSION.get(extension)
