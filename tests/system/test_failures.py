"""Killed drivers, a full disk, and an install that cannot be written to."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import command, current, latest, lists_on, run_on
from logs import forum, planted
from processes import ENVIRONMENT, QUICK_JVM, ROOT, finish, running
from traces import delete_from_input, erased, named_log, traces

BRIEF = f"""
[spark]
driver.extraJavaOptions = '{QUICK_JVM}'
sql.shuffle.partitions = 2
[model]
name = 'bpr'
dimensions = 4
[train]
epochs = 2
partitions = 2
[recommend]
top_n = 5
"""
DAY = "2024-01-01"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount and to change user")


def whole_run(out):
    """What a reader gets through current.json: the run, if all its tables are there."""
    manifest = current(out)
    tables = {
        name: pd.concat(pd.read_parquet(out / file) for file in entry["files"])
        for name, entry in manifest["tables"].items()
    }
    assert {run for table in tables.values() for run in table.run_id} == {manifest["run_id"]}
    assert {name: len(table) for name, table in tables.items()} == {
        "recommendations": 300, "fallback": 5, "popularity": 120, "user_vectors": 60, "item_vectors": 120,
    }  # fmt: skip
    return manifest["run_id"]


@contextmanager
def polling(out):
    seen, finished = [], threading.Event()

    def poll():
        while not finished.wait(0.4):
            try:
                seen.append(whole_run(out))
            except Exception as error:
                seen.append(error)

    reader = threading.Thread(target=poll)
    reader.start()
    try:
        yield seen
    finally:
        finished.set()
        reader.join()


@pytest.fixture
def site(spark, tmp_path):
    conf = planted(users=60, items=120).log().write(tmp_path, BRIEF)
    assert command("run", conf) == 0
    return conf, tmp_path / "out"


def test_a_driver_killed_at_20_moments_shows_only_whole_runs_and_the_rerun_succeeds(site, tmp_path):
    conf, out = site
    lists = lists_on(out, DAY)

    def driver(step, delay=0):
        return [sys.executable, Path(__file__).with_name("dying_driver.py"), step, delay, "run", conf, "--date", DAY]

    changes = [line for line in finish(driver(-1), tmp_path / "log").splitlines() if line.startswith("change:")]
    publishing, commit = changes.index("change: _staging"), changes.index("change: current.json")
    moments = [(int(step), 0.15) for step in np.linspace(1, publishing - 4, 10)]
    moments += [(int(step), 0) for step in (*np.linspace(publishing, commit, 8), commit + 1, commit + 2)]
    resumed = 0
    with polling(out) as seen:
        for step, delay in moments:
            old = whole_run(out)
            with running(driver(step, delay), tmp_path / "log") as process:
                assert process.wait() == -9
            assert (whole_run(out) != old) == (step > commit)
            assert command("run", conf) == 0
            assert whole_run(out) != old
            pd.testing.assert_frame_equal(lists_on(out, DAY), lists, check_exact=True)
            resumed += pd.read_parquet(out / f"runs/run_date={DAY}/{whole_run(out)}.parquet").resumed[0]
    assert not [error for error in seen if isinstance(error, Exception)]
    assert len(set(seen)) > 20
    assert resumed >= 15


@as_root
def test_a_full_disk_loses_nothing(site, tmp_path, capsys):
    conf, out = site
    out.rename(tmp_path / "kept")
    out.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", out], check=False).returncode:
        pytest.skip("this machine allows no mounts")
    try:
        shutil.copytree(tmp_path / "kept", out, dirs_exist_ok=True)
        old, lists = whole_run(out), lists_on(out, DAY)
        for room in (0, 50_000, 100_000, 150_000):
            (out / "ballast").write_bytes(bytes(shutil.disk_usage(out).free - room))
            assert command("run", conf) == 1
            told = capsys.readouterr().err
            assert f"the disk at {out} now has" in told
            assert "Traceback" not in told
            assert whole_run(out) == old
            pd.testing.assert_frame_equal(lists_on(out, DAY), lists)
            (out / "ballast").unlink()
        assert command("run", conf) == 0
        assert run_on(out, DAY).status == "published"
    finally:
        subprocess.run(["umount", "--lazy", out], check=True)


@pytest.fixture
def work():
    """A folder of the user `nobody`, outside pytest's private one."""
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 65534, 65534)
        yield Path(folder)


