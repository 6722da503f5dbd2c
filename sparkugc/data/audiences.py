"""Adding to the indexed log who is a member of what, and which audiences each item requires."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.data.assembly import digest
from sparkugc.data.dataset import Dataset
from sparkugc.data.log import Partition
from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.item_rules import audience_keys, key_of
from sparkugc.data.rules import Rules
from sparkugc.data.spelling import example_of
from sparkugc.engine.blocks import NOBODY, Block, joined, message, of_kind, read_message
from sparkugc.engine.engine import Shared
from sparkugc.engine.ids import factorize, places_among
from sparkugc.engine.serialization import from_column
from sparkugc.engine.sparse import Ragged, find, places_in_rows
from sparkugc.errors import InputError
from sparkugc.progress import log as logger


def count_audiences(items: DataFrame, rules: Rules) -> dict[str, int]:
    """The items that have an audience, and those of their audiences that have a member."""
    held = rules.tables["memberships"].select("audience").distinct()
    named = items.select(F.posexplode("audiences").alias("place", "name"))
    named = (
        named.groupBy("name")
        .agg(F.count_if(F.col("place") == 0).alias("items"))
        .join(held, key_of(F.col("name")) == held[0], "left")
    )
    unheld = F.min(F.when(F.col("audience").isNull(), F.col("name")))
    with explained("input.items"):
        restricted, names, matched, example = named.agg(
            F.sum("items"), F.count("*"), F.count("audience"), unheld
        ).collect()[0]
    if matched < names:
        logger.warning(
            "%d audience(s) have no member, such as %r. Their items are in no list.", names - matched, example
        )
    return {"restricted_items": restricted or 0, "matched_audiences": matched}


def refuse_unmatched(counts: Mapping[str, int]) -> None:
    """For a site that no earlier run has seen with audiences. Later, they may all have emptied or ended."""
    if counts.get("restricted_items") == 0:
        raise InputError(
            "input.items.audience is empty for every item, so all would be public. Check the column's export. "
            "If the site has nothing private, drop the setting and input.memberships."
        )
    if counts.get("memberships") == 0:
        raise InputError("input.memberships is empty, so nobody could see an item that has an audience.")
    if counts.get("matched_audiences") == 0:
        raise InputError("input.memberships names none of the items' audiences. Spell them alike.")
    if counts.get("known_members") == 0:
        raise InputError("input.memberships names no known user_id. Spell the ids as the log does.")


def with_audiences(dataset: Dataset, items: DataFrame, rules: Rules) -> Dataset:
    log, memberships = dataset.log, rules.tables["memberships"]
    with explained("input.items"):
        rows = dataset.addressed(items.where("bad_row IS NULL").select("item_id", audience_keys()), "item", "rows")
        members = dataset.addressed(memberships, "user", "members")
        found = log.keep("memberships", _gather, rows, members, log.only("users", "item_ids"))
    reports = [read_message(each) for each in of_kind(found.reports, "audiences")]
    if not (known := sum(each["known_members"] for each in reports)) and rules.sizes["memberships"]:
        theirs, ours = example_of(memberships, "user_id"), dataset.first_ids["user"][0].as_py()
        logger.warning("The user ids of input.memberships are like %r, and the log's like %r.", theirs, ours)
    sizes = log.engine.share(log.engine.run(_add_up, 1, found.only("sizes")))
    step = partial(_require, max(each["width"] for each in reports), sizes)
    described = log.keep("audiences", step, found.only("required"), log.only("items"))
    return replace(
        dataset,
        log=log.replacing("items", described).replacing("memberships", found, has_audiences=True),
        counts=dataset.counts | {"known_members": known},
        digest=[*dataset.digest, *(each["digest"] for each in reports)],
    )


def _gather(partition: Partition) -> Iterator[Block]:
    users, size = partition["users"]["user_id"], partition.size("item")
    ids, user, key = users[:0], np.empty(0, np.int32), np.empty(0, np.int64)
    if partition.received("members"):
        (ids, (user,)), key = factorize(partition["members"]["user_id"]), from_column(partition["members"]["audience"])
    held = Ragged.of_distinct(user, len(ids), "audience", key)
    user, key, memberships = held.rows, held.columns["audience"], {"user_id": ids} | held.arrays
    yield partition.block("memberships", memberships)
    is_known = places_among(ids, users) >= 0
    keys, members = np.unique(key[is_known[user]], return_counts=True)
    yield partition.block("sizes", {"key": keys, "members": members}, to=0)

    # An item of several rows requires what any of them does, and one whose row has gone since the scan is hidden.
    has_row, pairs = np.zeros(size + 1, bool), [np.empty((0, 2), np.int64)]
    for rows in partition.received("rows"):
        has_row[place := places_among(rows["item_id"], partition["item_ids"]["item_id"])] = True
        owners = place[pc.list_parent_indices(rows["audiences"]).to_numpy()]
        pairs.append(np.column_stack([owners, from_column(pc.list_flatten(rows["audiences"]))])[owners >= 0])
    pairs.append(np.column_stack([missing := np.flatnonzero(~has_row[:-1]), np.full(len(missing), NOBODY)]))
    required = dict(zip(("place", "key"), np.unique(np.concatenate(pairs), axis=0).T.copy(), strict=True))
    yield partition.block("required", required)
    figures = {"width": int(np.bincount(required["place"]).max(initial=1)), "known_members": int(is_known.sum())}
    yield message("audiences", figures | {"digest": digest(memberships, required)}, partition.number)


def _add_up(partition: int, inbox: list[Block]) -> Iterator[Block]:
    sizes = joined(inbox)
    keys, place = np.unique(sizes["key"], return_inverse=True)
    yield Block(0, "sizes", 0, {"key": keys, "members": np.bincount(place, sizes["members"]).astype(np.int32)})


def _require(width: int, shared: Shared, partition: Partition) -> Iterator[Block]:
    """An item's smallest audience comes first, so that the fewest users search its section in vain."""
    sizes, required, count = joined(shared.blocks()), partition["required"], partition.size("item")
    members = np.append(sizes["members"], 0)[find(sizes["key"], required["key"])]
    order = np.lexsort((members, required["place"]))
    place, audiences, scale = required["place"][order], np.zeros((count, width), np.int64), np.ones(count, np.float32)
    audiences[place, column := places_in_rows(place)] = required["key"][order]
    smallest = np.flatnonzero((column == 0) & (members[order] > 0))
    scale[place[smallest]] = partition.log.users.count / members[order[smallest]]
    yield partition.block("items", partition["items"] | {"audiences": audiences, "scale": scale})
