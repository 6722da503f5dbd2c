"""What numeric code may ask of a cluster, and the same on lists in one process.

Data is either split into partitions, as `Blocks`, or bounded in size and copied once to each executor, as `Shared`.
A program that is written against `Engine` runs as Spark stages, inside the one task of a small log, or on a machine
without Spark.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sparkugc.engine.blocks import DRIVER, Block, of_kind

# From a partition's number and the blocks addressed to it, to blocks for the next step or for the driver.
type Step = Callable[[int, list[Block]], Iterable[Block]]
# From an engine and the inputs to a result, all of whose blocks are kept.
type Program = Callable[..., "Blocks"]


class Source(NamedTuple):
    data: Any  # the engine's own handle
    kinds: tuple[str, ...] | None = None  # None: all


@dataclass(frozen=True)
class Blocks:
    """Blocks that lie wherever the engine holds them. No two may have the same receiver, kind and sender."""

    sources: tuple[Source, ...] = ()
    # Once they are kept: what their steps addressed to the driver.
    reports: tuple[Block, ...] = ()
    # A few values in JSON's types, which a program gives with its result.
    figures: Mapping[str, Any] = field(default_factory=dict)

    def __add__(self, other: "Blocks") -> "Blocks":
        return Blocks(self.sources + other.sources, self.reports + other.reports, {**self.figures, **other.figures})

    def only(self, *kinds: str) -> "Blocks":
        """A kind also stands for its subkinds, which are written kind/detail."""
        narrowed = (
            Source(data, tuple(kind for kind in kinds if had is None or kind in had)) for data, had in self.sources
        )
        return replace(self, sources=tuple(source for source in narrowed if source.kinds))

    def with_figures(self, **figures: Any) -> "Blocks":
        return replace(self, figures={**self.figures, **figures})

    def totals(self, kind: str) -> Counter[str]:
        """The single numbers in the reports of this kind, added up."""
        sums: Counter[str] = Counter()
        for report in of_kind(self.reports, kind):
            sums.update({name: value.item() for name, value in report.arrays.items()})
        return sums


@dataclass(frozen=True)
class Shared:
    """Blocks that every task can read and none may change. A task loads one group at a time."""

    loaders: Sequence[Callable[[], list[Block]]] = ()

    def __iter__(self) -> Iterator[list[Block]]:
        return (load() for load in self.loaders)

    def blocks(self) -> list[Block]:
        return [block for group in self for block in group]


class Engine(ABC):
    @abstractmethod
    def run(self, step: Step, tasks: int, *inputs: Blocks) -> Blocks:
        """Move the inputs to their partitions, and run the step on each partition that gets any.

        On Spark nothing happens until the result is kept or shared, and it is computed again for each use until then.
        """

    @abstractmethod
    def keep(self, name: str, blocks: Blocks) -> Blocks:
        """Compute now, and give the reports. A run that resumes this one finds the result by its name."""

    @abstractmethod
    def release(self, *kept: Blocks) -> None:
        """Free results whose readers have all been kept."""

    @abstractmethod
    def share(self, blocks: Blocks, groups: int = 1) -> Shared:
        """Copy to each executor. A block is in group `to % groups`, and a group must fit in the driver's memory."""

    @abstractmethod
    def scope(self, name: str) -> "Engine":
        """The same engine, with names of its own. `close` frees what it has kept and shared, as does this one's."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def compute(self, name: str, program: Program, *inputs: Blocks, in_one_task: bool = False) -> Blocks:
        """Keep the program's result, and free all else that it has kept or shared. It is one stage of the run."""

    def together(self, *programs: Callable[[], Blocks]) -> list[Blocks]:
        """Side by side where there are task slots for that, so that one with few tasks leaves none idle."""
        return [program() for program in programs]


class InMemory(Engine):
    """A source is a list, in which the reports stay until it is kept."""

    @staticmethod
    def holding(blocks: Iterable[Block]) -> Blocks:
        return Blocks((Source(list(blocks)),))

    @staticmethod
    def listed(*inputs: Blocks) -> list[Block]:
        sources = (source for blocks in inputs for source in blocks.sources)
        wanted = (b for data, kinds in sources for b in data if is_among(b.kind, kinds))
        return list({id(block): block for block in wanted if block.to != DRIVER}.values())

    def run(self, step: Step, tasks: int, *inputs: Blocks) -> Blocks:
        made = [block for partition, inbox in by_partition(self.listed(*inputs)) for block in step(partition, inbox)]
        return self.holding([*_reports(*inputs), *made])

    def keep(self, name: str, blocks: Blocks) -> Blocks:
        return Blocks((Source(self.listed(blocks)),), _reports(blocks), blocks.figures)

    def release(self, *kept: Blocks) -> None:
        for blocks in kept:
            for source in blocks.sources:
                source.data.clear()

    def share(self, blocks: Blocks, groups: int = 1) -> Shared:
        listed = self.listed(blocks)
        return Shared([[block for block in listed if block.to % groups == group].copy for group in range(groups)])

    def scope(self, name: str) -> Engine:
        return self

    def close(self) -> None:
        return

    def compute(self, name: str, program: Program, *inputs: Blocks, in_one_task: bool = False) -> Blocks:
        return replace(program(self, *inputs), reports=())


def _reports(*inputs: Blocks) -> tuple[Block, ...]:
    return tuple(block for blocks in inputs for data, _ in blocks.sources for block in data if block.to == DRIVER)


def is_among(kind: str, kinds: tuple[str, ...] | None) -> bool:
    return kinds is None or kind.partition("/")[0] in kinds


def by_partition(blocks: Iterable[Block]) -> list[tuple[int, list[Block]]]:
    """Each inbox is in the order of kind and sender, so that no sum depends on the order of arrival."""
    inboxes: dict[int, list[Block]] = {}
    for block in sorted(blocks, key=lambda block: (block.kind, block.sender)):
        inboxes.setdefault(block.to, []).append(block)
    return sorted(inboxes.items())
