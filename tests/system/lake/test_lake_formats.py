"""Parquet, Delta and Iceberg tables, in folders and in catalogs."""

import json
import subprocess

import duckdb
import pytest
from commands import command, latest
from lake import DAYS, ICEBERG, LOG, TABLE_NAMES, configuration
from processes import ROOT

from sparkugc.config.loading import load_settings
from sparkugc.output import storage, table_formats, table_writers
from sparkugc.output.manifest import Manifest
from sparkugc.output.output import open_output
from sparkugc.output.query import query_tables


@pytest.mark.parametrize(
    ("table_format", "place"),
    [
        ("parquet", {"database": "plain"}),
        ("parquet", {"path": "s3a://lake/plain"}),
        ("delta", {"path": "it's {here}"}),
        ("delta", {"database": "deltas", "path": "s3a://lake/deltas"}),
        pytest.param("iceberg", {"path": "s3a://lake/icebergs"}, marks=ICEBERG),
        pytest.param("iceberg", {"database": "ice.lists"}, marks=ICEBERG),
    ],
)
def test_each_format_and_place_takes_nights_a_failure_a_rollback_and_retention(
    spark, tmp_path, monkeypatch, capsys, table_format, place
):
    monkeypatch.chdir(tmp_path)
    place = {
        key: f"{tmp_path}/{value}" if key == "path" and ":" not in value else value for key, value in place.items()
    }
    conf, database = configuration(tmp_path, format=table_format, **place), place.get("database")

    def by_date():
        name = (
            f"{database}.recommendations"
            if database
            else f"{place['path']}/recommendations".replace("{", r"\{" if table_format == "parquet" else "{")
        )
        table = spark.table(name) if database else spark.read.format(table_format).load(name)
        return {str(day): run for day, run in sorted(table.select("run_date", "run_id").distinct().collect())}

    def served():
        output = open_output(spark, load_settings(conf))
        entry = json.loads(output.storage.read("current.json"))["tables"]["recommendations"]
        assert ("snapshot" in entry) == (table_format != "parquet")
        if database:
            assert [
                row.run_id
                for row in spark.table(f"{database}.latest_recommendations").select("run_id").distinct().collect()
            ] == [entry["run_id"]]
        return entry["run_id"]

    assert command("run", conf, date=DAYS[0]) == 0
    first = served()
    assert command("run", conf, date=DAYS[1], recommend__explain="true") == 0
    second = served()
    with monkeypatch.context() as patch:
        patch.setattr(Manifest, "write", lambda *arguments: 1 / 0)
        assert command("run", conf, date=DAYS[1]) == 1
    assert (by_date(), served()) == ({DAYS[0]: first, DAYS[1]: second}, second)

    assert command("rollback", conf, "--to", first, output__keep_days=1) == 0
    assert by_date()[DAYS[0]] == served() != first
    (tmp_path / "excluded.csv").write_text("user_id\n7\n")
    retention = {"date": DAYS[2], "output__keep_days": 1, "input__excluded_users__path": tmp_path / "excluded.csv"}
    # These have chosen their files, as a query has that is under way.
    both = (
        query_tables(open_output(spark, load_settings(conf)), f"SELECT user_id FROM {name}") for name in TABLE_NAMES
    )
    queries = {(rows := frame.rdd): rows.count() for frame in both}
    assert command("run", conf, **retention) == 0
    assert by_date() == {DAYS[2]: served()}
    if table_format != "parquet":
        assert {rows: rows.count() for rows in queries} == queries
        assert min(queries.values()) > 0
    monkeypatch.setattr(table_formats, "QUERY_HOURS", 0)
    assert command("run", conf, **retention) == 0
    capsys.readouterr()
    assert (
        command(
            "sql",
            conf,
            "SELECT count_if(status = 'published'), count(*), (SELECT count(*) FROM fallback) FROM runs",
            "--format",
            "csv",
        )
        == 0
    )
    assert capsys.readouterr().out.split()[-1] == "5,6,3"

    output = open_output(spark, load_settings(conf))
    folders = {output.storage.root, *([output.table_writer.catalog.location()] if database else [])}
    files = spark.read.options(recursiveFileLookup=True, pathGlobFilter="*.parquet").schema("user_id long")
    stored = files.parquet(*(folder.replace("{", r"\{").replace("}", r"\}") for folder in folders))
    assert {row.user_id for row in stored.where("user_id IN (7, 8)").collect()} == {8}
    if place == {"database": "plain"}:
        pattern = output.storage.folder / "recommendations/*/*.parquet"
        assert duckdb.execute("SELECT DISTINCT run_id FROM read_parquet(?)", [str(pattern)]).fetchall() == [(served(),)]


