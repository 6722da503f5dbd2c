"""The same ranking for everyone: by consumers, or by their decayed count."""

from dataclasses import dataclass

from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.features.shared import Features
from sparkugc.models.base import Fitted, Recommender
from sparkugc.retrieval.job import Ranker
from sparkugc.retrieval.scan import ColumnScorer


@dataclass(frozen=True)
class CountRecommender(Recommender):
    name: str
    column: str  # of the catalogue

    def fit(self, features: Features, settings: Settings, start: Fitted | None = None) -> Fitted:
        return Fitted(self.name)

    def ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        users = features.dataset.readers.select("user", F.lit(True).alias("scored"))
        items = features.catalogue.withColumn("scored", F.lit(True))
        return Ranker(ColumnScorer(self.column), [self.name], users, items)
