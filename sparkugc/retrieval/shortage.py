"""Whether some items are enough to fill every list."""

import numpy as np

from sparkugc.data.log import Partition
from sparkugc.engine.blocks import NO_CREATOR, Array, Arrays
from sparkugc.engine.heaps import EMPTY
from sparkugc.engine.sparse import Ragged, find
from sparkugc.retrieval.eligibility import is_public
from sparkugc.retrieval.lists import offer_ranking
from sparkugc.retrieval.scan import ListOptions, UserBatch, new_lists

USERS_AT_ONCE = 4096


def count_short_lists(options: ListOptions, items: Arrays, partition: Partition) -> int:
    """Of the partition's targets. The items hold some of every section, so a user who has none would gain nothing."""
    if "groups" in partition["targets"]:
        return len(partition["targets"]["user"])
    creators = items["creator"][is_public(items)]
    if not len(rows := np.flatnonzero(_fewest_eligible(creators, options.cap, partition) < options.top_n)):
        return 0
    batch, count = UserBatch.of(partition), 0
    if "memberships" in batch.rows and not len(creators):
        rows = rows[batch.rows["memberships"].lengths[rows] > 0]
    for some in np.array_split(rows, len(rows) // USERS_AT_ONCE + 1):
        lists = new_lists(batch.take(some), options)
        offer_ranking(lists, np.arange(len(some)), items, np.zeros(len(items["item"]), np.float32), False)
        count += int(np.count_nonzero(lists.heaps[:, 0] == EMPTY))
    return count


def _fewest_eligible(creator: Array, cap: int, partition: Partition) -> Array:
    """A bound for each target from public items by these creators, which spares nearly all of them a trial."""
    targets, (creators, places) = partition["targets"], np.unique(creator, return_counts=True)
    places = np.append(np.where(creators == NO_CREATOR, places, np.minimum(places, cap or len(creator))), 0)
    blocked = Ragged(targets["blocked_starts"], {}).total(places[find(creators, targets["blocked"])])
    consumed = np.append(sum(np.diff(partition[kind]["starts"]) for kind in ("pairs", "hidden")), 0)
    lost = consumed[np.minimum(targets["user"] - partition.first("user"), len(consumed) - 1)]
    cooled = sum(np.diff(each["starts"]).max(initial=0) for each in partition.received("cooled"))
    return places.sum() - (lost + cooled + blocked + places[find(creators, targets["user"])])
