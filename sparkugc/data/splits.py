"""Holding pairs out. Every choice is a hash of the pair, so none depends on row order or partitions."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.data.dataset import Dataset
from sparkugc.data.log import MOST_VALIDATED, validation_share


def hashed_sample(share: float, seed: int, *keys: str | Column, salt: str | None = None) -> Column:
    return hash_fraction(seed, *keys, salt=salt) < share if share < 1 else F.lit(True)


def sampled(settings: Settings, user_id: str, *if_null: str) -> Column:
    """Whether the user is in the sample. By the id's text, so that its type does not matter.

    Rows without a user go by the other columns, so that the sample has its share of them.
    """
    share = settings.input.interactions.sample_users
    key = F.coalesce(F.col(user_id).cast("string"), F.concat_ws(" ", *if_null))
    return hashed_sample(share, settings.seed, key, salt="sample")


def hash_fraction(seed: int, *keys: str | Column, salt: str | None = None) -> Column:
    """A number from 0 to 1 that depends on nothing else."""
    return F.pmod(F.xxhash64(*keys, F.lit(seed), F.lit(salt).cast("string")), F.lit(2**30)) / 2**30


def mark_test_pairs(pairs: DataFrame, share: float, repeats: Sequence[int], salt: str) -> DataFrame:
    """Add `is_test`: whether any of these repeats tests on the pair.

    A repeat takes the `share` of each user's pairs, and at least one from a user who has
    three. All repeats draw from the same half of a user's pairs, which is itself drawn at random.
    So each is a fair draw, and however many there are, half the log is never tested and can be tuned on.
    """
    sized = pairs.withColumn("length", F.count("*").over(Window.partitionBy("user")))
    wanted, pool = _test_sizes(share)
    pooled = sized.withColumn("in_pool", _place(salt) <= pool)
    chosen = (_place(f"{salt} {repeat}", F.desc("in_pool")) <= wanted for repeat in repeats)
    return pooled.select(*pairs.columns, (F.col("in_pool") & reduce(or_, chosen)).alias("is_test"))


def expected_overlap(pairs: DataFrame, share: float) -> float:
    wanted, pool = _test_sizes(share)
    tested = pairs.groupBy("user").agg(F.count("*").alias("length")).where(wanted > 0)
    return round(tested.agg(F.avg(wanted / pool)).collect()[0][0] or 0, 6)


def _test_sizes(share: float) -> tuple[Column, Column]:
    """From a history's `length`: how many pairs a repeat tests, and how many it draws them from."""
    length = F.col("length")
    return F.greatest(F.round(length * share), (length >= 3).cast("int")), F.floor(length / 2)


def training_part(dataset: Dataset, marked: DataFrame, seed: int, one_per_user: bool) -> Dataset:
    """The dataset without its test pairs, and with its own pairs for early stopping."""
    pairs = marked.where(~F.col("is_test")).drop("is_test")
    if one_per_user:
        validated = hashed_sample(min(1, MOST_VALIDATED / dataset.log.users.count), seed, "user")
        held_out = validated & (_place(f"validation {seed}") == 1)
    else:
        held_out = hashed_sample(validation_share(pairs.count()), seed, "user", "item")
    # The test pairs come from all times, so freshness says nothing about them.
    return dataset.with_pairs(dataset.frames.keep(pairs.withColumn("held_out", held_out)))


def _place(salt: str, *first: Column) -> Column:
    """A pair's place, from 1, in a shuffle of its user's pairs."""
    order = Window.partitionBy("user").orderBy(*first, F.xxhash64(F.lit(salt), "user", "item"), "item")
    return F.row_number().over(order)
