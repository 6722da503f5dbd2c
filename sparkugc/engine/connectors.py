"""What a session needs for Delta, Iceberg, S3 and the Hive metastore, and what to say when it lacks it."""

from collections.abc import Iterator

from pyspark.sql import SparkSession

from sparkugc.config.schema import Settings
from sparkugc.engine.jvm import hadoop_version, has_class
from sparkugc.engine.versions import PACKAGES, check_iceberg_jar, remedy
from sparkugc.errors import InputError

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
    # A database may be on S3 although no setting says so.
    defaults = S3_PROPERTIES | (DELTA_PROPERTIES if "delta" in dict(connectors(settings)).values() else {})
    if settings.output.database or any(source and source.table for _, source in settings.input):
        defaults["spark.sql.catalogImplementation"] = "hive"
    return defaults


def check_connectors(spark: SparkSession, settings: Settings) -> None:
    properties = spark.conf.getAll
    catalogs = ((key, "iceberg") for key, value in properties.items() if value.startswith("org.apache.iceberg.spark.S"))
    for setting, name in (*connectors(settings), *catalogs):
        if name == "iceberg":
            # A session that the caller started has not been checked.
            check_iceberg_jar(properties)
        if not has_class(spark, CLASSES[name]):
            package = f"org.apache.hadoop:hadoop-aws:{hadoop_version(spark)}" if name == "s3a" else None
            raise InputError(f"{setting} needs a jar that Spark lacks.\n{remedy(name, package)}")
        if name == "delta" and CLASSES[name] not in (spark.conf.get("spark.sql.extensions", None) or ""):
            wanted = " and ".join(f"{key} = {value}" for key, value in DELTA_PROPERTIES.items())
            raise InputError(f"{setting}: this session was started without Delta. Set {wanted}.")
