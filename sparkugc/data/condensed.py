"""The condensed log: what a night stores of its events, so that a refresh need read only the newer ones.

It has the pairs on the *kept* items, which are all that the model could recommend. Its tables are stored with the model:

| table | rows |
|---|---|
| kept_events | `user_id`, `item_id`, `time`, `weight` and `repeats` of each such pair. Each user also has a row without an item, at the time when they were last active, and each kept item two without a user, at its birth and its last event. |
| dropped_items | the `item_id` of the others. Who has consumed them is not known, so a refresh cannot show them. |
| excluded_users, excluded_items | a `hash` of each one's id. Their pairs are missing, which matters once a ban ends or an item changes hands. |
"""  # noqa: E501

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.data.dataset import Dataset
from sparkugc.data.log import MICROS_A_DAY, IndexedLog, Partition
from sparkugc.data.pairs import pairs_by_id, send_named_pairs
from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.inputs import Carried, Inputs, read_inputs, reading_settings
from sparkugc.data.rules import hashes_of, id_hash
from sparkugc.engine.blocks import Array, Arrays, Block, select_rows
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.frames import Frames
from sparkugc.engine.session import sql_settings
from sparkugc.engine.spark import Rows, as_frame
from sparkugc.engine.sparse import find

# Rows that reach the input after the night has read it still count, if they are dated this soon before its cut.
LATE_DAYS = 2
EVENT_COLUMNS = "user_id user, item_id item, time long, weight float, repeats int"


def condensed_tables(dataset: Dataset, kept: Blocks) -> dict[str, Rows]:
    """`kept` has the `item` of each kept item, as `kept` in its own partition. Without any block, all are kept."""
    log = dataset.log
    asked = log.run(
        partial(_send_pairs, log.engine.share(kept) if kept.sources else Shared()), log.only("users", "pairs", "hidden")
    )
    tables: dict[str, Rows] = {
        "kept_events": dataset.tabulate(_events, EVENT_COLUMNS, asked, log.only("users", "items", "item_ids"), kept)
    }
    if kept.sources:
        tables["dropped_items"] = dataset.tabulate(_dropped_items, "item_id item", log.only("item_ids"), kept)
    return tables | with_excluded(dataset.frames.spark, {}, dataset.excluded)


def with_excluded(spark: SparkSession, tables: Mapping[str, Rows], hashes: Mapping[str, Array]) -> dict[str, Rows]:
    """For a condensed log from which these users and items have also been taken."""
    merged = {name: np.union1d(_hashes(tables, name), more) for name, more in hashes.items() if len(more)}
    return {
        **tables,
        **{name: spark.createDataFrame(pa.table({"hash": each})).coalesce(1) for name, each in merged.items()},
    }


def describe_log(dataset: Dataset, inputs: Inputs, settings: Settings, dropped: Mapping[str, int]) -> dict[str, Any]:
    """What a refresh must know besides the tables. `dropped` counts `items`, those that are `shown`, and `pairs`."""
    figures = {"cut": dataset.log.cut, "settings": _fingerprint(settings), "mean_weight": dataset.log.mean_weight}
    files = inputs.files.get("interactions", {})
    finished = sorted(stamp for path, stamp in files.items() if path not in dataset.files_with_later_events)
    uncounted = {"events": dataset.counts["events"]} | {name: dropped.get(name, 0) for name in ("items", "pairs")}
    return figures | {"uncounted": uncounted, "shows_dropped": bool(dropped.get("shown")), "finished_files": finished}


def has_new_exclusions(dataset: Dataset, tables: Mapping[str, Rows]) -> bool:
    """Whether a user is excluded from this log whom the model with these tables may know."""
    return not np.isin(dataset.excluded.get("excluded_users", ()), _hashes(tables, "excluded_users")).all()


def read_since(
    spark: SparkSession,
    settings: Settings,
    given: Mapping[str, DataFrame],
    described: Mapping[str, Any],
    tables: Mapping[str, Rows],
) -> Inputs | None:
    """The input from shortly before the condensed log's cut, with that log. None: it cannot stand for the rest."""
    if described.get("settings") != _fingerprint(settings):
        return None
    events, cut = as_frame(tables["kept_events"]), described["cut"]
    dropped, hashes = (
        as_frame(tables[name]) if name in tables else None for name in ("dropped_items", "excluded_items")
    )
    carried = Carried(
        events,
        cut,
        cut - LATE_DAYS * MICROS_A_DAY,
        frozenset(described["finished_files"]),
        described["mean_weight"],
        dropped,
        hashes,
    )
    inputs = read_inputs(spark, settings, given, carried)
    if "excluded_users" in tables:
        with sql_settings(spark, reading_settings(settings)), explained("input.excluded_users"):
            excluded = inputs.excluded_users
            if excluded is None or not np.isin(_hashes(tables, "excluded_users"), hashes_of(excluded, "user_id")).all():
                return None
    return inputs


