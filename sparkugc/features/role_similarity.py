"""sim(u): how far the users who share u's taste overlap with the audience of u's own work."""

from functools import partial
from math import ceil

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkugc.cluster.exchange import gather, pack, table_schema, tabulate
from sparkugc.dataset.dataset import Dataset
from sparkugc.features.counting.audiences import count_overlaps, index_consumers
from sparkugc.numeric.blocks import NO_CREATOR

PAIRS_PER_TASK = 20_000_000
# A shard's bitmap of users then stays in the first-level cache.
USERS_PER_SHARD = 2**17
SCHEMA = table_schema(user="int", co_consumers="long", audience="long", overlap="long")


def role_similarity(dataset: Dataset) -> DataFrame:
    """user, co_consumers, audience, overlap, h1, h2.

    The three counts add up over any split of the *other* users. So each task holds some users'
    items, and the shards of everyone else's consumption stream past it. No pair of users is formed.
    """
    by_size = ceil(dataset.pair_count / PAIRS_PER_TASK)
    parts = max(by_size, dataset.useful_tasks)
    shards = max(parts, ceil(dataset.user_count / USERS_PER_SHARD))
    consumed = dataset.pairs.select("user", "item")
    created = dataset.items.where(F.col("creator") != NO_CREATOR).select(F.col("creator").alias("user"), "item")
    roles = consumed.withColumn("created", F.lit(False)).union(created.withColumn("created", F.lit(True)))
    counts = tabulate(
        partial(count_overlaps, dataset.user_count, parts),
        SCHEMA,
        parts,
        pack(roles, F.col("user") % parts, parts, "roles"),
        streamed=[gather(consumed, F.col("user") % shards, shards, partial(index_consumers, shards))],
    )
    return counts.withColumns({"h1": _overlap_share("co_consumers"), "h2": _overlap_share("audience")})


def _overlap_share(whole: str) -> Column:
    return F.col("overlap") / F.greatest(whole, F.lit(1))
