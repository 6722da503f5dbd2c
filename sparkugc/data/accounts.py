"""Accounts that are unlike a person: bots, and placeholders that stand for many people."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkugc.engine.blocks import DRIVER, Array, Arrays, Block, joined, select_rows
from sparkugc.engine.ids import to_text
from sparkugc.engine.serialization import from_column
from sparkugc.progress import log

# Far out of line is this many times the activity of a busy account, which is at the 99th percentile.
TIMES_BUSY, LEAST_ACTIVITY = 20, 100
# However small the site, this many accounts may be above that percentile.
FEWEST_ABOVE_BUSY = 10
PLACEHOLDER = r"(?i)^(\[.*\]|<.*>|\\N|null|none|nan|n/a|undefined|anonymous|guest|deleted|unknown|-1)$"
MOST_RECORDED, MOST_LOGGED = 100, 5
ACTIVITIES = ("events", "items")


class Account(NamedTuple):
    user_id: Any
    events: int
    items: int


def describe_accounts(sender: int, accounts: Arrays) -> Block:
    """Of one range of accounts: how many have each number of `events` and `items`, and those that could be unusual."""
    events, items = (accounts[name] for name in ACTIVITIES)
    ranked = (events, items, events + items, (events + items) * _is_placeholder(accounts["user_id"]))
    described = dict(
        select_rows(accounts, np.unique([np.argsort(-each, kind="stable")[:MOST_RECORDED] for each in ranked]))
    )
    for name in ACTIVITIES:
        described[f"{name}.values"], described[f"{name}.accounts"] = np.unique(
            accounts[name][accounts[name] > 0], return_counts=True
        )
    return Block(DRIVER, "accounts", sender, described)


def unusual_accounts(described: Sequence[Block], count: int) -> list[tuple[str, int, int]]:
    """The id as text, the events and the items of each, the most active first."""
    found = joined(described)
    share = min(max(1 - FEWEST_ABOVE_BUSY / count, 0.5), 0.99) if count else 0.5
    is_placeholder, is_unusual = _is_placeholder(found["user_id"]), np.zeros(len(found["events"]), bool)
    for name in ACTIVITIES:
        busy = _percentile(found[f"{name}.values"], found[f"{name}.accounts"], share)
        is_unusual |= (found[name] >= max(TIMES_BUSY * busy, LEAST_ACTIVITY)) | ((found[name] > busy) & is_placeholder)
    rows = zip(to_text(found["user_id"]), found["events"].tolist(), found["items"].tolist(), strict=True)
    unusual = (row for row, is_wanted in zip(rows, is_unusual, strict=True) if is_wanted)
    return sorted(unusual, key=lambda row: -row[1] - row[2])[:MOST_RECORDED]


def report_accounts(found: Sequence[Account]) -> None:
    if found:
        named = (f"{row.user_id!r} ({row.events:,} events, {row.items:,} items)" for row in found[:MOST_LOGGED])
        more = f" and {len(found) - MOST_LOGGED} more" if len(found) > MOST_LOGGED else ""
        log.warning(
            "Accounts whose activity is far out of line: %s%s. Put bots and placeholders in input.excluded_users.",
            ", ".join(named),
            more,
        )


def _is_placeholder(ids: pa.Array) -> Array:
    return from_column(pc.match_substring_regex(ids.cast(pa.string()), PLACEHOLDER))


def _percentile(values: Array, counts: Array, share: float) -> float:
    if not len(values):
        return 0
    order = np.argsort(values)
    ends = np.cumsum(counts[order])
    place = share * (ends[-1] - 1)
    low, high = values[order][np.searchsorted(ends, [np.floor(place), np.ceil(place)], side="right")]
    return float(low + (high - low) * (place % 1))
