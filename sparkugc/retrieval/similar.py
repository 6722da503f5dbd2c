"""Each item's neighbours, by their shared consumers and by their content."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from sparkugc.config.schema import Recommend
from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Array, Arrays, Block, joined, select_rows, stacked
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.selection import choose_best, offer_values
from sparkugc.engine.sparse import distinct_sorted, find
from sparkugc.retrieval.catalogue import item_rows
from sparkugc.retrieval.content import Documents, Vocabulary, likenesses, offer_by_terms
from sparkugc.retrieval.eligibility import as_memberships
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.lists import Lists, finished_lists, for_items, impersonal_lists, offer_each, offer_ranking
from sparkugc.retrieval.scan import ItemBlock, UserBatch

# Every item's content is compared with that of this many, the most trending.
MOST_COMPARED = 2**17
CANDIDATES_AT_ONCE = 2**21
COMPARED_COLUMNS = ("item", "item_id", "creator", "audiences")


def share_compared_items(log: IndexedLog, content: Blocks, trending: Blocks) -> Shared:
    inputs, chosen = (log.only("items", "item_ids"), content.only("content"), trending), Blocks()
    if log.items.count > MOST_COMPARED:
        chosen = log.engine.run(partial(choose_best, MOST_COMPARED), 1, log.run(_offer_compared, *inputs))
    return log.share(_describe_compared, *inputs, chosen)


def similar_rows(
    chosen: Recommend, share: float, counted: Shared, compared: Shared, partition: Partition
) -> Iterator[Arrays]:
    """Both measures run from 0 to 1, and either can make two items alike."""
    others = joined(counted.blocks())
    anchor, other, scores = _by_consumers(chosen, share, others, partition["cooccurrence"])
    if compared.loaders:
        pool = joined(compared.blocks())
        own, found, likeness = _by_content(chosen, pool, anchor, other, partition)
        keys, pair = np.unique(
            np.append(anchor, own).astype(np.int64) << 32 | np.append(other, found), return_inverse=True
        )
        unlike = np.ones(len(keys), np.float32)
        unlike[pair[: len(anchor)]] = 1 - scores
        # Squared, so that a chance word in common counts for little beside shared consumers.
        unlike[pair[len(anchor) :]] *= 1 - likeness.clip(0, 1) ** 2
        anchor, other, scores = (keys >> 32).astype(np.int32), keys.astype(np.int32), 1 - unlike
        both = stacked([{name: each[name] for name in COMPARED_COLUMNS if name in each} for each in (others, pool)])
        others = select_rows(both, np.unique(both["item"], return_index=True)[1])
    anchors, rows = distinct_sorted(anchor)
    length, place = min(chosen.similar_items or 0, int(np.bincount(rows).max(initial=1))), find(others["item"], other)
    lists = _lists_of(anchors - partition.first("item"), length, chosen, _by_place(others), partition)
    offer_each(lists, rows, place, others["creator"][place], scores)
    listed = finished_lists(lists)
    yield listed | {
        "item_id": partition["item_ids"]["item_id"].take(anchors[listed["row"]] - partition.first("item")),
        "similar_item_id": others["item_id"].take(listed["item"]),
    }


def _by_place(items: Arrays) -> Arrays:
    kept = {name: items[name] for name in ("creator", "audiences") if name in items}
    return kept | {"item": np.arange(len(items["item"]), dtype=np.int32)}


def _lists_of(anchors: Array, length: int, chosen: Recommend, items: Arrays, partition: Partition) -> Lists:
    """Whoever sees an item is sure to have its audiences, and no others."""
    held = partition["items"]
    memberships = as_memberships(held["audiences"][anchors]) if "audiences" in held else None
    return for_items(impersonal_lists(len(anchors), length, chosen.max_per_creator or 0, memberships), items)


def _by_consumers(chosen: Recommend, share: float, items: Arrays, pairs: Arrays) -> tuple[Array, Array, Array]:
    """Pairs of items, and the cosine of their consumers. A pair of fewer users could show a person's history."""
    own, other = find(items["item"], pairs["item"]), find(items["item"], pairs["given_item"])
    # Counts from a `share` of the users are scaled up. max_age_days does not apply: an old item's neighbours are of
    # its own time, so it would be left with none.
    kept = (pairs["users"] >= round(chosen.similar_min_users / share)) & items["allowed"][own] & items["allowed"][other]
    consumers = items["panel_consumers"]
    scores = (pairs["users"][kept] / np.sqrt(consumers[own[kept]] * consumers[other[kept]])).astype(np.float32)
    return pairs["item"][kept], pairs["given_item"][kept], scores


