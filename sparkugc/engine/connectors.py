"""What a session needs for Delta, Iceberg, S3 and the Hive metastore, and what to say when it lacks it."""

import re
from collections.abc import Iterator

from pyspark.sql import SparkSession

from sparkugc.config.schema import Output, Settings, Source
from sparkugc.engine.jvm import hadoop_version, has_class
from sparkugc.engine.versions import PACKAGES, check_iceberg_jar, remedy
from sparkugc.errors import InputError
from sparkugc.progress import log

CLASSES = {
    "delta": "io.delta.sql.DeltaSparkSessionExtension",
    "iceberg": "org.apache.iceberg.spark.SparkCatalog",
    "s3a": "org.apache.hadoop.fs.s3a.S3AFileSystem",
}
DELTA_PROPERTIES = {
    "spark.sql.extensions": CLASSES["delta"],
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}
# Hadoop 3.5's own choice caches each file's length and content, and so misreads one that has just been rewritten.
S3_PROPERTIES = {"spark.hadoop.fs.s3a.input.stream.type": "classic"}
# Where Spark finds this class, it commits files to S3 without copying them.
S3_COMMITTER = "org.apache.spark.internal.io.cloud.PathOutputCommitProtocol"
CATALOG_TABLE_IN_SQL = re.compile(
    r"(?:\b(?:from|join|table)\s++|`\s*+\w*+\s*+,\s*+)(?!\(|values\b|\w++\s*+\(|(?:parquet|orc|csv|json|text)\s*+\.\s*+`)",
    re.I,
)


def connectors(settings: Settings) -> Iterator[tuple[str, str]]:
    """Each setting that needs a jar, with the jar's name in CLASSES."""
    places: dict[str, Source | Output] = {**settings.sources, "output": settings.output}
    for setting, place in places.items():
        if place.format in PACKAGES:
            yield f"{setting}.format", place.format
        if (place.path or "").startswith("s3a:"):
            yield f"{setting}.path", "s3a"


def session_defaults(settings: Settings) -> dict[str, str]:
    """Properties that must be set before Spark starts. The caller's own come first."""
    # A database may be on S3 although no setting says so.
    defaults = S3_PROPERTIES | (DELTA_PROPERTIES if "delta" in dict(connectors(settings)).values() else {})
    if settings.output.database or any(map(_may_name_table, settings.sources.values())):
        defaults["spark.sql.catalogImplementation"] = "hive"
    return defaults


def _may_name_table(source: Source) -> bool:
    """An embedded metastore serves one process at a time, so a query that reads only files is spared it."""
    return bool(source.table or CATALOG_TABLE_IN_SQL.search(source.query or ""))


def check_connectors(spark: SparkSession, settings: Settings) -> None:
    properties = spark.conf.getAll
    catalogs = ((key, "iceberg") for key, value in properties.items() if value.startswith("org.apache.iceberg.spark.S"))
    for setting, name in (*connectors(settings), *catalogs):
        if name == "iceberg":
            # A session that the caller started has not been checked.
            check_iceberg_jar(properties)
        if not has_class(spark, CLASSES[name]):
            package = _s3_packages(spark) if name == "s3a" else None
            raise InputError(f"{setting} needs a jar that Spark lacks.\n{remedy(name, package)}")
        if name == "delta" and CLASSES[name] not in (spark.conf.get("spark.sql.extensions", None) or ""):
            wanted = " and ".join(f"{key} = {value}" for key, value in DELTA_PROPERTIES.items())
            raise InputError(f"{setting}: this session was started without Delta. Set {wanted}.")


def warn_of_object_store(spark: SparkSession, settings: Settings, path: str) -> None:
    """Of what is slow or fragile where a rename is a copy."""
    chosen = settings.output
    if path.startswith("s3a:") and not has_class(spark, S3_COMMITTER):
        log.warning(
            "Without an S3 committer, each file is written and then copied.\n%s", remedy("s3a", _s3_packages(spark))
        )
    kind = (
        spark.conf.get(f"spark.sql.catalog.{chosen.database.partition('.')[0]}.type", None)
        if chosen.database
        else "hadoop"
    )
    if chosen.format == "iceberg" and kind == "hadoop":
        log.warning(
            "On an object store, Iceberg's Hadoop catalog can lose a commit if anything but sparkugc writes to these "
            "tables, as a compaction does. Name a Glue, Hive or REST catalog in output.database."
        )


def _s3_packages(spark: SparkSession) -> str:
    committer = f"org.apache.spark:spark-hadoop-cloud_2.13:{spark.version}"
    return f"org.apache.hadoop:hadoop-aws:{hadoop_version(spark)},{committer}"
