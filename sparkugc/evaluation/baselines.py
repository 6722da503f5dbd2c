"""The site's own lists as contenders in `evaluate`. They are graded as they are given."""

from dataclasses import dataclass
from datetime import date
from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import Source
from sparkugc.data.reading.columns import MISSING_WORDS, find_column, id_column, require_column
from sparkugc.data.reading.faults import explained, refusing
from sparkugc.data.reading.inputs import reading_settings
from sparkugc.data.reading.rule_sources import whole_rows
from sparkugc.data.reading.sources import files_of, open_source
from sparkugc.engine.session import sql_settings
from sparkugc.errors import InputError
from sparkugc.evaluation.grades import with_served_ranks
from sparkugc.evaluation.protocols import Protocol, Split


@dataclass(frozen=True)
class Baseline:
    name: str
    lists: DataFrame  # run_date, rank, item_id, and a user_id that is null in the list for everyone else
    dates: list[tuple[date, bool]]  # each with whether it is of a list for everyone
    dimensions = None

    @property
    def label(self) -> str:
        return self.name

    def ranks(self, split: Split, day: date) -> DataFrame:
        """Rows as `score_users` gives them. Lists alone have no AUC, so it only marks the test pairs."""
        dataset, (personal, shared) = split.dataset, self._served_on(day)
        users = dataset.with_ids(split.truth.select("user").distinct())
        others = users.join(personal, "user_id", "left_anti").crossJoin(F.broadcast(shared))
        listed = dataset.with_indices(personal.join(users, "user_id", "left_semi").unionByName(others))
        ranks = listed.join(split.truth.withColumn("auc", F.lit(0.0)), ["user", "item"], "outer")
        return dataset.frames.keep(ranks.fillna({"rank": 0, "auc": float("nan")}).select("user", "item", "rank", "auc"))

    def event_ranks(self, events: DataFrame, day: date) -> DataFrame:
        return with_served_ranks(events, *self._served_on(day))

    def _served_on(self, day: date) -> tuple[DataFrame, DataFrame]:
        """The newest personal lists, and the newest one for everyone else."""

        def newest(is_shared: bool) -> DataFrame:
            found = max((each for each, kind in self.dates if each <= day and kind == is_shared), default=day)
            lists = self.lists.where((F.col("run_date") == found) & (F.col("user_id").isNull() == is_shared))
            return lists.drop("run_date")

        return newest(False), newest(True).drop("user_id")


def read_baselines(protocol: Protocol) -> list[Baseline]:
    chosen = protocol.settings.evaluate
    if chosen.baselines and protocol.metric == "auc":
        raise InputError('evaluate.baselines are lists, which have no AUC. Set evaluate.metric, such as "ndcg@10".')
    with sql_settings(protocol.dataset.frames.spark, reading_settings(protocol.settings)):
        return [_read(protocol, name, source) for name, source in chosen.baselines.items()]


def _read(protocol: Protocol, name: str, source: Source) -> Baseline:
    dataset, chosen, setting = protocol.dataset, protocol.settings.evaluate, f"evaluate.baselines.{name}"
    spark, first, last = dataset.frames.spark, protocol.list_date(chosen.repeats - 1), protocol.list_date(0)
    files = files_of(spark, source, setting)
    pieces = open_source(spark, source, files, setting, ["item_id"], ["run_date", "rank", "user_id"])
    with explained(setting):
        rows = reduce(DataFrame.union, (_columns(frame, setting) for frame in pieces))
        rows = dataset.frames.keep(rows.where((F.col("run_date") <= last) & (F.col("rank") <= max(chosen.cutoffs))))
    dates = sorted((row[0], row[1]) for row in rows.select("run_date", F.isnull("user_id")).distinct().collect())
    if not dates or dates[0][0] > first:
        advice = " Lower evaluate.repeats, or choose a later --date." if dates else ""
        raise InputError(f"{setting} has no list of {first} or before, which the test needs.{advice}")
    if twice := rows.groupBy("run_date", "user_id", "rank").count().where("count > 1").head():
        raise InputError(
            f"{setting}: a list of {twice.run_date} has several items at rank {twice.rank}. "
            "Give each user one list for a date, and personal lists a user_id."
        )
    # An id that does not fit the log's type is nobody's, and must not turn into the list for everyone.
    rows = dataset.typed(rows.withColumn("is_shared", F.col("user_id").isNull())).where(
        "is_shared OR user_id IS NOT NULL"
    )
    lists = dataset.frames.keep(rows.groupBy("run_date", "user_id", "item_id").agg(F.min("rank").alias("rank")))
    if dataset.with_indices(lists.select("item_id")).isEmpty():
        raise InputError(f"{setting} names no item that the log has. Spell the ids alike.")
    return Baseline(name, lists, dates)


def _columns(frame: DataFrame, setting: str) -> DataFrame:
    day, rank = (require_column(frame, name, setting).cast("string") for name in ("run_date", "rank"))
    # Spark would take a spreadsheet's number of days for a year.
    parsed_day, number = F.when(day.contains("-"), day.try_cast("date")), rank.try_cast("double")
    is_rank = F.coalesce(number.between(1, 2**31 - 1) & (number % 1 == 0), F.lit(False))
    user = F.lit(None) if find_column(frame, "user_id") is None else id_column(frame, "user_id", setting)
    return whole_rows(frame, setting).select(
        refusing(
            parsed_day,
            parsed_day.isNull(),
            f"{setting}: the run_date {{}} is not YYYY-MM-DD.",
            F.coalesce(day, F.lit("")),
        ).alias("run_date"),
        refusing(
            number, ~is_rank, f"{setting}: the rank {{}} is no whole number from 1 up.", F.coalesce(rank, F.lit(""))
        )
        .cast("int")
        .alias("rank"),
        user.cast("string").alias("user_id"),
        id_column(frame, "item_id", setting, MISSING_WORDS).cast("string").alias("item_id"),
    )
