"""sim(u): how far the users who share u's taste overlap with the audience of u's own work."""

from functools import partial
from math import ceil

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkugc.data.dataset import Dataset
from sparkugc.data.splits import hashed_sample
from sparkugc.engine.blocks import NO_CREATOR
from sparkugc.engine.exchange import gather, table_schema, tabulate
from sparkugc.features.audiences import count_overlaps, index_roles

PAIRS_PER_TASK = 20_000_000
SCHEMA = table_schema(user="int", co_consumers="long", audience="long", overlap="long")


def role_similarity(dataset: Dataset) -> DataFrame:
    """user, co_consumers, audience, overlap, h1, h2.

    The three counts add up over any split of the *other* users. So each task holds some users'
    items, and the shards of everyone else's consumption stream past it. No pair of users is formed.
    On a very large site only a hashed sample of them does, and the counts are scaled up.
    """
    parts, share = max(ceil(dataset.pair_count / PAIRS_PER_TASK), dataset.useful_tasks), dataset.similarity_share
    is_counted = hashed_sample(share, 0, "user", salt="similarity")
    consumed = dataset.pairs.select("user", "item", F.lit(False).alias("created"), is_counted.alias("counted"))
    created = dataset.items.where(F.col("creator") != NO_CREATOR).select("creator", "item", F.lit(True), F.lit(False))
    indexed = gather(consumed.union(created), F.col("user") % parts, parts, partial(index_roles, parts))
    counts = tabulate(partial(count_overlaps, dataset.user_count, parts), SCHEMA, parts, indexed)
    counts = counts.withColumns({"h1": _overlap_share("co_consumers"), "h2": _overlap_share("audience")})
    return counts.withColumns({name: F.round(F.col(name) / share).cast("long") for name in SCHEMA.names[1:]})


def _overlap_share(whole: str) -> Column:
    return F.col("overlap") / F.greatest(whole, F.lit(1))
