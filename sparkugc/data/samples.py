"""Samples of a Spark table's rows, by a hash of some columns."""

from pyspark.sql import Column
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings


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
