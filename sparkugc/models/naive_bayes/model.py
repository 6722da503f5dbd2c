"""Naive Bayes over co-occurrence. Counts are stored, not weights, so that each user can have their own λ."""

from functools import partial
from math import ceil

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import NaiveBayes, Settings
from sparkugc.engine.exchange import exchange, pack
from sparkugc.features.cooccurrence import NEIGHBOURS_PER_TASK
from sparkugc.features.shared import Features
from sparkugc.models.base import Fitted, Recommender
from sparkugc.models.naive_bayes.scorer import NaiveBayesScorer, index_neighbours
from sparkugc.retrieval.job import Extra, Ranker


class NaiveBayesRecommender(Recommender):
    def features_used(self, settings: Settings) -> list[str]:
        return ["popularity", *(["coverage"] if settings.naive_bayes.panel < 1 else []), "cooccurrence"]

    def fit(self, features: Features, settings: Settings, start: Fitted | None = None) -> Fitted:
        found = features.cooccurrence(self.counting(settings, features.dataset.item_count))
        figures = {
            "consumers": features.dataset.pairs.select("user").distinct().count(),
            "pairs": features.dataset.pair_count,
            "mean_companions": found.sums["companions"] / max(found.sums["panel_consumers"], 1),
            "neighbours": found.sums["neighbours"],
        }
        tables = {"cooccurrence": found.counts, "item_totals": found.totals}
        return Fitted("naive_bayes", tables, figures, cooccurrence=found)

    def ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        dataset, chosen = features.dataset, settings.naive_bayes
        totals = _estimates(fitted, chosen)
        if fitted.cooccurrence:
            parts, counts = fitted.cooccurrence.parts, fitted.cooccurrence.blocks
        else:
            parts = max(ceil(fitted.figures["neighbours"] / NEIGHBOURS_PER_TASK), dataset.useful_tasks)
            rows = fitted.tables["cooccurrence"].select("item", "given_item", "users")
            counts = pack(rows, F.col("item") % parts, parts, "neighbours")
        known = pack(totals.select("item", "p"), F.col("item") % parts, parts, "priors")
        priors = dataset.per_item(totals.select("item", F.log("p").alias("prior"), "whole"))
        items = features.catalogue.join(priors, "item", "left")
        users = dataset.readers.select(
            "user", F.lit(True).alias("scored"), F.coalesce("smoothing", F.lit(chosen.smoothing)).alias("smoothing")
        )
        return Ranker(
            NaiveBayesScorer(chosen.smoothing, chosen.count_repeats),
            [fitted.name],
            users,
            items.withColumn("scored", F.col("prior").isNotNull()).fillna(0),
            values=int(fitted.figures["neighbours"]),
            history_columns=["weight"],
            extra=lambda at: Extra(streamed=[exchange(partial(index_neighbours, at.blocks), parts, counts, known)]),
        )


def _estimates(fitted: Fitted, settings: NaiveBayes) -> DataFrame:
    """item, p, whole: P(item), and the denominator of Q(j | item)."""
    if settings.estimate == "share":
        everyone, whole = fitted.figures["consumers"], F.col("panel_consumers") + settings.shrinkage
    else:
        everyone = fitted.figures["pairs"]
        whole = F.col("companions") + settings.shrinkage * fitted.figures["mean_companions"]
    return fitted.tables["item_totals"].select(
        "item", (F.col("consumers") / everyone).alias("p"), whole.cast("double").alias("whole")
    )
