"""Every kind of list under random mixes of all rules, against the rules written out row by row."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from logs import forum, frame

from sparkugc import Community
from sparkugc.config.loading import parse_settings
from sparkugc.engine.frames import Frames
from sparkugc.pipeline.bans import current_bans
from sparkugc.pipeline.stored_lists import eligible_rows

CUT = pd.Timestamp("2024-01-01", tz="UTC")
AUDIENCES = ["staff", "paid", "de", "it's", "NA", "nobody's"]
TOP_N = 8


def days(count):
    return pd.Timedelta(days=count or 10_000)


@dataclass
class Site:
    tables: dict
    settings: dict

    @classmethod
    def drawn(cls, seed, model):
        rng, log = np.random.default_rng(seed), forum(seed, users=48, days=14, posts_a_day=14, events_a_day=90)
        events, items = log.events[log.events.timestamp < CUT], log.items
        events = events.assign(kind=rng.choice(["read", "hide"], len(events), p=[0.9, 0.1]))
        items["audience"] = [list(rng.choice(AUDIENCES, size)) for size in rng.choice(3, len(items), p=[0.4, 0.4, 0.2])]
        items["board"] = rng.choice(["a", "b'; --", "../c", "", None], len(items), p=[0.5, 0.3, 0.1, 0.05, 0.05])
        items["stars"], items["topic"] = rng.integers(5, size=len(items)), items.item_id % 6

        def pairs(count, **sizes):
            return pd.DataFrame({name: rng.integers(size, size=count) for name, size in sizes.items()})

        shown = pairs(500, user_id=48, item_id=len(items)).sample(2000, replace=True, random_state=seed)
        tables = {
            "interactions": events,
            "items": items,
            "memberships": pairs(90, user_id=50).assign(audience=rng.choice([*AUDIENCES[:-1], None], 90)),
            "impressions": shown.assign(timestamp=(CUT - pd.to_timedelta(rng.uniform(-1, 7, 2000), "D")).as_unit("us")),
            "blocked_items": pairs(12, item_id=len(items)),
            "blocked_creators": pairs(60, user_id=48, creator_id=48),
            "excluded_users": pairs(2, user_id=48),
            "erased_users": pairs(2, user_id=48),
        }

        def limits():
            drawn = {"max_per_creator": 1, "max_age_days": 9, "max_idle_days": 5, "active_days": 1}
            return {key: value + int(rng.integers(3)) for key, value in drawn.items() if rng.random() < 0.4}

        chosen = {"top_n": TOP_N, "explain": True, "similar_items": 3, "similar_min_users": 2, "creators": 40}
        settings = {
            "model": {"name": model, "dimensions": 8},
            "train": {"epochs": 1},
            "input": {
                "interactions": {"kind": "kind", "weights": {"read": 1, "hide": 0}},
                "items": {"audience": "audience"} | ({"category": "topic"} if seed % 2 else {}),
            },
            "recommend": chosen | {"max_impressions": 2 + seed % 2, "cooldown_days": 5} | limits(),
            "feeds": {
                "best": {"where": "stars > 1", "top_n": 4} | limits(),
                "boards": {"where": "stars < 4", "group_by": "board", "groups": 2, "top_n": 3} | limits(),
            },
        }
        return cls(tables, settings)

    def __post_init__(self):
        tables = self.tables
        self.gone = {*tables["excluded_users"].user_id, *tables["erased_users"].user_id}
        self.items = tables["items"].set_index("item_id")
        self.events = tables["interactions"][~tables["interactions"].user_id.isin(self.gone)]
        read, made = self.events[self.events.kind == "read"], self.items[~self.items.creator_id.isin(self.gone)]
        known = read[read.item_id.isin(made.index)]
        self.user_active = pd.concat(
            [known.groupby("user_id").timestamp.max(), made.groupby("creator_id").created_at.max()]
        )
        self.user_active = self.user_active.groupby(level=0).max()
        self.item_active = pd.concat([read.groupby("item_id").timestamp.max(), made.created_at]).groupby(level=0).max()
        self.users = {*self.events.user_id, *made.creator_id}
        self.held = tables["memberships"].dropna().groupby("user_id").audience.agg(set)
        self.blocked, self.consumed = (
            set(map(tuple, each.values[:, :2])) for each in (tables["blocked_creators"], self.events)
        )
        chosen, shown = self.settings["recommend"], tables["impressions"]
        shown = shown[shown.timestamp.between(CUT - days(chosen["cooldown_days"]), CUT, "left")]
        self.cooled = {
            pair
            for pair, count in Counter(zip(shown.user_id, shown.item_id, strict=True)).items()
            if count >= chosen["max_impressions"]
        }
        self.creator, self.audiences = self.items.creator_id.to_dict(), self.items.audience.map(set).to_dict()
        self.allowed = set(made.index) - set(tables["blocked_items"].item_id)

    def may_see(self, user, item):
        return (
            item in self.allowed
            and self.audiences[item] <= self.held.get(user, set())
            and (user, self.creator[item]) not in self.blocked
        )

    def shown(self, chosen):
        items = self.items.query(chosen.get("where", "stars >= 0")).assign(active=self.item_active)
        is_fresh = (items.created_at >= CUT - days(chosen.get("max_age_days"))) & (
            items.active >= CUT - days(chosen.get("max_idle_days"))
        )
        return items[is_fresh & items.index.isin(self.allowed)]

    def eligible(self, user, items):
        kept_out = self.consumed | self.cooled
        return {
            item
            for item in items
            if self.may_see(user, item) and (user, item) not in kept_out and self.creator[item] != user
        }

    def targets(self, chosen):
        return (
            self.users
            if "active_days" not in chosen
            else set(self.user_active.index[self.user_active >= CUT - days(chosen["active_days"])])
        )

    def assert_list(self, rows, eligible, chosen, scores=None):
        """It is as long as the rules allow. With `scores`, it is the best such list."""
        cap, listed = chosen.get("max_per_creator", TOP_N), list(rows.item_id)
        assert set(listed) <= eligible
        assert list(rows["rank"]) == list(range(1, len(set(listed)) + 1))
        assert max(Counter(map(self.creator.get, listed)).values(), default=0) <= cap
        best, taken = [], Counter()
        for item in sorted(eligible, key=lambda item: (-scores.get(item, 0) if scores else 0, item)):
            taken[self.creator[item]] += 1
            best += [item] * (taken[self.creator[item]] <= cap)
        assert listed == best[: chosen["top_n"]] if scores else len(listed) == len(best[: chosen["top_n"]])


def assert_lists(site, tables, scores):
    chosen, lists = site.settings["recommend"], tables["recommendations"]
    shown = site.shown(chosen).index
    assert set(lists.user_id) <= site.targets(chosen)
    for user in site.targets(chosen):
        rows = lists[lists.user_id == user]
        site.assert_list(
            rows, site.eligible(user, shown), chosen, scores if (rows.source != "fallback").any() else None
        )
        assert all(site.may_see(user, reason) for reason in rows.because_item_id.dropna())
    site.assert_list(tables["fallback"], site.eligible(None, shown), chosen)


def assert_feeds(site, tables):
    for name, own in site.settings["feeds"].items():
        chosen, lists, shared = (
            site.settings["recommend"] | own,
            *(tables[each][tables[each].feed == name] for each in ("feeds", "feed_fallback")),
        )
        shown = site.shown(chosen)
        groups = (
            {group: rows.index for group, rows in shown.groupby("board")} if "group_by" in own else {None: shown.index}
        )
        assert set(lists.user_id) <= site.targets(chosen)
        assert {*lists.feed_group.dropna(), *shared.feed_group.dropna()} <= groups.keys()
        for user in [None, *site.targets(chosen)]:
            rows = shared if user is None else lists[lists.user_id == user]
            eligible = {group: found for group, items in groups.items() if (found := site.eligible(user, items))}
            listed = dict(iter(rows.groupby("feed_group"))) if "group_by" in own else {None: rows} if len(rows) else {}
            assert len(listed) == min(len(eligible), len(groups) if user is None else own.get("groups", 1))
            for group, of_group in listed.items():
                site.assert_list(of_group, eligible[group], chosen)


def assert_related(site, tables):
    similar, creators, chosen = tables["similar_items"], tables["recommended_creators"], site.settings["recommend"]
    assert len(similar)
    for item, other in zip(similar.item_id, similar.similar_item_id, strict=True):
        assert {item, other} <= site.allowed
        assert site.audiences[other] <= site.audiences[item]
    shown, active = site.shown(chosen).index, site.user_active >= CUT - days(chosen.get("max_idle_days"))
    for user in site.targets(chosen):
        known = {user, *(site.creator[item] for reader, item in site.consumed if reader == user)}
        visible = {site.creator[item] for item in shown if site.may_see(user, item)}
        assert sorted(creators.creator_id[creators.user_id == user]) == sorted(
            each for each in visible - known if active[each]
        )


def computed(spark, site):
    frames = {name: frame(spark, table) for name, table in site.tables.items()}
    with Community(settings=site.settings, date="2024-01-01", **frames) as community:
        return {name: community.table(name).toPandas() for name in [*community.list_tables, "popularity"]}


@pytest.mark.parametrize(
    ("seed", "model"),
    [
        (0, "popularity"),
        (1, "blend"),
        *(
            pytest.param(seed, model, marks=pytest.mark.slow)
            for seed, model in enumerate(("naive_bayes", "abcprec", "trending", "blend"), 2)
        ),
    ],
)
def test_every_list_obeys_every_rule_and_is_full(spark, seed, model, request, monkeypatch):
    if seed in (3, 5):
        request.getfixturevalue("as_a_large_log")
        monkeypatch.setattr("sparkugc.models.blend.pool.POOL_ITEMS_WITH_TIMES", 30)
    site = Site.drawn(seed, model)
    tables = computed(spark, site)
    assert_lists(
        site, tables, tables["popularity"].set_index("item_id").consumers.to_dict() if model == "popularity" else None
    )
    assert_feeds(site, tables)
    assert_related(site, tables)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_earlier_lists_lose_exactly_what_is_forbidden_now(spark, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("sparkugc.pipeline.stored_lists.ROWS_PER_TASK", 300)
    site, rng, sources = Site.drawn(seed, "blend"), np.random.default_rng(seed), {}
    site.tables["items"].iloc[5:].to_parquet(tmp_path / "items")
    site.allowed -= set(range(5))
    for name in site.tables.keys() - {"items"}:
        site.tables[name].to_parquet(tmp_path / name)
    sources = {name: {"path": str(tmp_path / name)} | site.settings["input"].get(name, {}) for name in site.tables}

    def drawn(**keys):
        rows = pd.MultiIndex.from_product([*keys.values(), np.int32(range(1, 7))], names=[*keys, "rank"]).to_frame(
            index=False
        )
        item, other = rng.integers(len(site.items), size=(2, len(rows)))
        return rows.assign(listed=item, creator_id=site.items.creator_id[item].values, because_item_id=other)

    users, feeds = {"user_id": range(48)}, {"feed": ["x"], "feed_group": ["a", "b"]}
    cases = {
        "recommendations": drawn(**users),
        "fallback": drawn(),
        "feeds": drawn(**users, **feeds),
        "feed_fallback": drawn(**feeds),
        "similar_items": drawn(item_id=range(100)),
        "recommended_creators": drawn(**users),
    }
    frames = Frames(spark, 1000)
    bans = current_bans(frames, parse_settings({"input": sources}), [frame(spark, site.events)])
    for table, given in cases.items():
        keys, user = list(given.columns[:-4]), given.get("user_id", pd.Series(None, given.index, object))
        is_kept = [
            site.may_see(who, item) and who != site.creator[item] for who, item in zip(user, given.listed, strict=True)
        ]
        rows = given.rename(columns={"listed": "item_id"})
        if table == "similar_items":
            rows = given[["item_id", "rank", "listed"]].rename(columns={"listed": "similar_item_id"})
            is_kept = [
                {one, other} <= site.allowed and site.audiences[other] <= site.audiences[one]
                for one, _, other in rows.values
            ]
        elif table == "recommended_creators":
            rows, works = given[["user_id", "rank", "creator_id"]], site.items.groupby("creator_id").groups
            is_kept = [
                who != creator and any(site.may_see(who, item) for item in works[creator])
                for who, _, creator in rows.values
            ]
        expected = rows[np.array(is_kept) & ~user.isin(site.gone)].reset_index(drop=True)
        expected["rank"] = np.int32(expected.groupby(keys).cumcount() if keys else expected.index) + 1
        if table == "recommendations":
            may_name = list(map(site.may_see, expected.user_id, expected.because_item_id, strict=True))
            expected["because_item_id"] = expected.because_item_id.where(may_name)
        found = eligible_rows(frame(spark, rows.sample(frac=1, random_state=0)), table, bans).toPandas()
        pd.testing.assert_frame_equal(found, expected, check_dtype=False)
    frames.close()
