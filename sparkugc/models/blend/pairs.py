"""The second pass of the blend: all signals of each user's candidates in one block of items."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from sparkugc.engine.blocks import Array
from sparkugc.engine.compiled import compiled, compiled_leaf
from sparkugc.engine.sparse import place_in_row
from sparkugc.models.blend.candidates import NOT_PROPOSED, Candidates, Sources, Ties, followed
from sparkugc.models.blend.signals import ITEM_SIGNALS, PAIR_SIGNALS, SIGNALS, SOURCES, USER_SIGNALS
from sparkugc.retrieval.lists import Lists
from sparkugc.retrieval.scan import Audience, Catalogue, ItemBlock
from sparkugc.retrieval.tiles import dot, norms

USERS_AT_ONCE = 32
WORKS, AGE, IDLE = ITEM_SIGNALS.index("creator_works"), ITEM_SIGNALS.index("age"), USER_SIGNALS.index("idle")
FIRST_SCORE, FIRST_OF_ITEM, FIRST_OF_USER = len(SOURCES), len(PAIR_SIGNALS), len(PAIR_SIGNALS) + len(ITEM_SIGNALS)


class Nodes(NamedTuple):
    """Users, or the items of a block."""

    vector: Array
    taste: Array
    taste_norm: Array
    signals: Array


class Described(NamedTuple):
    """Some candidates, with one row of SIGNALS for each."""

    rows: Array  # in the audience
    entries: Array  # in the candidates
    places: Array  # in the block
    signals: Array


@dataclass(frozen=True)
class Shortlists:
    sources: Sources
    audience: Audience
    candidates: Candidates
    follows: Ties
    fans: Ties

    @classmethod
    def drawn_up(cls, sources: Sources, lists: Lists, audience: Audience, catalogue: Catalogue) -> Self:
        audience, follows = sources.described(audience), followed(audience)
        starts, fans = audience.by_user("fans", "fan")
        candidates = sources.propose(lists, audience, follows, catalogue)
        return cls(sources, audience, candidates, follows, Ties(starts, fans["fan"], fans.get("items", starts[:0])))

    def describe(self, block: ItemBlock, rows: Array) -> Iterator[Described]:
        """`block` has its signals. Each result is overwritten by the next."""
        items, members = block.items, block.extra["item_signals"]["item"]
        if not len(items["item"]) or not len(rows):
            return
        users, things = (
            Nodes(each["vector"], each["taste"], norms(each["taste"]), each["signals"])
            for each in (self.audience.users, items)
        )
        blocks = int(members[1] - members[0] if len(members) > 1 else members[0] + 1)
        place_of = np.full(items["item"].max() // blocks + 1, -1, np.int32)
        place_of[items["item"] // blocks] = np.arange(len(items["item"]))
        # Below its own length every source's ranks are alike, whatever top_n asks of it.
        log_ranks = np.log1p(np.minimum(np.arange(NOT_PROPOSED + 1), np.array(self.sources.sizes())[:, None]))
        room = USERS_AT_ONCE * int(np.diff(self.candidates.starts).max())
        in_audience, entries, places = np.empty((3, room), np.int64)
        out = Described(in_audience, entries, places, np.empty((room, len(SIGNALS)), np.float32))
        for first in range(0, len(rows), USERS_AT_ONCE):
            count = _describe(
                out, rows[first : first + USERS_AT_ONCE], self.candidates, blocks, items["item"][0] % blocks, place_of,
                users, things, items["bias"], items["creator"], self.follows, self.fans, -log_ranks.astype(np.float32),
            )  # fmt: skip
            yield Described(*(array[:count] for array in out))


@compiled
def _describe(
    out: Described, rows: Array, candidates: Candidates, blocks: int, block: int, place_of: Array,
    users: Nodes, items: Nodes, biases: Array, creators: Array, follows: Ties, fans: Ties, rank_signals: Array,
) -> int:  # fmt: skip
    count, signals = 0, out.signals
    for row in rows:
        for entry in range(candidates.starts[row], candidates.starts[row + 1]):
            slot, home = candidates.items[entry] // blocks, candidates.items[entry] % blocks
            place = place_of[slot] if home == block and slot < len(place_of) else -1
            if place < 0:
                continue
            out.rows[count], out.entries[count], out.places[count] = row, entry, place
            for source in range(FIRST_SCORE):
                signals[count, source] = rank_signals[source, candidates.ranks[entry, source]]
            taste, product = dot(users.vector, row, items.vector, place), dot(users.taste, row, items.taste, place)
            cosine = product / (users.taste_norm[row] * items.taste_norm[place] + np.float32(1e-12))
            tie, tie_back = _log_tie(follows, row, creators[place]), _log_tie(fans, row, creators[place])
            scores = (
                np.float32(max(taste + biases[place] - candidates.best_factor_score[row], -10)),
                np.float32(taste),
                np.log1p(candidates.naive_bayes[entry]) if candidates.naive_bayes[entry] else np.float32(0),
                np.float32(product),
                np.float32(cosine),
                np.log(np.float32(1.02) - cosine),
                tie,
                np.exp(tie - items.signals[place, WORKS]) if tie else np.float32(0),
                tie_back,
                np.float32(min(max(users.signals[row, IDLE] - items.signals[place, AGE], -1), 1)),
            )
            for column in range(len(scores)):
                signals[count, FIRST_SCORE + column] = scores[column]
            for column in range(items.signals.shape[1]):
                signals[count, FIRST_OF_ITEM + column] = items.signals[place, column]
            for column in range(users.signals.shape[1]):
                signals[count, FIRST_OF_USER + column] = users.signals[row, column]
            count += 1
    return count


@compiled_leaf
def _log_tie(ties: Ties, row: int, other: int) -> np.float32:
    place = place_in_row(ties.starts, ties.others, row, other)
    return np.log1p(np.float32(ties.counts[place])) if place >= 0 else np.float32(0)
