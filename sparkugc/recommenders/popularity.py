"""Items by how many users consumed them."""

from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.features.shared import Features
from sparkugc.ranking.job import Ranker, candidates
from sparkugc.ranking.scan import PopularityScorer
from sparkugc.recommenders.base import Fitted, Recommender


class PopularityRecommender(Recommender):
    def fit(self, features: Features, settings: Settings) -> Fitted:
        return Fitted("popularity")

    def ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        users = features.dataset.users.select("user", F.lit(True).alias("scored"))
        items = candidates(features.dataset, features.popularity).withColumn("scored", F.lit(True))
        return Ranker(PopularityScorer(), users, items)
