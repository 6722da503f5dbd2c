"""The parameter rows that one task holds, between the owners' blocks and the model's equation."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from sparkugc.engine.blocks import Array, Block, split_by_part
from sparkugc.models.factors.equations import Rows, Side
from sparkugc.models.factors.indexing import add_to, blank, take
from sparkugc.models.factors.plan import Plan
from sparkugc.models.factors.shard import SIDES


def for_transport(values: Tensor) -> Array:
    """Vectors travel in half precision. Moving them costs about as much as training them."""
    return (values.half() if values.shape[1:].numel() > 1 else values).cpu().numpy()


class HeldRows:
    """Every table has a spare last row that stays zero, which stands for a missing creator."""

    def __init__(self, plan: Plan, layout: Block, received: list[Block], device: torch.device) -> None:
        self.plan, self.device, self._received = plan, device, received
        self.tables = plan.model.tables()
        self.counts = {side: len(layout[f"{side}.ids"]) for side in SIDES}
        self._places = {
            side: [torch.from_numpy(chosen) for _, chosen in split_by_part(layout[f"{side}.ids"], plan.partitions)]
            for side in SIDES
        }
        self.item_creator = layout["item_creator"].astype(np.int64) % (self.counts["creator"] + 1)
        self.user_creator = layout["user_creator"].astype(np.int64) % (self.counts["creator"] + 1)
        self.values = {name: self.assemble(name, table.side).to(device) for name, table in self.tables.items()}

    def assemble(self, label: str, side: Side) -> Tensor:
        whole = blank(self.counts[side] + 1, self._received[0][label].shape[1])
        for block, places in zip(self._received, self._places[side], strict=True):
            add_to(whole, places, torch.from_numpy(block[label]).float())
        return whole

    def send_back(self, part: int, memories: Mapping[str, Tensor], strides: Mapping[Side, Tensor]) -> Iterator[Block]:
        """On the sides in `strides`, each row's change since it arrived is multiplied by its stride."""
        for owner in range(self.plan.partitions):
            arrays = {}
            for name, table in self.tables.items():
                places = self._places[table.side][owner].to(self.device)
                rows = take(self.values[name], places)
                if table.side in strides:
                    arrived = self.tensor(self._received[owner][name]).float()
                    rows = arrived.lerp_(rows, take(strides[table.side].to(self.device), places))
                arrays[name] = for_transport(rows)
                arrays[f"{name}.memory"] = take(memories[name], places).cpu().numpy()
            yield Block(owner, "trained", part, arrays)

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def factors(self, users: Array, items: Array) -> tuple[Tensor, Tensor, Tensor]:
        """The queries of these users, and the keys and biases of these items."""
        chosen = {"consumer": self.tensor(users), "item": self.tensor(items)}
        rows = {
            name: take(self.values[name], chosen[table.side]) if table.side in chosen else self.values[name]
            for name, table in self.tables.items()
        }
        model = self.plan.model
        of_users = self._lined_up(rows, self.user_creator[users]) if model.query_reads_creator_row else rows
        return model.query(of_users), *self.keys(rows, self.item_creator[items])

    def keys(self, rows: Rows, creator_rows: Array) -> tuple[Tensor, Tensor]:
        item = self._lined_up(rows, creator_rows)
        return self.plan.model.key(item), self.plan.model.bias(item)

    def _lined_up(self, rows: Rows, creator_rows: Array) -> Rows:
        chosen = self.tensor(creator_rows)
        return {
            name: take(values, chosen) if self.tables[name].side == "creator" else values
            for name, values in rows.items()
        }
