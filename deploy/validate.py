"""The checks of validate.sh that need Python: validate.py CRD.yaml"""

import re
import sys
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import jsonschema
import pendulum
import yaml
from airflow.sdk.exceptions import AirflowFailException
from airflow.serialization.serialized_objects import DagSerialization
from airflow.timetables.base import TimeRestriction

HERE = Path(__file__).parent


def check_manifest(crd: Path) -> None:
    spec = yaml.safe_load(crd.read_text())["spec"]
    schemas = {f"{spec['group']}/{v['name']}": v["schema"]["openAPIV3Schema"] for v in spec["versions"]}
    for manifest in yaml.safe_load_all((HERE / "scheduled-spark-application.yaml").read_text()):
        assert manifest["kind"] == spec["names"]["kind"]
        jsonschema.validate(manifest, closed(schemas[manifest["apiVersion"]]), jsonschema.Draft4Validator)


def closed(schema):
    """A CRD's schema lets unknown keys pass, so a misspelt one would go unnoticed."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def load_dag(variable: str = "dag", **constants: str):
    source = (HERE / "airflow_dag.py").read_text()
    for name, value in constants.items():
        source, count = re.subn(f"(?m)^{name} = .*", f"{name} = {value!r}", source)
        assert count == 1, name
    names = {"__name__": "airflow_dag"}
    exec(source, names)
    return names[variable]


def rendered_date(zone: str, interval_end: datetime | None, run_after: datetime) -> str:
    dag = load_dag(TIMEZONE=zone)
    task = dag.get_task("nightly")
    run = SimpleNamespace(data_interval_end=interval_end, run_after=run_after)
    task.render_template_fields({"dag": dag, "dag_run": run})
    return task.command[-1]


def check_dates(zone: str) -> None:
    # The scheduler works from the serialised DAG.
    dag = DagSerialization.from_dict(DagSerialization.to_dict(load_dag(TIMEZONE=zone)))
    assert dag.max_active_runs == 1
    # In New York, the clocks change during this interval.
    start = pendulum.datetime(2024, 3, 9, tz=zone)
    run = dag.timetable.next_dagrun_info(
        last_automated_data_interval=None, restriction=TimeRestriction(start, None, True)
    )
    much_later = pendulum.datetime(2024, 6, 1)
    assert rendered_date(zone, run.data_interval.end.in_timezone("UTC"), much_later) == "2024-03-10"
    for hour in (0, 23):
        assert rendered_date(zone, None, start.add(hours=hour).in_timezone("UTC")) == "2024-03-09"


def check_refreshes_are_an_hour_apart() -> None:
    dag = DagSerialization.from_dict(DagSerialization.to_dict(load_dag("refresh_dag", TIMEZONE="America/New_York")))
    restriction, last, times = TimeRestriction(pendulum.datetime(2024, 11, 3), None, True), None, []
    for _ in range(12):
        run = dag.timetable.next_dagrun_info(last_automated_data_interval=last, restriction=restriction)
        last = run.data_interval
        times.append(run.run_after.timestamp())
    assert {later - earlier for earlier, later in pairwise(times)} == {3600}


def failure(folder: Path, script: str) -> type[Exception] | None:
    """What the task raises, with this script in place of spark-submit."""
    task = load_dag(FOLDER=str(folder)).get_task("nightly")
    task.command = ["sh", "-c", script]
    try:
        task.execute({})
    except Exception as error:
        return type(error)
    return None


def check_exit_statuses(folder: Path) -> None:
    for status, expected in {0: None, 1: RuntimeError, 2: AirflowFailException, 3: AirflowFailException}.items():
        assert failure(folder, f"exit {status}") is expected, status


def check_relative_paths_stay(folder: Path) -> None:
    for _ in range(2):
        assert failure(folder, "mkdir -p lists metastore_db && echo night | tee -a lists/log metastore_db/log") is None
    assert [file.read_text() for file in folder.glob("*/log")] == ["night\nnight\n"] * 2
    assert failure(folder / "missing", "true") is AirflowFailException


if __name__ == "__main__":
    check_manifest(Path(sys.argv[1]))
    for zone in ("UTC", "Asia/Tokyo", "America/New_York"):
        check_dates(zone)
    check_refreshes_are_an_hour_apart()
    with TemporaryDirectory() as scratch:
        check_exit_statuses(Path(scratch))
        check_relative_paths_stay(Path(scratch))
