"""Which releases of Spark, Java, Delta and Iceberg fit together, and what to install where they do not."""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from glob import glob
from pathlib import Path
from typing import Any

import pyspark
from pyspark.sql import SparkSession

from sparkugc.errors import InputError

# The Java releases that each supported line of Spark runs on. A line that is newer than these is left to Spark.
JAVA = {"4.1": (17, 21), "4.2": (17, 21, 25), "4.3": (17, 21, 25)}
DEFAULT_SPARK, ICEBERG_SPARK = "4.3", "4.1"
PACKAGES = {
    "delta": {
        "4.1": "io.delta:delta-spark_4.1_2.13:4.4.1",
        "4.2": "io.delta:delta-spark_4.2_2.13:4.4.1",
        "4.3": "io.delta:delta-spark_4.3_2.13:4.5.0",
    },
    "iceberg": {"4.1": "org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:1.12.0"},
}
NO_CONNECT = (
    "sparkugc cannot run through Spark Connect, because its driver needs Spark's JVM for files and broadcasts.\n"
    "Use spark-submit or a classic session: unset SPARK_REMOTE and spark.remote, and set spark.api.mode = classic."
)
ICEBERG_JAR = re.compile(r"iceberg-spark-runtime-(\d+\.\d+)")


def spark_line(version: str | None = None) -> str:
    """Such as 4.3. By default, PySpark's."""
    return ".".join((version or pyspark.__version__).split(".")[:2])


def installing(line: str) -> str:
    return f'pip install "pyspark=={line}.*", with Java {JAVA[line][-1]} in JAVA_HOME'


def check_spark(spark: SparkSession) -> None:
    """A cluster brings its own Spark and Java, whatever pip has installed."""
    if ".connect." in type(spark).__module__:
        raise InputError(NO_CONNECT)
    line = spark_line(spark.version)
    _check_line(line)
    # On a wrong Java a session starts, and fails at the first file.
    jvm: Any = spark._jvm
    _check_java(line, int(jvm.System.getProperty("java.specification.version")), jvm.System.getProperty("java.home"))


def check_classic(properties: Mapping[str, str]) -> None:
    """Before a session starts, which under Spark Connect would wait for a server or ask for its client's libraries."""
    mode = properties.get("spark.api.mode") or ("connect" if os.environ.get("SPARK_CONNECT_MODE") == "1" else "classic")
    if "SPARK_REMOTE" in os.environ or "spark.remote" in properties or mode.lower() == "connect":
        raise InputError(NO_CONNECT)


def check_installed_java() -> None:
    """Before the JVM starts, since on a wrong Java it ends with a stack trace that does not name the cause."""
    line, home = spark_line(), os.environ.get("JAVA_HOME")
    _check_line(line)
    java = f"{home}/bin/java" if home else "java"
    try:
        told = subprocess.run([java, "-version"], capture_output=True, text=True, check=False)
    except OSError:
        raise InputError(f"Spark needs Java, and there is no program {java}.\n{_installing_java(line)}") from None
    if found := re.search(r' version "(?:1\.)?(\d+)', told.stderr):
        _check_java(line, int(found[1]), java)
    elif told.returncode:
        # macOS has a program of that name even without Java.
        reason = (told.stderr or told.stdout).strip().partition("\n")[0]
        raise InputError(f"Spark needs Java, and {java} does not start: {reason}\n{_installing_java(line)}")


def check_iceberg_jar(properties: Mapping[str, str]) -> None:
    """A jar for another line of Spark loads, and then fails in the middle of a run."""
    jars = " ".join(_jars(properties))
    for line in set(ICEBERG_JAR.findall(jars)) - {spark_line()}:
        raise InputError(f"Iceberg's jar is for Spark {line}, and this is Spark {spark_line()}.\n{remedy('iceberg')}")
    # Left to Spark, an extension without its jar would give a stack trace as the session starts.
    if "iceberg" not in jars and spark_line() not in PACKAGES["iceberg"]:
        for name, value in properties.items():
            if name.startswith("spark.sql.") and "org.apache.iceberg." in value:
                raise InputError(f"{name} needs a jar that Spark lacks.\n{remedy('iceberg')}")


def remedy(name: str, package: str | None = None) -> str:
    """How to get a connector's jar."""
    line, first = spark_line(), ""
    if not package and line not in PACKAGES[name]:
        line = max(PACKAGES[name])
        first = f"{name.title()} has no build for Spark {spark_line()}. Use Spark {line}: {installing(line)}.\n"
    package = package or PACKAGES[name][line]
    return f'{first}Give spark-submit --packages {package}, or else set jars.packages = "{package}" under [spark].'


def _check_line(line: str) -> None:
    if tuple(map(int, line.split("."))) < tuple(map(int, ICEBERG_SPARK.split("."))):
        raise InputError(
            f"This is Spark {line}, and sparkugc needs {ICEBERG_SPARK} or newer.\n"
            f"Use Spark {DEFAULT_SPARK}: {installing(DEFAULT_SPARK)}."
        )


def _check_java(line: str, release: int, place: str) -> None:
    if line in JAVA and release not in JAVA[line]:
        steps = _installing_java(line)
        if release in JAVA[DEFAULT_SPARK]:
            steps += f'\nOr, unless you need Iceberg: pip install "pyspark=={DEFAULT_SPARK}.*"'
        fitting = " or ".join(map(str, JAVA[line]))
        raise InputError(f"Spark {line} runs on Java {fitting}, and {place} is Java {release}.\n{steps}")


def _installing_java(line: str) -> str:
    return f"Install Java {JAVA.get(line, JAVA[DEFAULT_SPARK])[-1]}, and point JAVA_HOME at it."


def _jars(properties: Mapping[str, str]) -> Iterator[str]:
    """The coordinates and file names of what the driver will load."""
    places = [f"{os.environ.get('SPARK_HOME') or Path(pyspark.__file__).parent}/jars/*"]
    places += properties.get("spark.driver.extraClassPath", "").split(os.pathsep)
    places += properties.get("spark.jars", "").split(",")
    for place in places:
        yield from (file.rpartition("/")[2] for file in glob(place) or [place])
    yield properties.get("spark.jars.packages", "")
