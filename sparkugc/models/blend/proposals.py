"""Some users' candidates from the pool as of one moment, and all signals of each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Array, Arrays, joined, of_kind
from sparkugc.engine.compiled import FLOATS_IN_A_CACHE_LINE, compiled_leaf, compiled_unordered, prefetch_row
from sparkugc.engine.engine import Shared
from sparkugc.engine.sparse import find, look_up, place_in_row
from sparkugc.engine.vectors import dot, norms
from sparkugc.models.blend.audience_shares import Shares
from sparkugc.models.blend.candidates import NOT_PROPOSED, Candidates, Sources, Ties, followed
from sparkugc.models.blend.embeddings import Graph, LeastSquares, edges_before, user_means
from sparkugc.models.blend.interests import Interests
from sparkugc.models.blend.older_history import NO_OLDER_HISTORY, older_ties
from sparkugc.models.blend.pool import WHOLE_KINDS, at_moment
from sparkugc.models.blend.signals import (
    ITEM_SIGNALS,
    MATCH_SIGNALS,
    OF_CANDIDATE,
    PAIR_SIGNALS,
    SIGNALS,
    SOURCES,
    USER_SIGNALS,
    CandidatePairs,
    UserHistories,
    signal_names,
    user_signals,
)
from sparkugc.retrieval.lists import Lists, for_items
from sparkugc.retrieval.scan import ItemBlock, ListOptions, UserBatch, new_lists

USERS_AT_ONCE = 16
OUTSIDE_COLUMNS = ("outside_tokens", "outside_vector")
WORKS, AGE, IDLE = ITEM_SIGNALS.index("creator_works"), ITEM_SIGNALS.index("age"), USER_SIGNALS.index("idle")
FIRST_SCORE, FIRST_OF_ITEM, FIRST_OF_USER = len(SOURCES), len(PAIR_SIGNALS), len(PAIR_SIGNALS) + len(ITEM_SIGNALS)
FIRST_OF_CANDIDATE, FIRST_OF_CONTENT = FIRST_OF_USER + len(USER_SIGNALS), len(SIGNALS)
FIGURES_OF_A_NODE = max(len(ITEM_SIGNALS) + 2, len(USER_SIGNALS) + 2, FLOATS_IN_A_CACHE_LINE)
BIAS, NORM = FIGURES_OF_A_NODE - 2, FIGURES_OF_A_NODE - 1
# A table of this many marks, by a creator's lowest bits, rules out most ties without a search.
TIE_MARKS = 4096
SOURCE_COLUMNS = (
    "creator",
    "vector",
    "bias",
    "embedding",
    "log_trend",
    "signals",
    "prior",
    "whole",
    "counted",
    "audiences",
)


def load_pool(shared: Shared, moment: int = 0) -> ItemBlock:
    """Its `neighbours` are by place."""
    blocks = shared.blocks()
    items, neighbours = at_moment(joined(of_kind(blocks, "pool")), moment), joined(of_kind(blocks, "neighbours"))
    by_place = {name: find(items["item"], neighbours[name]) for name in ("item", "candidate")}
    whole = {each.kind: each.arrays for each in blocks if each.kind in (*WHOLE_KINDS, "pool_content")}
    return ItemBlock(items, {"neighbours": neighbours | by_place} | whole)


def with_user_model(batch: UserBatch, partition: Partition, width: int) -> UserBatch:
    blank = {"vector": np.zeros(width, np.float32), "coverage": np.float32(0), "role_similarity": np.float32(0)}
    blank |= {f"older_{name}": value for name, value in NO_OLDER_HISTORY.items()}
    found = look_up(partition.inbox, "user_model", "user", batch.users["user"], **blank)
    found["has_outside"] = np.zeros(len(batch), bool)
    for outside in partition.received("outside_content"):
        blank = {name: np.zeros_like(outside[name], shape=outside[name].shape[1:]) for name in OUTSIDE_COLUMNS}
        found |= look_up([outside], "outside_content", "user", batch.users["user"], **blank)
        found["has_outside"] = found.pop("known")
        found["outside_tokens"] = found["outside_tokens"].view(np.int32)
    batch = batch.with_users(**found).with_table("older_ties", older_ties(partition), "creator")
    return batch.with_table("fans", partition["fans"], "fan")


class Nodes(NamedTuple):
    """Users, or the pool's items."""

    vector: Array
    embedding: Array
    # The signals, and last the bias and the embedding's norm. In one row they cost one read of the memory.
    figures: Array

    @classmethod
    def of(cls, columns: Arrays) -> "Nodes":
        signals = columns["signals"]
        figures = np.zeros((len(signals), FIGURES_OF_A_NODE), np.float32)
        figures[:, : signals.shape[1]] = signals
        figures[:, BIAS], figures[:, NORM] = columns.get("bias", 0), norms(columns["embedding"])
        return cls(columns["vector"], columns["embedding"], figures)


