"""From the scanned chunks to the indexed log. The events move twice: to meet their numbers, and to their users."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import numpy as np

from sparkugc.data.accounts import unusual_accounts
from sparkugc.data.assembly import Assembly, assemble
from sparkugc.data.log import Axis, Ranges, partition_count
from sparkugc.data.numbering import Owners, address_ids, number_items, number_users
from sparkugc.engine.blocks import Array, Block, joined, of_kind, one, read_message, report, select_rows
from sparkugc.engine.engine import Blocks, Engine
from sparkugc.engine.sparse import distinct_sorted
from sparkugc.errors import InputError

MOST_IDS = 2**31 - 1
AXES: tuple[Axis, ...] = ("user", "item")


@dataclass(frozen=True)
class Numbers:
    """Where each owner's numbers begin, and which partition of the log has which."""

    offsets: Mapping[Axis, Array]
    users: Ranges
    items: Ranges


def index_log(owners: Owners, assembly: Assembly, engine: Engine, scanned: Blocks) -> Blocks:
    """The log's blocks, with `seen_users` and `seen_items` for the checks."""
    tasks = len(owners.splitters["user"]) + 1
    of_items = engine.run(
        partial(address_ids, owners, "item"), tasks, scanned.only("event_items", "listed_items", "blocked_items")
    )
    items = engine.keep("items", engine.run(partial(number_items, owners), tasks, of_items))
    of_users = engine.run(partial(address_ids, owners, "user"), tasks, scanned.only("event_users"))
    users = engine.keep("users", engine.run(number_users, tasks, of_users, items.only("creators")))

    numbered = users + items
    numbers = _balanced(engine, numbered, tasks)
    known = numbered.only("known_users", "known_items", "item_places", "creator_places")
    sent = engine.keep("sent", engine.run(partial(_send_known, numbers), tasks, known))
    chunks = scanned.only("events"), users.only("user_places"), sent.only("item_numbers")
    events = engine.run(partial(_send_events, numbers), tasks, *chunks)
    step = partial(assemble, assembly, numbers.users)
    log = engine.keep(
        "log", engine.run(step, len(numbers.users.starts) - 1, events, sent.only("users", "items", "works"))
    )

    ages = joined(of_kind(items.reports, "stated_ages"))
    figures: dict[str, Any] = {axis: dict(numbered.totals(axis)) for axis in AXES}
    figures |= {
        "starts": [numbers.users.starts, numbers.items.starts],
        "stated_ages": [float(np.fmax.reduce(ages["oldest"])), float(np.fmin.reduce(ages["youngest"]))],
        "unusual_accounts": unusual_accounts(of_kind(users.reports, "accounts"), figures["user"]["known"]),
        "partitions": [read_message(each) for each in of_kind(log.reports, "summary")],
    }
    return (log + numbered.only("seen_users", "seen_items")).with_figures(**figures)


def _balanced(engine: Engine, numbered: Blocks, tasks: int) -> Numbers:
    """Ranges of equal work, since the lowest ids are often the oldest and busiest accounts."""

    def before_each(axis: Axis, figure: str) -> Array:
        return np.cumsum([0, *(int(each[figure]) for each in of_kind(numbered.reports, axis))])

    offsets, work = ({axis: before_each(axis, figure) for axis in AXES} for figure in ("known", "work"))
    for axis in AXES:
        if offsets[axis][-1] > MOST_IDS:
            raise InputError(f"The input has {offsets[axis][-1]:,} {axis}s. The limit is {MOST_IDS:,}.")
    count = partition_count(int(work["user"][-1]), int(offsets["item"][-1]))
    cut = engine.keep(
        "cuts", engine.run(partial(_count_below_cuts, work, count), tasks, numbered.only("user_work", "item_work"))
    )
    starts = (np.sum([each[axis] for each in of_kind(cut.reports, "cuts")], axis=0) for axis in AXES)
    return Numbers(offsets, *(Ranges(tuple(each.tolist())) for each in starts))


