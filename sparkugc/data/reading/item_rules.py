"""The columns of the items table that rules go by: each item's audiences, and what the feeds ask of it."""

import re

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkugc.config.schema import MAX_AUDIENCES, Feed
from sparkugc.data.reading.columns import UNTYPED, has_mark, id_column, require_column, type_of
from sparkugc.data.reading.faults import explained, first_lines, refusing
from sparkugc.engine.blocks import NOBODY
from sparkugc.errors import InputError

SETTING = "input.items.audience"
# The only words that CSV may use for no audience. Any other may be one's name, as NA is of North America.
NO_AUDIENCE = ("\\N", "NULL", "null")


def key_of(text: Column, kind: str = "audience") -> Column:
    """A number above 0 that stands for a name. It has 60 bits of SHA-256, so nobody can invent a name that has
    another's key. Null is NOBODY."""
    digest = F.sha2(F.concat(F.lit(f"{kind} "), text), 256)
    return F.coalesce(F.conv(F.substring(digest, 1, 15), 16, 10).cast("long") + 1, F.lit(NOBODY))


def audience_keys() -> Column:
    return F.transform("audiences", lambda name: key_of(name)).alias("audiences")


def audience_column(frame: DataFrame, name: str) -> Column:
    """`audiences` is an array of text, which is empty for a public item."""
    column = require_column(frame, name, SETTING)
    kind = type_of(frame, column)
    if isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.AtomicType | T.NullType):
        names = F.transform(column, lambda each: _as_text(each, kind.elementType))
    elif isinstance(kind, T.StringType | T.VarcharType | T.CharType):
        text, is_untyped = column.cast("string"), has_mark(frame, column, UNTYPED)
        names = F.when(~text.isin("", *NO_AUDIENCE * is_untyped), _exported_list(text) if is_untyped else F.array(text))
    else:
        text = id_column(frame, name, SETTING).cast("string")
        names = F.when(text.isNotNull(), F.array(text))
    names = F.array_distinct(F.coalesce(names, F.array().cast("array<string>")))
    message = f"{SETTING}: an item has more than the limit of {MAX_AUDIENCES} audiences: {{}}."
    return refusing(names, F.size(names) > MAX_AUDIENCES, message, names.cast("string")).alias("audiences")


def _exported_list(text: Column) -> Column:
    """CSV has an array as ["a", "b"] or ['a', 'b'], or from Postgres as {a,b}. Other text is one name."""
    inner = F.regexp_extract(text, r"^\{(.*)\}$", 1)
    from_postgres = F.transform(F.split(inner, ","), lambda each: F.btrim(each, F.lit('"')))
    return (
        F.when(text == "{}", F.array())
        .when(inner != "", from_postgres)
        .otherwise(F.coalesce(F.when(text.rlike(r"^\[.*\]$"), F.from_json(text, "array<string>")), F.array(text)))
    )


def _as_text(value: Column, kind: T.DataType) -> Column:
    """pandas turns whole numbers into floats as soon as one of them is missing."""
    if isinstance(kind, T.FloatType | T.DoubleType):
        whole = F.when(value % 1 == 0, value.try_cast("long").cast("string"))
        return F.when(~F.isnan(value), F.coalesce(whole, value.cast("string")))
    return value.cast("string")


def feed_columns(frame: DataFrame, number: int, name: str, feed: Feed) -> list[Column]:
    """`matches_NUMBER` says whether the item meets `where`, and `group_NUMBER` has its group as text."""
    matches, group = F.lit(True), F.lit(None).cast("string")
    if feed.where:
        with explained(setting := f"feeds.{name}.where"):
            matches = F.expr(feed.where)
            if not isinstance(kind := type_of(frame, matches), T.BooleanType):
                raise InputError(f"{setting} gives {kind.simpleString()}, and should be true or false for each item.")
            _try_on_every_row(frame, matches, setting)
    if feed.group_by:
        column = require_column(frame, feed.group_by, setting := f"feeds.{name}.group_by")
        if not isinstance(kind := type_of(frame, column), T.AtomicType | T.NullType):
            raise InputError(f"{setting}: column {feed.group_by!r} is {kind.simpleString()}, and should be one value.")
        group = _as_text(column, kind)
        group = F.when(~group.isin(*NO_AUDIENCE), group) if has_mark(frame, column, UNTYPED) else group
    return [F.coalesce(matches, F.lit(False)).alias(f"matches_{number}"), group.alias(f"group_{number}")]


def _try_on_every_row(frame: DataFrame, condition: Column, setting: str) -> None:
    try:
        frame.where(condition).count()
    except (PySparkException, Py4JJavaError) as error:
        # This class of states is for a value that an expression cannot work with.
        if cause := re.search(r"\[[A-Z_.]+\].* SQLSTATE: 22", str(error)):
            raise InputError(f"{setting}: {first_lines(cause[0])}") from None
        raise


def names_in(feed: Feed) -> list[str]:
    """All that may be columns."""
    words = (quoted or plain for quoted, plain in re.findall(r"`([^`]+)`|(\w+)", feed.where or ""))
    return [*words, *filter(None, [feed.group_by])]
