"""The indexed log, which every later stage reads.

Users and items are numbered from 0 in the order of their ids, so ties by index are ties by id. Partition p has a range
of the users and a range of the items, and always these blocks, even if they are empty:

| kind | arrays |
|---|---|
| users | `user_id` of each user in the range, consumers and creators, and the days for which they have been `idle` |
| pairs | `starts` of each user's distinct pairs; their `item` in order, its `creator`, `events`, `weight` and `age` |
| hidden | `starts`, `item` and `creator` in the same way, of what a user has consumed but no model learns from |
| works | `starts`, `item` and `age` in the same way, of what a user has created |
| targets | who gets a list, in the order of `user_id`: `user`, their own `smoothing` or NaN, and the creators whom they have `blocked`, in order from `blocked_starts` |
| items | of each item in the range: `creator`, `age`, the days for which it has been `idle`, and three narrowing marks: `listed` in the items table, `allowed` as it is not blocked, and `shown` as it is fresh enough. With audiences also the keys of those that it requires, as `audiences`, and the `scale` from the smallest of them to all users. |
| item_ids | `item_id` and `creator_id` of each item in the range |
| content | only if the items have any: each one's `tokens`, the site's `embedding`, and for a text model its `text` |
| memberships | only with audiences: some `user_id`, and from their `starts` the sorted keys of each one's `audience` |
| cooled | only with impressions, and where there are any: in the same way, each `item` that a user has been shown too often |
| feed_items/N | only if feed N reads the items table: whether each item `matches`, its `group`, and the group's `key` |
| feed_targets | only with feeds: like `targets`, for the feed that has the most |

Ids are Arrow arrays. Starts are int64, indices and `events` int32, a pair's weight and age float32, and the other numbers float64.
An age is in days before the cut, and infinite where there is no time. A pair's is that of its first event, and an
item's that of its creation or first event. A target whom the log has never seen has an index past the last user's.
"""  # noqa: E501

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import log2
from typing import Any, Literal, Self

import numpy as np

from sparkugc.engine.blocks import Array, Arrays, Block, joined, of_kind, report, select_rows
from sparkugc.engine.engine import Blocks, Engine, InMemory, Shared
from sparkugc.engine.sparse import Ragged, look_up

SECONDS_A_DAY = 86_400
MICROS_A_DAY = SECONDS_A_DAY * 10**6
KINDS = (
    "users", "pairs", "hidden", "works", "targets", "items", "item_ids",
    "content", "memberships", "cooled", "feed_items", "feed_targets",
)  # fmt: skip
# In events. A user costs as much as about 20 of them, mostly for their list, and an item as 4.
WORK_OF_A_USER, WORK_OF_AN_ITEM = 20, 4
# Less work than the first does not repay the stages that join partitions. The second bounds a task's memory.
WORK_IN_ONE_TASK, WORK_PER_PARTITION = 500_000, 2_000_000
VALIDATION_SHARE, MOST_VALIDATED = 0.05, 20_000

type Axis = Literal["user", "item"]
type LogStep = Callable[["Partition"], Iterable[Block]]


def partition_count(work_of_users: int, items: int) -> int:
    """From the data alone, so that no list depends on the cluster. A power of two fills most clusters evenly."""
    work = work_of_users + WORK_OF_AN_ITEM * items
    return 1 if work <= WORK_IN_ONE_TASK else 2 ** max(round(log2(work / WORK_PER_PARTITION)), 1)


def validation_share(pair_count: int) -> float:
    """Of the pairs, on which training stops early."""
    return min(VALIDATION_SHARE, MOST_VALIDATED / max(pair_count, 1))


@dataclass(frozen=True)
class Ranges:
    """Partition p has the indices from `starts[p]` up to `starts[p + 1]`."""

    starts: tuple[int, ...]

    @property
    def count(self) -> int:
        return self.starts[-1]

    def indices(self, partition: int) -> Array:
        return np.arange(self.starts[partition], self.starts[partition + 1], dtype=np.int32)

    def send(self, kind: str, sender: int, indices: Array, rows: Arrays) -> Iterator[Block]:
        """A block for every partition, with the rows whose index it has, in their order."""
        if np.any(indices[1:] < indices[:-1]):
            # numpy sorts 16-bit numbers by radix.
            owners = (np.searchsorted(self.starts, indices, side="right") - 1).astype(np.uint16)
            rows = select_rows(rows, np.argsort(owners, kind="stable"))
            cuts = np.append(0, np.cumsum(np.bincount(owners, minlength=len(self.starts) - 1)))
        else:
            cuts = np.searchsorted(indices, self.starts)
        for to in range(len(self.starts) - 1):
            yield Block(to, kind, sender, {name: array[cuts[to] : cuts[to + 1]] for name, array in rows.items()})


