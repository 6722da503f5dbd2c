"""The table `outcomes` against its definitions, the control group, and the owner's page."""

import re
from datetime import UTC, datetime
from hashlib import md5

import numpy as np
import pandas as pd
import pytest
from commands import command, current, latest
from logs import Planted, forum
from traces import traces

from sparkugc.evaluation.outcomes import Sums
from sparkugc.output.periods import Period, followed_by, spans

DAY, PAIR, KEY = pd.Timestamp("2023-12-30", tz="UTC"), ["user_id", "item_id"], ["list", "slice", "metric"]
NEXT = DAY + pd.Timedelta(days=1)


def in_control(users, share):
    return np.array([int(md5(f"control {user}".encode()).hexdigest()[:8], 16) < share * 2**32 for user in users])


def by_definition(log, served, shown, share):
    """`served` has the lists and the fallback by the time from which they were served."""
    pairs = log.events.sort_values("timestamp").drop_duplicates(PAIR)
    pairs = pairs[pairs.user_id != pairs.item_id.map(log.items.set_index("item_id").creator_id)]
    events, creators = pairs[pairs.timestamp.between(DAY, NEXT, "left")].copy(), {}
    for row in events.itertuples():
        lists, fallback = (each[each["rank"] <= 10] for each in served[max(at for at in served if at <= row.timestamp)])
        own = lists[lists.user_id == row.user_id]
        for name, rows in {"own": own if len(own) else fallback, "fallback": fallback}.items():
            events.loc[row.Index, name] = dict(zip(rows.item_id, rows["rank"], strict=True)).get(row.item_id, np.inf)
        creators.setdefault("control" if in_control([row.user_id], share)[0] else "recommendations", set()).update(
            own.creator_id
        )
        creators.setdefault("fallback", set()).update(fallback.creator_id)
    authors = set(log.items.creator_id[log.items.created_at < NEXT])
    users = pd.Index(sorted({*pairs.user_id[pairs.timestamp < NEXT], *authors}))
    before = pairs[pairs.timestamp < DAY].user_id.value_counts().reindex(users, fill_value=0)
    spans = pd.cut(before, [0, 1, 5, 20, 100, np.inf], right=False, labels=["0", "1-4", "5-19", "20-99", "100+"])
    seen = shown[shown.timestamp.between(DAY, NEXT, "left")].groupby(PAIR).timestamp.min().reset_index()
    seen = seen.merge(events, "left", PAIR).assign(clicked=lambda rows: rows.timestamp_y >= rows.timestamp_x)
    found = {}
    for name, rank in {"recommendations": "own", "fallback": "fallback", "control": "own"}.items():
        members = users[in_control(users, share) == (name == "control")]
        values = {"hit@10": events[rank] <= 10, "ndcg@10": 1 / np.log2(events[rank] + 1)}
        values = {metric: each.groupby(events.user_id).mean() for metric, each in values.items()}
        if name != "fallback":
            values["events_per_user"] = events.user_id.value_counts().reindex(users, fill_value=0)
        for group in ["all", *(f"activity:{span}" for span in spans.cat.categories)]:
            inside = [user for user in members if group in ("all", f"activity:{spans[user]}")]
            for metric, of_users in values.items():
                if len(own := of_users[of_users.index.isin(inside)]):
                    found[name, group, metric] = own.mean(), own.sem(), len(own)
            if name != "fallback" and len(own := seen[seen.user_id.isin(inside)]):
                sums = own.groupby("user_id").clicked.agg(["sum", "size"])
                error = (sums["sum"] - own.clicked.mean() * sums["size"]).sem() / sums["size"].mean()
                found[name, group, "click_rate"] = own.clicked.mean(), error, len(sums)
        found[name, "all", "creator_coverage@10"] = (
            len(creators[name]) / len(authors),
            np.nan,
            found[name, "all", "hit@10"][2],
        )
    return pd.DataFrame(
        [(*key, *figures) for key, figures in sorted(found.items())], columns=[*KEY, "value", "error", "users"]
    )


