"""One ranking task: its users stay, and the catalogue streams past them a block at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import ClassVar, NamedTuple

import numpy as np

from sparkugc.engine.blocks import STREAMED, Array, Arrays, Block, joined, of_kind, select_rows
from sparkugc.engine.sparse import expand, find, pair_order, row_starts
from sparkugc.engine.spool import spooled
from sparkugc.retrieval.lists import Lists, finished_lists, of_length, offer_ranking

NO_REASON = -1

# From rows of the audience and places in a block of items to a new float32 matrix of scores.
type DenseScores = Callable[[Array, Array | slice], Array]


@dataclass(frozen=True)
class Audience:
    """A task's users in order, with the model's columns for each, and their histories."""

    users: Arrays
    history_starts: Array
    history: Arrays  # item, events (0: hidden, and no evidence of taste), and the scorer's own columns
    extra: dict[str, Arrays]  # any other tables about these users, by kind

    def __len__(self) -> int:
        return len(self.users["user"])

    @cached_property
    def personal(self) -> Array:
        """The rows of the users whom the model can score."""
        return np.flatnonzero(self.users["scored"])

    def with_history(self, kept: Array) -> "Audience":
        starts = row_starts(expand(self.history_starts)[kept], len(self))
        return replace(self, history_starts=starts, history=select_rows(self.history, kept))

    def with_users(self, columns: Arrays) -> "Audience":
        return replace(self, users=self.users | columns)

    def only(self, chosen: Array) -> "Audience":
        """The users whom this mask marks."""
        starts = np.append(0, np.cumsum(np.diff(self.history_starts)[chosen]))
        history = select_rows(self.history, chosen[expand(self.history_starts)])
        return Audience(select_rows(self.users, chosen), starts, history, self.extra)

    def by_user(self, kind: str, column: str) -> tuple[Array, Arrays]:
        """An extra table as compressed rows, each sorted by the column."""
        none = np.empty(0, np.int32)
        return _by_user(self.users["user"], self.extra.get(kind, {"user": none, column: none}), column)


class ItemBlock(NamedTuple):
    items: Arrays
    extra: dict[str, Block]  # the scorer's own blocks for these items, by kind

    def only(self, chosen: Array) -> "ItemBlock":
        return ItemBlock(select_rows(self.items, chosen), self.extra)


type Catalogue = Iterable[ItemBlock]


class Scorer(ABC):
    # Whether `prepared` reads the catalogue.
    reads_ahead: ClassVar[bool] = False

    def prepared(self, lists: Lists, audience: Audience, catalogue: Catalogue) -> tuple["Scorer", Audience]:
        """The scorer and the audience with which to fill these lists."""
        learned = np.bincount(expand(audience.history_starts), audience.history["events"], len(audience))
        return self, audience.with_users({"scored": audience.users["scored"] & (learned > 0)})

    @abstractmethod
    def offer(self, lists: Lists, audience: Audience, block: ItemBlock) -> None:
        """Offer the block's items to the users in `audience.personal`."""

    @abstractmethod
    def dense(self, audience: Audience, block: ItemBlock) -> DenseScores:
        """Any score of the block, for exact AUC. A score does not depend on which others are asked for."""

    def sources(self, rows: Array, items: Array) -> Array:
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


def rank_users(scorer: Scorer, order: Order, part: int, inbox: Iterable[Block]) -> Iterator[Arrays]:
    for audience, catalogue in meet(inbox, scorer.reads_ahead or order.explain):
        lists = new_lists(audience, order)
        scorer, audience = scorer.prepared(lists, audience, catalogue)
        for block in catalogue:
            fill_lists(scorer, lists, audience, block)
        listed = finished_lists(lists)
        rows = np.searchsorted(lists.users, listed["user"])
        listed["source"] *= scorer.sources(rows, listed["item"])
        if order.explain:
            citable = audience.with_history(audience.history["citable"])
            reasons = scorer.reasons(citable, row_starts(rows, len(audience)), listed, catalogue)
            listed["because_item"] = np.where(listed["source"] > 0, reasons, NO_REASON)
        yield listed


def new_lists(audience: Audience, order: Order) -> Lists:
    blocked_starts, blocked = audience.by_user("blocked", "creator")
    empty = Lists(
        np.empty(0), audience.users["user"], audience.history_starts, audience.history["item"],
        blocked_starts, blocked["creator"], order.cap, np.empty(0),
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


def meet(inbox: Iterable[Block], rereading: bool = True) -> Iterator[tuple[Audience, Catalogue]]:
    """The task's users, with the blocks of items. Nothing if it lacks either."""
    halves = groupby(inbox, key=lambda block: block.sender >= STREAMED)
    is_streamed, blocks = next(halves)
    own = [] if is_streamed else list(blocks)
    if of_kind(own, "users") and (streamed := next(halves, None)):
        with (spooled if rereading else nullcontext)(_item_blocks(streamed[1])) as catalogue:
            yield _audience(own), catalogue


def _audience(own: list[Block]) -> Audience:
    tables = {kind: joined(of_kind(own, kind)) for kind in {block.kind for block in own}}
    users = tables.pop("users")
    users = select_rows(users, np.argsort(users["user"]))
    return Audience(users, *_by_user(users["user"], tables.pop("history"), "item"), tables)


def _by_user(users: Array, table: Arrays, column: str) -> tuple[Array, Arrays]:
    row = find(users, table["user"])
    kept = np.flatnonzero((row >= 0) & (table[column] >= 0))
    kept = kept[pair_order(row[kept], table[column][kept])]
    return row_starts(row[kept], len(users)), {name: array[kept] for name, array in table.items() if name != "user"}


def _item_blocks(blocks: Iterable[Block]) -> Iterator[ItemBlock]:
    for _, together in groupby(blocks, key=lambda block: block.sender):
        by_kind = {block.kind: block for block in together}
        if items := by_kind.pop("items", None):
            yield ItemBlock(items.arrays, by_kind)
