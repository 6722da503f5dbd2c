"""Which of the log's own pairs the blend learns to predict, and what is left to predict them from."""

from dataclasses import replace
from math import inf

from pyspark.sql import functions as F

from sparkugc.data.dataset import Dataset
from sparkugc.data.splits import hashed_sample, validation_sample
from sparkugc.models.blend.examples import Lesson

# Each user of each lesson is one list.
LISTS_WANTED, LISTS_A_DAY = 15_000, 3000
# With fewer, a cold night does not try to learn.
FEWEST_LISTS = 50
BEFORE_ANY_LOG = 2**16
MOST_DAYS, MOST_WARM_DAYS = 90, 7
# The parts that learn from the rest must still be nearly as good as the night's own.
MOST_RECENT_SHARE, MOST_HELD_OUT_SHARE, MOST_HELD_OUT = 0.25, 0.12, 60_000
MOST_FIRST_SHARE = 0.6


def recent_days(dataset: Dataset, unseen_days: float | None = None) -> list[Lesson]:
    """The last days that have pairs, oldest first. With `unseen_days`, only from within those."""
    first = unseen_days or BEFORE_ANY_LOG
    day = (first - F.floor(first - F.col("age"))).alias("now")
    days = dataset.pairs.where(F.col("age") <= first).groupBy(day).agg(F.count("*"), F.count_distinct("user"))
    lessons: list[Lesson] = []
    labels = lists = 0
    for now, pairs, users in days.orderBy("now").head(MOST_WARM_DAYS if unseen_days else MOST_DAYS):
        labels += pairs
        # One lesson is better than none, even if it takes much of a short log.
        share = MOST_RECENT_SHARE if lessons else MOST_FIRST_SHARE
        if lists >= LISTS_WANTED or (not unseen_days and labels > share * dataset.pair_count):
            break
        lists += min(users, LISTS_A_DAY)
        lessons.insert(0, Lesson(float(now), LISTS_A_DAY / users))
    return lessons if unseen_days or lists >= FEWEST_LISTS else []


def held_out_part(dataset: Dataset, seed: int) -> tuple[Dataset, list[Lesson]]:
    """For a log without times: the same log, aged as if a random part of it had come on its last day."""
    share = min(MOST_HELD_OUT_SHARE, MOST_HELD_OUT / dataset.pair_count)
    is_label = hashed_sample(share, seed, "user", "item", salt="label")
    pairs = dataset.pairs.withColumn("age", F.when(is_label, 1.0).otherwise(inf))
    users = pairs.where(is_label).select("user").distinct().count()
    lessons = [Lesson(1, LISTS_WANTED / users)] if users >= FEWEST_LISTS else []
    return replace(dataset, pairs=pairs, items=dataset.items.withColumn("age", F.lit(inf))), lessons


def before(dataset: Dataset, lesson: Lesson, seed: int) -> Dataset:
    """The log as it was when the lesson began."""
    pairs = dataset.pairs.where(F.col("age") > lesson.now)
    count = pairs.count()
    pairs = pairs.withColumn("held_out", validation_sample(count, seed))
    return replace(dataset, pairs=pairs, pair_count=count, idle_days=int(lesson.now))
