"""Approximate retrieval: a FAISS inverted file over a block's promising items, probed as widely as its recall needs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from sparkugc.engine.blocks import Array, Arrays, Block, joined, message, of_kind, select_rows
from sparkugc.engine.sparse import find
from sparkugc.engine.vectors import norms

WANTED_RECALL, HEAD_RECALL = 0.97, 0.99
DEVIATIONS = (2, 3, 4.5, 7)
LISTS_IN_A_HEAD = 10
# One block may hold this many times its even share of a list.
UNEVEN = 1.5
# The index holds bytes, so it proposes a few more than a list needs, which are then scored in full.
SPARE = 1.25
# Below this an index is no faster than the exact scan.
FEWEST_ITEMS = 1000
TRAINED_PER_CELL, TRAINING_STEPS = 24, 6
WIDENING = 1.5
# FAISS's vector code wants a multiple of this many dimensions.
LANES = 8
USERS_AT_ONCE = 32


@dataclass(frozen=True)
class Trial:
    """A sample of users. The even ones choose the number of probes, and the odd ones measure the recall."""

    queries: Array
    consumed_row: Array
    consumed_item: Array
    top_n: int
    blocks: int


class Index:
    """The bias is one more dimension, scaled so that the cells follow it as much as a score does."""

    def __init__(self, cells: Any, items: Array, bias_weight: float, blocks: int) -> None:
        self.cells, self.items, self.bias_weight, self.blocks = cells, items, bias_weight, blocks

    @classmethod
    def built(cls, items: Arrays, bias_weight: float, blocks: int) -> "Index":
        import faiss

        keys = _extended(items["vector"], (items["bias"] - items["bias"].mean()) / bias_weight)
        count = min(ceil(2 * len(keys) ** 0.5), len(keys) // TRAINED_PER_CELL)
        cells: Any = faiss.index_factory(keys.shape[1], f"IVF{count},SQ8", faiss.METRIC_INNER_PRODUCT)
        cells.cp.niter, cells.cp.min_points_per_centroid = TRAINING_STEPS, 1
        cells.cp.max_points_per_centroid = TRAINED_PER_CELL
        cells.train(keys)
        cells.add(keys)
        return cls(cells, items["item"], bias_weight, blocks)

    @classmethod
    def from_arrays(cls, block: Arrays) -> "Index":
        import faiss

        return cls(
            faiss.deserialize_index(block["cells"]), block["item"], float(block["bias_weight"]), int(block["blocks"])
        )

    def to_arrays(self) -> Arrays:
        import faiss

        return {
            "cells": faiss.serialize_index(self.cells),
            "item": self.items,
            "bias_weight": np.array(self.bias_weight),
            "blocks": np.array(self.blocks),
        }

    def share_of(self, top_n: int) -> int:
        """How many of a list's items this block may hold."""
        return min(top_n, ceil(UNEVEN * top_n / self.blocks + top_n**0.5))

    def search(self, queries: Array, count: int) -> Array:
        """Each query's places in `items`, or -1."""
        return self.cells.search(_extended(queries, np.full(len(queries), self.bias_weight)), ceil(SPARE * count))[1]


