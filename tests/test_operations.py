"""What lets the job be left alone: backfill, gates, rollback, retention, check and resuming."""

import shutil
from math import inf

import pandas as pd
import pytest
from commands import command, current, latest, lists_on, run_on
from logs import Log, forum, planted

from sparkugc.config.schema import Gates
from sparkugc.engine.versions import spark_line
from sparkugc.output.workspace import Workspace
from sparkugc.pipeline import gates

pytestmark = pytest.mark.usefixtures("spark")
BRIEF = "[model]\nname = 'bpr'\ndimensions = 4\n[train]\nepochs = 2\n[recommend]\ntop_n = 5"
DAYS = ["2023-12-27", "2023-12-28", "2023-12-29", "2023-12-30", "2023-12-31"]
LOG = forum(users=60, days=14, posts_a_day=8, events_a_day=120)


def backfill(conf, first, last, *rest):
    return command("backfill", conf, "--from", first, "--to", last, *rest)


def rule(folder, name, **columns):
    pd.DataFrame(columns).to_csv(folder / f"{name}.csv", index=False)
    return {f"input__{name}__path": folder / f"{name}.csv"}


@pytest.fixture(scope="module")
def backfilled(spark, tmp_path_factory):
    """The first three days: the last by itself, and then all by backfill."""
    folder = tmp_path_factory.mktemp("backfilled")
    conf = LOG.write(folder, BRIEF)
    assert (
        command("run", conf, date=DAYS[2], recommend__similar_items=3, **rule(folder, "blocked_items", item_id=[0]))
        == 0
    )
    assert backfill(conf, DAYS[0], DAYS[2]) == 0
    return folder


@pytest.fixture
def site(backfilled, tmp_path):
    shutil.copytree(backfilled / "out", tmp_path / "out")
    return LOG.write(tmp_path, BRIEF), tmp_path / "out"


def test_backfill_runs_the_missing_dates_warm_and_leaves_the_newest_current(site, capsys):
    conf, out = site
    first, second, third = (run_on(out, day) for day in DAYS[:3])
    assert (second.starting_model, current(out)["run_id"]) == (first.run_id, third.run_id)
    assert third.started_at < first.started_at
    assert backfill(conf, DAYS[2], DAYS[3], "--dry-run") == 0
    assert capsys.readouterr().out.splitlines() == [f"{DAYS[2]} skip: finished", f"{DAYS[3]} run"]
    backfilled = lists_on(out, DAYS[1])
    assert command("run", conf, date=DAYS[1]) == 0
    pd.testing.assert_frame_equal(lists_on(out, DAYS[1]), backfilled)
    assert backfill(conf, DAYS[1], DAYS[0]) == 2


@pytest.mark.slow
def test_a_refused_run_says_why_keeps_the_last_good_tables_and_yields_to_force(site, tmp_path, capsys):
    conf, out = site
    good = current(out)
    late = pd.Timestamp(DAYS[2], tz="UTC") + pd.Timedelta(hours=1)
    Log(LOG.events[LOG.events.timestamp < late], LOG.items).write(tmp_path, BRIEF)
    emptied = rule(tmp_path, "blocked_items", item_id=[])
    assert command("run", conf, date=DAYS[3], **emptied) == 3
    refused = run_on(out, DAYS[3])
    for told in (capsys.readouterr().err, refused.error):
        assert "input.blocked_items is empty" in told
        assert "Is a partition late?" in told
    assert (refused.status, current(out)) == ("refused", good)
    assert not (out / "_runs" / refused.run_id).exists()
    assert command("run", conf, "--force", date=DAYS[3], model__name="popularity", **emptied) == 0
    assert current(out)["run_date"] == DAYS[3]


def test_lists_that_are_suddenly_short_are_refused(site, tmp_path, capsys):
    conf, _ = site
    nearly_all = rule(
        tmp_path, "blocked_items", item_id=LOG.items.item_id[LOG.items.item_id != LOG.events.item_id.mode()[0]]
    )
    assert command("recommend", conf, date=DAYS[3], **nearly_all) == 3
    assert "gates.max_length_drop" in capsys.readouterr().err


