"""The blend: ABCPRec, Naive Bayes, trending items and followed creators, ranked by a reranker that each run fits.

The reranker learns from component models that have not seen its labels: on a cold night, ones fitted to the log
without them; on a warm one, the earlier night's ABCPRec, and co-occurrence as of that night.
"""

__lazy_modules__ = ["sparkugc.models.blend.fitting"]

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from math import isqrt
from typing import Any

import numpy as np

from sparkugc.config.schema import USUAL_NEIGHBOURS, NaiveBayes, Settings
from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Arrays, Block, read_message
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.sparse import find
from sparkugc.features.cache import Features
from sparkugc.features.cooccurrence import neighbour_counter, sample_panel
from sparkugc.features.popularity import popularity
from sparkugc.models.base import Fitted, Recommender
from sparkugc.models.blend.candidates import Sources
from sparkugc.models.blend.examples import draw_examples
from sparkugc.models.blend.fitting import fit_reranker
from sparkugc.models.blend.older_history import OLDER_TABLES, older_history
from sparkugc.models.blend.pool import (
    COMPONENT_TABLES,
    SHARED_KINDS,
    USER_KINDS,
    PoolPlan,
    build_pool,
    pool_members,
    pool_size,
)
from sparkugc.models.blend.pool_content import outside_content
from sparkugc.models.blend.replay import Snapshot, recent_days, with_random_last_day
from sparkugc.models.blend.reranker import Reranker, untrained
from sparkugc.models.blend.scorer import BlendCatalogue, BlendScorer
from sparkugc.models.blend.signals import SIGNALS
from sparkugc.models.factors.equations import Abcprec
from sparkugc.models.factors.model import (
    FactorRecommender,
    as_fitted,
    make_plan,
    starting_blocks,
    warm_plan,
    with_lineage,
)
from sparkugc.models.factors.plan import Plan
from sparkugc.models.factors.trainer import TRAINING_KINDS, VECTOR_TABLES, train
from sparkugc.models.factors.training_set import TrainingSet
from sparkugc.models.naive_bayes.model import FIGURES as NAIVE_BAYES_FIGURES
from sparkugc.models.naive_bayes.scorer import NaiveBayesScorer
from sparkugc.models.warm_start import days_since, share_new_to, validated_on_new
from sparkugc.retrieval.catalogue import SharedCatalogue, catalogue_blocks, group_count, share_catalogue
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.ranker import Ranker, Ranking

MOST_NEIGHBOURS, FEWEST_NEIGHBOURS_EACH = 6_000_000, 20
# With times, ABCPRec learns from each user's latest pairs: this many in all, and at least this share of them.
PAIRS_LEARNED, LEAST_SHARE_LEARNED = 2_000_000, 0.25
# The snapshots that share one pool hold this many of its items between them.
SNAPSHOT_ITEMS = 2**19


