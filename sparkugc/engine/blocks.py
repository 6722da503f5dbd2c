"""Blocks: the bundles of arrays that tasks send to each other."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

type Array = NDArray[Any]
type Arrays = dict[str, Array]

NO_CREATOR = NO_USER = -1
# In place of an audience's key, which is above 0: what every user has, and what none has.
PUBLIC, NOBODY = 0, -1
# The receiver of a report: a block of a small, fixed size.
DRIVER = -1


@dataclass(frozen=True)
class Block:
    """Named arrays, addressed to one partition of the next stage."""

    to: int
    kind: str
    sender: int
    arrays: Arrays = field(repr=False)

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]


def of_kind(blocks: Iterable[Block], kind: str) -> list[Block]:
    """The blocks of one kind by sender, so that sums do not depend on the order of arrival."""
    return sorted((block for block in blocks if block.kind == kind), key=lambda b: b.sender)


def one(blocks: Iterable[Block], kind: str) -> Block:
    (found,) = of_kind(blocks, kind)
    return found


def joined(blocks: Iterable[Block]) -> Arrays:
    """The rows of blocks that have the same columns."""
    return stacked([block.arrays for block in blocks])


def stacked(tables: Sequence[Arrays]) -> Arrays:
    if len(tables) == 1:
        return tables[0]
    return {name: _concatenated([table[name] for table in tables]) for name in tables[0]}


def _concatenated(arrays: list[Array]) -> Array:
    return np.concatenate(arrays) if isinstance(arrays[0], np.ndarray) else pa.concat_arrays(arrays)


def select_rows(arrays: Arrays, chosen: Array) -> Arrays:
    if chosen.dtype == bool and chosen.all():
        return arrays
    rows = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
    return {
        name: array.take(rows, axis=0) if isinstance(array, np.ndarray) else array.take(rows)
        for name, array in arrays.items()
    }


def report(kind: str, sender: int, **values: Any) -> Block:
    return Block(DRIVER, kind, sender, {name: np.asarray(value) for name, value in values.items()})


def message(kind: str, content: Any, sender: int = 0, to: int = DRIVER) -> Block:
    """A few values in JSON's types."""
    return Block(to, kind, sender, {"json": np.frombuffer(json.dumps(content).encode(), np.uint8)})


def read_message(block: Block) -> Any:
    return json.loads(block["json"].tobytes())


def part_size(total: int, part: int, parts: int) -> int:
    """Where index i belongs to part `i % parts`."""
    return len(range(part, total, parts))


def split_by_part(indices: Array, parts: int) -> Iterator[tuple[int, Array]]:
    """Each part, with the positions in `indices` that belong to it."""
    # numpy sorts 16-bit numbers by radix.
    owners: Array = (indices % parts).astype(np.uint16 if parts <= 2**16 else np.int32)
    order = np.argsort(owners, kind="stable")
    return enumerate(np.split(order, np.cumsum(np.bincount(owners, minlength=parts))[:-1]))
