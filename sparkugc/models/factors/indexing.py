"""Reading and adding to a tensor's rows by index.

On the CPU torch calls a kernel for each row, which costs several times the arithmetic. So there these are loops.
"""

import numpy as np
import torch
from torch import Tensor

from sparkugc.engine.blocks import Array
from sparkugc.engine.compiled import compiled, compiled_unordered, prefetch_row


def blank(rows: int, width: int) -> Tensor:
    """numpy asks for huge pages, without which each row of a large table costs a walk of the page tables."""
    return torch.from_numpy(np.zeros((rows, width), np.float32))


def take(table: Tensor, rows: Tensor) -> Tensor:
    if table.is_cuda:
        return table.index_select(0, rows)
    taken = torch.empty(len(rows), table.shape[1])
    _take(taken.numpy(), table.numpy(), rows.numpy())
    return taken


def add_to(table: Tensor, rows: Tensor, changes: Tensor) -> None:
    if table.is_cuda:
        table.index_add_(0, rows, changes)
    else:
        _add_to(table.numpy(), rows.numpy(), as_array(changes))


def summed(changes: Tensor, rows: Tensor, count: int) -> Tensor:
    """The changes to each of `count` rows, added up."""
    total = changes.new_zeros(count, changes.shape[1])
    add_to(total, rows, changes)
    return total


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


@compiled
def distinct(values: Array, seen_at: Array) -> tuple[Array, Array]:
    """The distinct values and each one's position among them. `seen_at` is scratch, all -1."""
    unique = np.empty(len(values), np.int64)
    inverse = np.empty(len(values), np.int64)
    count = 0
    for place in range(len(values)):
        value = values[place]
        if seen_at[value] < 0:
            seen_at[value] = count
            unique[count] = value
            count += 1
        inverse[place] = seen_at[value]
    for place in range(count):
        seen_at[unique[place]] = -1
    return unique[:count], inverse
