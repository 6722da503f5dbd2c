"""The fallback: the list that belongs to no user. A feed with groups has one for each."""

from collections.abc import Iterator

import numpy as np

from sparkugc.data.log import Partition
from sparkugc.engine.blocks import Arrays, Block, select_rows
from sparkugc.engine.sparse import find
from sparkugc.retrieval.catalogue import item_rows
from sparkugc.retrieval.eligibility import as_memberships
from sparkugc.retrieval.lists import finished_lists, impersonal_lists, offer_ranking
from sparkugc.retrieval.scan import ListOptions


def best_of_partition(options: ListOptions, partition: Partition) -> Iterator[Block]:
    items = item_rows(partition)
    best = _best(options, select_rows(items, items["shown"]))
    yield partition.block("best", select_rows(best, np.argsort(best["item"])), to=0)


def fallback_rows(options: ListOptions, partition: Partition) -> Iterator[Arrays]:
    """From every partition's best."""
    yield _best(options, partition["best"])


def _best(options: ListOptions, items: Arrays) -> Arrays:
    if "feed_group" in items:
        groups, sizes = np.unique(items["audiences"][:, 0], return_counts=True)
        length = min(options.top_n, int(sizes.max(initial=1)))
        lists = impersonal_lists(len(groups), length, options.cap, as_memberships(groups[:, None]))
    else:
        lists = impersonal_lists(1, options.top_n, options.cap)
    offer_ranking(lists, np.arange(len(lists.heaps)), items, items["fallback"], False)
    listed = finished_lists(lists)
    return select_rows(items, find(items["item"], listed["item"])) | {name: listed[name] for name in ("rank", "score")}
