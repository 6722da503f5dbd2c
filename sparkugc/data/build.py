"""From input tables to a dataset: the cut at the run date, the checks, and the indices."""

from collections import Counter
from dataclasses import replace
from datetime import datetime
from functools import partial, reduce
from math import ceil, inf
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import DataType, NullType, StringType

from sparkugc.config.schema import Settings
from sparkugc.data import log as indexed
from sparkugc.data.accounts import Account
from sparkugc.data.assembly import Assembly
from sparkugc.data.audiences import count_audiences, with_audiences
from sparkugc.data.checks import (
    Census,
    Seen,
    check_events,
    check_ids,
    check_item_rows,
    check_times_are_there,
    nothing_to_learn,
)
from sparkugc.data.content import with_content
from sparkugc.data.dataset import Dataset
from sparkugc.data.feeds import with_feeds
from sparkugc.data.impressions import with_impressions
from sparkugc.data.indexing import AXES, index_log
from sparkugc.data.log import KINDS, Axis, IndexedLog, Ranges
from sparkugc.data.numbering import Owners
from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.inputs import Inputs, reading_settings
from sparkugc.data.reading.listing import path_of
from sparkugc.data.rules import Rules, excluded_hashes, item_digest, keep_rules
from sparkugc.data.samples import sampled
from sparkugc.data.scan import scan_blocked_items, scan_events, scan_items
from sparkugc.data.spelling import without_missing_users
from sparkugc.data.targets import with_named_targets
from sparkugc.data.time_units import check_span, is_in_wrong_unit
from sparkugc.engine.blocks import joined, of_kind
from sparkugc.engine.engine import Blocks
from sparkugc.engine.frames import Frames
from sparkugc.engine.ids import factorize, from_text
from sparkugc.engine.session import sql_settings
from sparkugc.engine.spark import SparkEngine
from sparkugc.times import micros

# The session's batches are sized for rows of 16 KB.
SCANNING = {"spark.sql.execution.arrow.maxRecordsPerBatch": "16384"}
# Unless the user has set them: about one chunk of events for each task. Several would leave a cluster idle.
FILE_SPLITS = {"spark.sql.files.maxPartitionBytes": "32m", "spark.sql.files.openCostInBytes": "512k"}
LEFT_OUT_OF_PAIRS = ("excluded_user", "old_or_weightless", "own_item")


def held_inputs(frames: Frames, inputs: Inputs, settings: Settings) -> Inputs:
    """For several dates. CSV is parsed only once, but typed columns are quicker to read again than to cache."""
    if not inputs.is_untyped:
        return inputs
    with sql_settings(frames.spark, reading_settings(settings)), explained("input"):
        return replace(inputs, events=frames.cache(inputs.events), items=inputs.items and frames.cache(inputs.items))


