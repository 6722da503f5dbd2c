"""One step of PyTorch training on the rows that a partition holds."""

import numpy as np
import torch
from torch import Tensor

from sparkugc.models.factors import Side
from sparkugc.numeric.blocks import Array
from sparkugc.training.losses import LOSSES
from sparkugc.training.optimizers import OPTIMIZERS
from sparkugc.training.rows import HeldRows
from sparkugc.training.sampling import Batch, distinct


class Learner:
    """Gathers a batch's rows, lets autograd differentiate the loss on those, and writes them back."""

    def __init__(self, held: HeldRows) -> None:
        self.held, self.plan = held, held.plan
        self.optimizer = OPTIMIZERS[self.plan.optimizer](self.plan.learning_rate)
        self.memories = {
            name: held.assemble(f"{name}.memory", table.side).to(held.device) for name, table in held.tables.items()
        }
        self._scratch = np.full(max(held.counts.values()) + 1, -1, np.int32)

    def step(self, batch: Batch) -> Tensor:
        """Gives the batch's summed loss."""
        loss, gradients = self.gradients(batch)
        for name, (rows, gradient) in gradients.items():
            memory = self.memories[name].index_select(0, rows)
            self.held.values[name].index_add_(0, rows, self.optimizer.step(gradient, memory))
            self.memories[name].index_copy_(0, rows, memory)
            if self.held.tables[name].side == "creator":
                self.held.values[name][-1] = 0
        return loss

    def gradients(self, batch: Batch) -> tuple[Tensor, dict[str, tuple[Tensor, Tensor]]]:
        """The loss; and for each table the rows touched, with the gradient of the loss plus L2."""
        held = self.held
        users, line_user = distinct(batch.users.astype(np.int64), self._scratch)
        items, slot_item = distinct(np.concatenate([batch.positives, batch.negatives]), self._scratch)
        creators_read = held.item_creator[items]
        if self.plan.model.query_reads_creator_row:
            creators_read = np.concatenate([creators_read, held.user_creator[users]])
        creators, creator_of = distinct(creators_read, self._scratch)

        touched = {"consumer": users, "creator": creators, "item": items, "model": np.zeros(1, np.int64)}
        rows = {name: held.tensor(touched[table.side]) for name, table in held.tables.items()}
        leaves = {name: held.values[name].index_select(0, rows[name]).requires_grad_() for name in rows}
        queries = held.queries(leaves, creator_of[len(items) :])
        keys, biases = held.keys(leaves, creator_of[: len(items)])
        slots = held.tensor(slot_item)
        loss = self._loss(
            batch,
            queries.index_select(0, held.tensor(line_user)),
            keys.index_select(0, slots),
            biases.index_select(0, slots),
        )
        gradients = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))

        touches = self._touches(batch, line_user, slot_item, creator_of)
        for name, table in held.tables.items():
            if table.penalised:
                weight = held.tensor((2 * self.plan.penalty(table.side) * touches[table.side]).astype(np.float32))
                gradients[name] = torch.addcmul(gradients[name], leaves[name].detach(), weight[:, None])
        return loss.detach(), {name: (rows[name], gradients[name]) for name in rows}

    def _loss(self, batch: Batch, queries: Tensor, keys: Tensor, biases: Tensor) -> Tensor:
        sizes = [len(batch.positives), len(batch.negatives)]
        (liked, rivals), (liked_bias, rival_bias) = torch.split(keys, sizes), torch.split(biases, sizes)
        lines = self.held.tensor(batch.lines)
        if self.plan.negatives > 1:
            positive = (queries.index_select(0, lines) * liked).sum(dim=1) + liked_bias
            negative = torch.addmm(rival_bias, queries, rivals.T)
        else:
            positive = (queries * liked).sum(dim=1) + liked_bias
            negative = ((queries * rivals).sum(dim=1) + rival_bias)[:, None]
        each = LOSSES[self.plan.loss](positive, lines, negative, self.held.tensor(batch.weights))
        return each @ self.held.tensor(batch.strengths)

    def _touches(self, batch: Batch, line_user: Array, slot_item: Array, creator_of: Array) -> dict[Side, Array]:
        """How many triples touch each row, for L2. Shared negatives split one touch by their weights."""
        if self.plan.negatives > 1:
            as_rival = np.bincount(batch.lines).astype(np.float32) @ batch.weights
        else:
            as_rival = batch.weights[:, 0]
        of_items = np.bincount(slot_item, np.concatenate([np.ones(len(batch.positives)), as_rival]))
        of_users = np.bincount(line_user[batch.lines])
        reads = np.concatenate([of_items, of_users])[: len(creator_of)]
        return {"consumer": of_users, "creator": np.bincount(creator_of, reads), "item": of_items}
