"""`refresh`: what its lists see, what it reads, and how it lives beside the nights."""

import shutil

import numpy as np
import pandas as pd
import pytest
from commands import command, current, latest, lists_on, run_on
from logs import Log, forum, frame

from sparkugc import Community, InputError
from sparkugc.output.storage import open_storage
from sparkugc.pipeline import night

DAY, NOON = "2023-12-31", pd.Timestamp("2023-12-31 12:00", tz="UTC")
QUICK = "[recommend]\ntop_n = 10\n[train]\nepochs = 2\n[model]\ndimensions = 8\n"
PAIR = ["user_id", "item_id"]


def refresh(conf, at=NOON, *rest, **settings):
    return command("refresh", conf, "--at", at if isinstance(at, str) else at.isoformat(), *rest, **settings)


def served(out, table="recommendations"):
    lists = latest(out, table).drop(columns="run_id")
    return lists.sort_values([lists.columns[0], *lists.columns.intersection(["rank"])], ignore_index=True)


def by_day(log, folder, settings=QUICK):
    """With the events in a folder for each day."""
    conf = log.write(folder, settings)
    (folder / "events.parquet").unlink()
    for day, events in log.events.groupby(log.events.timestamp.dt.date):
        (folder / f"events.parquet/day={day}").mkdir(parents=True)
        events.to_parquet(folder / f"events.parquet/day={day}/0.parquet", index=False)
    return conf


def rule(folder, name, **columns):
    pd.DataFrame(columns).to_parquet(folder / f"{name}.parquet")
    return {f"input__{name}__path": folder / f"{name}.parquet"}


def assert_guarantees(lists, log, at, top_n=10):
    events, items = log.events[log.events.timestamp < at], log.items[log.items.created_at < at]
    assert set(lists.user_id) == {*events.user_id, *items.creator_id}
    assert lists["rank"].tolist() == list(range(1, top_n + 1)) * lists.user_id.nunique()
    assert not lists.duplicated(PAIR).any()
    assert lists.merge(events[PAIR]).empty
    assert (lists.user_id != lists.creator_id).all()
    assert set(lists.item_id) <= set(items.item_id)


@pytest.fixture(scope="module")
def night_before(spark, tmp_path_factory):
    """The night has read a log that goes on past its cut. A newcomer arrives in the morning."""
    folder, log = tmp_path_factory.mktemp("refresh") / "site", forum(days=12, users=120, events_a_day=160)
    folder.mkdir()
    post = log.items[log.items.created_at < NOON - pd.Timedelta(hours=3)].nlargest(1, "created_at").item_id.item()
    log.events.loc[len(log.events)] = 999, post, NOON - pd.Timedelta(hours=1)
    assert command("run", by_day(log, folder), date=DAY) == 0
    shutil.copytree(folder, folder.with_name("pristine"))
    return folder, log


@pytest.fixture
def site(night_before):
    folder, log = night_before
    shutil.rmtree(folder)
    shutil.copytree(folder.with_name("pristine"), folder)
    return folder / "conf.toml", folder / "out", log


def test_the_lists_see_all_before_the_time_and_nothing_later_and_no_old_file_is_read(site):
    conf, out, log = site
    nightly = current(out)
    for file in conf.parent.glob("events.parquet/day=2023-12-[23][!1]/*"):
        stat = file.stat()
        file.write_bytes(b"x" * stat.st_size)
        shutil.copystat(conf.parent.with_name("pristine") / file.relative_to(conf.parent), file)
    assert refresh(conf) == 0
    lists, fallback, record = served(out), served(out, "fallback"), run_on(out, DAY)
    assert_guarantees(lists, log, NOON)
    is_new = log.items.set_index("item_id").created_at >= pd.Timestamp(DAY, tz="UTC")
    assert is_new[lists.item_id].mean() > 0.2
    assert is_new[fallback.item_id].any()
    # The newcomer's one post tells their taste.
    assert (lists[lists.user_id == 999].item_id % 6 == log.events.item_id.iloc[-1] % 6).mean() > 0.4
    assert (record.command, record.events_before, record.starting_model) == ("refresh", NOON, nightly["run_id"])
    assert (record.events, record.users) == ((log.events.timestamp < NOON).sum(), lists.user_id.nunique())
    assert current(out)["model"] == nightly["model"]
    assert current(out)["tables"]["item_vectors"] == nightly["tables"]["item_vectors"]
    pd.testing.assert_frame_equal(lists_on(out, DAY), lists)

    # Without anything from noon on, and read whole, since the model knows nothing of this source.
    (other := conf.parent / "other").mkdir()
    Log(log.events[log.events.timestamp < NOON], log.items[log.items.created_at < NOON]).write(other)
    paths = {"input__interactions__path": other / "events.parquet", "input__items__path": other / "items.parquet"}
    assert refresh(conf, **paths) == 0
    assert run_on(out, DAY).input_rows > 4 * record.input_rows
    pd.testing.assert_frame_equal(served(out), lists, atol=1e-3)
    pd.testing.assert_frame_equal(served(out, "fallback"), fallback)