class BlendRecommender(Recommender):
    starting_tables = ("user_state", "item_state")
    ranking_tables = COMPONENT_TABLES
    vector_tables = VECTOR_TABLES

    def features_used(self, settings: Settings) -> list[str]:
        return ["popularity", "coverage", "role_similarity", "cooccurrence"]

    def counting(self, settings: Settings, items: int) -> NaiveBayes:
        """On a large catalogue the usual neighbours would cost more than the rest of the blend together."""
        affordable = max(MOST_NEIGHBOURS // items, FEWEST_NEIGHBOURS_EACH)
        return settings.naive_bayes.with_neighbours(min(USUAL_NEIGHBOURS, affordable))

    def fit(self, features: Features, settings: Settings, start: Fitted | None = None) -> Fitted:
        log, counting = features.log, self.counting(settings, features.log.items.count)
        share = min(max(PAIRS_LEARNED / log.pair_count, LEAST_SHARE_LEARNED), 1) if log.has_times else 1
        plan = make_plan(log, Abcprec(settings.model.dimensions), settings, share)
        of_users = features.coverage + features.role_similarity
        inputs = _of_items(features, log.has_content) + of_users, starting_blocks(start)
        found = log.compute(
            "train", Fitting(settings, counting, plan, share), *inputs, alone=log.partitions == plan.partitions == 1
        )

        counts = features.cooccurrence(counting)
        figures = {name: counts.figures[name] for name in NAIVE_BAYES_FIGURES} | dict(found.figures)
        return as_fitted(
            "blend", [*VECTOR_TABLES, *COMPONENT_TABLES], replace(found + counts + of_users, figures=figures)
        )

    def ranker(self, fitted: Fitted, features: Features, settings: Settings, for_scores: bool = False) -> Ranker:
        log, reranker = features.log, Reranker.from_json(fitted.figures["network"])
        plan = PoolPlan(
            settings,
            fitted.figures,
            (log.idle_days,),
            has_content=reranker.has_content,
            has_older_history="older_history" in fitted.tables,
        )
        inputs = fitted.blocks.only(*COMPONENT_TABLES, *OLDER_TABLES), _of_items(features, reranker.has_content)
        pool, others = log.compute("pool", partial(build_pool, plan), *inputs), SharedCatalogue(Shared())
        may_run_short = pool.figures["short_lists"] > 0
        if pool.figures["shown"] < log.shown_count and (for_scores or may_run_short):
            groups = group_count(log, 0, False)
            others = share_catalogue(
                log,
                "others",
                catalogue_blocks(log, _outside_pool, groups, False, features.trending, pool.only("pool")),
                groups,
            )
        catalogue = BlendCatalogue(log.engine.share(pool.only(*SHARED_KINDS)), others)
        scorer = BlendScorer(log.detached(), _sources(log, settings, fitted.figures, reranker.has_content), reranker)
        ranking = Ranking(scorer, scorer.proposers.published_names, catalogue.load)
        share = pool.figures["shown"] / max(log.shown_count, 1)
        approximations = {"pool_share": share} if pool.figures["shown"] < log.shown_count else {}
        return Ranker(ranking, (pool + fitted.blocks).only(*USER_KINDS), approximations, may_run_short)

    def condense(self, fitted: Fitted, features: Features, settings: Settings, feeds: Sequence[IndexedLog]) -> Blocks:
        log, has_content = features.log, self.uses_content(fitted)
        if log.items.count <= pool_size(log):
            return Blocks()
        program = partial(_condense, PoolPlan(settings, fitted.figures, (log.idle_days,), has_content=has_content))
        inputs = features.popularity + _of_items(features, has_content), *(feed.only("items") for feed in feeds)
        return log.compute("condense", program, *inputs)

    def uses_content(self, fitted: Fitted) -> bool:
        return Reranker.from_json(fitted.figures["network"]).has_content

    def creator_ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        return FactorRecommender("abcprec").creator_ranker(fitted, features, settings)


@dataclass(frozen=True)
class Fitting:
    """The program that fits ABCPRec and the reranker."""

    settings: Settings
    counting: NaiveBayes
    plan: Plan
    latest_share: float

    def __call__(self, log: IndexedLog, features: Blocks, start: Blocks) -> Blocks:
        new_share = share_new_to(start, log, features)
        # Without times a warm night keeps the reranker as it is, so it would never learn a signal that is newer.
        if new_share is not None and not log.has_times and set(SIGNALS) - start.figures["network"]["signals"].keys():
            new_share = None
        fitted = self._cold(log, features) if new_share is None else self._warm(log, features, start, new_share)
        if "blend_replaced" in fitted.figures["history"]["validation"]:
            # A lone component is nothing to go on from, so the next night is cold.
            fitted = fitted.with_figures(new_since_cold=1)
        return fitted.with_figures(**{name: features.figures[name] for name in ("mean_coverage", "half_life")})

    def _cold(self, log: IndexedLog, features: Blocks) -> Blocks:
        aged, snapshots = (log, recent_days(log)) if log.has_times else with_random_last_day(log, self.settings.seed)
        if not snapshots:
            factors = with_lineage(
                self._train("factors", self.plan, TrainingSet(), log, features), self.plan, log, None
            )
            return factors.with_figures(network=untrained(log.has_times, log.has_content).to_json(), settling_days=0)

        now, aged_features = snapshots[0].now, features
        if not log.has_times:
            aged_features = features.only("fallback", "content", "coverage", "role_similarity") + aged.compute(
                "aged_popularity", popularity
            )
        earlier, counts = log.engine.together(
            partial(
                self._train, "earlier_factors", self.plan, TrainingSet(before=now), aged, features, with_vectors=False
            ),
            partial(self._count, aged, aged_features, now),
        )
        earlier = with_lineage(earlier, self.plan, log, None).with_figures(half_life=features.figures["half_life"])
        plan = warm_plan(self.plan, earlier, sum(snapshot.pairs for snapshot in snapshots) / log.pair_count)
        learned, factors = log.engine.together(
            partial(
                aged.compute, "reranker", partial(self._learn, snapshots), aged_features, earlier + counts, alone=False
            ),
            partial(self._train, "factors", plan, TrainingSet(validated_share=0), log, features, earlier),
        )
        first, second = earlier.figures["history"], factors.figures["history"]
        chosen = second["chosen"] | {"epochs": first["chosen"]["epochs"] + second["chosen"]["epochs"]}
        factors = with_lineage(factors.with_figures(history=first | {"chosen": chosen}), self.plan, log, None)
        return _with_reranker(factors, learned.figures, (now - snapshots[-1].now) / 2 if log.has_times else 0)

    def _warm(self, log: IndexedLog, features: Blocks, start: Blocks, new_share: float) -> Blocks:
        def learn() -> Blocks:
            # Without times nothing tells the new pairs from those that the earlier model has seen.
            if not log.has_times or not (snapshots := recent_days(log, days_since(start.figures, log))):
                return Blocks(figures={"network": start.figures["network"], "validation": {}})
            components = start + self._count(log, features, snapshots[0].now)
            return log.compute("reranker", partial(self._learn, snapshots), features, components, alone=False)

        plan, chosen = warm_plan(self.plan, start, new_share), validated_on_new(log, start.figures, new_share)
        if plan.is_thrifty and log.has_times:
            # Validating ABCPRec would take a second epoch, and the reranker's figures watch over it too.
            chosen = TrainingSet(validated_share=0)
        learned, factors = log.engine.together(
            learn, partial(self._train, "factors", plan, chosen, log, features, start)
        )
        return _with_reranker(
            with_lineage(factors, plan, log, start, new_share), learned.figures, start.figures["settling_days"]
        )

    def _train(
        self,
        name: str,
        plan: Plan,
        chosen: TrainingSet,
        log: IndexedLog,
        features: Blocks,
        start: Blocks | None = None,
        with_vectors: bool = True,
    ) -> Blocks:
        program = partial(train, plan, replace(chosen, latest_share=self.latest_share), with_vectors)
        return log.narrowed(*TRAINING_KINDS).compute(
            name, program, features.only("role_similarity"), start or Blocks(), alone=plan.partitions == 1
        )

    def _count(self, log: IndexedLog, features: Blocks, now: float) -> Blocks:
        return log.compute(
            "earlier_panel", partial(sample_panel, self.counting, now), features, features.only("coverage"), alone=False
        )

    def _learn(self, snapshots: list[Snapshot], log: IndexedLog, features: Blocks, components: Blocks) -> Blocks:
        """Its figures are the `network` and its `validation`. Components that have a network go on from it."""
        # One number for each user can rank no item, so today's w(u) and sim(u) give away no label.
        figures = {**components.figures, "mean_coverage": features.figures["mean_coverage"]}
        counter = neighbour_counter(self.counting, log, components)
        components = components.only("user_state", "item_state", "item_totals", "counted")
        components += features.only("coverage", "role_similarity")
        sources, examples, labels, in_pool = _sources(log, self.settings, figures, log.has_content), Blocks(), 0, 0
        # Each snapshot may bring items of its own, and every item has a row for each snapshot.
        at_once = max(SNAPSHOT_ITEMS // log.items.count, isqrt(SNAPSHOT_ITEMS // pool_size(log)), 1)
        for number, batch in enumerate(batched(snapshots, at_once, strict=False)):
            inner = log.scope(str(number))
            plan = PoolPlan(self.settings, figures, tuple(each.now for each in batch), counter, log.has_content)
            pool = build_pool(plan, inner, components, features)
            step = partial(
                draw_examples, sources, batch, self.settings.seed, inner.engine.share(pool.only(*SHARED_KINDS))
            )
            of_users = log.only("users", "pairs", "hidden", "works", "memberships")
            examples += inner.keep("examples", step, of_users, pool.only(*USER_KINDS))
            labels, in_pool = labels + pool.figures["labels"], in_pool + pool.figures["labels_in_pool"]
        is_warm = "network" in figures
        start = Reranker.from_json(figures["network"]) if is_warm else untrained(log.has_times, log.has_content)
        fit = partial(_fit_reranker, start, is_warm, log.has_times, self.settings.seed)
        fitted = log.engine.keep("fit", log.engine.run(fit, 1, examples))
        network, validation = read_message(fitted.reports[0]) if fitted.reports else (start.to_json(), {})
        return Blocks(
            figures={
                "network": network,
                "validation": validation | ({"pool_recall": in_pool / labels} if in_pool < labels else {}),
            }
        )


def _fit_reranker(
    start: Reranker, is_warm: bool, has_times: bool, seed: int, partition: int, inbox: list[Block]
) -> Iterator[Block]:
    """It is sent by name, so that only a task imports torch."""
    return fit_reranker(start, is_warm, has_times, seed, inbox)


def _with_reranker(factors: Blocks, learned: Mapping[str, Any], cold_item_days: float) -> Blocks:
    history = factors.figures["history"]
    history = history | {"validation": history["validation"] | learned["validation"]}
    return factors.with_figures(network=learned["network"], settling_days=cold_item_days, history=history)


def _condense(plan: PoolPlan, log: IndexedLog, features: Blocks, *feeds: Blocks) -> Blocks:
    members = pool_members(plan, log, features, feeds)
    kept = log.engine.share(members)
    found = members + older_history(log, kept, features)
    if plan.has_content:
        found += log.engine.keep("outside", outside_content(plan.moments[0], kept, log, features))
    whole = {"items": log.items.count, "shown": log.shown_count, "pairs": log.pair_count}
    return found.with_figures(**{name: count - members.totals("kept")[name] for name, count in whole.items()})


def _of_items(features: Features, with_content: bool) -> Blocks:
    content = features.content.only("content") if with_content else Blocks()
    return features.popularity.only("consumption") + features.trending + content


def _sources(log: IndexedLog, settings: Settings, figures: Mapping[str, Any], has_content: bool) -> Sources:
    counts = NaiveBayesScorer(settings.naive_bayes.smoothing, settings.naive_bayes.count_repeats)
    factors = FactorScorer(int(figures["width"]), settings.train.device)
    return Sources(factors, counts, log.has_times, has_content, log.is_feed)


def _outside_pool(partition: Partition) -> Arrays:
    is_outside = find(partition["pool"]["item"], partition.indices("item")) < 0
    return {"shown": partition["items"]["shown"] & is_outside, "scored": np.ones(len(is_outside), bool)}