def _count_below_cuts(work: Mapping[Axis, Array], partitions: int, owner: int, inbox: list[Block]) -> Iterator[Block]:
    counts = {}
    for axis in AXES:
        own = one(inbox, f"{axis}_work")["work"]
        cuts = [ceil(int(work[axis][-1]) * partition / partitions) for partition in range(partitions + 1)]
        counts[axis] = np.searchsorted(work[axis][owner] + np.cumsum(own) - own, cuts)
    yield report("cuts", owner, **counts)


def _send_known(numbers: Numbers, owner: int, inbox: list[Block]) -> Iterator[Block]:
    users, items = one(inbox, "known_users").arrays, dict(one(inbox, "known_items").arrays)
    user = np.arange(*numbers.offsets["user"][owner : owner + 2], dtype=np.int32)
    yield from numbers.users.send("users", owner, user, users)

    item = items["item"] = np.arange(*numbers.offsets["item"][owner : owner + 2], dtype=np.int32)
    creator = items["creator"] = _numbers(of_kind(inbox, f"creator_places/{owner}"), numbers.offsets["user"])[
        items["creator"]
    ]
    yield from numbers.items.send("items", owner, item, items)
    works = select_rows(
        {name: items[name] for name in ("item", "creator", "age", "stated_age", "is_early")}, creator >= 0
    )
    yield from numbers.users.send("works", owner, works["creator"], works)
    # An item that is not known has the place -1.
    blanks: dict[str, Any] = {"item": np.int32(-1), "creator": np.int32(-1), "is_early": False}
    of_places = {name: np.append(items[name], blank) for name, blank in blanks.items()}
    for asked in (block for block in inbox if block.kind.startswith("item_places/")):
        answer = {name: values[asked["place"]] for name, values in of_places.items()}
        yield Block(
            int(asked["home"][0]), asked.kind.replace("places", "numbers"), owner, answer | {"code": asked["code"]}
        )


def _send_events(numbers: Numbers, home: int, inbox: list[Block]) -> Iterator[Block]:
    for chunk in of_kind(inbox, "events"):
        user = _numbers(of_kind(inbox, f"user_places/{chunk.sender}"), numbers.offsets["user"])[chunk["user"]]
        items = joined(of_kind(inbox, f"item_numbers/{chunk.sender}"))
        row_of_code = np.empty(len(items["code"]), np.int32)
        row_of_code[items["code"]] = np.arange(len(row_of_code))
        row = row_of_code[chunk["item"]]
        events = chunk.arrays | {"user": user, "item": items["item"][row], "creator": items["creator"][row]}
        is_known = events["item"] >= 0
        known = select_rows(events, is_known)
        yield from numbers.users.send("events", chunk.sender, known["user"], known)

        # Who first met an item that was consumed before it was created. Its creator's partition dates it too.
        early = np.flatnonzero(items["is_early"][row] & is_known & (user != events["creator"]))
        rows, place = distinct_sorted(row[early])
        met = {name: items[name][rows] for name in ("item", "creator")}
        met |= {"age": np.full(len(rows), -np.inf), "weight": np.bincount(place, chunk["weight"][early]).astype(float)}
        np.maximum.at(met["age"], place, chunk["age"][early])
        yield from numbers.items.send("met_items", chunk.sender, met["item"], met)
        met = select_rows(met, met["creator"] >= 0)
        yield from numbers.users.send("met_works", chunk.sender, met["creator"], met)


def _numbers(answers: Sequence[Block], offsets: Array) -> Array:
    """For each code its number, or -1. So has the code -1."""
    numbers = np.full(sum(len(answer["code"]) for answer in answers) + 1, -1, np.int32)
    for answer in answers:
        numbers[answer["code"]] = np.where(answer["place"] >= 0, answer["place"] + offsets[answer.sender], -1)
    return numbers
