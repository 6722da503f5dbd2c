"""Decayed counts, and how well each half-life would have foretold the log's last days."""

from collections.abc import Iterable, Iterator

import numpy as np

from sparkugc.engine.blocks import Array, Arrays, Block, joined, message, of_kind

# In days: from 45 minutes to three years.
HALF_LIVES = 2.0 ** np.arange(-5, 11)
# For a log too short to learn from.
USUAL_HALF_LIFE = 1.0
DAYS_FORETOLD = 28
LIST_LENGTH = 20
# In days since an item's last new consumer or its creation. The longest is also that of an item without any time.
RECENT_DAYS, LONGEST_SILENCE = 14, 10_000


def decayed_counts(item: Array, age: Array, weight: Array, items: int, now: float, half_life: float) -> Array:
    """Each item's weights as of `now` days before the cut, halved for every half-life of their age by then."""
    past = age > now
    # Of no values at all, bincount gives integers.
    return np.bincount(item[past], weight[past] * np.exp2((now - age[past]) / half_life), items).astype(float)


def count_floor(consumers: Array, silent_days: Array) -> Array:
    """Added to a decayed count, it orders the items whose counts have vanished: recent ones by their consumers, and
    then those that have long been silent.

    A power of the time never vanishes in single precision. The eighth puts a year's silence below what any audience
    or likeness of tastes makes up for.
    """
    return 1e-9 * (consumers + 0.5) * (RECENT_DAYS / np.clip(silent_days, RECENT_DAYS, LONGEST_SILENCE)) ** 8


def count_decayed(now: int, part: int, rows: Arrays) -> Iterator[Block]:
    """`rows` has item, age, weight and is_pair: the pairs, and the creation of each listed item."""
    order = np.lexsort((rows["weight"], rows["age"], rows["item"]))
    items, item = np.unique(rows["item"][order], return_inverse=True)
    age, weight, is_pair = (rows[name][order] for name in ("age", "weight", "is_pair"))
    listed = np.flatnonzero(np.bincount(item[~is_pair], minlength=len(items)))
    first = now + DAYS_FORETOLD
    counts = np.stack([decayed_counts(item, age, weight, len(items), first, half_life) for half_life in HALF_LIVES])
    silent_days = age[np.searchsorted(item, np.arange(len(items)))] - now
    floor = count_floor(np.bincount(item[is_pair], minlength=len(items)), silent_days)
    item, age, weight, is_pair = (column[age <= first] for column in (item, age, weight, is_pair))
    leaders = []
    for start in range(first, now, -1):
        on_day = np.flatnonzero(np.ceil(age) == start)
        gained = np.bincount(item[on_day], is_pair[on_day], len(items))
        for rung, half_life in enumerate(HALF_LIVES):
            best = listed[counts[rung, listed] > 0]
            if len(best) > LIST_LENGTH:
                best = best[counts[rung, best] >= np.partition(counts[rung, best], -LIST_LENGTH)[-LIST_LENGTH]]
            best = best[np.argsort(-counts[rung, best], kind="stable")[:LIST_LENGTH]]
            trial = np.full(len(best), start * len(HALF_LIVES) + rung)
            leaders.append(np.stack([trial, -counts[rung, best], items[best], gained[best]], axis=1))
            counts[rung] *= np.exp2(-1 / half_life)
            counts[rung] += decayed_counts(item[on_day], age[on_day], weight[on_day], len(items), start - 1, half_life)
    yield Block(0, "leaders", part, {"rows": np.concatenate(leaders)})
    scores = (counts + floor).astype(np.float32)
    yield Block(part, "scores", part, {"item": items, "scores": scores})


def choose_half_life(part: int, inbox: Iterable[Block]) -> Iterator[Block]:
    """The one whose daily top lists drew the most new consumers, discounted by rank as in DCG."""
    rows = joined(of_kind(inbox, "leaders"))["rows"]
    trial, _, _, gained = rows[np.lexsort(rows.T[2::-1])].T
    rank = np.arange(len(trial)) - np.searchsorted(trial, trial)
    gain = gained * (rank < LIST_LENGTH) / np.log2(rank + 2)
    merit = np.bincount(trial.astype(np.int64) % len(HALF_LIVES), gain, len(HALF_LIVES))
    # Neighbouring half-lives are nearly the same rule, so averaging with them takes out luck.
    merit = np.convolve(np.pad(merit, 1, "edge"), [1, 2, 1], "valid")
    yield message("half_life", HALF_LIVES[merit >= merit.max()][-1] if np.ptp(merit) else USUAL_HALF_LIFE, to=0)


def scores_under(half_life: float, part: int, inbox: Iterable[Block]) -> Iterator[Arrays]:
    for block in inbox:
        yield {"item": block["item"], "trend": block["scores"][np.searchsorted(HALF_LIVES, half_life)]}
