"""One partition's users and their pairs, renumbered to the parameter rows that it holds."""

from collections.abc import Iterator, Mapping

import numpy as np

from sparkugc.engine.blocks import NO_CREATOR, NO_USER, Array, Arrays, Block, report, split_by_part
from sparkugc.engine.sparse import distinct_sorted, find, pair_order, row_starts
from sparkugc.models.factors.equations import Side
from sparkugc.models.factors.plan import Plan

SIDES: tuple[Side, ...] = ("consumer", "creator", "item", "model")
# Those whose rows are held by the partitions that happen to meet them.
SHARED_SIDES: tuple[Side, ...] = ("item", "creator")

# A shorter history gives up nothing for validation: the rest would say too little about its user.
SHORTEST_VALIDATED_HISTORY = 3


def build_shard(plan: Plan, part: int, rows: Arrays) -> Iterator[Block]:
    """The shard, its requests to the owners of the rows that it uses, and its creators' pull.

    `rows` has the columns `user`, `item`, `creator`, `weight` and `held_out`: the partition's pairs, and the
    common items with NO_USER.
    """
    items, item = distinct_sorted(rows["item"])
    creator_of_item = np.empty(len(items), np.int32)
    creator_of_item[item] = rows["creator"]
    order = pair_order(rows["user"], rows["item"])[np.count_nonzero(rows["user"] == NO_USER) :]
    if not len(order):
        return
    item = item[order]
    users, user = distinct_sorted(rows["user"][order])
    held_out = rows["held_out"][order] & (np.bincount(user)[user] >= SHORTEST_VALIDATED_HISTORY)
    layout = lay_out(users, items, creator_of_item, plan.model.query_reads_creator_row)

    def touches(user: Array, item: Array) -> dict[Side, Array]:
        creator = layout["item_creator"][item]
        if plan.model.query_reads_creator_row:
            creator = np.concatenate([creator, layout["user_creator"][user]])
        return {
            "consumer": np.bincount(user, minlength=len(users)),
            "creator": np.bincount(creator[creator != NO_CREATOR], minlength=len(layout["creator.ids"])),
            "item": np.bincount(item, minlength=len(items)),
            "model": np.array([len(user)]),
        }

    # The first row counts the training part; the second, all pairs, for the closing round.
    trained, everything = touches(user[~held_out], item[~held_out]), touches(user, item)
    counts = {side: np.stack([trained[side], everything[side]]).astype(np.int32) for side in SIDES}
    own = {"starts": row_starts(user, len(users)), "item": item.astype(np.int32), "held_out": held_out}
    own["weight"] = rows["weight"][order].astype(np.float32)
    yield Block(part, "shard", part, layout | own)
    yield from request_rows(plan, part, "request", layout, counts)
    yield report("shard", part, pairs=len(user), **_loyalty(user[~held_out], layout["item_creator"][item[~held_out]]))


def lay_out(users: Array, items: Array, creator_of_item: Array, with_users_creator_rows: bool) -> Arrays:
    """The rows that a task holds on each side, and which creator row each item and user reads."""
    creators = distinct_sorted(creator_of_item[creator_of_item != NO_CREATOR])[0]
    if with_users_creator_rows:
        creators = np.union1d(creators, users)
    held = {"consumer": users, "creator": creators, "item": items, "model": np.zeros(1)}
    return {
        "item_creator": find(creators, creator_of_item),
        "user_creator": find(creators, users),
        **{f"{side}.ids": ids.astype(np.int32) for side, ids in held.items()},
    }


def request_rows(plan: Plan, part: int, kind: str, layout: Arrays, counts: Mapping[Side, Array]) -> Iterator[Block]:
    by_owner = {side: dict(split_by_part(layout[f"{side}.ids"], plan.partitions)) for side in SIDES}
    for owner in range(plan.partitions):
        request = {f"{side}.places": layout[f"{side}.ids"][by_owner[side][owner]] // plan.partitions for side in SIDES}
        request |= {f"{side}.counts": count[:, by_owner[side][owner]] for side, count in counts.items()}
        yield Block(owner, kind, part, request)


def _loyalty(user: Array, creator: Array) -> Arrays:
    """How many pairs share their creator with another of the same user's, and how many would by chance."""
    user, creator = user[creator != NO_CREATOR], creator[creator != NO_CREATOR]
    ties, repeats = np.unique(user.astype(np.int64) << 32 | creator, return_counts=True)
    length = np.bincount(user)[ties >> 32]
    share_among_others = (np.bincount(creator)[ties & 0xFFFFFFFF] - repeats) / np.maximum(len(user) - length, 1)
    return {
        "attributed": np.array(len(user)),
        "loyal": np.sum(repeats[repeats > 1]),
        "loyal_by_chance": repeats @ (1 - (1 - share_among_others) ** (length - 1)),
    }
