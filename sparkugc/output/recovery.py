"""Rebuilding a lost current.json. Some stores replace a file in two steps, and a crash can fall between them."""

import json
import re
from dataclasses import replace

from sparkugc.errors import InputError
from sparkugc.output.layout import JOURNAL, TABLES
from sparkugc.output.manifest import FILE, MODEL, Entry, Manifest
from sparkugc.output.runs import is_of_refresh, read_record, recorded_runs, recorded_settings
from sparkugc.output.table_writers import TableWriter

RUN_ID = re.compile(r"\d{8}T\d{6}-[0-9a-f]{8}")


def rebuilt_manifest(table_writer: TableWriter) -> Manifest:
    """By publishing the recorded runs again on paper, in their order. It is empty for a new output."""
    storage = table_writer.storage
    stored = set(storage.children("_runs"))
    if stored and storage.exists(JOURNAL):
        # It had not been committed, so the next run will undo it.
        stored.discard(json.loads(storage.read(JOURNAL))["run"]["run_id"])
    days = recorded_runs(table_writer) if stored else {}
    if unknown := sorted(filter(RUN_ID.fullmatch, stored - days.keys())):
        raise InputError(
            f"output.path: {storage.url(FILE)} is missing, and cannot be rebuilt: there is no record of run "
            f"{unknown[-1]}. Restore the file, check output.format, or choose another folder."
        )
    records = (read_record(table_writer, Entry(run_id, days[run_id], "")) for run_id in stored & days.keys())
    manifest = Manifest()
    for record in sorted((each for each in records if each["status"] == "published"), key=lambda r: r["finished_at"]):
        run, output = Entry(record["run_id"], days[record["run_id"]], record["command"]), recorded_settings(record)
        tables = [name for name in storage.children(run.folder()) if name in (*TABLES, MODEL)]
        place = {key: output.get("output", {}).get(key) or getattr(manifest, key) for key in ("format", "database")}
        restores_refresh = is_of_refresh(table_writer, record.get("rolled_back_to"), run.run_date)
        manifest = replace(manifest.after(run, tables, restores_refresh), **place)
    return manifest
