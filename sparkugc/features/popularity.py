"""How many users consumed each item, and how often. This is the one time that the pairs move to their items."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Block, select_rows
from sparkugc.engine.engine import Blocks


def popularity(log: IndexedLog) -> Blocks:
    """The item table `popularity`, and each partition's pairs by the `place` of their item in it.

    `consumption` has that place, the age and the relative weight, and `consumers` their user and events.
    """
    counted = log.keep("counts", _count, log.run(_send_to_items, log.only("pairs")))
    return counted.with_figures(**counted.totals("popularity"))


def popularity_before(log: IndexedLog, counted: Blocks, now: float) -> Blocks:
    """The consumers as of `now` days before the cut."""
    return log.run(partial(_count_before, now), counted.only("consumption"))


def _send_to_items(partition: Partition) -> Iterator[Block]:
    pairs = partition.ragged("pairs")
    rows = {name: pairs.columns[name] for name in ("item", "events", "age", "weight")}
    return partition.to_items("pairs", rows | {"user": pairs.rows + partition.first("user")})


def _count(partition: Partition) -> Iterator[Block]:
    pairs, size = partition["pairs"], partition.size("item")
    place, weight = pairs["item"] - partition.first("item"), pairs["weight"] / np.float32(partition.log.mean_weight)
    yield partition.block("consumers", {"user": pairs["user"], "events": pairs["events"]})
    yield partition.block("consumption", {"place": place, "age": pairs["age"], "weight": weight})
    consumers, events = np.bincount(place, minlength=size), np.bincount(place, pairs["events"], size).astype(np.int64)
    table = select_rows({"item": partition.indices("item"), "consumers": consumers, "events": events}, consumers > 0)
    yield partition.block("popularity", table)
    events = table["events"]
    yield partition.report(
        "popularity", consumed_items=len(events), events=events.sum(), events_log_events=events @ np.log(events)
    )


def _count_before(now: float, partition: Partition) -> Iterator[Block]:
    pairs = partition["consumption"]
    consumers = np.bincount(pairs["place"][pairs["age"] > now], minlength=partition.size("item"))
    yield partition.block(
        "popularity", select_rows({"item": partition.indices("item"), "consumers": consumers}, consumers > 0)
    )
