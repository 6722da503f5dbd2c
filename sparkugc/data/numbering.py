"""Numbering users and items in the order of their ids.

Each *owner* has a range of the ids. Chunks of the input send it their distinct ids, and it answers with their places.
The ranges come from a sample, and no number depends on them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkugc.config.schema import USUAL_NEIGHBOURS
from sparkugc.data.accounts import describe_accounts
from sparkugc.data.log import WORK_OF_A_USER, WORK_OF_AN_ITEM, Axis
from sparkugc.data.spelling import count_doubtful
from sparkugc.engine.blocks import Array, Arrays, Block, joined, of_kind, report, select_rows
from sparkugc.engine.ids import factorize, send_by_id, take
from sparkugc.engine.serialization import from_column


@dataclass(frozen=True)
class Owners:
    splitters: Mapping[Axis, pa.Array]
    has_items_table: bool
    events_have_times: bool
    items_have_times: bool


def address_ids(owners: Owners, axis: Axis, home: int, inbox: list[Block]) -> Iterator[Block]:
    """Only the chunks of events need an answer."""
    for block in inbox:
        if block.kind.startswith("event_"):
            yield from _ask(owners.splitters[axis], block.kind, block.sender, home, block.arrays)
        else:
            yield from send_by_id(owners.splitters[axis], block.kind, block.sender, block["id"], block.arrays)


def number_items(owners: Owners, owner: int, inbox: list[Block]) -> Iterator[Block]:
    """An item is known once it is consumed or created, unless its creator is excluded."""
    chunks = of_kind(inbox, "event_items")
    events, no_users = joined(chunks), owners.splitters["user"][:0]
    rows = joined(of_kind(inbox, "listed_items")) if owners.has_items_table else _no_rows(events["id"][:0], no_users)
    ids, (of_event, of_row) = factorize(events["id"], rows["id"])
    creators, (creator_of_row,) = factorize(rows["creator_id"])
    count, has_creator = len(ids), creator_of_row >= 0

    def marked(places: Array) -> Array:
        return np.bincount(places, minlength=count) > 0

    def greatest(places: Array, values: Array, if_none: float) -> Array:
        found = np.full(count, if_none, values.dtype)
        np.fmax.at(found, places, values)
        return found

    consumed, created, listed = marked(of_event), marked(of_row[rows["created"]]), marked(of_row)
    creator = greatest(of_row, creator_of_row, -1)
    other = len(creators) - 1 - greatest(of_row[has_creator], len(creators) - 1 - creator_of_row[has_creator], -1)
    other[creator < 0] = -1
    stated, first_event = greatest(of_row, rows["age"], np.nan), greatest(of_event, events["earliest"], np.nan)
    first_event[~marked(of_event[events["has_weight"]]) | (not owners.events_have_times)] = np.nan
    age = np.nan_to_num(np.fmax(stated, first_event), nan=np.inf, posinf=np.inf)
    sampled, is_early = marked(of_row[rows["sampled"]]), listed & consumed & (age != stated) & owners.items_have_times
    is_known = (consumed | (created & sampled)) & ~marked(of_row[rows["excluded"]])

    seen = {"item_id": ids, "creator_id": take(creators, other), "other_creator_id": take(creators, creator)}
    yield Block(owner, "seen_items", owner, seen | {"listed": listed, "consumed": consumed})
    counted = {"listed": listed, "consumed": consumed, "matched": listed & consumed, "created": created}
    counted |= {"disputed": creator != other, "known": is_known}
    # Half of an event's cost here is in the neighbours that it brings, and an item keeps only so many.
    per_item = np.bincount(of_event, events["events"], count).astype(np.int64)[is_known]
    work = WORK_OF_AN_ITEM + (per_item + np.minimum(per_item, USUAL_NEIGHBOURS)) // 2
    totals = {name: mask.sum() for name, mask in counted.items()}
    yield report("item", owner, **totals, work=work.sum(), doubtful=count_doubtful(ids))
    yield report(
        "stated_ages",
        owner,
        oldest=[np.fmax.reduce(stated, initial=np.nan)],
        youngest=[np.fmin.reduce(stated, initial=np.nan)],
    )

    blocked = [block["id"] for block in of_kind(inbox, "blocked_items")]
    known = {
        "item_id": ids,
        "creator_id": seen["other_creator_id"],
        "creator": creator,
        "age": age,
        "stated_age": stated,
        "idle": -greatest(of_event, -events["latest"], -np.inf),
        "is_early": is_early,
        "created": created,
        "listed": listed | (not owners.has_items_table),
        "blocked": from_column(pc.is_in(ids, pa.concat_arrays([ids[:0], *blocked]))),
    }
    yield Block(owner, "known_items", owner, select_rows(known, is_known))
    yield Block(owner, "item_work", owner, {"work": work})
    # The answers wait here for the creators' numbers.
    yield from (
        replace(answer, to=owner) for answer in _answers(chunks, _places(is_known)[of_event], "item_places", owner)
    )

    works = np.bincount(creator[is_known & (creator >= 0)], minlength=len(creators)).astype(np.int32)
    is_sampled = np.bincount(creator_of_row[has_creator & rows["sampled"]], minlength=len(creators)) > 0
    yield from _ask(
        owners.splitters["user"], "creators", owner, owner, {"id": creators, "items": works, "sampled": is_sampled}
    )


def number_users(owner: int, inbox: list[Block]) -> Iterator[Block]:
    """A user is known by an event that is not excluded, or by a known item."""
    chunks, askers = of_kind(inbox, "event_users"), of_kind(inbox, "creators")
    consumers, creators = joined(chunks), joined(askers)
    ids, (of_consumer, of_creator) = factorize(consumers["id"], creators["id"])
    events = np.bincount(of_consumer, consumers["events"], len(ids)).astype(np.int64)
    items = np.bincount(of_creator, creators["items"], len(ids)).astype(np.int64)
    is_known = (events > 0) | (items > 0)
    sampled = (events > 0) | (np.bincount(of_creator[creators["sampled"]], minlength=len(ids)) > 0)
    accounts = {"user_id": ids, "events": events, "items": items}
    work = WORK_OF_A_USER + events[is_known]

    yield Block(owner, "seen_users", owner, accounts)
    idle = np.full(len(ids), np.inf)
    np.minimum.at(idle, of_consumer, consumers["idle"])
    yield Block(owner, "known_users", owner, select_rows({"user_id": ids, "sampled": sampled, "idle": idle}, is_known))
    yield Block(owner, "user_work", owner, {"work": work})
    roles = {"consumers": events > 0, "creators": items > 0, "both": (events > 0) & (items > 0), "known": is_known}
    totals = {name: mask.sum() for name, mask in roles.items()}
    yield report("user", owner, **totals, work=work.sum(), doubtful=count_doubtful(ids))
    yield describe_accounts(owner, accounts)
    yield from _answers(chunks, _places(is_known)[of_consumer], "user_places", owner)
    yield from _answers(askers, _places(is_known)[of_creator], "creator_places", owner)


def _no_rows(items: pa.Array, users: pa.Array) -> Arrays:
    marks = dict.fromkeys(("created", "excluded", "sampled"), np.empty(0, bool))
    return {"id": items, "creator_id": users, "age": np.empty(0)} | marks


def _places(is_known: Array) -> Array:
    return np.where(is_known, np.cumsum(is_known, dtype=np.int32) - 1, -1).astype(np.int32)


def _ask(splitters: pa.Array, kind: str, sender: int, home: int, rows: Arrays) -> Iterator[Block]:
    """`home` is the partition that is to get the answers, and an id's `code` its row there."""
    coded = rows | {"code": np.arange(len(rows["id"]), dtype=np.int32)}
    for block in send_by_id(splitters, kind, sender, rows["id"], coded):
        yield replace(block, arrays=block.arrays | {"home": np.array([home])})


def _answers(questions: list[Block], places: Array, kind: str, owner: int) -> Iterator[Block]:
    """To the home of each who asked."""
    ends = np.cumsum([len(asked["code"]) for asked in questions])
    for asked, own in zip(questions, np.split(places, ends[:-1]), strict=True):
        answer = {"code": asked["code"], "place": own, "home": asked["home"]}
        yield Block(int(asked["home"][0]), f"{kind}/{asked.sender}", owner, answer)