def index_block(trial: Trial, block: int, rows: Arrays) -> Iterator[Block]:
    """The index of a block of items, and for each measured user the block's best scores with which were found."""
    candidates = np.flatnonzero(rows["shown"] & rows["scored"])
    columns = {name: rows[name] for name in ("item", "vector", "bias")}
    items = select_rows(columns, candidates[np.argsort(rows["item"][candidates])])
    if not len(candidates):
        return
    best, scores = _exact_best(trial, items)
    found = np.ones(best.shape, bool)
    if len(candidates) >= FEWEST_ITEMS:
        # The blocks share each list between them.
        is_wanted = np.isfinite(scores) & (np.arange(best.shape[1]) < ceil(trial.top_n / trial.blocks))
        is_wanted[1::2] = False
        head = _head(trial.queries, items, best[is_wanted], max(FEWEST_ITEMS, LISTS_IN_A_HEAD * trial.top_n))
        index = Index.built(select_rows(items, head), max(float(np.median(norms(trial.queries))), 1e-3), trial.blocks)
        history = np.bincount(trial.consumed_row, np.isin(trial.consumed_item, index.items), len(best)).astype(int)
        ends = np.ceil(SPARE * (index.share_of(trial.top_n) + history)).astype(int)
        while True:
            proposed = np.append(head, -1)[index.search(trial.queries, index.share_of(trial.top_n) + history.max())]
            found = np.array([np.isin(own, each[:end]) for own, each, end in zip(best, proposed, ends, strict=True)])
            if found[is_wanted].sum() >= WANTED_RECALL * is_wanted.sum() or index.cells.nprobe >= index.cells.nlist:
                break
            index.cells.nprobe = ceil(WIDENING * index.cells.nprobe)
        yield Block(block, "index", block, index.to_arrays())
    yield Block(0, "trial", block, {"scores": scores[1::2].T, "found": found[1::2].T})


def measure_recall(top_n: int, part: int, inbox: Iterable[Block]) -> Iterator[Block]:
    """The share of the measured users' exact top N, over all blocks, that the indexes found."""
    tried = joined(of_kind(inbox, "trial"))
    best = np.argsort(-tried["scores"], axis=0, kind="stable")[:top_n]
    found, scores = (np.take_along_axis(tried[name], best, axis=0) for name in ("found", "scores"))
    counted = found[np.isfinite(scores)]
    yield message("recall", float(counted.mean()) if len(counted) else 1.0)


def _head(queries: Array, items: Arrays, wanted: Array, fewest: int) -> Array:
    """The places of the items that score high for anyone. Most of a long tail is in nobody's list.

    An item's promise is its mean score over the users plus a few standard deviations. The head is the
    shortest run by any such promise that holds nearly all the `wanted` places.
    """
    keys, spread = items["vector"], np.atleast_2d(np.cov(queries.T))
    spread = (spread + np.eye(len(spread)) * spread.trace() / len(spread)).astype(np.float32) / 2
    mean, deviation = items["bias"] + keys @ queries.mean(axis=0), np.einsum("ij,ij->i", keys @ spread, keys) ** 0.5
    heads = []
    for times in DEVIATIONS:
        promise = mean + times * deviation
        least = np.sort(promise)[-min(fewest, len(promise))]
        heads.append(
            np.flatnonzero(promise >= np.quantile(np.append(promise[wanted], least), 1 - HEAD_RECALL).clip(max=least))
        )
    return min(heads, key=len)


def _exact_best(trial: Trial, items: Arrays) -> tuple[Array, Array]:
    """The places of each user's best unconsumed items in order, and their scores."""
    count, consumed = min(trial.top_n, len(items["item"])), find(items["item"], trial.consumed_item)
    best, best_scores = [], []
    for first in range(0, len(trial.queries), USERS_AT_ONCE):
        scores = trial.queries[first : first + USERS_AT_ONCE] @ items["vector"].T
        scores += items["bias"]
        here = (consumed >= 0) & (trial.consumed_row // USERS_AT_ONCE == first // USERS_AT_ONCE)
        scores[trial.consumed_row[here] - first, consumed[here]] = -np.inf
        for line in scores:
            top = np.flatnonzero(line >= np.partition(line, -count)[-count])
            top = top[np.argsort(-line[top], kind="stable")[:count]]
            best.append(top)
            best_scores.append(line[top])
    return np.array(best), np.array(best_scores)


def _extended(vectors: Array, last: Array) -> Array:
    width = vectors.shape[1]
    extended = np.zeros((len(vectors), (width // LANES + 1) * LANES), np.float32)
    extended[:, :width], extended[:, width] = vectors, last
    return extended
