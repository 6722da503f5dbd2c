"""The lists that belong to no user: the fallback, and each item's neighbours."""

from collections.abc import Iterator

import numpy as np

from sparkugc.config.schema import Recommend
from sparkugc.data.log import Partition
from sparkugc.engine.blocks import Arrays, Block, joined, select_rows
from sparkugc.engine.engine import Shared
from sparkugc.engine.sparse import distinct_sorted, find
from sparkugc.retrieval.catalogue import item_rows
from sparkugc.retrieval.lists import finished_lists, impersonal_lists, offer_each, offer_ranking


def best_of_partition(chosen: Recommend, partition: Partition) -> Iterator[Block]:
    items = item_rows(partition)
    best = _best(chosen, select_rows(items, items["shown"]))
    yield partition.block("best", select_rows(best, np.argsort(best["item"])), to=0)


def fallback_rows(chosen: Recommend, partition: Partition) -> Iterator[Arrays]:
    """From every partition's best."""
    yield _best(chosen, partition["best"])


def similar_rows(chosen: Recommend, share: float, counted: Shared, partition: Partition) -> Iterator[Arrays]:
    """By the cosine of two items' consumers. A pair with fewer users behind it could show one person's history."""
    items, pairs = joined(counted.blocks()), partition["cooccurrence"]
    own, other = find(items["item"], pairs["item"]), find(items["item"], pairs["given_item"])
    # Counts from a `share` of the users are scaled up. max_age_days does not apply: an old item's neighbours are of
    # its own time, so it would be left with none.
    kept = (pairs["users"] >= round(chosen.similar_min_users / share)) & items["allowed"][own] & items["allowed"][other]
    own, other, consumers = own[kept], other[kept], items["panel_consumers"]
    scores = (pairs["users"][kept] / np.sqrt(consumers[own] * consumers[other])).astype(np.float32)
    anchors, rows = distinct_sorted(own)
    length = min(chosen.similar_items or 0, int(np.bincount(rows).max(initial=1)))
    lists = impersonal_lists(len(anchors), length, chosen.max_per_creator or 0)
    offer_each(lists, rows, other, items["creator"][other], scores)
    listed = finished_lists(lists)
    yield listed | {
        "item_id": items["item_id"].take(anchors[listed["row"]]),
        "similar_item_id": items["item_id"].take(listed["item"]),
    }


def _best(chosen: Recommend, items: Arrays) -> Arrays:
    lists = impersonal_lists(1, chosen.top_n, chosen.max_per_creator or 0)
    offer_ranking(lists, np.arange(1), items, items["fallback"], False)
    listed = finished_lists(lists)
    return select_rows(items, find(items["item"], listed["item"])) | {name: listed[name] for name in ("rank", "score")}
