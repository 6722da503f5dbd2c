"""Cost follows the log: a small run has few jobs, and the bytes that move grow with the log and with nothing else."""

from dataclasses import replace
from uuid import uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from brute_force import Site
from commands import command
from logs import Log, Planted, forum, frame, planted, random_log

from benchmarks.memory_log import indexed
from sparkugc import Community
from sparkugc.config.loading import parse_settings
from sparkugc.data.log import Partition
from sparkugc.engine.engine import InMemory, by_partition
from sparkugc.engine.session import sql_settings
from sparkugc.features.cache import Features
from sparkugc.features.sample import is_sampled
from sparkugc.models.blend.replay import recent_days
from sparkugc.models.registry import recommender_for
from sparkugc.retrieval.ranker import list_rows
from sparkugc.retrieval.scan import ListOptions

BRIEF = {"model": {"dimensions": 8}, "train": {"epochs": 2}, "recommend": {"top_n": 10}}
MOST_JOBS = 26


def size_of(blocks):
    return sum(array.nbytes for block in blocks for array in block.arrays.values())


class Counting(InMemory):
    """Adds up what would be shuffled and stored, and notes the most that would go to every executor at once."""

    moved = shared = 0

    def run(self, step, tasks, *inputs):
        self.moved += size_of(self.listed(*inputs))
        return super().run(step, tasks, *inputs)

    def keep(self, name, blocks):
        self.moved += size_of(self.listed(blocks))
        return super().keep(name, blocks)

    def share(self, blocks, groups=1):
        self.shared = max(self.shared, size_of(self.listed(blocks)))
        return super().share(blocks, groups)


def site_in_memory(users, partitions, has_times=True, seed=0):
    """Of 30 days, on each of which items are born that live for about a day."""
    rng, items = np.random.default_rng(seed), 2 * users
    born, creator = rng.uniform(0, 30, items), rng.integers(users, size=items)
    user, item = np.unique(rng.integers([[users], [items]], size=(2, 20 * users)), axis=1)
    age = born[item] * np.exp(-rng.exponential(0.1, len(item)))
    return indexed(user, item, creator, users, partitions, age if has_times else None, born)


def lists_in_memory(log, settings):
    features, recommender = Features(log, settings), recommender_for(settings.model.name)
    ranker = recommender.ranker(recommender.fit(features, settings), features, settings)
    options = ListOptions(settings.recommend.top_n, settings.recommend.max_per_creator or 0, settings.recommend.explain)
    inboxes = by_partition(InMemory.listed(ranker.inputs(log)))
    tables = (
        pa.table(rows)
        for partition, inbox in inboxes
        for rows in list_rows(ranker.ranking, options, Partition(log, partition, inbox))
    )
    return pa.concat_tables(tables).to_pandas(), ranker


def test_a_small_night_has_few_jobs(spark, tmp_path):
    conf, group = forum(users=60, days=8).write(tmp_path, "[model]\ndimensions = 8\n[train]\nepochs = 2"), uuid4().hex
    tracker = spark.sparkContext.statusTracker()

    def next_job():
        spark.sparkContext.setJobGroup(group, "")
        spark.range(1).collect()
        spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
        return max(tracker.getJobIdsForGroup(group))

    before = next_job()
    assert command("run", conf) == 0
    assert next_job() - before - 1 <= MOST_JOBS


