"""From input tables to a dataset: the cut at the run date, the checks, and the indices."""

from dataclasses import replace
from datetime import date, datetime, time, timedelta
from math import ceil, inf
from zoneinfo import ZoneInfo

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkugc.cluster.exchange import Cluster
from sparkugc.cluster.numbering import number_rows
from sparkugc.cluster.session import sql_settings
from sparkugc.config.schema import Settings
from sparkugc.dataset.checks import (
    check_catalogue,
    check_creators,
    check_events,
    check_times_are_there,
    nothing_to_learn,
)
from sparkugc.dataset.dataset import MICROS_A_DAY, Dataset
from sparkugc.dataset.rules import keep_rules
from sparkugc.dataset.splits import validation_sample
from sparkugc.lake.inputs import Inputs, reading_settings
from sparkugc.lake.sources import explained
from sparkugc.numeric.blocks import NO_CREATOR


def start_of(day: date, timezone: str) -> datetime:
    return datetime.combine(day, time(), ZoneInfo(timezone))


def events_of_day(cluster: Cluster, inputs: Inputs, settings: Settings, day: date) -> DataFrame:
    """user_id, item_id: the distinct pairs of one day."""
    on_day = ~_before(day, settings.timezone) & _before(day + timedelta(days=1), settings.timezone)
    with sql_settings(cluster.spark, reading_settings(settings)):
        return cluster.keep(inputs.events.where(on_day & (F.col("weight") > 0)).select("user_id", "item_id").distinct())


def has_events_before(cluster: Cluster, inputs: Inputs, settings: Settings, day: date) -> bool:
    with sql_settings(cluster.spark, reading_settings(settings)):
        return not inputs.events.where(_before(day, settings.timezone)).isEmpty()


def held_inputs(cluster: Cluster, inputs: Inputs, settings: Settings, last: date) -> Inputs:
    """Parsed once, for all dates up to the last. They keep their lineage, so a lost executor loses nothing."""
    with sql_settings(cluster.spark, reading_settings(settings)), explained("input"):
        events = cluster.cache(inputs.events.where(F.col("time").isNull() | _before(last, settings.timezone)))
        return replace(inputs, events=events, items=inputs.items and cluster.cache(inputs.items))


def build_dataset(cluster: Cluster, inputs: Inputs, settings: Settings, day: date) -> Dataset:
    check_times_are_there(inputs, settings)
    cut = _micros(day, settings.timezone)
    with sql_settings(cluster.spark, reading_settings(settings)):
        rules = keep_rules(cluster, inputs.rules)
        with explained("input.interactions"):
            grouped = cluster.keep(_group_events(inputs, cut, settings.train.window_days))
        counts, dropped = check_events(grouped, start_of(day, settings.timezone), settings)
        raw_pairs = rules.without("excluded_users", grouped.where(F.col("fate") == "kept"))
        with explained("input.items"):
            catalogue = cluster.keep(_catalogue(inputs, raw_pairs, cut))
    if inputs.items is not None:
        dropped |= check_catalogue(catalogue)

    known_items = catalogue.where("item_id IS NOT NULL AND (consumed OR created)")
    known_items = rules.without("excluded_users", known_items, "creator_id")
    user_ids = raw_pairs.select("user_id").union(known_items.select("creator_id")).dropna().distinct()
    users, user_count = number_rows(cluster, user_ids, "user", "user_id")
    creators = cluster.lookup(users.select("user_id", "user").toDF("creator_id", "creator"), user_count)
    described = known_items.join(creators, "creator_id", "left").select(
        "item_id", F.coalesce("creator", F.lit(NO_CREATOR)).alias("creator"), "creator_id", "age", "listed"
    )
    items, item_count = number_rows(cluster, rules.marked(described, settings.recommend), "item", "item_id")
    indexed = cluster.keep(
        raw_pairs.join(cluster.lookup(users, user_count), "user_id", "inner")
        .join(cluster.lookup(items.select("item_id", "item", "creator"), item_count), "item_id", "inner")
        .select("user", "item", "creator", "events", "weight", "age", "rows", "latest")
    )
    cluster.release(grouped, catalogue)

    is_own = F.lit(not settings.train.own_items) & (F.col("user") == F.col("creator"))
    counted = ~is_own & (F.col("events") > 0)
    found = indexed.agg(
        F.count_if(counted).alias("pairs"),
        F.count_if(F.col("events") == 0).alias("hidden"),
        F.avg(F.when(counted, F.col("weight").cast("decimal(18,9)"))).alias("weight"),
        F.min("latest").alias("latest"),
        (counts["events"] - F.sum("rows")).alias("excluded_user"),
        F.sum(F.col("rows") - F.col("events")).alias("old_or_weightless"),
        F.sum(F.when(is_own, F.col("events"))).alias("own_item"),
    ).collect()[0]
    dropped |= {cause: found[cause] for cause in ("excluded_user", "old_or_weightless", "own_item") if found[cause]}
    if not found.pairs:
        raise nothing_to_learn(dropped)
    timed = inputs.events_have_times
    users = _with_preferences(users, inputs)
    readers, reader_limit = rules.readers(users, user_count, indexed, items, settings.recommend)
    pairs = indexed.where(counted).drop("rows", "latest")
    dataset = Dataset(
        cluster,
        users,
        items,
        pairs.withColumn("held_out", validation_sample(found.pairs, settings.seed)),
        readers,
        user_count,
        item_count,
        found.pairs,
        reader_limit,
        mean_weight=float(found.weight),
        cut=cut if timed else None,
        idle_days=ceil(min(found.latest, items.agg(F.min("age")).collect()[0][0])) - 1 if timed else 0,
        last_event_age=found.latest,
        items_are_undated=inputs.items is not None and not inputs.items_have_times,
        hidden=indexed.where("events = 0").select("user", "item") if found.hidden else None,
        blocked_creators=rules.blocked_creators(readers, creators),
        counts=counts | rules.sizes | {"users": user_count, "items": item_count, "pairs": found.pairs},
        dropped=dropped,
    )
    if inputs.items is not None:
        check_creators(dataset)
    return dataset


