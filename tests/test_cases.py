"""Logs with extreme members, through the whole job."""

import numpy as np
import pandas as pd
import pytest
from commands import command, latest, run_on
from logs import Log, frame, planted
from pyspark.sql import functions as F

from sparkugc import Community
from sparkugc.evaluation.metrics import Meter


def lists_by_user(lists):
    return lists.groupby("user_id").item_id.apply(set)


def test_a_bot_and_a_placeholder_are_named_and_hardly_change_the_others_lists(spark, tmp_path, capsys):
    people = planted(users=1000, items=300, per_user=5).log().events.astype(str)
    bot = pd.DataFrame({"user_id": "crawler", "item_id": np.arange(50_000).astype(str)})
    creators = np.where(np.arange(50_000) < 9, "[deleted]", None)
    creators[10:310] = np.arange(700, 1000).astype(str)
    items = pd.DataFrame({"item_id": bot.item_id, "creator_id": creators})
    settings = {"model": {"name": "naive_bayes"}, "recommend": {"top_n": 10}}
    with Community(*Log(people, items).frames(spark), settings=settings) as community:
        without, pairs = community.table("recommendations").toPandas(), community.table("cooccurrence").count()

    conf = Log(pd.concat([people, bot]), items).write(tmp_path)
    assert command("run", conf, model__name="naive_bayes", recommend__top_n=10) == 0
    assert "'crawler' (50,000 events, 0 items), '[deleted]' (0 events, 9 items)." in capsys.readouterr().err
    assert list(latest(tmp_path / "out", "unusual_accounts").user_id) == ["crawler", "[deleted]"]
    assert len(latest(tmp_path / "out", "cooccurrence")) == pairs
    before, after = lists_by_user(without), lists_by_user(latest(tmp_path / "out", "recommendations"))
    assert np.mean([len(before[user] & after[user]) / 10 for user in before.index]) > 0.85


def test_an_item_that_everyone_consumed_and_a_creator_of_half_the_items_leave_the_tasks_even(spark):
    users = 20_000
    events = spark.range(6 * users).selectExpr(
        "id div 6 AS user_id", "IF(id % 6 = 0, 0, pmod(xxhash64(id), 10000)) AS item_id"
    )
    items = spark.range(10_000).selectExpr("id AS item_id", "IF(id % 2 = 0, -7, id) AS creator_id")
    with Community(events, items, settings={"model": {"name": "naive_bayes"}}) as community:
        similarity = community.table("role_similarity").toPandas().set_index("user_id")
        found = community.table("cooccurrence")
        sizes = [size for _, size in found.groupBy(F.spark_partition_id()).count().collect()]
        assert found.where("item_id = 0").count() == 500
    assert set(similarity.co_consumers.drop(-7)) == {users}
    assert similarity.audience[-7] == users
    assert len(sizes) == 2
    assert max(sizes) < 0.55 * sum(sizes)


def test_200_rounds_on_10_rows_need_no_checkpoint_folder(spark):
    events = spark.range(10).selectExpr("id % 4 AS user_id", "id % 7 AS item_id")
    with Community(events, settings={"model": {"name": "bpr"}, "train": {"epochs": 200}}) as community:
        lists = community.table("recommendations").toPandas()
        assert community.model.history.chosen["epochs"] == 200
    assert len(lists) == 4 * 7 - 10
    assert np.isfinite(lists.score).all()


def test_a_source_in_another_order_at_each_read_splits_the_same_way(spark):
    events = spark.range(600).selectExpr("id % 40 AS user_id", "id div 3 AS item_id")
    shuffled = events.orderBy(F.expr("reflect('java.util.UUID', 'randomUUID')"))
    with Community(shuffled) as community, community.protocol.test_split(0) as split:
        parts = split.dataset.pairs, split.truth
        train, test = ({*part.select("user", "item").collect()} for part in parts)
    assert (len(train), len(test), len(train | test)) == (480, 120, 600)


def test_a_tested_user_without_a_list_counts_as_zero(spark):
    with Community(spark.range(2).selectExpr("id AS user_id", "id AS item_id")) as community:
        ranks = pd.DataFrame({"variant": 0, "user": [0, 1], "item": [1, 0], "rank": [1, 0], "auc": [1.0, 0.0]})
        measured = Meter(community.dataset, [10]).accuracy(frame(spark, ranks))
    assert [found.value for found in measured if (found.slice, found.metric) == ("all", "ndcg@10")] == [0.5]


def test_a_run_that_approximates_says_so_and_stays_close(spark, tmp_path):
    data = planted(users=1200, items=2400)
    conf, out = data.log().write(tmp_path), tmp_path / "out"
    settings = {"model__name": "abcprec", "train__epochs": 3, "recommend__top_n": 20}
    assert command("run", conf, similarity_users=600, recommend__retrieval="approximate", **settings) == 0
    approximate, sampled = lists_by_user(latest(out, "recommendations")), latest(out, "role_similarity")
    recorded = dict(run_on(out, "2024-01-01").approximations)
    assert command("recommend", conf, **settings) == 0
    assert not run_on(out, "2024-01-01").approximations
    exact = lists_by_user(latest(out, "recommendations"))
    recall = np.mean([len(exact[user] & approximate[user]) / 20 for user in exact.index])
    assert recall > 0.95
    assert recorded == {"similarity_sample": 0.5, "retrieval_recall": pytest.approx(recall, abs=0.02)}
    with Community(*data.log().frames(spark)) as community:
        whole = community.table("role_similarity").toPandas()
    for column in ("co_consumers", "audience", "h2"):
        assert sampled[column].mean() == pytest.approx(whole[column].mean(), rel=0.1)
