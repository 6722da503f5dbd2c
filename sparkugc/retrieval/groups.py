"""A feed's groups for each user: those in which they have been most active, and then the site's busiest.

A group counts only if it has an item that the user's list may hold.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import NO_CREATOR, NOBODY, Array, Arrays, Block, joined, select_rows, stacked
from sparkugc.engine.compiled import compiled
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.sparse import distinct_sorted, find, pair_order, places_in_rows, row_starts
from sparkugc.retrieval.eligibility import Eligibility, is_eligible
from sparkugc.retrieval.lists import finished_lists, impersonal_lists, offer_ranking
from sparkugc.retrieval.scan import AUDIENCE_KINDS, UserBatch

# Interests move more slowly than posts do.
HALF_LIFE_DAYS = 90
# Beyond those that are asked for, since the user may have exhausted some, or left them.
SPARE_GROUPS = 16


def group_activity(feed: int, log: IndexedLog, popularity: Blocks, kept: Blocks) -> Blocks:
    """Rows of `user`, group `key` and `weight` in the users' partitions, without the `kept` items if there are any."""
    inputs = log.only("items", "feed_items"), popularity.only("consumption", "consumers"), kept.only("kept")
    return log.run(partial(_send_activity, feed), *inputs)


def older_groups(feed: int, count: int, log: IndexedLog, popularity: Blocks, kept: Blocks) -> Blocks:
    """What a condensed log needs of the activity on the items that it drops."""
    return log.run(partial(_keep_strongest, feed, count + SPARE_GROUPS), group_activity(feed, log, popularity, kept))


def with_groups(count: int, days_since: float, log: IndexedLog, activity: Blocks, trending: Blocks) -> IndexedLog:
    """A feed's log, whose targets then have their `groups`. Any `older_groups` in the activity are this old."""
    items = log.share(_describe_shown, log.only("items"), trending)
    chosen = log.keep("groups", partial(_choose, count, days_since, items), log.only(*AUDIENCE_KINDS), activity)
    return log.replacing("targets", chosen)


def _send_activity(feed: int, partition: Partition) -> Iterator[Block]:
    items, pairs = partition["items"], partition["consumption"]
    keys, group = np.unique(partition[f"feed_items/{feed}"]["key"], return_inverse=True)
    made = np.flatnonzero(items["creator"] != NO_CREATOR)
    place, user = np.append(pairs["place"], made), np.append(partition["consumers"]["user"], items["creator"][made])
    weight = np.append(pairs["weight"], np.ones(len(made)))
    if partition.log.has_times:
        weight *= np.exp2(-np.append(pairs["age"], items["age"][made]) / HALF_LIFE_DAYS)
    counted = ((keys[group] != NOBODY) & ~partition.look_up("kept", "item")["known"])[place]
    sums = _summed(user[counted], group[place[counted]], weight[counted])
    return partition.to_users("activity", sums | {"key": keys[sums["key"]]})


def _summed(user: Array, key: Array, weight: Array) -> Arrays:
    """By user and key, which is a small number."""
    order = pair_order(user, key)
    firsts = np.flatnonzero(np.diff(user[order], prepend=-1) | np.diff(key[order], prepend=-1))
    sums = np.add.reduceat(weight[order], firsts).astype(np.float32)
    return {"user": user[order[firsts]], "key": key[order[firsts]], "weight": sums}


def _strongest(count: int, activity: Arrays) -> Arrays:
    """By user, the strongest first."""
    keys, group = np.unique(activity["key"], return_inverse=True)
    sums = _summed(activity["user"], group, activity["weight"])
    sums = select_rows(sums, np.lexsort((-sums["weight"], sums["user"])))
    return select_rows(sums | {"key": keys[sums["key"]]}, places_in_rows(sums["user"]) < count)


def _keep_strongest(feed: int, count: int, partition: Partition) -> Iterator[Block]:
    yield partition.block(f"older_groups/{feed}", _strongest(count, partition["activity"]))