@as_root
def test_the_job_runs_as_a_user_who_can_write_neither_to_the_package_nor_to_home(tmp_path, work):
    # The user may have to pass through root's folders to reach this Python, which takes only the right to read.
    package = shutil.copytree(
        ROOT / "sparkugc", tmp_path / "install/sparkugc", ignore=shutil.ignore_patterns("__pycache__")
    )
    conf = planted(users=60, items=120).log().write(work, BRIEF)
    as_nobody = [
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "--inh-caps=+dac_read_search",
        "--ambient-caps=+dac_read_search",
    ]
    environment = ENVIRONMENT | {"HOME": "/nonexistent", "PYTHONPATH": str(package.parent)}
    finish([*as_nobody, sys.executable, "-m", "sparkugc", "run", conf], tmp_path / "log", env=environment, cwd=work)
    assert whole_run(work / "out")
    assert not list(package.rglob("__pycache__"))


@pytest.fixture
def timed_site(spark, tmp_path):
    conf = forum(users=60, days=8).write(tmp_path, "[recommend]\ntop_n = 5\n[train]\nepochs = 2")
    assert command("run", conf, date="2023-12-30") == 0
    return conf, tmp_path / "out"


def test_a_refresh_that_is_killed_at_each_of_its_changes_leaves_whole_lists(timed_site, tmp_path):
    conf, out = timed_site

    def driver(step):
        asked = ["refresh", conf, "--at", "2023-12-30T12:00", "--set", f"spark.driver.extraJavaOptions={QUICK_JVM}"]
        return [sys.executable, Path(__file__).with_name("dying_driver.py"), step, 0, *asked]

    def served():
        tables = [latest(out, name) for name in ("recommendations", "fallback")]
        assert {run for table in tables for run in table.run_id} == {current(out)["run_id"]}
        assert list(map(len, tables)) == [300, 5]
        return current(out)["run_id"]

    for hour in (10, 11):
        assert command("refresh", conf, "--at", f"2023-12-30T{hour}:00") == 0
    changes = [line for line in finish(driver(-1), tmp_path / "log").splitlines() if line.startswith("change:")]
    lists, commit = lists_on(out, "2023-12-30"), changes.index("change: current.json")
    for step in range(len(changes)):
        old = served()
        with running(driver(step), tmp_path / "log") as process:
            assert process.wait() == -9
        assert (served() != old) == (step > commit)
        assert command("refresh", conf, "--at", "2023-12-30T12:00") == 0
        pd.testing.assert_frame_equal(lists_on(out, "2023-12-30"), lists, check_exact=True)
        assert len(list((out / "_runs").iterdir())) == 3


def test_48_refreshes_leave_only_their_records_behind(timed_site):
    conf, out = timed_site
    sizes = []
    for at in pd.date_range("2023-12-30", periods=48, freq="h"):
        assert command("refresh", conf, "--at", at.isoformat()) == 0
        files = (file for file in out.rglob("*") if file.is_file() and not file.is_relative_to(out / "runs"))
        sizes.append(sum({file.stat().st_ino: file.stat().st_size for file in files}.values()))
    assert len(list((out / "_runs").iterdir())) == 4
    assert max(sizes[2:24]) < 1.01 * sizes[2]
    assert max(sizes[26:]) < 1.01 * sizes[26] < 1.1 * sizes[2]


def test_an_erasure_that_is_killed_at_its_changes_is_finished_by_the_next(spark, tmp_path):
    log, out = named_log(), tmp_path / "out"
    conf = log.write(tmp_path, f"[model]\nname = 'trending'\n[spark]\ndriver.extraJavaOptions = '{QUICK_JVM}'")
    assert command("run", conf, date="2023-12-30") == 0
    delete_from_input(log, tmp_path)
    shutil.copytree(out, tmp_path / "pristine")
    settings = erased(tmp_path)

    def driver(step, delay=0):
        asked = ["erase", conf, "--set", f"input.erased_users.path={tmp_path}/erased.parquet"]
        return [sys.executable, Path(__file__).with_name("dying_driver.py"), step, delay, *asked]

    changes = [line for line in finish(driver(-1), tmp_path / "log").splitlines() if line.startswith("change:")]
    lists, rewriting = lists_on(out, "2023-12-30"), changes.index("change: _staging")
    for moment in [(rewriting, 0.4), *((int(step), 0) for step in np.linspace(1, len(changes) - 1, 5))]:
        shutil.rmtree(out)
        shutil.copytree(tmp_path / "pristine", out)
        with running(driver(*moment), tmp_path / "log") as process:
            assert process.wait() == -9
        assert len(latest(out, "recommendations")) >= len(lists)
        assert command("erase", conf, **settings) == 0
        assert traces(out, ["a-user", "a-post"]) == []
        pd.testing.assert_frame_equal(lists_on(out, "2023-12-30"), lists)