@pytest.mark.parametrize("hours", [[12], pytest.param([3, 8, 12, 17, 20], marks=pytest.mark.slow)])
def test_each_event_is_graded_against_the_list_of_its_moment(spark, tmp_path, request, hours):
    if is_long := len(hours) > 1:
        request.getfixturevalue("as_a_large_log")
    log, out, served = forum(users=120, days=6, events_a_day=150), tmp_path / "out", {}
    # Some come exactly at a refresh.
    log.events["timestamp"] = log.events.timestamp.dt.ceil("h")
    log.items["title"] = "<script>alert(1)</script> & " + log.items.item_id.astype(str)
    shown = pd.concat([log.events.sample(frac=0.5, random_state=seed) for seed in range(2)], ignore_index=True)
    shown["timestamp"] += pd.to_timedelta(shown.index % 3 - 1, "h")
    shown["item_id"] -= shown.index % 2 * (shown.item_id > 0)
    shown.to_parquet(tmp_path / "shown.parquet")
    sections = f"[experiment]\ncontrol = 0.3\n[input.impressions]\npath = '{tmp_path}/shown.parquet'"
    conf = log.write(tmp_path, f"[model]\nname = 'popularity'\n[recommend]\ntop_n = 12\n{sections}")
    titled = {"input__items__text": "title"}
    for hour in (0, *hours):
        at = DAY + pd.Timedelta(hours=hour)
        assert (
            command("refresh", conf, "--at", at.isoformat()) if hour else command("run", conf, date=f"{DAY:%F}")
        ) == 0
        served[at] = lists, fallback = latest(out, "recommendations"), latest(out, "fallback")
    assert list(lists.source == "control") == list(in_control(lists.user_id, 0.3))
    for _, rows in lists[lists.source == "control"].groupby("user_id"):
        hot = [item for item in fallback.item_id if item in set(rows.item_id)]
        assert list(rows.item_id[: len(hot)]) == hot
        assert rows.score.is_monotonic_decreasing
    assert len(list(out.glob("_grades/*"))) == max(len(hours) - 2, 0)

    expected = by_definition(log, served, shown, 0.3)
    for _ in range(1 + is_long):
        assert command("run", conf, date=f"{NEXT:%F}", **titled) == 0
        found = latest(out, "outcomes")
        assert set(found.served_date) == {DAY.date()}
        measured = found[found.metric != "events_per_user_effect"].reset_index(drop=True)
        pd.testing.assert_frame_equal(measured[expected.columns], expected, check_dtype=False)
    assert not list(out.glob("_grades/*"))
    if is_long:
        assert command("train", conf, date=f"{NEXT:%F}") == 0
        pd.testing.assert_frame_equal(latest(out, "outcomes"), found)

    assert command("report", conf, **titled) == 0
    page = (out / "reports/site.html").read_text()
    hits = expected.set_index(KEY).loc["recommendations", "all", "hit@10"]
    assert f"<b>{hits.value:.1%}</b> were in their own top 10" in page
    assert f"{hits.users:.0f} active users" in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; &amp; " in page
    assert not re.search(r"<script|<link|(src|href)=\"(?!data:)", page)


