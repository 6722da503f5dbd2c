"""From input tables to a dataset: the cut at the run date, the checks, and the indices."""

from dataclasses import replace
from datetime import date, datetime, time, timedelta
from math import ceil, inf
from zoneinfo import ZoneInfo

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.data.accounts import summarise_accounts, unusual_accounts
from sparkugc.data.checks import (
    EXAMPLES,
    check_catalogue,
    check_creators,
    check_events,
    check_times_are_there,
    nothing_to_learn,
)
from sparkugc.data.dataset import Dataset
from sparkugc.data.log import MICROS_A_DAY
from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.inputs import Inputs, reading_settings
from sparkugc.data.rules import Rules, check_named_ids, keep_rules
from sparkugc.data.spelling import check_one_spelling, without_missing_users
from sparkugc.data.splits import sampled, validation_sample
from sparkugc.data.time_units import check_span, is_in_wrong_unit
from sparkugc.engine.blocks import NO_CREATOR
from sparkugc.engine.exchange import Cluster
from sparkugc.engine.numbering import number_rows
from sparkugc.engine.session import sql_settings

# Longer ids count as several rows in a broadcast, so that its size stays bounded.
ID_BYTES_OF_A_ROW = 80


def start_of(day: date, timezone: str) -> datetime:
    return datetime.combine(day, time(), ZoneInfo(timezone))


def events_of_day(cluster: Cluster, inputs: Inputs, settings: Settings, day: date) -> DataFrame:
    """user_id, item_id: the distinct pairs of one day."""
    on_day = ~_before(day, settings.timezone) & _before(day + timedelta(days=1), settings.timezone)
    with sql_settings(cluster.spark, reading_settings(settings)):
        return cluster.keep(
            inputs.events.where(on_day & (F.col("weight") > 0) & F.col("bad_row").isNull())
            .select("user_id", "item_id")
            .distinct()
        )


def has_events_before(cluster: Cluster, inputs: Inputs, settings: Settings, day: date) -> bool:
    with sql_settings(cluster.spark, reading_settings(settings)):
        return not inputs.events.where(_before(day, settings.timezone)).isEmpty()


def held_inputs(cluster: Cluster, inputs: Inputs, settings: Settings, last: date) -> Inputs:
    """Parsed once, for all dates up to the last. They keep their lineage, so a lost executor loses nothing."""
    with sql_settings(cluster.spark, reading_settings(settings)), explained("input"):
        when = F.col("time")
        events = cluster.cache(
            inputs.events.where(when.isNull() | _before(last, settings.timezone) | is_in_wrong_unit(when))
        )
        return replace(inputs, events=events, items=inputs.items and cluster.cache(inputs.items))


