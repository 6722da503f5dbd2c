"""An owner's rows and their optimizer's memory as tables by index, from which a later training starts.

A row of a table is its side's parameters and memories side by side. An item's ends with its consumers.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sparkugc.engine.blocks import Array, Block, of_kind
from sparkugc.models.factors.equations import Side
from sparkugc.models.factors.optimizers import OPTIMIZERS
from sparkugc.models.factors.plan import STATE_TABLES, Plan


def state_blocks(plan: Plan, part: int, state: dict[str, Tensor], consumers: Array) -> Iterator[Block]:
    for kind, sides in STATE_TABLES.items():
        if columns := [state[label].numpy() for label in _labels(plan, sides)]:
            rows = np.column_stack(columns + [consumers.astype(np.float32)] * ("item" in sides))
            index = np.arange(len(rows), dtype=np.int32) * plan.partitions + part
            yield Block(part, kind, part, {"index": index, "state": rows})


def resume(plan: Plan, state: dict[str, Tensor], consumers: Array, inbox: list[Block]) -> None:
    """Put the stored rows in place of the blank ones. An item that has lost all its consumers stays blank."""
    optimizer, tables = OPTIMIZERS[plan.optimizer](plan.learning_rate), plan.model.tables()
    for kind, sides in STATE_TABLES.items():
        for block in of_kind(inbox, kind):
            places, rows = block["index"].astype(np.int64) // plan.partitions, block["state"]
            if "item" in sides:
                places, rows = places[consumers[places] > 0], rows[consumers[places] > 0]
            stored, at, first = torch.from_numpy(rows), torch.from_numpy(places), 0
            for label in _labels(plan, sides):
                values = stored[:, first : first + state[label].shape[1]]
                first += values.shape[1]
                if label not in tables:
                    optimizer.resume(values)
                elif tables[label].start == "popularity":
                    # A bias follows the change in its item's popularity at once, which would take epochs to learn.
                    values = values + state[label][at] - torch.log(stored[:, -1:] + 0.5)
                state[label][at] = values


def _labels(plan: Plan, sides: tuple[Side, ...]) -> list[str]:
    names = [name for name, table in plan.model.tables().items() if table.side in sides]
    return [label for name in names for label in (name, f"{name}.memory")]
