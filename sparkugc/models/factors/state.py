"""Rows with their optimizer's memory as tables by index, from which a later training starts."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sparkugc.engine.blocks import Array, Block, of_kind
from sparkugc.models.factors.optimizers import OPTIMIZERS
from sparkugc.models.factors.plan import STATE_TABLES, Plan
from sparkugc.models.factors.rows import HeldRows
from sparkugc.models.factors.state_layout import state_tables


def state_blocks(held: HeldRows, layout: Block) -> Iterator[Block]:
    """For the users and items of one of the log's partitions. The first also has the rows that all share."""
    indices = {
        "user_state": ("user", "consumer.ids"),
        "item_state": ("item", "item.ids"),
        "shared_state": ("row", "model.ids"),
    }
    for kind, (index, ids) in indices.items():
        columns = []
        for name, table in state_tables(held.plan.model, kind).items():
            rows = held.user_creator if table.side == "creator" else slice(-1)
            columns += [held.values[name].numpy()[rows], held.assemble(f"{name}.memory", table.side).numpy()[rows]]
        if kind == "item_state":
            columns.append(held.assemble("item.touches", "item").numpy()[:-1, 1])
        if columns and (kind != "shared_state" or not layout.to):
            yield Block(layout.to, kind, layout.to, {index: layout[ids], "state": np.column_stack(columns)})


def resume(plan: Plan, state: dict[str, Tensor], consumers: Array, inbox: list[Block]) -> None:
    """Put the stored rows in place of the blank ones. An item that has lost all its consumers stays blank."""
    optimizer, tables = OPTIMIZERS[plan.optimizer](plan.learning_rate), plan.model.tables()
    for kind, sides in STATE_TABLES.items():
        for block in of_kind(inbox, kind):
            places, rows = block["index"].astype(np.int64) // plan.partitions, block["state"]
            if "item" in sides:
                places, rows = places[consumers[places] > 0], rows[consumers[places] > 0]
            stored, at, first = torch.from_numpy(rows), torch.from_numpy(places), 0
            for label in (label for name in state_tables(plan.model, kind) for label in (name, f"{name}.memory")):
                values = stored[:, first : first + state[label].shape[1]]
                first += values.shape[1]
                if label not in tables:
                    optimizer.resume(values)
                elif tables[label].start == "popularity":
                    # A bias follows the change in its item's popularity at once, which would take epochs to learn.
                    values = values + state[label][at] - torch.log(stored[:, -1:] + 0.5)
                state[label][at] = values
