"""The `runs` table: one small Parquet file for each run."""

import json
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, date, datetime
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sparkugc.config.schema import Settings
from sparkugc.config.secrets import settings_json
from sparkugc.data.reading.rule_sources import RULE_COLUMNS
from sparkugc.output.manifest import Entry
from sparkugc.output.table_writers import TableWriter, date_folder

TIME_IN_ID = "%Y%m%dT%H%M%S"
TIME = pa.timestamp("us", "UTC")
COUNTS, FIGURES = pa.map_(pa.string(), pa.int64()), pa.map_(pa.string(), pa.float64())
COUNTED = (
    "input_rows",
    "later_events",
    "events",
    "pairs",
    "users",
    "items",
    *RULE_COLUMNS,
    "lists",
    "list_rows",
    "listed_items",
    "preferences",
    "embedded_texts",
    "restricted_items",
    "matched_audiences",
    "impressions",
    "known_members",
)
SCHEMA = pa.schema(
    {
        "run_id": pa.string(),
        "command": pa.string(),
        "status": pa.string(),
        "error": pa.string(),
        "model": pa.string(),
        "starting_model": pa.string(),
        "rolled_back_to": pa.string(),
        "resumed": pa.bool_(),
        "started_at": TIME,
        "finished_at": TIME,
        "events_before": TIME,
        "settings": pa.string(),
        "chosen": FIGURES,
        **dict.fromkeys(COUNTED, pa.int64()),
        "dropped": COUNTS,
        "stage_seconds": FIGURES,
        "validation": FIGURES,
        "approximations": FIGURES,
        "last_event_at": TIME,
        "control": pa.float64(),
    }
)


@dataclass
class RunRecord:
    """Filled in as the run goes, so that a failed run still says how far it came."""

    started_at: datetime | None = None
    events_before: datetime | None = None
    last_event_at: datetime | None = None
    settings: str | None = None
    model: str | None = None
    starting_model: str | None = None
    rolled_back_to: str | None = None
    resumed: bool = False
    control: float | None = None
    counts: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    chosen: dict[str, float] = field(default_factory=dict)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    validation: dict[str, float] = field(default_factory=dict)
    approximations: dict[str, float] = field(default_factory=dict)

    def inherit(self, earlier: Mapping[str, Any], sizes: Mapping[str, int | None]) -> None:
        """For a run that publishes an earlier one's tables again: the gates hold later runs against these figures."""
        self.events_before, self.last_event_at = earlier["events_before"], earlier.get("last_event_at")
        self.model, self.starting_model = earlier["model"], earlier["starting_model"]
        self.control = earlier.get("control")
        self.counts = {name: count for name in COUNTED if (count := sizes.get(name, earlier.get(name))) is not None}
        self.chosen, self.validation = dict(earlier["chosen"]), dict(earlier["validation"])
        self.approximations = dict(earlier.get("approximations") or {})

    def write(self, table_writer: TableWriter, run: Entry, status: str, error: str | None = None) -> None:
        row = (
            asdict(self)
            | self.counts
            | asdict(run)
            | {"status": status, "error": error, "finished_at": datetime.now(UTC)}
        )
        _write(table_writer, run, row, SCHEMA)


def new_run(command: str, settings: Settings, day: date) -> tuple[Entry, RunRecord]:
    now = datetime.now(UTC)
    entry = Entry(f"{now:{TIME_IN_ID}}-{uuid.uuid4().hex[:8]}", day.isoformat(), command)
    return entry, RunRecord(started_at=now, settings=settings_json(settings))


def start_date(run_id: str) -> date:
    """In UTC."""
    return datetime.strptime(run_id.partition("-")[0], TIME_IN_ID).date()


def read_record(table_writer: TableWriter, run: Entry | None) -> dict[str, Any]:
    """Empty where there is none."""
    if run is None or not table_writer.storage.exists(_file(table_writer, run)):
        return {}
    return pq.read_table(pa.BufferReader(table_writer.storage.read(_file(table_writer, run)))).to_pylist()[0]


def rewrite_record(table_writer: TableWriter, run: Entry, changes: Mapping[str, Any]) -> None:
    """With the columns that its release gave it."""
    schema = pq.read_schema(pa.BufferReader(table_writer.storage.read(_file(table_writer, run))))
    _write(table_writer, run, read_record(table_writer, run) | dict(changes), schema)


def is_of_refresh(table_writer: TableWriter, run_id: str | None, day: str) -> bool:
    """Whether this run's lists are a refresh's, be it through rollbacks."""
    record = read_record(table_writer, Entry(run_id, day, "")) if run_id else {}
    return bool(record) and (
        record["command"] == "refresh" or is_of_refresh(table_writer, record.get("rolled_back_to"), day)
    )


def recorded_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """As its release wrote them, so any key may be missing."""
    return json.loads(record.get("settings") or "{}")


def sample_share(record: Mapping[str, Any]) -> float:
    return recorded_settings(record).get("input", {}).get("interactions", {}).get("sample_users", 1.0)


def recorded_runs(table_writer: TableWriter, is_wanted: Callable[[str], bool] = bool) -> dict[str, str]:
    """Each run's date by its id, for the dates that are wanted."""
    days = [
        name.partition("=")[2]
        for name in table_writer.storage.children(table_writer.records)
        if name.startswith("run_date=")
    ]
    return {
        name.removesuffix(".parquet"): day
        for day in days
        if is_wanted(day)
        for name in table_writer.storage.children(date_folder(table_writer.records, day))
        if name.endswith(".parquet")
    }


def _write(table_writer: TableWriter, run: Entry, row: Mapping[str, Any], schema: pa.Schema) -> None:
    table_writer.storage.write_rows(_file(table_writer, run), pa.Table.from_pylist([row], schema))
    table_writer.install_records(run.run_date)


def _file(table_writer: TableWriter, run: Entry) -> str:
    return f"{date_folder(table_writer.records, run.run_date)}/{run.run_id}.parquet"
