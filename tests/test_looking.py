"""`show`, `sql --format jsonl`, and the site's own lists in `evaluate`."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from commands import command, latest
from logs import forum

import sparkugc
from sparkugc import Community, InputError
from sparkugc.config.loading import load_settings
from sparkugc.output.lookup import Lookup

PAIR = ["user_id", "item_id"]
WITHOUT_SPARK = (
    "import sys; from sparkugc.cli import main; status = main(sys.argv[1:]); "
    "sys.exit(status or bool({'pyspark', 'pandas'} & sys.modules.keys()))"
)


@pytest.fixture(scope="module")
def site(spark, tmp_path_factory):
    log, folder = forum(users=30, days=5, posts_a_day=8, events_a_day=80), tmp_path_factory.mktemp("site")
    log.items["title"] = "\n\x1b[31mpost " + log.items.item_id.astype(str) + "\nits body"
    conf = log.write(folder, "[model]\nname = 'naive_bayes'\n[recommend]\ntop_n = 4\nexplain = true\nsimilar_items = 2")
    assert command("run", conf, input__items__text="title") == 0
    return conf, folder / "out"


def test_show_prints_a_list_with_titles_and_reasons_and_needs_no_spark(site):
    conf, out = site
    shown = subprocess.run(
        [sys.executable, "-c", WITHOUT_SPARK, "show", conf, "--user", "7"], capture_output=True, text=True, check=True
    )

    def titled(item):
        return "" if pd.isna(item) else f"{item:.0f} \\x1b[31mpost {item:.0f}"

    expected = [
        f"{row.rank} {titled(row.item_id)} naive_bayes {titled(row.because_item_id)}".split()
        for row in latest(out, "recommendations").query("user_id == 7").itertuples()
    ]
    assert [line.split() for line in shown.stdout.splitlines()[3:]] == expected


def test_show_gives_a_stranger_the_fallback_and_the_same_through_spark(site, monkeypatch, capsys):
    conf, out = site
    settings, asked = load_settings(conf), [{"user": 7}, {"user": "7; x"}, {"item": 3}]
    own, stranger, similar = found = [sparkugc.show(settings, **each) for each in asked]
    assert len(own) == 4
    assert [row["item_id"] for row in stranger] == list(latest(out, "fallback").item_id)
    assert [row["item_id"] for row in similar] == list(
        latest(out, "similar_items").query("item_id == 3").similar_item_id
    )
    assert command("show", conf, "--item", "unknown") == 0
    assert "No item is similar to 'unknown'" in capsys.readouterr().out
    monkeypatch.setattr(Lookup, "on_disk", lambda path: None)
    assert [sparkugc.show(settings, **each) for each in asked] == found
    assert command("show", conf, "--user", "7", output__path=out / "nothing") == 2


def test_json_lines_have_the_values_unchanged(site, capsys):
    values = "'=1+1\\n\"é' AS `a.b`, NULL AS no, 9007199254740993 AS big, array(0.5D) AS list, "
    values += "TIMESTAMP '2024-01-01 00:00:00.123456Z' AS at"
    assert command("sql", site[0], f"SELECT {values}", "--format", "jsonl") == 0
    assert json.loads(capsys.readouterr().out) == {
        "a.b": '=1+1\n"é', "no": None, "big": 2**53 + 1, "list": [0.5], "at": "2024-01-01T00:00:00.123456Z"
    }  # fmt: skip


def evaluated(spark, log, path, **settings):
    chosen = {
        "models": ["trending"],
        "repeats": 1,
        "cutoffs": [10],
        "exhibits": False,
        "baselines": {"ours": {"path": str(path)}},
    }
    with Community(*log.frames(spark), settings={"evaluate": chosen | settings}, date="2024-01-01") as community:
        return community.evaluate().ranking.set_index("model")["ndcg@10"]


@pytest.mark.parametrize("protocol", ["next_day", pytest.param("all_day", marks=pytest.mark.slow)])
def test_the_sites_own_lists_are_graded_as_given(spark, tmp_path, protocol):
    log, day = forum(users=60, days=5, posts_a_day=10, events_a_day=200), pd.Timestamp("2023-12-31", tz="UTC")
    rng, items = np.random.default_rng(0), log.items.item_id[log.items.created_at > "2023-12-30"]
    lists = pd.DataFrame(
        (date, user, rank, item)
        for date in ("2023-12-29", "2023-12-30", "2024-01-01")
        for user in (None, *range(30))
        for rank, item in enumerate(rng.choice(items, 12, replace=False), 1)
    ).set_axis(["run_date", "user_id", "rank", "item_id"], axis=1)
    lists.astype({"user_id": "Int64"}).to_csv(tmp_path / "ours.csv", index=False)
    pairs = log.events.sort_values("timestamp").drop_duplicates(PAIR).merge(log.items)
    truth = pairs[(pairs.timestamp.dt.floor("D") == day) & (pairs.user_id != pairs.creator_id)]
    truth = truth[truth.created_at < day] if protocol == "next_day" else truth
    served, values = lists.query("run_date == '2023-12-30' and rank <= 10"), []
    for user, wanted in truth.groupby("user_id").item_id:
        own = served[served.user_id == user] if user < 30 else served[served.user_id.isna()]
        best = (1 / np.log2(np.arange(2, 12)))[: len(wanted)].sum() if protocol == "next_day" else len(wanted)
        values.append((1 / np.log2(own["rank"][own.item_id.isin(wanted)] + 1)).sum() / best)
    assert evaluated(spark, log, tmp_path / "ours.csv", protocol=protocol, refresh_hours=24)["ours"] == pytest.approx(
        np.mean(values)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("rank,item_id\n1,1", "no column 'run_date'"),
        ("run_date,rank,item_id\n2023-12-31,0,1", "the rank '0'"),
        ("run_date,rank,item_id\n31/12/2023,1,1", "'31/12/2023' is not YYYY-MM-DD"),
        ("run_date,rank,item_id\n45290,1,1", "'45290' is not YYYY-MM-DD"),
        ("run_date,rank,item_id\n2024-01-01,1,1", "no list of 2023-12-31 or before"),
        ("run_date,rank,item_id\n2023-12-31,1,1\n2023-12-31,1,2", "several items at rank 1"),
        ("run_date,rank,item_id\n2023-12-31,1,t3_1", "names no item"),
    ],
)
def test_lists_that_cannot_be_graded_are_refused(spark, tmp_path, text, told):
    (tmp_path / "ours.csv").write_text(text)
    with pytest.raises(InputError, match=f"evaluate.baselines.ours.*{told}"):
        evaluated(spark, forum(users=12, days=3, events_a_day=40), tmp_path / "ours.csv")
