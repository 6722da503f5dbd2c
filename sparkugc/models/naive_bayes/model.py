"""Naive Bayes over co-occurrence. Counts are stored, not weights, so that each user can have their own λ."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sparkugc.config.schema import NaiveBayes, Settings
from sparkugc.data.log import Partition
from sparkugc.engine.blocks import Arrays, Block, select_rows
from sparkugc.features.cache import Features
from sparkugc.models.base import Fitted, Recommender
from sparkugc.models.naive_bayes.scorer import NaiveBayesScorer, neighbour_rows
from sparkugc.retrieval.catalogue import catalogue_blocks, group_count, share_catalogue
from sparkugc.retrieval.ranker import Ranker, Ranking

TABLES = ("cooccurrence", "item_totals")
FIGURES = ("consumers", "pairs", "mean_companions", "neighbours")
BYTES_OF_A_NEIGHBOUR = 8


class NaiveBayesRecommender(Recommender):
    ranking_tables = TABLES

    def features_used(self, settings: Settings) -> list[str]:
        return ["popularity", *(["coverage"] if settings.naive_bayes.panel < 1 else []), "cooccurrence"]

    def fit(self, features: Features, settings: Settings, start: Fitted | None = None) -> Fitted:
        found = features.cooccurrence(self.counting(settings, features.log.items.count))
        return Fitted("naive_bayes", TABLES, found, {name: found.figures[name] for name in FIGURES})

    def ranker(self, fitted: Fitted, features: Features, settings: Settings, for_scores: bool = False) -> Ranker:
        log, chosen, explain = features.log, settings.naive_bayes, settings.recommend.explain
        estimates = Estimates(chosen, fitted.figures)
        groups = group_count(log, BYTES_OF_A_NEIGHBOUR * fitted.figures["neighbours"], True)
        items = catalogue_blocks(
            log,
            partial(_item_columns, estimates),
            groups,
            explain,
            features.trending,
            fitted.blocks.only("item_totals"),
        )
        neighbours = log.run(partial(_send_neighbours, estimates, groups), fitted.blocks.only(*TABLES))
        catalogue = share_catalogue(log, "catalogue", items + neighbours, groups)
        return Ranker(Ranking(NaiveBayesScorer(chosen.smoothing, chosen.count_repeats), [fitted.name], catalogue.load))


@dataclass(frozen=True)
class Estimates:
    settings: NaiveBayes
    figures: Mapping[str, Any]

    def of_items(self, partition: Partition) -> Arrays:
        """For each of the partition's items: `p` is P(item), or 0, and `whole` the denominator of Q(j | item)."""
        items, settings, figures = partition.indices("item"), self.settings, self.figures
        totals = partition.look_up("item_totals", "item", consumers=0, panel_consumers=0, companions=0)
        if settings.estimate == "share":
            everyone, whole = figures["consumers"], totals["panel_consumers"] + settings.shrinkage
        else:
            everyone, whole = figures["pairs"], totals["companions"] + settings.shrinkage * figures["mean_companions"]
        return {"item": items, "p": totals["consumers"] / everyone, "whole": whole.astype(float)}


def priors(estimated: Arrays) -> Arrays:
    is_counted = estimated["p"] > 0
    return {
        "prior": np.log(np.where(is_counted, estimated["p"], 1)),
        "whole": estimated["whole"],
        "counted": is_counted,
    }


def _item_columns(estimates: Estimates, partition: Partition) -> Arrays:
    columns = priors(estimates.of_items(partition))
    return columns | {"scored": columns.pop("counted")}


def _send_neighbours(estimates: Estimates, groups: int, partition: Partition) -> Iterator[Block]:
    """To the group of the catalogue that has the candidate."""
    pairs, estimated = partition["cooccurrence"], estimates.of_items(partition)
    group = (np.searchsorted(partition.log.items.starts, pairs["given_item"], side="right") - 1) % groups
    for to in range(groups):
        yield partition.block("neighbours", neighbour_rows(select_rows(pairs, group == to), estimated), to=to)
