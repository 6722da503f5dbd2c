"""What every kind of model provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import NaiveBayes, Settings
from sparkugc.features.cooccurrence import Cooccurrence
from sparkugc.features.shared import Features
from sparkugc.models.factors.rounds import Course
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.job import Ranker


@dataclass(frozen=True)
class Fitted:
    """A model as it is stored: tables, here by index, and a few numbers."""

    name: str
    tables: dict[str, DataFrame] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    course: Course = field(default_factory=Course)
    is_warm: bool = False  # whether it went on from an earlier model
    # Of a model fitted in this run: its table of that name, in a form that is quicker to rank with.
    cooccurrence: Cooccurrence | None = None


class Recommender(ABC):
    def features_used(self, settings: Settings) -> list[str]:
        return ["popularity"]

    def counting(self, settings: Settings, items: int) -> NaiveBayes:
        """The settings under which co-occurrence is counted for this model."""
        return settings.naive_bayes.with_neighbours()

    @abstractmethod
    def fit(self, features: Features, settings: Settings, start: Fitted | None = None) -> Fitted:
        """`start` is an earlier night's model of the same settings, to go on from where that helps."""

    @abstractmethod
    def ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker: ...

    def vector_ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        """The model as `bias + query · key`. One without vectors gives everyone the fallback."""
        nothing = {"scored": F.lit(False), "vector": F.array(F.lit(0).cast("float"))}
        users = features.dataset.readers.select("user").withColumns(nothing)
        return Ranker(FactorScorer(), [], users, features.catalogue.withColumns(nothing | {"bias": F.lit(0.0)}))

    def for_later_log(self, fitted: Fitted, features: Features) -> Fitted:
        """Extend a stored model to the items that have appeared since it was fitted."""
        return fitted
