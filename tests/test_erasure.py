"""`erase`: every byte that is left under the output, and that all else goes on working."""

import shutil
from itertools import pairwise
from pathlib import Path

import pandas as pd
import pytest
from commands import command, current, latest, lists_on, run_on
from traces import GONE, delete_from_input, erased, named_log, traces

import sparkugc
from sparkugc.config.loading import load_settings
from sparkugc.engine.jvm import hadoop_path
from sparkugc.output import output, storage

DAYS = ["2023-12-30", "2023-12-31"]
EVERYTHING = (
    "[recommend]\ntop_n = 5\nexplain = true\nsimilar_items = 3\ncreators = 3\n[feeds.all]\ntop_n = 2\n"
    "[train]\nepochs = 1\n[model]\ndimensions = 8\n"
)


def without(lists, user, items):
    kept = lists[(lists.user_id != user) & ~lists.item_id.isin(items)].reset_index(drop=True)
    reasons = {name: kept[name].mask(kept[name].isin(items)) for name in {"because_item_id"} & {*kept}}
    return kept.assign(rank=kept.groupby("user_id").cumcount() + 1, **reasons)


def assert_lists(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)


@pytest.mark.slow
def test_no_trace_is_left_and_rollback_refresh_and_a_warm_night_still_work(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sparkugc.models.blend.pool.POOL_ITEMS_WITH_TIMES", 40)
    log, out, ids = named_log(), tmp_path / "out", ["a-user", "a-post"]
    conf, theirs = log.write(tmp_path, EVERYTHING), log.items.item_id[log.items.creator_id == GONE]
    assert command("run", conf, date=DAYS[0]) == 0
    first, lists = current(out)["run_id"], lists_on(out, DAYS[0])
    assert command("refresh", conf, "--at", f"{DAYS[0]}T12:00") == 0
    named = {
        "input__target_users__query": f"SELECT user_id FROM parquet.`{tmp_path}/events.parquet` UNION SELECT '{GONE}'"
    }
    assert command("evaluate", conf, date=DAYS[1], evaluate__models="['trending']", evaluate__repeats=1, **named) == 0
    with monkeypatch.context() as patch:
        patch.setattr("sparkugc.pipeline.night.Run.publish_lists", lambda this: 1 / 0)
        assert command("run", conf, date=DAYS[1]) == 1
    delete_from_input(log, tmp_path)
    before, settings = traces(out, ids), erased(tmp_path)
    assert {"_runs", "_work", "reports", "runs", "recommendations"} <= {
        path.relative_to(out).parts[0] for path in before
    }

    capsys.readouterr()
    assert command("erase", conf, "--dry-run", **settings) == 0
    told = capsys.readouterr().out
    assert traces(out, ids) == before
    assert command("erase", conf, **settings) == 0
    assert capsys.readouterr().out.splitlines()[1:] == told.splitlines()[1:]
    assert traces(out, ids) == []
    record = run_on(out, DAYS[0])
    assert (record.command, record.erased_users, dict(record.dropped)["user_vectors"]) == ("erase", 1, 1)

    assert command("refresh", conf, "--at", f"{DAYS[0]}T13:00", **settings) == 0
    assert command("rollback", conf, "--to", first, **settings) == 0
    assert_lists(lists_on(out, DAYS[0]), without(lists, GONE, theirs))
    # The source keeps them out, though an old export of the log comes back.
    log.write(tmp_path, EVERYTHING)
    assert command("run", conf, date=DAYS[1], **settings) == 0
    assert run_on(out, DAYS[1]).starting_model
    assert traces(out, ids) == []


@pytest.mark.parametrize("store", ["local", pytest.param("hadoop", marks=pytest.mark.slow)])
def test_an_erasure_that_stops_halfway_is_finished_by_the_next(spark, tmp_path, monkeypatch, store):
    log, out = named_log(), tmp_path / "out"
    conf, theirs = (
        log.write(tmp_path, "[model]\nname = 'trending'\n[recommend]\ntop_n = 20"),
        log.items.item_id[log.items.creator_id == GONE],
    )
    if store == "hadoop":
        monkeypatch.setattr(
            output, "open_storage", lambda spark, path: storage.HadoopStorage(spark, *hadoop_path(spark, path)[::-1])
        )
    assert command("run", conf, date=DAYS[0]) == 0
    lists, settings = lists_on(out, DAYS[0]), erased(tmp_path)
    delete_from_input(log, tmp_path)
    # As some earlier releases did, cut the files within lists.
    folder = out / current(out)["tables"]["recommendations"]["path"]
    rows = pd.read_parquet(folder)
    shutil.rmtree(folder)
    folder.mkdir()
    for number, (first, last) in enumerate(pairwise([0, 23, 30, 35, 150, len(rows)])):
        rows[first:last].to_parquet(folder / f"part-{number}.parquet", index=False)
    with monkeypatch.context() as patch:
        patch.setattr("sparkugc.pipeline.erase._install_again", lambda *arguments: 1 / 0)
        assert command("erase", conf, **settings) == 1
    assert traces(out / "popularity", ["a-post"])
    assert sparkugc.erase(load_settings(conf, [f"input.erased_users.path={tmp_path}/erased.parquet"])) == {}
    assert traces(out, ["a-user", "a-post"]) == []
    assert_lists(lists_on(out, DAYS[0]), without(lists, GONE, theirs))
    assert len(latest(out, "recommendations")) == len(lists_on(out, DAYS[0]))
    assert command("erase", conf) == 2


def test_an_erasure_can_be_repeated_beside_a_similar_id_and_a_misspelt_one_is_refused(spark, tmp_path, capsys):
    events = pd.DataFrame({"user_id": ["Bob", "bob", "ann"], "item_id": ["x", "y", "z"]})
    events.to_parquet(tmp_path / "events.parquet")
    conf, out = tmp_path / "conf.toml", tmp_path / "out"
    conf.write_text(
        f"input.interactions.path = '{tmp_path}/events.parquet'\noutput.path = '{out}'\nmodel.name = 'popularity'"
    )
    assert command("run", conf) == 0
    assert [command("erase", conf, **erased(tmp_path, user)) for user in ("Bob", "Bob")] == [0, 0]
    assert "Spell the ids alike" not in capsys.readouterr().err
    assert [command("erase", conf, *rest, **erased(tmp_path, "Ann")) for rest in ([], ["--dry-run"])] == [2, 2]
    assert "spells 'ann'" in capsys.readouterr().err
    assert set(latest(out, "recommendations").user_id) == {"bob", "ann"}
    # Beside an id that is right, a misspelt one is only warned of. That must not settle it.
    assert [command("erase", conf, **erased(tmp_path, "bob", "Ann")) for _ in range(2)] == [0, 2]


@pytest.mark.slow
def test_a_first_night_that_failed_leaves_no_trace_either(spark, tmp_path, monkeypatch):
    conf, out = named_log().write(tmp_path, "[model]\nname = 'trending'"), tmp_path / "out"
    assert command("erase", conf, **erased(tmp_path)) == 2
    with monkeypatch.context() as patch:
        patch.setattr("sparkugc.pipeline.night.Run.publish_lists", lambda this: 1 / 0)
        assert command("run", conf) == 1
    assert traces(out, ["a-user"])
    (unfinished := out / "_grades/killed/grades/_temporary").mkdir(parents=True)
    (unfinished / "part-0").write_text("a-user")
    assert command("erase", conf, **erased(tmp_path)) == 0
    assert traces(out, ["a-user", "a-post"]) == []
    assert command("run", conf, **erased(tmp_path)) == 0


@pytest.mark.parametrize(
    "release", [*(pytest.param(each, marks=pytest.mark.slow) for each in ("0.1.0", "0.2.0", "0.3.0")), "0.4.0"]
)
def test_an_earlier_releases_output_loses_the_user_and_their_items(spark, tmp_path, monkeypatch, release):
    shutil.copytree(Path(__file__).with_name("released") / release, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    out, items = tmp_path / "out", pd.read_parquet("items.parquet")
    day = current(out)["run_date"]
    lists = lists_on(out, day)
    user = lists.creator_id.mode()[0]
    theirs = items.item_id[items.creator_id == user]
    paths = {"output__path": out, "input__items__path": tmp_path / "items.parquet"} | erased(tmp_path, user)
    assert command("erase", "conf.toml", **paths) == 0
    assert_lists(lists_on(out, day), without(lists, user, theirs))
    for rows in map(pd.read_parquet, out.rglob("[!.]*.parquet")):
        assert not rows.filter(regex="user_id|creator_id").isin([user]).any(axis=None)
        assert not rows.filter(like="item_id").isin(list(theirs)).any(axis=None)
    assert (
        command("recommend", "conf.toml", date=day, input__interactions__path=tmp_path / "events.parquet", **paths) == 0
    )
