"""The tables `feeds` and `feed_fallback`. Each feed is ranked like the main list, on its own view of the log."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import pyarrow as pa

from sparkugc.config.schema import MAX_GROUPS, Recommend, Settings
from sparkugc.data.dataset import Dataset, TableStep, as_they_are
from sparkugc.data.feeds import feed_log
from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Block
from sparkugc.engine.engine import Blocks
from sparkugc.engine.spark import Table, as_frame
from sparkugc.features.cache import Features
from sparkugc.models.base import Fitted
from sparkugc.models.registry import recommender_for
from sparkugc.models.tables import SCORED_ITEM, Served, ranking_step
from sparkugc.models.warm_start import days_since
from sparkugc.retrieval.groups import group_activity, older_groups, with_groups
from sparkugc.retrieval.impersonal import best_of_partition, fallback_rows
from sparkugc.retrieval.scan import ListOptions

KEPT_COLUMNS = ("feed_group", "user_id", "rank", "item_id", "creator_id", "score")


@dataclass(frozen=True)
class View:
    number: int
    name: str
    chosen: Recommend
    groups: int  # of each user. 0: the feed has none.
    log: IndexedLog


@dataclass(frozen=True)
class Feeds:
    dataset: Dataset
    features: Features
    settings: Settings
    views: list[View]

    @classmethod
    def of(cls, dataset: Dataset, features: Features, settings: Settings) -> Self:
        views = []
        for number, (name, feed) in enumerate(settings.feeds.items()):
            chosen, groups = feed.over(settings.recommend), (feed.groups or MAX_GROUPS) if feed.group_by else 0
            views.append(View(number, name, chosen, groups, feed_log(dataset.log, number, feed, chosen)))
        return cls(dataset, features, settings, views)

    def lists(self, model: Fitted, served: Served | None) -> Table:
        log, recommender, rows = self.dataset.log, recommender_for(model.name), Blocks()
        popularity, trending = self.features.popularity, self.features.trending
        for view in self.views:
            own, settings = view.log, self.settings.model_copy(update={"recommend": view.chosen})
            if not own.shown_count:
                continue
            if view.groups:
                activity = group_activity(view.number, log, popularity, Blocks()) + model.blocks.only("older_groups")
                days = days_since(model.figures, log) if "older_groups" in model.tables else 0
                own = with_groups(view.groups, days, own, activity, trending)
            copied = None
            if served:
                copied = served._replace(lists=(lists := as_frame(served.lists)).where(lists["feed"] == view.name))
            ranker = recommender.ranker(model, self.features.on(own), settings)
            options = ListOptions.of(view.chosen, settings.experiment.control)
            step, inputs = ranking_step(self.dataset, own, ranker, options, copied)
            rows += own.keep("lists", partial(_as_blocks, view.number, view.name, step), inputs)
        columns = f"feed string, feed_group string, user_id user, {SCORED_ITEM}"
        return self.dataset.tabulate(as_they_are, columns, rows)

    def fallback(self) -> Table:
        rows = Blocks()
        for view in self.views:
            options = ListOptions.of(view.chosen)
            best = view.log.run(
                partial(best_of_partition, options), view.log.only("items", "item_ids"), self.features.trending
            )
            step = partial(_as_blocks, view.number, view.name, partial(fallback_rows, options))
            rows += view.log.engine.run(view.log.adapted(step), 1, best)
        return self.dataset.tabulate(as_they_are, f"feed string, feed_group string, {SCORED_ITEM}", rows, tasks=1)

    def older_groups(self, kept: Blocks) -> Blocks:
        """For a condensed log with these items."""
        log, popularity = self.dataset.log, self.features.popularity
        found = (older_groups(view.number, view.groups, log, popularity, kept) for view in self.views if view.groups)
        return sum(found, Blocks())


def _as_blocks(number: int, name: str, step: TableStep, partition: Partition) -> Iterator[Block]:
    for batch, rows in enumerate(step(partition)):
        feed = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), len(rows["rank"])), [name])
        kept = {column: rows[column] for column in KEPT_COLUMNS if column in rows}
        yield partition.block(f"rows/{number:03}/{batch:06}", {"feed": feed} | kept)
