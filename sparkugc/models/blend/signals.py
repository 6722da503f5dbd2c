"""What the blend knows about a user, an item and the two together at one moment. docs/methods.md lists the signals."""

import numpy as np

from sparkugc.data.tokens import FIELDS
from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.sparse import Ragged
from sparkugc.features.trending import count_floor, decayed_counts

# Stored rerankers know the signals by these names. In them, "taste" is the embedding on the graph.
SOURCES = ("abcprec", "naive_bayes", "creator", "trending", "trending_alike")
PAIR_SIGNALS = (
    *(f"{source}_rank" for source in SOURCES),
    "abcprec_score", "abcprec_taste", "naive_bayes_score", "taste_product", "taste_cosine", "taste_distance",
    "tie", "tie_share", "tie_back", "since_last_visit",
)  # fmt: skip
HALF_LIVES = {"hour": 0.04, "hours": 0.2, "day": 1.0, "week": 7.0}
ITEM_SIGNALS = (
    "consumers", "creator_works", "creator_audience",
    "age", "quiet", "trend", *(f"consumers_{name}" for name in HALF_LIVES),
)  # fmt: skip
USER_SIGNALS = ("length", "works", "mainstream", "idle", "activity", "delay", "coverage", "role_similarity")
SIGNALS = (*PAIR_SIGNALS, *ITEM_SIGNALS, *USER_SIGNALS)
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
    [place for place, name in enumerate(ALL_SIGNALS) if name.startswith(prefixes)]
    for prefixes in (
        *FIELDS,
        "terms",
        "content_appeal",
        ("content_vector", "content_cosine", "content_recent", "content_best", "content_product", "content_focus"),
    )
]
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
        self._pairs, self._now, self._half_life, self._scale = consumption, now, half_life, scale
        past = consumption["age"] > now
        place, age, size = consumption["place"][past], consumption["age"][past].astype(float), len(created)
        self._consumers = np.bincount(place, minlength=size)
        self.exists, self.log_trend = np.ones(size, bool), np.log(scale * (self._consumers + 0.5))
        if half_life:
            oldest, latest = np.zeros(size), np.full(size, np.inf)
            np.maximum.at(oldest, place, age)
            np.minimum.at(latest, place, age)
            self._age = np.where(np.isinf(created) & (self._consumers > 0), oldest, created) - now
            self._trend = self._decayed(half_life) + scale * np.exp2(-np.maximum(self._age, 0) / half_life)
            self._silent_days = np.minimum(latest - now, self._age)
            self.exists = self._age > 0
            self.log_trend = np.log(self._trend + scale * count_floor(self._consumers, self._silent_days))

    def signals(self) -> Array:
        """Without those of the item's creator, which another partition knows."""
        signals = {"consumers": np.log1p(self._scale * self._consumers)}
        if self._half_life:
            signals |= {
                "age": _log_span(self._age),
                "quiet": _log_span(self._silent_days),
                "trend": np.log(self._trend + LEAST_COUNT),
                **{f"consumers_{name}": np.log(self._decayed(days) + LEAST_COUNT) for name, days in HALF_LIVES.items()},
            }
        return _matrix(signals, ITEM_SIGNALS)

    def _decayed(self, half_life: float) -> Array:
        pairs, size = self._pairs, len(self._consumers)
        return self._scale * decayed_counts(pairs["place"], pairs["age"], pairs["weight"], size, self._now, half_life)


def signal_names(has_content: bool) -> tuple[str, ...]:
    return ALL_SIGNALS if has_content else SIGNALS


def add_creator_signals(signals: Array, works: Array, audience: Array) -> None:
    """`audience` counts the pairs on all works of each item's creator."""
    signals[..., ITEM_SIGNALS.index("creator_works")] = np.log1p(works)
    signals[..., ITEM_SIGNALS.index("creator_audience")] = np.log1p(audience / (works + 1))


def user_signals(users: Arrays, pairs: Ragged, works: Ragged, pool: Arrays, now: float, has_times: bool) -> Array:
    """`pairs` and `works` are those from before `now`. A pair has its item's `place` in the pool, or -1."""
    in_pool = pairs.where(pairs.columns["place"] >= 0)
    place, divisor = in_pool.columns["place"], in_pool.lengths + 1
    signals = {
        "length": np.log1p(pairs.lengths + users["older_pairs"]),
        "works": np.log1p(works.lengths + users["older_works"]),
        "mainstream": in_pool.total(pool["signals"][place, ITEM_SIGNALS.index("consumers")]) / divisor,
        **{name: users[name] for name in ("coverage", "role_similarity")},
    }
    if has_times:
        latest, age = users["older_age"].copy(), pairs.columns["age"]
        for edges in (pairs, works):
            np.minimum.at(latest, edges.rows, edges.columns["age"].astype(float))
        born, met = (np.minimum(each, LONGEST * 100) for each in (pool["age"][place], in_pool.columns["age"]))
        activity = decayed_counts(pairs.rows, age, pairs.columns["weight"], len(divisor), now, HALF_LIVES["week"])
        signals |= {
            "idle": _log_span(latest - now),
            "activity": np.log(activity + users["older_activity"] + 0.1),
            "delay": in_pool.total(_log_span(born - met)) / divisor,
        }
    return _matrix(signals, USER_SIGNALS)


def authorship(signals: Array) -> Array:
    """From USER_SIGNALS: near 1 for a user who has posted and hardly consumed, and soon near 0 for others."""
    pairs, works = (np.expm1(signals[:, USER_SIGNALS.index(name)]) for name in ("length", "works"))
    return (works / np.maximum(works + pairs, 1)) ** 2


def _log_span(days: Array) -> Array:
    return np.log(np.clip(days, 0, LONGEST) + SHORTEST)


def _matrix(signals: Arrays, names: tuple[str, ...]) -> Array:
    """A signal that this log lacks is 0."""
    blank = np.zeros_like(signals[names[0]])
    return np.stack([signals.get(name, blank) for name in names], axis=1, dtype=np.float32, casting="same_kind")