def test_the_rules_apply_as_they_are_now_and_a_late_row_counts(site):
    conf, out, log = site
    folder, before = conf.parent, served(out)
    blocked, unlisted = served(out, "fallback").item_id[:2]
    banned, (reader, late) = (
        before.creator_id.mode()[0],
        before.query("item_id not in (@blocked, @unlisted)")[PAIR].iloc[0],
    )
    log.items[log.items.item_id != unlisted].to_parquet(folder / "items.parquet")
    row = {"user_id": [reader], "item_id": [late], "timestamp": [NOON - pd.Timedelta(hours=13)]}
    pd.DataFrame(row).to_parquet(folder / "events.parquet/day=2023-12-30/late.parquet")
    rules = rule(folder, "blocked_items", item_id=[blocked]) | rule(folder, "excluded_users", user_id=[banned])
    assert refresh(conf, DAY, recommend__similar_items=3, recommend__creators=3, **rules) == 0
    lists = served(out)
    for table in (lists, served(out, "fallback"), served(out, "similar_items")):
        assert not table.filter(like="item_id").isin([blocked, unlisted]).any(axis=None)
    for table in (lists, served(out, "recommended_creators"), served(out, "user_vectors")):
        assert not table.filter(regex="user_id|creator_id").isin([banned]).any(axis=None)
    assert lists.query("user_id == @reader and item_id == @late").empty
    assert (lists.groupby("user_id").size() == 10).all()

    # A broken export of the bans is refused.
    assert refresh(conf, **rules | rule(folder, "blocked_items", item_id=np.empty(0, int))) == 3
    pd.testing.assert_frame_equal(served(out), lists)


@pytest.mark.slow
def test_a_refresh_does_not_forget_the_mornings_events(site, capsys):
    conf, _, _ = site
    assert refresh(conf) == 0
    shutil.rmtree(conf.parent / f"events.parquet/day={DAY}")
    assert refresh(conf) == 3
    assert "has 0 events since the night" in capsys.readouterr().err
    shutil.rmtree(conf.parent / "events.parquet")
    assert refresh(conf) == 2


@pytest.mark.slow
def test_an_excluded_authors_post_that_changes_hands_goes_to_none_of_its_readers(spark, tmp_path):
    log = forum(days=3, users=12, posts_a_day=6, events_a_day=30)
    post, author = log.events[log.events.timestamp < DAY].merge(log.items)[["item_id", "creator_id"]].iloc[0]
    conf, bans = log.write(tmp_path, "[model]\nname = 'popularity'"), rule(tmp_path, "excluded_users", user_id=[author])
    assert command("run", conf, date=DAY, **bans) == 0
    log.items.assign(creator_id=log.items.creator_id.mask(log.items.item_id == post, 99)).to_parquet(
        tmp_path / "items.parquet"
    )
    assert refresh(conf, **bans) == 0
    assert served(tmp_path / "out").merge(log.events[log.events.timestamp < NOON]).empty


@pytest.mark.slow
def test_an_idle_user_keeps_their_list_less_what_is_forbidden(site):
    conf, out, log = site
    before, blocked = served(out), served(out, "fallback").item_id[0]
    rules = rule(conf.parent, "blocked_items", item_id=[blocked])
    assert refresh(conf, **rules) == 0
    ranked = served(out)
    shutil.rmtree(out)
    shutil.copytree(conf.parent.with_name("pristine") / "out", out)
    assert refresh(conf, refresh__active_days=0.5, **rules) == 0
    lists, since = latest(out, "recommendations").drop(columns="run_id"), NOON - pd.Timedelta(hours=12)
    assert lists.user_id.is_monotonic_increasing
    assert_guarantees(lists, log, NOON)
    active = {
        *log.events[log.events.timestamp.between(since, NOON)].user_id,
        *log.items[log.items.created_at.between(since, NOON)].creator_id,
    }
    pd.testing.assert_frame_equal(*(each[each.user_id.isin(active)].reset_index(drop=True) for each in (lists, ranked)))
    idle = before[~before.user_id.isin(active)]
    assert 0 < (idle.item_id == blocked).sum() < idle.user_id.nunique()
    for user, old in idle.groupby("user_id"):
        kept, new = old[old.item_id != blocked], lists[lists.user_id == user]
        assert (
            new[["item_id", "score", "source"]].values[: len(kept)].tolist()
            == kept[["item_id", "score", "source"]].values.tolist()
        )
        assert (new.source[len(kept) :] == "fallback").all()
        assert blocked not in new.item_id.values


