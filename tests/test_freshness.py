"""The default model from night to night: fresh items, warm starts, and models that a release has stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import command, current, latest, lists_on, run_on
from logs import Log, Planted, forum, planted

from sparkugc import Community
from sparkugc.config.loading import parse_settings
from sparkugc.models.registry import recommender_for

pytestmark = pytest.mark.usefixtures("spark")
BRIEF = "[model]\ndimensions = 16\n[recommend]\ntop_n = 10"
COLD, WARM = "2023-12-30", "2023-12-31"


def start_of(day):
    return pd.Timestamp(day, tz="UTC")


@pytest.fixture(scope="module")
def nights(spark, tmp_path_factory):
    folder, log = tmp_path_factory.mktemp("forum"), forum()
    conf = log.write(folder, BRIEF)
    assert command("run", conf, date=COLD) == command("run", conf, date=WARM) == 0
    return log, folder


@pytest.mark.parametrize("day", [COLD, WARM])
def test_the_lists_hold_fresh_items_of_the_users_taste_and_beat_each_part(nights, day):
    log, folder = nights
    top = lists_on(folder / "out", day).query("rank <= 2").merge(log.items, on="item_id")
    assert np.mean(top.user_id % Planted.TASTES == top.item_id % Planted.TASTES) > 0.9
    assert np.mean(top.created_at > start_of(day) - pd.Timedelta(days=2)) > 0.9
    found = dict(run_on(folder / "out", day).validation)
    assert found["blend_ndcg@10"] > 1.5 * max(
        found[f"{part}_ndcg@10"] for part in ("abcprec", "naive_bayes", "trending")
    )


def test_an_item_without_events_is_recommended_to_its_creators_audience(nights):
    log, folder = nights
    lists = lists_on(folder / "out", WARM)
    untouched = lists[
        ~lists.item_id.isin(log.events.item_id[log.events.timestamp < start_of(WARM)]) & (lists["rank"] <= 3)
    ]
    assert len(untouched) > 10
    assert np.mean(untouched.user_id % Planted.TASTES == untouched.item_id % Planted.TASTES) > 0.9


def test_the_fallback_is_the_decayed_count_and_the_second_night_is_warm(nights):
    log, folder = nights
    cold, warm = (run_on(folder / "out", day) for day in (COLD, WARM))
    assert (cold.starting_model, warm.starting_model) == (None, cold.run_id)
    assert dict(warm.chosen)["epochs"] <= dict(cold.chosen)["epochs"] / 3
    pairs = log.events.merge(log.items).query("user_id != creator_id").groupby(["item_id", "user_id"]).timestamp.min()
    times = pd.concat([pairs.droplevel(1), log.items.set_index("item_id").created_at])
    age = (start_of(WARM) - times[times < start_of(WARM)]) / pd.Timedelta(days=1)
    expected = (0.5 ** (age / dict(warm.chosen)["half_life_days"])).groupby("item_id").sum().nlargest(10)
    fallback = latest(folder / "out", "fallback")
    assert list(fallback.item_id) == list(expected.index)
    assert list(fallback.score) == pytest.approx(list(expected), rel=1e-5)


def test_on_a_forum_with_years_of_archive_recent_items_come_before_dead_ones(spark):
    log, archive = forum(users=60, days=30, posts_a_day=15, events_a_day=12), forum(1, 60, 20, 15, 900)
    # Threads that are over within hours, after an archive whose threads were far more popular.
    born = log.events.item_id.map(log.items.set_index("item_id").created_at)
    events = log.events.assign(timestamp=born + (log.events.timestamp - born) / 10)
    old = [
        table.assign(item_id=table.item_id + 10_000, **{time: table[time] - pd.Timedelta(days=400)})
        for table, time in ((archive.events, "timestamp"), (archive.items, "created_at"))
    ]
    whole = Log(pd.concat([events, old[0]]), pd.concat([log.items, old[1]]))
    settings = {"model": {"dimensions": 8}, "train": {"epochs": 2}, "recommend": {"top_n": 80}}
    with Community(*whole.frames(spark), date="2024-01-01", settings=settings) as community:
        assert community.features.trending.figures["half_life"] < 0.2
        assert community.table("fallback").where("item_id >= 10000").isEmpty()
        assert np.mean(community.table("recommendations").toPandas().item_id >= 10_000) < 0.05


def test_later_events_and_items_change_nothing(nights, tmp_path):
    log, folder = nights
    cut = start_of(COLD)
    conf = Log(log.events[log.events.timestamp < cut], log.items[log.items.created_at < cut]).write(tmp_path, BRIEF)
    assert command("run", conf, date=COLD) == 0
    pd.testing.assert_frame_equal(lists_on(tmp_path / "out", COLD), lists_on(folder / "out", COLD), check_exact=True)


@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.slow
def test_a_log_of_noise_validates_at_chance(spark, monkeypatch, has_times):
    log = forum(users=600, days=8, events_a_day=900, noise=True)
    # Without times, also across partitions.
    monkeypatch.setattr("sparkugc.data.log.WORK_IN_ONE_TASK", 10**6 if has_times else 0)
    settings = {"model": {"dimensions": 8}, "input": {"interactions": {} if has_times else {"time": False}}}
    with Community(*log.frames(spark), date="2024-01-01", settings=settings) as community:
        found = community.model.history.validation
        if not has_times:
            assert community.table("recommendations").count() == 600 * 100
    assert found["blend_lists"] > 80
    assert found["blend_ndcg@10"] == pytest.approx(found["chance_ndcg@10"], abs=3 * found["blend_error"])
    assert found["auc"] == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(("name", "partitions"), [("abcprec", 2), ("cprec", 1)])
def test_a_warm_start_keeps_each_id_with_its_vector_while_ids_come_and_go(tmp_path, name, partitions):
    log, out = planted(users=60, items=120).log(), tmp_path / "out"
    brief = f"[model]\nname = '{name}'\ndimensions = 8\n[train]\nmax_epochs = 8"
    assert command("train", log.write(tmp_path, brief)) == 0
    before = {table: latest(out, table) for table in ("user_vectors", "item_vectors")}

    events = pd.concat(
        [log.events.query("user_id != 30 and item_id != 50"), pd.DataFrame({"user_id": [-1, -1], "item_id": [-1, 5]})]
    )
    conf = Log(events, log.items.query("item_id != 50")).write(tmp_path, brief)
    assert command("train", conf, date="2024-01-02", train__partitions=partitions) == 0
    assert run_on(out, "2024-01-02").starting_model == run_on(out, "2024-01-01").run_id
    for table, key, column in (("user_vectors", "user_id", "consumer_vector"), ("item_vectors", "item_id", "vector")):
        both = before[table].merge(latest(out, table), on=key).dropna()
        old, new = np.stack(both[f"{column}_x"]), np.stack(both[f"{column}_y"])
        distances = np.linalg.norm(old[:, None] - new, axis=2)
        assert np.mean(distances.argmin(axis=1) == np.arange(len(both))) > 0.9
    if name == "cprec":
        assert command("train", conf, date="2024-01-03", model__dimensions=4) == 0
        assert run_on(out, "2024-01-03").starting_model is None


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0", "0.4.0"])
def test_what_a_release_stored_still_ranks_and_starts_a_warm_night(spark, tmp_path, release):
    site = shutil.copytree(Path(__file__).parent / "released" / release, tmp_path / "site")
    out, conf, day = site / "out", site / "conf.toml", "2023-12-31"
    paths = {"input__interactions__path": site / "events.parquet", "input__items__path": site / "items.parquet"}
    released = lists_on(out, day)
    assert command("recommend", conf, date=day, output__path=out, **paths) == 0
    # The order of a sum can swap two nearly equal candidates of a source, and with that their signals.
    ranked = lists_on(out, day)
    assert np.mean((ranked.item_id == released.item_id) & np.isclose(ranked.score, released.score, atol=1e-3)) > 0.95
    assert command("refresh", conf, "--at", f"{day}T18:00", output__path=out, **paths) == 0
    assert set(lists_on(out, day).item_id) - set(ranked.item_id)
    assert command("run", conf, output__path=out, **paths) == 0
    assert run_on(out, "2024-01-01").starting_model


def test_what_release_0_1_0_stored_still_opens(tmp_path, monkeypatch, capsys):
    site = shutil.copytree(Path(__file__).parent / "released/0.1.0", tmp_path / "site")
    out, conf = site / "out", site / "conf.toml"
    paths = {
        "input__interactions__path": site / "events.parquet",
        "input__items__path": site / "items.parquet",
        "output__path": out,
    }
    for day in ("2024-01-01", "2024-01-02"):
        released = lists_on(out, day)
        assert command("recommend", conf, date=day, **paths) == 0
        pd.testing.assert_frame_equal(lists_on(out, day).drop(columns="because_item_id"), released)
    assert command("run", conf, date="2024-01-03", model__name="abcprec", recommend__explain="true", **paths) == 0
    assert json.dumps(current(out)["dates"]).count("recommendations") == 3
    query = (
        "SELECT count(DISTINCT run_date), count(because_item_id) > 0, (SELECT count(*) FROM runs) FROM recommendations"
    )
    assert command("sql", conf, query, "--format", "csv", **paths) == 0
    assert capsys.readouterr().out.split()[-1] == "3,true,5"


@pytest.mark.parametrize(
    ("items", "given", "kept"),
    [(12_000, None, 500), (120_000, None, 50), (10**8, "auto", 20), (10**8, 300, 300), (10**8, 500, 500), (9, 0, 0)],
)
def test_the_blend_keeps_fewer_neighbours_of_a_large_catalogue_unless_told_how_many(items, given, kept):
    settings = parse_settings({"naive_bayes": {"neighbours": given}})
    assert recommender_for("blend").counting(settings, items).neighbours == kept
    assert recommender_for("naive_bayes").counting(settings, items).neighbours == (given if given in (0, 300) else 500)
