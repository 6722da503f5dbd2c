"""The log as a graph of users and items, which can be looked at as of any moment.

An edge is a pair, or a creator's tie to their item. Part `i % parts` has node i with all its edges.
The two sides take turns: each works out its nodes' taste vectors from its neighbours' and sends them back
with a few counts. They start from the factor model's users, and so reach the items and users that it never saw.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from sparkugc.engine.blocks import NO_CREATOR, Array, Arrays, Block, joined, of_kind, part_size, select_rows
from sparkugc.engine.memory_exchange import Exchange
from sparkugc.engine.sparse import distinct_sorted, expand, pair_order, row_starts
from sparkugc.models.blend.least_squares import improved
from sparkugc.models.blend.signals import Edges, describe_items, describe_users, passed_on
from sparkugc.retrieval.layout import Layout
from sparkugc.retrieval.tiles import unit_length

GraphSide = Literal["user", "item"]
OTHER: dict[GraphSide, GraphSide] = {"user": "item", "item": "user"}
# More sweeps of means would blur the communities. Least squares gains from more, most of all on a small log.
MEAN_SWEEPS = 2
FEWEST_SWEEPS, MOST_SWEEPS, EDGES_SWEPT = 4, 14, 6_000_000
NOISE, NOISE_ROWS = 0.01, 4099
# The confidence in an edge grows with the root of the graph's sparsity, and L2 with the confidence.
CONFIDENCE_SCALE = 1.7
L2_PER_CONFIDENCE = 4


@dataclass(frozen=True)
class Graph:
    parts: int
    users: int
    items: int
    pairs: int
    width: int
    half_life: float | None  # None: the ages are no times

    def size(self, side: GraphSide, part: int) -> int:
        return part_size(self.users if side == "user" else self.items, part, self.parts)

    @property
    def sweeps(self) -> int:
        return MEAN_SWEEPS if self.half_life else min(max(EDGES_SWEPT // self.pairs, FEWEST_SWEEPS), MOST_SWEEPS)

    @property
    def confidence(self) -> float:
        return CONFIDENCE_SCALE * (self.users * self.items / (self.pairs + self.items)) ** 0.5


def index_side(graph: Graph, side: GraphSide, part: int, edges: Arrays) -> Iterator[Block]:
    """`edges` has user, item, age, weight, made and born. Every item has an edge that made it, with
    NO_CREATOR if need be, and every user one with no item."""
    node, other = edges[side] // graph.parts, edges[OTHER[side]]
    born = np.full(graph.size(side, part), np.inf)
    born[node[edges["made"]]] = edges["age"][edges["made"]]
    order = np.flatnonzero(other != NO_CREATOR)
    order = order[pair_order(node[order], 2 * other[order].astype(np.int64) + edges["made"][order])]
    node, other = node[order], other[order].astype(np.int64)
    # Neighbours' rows arrive by part, and then by index.
    stride, home = max(graph.users, graph.items) // graph.parts + 1, other % graph.parts
    _, neighbour = distinct_sorted(home * stride + other // graph.parts)
    route_parts, routes = np.divmod(distinct_sorted(home * stride + node)[0], stride)
    arrays = {
        "starts": row_starts(node, len(born)),
        "neighbour": neighbour.astype(np.int32),
        "route_starts": row_starts(route_parts, graph.parts),
        "routes": routes.astype(np.int32),
        "node_age": born,
        **{name: edges[name][order] for name in ("age", "weight", "made", "born")},
    }
    yield Block(part, f"{side}.edges", part, arrays)


def sweep[Blocks](
    graph: Graph, layout: Layout, exchange: Exchange[Blocks], indexed: Blocks, now: float
) -> list[Blocks]:
    """Two kept results, which hold the `user_signals` and the `item_signals` as of `now` days before the cut.

    `indexed` holds what `index_side` made, and each part's `start` vectors of users.
    """

    def turn(side: GraphSide, is_last: bool, *inputs: Blocks) -> Blocks:
        step = Turn(graph, side, now, layout if is_last else None)
        return exchange.keep(exchange.run(step, exchange.only(indexed, f"{side}.edges"), *inputs))

    last = {"user": turn("user", False, exchange.only(indexed, "start"))}
    for left in reversed(range(graph.sweeps)):
        for side in ("item", "user"):
            before = [exchange.only(last[side], "vectors")] if side in last else []
            made = turn(side, not left, exchange.only(last[OTHER[side]], "news"), *before)
            if side in last:
                exchange.release(last[side])
            last[side] = made
    return [last["user"], last["item"]]


@dataclass(frozen=True)
class Turn:
    """One side's turn in one part. With a layout, it also describes its nodes to the ranking tasks."""

    graph: Graph
    side: GraphSide
    now: float
    layout: Layout | None

    def __call__(self, part: int, inbox: Iterable[Block]) -> Iterator[Block]:
        blocks = list(inbox)
        (own,), news = of_kind(blocks, f"{self.side}.edges"), of_kind(blocks, "news")
        past = own["age"] > self.now
        starts = np.append(0, np.cumsum(past))[own["starts"]]
        columns = select_rows({name: own[name] for name in ("neighbour", "age", "weight", "made", "born")}, past)
        neighbour = columns.pop("neighbour")
        if news:
            heard = joined(news)
            vectors = self._solved(starts, neighbour, columns["weight"], heard, of_kind(blocks, "vectors"))
            told = heard["counts"][neighbour]
        else:
            vectors = self._first(part, len(starts) - 1, of_kind(blocks, "start"))
            vectors[np.diff(starts) == 0] = 0
            told = np.zeros((len(neighbour), 3), np.float32)
        edges = Edges(len(vectors), expand(starts), self.now, told=told, **columns)

        shared, whole = {"vector": vectors, "counts": passed_on(edges)}, {}
        if not self.graph.half_life:
            whole["gram"] = (vectors.T @ vectors)[None]
            yield Block(part, "vectors", part, {"vector": vectors})
        for to in range(self.graph.parts):
            routes = own["routes"][own["route_starts"][to] : own["route_starts"][to + 1]]
            yield Block(to, "news", part, select_rows(shared, routes) | whole)
        if self.layout:
            yield from self._describe(part, self.layout, edges, own["node_age"], vectors)

    def _first(self, part: int, count: int, given: list[Block]) -> Array:
        vectors = np.zeros((count, self.graph.width), np.float32)
        for start in given:
            vectors[start["user"] // self.graph.parts] = start["vector"]
        if not self.graph.half_life:
            return vectors
        # Faint noise lets a group that is newer than the factor model find a direction of its own.
        noise = np.random.default_rng(part).standard_normal((NOISE_ROWS, self.graph.width), np.float32)
        return unit_length(vectors) + NOISE * np.resize(noise, vectors.shape)

    def _solved(self, starts: Array, neighbour: Array, weight: Array, heard: Arrays, before: list[Block]) -> Array:
        """What decides tomorrow is mostly the community that an item is in, which plain means bring out.
        What decides a held-out pair is finer, and needs least squares."""
        others = heard["vector"]
        if self.graph.half_life:
            return unit_length(csr_array((weight, neighbour, starts), (len(starts) - 1, len(others))) @ others)
        vectors = before[0]["vector"] if before else np.zeros((len(starts) - 1, self.graph.width), np.float32)
        confidence, gram = self.graph.confidence, heard["gram"].sum(axis=0, dtype=np.float64)
        return improved(
            vectors, starts, neighbour, 1 + confidence * weight, others, gram, L2_PER_CONFIDENCE * confidence
        )

    def _describe(self, part: int, layout: Layout, edges: Edges, born: Array, vectors: Array) -> Iterator[Block]:
        index = np.arange(edges.nodes, dtype=np.int32) * self.graph.parts + part
        if self.side == "user":
            rows = {"user": index, "taste": vectors} | describe_users(edges, self.graph.half_life)
            cuts = np.searchsorted(index, np.arange(layout.parts + 1) * layout.users_per_part)
            for to in range(layout.parts):
                yield Block(to, "user_signals", part, select_rows(rows, np.arange(cuts[to], cuts[to + 1])))
            return
        rows = {"item": index, "taste": vectors} | describe_items(edges, born, self.graph.half_life)
        # The blocks are a multiple of the parts, so each block's items are all here.
        stride = layout.blocks // self.graph.parts
        for offset in range(stride):
            block = part + offset * self.graph.parts
            yield Block(block, "item_signals", block, {name: array[offset::stride] for name, array in rows.items()})
