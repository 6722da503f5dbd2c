"""Files, jars and table formats through the JVM's own objects, where Spark has no API for them."""

import json
import re
import time
from contextlib import suppress
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import BinaryType, StructField, StructType

NANOSECONDS = {"MILLIS": 10**6, "MICROS": 1000, "NANOS": 1}


def has_class(spark: SparkSession, name: str) -> bool:
    session: Any = spark._jsparkSession
    try:
        session.sharedState().jarClassLoader().loadClass(name)
    except Py4JJavaError:
        return False
    return True


def of_unknown_size(frame: DataFrame) -> DataFrame:
    """An RDD has no statistics."""
    session: Any = frame.sparkSession._jsparkSession
    given: Any = frame._jdf
    return DataFrame(session.createDataFrame(given.rdd(), given.schema()), frame.sparkSession)


def hadoop_version(spark: SparkSession) -> str:
    return hadoop_classes(spark).util.VersionInfo.getVersion()


def iceberg_table(spark: SparkSession, name: str) -> Any:
    """Iceberg's own object, which can expire snapshots in a session without its SQL extensions."""
    jvm: Any = spark._jvm
    return jvm.org.apache.iceberg.spark.Spark3Util.loadIcebergTable(spark._jsparkSession, name)


def cut_iceberg_history(spark: SparkSession, name: str) -> None:
    """Leave one snapshot, whose manifests list only its own files, and no file that it does not use."""
    jvm: Any = spark._jvm
    table = iceberg_table(spark, name)
    if table.currentSnapshot():
        table.rewriteManifests().clusterBy(jvm.com.google.common.base.Functions.constant("all")).commit()
        table.expireSnapshots().expireOlderThan(int(1000 * time.time()) + 1).commit()
    actions = jvm.org.apache.iceberg.spark.actions.SparkActions.get(spark._jsparkSession)
    actions.deleteOrphanFiles(table).olderThan(int(1000 * time.time())).execute()


def cut_delta_log(spark: SparkSession, location: str) -> None:
    """Begin the log at a checkpoint of the newest version, as Delta's own cleanup does once the others are old."""
    jvm: Any = spark._jvm
    log = jvm.org.apache.spark.sql.delta.DeltaLog.forTable(spark._jsparkSession, location)
    log.checkpoint()
    file_system, folder = hadoop_path(spark, f"{location}/_delta_log")
    files = {status.getPath().getName(): status.getPath() for status in file_system.listStatus(folder)}
    newest = max(name[:20] for name in files if name[:20].isdigit())
    for name in sorted(files):
        if name[:20].isdigit() and name[:20] < newest:
            file_system.delete(files[name], False)


def hadoop_classes(spark: SparkSession) -> Any:
    jvm: Any = spark._jvm
    return jvm.org.apache.hadoop


def rename_over(spark: SparkSession, file_system: Any, source: Any, target: Any) -> None:
    """Replace a file, in one step wherever the store can."""
    # A POSIX file system replaces it here. HDFS declines, and replaces it in one step through FileContext.
    with suppress(Py4JJavaError):
        if file_system.rename(source, target):
            return
    gateway: Any = spark.sparkContext._gateway
    fs = hadoop_classes(spark).fs
    overwrite = gateway.new_array(fs.Options.Rename, 1)
    overwrite[0] = fs.Options.Rename.OVERWRITE
    fs.FileContext.getFileContext(file_system.getUri(), file_system.getConf()).rename(source, target, overwrite)


def hadoop_path(spark: SparkSession, path: str) -> tuple[Any, Any]:
    """Hadoop's file system and path objects, with the session's credentials."""
    session: Any = spark._jsparkSession
    location = hadoop_classes(spark).fs.Path(path)
    file_system = location.getFileSystem(session.sessionState().newHadoopConf())
    return file_system, file_system.makeQualified(location)


class ParquetFooters:
    def __init__(self, spark: SparkSession) -> None:
        jvm: Any = spark._jvm
        state: Any = spark._jsparkSession.sessionState()
        parquet, sources = jvm.org.apache.parquet, jvm.org.apache.spark.sql.execution.datasources
        self._settings, self._path = state.newHadoopConf(), hadoop_classes(spark).fs.Path
        self._read_footer, self._message = parquet.hadoop.ParquetFileReader.readFooter, parquet.schema.MessageType
        self._schema_only = parquet.format.converter.ParquetMetadataConverter.SKIP_ROW_GROUPS
        self._with_row_groups = parquet.format.converter.ParquetMetadataConverter.NO_FILTER
        self._predicates, self._as_filter = parquet.filter2.predicate.FilterApi, parquet.filter2.compat.FilterCompat.get
        self._filter_row_groups = parquet.filter2.compat.RowGroupFilter.filterRowGroups
        self._converter = sources.parquet.ParquetToSparkSchemaConverter(state.conf())

    def schema_text(self, file: str) -> str:
        return self._schema(file).toString()

    def field_texts(self, file: str) -> dict[str, str]:
        return {field.getName(): field.toString() for field in self._schema(file).getFields()}

    def readable_schema(self, file: str) -> StructType:
        """Without the columns of types that Spark refuses, so that an unused one does not stop it. UUIDs are bytes."""
        return self._readable(self._schema(file))

    def logical_types(self, file: str) -> list[tuple[list[str], str]]:
        """The path and Parquet's type, such as UUID, of each column outside lists and maps."""
        return [
            (list(column.getPath()), str(column.getPrimitiveType().getLogicalTypeAnnotation()))
            for column in self._schema(file).getColumns()
            if not column.getMaxRepetitionLevel()
        ]

    def ends_before(self, file: str, column: str, micros: int) -> bool:
        """Whether the statistics show that this column of timestamps has none from then on, if read as UTC."""
        footer = self._read_footer(self._settings, self._path(file), self._with_row_groups)
        schema = footer.getFileMetaData().getSchema()
        unit = re.search(rf"^  \w+ int64 {re.escape(column)} \(TIMESTAMP\((\w+),", schema.toString(), re.MULTILINE)
        # py4j would send a small number as an Integer.
        if not unit or (least := micros * 1000 // NANOSECONDS[unit[1]]) < 2**31 or "." in column:
            return False
        is_recent = self._as_filter(self._predicates.gtEq(self._predicates.longColumn(column), least))
        return self._filter_row_groups(is_recent, footer.getBlocks(), schema).isEmpty()

    def _schema(self, file: str) -> Any:
        return self._read_footer(self._settings, self._path(file), self._schema_only).getFileMetaData().getSchema()

    def _readable(self, group: Any) -> StructType:
        fields = []
        for field in group.getFields():
            kind = str(field.getLogicalTypeAnnotation())
            if kind == "UUID":
                fields.append(StructField(field.getName(), BinaryType()))
            elif kind == "None" and not field.isPrimitive() and field.getRepetition().name() != "REPEATED":
                if inner := self._readable(field):
                    fields.append(StructField(field.getName(), inner))
            # Spark converts a time of day, and then refuses to read any table that has one.
            elif "(TIME(" not in field.toString():
                with suppress(AnalysisException):
                    converted = self._converter.convert(self._message("row", [field]))
                    fields += StructType.fromJson(json.loads(converted.json())).fields
        return StructType(fields)