def test_ids_of_another_type_than_the_published_ones_are_refused(site, tmp_path, capsys):
    Log(LOG.events.astype({"user_id": str}), LOG.items).write(tmp_path, BRIEF)
    assert command("run", site[0], date=DAYS[3]) == 2
    assert "user_id is string in the input, and bigint" in capsys.readouterr().err


@pytest.mark.parametrize(("figure", "lists", "refused"), [(0.3, 1000, False), (0.1, 1000, True), (0.1, 10, False)])
def test_only_a_sharp_fall_in_quality_beyond_noise_is_refused(figure, lists, refused):
    last = {"run_id": "r", "starting_model": None, "validation": [("blend_ndcg@10", 0.4), ("blend_lists", 1000)]}
    assert (
        bool(
            list(
                gates.check_quality(
                    {"blend_ndcg@10": figure, "blend_lists": lists}, True, [last | {"validation": []}, last], Gates()
                )
            )
        )
        == refused
    )


def test_scores_that_are_not_finite_are_refused(spark):
    lists = spark.createDataFrame([(1, 0.5), (2, float("nan")), (1, -inf)], "rank int, score float")
    assert list(gates.check_lists(gates.measure_lists(lists), 2, {}, Gates())) == [
        "2 scores are not finite. Lower train.learning_rate."
    ]


def test_rollback_serves_the_earlier_run_under_todays_bans_and_the_next_night_starts_from_it(site, tmp_path, capsys):
    conf, out = site
    target, lists = run_on(out, DAYS[1]), lists_on(out, DAYS[1])
    blocked, excluded = lists.item_id.mode()[0], lists.creator_id.value_counts().index[1]
    removed = lists.item_id.value_counts().index[1]
    Log(LOG.events, LOG.items[LOG.items.item_id != removed]).write(tmp_path, BRIEF)
    allowed = lists[
        ~lists.item_id.isin([blocked, removed]) & (lists.creator_id != excluded) & (lists.user_id != excluded)
    ]
    user, unwelcome = allowed[["user_id", "creator_id"]].iloc[0]
    bans = rule(tmp_path, "blocked_items", item_id=[float(blocked)]) | rule(
        tmp_path, "excluded_users", user_id=[excluded]
    )
    bans |= rule(tmp_path, "blocked_creators", user_id=[user], creator_id=[unwelcome])
    assert command("rollback", conf, "--to", "../_runs") == 2
    assert target.run_id in capsys.readouterr().err
    assert command("rollback", conf, "--to", target.run_id, input__interactions__path="broken", **bans) == 0

    restored = current(out)
    assert (restored["run_date"], run_on(out, DAYS[1]).rolled_back_to) == (DAYS[1], target.run_id)
    assert {entry["run_id"] for entry in restored["tables"].values()} == {restored["run_id"]}
    expected = allowed[(allowed.user_id != user) | (allowed.creator_id != unwelcome)]
    expected = expected.assign(rank=(expected.groupby("user_id").cumcount() + 1).astype("int32")).reset_index(drop=True)
    pd.testing.assert_frame_equal(lists_on(out, DAYS[1]), expected)
    assert excluded not in set(latest(out, "user_vectors").user_id)
    assert not set(latest(out, "item_vectors").item_id) & set(LOG.items.item_id[LOG.items.creator_id == excluded]) - {
        removed
    }
    assert (
        command("rollback", conf, "--to", target.run_id, **bans | rule(tmp_path, "blocked_items", item_id=["x"])) == 2
    )
    assert command("train", conf, date=DAYS[3]) == 0
    assert run_on(out, DAYS[3]).starting_model == restored["run_id"]


def test_retention_removes_old_runs_with_every_trace_of_an_excluded_user_and_nothing_else(site, tmp_path):
    conf, out = site
    foreign = [
        out / "notes.txt",
        out / "_runs/mine/notes.txt",
        out / f"coverage/run_date={DAYS[0]}/notes.txt",
        out / "fallback/run_date=2020-01-01/notes.txt",
    ]
    for file in foreign:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    assert command("run", conf, date=DAYS[3], output__keep_days=1, **rule(tmp_path, "excluded_users", user_id=[7])) == 0
    assert all(file.exists() for file in foreign)
    assert list(current(out)["dates"]) == [DAYS[3]]
    assert {path.name for path in (out / "_runs").iterdir()} == {"mine", current(out)["run_id"]}
    assert len(pd.read_parquet(out / "runs")) == 4
    stored = [pd.read_parquet(file).filter(["user_id", "creator_id"]) for file in out.rglob("*.parquet")]
    assert [any((table == user).any(axis=None) for table in stored) for user in (7, 8)] == [False, True]


