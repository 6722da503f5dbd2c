"""One dataset's features, each computed once and only if something asks for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from threading import Lock
from typing import Any, cast

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import NaiveBayes
from sparkugc.data.dataset import Dataset
from sparkugc.features.cooccurrence import Cooccurrence, cooccurrence
from sparkugc.features.coverage import coverage
from sparkugc.features.popularity import popularity
from sparkugc.features.role_similarity import role_similarity
from sparkugc.features.trending import Trending, trending
from sparkugc.progress import Progress

FEATURE_TABLES = ("popularity", "coverage", "role_similarity", "cooccurrence")


class Features:
    """Any thread may ask for a feature. One that comes second waits for the first."""

    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        self.dataset, self.progress = dataset, progress
        self._cluster = dataset.cluster.beside()
        self._made: dict[str, Any] = {}
        self._locks: dict[str, Lock] = {}

    @contextmanager
    def scoped(self) -> Iterator[Features]:
        """Shares what is computed already, and frees what is added in the block."""
        with self.dataset.scoped() as dataset:
            inner = Features(dataset, self.progress)
            inner._made |= self._made
            yield inner

    def without_rules(self) -> Features:
        """The same features, for all users and all listed items."""
        free, listed = copy(self), self.dataset.items.select("item", F.col("listed").alias("shown"))
        free.dataset = replace(self.dataset, readers=self.dataset.users)
        free.catalogue = self.catalogue.drop("shown").join(self.dataset.per_item(listed), "item", "inner")
        return free

    @property
    def popularity(self) -> DataFrame:
        return self._kept("popularity", popularity)

    @property
    def coverage(self) -> DataFrame:
        return self._kept("coverage", partial(coverage, popularity=self.popularity))

    @property
    def role_similarity(self) -> DataFrame:
        if self.dataset.similarity_share < 1:
            self.progress.figures["similarity_sample"] = self.dataset.similarity_share
        return self._kept("role_similarity", role_similarity)

    @property
    def trending(self) -> Trending:
        return self._once("trending", trending)

    @cached_property
    def catalogue(self) -> DataFrame:
        """item, creator, shown, consumers, fallback: every item, with its score for a stranger."""
        dataset = self.dataset
        items = dataset.items.select("item", "creator", "shown")
        items = items.join(dataset.per_item(self.popularity.select("item", "consumers")), "item", "left")
        if not dataset.has_times:
            return items.fillna(0).withColumn("fallback", F.col("consumers").cast("float"))
        scores = dataset.per_item(self.trending.scores.toDF("item", "fallback"))
        return self._kept("catalogue", lambda _: items.join(scores, "item", "left").fillna(0))

    def cooccurrence(self, settings: NaiveBayes) -> Cooccurrence:
        needed = self.popularity, self.coverage if settings.panel < 1 else None
        variant = f"-{settings.panel}-{settings.max_history}-{settings.neighbours}"
        return self._once("cooccurrence", lambda dataset: cooccurrence(dataset, *needed, settings), variant)

    def table(self, name: str, settings: NaiveBayes) -> DataFrame:
        return self.cooccurrence(settings).counts if name == "cooccurrence" else getattr(self, name)

    def _kept(self, name: str, make: Callable[[Dataset], DataFrame]) -> DataFrame:
        return self._once(name, lambda dataset: dataset.cluster.keep(make(dataset)))

    def _once[Feature](self, name: str, make: Callable[[Dataset], Feature], variant: str = "") -> Feature:
        key = name + variant
        with self._locks.setdefault(key, Lock()):
            if key not in self._made:
                with self.progress.stage(name):
                    self._made[key] = make(replace(self.dataset, cluster=self._cluster.beside(key)))
        return cast(Feature, self._made[key])
