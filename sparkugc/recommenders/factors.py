"""Any factor model: one trainer fits it, and one scorer ranks with its vectors."""

from dataclasses import dataclass, replace

from pyspark.sql import Column
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.features.shared import Features
from sparkugc.models.factors import FACTOR_MODELS
from sparkugc.ranking.factor_scan import FactorScorer
from sparkugc.ranking.job import Ranker, candidates
from sparkugc.recommenders.base import Fitted, Recommender
from sparkugc.training.export import Role
from sparkugc.training.job import make_plan, train


@dataclass(frozen=True)
class FactorRecommender(Recommender):
    name: str

    def features_used(self, settings: Settings) -> list[str]:
        return ["popularity", "role_similarity"] if FACTOR_MODELS[self.name].bridged else ["popularity"]

    def fit(self, features: Features, settings: Settings) -> Fitted:
        dataset, model = features.dataset, FACTOR_MODELS[self.name](settings.model.dimensions)
        sim = None
        if model.bridged:
            sim = features.role_similarity.select("user", F.col(settings.model.similarity).alias("sim"))
        with features.progress.stage("train"):
            factors, course = train(dataset, make_plan(dataset, model, settings), sim)
        by_role = {role: factors.where(F.col("role") == role.value).drop("role") for role in Role}
        consumers = by_role[Role.CONSUMER].drop("bias").toDF("user", "consumer_vector")
        creators = by_role[Role.CREATOR].toDF("user", "creator_vector", "creator_bias")
        tables = {
            "user_vectors": consumers.join(creators.hint("shuffle_hash"), "user", "right"),
            "item_vectors": by_role[Role.ITEM].toDF("item", "vector", "bias"),
        }
        return Fitted(self.name, tables, {"width": model.width}, course)

    def for_later_log(self, fitted: Fitted, features: Features) -> Fitted:
        creators = fitted.tables["user_vectors"].withColumnRenamed("user", "creator")
        items = (
            features.dataset.items.join(fitted.tables["item_vectors"], "item", "left")
            .join(creators, "creator", "left")
            .select(
                "item",
                F.coalesce("vector", "creator_vector").alias("vector"),
                F.coalesce("bias", "creator_bias").alias("bias"),
            )
        )
        return replace(fitted, tables=fitted.tables | {"item_vectors": items})

    def ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        dataset, width = features.dataset, int(fitted.figures["width"])

        def vector_or_zeros(name: str) -> list[Column]:
            zeros = F.array_repeat(F.lit(0).cast("float"), width)
            return [F.col(name).isNotNull().alias("scored"), F.coalesce(name, zeros).alias("vector")]

        users = dataset.users.join(fitted.tables["user_vectors"], "user", "left")
        listed = candidates(dataset, features.popularity)
        items = fitted.tables["item_vectors"].join(dataset.per_item(listed), "item", "inner").fillna(0)
        return Ranker(
            FactorScorer(),
            users.select("user", *vector_or_zeros("consumer_vector")),
            items.select(*listed.columns, "bias", *vector_or_zeros("vector")),
            values=width * dataset.item_count,
        )