@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.slow
def test_ten_times_the_log_moves_about_ten_times_the_bytes_and_shares_a_bounded_amount(monkeypatch, has_times):
    monkeypatch.setattr("sparkugc.features.sample.MOST_SAMPLED_PAIRS", 8000)
    monkeypatch.setattr("sparkugc.models.blend.pool.POOL_ITEMS_WITH_TIMES", 200)
    monkeypatch.setattr("sparkugc.models.blend.pool.POOL_ITEMS_WITHOUT", 200)
    monkeypatch.setattr("sparkugc.models.blend.replay.LISTS_WANTED", 300)
    monkeypatch.setattr("sparkugc.models.factors.trainer.PAIRS_PER_PARTITION", 2500)
    monkeypatch.setattr("sparkugc.models.factors.plan.COMMON_ITEMS", 50)
    monkeypatch.setattr("sparkugc.models.blend.model.SNAPSHOT_ITEMS", 200)
    engines = Counting(), Counting()
    for times, engine in zip((1, 10), engines, strict=True):
        log = replace(site_in_memory(500 * times, 4 * times, has_times), engine=engine)
        lists, _ = lists_in_memory(log, parse_settings(BRIEF | {"naive_bayes": {"neighbours": 10}}))
        assert len(lists) == 10 * log.users.count
    # A row that several partitions use moves to each, until every pair has a row to itself.
    assert engines[1].moved < 13 * engines[0].moved
    # The sample is the largest, and at worst each of its pairs has an item of its own.
    assert engines[1].shared < 28 * 8000


@pytest.mark.usefixtures("as_a_large_log")
@pytest.mark.slow
def test_more_task_slots_move_no_more_bytes_and_change_no_list(spark, tmp_path):
    log = planted(users=600, items=1200).log()
    log.events.assign(folder=np.arange(len(log.events)) % 8).to_parquet(tmp_path / "events", partition_cols="folder")
    status, moved, lists = spark.sparkContext._jsc.sc(), [], []

    def shuffled():
        status.listenerBus().waitUntilEmpty()
        return status.statusStore().executorList(True).head().totalShuffleWrite()

    for slots in (2, 64):
        # All that Spark itself makes of the number of slots.
        declared = dict.fromkeys(("spark.sql.leafNodeDefaultParallelism", "spark.sql.shuffle.partitions"), str(slots))
        before, settings = shuffled(), BRIEF | {"model": {"name": "abcprec", "dimensions": 8}}
        with (
            sql_settings(spark, declared),
            Community(
                spark.read.parquet(str(tmp_path / "events")), frame(spark, log.items), settings=settings
            ) as community,
        ):
            lists.append(community.table("recommendations").toPandas())
        moved.append(shuffled() - before)
    assert 0 < moved[1] < 1.2 * moved[0]
    pd.testing.assert_frame_equal(*lists, check_exact=True)


@pytest.mark.parametrize(("has_times", "cap", "top_n"), [(True, None, 10), (True, 1, 60), (False, 2, 60)])
def test_lists_are_full_where_the_pool_is_too_small_for_them(monkeypatch, has_times, cap, top_n):
    monkeypatch.setattr("sparkugc.models.blend.pool.pool_size", lambda log: 50)
    log = site_in_memory(150, 3, has_times)
    settings = parse_settings(BRIEF | {"recommend": {"top_n": top_n, "max_per_creator": cap, "explain": True}})
    lists, ranker = lists_in_memory(log, settings)
    assert ranker.approximations["pool_share"] == 50 / 300
    assert len(lists) == len(lists.drop_duplicates(["user_id", "item_id"])) == 150 * top_n
    assert ("fallback" in set(lists.source)) == (top_n > 50)
    assert lists.because_item_id[lists.source == "fallback"].isna().all()
    assert lists.groupby(["user_id", "creator_id"]).size().max() <= (cap or top_n)
    assert not (lists.user_id == lists.creator_id).any()


