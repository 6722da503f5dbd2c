"""What a session needs for Delta, Iceberg, S3 and the Hive metastore, and what to say when it lacks it."""

from collections.abc import Iterator

import pyspark
from pyspark.sql import SparkSession

from sparkugc.cluster.jvm import has_class, jar_versions
from sparkugc.config.schema import Settings
from sparkugc.errors import InputError

CLASSES = {
    "delta": "io.delta.sql.DeltaSparkSessionExtension",
    "iceberg": "org.apache.iceberg.spark.SparkCatalog",
    "s3a": "org.apache.hadoop.fs.s3a.S3AFileSystem",
}
# By Spark's release line.
PACKAGES = {
    "delta": {
        "3.5": "io.delta:delta-spark_{scala}:3.3.2",
        "4.0": "io.delta:delta-spark_4.0_{scala}:4.4.1",
        "4.1": "io.delta:delta-spark_4.1_{scala}:4.4.1",
    },
    "iceberg": {
        line: f"org.apache.iceberg:iceberg-spark-runtime-{line}_{{scala}}:1.12.0" for line in ("3.5", "4.0", "4.1")
    },
}
DELTA_PROPERTIES = {
    "spark.sql.extensions": CLASSES["delta"],
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}


def connectors(settings: Settings) -> Iterator[tuple[str, str]]:
    """Each setting that needs a jar, with the jar's name in CLASSES."""
    places = {f"input.{name}": source for name, source in settings.input if source} | {"output": settings.output}
    for setting, place in places.items():
        if place.format in PACKAGES:
            yield f"{setting}.format", place.format
        if (place.path or "").startswith("s3a:"):
            yield f"{setting}.path", "s3a"


def session_defaults(settings: Settings) -> dict[str, str]:
    """Properties that must be set before Spark starts. The caller's own come first."""
    defaults = dict(DELTA_PROPERTIES) if "delta" in dict(connectors(settings)).values() else {}
    if settings.output.database or any(source and source.table for _, source in settings.input):
        defaults["spark.sql.catalogImplementation"] = "hive"
    return defaults


def check_connectors(spark: SparkSession, settings: Settings) -> None:
    for setting, name in connectors(settings):
        if not has_class(spark, CLASSES[name]):
            raise InputError(f"{setting} needs a jar that Spark lacks. {remedy(spark, name)}")
        if name == "delta" and CLASSES[name] not in (spark.conf.get("spark.sql.extensions", None) or ""):
            wanted = " and ".join(f"{key} = {value}" for key, value in DELTA_PROPERTIES.items())
            raise InputError(f"{setting}: this session was started without Delta. Set {wanted}.")


def remedy(spark: SparkSession, name: str) -> str:
    line, (scala, hadoop) = ".".join(pyspark.__version__.split(".")[:2]), jar_versions(spark)
    package = PACKAGES[name].get(line) if name in PACKAGES else f"org.apache.hadoop:hadoop-aws:{hadoop}"
    if package is None:
        return f"This release knows no {name} build for Spark {line}. Use Spark {' or '.join(PACKAGES[name])}."
    package = package.format(scala=scala)
    return f'Give spark-submit --packages {package}, or else set jars.packages = "{package}" under [spark].'
