"""The nightly job and the hourly refresh for Airflow 3. Copy this file to the DAG folder, and set the constants."""

from datetime import timedelta
from pathlib import Path

import pendulum
from airflow.providers.standard.hooks.subprocess import SubprocessHook
from airflow.sdk import DAG, BaseOperator, CronDataIntervalTimetable, CronTriggerTimetable
from airflow.sdk.exceptions import AirflowFailException

# Keep equal to `timezone` in CONF.
TIMEZONE = "UTC"
CONF = "/etc/sparkugc/site.toml"
# Relative paths in CONF start here, and so does an embedded metastore. It must exist on the worker, and last.
FOLDER = "/var/lib/sparkugc"
JOB = "/opt/sparkugc/jobs/nightly.py"
REFRESH_JOB = "/opt/sparkugc/jobs/refresh.py"
# In cluster mode, spark-submit does not pass on the job's exit status.
SUBMIT = ["spark-submit", "--deploy-mode", "client"]

# The run for a date sees the events before that date, so the date is the interval's end. Airflow gives it in UTC.
# A run that is triggered without a logical date has no interval.
RUN_DATE = "{{ (dag_run.data_interval_end or dag_run.run_after).astimezone(dag.timezone) | ds }}"
NOT_WORTH_RETRYING = {2: "The configuration or the input is wrong.", 3: "A gate refused the run."}


class SparkugcOperator(BaseOperator):
    """Runs spark-submit. SparkSubmitOperator would retry whatever the exit status."""

    template_fields = ("command",)

    def __init__(self, *, command: list[str], folder: str, **options):
        super().__init__(**options)
        self.command = command
        self.folder = folder
        self.hook = None

    def execute(self, context):
        if not Path(self.folder).is_dir():
            raise AirflowFailException(f"There is no folder {self.folder!r}. Create it, or change FOLDER.")
        self.hook = SubprocessHook()
        # Without cwd, the hook runs the command in a temporary folder, which it then deletes.
        status = self.hook.run_command(self.command, cwd=self.folder).exit_code
        if status in NOT_WORTH_RETRYING:
            raise AirflowFailException(NOT_WORTH_RETRYING[status])
        if status:
            raise RuntimeError(f"spark-submit ended with status {status}.")

    def on_kill(self):
        if self.hook:
            self.hook.send_sigterm()


with DAG(
    "sparkugc_nightly",
    # In Airflow 3, a bare cron string gives intervals of no length, unless create_cron_data_intervals is set.
    schedule=CronDataIntervalTimetable("0 4 * * *", timezone=TIMEZONE),
    start_date=pendulum.datetime(2024, 1, 1, tz=TIMEZONE),
    catchup=False,
    max_active_runs=1,
) as dag:
    SparkugcOperator(
        task_id="nightly",
        command=[*SUBMIT, JOB, CONF, "--date", RUN_DATE],
        folder=FOLDER,
        retries=2,
        retry_delay=timedelta(minutes=15),
    )

with DAG(
    "sparkugc_refresh",
    # In UTC, so that no hour is skipped or doubled when the clocks change.
    schedule=CronTriggerTimetable("30 * * * *", timezone="UTC"),
    start_date=pendulum.datetime(2024, 1, 1),
    catchup=False,
    max_active_runs=1,
) as refresh_dag:
    # Without --at it takes the events up to its own start. If it meets the night, it fails and tries again.
    SparkugcOperator(
        task_id="refresh",
        command=[*SUBMIT, REFRESH_JOB, CONF],
        folder=FOLDER,
        retries=2,
        retry_delay=timedelta(minutes=15),
    )
