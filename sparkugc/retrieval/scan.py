"""One ranking task: its partition's users stay, and it reads the shared catalogue a block at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkugc.data.log import Partition
from sparkugc.engine.blocks import Array, Arrays, select_rows
from sparkugc.engine.ids import take
from sparkugc.engine.sparse import Ragged, find, row_starts
from sparkugc.retrieval.lists import Lists, finished_lists, of_length, offer_ranking

NO_REASON = -1
# What bounds a task's memory: the places in the lists and among the candidates of one batch of users.
PLACES_PER_BATCH, USERS_PER_BATCH = 2**25, 2**16
# What a task needs of the log for its audience.
AUDIENCE_KINDS = ("targets", "pairs", "hidden", "works")
# From rows of the audience and places in a block of items to a new float32 matrix of scores.
type DenseScores = Callable[[Array, Array | slice], Array]


@dataclass(frozen=True)
class Audience:
    """Users in the order of their ids, with the model's columns for each."""

    users: Arrays
    # For each user: their `history` by item, in which `events` is 0 for a hidden item; the creators whom they have
    # `blocked`; their `works`; and what the scorer adds.
    rows: Mapping[str, Ragged]

    @classmethod
    def of(cls, partition: Partition) -> "Audience":
        """The targets, or without that block all of the partition's users, under no rules."""
        first, size = partition.first("user"), partition.size("user")
        users = {"user": partition.indices("user"), "smoothing": np.full(size, np.nan)}
        blocked = Ragged(np.zeros(size + 1, np.int64), {"creator": np.empty(0, np.int32)})
        for targets in partition.received("targets"):
            users = {name: targets[name] for name in ("user", "user_id", "smoothing")}
            blocked = Ragged(targets["blocked_starts"], {"creator": targets["blocked"]})
        history, hidden, works = (partition.ragged(kind) for kind in ("pairs", "hidden", "works"))
        if count := hidden.starts[-1]:
            both = {
                name: np.append(column, hidden.columns.get(name, np.zeros(count, column.dtype)))
                for name, column in history.columns.items()
            }
            history = Ragged.sorted_from(np.append(history.rows, hidden.rows), size, both, "item")
        if not np.array_equal(place := np.minimum(users["user"] - first, size), np.arange(size)):
            history, works = history.take(place), works.take(place)
        return cls(
            users | {"scored": np.ones(len(place), bool)}, {"history": history, "blocked": blocked, "works": works}
        )

    def __len__(self) -> int:
        return len(self.users["user"])

    @property
    def history(self) -> Ragged:
        return self.rows["history"]

    @cached_property
    def personal(self) -> Array:
        """The rows of the users whom the model can score."""
        return np.flatnonzero(self.users["scored"])

    def with_users(self, **columns: Array) -> "Audience":
        return replace(self, users=self.users | columns)

    def with_rows(self, **rows: Ragged) -> "Audience":
        return replace(self, rows={**self.rows, **rows})

    def with_table(self, name: str, table: Arrays, by: str) -> "Audience":
        """From a table with any number of rows for each `user`."""
        table = dict(table)
        order = np.argsort(self.users["user"], kind="stable")
        row = np.append(order, -1)[find(self.users["user"][order], table.pop("user"))]
        return self.with_rows(**{name: Ragged.sorted_from(row[row >= 0], len(self), select_rows(table, row >= 0), by)})

    def take(self, rows: Array) -> "Audience":
        return Audience(select_rows(self.users, rows), {name: each.take(rows) for name, each in self.rows.items()})

    def batches(self, places_each: int) -> Iterator["Audience"]:
        count = -(-len(self) // max(min(USERS_PER_BATCH, PLACES_PER_BATCH // places_each), 1))
        return (
            iter([self]) if count == 1 else map(self.take, np.array_split(np.arange(len(self)), count) if count else ())
        )


class ItemBlock(NamedTuple):
    # In order: item, creator, shown, allowed, fallback, scored, their ids, and the scorer's own columns.
    items: Arrays
    extra: Mapping[str, Arrays]  # the scorer's other tables for these items, by kind

    def only(self, chosen: Array) -> "ItemBlock":
        return ItemBlock(select_rows(self.items, chosen), self.extra)


type Catalogue = Iterable[ItemBlock]


class Scorer(ABC):
    def places_for(self, top_n: int) -> int:
        """How many items it holds for each user, where a finished row counts for four."""
        return 4 * top_n

    def with_model(self, audience: Audience, partition: Partition) -> Audience:
        """Add what the model has of each user."""
        return audience

    def prepared(self, lists: Lists, audience: Audience, catalogue: Catalogue) -> tuple["Scorer", Audience]:
        """The scorer and the audience with which to fill these lists."""
        learned = audience.history.total(audience.history.columns["events"])
        return self, audience.with_users(scored=audience.users["scored"] & (learned > 0))

    @abstractmethod
    def offer(self, lists: Lists, audience: Audience, block: ItemBlock) -> None:
        """Offer the block's items to the users in `audience.personal`."""

    @abstractmethod
    def dense(self, audience: Audience, block: ItemBlock) -> DenseScores:
        """Any score of the block, for exact AUC. A score does not depend on which others are asked for."""

    def sources(self, starts: Array, items: Array) -> Array:
        """For each listed item, the place of its source among the ranker's, from 1."""
        return np.ones(len(items), np.int32)

    def reasons(self, audience: Audience, starts: Array, listed: Arrays, catalogue: Catalogue) -> Array:
        """The history item behind each listed one. The history holds only items that may be named."""
        return np.full(len(listed["item"]), NO_REASON, np.int32)


@dataclass(frozen=True)
class ColumnScorer(Scorer):
    """The same score for everyone."""

    column: str

    def offer(self, lists: Lists, audience: Audience, block: ItemBlock) -> None:
        offer_ranking(lists, audience.personal, block.items, block.items[self.column].astype(np.float32), False)

    def dense(self, audience: Audience, block: ItemBlock) -> DenseScores:
        return lambda rows, columns: np.tile(block.items[self.column][columns].astype(np.float32), (len(rows), 1))


@dataclass(frozen=True)
class Order:
    """What the lists are to be like."""

    top_n: int
    cap: int = 0  # of one creator's items in a list. 0: none.
    explain: bool = False
    active_days: float | None = None  # a user who has been idle for longer keeps the list that is being served


def rank_users(scorer: Scorer, order: Order, audience: Audience, catalogue: Catalogue) -> Arrays:
    """Rows of row (in the audience), rank, item, score, source (0: the fallback), and if asked for, because_item."""
    lists = new_lists(audience, order)
    scorer, audience = scorer.prepared(lists, audience, catalogue)
    for block in catalogue:
        fill_lists(scorer, lists, audience, block)
    listed = finished_lists(lists)
    starts = row_starts(listed["row"], len(audience))
    listed["source"] *= scorer.sources(starts, listed["item"])
    if order.explain:
        reasons = scorer.reasons(citable(audience, catalogue), starts, listed, catalogue)
        listed["because_item"] = np.where(listed["source"] > 0, reasons, NO_REASON)
    return listed


def new_lists(audience: Audience, order: Order) -> Lists:
    history, blocked = audience.history, audience.rows["blocked"]
    empty = Lists(
        np.empty(0), audience.users["user"], history.starts, history.columns["item"],
        blocked.starts, blocked.columns["creator"], order.cap, np.empty(0),
    )  # fmt: skip
    return of_length(empty, order.top_n)


def fill_lists(scorer: Scorer, lists: Lists, audience: Audience, block: ItemBlock) -> None:
    block, personal = block.only(block.items["shown"]), audience.personal
    items, scored = block.items, block.only(block.items["scored"])
    if len(personal) and len(scored.items["item"]):
        scorer.offer(lists, audience, scored)
    # Each user meets each item once, from the model or from the fallback, so none repeats.
    unscored = select_rows(items, ~items["scored"])
    for rows, rest in ((personal, unscored), (np.flatnonzero(~audience.users["scored"]), items)):
        if len(rows):
            offer_ranking(lists, rows, rest, rest["fallback"], True)


def ids_of(items: Array, catalogue: Catalogue, names: Sequence[str]) -> Arrays:
    """These columns of ids for each item. They are null for -1."""
    place, pieces, count = np.full(len(items), -1, np.int32), [], 0
    for block in catalogue:
        here = find(block.items["item"], items)
        used = np.zeros(len(block.items["item"]) + 1, bool)
        used[here] = True
        np.copyto(place, (np.cumsum(used, dtype=np.int32) + np.int32(count - 1))[here], where=here >= 0)
        pieces.append(select_rows({name: block.items[name] for name in names}, used[:-1]))
        count += int(used[:-1].sum())
    return {name: take(pa.concat_arrays([piece[name] for piece in pieces]), place) for name in names}


def citable(audience: Audience, catalogue: Catalogue) -> Audience:
    """With only those consumed items and works that a reason may name."""
    history, works, blocked = audience.history, audience.rows["works"], audience.rows["blocked"]
    items = np.append(history.columns["item"], works.columns["item"])
    allowed = np.zeros(len(items), bool)
    for block in catalogue:
        allowed |= np.append(block.items["allowed"], False)[find(block.items["item"], items)]
    consumed, made = np.split(allowed, [history.starts[-1]])
    keys = (each.rows.astype(np.int64) * 2**32 + each.columns["creator"] for each in (blocked, history))
    history = history.where(consumed & (history.columns["events"] > 0) & (find(*keys) < 0))
    return audience.with_rows(history=history, works=works.where(made))
