"""Training on arrays in one process, with the steps and rounds that Spark runs. For tests and benchmarks."""

from functools import partial

import numpy as np

from sparkugc.engine.blocks import NO_ITEM, NO_USER, Array, Block, split_by_part
from sparkugc.engine.memory_exchange import InMemory
from sparkugc.models.factors.export import Role, export_factors, request_export
from sparkugc.models.factors.plan import Plan
from sparkugc.models.factors.rounds import Course, Training
from sparkugc.models.factors.shard import build_shard


def fit_arrays(
    plan: Plan,
    user: Array,
    item: Array,
    creator_of_item: Array,
    sim: Array,
    held_out: Array,
    exchange: InMemory | None = None,
) -> tuple[dict[Role, tuple[Array, Array]], Course]:
    """The vectors and biases of each role, by index."""
    users, items = np.arange(plan.users), np.arange(plan.items)
    common = items[:: plan.common_stride]
    prepared: list[Block] = []
    for part, rows in split_by_part(user, plan.partitions):
        shard_items = np.append(item[rows], common)
        shard = {
            "user": np.append(user[rows], np.full(len(common), NO_USER)),
            "item": shard_items,
            "creator": creator_of_item[shard_items],
            "weight": np.ones(len(shard_items)),
            "held_out": np.append(held_out[rows], np.zeros(len(common), bool)),
        }
        own_users, own_items = users[part :: plan.partitions], items[part :: plan.partitions]
        members = {
            "item": np.append(own_items, np.full(len(own_users), NO_ITEM)),
            "creator": np.append(creator_of_item[own_items], own_users),
        }
        similarity = Block(part, "similarity", part, {"user": own_users, "sim": sim[own_users]})
        prepared += [*build_shard(plan, part, shard), *request_export(plan, part, members), similarity]

    exchange = exchange or InMemory()
    training = Training(plan, exchange, prepared)
    rows_for_export = exchange.only(training.fit(), "rows")
    blocks = exchange.run(partial(export_factors, plan), rows_for_export, exchange.only(prepared, "layout"))
    width = blocks[0]["vector"].shape[1]
    sizes = {Role.CONSUMER: plan.users, Role.ITEM: plan.items, Role.CREATOR: plan.users}
    factors = {role: (np.zeros((size, width), np.float32), np.zeros(size, np.float32)) for role, size in sizes.items()}
    for block in blocks:
        vectors, biases = factors[Role[block.kind]]
        vectors[block["index"]], biases[block["index"]] = block["vector"], block["bias"]
    return factors, training.course
