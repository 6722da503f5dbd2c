"""Audiences, impressions and feeds: small groups, bad input, and what a refresh, a refusal and a rollback do."""

import re
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import command, current, latest, run_on
from logs import forum, frame

from sparkugc import Community, InputError
from sparkugc.config.loading import parse_settings
from sparkugc.data.reading.inputs import read_inputs, reading_settings
from sparkugc.data.reading.rule_sources import RULE_COLUMNS, RULES, Rule
from sparkugc.data.rules import keep_rules
from sparkugc.engine.frames import Frames
from sparkugc.engine.session import sql_settings
from sparkugc.times import micros

DAY, NOON = "2023-12-31", pd.Timestamp("2023-12-31 12:00", tz="UTC")
MEMBERS, CLUB = [1, 2, 3, 4], "club'; --"
FEEDS = "[feeds.digest]\ntop_n = 3\nmax_age_days = 2\n[feeds.boards]\ngroup_by = 'board'\ngroups = 2\ntop_n = 3\n"
PAIR = ["user_id", "item_id"]


def club_site(**shape):
    """Twelve posts of a club have one reader each. Twelve more, of a quiet board that anyone may see, have user 5."""
    log = forum(**shape)
    items = log.items.assign(visible_to=None, board="main " + (log.items.item_id % 3).astype(str))
    number = np.arange(24)
    posts = pd.DataFrame(
        {"item_id": len(items) + number, "creator_id": 1, "board": np.where(number < 12, CLUB, "quiet")}
    )
    posts["visible_to"] = np.where(number < 12, CLUB, None)
    posts["created_at"] = (NOON - pd.to_timedelta(1 + number % 12 / 4, "D")).as_unit("us")
    read = pd.DataFrame({"user_id": np.where(number < 12, 2 + number % 3, 5), "item_id": posts.item_id})
    read["timestamp"] = posts.created_at + pd.Timedelta(hours=1)
    log.items, log.events = (
        pd.concat([items, posts], ignore_index=True),
        pd.concat([log.events, read[:20]], ignore_index=True),
    )
    return log, set(posts.item_id[:12])


def source(folder, name, **columns):
    pd.DataFrame(columns).to_parquet(folder / f"{name}.parquet")
    return {f"input__{name}__path": folder / f"{name}.parquet"}


def members(folder, users=MEMBERS):
    """Others pay, which no item asks for."""
    rows = {"user_id": [*users, *range(20, 30)], "audience": [CLUB] * len(users) + ["paid"] * 10}
    return source(folder, "memberships", **rows) | {"input__items__audience": "visible_to"}


def readers(out, items):
    return {
        user for table in ("recommendations", "feeds") for user in latest(out, table).query("item_id in @items").user_id
    }


