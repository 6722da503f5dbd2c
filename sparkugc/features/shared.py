"""One dataset's features, each computed once and only if something asks for it."""

from functools import cached_property

from pyspark.sql import DataFrame

from sparkugc.config import NaiveBayes
from sparkugc.dataset.dataset import Dataset
from sparkugc.features.cooccurrence import Cooccurrence, cooccurrence
from sparkugc.features.coverage import coverage
from sparkugc.features.popularity import popularity
from sparkugc.features.role_similarity import role_similarity
from sparkugc.progress import Progress

FEATURE_TABLES = ("popularity", "coverage", "role_similarity", "cooccurrence")


class Features:
    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        self.dataset, self.progress = dataset, progress
        self._keep = dataset.cluster.keep
        self._cooccurrences: dict[tuple[float, int, int], Cooccurrence] = {}

    @cached_property
    def popularity(self) -> DataFrame:
        with self.progress.stage("popularity"):
            return self._keep(popularity(self.dataset))

    @cached_property
    def coverage(self) -> DataFrame:
        counts = self.popularity
        with self.progress.stage("coverage"):
            return self._keep(coverage(self.dataset, counts))

    @cached_property
    def role_similarity(self) -> DataFrame:
        with self.progress.stage("role_similarity"):
            return self._keep(role_similarity(self.dataset))

    def cooccurrence(self, settings: NaiveBayes) -> Cooccurrence:
        key = settings.panel, settings.max_history, settings.neighbours
        if key not in self._cooccurrences:
            needed = self.popularity, self.coverage if settings.panel < 1 else None
            with self.progress.stage("cooccurrence"):
                found = cooccurrence(self.dataset, *needed, settings)
                self._cooccurrences[key] = Cooccurrence(self._keep(found.counts), found.totals)
        return self._cooccurrences[key]

    def table(self, name: str, settings: NaiveBayes) -> DataFrame:
        return self.cooccurrence(settings).counts if name == "cooccurrence" else getattr(self, name)
