"""The index against exact scoring, in one task on one core, on the vectors of a run with abcprec."""

import time
from math import ceil

import faiss  # noqa: F401 (loaded before its threads are limited)
import numpy as np
import pyarrow.parquet as pq
import torch
from threadpoolctl import threadpool_limits

from benchmarks.in_memory import item_block, top_n
from benchmarks.processes import measure, sparkugc
from benchmarks.site import DIMENSIONS, TOP_N
from sparkugc.retrieval.approximate import INDEX_BYTES, TRIED_USERS
from sparkugc.retrieval.catalogue import GROUP_BYTES
from sparkugc.retrieval.index import Trial, index_block

USERS, BRUTE_FORCE_USERS = 50_000, 512


def stored(site, table, ids, column, width=DIMENSIONS):
    rows = pq.read_table(site.output("abcprec") / table, columns=[ids.name, column]).drop_null()
    values, found = rows[column].combine_chunks(), np.zeros((len(ids), width), np.float32)
    found[ids.get_indexer(rows[ids.name].to_numpy())] = (
        (values.flatten() if width > 1 else values).to_numpy().reshape(-1, width)
    )
    return found


def main(site, options):
    if not site.output("abcprec").exists():
        measure(sparkugc(site, "train", site.conf("abcprec")))
    log = site.indexed
    queries = stored(site, "user_vectors", log.user_ids.rename("user_id"), "consumer_vector")
    keys = stored(site, "item_vectors", log.item_ids.rename("item_id"), "vector")
    biases = stored(site, "item_vectors", log.item_ids.rename("item_id"), "bias", 1)[:, 0]
    # The index is tuned on users who are not measured.
    tried = np.unique(log.user)[-TRIED_USERS:]
    own, queries, tried_queries = np.isin(log.user, tried), queries[: min(USERS, tried[0])], queries[tried]

    def blocks_of(size):
        count = ceil((4 * DIMENSIONS + 64) * len(keys) / size)
        return [item_block(log, keys, biases, number, count) for number in range(count)]

    def timed(work):
        started = time.perf_counter()
        return work(), time.perf_counter() - started

    torch.set_num_threads(1)
    with threadpool_limits(1):
        small, large = blocks_of(GROUP_BYTES), blocks_of(INDEX_BYTES)
        trial = Trial(tried_queries, np.searchsorted(tried, log.user[own]), log.item[own], TOP_N, len(large))
        made, building = timed(lambda: [next(index_block(trial, 0, block.items)) for block in large])
        indexed = [block._replace(extra={"index": index.arrays}) for block, index in zip(large, made, strict=True)]
        top_n(log, queries[:10], indexed[:1]), top_n(log, queries[:10], small[:1])
        (exact, scanning), (found, searching) = (
            timed(lambda each=each: top_n(log, queries, each)) for each in (small, indexed)
        )
        _, brute = timed(
            lambda: [
                torch.addmm(*map(torch.from_numpy, (biases, tile, keys.T))).topk(TOP_N)
                for tile in np.split(queries[:BRUTE_FORCE_USERS], 8)
            ]
        )
    recall = np.isin(*(lists["row"].astype(np.int64) << 32 | lists["item"] for lists in (exact, found))).mean()
    each = {
        "the index": searching / len(queries),
        "the exact scan": scanning / len(queries),
        "torch's product and topk": brute / BRUTE_FORCE_USERS,
    }
    print(f"{len(keys):,} items, {len(queries):,} users: recall {recall:.3f}; built in {building:.0f} s")
    print(f"  {sum(len(block['item']) for block in made):,} items are in the index")
    for name, seconds in each.items():
        print(f"  {name}: {seconds * 1e6:,.0f} µs a user, {seconds / each['the index']:.1f} times the index's")
