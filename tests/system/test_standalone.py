"""A standalone master with two workers of one core each, and dynamic allocation."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas as pd
import psutil
import pytest
from commands import current, latest
from logs import forum, planted
from processes import BIN, ENVIRONMENT, QUICK_JVM, ROOT, finish, free_port, is_listening, running, wait_until

DAY = "2024-01-01"
# The archive is packed without these, since each of its copies would hold gigabytes of CUDA libraries.
TORCH = ("torch*", "functorch", "nvidia", "filelock", "fsspec", "mpmath", "networkx", "sympy")


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    """The environment of a node that has its own torch, and none of the archive's packages."""
    borrowed = tmp_path_factory.mktemp("borrowed")
    for pattern in TORCH:
        for package in Path(sysconfig.get_path("purelib")).glob(pattern):
            (borrowed / package.name).symlink_to(package)
    return ENVIRONMENT | {"PYTHONPATH": str(borrowed)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, with_torch):
    """The master's URL, and the workers' processes."""
    folder, port = tmp_path_factory.mktemp("cluster"), free_port()
    url = f"spark://127.0.0.1:{port}"
    daemon = {"env": with_torch | {"SPARK_DAEMON_JAVA_OPTS": QUICK_JVM}, "cwd": folder}

    def server(role, *options):
        return [
            BIN / "spark-class",
            f"org.apache.spark.deploy.{role.lower()}.{role}",
            "--host",
            "127.0.0.1",
            "--webui-port",
            0,
            *options,
        ]

    def worker(name):
        return running(
            server("Worker", "--cores", 1, "--memory", "2g", "--work-dir", folder / name, url),
            folder / f"{name}.log",
            **daemon,
        )

    with running(server("Master", "--port", port), folder / "master.log", **daemon), worker("a") as a, worker("b") as b:
        wait_until(lambda: is_listening(port))
        yield url, [psutil.Process(a.pid), psutil.Process(b.pid)]


def submit(master, conf, out, python, *options):
    properties = {
        "spark.pyspark.python": python,
        "spark.dynamicAllocation.enabled": str(master.startswith("spark")).lower(),
        "spark.dynamicAllocation.shuffleTracking.enabled": "true",
        "spark.dynamicAllocation.initialExecutors": 2,
        "spark.executor.cores": 1,
        "spark.sql.shuffle.partitions": 3,
        "spark.ui.enabled": "false",
        "spark.driver.extraJavaOptions": QUICK_JVM,
        "spark.executor.extraJavaOptions": QUICK_JVM,
    }
    settings = [part for name, value in properties.items() for part in ("--conf", f"{name}={value}")]
    job = [ROOT / "jobs/nightly.py", conf, "--date", DAY, "--set", f"output.path={out}"]
    return [BIN / "spark-submit", "--master", master, *settings, *options, *job]


def assert_same_tables(out, other):
    assert current(out)["tables"].keys() == current(other)["tables"].keys()
    for name in current(out)["tables"]:
        tables = (latest(folder, name).drop(columns="run_id") for folder in (out, other))
        pd.testing.assert_frame_equal(
            *(table.sort_values(list(table.filter(regex="_id$|^rank$")), ignore_index=True) for table in tables),
            check_exact=True,
        )


def test_the_packed_archive_gives_the_tables_of_local_mode(cluster, with_torch, tmp_path):
    archive, python = ROOT / "build/environment.tar.gz", "./environment/bin/python"
    (tmp_path / "environment").mkdir()
    subprocess.run(["tar", "-xzf", archive, "-C", tmp_path / "environment"], check=True)
    conf = forum().write(
        tmp_path, "[model]\ndimensions = 16\n[train]\npartitions = 3\nepochs = 3\n[recommend]\ntop_n = 10"
    )
    options = {"cwd": tmp_path, "env": with_torch}
    finish(submit("local[2]", conf, tmp_path / "local", python), tmp_path / "local.log", **options)
    shipped = submit(cluster[0], conf, tmp_path / "out", python, "--archives", f"{archive}#environment")
    finish(shipped, tmp_path / "cluster.log", **options)
    assert_same_tables(tmp_path / "out", tmp_path / "local")


def test_executors_killed_during_training_and_scoring_change_nothing(cluster, tmp_path):
    url, workers = cluster
    conf = (
        planted(users=6000, items=12_000)
        .log()
        .write(tmp_path, "[model]\nname = 'abcprec'\ndimensions = 16\n[train]\npartitions = 2\nepochs = 5")
    )
    finish(submit("local[2]", conf, tmp_path / "local", sys.executable), tmp_path / "local.log", cwd=tmp_path)
    log = tmp_path / "cluster.log"

    def kill_executor(worker):
        wait_until(lambda: any(child.name() == "java" for child in worker.children()))
        for process in worker.children(recursive=True):
            process.kill()

    with running(submit(url, conf, tmp_path / "out", sys.executable), log, cwd=tmp_path) as job:
        wait_until(lambda: list(tmp_path.glob("out/_work/*/train/epoch_1.json")) or job.poll() is not None, 300)
        kill_executor(workers[0])
        assert "training: done" not in log.read_text()
        wait_until(lambda: list(tmp_path.glob("out/_runs/*/recommendations")) or job.poll() is not None, 300)
        kill_executor(workers[1])
        assert "the lists: done" not in log.read_text()
        assert job.wait() == 0, log.read_text()[-4000:]
    assert log.read_text().count("Lost executor") >= 2
    assert_same_tables(tmp_path / "out", tmp_path / "local")
