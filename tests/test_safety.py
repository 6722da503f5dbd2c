"""What must never cost a site its history, its lists or its users' privacy."""

import errno
import json
import os
import shutil
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import duckdb
import pandas as pd
import pytest
from commands import command, current, latest, run_on
from logs import forum
from pyspark.errors import AnalysisException

import sparkugc
from sparkugc.cli import start
from sparkugc.data.reading import sources
from sparkugc.data.reading.faults import explained
from sparkugc.engine.session import sql_settings
from sparkugc.engine.signatures import as_type, describe, loops, recorded
from sparkugc.errors import InputError, UnavailableError
from sparkugc.output import output, storage
from sparkugc.output.places import check_output_lasts

pytestmark = pytest.mark.usefixtures("spark")
BRIEF = "[model]\nname = 'bpr'\ndimensions = 4\n[train]\nepochs = 1\n[recommend]\ntop_n = 5"
LOG = forum(users=60, days=10, posts_a_day=8, events_a_day=120)
DAY, NEXT_DAY = "2023-12-30", "2023-12-31"
QUICK = {"model__name": "popularity"}


@pytest.fixture(scope="module")
def published(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    conf = LOG.write(folder, BRIEF)
    assert command("features", conf, date=DAY) == 0
    assert command("run", conf, date=DAY, recommend__explain="true") == 0
    return folder / "out"


@pytest.fixture
def site(published, tmp_path):
    return LOG.write(tmp_path, BRIEF), shutil.copytree(published, tmp_path / "out")


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_a_date_past_tomorrow_is_refused_even_by_force(site, capsys):
    conf, out = site
    before, too_late = files(out), datetime.now(UTC).date() + timedelta(days=2)
    assert command("run", conf, "--force", date="2072-12-19", output__keep_days=30) == 2
    assert command("features", conf, date=str(too_late)) == 2
    assert command("backfill", conf, "--force", "--from", DAY, "--to", str(too_late)) == 2
    assert capsys.readouterr().err.count("past tomorrow") == 3
    assert files(out) == before


@pytest.mark.slow
def test_an_output_that_is_stuck_in_the_future_recovers_with_the_next_night(site, monkeypatch):
    conf, out = site
    with monkeypatch.context() as patch:
        for module in (start, output):
            patch.setattr(module, "last_run_date", lambda zone: date.max)
        assert command("run", conf, "--force", date="2072-12-19", **QUICK) == 0
    assert command("run", conf, date=NEXT_DAY, output__keep_days=30, **QUICK) == 0
    assert current(out)["run_date"] == current(out)["tables"]["recommendations"]["run_date"] == NEXT_DAY
    assert list(current(out)["dates"]) == [DAY, NEXT_DAY]
    assert not list(out.glob("recommendations/*2072*"))


@pytest.mark.parametrize("name", ["run", "recommend", "train"])
def test_a_newly_excluded_user_is_in_no_latest_table(site, tmp_path, name):
    conf, out = site
    user, tables = latest(out, "fallback").creator_id.iloc[0], set(current(out)["tables"])
    made = set(LOG.items.item_id[LOG.items.creator_id == user])
    (tmp_path / "excluded.csv").write_text(f"user_id\n{user}\n")
    assert command(name, conf, date=NEXT_DAY, input__excluded_users__path=tmp_path / "excluded.csv") == 0
    assert set(current(out)["tables"]) - {"outcomes"} == tables
    assert tables >= {"coverage", "user_vectors", "cooccurrence", "recommendations"}
    assert (current(out)["command"], current(out)["run_date"]) == (name, NEXT_DAY)
    for table in tables:
        rows = latest(out, table)
        assert len(rows)
        assert not rows.filter(["user_id", "creator_id"]).isin([user]).any(axis=None)
        assert not rows.filter(like="item_id").isin(made).any(axis=None)
    assert current(out)["tables"]["coverage"]["command"] == "features"
    assert run_on(out, DAY).command == "exclude"
    # The first date has explanations, and the second none.
    pattern = str(out / "recommendations/*/*.parquet")
    assert duckdb.execute("SELECT * FROM read_parquet(?)", [pattern]).df().because_item_id.isna().any()


def test_a_broken_list_of_excluded_users_does_not_empty_the_served_lists_through_another_command(site, tmp_path):
    conf, out = site
    served, file = current(out)["tables"]["recommendations"], tmp_path / "excluded.csv"
    # All but a few, who made little of what the lists hold.
    spared = pd.read_parquet(out / "recommendations").creator_id.value_counts().index
    file.write_text("\n".join(["user_id", *map(str, {*range(36), *spared[:-2]})]))
    assert command("features", conf, date=NEXT_DAY, input__excluded_users__path=file) == 3
    assert current(out)["tables"]["recommendations"] == served


def test_a_clock_that_is_slow_deletes_no_run(site, monkeypatch):
    conf, out = site
    monkeypatch.setattr(output, "last_run_date", lambda zone: date(2023, 12, 28))
    assert command("run", conf, date="2023-12-27", output__keep_days=30, **QUICK) == 0
    assert (out / f"recommendations/run_date={DAY}").exists()


@pytest.mark.parametrize(("name", "day"), [("run", NEXT_DAY), ("recommend", DAY), ("features", "2023-12-28")])
def test_a_trial_never_replaces_a_full_run(site, capsys, name, day):
    conf, out = site
    before = files(out)
    assert command(name, conf, "--force", date=day, input__interactions__sample_users=0.5) == 2
    assert "output.path of its own" in capsys.readouterr().err
    assert files(out) == before


def test_a_trial_may_follow_a_larger_trial(tmp_path):
    conf = LOG.write(tmp_path, BRIEF)
    for day, share in ((DAY, 0.9), (NEXT_DAY, 0.2)):
        assert command("run", conf, date=day, input__interactions__sample_users=share, **QUICK) == 0


def test_an_output_in_a_working_folder_that_the_cluster_deletes_is_refused(spark):
    allowing = {"spark.sql.legacy.setCommandRejectsSparkCoreConfs": "false"}
    with sql_settings(spark, allowing), sql_settings(spark, {"spark.submit.deployMode": "cluster"}):
        check_output_lasts(spark, "/mounted/out")
        with pytest.raises(InputError, match="working folder"):
            check_output_lasts(spark, "out")


@pytest.mark.parametrize(
    "error",
    [
        AnalysisException("java.lang.RuntimeException: Unable to instantiate o.a.h.SessionHiveMetaStoreClient"),
        RuntimeError("[FAILED_READ_FILE.NO_HINT] a.parquet\nCaused by: java.net.SocketTimeoutException: timed out"),
        RuntimeError("S3Exception: Please reduce your request rate. (Service: S3, Status Code: 503)"),
    ],
)
def test_a_store_that_is_down_is_worth_retrying(site, monkeypatch, capsys, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(sources, "list_files", fail)
    assert command("run", site[0]) == 1
    told = capsys.readouterr().err
    assert "input.interactions.path: the store or the catalog did not answer" in told
    assert len(told.splitlines()) == 3


def test_wrong_credentials_are_not_worth_retrying():
    with pytest.raises(InputError), explained("output.path"):
        raise RuntimeError("java.nio.file.AccessDeniedException: s3a://lake (Status Code: 403)")
    with pytest.raises(UnavailableError), explained("output.path"):
        raise RuntimeError("java.net.ConnectException: Connection refused")


def test_a_full_disk_is_named_in_a_few_lines(site, monkeypatch, capsys):
    conf, out = site

    def fail(*arguments, **named):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(storage.Storage, "write_table", fail)
    assert command("run", conf, date=NEXT_DAY) == 1
    told = capsys.readouterr().err.partition("sparkugc: ")[2]
    assert f"the output, {out}: the disk at /" in told
    assert len(told.splitlines()) == 4
    assert not (out / "_work").exists()


def test_a_changed_loop_runs_also_where_another_file_calls_it(tmp_path):
    package = tmp_path / "sparkugc"
    shutil.copytree(Path(sparkugc.__file__).parent / "engine", package / "engine", ignore=lambda *_: ["__pycache__"])
    (package / "__init__.py").touch()
    head = "from sparkugc.engine.compiled import compiled\n"
    (package / "outer.py").write_text(f"{head}from sparkugc.inner import inner\nouter = compiled(lambda: inner())\n")
    for value in (1, 22):
        (package / "inner.py").write_text(f"{head}inner = compiled(lambda: {value})\n")
        call = [sys.executable, "-c", "from sparkugc.outer import outer; print(outer())"]
        assert subprocess.check_output(call, cwd=tmp_path, text=True).strip() == str(value)
    assert list(package.rglob("outer.*.nbc"))


def test_a_loop_that_was_compiled_for_other_machines_is_loaded_from_the_package(tmp_path):
    package = tmp_path / "sparkugc"
    shutil.copytree(Path(sparkugc.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    name = "sparkugc.engine.sparse:place_in_row"
    (package / "engine/signatures.json").write_text(json.dumps({name: recorded()[name][:1]}))
    subprocess.run([sys.executable, "-m", "sparkugc", "compile", "--portable"], cwd=tmp_path, check=True)
    program = f"""from sparkugc.engine.signatures import *
compile_loop(*recorded().popitem())
print(resolve_name({name!r}).stats.cache_hits.total())"""
    elsewhere = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=elsewhere).strip() == b"1"


def test_the_recorded_signatures_are_those_of_todays_loops():
    arguments = {name: loop.py_func.__code__.co_argcount for name, loop in loops()}
    assert recorded().keys() == arguments.keys(), "Run `make signatures`."
    for name, signatures in recorded().items():
        assert {len(signature) for signature in signatures} == {arguments.get(name)}, "Run `make signatures`."
        assert [[describe(as_type(each)) for each in signature] for signature in signatures] == signatures
