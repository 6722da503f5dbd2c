"""From input tables to a dataset: the cut at the run date, the checks, and the indices."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkugc.cluster.exchange import Cluster
from sparkugc.cluster.numbering import number_rows
from sparkugc.cluster.session import sql_settings
from sparkugc.config.schema import Settings
from sparkugc.dataset.checks import check_catalogue, check_creators, check_events
from sparkugc.dataset.dataset import Dataset
from sparkugc.dataset.splits import validation_sample
from sparkugc.errors import InputError
from sparkugc.lake.inputs import Inputs, reading_settings
from sparkugc.lake.sources import explained
from sparkugc.numeric.blocks import NO_CREATOR


def start_of(day: date, timezone: str) -> datetime:
    return datetime.combine(day, time(), ZoneInfo(timezone))


def events_of_day(cluster: Cluster, inputs: Inputs, settings: Settings, day: date) -> DataFrame:
    """user_id, item_id: the distinct pairs of one day."""
    on_day = ~_before(day, settings.timezone) & _before(day + timedelta(days=1), settings.timezone)
    with sql_settings(cluster.spark, reading_settings(settings)):
        return cluster.keep(inputs.events.where(on_day).select("user_id", "item_id").distinct())


def has_events_before(cluster: Cluster, inputs: Inputs, settings: Settings, day: date) -> bool:
    with sql_settings(cluster.spark, reading_settings(settings)):
        return not inputs.events.where(_before(day, settings.timezone)).isEmpty()


def build_dataset(cluster: Cluster, inputs: Inputs, settings: Settings, day: date) -> Dataset:
    before_cut = _before(day, settings.timezone)
    with sql_settings(cluster.spark, reading_settings(settings)):
        with explained("input.interactions"):
            grouped = cluster.keep(_group_events(inputs, before_cut))
        counts, dropped = check_events(grouped, start_of(day, settings.timezone))
        raw_pairs = grouped.where(F.col("fate") == "kept").select("user_id", "item_id", "events")
        with explained("input.items"):
            catalogue = cluster.keep(_catalogue(inputs, raw_pairs, before_cut))
    if inputs.items is not None:
        dropped |= check_catalogue(catalogue)

    known_items = catalogue.where("item_id IS NOT NULL AND (consumed OR created)")
    user_ids = raw_pairs.select("user_id").union(known_items.select("creator_id")).dropna().distinct()
    users, user_count = number_rows(cluster, user_ids, "user", "user_id")
    creators = cluster.lookup(users.select("user_id", "user").toDF("creator_id", "creator"), user_count)
    described = known_items.join(creators, "creator_id", "left").select(
        "item_id", F.coalesce("creator", F.lit(NO_CREATOR)).alias("creator"), "creator_id", "listed"
    )
    items, item_count = number_rows(cluster, described, "item", "item_id")
    indexed = cluster.keep(
        raw_pairs.join(cluster.lookup(users, user_count), "user_id", "inner")
        .join(cluster.lookup(items.select("item_id", "item", "creator"), item_count), "item_id", "inner")
        .select("user", "item", "creator", "events")
    )
    cluster.release(grouped, catalogue)

    counted = F.lit(settings.train.own_items) | (F.col("user") != F.col("creator"))
    pair_count, own_events = indexed.agg(F.count_if(counted), F.sum(F.when(~counted, F.col("events")))).collect()[0]
    if not pair_count:
        raise InputError(
            "input.interactions: every event is an author's on their own item, so there is nothing to learn from. "
            "Check input.items.creator, or set train.own_items = true."
        )
    if own_events:
        dropped["own_item"] = own_events
    counts |= {"users": user_count, "items": item_count, "pairs": pair_count}
    pairs = indexed.where(counted).withColumn("held_out", validation_sample(pair_count, settings.seed))
    dataset = Dataset(
        cluster,
        _with_preferences(users, inputs),
        items,
        pairs,
        user_count,
        item_count,
        pair_count,
        inputs.events_have_times,
        counts,
        dropped,
    )
    if inputs.items is not None:
        check_creators(dataset)
    return dataset


def _before(day: date, timezone: str) -> Column:
    return F.col("time") < int(start_of(day, timezone).timestamp()) * 10**6


def _with_preferences(users: DataFrame, inputs: Inputs) -> DataFrame:
    if inputs.preferences is None:
        return users.withColumn("smoothing", F.lit(None).cast("double"))
    preferences = inputs.preferences.withColumnRenamed("user_id", "as_text")
    return (
        users.withColumn("as_text", F.col("user_id").cast("string"))
        .join(preferences, "as_text", "left")
        .drop("as_text")
    )


def _group_events(inputs: Inputs, before_cut: Column) -> DataFrame:
    """One pass over the log gives the distinct pairs, and one row for each cause of leaving events out."""
    timed = F.lit(inputs.events_have_times)
    fate = (
        F.when(timed & ~before_cut, "later")
        .when(F.col("user_id").isNull(), "no_user_id")
        .when(F.col("item_id").isNull(), "no_item_id")
        .when(timed & F.col("time").isNull(), "no_time")
        .otherwise("kept")
    )
    kept = F.col("fate") == "kept"
    ids = [F.when(kept, F.col(name)).alias(name) for name in ("user_id", "item_id")]
    # A maximum of text would make Spark sort where it could hash, so an unreadable time joins the key.
    example = F.when(F.col("fate") == "no_time", F.col("bad_time")).alias("bad_time")
    return inputs.events.withColumn("fate", fate).groupBy("fate", *ids, example).agg(F.count("*").alias("events"))


def _catalogue(inputs: Inputs, pairs: DataFrame, before_cut: Column) -> DataFrame:
    """One row for each item that is listed or consumed."""
    consumed = pairs.select("item_id").distinct().withColumn("consumed", F.lit(True))
    if inputs.items is None:
        no_creator = F.lit(None).cast(pairs.schema["user_id"].dataType)
        return consumed.withColumns({"creator_id": no_creator, "listed": F.lit(True), "created": F.lit(False)})
    created = F.coalesce(before_cut, F.lit(False)) if inputs.items_have_times else F.lit(True)
    listed = inputs.items.groupBy("item_id").agg(
        F.min("creator_id").alias("creator_id"),
        F.max("creator_id").alias("other_creator_id"),
        F.max(created).alias("created"),
        F.max("bad_time").alias("bad_time"),
        F.count("*").alias("rows"),
    )
    return listed.join(consumed, "item_id", "full").withColumn("listed", F.col("rows").isNotNull())
