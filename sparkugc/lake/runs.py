"""The `runs` table: one small Parquet file for each run."""

from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq

from sparkugc.lake.inputs import RULE_COLUMNS
from sparkugc.lake.manifest import Entry
from sparkugc.lake.storage import Storage

TIME = pa.timestamp("us", "UTC")
COUNTS, FIGURES = pa.map_(pa.string(), pa.int64()), pa.map_(pa.string(), pa.float64())
INPUT_COUNTS = ("input_rows", "later_events", "events", "pairs", "users", "items", *RULE_COLUMNS)
SCHEMA = pa.schema(
    {
        "run_id": pa.string(),
        "command": pa.string(),
        "status": pa.string(),
        "error": pa.string(),
        "model": pa.string(),
        "starting_model": pa.string(),
        "started_at": TIME,
        "finished_at": TIME,
        "events_before": TIME,
        "settings": pa.string(),
        "chosen": FIGURES,
        **dict.fromkeys(INPUT_COUNTS, pa.int64()),
        "dropped": COUNTS,
        "stage_seconds": FIGURES,
        "validation": FIGURES,
    }
)


@dataclass
class RunRecord:
    """Filled in as the run goes, so that a failed run still says how far it came."""

    started_at: datetime | None = None
    events_before: datetime | None = None
    settings: str | None = None
    model: str | None = None
    starting_model: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    chosen: dict[str, float] = field(default_factory=dict)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    validation: dict[str, float] = field(default_factory=dict)

    def write(self, storage: Storage, run: Entry, status: str, error: str | None = None) -> None:
        row = (
            asdict(self)
            | self.counts
            | asdict(run)
            | {"status": status, "error": error, "finished_at": datetime.now(UTC)}
        )
        file = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist([row], SCHEMA), file)
        storage.write(f"runs/run_date={run.run_date}/{run.run_id}.parquet", file.getvalue().to_pybytes())
