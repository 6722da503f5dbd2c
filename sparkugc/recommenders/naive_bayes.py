"""Naive Bayes over co-occurrence. Counts are stored, not weights, so that each user can have their own λ."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.cluster.exchange import gather
from sparkugc.config.schema import NaiveBayes, Settings
from sparkugc.features.shared import Features
from sparkugc.ranking.job import Extra, Ranker
from sparkugc.ranking.naive_bayes_scan import NaiveBayesScorer, index_lifts
from sparkugc.recommenders.base import Fitted, Recommender


class NaiveBayesRecommender(Recommender):
    def features_used(self, settings: Settings) -> list[str]:
        return ["popularity", *(["coverage"] if settings.naive_bayes.panel < 1 else []), "cooccurrence"]

    def fit(self, features: Features, settings: Settings, start: Fitted | None = None) -> Fitted:
        found = features.cooccurrence(settings.naive_bayes)
        panel_pairs, companions = found.totals.agg(F.sum("panel_consumers"), F.sum("companions")).collect()[0]
        figures = {
            "consumers": features.dataset.pairs.select("user").distinct().count(),
            "pairs": features.dataset.pair_count,
            "mean_companions": companions / max(panel_pairs, 1),
            "neighbours": found.counts.count(),
        }
        return Fitted("naive_bayes", {"cooccurrence": found.counts, "item_totals": found.totals}, figures)

    def ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        dataset, chosen = features.dataset, settings.naive_bayes
        totals = _estimates(fitted, chosen)
        lifts = (
            fitted.tables["cooccurrence"]
            .join(dataset.per_item(totals.select("item", "p")), "item", "inner")
            .join(dataset.per_item(totals.select(F.col("item").alias("given_item"), "whole")), "given_item", "inner")
            .select("item", "given_item", (F.col("users") / F.col("whole") / F.col("p")).cast("float").alias("lift"))
        )
        priors = dataset.per_item(totals.select("item", F.log("p").alias("prior")))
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
            extra=lambda at: Extra(streamed=[gather(lifts, F.col("given_item") % at.blocks, at.blocks, index_lifts)]),
        )


def _estimates(fitted: Fitted, settings: NaiveBayes) -> DataFrame:
    """item, p, whole: P(item), and the denominator of Q(j | item)."""
    if settings.estimate == "share":
        everyone, whole = fitted.figures["consumers"], F.col("panel_consumers") + settings.shrinkage
    else:
        everyone = fitted.figures["pairs"]
        whole = F.col("companions") + settings.shrinkage * fitted.figures["mean_companions"]
    return fitted.tables["item_totals"].select("item", (F.col("consumers") / everyone).alias("p"), whole.alias("whole"))