def test_check_describes_the_run_and_writes_nothing(tmp_path, capsys):
    conf = LOG.write(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert command("check", conf) == 0
    told = capsys.readouterr().out
    assert all(word in told for word in ("torch", "60 users", "own_item", "training", "pool", "the lists"))
    assert command("check", conf, output__format="delta") == 2
    assert f"--packages io.delta:delta-spark_{spark_line()}_2.13:" in capsys.readouterr().err
    assert command("check", conf, input__items__path="s3a://bucket/items") == 2
    assert "org.apache.hadoop:hadoop-aws:3." in capsys.readouterr().err
    assert command("check", conf, output__database="lists") == 2
    assert "catalog is in memory" in capsys.readouterr().err
    (tmp_path / "table/_delta_log").mkdir(parents=True)
    assert command("check", conf, input__items__path=tmp_path / "table") == 2
    assert 'input.items.format = "delta"' in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == sorted([*before, tmp_path / "table", tmp_path / "table/_delta_log"])


@pytest.mark.slow
def test_a_stopped_run_resumes_from_its_last_round_unless_the_input_has_changed(tmp_path, monkeypatch):
    log, out, day = planted(users=60, items=120).log(), tmp_path / "out", "2024-01-01"
    brief = BRIEF.replace("epochs = 2", "epochs = 4\npartitions = 2")
    conf, write, computed = log.write(tmp_path, brief), Workspace.record, []

    def attempt(stop_after=inf):
        def counting(self, name, content):
            if name.startswith("train/") and name != "train/shards":
                if len(computed) >= stop_after:
                    raise KeyboardInterrupt
                computed.append(name)
            return write(self, name, content)

        computed.clear()
        monkeypatch.setattr(Workspace, "record", counting)
        try:
            assert command("train", conf) == 0
        except KeyboardInterrupt:
            assert run_on(out, day).status == "failed"
        return len(computed), run_on(out, day).resumed

    assert attempt() == (10, False)
    unbroken = latest(out, "item_vectors").drop(columns="run_id").sort_values("item_id", ignore_index=True)
    assert attempt(stop_after=6) == (6, False)
    assert attempt() == (4, True)
    pd.testing.assert_frame_equal(
        latest(out, "item_vectors").drop(columns="run_id").sort_values("item_id", ignore_index=True),
        unbroken,
        check_exact=True,
    )
    assert not (out / "_work").exists()
    assert attempt(stop_after=1) == (1, False)
    Log(log.events[1:], log.items).write(tmp_path, brief)
    assert attempt(stop_after=1) == (1, False)


@pytest.mark.usefixtures("as_a_large_log")
@pytest.mark.slow
def test_a_store_that_only_spark_can_reach_gives_the_tables_of_a_local_disk_also_after_a_stop(tmp_path, monkeypatch):
    log, record, found = forum(users=60, days=8), Workspace.record, []

    def stopping(self, name, content):
        if name == "pool/pool":
            raise KeyboardInterrupt
        record(self, name, content)

    for name in ("local", "remote"):
        (tmp_path / name).mkdir()
        conf = log.write(tmp_path / name, "[model]\ndimensions = 8\n[train]\nepochs = 2\n[recommend]\ntop_n = 5")
        if name == "remote":
            monkeypatch.setattr("sparkugc.output.storage.LocalStorage.local_folder", lambda self, name: None)
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
                patch.setattr(Workspace, "record", stopping)
                command("run", conf)
        assert command("run", conf) == 0
        assert run_on(tmp_path / name / "out", "2024-01-01").resumed == (name == "remote")
        found.append(
            [lists_on(tmp_path / name / "out", "2024-01-01", table) for table in ("recommendations", "cooccurrence")]
        )
    for local, remote in zip(*found, strict=True):
        pd.testing.assert_frame_equal(local, remote, check_exact=True)
