"""How many users consumed each item, and how often. This is the one time that the pairs move to their items."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from sparkugc.data.log import IndexedLog
from sparkugc.engine.blocks import Block, joined, one, report, select_rows
from sparkugc.engine.engine import Blocks
from sparkugc.engine.sparse import Ragged


def popularity(log: IndexedLog) -> Blocks:
    """The item table `popularity`, and each partition's pairs by the `place` of their item in it.

    `consumers` has their user and events, and `consumption` their age and their weight relative to the mean.
    """
    counted = log.keep("counts", _count, log.run(_send_to_items, log.only("pairs")))
    return counted.with_figures(**counted.totals("popularity"))


def popularity_before(log: IndexedLog, counted: Blocks, now: float) -> Blocks:
    """The consumers as of `now` days before the cut."""
    return log.run(partial(_count_before, now), counted.only("consumption"))


def _send_to_items(log: IndexedLog, partition: int, inbox: list[Block]) -> Iterator[Block]:
    pairs = Ragged.of(one(inbox, "pairs").arrays)
    rows = {name: pairs.columns[name] for name in ("item", "events", "age", "weight")}
    return log.items.send("pairs", partition, rows["item"], rows | {"user": pairs.rows + log.users.first(partition)})


def _count(log: IndexedLog, partition: int, inbox: list[Block]) -> Iterator[Block]:
    pairs, size = joined(inbox), log.items.size(partition)
    place, weight = pairs["item"] - log.items.first(partition), pairs["weight"] / np.float32(log.mean_weight)
    yield Block(partition, "consumers", partition, {"place": place, "user": pairs["user"], "events": pairs["events"]})
    yield Block(partition, "consumption", partition, {"place": place, "age": pairs["age"], "weight": weight})
    consumers, events = np.bincount(place, minlength=size), np.bincount(place, pairs["events"], size).astype(np.int64)
    table = select_rows({"item": log.items.indices(partition), "consumers": consumers, "events": events}, consumers > 0)
    yield Block(partition, "popularity", partition, table)
    events = table["events"]
    yield report(
        "popularity",
        partition,
        consumed_items=len(events),
        events=events.sum(),
        events_log_events=events @ np.log(events),
    )


def _count_before(now: float, log: IndexedLog, partition: int, inbox: list[Block]) -> Iterator[Block]:
    pairs = one(inbox, "consumption")
    consumers = np.bincount(pairs["place"][pairs["age"] > now], minlength=log.items.size(partition))
    yield Block(
        partition,
        "popularity",
        partition,
        select_rows({"item": log.items.indices(partition), "consumers": consumers}, consumers > 0),
    )
