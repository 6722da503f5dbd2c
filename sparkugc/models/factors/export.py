"""From the merged parameters to what scoring needs: a query for each user, a key and bias for each item."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from sparkugc.engine.blocks import NO_ITEM, Array, Arrays, Block, of_kind
from sparkugc.engine.sparse import pair_order
from sparkugc.models.factors.plan import Plan
from sparkugc.models.factors.shard import lay_out, request_rows

if TYPE_CHECKING:
    from torch import Tensor


class Role(IntEnum):
    CONSUMER = 0
    ITEM = 1
    # The key and bias of an item of this creator's that nobody has consumed yet.
    CREATOR = 2


def request_export(plan: Plan, part: int, members: Arrays) -> Iterator[Block]:
    """`members` has `item` and `creator` for the part's items, and NO_ITEM with each of its users."""
    order = pair_order(members["item"], members["creator"])
    item, creator = members["item"][order], members["creator"][order]
    is_item = item != NO_ITEM
    layout = lay_out(creator[~is_item], item[is_item], creator[is_item], with_users_creator_rows=True)
    yield Block(part, "layout", part, layout)
    yield from request_rows(plan, part, "export", layout, {})


def export_factors(plan: Plan, part: int, inbox: Iterable[Block]) -> Iterator[Block]:
    import torch

    from sparkugc.models.factors.owner import blank_rows
    from sparkugc.models.factors.rows import HeldRows

    blocks = list(inbox)
    (layout,) = of_kind(blocks, "layout")
    held = HeldRows(plan, layout, of_kind(blocks, "rows"), torch.device("cpu"))
    users, items = layout["consumer.ids"], layout["item.ids"]
    consumers = np.flatnonzero(held.assemble("consumer.touches", "consumer").numpy()[:-1, 1])
    queries, keys, biases = held.factors(consumers, np.arange(len(items)))
    yield _factors(part, Role.CONSUMER, users[consumers], queries, torch.zeros(len(queries)))
    yield _factors(part, Role.ITEM, items, keys, biases)

    blank = {
        name: blank_rows(table, np.zeros(len(users))) for name, table in held.tables.items() if table.side == "item"
    }
    yield _factors(part, Role.CREATOR, users, *held.keys(held.values | blank, held.user_creator))


def _factors(part: int, role: Role, indices: Array, vectors: "Tensor", biases: "Tensor") -> Block:
    arrays = {"role": np.full(len(indices), role, np.int32), "index": indices}
    return Block(part, role.name, part, arrays | {"vector": vectors.numpy(), "bias": biases.numpy()})
