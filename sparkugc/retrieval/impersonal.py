"""The fallback: the list that belongs to no user."""

from collections.abc import Iterator

import numpy as np

from sparkugc.config.schema import Recommend
from sparkugc.data.log import Partition
from sparkugc.engine.blocks import Arrays, Block, select_rows
from sparkugc.engine.sparse import find
from sparkugc.retrieval.catalogue import item_rows
from sparkugc.retrieval.lists import finished_lists, impersonal_lists, offer_ranking


def best_of_partition(chosen: Recommend, partition: Partition) -> Iterator[Block]:
    items = item_rows(partition)
    best = _best(chosen, select_rows(items, items["shown"]))
    yield partition.block("best", select_rows(best, np.argsort(best["item"])), to=0)


def fallback_rows(chosen: Recommend, partition: Partition) -> Iterator[Arrays]:
    """From every partition's best."""
    yield _best(chosen, partition["best"])


def _best(chosen: Recommend, items: Arrays) -> Arrays:
    lists = impersonal_lists(1, chosen.top_n, chosen.max_per_creator or 0)
    offer_ranking(lists, np.arange(1), items, items["fallback"], False)
    listed = finished_lists(lists)
    return select_rows(items, find(items["item"], listed["item"])) | {name: listed[name] for name in ("rank", "score")}
