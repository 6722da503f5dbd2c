"""Optimizers that touch only a batch's rows. Each row has a memory, which travels with it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Optimizer(ABC):
    learning_rate: float

    @abstractmethod
    def memory_width(self, width: int) -> int: ...

    @abstractmethod
    def step(self, gradient: Tensor, memory: Tensor) -> Tensor:
        """The change to the rows. Updates `memory` in place, and may overwrite `gradient`."""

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
