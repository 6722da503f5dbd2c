"""`rollback`: an earlier run's tables again, less whatever is blocked or excluded now."""

from contextlib import closing
from dataclasses import replace
from datetime import date
from itertools import islice

from pyspark.sql import SparkSession

from sparkugc.config.schema import Settings
from sparkugc.data.audiences import count_audiences, refuse_unmatched
from sparkugc.data.condensed import with_excluded
from sparkugc.data.reading.rule_sources import RULE_COLUMNS
from sparkugc.data.rules import excluded_hashes
from sparkugc.engine.frames import Frames
from sparkugc.engine.spark import as_frame
from sparkugc.errors import InputError
from sparkugc.output.layout import ITEM_FACTS, TABLES, TITLES
from sparkugc.output.manifest import MODEL, Entry
from sparkugc.output.model_store import load_model, store_model
from sparkugc.output.output import Output, open_output
from sparkugc.output.publication import publishing
from sparkugc.output.runs import is_of_refresh, new_run, read_record, recorded_runs
from sparkugc.pipeline import gates
from sparkugc.pipeline.bans import current_bans, item_facts
from sparkugc.pipeline.export import exporting
from sparkugc.pipeline.takedown import carry_over, remove_excluded, taking_down_if_refused, without_banned
from sparkugc.progress import log


def rollback(spark: SparkSession, settings: Settings, run_id: str, force: bool) -> None:
    """It reads no interactions, since a broken log is the usual reason for it."""
    output = open_output(spark, settings, may_create=False)
    storage, target = output.storage, _find(output, run_id)
    entry, record = new_run("rollback", settings, date.fromisoformat(target.run_date))
    with storage.lock(), exporting(output, settings), closing(Frames(spark, settings.broadcast_rows)) as frames:
        lists = storage.read_table(target.folder("recommendations"))
        bans = current_bans(frames, settings, [lists])
        rules, sizes = bans.rules, bans.rules.counts() | bans.item_counts()
        if bans.listed and "memberships" in rules.tables:
            sizes |= count_audiences(bans.listed, rules)
            if not output.had_members():
                refuse_unmatched(sizes)
        users = lists.select("user_id").union(lists.select("creator_id")).distinct()
        try:
            rules.check_spelling(users, lists.select("item_id").distinct(), are_all=False)
        except InputError as doubt:
            # The lists lack whoever was banned before, so another user may merely resemble them.
            if not force:
                raise InputError(f"{doubt} For a rollback, --force will do.") from None
            log.warning("Overridden by --force: %s", doubt)
        with taking_down_if_refused(output, settings), publishing(output, entry, record) as publication:
            # A run that was killed as it published has only now been undone.
            _find(output, run_id)
            restored = read_record(output.table_writer, target)
            record.inherit(restored, dict.fromkeys((*RULE_COLUMNS, *gates.UNMATCHED)) | sizes)
            record.rolled_back_to = run_id
            current = read_record(output.table_writer, publication.before.latest().get("recommendations"))
            gates.enforce(gates.check_sources(sizes, restored, current, settings.gates), force)
            stored = storage.children(target.folder())
            for table in filter(stored.__contains__, TABLES):
                publication.add(table, without_banned(storage.read_table(target.folder(table)), table, bans))
            if bans.listed:
                publication.store(ITEM_FACTS, bans.without_excluded(item_facts(bans.listed)))
            carry_over(publication, target, bans, TITLES)
            gates.enforce(gates.check_written_lists(publication, record, restored, settings.gates), force)
            if origin := target if MODEL in stored else _replaced_model(output, target, restored):
                model = load_model(storage, origin)
                tables = {
                    name: bans.without_excluded(as_frame(rows).drop("run_id")) for name, rows in model.tables.items()
                }
                hashes = excluded_hashes(rules, bans.listed) if model.log else {}
                store_model(publication, replace(model, tables=with_excluded(spark, tables, hashes)))
        remove_excluded(output, settings, entry, force)


def _replaced_model(output: Output, target: Entry, record: gates.Record) -> Entry | None:
    """The model that a refresh ranked with, if its date has got another since. The next refresh would use that."""
    used, newest = (
        Entry(record["starting_model"], target.run_date, "run"),
        output.manifest().newest(MODEL, target.run_date),
    )
    if not is_of_refresh(output.table_writer, target.run_id, target.run_date) or not newest:
        return None
    return used if used.run_id != newest.run_id and output.storage.children(used.folder(MODEL)) else None


def _find(output: Output, run_id: str) -> Entry:
    runs = {
        other: Entry(other, day, "run")
        for other, day in recorded_runs(output.table_writer, lambda day: day <= output.last_date).items()
    }

    def is_usable(other: str) -> bool:
        has_lists = other in runs and output.storage.children(runs[other].folder("recommendations"))
        return bool(has_lists) and read_record(output.table_writer, runs[other])["status"] == "published"

    if not is_usable(run_id):
        recent = ", ".join(islice(filter(is_usable, sorted(runs, reverse=True)), 3))
        raise InputError(
            f"--to: no published run {run_id!r} still has its lists in {output.storage.root}. "
            f"The newest that do: {recent or 'none'}."
        )
    return runs[run_id]
