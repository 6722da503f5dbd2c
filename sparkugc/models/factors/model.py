"""Any factor model: one trainer fits it, and one scorer ranks with its vectors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sparkugc.config.schema import Settings
from sparkugc.data.log import IndexedLog
from sparkugc.engine.blocks import NO_CREATOR, Arrays, Block, joined, of_kind, one, select_rows
from sparkugc.engine.engine import Blocks
from sparkugc.engine.sparse import look_up
from sparkugc.features.cache import Features
from sparkugc.models.base import Fitted, Recommender, TrainingHistory
from sparkugc.models.factors.equations import FACTOR_MODELS
from sparkugc.models.factors.plan import STATE_TABLES, Plan
from sparkugc.models.factors.trainer import TRAINING_KINDS, VECTOR_TABLES, make_plan, model_tables, train
from sparkugc.models.factors.training_set import TrainingSet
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
        users, is_approximate = (
            fitted.blocks.only("user_vectors"),
            approximate.is_approximate(log, settings) and not for_scores,
        )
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
        return creator_ranker(features.log, _scorer(fitted, settings), items, fitted.blocks.only("user_vectors"))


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


def _ask_creators(log: IndexedLog, partition: int, inbox: list[Block]) -> Iterator[Block]:
    items = {"item": log.items.indices(partition), "creator": one(inbox, "items")["creator"]}
    is_known = look_up(inbox, "item_vectors_index", "item", items["item"])["known"]
    new = select_rows(items, ~is_known & (items["creator"] != NO_CREATOR))
    return log.users.send("asked", partition, new["creator"], new)


def _answer_for_creators(width: int, log: IndexedLog, partition: int, inbox: list[Block]) -> Iterator[Block]:
    asked, blank = (
        joined(of_kind(inbox, "asked")),
        {"creator_vector": np.zeros(width, np.float32), "creator_bias": np.float32(0)},
    )
    found = look_up(inbox, "user_vectors", "user", asked["creator"], **blank)
    return log.items.send("new_items", partition, asked["item"], {"item": asked["item"]} | found)


def _item_columns(width: int, log: IndexedLog, partition: int, inbox: list[Block]) -> Arrays:
    found = look_up(
        inbox,
        "item_vectors",
        "item",
        log.items.indices(partition),
        vector=np.zeros(width, np.float32),
        bias=np.float32(0),
    )
    for new in of_kind(inbox, "new_items"):
        place = new["item"] - log.items.first(partition)
        found["vector"][place], found["bias"][place], found["known"][place] = (
            new["creator_vector"],
            new["creator_bias"],
            new["known"],
        )
    return {"vector": found["vector"], "bias": found["bias"], "scored": found["known"]}
