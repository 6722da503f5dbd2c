"""Any factor model: one trainer fits it, and one scorer ranks with its vectors."""

from dataclasses import dataclass, replace

from pyspark.sql import Column
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.data.dataset import Dataset
from sparkugc.engine.vectors import zeros_like
from sparkugc.features.shared import Features
from sparkugc.models.base import Fitted, Recommender
from sparkugc.models.factors.equations import FACTOR_MODELS
from sparkugc.models.factors.export import Role
from sparkugc.models.factors.job import make_plan, train
from sparkugc.models.factors.plan import STATE_TABLES
from sparkugc.models.warm_start import lineage, share_new_to, validated_on_news
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.job import Ranker


@dataclass(frozen=True)
class FactorRecommender(Recommender):
    name: str

    def features_used(self, settings: Settings) -> list[str]:
        return ["popularity", "role_similarity"] if FACTOR_MODELS[self.name].bridged else ["popularity"]

    def fit(self, features: Features, settings: Settings, start: Fitted | None = None) -> Fitted:
        new_share = share_new_to(start, features.dataset) if start else None
        if start is None or new_share is None:
            return self.fit_from(None, features, features.dataset, settings)
        dataset = validated_on_news(features.dataset, start, new_share, settings.seed)
        return self.fit_from(start, features, dataset, settings, new_share)

    def fit_from(
        self, start: Fitted | None, features: Features, dataset: Dataset, settings: Settings, new_share: float = 0
    ) -> Fitted:
        """`dataset` is that of the features, with held-out pairs that `start` has not seen."""
        model = FACTOR_MODELS[self.name](settings.model.dimensions)
        plan, state, sim = make_plan(dataset, model, settings), {}, None
        if model.bridged:
            sim = features.role_similarity.select("user", F.col(settings.model.similarity).alias("sim"))
        if start:
            plan = replace(plan, new_share=new_share, l2=start.figures["l2"])
            state = {name: start.tables[name] for name in STATE_TABLES if name in start.tables}
        with features.progress.stage("train"):
            factors, state, course = train(dataset, plan, sim, state)
        by_role = {role: factors.where(F.col("role") == role.value).drop("role") for role in Role}
        consumers = by_role[Role.CONSUMER].drop("bias").toDF("user", "consumer_vector")
        creators = by_role[Role.CREATOR].toDF("user", "creator_vector", "creator_bias")
        tables = {
            "user_vectors": consumers.join(creators.hint("shuffle_hash"), "user", "right"),
            "item_vectors": by_role[Role.ITEM].toDF("item", "vector", "bias"),
        }
        figures = {"width": model.width, "l2": course.chosen["l2"], **lineage(dataset, start, new_share)}
        return Fitted(self.name, tables | state, figures, course, is_warm=start is not None)

    def for_later_log(self, fitted: Fitted, features: Features) -> Fitted:
        creators = fitted.tables["user_vectors"].withColumnRenamed("user", "creator")
        dataset, known = features.dataset, fitted.tables["item_vectors"].select("item", "vector", "bias")
        new = dataset.items.join(dataset.per_item(known.select("item")), "item", "left_anti").select("item", "creator")
        items = known.union(new.join(creators, "creator", "left").select("item", "creator_vector", "creator_bias"))
        return replace(fitted, tables=fitted.tables | {"item_vectors": items})

    def vector_ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        return self.ranker(fitted, features, settings)

    def ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        dataset, width = features.dataset, int(fitted.figures["width"])

        def vector_or_zeros(name: str) -> list[Column]:
            zeros = zeros_like(fitted.tables["item_vectors"], "vector", width)
            return [F.col(name).isNotNull().alias("scored"), F.coalesce(name, zeros).alias("vector")]

        users = dataset.readers.join(fitted.tables["user_vectors"], "user", "left")
        listed = features.catalogue
        items = fitted.tables["item_vectors"].join(dataset.per_item(listed), "item", "inner").fillna(0)
        return Ranker(
            FactorScorer(settings.train.device),
            [self.name],
            users.select("user", *vector_or_zeros("consumer_vector")),
            items.select(*listed.columns, "bias", *vector_or_zeros("vector")),
            values=width * dataset.item_count,
        )
