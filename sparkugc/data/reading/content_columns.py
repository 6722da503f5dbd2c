"""The items' category, tags, text and embedding under fixed names and types."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkugc.config.schema import Items
from sparkugc.data.reading.columns import MISSING_SYMBOLS, MISSING_WORDS, UNTYPED, has_mark, require_column, type_of
from sparkugc.data.reading.faults import refusing
from sparkugc.errors import InputError

# Neither the tokens nor a text model would read further.
MOST_CHARACTERS = 4000
# What CSV exports put around a list: ["a", "b"] and ['a', 'b'], or {a,b} from Postgres.
BRACKETS, QUOTES = r"^\s*[\[{](.*)[\]}]\s*$", r"""^\s*["']?(.*?)["']?\s*$"""


def content_columns(names: Items, frame: DataFrame) -> list[Column]:
    """Those that are set: `category` and `tags` as arrays of text, `text`, and `embedding` as an array of floats."""
    found = {}
    if names.category:
        found["category"] = F.array(_text(frame, names.category, "category"))
    if names.tags:
        found["tags"] = _tags(frame, names.tags)
    if names.text:
        pieces = (F.substring(_text(frame, name, "text"), 1, MOST_CHARACTERS) for name in names.text)
        whole = F.substring(F.concat_ws("\n", *pieces), 1, MOST_CHARACTERS)
        found["text"] = F.when(whole.rlike(r"\S"), whole)
    if names.embedding:
        found["embedding"] = _embedding(frame, names.embedding)
    return [column.alias(name) for name, column in found.items()]


def _text(frame: DataFrame, name: str, key: str) -> Column:
    column = require_column(frame, name, f"input.items.{key}")
    if not isinstance(kind := type_of(frame, column), T.AtomicType | T.NullType):
        raise _wrong_type(key, name, kind, "one value for each item")
    return _present(frame, column)


def _present(frame: DataFrame, column: Column) -> Column:
    missing = [*MISSING_SYMBOLS, *(MISSING_WORDS if has_mark(frame, column, UNTYPED) else ())]
    return F.when(~_as_text(column).isin(*missing), _as_text(column))


def _as_text(column: Column) -> Column:
    return F.make_valid_utf8(column.cast("string"))


def _tags(frame: DataFrame, name: str) -> Column:
    column = require_column(frame, name, "input.items.tags")
    kind = type_of(frame, column)
    if isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.AtomicType | T.NullType):
        return F.transform(column, _as_text)
    if not isinstance(kind, T.AtomicType | T.NullType):
        raise _wrong_type("tags", name, kind, "an array of values, or text with commas")
    tags = F.split(F.regexp_replace(F.substring(_present(frame, column), 1, MOST_CHARACTERS), BRACKETS, "$1"), ",")
    return F.transform(tags, lambda tag: F.regexp_replace(tag, QUOTES, "$1"))


def _embedding(frame: DataFrame, name: str) -> Column:
    column = require_column(frame, name, "input.items.embedding")
    kind = type_of(frame, column)
    if isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.NumericType | T.NullType):
        return column.cast("array<float>")
    if not isinstance(kind, T.StringType | T.NullType):
        raise _wrong_type("embedding", name, kind, "an array of floats")
    text = F.trim(F.regexp_replace(_present(frame, column), r"[\[\]{}\s]+", " "))
    numbers = F.transform(F.split(F.when(text != "", text), r" ?, ?| "), lambda number: number.try_cast("float"))
    message = f"input.items.embedding: column {name!r} holds {{}}, which is no list of numbers."
    return refusing(numbers, F.exists(numbers, F.isnull), message, column.cast("string"))


def _wrong_type(key: str, name: str, kind: T.DataType, wanted: str) -> InputError:
    return InputError(f"input.items.{key}: column {name!r} is {kind.simpleString()}, and should be {wanted}.")
