"""From the merged parameters to a partition's tables: vectors for scoring, and the state for a later training."""

from collections.abc import Iterator

import numpy as np
import torch

from sparkugc.engine.blocks import Block, of_kind, one
from sparkugc.models.factors.owner import blank_rows
from sparkugc.models.factors.plan import Plan
from sparkugc.models.factors.rows import HeldRows, for_transport
from sparkugc.models.factors.state import state_blocks


def export_tables(plan: Plan, with_vectors: bool, partition: int, inbox: list[Block]) -> Iterator[Block]:
    layout = one(inbox, "layout")
    held = HeldRows(plan, layout, of_kind(inbox, "rows"), torch.device("cpu"))
    yield from state_blocks(held, layout)
    if not with_vectors:
        return
    users, items = layout["consumer.ids"], layout["item.ids"]
    queries, keys, biases = map(for_transport, held.factors(np.arange(len(users)), np.arange(len(items))))
    yield Block(partition, "item_vectors", partition, {"item": items, "vector": keys, "bias": biases})

    # The key and bias of an item of this creator's that nobody has consumed yet.
    blank = {
        name: blank_rows(table, np.zeros(len(users))) for name, table in held.tables.items() if table.side == "item"
    }
    keys, biases = map(for_transport, held.keys(held.values | blank, held.user_creator))
    has_history = held.assemble("consumer.touches", "consumer").numpy()[:-1, 1] > 0
    table = {"user": users, "consumer_vector": queries * has_history[:, None], "has_consumer_vector": has_history}
    yield Block(partition, "user_vectors", partition, table | {"creator_vector": keys, "creator_bias": biases})
