"""What every model's lists guarantee, through the Python API."""

from typing import get_args

import numpy as np
import pandas as pd
import pytest
from brute_force import Site
from logs import Log, Planted, frame, planted, random_log

from sparkugc import Community
from sparkugc.config.schema import ModelName
from sparkugc.errors import TrainingError

# Without times there is no trending. test_freshness.py has it.
MODELS = [name for name in get_args(ModelName) if name != "trending"]


def lists_of(*frames, **settings):
    with Community(*frames, settings=settings) as community:
        return community.table("recommendations").toPandas().sort_values(["user_id", "rank"], ignore_index=True)


@pytest.mark.parametrize("name", MODELS)
def test_every_user_gets_a_full_list_of_eligible_items(spark, name):
    seed = MODELS.index(name)
    log, top_n = random_log(seed), [5, 33][seed % 2]
    lists = lists_of(
        *log.frames(spark),
        model={"name": name},
        train={"partitions": 3, "epochs": 2},
        recommend={"top_n": top_n},
        broadcast_rows=seed % 2 * 1000,
    )
    site = Site(log)
    assert set(lists.user_id) == site.users
    assert np.isfinite(lists.score).all()
    assert [site.creator[item] for item in lists.item_id] == list(lists.creator_id)
    for user, rows in lists.groupby("user_id"):
        assert list(rows["rank"]) == list(range(1, min(top_n, len(site.eligible(user))) + 1))
        assert rows.item_id.is_unique
        assert set(rows.item_id) <= site.eligible(user)
        # The blend also knows a user by their own work.
        if not site.history[user] and name != "blend":
            best = sorted(site.eligible(user), key=lambda item: (-len(site.consumers.get(item, ())), item))
            assert list(rows.item_id) == best[:top_n]
        assert (set(rows.source) == {"fallback"}) == (not site.history[user] and name != "blend")


def test_lists_are_the_top_of_the_published_vectors_and_find_planted_tastes(spark):
    data = planted()
    settings = {"model": {"name": "abcprec"}, "train": {"partitions": 2}, "recommend": {"top_n": 10}}
    with Community(*data.log().frames(spark), settings=settings) as community:
        users, items, lists = (
            community.table(name).toPandas() for name in ("user_vectors", "item_vectors", "recommendations")
        )
        assert community.model.course.validation["auc"] > 0.75
    users, items = users.sort_values("user_id"), items.sort_values("item_id")
    scores = np.stack(users.consumer_vector) @ np.stack(items.vector).T + items.bias.to_numpy()
    scores[data.user, data.item] = scores[data.creator, np.arange(len(items))] = -np.inf
    lists = lists.sort_values(["user_id", "rank"])
    np.testing.assert_allclose(lists.score.to_numpy().reshape(-1, 10), -np.sort(-scores)[:, :10], atol=1e-4)
    np.testing.assert_allclose(lists.score, scores[lists.user_id, lists.item_id], atol=1e-4)
    assert np.mean(lists.user_id % Planted.TASTES == lists.item_id % Planted.TASTES) > 0.9


def test_row_order_file_layout_and_broadcasting_change_nothing(spark):
    log = planted(users=120, items=240).log()
    shuffled = Log(log.events.sample(frac=1, random_state=0), log.items[::-1])
    settings = {"train": {"partitions": 2, "epochs": 2}, "recommend": {"top_n": 5}}
    pd.testing.assert_frame_equal(
        lists_of(*log.frames(spark), **settings),
        lists_of(*(table.repartition(3) for table in shuffled.frames(spark)), broadcast_rows=0, **settings),
        check_exact=True,
    )


def test_a_user_who_consumed_everything_gets_no_rows_and_a_short_list_no_padding(spark):
    events = pd.DataFrame([(1, 1), (1, 2), (1, 3), (2, 1)], columns=["user_id", "item_id"])
    lists = lists_of(
        frame(spark, events), model={"name": "abcprec"}, train={"partitions": 5, "epochs": 2}, recommend={"top_n": 10}
    )
    assert sorted(zip(lists.user_id, lists.item_id, strict=True)) == [(2, 2), (2, 3)]
    assert lists.creator_id.isna().all()


def test_many_rounds_do_not_grow_the_plan_and_nothing_stays_cached(spark, monkeypatch):
    from sparkugc.cluster.exchange import Cluster

    depths, keep = [], Cluster.keep

    def measuring(self, table):
        depths.append(table._jdf.queryExecution().logical().treeString().count("\n"))
        return keep(self, table)

    def cached():
        return set(spark.sparkContext._jsc.getPersistentRDDs())

    monkeypatch.setattr(Cluster, "keep", measuring)
    before = cached()
    lists_of(*random_log(0).frames(spark), model={"name": "abcprec"}, train={"partitions": 2, "epochs": 8})
    assert max(depths.count(depth) for depth in depths) >= 8
    assert cached() <= before


@pytest.mark.parametrize("partitions", [1, 2])
def test_divergence_reaches_the_caller_as_a_short_message(spark, partitions):
    with pytest.raises(TrainingError, match=r"^Training diverged"):
        lists_of(
            *random_log(0).frames(spark),
            model={"name": "abcprec"},
            train={"partitions": partitions, "learning_rate": 1e9},
        )


def test_50000_users_and_items_overflow_nothing(spark):
    ring = spark.range(100_000).selectExpr("id div 2 AS user_id", "(id div 2 + id % 2) % 50000 AS item_id")
    lists = lists_of(ring, model={"name": "naive_bayes"}, recommend={"top_n": 2})
    assert len(lists) == 100_000
    assert set((lists.item_id - lists.user_id) % 50_000) == {2, 49_999}
