"""What a Spark, a Java and an Iceberg that do not fit are told. tests/system/test_installs.py has the real ones."""

import pyspark
import pytest
from commands import command
from logs import forum

from sparkugc.config.loading import load_settings
from sparkugc.engine import versions
from sparkugc.engine.connectors import session_defaults
from sparkugc.engine.session import sql_settings
from sparkugc.errors import InputError

JAR = "iceberg-spark-runtime-4.1_2.13-1.12.0.jar"
PACKAGE = "org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:1.12.0"
EXTENSION = {"spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"}
CATALOG = {"spark.sql.catalog.ice": "org.apache.iceberg.spark.SparkCatalog"}


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Stands in for a release of PySpark, and for a Java that prints this."""

    def stand_in(spark, java='openjdk version "25.0.3"', status=0):
        monkeypatch.setattr(pyspark, "__version__", spark)
        monkeypatch.setenv("SPARK_HOME", str(tmp_path))
        monkeypatch.setenv("JAVA_HOME", str(tmp_path))
        if java:
            (tmp_path / "bin").mkdir()
            (tmp_path / "bin/java").write_text(f"#!/bin/sh\necho '{java}' >&2\nexit {status}\n")
            (tmp_path / "bin/java").chmod(0o755)

    return stand_in


def refusal(check, *arguments):
    try:
        check(*arguments)
    except InputError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("spark", "java", "told"),
    [
        ("4.3.0", "25.0.3", None),
        ("4.3.0", "17", None),
        ("4.1.4", "21.0.9", None),
        ("4.10.0", "29", None),
        (
            "4.1.4",
            "25.0.3",
            'Install Java 21, and point JAVA_HOME at it.\nOr, unless you need Iceberg: pip install "py',
        ),
        ("4.3.0", "1.8.0_402", "is Java 8.\nInstall Java 25"),
        ("4.3.0", "26-ea", "is Java 26.\nInstall Java 25"),
        ("4.0.1", "17.0.2", 'pip install "pyspark==4.3.*", with Java 25'),
        ("3.5.7", "17.0.2", "This is Spark 3.5, and sparkugc needs 4.1 or newer"),
    ],
)
def test_spark_and_java_must_fit(install, spark, java, told):
    install(spark, f'Picked up JAVA_TOOL_OPTIONS: -Xss4m\nopenjdk version "{java}" 2026-04-21')
    found = refusal(versions.check_installed_java)
    assert told in found if told else found is None


@pytest.mark.parametrize(("java", "told"), [(None, "no program"), ("Unable to locate a Java Runtime.", "Unable to")])
def test_without_java_it_says_which_to_install(install, java, told):
    install("4.3.0", java, status=1)
    cause, step = refusal(versions.check_installed_java).splitlines()
    assert told in cause
    assert step == "Install Java 25, and point JAVA_HOME at it."


def test_the_java_of_a_running_session_is_checked(spark, monkeypatch):
    assert refusal(versions.check_spark, spark) is None
    monkeypatch.setitem(versions.JAVA, versions.spark_line(), (11,))
    assert "Install Java 11" in refusal(versions.check_spark, spark)


@pytest.mark.parametrize(
    "properties",
    [
        {"spark.jars": f"other.jar,s3a://bucket/{JAR}"},
        {"spark.jars": "FOLDER/*.jar"},
        {"spark.jars.packages": PACKAGE},
        {"spark.driver.extraClassPath": "other.jar:FOLDER/*"},
        EXTENSION,
        CATALOG,
    ],
)
def test_iceberg_needs_spark_4_1(install, tmp_path, properties):
    (tmp_path / JAR).touch()
    properties = {name: value.replace("FOLDER", str(tmp_path)) for name, value in properties.items()}
    install("4.3.0")
    _, spark, jar = refusal(versions.check_iceberg_jar, properties).splitlines()
    assert spark.endswith('Use Spark 4.1: pip install "pyspark==4.1.*", with Java 21 in JAVA_HOME.')
    assert PACKAGE in jar
    install("4.1.4", java=None)
    assert refusal(versions.check_iceberg_jar, properties) is None


def test_a_jar_among_sparks_own_counts_and_a_later_build_of_iceberg_passes(install, tmp_path):
    install("4.3.0")
    assert refusal(versions.check_iceberg_jar, {"spark.jars.excludes": PACKAGE}) is None
    (jar := tmp_path / "jars" / JAR).parent.mkdir()
    jar.touch()
    assert "is for Spark 4.1, and this is Spark 4.3" in refusal(versions.check_iceberg_jar, {})
    jar.rename(jar.with_name(JAR.replace("4.1", "4.3")))
    assert refusal(versions.check_iceberg_jar, EXTENSION | CATALOG) is None


@pytest.mark.parametrize("name", ["run", "check"])
@pytest.mark.parametrize(
    ("properties", "settings"),
    [({}, {"output__format": "iceberg"}), ({}, {"input__items__format": "iceberg"}), (CATALOG, {})],
)
def test_iceberg_without_its_jar_writes_nothing(spark, tmp_path, capsys, name, properties, settings):
    conf = forum(users=10, days=2, posts_a_day=2, events_a_day=10).write(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with sql_settings(spark, properties):
        assert command(name, conf, **settings) == 2
    told = capsys.readouterr().err
    assert f"--packages {PACKAGE}" in told
    assert ("pyspark==4.1.*" in told) == (versions.spark_line() != "4.1")
    assert sorted(tmp_path.rglob("*")) == before


def test_s3_is_read_without_the_cache_of_hadoop_3_5(tmp_path):
    settings = load_settings(forum(users=10, days=2, posts_a_day=2, events_a_day=10).write(tmp_path))
    assert session_defaults(settings)["spark.hadoop.fs.s3a.input.stream.type"] == "classic"
