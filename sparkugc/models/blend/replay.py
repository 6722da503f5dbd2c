"""Which of the log's own pairs the reranker learns to predict."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import inf

import numpy as np

from sparkugc.data.log import IndexedLog, Partition, count_pairs
from sparkugc.engine.blocks import Block, of_kind
from sparkugc.engine.hashing import hash_fraction
from sparkugc.engine.sparse import Ragged

# Each sampled user of each day is one list. A busy day has items enough to give this share of its users.
LISTS_WANTED, LISTS_A_DAY, SHARE_OF_A_BUSY_DAY = 15_000, 3000, 0.4
# With fewer, a cold night does not try to learn.
FEWEST_LISTS = 50
BEFORE_ANY_LOG = 2**16
MOST_DAYS, MOST_WARM_DAYS = 90, 7
# The component models that learn from the rest must still be nearly as good as the night's own.
MOST_RECENT_SHARE, MOST_HELD_OUT_SHARE, MOST_HELD_OUT = 0.25, 0.12, 60_000
MOST_FIRST_SHARE = 0.6


@dataclass(frozen=True)
class Snapshot:
    """The labels are the pairs of the day that began `now` days before the cut, for this share of the users."""

    now: float
    share: float
    pairs: int


def recent_days(log: IndexedLog, unseen_days: float | None = None) -> list[Snapshot]:
    """The last days that have pairs, oldest first. With `unseen_days`, only from within those."""
    pairs, users = Counter[float](), Counter[float]()
    for days in of_kind(
        log.keep("days", partial(_count_days, unseen_days or BEFORE_ANY_LOG), log.only("pairs")).reports, "days"
    ):
        pairs.update(dict(zip(days["now"].tolist(), days["pairs"].tolist(), strict=True)))
        users.update(dict(zip(days["now"].tolist(), days["users"].tolist(), strict=True)))
    snapshots: list[Snapshot] = []
    labels, lists = 0, 0.0
    for now in sorted(pairs)[: MOST_WARM_DAYS if unseen_days else MOST_DAYS]:
        labels += pairs[now]
        # One day is better than none, even if it takes much of a short log.
        share = MOST_RECENT_SHARE if snapshots else MOST_FIRST_SHARE
        if lists >= LISTS_WANTED or (not unseen_days and labels > share * log.pair_count):
            break
        wanted = LISTS_A_DAY if unseen_days else min(max(LISTS_A_DAY, SHARE_OF_A_BUSY_DAY * users[now]), LISTS_WANTED)
        lists += min(users[now], wanted)
        snapshots.insert(0, Snapshot(now, wanted / users[now], pairs[now]))
    return snapshots if unseen_days or lists >= FEWEST_LISTS else []


def with_random_last_day(log: IndexedLog, seed: int) -> tuple[IndexedLog, list[Snapshot]]:
    """For a log without times: the same log, aged as if a random part of it had come on its last day."""
    share = min(MOST_HELD_OUT_SHARE, MOST_HELD_OUT / log.pair_count)
    kept = log.keep("aged", partial(_age_at_random, share, seed), log.only("pairs"))
    labels = kept.totals("labels")
    snapshots = (
        [Snapshot(1, LISTS_WANTED / labels["users"], labels["pairs"])] if labels["users"] >= FEWEST_LISTS else []
    )
    return log.with_pairs(kept), snapshots


def _count_days(first: float, partition: Partition) -> Iterator[Block]:
    pairs = partition["pairs"]
    recent = Ragged(pairs["starts"], {"age": pairs["age"]}).where(pairs["age"] <= first)
    # In single precision, an age that equals `first` may lie just above it.
    day = np.floor(first - recent.columns["age"].astype(float)).astype(np.int64).clip(min=0)
    counts = np.bincount(day)
    days = np.flatnonzero(counts)[-MOST_DAYS:]
    kept = day >= days.min(initial=BEFORE_ANY_LOG)
    visits = np.sort(day[kept] << 32 | recent.rows[kept])
    users = np.bincount(visits[np.diff(visits, prepend=-1) != 0] >> 32, minlength=len(counts))
    yield partition.report("days", now=first - days.astype(float), pairs=counts[days], users=users[days])


def _age_at_random(share: float, seed: int, partition: Partition) -> Iterator[Block]:
    pairs = partition.ragged("pairs")
    is_label = hash_fraction("label", seed, pairs.rows + partition.first("user"), pairs.columns["item"]) < share
    yield from count_pairs(partition, pairs.with_columns(age=np.where(is_label, 1, inf).astype(np.float32)))
    yield partition.report("labels", pairs=is_label.sum(), users=np.count_nonzero(pairs.total(is_label)))
