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
from commands import command, current, lists_on, run_on
from logs import planted
from processes import ENVIRONMENT, QUICK_JVM, ROOT, finish, running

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
