"""One step of PyTorch training on the rows that a partition holds."""

import numpy as np
import torch
from torch import Tensor

from sparkugc.models.factors import Side
from sparkugc.numeric.blocks import Array
from sparkugc.training.indexing import products, take
from sparkugc.training.losses import LOSSES
from sparkugc.training.optimizers import OPTIMIZERS, Gradient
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
        for name, change in gradients.items():
            self.optimizer.apply(self.held.values[name], self.memories[name], change)
            if self.held.tables[name].side == "creator":
                self.held.values[name][-1] = 0
        return loss

    def gradients(self, batch: Batch) -> tuple[Tensor, dict[str, Gradient]]:
        """The loss, and each table's gradient."""
        held = self.held
        users, line_user = distinct(batch.users.astype(np.int64), self._scratch)
        items, slot_item = distinct(np.concatenate([batch.negatives, batch.positives]), self._scratch)
        creators_read = held.item_creator[items]
        if self.plan.model.query_reads_creator_row:
            creators_read = np.concatenate([creators_read, held.user_creator[users]])
        creators, creator_of = distinct(creators_read, self._scratch)

        touched = {"consumer": users, "creator": creators, "item": items, "model": np.zeros(1, np.int64)}
        rows = {name: held.tensor(touched[table.side]) for name, table in held.tables.items()}
        leaves = {name: take(held.values[name], rows[name]).requires_grad_() for name in rows}
        queries = take(held.queries(leaves, creator_of[len(items) :]), held.tensor(line_user))
        loss = self._loss(batch, queries, *held.keys(leaves, creator_of[: len(items)]), held.tensor(slot_item))
        gradients = torch.autograd.grad(loss, list(leaves.values()))

        touches, found = self._touches(batch, line_user, slot_item, creator_of), {}
        for (name, table), gradient in zip(held.tables.items(), gradients, strict=True):
            decay = (
                2 * self.plan.penalty(table.side) * touches[table.side] if table.penalised else np.zeros(len(gradient))
            )
            found[name] = Gradient(rows[name], gradient, held.tensor(decay.astype(np.float32)))
        return loss.detach(), found

    def _loss(self, batch: Batch, queries: Tensor, keys: Tensor, biases: Tensor, slots: Tensor) -> Tensor:
        """`slots` has the row of each negative, and then of each positive, among the keys."""
        sizes, lines = [len(batch.negatives), len(batch.positives)], self.held.tensor(batch.lines)
        (rivals, liked), (rival_bias, liked_bias) = (
            torch.split(each, sizes) for each in (slots, biases.gather(0, slots))
        )
        # Shared negatives are distinct, so they are the first keys.
        positive, first_keys = products(queries, lines, keys, liked, sizes[0] * (self.plan.negatives > 1))
        if self.plan.negatives > 1:
            negative = torch.addmm(rival_bias, queries, first_keys.T)
        else:
            negative = (products(queries, lines, keys, rivals, 0)[0] + rival_bias)[:, None]
        each = LOSSES[self.plan.loss](positive + liked_bias, lines, negative, self.held.tensor(batch.weights))
        return each @ self.held.tensor(batch.strengths)

    def _touches(self, batch: Batch, line_user: Array, slot_item: Array, creator_of: Array) -> dict[Side, Array]:
        """How many triples touch each row, for L2. Shared negatives split one touch by their weights."""
        if self.plan.negatives > 1:
            as_rival = np.bincount(batch.lines).astype(np.float32) @ batch.weights
        else:
            as_rival = batch.weights[:, 0]
        of_items = np.bincount(slot_item, np.concatenate([as_rival, np.ones(len(batch.positives))]))
        of_users = np.bincount(line_user[batch.lines])
        reads = np.concatenate([of_items, of_users])[: len(creator_of)]
        return {"consumer": of_users, "creator": np.bincount(creator_of, reads), "item": of_items}
