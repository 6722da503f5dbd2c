"""Publishing a run whole or not at all.

A run's tables are written once, under `_runs/RUN_ID`, and never change: current.json points there.
The tables by date get their copies just before current.json is replaced. A journal names
the run in progress, so that whoever next holds the lock can undo one that was killed, or, if it
had got as far as current.json, move the catalog's `latest_` after it.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import DataType, StructField

from sparkugc.config.secrets import redact
from sparkugc.data.log import Axis
from sparkugc.data.reading.faults import last_line
from sparkugc.engine.spark import Rows
from sparkugc.errors import GateError, InputError
from sparkugc.output.layout import JOURNAL
from sparkugc.output.manifest import FILE, MODEL, Entry, Manifest
from sparkugc.output.output import Output
from sparkugc.output.periods import Period, periods_with
from sparkugc.output.runs import RunRecord, is_of_refresh
from sparkugc.progress import log
from sparkugc.times import micros

TABLES_WITH_ID = {"user_id": ("recommendations", "user_vectors", "coverage"), "item_id": ("fallback", "popularity")}


class Publication:
    def __init__(self, output: Output, run: Entry, before: Manifest) -> None:
        self.output, self.storage, self.run, self.before = output, output.storage, run, before
        self.tables: list[str] = []

    def add(self, table: str, rows: Rows) -> None:
        self.storage.write_table(rows, self.run.folder(table), run_id=self.run.run_id)
        self.tables.append(table)

    def add_rows(self, table: str, rows: pa.Table) -> None:
        """A few, which the driver holds."""
        rows = rows.append_column("run_id", pa.repeat(self.run.run_id, len(rows)))
        self.storage.write_rows(self.run.folder(f"{table}/part-00000.parquet"), rows)
        self.tables.append(table)

    def store(self, name: str, rows: Rows) -> None:
        """Beside the run's tables, for later commands."""
        self.storage.write_table(rows, self.run.folder(name))

    def rewrite(self, table: str, rows: DataFrame) -> None:
        """With rows that may be read from the table itself."""
        folder, draft = self.run.folder(table), self.run.folder("_draft")
        self.storage.write_table(rows, draft)
        self.storage.delete(folder)
        self.storage.rename(draft, folder)

    def check_id_types(self, types: Mapping[Axis, DataType]) -> None:
        """A table whose dates differ in a column's type could no longer be read whole."""
        latest = self.before.latest()
        if self.before.dates.keys() <= {self.run.run_date}:
            return
        for field in (StructField(f"{axis}_id", kind) for axis, kind in types.items()):
            table = next((name for name in TABLES_WITH_ID[field.name] if name in latest), None)
            published = table and self.storage.stored_table(latest[table].folder(table)).schema[field.name]
            if published and (then := published.dataType.simpleString()) != (now := field.dataType.simpleString()):
                raise InputError(
                    f"{field.name} is {now} in the input, and {then} in the published tables. "
                    "Cast it in an input query, or choose another output."
                )


@contextmanager
def publishing(output: Output, run: Entry, record: RunRecord) -> Iterator[Publication]:
    """Publish the tables added in the block when it ends well. The caller holds the lock."""
    storage, table_writer, day = output.storage, output.table_writer, run.run_date
    settle_unfinished(output)
    before = output.manifest()
    if before.current and not Manifest.read(storage):
        log.warning("%s was missing, and has been rebuilt from the records of the runs.", storage.url(FILE))
        before.write(storage, table_writer.describe)
    if output.database or output.format != "parquet":
        table_writer.refuse_foreign("runs", "", before)
    _write_journal(output, run, [], [])
    publication = Publication(output, run, before)
    try:
        yield publication
        restores_refresh = is_of_refresh(table_writer, record.rolled_back_to, day)
        after = before.withdrawing_after(output.last_date).after(run, publication.tables, restores_refresh)
        changed = _differing(before.dates.get(day, {}), after.dates[day])
        moved = _differing(before.latest(), after.latest())
        for table in changed:
            table_writer.refuse_foreign(table, day, before)
        _write_journal(output, run, changed, moved)
        table_writer.install(day, changed, after)
        record.write(table_writer, run, "published")
        if (served := after.latest().get("recommendations")) and served.run_id == run.run_id:
            after = replace(after, periods=_periods(output, after, run, record))
        after.write(storage, table_writer.describe)
        _point_latest(output, moved, after)
    except BaseException as error:
        reason = redact(str(error).strip())[:2000] or type(error).__name__
        try:
            # After a long stall the journal may be another run's.
            storage.check_lock()
            _settle(output, record, "refused" if isinstance(error, GateError) else "failed", reason)
        except Exception as second:
            log.warning("The output could not be tidied, which the next run will do: %s", last_line(second))
        raise
    storage.delete(JOURNAL)
    log.info("Published run %s for %s in %s.", run.run_id, run.run_date, output.database or storage.root)


def settle_unfinished(output: Output) -> None:
    """Undo a run that was killed, or finish one that had been committed. The caller holds the lock."""
    _settle(output, RunRecord(), "failed", "The run was killed.")


def _settle(output: Output, record: RunRecord, status: str, reason: str) -> None:
    storage = output.storage
    if not storage.exists(JOURNAL):
        return
    journal, committed = json.loads(storage.read(JOURNAL)), output.manifest()
    run = Entry(**journal["run"])
    if run.run_id in {entry.run_id for entry in committed.entries()}:
        _point_latest(output, journal.get("moving", []), committed)
    else:
        # First, because a full disk needs the room.
        storage.delete(run.folder())
        output.table_writer.install(run.run_date, journal["swapping"], committed)
        record.write(output.table_writer, run, status, reason)
    storage.delete(JOURNAL)


def _periods(output: Output, manifest: Manifest, run: Entry, record: RunRecord) -> tuple[Period, ...]:
    """Lists from a log without times cannot be graded."""
    if not (record.events_before and record.last_event_at):
        return ()
    new = Period(run.run_id, run.run_date, micros(record.events_before), record.control or 0, is_replay=False)
    return periods_with(manifest.periods, new, manifest.night_dates(), output.last_date, run.command == "exclude")


def _differing(old: dict[str, Entry], new: dict[str, Entry]) -> list[str]:
    return [table for table in old | new if table != MODEL and old.get(table) != new.get(table)]


def _point_latest(output: Output, tables: list[str], manifest: Manifest) -> None:
    latest = manifest.latest()
    for table in tables:
        output.table_writer.point_latest(table, latest.get(table))
    output.table_writer.point_latest("runs", manifest.current)


def _write_journal(output: Output, run: Entry, swapping: list[str], moving: list[str]) -> None:
    output.storage.write(JOURNAL, json.dumps({"run": asdict(run), "swapping": swapping, "moving": moving}).encode())
