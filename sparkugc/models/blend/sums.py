"""What the users' partitions tell the pool's items: of their creators, and sums toward their embeddings."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from sparkugc.data.log import IndexedLog
from sparkugc.engine.blocks import NO_CREATOR, Array, Arrays, Block, joined, of_kind, one, report, select_rows
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.sparse import Ragged, distinct_sorted, find
from sparkugc.features.sample import is_sampled, sampled_share
from sparkugc.models.blend.embeddings import MEAN_SWEEPS, Graph, LeastSquares, edges_before, user_means
from sparkugc.retrieval.tiles import norms, unit_length

type Moments = tuple[float, ...]


def describe_creators(
    moments: Moments, cap: int | None, index: Shared, log: IndexedLog, partition: int, inbox: list[Block]
) -> Iterator[Block]:
    """For the pool's items: the vector and the works of the creators who are here, and these users' pairs on any."""
    pool, first = joined(index.blocks()), log.users.first(partition)
    pairs, works = (Ragged.of(one(inbox, kind).arrays) for kind in ("pairs", "works"))
    own = np.flatnonzero((pool["creator"] >= first) & (pool["creator"] < first + log.users.size(partition)))
    row, is_dated = pool["creator"][own] - first, log.has_times and not log.items_are_undated
    made = np.column_stack([works.total((works.columns["age"] > now) | (not is_dated))[row] for now in moments])
    told = {
        "item": pool["item"][own],
        "vector": one(inbox, "creator_vectors")["vector"][row],
        "works": made.astype(np.int32),
    }
    yield from log.items.send("creators", partition, told["item"], told)

    attributed = np.flatnonzero(pool["creator"] != NO_CREATOR)
    creators, of_item = distinct_sorted(pool["creator"][attributed])
    place, age = find(creators, pairs.columns["creator"]), pairs.columns["age"]
    counts = [np.bincount(place[(place >= 0) & (age > now)], minlength=len(creators))[of_item] for now in moments]
    sums = {"item": pool["item"][attributed], "pairs": np.column_stack(counts).astype(np.int32)}
    yield from log.items.send("audiences", partition, sums["item"], sums)

    # How many of each user's items the pool's creators have consumed.
    is_fan = (
        (find(creators, log.users.indices(partition)) >= 0)[pairs.rows]
        & (pairs.columns["creator"] != NO_CREATOR)
        & (age > moments[0])
    )
    ties, items = np.unique(
        pairs.columns["creator"][is_fan].astype(np.int64) << 32 | (pairs.rows[is_fan] + first), return_counts=True
    )
    fans = {"user": (ties >> 32).astype(np.int32), "fan": ties.astype(np.int32), "items": items.astype(np.int32)}
    yield from log.users.send("fans", partition, fans["user"], fans)
    for targets in of_kind(inbox, "targets"):
        consumed = np.append(pairs.lengths + np.diff(one(inbox, "hidden")["starts"]), 0)
        lost = consumed[np.minimum(targets["user"] - first, len(consumed) - 1)]
        yield report(
            "eligible", partition, fewest=_fewest_eligible(pool["creator"][pool["shown"]], cap, targets.arrays, lost)
        )


def _fewest_eligible(creator: Array, cap: int | None, targets: Arrays, consumed: Array) -> int:
    """No target's list from the pool can be shorter than this."""
    creators, places = np.unique(creator, return_counts=True)
    places = np.append(np.where(creators == NO_CREATOR, places, np.minimum(places, cap or len(creator))), 0)
    blocked = Ragged(targets["blocked_starts"], {}).total(places[find(creators, targets["blocked"])])
    return int(places.sum() - (consumed + blocked + places[find(creators, targets["user"])]).max(initial=0))


def item_embeddings(moments: Moments, index: Shared, log: IndexedLog, users: Blocks) -> Blocks:
    """The blocks that `mean_embeddings` takes. `users` has the pairs, the works and the `user_model`."""
    if not log.has_times:
        sample = log.run(partial(_send_sample, moments, index, sampled_share(log)), users)
        return log.engine.run(partial(_solve, index, log.detached()), 1, sample)
    sums = log.run(partial(_send_sums, moments, index, Shared()), users)
    for _ in range(MEAN_SWEEPS - 1):
        items = log.share(partial(_means, len(moments), index), sums)
        sums = log.run(partial(_send_sums, moments, index, items), users)
    return sums