@pytest.mark.parametrize("table_format", ["delta", pytest.param("iceberg", marks=ICEBERG)])
def test_input_tables_are_read_without_their_deleted_rows(spark, tmp_path, capsys, table_format):
    name = {"delta": "default.events", "iceberg": "ice.site.events"}[table_format]
    spark.read.parquet(str(configuration(tmp_path).with_name("events.parquet"))).writeTo(name).using(
        table_format
    ).create()
    spark.sql(f"DELETE FROM {name} WHERE user_id = 7")
    path = spark.sql(f"DESCRIBE EXTENDED {name}").where("col_name = 'Location'").head().data_type
    conf, rows = configuration(tmp_path, path=str(tmp_path / "out")), (LOG.events.user_id != 7).sum()
    for source in ({"table": name}, {"path": path, "format": table_format}):
        assert command("check", conf, **{f"input__interactions__{key}": value for key, value in source.items()}) == 0
        assert f"{rows:,} input_rows" in capsys.readouterr().out
    assert command("check", conf, input__interactions__path=path) == 2
    assert f'format = "{table_format}"' in capsys.readouterr().err


def test_someone_elses_table_is_never_replaced(spark, tmp_path, capsys):
    spark.sql("CREATE DATABASE theirs")
    spark.sql("CREATE TABLE theirs.fallback USING parquet AS SELECT 1 AS mine")
    assert command("run", configuration(tmp_path, database="theirs")) == 2
    assert "no run wrote it" in capsys.readouterr().err
    assert spark.table("theirs.fallback").head().mine == 1


def test_a_trial_with_a_path_of_its_own_does_not_take_over_the_live_database(spark, tmp_path, capsys):
    conf = configuration(tmp_path, database="live", path=str(tmp_path / "live"))
    assert command("run", conf) == 0
    assert command("run", conf, output__path=tmp_path / "trial", input__interactions__sample_users=0.5) == 2
    assert "holds the tables of another output" in capsys.readouterr().err
    assert not (tmp_path / "trial").exists()


def test_delta_takes_a_short_retention_from_its_first_night_and_a_lost_manifest_is_rebuilt(spark, tmp_path):
    conf = configuration(tmp_path, format="delta", path="s3a://lake/short", keep_days=2)
    assert command("run", conf, date=DAYS[0]) == 0
    (store := storage.open_storage(spark, "s3a://lake/short")).delete("current.json")
    assert command("run", conf, date=DAYS[1]) == 0
    assert list(json.loads(store.read("current.json"))["dates"]) == DAYS[:2]


@pytest.mark.parametrize("table_format", ["parquet", "delta"])
def test_an_earlier_releases_view_of_the_latest_lists_becomes_a_table(spark, tmp_path, monkeypatch, table_format):
    conf, name = (
        configuration(tmp_path, format=table_format, database=f"old_{table_format}"),
        f"old_{table_format}.latest_fallback",
    )
    with monkeypatch.context() as patch:
        patch.setattr(table_writers, "LIST_TABLES", {})
        assert command("run", conf, date=DAYS[0]) == 0
    assert spark.catalog.getTable(name).tableType == "VIEW"
    before = spark.table(name).schema
    assert command("run", conf, date=DAYS[1]) == 0
    assert spark.catalog.getTable(name).tableType != "VIEW"
    assert (spark.table(name).dtypes, str(spark.table(name).head().run_date)) == (
        spark.createDataFrame([], before).dtypes,
        DAYS[1],
    )


def test_duckdb_gets_the_current_lists_from_delta(spark, tmp_path):
    conf = configuration(tmp_path, format="delta", path=str(out := tmp_path / "out"), keep_days=6)
    for day in DAYS[:2]:
        assert command("run", conf, date=day) == 0
    (extension,) = (ROOT / "build/duckdb").rglob("delta.duckdb_extension")
    query = f"""LOAD '{extension}'; SELECT user_id, rank, item_id FROM delta_scan('{out}/recommendations')
    WHERE run_date = (SELECT tables.recommendations.run_date FROM '{out}/current.json') ORDER BY ALL"""
    program = "import duckdb, json, sys; print(json.dumps(duckdb.execute(sys.argv[1]).fetchall()))"
    found = json.loads(subprocess.check_output([ROOT / "build/duckdb/bin/python", "-c", program, query]))
    assert found == latest(out, "recommendations")[["user_id", "rank", "item_id"]].values.tolist()