@pytest.mark.slow
def test_small_groups_have_their_posts_though_the_pool_is_full_of_popular_ones(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sparkugc.models.blend.pool.POOL_ITEMS_WITH_TIMES", 80)
    log, private = club_site(days=12, users=120, events_a_day=400)
    conf, out = (
        log.write(tmp_path, f"[recommend]\ntop_n = 10\n[train]\nepochs = 2\n[model]\ndimensions = 8\n{FEEDS}"),
        tmp_path / "out",
    )
    settings = members(tmp_path)
    assert command("run", conf, date=DAY, **settings) == 0
    nightly = latest(out, "feeds")
    for at in (None, DAY, NOON.isoformat()):
        if at:
            assert command("refresh", conf, "--at", at, **settings) == 0
        lists, feeds = latest(out, "recommendations"), latest(out, "feeds").query("feed == 'boards'")
        assert set(lists.user_id[lists.item_id.isin(private)]) == readers(out, private) == {2, 3, 4}
        assert (lists.groupby("user_id").size() == 10).all()
        assert (feeds.groupby(["user_id", "feed_group"]).size() == 3).all()
        assert (feeds.groupby("user_id").feed_group.nunique() == 2).all()
        assert set(latest(out, "feed_fallback").feed_group.dropna()) == {"main 0", "main 1", "main 2", "quiet"}
        if at == DAY:
            assert len(latest(out, "feeds").merge(nightly, on=["feed", "feed_group", *PAIR])) > 0.95 * len(nightly)
    assert "read whole" not in capsys.readouterr().err


@pytest.fixture
def site(spark, tmp_path):
    log, private = club_site(days=4, users=30, posts_a_day=6, events_a_day=60)
    conf = log.write(tmp_path, f"[model]\nname = 'trending'\n[recommend]\ntop_n = 30\n{FEEDS}")
    assert command("run", conf, date=DAY, **members(tmp_path)) == 0
    assert readers(tmp_path / "out", private) == {2, 3, 4}
    return conf, tmp_path / "out", log, private


def test_a_refused_run_takes_out_what_is_forbidden_and_nothing_else(site, tmp_path, capsys):
    conf, out, log, private = site
    before, blocked = latest(out, "recommendations"), latest(out, "fallback").item_id[0]
    # The items table has lost most of its rows, the club's among them, and user 2 has left the club.
    pd.concat([log.items[:8], log.items[-13:-12]]).to_parquet(tmp_path / "items.parquet")
    settings = members(tmp_path, [1, 3, 4]) | source(tmp_path, "blocked_items", item_id=[blocked])
    assert command("run", conf, **settings | source(tmp_path, "erased_users", user_id=[7])) == 3
    assert "input.items has 9 items" in capsys.readouterr().err
    is_kept = (before.item_id != blocked) & (before.user_id != 7) & (before.creator_id != 7)
    expected = before[is_kept & ~(before.item_id.isin(private) & (before.user_id == 2))]
    after = latest(out, "recommendations")
    assert after[PAIR].values.tolist() == expected[PAIR].values.tolist()
    assert list(after["rank"]) == list(after.groupby("user_id").cumcount() + 1)
    assert readers(out, private) == {3, 4}
    assert not any(blocked in latest(out, table).item_id.values for table in ("fallback", "feeds", "feed_fallback"))
    assert (current(out)["run_date"], run_on(out, "2024-01-01").status) == (DAY, "refused")

    log.items.to_parquet(tmp_path / "items.parquet")
    emptied = source(tmp_path, "memberships", user_id=np.empty(0, int), audience=pd.array([], "str"))
    assert command("refresh", conf, "--at", NOON.isoformat(), **settings | emptied) == 3
    assert "input.memberships is empty" in capsys.readouterr().err
    assert not readers(out, private)


@pytest.mark.slow
def test_a_membership_ends_at_a_refresh_also_in_copied_lists_and_at_a_rollback(site, tmp_path):
    conf, out, _, private = site
    night, before = current(out)["run_id"], latest(out, "feeds")
    user, item = before.query("user_id == 9")[PAIR].iloc[0]
    shown = source(
        tmp_path, "impressions", user_id=[user] * 3, item_id=[item] * 3, timestamp=[NOON - pd.Timedelta(hours=1)] * 3
    )
    settings = members(tmp_path, [1, 3, 4]) | shown | {"refresh__active_days": 0.001}
    assert command("refresh", conf, "--at", NOON.isoformat(), **settings) == 0
    assert readers(out, private) == {3, 4}
    for table in ("recommendations", "feeds"):
        assert latest(out, table).query("user_id == @user and item_id == @item").empty
    assert len(latest(out, "feeds").merge(before, on=["feed", "feed_group", *PAIR, "score"])) > len(before) / 2
    assert command("rollback", conf, "--to", night, **members(tmp_path, [1, 4])) == 0
    assert readers(out, private) == {4}


@pytest.mark.parametrize(
    ("changes", "settings", "told"),
    [
        ({"memberships": None}, {}, "needs input.memberships"),
        ({}, {"input": {}}, "would hide nothing"),
        ({"memberships": {"user_id": [1], "audience": ["Club"]}}, {}, "none of the items' audiences"),
        ({"memberships": {"user_id": [999], "audience": [CLUB]}}, {}, "no known user_id"),
        ({"memberships": {"user_id": [None, 1], "audience": [CLUB, None]}}, {}, "memberships is empty"),
        ({}, {"input": {"items": {"audience": "nothing"}}}, "all would be public"),
        ({}, {"feeds": {"mail": {"where": "bord = 'a'"}}}, "feeds.mail.where.*bord"),
        ({}, {"feeds": {"mail": {"where": "true; DROP TABLE t"}}}, "feeds.mail.where"),
        ({}, {"feeds": {"mail": {"where": "board"}}}, "feeds.mail.where gives string"),
        ({}, {"feeds": {"mail": {"where": "max(item_id) > 1"}}}, "feeds.mail.where"),
        ({}, {"feeds": {"mail": {"where": "board > 1"}}}, "feeds.mail.where.*CAST_INVALID_INPUT"),
        ({}, {"feeds": {"mail": {"group_by": "bord"}}}, "feeds.mail.group_by"),
        ({}, {"feeds": {"mail": {"groups": 2}}}, "feeds.mail: groups needs group_by"),
        ({"impressions": {"user_id": [1], "item_id": [1]}}, {}, "input.impressions.time"),
    ],
)
def test_rules_that_could_leak_or_cannot_be_followed_are_refused(spark, changes, settings, told):
    log, _ = club_site(days=2, users=12, posts_a_day=6, events_a_day=30)
    tables = {"memberships": {"user_id": [1], "audience": [CLUB]}} | changes
    frames = {name: frame(spark, pd.DataFrame(columns)) for name, columns in tables.items() if columns}
    log.items["nothing"] = ""
    with pytest.raises(InputError, match=told):
        Community(
            *log.frames(spark), settings={"input": {"items": {"audience": "visible_to"}}} | settings, date=DAY, **frames
        )


def test_audiences_in_csv_are_public_only_where_that_is_beyond_doubt(spark, tmp_path):
    cases = {
        "": [], "\\N": [], "NULL": [], "[]": [], "{}": [], "NA": ["NA"], "None": ["None"], "a, b": ["a, b"],
        '["a", "b"]': ["a", "b"], "['a']": ["a"], '{a,"b c"}': ["a", "b c"], "[staff]": ["[staff]"], "[null]": [None],
    }  # fmt: skip
    pd.DataFrame({"item_id": range(len(cases)), "creator_id": 1, "for": list(cases)}).to_csv(
        tmp_path / "items.csv", index=False
    )
    (tmp_path / "members.csv").write_text("user_id,audience\n1,a\n2,a,and more\n3,\n")
    sources = {
        "items": {"path": f"{tmp_path}/items.csv", "audience": "for"},
        "memberships": {"path": f"{tmp_path}/members.csv"},
    }
    events = frame(spark, pd.DataFrame({"user_id": [1], "item_id": [1]}))
    inputs = read_inputs(spark, parse_settings({"input": sources}), {"interactions": events})
    assert [row.audiences for row in inputs.items.select("audiences").collect()] == list(cases.values())
    assert [row.user_id for row in inputs.rules["memberships"].collect()] == ["1"]


@pytest.mark.slow
def test_the_owners_page_names_no_private_post(site, tmp_path, monkeypatch):
    conf, out, _, private = site
    monkeypatch.setattr("sparkugc.pipeline.report._sampled_users", lambda *_: ["2"])
    monkeypatch.setattr("sparkugc.evaluation.site_report.SAMPLE_LENGTH", 30)
    assert command("report", conf, **members(tmp_path)) == 0
    page, own = (out / "reports/site.html").read_text(), latest(out, "recommendations").query("user_id == 2").item_id
    assert list(map(int, re.findall(r"<li>(\d+)", page))) == list(own[~own.isin(private)])
    assert page.count("a private post") == own.isin(private).sum() > 0


@pytest.mark.slow
def test_memberships_that_name_nobody_any_more_end_though_a_gate_refuses_and_force_accepts_them(site, tmp_path):
    conf, out, _, private = site
    # A rollback does not read the log, so its record cannot say how many members that knows.
    assert command("rollback", conf, "--to", current(out)["run_id"], **members(tmp_path)) == 0
    strangers = members(tmp_path) | source(tmp_path, "memberships", user_id=range(900, 914), audience=[CLUB] * 14)
    assert command("refresh", conf, "--at", f"{DAY}T10:00", **strangers) == 3
    assert not readers(out, private)
    assert command("refresh", conf, "--at", f"{DAY}T11:00", "--force", **strangers) == 0
    assert command("refresh", conf, "--at", f"{DAY}T12:00", **strangers) == 0


@pytest.mark.slow
def test_a_refresh_of_an_earlier_date_takes_a_post_out_of_the_current_lists(site, tmp_path):
    conf, out, _, _ = site
    assert command("run", conf, **members(tmp_path)) == 0
    blocked = latest(out, "fallback").item_id[0]
    settings = members(tmp_path) | source(tmp_path, "blocked_items", item_id=[blocked])
    assert command("refresh", conf, "--at", NOON.isoformat(), **settings) == 0
    assert current(out)["run_date"] == "2024-01-01"
    assert blocked not in latest(out, "recommendations").item_id.values


@pytest.mark.parametrize("kind", [pa.timestamp("ms"), pa.timestamp("us"), pa.timestamp("ns", "UTC")])
def test_old_files_of_impressions_are_not_read_whatever_their_timestamps_type(spark, tmp_path, kind):
    for day in (1, 8, 9, 20):
        time = pa.array([datetime(2024, 1, day, 12)], kind)
        pq.write_table(pa.table({"user_id": ["a"], "item_id": ["x"], "timestamp": time}), tmp_path / f"{day}.parquet")
    settings = parse_settings({"input": {"impressions": {"path": str(tmp_path)}}})
    events = spark.range(1).selectExpr("'a' AS user_id", "'x' AS item_id", "now() AS timestamp")
    read = read_inputs(spark, settings, {"interactions": events}).impressions
    with sql_settings(spark, reading_settings(settings)):
        recent, later = (read(micros(datetime(2024, month, 9, tzinfo=UTC))) for month in (1, 2))
        assert sorted(Path(file).stem for file in recent.inputFiles()) == ["20", "8", "9"]
        assert (recent.count(), later.count(), len(later.inputFiles())) == (2, 0, 1)


def test_a_new_rule_adds_its_rows_to_another(spark, monkeypatch):
    monkeypatch.setitem(RULES, "readers", Rule(["creator_id", "user_id"], adds_to="blocked_creators"))
    monkeypatch.setitem(RULE_COLUMNS, "readers", RULES["readers"].columns)
    pairs = spark.range(2).selectExpr("id AS user_id", "id + 5 AS creator_id")
    with closing(Frames(spark, 10)) as frames:
        rules = keep_rules(frames, {"blocked_creators": pairs.limit(1), "readers": pairs})
        assert {tuple(row) for row in rules.tables["blocked_creators"].collect()} == {(0, 5), (5, 0), (6, 1)}