def mean_embeddings(items: Array, moments: int, width: int, is_mean: bool, inbox: list[Block]) -> Array:
    """(items, moments, width)"""
    total = np.zeros((len(items) * moments, width), np.float32)
    for sums in of_kind(inbox, "sums"):
        total[find(items, sums["item"]) * moments + sums["moment"]] += sums["direction"] * sums["norm"][:, None]
    return (unit_length(total) if is_mean else total).reshape(len(items), moments, width)


def _graphs(moments: Moments, index: Shared, log: IndexedLog, inbox: list[Block]) -> Iterator[Graph]:
    pool = joined(index.blocks())
    pairs, works = (Ragged.of(one(inbox, kind).arrays) for kind in ("pairs", "works"))
    pairs = Ragged(pairs.starts, {name: pairs.columns[name] for name in ("item", "weight", "age")})
    for moment, now in enumerate(moments):
        members = {"item": pool["item"], "member": pool["member"][:, moment]}
        yield Graph.of(*edges_before(log, pairs, works, members, now), len(pool["item"]))


def _send_sums(
    moments: Moments, index: Shared, earlier: Shared, log: IndexedLog, partition: int, inbox: list[Block]
) -> Iterator[Block]:
    users, items = one(inbox, "user_model"), joined(index.blocks())["item"]
    embeddings, pieces = joined(earlier.blocks())["embedding"] if earlier.loaders else None, []
    for moment, graph in enumerate(_graphs(moments, index, log, inbox)):
        before = None if embeddings is None else embeddings[:, moment].astype(np.float32)
        sums = graph.weights.T @ user_means(graph, users["user"], users["vector"].astype(np.float32), before)
        pieces.append(Block(0, "", 0, _in_transit(log, items, moment, sums)))
    rows = joined(pieces)
    return log.items.send("sums", partition, rows["item"], rows)


def _in_transit(log: IndexedLog, items: Array, moment: int, vectors: Array) -> Arrays:
    lengths = norms(vectors)
    rows = select_rows({"item": items, "direction": vectors, "norm": lengths}, lengths > 0)
    direction = (rows["direction"] / rows["norm"][:, None]).astype(_precision(log))
    return rows | {"direction": direction, "moment": np.full(len(direction), moment, np.int16)}


def _precision(log: IndexedLog) -> type[np.floating]:
    """Moving these vectors costs more than computing them."""
    return np.float16 if log.partitions > 1 else np.float32


def _means(moments: int, index: Shared, log: IndexedLog, partition: int, inbox: list[Block]) -> Iterator[Block]:
    items = next(block["item"] for block in index.blocks() if block.sender == partition)
    means = mean_embeddings(items, moments, inbox[0]["direction"].shape[1], True, inbox)
    yield Block(partition, "means", partition, {"embedding": means.astype(_precision(log))})


def _send_sample(
    moments: Moments, index: Shared, share: float, log: IndexedLog, partition: int, inbox: list[Block]
) -> Iterator[Block]:
    (graph,), users = _graphs(moments, index, log, inbox), one(inbox, "user_model")
    rows = np.flatnonzero(is_sampled(share, users["user"]))
    weights = graph.weights[rows]
    edges = {"length": np.diff(weights.indptr), "place": weights.indices.astype(np.int32), "weight": weights.data}
    yield Block(0, "sample", partition, edges | {"vector": users["vector"][rows]})


def _solve(index: Shared, log: IndexedLog, partition: int, inbox: list[Block]) -> Iterator[Block]:
    sample, items = joined(inbox), joined(index.blocks())["item"]
    starts = np.append(0, np.cumsum(sample["length"]))
    weights = csr_array((sample["weight"], sample["place"], starts), (len(starts) - 1, len(items)))
    solved = LeastSquares.solved(weights, sample["vector"].astype(np.float32))
    yield Block(0, "least_squares", 0, {"confidence": np.array(solved.confidence)})
    rows = _in_transit(log, items, 0, solved.items)
    yield from log.items.send("sums", 0, rows["item"], rows)
