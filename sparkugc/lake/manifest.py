"""current.json: which run each table of each date belongs to. Replacing this file is the commit."""

import json
from dataclasses import asdict, dataclass, field

from sparkugc.errors import InputError
from sparkugc.lake.storage import Storage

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

    def folder(self, table: str) -> str:
        return f"_runs/{self.run_id}/{table}"


@dataclass(frozen=True)
class Manifest:
    current: Entry | None = None
    dates: dict[str, dict[str, Entry]] = field(default_factory=dict)

    @classmethod
    def read(cls, storage: Storage) -> "Manifest":
        if not storage.exists(FILE):
            return cls()
        try:
            stored = json.loads(storage.read(FILE))
            require_known_format(stored, storage.url(FILE), FORMAT_VERSION)
            dates = {
                day: {table: Entry(run_date=day, **entry) for table, entry in tables.items()}
                for day, tables in stored["dates"].items()
            }
            return cls(Entry(stored["run_id"], stored["run_date"], stored["command"]), dates)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"output.path: {storage.url(FILE)} is not sparkugc's. Choose another folder.") from None

    def write(self, storage: Storage) -> None:
        assert self.current
        latest = {table: asdict(entry) | {"path": entry.folder(table)} for table, entry in self.latest().items()}
        model = latest.pop(MODEL, None)
        tables = {
            table: entry
            | {
                "files": [
                    f"{entry['path']}/{name}" for name in storage.children(entry["path"]) if name.endswith(".parquet")
                ]
            }
            for table, entry in latest.items()
        }
        dates = {
            day: {table: {"run_id": entry.run_id, "command": entry.command} for table, entry in entries.items()}
            for day, entries in sorted(self.dates.items())
        }
        stored = {
            "format_version": FORMAT_VERSION,
            **asdict(self.current),
            "tables": tables,
            MODEL: model,
            "dates": dates,
        }
        storage.write(FILE, json.dumps(stored, indent=1).encode())

    def after(self, run: Entry, tables: list[str]) -> "Manifest":
        """With this run's tables in place of the date's earlier ones."""
        before = self.dates.get(run.run_date, {})
        # A whole run replaces all that models wrote for the date, so no other model's tables linger.
        kept = {
            table: entry for table, entry in before.items() if run.command != "run" or entry.command in SIDE_COMMANDS
        }
        dates = self.dates | {run.run_date: kept | dict.fromkeys(tables, run)}
        # Readers take the current run for the one whose lists they serve, so an evaluation gives way.
        current = max(run, self.current or run, key=lambda each: (each.command != "evaluate", each.run_date))
        return Manifest(current, dates)

    def latest(self) -> dict[str, Entry]:
        """Each table's newest date. A whole run ends the tables of earlier models."""
        latest: dict[str, Entry] = {}
        for _, entries in sorted(self.dates.items()):
            if any(entry.command == "run" for entry in entries.values()):
                latest = {table: entry for table, entry in latest.items() if entry.command in SIDE_COMMANDS}
            latest |= entries
        return latest

    def model_up_to(self, day: str) -> Entry | None:
        fitted = [other for other, entries in self.dates.items() if other <= day and MODEL in entries]
        return self.dates[max(fitted)][MODEL] if fitted else None


def require_known_format(stored: dict[str, int], url: str, newest: int) -> None:
    if stored["format_version"] > newest:
        raise InputError(
            f"{url} has format version {stored['format_version']}, and this release reads up to "
            f"{newest}. Upgrade sparkugc."
        )
