"""Reading and adding to a tensor's rows by index.

On the CPU torch calls a kernel for each row, which costs several times the arithmetic. So there these are loops.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkugc.numeric.blocks import Array
from sparkugc.numeric.compiled import compiled_unordered, prefetch_row


def blank(rows: int, width: int) -> Tensor:
    """numpy asks for huge pages, without which each row of a large table costs a walk of the page tables."""
    return torch.from_numpy(np.zeros((rows, width), np.float32))


def take(table: Tensor, rows: Tensor) -> Tensor:
    if table.is_cuda:
        return table.index_select(0, rows)
    if table.requires_grad:
        return Taken.apply(table, rows)
    taken = torch.empty(len(rows), table.shape[1])
    _take(taken.numpy(), table.numpy(), rows.numpy())
    return taken


def add_to(table: Tensor, rows: Tensor, changes: Tensor) -> None:
    if table.is_cuda:
        table.index_add_(0, rows, changes)
    else:
        _add_to(table.numpy(), rows.numpy(), as_array(changes))


def products(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor, head: int) -> tuple[Tensor, Tensor]:
    """The inner product of each pair of rows; and `right[:head]`, whose gradient then needs no table of its own."""
    if left.is_cuda:
        return (take(left, left_rows) * take(right, right_rows)).sum(dim=1), right[:head]
    return Products.apply(left, left_rows, right, right_rows, head)


class Taken(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor) -> Tensor:
        context.shape, context.rows = table.shape, rows
        return take(table.detach(), rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        summed = torch.zeros(context.shape)
        add_to(summed, context.rows, gradient)
        return summed, None


class Products(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *given: Any) -> tuple[Tensor, Tensor]:
        context.given = [as_array(tensor) for tensor in given[:4]]
        found = torch.empty(len(given[1]))
        _products(found.numpy(), *context.given)
        return found, torch.from_numpy(context.given[2][: given[4]])

    @staticmethod
    def backward(context: Any, gradient: Tensor, to_head: Tensor) -> tuple[Tensor, None, Tensor, None, None]:
        to_left, to_right = (torch.zeros(side.shape) for side in context.given[::2])
        to_right[: len(to_head)] = to_head
        _spread(to_left.numpy(), to_right.numpy(), as_array(gradient), *context.given)
        return to_left, None, to_right, None, None


def as_array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.detach().numpy())


@compiled_unordered
def _take(taken: Array, table: Array, rows: Array) -> None:
    width = table.shape[1]
    for place in range(len(rows)):
        prefetch_row(table, rows, place)
        row = np.uint64(rows[place])
        for column in range(width):
            taken[place, column] = table[row, column]


@compiled_unordered
def _add_to(table: Array, rows: Array, changes: Array) -> None:
    for place in range(len(rows)):
        row = np.uint64(rows[place])
        for column in range(table.shape[1]):
            table[row, column] += changes[place, column]


@compiled_unordered
def _products(found: Array, left: Array, left_rows: Array, right: Array, right_rows: Array) -> None:
    for pair in range(len(found)):
        first, second, total = np.uint64(left_rows[pair]), np.uint64(right_rows[pair]), np.float32(0)
        for column in range(left.shape[1]):
            total += left[first, column] * right[second, column]
        found[pair] = total


@compiled_unordered
def _spread(
    to_left: Array, to_right: Array, gradient: Array, left: Array, left_rows: Array, right: Array, right_rows: Array
) -> None:
    for pair in range(len(gradient)):
        first, second, weight = np.uint64(left_rows[pair]), np.uint64(right_rows[pair]), gradient[pair]
        for column in range(left.shape[1]):
            to_left[first, column] += weight * right[second, column]
        for column in range(left.shape[1]):
            to_right[second, column] += weight * left[first, column]
