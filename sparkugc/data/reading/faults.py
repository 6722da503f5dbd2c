"""Spark's complaints, and refusals made while rows are scanned, as short messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.errors import AnalysisException
from pyspark.sql import Column
from pyspark.sql import functions as F

from sparkugc.engine.outages import is_disk_full, unavailable
from sparkugc.errors import InputError, SparkugcError

# Where a reader of text files puts the start of a row that it could not take apart.
MALFORMED = "_malformed_row"
EXAMPLE_LENGTH = 80
REFUSAL = "Refused input: "
# Spark's conditions for a file that is not what its format says, or is damaged.
UNREADABLE = re.compile(
    r"\[(FAILED_READ_FILE|CANNOT_READ_FILE_FOOTER|MALFORMED_|PARQUET_TYPE_ILLEGAL|INVALID_PARAMETER_VALUE)"
    r"|\[(INVALID_DATETIME_PATTERN|INCONSISTENT_BEHAVIOR_CROSS_VERSION)|(Illegal|Unknown) pattern"
    r"|is not a Parquet file|No FileSystem for scheme|URISyntaxException|ClassNotFoundException: Class .*FileSystem"
    r"|Access(Denied|Control)Exception|UnknownStoreException|UnsupportedCharsetException|UnsupportedEncodingException"
    r"|Not in GZIP format|not a gzip file|Unexpected end of input stream|Conflicting (directory|partition)"
)


def example(text: Column) -> Column:
    return F.regexp_replace(F.substring(text, 1, EXAMPLE_LENGTH), r"[\r\n]+", r"\\n")


def refusing(value: Column, when: Column, message: str, shown: Column | None = None) -> Column:
    """The value, but the scan stops at the first row that meets the condition. The message's last `{}` shows it."""
    before, _, after = message.rpartition("{}")
    text = F.concat(F.lit(f"{REFUSAL}{before}'"), example(value if shown is None else shown), F.lit(f"'{after}"))
    return F.when(when, F.raise_error(text)).otherwise(value)


@contextmanager
def explained(setting: str) -> Iterator[None]:
    """Turn Spark's complaints about an input into a short message that names its setting."""
    try:
        yield
    except SparkugcError:
        raise
    except Exception as error:
        if refusal := re.search(f"{REFUSAL}(.*)", str(error)):
            raise InputError(re.sub(r" SQLSTATE: \w+$", "", refusal[1])) from None
        if is_disk_full(error):
            raise
        if outage := unavailable(error, setting):
            raise outage from None
        if isinstance(error, AnalysisException):
            raise InputError(f"{setting}: {first_lines(error)}") from None
        causes = [line.strip() for line in str(error).splitlines() if UNREADABLE.search(line)]
        if not causes:
            raise
        cause = re.sub(r"^.*(Exception|Error): | SQLSTATE: \w+", "", causes[-1])[:500]
        keys = "`time_format`" if "pattern" in cause.lower() else "`format`, `options` and credentials"
        raise InputError(f"{setting}: {cause}\nCheck the path, and its {keys}.") from None


def first_lines(error: Exception | str) -> str:
    """Spark's message without the query plan that follows it."""
    return re.sub(r"\s*SQLSTATE: \w+", "", str(error).strip().split("\n")[0]).rstrip(";")


def last_line(error: Exception) -> str:
    """The innermost cause that a failed task's report names."""
    causes = re.findall(r"^(?:Caused by: )?[\w.]*(?:Error|Exception)\b.*", str(error), re.M)
    return causes[-1][:500] if causes else first_lines(error)
