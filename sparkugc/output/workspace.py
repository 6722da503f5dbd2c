"""A run's intermediate results, kept in the lake: they outlive a lost executor, and a killed driver.

Each is known by its name. A run that finds the folders of equal ones reads what is finished there, in place.
"""

import json
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame

from sparkugc.engine.spark import BLOCK_SCHEMA
from sparkugc.engine.stores import Kept, Store, deleter, finish_deleting
from sparkugc.output.storage import Storage
from sparkugc.progress import log

FOLDER, DESCRIPTION = "_work", "run.json"


class Workspace(Store):
    """The caller holds the output's lock. Each run writes to a folder of its own, because one that has lost the lock
    may still have tasks that write."""

    outlasts_engine = True

    def __init__(self, storage: Storage, run_id: str, key: str) -> None:
        self._storage, self._own, self._earlier = storage, f"{FOLDER}/{run_id}", list[str]()
        self._folders: dict[str, str] = {}
        others = []
        for folder in (f"{FOLDER}/{name}" for name in storage.children(FOLDER)):
            file = f"{folder}/{DESCRIPTION}"
            if storage.exists(file) and json.loads(storage.read(file) or "{}").get("key") == key:
                self._earlier.append(folder)
            else:
                others.append(folder)
        self._remove(*others)
        if self.is_resumed:
            log.info("Resuming the work of an unfinished run with the same input and settings.")
        storage.write(f"{self._own}/{DESCRIPTION}", json.dumps({"key": key}).encode())

    @property
    def is_resumed(self) -> bool:
        return bool(self._earlier)

    def local_folder(self, name: str) -> Path | None:
        return self._storage.local_folder(self._table(name))

    def write(self, name: str, frame: DataFrame) -> DataFrame:
        self._storage.write_table(frame, self._table(name))
        return self.read(name)

    def read(self, name: str) -> DataFrame:
        return self._storage.read_table(self._table(name), schema=BLOCK_SCHEMA)

    def delete(self, kept: Kept) -> None:
        # What this fails to delete goes with `clear`, which does not pass over a failure.
        deleter.submit(self._storage.delete, self._table(kept.name))

    def record(self, name: str, content: Any) -> None:
        self._storage.write(f"{self._own}/{name}.json", json.dumps(content).encode())

    def recorded(self, name: str) -> Any:
        for folder in self._earlier:
            if self._storage.exists(f"{folder}/{name}.json"):
                self._folders[name] = folder
                return json.loads(self._storage.read(f"{folder}/{name}.json"))
        return None

    def clear(self) -> None:
        finish_deleting()
        self._remove(*self._earlier, self._own)
        if not self._storage.children(FOLDER):
            self._storage.delete(FOLDER)

    def _table(self, name: str) -> str:
        if name not in self._folders:
            self.recorded(name)
        return f"{self._folders.setdefault(name, self._own)}/{name}.blocks"

    def _remove(self, *folders: str) -> None:
        # The descriptions first, since an object store deletes a folder file by file. A later run's before an earlier
        # one's, on whose results it may rest.
        for folder in reversed(folders):
            self._storage.delete(f"{folder}/{DESCRIPTION}")
        for folder in folders:
            self._storage.delete(folder)
