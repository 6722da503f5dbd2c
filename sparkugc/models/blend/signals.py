"""What the blend knows about a user, an item and the two together at one moment. docs/methods.md lists the signals.

A new signal is one entry in OF_ITEM, OF_USER or OF_CANDIDATE, or in their forms for logs with times. Stored rerankers
know the signals by name, so a name keeps its meaning. In those names, "taste" is the embedding on the graph.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from sparkugc.data.tokens import FIELDS
from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.sparse import Ragged
from sparkugc.features.trending import count_floor, decayed_counts
from sparkugc.models.blend.user_neighbours import Neighbours
from sparkugc.retrieval.scan import ItemBlock

HALF_LIVES = {"hour": 0.04, "hours": 0.2, "day": 1.0, "week": 7.0}
# In days. Shorter and longer spans are all alike.
SHORTEST, LONGEST = 0.02, 3650
LEAST_COUNT = 0.02


class ItemCounts:
    """A partition's items as of `now` days before the cut. Without times, `half_life` is None.

    An item that only a part of the site may see has its counts scaled up to the whole site, by its `scale`.
    """

    def __init__(
        self, consumption: Arrays, created: Array, now: float, half_life: float | None, scale: Array | float = 1
    ) -> None:
        self._pairs, self._now, self._half_life, self.scale = consumption, now, half_life, scale
        past = consumption["age"] > now
        place, age, size = consumption["place"][past], consumption["age"][past].astype(float), len(created)
        self.consumers = np.bincount(place, minlength=size)
        self.exists, self.log_trend = np.ones(size, bool), np.log(scale * (self.consumers + 0.5))
        if half_life:
            oldest, latest = np.zeros(size), np.full(size, np.inf)
            np.maximum.at(oldest, place, age)
            np.minimum.at(latest, place, age)
            self.age = np.where(np.isinf(created) & (self.consumers > 0), oldest, created) - now
            self.trend = self.decayed(half_life) + scale * np.exp2(-np.maximum(self.age, 0) / half_life)
            self.silent_days = np.minimum(latest - now, self.age)
            self.exists = self.age > 0
            self.log_trend = np.log(self.trend + scale * count_floor(self.consumers, self.silent_days))

    def decayed(self, half_life: float) -> Array:
        pairs, size = self._pairs, len(self.consumers)
        return self.scale * decayed_counts(pairs["place"], pairs["age"], pairs["weight"], size, self._now, half_life)

    def signals(self) -> Array:
        """Without those of the item's creator, which another partition knows."""
        return _matrix(self, OF_ITEM | (OF_ITEM_WITH_TIMES if self._half_life else {}), ITEM_SIGNALS)


class UserHistories(NamedTuple):
    """Some users as of `now` days before the cut. A refresh has their pairs outside the pool only as `older_` sums."""

    users: Arrays
    pairs: Ragged
    works: Ragged
    in_pool: Ragged  # those of the pairs that have a `place` in the pool
    pool: Arrays
    now: float

    def mean(self, values: Array) -> Array:
        """Over each user's pairs in the pool, and one further zero."""
        return self.in_pool.total(values) / (self.in_pool.lengths + 1)


class CandidatePairs(NamedTuple):
    """Some users' candidates, as compressed rows of places in the pool."""

    starts: Array
    places: Array
    histories: UserHistories
    edges: csr_array  # each user's pairs and works, by place
    pool: ItemBlock


def _log_consumers(half_life: float, items: ItemCounts) -> Array:
    return np.log(items.decayed(half_life) + LEAST_COUNT)


def _mainstream(of: UserHistories) -> Array:
    return of.mean(of.pool["signals"][of.in_pool.columns["place"], ITEM_SIGNALS.index("consumers")])


def _idle(of: UserHistories) -> Array:
    latest = of.users["older_age"].copy()
    for edges in (of.pairs, of.works):
        np.minimum.at(latest, edges.rows, edges.columns["age"].astype(float))
    return _log_span(latest - of.now)


def _activity(of: UserHistories) -> Array:
    pairs, users = of.pairs.columns, len(of.pairs.lengths)
    recent = decayed_counts(of.pairs.rows, pairs["age"], pairs["weight"], users, of.now, HALF_LIVES["week"])
    return np.log(recent + of.users["older_activity"] + 0.1)


def _delay(of: UserHistories) -> Array:
    pairs = of.in_pool.columns
    born, met = (np.minimum(each, LONGEST * 100) for each in (of.pool["age"][pairs["place"]], pairs["age"]))
    return of.mean(_log_span(born - met))


def _neighbour_lift(of: CandidatePairs) -> Array | None:
    sample = of.pool.extra.get("user_neighbours")
    return Neighbours(**sample).log_lift(of.edges, of.starts, of.places) if sample else None