def build_dataset(engine: SparkEngine, frames: Frames, inputs: Inputs, settings: Settings, moment: datetime) -> Dataset:
    check_times_are_there(inputs, settings)
    cut, id_types = micros(moment), {axis: _id_type(inputs, axis) for axis in AXES}
    with sql_settings(frames.spark, reading_settings(settings)):
        rules, preferences = keep_rules(frames, inputs.rules), inputs.preferences and frames.keep(inputs.preferences)
        sizes, digests = rules.counts(), dict(rules.digests)
        if "memberships" in rules.tables:
            all_items = (inputs.carried and inputs.carried.all_items) or inputs.items
            assert all_items
            sizes |= count_audiences(all_items, rules)
        events, inputs = _scan_events(engine, inputs, rules, settings, cut)
        counts, dropped = check_events(census := Census.of(events), moment, settings)
        later_files = {path_of(frames.spark, uri) for uri in census.later_files}
        scanned, work = events, counts["events"]
        if inputs.items is not None:
            with explained("input.items"):
                items = engine.keep(
                    "items", engine.read(partial(scan_items, cut), _item_rows(inputs, rules, settings, cut))
                )
            dropped |= check_item_rows(census := Census.of(items))
            digests["items"] = items.totals("items")["digest"]
            scanned, work = scanned + items, work + indexed.WORK_OF_AN_ITEM * census.rows
        blocked = rules.tables.get("blocked_items"), *(inputs.carried.unshown if inputs.carried else ())
        if tables := [table for table in blocked if table is not None]:
            scanned += engine.keep("blocked_items", engine.read(scan_blocked_items, reduce(DataFrame.union, tables)))

        tasks = indexed.partition_count(work, 0)
        owners = Owners(
            {axis: _splitters(events, axis, tasks) for axis in AXES},
            inputs.items is not None,
            inputs.events_have_times,
            inputs.items_have_times,
        )
        program = partial(index_log, owners, _assembly(inputs, settings, cut))
        found = engine.compute("index", program, scanned, in_one_task=tasks == 1)
        engine.release(scanned)
        excluded = excluded_hashes(rules, inputs.items if inputs.events_have_times and not inputs.carried else None)
        check_ids(Seen(engine, found, tasks, id_types), inputs, rules, preferences, cut)

    partitions = found.figures["partitions"]
    sums = Counter[str]()
    for partition in partitions:
        sums.update(partition["sums"])
    sums["excluded_user"] = counts["events"] - sums["rows"]
    dropped |= {cause: sums[cause] for cause in LEFT_OUT_OF_PAIRS if sums[cause]}
    if not sums["pairs"]:
        raise nothing_to_learn(dropped)
    latest, youngest = (min(partition[name] for partition in partitions) for name in ("latest", "youngest_item"))
    if timed := inputs.events_have_times:
        check_span("input.interactions.time", cut, max(partition["earliest"] for partition in partitions), latest)

    users, items_by_partition = (Ranges(tuple(starts)) for starts in found.figures["starts"])
    log = IndexedLog(
        engine,
        Blocks(found.only(*KINDS).sources),
        users,
        items_by_partition,
        pair_count=sums["pairs"],
        consumer_count=sums["consumers"],
        target_count=sums["targets"],
        shown_count=sums["shown"],
        mean_weight=inputs.carried.mean_weight if inputs.carried else sums["weight"] / sums["pairs"],
        cut=cut if timed else None,
        idle_days=ceil(min(latest, youngest)) - 1 if timed else 0,
        items_are_undated=inputs.items is not None and not inputs.items_have_times,
    )
    counts |= {"listed_items": found.figures["item"]["listed"]} if inputs.items is not None else {}
    counts |= {"preferences": preferences.count()} if preferences is not None else {}
    counts |= sizes | {"users": users.count, "items": log.items.count, "pairs": log.pair_count}
    if inputs.carried:
        carried = events.totals("carried")
        counts |= {"input_rows": counts["input_rows"] - carried["rows"], "events": carried["new_events"]}
        with sql_settings(frames.spark, reading_settings(settings)), explained("input.items"):
            if whole := inputs.carried.all_items:
                counts["listed_items"] = whole.where("bad_row IS NULL").agg(F.count_distinct("item_id")).collect()[0][0]
        dropped = {cause: rows for cause, rows in dropped.items() if cause not in LEFT_OUT_OF_PAIRS}
    dataset = _described(log, frames, id_types, found.figures)
    dataset = replace(
        dataset,
        counts=counts,
        dropped=dropped,
        last_event_age=latest,
        files_with_later_events=later_files,
        excluded=excluded,
        ban_digests=digests,
    )
    dataset = with_named_targets(dataset, rules, preferences, settings)
    with sql_settings(frames.spark, reading_settings(settings)):
        return _with_optional_inputs(dataset, inputs, rules, settings, cut)


def _with_optional_inputs(dataset: Dataset, inputs: Inputs, rules: Rules, settings: Settings, cut: int) -> Dataset:
    if (items := inputs.items) is not None and (names := settings.input.items):
        if names.content_columns:
            dataset = with_content(dataset, items.where(F.col("time").isNull() | (F.col("time") < cut)), settings)
        if names.audience:
            dataset = with_audiences(dataset, items, rules)
    if settings.feeds:
        dataset = with_feeds(dataset, items, settings)
    if inputs.impressions:
        with sql_settings(dataset.frames.spark, SCANNING):
            dataset = with_impressions(dataset, inputs.impressions, settings.recommend, cut)
    return dataset


def _described(log: IndexedLog, frames: Frames, id_types: dict[Axis, DataType], figures: Any) -> Dataset:
    def typed(texts: list[str], axis: Axis) -> pa.Array:
        return from_text(texts, to_arrow_type(id_types[axis]))

    partitions, accounts, new_pairs = figures["partitions"], figures["unusual_accounts"], Counter[int]()
    for partition in partitions:
        new_pairs.update(dict(zip(*partition["quarters"], strict=True)))
    first_ids = {axis: typed([text for each in partitions for text in each["first_ids"][axis]], axis) for axis in AXES}
    digest = [*(partition["digest"] for partition in partitions), *(kind.simpleString() for kind in id_types.values())]
    unusual = [Account(typed([text], "user")[0].as_py(), events, items) for text, events, items in accounts]
    return Dataset(log, frames, id_types, first_ids, digest, new_pairs=new_pairs, unusual_accounts=unusual)


def _id_type(inputs: Inputs, axis: Axis) -> DataType:
    kind = inputs.events.schema[f"{axis}_id"].dataType
    return StringType() if kind == NullType() else kind


