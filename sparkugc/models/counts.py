"""The same ranking for everyone: by consumers, or by their decayed count."""

from dataclasses import dataclass

import numpy as np

from sparkugc.config.schema import Settings
from sparkugc.data.log import Partition
from sparkugc.engine.blocks import Arrays
from sparkugc.features.cache import Features
from sparkugc.models.base import Fitted, Recommender
from sparkugc.retrieval.catalogue import catalogue_blocks, group_count, share_catalogue
from sparkugc.retrieval.ranker import Ranker, Ranking
from sparkugc.retrieval.scan import ColumnScorer


@dataclass(frozen=True)
class CountRecommender(Recommender):
    name: str
    column: str  # of the catalogue

    def fit(self, features: Features, settings: Settings, start: Fitted | None = None) -> Fitted:
        return Fitted(self.name)

    def ranker(self, fitted: Fitted, features: Features, settings: Settings, for_scores: bool = False) -> Ranker:
        log, groups = features.log, group_count(features.log, 0, False)
        catalogue = share_catalogue(
            log, "catalogue", catalogue_blocks(log, _all_scored, groups, False, features.trending), groups
        )
        return Ranker(Ranking(ColumnScorer(self.column), [self.name], catalogue.load))


def _all_scored(partition: Partition) -> Arrays:
    return {"scored": np.ones(partition.size("item"), bool)}
