"""Each kind of model on Spark: how it is fitted, what is stored of it, and how it ranks."""

from sparkugc.recommenders.base import Recommender
from sparkugc.recommenders.factors import FactorRecommender
from sparkugc.recommenders.naive_bayes import NaiveBayesRecommender
from sparkugc.recommenders.popularity import PopularityRecommender


def recommender_for(name: str) -> Recommender:
    others: dict[str, Recommender] = {"naive_bayes": NaiveBayesRecommender(), "popularity": PopularityRecommender()}
    return others.get(name) or FactorRecommender(name)
