"""One partition of the indexed log, from its users' events and its items."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from math import inf

import numpy as np

from sparkugc.data.log import MICROS_A_DAY, Ranges
from sparkugc.engine.blocks import Array, Arrays, Block, joined, message, of_kind, select_rows
from sparkugc.engine.ids import to_text
from sparkugc.engine.sparse import Ragged, find_unsorted, pair_order, row_starts

# New pairs are counted by the quarter of an hour, since every time zone's hours begin at one.
QUARTERS_A_DAY, COUNTED_DAYS = 96, 32


@dataclass(frozen=True)
class Assembly:
    own_items: bool
    window_days: float
    active_days: float | None
    max_age_days: float | None
    max_idle_days: float | None
    events_have_times: bool


def assemble(assembly: Assembly, users: Ranges, partition: int, inbox: list[Block]) -> Iterator[Block]:
    def gathered(kind: str) -> Arrays:
        return dict(joined(of_kind(inbox, kind)))

    first, count = users.starts[partition], len(users.indices(partition))
    pairs = _distinct_pairs(gathered("events"), assembly.window_days)
    row, is_own = pairs["user"] - first, (pairs["user"] == pairs["creator"]) & (not assembly.own_items)
    is_hidden, is_counted = pairs["events"] == 0, (pairs["events"] > 0) & ~is_own

    def by_user(chosen: Array, *names: str) -> Arrays:
        return {"starts": row_starts(row[chosen], count)} | select_rows({name: pairs[name] for name in names}, chosen)

    held, works, accounts = gathered("items"), gathered("works"), gathered("users")
    held["age"], was_met = _without_previews(assembly, held, gathered("met_items"))
    works["age"], _ = _without_previews(assembly, works, gathered("met_works"))
    listed = held["listed"] & (held["created"] | was_met)
    marks = {"listed": listed, "allowed": listed & ~held["blocked"]}
    ages = {"age": held["age"], "idle": np.minimum(held["idle"], held["age"])}
    marks["shown"] = marks["allowed"] & is_fresh(ages, assembly.max_age_days, assembly.max_idle_days)

    idle = accounts["idle"].copy()
    np.minimum.at(idle, row, pairs["latest"])
    np.minimum.at(idle, works["creator"] - first, works["age"])
    is_target = accounts["sampled"] & (idle <= (assembly.active_days or inf))
    targets = select_rows({"user": users.indices(partition), "user_id": accounts["user_id"]}, is_target)
    size = len(targets["user"])
    unblocked: Arrays = {"blocked_starts": np.zeros(size + 1, np.int64), "blocked": np.empty(0, np.int32)}

    counted = by_user(is_counted, "item", "creator", "events", "weight", "age")
    tables: dict[str, Arrays] = {
        "users": {"user_id": accounts["user_id"], "idle": idle},
        "pairs": counted | {"age": counted["age"].astype(np.float32)},
        "hidden": by_user(is_hidden, "item", "creator"),
        "works": Ragged.sorted_from(
            works["creator"] - first, count, {n: works[n] for n in ("item", "age")}, "item"
        ).arrays,
        "targets": targets | unblocked | {"smoothing": np.full(size, np.nan)},
        "items": {"creator": held["creator"]} | ages | marks,
        "item_ids": {name: held[name] for name in ("item_id", "creator_id")},
    }
    yield from (Block(partition, kind, partition, arrays) for kind, arrays in tables.items())

    sums = {
        "pairs": len(counted["item"]),
        "consumers": np.count_nonzero(np.diff(counted["starts"])),
        "targets": size,
        "shown": marks["shown"].sum(),
        "weight": counted["weight"].sum(dtype=np.float64),
        "rows": pairs["rows"].sum(),
        "old_or_weightless": (pairs["rows"] - pairs["events"]).clip(min=0).sum(),
        "own_item": pairs["events"][is_own].sum(),
    }
    summary = {
        "sums": {name: np.asarray(value).item() for name, value in sums.items()},
        "latest": pairs["latest"].min(initial=inf),
        "earliest": counted["age"].max(initial=0),
        "youngest_item": held["age"].min(initial=inf),
        "first_ids": {"user": to_text(accounts["user_id"][:1]), "item": to_text(held["item_id"][:1])},
        "quarters": new_pairs_by_quarter(counted["age"]),
        "digest": digest(*tables.values()),
    }
    yield message("summary", summary, partition)


def is_fresh(items: Arrays, max_age_days: float | None, max_idle_days: float | None) -> Array:
    return (items["age"] <= (max_age_days or inf)) & (items["idle"] <= (max_idle_days or inf))


def digest(*tables: Arrays) -> str:
    found = sha256()
    for array in (array for table in tables for array in table.values()):
        found.update(
            np.ascontiguousarray(array).data if isinstance(array, np.ndarray) else json.dumps(to_text(array)).encode()
        )
    return found.hexdigest()


def _distinct_pairs(events: Arrays, window_days: float) -> Arrays:
    """Of a pair's `rows`, a model learns from its `events`. `latest` is the age of the last with a weight."""
    events = select_rows(events, pair_order(events["user"], events["item"]))
    firsts = np.flatnonzero(np.diff(events["user"], prepend=-1) | np.diff(events["item"], prepend=-1))
    age, has_weight = events["age"], events["weight"] > 0
    is_learned = has_weight & (age <= window_days)
    return {
        **{name: events[name][firsts] for name in ("user", "item", "creator")},
        "rows": np.diff(firsts, append=len(age)),
        # An event that a condensed log may have counted already has no repeats.
        "events": np.maximum(
            np.add.reduceat(is_learned * events["repeats"], firsts, dtype=np.int32),
            np.maximum.reduceat(is_learned, firsts),
        ),
        "weight": np.maximum.reduceat(events["weight"] * is_learned, firsts),
        # A pair that began before the window is as old as the window, so that it never looks new.
        "age": np.minimum(np.maximum.reduceat(np.where(has_weight, age, -inf), firsts), window_days),
        "latest": np.minimum.reduceat(np.where(has_weight, age, inf), firsts),
    }


def _without_previews(assembly: Assembly, items: Arrays, met: Arrays) -> tuple[Array, Array]:
    """Authors open their drafts and scheduled posts. That neither publishes an item nor makes it older.

    Gives each item's age, and whether it counts as published by its events.
    """
    place, earliest = find_unsorted(items["item"], met["item"]), np.full(len(items["age"]), np.nan)
    was_met = np.bincount(place, met["weight"], len(earliest)) > 0
    np.fmax.at(earliest, place, met["age"])
    age = np.fmax(items["stated_age"], np.where(was_met & assembly.events_have_times, earliest, np.nan))
    return np.where(items["is_early"], np.where(np.isnan(age), inf, age), items["age"]), was_met | ~items["is_early"]


def new_pairs_by_quarter(ages: Array) -> list[list[int]]:
    """Quarters back from the cut, from 1, and their pairs. The last also has all pairs that are a month older."""
    if not np.isfinite(ages).any():
        return [[], []]
    quarters = -(-np.rint(ages * MICROS_A_DAY).astype(np.int64) // (MICROS_A_DAY // QUARTERS_A_DAY))
    found = np.unique(np.minimum(quarters, quarters.min() + COUNTED_DAYS * QUARTERS_A_DAY), return_counts=True)
    return [each.tolist() for each in found]
