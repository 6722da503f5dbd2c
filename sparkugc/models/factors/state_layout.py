"""A row of a state table: its sides' parameters and their optimizer's memories, side by side.

An item's ends with its consumers. Nothing here imports torch, so that ranking can read the parameters.
"""

import numpy as np

from sparkugc.engine.blocks import Array, Arrays, Block, of_kind
from sparkugc.engine.sparse import look_up
from sparkugc.models.factors.equations import FactorModel, Table
from sparkugc.models.factors.plan import STATE_TABLES


def state_tables(model: FactorModel, kind: str) -> dict[str, Table]:
    return {name: table for name, table in model.tables().items() if table.side in STATE_TABLES[kind]}


def parameters(model: FactorModel, kind: str, inbox: list[Block], wanted: Array) -> Arrays:
    """Of each wanted user or item. One that the state lacks has those of one without any pair."""
    tables, is_item = state_tables(model, kind), kind == "item_state"
    widths = [table.width for table in tables.values()]
    width = (
        max((block["state"].shape[1] for block in of_kind(inbox, kind)), default=0)
        or sum(widths) + len(widths) + is_item
    )
    stored = look_up(inbox, kind, "item" if is_item else "user", wanted, state=np.zeros(width, np.float32))
    # A memory is one number, and as many again for each parameter as the optimizer has moments.
    moments = (width - is_item - len(widths)) // sum(widths) - 1
    found, first = {}, 0
    for name, table in tables.items():
        found[name] = stored["state"][:, first : first + table.width]
        first += (1 + moments) * table.width + 1
        if table.start == "popularity":
            found[name][~stored["known"]] = np.log(0.5)
    return found
