"""The checks of validate.sh that need Python: validate.py CRD.yaml"""

import sys
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pendulum
import yaml
from airflow.sdk.exceptions import AirflowFailException
from airflow.serialization.serialized_objects import DagSerialization
from airflow.timetables.base import TimeRestriction

HERE = Path(__file__).parent


def check_manifest(crd: Path) -> None:
    manifest = yaml.safe_load((HERE / "scheduled-spark-application.yaml").read_text())
    spec = yaml.safe_load(crd.read_text())["spec"]
    schemas = {f"{spec['group']}/{v['name']}": v["schema"]["openAPIV3Schema"] for v in spec["versions"]}
    assert manifest["kind"] == spec["names"]["kind"]
    jsonschema.validate(manifest, closed(schemas[manifest["apiVersion"]]), jsonschema.Draft4Validator)


def closed(schema):
    """A CRD's schema lets unknown keys pass, so a misspelt one would go unnoticed."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def load_dag(zone: str = "UTC"):
    source = (HERE / "airflow_dag.py").read_text().replace('TIMEZONE = "UTC"', f'TIMEZONE = "{zone}"')
    names = {"__name__": "airflow_dag"}
    exec(source, names)
    return names["dag"]


def rendered_date(zone: str, interval_end: datetime | None, run_after: datetime) -> str:
    dag = load_dag(zone)
    task = dag.get_task("nightly")
    run = SimpleNamespace(data_interval_end=interval_end, run_after=run_after)
    task.render_template_fields({"dag": dag, "dag_run": run})
    return task.command[-1]


def check_dates(zone: str) -> None:
    # The scheduler works from the serialised DAG.
    dag = DagSerialization.from_dict(DagSerialization.to_dict(load_dag(zone)))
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


def check_exit_statuses() -> None:
    task = load_dag().get_task("nightly")
    for status, expected in {0: None, 1: RuntimeError, 2: AirflowFailException, 3: AirflowFailException}.items():
        task.command = ["sh", "-c", f"exit {status}"]
        raised = None
        try:
            task.execute({})
        except Exception as error:
            raised = type(error)
        assert raised is expected, (status, raised)


if __name__ == "__main__":
    check_manifest(Path(sys.argv[1]))
    for zone in ("UTC", "Asia/Tokyo", "America/New_York"):
        check_dates(zone)
    check_exit_statuses()
