import pandas as pd
import pytest
from brute_force import Site
from chispa import assert_df_equality
from logs import Log, frame, random_log

from sparkugc import Community


def by_key(table, keys=1):
    rows = table.collect()
    found = {row[0] if keys == 1 else tuple(row[:keys]): tuple(row[keys:]) for row in rows}
    assert len(found) == len(rows)
    return found


def close_to(expected):
    return {key: pytest.approx(value if isinstance(value, tuple) else (value,)) for key, value in expected.items()}


SETTINGS = [
    {},
    {"naive_bayes": {"panel": 0.4, "neighbours": 3, "estimate": "share", "count_repeats": True}, "broadcast_rows": 0},
    {
        "naive_bayes": {"max_history": 7, "neighbours": 0, "shrinkage": 0, "smoothing": 0.9},
        "train": {"own_items": True},
    },
]


@pytest.mark.usefixtures("as_a_large_log")
@pytest.mark.parametrize("seed", range(len(SETTINGS)))
def test_features_and_naive_bayes_equal_their_definitions(spark, seed):
    log = random_log(seed)
    smoothing = {"u1": 0.0, "u2": 1.0, "u3": 0.1, "nobody": 0.3}
    preferences = frame(spark, pd.DataFrame(smoothing.items(), columns=["user_id", "smoothing"]))
    settings = {**SETTINGS[seed], "model": {"name": "naive_bayes"}, "recommend": {"explain": True}}
    with Community(*log.frames(spark), preferences=preferences, settings=settings) as community:
        site, chosen = Site(log, community.settings.train.own_items), community.settings.naive_bayes
        assert by_key(community.table("popularity")) == site.popularity()
        assert by_key(community.table("coverage")) == close_to(site.coverage())
        assert by_key(community.table("role_similarity")) == close_to(site.role_similarity())
        assert by_key(community.table("cooccurrence"), keys=2) == close_to(site.cooccurrence(chosen))
        lists = community.table("recommendations").toPandas().sort_values("rank")

    terms = site.naive_bayes(chosen, smoothing)
    for user in site.users:
        rows = lists[lists.user_id == user]
        assert sorted(rows.item_id) == sorted(site.eligible(user))
        expected = {
            item: sum(each.values()) for item, each in terms.get(user, {}).items() if item in site.eligible(user)
        }
        scored, filled = rows[: len(expected)], rows[len(expected) :]
        assert dict(zip(scored.item_id, scored.score, strict=True)) == pytest.approx(expected, rel=1e-5, abs=1e-5)
        assert scored.score.is_monotonic_decreasing
        assert set(scored.source) <= {"naive_bayes"}
        assert set(filled.source) <= {"fallback"}
        for item, reason in zip(scored.item_id, scored.because_item_id, strict=True):
            citable = {j: term for j, term in terms[user][item].items() if j in site.creator}
            assert citable.get(reason, 0) == pytest.approx(max(citable.values(), default=0), rel=1e-5)


def test_a_short_naive_bayes_list_is_the_head_of_the_whole_one(spark):
    log = random_log(5, items=80)
    lists = {}
    for top_n in (4, 80):
        settings = {"model": {"name": "naive_bayes"}, "naive_bayes": {"neighbours": 2}, "recommend": {"top_n": top_n}}
        with Community(*log.frames(spark), settings=settings) as community:
            lists[top_n] = sorted(community.table("recommendations").where("rank <= 4").collect())
    assert lists[4] == lists[80]


def test_role_similarity_of_a_worked_example(spark):
    events = pd.DataFrame([("a", "x"), ("b", "x"), ("b", "y"), ("c", "y")], columns=["user_id", "item_id"])
    items = pd.DataFrame([("x", "d"), ("y", "a")], columns=["item_id", "creator_id"])
    expected = spark.createDataFrame(
        [("a", 2, 2, 1, 0.5, 0.5), ("b", 3, 0, 0, 0.0, 0.0), ("c", 2, 0, 0, 0.0, 0.0), ("d", 0, 2, 0, 0.0, 0.0)],
        "user_id string, co_consumers long, audience long, overlap long, h1 double, h2 double",
    )
    with Community(*Log(events, items).frames(spark)) as community:
        assert_df_equality(community.table("role_similarity"), expected, ignore_row_order=True, ignore_nullable=True)


def test_role_similarity_is_exact_where_rare_items_set_bits_and_popular_ones_merge_bitmaps(spark):
    log = random_log(7, users=600, items=300, events=1500)
    with Community(*log.frames(spark)) as community:
        assert by_key(community.table("role_similarity")) == close_to(Site(log).role_similarity())


def test_an_empty_panel_leaves_naive_bayes_with_popularity(spark):
    events = pd.DataFrame({"user_id": [1, 1, 2, 2], "item_id": [1, 2, 2, 3]})
    settings = {"model": {"name": "naive_bayes"}, "naive_bayes": {"max_history": 1}}
    with Community(frame(spark, events), settings=settings) as community:
        assert community.table("cooccurrence").count() == 0
        assert by_key(community.table("recommendations").select("user_id", "item_id")) == {1: (3,), 2: (1,)}
