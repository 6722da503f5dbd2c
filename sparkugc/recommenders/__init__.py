"""Each kind of model on Spark: how it is fitted, what is stored of it, and how it ranks."""

from sparkugc.recommenders.base import Recommender
from sparkugc.recommenders.blend import BlendRecommender
from sparkugc.recommenders.counts import CountRecommender
from sparkugc.recommenders.factors import FactorRecommender
from sparkugc.recommenders.naive_bayes import NaiveBayesRecommender


def recommender_for(name: str) -> Recommender:
    others: dict[str, Recommender] = {
        "blend": BlendRecommender(),
        "naive_bayes": NaiveBayesRecommender(),
        "popularity": CountRecommender("popularity", "consumers"),
        "trending": CountRecommender("trending", "fallback"),
    }
    return others.get(name) or FactorRecommender(name)
