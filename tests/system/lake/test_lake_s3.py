"""Commits, leases, credentials and outages on S3."""

import json
import sys

import tomli_w
from commands import command
from lake import DAYS, JARS, LOG, SECRET, configuration
from processes import QUICK_JVM, finish, free_port, running

from sparkugc.output import locks, storage


def test_a_store_or_a_metastore_that_is_down_gives_status_1_in_a_few_lines(s3, tmp_path):
    closed = f"127.0.0.1:{free_port()}"
    impatient = {
        "spark.jars": ",".join(JARS),
        "spark.driver.extraJavaOptions": QUICK_JVM,
        "spark.hadoop.fs.s3a.endpoint": f"http://{closed}",
        "spark.hadoop.fs.s3a.attempts.maximum": "1",
        "spark.hadoop.fs.s3a.retry.limit": "1",
        "spark.hadoop.hive.metastore.uris": f"thrift://{closed}",
        "spark.hadoop.hive.metastore.connect.retries": "1",
    }
    conf = configuration(tmp_path, path=str(tmp_path / "out"))
    conf.write_text(conf.read_text() + tomli_w.dumps({"spark": s3 | impatient}))
    for setting in ("input.items.path=s3a://lake/items", "input.items.table=site.items", "output.database=lists"):
        log = tmp_path / "log"
        with running([sys.executable, "-m", "sparkugc", "run", conf, "--set", setting], log, cwd=tmp_path) as job:
            assert job.wait() == 1, log.read_text()[-3000:]
        told = log.read_text().partition("sparkugc: ")[2]
        assert ("did not answer" in told, len(told.splitlines())) == (True, 3), log.read_text()[-3000:]


def test_on_s3_files_are_committed_without_a_copy(spark):
    store = storage.open_storage(spark, "s3a://lake/committed")
    store.write_table(spark.range(3), "rows")
    assert json.loads(store.read("rows/_SUCCESS"))["committer"] == "magic"
    assert store.read_table("rows").count() == 3


def test_on_s3_a_rewritten_file_is_read_anew(spark):
    store = storage.open_storage(spark, "s3a://lake/rewritten")
    for rows in (1, 30, 5, 60):
        store.write("runs/record.parquet", LOG.events[["user_id"]].head(rows).to_parquet())
        assert len(store.read_table("runs").collect()) == rows


def test_on_s3_a_live_run_refuses_a_second_and_a_killed_one_does_not(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 6)
    conf, store = configuration(tmp_path, path="s3a://lake/locked"), storage.open_storage(spark, "s3a://lake/locked")
    with store.lock():
        assert command("features", conf) == 1
    store.write("_leases/killed", b"")
    assert command("features", conf) == 0
    assert store.exists("popularity/run_date=2024-01-01/_SUCCESS")


def test_the_bare_command_sets_up_delta_and_the_metastore_and_tells_no_secret(s3, tmp_path):
    conf = configuration(tmp_path, database="bare", format="delta", path="s3a://lake/bare")
    properties = s3 | {
        "spark.jars": ",".join(JARS),
        "spark.driver.extraJavaOptions": QUICK_JVM,
        "spark.databricks.delta.snapshotPartitions": "1",
    }
    conf.write_text(
        conf.read_text() + "[spark]\n" + "".join(f'"{key}" = "{value}"\n' for key, value in properties.items())
    )
    sparkugc = [sys.executable, "-m", "sparkugc"]
    printed = finish([*sparkugc, "run", conf, "--date", DAYS[0]], tmp_path / "run.log", cwd=tmp_path)
    printed += finish(
        [*sparkugc, "sql", conf, "SELECT status, settings FROM bare.latest_runs"], tmp_path / "sql.log", cwd=tmp_path
    )
    with running(
        [*sparkugc, "run", conf, "--set", f"spark.hadoop.fs.s3a.secret.key={SECRET}-wrong"],
        tmp_path / "wrong.log",
        cwd=tmp_path,
    ) as wrong:
        assert wrong.wait() == 2
    assert "published" in printed
    assert SECRET not in printed + (tmp_path / "wrong.log").read_text()
