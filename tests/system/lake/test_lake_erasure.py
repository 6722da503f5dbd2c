"""`erase` in each format and place."""

import shutil

import pytest
from commands import command
from lake import DAYS, ICEBERG, TABLE_NAMES, configuration
from traces import delete_from_input, erased, named_log, traces

from sparkugc.config.loading import load_settings
from sparkugc.engine.jvm import hadoop_path
from sparkugc.output.output import open_output
from sparkugc.output.query import query_tables


@ICEBERG
def test_an_iceberg_catalog_that_forbids_deleting_files_takes_retention_and_an_erasure(spark, tmp_path, capsys):
    conf = configuration(tmp_path, format="iceberg", database="nogc.branched", path=str(tmp_path / "out"), keep_days=1)
    assert command("run", conf, date=DAYS[0], recommend__creators=2) == command("run", conf, date=DAYS[1]) == 0
    assert command("erase", conf, **erased(tmp_path, 7)) == 0
    assert "stay until the catalog collects them" in capsys.readouterr().err
    assert spark.table("nogc.branched.latest_recommendations").where("user_id IN (7, 8)").count() in (1, 2, 3)
    assert "delete-after-commit" not in str(spark.sql("SHOW TBLPROPERTIES nogc.branched.fallback").collect())


@pytest.mark.parametrize(
    ("table_format", "place"),
    [
        ("parquet", {"path": "s3a://lake/erased"}),
        ("delta", {}),
        ("delta", {"database": "erased"}),
        pytest.param("iceberg", {}, marks=ICEBERG),
        pytest.param("iceberg", {"database": "ice.erased"}, marks=ICEBERG),
    ],
)
def test_an_erasure_that_stops_halfway_and_starts_again_leaves_no_byte(
    spark, tmp_path, monkeypatch, table_format, place
):
    log, place = named_log(), {"path": f"{tmp_path}/out"} | place
    conf = configuration(tmp_path, format=table_format, **place)
    log.events.to_parquet(tmp_path / "events.parquet")
    log.items.to_parquet(tmp_path / "items.parquet")
    for day in (*DAYS[1:], DAYS[2]):
        assert command("run", conf, date=day, feeds__all__top_n=2) == 0
    output = open_output(spark, load_settings(conf))

    def left():
        shutil.rmtree(copies := tmp_path / "copies", ignore_errors=True)
        for number, folder in enumerate(
            [output.storage.root, *([output.table_writer.catalog.location()] if "database" in place else [])]
        ):
            file_system, path = hadoop_path(spark, folder)
            if folder.startswith("s3a"):
                files = file_system.listFiles(path, True)
                while files.hasNext():
                    file = files.next().getPath()
                    file_system.copyToLocalFile(file, hadoop_path(spark, f"{copies}/{file.toUri().getPath()}")[1])
            else:
                shutil.copytree(path.toUri().getPath(), copies / str(number))
        return traces(copies, ["a-user", "a-post"])

    def others():
        query = "SELECT count(*) FROM {} WHERE user_id NOT LIKE 'a-%' AND item_id NOT LIKE 'a-%'"
        return [query_tables(output, query.format(name)).head()[0] for name in (*TABLE_NAMES, "feeds")]

    before, theirs = others(), f"{place.get('database')}.similar_items"
    for statement in ("CREATE TABLE {} USING {} AS SELECT 1", "INSERT INTO {} SELECT 2") if "database" in place else ():
        spark.sql(statement.format(theirs, table_format))
    assert {path.suffix for path in left()} >= {{"delta": ".json", "iceberg": ".avro"}.get(table_format, ".parquet")}
    delete_from_input(log, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(type(output.table_writer), "erase_history", lambda *arguments: 1 / 0)
        assert command("erase", conf, **erased(tmp_path)) == 1
    assert command("erase", conf, **erased(tmp_path)) == 0
    assert left() == []
    assert others() == before
    if "database" in place:
        history = f"DESCRIBE HISTORY {theirs}" if table_format == "delta" else f"TABLE {theirs}.snapshots"
        assert spark.sql(history).count() == 2
    assert (
        command("rollback", conf, "--to", output.manifest().dates[DAYS[1]]["fallback"].run_id, **erased(tmp_path)) == 0
    )
    assert left() == []
