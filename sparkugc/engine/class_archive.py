"""Java's archive of the classes that a run loads. The embedded Spark starts in about half the time with it.

The JVM checks that the archive fits its own release and Spark's jars, and otherwise does without.
"""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from sparkugc.progress import log

ARCHIVE = Path(__file__).with_name("__pycache__") / "spark-classes.jsa"
# The JVM would report, on standard output, each optimisation that Spark's module options rule out.
QUIET = "-Xlog:cds*=off"


def java_options() -> str:
    return f'"-XX:SharedArchiveFile={ARCHIVE}" {QUIET}' if ARCHIVE.exists() else ""


def record_classes(command: Sequence[str]) -> None:
    """Of a command that starts the embedded Spark. Runs work without an archive, so a failure is only warned of."""
    unfinished = ARCHIVE.with_suffix(f".{os.getpid()}")
    options = f'{os.environ.get("SPARK_SUBMIT_OPTS", "")} "-XX:ArchiveClassesAtExit={unfinished}" {QUIET}'
    try:
        # A JVM that has loaded an archive of this kind cannot write another.
        ARCHIVE.unlink(missing_ok=True)
        ARCHIVE.parent.mkdir(exist_ok=True)
        # The JVM writes the archive after the command has ended, and holds these pipes until then.
        subprocess.run(
            command, env=os.environ | {"SPARK_SUBMIT_OPTS": options}, capture_output=True, text=True, check=True
        )
        unfinished.replace(ARCHIVE)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning(
            "Spark's classes were not archived, so it will start more slowly: %s", getattr(error, "stderr", error)
        )
    finally:
        unfinished.unlink(missing_ok=True)