def _by_content(
    chosen: Recommend, pool: Arrays, anchor: Array, other: Array, partition: Partition
) -> tuple[Array, Array, Array]:
    """Distinct pairs of an item here and one of the pool's, the given ones among them, with their likeness."""
    vocabulary, first = Vocabulary.of(pool["tokens"]), partition.first("item")
    documents = Documents.of(pool, vocabulary).balanced(vocabulary)
    items = _by_place(pool)
    # The two searches each see a part of the likeness, and both find the item itself.
    length, own = 2 * min(chosen.similar_items or 0, len(pool["item"])) + 2, np.flatnonzero(_has_content(partition))
    pieces = []
    for some in np.array_split(own, len(own) * length // CANDIDATES_AT_ONCE + 1):
        queries, rows = (
            Documents.of(select_rows(partition["content"], some), vocabulary).balanced(vocabulary),
            np.arange(len(some)),
        )
        by_terms, by_vector, trending = (
            _lists_of(some, size, chosen, items, partition) for size in (length, length, length // 2)
        )
        if len(pool["item"]):
            # Of the items that share a common term, the most trending are searched.
            priors = 1e-6 * np.argsort(np.argsort(pool["fallback"], kind="stable")) / len(pool["item"])
            offer_by_terms(by_terms, rows, queries.matrix(vocabulary), documents, items, priors)
            askers = UserBatch({"user": rows, "vector": queries.vector, "scored": queries.vector.any(axis=1)}, {})
            block = ItemBlock(items | {"vector": documents.vector, "bias": np.zeros(len(priors), np.float32)}, {})
            FactorScorer(documents.vector.shape[1]).offer(by_vector, askers, block)
            offer_ranking(trending, rows, items, pool["fallback"], False)
        found = [finished_lists(each) for each in (by_terms, by_vector, trending)]
        found.append({"row": find(some + first, anchor), "item": find(pool["item"], other)})
        keys = np.unique(np.concatenate([each["row"].astype(np.int64) << 32 | each["item"] for each in found]))
        row, place = (keys[keys >= 0] >> 32).astype(np.int32), keys[keys >= 0].astype(np.int32)
        pairs = {
            "own": some[row] + first,
            "other": pool["item"][place],
            "likeness": likenesses(queries, row, documents, place),
        }
        pieces.append(select_rows(pairs, pairs["own"] != pairs["other"]))
    pairs = stacked(pieces)
    return pairs["own"], pairs["other"], pairs["likeness"]


def _has_content(partition: Partition) -> Array:
    """And is allowed."""
    content = partition["content"]
    return (content["tokens"].any(axis=1) | content["vector"].any(axis=1)) & partition["items"]["allowed"]


def _offer_compared(partition: Partition) -> Iterator[Block]:
    scores = np.where(_has_content(partition), partition["fallback"]["fallback"], -np.inf)
    yield offer_values(partition.number, scores[:, None], partition["items"].get("audiences"))


def _describe_compared(partition: Partition) -> Iterator[Block]:
    is_compared = _has_content(partition)
    for selection in partition.received("chosen"):
        is_compared = selection["chosen"][:, 0]
    yield partition.block("items", select_rows(item_rows(partition) | partition["content"], is_compared))
