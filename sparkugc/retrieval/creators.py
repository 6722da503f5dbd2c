"""Creators to follow: a ranking in which each creator stands for all their items that may be shown."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import NO_CREATOR, Arrays, Block, select_rows
from sparkugc.engine.engine import Blocks
from sparkugc.engine.sparse import Ragged, pair_order, row_starts
from sparkugc.retrieval.catalogue import group_count, share_catalogue
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.ranker import Ranker, Ranking
from sparkugc.retrieval.scan import Audience


@dataclass(frozen=True)
class CreatorScorer(FactorScorer):
    """A user's own name and the creators whose work they know are left out."""

    def with_model(self, audience: Audience, partition: Partition) -> Audience:
        history = audience.history
        rows, creator = history.rows, history.columns["creator"]
        # Someone who knows only items without a creator still has a vector: their own name is a history of one.
        creator = np.where(creator == NO_CREATOR, audience.users["user"][rows], creator)
        keys, places = np.unique(rows.astype(np.int64) << 32 | creator, return_inverse=True)
        known: Arrays = {"item": keys.astype(np.int32), "events": np.bincount(places, history.columns["events"])}
        return super().with_model(
            audience.with_rows(history=Ragged(row_starts(keys >> 32, len(audience)), known)), partition
        )


def creator_ranker(log: IndexedLog, scorer: FactorScorer, items: Blocks, user_vectors: Blocks) -> Ranker:
    """`items` are the blocks of a catalogue with vectors, in as many groups as there are partitions."""
    groups = group_count(log, 4 * scorer.width * min(log.users.count, log.items.count), False)
    creators = log.run(partial(_summarise, groups), log.run(_send_to_creators, items), log.only("users"))
    catalogue = share_catalogue(log, "creators", creators, groups)
    return Ranker(Ranking(CreatorScorer(scorer.width, scorer.device), ["creator"], catalogue.load), user_vectors)


def _send_to_creators(partition: Partition) -> Iterator[Block]:
    items = {name: partition["items"][name] for name in ("item", "creator", "scored", "fallback", "bias", "vector")}
    items = select_rows(items, items["creator"] != NO_CREATOR)
    return partition.to_users("items", items, "creator")


def _summarise(groups: int, partition: Partition) -> Iterator[Block]:
    """ln Σ_i exp(b_i + c·k_i) over a creator's items is, to first order in c, ln Σ exp(b_i) plus c times the
    mean of the k_i weighted by exp(b_i)."""
    items = partition["items"]
    items = select_rows(items, pair_order(items["creator"], items["item"]))
    creators, firsts = np.unique(items["creator"], return_index=True)
    weight = np.exp(items["bias"].astype(np.float64)) * items["scored"]
    total = np.add.reduceat(weight, firsts)
    divisor = np.where(total > 0, total, 1)
    ids = partition["users"]["user_id"].take(creators - partition.first("user"))
    rows = {
        **dict.fromkeys(("item", "creator"), creators),
        **dict.fromkeys(("item_id", "creator_id"), ids),
        "shown": np.ones(len(creators), bool),
        "fallback": np.add.reduceat(items["fallback"], firsts),
        "scored": total > 0,
        "bias": np.log(divisor).astype(np.float32),
        "vector": (np.add.reduceat(items["vector"] * weight[:, None], firsts) / divisor[:, None]).astype(np.float32),
    }
    yield partition.block("items", rows, to=partition.number % groups)
