"""Training on arrays in one process, with the steps and rounds that Spark runs. For tests and benchmarks."""

from functools import partial

import numpy as np

from sparkugc.numeric.blocks import Array, Block, split_by_part
from sparkugc.training.export import NO_ITEM, Role, export_factors, request_export
from sparkugc.training.plan import Plan
from sparkugc.training.rounds import Course, InMemory, Training
from sparkugc.training.shard import build_shard


def fit_arrays(
    plan: Plan, user: Array, item: Array, creator_of_item: Array, sim: Array, held_out: Array
) -> tuple[dict[Role, tuple[Array, Array]], Course]:
    """The vectors and biases of each role, by index."""
    pairs = {"user": user, "item": item, "creator": creator_of_item[item], "held_out": held_out}
    users, items = np.arange(plan.users), np.arange(plan.items)
    members = {"item": np.append(items, np.full(plan.users, NO_ITEM)), "creator": np.append(creator_of_item, users)}
    prepared = []
    for step, columns, keys in ((build_shard, pairs, user), (request_export, members, np.append(items, users))):
        for part, rows in split_by_part(keys, plan.partitions):
            if len(rows):
                prepared += step(plan, part, {name: column[rows] for name, column in columns.items()})
    for part, rows in split_by_part(users, plan.partitions):
        prepared.append(Block(part, "similarity", part, {"user": rows, "sim": sim[rows]}))

    exchange = InMemory()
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
