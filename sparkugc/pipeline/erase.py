"""`erase`: the users of input.erased_users, and their items, out of all that is stored under the output.

Every step can be repeated. The items are noted down first, since the rows that tell whose they are go with the rest.
While that note is there, an erasure is unfinished.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, nullcontext
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkugc.config.loading import parse_settings, run_date
from sparkugc.config.schema import Input, Settings
from sparkugc.data.rules import check_named_ids, hashes_of, id_hash
from sparkugc.engine.frames import Frames
from sparkugc.errors import InputError
from sparkugc.output.erasure import Erased, erase_from_tables
from sparkugc.output.erasure_of_texts import erase_from_records, erase_from_reports
from sparkugc.output.layout import ERASED_USERS, ERASURE, GRADES, ITEM_FACTS, JOURNAL, LIST_TABLES, SITE_REPORT, TABLES
from sparkugc.output.manifest import MODEL, Entry
from sparkugc.output.model_store import add_rows
from sparkugc.output.output import Output, existing_output
from sparkugc.output.publication import settle_unfinished
from sparkugc.output.recovery import RUN_ID
from sparkugc.output.runs import new_run, recorded_runs
from sparkugc.output.storage import Storage
from sparkugc.output.table_writers import STAGING
from sparkugc.output.workspace import FOLDER as WORK
from sparkugc.pipeline.bans import current_bans
from sparkugc.pipeline.export import export_lists
from sparkugc.pipeline.grading import remove_unfinished_grades
from sparkugc.progress import log

NOTE = f"{ERASURE}/items.json"


def erase(
    settings: Mapping[str, Any] | Settings, *, dry_run: bool = False, spark: SparkSession | None = None
) -> dict[str, int]:
    """Gives how many stored rows have gone or changed, by table."""
    settings = parse_settings(settings)
    if not settings.input.erased_users:
        raise InputError("input.erased_users is not set. Name the table whose user_id column says whom to erase.")
    output = existing_output(spark or SparkSession.active(), settings)
    # A first night that failed has published nothing, and may still have stored ids.
    if not output or not any(map(output.storage.exists, ("_runs", WORK, JOURNAL, output.table_writer.records))):
        raise InputError("output: no run has stored anything there, so there is nothing to erase. Check output.path.")
    storage, current = output.storage, output.manifest().current
    entry, record = new_run("erase", settings, run_date(current.run_date if current else None, settings.timezone))
    with nullcontext() if dry_run else storage.lock():
        if not dry_run:
            settle_unfinished(output)
            remove_unfinished_grades(storage)
        folders, is_resumed = list(_table_folders(storage)), storage.exists(NOTE)
        erased, found, doubt = _whom_to_erase(storage, settings, folders)
        log.info("Erasing %d user(s) and %d item(s).", *map(len, erased))
        if not dry_run:
            storage.write(NOTE, json.dumps(erased.items.to_pylist()).encode())
            storage.write(ERASED_USERS, json.dumps(sorted(found)).encode())
            _mark_in_models(storage, folders, erased)
            for disposable in (WORK, STAGING, SITE_REPORT):
                storage.delete(disposable)
        changed, counts = erase_from_tables(storage, folders, erased, dry_run), Counter[str]()
        for folder, rows in changed.items():
            counts[folder.split("/", 2)[2]] += rows
        counts += Counter(
            reports=erase_from_reports(storage, erased, dry_run),
            runs=erase_from_records(output.table_writer, erased, dry_run),
        )
        refusal = None if counts or is_resumed else doubt
        if not dry_run:
            _install_again(output, None if is_resumed else changed)
            record.counts, record.dropped = {"erased_users": len(erased.users)}, dict(counts)
            record.write(output.table_writer, entry, "published")
            # `report` takes no lock, and may have written it again meanwhile.
            storage.delete(SITE_REPORT)
            export_lists(output, settings)
            storage.delete(ERASURE)
    if refusal:
        raise refusal
    if doubt:
        log.warning("%s", doubt)
    return dict(sorted(counts.items()))


def _table_folders(storage: Storage) -> Iterator[str]:
    def inside(folder: str) -> list[str]:
        return [f"{folder}/{name}" for name in storage.children(folder) if "." not in name]

    for run in (
        f"{top}/{name}" for top in ("_runs", GRADES) for name in filter(RUN_ID.fullmatch, storage.children(top))
    ):
        for folder in inside(run):
            # A run whose removal was cut short leaves empty folders, and an object store may show them anyway.
            tables = inside(folder) if folder.endswith(f"/{MODEL}") else [folder]
            yield from (each for each in tables if any(name.endswith(".parquet") for name in storage.children(each)))


def _whom_to_erase(
    storage: Storage, settings: Settings, folders: list[str]
) -> tuple[Erased, set[int], InputError | None]:
    """A site may have deleted the items already, so what the runs have stored of their creators counts too.

    Also gives what `_check_spelling` finds. A doubt must not keep the other users from being erased.
    """

    def as_text(frame: DataFrame, *columns: str) -> DataFrame:
        return frame.select(*(F.col(name).cast("string") for name in columns))

    told = [folder for folder in folders if folder.endswith(f"/{ITEM_FACTS}")]
    for run, _, table in (folder.rpartition("/") for folder in folders):
        told += [f"{run}/{table}"] if table in LIST_TABLES and f"{run}/{ITEM_FACTS}" not in told else []
    stored = [storage.read_table(folder) for folder in told]
    lists = [storage.read_table(each) for each in reversed(folders) if each.endswith("/recommendations")]
    items = settings.input.items and settings.input.items.model_copy(update={"audience": None})
    needed = settings.model_copy(update={"input": Input(items=items, erased_users=settings.input.erased_users)})
    with closing(Frames(storage.spark, settings.broadcast_rows)) as frames:
        bans = current_bans(frames, needed, [*stored, *lists[:1]])
        given = bans.rules.as_given["erased_users"]
        named = given.select(F.coalesce(F.col("user_id").cast("string"), "unfit_user_id").alias("user_id")).distinct()
        found, doubt = _check_spelling(storage, frames, frames.keep(named), lists)
        users = as_text(bans.rules.tables["excluded_users"], "user_id")
        facts = (
            as_text(each, "item_id", "creator_id") for each in stored if {"item_id", "creator_id"} <= {*each.columns}
        )
        theirs = reduce(DataFrame.union, facts, as_text(bans.items, "item_id", "creator_id"))
        theirs = theirs.join(F.broadcast(users.toDF("creator_id")), "creator_id").select("item_id").distinct()
        noted = json.loads(storage.read(NOTE)) if storage.exists(NOTE) else []
        ids = (each.toArrow().column(0).to_pylist() for each in (users, theirs))
        erased = Erased(pa.array(next(ids), pa.string()), pa.array(sorted({*next(ids), *noted}), pa.string()))
        return erased, found, doubt


def _check_spelling(
    storage: Storage, frames: Frames, named: DataFrame, lists: list[DataFrame]
) -> tuple[set[int], InputError | None]:
    """The hashes of the ids that have had a list, and any doubt about the others. `lists` has the newest run's first.

    Those hashes are kept, since once Bob is gone, his id looks like a misspelling of bob's.
    """
    found = set(json.loads(storage.read(ERASED_USERS))) if storage.exists(ERASED_USERS) else set()
    found, doubt = found & set(hashes_of(named, "user_id").tolist()), None
    owners = [table.where("rank = 1").select(F.col("user_id").cast("string")) for table in lists]
    owners[:1] = map(frames.keep, owners[:1])
    for of_run in owners:
        found |= set(hashes_of(named.join(of_run, "user_id", "left_semi"), "user_id").tolist())
        known = storage.spark.createDataFrame(pa.table({"hash": pa.array(found, pa.int64())}))
        others = named.select("user_id", id_hash("user_id")).join(known, "hash", "left_anti").drop("hash")
        try:
            check_named_ids("input.erased_users", "user_id", frames.keep(others), owners[0], are_all=False)
        except InputError as error:
            # The nights since the id was named have left the user out, but an earlier one may know them.
            doubt = error
        else:
            return found, None
    return found, doubt


def _mark_in_models(storage: Storage, folders: list[str], erased: Erased) -> None:
    """A condensed log no longer tells who has consumed these items, so no refresh may show them under another name."""
    condensed = [folder for folder in folders if folder.endswith(f"/{MODEL}/kept_events")]
    if condensed and len(erased.items):
        hashes = hashes_of(storage.spark.createDataFrame(pa.table({"item_id": erased.items})), "item_id")
        rows = pa.record_batch({"hash": np.sort(hashes)})
        for folder in condensed:
            add_rows(storage, Entry(folder.split("/")[1], "", ""), "excluded_items", rows)


def _install_again(output: Output, changed: Mapping[str, int] | None) -> None:
    """The tables by date are copies of the runs' files. None stands for all, where a killed erasure has changed any."""
    manifest, table_writer = output.manifest(), output.table_writer

    def are_stale(entries: Mapping[str, Entry]) -> list[str]:
        return [
            name for name, run in entries.items() if name != MODEL and (changed is None or run.folder(name) in changed)
        ]

    for day, entries in manifest.dates.items():
        table_writer.install(day, are_stale(entries), manifest)
    for day in sorted(set(recorded_runs(table_writer).values())) if changed is None else ():
        table_writer.install_records(day)
    for table in are_stale(latest := manifest.latest()):
        table_writer.point_latest(table, latest[table])
    table_writer.point_latest("runs", manifest.current)
    for table in TABLES:
        table_writer.erase_history(table)
    if manifest.current:
        # Its snapshots are gone.
        manifest.write(output.storage, table_writer.describe)
