"""Refusing an output in a place that would not last, or that the input overlaps."""

import re
from pathlib import Path, PurePosixPath

from pyspark.sql import SparkSession

from sparkugc.config.schema import Settings
from sparkugc.data.reading.faults import explained
from sparkugc.engine.jvm import hadoop_path
from sparkugc.engine.outages import is_disk_full, unavailable
from sparkugc.errors import InputError
from sparkugc.output.layout import ERASURE, GRADES, TABLES


def check_output_lasts(spark: SparkSession, path: str) -> None:
    """In cluster mode the driver's working folder is deleted with its container."""
    if (
        spark.conf.get("spark.submit.deployMode", None) == "cluster"
        and not re.match(r"/|\w+:", path)
        and hadoop_path(spark, path)[1].toUri().getScheme() == "file"
    ):
        raise InputError(
            f"output.path ({path}) is in the driver's working folder, which the cluster deletes after the run. "
            "Name a place that every node reaches."
        )


def check_output_apart(spark: SparkSession, settings: Settings, path: str) -> None:
    def resolved(path: str, setting: str) -> PurePosixPath:
        with explained(setting):
            uri = hadoop_path(spark, path)[1].toUri()
        place = Path(uri.getPath()).resolve() if uri.getScheme() == "file" else uri.getPath()
        return PurePosixPath(f"/{uri.getScheme()}:{uri.getAuthority()}{place}")

    output = resolved(path, "output.path")
    for name, source in settings.input:
        if source and source.path:
            given = resolved(source.path, f"input.{name}.path")
            # The input may be a pattern, which would take in the output's files on the next night.
            is_inside = any(place.match(str(given)) or place == given for place in (output, *output.parents))
            if is_inside or any(
                given.is_relative_to(output / own) for own in (*TABLES, "_staging", "_work", "_runs", ERASURE, GRADES)
            ):
                raise InputError(
                    f"output.path ({path}) overlaps input.{name}.path ({source.path}). "
                    "Give the output a folder of its own."
                )


def unwritable(folder: Path, error: OSError) -> Exception:
    if is_disk_full(error) or unavailable(error):
        return error
    return InputError(f"output.path: cannot write to {folder}: {error.strerror}.")
