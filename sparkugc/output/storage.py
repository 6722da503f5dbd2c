"""The output folder: on this machine's file system, or wherever Hadoop reaches."""

import fcntl
import os
import shutil
import tempfile
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, BinaryType, StructType

from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.listing import escape_pattern
from sparkugc.engine.jvm import hadoop_classes, hadoop_path, rename_over
from sparkugc.engine.outages import is_disk_full, unavailable
from sparkugc.engine.session import sql_settings
from sparkugc.engine.spark import Rows, StoredTable, Table, as_frame
from sparkugc.errors import InputError, OutputBusyError
from sparkugc.progress import log

OBJECT_STORES = ("s3", "s3a", "s3n", "gs", "wasb", "wasbs", "oss", "cos")
# A lease is renewed every tenth of this.
LEASE_SECONDS = 30
OF_A_REFRESH = "-refresh"
WAITING = "Waiting for a refresh of %s to end."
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

    def __init__(self, spark: SparkSession, root: str) -> None:
        self.spark, self.root = spark, root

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

    @abstractmethod
    def check_lock(self) -> None:
        """Raise if the lock, which the caller took, has since gone to another run. Every change begins with this."""

    @abstractmethod
    def check_writable(self) -> None:
        """By writing a file, and deleting it."""

    def busy(self) -> OutputBusyError:
        return OutputBusyError(
            f"Another run is writing to {self.root}, such as the night's. Wait for it to end, or stop it."
        )

    def lost(self) -> OutputBusyError:
        return OutputBusyError(f"This run has lost its lock on {self.root}, which another may hold now. It stops here.")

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

    @abstractmethod
    def lock(self, is_refresh: bool = False) -> AbstractContextManager[None]:
        """Refuses at once if another run has the output, except that any but a refresh waits for a refresh.

        A killed run's lock does not last.
        """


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
        super().__init__(spark, root)
        self.folder = folder
        self._locked: os.stat_result | None = None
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
            raise _unwritable(self._existing, error) from None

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

    @contextmanager
    def lock(self, is_refresh: bool = False) -> Iterator[None]:
        """A refresh also holds a second lock, which another run holds only while it takes the first."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            file, second = ((self.folder / name).open("a") for name in ("_lock", "_refresh_lock"))
        except OSError as error:
            raise _unwritable(self.folder, error) from None
        with second, file:
            if not _took(second):
                if is_refresh:
                    raise self.busy()
                log.info(WAITING, self.root)
                fcntl.flock(second, fcntl.LOCK_EX)
            if not _took(file):
                raise self.busy()
            if not is_refresh:
                second.close()
            self._locked = os.fstat(file.fileno())
            try:
                yield
            finally:
                self._locked = None

    def check_lock(self) -> None:
        """Whoever deletes the lock's file lets another run lock a new one."""
        file = self.folder / "_lock"
        if self._locked and not (file.exists() and os.path.samestat(self._locked, file.stat())):
            raise self.lost()

    def _with_parent(self, name: str) -> Path:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name


class HadoopStorage(Storage):
    def __init__(self, spark: SparkSession, root: Any, file_system: Any) -> None:
        super().__init__(spark, root.toString().rstrip("/"))
        self._files, self._hadoop = file_system, hadoop_classes(spark)
        self.renames_folders = root.toUri().getScheme() not in OBJECT_STORES
        self._lease: str | None = None

    def check_writable(self) -> None:
        name, is_new = f".probe-{uuid.uuid4().hex}", not self.exists("")
        with explained("output.path"):
            self._touch(name)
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

    @contextmanager
    def lock(self, is_refresh: bool = False) -> Iterator[None]:
        """Each run writes a lease of its own and then looks for others, so two never both pass."""
        lease = f"_leases/{uuid.uuid4().hex}{OF_A_REFRESH * is_refresh}"
        finished = threading.Event()

        def renew() -> None:
            while not finished.wait(LEASE_SECONDS / 10):
                # A store that fails for a moment must not end the renewals.
                with suppress(Exception):
                    if self.exists(lease):
                        self._touch(lease)

        renewer = threading.Thread(target=renew, daemon=True)
        self._touch(lease)
        renewer.start()
        try:
            self._outlast_other_leases(lease)
            self._lease = lease
            yield
        finally:
            if self._lease == lease:
                self._lease = None
            finished.set()
            renewer.join()
            self._files.delete(self._path(lease), False)

    def check_lock(self) -> None:
        if self._lease and not self.exists(self._lease):
            raise self.lost()

    def _touch(self, name: str) -> None:
        """In place, since on some file systems a rename over a file leaves a moment without it."""
        self._files.create(self._path(name), True).close()

    def _outlast_other_leases(self, own: str) -> None:
        """A live run shows itself within seconds by renewing its lease. A killed one's is left to expire."""
        first_seen, has_said = dict[str, float](), False
        while True:
            # The store's own clock, so that two machines need not agree on the time.
            renewed = {
                f"_leases/{status.getPath().getName()}": status.getModificationTime() / 1000
                for status in self._files.listStatus(self._path("_leases"))
            }
            now = renewed.pop(own, None)
            alive = [other for other, last in renewed.items() if first_seen.setdefault(other, last) != last]
            if now is None or any(own.endswith(OF_A_REFRESH) or not other.endswith(OF_A_REFRESH) for other in alive):
                raise self.busy()
            if alive and not has_said:
                log.info(WAITING, self.root)
                has_said = True
            if all(now - last >= LEASE_SECONDS for last in renewed.values()):
                break
            time.sleep(LEASE_SECONDS / 30)
        for other in renewed:
            self.delete(other)

    def _path(self, name: str) -> Any:
        return self._hadoop.fs.Path(self.url(name))


def _unwritable(folder: Path, error: OSError) -> Exception:
    if is_disk_full(error) or unavailable(error):
        return error
    return InputError(f"output.path: cannot write to {folder}: {error.strerror}.")


def _took(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _draft_name(name: str) -> str:
    """Readers of a table pass over names that start with a dot."""
    folder, slash, file = name.rpartition("/")
    return f"{folder}{slash}.{file}.draft"