@pytest.mark.slow
def test_refreshes_beside_the_nights(site, capsys):
    conf, out, _ = site
    first_night, ids = current(out)["run_id"], []
    for at in ("2023-12-31T09:00", "2023-12-31T15:00", "2024-01-01T01:00", "2024-01-01T02:00", "2024-01-01T03:00"):
        assert refresh(conf, at) == 0
        ids.append(current(out)["run_id"])
    assert {path.name for path in (out / "_runs").iterdir()} == {first_night, ids[1], *ids[3:]}

    assert refresh(conf, "2024-01-01T02:30") == 0
    assert "from a later refresh" in capsys.readouterr().err
    assert current(out)["run_id"] == ids[-1]

    assert command("rollback", conf, "--to", ids[-2]) == 0
    assert refresh(conf, "2024-01-01T03:00") == 0
    assert command("backfill", conf, "--from", DAY, "--to", "2024-01-01", "--dry-run") == 0
    assert capsys.readouterr().out.splitlines() == [f"{DAY} skip: finished", "2024-01-01 run"]

    # The late night ends with a refresh, from the same model that it would have had without any.
    assert command("run", conf) == 0
    record, model = run_on(out, "2024-01-01"), current(out)["model"]
    assert (record.command, record.starting_model) == ("refresh", model["run_id"])
    assert record.events_before == pd.Timestamp("2024-01-01 03:00", tz="UTC")
    vectors, described = served(out, "item_vectors"), current(out)
    (out / "current.json").unlink()
    assert command("rollback", conf, "--to", model["run_id"]) == 0
    assert current(out)["dates"][DAY] == described["dates"][DAY]
    assert list(current(out)["refreshed"]) == [DAY]
    nightly = served(out)
    assert refresh(conf, "2024-01-01") == 0
    assert run_on(out, "2024-01-01").input_rows < 600
    pd.testing.assert_frame_equal(served(out), nightly, atol=1e-3)

    shutil.rmtree(out)
    shutil.copytree(conf.parent.with_name("pristine") / "out", out)
    assert command("run", conf) == 0
    pd.testing.assert_frame_equal(served(out, "item_vectors"), vectors)


@pytest.mark.slow
def test_a_night_takes_out_what_was_banned_while_it_ran(site, monkeypatch):
    conf, out, _ = site
    blocked, finish = served(out, "fallback").item_id[0], night.Run.finish_writing
    rules = rule(conf.parent, "blocked_items", item_id=[-1])

    def finish_and_block(this):
        finish(this)
        rule(conf.parent, "blocked_items", item_id=[-1, blocked])

    monkeypatch.setattr(night.Run, "finish_writing", finish_and_block)
    assert command("recommend", conf, date=DAY, **rules) == 0
    own = pd.read_parquet(
        out / "_runs" / current(out)["refreshed"][DAY]["recommendations"]["run_id"] / "recommendations"
    )
    assert blocked not in {*own.item_id, *served(out).item_id, *served(out, "fallback").item_id}
    assert len(own) < len(served(out)) == 10 * own.user_id.nunique()


