"""That the deployment files keep up with the repository. deploy/validate.sh checks them with their own tools."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import MagicMock
from xml.etree import ElementTree

import pyspark
import pytest

from sparkugc.engine.versions import DEFAULT_SPARK, JAVA, PACKAGES, spark_line

ROOT = Path(__file__).parents[1]


def found(pattern, name):
    return set(re.findall(pattern, (ROOT / name).read_text()))


@pytest.mark.parametrize(
    "name", ["deploy/airflow_dag.py", "deploy/scheduled-spark-application.yaml", "docs/deployment.md"]
)
def test_the_jobs_that_are_named_exist(name):
    jobs = found(r"jobs/\w+\.py", name)
    assert jobs
    assert [job for job in jobs if not (ROOT / job).is_file()] == []


def test_the_image_and_the_manifest_have_the_tested_spark():
    tested = found(r"pyspark==(\S+)", "constraints.txt")
    assert found(r"apache/spark:([\d.]+)", "deploy/Dockerfile") == tested
    assert found(r"sparkVersion: (\S+)", "deploy/scheduled-spark-application.yaml") == tested
    assert set(map(spark_line, tested)) == {DEFAULT_SPARK}


def test_the_image_and_the_makefile_have_the_tested_python_and_java():
    python = found(r"\S+", ".python-version")
    assert (
        found(r"FROM python:([\d.]+)", "deploy/Dockerfile")
        == found(r"(?m)^PYTHON \?= python(.*)", "Makefile")
        == python
    )
    assert found(r"eclipse-temurin:(\d+)", "deploy/Dockerfile") == {str(JAVA[DEFAULT_SPARK][-1])}


@pytest.mark.parametrize("line", ["4.1", "4.3"])
def test_the_packages_that_messages_name_are_the_tested_ones(line):
    profile = ElementTree.parse(ROOT / "deploy/pom.xml").find(f".//{{*}}profile[{{*}}id='spark-{line}']")
    tested = {":".join(part.text for part in each[:3]) for each in profile.iterfind(".//{*}dependency")}
    s3, committer = sorted(tested - (named := {builds[line] for builds in PACKAGES.values() if line in builds}))
    assert named < tested
    if line == spark_line():
        assert (Path(pyspark.__file__).parent / f"jars/hadoop-client-api-{s3.split(':')[2]}.jar").exists()
        assert committer.endswith(pyspark.__version__)
    if line == DEFAULT_SPARK:
        assert found(r"profiles spark-(\S+)", "deploy/Dockerfile") == {line}
        assert not found("packages:", "deploy/scheduled-spark-application.yaml")


def test_the_dag_keeps_what_the_job_writes_to_a_relative_path(tmp_path, monkeypatch):
    class Hook:
        """Like Airflow's, which deploy/validate.py uses."""

        def run_command(self, command, cwd=None):
            with TemporaryDirectory() as temporary:
                return SimpleNamespace(exit_code=subprocess.call(command, cwd=cwd or temporary))

    tasks = []

    class Operator:
        def __init__(self, **options):
            tasks.append(self)

    airflow = MagicMock(SubprocessHook=Hook, BaseOperator=Operator, AirflowFailException=LookupError)
    for name in found(r"(?m)^(?:from|import) ((?:airflow|pendulum)\S*)", "deploy/airflow_dag.py"):
        monkeypatch.setitem(sys.modules, name, airflow)
    constants = runpy.run_path(str(ROOT / "deploy/airflow_dag.py"))
    task, refresh = tasks
    assert refresh.command[-2:] == [constants["REFRESH_JOB"], constants["CONF"]]
    assert task.folder == refresh.folder == constants["FOLDER"]
    task.command, task.folder = ["mkdir", "lists"], tmp_path
    task.execute({})
    assert (tmp_path / "lists").is_dir()
    task.folder = tmp_path / "missing"
    with pytest.raises(LookupError, match="change FOLDER"):
        task.execute({})


@pytest.mark.parametrize(
    ("java", "offered", "user", "status", "told"),
    [
        ("25.0.3", "", 1000, 0, ""),
        ("17.0.2", "", 1000, 0, ""),
        ("1.8.0", "25", 0, 1, "is Java 8.\nInstall Java 25"),
        ("26", "25", 0, 1, "is Java 26.\nInstall Java 25"),
        (None, "21|25", 0, 0, "ran install -y openjdk-25-jre-headless"),
        (None, "17", 1000, 1, "Run: sudo apt-get install -y openjdk-17-jre-headless"),
        (None, "11", 0, 1, "no program java.\nInstall Java 25"),
    ],
)
def test_the_newest_java_that_fits_and_exists_is_installed(tmp_path, java, offered, user, status, told):
    programs = {
        "java": f"echo 'openjdk version \"{java}\"'" if java else "exit 127",
        "id": f"echo {user}",
        "apt-get": f'[ "$2" != --simulate ] && echo ran "$@" || echo "$3" | grep -Eq "{offered}"',
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    script, environment = ROOT / "deploy/ensure-java.sh", {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    ended = subprocess.run(["sh", script], env=environment, capture_output=True, text=True)
    assert ended.returncode == status
    assert told in ended.stdout + ended.stderr
    assert ("ran install" in ended.stdout) == ("ran install" in told)
