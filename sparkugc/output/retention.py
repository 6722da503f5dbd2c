"""Removing old runs. It goes by the runs' own records, so it touches nothing that no run wrote."""

from dataclasses import replace
from datetime import date, timedelta

from sparkugc.output.layout import TABLES, report_file
from sparkugc.output.manifest import SIDE_COMMANDS, Entry, Manifest
from sparkugc.output.output import Output
from sparkugc.output.runs import read_record, recorded_runs
from sparkugc.output.table_writers import TableWriter
from sparkugc.progress import log

REFRESHES_KEPT = 2
# By a command that has not read the latest events, so that the next refresh can still grade them.
UNGRADED_REFRESHES_KEPT = 4


def remove_expired(output: Output, keep_days: int, just_published: Entry, replaced: Manifest) -> None:
    """Days count back from the current run's date. The tables and the model that are being served stay.

    `replaced` is what readers saw until just now. The caller holds the lock. If this is killed, the next run
    finishes it.
    """
    storage, table_writer, before = output.storage, output.table_writer, output.manifest()
    assert before.current
    last_expired = (date.fromisoformat(before.current.run_date) - timedelta(days=keep_days)).isoformat()
    served = [entry for entry in before.latest().values() if entry.command not in SIDE_COMMANDS]
    stored = set(storage.children("_runs")) - {entry.run_id for entry in (*served, before.current, just_published)}
    old = recorded_runs(table_writer, lambda day: not last_expired < day <= output.last_date)
    # A run of a later date than tomorrow was mistyped only if it was so when it ran. Else today's clock is slow.
    old = {
        run_id: day for run_id, day in old.items() if day <= last_expired or _was_misdated(table_writer, run_id, day)
    }
    if not old:
        return
    expired = {run_id: day for run_id, day in old.items() if run_id in stored}

    def unexpired(entries: dict[str, Entry]) -> dict[str, Entry]:
        return {table: entry for table, entry in entries.items() if entry.run_id not in expired}

    dates = {day: kept for day, entries in before.dates.items() if (kept := unexpired(entries))}
    refreshed = {
        day: unexpired(entries) for day, entries in before.refreshed.items() if "recommendations" in dates.get(day, {})
    }
    after = replace(before, dates=dates, refreshed=refreshed)
    after.write(storage, table_writer.describe)
    for run_id, day in expired.items():
        own = set(TABLES).intersection(storage.children(f"_runs/{run_id}"))
        table_writer.install(day, sorted(own - dates.get(day, {}).keys()), after)
        for table in own - after.latest().keys():
            table_writer.point_latest(table, None)
    # Every night, since what an earlier one removed has had to wait for the queries of its time.
    for table in TABLES:
        if table != "runs":
            table_writer.purge(table)
    # Purging may have ended the snapshots that it named.
    after.write(storage, table_writer.describe)
    in_use = {entry.run_id for entry in replaced.latest().values() if table_writer.has_snapshots}
    for run_id in expired.keys() - in_use:
        storage.delete(report_file(run_id))
        storage.delete(f"_runs/{run_id}")
    if expired:
        log.info("Removed %d run(s) of dates up to %s.", len(expired), last_expired)


def remove_old_refreshes(output: Output, kept: int) -> None:
    for run_id in old_refreshes(output.manifest(), kept):
        output.storage.delete(f"_runs/{run_id}")


def old_refreshes(manifest: Manifest, kept: int) -> set[str]:
    """Those that are neither among the newest nor the last of their date. A reader may still be on the one before."""
    return set(manifest.refreshes[:-kept]) - {entry.run_id for entry in manifest.entries()}


def _was_misdated(table_writer: TableWriter, run_id: str, day: str) -> bool:
    # Tomorrow in the site's time zone may be two days after the date in UTC.
    return date.fromisoformat(day) > read_record(table_writer, Entry(run_id, day, ""))["started_at"].date() + timedelta(
        days=2
    )
