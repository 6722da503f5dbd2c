"""Taking erased ids out of the reports and the runs' records. An error may quote one, and a query may spell one out."""

import html
import json
import re
from collections.abc import Callable
from functools import cache

from sparkugc.config.secrets import HIDDEN
from sparkugc.output.erasure import Erased
from sparkugc.output.layout import REPORTS
from sparkugc.output.manifest import Entry
from sparkugc.output.runs import read_record, recorded_runs, rewrite_record
from sparkugc.output.storage import Storage
from sparkugc.output.table_writers import TableWriter

# In a report: a row of the most shown creators, and the settings.
CREATOR_ROW = re.compile(r"<tr><td>([^<]*)</td><td>[\d.]+%</td></tr>")
SETTINGS = re.compile(r"(?<=<summary>Settings</summary><code>)[^<]+")


def erase_from_reports(storage: Storage, erased: Erased, dry_run: bool) -> int:
    users, names_one, count = set(erased.users.to_pylist()), _finder(erased), 0

    def settings(found: re.Match[str]) -> str:
        cleaned = _without_queries(html.unescape(found[0]), names_one)
        return html.escape(cleaned) if cleaned else found[0]

    for file in (f"{REPORTS}/{name}" for name in storage.children(REPORTS) if name.endswith(".html")):
        page = storage.read(file).decode()
        cleaned = SETTINGS.sub(
            settings, CREATOR_ROW.sub(lambda row: "" if html.unescape(row[1]) in users else row[0], page)
        )
        count += cleaned != page
        if cleaned != page and not dry_run:
            storage.write(file, cleaned.encode())
    return count


def erase_from_records(table_writer: TableWriter, erased: Erased, dry_run: bool) -> int:
    names_one, count = _finder(erased), 0
    for run_id, day in recorded_runs(table_writer).items():
        record = read_record(table_writer, run := Entry(run_id, day, ""))
        changes = {"error": HIDDEN} if names_one(record.get("error") or "") else {}
        if settings := _without_queries(record.get("settings") or "{}", names_one):
            changes["settings"] = settings
        count += bool(changes)
        if changes and not dry_run:
            rewrite_record(table_writer, run, changes)
    return count


def _finder(erased: Erased) -> Callable[[str], bool]:
    ids = erased.users.to_pylist() + erased.items.to_pylist()
    return cache(lambda text: any(each in text and re.search(rf"(?<!\w){re.escape(each)}(?!\w)", text) for each in ids))


def _without_queries(settings_json: str, names_one: Callable[[str], bool]) -> str | None:
    """SQL that names an erased id goes whole. None, if there is none."""
    settings = json.loads(settings_json)
    tables = settings.get("input", {}), settings.get("feeds", {}), settings.get("evaluate", {}).get("baselines", {})
    sections = (section for table in tables for section in table.values() if section)
    named = [(each, key) for each in sections for key in ("query", "where") if names_one(each.get(key) or "")]
    for section, key in named:
        section[key] = HIDDEN
    return json.dumps(settings) if named else None
