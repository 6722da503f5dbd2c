"""Publication under failure, on the local file system and through Hadoop."""

import json
import shutil
from itertools import count

import pandas as pd
import pytest

from sparkugc.engine.session import sql_settings
from sparkugc.engine.stores import Kept, finish_deleting
from sparkugc.errors import InputError, OutputBusyError
from sparkugc.output import locks, publication, storage
from sparkugc.output.manifest import Entry, Manifest
from sparkugc.output.output import Output
from sparkugc.output.runs import RunRecord
from sparkugc.output.table_writers import Folders
from sparkugc.output.workspace import Workspace

DAY = "2024-01-01"


class Killed(BaseException):
    pass


def publish(store, run_id, tables=("recommendations", "fallback"), day=DAY, command="run"):
    with (
        store.lock(),
        publication.publishing(Output(store, Folders(store)), Entry(run_id, day, command), RunRecord()) as added,
    ):
        for table in tables:
            added.add(table, store.spark.range(3, numPartitions=2))


def runs_through_manifest(out):
    tables = json.loads((out / "current.json").read_text())["tables"]
    return {
        table: [run for file in entry["files"] for run in pd.read_parquet(out / file).run_id]
        for table, entry in tables.items()
    }


def runs_in_folders(out):
    folders = {table: out / table / f"run_date={DAY}" for table in ("recommendations", "fallback", "similar_items")}
    return {table: list(pd.read_parquet(folder).run_id) for table, folder in folders.items() if folder.exists()}


def whole(run_id, tables=("recommendations", "fallback")):
    return {table: [run_id] * 3 for table in tables}


@pytest.fixture(params=["local", "hadoop"])
def store(request, spark, tmp_path):
    if request.param == "local":
        yield storage.open_storage(spark, str(tmp_path / "out"))
        return
    # A mount table gives a local folder a scheme of its own, so that Hadoop's calls are used.
    name = tmp_path.name.replace("_", "-")
    with sql_settings(spark, {f"fs.viewfs.mounttable.{name}.link./lake": tmp_path.as_uri()}):
        yield storage.open_storage(spark, f"viewfs://{name}/lake/out")


def test_running_a_date_again_replaces_it_and_keeps_the_replaced_run(store, tmp_path):
    out = tmp_path / "out"
    publish(store, "first", ["recommendations", "similar_items"])
    publish(store, "second")
    assert runs_through_manifest(out) == runs_in_folders(out) == whole("second")
    assert list(pd.read_parquet(out / "_runs/first/recommendations").run_id) == ["first"] * 3
    assert sorted(pd.read_parquet(out / "runs").run_id) == ["first", "second"]


def test_a_second_run_at_the_same_time_is_refused_and_the_lock_is_freed(store, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3)
    with store.lock(), pytest.raises(OutputBusyError):
        publish(store, "second")
    publish(store, "third")
    assert runs_in_folders(tmp_path / "out") == whole("third")


def test_the_lease_of_a_killed_run_expires(store, tmp_path, monkeypatch):
    store.write("_leases/killed", b"")
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    with store.lock():
        assert isinstance(store, storage.LocalStorage) or not store.exists("_leases/killed")


@pytest.mark.parametrize("recovers_itself", [True, False], ids=["failed", "killed"])
def test_a_run_that_stops_at_any_write_leaves_one_whole_run(spark, tmp_path, monkeypatch, recovers_itself):
    def write_table(self, frame, name, **constants):
        (self.folder / name).mkdir(parents=True)
        for part, rows in enumerate((1, 2)):
            pd.DataFrame({"run_id": [name.split("/")[1]] * rows}).to_parquet(self.folder / name / f"{part}.parquet")

    monkeypatch.setattr(storage.LocalStorage, "write_table", write_table)
    out, new_tables = tmp_path / "out", ("recommendations", "similar_items")
    store = storage.open_storage(spark, str(out))
    for stop_at in count():
        shutil.rmtree(out, ignore_errors=True)
        publish(store, "old")
        calls = count()

        def stopping(action, calls=calls, stop_at=stop_at):
            def act(*arguments, **named):
                call = next(calls)
                if call == stop_at or (call > stop_at and not recovers_itself):
                    raise Killed
                return action(*arguments, **named)

            return act

        with monkeypatch.context() as patch:
            for name in ("write", "write_table", "copy_table", "rename", "delete"):
                patch.setattr(store, name, stopping(getattr(store, name)))
            try:
                publish(store, "new", new_tables)
                break
            except Killed:
                pass
        seen = runs_through_manifest(out)
        assert seen in (whole("old"), whole("new", new_tables))
        assert all(runs in (["old"] * 3, ["new"] * 3) for runs in runs_in_folders(out).values())
        if not recovers_itself:
            publish(store, "next", day="2023-01-01")
        assert runs_in_folders(out) == seen
        runs = pd.read_parquet(out / "runs")
        assert ("new" in set(runs[runs.status == "published"].run_id)) == (seen != whole("old"))
    assert stop_at > 10


