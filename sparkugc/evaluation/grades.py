"""Where each first interaction stood in the list that was being served when it happened."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial, reduce
from math import inf
from typing import Self

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.loading import local_date
from sparkugc.config.schema import Settings
from sparkugc.data.dataset import Dataset
from sparkugc.data.log import MICROS_A_DAY, IndexedLog, Partition
from sparkugc.data.pairs import pairs_by_id, send_named_pairs
from sparkugc.engine.blocks import Array, Arrays, Block, select_rows
from sparkugc.engine.ids import take
from sparkugc.engine.schemas import schema_of
from sparkugc.output.manifest import Entry
from sparkugc.output.periods import Period, spans
from sparkugc.output.storage import Storage
from sparkugc.retrieval.control import CONTROL
from sparkugc.times import micros, start_of

CUTOFF = 10
# A row is either an interaction, or a creator who was shown in one `list`.
GRADE_COLUMNS = (
    "run_id string, served_date string, user_id user, item_id item, rank int, fallback_rank int, "
    "list string, creator_id user"
)


@dataclass(frozen=True)
class Window:
    """A stretch of time before a log's cut, by day and by the lists in service. Times are microseconds since 1970."""

    days: Mapping[str, tuple[int, int]]  # each date's start and end within it
    periods: Mapping[Period, tuple[int, int]]
    oldest: float  # train.window_days, which the log gives as the age of any older pair

    @classmethod
    def of(cls, first: int, last: int, periods: Sequence[Period], settings: Settings) -> Self:
        zone, days = settings.timezone, {}
        day = local_date(datetime.fromtimestamp(first // 10**6, UTC), zone)
        while (start := micros(start_of(day, zone))) < last:
            following = day + timedelta(days=1)
            days[day.isoformat()], day = (max(start, first), min(micros(start_of(following, zone)), last)), following
        served = {period: (start, end) for period, start, end in spans(periods, first, last)}
        return cls(days, served, settings.train.window_days or inf)

    @property
    def start(self) -> int:
        return next(iter(self.days.values()))[0]

    def first_interactions(self, partition: Partition) -> Arrays:
        """The partition's pairs that began in it, except those of authors with their own items."""
        pairs = partition.ragged("pairs")
        rows = {"user": pairs.rows, "item": pairs.columns["item"], "age": pairs.columns["age"]}
        is_own = pairs.columns["creator"] == rows["user"] + partition.first("user")
        is_inside = (rows["age"] <= age_at(partition.log, self.start)) & (rows["age"] < np.float32(self.oldest))
        rows = select_rows(rows, is_inside & ~is_own)
        rows["day"] = span_of(partition.log, list(self.days.values()), rows["age"])
        return select_rows(rows, rows["day"] >= 0)


def age_at(log: IndexedLog, time: int) -> np.float32:
    """Rounded like a pair's, so that an event at the very start of a period falls inside it."""
    assert log.cut is not None
    return np.float32((log.cut - time) / MICROS_A_DAY)


def span_of(log: IndexedLog, bounds: Sequence[tuple[int, int]], ages: Array) -> Array:
    """Which of these stretches of time each age lies in, or -1. They are in order."""
    edges = np.searchsorted([-age_at(log, time) for span in bounds for time in span], -ages, side="right")
    return np.where(edges % 2, edges // 2, -1)


def first_interactions(dataset: Dataset, window: Window) -> DataFrame:
    """user_id, item_id, time, served_date, and the `run_id` of the lists that were in service, if any were."""
    sent = dataset.log.run(partial(_send, window), dataset.log.only("users", "pairs"))
    columns = "user_id user, item_id item, time long, served_date string, run_id string"
    return dataset.frames.keep(
        dataset.tabulate(partial(_named, window), columns, sent, dataset.log.only("item_ids")).frame
    )


def with_served_ranks(events: DataFrame, lists: DataFrame, fallback: DataFrame, *by: str) -> DataFrame:
    """Adds each event's `rank` in its user's list, or for a user without one in the fallback, and its `fallback_rank`.

    All three tables have the columns `by`, which tell several runs apart.
    """
    user, item = [*by, "user_id"], [*by, "item_id"]
    owners = lists.select(*user).distinct().withColumn("has_list", F.lit(True))
    ranked = (
        events.join(lists.select(*user, "item_id", "rank"), [*user, "item_id"], "left")
        .join(owners, user, "left")
        .join(F.broadcast(fallback.select(*item, F.col("rank").alias("fallback_rank"))), item, "left")
    )
    return ranked.withColumn("rank", F.when(F.col("has_list"), F.col("rank")).otherwise(F.col("fallback_rank")))


def grade(dataset: Dataset, storage: Storage, events: DataFrame, periods: Sequence[Period]) -> DataFrame:
    """GRADE_COLUMNS for these of the events' periods, whose lists are still stored."""

    def heads(table: str, columns: str) -> DataFrame:
        schema = schema_of(f"run_id string, rank int, item_id item, creator_id user{columns}", **dataset.named_types)
        folders = (Entry(period.run_id, period.run_date, "").folder(table) for period in periods)
        tables = (storage.read_table(folder, schema=schema) for folder in folders)
        return reduce(DataFrame.union, tables).where(F.col("rank") <= CUTOFF)

    events = events.where(F.col("run_id").isin([period.run_id for period in periods]))
    visits = dataset.per_user(events.select("run_id", "served_date", "user_id").distinct())
    lists = heads("recommendations", ", user_id user, source string").join(visits, ["run_id", "user_id"])
    lists, fallback = dataset.frames.keep(lists), heads("fallback", "")
    group = F.when(F.col("source") == CONTROL, CONTROL).otherwise("recommendations")
    days = F.broadcast(events.select("run_id", "served_date").distinct())
    shown = (lists.withColumn("list", group), fallback.join(days, "run_id").withColumn("list", F.lit("fallback")))
    creators = reduce(DataFrame.union, (each.select("run_id", "served_date", "list", "creator_id") for each in shown))
    # A user who came on two days has their list twice.
    grades = with_served_ranks(events, lists.drop("served_date").distinct(), fallback, "run_id")
    grades = grades.unionByName(creators.dropna().distinct(), allowMissingColumns=True)
    return grades.select(*schema_of(GRADE_COLUMNS, **dataset.named_types).names)


def _send(window: Window, partition: Partition) -> Iterator[Block]:
    return send_named_pairs(partition, window.first_interactions(partition))


def _named(window: Window, partition: Partition) -> Iterator[Arrays]:
    days, runs = pa.array(list(window.days)), pa.array([period.run_id for period in window.periods], pa.string())
    for pairs in pairs_by_id(partition):
        period = span_of(partition.log, list(window.periods.values()), pairs["age"])
        yield pairs | {"served_date": days.take(pairs["day"]), "run_id": take(runs, period)}
