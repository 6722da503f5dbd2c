"""The output folder: on this machine's file system, or wherever Hadoop reaches."""

import os
import shutil
import tempfile
import uuid
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, BinaryType, StructType

from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.listing import escape_pattern
from sparkugc.engine.jvm import hadoop_classes, hadoop_path, rename_over
from sparkugc.engine.session import sql_settings
from sparkugc.engine.spark import Rows, StoredTable, Table, as_frame
from sparkugc.errors import InputError
from sparkugc.output.locks import FileLock, LeaseLock, Lock
from sparkugc.output.places import unwritable

OBJECT_STORES = ("s3", "s3a", "s3n", "gs", "wasb", "wasbs", "oss", "cos")
# A copy keeps each file's range of ids, by which a reader skips the others.
FILE_BY_FILE = {"spark.sql.files.openCostInBytes": str(2**40), "spark.sql.files.maxPartitionBytes": str(2**30)}
# Parquet works these out for every value. Readers look rows up by other columns.
WRITE_OPTIONS = {
    "parquet.size.statistics.enabled": "false",
    **{f"parquet.column.statistics.enabled#{name}": "false" for name in ("payload", "state", "score", "source", "p_s")},
}
RAW_OPTIONS = {
    "compression": "none",
    "parquet.enable.dictionary": "false",
    "parquet.block.size": str(2**24),
}