def without_dropped(frames: Frames, inputs: Inputs, settings: Settings, cut: int) -> Inputs:
    """With the items table narrowed to kept and new items. A dropped item that has a new event counts as blocked."""
    if not (carried := inputs.carried):
        return inputs
    if carried.excluded_items is not None and inputs.items is not None:
        hashed = inputs.items.select("item_id", id_hash("item_id"))
        carried = replace(carried, unshown=[hashed.join(F.broadcast(carried.excluded_items), "hash").select("item_id")])
    if (dropped := carried.dropped_items) is None:
        return replace(inputs, carried=carried)
    spark = frames.spark
    with sql_settings(spark, reading_settings(settings)):
        with explained("input.interactions"):
            events = frames.keep(inputs.events.where(F.col("time").isNull() | (F.col("time") < cut)))
        named = events.select("item_id").union(carried.events.where("user_id IS NULL").select("item_id"))
        items = inputs.items
        if items is not None:
            with explained("input.items"):
                is_new = F.col("time") >= carried.since
                new = items.where(is_new) if inputs.items_have_times else items.join(dropped, "item_id", "left_anti")
                named = frames.keep(named.union(new.select("item_id")).distinct())
        else:
            named = frames.keep(named.distinct())
        size = named.count()
        revived = frames.keep(dropped.join(frames.lookup(named, size), "item_id", "left_semi"))
    marked = frames.lookup(revived.withColumn("is_dropped", F.lit(True)), size)
    # Their events from before the cut are counted in what the model has of each user's older history.
    is_counted = F.col("is_dropped").isNotNull() & F.coalesce(F.col("time") < carried.cut, F.lit(False))
    events = events.join(marked, "item_id", "left").where(~is_counted).select(*events.columns)
    if items is not None:
        wanted = frames.lookup(named.join(frames.lookup(revived, size), "item_id", "left_anti"), size)
        items = items.join(wanted, "item_id", "left_semi")
    return replace(
        inputs,
        events=events,
        items=items,
        carried=replace(carried, unshown=[*carried.unshown, revived], all_items=inputs.items),
    )


def _hashes(tables: Mapping[str, Rows], name: str) -> Array:
    return as_frame(tables[name]).toArrow()["hash"].to_numpy() if name in tables else np.empty(0, np.int64)


def _fingerprint(settings: Settings) -> str:
    """Of the settings that decide which pairs the condensed log holds. A source's options may hold a secret."""
    deciding = [
        settings.input.interactions.model_dump(),
        settings.input.items and settings.input.items.model_dump(include={"item", "creator", "created_at"}),
        settings.train.model_dump(include={"own_items", "window_days"}),
        [settings.seed, settings.timezone, settings.recommend.max_age_days, settings.recommend.max_idle_days],
        settings.input.items and settings.input.items.audience,
        {name: feed.model_dump(exclude={"top_n", "max_per_creator"}) for name, feed in settings.feeds.items()},
    ]
    return sha256(json.dumps(deciding).encode()).hexdigest()[:16]


def _send_pairs(kept: Shared, partition: Partition) -> Iterator[Block]:
    pairs, hidden = partition.ragged("pairs"), partition.ragged("hidden")
    count = hidden.starts[-1]
    rows = {
        "user": np.append(pairs.rows, hidden.rows),
        "item": np.append(pairs.columns["item"], hidden.columns["item"]),
    }
    for name in ("age", "weight", "events"):
        rows[name] = np.append(pairs.columns[name], np.zeros(count, pairs.columns[name].dtype))
    if blocks := kept.blocks():
        rows = select_rows(rows, find(np.concatenate([block["item"] for block in blocks]), rows["item"]) >= 0)
    return send_named_pairs(partition, rows)


def _events(partition: Partition) -> Iterator[Arrays]:
    log, ids = partition.log, partition["item_ids"]["item_id"]
    yield from (pairs | {"repeats": pairs["events"]} for pairs in pairs_by_id(partition))
    users: dict[str, pa.Array] = partition["users"]
    yield {"user_id": users["user_id"]} | _marks(log, users["idle"])
    items, kept = {"user_id": pa.nulls(len(ids), users["user_id"].type), "item_id": ids}, _is_kept(partition)
    for ages in ("age", "idle"):
        yield select_rows(items | _marks(log, partition["items"][ages]), kept)


def _marks(log: IndexedLog, ages: Array) -> Arrays:
    """An unknown time has weight 0, like an event that is no sign of anything."""
    is_known = np.isfinite(ages)
    return {"time": log.times(np.where(is_known, ages, 0)), "weight": is_known.astype(np.float32)}


def _is_kept(partition: Partition) -> Array:
    if not partition.received("kept"):
        return np.ones(partition.size("item"), bool)
    return partition.look_up("kept", "item")["known"]


def _dropped_items(partition: Partition) -> Iterator[Arrays]:
    yield select_rows(partition["item_ids"], ~_is_kept(partition))
