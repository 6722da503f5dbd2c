"""The evaluate and tune commands, and the example configurations."""

import json
import re
import tomllib
from base64 import b64decode
from html.parser import HTMLParser
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from commands import command, current, latest
from logs import Log, planted

from sparkugc import Community
from sparkugc.config.loading import load_settings, parse_settings, variant_settings
from sparkugc.config.secrets import settings_toml
from sparkugc.evaluation.tuning import Tuned, tuned_settings

pytestmark = pytest.mark.usefixtures("spark")
CONF = Path(__file__).parents[1] / "conf"
HOSTILE = "<script>alert('$x_$')</script>"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.images, self.texts = set(), {}, []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attributes)["alt"]] = dict(attributes)["src"]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.slow
def test_evaluate_publishes_its_table_and_a_report_and_leaves_the_lists_current(tmp_path, capsys):
    log = planted(users=120, items=240).log()
    log.events["user_id"], log.items["creator_id"] = (
        HOSTILE + log.events.user_id.astype(str),
        HOSTILE + log.items.creator_id.astype(str),
    )
    conf, out = log.write(tmp_path, f"""
        [train]
        max_epochs = 6
        [evaluate]
        repeats = 2
        dimensions = [4, 16]
        models = ["popularity", "abcprec_h1", "{HOSTILE}"]
        variants."{HOSTILE}".model.name = "naive_bayes"
        [spark]
        "my.secret.key" = "hunter2"
    """), tmp_path / "out"  # fmt: skip
    assert command("run", conf, model__name="popularity") == 0
    lists_run = current(out)["run_id"]
    assert command("evaluate", conf) == 0
    assert current(out)["run_id"] == lists_run
    assert "has the highest ndcg@10" in capsys.readouterr().out

    table = latest(out, "evaluation")
    assert list(table) == [
        "protocol",
        "model",
        "dimensions",
        "repeat",
        "slice",
        "metric",
        "value",
        "test_users",
        "test_pairs",
        "run_id",
    ]
    overall = latest(out, "evaluation_summary").query("slice == 'all'")
    assert set(overall.test_users) == {120}
    assert set(overall.test_pairs) == {table.query("slice == 'all'").groupby("repeat").test_pairs.first().sum()}
    assert not table.duplicated(list(table)[:6]).any()
    assert set(table.protocol) == {"holdout"}
    auc = table[(table.slice == "all") & (table.metric == "auc")].fillna(0).groupby(["model", "dimensions"]).value
    assert auc.size().to_dict() == dict.fromkeys(
        [("popularity", 0), (HOSTILE, 0), ("abcprec_h1", 4), ("abcprec_h1", 16)], 2
    )
    assert auc.mean()["abcprec_h1", 16] > 0.8 > 0.6 > auc.mean()["popularity", 0]
    differences = latest(out, "evaluation_comparisons").query("metric == 'auc'")
    assert list(differences[differences.model == "popularity"].p_value < 0.01) == [True] * 3

    (report,) = (out / "reports").iterdir()
    assert "hunter2" not in report.read_text()
    page = Page(report.read_text())
    assert not page.tags & {"script", "link", "a", "iframe"}
    assert any(text.removeprefix(HOSTILE).isdigit() for text in page.texts if text.startswith(HOSTILE))
    assert page.images.keys() >= {
        "Against other methods", "AUC against K", "Precision against N", "Popular against unpopular items",
        "Learning curves: loss", "Naive Bayes: precision against λ and N", "Naive Bayes: the panel against all users",
        "Role similarity", "Items that two users share",
    }  # fmt: skip
    drawn = ElementTree.fromstring(
        b64decode(page.images["Precision against N"].removeprefix("data:image/svg+xml;base64,"))
    )
    assert HOSTILE in drawn.itertext()