@pytest.mark.slow
def test_the_large_paths_on_spark_give_fresh_lists_of_the_users_taste(spark, monkeypatch, as_a_large_log):
    monkeypatch.setattr("sparkugc.features.sample.MOST_SAMPLED_PAIRS", 2500)
    monkeypatch.setattr("sparkugc.models.blend.pool.POOL_ITEMS_WITH_TIMES", 100)
    monkeypatch.setattr("sparkugc.models.blend.model.PAIRS_LEARNED", 2500)
    monkeypatch.setattr("sparkugc.models.factors.trainer.PAIRS_PER_PARTITION", 1250)
    monkeypatch.setattr("sparkugc.models.factors.plan.CHEAP_PAIRS", 1000)
    log = forum()
    settings = BRIEF | {"train": {"epochs": 3}, "recommend": {"top_n": 2}}
    with Community(*log.frames(spark), date="2024-01-01", settings=settings) as community:
        top = community.table("recommendations").toPandas().merge(log.items, on="item_id")
        assert community.model.history.chosen["partitions"] == 2
        assert 0.9 < community.model.history.validation.get("pool_recall", 1) <= 1
        assert community.approximations.keys() == {"pool_share", "similarity_sample", "cooccurrence_sample"}
    assert np.mean(top.user_id % Planted.TASTES == top.item_id % Planted.TASTES) > 0.85
    assert np.mean(top.created_at > pd.Timestamp("2023-12-30", tz="UTC")) > 0.9


def test_sampled_counts_are_those_of_the_sample_scaled_up_and_one_person_makes_no_similar_item(spark, monkeypatch):
    monkeypatch.setattr("sparkugc.data.log.WORK_IN_ONE_TASK", 0)
    monkeypatch.setattr("sparkugc.features.cooccurrence.sampled_share", lambda log: 0.25)
    log, settings = (
        random_log(3, users=80, events=900),
        {"model": {"name": "naive_bayes"}, "recommend": {"similar_items": 40}},
    )
    with Community(*log.frames(spark), settings=settings) as community:
        users, counts, similar = (
            each.toPandas()
            for each in (community.dataset.users, *map(community.table, ("cooccurrence", "similar_items")))
        )
        sample = Site(
            Log(log.events[log.events.user_id.isin(users.user_id[is_sampled(0.25, users.user.to_numpy())])], log.items)
        )
        expected = sample.cooccurrence(community.settings.naive_bayes)
    assert {
        (row.item_id, row.given_item_id): (row.users / 4, pytest.approx(row.p_s)) for row in counts.itertuples()
    } == expected
    assert min(expected[pair][0] for pair in zip(similar.item_id, similar.similar_item_id, strict=True)) == 3


@pytest.mark.parametrize("id_type", ["string", "decimal(20,0)", "smallint"])
@pytest.mark.slow
def test_partitions_change_nothing_in_the_indexed_log(spark, monkeypatch, id_type):
    log, found = forum(users=30, days=4, posts_a_day=6, events_a_day=40), []
    # Some posts are dated after their first events, and one is scheduled.
    log.items.loc[::3, "created_at"] += pd.Timedelta(days=1)
    events, items = (
        table.withColumns({name: table[name].cast(id_type) for name in table.columns if name.endswith("_id")})
        for table in log.frames(spark)
    )
    targets = spark.createDataFrame([(3,), (29,), (500,)], "user_id int")
    for work in (10**6, 0):
        monkeypatch.setattr("sparkugc.data.log.WORK_IN_ONE_TASK", work)
        settings = {"model": {"name": "trending"}, "recommend": {"max_age_days": 2}}
        with Community(
            events.repartition(3), items, target_users=targets, date="2024-01-01", settings=settings
        ) as community:
            assert community.dataset.log.partitions == (1 if work else 2)
            tables = community.dataset.pairs, community.dataset.items, community.table("recommendations")
            found.append([sorted(table.collect()) for table in tables])
    assert found[0] == found[1]
    assert {int(row.user_id) for row in found[0][2]} == {3, 29, 500}


def test_a_pair_at_the_very_cut_of_a_model_from_before_the_clocks_changed_is_replayed():
    log = indexed(np.arange(2), np.arange(2), np.full(2, -1), 2, age=[49 / 24, 0.5])
    assert [snapshot.pairs for snapshot in recent_days(log, 49 / 24)] == [1, 1]
