"""One dataset's features, each computed once and only if something asks for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import NaiveBayes
from sparkugc.dataset.dataset import Dataset
from sparkugc.features.cooccurrence import Cooccurrence, cooccurrence
from sparkugc.features.coverage import coverage
from sparkugc.features.popularity import popularity
from sparkugc.features.role_similarity import role_similarity
from sparkugc.features.trending import Trending, trending
from sparkugc.progress import Progress

FEATURE_TABLES = ("popularity", "coverage", "role_similarity", "cooccurrence")


class Features:
    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        self.dataset, self.progress = dataset, progress
        self._cooccurrences: dict[tuple[float, int, int], Cooccurrence] = {}

    @contextmanager
    def scoped(self) -> Iterator["Features"]:
        """Shares what is computed already, and frees what is added in the block."""
        with self.dataset.scoped() as dataset:
            inner = copy(self)
            inner.dataset, inner._cooccurrences = dataset, dict(self._cooccurrences)
            yield inner

    def without_rules(self) -> "Features":
        """The same features, for all users and all listed items."""
        free, listed = copy(self), self.dataset.items.select("item", F.col("listed").alias("shown"))
        free.dataset = replace(self.dataset, readers=self.dataset.users)
        free.catalogue = self.catalogue.drop("shown").join(self.dataset.per_item(listed), "item", "inner")
        return free

    @cached_property
    def popularity(self) -> DataFrame:
        with self.progress.stage("popularity"):
            return self.dataset.cluster.keep(popularity(self.dataset))

    @cached_property
    def coverage(self) -> DataFrame:
        counts = self.popularity
        with self.progress.stage("coverage"):
            return self.dataset.cluster.keep(coverage(self.dataset, counts))

    @cached_property
    def role_similarity(self) -> DataFrame:
        if self.dataset.similarity_share < 1:
            self.progress.figures["similarity_sample"] = self.dataset.similarity_share
        with self.progress.stage("role_similarity"):
            return self.dataset.cluster.keep(role_similarity(self.dataset))

    @cached_property
    def trending(self) -> Trending:
        with self.progress.stage("trending"):
            return trending(self.dataset)

    @cached_property
    def catalogue(self) -> DataFrame:
        """item, creator, shown, consumers, fallback: every item, with its score for a stranger."""
        dataset = self.dataset
        items = dataset.items.select("item", "creator", "shown")
        items = items.join(dataset.per_item(self.popularity.select("item", "consumers")), "item", "left")
        if not dataset.has_times:
            return items.fillna(0).withColumn("fallback", F.col("consumers").cast("float"))
        scores = dataset.per_item(self.trending.scores.toDF("item", "fallback"))
        return dataset.cluster.keep(items.join(scores, "item", "left").fillna(0))

    def cooccurrence(self, settings: NaiveBayes) -> Cooccurrence:
        key = settings.panel, settings.max_history, settings.neighbours
        if key not in self._cooccurrences:
            needed = self.popularity, self.coverage if settings.panel < 1 else None
            with self.progress.stage("cooccurrence"):
                self._cooccurrences[key] = cooccurrence(self.dataset, *needed, settings)
        return self._cooccurrences[key]

    def table(self, name: str, settings: NaiveBayes) -> DataFrame:
        return self.cooccurrence(settings).counts if name == "cooccurrence" else getattr(self, name)
