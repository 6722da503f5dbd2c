"""The demo outside the checkout, on both supported Sparks. And what a Spark, Java and Iceberg that do not fit say."""

import re
import shutil
import sys
import sysconfig

import pytest
from logs import forum
from processes import BIN, ENVIRONMENT, JAVA_FOR_4_1, QUICK_JVM, ROOT, SPARK_4_1, finish, running

from sparkugc.engine.versions import PACKAGES

ICEBERG_JAR = next((ROOT / "build/jars/4.1").glob("iceberg-*.jar"))
EXTENSION = "spark.sql.extensions=org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"
CATALOG = "spark.sql.catalog.ice=org.apache.iceberg.spark.SparkCatalog"


def starting_with(folder, **variables):
    """An environment in which this folder's programs come first, and the checkout does not."""
    return ENVIRONMENT | {"PATH": f"{folder}:{ENVIRONMENT['PATH']}", "PYTHONPATH": ""} | variables


@pytest.mark.parametrize(("spark", "origin"), [("4.1", "git"), ("4.3", "wheel")])
def test_the_demo_runs(tmp_path, spark, origin):
    log, python = tmp_path / "log", tmp_path / "venv/bin/python"
    java = {"JAVA_HOME": str(JAVA_FOR_4_1)} if spark == "4.1" else {}
    options = {"cwd": tmp_path, "env": starting_with(python.parent, **java)}
    finish([sys.executable, "-m", "venv", tmp_path / "venv"], log)
    package, pip = f"git+{ROOT.as_uri()}", [python, "-m", "pip"]
    if origin == "wheel":
        finish([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, package], log, **options)
        (package,) = tmp_path.glob("*.whl")
    finish([*pip, "install", "--no-compile", f"pyspark=={spark}.*"], log, **options)
    finish([*pip, "install", "--no-deps", package], log, **options)
    # The other dependencies take gigabytes, so they are borrowed. What is installed here comes first.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    found = finish(
        [python, "-c", "import pyspark, sparkugc; print(pyspark.__file__, sparkugc.__file__)"], log, **options
    )
    assert found.count(str(site)) == 2
    printed = finish([python.with_name("sparkugc"), "demo"], log, **options)
    assert printed.count("chess-post-") >= 4
    assert "pandas" not in printed


def refusal(folder, programs, submit=None, settings=(), **variables):
    """What the nightly job says. `submit` holds the options of spark-submit; without it, this is the bare command."""
    conf = forum(users=10, days=2, posts_a_day=2, events_a_day=10).write(folder)
    if "input.items.table" in str(settings):
        conf.write_text(re.sub(r"(\[input.items\]\n)path = .*", r"\1", conf.read_text()))
    if submit is None:
        job = [programs / "python", "-m", "sparkugc", "run"]
    else:
        job = [programs / "spark-submit", "--driver-java-options", QUICK_JVM, *submit, ROOT / "jobs/nightly.py"]
    job += [conf, *(part for setting in settings for part in ("--set", setting))]
    environment, log = starting_with(programs, PYTHONPATH=str(ROOT), **variables), folder / "log"
    with running(job, log, cwd=folder, env=environment) as process:
        assert process.wait() == 2, log.read_text()[-4000:]
    assert not re.search(r"Traceback|\tat ", log.read_text()), log.read_text()[-4000:]
    assert not (folder / "out").exists()
    told = [line for line in log.read_text().rpartition("sparkugc: ")[2].splitlines() if " INFO " not in line]
    assert len(told) <= 3
    return "\n".join(told)


@pytest.mark.parametrize("submit", [None, []], ids=["bare", "submitted"])
def test_spark_4_1_on_java_25_says_what_to_install(tmp_path, submit):
    java = f"{ENVIRONMENT['JAVA_HOME']}/bin/java" if ENVIRONMENT.get("JAVA_HOME") else shutil.which("java")
    if ' version "25' not in finish([java, "-version"], tmp_path / "version"):
        pytest.skip("this machine's Java is not 25")
    told = refusal(tmp_path, SPARK_4_1, submit)
    assert "is Java 25.\nInstall Java 21" in told
    assert 'pip install "pyspark==4.3.*"' in told


@pytest.mark.parametrize("java_home", ["", "nowhere"])
def test_without_java_it_says_what_to_install(tmp_path, java_home):
    assert "Install Java 25" in refusal(tmp_path, BIN, JAVA_HOME=java_home, PATH=str(tmp_path))


@pytest.mark.parametrize(
    ("submit", "settings"),
    [
        pytest.param(None, ["output.format=iceberg"], id="no jar"),
        pytest.param(None, ["output.format=iceberg", f"spark.jars={ICEBERG_JAR}"], id="jars"),
        pytest.param(None, [f"spark.jars.packages={PACKAGES['iceberg']['4.1']}"], id="jars.packages"),
        pytest.param(None, ["output.format=iceberg", EXTENSION], id="extension"),
        pytest.param(None, ["input.items.table=ice.site.items", CATALOG], id="catalog"),
        pytest.param([], ["output.format=iceberg"], id="submitted without a jar"),
        pytest.param(["--jars", ICEBERG_JAR, "--conf", EXTENSION], ["output.format=iceberg"], id="submitted jar"),
        pytest.param(["--driver-class-path", ICEBERG_JAR], ["output.format=iceberg"], id="submitted class path"),
        pytest.param(["--conf", EXTENSION], ["output.format=iceberg"], id="submitted extension"),
        pytest.param(["--conf", CATALOG], ["input.items.table=ice.site.items"], id="submitted catalog"),
    ],
)
def test_iceberg_on_spark_4_3_says_what_to_install(tmp_path, submit, settings):
    told = refusal(tmp_path, BIN, submit, settings)
    assert 'pip install "pyspark==4.1.*", with Java 21' in told
    assert PACKAGES["iceberg"]["4.1"] in told
