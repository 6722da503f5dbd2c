"""The blend: ABCPRec, Naive Bayes, trending items and followed creators, ranked by a network that each run fits.

The network learns from parts that have not seen its labels: on a cold night, parts fitted to the log
without them; on a warm one, those of the earlier night.
"""

from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from pyspark.sql import functions as F

from sparkugc.config.schema import USUAL_NEIGHBOURS, NaiveBayes, Settings
from sparkugc.data.dataset import Dataset
from sparkugc.features.decay import USUAL_HALF_LIFE
from sparkugc.features.shared import Features
from sparkugc.models.base import Fitted, Recommender
from sparkugc.models.blend.candidates import Sources
from sparkugc.models.blend.examples import Lesson
from sparkugc.models.blend.job import Ingredients, Learned, fans, graph_parts, prepare_lessons, todays_signals
from sparkugc.models.blend.lessons import before, held_out_part, recent_days
from sparkugc.models.blend.reranker import Network, untaught
from sparkugc.models.blend.scorer import BlendScorer
from sparkugc.models.factors.model import FactorRecommender
from sparkugc.models.naive_bayes.model import NaiveBayesRecommender
from sparkugc.models.naive_bayes.scorer import NaiveBayesScorer
from sparkugc.models.warm_start import days_since, share_new_to, validated_on_news
from sparkugc.retrieval.job import Extra, Ranker, for_users
from sparkugc.retrieval.layout import Layout

FACTORS, NAIVE_BAYES = FactorRecommender("abcprec"), NaiveBayesRecommender()
USER_TABLES = ("coverage", "role_similarity")
MOST_NEIGHBOURS, FEWEST_NEIGHBOURS_EACH = 6_000_000, 20


