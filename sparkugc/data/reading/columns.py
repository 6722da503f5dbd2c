"""Finding the columns that settings name, and reading them as ids and times."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkugc.config.schema import MAX_ID_BYTES
from sparkugc.data.reading.faults import MALFORMED, refusing
from sparkugc.errors import InputError, suggestion

# Epoch numbers from 1973 to the year 5138 fall in a separate range for each unit.
SECONDS_BELOW, MILLISECONDS_BELOW, MICROSECONDS_BELOW = 10**11, 10**14, 10**17
TIME_TYPES = (T.TimestampType, T.TimestampNTZType, T.DateType)
DATE_TEXT = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d{4}|\d\d?/\d\d?/\d\d)([ T].*)?")
EPOCH_TEXT = re.compile(r"[1-4]\d{9}(\d{3}){0,3}(\.\d+)?|[6-9]\d{8}(\d{3}){0,3}(\.\d+)?|20\d{6}")
TIME_LIKE_NAME = re.compile(r"time|date|epoch|created|posted|(^|[_\s.])(ts|at|utc|when|dt|ds|day)$", re.I)
SAMPLE_ROWS = 20
# Marks the columns of a file whose encoding no setting names.
ASSUMED_UTF8, UNDECODED = "assumed_utf8", "\ufffd"
# Marks the columns of a CSV file, which cannot tell a word from a missing value.
UNTYPED = "untyped"
# Where a reader of files puts each row's file.
FILE = "_sparkugc_file"
# How exports write a missing value. No site has such an id, and only CSV needs the words.
MISSING_SYMBOLS = ("\\N", "\\\\N", "(null)", "(NULL)", "<null>", "<NULL>", "[null]", "[NULL]", "<NA>", "#N/A")
MISSING_WORDS = ("NULL", "null", "Null", "NA", "N/A", "n/a", "NaN", "nan", "None", "NaT", "nil", "undefined")
LOST_DIGITS = "holds floats such as {}, which may have lost digits. Export the ids as text or as integers."


def backticked(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def quoted(name: str) -> Column:
    return F.col(backticked(name))


def plain_name(name: str) -> str:
    return name.strip().lower()


def find_column(frame: DataFrame, name: str) -> Column | None:
    """A column by its name in any letter case, or else a field of a nested one by its dotted path."""

    def match(schema: T.DataType, wanted: str) -> T.StructField | None:
        fields = schema.fields if isinstance(schema, T.StructType) else []
        alike = [field for field in fields if plain_name(field.name) == plain_name(wanted)]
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
        known = (path for path, _, _ in _leaves(frame.schema))
        raise InputError(f"{setting}: the input has no column {name!r}. {suggestion(name, known)}")
    return column


def type_of(frame: DataFrame, column: Column) -> T.DataType:
    return frame.select(column).schema[0].dataType


def has_mark(frame: DataFrame, column: Column, mark: str) -> bool:
    return bool(frame.select(column).schema[0].metadata.get(mark))


def id_column(frame: DataFrame, name: str, setting: str, missing_words: Sequence[str] = ()) -> Column:
    """Text or whole numbers. An id that is blank or a mark for a missing value becomes null."""
    column = require_column(frame, name, setting)
    kind = type_of(frame, column)
    if isinstance(kind, T.StringType | T.VarcharType | T.CharType):
        missing = [*MISSING_SYMBOLS, *(missing_words if has_mark(frame, column, UNTYPED) else ())]
        where = f"{setting}: column {name!r}"
        return _text_id(column.cast("string"), where, has_mark(frame, column, ASSUMED_UTF8), missing)
    if isinstance(kind, T.IntegralType | T.NullType) or (isinstance(kind, T.DecimalType) and not kind.scale):
        return column
    if isinstance(kind, T.FractionalType):
        # pandas turns whole numbers into floats as soon as one of them is missing.
        exact_below = 2 ** (24 if isinstance(kind, T.FloatType) else 53)
        present = F.when(~F.isnan(column), column)
        is_spoilt = (F.abs(present) >= exact_below) | (present % 1 != 0)
        return refusing(present, is_spoilt, f"{setting}: column {name!r} {LOST_DIGITS}", column.cast("string")).cast(
            "long"
        )
    raise InputError(f"{setting}: column {name!r} is {kind.simpleString()}. Ids must be text or integers.")


def _text_id(text: Column, where: str, is_assumed_utf8: bool, missing: list[str]) -> Column:
    # As a spreadsheet saves a long number. The plain search spares nearly every row the pattern.
    checked = refusing(text, text.contains("+") & text.rlike(r"^\d([.,]\d+)?[eE]\+\d\d$"), f"{where} {LOST_DIGITS}")
    if is_assumed_utf8:
        # Letters that could not be decoded all look alike, which would merge their ids.
        remedy = 'Name the encoding, as in options = { encoding = "windows-1252" }.'
        checked = refusing(checked, text.contains(UNDECODED), f"{where} is not UTF-8: it holds {{}}. {remedy}", text)
    too_long = f"{where} holds an id that begins {{}} and passes the limit of {MAX_ID_BYTES:,} bytes. Hash such ids."
    return F.when(
        ~F.trim(text).isin("", *missing), refusing(checked, F.octet_length(text) > MAX_ID_BYTES, too_long, text)
    )


def as_type(column: str, kind: T.DataType) -> Column:
    """`column` is a fixed name. pandas writes 17.0 for 17 as soon as one id is missing."""
    text = (
        f"cast({column} AS string)"
        if kind == T.StringType()
        else rf"regexp_replace(cast({column} AS string), '[.]0+$', '')"
    )
    return F.expr(f"try_cast({text} AS {kind.simpleString()})").alias(column)


def is_missing(text: Column) -> Column:
    return F.trim(text).isin("", *MISSING_SYMBOLS, *MISSING_WORDS)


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
    # Spark alone would take 12:30 for a time of today.
    return F.when(text.rlike(r"^\d{4}-\d\d?-\d"), F.unix_micros(F.try_to_timestamp(text))).when(
        text.rlike(r"^\d{1,19}(\.\d+)?$"), _from_epoch(text.cast("decimal(28,6)"))
    )


def may_be_since(frame: DataFrame, column: Column, time_format: str | None, since: int) -> Column:
    """True of every time from `since` on, in a form by which Spark can skip files and row groups. Text has none."""
    kind, moment = type_of(frame, column), F.timestamp_micros(F.lit(since))
    if isinstance(kind, TIME_TYPES):
        # When the clocks go back, a time without a zone stands for two.
        return column.isNull() | (column >= (moment - F.expr("INTERVAL 2 HOURS")).cast(kind))
    if time_format or not isinstance(kind, T.NumericType):
        return F.lit(True)
    ends = SECONDS_BELOW, MILLISECONDS_BELOW, MICROSECONDS_BELOW, 2**63 - 1
    ranges = (column.between(since // 10**6 * 1000**unit, end) for unit, end in enumerate(ends))
    return reduce(or_, ranges, column.isNull())


def _refuse_doubtful_nanoseconds(frame: DataFrame, column: Column, setting: str) -> None:
    """In a table or a query, Parquet's nanosecond times are bare numbers, with no word of whether they had a zone."""
    zone = frame.sparkSession.conf.get("spark.sql.session.timeZone")
    first = frame.select(column.alias("time")).dropna().head() if zone not in ("UTC", "Etc/UTC") else None
    if first and abs(first.time) >= MICROSECONDS_BELOW:
        raise InputError(
            f"{setting}: times in nanoseconds, such as {first.time}, may be in UTC or in {zone}. "
            "Read their Parquet files by `path`, or convert them in a query."
        )


