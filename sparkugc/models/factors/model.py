"""Any factor model: one trainer fits it, and one scorer ranks with its vectors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sparkugc.config.schema import Settings
from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import NO_CREATOR, Arrays, Block, select_rows
from sparkugc.engine.engine import Blocks
from sparkugc.engine.sparse import look_up
from sparkugc.features.cache import Features
from sparkugc.models.base import Fitted, Recommender
from sparkugc.models.factors.equations import FACTOR_MODELS, FactorModel
from sparkugc.models.factors.plan import STATE_TABLES, Plan
from sparkugc.models.factors.trainer import TRAINING_KINDS, VECTOR_TABLES, default_partitions, model_tables, train
from sparkugc.models.factors.training_set import TrainingSet
from sparkugc.models.history import TrainingHistory
from sparkugc.models.warm_start import lineage, share_new_to, validated_on_new
from sparkugc.retrieval import approximate
from sparkugc.retrieval.catalogue import SharedCatalogue, catalogue_blocks, group_count, share_catalogue
from sparkugc.retrieval.creators import creator_ranker
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.ranker import Ranker, Ranking


@dataclass(frozen=True)
class FactorRecommender(Recommender):
    name: str

    starting_tables = tuple(STATE_TABLES)
    ranking_tables = vector_tables = VECTOR_TABLES

    def features_used(self, settings: Settings) -> list[str]:
        return ["popularity", "role_similarity"] if FACTOR_MODELS[self.name].bridged else ["popularity"]

    def fit(self, features: Features, settings: Settings, start: Fitted | None = None) -> Fitted:
        log, model = features.log, FACTOR_MODELS[self.name](settings.model.dimensions)
        plan, similarity = make_plan(log, model, settings), features.role_similarity if model.bridged else Blocks()
        inputs = features.popularity.only("consumption"), similarity, starting_blocks(start)
        found = log.narrowed(*TRAINING_KINDS).compute("train", partial(_fit, plan), *inputs, alone=plan.partitions == 1)
        return as_fitted(self.name, model_tables(model), found)

    def ranker(self, fitted: Fitted, features: Features, settings: Settings, for_scores: bool = False) -> Ranker:
        log, scorer, explain = features.log, _scorer(fitted, settings), settings.recommend.explain
        users = fitted.blocks.only("user_vectors")
        is_approximate = approximate.is_approximate(log, settings) and not for_scores
        groups = group_count(
            log, 4 * scorer.width * log.items.count, explain, approximate.INDEX_BYTES if is_approximate else None
        )
        items = _items(fitted, features, groups, explain)
        if not is_approximate:
            return Ranker(Ranking(scorer, [self.name], share_catalogue(log, "catalogue", items, groups).load), users)
        indexed = log.compute(
            "index", partial(approximate.with_indexes, scorer, settings, groups), items, users, alone=False
        )
        catalogue = SharedCatalogue(log.engine.share(indexed, groups))
        return Ranker(Ranking(scorer, [self.name], catalogue.load), users, indexed.figures)

    def creator_ranker(self, fitted: Fitted, features: Features, settings: Settings) -> Ranker:
        items = _items(fitted, features, features.log.partitions, False)
        users, scorer = fitted.blocks.only("user_vectors"), _scorer(fitted, settings)
        return creator_ranker(features.log, scorer, items, users, settings.recommend.max_idle_days)


def make_plan(log: IndexedLog, model: FactorModel, settings: Settings, latest_share: float = 1) -> Plan:
    given: dict[str, Any] = {
        "partitions": default_partitions(latest_share * log.pair_count),
        **({"negatives": 1} if settings.train.loss == "bpr" else {}),
        **({"learning_rate": 0.01} if settings.train.optimizer == "adam" else {}),
        # Drawing users applies the bridge once for each pair, not once for each user.
        **({"bridge": 0.01} if settings.train.sampling == "users" else {}),
        **settings.train.model_dump(exclude_none=True, exclude={"own_items", "warm_start", "window_days"}),
    }
    return Plan(
        model,
        log.users.count,
        log.items.count,
        log.pair_count,
        seed=settings.seed,
        similarity=settings.model.similarity,
        **given,
    )


def starting_blocks(start: Fitted | None) -> Blocks:
    return replace(start.blocks, figures=start.figures) if start else Blocks()


def warm_plan(plan: Plan, start: Blocks, new_share: float) -> Plan:
    return replace(plan, new_share=new_share, l2=start.figures["l2"])


def with_lineage(trained: Blocks, plan: Plan, log: IndexedLog, start: Blocks | None, new_share: float = 0) -> Blocks:
    """With the figures that are stored of a factor model."""
    figures = {
        "width": plan.model.width,
        "l2": trained.figures["history"]["chosen"]["l2"],
        "is_warm": start is not None,
    }
    return trained.with_figures(**figures, **lineage(log, start.figures if start else None, new_share))


def as_fitted(name: str, tables: list[str], found: Blocks) -> Fitted:
    figures = dict(found.figures)
    history, is_warm = TrainingHistory(**figures.pop("history")), figures.pop("is_warm")
    return Fitted(name, tables, Blocks(found.sources), figures, history, is_warm)


def _fit(plan: Plan, log: IndexedLog, popularity: Blocks, similarity: Blocks, start: Blocks) -> Blocks:
    if (new_share := share_new_to(start, log, popularity)) is None:
        return with_lineage(train(plan, TrainingSet(), True, log, similarity, Blocks()), plan, log, None)
    chosen = validated_on_new(log, start.figures, new_share)
    return with_lineage(
        train(warm_plan(plan, start, new_share), chosen, True, log, similarity, start), plan, log, start, new_share
    )


def _scorer(fitted: Fitted, settings: Settings) -> FactorScorer:
    return FactorScorer(int(fitted.figures["width"]), settings.train.device)


def _items(fitted: Fitted, features: Features, groups: int, with_unshown: bool) -> Blocks:
    """An item that has appeared since the model was fitted is scored through its creator."""
    log, width, blocks = features.log, int(fitted.figures["width"]), fitted.blocks
    new = Blocks()
    if fitted.is_stored:
        asked = log.run(_ask_creators, log.only("items"), blocks.only("item_vectors_index"))
        new = log.run(partial(_answer_for_creators, width), asked, blocks.only("user_vectors"))
    return catalogue_blocks(
        log, partial(_item_columns, width), groups, with_unshown, features.trending, blocks.only("item_vectors"), new
    )


def _ask_creators(partition: Partition) -> Iterator[Block]:
    items = {"item": partition.indices("item"), "creator": partition["items"]["creator"]}
    is_known = partition.look_up("item_vectors_index", "item")["known"]
    new = select_rows(items, ~is_known & (items["creator"] != NO_CREATOR))
    return partition.to_users("asked", new, "creator")


def _answer_for_creators(width: int, partition: Partition) -> Iterator[Block]:
    asked = partition["asked"]
    blank = {"creator_vector": np.zeros(width, np.float32), "creator_bias": np.float32(0)}
    found = look_up(partition.inbox, "user_vectors", "user", asked["creator"], **blank)
    return partition.to_items("new_items", {"item": asked["item"]} | found)


def _item_columns(width: int, partition: Partition) -> Arrays:
    found = partition.look_up("item_vectors", "item", vector=np.zeros(width, np.float32), bias=np.float32(0))
    for new in partition.received("new_items"):
        place = new["item"] - partition.first("item")
        for name, source in {"vector": "creator_vector", "bias": "creator_bias", "known": "known"}.items():
            found[name][place] = new[source]
    return {"vector": found["vector"], "bias": found["bias"], "scored": found["known"]}
