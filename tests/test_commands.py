"""The commands, and what they leave in the output folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import duckdb
import pandas as pd
import pytest
from commands import command, current, latest, run_on
from logs import Log, random_log
from torch.cuda import is_available

from sparkugc.cli import main

pytestmark = pytest.mark.usefixtures("spark")
ROOT = Path(__file__).parents[1]
QUICK = "[model]\nname = 'abcprec'\n[train]\nepochs = 2\n[recommend]\ntop_n = 5"


def same_lists(first, second):
    first, second = (
        lists.drop(columns="run_id").sort_values(["user_id", "rank"], ignore_index=True) for lists in (first, second)
    )
    return first.equals(second)


@pytest.fixture(scope="module")
def published(spark, tmp_path_factory):
    """Two dates of one site, in a folder whose name is also a pattern."""
    folder = tmp_path_factory.mktemp("site")
    log = random_log(0)
    log.events.loc[log.events.user_id == "u0", "user_id"] = "=1+1\x1b"
    conf, out = log.write(folder, QUICK), folder / "out [a]*"
    conf.write_text(conf.read_text().replace(f"{folder}/out", str(out)))
    assert command("run", conf, date="2024-01-02") == 0
    assert command("run", conf, date="2024-01-01", model__name="popularity") == 0
    return conf, out


def test_run_publishes_its_tables_and_an_older_date_does_not_become_current(published):
    _, out = published
    manifest = current(out)
    assert manifest["run_date"] == "2024-01-02"
    assert {table: list(latest(out, table).columns) for table in manifest["tables"]} == {
        "recommendations": ["user_id", "rank", "item_id", "creator_id", "score", "source", "because_item_id", "run_id"],
        "fallback": ["rank", "item_id", "creator_id", "score", "run_id"],
        "popularity": ["item_id", "consumers", "events", "run_id"],
        "role_similarity": ["user_id", "co_consumers", "audience", "overlap", "h1", "h2", "run_id"],
        "user_vectors": ["user_id", "consumer_vector", "creator_vector", "creator_bias", "run_id"],
        "item_vectors": ["item_id", "vector", "bias", "run_id"],
    }
    assert {run for table in manifest["tables"] for run in latest(out, table).run_id} == {manifest["run_id"]}
    assert {path.suffix for path in out.rglob("*") if path.is_file()} <= {".parquet", ".json", ".crc", ""}


def test_pandas_and_duckdb_read_a_table_over_all_dates(published, monkeypatch):
    monkeypatch.chdir(published[1])
    expected = {"2024-01-01", "2024-01-02"}
    assert set(pd.read_parquet("recommendations").run_date) == expected
    found = duckdb.sql("SELECT DISTINCT run_date::text FROM 'recommendations/*/*.parquet'").fetchall()
    assert {day for (day,) in found} == expected


def test_runs_records_each_run(published):
    runs = pd.read_parquet(published[1] / "runs").set_index("model")
    assert list(runs.status) == ["published", "published"]
    row = runs.loc["abcprec"]
    assert row.input_rows == row.events == 300
    assert dict(row.chosen)["epochs"] == json.loads(row.settings)["train"]["epochs"] == 2
    assert {"read", "train", "recommend"} <= dict(row.stage_seconds).keys()
    assert dict(row.dropped)["own_item"] > 0


def test_sql_sees_all_dates_and_the_latest_run(published, capsys):
    query = "SELECT (SELECT count(DISTINCT run_date) FROM fallback) AS dates, run_date, model FROM latest_runs"
    assert command("sql", published[0], query) == 0
    assert capsys.readouterr().out.split() == [
        "dates",
        "run_date",
        "model",
        "-----",
        "----------",
        "-------",
        "2",
        "2024-01-02",
        "abcprec",
    ]


def test_sql_prints_ids_as_inert_text(published, capsys):
    query = "SELECT user_id, -rank AS minus FROM latest_recommendations WHERE user_id LIKE '=%' AND rank = 1"
    assert command("sql", published[0], query, "--format", "csv") == 0
    assert capsys.readouterr().out.splitlines() == ["user_id,minus", "'=1+1\x1b,-1"]
    assert command("sql", published[0], query) == 0
    assert "=1+1\\x1b" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("query", "cause"), [("SELECT * FROM coverage", "Published: recommendations"), ("SELEC 1", "SELEC")]
)
def test_a_wrong_query_is_explained(published, capsys, query, cause):
    assert command("sql", published[0], query) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", ["blend", "naive_bayes"])
@pytest.mark.slow
def test_the_stages_alone_give_the_lists_of_a_whole_run(tmp_path, name):
    conf, out = random_log(1).write(tmp_path, QUICK), tmp_path / "out"
    assert command("train", conf, model__name=name) == 0
    assert "recommendations" not in current(out)["tables"]
    assert command("recommend", conf, date="2024-01-02", model__name=name) == 0
    from_stored_model = latest(out, "recommendations")
    assert command("run", conf, date="2024-01-02", model__name=name, train__warm_start="false") == 0
    assert same_lists(from_stored_model, latest(out, "recommendations"))


def test_recommend_follows_the_log_as_it_is_now(tmp_path):
    log = random_log(2)
    conf, out = log.write(tmp_path, QUICK), tmp_path / "out"
    assert command("train", conf) == 0
    assert command("recommend", conf, date="2023-12-31") == 2
    removed, creator = log.items.item_id.iloc[0], log.items.creator_id.dropna().iloc[0]
    events = pd.concat([log.events, pd.DataFrame({"user_id": ["a-newcomer"], "item_id": ["i9"]})])
    Log(events, pd.concat([log.items[1:], pd.DataFrame({"item_id": ["a-new-item"], "creator_id": [creator]})])).write(
        tmp_path, QUICK
    )
    assert command("recommend", conf, recommend__top_n=100) == 0
    lists = latest(out, "recommendations")
    assert removed not in set(lists.item_id)
    newcomer = lists[lists.user_id == "a-newcomer"]
    assert set(newcomer.source) == {"fallback"}
    assert "i9" not in set(newcomer.item_id)
    assert "abcprec" in set(lists[lists.item_id == "a-new-item"].source)


def test_features_publishes_all_four(tmp_path):
    assert command("features", random_log(0).write(tmp_path)) == 0
    assert set(current(tmp_path / "out")["tables"]) == {"popularity", "coverage", "role_similarity", "cooccurrence"}
    assert list(latest(tmp_path / "out", "cooccurrence")) == ["item_id", "given_item_id", "users", "p_s", "run_id"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"train__epoch": 3}, "Did you mean 'epochs'?"),
        ({"input__interactions__path": "nowhere.parquet"}, "input.interactions.path: [PATH_NOT_FOUND]"),
        ({"input__interactions__table": "nowhere"}, "input.interactions.table"),
        ({"input__items__path": "conf.toml"}, "input.items.path"),
        ({"input__interactions__user": "userid"}, "no column 'userid'. Did you mean 'user_id'?"),
        ({"input__interactions__time": "at"}, "input.interactions.time"),
        (
            {"input__interactions__query": "SELECT 1 AS user_id, 1 AS item_id WHERE false"},
            "input.interactions is empty",
        ),
        ({"output__path": "events.parquet/out"}, "output.path"),
        ({"input__interactions__path": "out/popularity"}, "overlaps input.interactions.path"),
        pytest.param(
            {"train__device": "cuda"}, "found no GPU", marks=pytest.mark.skipif(is_available(), reason="has a GPU")
        ),
        ({"output__path": "nofs://bucket/out"}, "output.path"),
    ],
)
def test_wrong_settings_or_input_give_status_2_and_write_nothing(tmp_path, monkeypatch, capsys, settings, cause):
    conf = random_log(0).write(tmp_path)
    settings = {
        key: f"{tmp_path}/{value}" if key.endswith("path") and ":" not in value else value
        for key, value in settings.items()
    }
    before = sorted(tmp_path.rglob("*"))
    assert command("run", conf, **settings) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert len(message.splitlines()) <= 3
    assert sorted(tmp_path.rglob("*")) == before


def test_a_diverging_run_publishes_nothing_and_is_recorded(tmp_path):
    assert command("run", random_log(0).write(tmp_path), train__learning_rate=1e9) == 1
    assert not (tmp_path / "out/current.json").exists()
    (row,) = pd.read_parquet(tmp_path / "out/runs").itertuples()
    assert (row.status, row.error[:17]) == ("failed", "Training diverged")


def test_the_demo_keeps_out_of_a_folder_in_use(tmp_path):
    (tmp_path / "items.parquet").write_text("mine")
    assert main(["demo", str(tmp_path)]) == 2
    assert (tmp_path / "items.parquet").read_text() == "mine"


def test_the_demo_runs_on_embedded_spark_and_spark_submit_repeats_its_lists(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(*arguments):
        return subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)

    demo = run(sys.executable, "-m", "sparkugc", "demo")
    assert min(demo.stdout.count("chess-post-"), demo.stdout.count("baking-post-")) >= 4
    # Every line is the job's own, with its time.
    assert {line[2] for line in demo.stderr.splitlines()} == {":"}
    assert "were in their own top 10" in (tmp_path / "sparkugc-demo/output/reports/site.html").read_text()
    out = tmp_path / "sparkugc-demo/output"
    first = latest(out, "recommendations")
    run(
        "spark-submit",
        "--master",
        "local[2]",
        str(ROOT / "jobs/refresh.py"),
        "sparkugc-demo/demo.toml",
        "--at",
        run_on(out, current(out)["run_date"]).events_before.isoformat(),
    )
    second = latest(out, "recommendations")
    assert set(first.run_id) != set(second.run_id)
    assert same_lists(first, second)