class BlendRecommender(Recommender):
    def features_used(self, settings: Settings) -> list[str]:
        return ["popularity", *USER_TABLES, "cooccurrence"]

    def counting(self, settings: Settings, items: int) -> NaiveBayes:
        """On a large catalogue the usual neighbours would cost more than the rest of the blend together."""
        affordable = max(MOST_NEIGHBOURS // items, FEWEST_NEIGHBOURS_EACH)
        return settings.naive_bayes.with_neighbours(min(USUAL_NEIGHBOURS, affordable))

    def fit(self, features: Features, settings: Settings, start: Fitted | None = None) -> Fitted:
        new_share = share_new_to(start, features.dataset) if start else None
        if start is None or new_share is None:
            return self._fit_cold(features, settings)
        dataset = features.dataset
        news = validated_on_news(dataset, start, new_share, settings.seed)
        network, validation = start.figures["network"], dict[str, float]()
        with dataset.scoped() as aside, ThreadPoolExecutor(1) as beside:
            learning = None
            # Without times nothing tells the new pairs from those that the earlier parts have seen.
            if dataset.has_times and (lessons := recent_days(dataset, days_since(start, dataset))):
                given = self._ingredients(start, features, settings, before(dataset, lessons[0], settings.seed))
                learning = _begin_learning(
                    beside, features, aside, given, lessons, Network.from_json(network), settings.seed
                )
            parts = _parts(FACTORS.fit_from(start, features, news, settings, new_share), _counts(features, settings))
            if learning:
                network, validation = learning.result()
        return _completed(parts, network, validation, start.figures["settling_days"])

    def _fit_cold(self, features: Features, settings: Settings) -> Fitted:
        dataset, seed = features.dataset, settings.seed
        aged, lessons = (dataset, recent_days(dataset)) if dataset.has_times else held_out_part(dataset, seed)
        if not lessons:
            parts = _parts(FACTORS.fit(features, settings), _counts(features, settings))
            return _completed(parts, untaught(dataset.has_times).to_json(), {}, 0)
        with aged.scoped() as aged, ThreadPoolExecutor(1) as beside:
            past = Features(before(aged, lessons[0], seed), features.progress)
            counted = beside.submit(_counts, past, settings)
            earlier = _parts(FACTORS.fit(past, settings), counted.result())
            given = self._ingredients(earlier, features, settings, past.dataset)
            learning = _begin_learning(beside, features, aged, given, lessons, None, seed)
            unvalidated = replace(dataset, pairs=dataset.pairs.withColumn("held_out", F.lit(False)))
            factors = FACTORS.fit_from(
                earlier, features, unvalidated, settings, 1 - past.dataset.pair_count / dataset.pair_count
            )
            epochs = {"epochs": earlier.course.chosen["epochs"] + factors.course.chosen["epochs"]}
            course = replace(earlier.course, chosen=factors.course.chosen | epochs)
            factors = replace(factors, figures=factors.figures | {"new_since_cold": 0}, course=course, is_warm=False)
            parts = _parts(factors, _counts(features, settings))
            network, validation = learning.result()
        settling_days = (lessons[0].now - lessons[-1].now + 1) / 2 if dataset.has_times else 0
        return _completed(parts, network, validation, settling_days)

    def for_later_log(self, fitted: Fitted, features: Features) -> Fitted:
        return FACTORS.for_later_log(fitted, features)

    def vector_ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        return FACTORS.ranker(fitted, features, settings)

    def ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        dataset = features.dataset
        given = self._ingredients(fitted, features, settings)

        def extra(layout: Layout) -> Extra:
            with features.progress.stage("signals"):
                return given.ranker.extra(layout) + todays_signals(dataset, given, layout)

        scorer = BlendScorer(given.sources, Network.from_json(fitted.figures["network"]))
        parts = graph_parts(dataset.pair_count, dataset.item_count)
        return replace(given.ranker, scorer=scorer, extra=extra, blocks_divisible_by=parts)

    def _ingredients(
        self, fitted: Fitted, features: Features, settings: Settings, past: Dataset | None = None
    ) -> Ingredients:
        """With `past`, the log that the parts have seen, they are for lessons: no rule then applies."""
        if past:
            features = features.without_rules()
        dataset = features.dataset
        settled = self._without_fresh_items(fitted, features)
        factors, counts = FACTORS.ranker(settled, features, settings), NAIVE_BAYES.ranker(settled, features, settings)
        assert isinstance(counts.scorer, NaiveBayesScorer)
        sources = Sources(counts.scorer, dataset.has_times, factors.scorer)

        users = factors.users.join(dataset.per_user(counts.users.select("user", "smoothing")), "user", "inner")
        sim = fitted.tables["role_similarity"].select("user", F.col(settings.model.similarity).alias("role_similarity"))
        coverage = fitted.tables["coverage"].withColumn("coverage", F.col("coverage") - fitted.figures["mean_coverage"])
        for table in (sim, coverage):
            users = users.join(dataset.per_user(table), "user", "left")
        priors = counts.items.select("item", "prior", "whole", F.col("scored").alias("counted"))
        items = factors.items.join(dataset.per_item(priors), "item", "inner").withColumn("scored", F.lit(True))
        last = "trending" if dataset.has_times else "popularity"
        ranker = Ranker(
            factors.scorer,
            ["abcprec", "naive_bayes", "creator", last, last],
            users.fillna(0),
            items,
            values=2 * factors.values + counts.values,
            candidates=sum(sources.sizes(settings.recommend.top_n)),
            history_columns=["weight", "creator"],
            extra=lambda at: counts.extra(at) + Extra(own=[for_users(fans(past or dataset), at, "fans")]),
        )
        start = fitted.tables["user_vectors"].select("user", F.col("consumer_vector").alias("vector")).dropna()
        half_life = (fitted.figures["half_life"] or USUAL_HALF_LIFE) if dataset.has_times else None
        return Ingredients(ranker, sources, start, int(fitted.figures["width"]), half_life)

    def _without_fresh_items(self, fitted: Fitted, features: Features) -> Fitted:
        """In its lessons, the network met the youngest items before the parts did. So it must meet them now:
        through their creator alone."""
        if not (days := fitted.figures.get("settling_days")):
            return fitted
        dataset = features.dataset
        fresh = dataset.per_item(dataset.items.where(F.col("age") <= dataset.idle_days + days).select("item"))
        older = {name: fitted.tables[name].join(fresh, "item", "left_anti") for name in ("item_vectors", "item_totals")}
        return self.for_later_log(replace(fitted, tables=fitted.tables | older), features)


def _begin_learning(
    beside: Executor, features: Features, dataset: Dataset, given: Ingredients, lessons: list[Lesson],
    start: Network | None, seed: int,
) -> Future[Learned]:  # fmt: skip
    """The night's own parts do not wait for the network, and fill the slots that it leaves."""
    with features.progress.stage("blend"):
        learn = prepare_lessons(dataset, given, lessons, start, seed)
    return beside.submit(features.progress.stage("blend")(learn))


def _counts(features: Features, settings: Settings) -> Fitted:
    """All parts but the factor model."""
    counting = BlendRecommender().counting(settings, features.dataset.item_count)
    counts = NAIVE_BAYES.fit(features, settings.model_copy(update={"naive_bayes": counting}))
    tables = counts.tables | {name: getattr(features, name) for name in USER_TABLES}
    mean_coverage = features.coverage.agg(F.avg(F.col("coverage").cast("decimal(18,9)"))).collect()[0][0]
    figures: dict[str, Any] = {
        "mean_coverage": float(mean_coverage),
        "half_life": features.trending.half_life if features.dataset.has_times else None,
    }
    return replace(counts, tables=tables, figures=figures | counts.figures)


def _parts(factors: Fitted, counts: Fitted) -> Fitted:
    tables, figures = factors.tables | counts.tables, factors.figures | counts.figures
    return replace(factors, name="blend", tables=tables, figures=figures, cooccurrence=counts.cooccurrence)


def _completed(parts: Fitted, network: dict[str, Any], validation: dict[str, float], settling_days: float) -> Fitted:
    figures = parts.figures | {"network": network, "settling_days": settling_days}
    if "blend_replaced" in validation:
        # A lone part is nothing to go on from, so the next night is cold.
        figures["new_since_cold"] = 1
    return replace(
        parts, figures=figures, course=replace(parts.course, validation=parts.course.validation | validation)
    )