@pytest.mark.slow
def test_a_live_list_counts_from_its_publication_and_an_erasure_reaches_the_grades(spark, tmp_path):
    log, out, now = forum(users=60, days=5), tmp_path / "out", pd.Timestamp.now("UTC")
    log.events["user_id"], log.items["creator_id"] = (
        "user-" + each.astype(str) + "." for each in (log.events.user_id, log.items.creator_id)
    )
    # At noon by the site's clock, whatever the time.
    zone = f"Etc/GMT{now.hour - 12:+}"
    today = now.tz_convert(zone).floor("D")
    shift = now - pd.Timestamp("2024-01-01", tz="UTC")
    log.events["timestamp"] += shift
    log.items["created_at"] += shift
    log.events = log.events[log.events.timestamp < now]
    conf, yesterday = (
        log.write(tmp_path, f"timezone = '{zone}'\n[model]\nname = 'trending'"),
        today - pd.Timedelta(days=1),
    )
    assert command("run", conf, date=f"{yesterday:%F}") == 0
    for hour in (6, 12, 18):
        assert command("refresh", conf, "--at", f"{yesterday:%F}T{hour:02}:00") == 0
    (grades,) = out.glob("_grades/*/grades")
    user = pd.read_parquet(grades).user_id.dropna().iloc[0]
    erasure = {"input__erased_users__query": f"SELECT '{user}' AS user_id"}
    assert command("report", conf) == command("erase", conf, **erasure) == 0
    assert traces(out, [user]) == []

    stale = latest(out, "fallback").query("rank <= 10")
    assert command("run", conf, date=f"{today:%F}", **erasure) == 0
    assert now.timestamp() < current(out)["served"][-1]["since"] / 10**6 < datetime.now(UTC).timestamp()
    assert command("run", conf, "--force", date=f"{today + pd.Timedelta(days=1):%F}", **erasure) == 0
    pairs = log.events.sort_values("timestamp").drop_duplicates(PAIR).merge(log.items)
    pairs = pairs.query("timestamp >= @today and user_id != creator_id and user_id != @user and creator_id != @user")
    found = latest(out, "outcomes").set_index(KEY).value["fallback", "all", "hit@10"]
    assert found == pytest.approx(pairs.item_id.isin(stale.item_id).groupby(pairs.user_id).mean().mean())


@pytest.mark.slow
def test_the_interval_covers_a_planted_effect_and_shows_none_where_there_is_none(spark, tmp_path):
    """On the first day users ignore their lists. On the second they open half of the top 5 that suit their taste."""
    log, out, rng = (
        forum(users=3000, days=12, posts_a_day=60, events_a_day=3000),
        tmp_path / "out",
        np.random.default_rng(0),
    )
    conf = log.write(tmp_path, "[experiment]\ncontrol = 0.3\n[recommend]\ntop_n = 10\n[model]\ndimensions = 16")

    def effect():
        return latest(out, "outcomes").set_index(KEY).loc["recommendations", "all", "events_per_user_effect"]

    assert command("backfill", conf, "--from", f"{DAY:%F}", "--to", f"{NEXT:%F}") == 0
    assert abs(effect().value) < 1.96 * effect().error
    lists = latest(out, "recommendations")
    suited = lists[(lists["rank"] <= 5) & ((lists.user_id - lists.item_id) % Planted.TASTES == 0)]
    suited = suited.merge(log.events[log.events.timestamp < "2024-01-01"][PAIR].drop_duplicates(), "left_anti", PAIR)
    expected = (suited.user_id.value_counts().reindex(lists.user_id.unique(), fill_value=0) / 2).rename("clicks")
    means = expected.groupby(in_control(expected.index, 0.3)).mean()
    clicks = suited[rng.random(len(suited)) < 0.5][PAIR].assign(timestamp=NEXT + pd.Timedelta(hours=9))
    pd.concat([log.events, clicks]).to_parquet(tmp_path / "events.parquet")
    assert command("run", conf) == command("report", conf) == 0
    assert abs(effect().value - (means[False] - means[True])) < 1.96 * effect().error < effect().value / 4
    assert "That is more than chance." in (out / "reports/site.html").read_text()


def test_nineteen_intervals_in_twenty_cover_the_true_rate():
    rng, covered = np.random.default_rng(0), []
    for _ in range(2000):
        shown = rng.geometric(0.1, 400)
        clicked = rng.binomial(shown, rng.beta(1, 4, 400))
        parts = [Sums.of(clicked[part::2], shown[part::2]) for part in range(2)]
        value, error, _ = Sums(np.sum(parts, axis=0)).estimate()
        covered.append(abs(value - 0.2) < 1.96 * error)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize("seed", range(5))
def test_each_moment_belongs_to_the_last_list_that_had_begun(seed):
    rng, periods, owner, latest_start = np.random.default_rng(seed), (), {}, 0
    for number in range(12):
        since = int(rng.integers(5 * number, 5 * number + 20))
        periods, latest_start = (
            followed_by(periods, Period(str(number), "", since, 0, True), 10),
            max(latest_start, since),
        )
        owner |= dict.fromkeys(range(max(latest_start, 10), 90), str(number))
    assert {time: period.run_id for period, start, end in spans(periods, 10, 90) for time in range(start, end)} == owner
