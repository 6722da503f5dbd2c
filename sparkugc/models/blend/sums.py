"""What the users' partitions tell the pool's items: of their creators, and sums toward their embeddings."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import NO_CREATOR, Array, Arrays, Block, joined, select_rows, stacked
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.sparse import Ragged, distinct_sorted, expand, find, row_starts
from sparkugc.engine.vectors import norms, unit_length
from sparkugc.features.sample import is_sampled, sampled_share
from sparkugc.models.blend.candidates import followed
from sparkugc.models.blend.embeddings import MEAN_SWEEPS, Graph, LeastSquares, edges_before, user_means
from sparkugc.models.blend.older_history import older_ties
from sparkugc.models.blend.user_neighbours import Neighbours
from sparkugc.retrieval.scan import ListOptions
from sparkugc.retrieval.shortage import count_short_lists

type Moments = tuple[float, ...]


def describe_creators(moments: Moments, options: ListOptions, index: Shared, partition: Partition) -> Iterator[Block]:
    """For the pool's items: the vector and the works of the creators who are here, and these users' pairs on any."""
    pool, first = joined(index.blocks()), partition.first("user")
    pairs, works = (partition.ragged(kind) for kind in ("pairs", "works"))
    own = np.flatnonzero((pool["creator"] >= first) & (pool["creator"] < first + partition.size("user")))
    row, created = pool["creator"][own] - first, partition.log.known_ages(works.columns["age"])
    made = np.column_stack([works.total(created > now)[row] for now in moments])
    older = partition["user_model"]
    told = {
        "item": pool["item"][own],
        "vector": partition["creator_vectors"]["vector"][row],
        "works": (made + older["older_works"][row, None]).astype(np.int32),
        "audience": older["older_audience"][row],
    }
    yield from partition.to_items("creators", told)

    attributed = np.flatnonzero(pool["creator"] != NO_CREATOR)
    creators, of_item = distinct_sorted(pool["creator"][attributed])
    place, age = find(creators, pairs.columns["creator"]), pairs.columns["age"]
    counts = [np.bincount(place[(place >= 0) & (age > now)], minlength=len(creators))[of_item] for now in moments]
    sums = {"item": pool["item"][attributed], "pairs": np.column_stack(counts).astype(np.int32)}
    yield from partition.to_items("audiences", sums)

    # How many of each user's items the pool's creators have consumed.
    is_creator, table = find(creators, partition.indices("user")) >= 0, older_ties(partition)
    earlier = Ragged(row_starts(table["user"] - first, len(is_creator)), table)
    recent = Ragged(pairs.starts, {"creator": pairs.columns["creator"]}).where(
        is_creator[pairs.rows] & (age > moments[0])
    )
    ties = followed(recent, earlier.where(is_creator[earlier.rows]))
    fans = {"user": ties.others, "fan": expand(ties.starts) + np.int32(first), "items": ties.counts}
    yield from partition.to_users("fans", fans)
    if partition.received("targets"):
        yield partition.report(
            "short", short_lists=count_short_lists(options, select_rows(pool, pool["shown"]), partition)
        )


def item_embeddings(moments: Moments, index: Shared, log: IndexedLog, users: Blocks) -> Blocks:
    """The blocks that `mean_embeddings` takes. `users` has the pairs, the works and the `user_model`."""
    if not log.has_times:
        sample = log.run(partial(_send_sample, moments, index, sampled_share(log)), users)
        return log.engine.run(log.adapted(partial(_solve, index)), 1, sample)
    sums = log.run(partial(_send_sums, moments, index, Shared()), users)
    for _ in range(MEAN_SWEEPS - 1):
        items = log.share(partial(_means, len(moments), index), sums)
        sums = log.run(partial(_send_sums, moments, index, items), users)
    return sums


def mean_embeddings(items: Array, moments: int, width: int, partition: Partition) -> Array:
    """(items, moments, width)"""
    total = np.zeros((len(items) * moments, width), np.float32)
    for sums in partition.received("sums"):
        total[find(items, sums["item"]) * moments + sums["moment"]] += sums["direction"] * sums["norm"][:, None]
    return (unit_length(total) if partition.log.has_times else total).reshape(len(items), moments, width)


def _graphs(moments: Moments, index: Shared, partition: Partition) -> Iterator[Graph]:
    pool = joined(index.blocks())
    pairs, works = (partition.ragged(kind) for kind in ("pairs", "works"))
    pairs = Ragged(pairs.starts, {name: pairs.columns[name] for name in ("item", "weight", "age")})
    for moment, now in enumerate(moments):
        members = {"item": pool["item"], "member": pool["member"][:, moment]}
        yield Graph.of(
            *edges_before(partition.log, pairs, works, members, now), len(pool["item"]), partition["user_model"]
        )


def _send_sums(moments: Moments, index: Shared, earlier: Shared, partition: Partition) -> Iterator[Block]:
    users, items = partition["user_model"], joined(index.blocks())["item"]
    embeddings, pieces = joined(earlier.blocks())["embedding"] if earlier.loaders else None, []
    for moment, graph in enumerate(_graphs(moments, index, partition)):
        before = None if embeddings is None else embeddings[:, moment].astype(np.float32)
        sums = graph.weights.T @ user_means(graph, users["user"], users["vector"].astype(np.float32), before)
        pieces.append(_in_transit(partition.log, items, moment, sums))
    rows = stacked(pieces)
    return partition.to_items("sums", rows)


def _in_transit(log: IndexedLog, items: Array, moment: int, vectors: Array) -> Arrays:
    lengths = norms(vectors)
    rows = select_rows({"item": items, "direction": vectors, "norm": lengths}, lengths > 0)
    direction = (rows["direction"] / rows["norm"][:, None]).astype(_precision(log))
    return rows | {"direction": direction, "moment": np.full(len(direction), moment, np.int16)}


def _precision(log: IndexedLog) -> type[np.floating]:
    """Moving these vectors costs more than computing them."""
    return np.float16 if log.partitions > 1 else np.float32


def _means(moments: int, index: Shared, partition: Partition) -> Iterator[Block]:
    items = next(block["item"] for block in index.blocks() if block.sender == partition.number)
    means = mean_embeddings(items, moments, partition.inbox[0]["direction"].shape[1], partition)
    yield partition.block("means", {"embedding": means.astype(_precision(partition.log))})


def _send_sample(moments: Moments, index: Shared, share: float, partition: Partition) -> Iterator[Block]:
    (graph,), users = _graphs(moments, index, partition), partition["user_model"]
    rows = np.flatnonzero(is_sampled(share, users["user"]))
    weights = graph.weights[rows]
    edges = {"length": np.diff(weights.indptr), "place": weights.indices.astype(np.int32), "weight": weights.data}
    yield partition.block("sample", edges | {"vector": users["vector"][rows]}, to=0)


def _solve(index: Shared, partition: Partition) -> Iterator[Block]:
    sample, items = partition["sample"], joined(index.blocks())["item"]
    starts = np.append(0, np.cumsum(sample["length"]))
    weights = csr_array((sample["weight"], sample["place"], starts), (len(starts) - 1, len(items)))
    solved = LeastSquares.solved(weights, sample["vector"].astype(np.float32))
    yield Block(0, "least_squares", 0, {"confidence": np.array(solved.confidence)})
    yield Block(0, "user_neighbours", 0, Neighbours.sampled(weights)._asdict())
    rows = _in_transit(partition.log, items, 0, solved.items)
    yield from partition.to_items("sums", rows)
