"""Holding pairs out. Every choice is a hash of the pair, so none depends on row order or partitions."""

from pyspark.sql import Column
from pyspark.sql import functions as F

VALIDATION_SHARE = 0.05
MOST_VALIDATED = 20_000


def validation_sample(pair_count: int, seed: int) -> Column:
    """The pairs on which training stops early."""
    share = min(VALIDATION_SHARE, MOST_VALIDATED / pair_count)
    return F.pmod(F.xxhash64("user", "item", F.lit(seed)), F.lit(2**30)) < int(share * 2**30)