def _describe_shown(partition: Partition) -> Iterator[Block]:
    items = {name: partition["items"][name] for name in ("creator", "audiences")} | {"item": partition.indices("item")}
    items["fallback"] = partition["fallback"]["fallback"]
    yield partition.block("items", select_rows(items, partition["items"]["shown"]))


def _choose(count: int, days_since: float, shared: Shared, partition: Partition) -> Iterator[Block]:
    batch, items = UserBatch.of(partition), joined(shared.blocks())
    items = select_rows(items, np.argsort(items["audiences"][:, 0], kind="stable"))
    keys, firsts, group = np.unique(items["audiences"][:, 0], return_index=True, return_inverse=True)
    # From here on the question is who may see an item, whatever its group.
    items = items | {"audiences": items["audiences"][:, 1:]} if items["audiences"].shape[1] > 1 else _public(items)
    rules, tried = batch.eligibility.for_items(items), count + SPARE_GROUPS

    older = [
        each.arrays | {"weight": each["weight"] * np.float32(2 ** (-days_since / HALF_LIFE_DAYS))}
        for each in partition.received("older_groups")
    ]
    activity = stacked([partition["activity"], *older])
    strongest = _strongest(tried, select_rows(activity, find(keys, activity["key"]) >= 0))
    own = batch.with_table("own", strongest | {"place": np.arange(len(strongest["user"]))}, "place").rows["own"]
    busy = _busiest(batch, tried, items, group)
    row, wanted = np.append(own.rows, busy["row"]), np.append(find(keys, own.columns["key"]), busy["group"])
    chosen = np.full((len(batch), count), -1, np.int32)
    _first_available(
        chosen, rules, row_starts(row, len(batch)), wanted[np.argsort(row, kind="stable")],
        np.append(firsts, len(group)), items["item"], items["creator"],
    )  # fmt: skip
    # A ranking is made for each column.
    chosen = chosen[:, : max(np.count_nonzero((chosen >= 0).any(axis=0)), 1)]
    yield partition.block("targets", partition["targets"] | {"groups": np.append(keys, NOBODY)[chosen]})


def _public(items: Arrays) -> Arrays:
    return {name: column for name, column in items.items() if name != "audiences"}


def _busiest(batch: UserBatch, count: int, items: Arrays, group: Array) -> Arrays:
    """Each `row`'s groups in order, by the fallback scores of the items that share their audiences too."""
    combined = group + (items["audiences"].sum(axis=1) << 1) * len(group) if "audiences" in items else group
    entry = distinct_sorted(combined)[1]
    firsts = np.unique(entry, return_index=True)[1]
    # With its group for its creator, a cap of 1 lists each group once.
    entries = select_rows(items, firsts) | {
        "item": np.arange(len(firsts), dtype=np.int32),
        "creator": group[firsts].astype(np.int32),
    }
    lists = impersonal_lists(len(batch), min(count, int(group.max(initial=0)) + 1), 1, batch.rows.get("memberships"))
    scores = np.bincount(entry, items["fallback"], len(firsts)).astype(np.float32)
    offer_ranking(lists, np.arange(len(batch)), entries, scores, False)
    listed = finished_lists(lists)
    return {"row": listed["row"], "group": group[firsts[listed["item"]]]}


@compiled
def _first_available(
    chosen: Array, rules: Eligibility, starts: Array, wanted: Array, group_starts: Array, items: Array, creators: Array
) -> None:
    last_row = np.full(len(group_starts), -1)
    for row in range(len(chosen)):
        count = 0
        for group in wanted[starts[row] : starts[row + 1]]:
            if count < chosen.shape[1] and last_row[group] != row:
                last_row[group] = row
                for place in range(group_starts[group], group_starts[group + 1]):
                    if is_eligible(rules, row, items[place], creators[place]):
                        chosen[row, count] = group
                        count += 1
                        break
