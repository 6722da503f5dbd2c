"""The data files that an input's path stands for.

Spark's own listing passes over a plain subfolder without a word, and takes the files of a Delta table for plain ones.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any
from urllib.parse import unquote

from py4j.protocol import Py4JJavaError
from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F

from sparkugc.data.reading.columns import FILE, plain_name
from sparkugc.engine.jvm import hadoop_classes, hadoop_path
from sparkugc.engine.session import sql_settings
from sparkugc.errors import InputError

# An object store answers each request slowly, and many at once.
REQUESTS_AT_ONCE = 16
# What marks the folder of a table that keeps its deleted rows in its files.
TABLE_MARKS = {
    "Delta": "_delta_log",
    "Iceberg": "metadata/*.metadata.json",
    "Hudi": ".hoodie",
    "Paimon": "snapshot/LATEST",
    "transactional Hive": "{base,delta,delete_delta}_00[0-9][0-9][0-9][0-9][0-9]*",
}
MARK_NAMES = re.compile(r"_delta_log|metadata|\.hoodie|snapshot|(base|delta|delete_delta)_\d.*")
# Where writers keep unfinished files and their own records.
WORK_FOLDER = re.compile(
    r"\..*|__magic.*|_(temporary|temp|(task_)?tmp(\..*)?|(impala_insert_)?staging|scratch.*|trash|logs|checkpoints?"
    r"|schemas|(spark_)?metadata|symlink_format_manifest)",
    re.I,
)
HIDDEN_FILE = re.compile(r"\..*|_[^=]*|.*\._COPYING_")
# A job to look files up pays only where each request is slow.
LISTED_BY_DRIVER = {"spark.sql.sources.parallelPartitionDiscovery.threshold": "10000"}
STREAM_LOG = "_spark_metadata"


@dataclass(frozen=True)
class Files:
    spark: SparkSession
    paths: Sequence[str]
    partitions: Sequence[str] = ()  # the names in folders such as day=2024-03-01
    # For each path, a text that changes whenever the file does.
    stamps: Mapping[str, str] = field(default_factory=dict)

    def only(self, paths: Iterable[str]) -> Files:
        return replace(self, paths=list(paths))

    def load(self, reader: DataFrameReader, file_format: str) -> DataFrame:
        """With the column FILE, and a text column for each partition that the files themselves lack."""
        with sql_settings(self.spark, LISTED_BY_DRIVER if self.paths[0].startswith("file:") else {}):
            frame = reader.option("recursiveFileLookup", True).load(list(map(escape_pattern, self.paths)), file_format)
        file, own = frame.metadataColumn("_metadata")["file_path"], set(map(plain_name, frame.columns))
        lacking = (name for name in self.partitions if plain_name(name) not in own)
        return frame.select("*", *(_partition(file, name) for name in lacking), file.alias(FILE))


def escape_pattern(path: str) -> str:
    """Spark takes a path as a pattern."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", path)


def path_of(spark: SparkSession, uri: str) -> str:
    """From a value of the column FILE to the form in `Files.paths`."""
    return hadoop_classes(spark).fs.Path(unquote(uri)).toString()


def list_files(spark: SparkSession, pattern: str, options: dict[str, Any], setting: str) -> Files:
    """All files at any depth that are not empty. `options` are the reader's, in lower case."""
    (file_system, place), hadoop = hadoop_path(spark, pattern), hadoop_classes(spark).fs
    as_path, is_wanted = hadoop.Path, hadoop.GlobFilter(str(options.get("pathglobfilter", "*")))
    base = "basepath" in options and hadoop_path(spark, str(options["basepath"]))[1].toString()

    def refuse_table(folder: str) -> None:
        for name, mark in TABLE_MARKS.items():
            if file_system.globStatus(as_path(f"{escape_pattern(folder)}/{mark}")):
                raise _is_table(folder, name, setting)

    def refuse_table_above(folder: str) -> None:
        try:
            refuse_table(folder)
        except Py4JJavaError as error:
            # A role may be allowed to read a folder, and not those above it.
            if not re.search(r"Access(Denied|Control)|Permission|\b403\b", str(error)):
                raise

    def children(folder: str) -> list[tuple[str, Any]]:
        found = _by_path(file_system.listStatus(as_path(folder)))
        names = [path.rpartition("/")[2] for path, _ in found]
        if any(map(MARK_NAMES.fullmatch, names)):
            refuse_table(folder)
        if STREAM_LOG in names:
            # Only the log of a streaming job tells its finished files from those of failed attempts.
            committed = spark.read.text(escape_pattern(folder)).inputFiles()
            return _by_path(file_system.getFileStatus(as_path(unquote(uri))) for uri in committed)
        return found

    # A work folder is read only where the path names it, and not where a wildcard matches it.
    named = set(place.toString().split("/"))
    level = [
        (path, status, base or path)
        for path, status in _by_path(file_system.globStatus(place) or ())
        if not any(map(WORK_FOLDER.fullmatch, set(path.split("/")) - named))
    ]
    matched, paths, partitions = {path for path, _, _ in level}, dict[str, str](), set[str]()
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        # A partition is no table's own folder, and there may be thousands.
        above = {folder for path in matched for folder in _folders_above(path)}
        list(pool.map(refuse_table_above, sorted(folder for folder in above if not re.search("=[^/]*$", folder))))
        while level:
            folders = {}
            for path, status, root in level:
                name = path.rpartition("/")[2]
                if status.isDirectory():
                    if path in matched or not WORK_FOLDER.fullmatch(name):
                        folders[path] = root
                elif (
                    not HIDDEN_FILE.fullmatch(name) and (size := status.getLen()) and is_wanted.accept(status.getPath())
                ):
                    paths[path] = sha256(f"{path} {size} {status.getModificationTime()}".encode()).hexdigest()[:16]
                    partitions.update(re.findall(r"/([^/=]+)=[^/]*(?=/)", path.removeprefix(root)))
            listed = zip(pool.map(children, folders), folders.values(), strict=True)
            level = [(*child, root) for found, root in listed for child in found]
    return Files(spark, sorted(paths), sorted(partitions), paths)


def _by_path(statuses: Iterable[Any]) -> list[tuple[str, Any]]:
    return [(status.getPath().toString(), status) for status in statuses]


def _folders_above(path: str) -> Iterator[str]:
    """Up to the root of the disk or the bucket."""
    scheme, rest = re.split(r"(?<=:)(?=/)", path, maxsplit=1)
    while (rest := rest.rpartition("/")[0]).strip("/"):
        yield scheme + rest


def _is_table(folder: str, name: str, setting: str) -> InputError:
    remedy = f"Read it through its catalog, with {setting}.table or a query."
    if name in ("Delta", "Iceberg"):
        remedy = f'Set {setting}.path to that folder, and {setting}.format = "{name.lower()}".'
    return InputError(
        f"{setting}: {folder} is a table in the {name} format, whose files still hold deleted rows. {remedy}"
    )


def _partition(file: Column, name: str) -> Column:
    def decoded(text: Column) -> Column:
        return F.coalesce(F.try_url_decode(F.replace(text, F.lit("+"), F.lit("%2B"))), text)

    # The file's address is escaped as a URL, and in it the value as Hive does.
    value = decoded(F.regexp_extract(decoded(file), f".*/{re.escape(name)}=([^/]*)/", 1))
    return F.when(~value.isin("", "__HIVE_DEFAULT_PARTITION__"), value).alias(name)
