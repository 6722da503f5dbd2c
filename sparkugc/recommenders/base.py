"""What every kind of model provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from pyspark.sql import DataFrame

from sparkugc.config.schema import Settings
from sparkugc.features.shared import Features
from sparkugc.ranking.job import Ranker
from sparkugc.training.rounds import Course


@dataclass(frozen=True)
class Fitted:
    """A model as it is stored: tables, here by index, and a few numbers."""

    name: str
    tables: dict[str, DataFrame] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    course: Course = field(default_factory=Course)


class Recommender(ABC):
    def features_used(self, settings: Settings) -> list[str]:
        return ["popularity"]

    @abstractmethod
    def fit(self, features: Features, settings: Settings) -> Fitted: ...

    @abstractmethod
    def ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker: ...

    def for_later_log(self, fitted: Fitted, features: Features) -> Fitted:
        """Extend a stored model to the items that have appeared since it was fitted."""
        return fitted
