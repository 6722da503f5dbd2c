"""One task from a partition's histories to the rows of its lists. No shuffle follows it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Arrays
from sparkugc.engine.engine import Blocks
from sparkugc.retrieval.scan import AUDIENCE_KINDS, Audience, Catalogue, Order, Scorer, ids_of, rank_users


@dataclass(frozen=True)
class Ranking:
    """A fitted model, as a task needs it."""

    scorer: Scorer
    sources: Sequence[str]
    load_catalogue: Callable[[], Catalogue]

    def batches(self, top_n: int, audience: Audience, partition: Partition) -> Iterator[Audience]:
        return self.scorer.with_model(audience, partition).batches(self.scorer.places_for(top_n))


@dataclass(frozen=True)
class Ranker:
    ranking: Ranking
    # What the scorer reads of each partition's users.
    user_blocks: Blocks = field(default_factory=Blocks)
    # What was estimated in place of computing it, for the run's record.
    approximations: Mapping[str, float] = field(default_factory=dict)

    def inputs(self, log: IndexedLog) -> Blocks:
        return log.only(*AUDIENCE_KINDS) + self.user_blocks


def list_rows(ranking: Ranking, order: Order, partition: Partition) -> Iterator[Arrays]:
    """user_id, rank, item_id, creator_id, score, source, and if asked for, because_item_id."""
    catalogue, sources = ranking.load_catalogue(), pa.array(["fallback", *ranking.sources])
    for audience in ranking.batches(order.top_n, Audience.of(partition), partition):
        listed = rank_users(ranking.scorer, order, audience, catalogue)
        rows = listed | {
            "user_id": audience.users["user_id"].take(listed["row"]),
            "source": sources.take(listed["source"]),
        }
        if order.explain:
            rows["because_item_id"] = ids_of(listed["because_item"], catalogue, ["item_id"])["item_id"]
        yield rows | ids_of(listed["item"], catalogue, ["item_id", "creator_id"])