def _assembly(inputs: Inputs, settings: Settings, cut: int) -> Assembly:
    train, chosen, window = settings.train, settings.recommend, settings.train.window_days or inf
    if inputs.carried:
        # Its pairs no longer have their later events, so the window begins where the night's did, rounding apart.
        window = window * (1 + 1e-6) + (cut - inputs.carried.cut) / indexed.MICROS_A_DAY
    active_days = chosen.active_days and max(
        [chosen.active_days, *(each.active_days or 0 for each in settings.feeds.values())]
    )
    limits = window, active_days, chosen.max_age_days, chosen.max_idle_days
    return Assembly(train.own_items, *limits, inputs.events_have_times)


def _splitters(events: Blocks, axis: Axis, count: int) -> pa.Array:
    ids, _ = factorize(joined(of_kind(events.reports, "sample"))[axis])
    if not len(ids):
        return pa.repeat(pa.scalar("0").cast(ids.type), count - 1)
    return ids.take(np.arange(1, count) * len(ids) // count)


def _scan_events(
    engine: SparkEngine, inputs: Inputs, rules: Rules, settings: Settings, cut: int
) -> tuple[Blocks, Inputs]:
    """Also gives the inputs as they are to be read, which for CSV only the whole log can tell."""

    splits = {name: value for name, value in FILE_SPLITS.items() if engine.spark.conf.get(name, None) is None}

    def scan(name: str, inputs: Inputs) -> Blocks:
        reader = partial(scan_events, cut, inputs.is_untyped and _id_type(inputs, "user") == StringType())
        with explained("input.interactions"), sql_settings(engine.spark, SCANNING | splits):
            return engine.keep(name, engine.read(reader, _event_rows(inputs, rules, settings, cut)))

    events = scan("events", inputs)
    inputs, before = without_missing_users(inputs, words := events.totals("words")), inputs
    if inputs is before or not words["words"]:
        return events, inputs
    engine.release(events)
    return scan("events_of_users", inputs), inputs


def _event_rows(inputs: Inputs, rules: Rules, settings: Settings, cut: int) -> DataFrame:
    """`fault` is why a row is left out, and `example` the value that shows it."""
    timed, when = F.lit(inputs.events_have_times), F.col("time")
    causes = {
        "malformed": (F.col("bad_row").isNotNull(), F.col("bad_row")),
        "wrong_unit": (timed & is_in_wrong_unit(when), when),
        "later": (timed & (when >= cut), F.col("file")),
        "no_user_id": (F.col("user_id").isNull(), None),
        "no_item_id": (F.col("item_id").isNull(), None),
        "no_time": (timed & when.isNull(), F.col("bad_time")),
        "unknown_kind": (F.col("weight").isNull(), F.col("kind")),
    }
    events = inputs.events.where(sampled(settings, "user_id", "item_id", "time", "bad_row"))
    ids = [F.col(f"{axis}_id").cast(_id_type(inputs, axis)) for axis in AXES]
    others = [F.col("weight").cast("float")] if settings.input.interactions.kind or inputs.carried else []
    events = events.select(*ids, "time", *_faults(causes), *others)
    if carried := inputs.carried:
        new = events.withColumns({"repeats": (when >= carried.cut).cast("int"), "carried": F.lit(False)})
        old = carried.events.select(*ids, "time", "weight", F.coalesce("repeats", F.lit(0)).alias("repeats"))
        events = new.unionByName(old.withColumn("carried", F.lit(True)), allowMissingColumns=True)
    return rules.names("excluded_users", events, "user_id", "excluded") if "excluded_users" in rules.tables else events


def _item_rows(inputs: Inputs, rules: Rules, settings: Settings, cut: int) -> DataFrame:
    assert inputs.items is not None
    when, is_malformed = F.col("time"), F.col("bad_row").isNotNull()
    causes = {
        "malformed": (is_malformed, F.col("bad_row")),
        "no_item_id": (F.col("item_id").isNull(), None),
        "wrong_unit": (is_in_wrong_unit(when), when),
        "no_time": (F.col("bad_time").isNotNull(), F.col("bad_time")),
    }
    before_cut = F.coalesce((when < cut) & ~is_in_wrong_unit(when), F.lit(False))
    return rules.names("excluded_users", inputs.items, "creator_id", "excluded").select(
        F.when(~is_malformed, F.col("item_id")).alias("item_id"),
        "creator_id",
        F.when(before_cut, when).alias("time"),
        (before_cut | F.lit(not inputs.items_have_times)).alias("created"),
        sampled(settings, "creator_id").alias("sampled"),
        "excluded",
        item_digest(inputs.items, cut),
        *_faults(causes),
    )


def _faults(causes: dict[str, tuple[Column, Column | None]]) -> list[Column]:
    fault = example = F.lit(None).cast("string")
    for name, (applies, shown) in reversed(causes.items()):
        fault = F.when(applies, name).otherwise(fault)
        example = F.when(applies, F.lit(shown).cast("string")).otherwise(example)
    return [fault.alias("fault"), example.alias("example")]