class Storage(ABC):
    """Names are relative to the output folder."""

    renames_folders = True

    def __init__(self, spark: SparkSession, root: str, lock: Lock) -> None:
        self.spark, self.root, self._lock = spark, root, lock

    def url(self, name: str) -> str:
        return f"{self.root}/{name}"

    def read_table(self, name: str, all_dates: bool = False, schema: StructType | None = None) -> DataFrame:
        """Dates differ in their columns where a setting or a release added some."""
        reader = self.spark.read.schema(schema) if schema else self.spark.read
        return reader.option("mergeSchema", all_dates).parquet(escape_pattern(self.url(name)))

    def stored_table(self, name: str) -> StoredTable:
        return StoredTable(partial(self.read_table, name), self.local_folder(name))

    def local_folder(self, name: str) -> Path | None:
        """For tasks to open by its path, where they can."""
        return None

    def write_table(self, table: Rows, name: str, **constants: str) -> None:
        """`constants` are further columns that have one value."""
        self.check_lock()
        if isinstance(table, Table) and (folder := self.local_folder(name)):
            folder.mkdir(parents=True)
            table.write_to(folder, constants)
            (folder / "_SUCCESS").touch()
            return
        frame = as_frame(table).withColumns({key: F.lit(text) for key, text in constants.items()})
        # Blocks and vectors are floats, which neither repeat nor compress.
        is_raw = any(isinstance(field.dataType, BinaryType | ArrayType) for field in frame.schema)
        # Some object stores still show a folder for a while after its last file has gone.
        frame.write.options(**WRITE_OPTIONS | (RAW_OPTIONS if is_raw else {})).parquet(self.url(name), mode="overwrite")

    def write_rows(self, name: str, rows: pa.Table) -> None:
        """A few, as one Parquet file and without a Spark job."""
        pq.write_table(rows, file := pa.BufferOutputStream())
        self.write(name, file.getvalue().to_pybytes())

    def copy_table(self, source: str, target: str) -> None:
        with sql_settings(self.spark, FILE_BY_FILE):
            self.write_table(self.read_table(source), target)

    def lock(self, is_refresh: bool = False) -> AbstractContextManager[None]:
        """Refuses at once if another run has the output, except that any but a refresh waits for a refresh.

        A killed run's lock does not last.
        """
        return self._lock.held(is_refresh)

    def check_lock(self) -> None:
        """Raise if the lock, which the caller took, has since gone to another run. Every change begins with this."""
        self._lock.check()

    @abstractmethod
    def check_writable(self) -> None:
        """By writing a file, and deleting it."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def children(self, name: str) -> list[str]: ...

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """A reader sees the old content or the new, never a part."""

    @abstractmethod
    def rename(self, source: str, target: str) -> None: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """A file or a whole folder, if it is there."""


def open_storage(spark: SparkSession, path: str) -> Storage:
    with explained("output.path"):
        file_system, root = hadoop_path(spark, path)
        # Wrong credentials and missing buckets show at the first request.
        file_system.exists(root)
    if root.toUri().getScheme() == "file":
        return LocalStorage(spark, root.toString(), Path(root.toUri().getPath()))
    return HadoopStorage(spark, root, file_system)


class LocalStorage(Storage):
    def __init__(self, spark: SparkSession, root: str, folder: Path) -> None:
        super().__init__(spark, root, FileLock(root, folder))
        self.folder = folder
        self._existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not self._existing.is_dir():
            raise InputError(f"output.path: {self._existing} is a file. Name a folder.")

    def local_folder(self, name: str) -> Path:
        self.check_lock()
        return self.folder / name

    def check_writable(self) -> None:
        try:
            tempfile.TemporaryFile(dir=self._existing).close()
        except OSError as error:
            raise unwritable(self._existing, error) from None

    def exists(self, name: str) -> bool:
        return (self.folder / name).exists()

    def children(self, name: str) -> list[str]:
        return sorted(os.listdir(self.folder / name)) if self.exists(name) else []

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        self.check_lock()
        draft = self._with_parent(_draft_name(name))
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.folder / name)

    def rename(self, source: str, target: str) -> None:
        self.check_lock()
        (self.folder / source).rename(self._with_parent(target))

    def delete(self, name: str) -> None:
        self.check_lock()
        path = self.folder / name
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def copy_table(self, source: str, target: str) -> None:
        """Hard links take no space. Mounted buckets and some network file systems have none."""

        def link(existing: str, new: str) -> None:
            try:
                os.link(existing, new)
            except OSError:
                shutil.copyfile(existing, new)

        self.check_lock()
        shutil.copytree(self.folder / source, self.folder / target, copy_function=link)

    def _with_parent(self, name: str) -> Path:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name


class HadoopStorage(Storage):
    def __init__(self, spark: SparkSession, root: Any, file_system: Any) -> None:
        url = root.toString().rstrip("/")
        super().__init__(spark, url, LeaseLock(url, file_system, self._path))
        self._files, self._hadoop = file_system, hadoop_classes(spark)
        self.renames_folders = root.toUri().getScheme() not in OBJECT_STORES

    def check_writable(self) -> None:
        name, is_new = f".probe-{uuid.uuid4().hex}", not self.exists("")
        with explained("output.path"):
            self._files.create(self._path(name), True).close()
            self.delete(name)
            if is_new and not self.children(""):
                self._files.delete(self._path(""), False)

    def exists(self, name: str) -> bool:
        return bool(self._files.exists(self._path(name)))

    def children(self, name: str) -> list[str]:
        found = self._files.listStatus(self._path(name)) if self.exists(name) else []
        return sorted(status.getPath().getName() for status in found)

    def read(self, name: str) -> bytes:
        stream = self._files.open(self._path(name))
        try:
            return bytes(self._hadoop.io.IOUtils.readFullyToByteArray(stream))
        finally:
            stream.close()

    def write(self, name: str, content: bytes) -> None:
        self.check_lock()
        # An object appears whole when it is closed; a file must be renamed into place.
        draft = _draft_name(name) if self.renames_folders else name
        stream = self._files.create(self._path(draft), True)
        stream.write(content)
        stream.close()
        if draft != name:
            rename_over(self.spark, self._files, self._path(draft), self._path(name))

    def rename(self, source: str, target: str) -> None:
        self.check_lock()
        self._files.mkdirs(self._path(target).getParent())
        if not self._files.rename(self._path(source), self._path(target)):
            raise OSError(f"Could not rename {self.url(source)} to {self.url(target)}.")

    def replace_file(self, source: str, target: str) -> None:
        """A reader sees the old file or the new."""
        self.check_lock()
        paths = self._path(source), self._path(target)
        if self.renames_folders:
            rename_over(self.spark, self._files, *paths)
        else:
            self._hadoop.fs.FileUtil.copy(self._files, paths[0], self._files, paths[1], True, self._files.getConf())

    def delete(self, name: str) -> None:
        self.check_lock()
        self._files.delete(self._path(name), True)

    def _path(self, name: str) -> Any:
        return self._hadoop.fs.Path(self.url(name))


def _draft_name(name: str) -> str:
    """Readers of a table pass over names that start with a dot."""
    folder, slash, file = name.rpartition("/")
    return f"{folder}{slash}.{file}.draft"
