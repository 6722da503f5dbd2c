"""current.json: which run each table of each date belongs to. Replacing this file is the commit."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sparkugc.errors import InputError
from sparkugc.output.layout import ENDED_BY, LIST_TABLES
from sparkugc.output.periods import Period
lazy from sparkugc.output.storage import Storage

FORMAT_VERSION = 1
FILE = "current.json"
# The stored model has an entry like a table's, but no folder by date.
MODEL = "model"
# What these commands publish does not depend on the night's model, so a whole run leaves it standing.
SIDE_COMMANDS = ("features", "evaluate")


@dataclass(frozen=True)
class Entry:
    run_id: str
    run_date: str
    command: str

    def folder(self, table: str = "") -> str:
        return f"_runs/{self.run_id}/{table}".rstrip("/")


@dataclass(frozen=True)
class Manifest:
    current: Entry | None = None
    dates: dict[str, dict[str, Entry]] = field(default_factory=dict)
    # Runs that a rollback to an earlier date has passed over. Their dates stay in the tables.
    withdrawn: frozenset[str] = frozenset()
    format: str = "parquet"
    database: str | None = None
    # For each date whose lists are a refresh's: the list tables of its other runs, which the gates go by.
    refreshed: dict[str, dict[str, Entry]] = field(default_factory=dict)
    refreshes: tuple[str, ...] = ()  # the ids of those that still have files, the newest last
    periods: tuple[Period, ...] = ()

    @classmethod
    def read(cls, storage: Storage) -> Manifest | None:
        """None where the file is missing, or as empty as a crash leaves it."""
        return cls.parsed(storage.read(FILE), storage.url(FILE)) if storage.exists(FILE) else None

    @classmethod
    def parsed(cls, content: bytes, url: str) -> Manifest | None:
        if not (text := content.strip(b"\0")):
            return None
        try:
            stored = json.loads(text)
            require_known_format(stored, url, FORMAT_VERSION)
            dates, refreshed = _parsed(stored["dates"]), _parsed(stored.get("refreshed", {}))
            current = Entry(stored["run_id"], stored["run_date"], stored["command"])
            withdrawn = frozenset(stored.get("withdrawn", ()))
            place = stored.get("format", "parquet"), stored.get("database")
            periods = tuple(Period(**each) for each in stored.get("served", ()))
            return cls(current, dates, withdrawn, *place, refreshed, tuple(stored.get("refreshes", ())), periods)
        except ValueError, KeyError, TypeError:
            raise InputError(
                f"output.path: {url} is not sparkugc's, or is damaged. Choose another folder, "
                "or delete a damaged file, which the next run then rebuilds."
            ) from None

    def write(self, storage: Storage, describe: Callable[[str], dict[str, Any]]) -> None:
        assert self.current
        latest: dict[str, dict[str, Any]] = {
            table: asdict(entry) | {"path": entry.folder(table)} for table, entry in self.latest().items()
        }
        model = latest.pop(MODEL, None)
        for table, entry in latest.items():
            names = storage.children(entry["path"])
            entry |= {"files": [f"{entry['path']}/{name}" for name in names if name.endswith(".parquet")]}
            entry |= describe(table)
        stored = {
            "format_version": FORMAT_VERSION,
            **asdict(self.current),
            "format": self.format,
            "database": self.database,
            "tables": latest,
            MODEL: model,
            "dates": _described(self.dates),
            "withdrawn": sorted(self.withdrawn & {entry.run_id for entry in self.entries()}),
        }
        if self.refreshes or self.refreshed:
            refreshes = list(filter(set(storage.children("_runs")).__contains__, self.refreshes))
            stored |= {"refreshed": _described(self.refreshed), "refreshes": refreshes}
        if self.periods:
            stored["served"] = [period._asdict() for period in self.periods]
        storage.write(FILE, json.dumps(stored, indent=1).encode())

    def entries(self) -> Iterable[Entry]:
        return (entry for entries in (*self.dates.values(), *self.refreshed.values()) for entry in entries.values())

    def without_refreshes(self) -> Manifest:
        """As if none had been published."""
        dates = {
            day: _without_lists(entries) | self.refreshed[day] if day in self.refreshed else entries
            for day, entries in self.dates.items()
        }
        return replace(self, dates=dates, refreshed={})

    def night_dates(self) -> list[str]:
        """Those with lists that are no refresh's, in order."""
        return sorted(day for day, entries in self.without_refreshes().dates.items() if "recommendations" in entries)

    def refresh_of(self, day: str) -> Entry | None:
        """The one whose lists the date has."""
        return self._good()[day].get("recommendations") if day in self.refreshed else None

    def after(self, run: Entry, tables: list[str], restores_refresh: bool = False) -> Manifest:
        """With this run's tables in place of the date's earlier ones."""
        earlier = self.dates.get(run.run_date, {})
        if run.command == "exclude":
            # The tables lose some rows, and stay what their own command made them.
            same = {table: replace(run, command=earlier.get(table, run).command) for table in tables}
            # Readers notice new tables by the current run's id.
            current = next((same[table] for table in tables if earlier.get(table) == self.current), self.current)
            # So that its files go in their turn, like those of the refresh that it replaces.
            added = (run.run_id,) if "recommendations" in tables and run.run_date in self.refreshed else ()
            dates = self.dates | {run.run_date: earlier | same}
            return replace(self, current=current or run, dates=dates, refreshes=self.refreshes + added)
        day, entries = run.run_date, _outlasting(earlier, tables) | dict.fromkeys(tables, run)
        current, refreshed, refreshes = (
            max(run, self.current or run, key=_precedence),
            dict(self.refreshed),
            self.refreshes,
        )
        if run.command == "refresh":
            refreshed[day], refreshes = refreshed.get(day, _lists(earlier)), (*refreshes, run.run_id)
        elif restores_refresh:
            refreshed[day] = refreshed.get(day, _lists(earlier))
        elif "recommendations" in tables and run.command != "rollback" and self.refresh_of(day):
            # Its lists are older than those being served, which stay until it has refreshed them.
            refreshed[day], entries, current = (
                _lists(entries),
                _without_lists(entries) | _lists(earlier),
                self.current or run,
            )
        elif "recommendations" in tables:
            refreshed.pop(day, None)
        after = replace(
            self, current=current, dates=self.dates | {day: entries}, refreshed=refreshed, refreshes=refreshes
        )
        if run.command == "rollback":
            later = {e.run_id for e in self.entries() if e.run_date > day and e.command not in SIDE_COMMANDS}
            return replace(after, current=run, withdrawn=self.withdrawn | later)
        return after

    def withdrawing_after(self, last_date: str) -> Manifest:
        """Release 0.4.0 and before took any date, and a mistyped one would stay current until it came."""
        misdated = {entry.run_id for entry in self.entries() if entry.run_date > last_date}
        if not self.current or not misdated:
            return self
        withdrawn, current = self.withdrawn | misdated, self.current
        if current.run_id not in misdated:
            return replace(self, withdrawn=withdrawn)
        good = sorted((entry for entry in self.entries() if entry.run_id not in withdrawn), key=lambda e: e.run_id)
        return replace(self, withdrawn=withdrawn, current=max(reversed(good), key=_precedence, default=None))

    def latest(self) -> dict[str, Entry]:
        """Each table's newest date."""
        latest: dict[str, Entry] = {}
        for entries in self._good().values():
            latest = _outlasting(latest, entries) | entries
        return latest

    def newest(self, table: str, up_to: str) -> Entry | None:
        """The last good run up to the date that has this table, or a MODEL."""
        return next(iter(self.history(table, up_to)), None)

    def history(self, table: str, up_to: str) -> list[Entry]:
        """All such runs, the newest first."""
        return [entries[table] for day, entries in self._good().items() if day <= up_to and table in entries][::-1]

    def _good(self) -> dict[str, dict[str, Entry]]:
        return {
            day: {table: entry for table, entry in entries.items() if entry.run_id not in self.withdrawn}
            for day, entries in sorted(self.dates.items())
        }


