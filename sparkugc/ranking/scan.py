"""One ranking task: its users stay, and the catalogue streams past them a block at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

import numpy as np

from sparkugc.numeric.blocks import Array, Arrays, Block
from sparkugc.numeric.heaps import EMPTY
from sparkugc.numeric.sparse import find, pair_order, row_starts
from sparkugc.ranking.lists import Lists, finished_lists, offer_ranking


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


class Scorer(Protocol):
    def offer(self, lists: Lists, audience: Audience, items: Arrays, extra: dict[str, Block]) -> None:
        """Offer the block's scored items to the users in `audience.personal`."""


class PopularityScorer:
    def offer(self, lists: Lists, audience: Audience, items: Arrays, extra: dict[str, Block]) -> None:
        offer_ranking(lists, audience.personal, items, items["consumers"].astype(np.float32), False)


def rank_users(scorer: Scorer, top_n: int, part: int, inbox: Iterable[Block]) -> Iterator[Arrays]:
    for audience, catalogue in meet(inbox):
        users = audience.users["user"]
        lists = Lists(np.full((len(users), top_n), EMPTY), users, audience.history_starts, audience.history["item"])
        personal = audience.personal
        others = np.setdiff1d(np.arange(len(users)), personal)
        for items, extra in catalogue:
            scored, unscored = _rows(items, items["scored"]), _rows(items, ~items["scored"])
            if len(personal) and len(scored["item"]):
                scorer.offer(lists, audience, scored, extra)
            # Each user meets each item once, from the model or from the fallback, so none repeats.
            for rows, rest in ((personal, unscored), (others, items)):
                offer_ranking(lists, rows, rest, rest["fallback"], True)
        yield finished_lists(lists)


def meet(inbox: Iterable[Block]) -> Iterator[tuple[Audience, Iterator[tuple[Arrays, dict[str, Block]]]]]:
    """The task's users, if it has any, with the stream of item blocks and whatever came with each."""
    own: dict[str, Block] = {}
    for is_own, blocks in groupby(inbox, key=lambda block: block.kind in ("users", "history")):
        if is_own:
            own = {block.kind: block for block in blocks}
        elif "users" in own:
            yield _audience(own), _item_blocks(blocks)


def _audience(own: dict[str, Block]) -> Audience:
    users = _rows(own["users"].arrays, np.argsort(own["users"]["user"]))
    none = np.empty(0, np.int32)
    history = own["history"].arrays if "history" in own else {"user": none, "item": none, "events": none}
    history = _rows(history, pair_order(history["user"], history["item"]))
    row = find(users["user"], history.pop("user"))
    return Audience(users, row_starts(row[row >= 0], len(users["user"])), _rows(history, row >= 0))


def _item_blocks(blocks: Iterable[Block]) -> Iterator[tuple[Arrays, dict[str, Block]]]:
    for _, together in groupby(blocks, key=lambda block: block.sender):
        by_kind = {block.kind: block for block in together}
        if items := by_kind.pop("items", None):
            yield items.arrays, by_kind


def _rows(arrays: Arrays, chosen: Array) -> Arrays:
    if chosen.dtype == bool and chosen.all():
        return arrays
    return {name: array[chosen] for name, array in arrays.items()}