@dataclass(frozen=True)
class Proposals:
    sources: Sources
    batch: UserBatch  # with each user's embedding and signals
    pool: Arrays
    candidates: Candidates
    follows: Ties
    interests: Interests | None
    shares: Shares | None
    propose: Callable[[UserBatch], Candidates]  # for the same users with other memberships
    paired: Callable[[Array, Array], CandidatePairs]  # from the candidates' starts and places

    @classmethod
    def made(
        cls, sources: Sources, options: ListOptions, batch: UserBatch, pool: ItemBlock, log: IndexedLog, now: float
    ) -> Self:
        """The histories end at `now`. Whoever has neither consumed nor created by then gets none."""
        items, history = pool.items, batch.history
        pairs, works = edges_before(log, history.where(history.columns["events"] > 0), batch.rows["works"], items, now)
        graph, users = Graph.of(pairs, works, len(items["item"]), batch.users), batch.users
        if log.has_times:
            embedding = user_means(graph, users["user"], users["vector"], items["embedding"])
        else:
            embedding = LeastSquares(items["embedding"], float(pool.extra["least_squares"]["confidence"])).users(
                graph.weights
            )
        histories = UserHistories(users, pairs, works, pairs.where(pairs.columns["place"] >= 0), items, now)
        signals = user_signals(histories, log.has_times)
        edges = pairs.lengths + works.lengths + users["older_pairs"] + users["older_works"]
        batch = batch.with_users(embedding=embedding, signals=signals, scored=edges > 0)

        place = find(items["item"], history.columns["item"])
        by_place = batch.with_rows(history=history.with_columns(item=place).where(place >= 0))
        columns = {"item": np.arange(len(items["item"]), dtype=np.int32)} | {
            name: items[name] for name in SOURCE_COLUMNS if name in items
        }
        eligible = ItemBlock(columns, {"neighbours": pool.extra["neighbours"]}).only(may_be_proposed(items))
        follows = followed(pairs, batch.rows["older_ties"])
        interests = Interests.of(pool, batch.users, pairs, works, log.has_times) if sources.has_content else None

        shares = None
        if log.has_audiences and "groups" not in users:
            shares = Shares.of(items, batch.rows["memberships"], (pairs, works), now if log.has_times else None)

        def lists_of(members: UserBatch) -> Lists:
            return for_items(new_lists(members.with_rows(history=by_place.history), options), eligible.items)

        of_all_groups = {}
        if "groups" in users:
            of_all_groups = sources.by_history(lists_of(batch.in_groups(users["groups"])), by_place, follows, eligible)

        def propose(members: UserBatch) -> Candidates:
            return sources.propose(lists_of(members), by_place, follows, eligible, interests, shares, of_all_groups)

        paired = partial(CandidatePairs, histories=histories, edges=graph.weights, pool=pool)
        return cls(sources, batch, items, propose(batch), follows, interests, shares, propose, paired)

    def signals(self) -> Iterator[tuple[slice, Array]]:
        """One row of signals for each of a stretch of the candidates. Each result is overwritten by the next."""
        starts, fans = self.candidates.starts, self.batch.rows["fans"]
        users, items = Nodes.of(self.batch.users), Nodes.of(self.pool)
        creators, marks = self.pool["creator"][self.candidates.places], np.full(TIE_MARKS, -1, np.int32)
        ties_back = Ties(fans.starts, fans.columns["fan"], fans.columns["items"])
        # Below its own length every source's ranks are alike, whatever top_n asks of it.
        ranks = -np.log1p(np.minimum(np.arange(NOT_PROPOSED + 1), np.array(self.sources.sizes())[:, None])).astype(
            np.float32
        )
        width = len(signal_names(self.sources.has_content))
        pairs = self.paired(starts, self.candidates.places)
        computed = [(SIGNALS.index(name), signal(pairs)) for name, signal in OF_CANDIDATE.items()]
        out = np.zeros((USERS_AT_ONCE * int(np.diff(starts).max(initial=0)), width), np.float32)
        for first in range(0, len(self.batch), USERS_AT_ONCE):
            last = min(first + USERS_AT_ONCE, len(self.batch))
            _describe(out, first, last, self.candidates, users, items, creators, self.follows, ties_back, marks, ranks)
            if self.interests:
                self.interests.describe(out, width - len(MATCH_SIGNALS), first, last, starts, self.candidates.places)
            entries, rows = slice(starts[first], starts[last]), out[: starts[last] - starts[first]]
            for column, values in computed:
                if values is not None:
                    rows[:, column] = values[entries]
            yield entries, rows