def _parsed(dates: dict[str, Any]) -> dict[str, dict[str, Entry]]:
    return {
        day: {table: Entry(run_date=day, **entry) for table, entry in tables.items()} for day, tables in dates.items()
    }


def _described(dates: dict[str, dict[str, Entry]]) -> dict[str, Any]:
    return {
        day: {table: {"run_id": entry.run_id, "command": entry.command} for table, entry in entries.items()}
        for day, entries in sorted(dates.items())
    }


def _lists(entries: dict[str, Entry]) -> dict[str, Entry]:
    return {table: entry for table, entry in entries.items() if table in LIST_TABLES}


def _without_lists(entries: dict[str, Entry]) -> dict[str, Entry]:
    return {table: entry for table, entry in entries.items() if table not in LIST_TABLES}


def _precedence(run: Entry) -> tuple[bool, str]:
    """Readers take the current run for the one whose lists they serve, so features and evaluations give way."""
    return run.command not in SIDE_COMMANDS, run.run_date


def _outlasting(earlier: dict[str, Entry], tables: Collection[str]) -> dict[str, Entry]:
    return {
        table: entry
        for table, entry in earlier.items()
        if entry.command in SIDE_COMMANDS or ENDED_BY.get(table, MODEL) not in tables
    }


def require_known_format(stored: dict[str, int], url: str, newest: int) -> None:
    if stored["format_version"] > newest:
        raise InputError(
            f"{url} has format version {stored['format_version']}, and this release reads up to "
            f"{newest}. Upgrade sparkugc."
        )
