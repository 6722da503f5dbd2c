"""Failures that are no fault of the settings or the input, so that the same command may work later."""

import errno
import os
import re
import shutil
import tempfile
from pathlib import Path

from sparkugc.config.schema import Settings
from sparkugc.errors import UnavailableError

UNREACHABLE = re.compile(
    r"\b(Connect|ConnectTimeout|Socket|SocketTimeout|UnknownHost|NoRouteToHost|NoHttpResponse|ConnectionClosed"
    r"|TTransport|Standby|SafeMode|BlockMissing|ApiCallTimeout|AWSApiCallTimeout|AWSServiceThrottled|AWSStatus500"
    r"|AWSNoResponse|ServiceUnavailable|ServiceFailure|Throttling|SQLTransient\w*|SQLNonTransientConnection"
    r"|RemoteFileChanged)Exception\b"
    r"|Unable to instantiate \S*MetaStoreClient|Could not connect to meta store|Failed to connect to Hive Metastore"
    r"|Unable to execute HTTP request|Status Code: (5\d\d|429)|Connection (refused|reset|timed out)"
    r"|Input/output error|Stale file handle|Transport endpoint is not connected"
    # The input was being replaced while it was read.
    r"|FAILED_READ_FILE\.FILE_NOT_EXIST"
)
FULL = re.compile(
    f"{os.strerror(errno.ENOSPC)}|{os.strerror(errno.EDQUOT)}"
    r"|QuotaExceededException|No space available in any of the local directories"
)


def unavailable(error: BaseException, setting: str | None = None) -> UnavailableError | None:
    if not (causes := [line for line in _causes(error) if UNREACHABLE.search(line)]):
        return None
    cause = causes[-1].removeprefix("Caused by: ")[:500]
    subject = f"{setting}: the store or the catalog" if setting else "A store or a catalog"
    return UnavailableError(f"{subject} did not answer.\n{cause}\nThe last good run stays in place. Try again later.")


def is_disk_full(error: BaseException) -> bool:
    return any(map(FULL.search, _causes(error)))


def disk_full(error: BaseException, settings: Settings) -> UnavailableError:
    """Java does not say which disk it was, so this names each that a run writes to."""
    scratch = os.environ.get("SPARK_LOCAL_DIRS") or settings.spark.get("spark.local.dir") or tempfile.gettempdir()
    output = re.sub("^file:(//)?", "", settings.output.path or f"the location of {settings.output.database}")
    places = {"the output": output, "Spark's scratch space (spark.local.dir)": scratch.partition(",")[0]}
    is_local = bool(settings.output.path) and "://" not in output
    lines = [
        f"  {name}, {place}{_room(Path(place).absolute()) if is_local or place != output else ''}"
        for name, place in places.items()
    ]
    cause = [line for line in _causes(error) if FULL.search(line)][-1].removeprefix("Caused by: ")[-200:]
    return UnavailableError(
        "\n".join([f"A disk is full ({cause}). The run writes to:", *lines, "The last good run stays in place."])
    )


def _room(path: Path) -> str:
    disk = next(folder for folder in (path, *path.parents) if folder.is_mount())
    usage = shutil.disk_usage(disk)
    return f": the disk at {disk} now has {usage.free >> 20:,} MB free, of {usage.total >> 20:,}"


def _causes(error: BaseException) -> list[str]:
    """The messages of the error and of its causes in the JVM, without the frames between them."""
    text = f"{error}\n{getattr(error, '_stackTrace', None) or ''}"
    return [line.strip() for line in text.splitlines() if not line.lstrip().startswith("at ")]