def _from_epoch(number: Column) -> Column:
    size = F.abs(number)
    # 20210314 is more likely a date than a second of August 1970, so it needs a time_format. So with its minutes.
    are_dates = (size.between(19000101 * scale, 21010000 * scale) for scale in (1, 10**4, 10**6))
    return (
        F.when(reduce(or_, are_dates) | ~(size < 9e18), None)
        .when(size < SECONDS_BELOW, F.floor(number.cast("decimal(28,6)") * 10**6))
        .when(size < MILLISECONDS_BELOW, number.cast("long") * 1000)
        .when(size < MICROSECONDS_BELOW, number.cast("long"))
        .otherwise(F.floor(number.cast("decimal(28,6)") / 1000))
        .cast("long")
    )


def _likely_time_column(frame: DataFrame, ids: list[str]) -> str | None:
    others = [leaf for leaf in _leaves(frame.schema) if plain_name(leaf[0]) not in map(plain_name, ids)]
    for name, _, kind in others:
        if isinstance(kind, TIME_TYPES):
            return name
    columns = {name: column for name, column, kind in others if isinstance(kind, T.StringType | T.NumericType)}
    sample = frame.select(*columns.values()).head(SAMPLE_ROWS) if columns else []
    for name, column in zip(columns, zip(*sample, strict=True), strict=False):
        values = [str(value).strip() for value in column if value is not None]
        forms = [DATE_TEXT, EPOCH_TEXT] if TIME_LIKE_NAME.search(name) else [DATE_TEXT]
        if any(2 * sum(bool(form.fullmatch(value)) for value in values) > len(values) for form in forms):
            return name
    return None


def _leaves(schema: T.StructType, parent: Column | None = None) -> Iterator[tuple[str, Column, T.DataType]]:
    """Each column, nested ones by their dotted paths."""
    for field in schema:
        column = quoted(field.name) if parent is None else parent.getField(field.name)
        if isinstance(field.dataType, T.StructType):
            yield from ((f"{field.name}.{path}", leaf, kind) for path, leaf, kind in _leaves(field.dataType, column))
        elif field.name not in (MALFORMED, FILE):
            yield field.name, column, field.dataType
