"""Finding the columns that settings name, and reading them as ids and times."""

import re

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkugc.errors import InputError, suggestion

# Epoch numbers from 1973 to the year 5138 fall in a separate range for each unit.
SECONDS_BELOW, MILLISECONDS_BELOW, MICROSECONDS_BELOW = 10**11, 10**14, 10**17
TIME_TYPES = (T.TimestampType, T.TimestampNTZType, T.DateType)
DATE_TEXT = re.compile(r"\d{4}-\d\d?-\d\d?([ T].*)?|\d\d?[/.]\d\d?[/.]\d{4}( .*)?|\d{4}/\d\d?/\d\d?( .*)?")
EPOCH_TEXT = re.compile(r"[1-4]\d{9}(\d{3}){0,3}(\.\d+)?|[6-9]\d{8}(\d{3}){0,3}(\.\d+)?")
TIME_LIKE_NAME = re.compile(r"time|date|epoch|created|posted|(^|[_\s])(ts|at|utc|when)$", re.I)
SAMPLE_ROWS = 20


def quoted(name: str) -> Column:
    return F.col("`" + name.replace("`", "``") + "`")


def find_column(frame: DataFrame, name: str) -> Column | None:
    """A column by its name in any letter case, or else a field of a nested one by its dotted path."""

    def match(schema: T.DataType, wanted: str) -> T.StructField | None:
        fields = schema.fields if isinstance(schema, T.StructType) else []
        alike = [field for field in fields if field.name.strip().lower() == wanted.strip().lower()]
        return next((field for field in alike if field.name == wanted), alike[0] if alike else None)

    if field := match(frame.schema, name):
        return quoted(field.name)
    column, schema = None, T.DataType()
    for part in name.split("."):
        if not (field := match(frame.schema if column is None else schema, part)):
            return None
        column = quoted(field.name) if column is None else column.getField(field.name)
        schema = field.dataType
    return column


def require_column(frame: DataFrame, name: str, setting: str) -> Column:
    column = find_column(frame, name)
    if column is None:
        raise InputError(f"{setting}: the input has no column {name!r}. {suggestion(name, frame.columns)}")
    return column


def type_of(frame: DataFrame, column: Column) -> T.DataType:
    return frame.select(column).schema[0].dataType


def id_column(frame: DataFrame, name: str, setting: str) -> Column:
    """Text or whole numbers. A blank id becomes null."""
    column = require_column(frame, name, setting)
    kind = type_of(frame, column)
    if isinstance(kind, T.StringType | T.VarcharType | T.CharType):
        return F.when(F.trim(column) != "", column.cast("string"))
    if isinstance(kind, T.IntegralType | T.NullType) or (isinstance(kind, T.DecimalType) and not kind.scale):
        return column
    if isinstance(kind, T.FloatType | T.DoubleType):
        # pandas turns whole numbers into floats as soon as one of them is missing.
        exact_below = 2 ** (24 if isinstance(kind, T.FloatType) else 53)
        present = F.when(~F.isnan(column), column)
        spoilt = frame.select(column).where((F.abs(present) >= exact_below) | (present % 1 != 0)).head()
        if spoilt:
            raise InputError(
                f"{setting}: column {name!r} holds floats such as {spoilt[0]!r}, which may have lost digits. "
                "Export the ids as text or as integers."
            )
        return present.cast("long")
    raise InputError(f"{setting}: column {name!r} is {kind.simpleString()}. Ids must be text or integers.")


def time_source(
    frame: DataFrame, named: str | bool | None, default: str, setting: str, ids: list[str]
) -> Column | None:
    """The column that holds the times, or None for a table without them."""
    if named is False:
        return None
    if isinstance(named, str):
        return require_column(frame, named, setting)
    column = find_column(frame, default)
    if column is None and (candidate := _likely_time_column(frame, ids)):
        raise InputError(
            f"{setting} is not set and there is no column {default!r}, but column {candidate!r} holds times. "
            f'Set {setting} = "{candidate}", or {setting} = false to use the input whole.'
        )
    return column


def epoch_micros(frame: DataFrame, column: Column, time_format: str | None, setting: str) -> Column:
    """Microseconds since 1970; null where unreadable. Times without a zone take the session's."""
    kind = type_of(frame, column)
    if isinstance(kind, TIME_TYPES):
        return F.unix_micros(column.cast("timestamp"))
    if not isinstance(kind, T.StringType | T.NumericType | T.NullType):
        raise InputError(f"{setting}: the column is {kind.simpleString()}, which is no date or time.")
    text = F.trim(column.cast("string"))
    if time_format:
        return F.unix_micros(F.try_to_timestamp(text, F.lit(time_format)))
    if isinstance(kind, T.NumericType):
        _refuse_doubtful_nanoseconds(frame, column, setting)
        return _from_epoch(column)
    return (
        F.when(text.rlike(r"^\d{1,19}(\.\d+)?$"), _from_epoch(text.cast("decimal(28,6)")))
        .otherwise(F.unix_micros(F.try_to_timestamp(text)))
    )  # fmt: skip


def _refuse_doubtful_nanoseconds(frame: DataFrame, column: Column, setting: str) -> None:
    """Spark reads Parquet's nanosecond times as bare numbers, and so loses whether they had a zone."""
    zone = frame.sparkSession.conf.get("spark.sql.session.timeZone")
    first = frame.select(column.alias("time")).dropna().head() if zone not in ("UTC", "Etc/UTC") else None
    if first and abs(first.time) >= MICROSECONDS_BELOW:
        raise InputError(
            f"{setting}: times in nanoseconds, such as {first.time}, may be in UTC or in {zone}. Save them in "
            'microseconds (in pandas: coerce_timestamps="us"), or convert them in a query.'
        )


def _from_epoch(number: Column) -> Column:
    size = F.abs(number)
    # 20210314 is more likely a date than a second of August 1970, so it needs a time_format.
    return (
        F.when(size.between(19000101, 21001231) | ~(size < 9e18), None)
        .when(size < SECONDS_BELOW, F.floor(number.cast("decimal(28,6)") * 10**6))
        .when(size < MILLISECONDS_BELOW, number.cast("long") * 1000)
        .when(size < MICROSECONDS_BELOW, number.cast("long"))
        .otherwise(F.floor(number.cast("decimal(28,6)") / 1000))
        .cast("long")
    )


def _likely_time_column(frame: DataFrame, ids: list[str]) -> str | None:
    id_names = {name.strip().lower() for name in ids}
    others = [field for field in frame.schema if field.name.strip().lower() not in id_names]
    for field in others:
        if isinstance(field.dataType, TIME_TYPES):
            return field.name
    names = [field.name for field in others if isinstance(field.dataType, T.StringType | T.NumericType)]
    sample = frame.select(*map(quoted, names)).head(SAMPLE_ROWS) if names else []
    for name, column in zip(names, zip(*sample, strict=True), strict=False):
        values = [str(value).strip() for value in column if value is not None]
        forms = [DATE_TEXT, EPOCH_TEXT] if TIME_LIKE_NAME.search(name) else [DATE_TEXT]
        if any(2 * sum(bool(form.fullmatch(value)) for value in values) > len(values) for form in forms):
            return name
    return None
