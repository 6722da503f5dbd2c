"""One id in two spellings. It would make two users of one, and let a ban pass its target by."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType

from sparkugc.data.reading.columns import MISSING_WORDS
from sparkugc.data.reading.inputs import Inputs
from sparkugc.errors import InputError

WHOLE_NUMBER, AS_FLOAT = r"^-?\d+$", r"^(-?\d+)\.0+$"
# UUIDs and hashes, in which letter case means nothing.
HEXADECIMAL = r"^\{?[0-9a-fA-F-]{24,}\}?$"
# What tools put around an id: padding, quotes, braces, the usual prefixes, and the .0 of a float.
DECORATION = r"""^[\s\p{Z}\ufeff"'{]*(urn:uuid:|t\d_|/?u/|/?users?[:/]|[@#]|u(?=\d+$))?|((?<=\d)\.0+)?[\s\p{Z}"'}]*$"""
PUNCTUATED_NUMBER, LEADING_ZEROS = r"^([0-9a-f-]{32,}|\d{1,3}(,\d{3})+)$", r"(?<!\d)0+(?=\d)"
# As in post-17 or member_abc.
PREFIX = r"^(.*[_:/@#]|\p{L}+-?(?=\d+$))"
# Where this share of the ids holds a digit, a program made them, and none is a word.
GENERATED_SHARE = 0.9


class Comparison(NamedTuple):
    matched: int  # ids that are known as they are spelt
    misspelt: tuple[str, str] | None  # one that is known only in another spelling, and that spelling


def without_missing_users(inputs: Inputs, events: Mapping[str, int]) -> Inputs:
    """In CSV, NA or None is a missing user among ids such as 17 or u17, and a person among names.

    `events` counts those of such `words`, those of all `others`, and those of ids `with_digit`.
    """
    if not events["others"] or events["with_digit"] < GENERATED_SHARE * events["others"]:
        return inputs

    def without_words(frame: DataFrame, column: str) -> DataFrame:
        return frame.withColumn(column, F.when(~F.col(column).isin(*MISSING_WORDS), F.col(column)))

    items = inputs.items and without_words(inputs.items, "creator_id")
    return replace(inputs, events=without_words(inputs.events, "user_id"), items=items)


def count_doubtful(ids: pa.Array) -> int:
    """The ids that could be a second spelling. Nearly every site has none, and is spared `check_one_spelling`."""
    if not (pa.types.is_string(ids.type) or pa.types.is_large_string(ids.type)):
        return 0
    is_hexadecimal = pc.and_(pc.match_substring_regex(ids, HEXADECIMAL), pc.match_substring_regex(ids, "[A-F{}]"))
    return pc.or_(is_hexadecimal, pc.match_substring_regex(ids, f"^ | $|{AS_FLOAT}")).true_count


def check_one_spelling(ids: DataFrame, inputs: Inputs) -> None:
    """`ids` has the distinct `user_id` or `item_id` of the log and the items table."""
    (field,) = ids.schema
    if field.dataType != StringType():
        return
    text = F.col(field.name)
    is_float, is_whole = text.rlike(AS_FLOAT), text.rlike(WHOLE_NUMBER)
    counts = F.count(text), F.count_if(text != _plain(text)), F.count_if(is_float), F.count_if(is_whole)
    total, unusual, floats, wholes = ids.agg(*counts).collect()[0]
    if not unusual:
        return
    spellings = ids.groupBy(_plain(text)).agg(F.min(text).alias("one"), F.max(text).alias("other"))
    if 2 * (floats + wholes) <= total:
        # Among names, 2 and 2.0 are two people.
        spellings = spellings.where(~F.col("other").rlike(AS_FLOAT))
    twins = spellings.where("one != other").select("other", "one").orderBy("one").head()
    if not twins and floats and wholes and floats + wholes == total:
        twins = ids.agg(F.min(F.when(is_float, text)), F.min(F.when(is_whole, text))).collect()[0]
    if twins:
        one, other = (f"{spelling!r} in {_place(spelling, field.name, inputs)}" for spelling in twins)
        remedy = "Export the ids as integers, not as floats." if floats else "Export them all in one spelling."
        raise InputError(f"The input spells its {field.name} in two ways, such as {one}, and {other}. {remedy}")


def compare_spelling(named: DataFrame, known: DataFrame) -> Comparison:
    """Each frame is one column of distinct ids. An id that resembles no known one is merely unknown."""
    named, known = (
        frame.select(frame[0].cast("string").alias(name)).dropna()
        for frame, name in ((named, "named"), (known, "known"))
    )
    name, other = F.col("named"), F.col("known")
    total, matched = named.count(), known.join(named, name == other, "left_semi").count()
    if matched == total:
        return Comparison(matched, None)
    alike = (
        _alike(known, named)
        .groupBy("named")
        .agg(F.bool_or(name == other).alias("is_known"), F.min("known").alias("known"))
    )
    missed, pair = _count_and_first(alike.where("NOT is_known"))
    # A site whose own ids differ by no more than this, as Bob and bob, may well not have met one of them.
    if missed > matched or (missed and known.groupBy(_loose(other)).count().where("count > 1").isEmpty()):
        return Comparison(matched, pair)
    if matched:
        return Comparison(matched, None)
    # Any prefix will do where it explains most of a rule that matches nothing. One name may end in another by chance.
    prefixed = known.join(named, _bare(name) == other).union(known.join(named, name == _bare(other)))
    missed, pair = _count_and_first(prefixed)
    return Comparison(0, pair if pair and 2 * missed > total and (missed > 1 or pair[0].isdigit()) else None)


def _alike(known: DataFrame, named: DataFrame) -> DataFrame:
    """Only Unicode's collation knows that é may be one character or two. It is slow, so ASCII does without."""
    keys, pairs = [_loose(F.col(name)) for name in ("known", "named")], []
    for is_ascii in (True, False):
        ours, theirs = (
            frame.where((F.octet_length(frame[0]) == F.length(frame[0])) == is_ascii) for frame in (known, named)
        )
        one, other = keys if is_ascii else (F.collate(key, "UNICODE_CI") for key in keys)
        pairs.append(ours.join(theirs, one == other))
    return pairs[0].union(pairs[1])


def _count_and_first(pairs: DataFrame) -> tuple[int, tuple[str, str] | None]:
    count, first = pairs.agg(F.count_distinct("named"), F.min(F.struct("named", "known"))).collect()[0]
    return count, first and (first.named, first.known)


def _plain(text: Column) -> Column:
    """The same for spellings that surely mean one id."""
    text = F.regexp_replace(F.trim(text), AS_FLOAT, "$1")
    return F.when(text.rlike(HEXADECIMAL), F.lower(F.btrim(text, F.lit("{}")))).otherwise(text)


def _loose(text: Column) -> Column:
    """The same for spellings that may mean one id. Punctuation inside a name is part of it, unlike in a number."""
    text = F.regexp_replace(F.lower(text), DECORATION, "")
    text = F.when(text.rlike(PUNCTUATED_NUMBER), F.translate(text, "-,", "")).otherwise(text)
    return F.regexp_replace(text, LEADING_ZEROS, "")


def _bare(text: Column) -> Column:
    return F.regexp_replace(text, PREFIX, "")


def _place(spelling: str, column: str, inputs: Inputs) -> str:
    """The file that holds the id, or else its source."""
    in_items = "creator_id" if column == "user_id" else column
    for setting, frame, name in (("interactions", inputs.events, column), ("items", inputs.items, in_items)):
        if frame is not None and (row := frame.where(F.col(name) == spelling).select("file").head()):
            return row.file or f"input.{setting}"
    return "the input"


def example_of(frame: DataFrame, column: str) -> Any:
    return frame.agg(F.min(column)).collect()[0][0]
