"""sparkugc's trainer and ranking task on arrays, without Spark."""

import time

import numpy as np
import pandas as pd
import torch

from benchmarks.memory_log import fit_arrays
from benchmarks.site import DIMENSIONS, TOP_N
from sparkugc.engine.sparse import Ragged
from sparkugc.models.factors.equations import Abcprec
from sparkugc.models.factors.plan import Plan
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.scan import ItemBlock, ListOptions, UserBatch, rank_users

JUDGED_USERS = 60_000


def timed_fit(log, held_out_share=0, engine=None, **settings):
    """Seconds; queries, keys and biases; and the history. sim(u) is not part of training, and is a constant here."""
    # As in a Spark task.
    torch.set_num_threads(1)
    held_out = np.random.default_rng(0).random(len(log.user)) < held_out_share
    sim, started = np.full(len(log.user_ids), 0.15, np.float32), time.perf_counter()
    plan = Plan(
        Abcprec(DIMENSIONS), len(log.user_ids), len(log.item_ids), len(log.user), **{"partitions": 1} | settings
    )
    factors, history = fit_arrays(plan, log.user, log.item, log.creator, sim, held_out, engine)
    return (
        time.perf_counter() - started,
        [factors[name].astype(np.float32) for name in ("consumer_vector", "vector", "bias")],
        history,
    )


def ndcg_of_vectors(site, queries, keys, biases):
    log = site.indexed
    found = top_n(log, queries[:JUDGED_USERS], [item_block(log, keys, biases)], 10)
    lists = {"user_id": log.user_ids[found["row"]], "item_id": log.item_ids[found["item"]], "rank": found["rank"]}
    return site.ndcg_at_10(pd.DataFrame(lists)).mean()


def item_block(log, keys, biases, number=0, blocks=1):
    count = len(keys)
    flags = dict.fromkeys(("shown", "scored"), np.ones(count, bool)) | {"fallback": np.zeros(count, np.float32)}
    columns = flags | {"item": np.arange(count, dtype=np.int32), "creator": log.creator, "vector": keys, "bias": biases}
    return ItemBlock({name: array[number::blocks].copy() for name, array in columns.items()}, {})


def top_n(log, queries, catalogue, length=TOP_N, device="cpu"):
    """One ranking task, for the first users."""
    own = log.user < len(queries)
    users = {"user": np.arange(len(queries), dtype=np.int32), "scored": np.ones(len(queries), bool), "vector": queries}
    history = Ragged.sorted_from(
        log.user[own], len(queries), {"item": log.item[own], "events": np.ones(own.sum())}, "item"
    )
    unblocked = Ragged(np.zeros(len(queries) + 1, np.int64), {"creator": np.empty(0, np.int32)})
    batch = UserBatch(users, {"history": history, "blocked": unblocked})
    return rank_users(FactorScorer(DIMENSIONS, device), ListOptions(length), batch, catalogue)
