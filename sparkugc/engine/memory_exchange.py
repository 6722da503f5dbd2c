"""How blocks get from one step to the next. A loop written against `Exchange` drives Spark stages, or
runs in memory: inside the one task of a small log, or on a machine without Spark."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

from sparkugc.engine.blocks import Block, Step, as_streamed


class Exchange[Blocks](Protocol):
    def run(self, step: Step, *inputs: Blocks, streamed: Sequence[Blocks] = ()) -> Blocks: ...
    def keep(self, blocks: Blocks) -> Blocks: ...
    def release(self, blocks: Blocks) -> None: ...
    def only(self, blocks: Blocks, *kinds: str) -> Blocks: ...
    def collect(self, blocks: Blocks) -> list[Block]: ...


class InMemory:
    def run(self, step: Step, *inputs: list[Block], streamed: Sequence[list[Block]] = ()) -> list[Block]:
        blocks = [block for given in inputs for block in given]
        stream = sorted((block for given in streamed for block in given), key=lambda block: block.sender)
        stream = list(map(as_streamed, stream))
        parts = sorted({block.to for block in blocks})
        return [made for part in parts for made in step(part, [b for b in blocks if b.to == part] + stream)]

    def keep(self, blocks: list[Block]) -> list[Block]:
        return blocks

    def release(self, blocks: list[Block]) -> None:
        blocks.clear()

    def only(self, blocks: list[Block], *kinds: str) -> list[Block]:
        return [block for block in blocks if block.kind in kinds]

    def collect(self, blocks: list[Block]) -> list[Block]:
        return blocks


@dataclass(frozen=True)
class Deferred:
    """A step named by its module, so that torch is imported by tasks and never by the driver."""

    name: str
    arguments: tuple[Any, ...]

    def __call__(self, part: int, inbox: Iterable[Block]) -> Iterable[Block]:
        module, _, function = self.name.rpartition(".")
        step: Callable[..., Iterable[Block]] = getattr(import_module(f"sparkugc.{module}"), function)
        return step(*self.arguments, part, inbox)
