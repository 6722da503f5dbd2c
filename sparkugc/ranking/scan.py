"""One ranking task: its users stay, and the catalogue streams past them a block at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from sparkugc.numeric.blocks import Array, Arrays, Block
from sparkugc.numeric.heaps import EMPTY
from sparkugc.numeric.sparse import expand, find, pair_order, row_starts
from sparkugc.ranking.lists import Lists, finished_lists, offer_ranking

# Added to the sender of a block that passes a second time.
REPEAT = 2**30

# From rows of the audience and places in a block of items to a new float32 matrix of scores.
DenseScores: TypeAlias = Callable[[Array, Array | slice], Array]


@dataclass(frozen=True)
class Audience:
    """A task's users in order, with the model's columns for each, and their histories."""

    users: Arrays
    history_starts: Array
    history: Arrays  # item, events

    @property
    def personal(self) -> Array:
        """The rows of the users whom the model can score."""
        return np.flatnonzero(self.users["scored"] & (np.diff(self.history_starts) > 0))

    def with_history(self, kept: Array) -> "Audience":
        starts = row_starts(expand(self.history_starts)[kept], len(self.users["user"]))
        return Audience(self.users, starts, select_rows(self.history, kept))


class ItemBlock(NamedTuple):
    items: Arrays
    extra: dict[str, Block]  # the scorer's own blocks for these items, by kind
    is_repeat: bool


class Scorer(Protocol):
    def offer(self, lists: Lists, audience: Audience, items: Arrays, extra: dict[str, Block]) -> None:
        """Offer the block's scored items to the users in `audience.personal`."""

    def dense(self, audience: Audience, items: Arrays, extra: dict[str, Block]) -> DenseScores:
        """Any score of the block, for exact AUC. A score does not depend on which others are asked for."""


class PopularityScorer:
    def offer(self, lists: Lists, audience: Audience, items: Arrays, extra: dict[str, Block]) -> None:
        offer_ranking(lists, audience.personal, items, items["consumers"].astype(np.float32), False)

    def dense(self, audience: Audience, items: Arrays, extra: dict[str, Block]) -> DenseScores:
        return lambda rows, columns: np.tile(items["consumers"][columns].astype(np.float32), (len(rows), 1))


def rank_users(scorer: Scorer, top_n: int, part: int, inbox: Iterable[Block]) -> Iterator[Arrays]:
    for audience, catalogue in meet(inbox):
        lists = new_lists(audience, top_n)
        for block in catalogue:
            fill_lists(scorer, lists, audience, block)
        yield finished_lists(lists)


def new_lists(audience: Audience, top_n: int) -> Lists:
    users = audience.users["user"]
    return Lists(np.full((len(users), top_n), EMPTY), users, audience.history_starts, audience.history["item"])


def fill_lists(scorer: Scorer, lists: Lists, audience: Audience, block: ItemBlock) -> None:
    items, personal = block.items, audience.personal
    scored, unscored = select_rows(items, items["scored"]), select_rows(items, ~items["scored"])
    if len(personal) and len(scored["item"]):
        scorer.offer(lists, audience, scored, block.extra)
    # Each user meets each item once, from the model or from the fallback, so none repeats.
    for rows, rest in ((personal, unscored), (np.setdiff1d(np.arange(len(lists.users)), personal), items)):
        if len(rows):
            offer_ranking(lists, rows, rest, rest["fallback"], True)


def meet(inbox: Iterable[Block]) -> Iterator[tuple[Audience, Iterator[ItemBlock]]]:
    """The task's users, if it has any, with the stream of item blocks."""
    own: dict[str, Block] = {}
    for is_own, blocks in groupby(inbox, key=lambda block: block.kind in ("users", "history")):
        if is_own:
            own = {block.kind: block for block in blocks}
        elif "users" in own:
            yield _audience(own), _item_blocks(blocks)


def select_rows(arrays: Arrays, chosen: Array) -> Arrays:
    if chosen.dtype == bool and chosen.all():
        return arrays
    return {name: array[chosen] for name, array in arrays.items()}


def _audience(own: dict[str, Block]) -> Audience:
    users = select_rows(own["users"].arrays, np.argsort(own["users"]["user"]))
    none = np.empty(0, np.int32)
    history = own["history"].arrays if "history" in own else {"user": none, "item": none, "events": none}
    history = select_rows(history, pair_order(history["user"], history["item"]))
    row = find(users["user"], history.pop("user"))
    return Audience(users, row_starts(row[row >= 0], len(users["user"])), select_rows(history, row >= 0))


def _item_blocks(blocks: Iterable[Block]) -> Iterator[ItemBlock]:
    for sender, together in groupby(blocks, key=lambda block: block.sender):
        by_kind = {block.kind: block for block in together}
        if items := by_kind.pop("items", None):
            yield ItemBlock(items.arrays, by_kind, sender >= REPEAT)
