"""Each kind of model on Spark: how it is fitted, what is stored of it, and how it ranks."""

from sparkugc.models.base import Recommender
from sparkugc.models.blend.model import BlendRecommender
from sparkugc.models.counts import CountRecommender
from sparkugc.models.factors.model import FactorRecommender
from sparkugc.models.naive_bayes.model import NaiveBayesRecommender


def recommender_for(name: str) -> Recommender:
    others: dict[str, Recommender] = {
        "blend": BlendRecommender(),
        "naive_bayes": NaiveBayesRecommender(),
        "popularity": CountRecommender("popularity", "consumers"),
        "trending": CountRecommender("trending", "fallback"),
    }
    return others.get(name) or FactorRecommender(name)
