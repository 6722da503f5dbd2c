"""What the reranker learns from: the candidates of an earlier moment, and what their users consumed next."""

from collections.abc import Iterator, Sequence

import numpy as np

from sparkugc.data.log import Partition
from sparkugc.engine.blocks import Block
from sparkugc.engine.engine import Shared
from sparkugc.engine.hashing import hash_fraction
from sparkugc.engine.sparse import Ragged, find
from sparkugc.models.blend.candidates import Sources
from sparkugc.models.blend.proposals import Proposals, load_pool, may_be_proposed, with_user_model
from sparkugc.models.blend.replay import Snapshot
from sparkugc.models.blend.signals import authorship, signal_names
from sparkugc.retrieval.scan import ListOptions, UserBatch


def draw_examples(
    sources: Sources, snapshots: Sequence[Snapshot], seed: int, shared_pool: Shared,
    partition: Partition,
) -> Iterator[Block]:  # fmt: skip
    """One list for each sampled user who consumed something on a snapshot's day."""
    everyone = with_user_model(UserBatch.of(partition), partition, sources.factors.width)
    fraction = hash_fraction("examples", seed, everyone.users["user"])
    everyone = everyone.with_users(fraction=fraction)
    for moment, snapshot in enumerate(snapshots):
        has_labels = everyone.history.total(_is_label(everyone, snapshot.now)) > 0
        if not len(rows := np.flatnonzero(has_labels & (fraction < snapshot.share))):
            continue
        sampled, pool = everyone.take(rows), load_pool(shared_pool, moment)
        history, labels = sampled.history, sampled.history.where(_is_label(sampled, snapshot.now))
        batch = sampled.with_rows(
            history=history.where((history.columns["age"] > snapshot.now) | (history.columns["events"] == 0))
        )
        proposals = Proposals.made(sources, ListOptions(1), batch, pool, partition.log, snapshot.now)
        signals = np.empty((len(proposals.candidates.places), len(signal_names(sources.has_content))), np.float16)
        for entries, described in proposals.signals():
            signals[entries] = described

        candidates, eligible = Ragged(proposals.candidates.starts, {"signals": signals}), may_be_proposed(pool.items)
        keys = candidates.rows.astype(np.int64) << 32 | pool.items["item"][proposals.candidates.places]
        found = find(labels.rows.astype(np.int64) << 32 | labels.columns["item"], keys)
        candidates = candidates.with_columns(label=np.append(labels.columns["weight"], np.float32(0))[found])
        lists = {
            "fraction": batch.users["fraction"],
            "authorship": authorship(proposals.batch.users["signals"]),
            "has_candidates": candidates.lengths > 0,
            "relevant": labels.total(
                np.append(eligible, False)[find(pool.items["item"], labels.columns["item"])]
            ).astype(np.int32),
            "eligible": eligible.sum() - batch.history.lengths,
        }
        # A list without a label among its candidates teaches nothing, and scores 0 under any reranker.
        candidates = candidates.where((candidates.total(candidates.columns["label"]) > 0)[candidates.rows])
        yield partition.block(
            f"examples/{snapshot.now:012.4f}", lists | {"length": candidates.lengths} | candidates.columns, to=0
        )


def _is_label(batch: UserBatch, now: float) -> np.ndarray:
    history = batch.history.columns
    is_own = history["creator"] == batch.users["user"][batch.history.rows]
    return (history["events"] > 0) & (history["age"] <= now) & (history["age"] > now - 1) & ~is_own