def may_be_proposed(pool: Arrays) -> Array:
    return pool["shown"] & pool["exists"] & pool["member"]


@compiled_unordered
def _describe(
    signals: Array, first: int, last: int, candidates: Candidates, users: Nodes, items: Nodes,
    creators: Array, follows: Ties, fans: Ties, marks: Array, rank_signals: Array,
) -> None:  # fmt: skip
    """`creators` has each candidate's."""
    for row in range(first, last):
        for ties in (follows, fans):
            for other in ties.others[ties.starts[row] : ties.starts[row + 1]]:
                marks[other % TIE_MARKS] = row
        for entry in range(candidates.starts[row], candidates.starts[row + 1]):
            prefetch_row(items.vector, candidates.places, entry)
            prefetch_row(items.embedding, candidates.places, entry)
            prefetch_row(items.figures, candidates.places, entry)
            place, out = candidates.places[entry], signals[entry - candidates.starts[first]]
            for source in range(len(rank_signals)):
                out[source if source < FIRST_SCORE else source + FIRST_OF_CONTENT - FIRST_SCORE] = rank_signals[
                    source, candidates.ranks[entry, source]
                ]
            factors = dot(users.vector, row, items.vector, place)
            product = dot(users.embedding, row, items.embedding, place)
            cosine = product / (users.figures[row, NORM] * items.figures[place, NORM] + np.float32(1e-12))
            tie = tie_back = np.float32(0)
            if marks[creators[entry] % TIE_MARKS] == row:
                tie, tie_back = _log_tie(follows, row, creators[entry]), _log_tie(fans, row, creators[entry])
            scores = (
                np.float32(max(factors + items.figures[place, BIAS] - candidates.best_factor_score[row], -10)),
                np.float32(factors),
                np.log1p(candidates.naive_bayes[entry]) if candidates.naive_bayes[entry] else np.float32(0),
                np.float32(product),
                np.float32(cosine),
                np.log(np.float32(1.02) - cosine),
                tie,
                np.exp(tie - items.figures[place, WORKS]) if tie else np.float32(0),
                tie_back,
                np.float32(min(max(users.figures[row, IDLE] - items.figures[place, AGE], -1), 1)),
            )
            for column in range(len(scores)):
                out[FIRST_SCORE + column] = scores[column]
            for column in range(FIRST_OF_USER - FIRST_OF_ITEM):
                out[FIRST_OF_ITEM + column] = items.figures[place, column]
            for column in range(FIRST_OF_CANDIDATE - FIRST_OF_USER):
                out[FIRST_OF_USER + column] = users.figures[row, column]


@compiled_leaf
def _log_tie(ties: Ties, row: int, other: int) -> np.float32:
    place = place_in_row(ties.starts, ties.others, row, other)
    return np.log1p(np.float32(ties.counts[place])) if place >= 0 else np.float32(0)
