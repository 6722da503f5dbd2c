"""A run's intermediate results, kept in the lake: they outlive a lost executor, and a killed driver.

The same input and settings ask for the same results in the same order. So each is known by its
number, and a run that finds the workspace of an equal one takes what is finished there.
"""

import json
from collections.abc import Callable
from copy import copy
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.output.storage import Storage
from sparkugc.progress import log

FOLDER, DESCRIPTION = "_work", "run.json"


class Workspace:
    """The caller holds the output's lock. Each run has a folder of its own, because one that has lost the lock
    may still have tasks that write."""

    def __init__(self, storage: Storage, run_id: str, key: str, slots: int) -> None:
        self.storage, self._folder, self._next = storage, f"{FOLDER}/{run_id}", 0
        self._numbers: dict[int, tuple[int, DataFrame]] = {}
        # The results are cut into parts by the slots of the run that began them.
        self.slots, self.is_resumed = slots, False
        for folder in (f"{FOLDER}/{name}" for name in storage.children(FOLDER)):
            file = f"{folder}/{DESCRIPTION}"
            found = json.loads(storage.read(file) or "{}") if storage.exists(file) else {}
            if found:
                # First, since an object store moves and deletes a folder file by file.
                storage.delete(file)
            if found.get("key") == key and not self.is_resumed:
                log.info("Resuming the work of an unfinished run with the same input and settings.")
                storage.rename(folder, self._folder)
                self.slots, self.is_resumed = found["slots"], True
            else:
                storage.delete(folder)
        storage.write(f"{self._folder}/{DESCRIPTION}", json.dumps({"key": key, "slots": self.slots}).encode())

    def keep(self, frame: DataFrame) -> DataFrame:
        number, folder = self._take()
        if self.is_resumed and self.storage.exists(f"{folder}.discarded"):
            kept = self.storage.spark.range(1).select(
                *(
                    F.raise_error(f"{folder} was discarded").cast(field.dataType).alias(field.name)
                    for field in frame.schema
                )
            )
        else:
            if not (self.is_resumed and self.storage.exists(f"{folder}.done")):
                self.storage.write_table(frame, folder)
                self.storage.write(f"{folder}.done", b"")
            kept = self.storage.read_table(folder, schema=frame.schema)
        self._numbers[id(kept)] = number, kept
        return kept

    def discard(self, frame: DataFrame) -> None:
        """Only for a result that has been read through `remember` or `keep` alone, so that no resumed run needs it."""
        folder = f"{self._folder}/{self._numbers.pop(id(frame))[0]}"
        self.storage.write(f"{folder}.discarded", b"")
        self.storage.delete(folder)

    def remember(self, compute: Callable[[], Any]) -> Any:
        """A few plain values for the driver."""
        file = f"{self._take()[1]}.json"
        if self.is_resumed and self.storage.exists(file):
            return json.loads(self.storage.read(file))
        self.storage.write(file, json.dumps(found := compute()).encode())
        return found

    def branch(self, name: str | None = None) -> Workspace:
        """For another thread, whose results must not take numbers from this one's order."""
        other = copy(self)
        other._folder, other._next, other._numbers = f"{self._folder}/{name}" if name else self._take()[1], 0, {}
        return other

    def _take(self) -> tuple[int, str]:
        self._next += 1
        return self._next, f"{self._folder}/{self._next}"


def clear_workspace(storage: Storage, run_id: str) -> None:
    storage.delete(f"{FOLDER}/{run_id}/{DESCRIPTION}")
    storage.delete(f"{FOLDER}/{run_id}")
    if not storage.children(FOLDER):
        storage.delete(FOLDER)
