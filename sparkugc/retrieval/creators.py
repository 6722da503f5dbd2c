"""Creators to follow: a ranking in which each creator stands for all their items that may be shown."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import inf

import numpy as np

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import NO_CREATOR, Array, Block, joined, select_rows
from sparkugc.engine.engine import Blocks
from sparkugc.engine.sparse import find
from sparkugc.retrieval.catalogue import group_count, share_catalogue
from sparkugc.retrieval.eligibility import is_public
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.lists import Lists
from sparkugc.retrieval.ranker import Ranker, Ranking
from sparkugc.retrieval.scan import Catalogue, Scorer, UserBatch

SUMMED_COLUMNS = ("item", "creator", "scored", "fallback", "bias", "vector", "audiences")


@dataclass(frozen=True)
class CreatorScorer(FactorScorer):
    """A user's own name and the creators whose work they know are left out."""

    def with_model(self, batch: UserBatch, partition: Partition) -> UserBatch:
        history, blocked = batch.history, batch.rows["blocked"]
        known = blocked.merged(history.rows, history.columns, "creator")
        batch = super().with_model(batch, partition)
        scored = batch.users["scored"] & (history.total(history.columns["events"]) > 0)
        return batch.with_users(scored=scored).with_rows(blocked=known, history=history.where(history.rows < 0))

    def prepared(self, lists: Lists, batch: UserBatch, catalogue: Catalogue) -> tuple[Scorer, UserBatch]:
        return self, batch


def creator_ranker(
    log: IndexedLog, scorer: FactorScorer, items: Blocks, user_vectors: Blocks, max_idle_days: float | None
) -> Ranker:
    """`items` are the blocks of a catalogue with vectors, in as many groups as there are partitions."""
    groups = group_count(log, 4 * scorer.width * min(log.users.count, log.items.count), False)
    summarise = partial(_summarise, groups, max_idle_days or inf)
    creators = log.run(summarise, log.run(_send_to_creators, items), log.only("users"))
    if log.has_audiences:
        creators = log.engine.run(_in_order, groups, creators)
    catalogue = share_catalogue(log, "creators", creators, groups)
    return Ranker(Ranking(CreatorScorer(scorer.width, scorer.device), ["creator"], catalogue.load), user_vectors)


def _send_to_creators(partition: Partition) -> Iterator[Block]:
    items = {name: column for name, column in partition["items"].items() if name in SUMMED_COLUMNS}
    items = select_rows(items, items["creator"] != NO_CREATOR)
    return partition.to_users("items", items, "creator")


def _summarise(groups: int, max_idle_days: float, partition: Partition) -> Iterator[Block]:
    """ln Σ_i exp(b_i + c·k_i) over a creator's items is, to first order in c, ln Σ exp(b_i) plus c times the
    mean of the k_i weighted by exp(b_i).

    A creator has an entry for their public items, and one for those together with each audience's. A list takes the
    best that its user may see.
    """
    items = partition["items"]
    items = select_rows(items, partition["users"]["idle"][items["creator"] - partition.first("user")] <= max_idle_days)
    section = items["audiences"].sum(axis=1) if "audiences" in items else np.zeros_like(items["item"])
    items = select_rows(items, order := np.lexsort((items["item"], section, items["creator"])))
    firsts = np.flatnonzero(np.diff(items["creator"], prepend=-1) | np.diff(section[order], prepend=0))
    entries, weight = select_rows(items, firsts), np.exp(items["bias"].astype(np.float64)) * items["scored"]
    creators, public = entries["creator"], np.flatnonzero(is_public(entries))
    private = np.flatnonzero(~is_public(entries) & (find(creators[public], creators) >= 0))

    def summed(values: Array) -> Array:
        sums = np.add.reduceat(values, firsts)
        sums[private] += sums[public[find(creators[public], creators[private])]]
        return sums

    total = summed(weight)
    divisor = np.where(total > 0, total, 1)
    ids = partition["users"]["user_id"].take(creators - partition.first("user"))
    rows = {
        **({name: entries[name] for name in ("item", "audiences")} if "audiences" in items else {"item": creators}),
        **dict.fromkeys(("item_id", "creator_id"), ids),
        "creator": creators,
        "shown": np.ones(len(creators), bool),
        "fallback": summed(items["fallback"]),
        "scored": total > 0,
        "bias": np.log(divisor).astype(np.float32),
        "vector": (summed(items["vector"] * weight[:, None]) / divisor[:, None]).astype(np.float32),
    }
    yield partition.block("items", rows, to=partition.number % groups)


def _in_order(group: int, inbox: list[Block]) -> Iterator[Block]:
    entries = joined(inbox)
    yield Block(group, "items", group, select_rows(entries, np.argsort(entries["item"])))
