"""A count of each item's consumers that forgets, at the rate that the log itself suggests."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Array, Arrays, Block, joined, message, read_message
from sparkugc.engine.discounts import discount
from sparkugc.engine.engine import Blocks
from sparkugc.engine.sparse import places_in_rows

# In days: from 45 minutes to three years.
HALF_LIVES = 2.0 ** np.arange(-5, 11)
# For a log too short to learn from.
USUAL_HALF_LIFE = 1.0
TESTED_DAYS, LIST_LENGTH = 28, 20
# In days since an item's last new consumer or its creation. The longest is also that of an item without any time.
RECENT_DAYS, LONGEST_SILENCE = 14, 10_000


def trending(log: IndexedLog, popularity: Blocks, half_life: float | None = None) -> Blocks:
    """`fallback` has every item's score for a stranger, which without times is its `consumers`.

    An item's creation counts like a consumer, so that one without events has a place.
    """
    inputs = popularity.only("consumption"), log.only("items")
    if not log.has_times:
        half_life = None
    elif not half_life:
        chosen = log.engine.keep("half_life", log.engine.run(_choose_half_life, 1, log.run(_daily_leaders, *inputs)))
        half_life = read_message(chosen.reports[0])
    return log.keep("scores", partial(_score, half_life), *inputs).with_figures(half_life=half_life)


def decayed_counts(item: Array, age: Array, weight: Array, items: int, now: float, half_life: float) -> Array:
    """Each item's weights as of `now` days before the cut, halved for every half-life of their age by then."""
    # Beyond this many half-lives nothing is left in single precision.
    counted = np.flatnonzero((age > now) & (age < now + 150 * half_life))
    decayed = weight[counted] * np.exp2((now - age[counted].astype(float)) / half_life)
    # Of no values at all, bincount gives integers.
    return np.bincount(item[counted], decayed, items).astype(float)


def count_floor(consumers: Array, silent_days: Array) -> Array:
    """Added to a decayed count, it orders the items whose counts have vanished: recent ones by their consumers, and
    then those that have long been silent.

    A power of the time never vanishes in single precision. The eighth puts a year's silence below what any audience
    or likeness of embeddings makes up for.
    """
    return 1e-9 * (consumers + 0.5) * (RECENT_DAYS / np.clip(silent_days, RECENT_DAYS, LONGEST_SILENCE)) ** 8


def _events(partition: Partition) -> Arrays:
    """The pairs, and the creation of each listed item."""
    pairs, items = partition["consumption"], partition["items"]
    listed = np.flatnonzero(items["listed"]).astype(np.int32)
    created = {"place": listed, "age": items["age"][listed], "weight": np.ones(len(listed), np.float32)}
    events = {name: np.append(pairs[name], created[name]) for name in created}
    return events | {"is_pair": np.arange(len(events["age"])) < len(pairs["age"])}


def _score(half_life: float | None, partition: Partition) -> Iterator[Block]:
    size = partition.size("item")
    scores = consumers = np.bincount(partition["consumption"]["place"], minlength=size)
    if half_life:
        events, latest = _events(partition), np.full(size, np.inf)
        np.minimum.at(latest, events["place"], events["age"])
        counts = decayed_counts(
            events["place"], events["age"], events["weight"], size, partition.log.idle_days, half_life
        )
        scores = counts + count_floor(consumers, latest - partition.log.idle_days)
    yield partition.block("fallback", {"fallback": scores.astype(np.float32), "consumers": consumers})


def _daily_leaders(partition: Partition) -> Iterator[Block]:
    """For each of the last days and each half-life: the partition's top items as the day began, and what they drew."""
    events, size, first = _events(partition), partition.size("item"), partition.log.idle_days + TESTED_DAYS
    place, age, weight, is_pair = events.values()
    counts = np.stack([decayed_counts(place, age, weight, size, first, half_life) for half_life in HALF_LIVES])
    place, age, weight, is_pair = (column[age <= first] for column in events.values())
    day, unlisted, leaders = np.ceil(age), ~partition["items"]["listed"], []
    for start in range(first, partition.log.idle_days, -1):
        on_day = np.flatnonzero(day == start)
        gained = np.bincount(place[on_day], is_pair[on_day], size)
        counts[:, unlisted] = 0
        for trial, (half_life, count) in enumerate(zip(HALF_LIVES, counts, strict=True), start * len(HALF_LIVES)):
            # The best of any part of the items bound the best of all from below.
            least = np.sort(count[:: size // 2000 + 1])[-LIST_LENGTH:][:1].min(initial=np.inf)
            best = np.flatnonzero((count >= least) & (count > 0))
            best = best[np.argsort(-count[best], kind="stable")[:LIST_LENGTH]]
            columns = np.full(len(best), trial), -count[best], best + partition.first("item"), gained[best]
            leaders.append(np.column_stack(columns))
            count *= np.exp2(-1 / half_life)
            np.add.at(count, place[on_day], weight[on_day] * np.exp2((start - 1 - age[on_day]) / half_life))
    yield partition.block("leaders", {"rows": np.concatenate(leaders)}, to=0)


def _choose_half_life(partition: int, inbox: list[Block]) -> Iterator[Block]:
    """The one whose daily top lists drew the most new consumers, discounted by rank as in DCG."""
    rows = joined(inbox)["rows"]
    trial, _, _, gained = rows[np.lexsort(rows.T[2::-1])].T
    rank = places_in_rows(trial)
    gain = gained * discount(rank, LIST_LENGTH)
    merit = np.bincount(trial.astype(np.int64) % len(HALF_LIVES), gain, len(HALF_LIVES))
    # Neighbouring half-lives are nearly the same rule, so averaging with them takes out luck.
    merit = np.convolve(np.pad(merit, 1, "edge"), [1, 2, 1], "valid")
    yield message("half_life", HALF_LIVES[merit >= merit.max()][-1] if np.ptp(merit) else USUAL_HALF_LIFE)