@pytest.mark.slow
def test_four_test_users_are_counted_everywhere_and_get_no_verdict_and_no_tuning(tmp_path, capsys):
    log = planted(users=80, items=320).log()
    # User 0 is tested on two days, and the day between them is empty. The last event is the tuning day's.
    late = pd.DataFrame({"user_id": [0, 1, 2, 0, 3, 3, 4], "item_id": [-1, -1, -1, -2, -2, -3, -3]})
    late["timestamp"] = pd.to_datetime([f"2023-12-{day} 12:00" for day in (31, 31, 31, 29, 29, 29, 28)])
    early = pd.concat(
        [log.events, pd.DataFrame([*product(range(10, 70), [-1, -2]), (70, -3)], columns=list(log.events))]
    )
    events = pd.concat([early.assign(timestamp=pd.Timestamp("2023-12-01")), late])
    items = pd.concat([log.items, pd.DataFrame({"item_id": [-1, -2, -3], "creator_id": 79})])
    settings = "[evaluate]\nrepeats = 3\nmodels = ['popularity', 'trending']\ncutoffs = [10]\nexhibits = false"
    conf, out = Log(events, items).write(tmp_path, settings), tmp_path / "out"
    assert command("evaluate", conf) == 0
    printed, (report,) = capsys.readouterr().out, (out / "reports").iterdir()
    header, *ranking = (line.split() for line in printed.splitlines()[:3])
    assert [line[-3:] for line in (header, *ranking)] == [
        ["repeats", "test_users", "test_pairs"],
        *[["2", "4", "6"]] * 2,
    ]
    for text in (printed, report.read_text()):
        assert "too little to judge the models on: 6 test pairs of 4 users" in text
        assert "no test pairs: 1 of 3 repeats" in text
        assert "has the highest" not in text
    captions = re.findall(r"<figcaption>.*", report.read_text())
    assert {"too few to judge on" in caption for caption in captions} == {True}

    overall = latest(out, "evaluation").query("slice == 'all'")
    assert set(zip(overall.repeat, overall.test_users, overall.test_pairs, strict=True)) == {(0, 3, 3), (2, 2, 3)}
    summary = latest(out, "evaluation_summary").query("metric == 'ndcg@10'")
    assert set(summary.query("slice == 'popularity:1-4'").test_users) == {1}
    assert ((summary.low >= 0) & (summary.low < summary.high) & (summary.high <= 1)).all()
    differences = latest(out, "evaluation_comparisons")
    assert (set(differences.test_users), differences.p_value.count()) == ({4}, 0)

    assert command("tune", conf) == 0
    assert "too little to choose settings on: 1 test pair of 1 user on 2023-12-28" in capsys.readouterr().err
    assert "after 0 trials" in (out / "tuned.toml").read_text()


@pytest.mark.slow
def test_tune_writes_settings_that_run_takes_and_keeps_each_models_own(tmp_path):
    conf, out = planted(users=120, items=240).log().write(tmp_path, """
        model.dimensions = 8
        train = { max_epochs = 5, l2 = 3.0 }
        naive_bayes.smoothing = 0.0
        [tune]
        models = ["bpr", "naive_bayes"]
        grid = { train.l2 = [0.05, 10.0], train.bridge = [1.0, 2.0], naive_bayes.smoothing = [0.5] }
    """), tmp_path / "out"  # fmt: skip
    assert command("tune", conf) == 0
    tuned = load_settings(out / "tuned.toml")
    own = {name: variant_settings(tuned, name) for name in ("bpr", "naive_bayes", "vista")}
    assert {name: (each.train.l2, each.train.bridge, each.naive_bayes.smoothing) for name, each in own.items()} == {
        "bpr": (0.05, None, 0), "naive_bayes": (3, None, 0.5), "vista": (3, None, 0),
    }  # fmt: skip
    assert tuned.train == own[tuned.model.name].train
    assert command("run", out / "tuned.toml") == 0


@pytest.mark.slow
def test_the_search_covers_each_models_settings_within_its_budget(spark):
    frames = planted(users=60, items=120).log().frames(spark)
    settings = {"train": {"max_epochs": 3, "l2": 1.0}, "naive_bayes": {"smoothing": 0.0}, "model": {"dimensions": 8}}
    tune = {"models": ["abcprec_h1", "naive_bayes"], "trials": 3}
    with Community(*frames, settings=settings | {"tune": tune}) as community:
        found = community.tune()
    assert all(tuned.trials == 3 and tuned.value > tuned.untuned_value for tuned in found)
    assert {name.partition(".")[2] for tuned in found for name in tuned.changes} == {
        "l2", "creator_l2", "bridge", "smoothing", "shrinkage", "panel",
    }  # fmt: skip
    (changes,) = (tuned.changes for tuned in found if tuned.name == "abcprec_h1")
    for_default_model = tuned_settings(community.settings, [Tuned("abcprec", changes, "auc", 1, 0, 3, 60, 120)])
    assert variant_settings(for_default_model, "abcprec_h2").train.l2 == changes["train.l2"]
    with Community(*frames, settings=settings | {"tune": {"minutes": 1e-6}}) as community:
        assert [(tuned.trials, tuned.changes) for tuned in community.tune()] == [(0, {})]


