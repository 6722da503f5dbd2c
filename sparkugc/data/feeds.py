"""Adding to the indexed log what the feeds ask of the items, and each feed's own view of that log."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import inf

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import Feed, Recommend, Settings
from sparkugc.data.assembly import digest, is_fresh
from sparkugc.data.dataset import Dataset
from sparkugc.data.log import IndexedLog, Partition
from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.item_rules import key_of
from sparkugc.data.targets import select_targets
from sparkugc.engine.blocks import NOBODY, Arrays, Block, message, of_kind, read_message
from sparkugc.engine.engine import Blocks
from sparkugc.engine.ids import factorize, places_among, take
from sparkugc.engine.serialization import from_column


def with_feeds(dataset: Dataset, items: DataFrame | None, settings: Settings) -> Dataset:
    """The log comes with the targets of whichever list has the most."""
    log, columns = dataset.log, Blocks()
    for number, (name, feed) in enumerate(settings.feeds.items()):
        if feed.reads_items:
            assert items is not None
            columns += _read_columns(dataset, items, number, name)
    targets = log.keep(
        "feed_targets", partial(_keep_apart, settings.recommend.active_days), log.only("targets", "users")
    )
    log = log.replacing("feed_items", columns).replacing("feed_targets", targets)
    return replace(
        dataset,
        log=log.replacing("targets", targets, **targets.totals("counts")),
        digest=[*dataset.digest, *map(read_message, of_kind(columns.reports, "feed_items"))],
    )


def feed_log(log: IndexedLog, number: int, feed: Feed, chosen: Recommend) -> IndexedLog:
    """The log in which the feed's items are the shown ones, and its users the targets.

    With groups, an item's first audience is its group's key, and its `item_ids` have the `feed_group`.
    """
    log, inputs = (
        log.scope(f"feed_{number}", is_feed=True),
        log.only("users", "items", "item_ids", "feed_items", "feed_targets"),
    )
    view = log.keep("view", partial(_narrow, number, bool(feed.group_by), chosen), inputs)
    return log.replacing("items", view).replacing("item_ids", view).replacing("targets", view, **view.totals("counts"))


def _read_columns(dataset: Dataset, items: DataFrame, number: int, name: str) -> Blocks:
    group = F.col(f"group_{number}")
    columns = (
        F.col(f"matches_{number}").alias("matches"),
        group.alias("group"),
        key_of(group, f"feed {name}").alias("key"),
    )
    rows = dataset.addressed(items.where("bad_row IS NULL").select("item_id", *columns), "item", "rows")
    with explained("input.items"):
        return dataset.log.keep(f"feed_items_{number}", partial(_in_place, number), rows, dataset.log.only("item_ids"))


def _in_place(number: int, partition: Partition) -> Iterator[Block]:
    """Of an item's several rows, one that matches counts, and of those the last group."""
    ids = partition["item_ids"]["item_id"]
    found = {
        "matches": np.zeros(len(ids), bool),
        "key": np.full(len(ids), NOBODY),
        "group": pa.nulls(len(ids), pa.string()),
    }
    if partition.received("rows"):
        rows, chosen = partition["rows"], np.full(len(ids) + 1, -1)
        order = np.lexsort((factorize(rows["group"])[1][0], matches := from_column(rows["matches"])))
        chosen[places_among(rows["item_id"], ids)[order]] = order
        found = {
            "matches": np.append(matches, False)[chosen[:-1]],
            "key": np.append(from_column(rows["key"]), NOBODY)[chosen[:-1]],
            "group": take(rows["group"], chosen[:-1]).cast(pa.string()),
        }
    yield partition.block(f"feed_items/{number}", found)
    yield message("feed_items", digest(found), partition.number)


def _keep_apart(active_days: float | None, partition: Partition) -> Iterator[Block]:
    yield partition.block("feed_targets", partition["targets"])
    yield partition.block("targets", targets := _active(partition["targets"], active_days, partition))
    yield partition.report("counts", target_count=len(targets["user"]))


def _active(targets: Arrays, days: float | None, partition: Partition) -> Arrays:
    return select_targets(targets, np.flatnonzero(partition.idle_days(targets["user"]) <= (days or inf)))


def _narrow(number: int, has_groups: bool, chosen: Recommend, partition: Partition) -> Iterator[Block]:
    items, ids = dict(partition["items"]), dict(partition["item_ids"])
    items["shown"] = items["allowed"] & is_fresh(items, chosen.max_age_days, chosen.max_idle_days)
    for columns in partition.received(f"feed_items/{number}"):
        items["shown"] &= columns["matches"]
        if has_groups:
            items["shown"] &= columns["key"] != NOBODY
            items["audiences"] = np.column_stack(
                [columns["key"], *([items["audiences"]] if "audiences" in items else [])]
            )
            ids["feed_group"] = columns["group"]
    targets = _active(partition["feed_targets"], chosen.active_days, partition)
    yield from map(partition.block, ("items", "item_ids", "targets"), (items, ids, targets), strict=True)
    yield partition.report("counts", shown_count=items["shown"].sum(), target_count=len(targets["user"]))
