"""What every model's lists guarantee, through the Python API."""

import os
from collections import Counter
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from brute_force import Site
from logs import Log, Planted, frame, planted, random_log

from sparkugc import Community
from sparkugc.config.schema import ModelName
from sparkugc.engine.stores import Store
from sparkugc.errors import TrainingError

CUT = int(pd.Timestamp("2024-01-01", tz="UTC").timestamp())
MODELS = get_args(ModelName)
# For a longer search: SEEDS=20 pytest tests/test_lists.py -k guarantees
SEEDS = range(int(os.environ.get("SEEDS", "1")))


def lists_of(*frames, **settings):
    with Community(*frames, settings=settings) as community:
        return community.table("recommendations").toPandas().sort_values(["user_id", "rank"], ignore_index=True)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", MODELS)
def test_the_guarantees_hold_for_a_random_log_and_settings(spark, name, seed):
    rng = np.random.default_rng([seed, MODELS.index(name)])

    def one_of(*values):
        return values[rng.integers(len(values))]

    whole = random_log(rng.integers(2**31), users=one_of(6, 30), items=one_of(12, 40), events=one_of(40, 300))
    log, has_times, cap, top_n = whole, name == "trending" or one_of(True, False), one_of(None, 1, 3), one_of(1, 5, 33)
    if has_times:
        whole.events["timestamp"] = CUT + rng.integers(-9 * 86400, 86400, len(whole.events))
        log = Log(whole.events[whole.events.timestamp < CUT], whole.items)
    blocked = set(rng.choice(log.items.item_id, one_of(1, 6)))
    settings = {
        "seed": seed,
        "broadcast_rows": one_of(0, 1000),
        "model": {"name": name, "dimensions": one_of(1, 7, 64)},
        "train": {"partitions": one_of(1, 1, 3), "epochs": 2, "loss": one_of("softmax", "bpr")},
        "naive_bayes": {"panel": one_of(0.5, 1.0), "neighbours": one_of(0, 2), "smoothing": one_of(0.0, 0.5, 1.0)},
        "recommend": {
            "top_n": top_n,
            "max_per_creator": cap,
            "explain": one_of(True, False),
            "retrieval": "approximate" if name == "blend" else one_of("exact", "approximate"),
        },
    }
    bans = frame(spark, pd.DataFrame({"item_id": sorted(blocked)}))
    with Community(*whole.frames(spark), blocked_items=bans, date="2024-01-01", settings=settings) as community:
        lists = community.table("recommendations").toPandas().sort_values(["user_id", "rank"])

    site = Site(log)
    assert set(lists.user_id) <= site.users
    assert np.isfinite(lists.score).all()
    assert [site.creator[item] or "" for item in lists.item_id] == list(lists.creator_id.fillna(""))

    def within_cap(items):
        taken = Counter()
        for item in items:
            taken[site.creator[item]] += 1
            if not cap or site.creator[item] is None or taken[site.creator[item]] <= cap:
                yield item

    for user in site.users:
        rows, eligible = lists[lists.user_id == user], site.eligible(user) - blocked
        by_consumers = sorted(eligible, key=lambda item: (-len(site.consumers.get(item, ())), item))
        fallback = list(within_cap(by_consumers))[:top_n]
        assert list(rows["rank"]) == list(range(1, len(fallback) + 1))
        assert rows.item_id.is_unique
        assert set(rows.item_id) <= eligible
        assert list(within_cap(rows.item_id)) == list(rows.item_id)
        # The blend also knows a user by their own work.
        if not site.history[user] and name != "blend":
            assert set(rows.source) <= {"fallback"}
            assert has_times or list(rows.item_id) == fallback


def test_lists_are_the_top_of_the_published_vectors_and_find_planted_tastes(spark):
    data = planted()
    settings = {"model": {"name": "abcprec"}, "train": {"partitions": 2}, "recommend": {"top_n": 10}}
    with Community(*data.log().frames(spark), settings=settings) as community:
        users, items, lists = (
            community.table(name).toPandas() for name in ("user_vectors", "item_vectors", "recommendations")
        )
        assert community.model.history.validation["auc"] > 0.75
    users, items = users.sort_values("user_id"), items.sort_values("item_id")
    scores = np.stack(users.consumer_vector) @ np.stack(items.vector).T + items.bias.to_numpy()
    scores[data.user, data.item] = scores[data.creator, np.arange(len(items))] = -np.inf
    lists = lists.sort_values(["user_id", "rank"])
    np.testing.assert_allclose(lists.score.to_numpy().reshape(-1, 10), -np.sort(-scores)[:, :10], atol=1e-4)
    np.testing.assert_allclose(lists.score, scores[lists.user_id, lists.item_id], atol=1e-4)
    assert np.mean(lists.user_id % Planted.TASTES == lists.item_id % Planted.TASTES) > 0.9


@pytest.mark.slow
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
    depths, write = [], Store.write

    def measuring(self, name, table):
        depths.append(table._jdf.queryExecution().logical().treeString().count("\n"))
        return write(self, name, table)

    def cached():
        return set(spark.sparkContext._jsc.getPersistentRDDs())

    monkeypatch.setattr(Store, "write", measuring)
    monkeypatch.setattr("sparkugc.engine.spark.temporary_store", lambda spark: Store())
    before = cached()
    lists_of(*random_log(0).frames(spark), model={"name": "abcprec"}, train={"partitions": 2, "epochs": 9})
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
