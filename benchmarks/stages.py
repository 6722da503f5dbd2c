"""Single stages in a warm session, each up to its table in Parquet."""

import time
from statistics import median

import numpy as np
from pyspark.sql import Window
from pyspark.sql import functions as F

from benchmarks.implicit_process import call_implicit
from sparkugc import Community
from sparkugc.config.loading import load_settings
from sparkugc.engine.session import start_spark
from sparkugc.features.cache import Features
from sparkugc.models.registry import recommender_for
from sparkugc.models.tables import by_id


def joined_similarity(pairs, items):
    others = pairs.toDF("other", "item")
    co_consumers = pairs.join(others, "item").select("user", "other").distinct()
    audience = items.toDF("item", "user").join(others, "item").select("user", "other").distinct()
    both = co_consumers.withColumn("c", F.lit(1)).join(audience.withColumn("p", F.lit(1)), ["user", "other"], "full")
    return both.groupBy("user").agg(
        F.count("c").alias("co_consumers"),
        F.count("p").alias("audience"),
        F.count(F.col("c") + F.col("p")).alias("overlap"),
    )


def joined_cooccurrence(pairs, settings):
    panel = pairs.join(F.broadcast(pairs.groupBy("user").count().where(F.col("count") <= settings.max_history)), "user")
    panel = panel.select("user", "item")
    counts = (
        panel.join(panel.toDF("user", "given_item"), "user")
        .where("item != given_item")
        .groupBy("item", "given_item")
        .count()
    )
    counts = counts.join(F.broadcast(panel.groupBy("item").count().toDF("given_item", "consumers")), "given_item")
    place = F.row_number().over(Window.partitionBy("item").orderBy(F.desc("count"), F.desc("consumers"), "given_item"))
    best = counts.withColumn("place", place).where(F.col("place") <= settings.neighbours)
    return best.select("item", "given_item", "count", (F.col("count") / F.col("consumers")).alias("p_s"))


def main(site, options):
    settings = load_settings(site.conf("abcprec"), site.overrides)
    with Community(spark=start_spark(settings.spark), settings=settings) as community:
        dataset, target = community.dataset, site.output("stage")

        def seconds(make_table):
            started = time.perf_counter()
            make_table().write.parquet(str(target), mode="overwrite")
            return time.perf_counter() - started

        def compare(name, ours, peer, theirs):
            own = median([seconds(ours) for _ in range(4)][1:])
            print(f"{name}: {own:.1f} s; {peer}: {theirs:.1f} s; {theirs / own:.1f} times as fast", flush=True)

        def feature(name):
            return lambda: by_id(dataset, name, Features(dataset.log, settings).table(name, counting)).frame

        def plain(join):
            """After a first run on a tenth of the users."""
            pairs = dataset.pairs.select("user", "item")
            return [
                seconds(lambda part=part: dataset.with_ids(join(part)))
                for part in (pairs.where("user % 10 = 0"), pairs)
            ][1]

        items = community.table("item_vectors").toPandas().set_index("item_id").loc[site.indexed.item_ids]
        users = community.table("user_vectors").dropna().toPandas().set_index("user_id").consumer_vector
        queries = np.zeros((len(site.indexed.user_ids), settings.model.dimensions), np.float32)
        queries[site.indexed.user_ids.get_indexer(users.index)] = np.stack(users)
        keys = np.stack(items.vector, dtype=np.float32)
        theirs = call_implicit(site, "write_lists", queries, keys, site.output("implicit"))
        compare("top N", lambda: community.table("recommendations"), "implicit", theirs)

        if options.top_n_only:
            return
        counting = recommender_for("blend").counting(settings, dataset.log.items.count)
        made = dataset.items.select("item", "creator").where("creator >= 0")
        compare("sim(u)", feature("role_similarity"), "joins", plain(lambda pairs: joined_similarity(pairs, made)))
        theirs = plain(lambda pairs: joined_cooccurrence(pairs, counting))
        compare(f"co-occurrence, {counting.neighbours} neighbours", feature("cooccurrence"), "a self-join", theirs)