type Signals[Subject] = dict[str, Callable[[Subject], Array]]

OF_ITEM: Signals[ItemCounts] = {"consumers": lambda items: np.log1p(items.scale * items.consumers)}
OF_ITEM_WITH_TIMES: Signals[ItemCounts] = {
    "age": lambda items: _log_span(items.age),
    "quiet": lambda items: _log_span(items.silent_days),
    "trend": lambda items: np.log(items.trend + LEAST_COUNT),
    **{f"consumers_{name}": partial(_log_consumers, days) for name, days in HALF_LIVES.items()},
}
OF_USER: Signals[UserHistories] = {
    "length": lambda of: np.log1p(of.pairs.lengths + of.users["older_pairs"]),
    "works": lambda of: np.log1p(of.works.lengths + of.users["older_works"]),
    "mainstream": _mainstream,
    "coverage": lambda of: of.users["coverage"],
    "role_similarity": lambda of: of.users["role_similarity"],
}
OF_USER_WITH_TIMES: Signals[UserHistories] = {"idle": _idle, "activity": _activity, "delay": _delay}
# Each gives one value for each candidate, or None where this log has no such signal.
OF_CANDIDATE: dict[str, Callable[[CandidatePairs], Array | None]] = {"neighbour_lift": _neighbour_lift}

SOURCES = ("abcprec", "naive_bayes", "creator", "trending", "trending_alike", "embedding")
# For speed, one compiled loop in proposals.py works these out together, in this order.
PAIR_SIGNALS = (
    *(f"{source}_rank" for source in SOURCES),
    "abcprec_score", "abcprec_taste", "naive_bayes_score", "taste_product", "taste_cosine", "taste_distance",
    "tie", "tie_share", "tie_back", "since_last_visit",
)  # fmt: skip
ITEM_SIGNALS = (*OF_ITEM, "creator_works", "creator_audience", *OF_ITEM_WITH_TIMES)
USER_SIGNALS = (*OF_USER, *OF_USER_WITH_TIMES)
SIGNALS = (*PAIR_SIGNALS, *ITEM_SIGNALS, *USER_SIGNALS, *OF_CANDIDATE)
# These follow the others, where the items have content.
CONTENT_SOURCES = ("terms", "content_vector")
MATCH_SIGNALS = (
    *(f"{field}_{measure}" for field in FIELDS for measure in ("cosine", "recent_cosine", "lift")),
    "content_cosine", "content_recent_cosine", "content_best_cosine", "content_product", "content_focus",
    "content_appeal", "author_match",
)  # fmt: skip
# What a match is worth where no examples say.
USUAL_MATCH = {"category_cosine": 1.0, "tags_cosine": 2.0, "text_cosine": 4.0, "content_cosine": 3.0}
ALL_SIGNALS = (*SIGNALS, *(f"{source}_rank" for source in CONTENT_SOURCES), *MATCH_SIGNALS)
# The places of the signals that the reranker keeps or drops together.
CONTENT_GROUPS = [
    [place for place, name in enumerate(ALL_SIGNALS) if name.startswith(prefixes) and name not in SIGNALS]
    for prefixes in (
        *FIELDS,
        "terms",
        "content_appeal",
        ("content_vector", "content_cosine", "content_recent", "content_best", "content_product", "content_focus"),
    )
]


def signal_names(has_content: bool) -> tuple[str, ...]:
    return ALL_SIGNALS if has_content else SIGNALS


def add_creator_signals(signals: Array, works: Array, audience: Array) -> None:
    """`audience` counts the pairs on all works of each item's creator."""
    signals[..., ITEM_SIGNALS.index("creator_works")] = np.log1p(works)
    signals[..., ITEM_SIGNALS.index("creator_audience")] = np.log1p(audience / (works + 1))


def user_signals(histories: UserHistories, has_times: bool) -> Array:
    return _matrix(histories, OF_USER | (OF_USER_WITH_TIMES if has_times else {}), USER_SIGNALS)


def authorship(signals: Array) -> Array:
    """From USER_SIGNALS: near 1 for a user who has posted and hardly consumed, and soon near 0 for others."""
    pairs, works = (np.expm1(signals[:, USER_SIGNALS.index(name)]) for name in ("length", "works"))
    return (works / np.maximum(works + pairs, 1)) ** 2


def _log_span(days: Array) -> Array:
    return np.log(np.clip(days, 0, LONGEST) + SHORTEST)


def _matrix[Subject](subject: Subject, signals: Signals[Subject], names: tuple[str, ...]) -> Array:
    """A signal that this log lacks is 0."""
    found = {name: signal(subject) for name, signal in signals.items()}
    blank = np.zeros_like(found[names[0]])
    return np.stack([found.get(name, blank) for name in names], axis=1, dtype=np.float32, casting="same_kind")