@dataclass(frozen=True)
class IndexedLog:
    engine: Engine
    blocks: Blocks
    users: Ranges
    items: Ranges
    pair_count: int
    consumer_count: int  # the users who have a pair
    target_count: int
    shown_count: int  # of the items
    mean_weight: float = 1.0  # of the pairs
    cut: int | None = None  # in microseconds since 1970. None: the log has no times.
    # Whole days without any event or new item, just before the cut. Freshness is measured from their start.
    idle_days: int = 0
    items_are_undated: bool = False  # there is an items table, without times
    has_audiences: bool = False
    is_feed: bool = False  # a feed's view of the log
    has_content: bool = False
    embedding_width: int = 0  # of the site's own

    @property
    def partitions(self) -> int:
        return len(self.users.starts) - 1

    @property
    def has_times(self) -> bool:
        return self.cut is not None

    def known_ages(self, item_ages: Array) -> Array:
        """An undated item is as old as its first event. Taken for its creation, that would give a replay's labels."""
        return np.full(len(item_ages), np.inf) if self.items_are_undated or not self.has_times else item_ages

    def times(self, ages: Array) -> Array:
        """In microseconds since 1970, and before the cut."""
        assert self.cut is not None
        return self.cut - np.maximum(np.rint(ages.astype(np.float64) * MICROS_A_DAY), 1).astype(np.int64)

    def ranges(self, axis: Axis) -> Ranges:
        return self.users if axis == "user" else self.items

    def only(self, *kinds: str) -> Blocks:
        return self.blocks.only(*kinds)

    def detached(self) -> Self:
        """The figures alone, which can be sent to a task."""
        return replace(self, engine=InMemory(), blocks=Blocks())

    def adapted[Result](self, step: Callable[["Partition"], Result]) -> Callable[[int, list[Block]], Result]:
        """As the engine calls a step."""
        return partial(_on_partition, step, self.detached())

    def run(self, step: LogStep, *inputs: Blocks) -> Blocks:
        """With one task for each partition."""
        return self.engine.run(self.adapted(step), self.partitions, *inputs)

    def share(self, step: LogStep, *inputs: Blocks) -> Shared:
        return self.engine.share(self.run(step, *inputs))

    def keep(self, name: str, step: LogStep, *inputs: Blocks) -> Blocks:
        return self.engine.keep(name, self.run(step, *inputs))

    def compute(self, name: str, program: Callable[..., Blocks], *inputs: Blocks, alone: bool | None = None) -> Blocks:
        """`program(log, *inputs)`, in a single task if it can run `alone`: by default, on a log of one partition."""
        attached = partial(_attached, self.detached(), program)
        alone = self.partitions == 1 if alone is None else alone
        return self.engine.compute(name, attached, self.blocks, *inputs, in_one_task=alone)

    def narrowed(self, *kinds: str) -> Self:
        """For a program that reads no other blocks, so that a single task is spared them."""
        return replace(self, blocks=self.only(*kinds))

    def replacing(self, kind: str, blocks: Blocks, **changes: Any) -> Self:
        others = self.only(*(other for other in KINDS if other != kind))
        return replace(self, blocks=others + Blocks(blocks.only(kind).sources), **changes)

    def with_pairs(self, kept: Blocks, **changes: Any) -> Self:
        return self.replacing("pairs", kept, **kept.totals("pairs"), **changes)

    def scope(self, name: str, **changes: Any) -> Self:
        """The same log, or a changed one, whose results have names of their own."""
        return replace(self, engine=self.engine.scope(name), **changes)


@dataclass(frozen=True)
class Partition:
    """What a step is given: one partition's number and the blocks addressed to it, and the log's figures."""

    log: IndexedLog
    number: int
    inbox: list[Block]

    def __getitem__(self, kind: str) -> Arrays:
        """The rows of all blocks of this kind."""
        return joined(self.received(kind))

    def received(self, kind: str) -> list[Block]:
        return of_kind(self.inbox, kind)

    def ragged(self, kind: str) -> Ragged:
        return Ragged.of(self[kind])

    def indices(self, axis: Axis) -> Array:
        return self.log.ranges(axis).indices(self.number)

    def first(self, axis: Axis) -> int:
        return self.log.ranges(axis).starts[self.number]

    def size(self, axis: Axis) -> int:
        return self.log.ranges(axis).starts[self.number + 1] - self.first(axis)

    def idle_days(self, users: Array) -> Array:
        """Of some of the partition's targets. One whom the log has never seen has been idle for ever."""
        idle = np.append(self["users"]["idle"], np.inf)
        return idle[np.minimum(users - self.first("user"), len(idle) - 1)]

    def look_up(self, kind: str, axis: Axis, **blanks: Any) -> Arrays:
        """A table's columns for each of the partition's users or items."""
        return look_up(self.inbox, kind, axis, self.indices(axis), **blanks)

    def block(self, kind: str, arrays: Arrays, to: int | None = None) -> Block:
        """By default it stays in this partition."""
        return Block(self.number if to is None else to, kind, self.number, arrays)

    def report(self, kind: str, **values: Any) -> Block:
        return report(kind, self.number, **values)

    def to_users(self, kind: str, rows: Arrays, by: str = "user") -> Iterator[Block]:
        return self.log.users.send(kind, self.number, rows[by], rows)

    def to_items(self, kind: str, rows: Arrays) -> Iterator[Block]:
        return self.log.items.send(kind, self.number, rows["item"], rows)


def count_pairs(partition: Partition, pairs: Ragged) -> Iterator[Block]:
    """The blocks that `IndexedLog.with_pairs` takes."""
    yield partition.block("pairs", pairs.arrays)
    yield partition.report("pairs", pair_count=pairs.starts[-1], consumer_count=np.count_nonzero(pairs.lengths))


def _on_partition[Result](
    step: Callable[[Partition], Result], log: IndexedLog, number: int, inbox: list[Block]
) -> Result:
    return step(Partition(log, number, inbox))


def _attached(
    log: IndexedLog, program: Callable[..., Blocks], engine: Engine, blocks: Blocks, *inputs: Blocks
) -> Blocks:
    return program(replace(log, engine=engine, blocks=blocks), *inputs)
