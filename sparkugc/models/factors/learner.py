"""One step of PyTorch training on the rows that a partition holds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkugc.engine.blocks import Array
from sparkugc.engine.compiled import compiled
from sparkugc.models.factors.equations import Side
from sparkugc.models.factors.indexing import distinct, summed, take
from sparkugc.models.factors.losses import LOSSES, Cells
from sparkugc.models.factors.optimizers import OPTIMIZERS, Gradient
from sparkugc.models.factors.plan import Plan
from sparkugc.models.factors.rows import HeldRows
from sparkugc.models.factors.sampling import Batch


class Learner:
    """Gathers a batch's rows, lets autograd differentiate the loss on those, and writes them back."""

    def __init__(self, plan: Plan, held: HeldRows) -> None:
        self.held, self.plan = held, plan
        self.memories = {
            name: held.assemble(f"{name}.memory", table.side).to(held.device) for name, table in held.tables.items()
        }
        self._scratch = np.full(max(held.counts.values()) + 1, -1, np.int32)

    def step(self, batch: Batch, learning_rate: float) -> Tensor:
        """Gives the batch's summed loss."""
        loss, gradients = self.gradients(batch)
        for name, change in gradients.items():
            optimizer = OPTIMIZERS[self.plan.optimizer](learning_rate * self.plan.pace(self.held.tables[name]))
            optimizer.apply(self.held.values[name], self.memories[name], change)
            if self.held.tables[name].side == "creator":
                self.held.values[name][-1] = 0
        return loss

    def gradients(self, batch: Batch) -> tuple[Tensor, dict[str, Gradient]]:
        """The loss, and each table's gradient."""
        held, model = self.held, self.plan.model
        users, items = batch.users.ravel().astype(np.int64), batch.items.ravel()
        of_users, of_items = _touches(batch.weights, batch.users.shape[1], batch.positives, batch.consumed)
        creators, of_creators = held.item_creator[items], of_items
        if model.query_reads_creator_row:
            creators, of_creators = np.append(creators, held.user_creator[users]), np.append(of_items, of_users)
        read: dict[Side, tuple[Array, Array]] = {
            "consumer": (users, of_users),
            "creator": (creators, of_creators),
            "item": (items, of_items),
            "model": (np.zeros(1, np.int64), np.zeros(1)),
        }
        leaves = {
            name: take(held.values[name], held.tensor(read[table.side][0])).requires_grad_()
            for name, table in held.tables.items()
        }
        user_rows, item_rows = dict(leaves), dict(leaves)
        for name, table in held.tables.items():
            if model.query_reads_creator_row and table.side == "creator":
                item_rows[name], user_rows[name] = torch.split(leaves[name], [len(items), len(users)])
        loss = self._loss(batch, model.query(user_rows), model.key(item_rows), model.bias(item_rows))
        gradients = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))

        found = {}
        for side in {table.side for table in held.tables.values()}:
            rows, places = distinct(read[side][0], self._scratch)
            decay = (2 * self.plan.penalty(side) * np.bincount(places, read[side][1])).astype(np.float32)
            for name, table in held.tables.items():
                if table.side == side:
                    of_loss = summed(gradients[name], held.tensor(places), len(rows))
                    found[name] = Gradient(held.tensor(rows), of_loss, held.tensor(decay * table.penalised))
        return loss.detach(), found

    def _loss(self, batch: Batch, queries: Tensor, keys: Tensor, biases: Tensor) -> Tensor:
        cells = Cells(*map(self.held.tensor, (np.log(batch.weights), batch.positives, batch.consumed)))
        groups, width = batch.items.shape
        offsets = biases.view(groups, width) + cells.log_weights
        scores = Scores.apply(queries.view(*batch.users.shape, -1), keys.view(groups, width, -1), offsets)
        return LOSSES[self.plan.loss](scores, cells) @ self.held.tensor(batch.strengths)


class Scores(torch.autograd.Function):
    """For each group, `queries · keys + offsets`. torch's own gradient of the keys would have to be transposed."""

    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, offsets: Tensor) -> Tensor:
        context.save_for_backward(queries, keys)
        return torch.baddbmm(offsets[:, None], queries, keys.mT)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys = context.saved_tensors
        return gradient @ keys, gradient.mT @ queries, gradient.sum(dim=1)


@compiled
def _touches(weights: Array, height: int, positives: Array, consumed: Array) -> tuple[Array, Array]:
    """How many triples touch each line's user and each item, for L2. Negatives split one touch by their weights."""
    groups, width = weights.shape
    of_users, of_items, rivalries = np.zeros(groups * height), np.zeros(weights.shape), np.zeros(weights.shape)
    for cell in positives:
        of_users[cell // width] += 1
        of_items[cell // width // height, cell % width] += 1
    for group in range(groups):
        rivalries[group] = of_users[group * height : (group + 1) * height].sum()
    for cell in consumed:
        rivalries[cell // width // height, cell % width] -= of_users[cell // width]
    return of_users, (of_items + rivalries * weights).ravel()
