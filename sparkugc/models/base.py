"""What every kind of model provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparkugc.config.schema import NaiveBayes, Settings
from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Arrays
from sparkugc.engine.engine import Blocks
from sparkugc.features.cache import Features
from sparkugc.models.history import TrainingHistory
from sparkugc.retrieval.catalogue import catalogue_blocks
from sparkugc.retrieval.creators import creator_ranker
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.ranker import Ranker


@dataclass(frozen=True)
class Fitted:
    """A model as it is stored: tables, here as blocks of those kinds, and a few figures."""

    name: str
    tables: Sequence[str] = ()
    blocks: Blocks = field(default_factory=Blocks)
    figures: Mapping[str, Any] = field(default_factory=dict)
    history: TrainingHistory = field(default_factory=TrainingHistory)
    is_warm: bool = False  # whether it went on from an earlier model
    is_stored: bool = False  # whether it was read from the lake, so that the log may have items that it lacks


class Recommender(ABC):
    # Those of a stored model's tables that training goes on from, and those that ranking reads.
    starting_tables: Sequence[str] = ()
    ranking_tables: Sequence[str] = ()
    vector_tables: Sequence[str] = ()

    def features_used(self, settings: Settings) -> list[str]:
        return ["popularity"]

    def counting(self, settings: Settings, items: int) -> NaiveBayes:
        """The settings under which co-occurrence is counted for this model."""
        return settings.naive_bayes.with_neighbours()

    @abstractmethod
    def fit(self, features: Features, settings: Settings, start: Fitted | None = None) -> Fitted:
        """`start` is an earlier night's model of the same settings, to go on from where that helps."""

    @abstractmethod
    def ranker(self, fitted: Fitted, features: Features, settings: Settings, for_scores: bool = False) -> Ranker:
        """With `for_scores`, it gives the exact score of every item that may be shown."""

    def condense(self, fitted: Fitted, features: Features, settings: Settings, feeds: Sequence[IndexedLog]) -> Blocks:
        """For a model that can propose only some items: those as `kept`, for the feeds too, and its tables on the
        pairs of the others.

        The figures count the other `items`, those of them that are `shown`, and their `pairs`.
        """
        return Blocks()

    def uses_content(self, fitted: Fitted) -> bool:
        return False

    def creator_ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        """A model without vectors gives everyone the fallback."""
        log = features.log
        items = catalogue_blocks(log, _without_vectors, log.partitions, False, features.trending)
        return creator_ranker(log, FactorScorer(1), items, Blocks(), settings.recommend.max_idle_days)


def _without_vectors(partition: Partition) -> Arrays:
    size = partition.size("item")
    return {
        "scored": np.zeros(size, bool),
        "vector": np.zeros((size, 1), np.float32),
        "bias": np.zeros(size, np.float32),
    }