def test_what_stops_a_refresh(site, spark, tmp_path, capsys):
    conf, out, _ = site
    with open_storage(spark, str(out)).lock():
        assert refresh(conf) == 1
    assert "Another run is writing" in capsys.readouterr().err
    for at, settings, told in (
        ("noon", {}, "not ISO 8601"),
        ("2999-01-01T12:00", {}, "past tomorrow"),
        ("2023-12-30T23:59", {}, "no model up to 2023-12-30"),
        (NOON, {"output__path": tmp_path / "new"}, "Start with `run`"),
    ):
        assert refresh(conf, at, **settings) == 2
        assert told in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_the_day_on_which_the_clocks_go_back(spark, tmp_path):
    """Also the other models, epoch numbers in one file, a log without items, and a ban that ends."""
    log, hour = forum(days=4, users=30, events_a_day=400), pd.Timedelta(hours=1)
    first = pd.Timestamp("2023-11-05 01:30-04:00")
    events = log.events.assign(timestamp=log.events.timestamp - (NOON - first))
    events.assign(timestamp=events.timestamp.astype("int64") // 1000).to_parquet(tmp_path / "events.parquet")
    (conf := tmp_path / "conf.toml").write_text(
        f"timezone = 'America/New_York'\n[model]\nname = 'trending'\n[recommend]\ntop_n = 5\n"
        f"[input.interactions]\npath = '{tmp_path}/events.parquet'\n[output]\npath = '{tmp_path}/out'\n"
    )
    out, bans = tmp_path / "out", rule(tmp_path, "excluded_users", user_id=[3])
    assert command("run", conf, date="2023-11-05", **bans) == 0
    for at, moment in (("2023-11-05T01:30", first), ("2023-11-05T01:30-05:00", first + hour)):
        assert refresh(conf, at, **bans) == 0
        assert run_on(out, "2023-11-05").events == (events.timestamp < moment).sum()
    assert refresh(conf, "2023-11-05T01:45", **bans) == 0
    assert run_on(out, "2023-11-05").events_before == first + hour
    assert refresh(conf, "2023-11-05T23:30") == 0
    assert current(out)["run_date"] == "2023-11-05"
    assert 3 in served(out).user_id.values
    assert served(out).merge(events[events.timestamp < first + 23 * hour][PAIR]).empty


@pytest.mark.slow
def test_a_site_larger_than_the_pool_needs_only_the_pools_pairs(spark, tmp_path, monkeypatch, as_a_large_log):
    monkeypatch.setattr("sparkugc.models.blend.pool.POOL_ITEMS_WITH_TIMES", 70)
    log = forum(days=12, users=60, events_a_day=100)
    log.items["topic"] = log.items.item_id % 6
    log.items["photo"] = list(np.random.default_rng(0).normal(size=(len(log.items), 4)))
    # A post from the first day comes back to life.
    old = log.items.nsmallest(1, "created_at").item_id.item()
    for user in range(30, 60):
        log.events.loc[len(log.events)] = user, old, NOON - pd.Timedelta(minutes=user)
    conf, out = by_day(log, tmp_path), tmp_path / "out"
    settings = {"input__items__category": "topic", "input__items__embedding": "photo", "recommend__explain": "true"}
    settings |= {"recommend__similar_items": 3, "recommend__creators": 3}
    assert command("run", conf, date=DAY, **settings) == 0
    nightly, similar, night_record = served(out), served(out, "similar_items"), run_on(out, DAY)
    kept = pd.read_parquet(out / current(out)["model"]["path"] / "kept_events")
    assert kept.item_id.nunique() == 70

    assert refresh(conf, DAY, **settings | {"recommend__similar_items": 3}) == 0
    # Partitions are cut elsewhere, and their sums travel in half precision.
    both = served(out).merge(nightly, on=PAIR)
    assert len(both) > 0.99 * len(nightly)
    assert both.score_x.values == pytest.approx(both.score_y.values, abs=0.01)
    assert run_on(out, DAY)[["users", "items", "pairs", "events"]].equals(
        night_record[["users", "items", "pairs", "events"]]
    )

    blocked = similar[~similar.similar_item_id.isin(kept.item_id)].similar_item_id.iloc[0]
    assert refresh(conf, **settings | rule(tmp_path, "blocked_items", item_id=[blocked])) == 0
    assert_guarantees(served(out), log, NOON)
    assert set(served(out, "similar_items").item_id) == set(log.items[log.items.created_at < NOON].item_id) - {blocked}
    assert blocked not in served(out, "similar_items").similar_item_id.values
    known = log.events[log.events.timestamp < NOON].merge(log.items)[["user_id", "creator_id"]]
    assert served(out, "recommended_creators").merge(known).empty

    # With most of the pool blocked, only the whole log can fill the lists.
    rules = rule(tmp_path, "blocked_items", item_id=kept.item_id.dropna().astype(int).unique())
    assert refresh(conf, recommend__top_n=20, **rules, **dict(list(settings.items())[:2])) == 0
    assert_guarantees(served(out), log, NOON, top_n=20)


@pytest.mark.slow
def test_the_python_api_refreshes_like_the_command(spark, site):
    conf, out, log = site
    assert refresh(conf) == 0
    settings = {"recommend": {"top_n": 10}, "train": {"epochs": 2}, "model": {"dimensions": 8}}
    midnight = log.events[log.events.timestamp < pd.Timestamp(DAY, tz="UTC")]
    with Community(frame(spark, midnight), frame(spark, log.items), settings=settings, date=DAY) as community:
        with community.refresh("2023-12-31T12:00", frame(spark, log.events)) as later:
            lists = later.table("recommendations").toPandas()
        with pytest.raises(InputError, match="before the model's"):
            community.refresh("2023-12-30T12:00")
    assert lists[PAIR].values.tolist() == served(out)[PAIR].values.tolist()


@pytest.mark.slow
def test_all_day_is_what_the_refreshes_would_have_served(spark, site):
    conf, out, log = site
    firsts = log.events.sort_values("timestamp").drop_duplicates(PAIR).merge(log.items)
    firsts = firsts[(firsts.timestamp.dt.date.astype(str) == DAY) & (firsts.user_id != firsts.creator_id)]

    def gains(events):
        lists, fallback = served(out).groupby("user_id").item_id.apply(list), list(served(out, "fallback").item_id)
        shown = [lists.get(user, fallback) for user in events.user_id]
        return [
            1 / np.log2(own.index(item) + 2) if item in own else 0
            for item, own in zip(events.item_id, shown, strict=True)
        ]

    nightly = np.array(gains(firsts))
    assert refresh(conf) == 0
    expected = {
        "blend, nightly": nightly,
        "blend, every 12 h": np.where(firsts.timestamp < NOON, nightly, gains(firsts)),
    }
    settings = {"protocol": "all_day", "repeats": 1, "refresh_hours": "[24, 12]", "cutoffs": "[10]"}
    assert command("evaluate", conf, **{f"evaluate__{key}": value for key, value in settings.items()}) == 0
    found = latest(out, "evaluation").set_index(["model", "metric"])
    assert len(found) == 8
    for model, values in expected.items():
        for metric, of_events in {"ndcg@10": values, "hit_rate@10": values > 0}.items():
            assert found.value[model, metric] == pytest.approx(
                pd.Series(of_events).groupby(firsts.user_id.values).mean().mean()
            )
    assert (found.test_pairs == len(firsts)).all()
    assert found.value["blend, every 12 h", "ndcg@10"] > found.value["blend, nightly", "ndcg@10"]


@pytest.mark.slow
def test_a_rollback_to_a_refresh_brings_back_the_model_that_it_ranked_with(site):
    conf, out, _ = site
    assert refresh(conf) == 0
    first, lists = current(out)["run_id"], served(out)
    assert command("run", conf, date=DAY, seed=1) == command("rollback", conf, "--to", first) == refresh(conf) == 0
    pd.testing.assert_frame_equal(served(out), lists, atol=1e-3)


@pytest.mark.slow
def test_a_ban_of_bob_beside_a_user_with_a_capital_stops_no_refresh(spark, tmp_path):
    log = forum(users=30, days=4, posts_a_day=6, events_a_day=60)
    first = log.events.user_id[log.events.timestamp.idxmin()]
    names = {number: f"user{number}" for number in range(30)} | {first: "bob", (first + 1) % 30: "Bob"}
    log.events["user_id"], log.items["creator_id"] = log.events.user_id.map(names), log.items.creator_id.map(names)
    log.events = log.events[(log.events.user_id != "bob") | (log.events.timestamp == log.events.timestamp.min())]
    log.items["creator_id"] = log.items.creator_id.replace("bob", "someone")
    conf, ban = by_day(log, tmp_path, "[model]\nname = 'trending'"), rule(tmp_path, "excluded_users", user_id=["bob"])
    assert command("run", conf, date=DAY, **ban) == refresh(conf, **ban) == 0
    assert {"bob", "Bob"} & set(served(tmp_path / "out").user_id) == {"Bob"}


@pytest.mark.slow
def test_a_window_and_undated_items_give_the_nights_lists_at_midnight(spark, tmp_path, capsys):
    log = forum(days=8, users=60, events_a_day=120)
    log.items = log.items.drop(columns="created_at")
    conf, out = by_day(log, tmp_path, "[model]\nname = 'trending'\n[train]\nwindow_days = 3"), tmp_path / "out"
    assert command("run", conf, date=DAY) == refresh(conf, DAY) == 0
    assert "read whole" not in capsys.readouterr().err
    pd.testing.assert_frame_equal(served(out), lists_on_night(out), atol=1e-3)
    assert refresh(conf) == 0
    assert served(out).merge(log.events[log.events.timestamp < NOON][PAIR]).empty


def lists_on_night(out):
    lists = pd.read_parquet(out / current(out)["model"]["path"] / "../recommendations").drop(columns="run_id")
    return lists.sort_values(["user_id", "rank"], ignore_index=True)