def test_tuned_settings_keep_all_that_was_written_out():
    variants = {"unlisted": {"naive_bayes": {"neighbours": "auto"}}, "fm": {"model": {"name": "bpr"}}}
    given = {"naive_bayes": {"neighbours": 500}, "recommend": {"top_n": 100}, "evaluate": {"variants": variants}}
    found = [Tuned("bpr", {"train.l2": 0.5}, "auc", 1, 0, 3, 60, 120)]
    written = tomllib.loads(settings_toml(tuned_settings(parse_settings(given), found)))
    assert (written["naive_bayes"], written["recommend"]) == (given["naive_bayes"], given["recommend"])
    assert list(written["evaluate"]) == ["variants"]
    assert variant_settings(parse_settings(written), "unlisted").naive_bayes.neighbours is None
    assert variant_settings(parse_settings(written), "fm").model.name == "bpr"


def example(name, folder, *files):
    text = (CONF / name).read_text()
    for file in files:
        text = text.replace(f"`{file}", f"`{folder}/{file}")
    (folder / name).write_text(text)
    return folder / name


def pairs_read(spark, conf):
    with Community(spark=spark, settings=load_settings(conf)) as community:
        return {
            tuple(row) for row in community.dataset.with_ids(community.dataset.pairs.select("user", "item")).collect()
        }


def filtered_site():
    """Twelve regulars pass the paper's filter. Each of the others fails one of its thresholds."""
    regulars = [f"user{number}" for number in range(12)]
    items = [(f"{user}post{number}", user) for user in [*regulars, "quiet"] for number in range(10)]
    kept = {(user, f"{author}post0") for user in regulars for author in regulars}
    dropped = [("lurker", f"{author}post0") for author in regulars] + [("quiet", "user0post0"), ("user0", "user1post1")]
    return items, [*kept, *kept, *dropped], kept


@pytest.mark.slow
def test_the_papers_recipe_filters_the_log_and_evaluates(spark, tmp_path):
    items, events, kept = filtered_site()
    (tmp_path / "data").mkdir()
    pd.DataFrame(events, columns=["user_id", "item_id"]).to_parquet(tmp_path / "data/interactions.parquet")
    pd.DataFrame(items, columns=["item_id", "creator_id"]).to_parquet(tmp_path / "data/items.parquet")
    conf = example("paper.toml", tmp_path, "data/")
    assert pairs_read(spark, conf) == kept
    brief = {
        "evaluate__repeats": 1,
        "evaluate__models": '["cprec"]',
        "evaluate__dimensions": [4],
        "evaluate__exhibits": "false",
    }
    assert command("evaluate", conf, output__path=tmp_path / "out", train__epochs=2, **brief) == 0
    assert set(latest(tmp_path / "out", "evaluation").protocol) == {"leave_one_out"}


def test_the_reddit_example_reads_a_dump(spark, tmp_path):
    items, events, kept = filtered_site()
    items, events = [*items, ("orphan", "[deleted]")], [*events, *((user, "orphan") for user, _ in kept)]
    events += [("[deleted]", item) for _, item in kept]
    records = {
        "submissions": [{"id": item, "author": author, "edited": False, "title": 'a "b"\nc'} for item, author in items],
        "comments": [{"author": user, "link_id": f"t3_{item}", "created_utc": "1200000000"} for user, item in events],
    }
    for name, lines in records.items():
        (tmp_path / "reddit" / name).mkdir(parents=True)
        (tmp_path / "reddit" / name / "2008-01").write_text("\n".join(map(json.dumps, lines)))
    assert pairs_read(spark, example("reddit-dump.toml", tmp_path, "reddit/")) == {(u, f"t3_{i}") for u, i in kept}


@pytest.mark.parametrize(("separator", "header"), [("\t", ""), ("::", ""), (",", "userId,movieId,rating,timestamp\n")])
def test_the_movielens_example_reads_each_layout(spark, tmp_path, separator, header):
    (tmp_path / "ml-100k").mkdir()
    (tmp_path / "ml-100k/u.data").write_text(header + "1 20 3 880000000\n2 10 4.5 880000001\n".replace(" ", separator))
    assert pairs_read(spark, example("movielens.toml", tmp_path, "ml-100k/")) == {(1, 20), (2, 10)}
