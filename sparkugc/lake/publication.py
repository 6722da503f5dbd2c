"""Publishing a run whole or not at all.

A run's tables are written once, under `_runs/RUN_ID`, and never change: current.json points there.
The folders by date are copies, swapped in just before current.json is replaced. A journal names
the run in progress, so that whoever next holds the lock can undo one that was killed.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.secrets import redact
from sparkugc.errors import InputError
from sparkugc.lake.manifest import MODEL, Entry, Manifest
from sparkugc.lake.runs import RunRecord
from sparkugc.lake.storage import Storage
from sparkugc.progress import log

JOURNAL = "_journal.json"
STAGING = "_staging"


class Publication:
    def __init__(self, storage: Storage, run: Entry) -> None:
        self.storage, self.run = storage, run
        self.tables: list[str] = []

    def add(self, table: str, frame: DataFrame) -> None:
        self.storage.write_table(frame.withColumn("run_id", F.lit(self.run.run_id)), self.run.folder(table))
        self.tables.append(table)


@contextmanager
def publishing(storage: Storage, run: Entry, record: RunRecord) -> Iterator[Publication]:
    """Publish the tables added in the block when it ends well. The caller holds the lock."""
    _undo_unfinished(storage, RunRecord(), "The run was killed.")
    before = Manifest.read(storage)
    _write_journal(storage, run, [])
    publication = Publication(storage, run)
    try:
        yield publication
        after = before.after(run, publication.tables)
        old, new = before.dates.get(run.run_date, {}), after.dates[run.run_date]
        changed = [table for table in old | new if table != MODEL and old.get(table) != new.get(table)]
        for table in changed:
            if table not in old and storage.exists(_date_folder(table, run.run_date)):
                raise InputError(
                    f"output.path: {storage.url(_date_folder(table, run.run_date))} exists, and current.json does not "
                    "know it. Move it away, or choose another folder."
                )
        _write_journal(storage, run, changed)
        _install(storage, run.run_date, changed, new)
        record.write(storage, run, "published")
        after.write(storage)
    except BaseException as error:
        # If the output cannot be mended now, the journal stays for the next run.
        with suppress(Exception):
            _undo_unfinished(storage, record, redact(str(error).strip()[:2000]) or type(error).__name__)
        raise
    storage.delete(JOURNAL)
    log.info("Published run %s for %s in %s.", run.run_id, run.run_date, storage.root)


def _undo_unfinished(storage: Storage, record: RunRecord, reason: str) -> None:
    if not storage.exists(JOURNAL):
        return
    journal = json.loads(storage.read(JOURNAL))
    run = Entry(**journal["run"])
    committed = Manifest.read(storage).dates.get(run.run_date, {})
    if run not in committed.values():
        # First, because a full disk needs the room.
        storage.delete(f"_runs/{run.run_id}")
        _install(storage, run.run_date, journal["swapping"], committed)
        record.write(storage, run, "failed", reason)
    storage.delete(JOURNAL)


def _install(storage: Storage, day: str, tables: list[str], entries: dict[str, Entry]) -> None:
    """Make these tables' folders for the date match the entries. A table without one is removed."""
    if not storage.renames_folders:
        for table in tables:
            folder = _date_folder(table, day)
            storage.delete(f"{folder}/_SUCCESS")
            storage.delete(folder)
            if table in entries:
                storage.copy_table(entries[table].folder(table), folder)
        return
    storage.delete(STAGING)
    for table in entries.keys() & tables:
        storage.copy_table(entries[table].folder(table), f"{STAGING}/new/{table}")
    for table in tables:
        folder = _date_folder(table, day)
        if storage.exists(folder):
            storage.rename(folder, f"{STAGING}/old/{table}")
        if table in entries:
            storage.rename(f"{STAGING}/new/{table}", folder)
        elif not storage.children(table):
            storage.delete(table)
    storage.delete(STAGING)


def _write_journal(storage: Storage, run: Entry, swapping: list[str]) -> None:
    storage.write(JOURNAL, json.dumps({"run": asdict(run), "swapping": swapping}).encode())


def _date_folder(table: str, day: str) -> str:
    return f"{table}/run_date={day}"
