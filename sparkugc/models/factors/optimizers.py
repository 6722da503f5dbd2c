"""Optimizers that touch only a batch's rows. Each row has a memory, which travels with it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparkugc.engine.blocks import Array
from sparkugc.engine.compiled import compiled_unordered, prefetch_row
from sparkugc.models.factors.indexing import add_to, as_array, take


class Gradient(NamedTuple):
    """For each of some distinct rows x: `of_loss + decay · x`. The second term is that of L2."""

    rows: Tensor
    of_loss: Tensor
    decay: Tensor

    def whole(self, table: Tensor) -> Tensor:
        return torch.addcmul(self.of_loss, take(table, self.rows), self.decay[:, None])


@dataclass(frozen=True)
class Optimizer(ABC):
    learning_rate: float

    @abstractmethod
    def memory_width(self, width: int) -> int: ...

    @abstractmethod
    def step(self, gradient: Tensor, memory: Tensor) -> Tensor:
        """The change to the rows. Updates `memory` in place, and may overwrite `gradient`."""

    def apply(self, table: Tensor, memories: Tensor, gradient: Gradient) -> None:
        memory = take(memories, gradient.rows)
        add_to(table, gradient.rows, self.step(gradient.whole(table), memory))
        memories.index_copy_(0, gradient.rows, memory)

    def resume(self, memory: Tensor) -> None:
        """Ready last night's memory, in place, for another night."""
        return

    @abstractmethod
    def step_size(self, memory: Tensor) -> Tensor:
        """How far a steady gradient of 1 moves each row in a step, as (rows, 1)."""


class Adagrad(Optimizer):
    """Row-wise: the memory is the sum of a row's mean squared gradients."""

    # Keeps a rare row's first, faint gradient from taking a full step.
    FLOOR = 0.03
    # A sum that only grew would stop all learning after enough nights.
    KEPT_OVERNIGHT = 0.8

    def apply(self, table: Tensor, memories: Tensor, gradient: Gradient) -> None:
        if table.is_cuda:
            super().apply(table, memories, gradient)
        else:
            # A batch's rows outgrow the processor's cache, so one pass over them takes a third of the time of five.
            rows, of_loss, decay = map(as_array, gradient)
            rate, floor = np.float32(self.learning_rate), np.float32(self.FLOOR)
            _adagrad_in_one_pass(table.numpy(), memories.numpy(), rows, of_loss, decay, rate, floor)

    def resume(self, memory: Tensor) -> None:
        memory.mul_(self.KEPT_OVERNIGHT)

    def memory_width(self, width: int) -> int:
        return 1

    def step(self, gradient: Tensor, memory: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        memory.addcmul_(norms, norms, value=1 / gradient.shape[1])
        return gradient.mul_(-self.step_size(memory))

    def step_size(self, memory: Tensor) -> Tensor:
        return self.learning_rate * torch.rsqrt(memory + self.FLOOR)


@compiled_unordered
def _adagrad_in_one_pass(
    table: Array, memories: Array, rows: Array, of_loss: Array, decay: Array, rate: np.float32, floor: np.float32
) -> None:
    width = table.shape[1]
    for place in range(len(rows)):
        prefetch_row(table, rows, place)
        prefetch_row(memories, rows, place)
        row, squares, pull = np.uint64(rows[place]), np.float32(0), decay[place]
        for column in range(width):
            gradient = of_loss[place, column] + pull * table[row, column]
            squares += gradient * gradient
        memories[row, 0] += squares / np.float32(width)
        size = rate / np.sqrt(memories[row, 0] + floor)
        for column in range(width):
            table[row, column] -= size * (of_loss[place, column] + pull * table[row, column])


class Adam(Optimizer):
    """Lazy: the memory is a row's own count of steps, then its two moments."""

    BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8

    def memory_width(self, width: int) -> int:
        return 1 + 2 * width

    def step(self, gradient: Tensor, memory: Tensor) -> Tensor:
        steps, mean, square = self._parts(memory)
        steps.add_(1)
        mean.lerp_(gradient, 1 - self.BETA1)
        square.lerp_(gradient.square_(), 1 - self.BETA2)
        scale = square.div(1 - self.BETA2**steps).sqrt_().add_(self.EPSILON)
        return mean.div(scale).mul_(-self.learning_rate / (1 - self.BETA1**steps))

    def step_size(self, memory: Tensor) -> Tensor:
        steps, _, square = self._parts(memory)
        variance = square.mean(dim=1, keepdim=True) / (1 - self.BETA2 ** steps.clamp(min=1))
        return self.learning_rate / (variance.sqrt() + self.EPSILON)

    @staticmethod
    def _parts(memory: Tensor) -> list[Tensor]:
        width = memory.shape[1] // 2
        return list(torch.split(memory, [1, width, width], dim=1))


OPTIMIZERS: dict[str, type[Optimizer]] = {"adagrad": Adagrad, "adam": Adam}
