"""What the blend knows about a user and about an item at one moment. docs/methods.md lists the signals."""

from dataclasses import dataclass

import numpy as np

from sparkugc.engine.blocks import Array, Arrays
from sparkugc.features.decay import count_floor, decayed_counts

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

# In days. Shorter and longer spans are all alike.
SHORTEST, LONGEST = 0.02, 3650
LEAST_COUNT = 0.02


@dataclass(frozen=True)
class Edges:
    """One side's edges from before `now`."""

    nodes: int
    node: Array
    now: float
    age: Array
    weight: Array
    made: Array
    born: Array  # the age of the edge's item
    told: Array  # what the node at the other end passed on

    def total(self, values: Array) -> Array:
        return np.bincount(self.node, values, self.nodes)

    def latest(self) -> Array:
        """The days since each node's last edge."""
        ages = np.full(self.nodes, np.inf)
        np.minimum.at(ages, self.node, self.age)
        return ages - self.now

    def decayed(self, half_life: float) -> Array:
        return decayed_counts(self.node, self.age, self.weight * ~self.made, self.nodes, self.now, half_life)


def passed_on(edges: Edges) -> Array:
    """Of each node: its pairs, the edges that it made, and the pairs of the nodes at their other ends."""
    counts = edges.total(~edges.made), edges.total(edges.made), edges.total(edges.made * edges.told[:, 0])
    return np.stack(counts, axis=1).astype(np.float32)


def describe_items(edges: Edges, born: Array, half_life: float | None) -> Arrays:
    consumers, works = edges.total(~edges.made), edges.total(edges.made * edges.told[:, 1])
    signals = {
        "consumers": np.log1p(consumers),
        "creator_works": np.log1p(works),
        "creator_audience": np.log1p(edges.total(edges.made * edges.told[:, 2]) / (works + 1)),
    }
    oldest = np.zeros(edges.nodes)
    np.maximum.at(oldest, edges.node[~edges.made], edges.age[~edges.made])
    appeal, age = np.log(consumers + 0.5), np.where(np.isinf(born) & (consumers > 0), oldest, born) - edges.now
    if half_life:
        trend = edges.decayed(half_life) + np.exp2(-np.maximum(age, 0) / half_life)
        silent_days = np.minimum(edges.latest(), age)
        appeal = np.log(trend + count_floor(consumers, silent_days))
        signals |= {
            "age": _log_span(age),
            "quiet": _log_span(silent_days),
            "trend": np.log(trend + LEAST_COUNT),
            **{f"consumers_{name}": np.log(edges.decayed(days) + LEAST_COUNT) for name, days in HALF_LIVES.items()},
        }
    return {"exists": age > 0, "appeal": appeal.astype(np.float32), "signals": _matrix(signals, ITEM_SIGNALS)}


def describe_users(edges: Edges, half_life: float | None) -> Arrays:
    consumed = ~edges.made
    length, works = edges.total(consumed), edges.total(edges.made)
    signals = {
        "length": np.log1p(length),
        "works": np.log1p(works),
        "mainstream": edges.total(consumed * np.log1p(edges.told[:, 0])) / (length + 1),
    }
    if half_life:
        delays = _log_span(np.minimum(edges.born, LONGEST * 100) - np.minimum(edges.age, LONGEST * 100))
        signals |= {
            "idle": _log_span(edges.latest()),
            "activity": np.log(edges.decayed(HALF_LIVES["week"]) + 0.1),
            "delay": edges.total(consumed * delays) / (length + 1),
        }
    return {"known": length + works > 0, "signals": _matrix(signals, USER_SIGNALS)}


def _log_span(days: Array) -> Array:
    return np.log(np.clip(days, 0, LONGEST) + SHORTEST)


def _matrix(signals: Arrays, names: tuple[str, ...]) -> Array:
    """A signal that this log lacks is 0."""
    blank = np.zeros_like(signals[names[0]])
    return np.stack([signals.get(name, blank) for name in names], axis=1, dtype=np.float32, casting="same_kind")
