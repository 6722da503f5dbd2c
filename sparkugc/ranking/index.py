"""Approximate retrieval: a FAISS inverted file over one block of items, probed as widely as its recall needs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from sparkugc.numeric.blocks import Array, Arrays, Block, joined, message, of_kind, select_rows
from sparkugc.numeric.sparse import find
from sparkugc.ranking.tiles import norms

WANTED_RECALL = 0.97
# The index holds bytes, so it nominates a few more than a list needs, which are then scored in full.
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

    def __init__(self, cells: Any, items: Array, bias_weight: float) -> None:
        self.cells, self.items, self.bias_weight = cells, items, bias_weight

    @classmethod
    def built(cls, items: Arrays, bias_weight: float) -> "Index":
        import faiss

        keys = _extended(items["vector"], (items["bias"] - items["bias"].mean()) / bias_weight)
        count = min(ceil(2 * len(keys) ** 0.5), len(keys) // TRAINED_PER_CELL)
        cells: Any = faiss.index_factory(keys.shape[1], f"IVF{count},SQ8", faiss.METRIC_INNER_PRODUCT)
        cells.cp.niter, cells.cp.min_points_per_centroid = TRAINING_STEPS, 1
        cells.cp.max_points_per_centroid = TRAINED_PER_CELL
        cells.train(keys)
        cells.add(keys)
        return cls(cells, items["item"], bias_weight)

    @classmethod
    def from_block(cls, block: Block) -> "Index":
        import faiss

        return cls(faiss.deserialize_index(block["cells"]), block["item"], float(block["bias_weight"]))

    def to_arrays(self) -> Arrays:
        import faiss

        return {
            "cells": faiss.serialize_index(self.cells),
            "item": self.items,
            "bias_weight": np.array(self.bias_weight),
        }

    def search(self, queries: Array, count: int) -> Array:
        """Each query's places in `items`, or -1."""
        return self.cells.search(_extended(queries, np.full(len(queries), self.bias_weight)), ceil(SPARE * count))[1]


def index_block(trial: Trial, block: int, rows: Arrays) -> Iterator[Block]:
    """The block of items, its index, and for each measured user the block's best scores with which were found."""
    yield Block(block, "items", block, rows)
    candidates = np.flatnonzero(rows["shown"] & rows["scored"])
    columns = {name: rows[name] for name in ("item", "vector", "bias")}
    items = select_rows(columns, candidates[np.argsort(rows["item"][candidates])])
    if not len(candidates):
        return
    best, scores = _exact_best(trial, items)
    found = np.ones(best.shape, bool)
    if len(candidates) >= FEWEST_ITEMS:
        index = Index.built(items, max(float(np.median(norms(trial.queries))), 1e-3))
        history = np.bincount(trial.consumed_row, np.isin(trial.consumed_item, items["item"]), len(best)).astype(int)
        # The blocks share each list between them.
        share = ceil(trial.top_n / trial.blocks)
        while True:
            nominees = index.search(trial.queries, trial.top_n + history.max())
            ends = np.ceil(SPARE * (trial.top_n + history)).astype(int)
            found = np.array([np.isin(own, each[:end]) for own, each, end in zip(best, nominees, ends, strict=True)])
            if (found | np.isinf(scores))[
                ::2, :share
            ].mean() >= WANTED_RECALL or index.cells.nprobe >= index.cells.nlist:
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