def build_dataset(cluster: Cluster, inputs: Inputs, settings: Settings, day: date) -> Dataset:
    check_times_are_there(inputs, settings)
    cut = _micros(day, settings.timezone)
    with sql_settings(cluster.spark, reading_settings(settings)):
        rules, preferences = keep_rules(cluster, inputs.rules), inputs.preferences and cluster.keep(inputs.preferences)
        with explained("input.interactions"):
            scanned = cluster.keep(
                _group_events(
                    inputs, cut, settings.train.window_days, sampled(settings, "user_id", "item_id", "time", "bad_row")
                )
            )
        grouped, inputs = without_missing_users(scanned, inputs)
        counts, dropped, id_bytes = check_events(grouped, start_of(day, settings.timezone), settings)
        cluster = cluster.broadcasting(settings.broadcast_rows // max(ceil(id_bytes / ID_BYTES_OF_A_ROW), 1))
        rules = replace(rules, cluster=cluster)
        raw_pairs = rules.without("excluded_users", grouped.where(F.col("fate") == "kept"))
        with explained("input.items"):
            catalogue = cluster.keep(_catalogue(inputs, raw_pairs, cut))
        _check_spellings(rules, grouped, catalogue, inputs, preferences)
    known_items = catalogue
    if inputs.items is not None:
        listed, items_dropped, early = check_catalogue(catalogue, cut)
        counts, dropped = counts | {"listed_items": listed}, dropped | items_dropped
        if early and inputs.items_have_times:
            known_items = _without_previews(cluster, catalogue, raw_pairs, early, inputs.events_have_times)
    if preferences is not None:
        counts["preferences"] = preferences.count()

    is_known = F.col("consumed") | (F.col("created") & sampled(settings, "creator_id"))
    known_items = known_items.where(F.col("item_id").isNotNull() & is_known)
    known_items = rules.without("excluded_users", known_items, "creator_id")
    accounts, user_count = number_rows(cluster, _accounts(raw_pairs, known_items), "user", "user_id")
    users, summary = accounts.select("user_id", "user"), summarise_accounts(accounts, user_count)
    check_creators(accounts, summary)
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
    cluster.release(scanned, catalogue)

    is_own = F.lit(not settings.train.own_items) & (F.col("user") == F.col("creator"))
    counted = ~is_own & (F.col("events") > 0)
    is_weighted = settings.input.interactions.kind
    found = indexed.agg(
        F.count_if(counted).alias("pairs"),
        F.count_if(F.col("events") == 0).alias("hidden"),
        (F.avg(F.when(counted, F.col("weight").cast("decimal(18,9)"))) if is_weighted else F.lit(1)).alias("weight"),
        F.min("latest").alias("latest"),
        F.max(F.when(counted, F.col("age"))).alias("earliest"),
        (counts["events"] - F.sum("rows")).alias("excluded_user"),
        F.sum(F.col("rows") - F.col("events")).alias("old_or_weightless"),
        F.sum(F.when(is_own, F.col("events"))).alias("own_item"),
    ).collect()[0]
    dropped |= {cause: found[cause] for cause in ("excluded_user", "old_or_weightless", "own_item") if found[cause]}
    if not found.pairs:
        raise nothing_to_learn(dropped)
    if timed := inputs.events_have_times:
        check_span("input.interactions.time", cut, found.earliest, found.latest)
    users = _with_preferences(users, preferences)
    readers, reader_limit = rules.readers(users, user_count, indexed, items, settings)
    pairs = indexed.where(counted).drop("rows", "latest")
    return Dataset(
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
        similarity_share=min(settings.similarity_users / summary.consumers, 1),
        unusual_accounts=unusual_accounts(accounts, summary),
    )


def _micros(day: date, timezone: str) -> int:
    return int(start_of(day, timezone).timestamp()) * 10**6


def _before(day: date, timezone: str) -> Column:
    return F.col("time") < _micros(day, timezone)


def _age(cut: int) -> Column:
    return F.coalesce((cut - F.col("time")) / MICROS_A_DAY, F.lit(inf))


def _check_spellings(
    rules: Rules, grouped: DataFrame, catalogue: DataFrame, inputs: Inputs, preferences: DataFrame | None
) -> None:
    """Among all ids, since the rules that would leave some out may be what is misspelt."""
    users = grouped.select("user_id").union(catalogue.select("creator_id")).distinct()
    if rules.tables:
        users = rules.cluster.keep(users)
    items = catalogue.select("item_id")
    for ids in (users, items):
        check_one_spelling(ids, inputs)
    rules.check_spelling(users, items)
    if preferences is not None:
        check_named_ids("input.preferences", "user_id", preferences.select("user_id"), users)


def _without_previews(
    cluster: Cluster, catalogue: DataFrame, pairs: DataFrame, early_count: int, has_times: bool
) -> DataFrame:
    """Authors open their drafts and scheduled posts. That neither publishes an item nor makes it older."""
    early = cluster.lookup(catalogue.where("is_early").select("item_id", "creator_id"), early_count)
    by_others = ~F.col("user_id").eqNullSafe(F.col("creator_id")) & F.col("latest").isNotNull()
    met = pairs.join(early, "item_id", "inner").where(by_others).groupBy("item_id").agg(F.max("earliest").alias("met"))
    age = F.coalesce(F.greatest("stated_age", F.when(F.lit(has_times), F.col("met"))), F.lit(inf))
    return catalogue.join(cluster.lookup(met, early_count), "item_id", "left").withColumns(
        {
            "age": F.when(F.col("is_early"), age).otherwise(F.col("age")),
            "listed": F.col("listed") & (~F.col("is_early") | F.col("created") | F.col("met").isNotNull()),
        }
    )


def _accounts(pairs: DataFrame, items: DataFrame) -> DataFrame:
    """user_id, events, items: consumers and creators."""
    consuming = pairs.select("user_id", F.col("rows").alias("events"), F.lit(0).alias("items"))
    creating = items.select("creator_id", F.lit(0), F.lit(1)).dropna()
    return (
        consuming.union(creating).groupBy("user_id").agg(F.sum("events").alias("events"), F.sum("items").alias("items"))
    )


def _with_preferences(users: DataFrame, preferences: DataFrame | None) -> DataFrame:
    if preferences is None:
        return users.withColumn("smoothing", F.lit(None).cast("double"))
    preferences = preferences.withColumnRenamed("user_id", "as_text")
    return (
        users.withColumn("as_text", F.col("user_id").cast("string"))
        .join(preferences, "as_text", "left")
        .drop("as_text")
    )


def _group_events(inputs: Inputs, cut: int, window_days: float | None, is_sampled: Column) -> DataFrame:
    """One pass over the log gives the distinct pairs, and one row for each cause of leaving events out.

    Of a pair's `rows`, `events` are those that teach the model. `latest` is null where all have weight 0.
    """
    timed = F.lit(inputs.events_have_times)
    fate = (
        F.when(F.col("bad_row").isNotNull(), "malformed")
        .when(timed & is_in_wrong_unit(F.col("time")), "wrong_unit")
        .when(timed & (F.col("time") >= cut), "later")
        .when(F.col("user_id").isNull(), "no_user_id")
        .when(F.col("item_id").isNull(), "no_item_id")
        .when(timed & F.col("time").isNull(), "no_time")
        .when(F.col("weight").isNull(), "unknown_kind")
        .otherwise("kept")
    )
    kept = F.col("fate") == "kept"
    ids = [F.when(kept, F.col(name)).alias(name) for name in ("user_id", "item_id")]
    # A maximum of text would make Spark sort where it could hash, so an offending value joins the key.
    example = F.coalesce(*(F.when(F.col("fate") == cause, F.col(name)) for cause, name in EXAMPLES.items()))
    age = _age(cut)
    teaches = (F.col("weight") > 0) & (age <= (window_days or inf))
    return (
        inputs.events.where(is_sampled)
        .withColumn("fate", fate)
        .groupBy("fate", *ids, example.alias("example"))
        .agg(
            F.count("*").alias("rows"),
            F.count_if(teaches).alias("events"),
            F.max(F.when(teaches, F.col("weight"))).cast("float").alias("weight"),
            # A pair that began before the window is as old as the window, so that it never looks new.
            F.least(F.max(F.when(F.col("weight") > 0, age)), F.lit(float(window_days or inf))).alias("age"),
            F.max(age).alias("earliest"),
            F.min(F.when(F.col("weight") > 0, age)).alias("latest"),
        )
    )


def _catalogue(inputs: Inputs, pairs: DataFrame, cut: int) -> DataFrame:
    """One row for each item that is listed or consumed."""
    first_event = F.when(F.count("latest") > 0, F.max("earliest"))
    consumed = pairs.groupBy("item_id").agg(first_event.alias("age"), F.lit(True).alias("consumed"))
    if inputs.items is None:
        no_creator = F.lit(None).cast(pairs.schema["user_id"].dataType)
        marks = {"creator_id": no_creator, "listed": F.lit(True), "created": F.lit(False)}
        return consumed.fillna(inf, "age").withColumns(marks)
    is_misdated, is_whole = is_in_wrong_unit(F.col("time")), F.col("bad_row").isNull()
    before_cut = (F.col("time") < cut) & ~is_misdated
    listed = inputs.items.select(
        F.when(is_whole, F.col("item_id")).alias("item_id"),
        "creator_id",
        (F.coalesce(before_cut, F.lit(False)) if inputs.items_have_times else F.lit(True)).alias("created"),
        F.when(before_cut, _age(cut)).alias("age"),
        F.when(before_cut, _age(cut)).alias("stated_age"),
        F.when(is_whole, F.col("bad_time")).alias("bad_time"),
        F.when(is_whole & is_misdated, F.col("time")).alias("wrong_unit"),
        "bad_row",
        F.lit(1).alias("rows"),
    )
    # With one shuffle, where a join of the two would take three.
    both = listed.unionByName(consumed if inputs.events_have_times else consumed.drop("age"), allowMissingColumns=True)
    # Consumed before it was created, as far as the items table tells.
    is_not_stated = ~F.col("age").eqNullSafe(F.col("stated_age"))
    return (
        both.repartition("item_id")
        .groupBy("item_id")
        .agg(
            F.min("creator_id").alias("creator_id"),
            F.max("creator_id").alias("other_creator_id"),
            F.coalesce(F.max("age"), F.lit(inf)).alias("age"),
            *(F.max(name).alias(name) for name in ("created", "consumed", "stated_age", "bad_time", "bad_row")),
            F.max("wrong_unit").alias("wrong_unit"),
            F.sum("rows").alias("rows"),
            F.count("bad_row").alias("malformed"),
            (F.count("rows") > 0).alias("listed"),
        )
        .withColumn("is_early", F.coalesce(F.col("listed") & F.col("consumed") & is_not_stated, F.lit(False)))
    )
