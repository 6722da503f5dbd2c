"""One task from a partition's histories to the rows of its lists. No shuffle follows it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Arrays, select_rows, stacked
from sparkugc.engine.engine import Blocks
from sparkugc.retrieval.control import CONTROL, control_fractions, control_groups
from sparkugc.retrieval.copies import copy_groups, with_served_lists
from sparkugc.retrieval.scan import AUDIENCE_KINDS, Catalogue, ListOptions, Scorer, UserBatch, ids_of, rank_groups


@dataclass(frozen=True)
class Ranking:
    """A fitted model, as a task needs it."""

    scorer: Scorer
    sources: Sequence[str]
    load_catalogue: Callable[[], Catalogue]

    def batches(self, top_n: int, batch: UserBatch, partition: Partition) -> Iterator[UserBatch]:
        return self.scorer.with_model(batch, partition).batches(self.scorer.places_for(top_n))


@dataclass(frozen=True)
class Ranker:
    ranking: Ranking
    # What the scorer reads of each partition's users.
    user_blocks: Blocks = field(default_factory=Blocks)
    # What was estimated in place of computing it, for the run's record.
    approximations: Mapping[str, float] = field(default_factory=dict)
    # Whether some user may have too few eligible items among those that the model proposes from.
    may_run_short: bool = False

    def inputs(self, log: IndexedLog) -> Blocks:
        return log.only(*AUDIENCE_KINDS) + self.user_blocks


def list_rows(ranking: Ranking, options: ListOptions, partition: Partition) -> Iterator[Arrays]:
    """user_id, rank, item_id, creator_id, score, source, and where there is one, because_item_id or feed_group."""
    catalogue, everyone, names = (
        ranking.load_catalogue(),
        UserBatch.of(partition),
        ["fallback", *ranking.sources, CONTROL],
    )
    if options.active_days:
        everyone = with_served_lists(everyone, partition, options.active_days, catalogue, names)
    sources = pa.array(names)
    groups = everyone.users["groups"].shape[1] if "groups" in everyone.users else 0
    ids = ["item_id", "creator_id", "feed_group"] if groups else ["item_id", "creator_id"]
    for batch in ranking.batches(options.top_n * max(groups, 1), everyone, partition):
        listed = _listed(ranking, options, batch, catalogue)
        rows = listed | {
            "user_id": batch.users["user_id"].take(listed["row"]),
            "source": sources.take(listed["source"]),
        }
        if options.explain:
            rows["because_item_id"] = ids_of(listed["because_item"], catalogue, ["item_id"])["item_id"]
        yield rows | ids_of(listed["item"], catalogue, ids)


def _listed(ranking: Ranking, options: ListOptions, batch: UserBatch, catalogue: Catalogue) -> Arrays:
    nobody, pieces = np.zeros(len(batch), bool), list[Arrays]()
    is_control = control_fractions(batch.users["user_id"]) < options.control if options.control else nobody
    is_copied = (batch.rows["served"].lengths > 0) & ~is_control if "served" in batch.rows else nobody
    for chosen, make in (
        (~is_copied & ~is_control, partial(rank_groups, ranking.scorer)),
        (is_copied, copy_groups),
        (is_control, partial(control_groups, 1 + len(ranking.sources))),
    ):
        if chosen.all():
            pieces += make(options, batch, catalogue)
        elif len(rows := np.flatnonzero(chosen)):
            pieces += [each | {"row": rows[each["row"]]} for each in make(options, batch.take(rows), catalogue)]
    listed = stacked(pieces)
    return select_rows(listed, np.argsort(listed["row"], kind="stable")) if len(pieces) > 1 else listed
