"""One ranking task: its partition's users stay, and it reads the shared catalogue a block at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from sparkugc.data.log import Partition
from sparkugc.engine.blocks import NO_CREATOR, Array, Arrays, Block, select_rows
from sparkugc.engine.ids import places_among, take
from sparkugc.engine.sparse import Ragged, find, row_starts
from sparkugc.retrieval.eligibility import NO_OWNER, Eligibility, are_eligible, as_memberships
from sparkugc.retrieval.lists import Lists, empty_lists, finished_lists, for_items, offer_ranking

if TYPE_CHECKING:
    from sparkugc.config.schema import Recommend

NO_REASON = -1
# What bounds a task's memory: the places in the lists and among the candidates of one batch of users.
PLACES_PER_BATCH, USERS_PER_BATCH = 2**25, 2**16
# What a task needs of the log for its audience.
AUDIENCE_KINDS = ("targets", "pairs", "hidden", "works", "memberships", "cooled")
# From rows of the audience and places in a block of items to a new float32 matrix of scores.
type DenseScores = Callable[[Array, Array | slice], Array]


@dataclass(frozen=True)
class UserBatch:
    """Users in the order of their ids, with the model's columns for each."""

    users: Arrays
    # For each user: their `history` by item, in which `events` is 0 for a hidden item; the creators whom they have
    # `blocked`; their `works`; any `memberships`; and what the scorer adds.
    rows: Mapping[str, Ragged]

    @classmethod
    def of(cls, partition: Partition) -> "UserBatch":
        """The targets, or without that block all of the partition's users, under no rules."""
        first, size = partition.first("user"), partition.size("user")
        users = {"user": partition.indices("user"), "smoothing": np.full(size, np.nan)}
        rows = {"blocked": Ragged(np.zeros(size + 1, np.int64), {"creator": np.empty(0, np.int32)})}
        for targets in partition.received("targets"):
            users = {
                name: targets[name] for name in ("user", "user_id", "smoothing", "groups") if name in targets.arrays
            }
            rows["blocked"] = Ragged(targets["blocked_starts"], {"creator": targets["blocked"]})
        history, hidden, works = (partition.ragged(kind) for kind in ("pairs", "hidden", "works"))
        if hidden.starts[-1]:
            history = history.merged(hidden.rows, hidden.columns, "item")
        if not np.array_equal(place := np.minimum(users["user"] - first, size), np.arange(size)):
            history, works = history.take(place), works.take(place)
        for cooled in (_rows_of(users["user_id"], block) for block in partition.received("cooled")):
            # Having been shown an item is not knowing its creator.
            unknown = {"creator": np.full(cooled.starts[-1], NO_CREATOR, np.int32)}
            history = history.merged(cooled.rows, cooled.columns | unknown, "item")
        for block in partition.received("memberships"):
            rows["memberships"] = _rows_of((users if "user_id" in users else partition["users"])["user_id"], block)
        return cls(users | {"scored": np.ones(len(place), bool)}, rows | {"history": history, "works": works})

    def __len__(self) -> int:
        return len(self.users["user"])

    @property
    def history(self) -> Ragged:
        return self.rows["history"]

    @cached_property
    def personal(self) -> Array:
        """The rows of the users whom the model can score."""
        return np.flatnonzero(self.users["scored"])

    @property
    def eligibility(self) -> Eligibility:
        return Eligibility.of(self.users["user"], self.history, self.rows["blocked"], self.rows.get("memberships"))

    def by_group(self) -> Iterator["UserBatch"]:
        """For a feed with groups, these users as members of their first group, then of their second, and so on."""
        if "groups" not in self.users:
            return iter([self])
        return (self.in_groups(groups[:, None]) for groups in self.users["groups"].T)

    def in_groups(self, groups: Array) -> "UserBatch":
        """Each user is also a member of those in their row."""
        held = self.rows.get("memberships") or as_memberships(groups[:, :0])
        added = as_memberships(groups)
        keys, rows = np.append(held.columns["audience"], added.columns["audience"]), np.append(held.rows, added.rows)
        return self.with_rows(memberships=Ragged.of_distinct(rows, len(self), "audience", keys))

    def with_users(self, **columns: Array) -> "UserBatch":
        return replace(self, users=self.users | columns)

    def with_rows(self, **rows: Ragged) -> "UserBatch":
        return replace(self, rows={**self.rows, **rows})

    def with_table(self, name: str, table: Arrays, by: str) -> "UserBatch":
        """From a table with any number of rows for each `user`."""
        table = dict(table)
        order = np.argsort(self.users["user"], kind="stable")
        row = np.append(order, -1)[find(self.users["user"][order], table.pop("user"))]
        return self.with_rows(**{name: Ragged.sorted_from(row[row >= 0], len(self), select_rows(table, row >= 0), by)})

    def take(self, rows: Array) -> "UserBatch":
        return UserBatch(select_rows(self.users, rows), {name: each.take(rows) for name, each in self.rows.items()})

    def batches(self, places_each: int) -> Iterator["UserBatch"]:
        count = -(-len(self) // max(min(USERS_PER_BATCH, PLACES_PER_BATCH // places_each), 1))
        return (
            iter([self]) if count == 1 else map(self.take, np.array_split(np.arange(len(self)), count) if count else ())
        )


def _rows_of(ids: pa.Array, block: Block) -> Ragged:
    """From a block with compressed rows for some `user_id`."""
    arrays = dict(block.arrays)
    known = arrays.pop("user_id")
    return Ragged.of(arrays).take(places_among(ids, known) % (len(known) + 1))


class ItemBlock(NamedTuple):
    # In order: item, creator, shown, allowed, fallback, scored, their ids, any audiences, and the scorer's own columns.
    items: Arrays
    extra: Mapping[str, Arrays]  # the scorer's other tables for these items, by kind

    def only(self, chosen: Array) -> "ItemBlock":
        return ItemBlock(select_rows(self.items, chosen), self.extra)


type Catalogue = Iterable[ItemBlock]


class Scorer(ABC):
    def places_for(self, top_n: int) -> int:
        """How many items it holds for each user, where a finished row counts for four."""
        return 4 * top_n

    def with_model(self, batch: UserBatch, partition: Partition) -> UserBatch:
        """Add what the model has of each user."""
        return batch

    def prepared(self, lists: Lists, batch: UserBatch, catalogue: Catalogue) -> tuple["Scorer", UserBatch]:
        """The scorer and the audience with which to fill these lists."""
        learned = batch.history.total(batch.history.columns["events"])
        return self, batch.with_users(scored=batch.users["scored"] & (learned > 0))

    @abstractmethod
    def offer(self, lists: Lists, batch: UserBatch, block: ItemBlock) -> None:
        """Offer the block's items to the users in `batch.personal`."""

    @abstractmethod
    def dense(self, batch: UserBatch, block: ItemBlock) -> DenseScores:
        """Any score of the block, for exact AUC. A score does not depend on which others are asked for."""

    def sources(self, starts: Array, items: Array) -> Array:
        """For each listed item, the place of its source among the ranker's, from 1."""
        return np.ones(len(items), np.int32)

    def reasons(self, batch: UserBatch, starts: Array, listed: Arrays, catalogue: Catalogue) -> Array:
        """The history item behind each listed one. The history holds only items that may be named."""
        return np.full(len(listed["item"]), NO_REASON, np.int32)


@dataclass(frozen=True)
class ColumnScorer(Scorer):
    """The same score for everyone."""

    column: str

    def offer(self, lists: Lists, batch: UserBatch, block: ItemBlock) -> None:
        offer_ranking(lists, batch.personal, block.items, block.items[self.column].astype(np.float32), False)

    def dense(self, batch: UserBatch, block: ItemBlock) -> DenseScores:
        return lambda rows, columns: np.tile(block.items[self.column][columns].astype(np.float32), (len(rows), 1))


@dataclass(frozen=True)
class ListOptions:
    """What the lists are to be like."""

    top_n: int
    cap: int = 0  # of one creator's items in a list. 0: none.
    explain: bool = False
    active_days: float | None = None  # a user who has been idle for longer keeps the list that is being served
    control: float = 0  # the share of the users who get the trending list

    @classmethod
    def of(cls, chosen: "Recommend", control: float = 0) -> "ListOptions":
        return cls(chosen.top_n, chosen.max_per_creator or 0, chosen.explain, control=control)


def rank_users(scorer: Scorer, options: ListOptions, batch: UserBatch, catalogue: Catalogue) -> Arrays:
    """Rows of row (in the audience), rank, item, score, source (0: the fallback), and if asked for, because_item."""
    return next(rank_groups(scorer, options, batch, catalogue))


def rank_groups(scorer: Scorer, options: ListOptions, everyone: UserBatch, catalogue: Catalogue) -> Iterator[Arrays]:
    """The same for each of `by_group`. The scorer may keep what it has worked out of the users."""
    for members in everyone.by_group():
        lists = new_lists(members, options)
        scorer, batch = scorer.prepared(lists, members, catalogue)
        for block in catalogue:
            fill_lists(scorer, lists, batch, block)
        listed = finished_lists(lists)
        starts = row_starts(listed["row"], len(batch))
        listed["source"] *= scorer.sources(starts, listed["item"])
        if options.explain:
            reasons = scorer.reasons(citable(batch, catalogue), starts, listed, catalogue)
            listed["because_item"] = np.where(listed["source"] > 0, reasons, NO_REASON)
        yield listed


def new_lists(batch: UserBatch, options: ListOptions) -> Lists:
    return empty_lists(batch.eligibility, options.top_n, options.cap)


def fill_lists(scorer: Scorer, lists: Lists, batch: UserBatch, block: ItemBlock) -> None:
    block, personal = block.only(block.items["shown"]), batch.personal
    lists = for_items(lists, block.items)
    items, scored = block.items, block.only(block.items["scored"])
    if len(personal) and len(scored.items["item"]):
        scorer.offer(lists, batch, scored)
    # Each user meets each item once, from the model or from the fallback, so none repeats.
    unscored = select_rows(items, ~items["scored"])
    for rows, rest in ((personal, unscored), (np.flatnonzero(~batch.users["scored"]), items)):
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


def citable(batch: UserBatch, catalogue: Catalogue) -> UserBatch:
    """With only those consumed items and works that a reason may name."""
    history, works = batch.history, batch.rows["works"]
    rows, items = np.append(history.rows, works.rows), np.append(history.columns["item"], works.columns["item"])
    # Unlike a listed item, a reason is one that the user has consumed or created.
    nobody, allowed = np.full(len(batch), NO_OWNER, np.int32), np.zeros(len(items), bool)
    rules = Eligibility.of(nobody, None, batch.rows["blocked"], batch.rows.get("memberships"))
    for block in catalogue:
        place = find(block.items["item"], items)
        here = np.flatnonzero(np.append(block.items["allowed"], False)[place])
        creators = block.items["creator"][place[here]]
        allowed[here] = are_eligible(rules.for_items(block.items), rows[here], items[here], creators)
    consumed, made = np.split(allowed, [history.starts[-1]])
    history = history.where(consumed & (history.columns["events"] > 0))
    return batch.with_rows(history=history, works=works.where(made))
