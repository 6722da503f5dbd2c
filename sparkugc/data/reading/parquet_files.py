"""Parquet files, each under its own schema. Spark would read them all under the first one's, whatever their units."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkugc.data.log import MICROS_A_DAY
from sparkugc.data.reading.columns import FILE, backticked, plain_name, quoted
from sparkugc.data.reading.listing import REQUESTS_AT_ONCE, Files
from sparkugc.engine.jvm import ParquetFooters


def read_parquet(files: Files, options: Mapping[str, Any], columns: list[str]) -> list[DataFrame]:
    """One frame for each set of types that the files have for these columns."""
    footers, by_schema = ParquetFooters(files.spark), defaultdict(list)
    by_types: dict[frozenset[str], list[str]] = defaultdict(list)
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        for path, text in zip(files.paths, pool.map(footers.schema_text, files.paths), strict=True):
            by_schema[text].append(path)
    wanted = {plain_name(name) for column in columns for name in (column, column.partition(".")[0])}
    for paths in by_schema.values():
        types = footers.field_texts(paths[0]).items()
        by_types[frozenset(text for name, text in types if plain_name(name) in wanted)] += paths
    frames = []
    for paths in by_types.values():
        schema = footers.readable_schema(paths[0])
        frame = files.only(paths).load(files.spark.read.options(**options).schema(schema), "parquet")
        for (name, *inner), kind in footers.logical_types(paths[0]):
            if convert := CONVERSIONS.get(kind):
                frame = frame.withColumn(name, _converted(quoted(name), inner, convert))
        # A day without rows is often written without its columns or their types.
        if len(by_types) == 1 or (schema and not frame.select(FILE).isEmpty()):
            frames.append(frame)
    if str(options.get("mergeschema")).lower() == "true":
        names = {name for frame in frames for name in frame.columns if plain_name(name) in wanted}
        frames = [frame.withColumns(dict.fromkeys(names - set(frame.columns), F.lit(None))) for frame in frames]
    return frames or [frame]


def files_since(files: Files, column: str, since: int) -> Files:
    """Without the Parquet files whose times are all older, but with one at least, for its columns.

    Spark itself would skip none whose times have no zone, which is how pandas and pyarrow write them.
    """
    footers = ParquetFooters(files.spark)

    def is_old(path: str) -> bool:
        # A day covers any time zone.
        return path.endswith(".parquet") and footers.ends_before(path, column, since - MICROS_A_DAY)

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        old = dict(zip(files.paths, pool.map(is_old, files.paths), strict=True))
    return files.only([path for path in files.paths if not old[path]] or files.paths[-1:])


def _converted(column: Column, inner: Sequence[str], convert: Callable[[Column], Column]) -> Column:
    if not inner:
        return convert(column)
    return column.withField(backticked(inner[0]), _converted(column.getField(inner[0]), inner[1:], convert))


def _instant(nanoseconds: Column) -> Column:
    return F.timestamp_micros(F.floor(nanoseconds.cast("decimal(19,0)") / 1000).cast("long"))


def _local_time(nanoseconds: Column) -> Column:
    return F.convert_timezone(F.current_timezone(), F.lit("UTC"), _instant(nanoseconds))


def _uuid_text(raw: Column) -> Column:
    return F.regexp_replace(F.lower(F.hex(raw)), "(.{8})(.{4})(.{4})(.{4})(.{12})", "$1-$2-$3-$4-$5")


# Parquet's types that Spark gives as bare numbers or bytes.
CONVERSIONS = {"TIMESTAMP(NANOS,true)": _instant, "TIMESTAMP(NANOS,false)": _local_time, "UUID": _uuid_text}