@pytest.mark.parametrize("store", ["hadoop"], indirect=True)
def test_a_run_that_has_lost_its_lease_leaves_the_next_run_alone(store):
    stalled = publication.publishing(Output(store, Folders(store)), Entry("stalled", DAY, "run"), RunRecord())
    with store.lock():
        stalled.__enter__()
        other = storage.open_storage(store.spark, store.root)
        other.delete("_leases")
        other.write(publication.JOURNAL, b"the next run's")
        with pytest.raises(OutputBusyError):
            stalled.__exit__(None, None, None)
    assert store.read(publication.JOURNAL) == b"the next run's"
    assert not store.exists("current.json")


def test_a_run_that_has_lost_its_lock_cannot_touch_the_work_of_the_one_that_resumes_it(store, tmp_path):
    other, rows = storage.open_storage(store.spark, store.root), store.spark.range(3)
    with store.lock():
        stalled = Workspace(store, "stalled", "key")
        stalled.write("rows", rows)
        stalled.record("rows", [])
        for name in ("_leases", "_lock"):
            other.delete(name)
        with other.lock():
            resumed = Workspace(other, "next", "key")
            assert resumed.is_resumed
            assert resumed.read("rows").count() == 3
            before = sorted((tmp_path / "out/_work").rglob("*"))
            for change in (
                lambda: stalled.write("more", rows),
                lambda: stalled.record("more", []),
                stalled.clear,
                lambda: store.rename("_work/next", "elsewhere"),
            ):
                with pytest.raises(OutputBusyError, match="lost its lock"):
                    change()
            stalled.delete(Kept("rows", None, None))
            finish_deleting()
            assert sorted((tmp_path / "out/_work").rglob("*")) == before
            # Tasks that were already running write where their own run has its work, and the next run does not.
            resumed.write("more", rows)
            assert other.children("_work/next") == ["more.blocks", "run.json"]
            resumed.clear()
            assert not other.exists("_work")


@pytest.mark.parametrize("left", [None, b""])
def test_a_lost_manifest_is_rebuilt_from_the_runs(store, tmp_path, left):
    publish(store, "first", ["recommendations", "similar_items", "model"])
    publish(store, "features", ["coverage"], command="features")
    publish(store, "bad", day="2024-01-02")
    publish(store, "restored", command="rollback")
    publish(store, "cleaned", ["coverage"], command="exclude")
    output = Output(store, Folders(store))
    whole = output.manifest()
    store.delete("current.json") if left is None else store.write("current.json", left)
    assert output.manifest() == whole
    with pytest.raises(ZeroDivisionError), publication.publishing(output, Entry("failed", DAY, "run"), RunRecord()):
        raise ZeroDivisionError
    assert Manifest.read(store) == whole


def test_runs_without_a_manifest_or_records_are_not_taken_for_a_new_output(spark, tmp_path):
    store = storage.open_storage(spark, str(tmp_path))
    publish(store, "20240101T040000-0123abcd")
    for name in ("current.json", "runs"):
        store.delete(name)
    with pytest.raises(InputError, match="cannot be rebuilt"):
        publish(store, "next", day="2024-01-02")


def test_a_folder_that_no_run_wrote_is_never_replaced(spark, tmp_path):
    foreign = tmp_path / "fallback" / f"run_date={DAY}" / "mine.txt"
    foreign.parent.mkdir(parents=True)
    foreign.write_text("mine")
    with pytest.raises(InputError, match="Move it away"):
        publish(storage.open_storage(spark, str(tmp_path)), "first")
    assert foreign.read_text() == "mine"


def test_a_newer_format_is_refused(spark, tmp_path):
    (tmp_path / "current.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade sparkugc"):
        Manifest.read(storage.open_storage(spark, str(tmp_path)))


def test_the_latest_tables_are_the_last_whole_run_with_later_stages_and_features():
    steps = [
        (Entry("features", "2024-01-01", "features"), ["coverage", "popularity"]),
        (Entry("factors", "2024-01-02", "run"), ["popularity", "user_vectors", "recommendations", "model"]),
        (Entry("counts", "2024-01-03", "run"), ["popularity", "recommendations", "similar_items", "model"]),
        (Entry("lists", "2024-01-04", "recommend"), ["recommendations"]),
        (Entry("older", "2023-12-01", "run"), ["cooccurrence", "recommendations", "model"]),
        (Entry("older features", "2024-01-01", "features"), ["coverage"]),
        (Entry("later features", "2024-03-01", "features"), ["role_similarity"]),
        (Entry("study", "2024-02-01", "evaluate"), ["evaluation"]),
    ]
    manifest = Manifest()
    for run, tables in steps:
        manifest = manifest.after(run, tables)
    assert {table: entry.run_id for table, entry in manifest.latest().items()} == {
        "coverage": "older features", "evaluation": "study", "role_similarity": "later features",
        "popularity": "counts", "model": "counts", "recommendations": "lists",
    }  # fmt: skip
    assert manifest.current.run_id == "lists"
    assert manifest.newest("model", "2024-01-02").run_id == "factors"