def _micros(day: date, timezone: str) -> int:
    return int(start_of(day, timezone).timestamp()) * 10**6


def _before(day: date, timezone: str) -> Column:
    return F.col("time") < _micros(day, timezone)


def _age(cut: int) -> Column:
    return F.coalesce((cut - F.col("time")) / MICROS_A_DAY, F.lit(inf))


def _with_preferences(users: DataFrame, inputs: Inputs) -> DataFrame:
    if inputs.preferences is None:
        return users.withColumn("smoothing", F.lit(None).cast("double"))
    preferences = inputs.preferences.withColumnRenamed("user_id", "as_text")
    return (
        users.withColumn("as_text", F.col("user_id").cast("string"))
        .join(preferences, "as_text", "left")
        .drop("as_text")
    )


def _group_events(inputs: Inputs, cut: int, window_days: float | None) -> DataFrame:
    """One pass over the log gives the distinct pairs, and one row for each cause of leaving events out.

    Of a pair's `rows`, `events` are those that teach the model.
    """
    timed = F.lit(inputs.events_have_times)
    fate = (
        F.when(timed & (F.col("time") >= cut), "later")
        .when(F.col("user_id").isNull(), "no_user_id")
        .when(F.col("item_id").isNull(), "no_item_id")
        .when(timed & F.col("time").isNull(), "no_time")
        .when(F.col("weight").isNull(), "unknown_kind")
        .otherwise("kept")
    )
    kept = F.col("fate") == "kept"
    ids = [F.when(kept, F.col(name)).alias(name) for name in ("user_id", "item_id")]
    # A maximum of text would make Spark sort where it could hash, so an offending value joins the key.
    example = F.when(F.col("fate") == "no_time", F.col("bad_time")).when(F.col("fate") == "unknown_kind", F.col("kind"))
    age = _age(cut)
    teaches = (F.col("weight") > 0) & (age <= (window_days or inf))
    return (
        inputs.events.withColumn("fate", fate)
        .groupBy("fate", *ids, example.alias("example"))
        .agg(
            F.count("*").alias("rows"),
            F.count_if(teaches).alias("events"),
            F.max(F.when(teaches, F.col("weight"))).cast("float").alias("weight"),
            # A pair that began before the window is as old as the window, so that it never looks new.
            F.least(F.max(F.when(F.col("weight") > 0, age)), F.lit(float(window_days or inf))).alias("age"),
            F.max(age).alias("earliest"),
            F.min(age).alias("latest"),
        )
    )


def _catalogue(inputs: Inputs, pairs: DataFrame, cut: int) -> DataFrame:
    """One row for each item that is listed or consumed."""
    consumed = pairs.groupBy("item_id").agg(F.max("earliest").alias("age"), F.lit(True).alias("consumed"))
    if inputs.items is None:
        no_creator = F.lit(None).cast(pairs.schema["user_id"].dataType)
        return consumed.withColumns({"creator_id": no_creator, "listed": F.lit(True), "created": F.lit(False)})
    before_cut = F.col("time") < cut
    listed = inputs.items.groupBy("item_id").agg(
        F.min("creator_id").alias("creator_id"),
        F.max("creator_id").alias("other_creator_id"),
        F.max(F.coalesce(before_cut, F.lit(False)) if inputs.items_have_times else F.lit(True)).alias("created"),
        F.max(F.when(before_cut, _age(cut))).alias("since_creation"),
        F.max("bad_time").alias("bad_time"),
        F.count("*").alias("rows"),
    )
    age = F.greatest("since_creation", "age") if inputs.events_have_times else F.col("since_creation")
    return listed.join(consumed, "item_id", "full").withColumns(
        {"listed": F.col("rows").isNotNull(), "age": F.coalesce(age, F.lit(inf))}
    )
