"""The small sources whose columns have fixed names: the rules, the memberships and the preferences."""

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from sparkugc.data.reading.columns import as_type, id_column, is_missing, require_column
from sparkugc.data.reading.faults import MALFORMED, explained, refusing
from sparkugc.data.reading.item_rules import key_of
from sparkugc.errors import InputError


class Rule(NamedTuple):
    columns: list[str]
    # Whether it can forbid what a list holds, so that rollbacks and takedowns obey it too.
    is_ban: bool = True
    # The rule whose rows these are too, column by column. Nothing else then needs to know of this one.
    adds_to: str | None = None


# By their settings under [input].
RULES = {
    "blocked_items": Rule(["item_id"]),
    "blocked_creators": Rule(["user_id", "creator_id"]),
    "excluded_users": Rule(["user_id"]),
    "erased_users": Rule(["user_id"], adds_to="excluded_users"),
    "target_users": Rule(["user_id"], is_ban=False),
    "memberships": Rule(["user_id", "audience"]),
}
RULE_COLUMNS = {name: rule.columns for name, rule in RULES.items()}
BANS = ("items", *(name for name, rule in RULES.items() if rule.is_ban))


def sources_of(rule: str) -> list[str]:
    return [name for name, each in RULES.items() if rule in (name, each.adds_to)]


EXCLUSIONS = sources_of("excluded_users")


def read_rules(frames: Mapping[str, list[DataFrame]], user: DataType, item: DataType) -> dict[str, DataFrame]:
    """An id that does not fit the log's type becomes null, and `unfit_COLUMN` then has its text."""
    rules = {}
    for name in filter(frames.__contains__, RULE_COLUMNS):
        setting, columns, pieces = f"input.{name}", RULE_COLUMNS[name], []
        with explained(setting):
            for frame in frames[name]:
                ids = (id_column(frame, column, setting).cast("string").alias(column) for column in columns)
                # A membership that cannot be read grants nothing.
                is_droppable = name == "memberships" and MALFORMED in frame.columns
                rows = frame.where(F.col(MALFORMED).isNull()) if is_droppable else whole_rows(frame, setting)
                pieces.append(rows.select(*ids))
        typed = {column: as_type(column, item if column == "item_id" else user) for column in columns}
        typed |= {"audience": key_of(F.col("audience")).alias("audience")} if "audience" in typed else {}
        unfit = (F.when(typed[column].isNull(), F.col(column)).alias(f"unfit_{column}") for column in columns)
        rules[name] = reduce(DataFrame.union, pieces).dropna().select(*typed.values(), *unfit)
    return rules


def read_preferences(frames: list[DataFrame]) -> DataFrame:
    setting = "input.preferences"
    with explained(setting):
        pieces = (
            whole_rows(frame, setting).select(
                id_column(frame, "user_id", setting).cast("string").alias("user_id"),
                require_column(frame, "smoothing", setting).cast("string").alias("text"),
            )
            for frame in frames
        )
        chosen = reduce(DataFrame.union, pieces).where(F.col("user_id").isNotNull() & ~is_missing(F.col("text")))
        chosen = chosen.withColumn("smoothing", F.expr("try_cast(text AS double)"))
        by_user = chosen.groupBy("user_id").agg(
            F.min("smoothing").alias("smoothing"),
            F.max("smoothing").alias("highest"),
            F.max(F.expr("CASE WHEN smoothing BETWEEN 0 AND 1 THEN NULL ELSE text END")).alias("wrong"),
        )
        fault = by_user.where("wrong IS NOT NULL OR smoothing != highest").head()
    if fault:
        found = repr(fault.wrong) if fault.wrong else f"both {fault.smoothing} and {fault.highest}"
        raise InputError(
            f"{setting}: user {fault.user_id!r} has smoothing {found}. Give each user one number from 0 to 1."
        )
    return by_user.select("user_id", "smoothing")


def whole_rows(frame: DataFrame, setting: str) -> DataFrame:
    """For a table of which no row may be lost: a ban that is not read would be a leak."""
    if MALFORMED not in frame.columns:
        return frame
    row, message = F.col(MALFORMED), f"{setting}: the row {{}} does not fit the file's format. Mend it."
    return frame.where(refusing(F.lit(True), row.isNotNull(), message, row))
