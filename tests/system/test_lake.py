"""Delta, Iceberg, the Hive metastore and S3, through their real jars and a real S3 server."""

import json
import shutil
import subprocess
import sys

import duckdb
import pytest
import tomli_w
from commands import command, latest, run_on
from logs import forum
from processes import QUICK_JVM, ROOT, finish, free_port, is_listening, running, wait_until
from traces import delete_from_input, erased, named_log, traces

from sparkugc.config.loading import load_settings
from sparkugc.engine.connectors import DELTA_PROPERTIES, S3_PROPERTIES
from sparkugc.engine.jvm import hadoop_path
from sparkugc.engine.session import start_spark
from sparkugc.engine.versions import PACKAGES, spark_line
from sparkugc.output import storage, table_formats, table_writers
from sparkugc.output.manifest import Manifest
from sparkugc.output.output import open_output
from sparkugc.output.query import query_tables

BRIEF = "[model]\nname = 'popularity'\n[recommend]\ntop_n = 3"
DAYS = ["2023-12-29", "2023-12-30", "2023-12-31"]
LOG = forum(users=30, days=8, posts_a_day=6, events_a_day=60)
JARS = sorted(map(str, (ROOT / "build/jars" / spark_line()).glob("*.jar")))
TABLE_NAMES = ("recommendations", "latest_recommendations")
SECRET = "correct-horse-battery"
HAS_ICEBERG = spark_line() in PACKAGES["iceberg"]
ICEBERG = pytest.mark.skipif(not HAS_ICEBERG, reason="Iceberg has no build for this Spark")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """Spark's properties for a SeaweedFS server that has the bucket `lake`."""
    folder = tmp_path_factory.mktemp("s3")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "test-access", "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    weed = ROOT / "build/seaweedfs/bin/weed"
    server = [
        weed,
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={folder}",
        f"-s3.config={folder}/s3.json",
    ]
    server += [
        "-master.volumeSizeLimitMB=64",
        "-volume.max=100",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with running(server, folder / "server.log", cwd=folder):
        wait_until(lambda: is_listening(ports["s3.port"]))
        (folder / "commands").write_text("s3.bucket.create -name lake\n")
        master = f"-master=127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
        with (folder / "commands").open() as commands:
            finish([weed, "shell", master], folder / "shell.log", stdin=commands, cwd=folder)
        yield {
            "spark.hadoop.fs.s3a.endpoint": f"http://127.0.0.1:{ports['s3.port']}",
            "spark.hadoop.fs.s3a.endpoint.region": "us-east-1",
            "spark.hadoop.fs.s3a.path.style.access": "true",
            "spark.hadoop.fs.s3a.aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
            "spark.hadoop.fs.s3a.access.key": "test-access",
            "spark.hadoop.fs.s3a.secret.key": SECRET,
        }


@pytest.fixture(scope="module")
def spark(s3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("warehouse")
    iceberg_catalog = {
        "spark.sql.catalog.ice": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.ice.type": "hadoop",
        "spark.sql.catalog.ice.warehouse": f"{folder}/ice",
    }
    # As Nessie's tables are.
    iceberg_catalog |= {name.replace(".ice", ".nogc"): value for name, value in iceberg_catalog.items()}
    iceberg_catalog["spark.sql.catalog.nogc.table-override.gc.enabled"] = "false"
    return start_spark(
        {
            "spark.jars": ",".join(JARS),
            "spark.sql.shuffle.partitions": "2",
            "spark.driver.extraJavaOptions": f"{QUICK_JVM} -Dderby.system.home={folder}",
            "spark.databricks.delta.snapshotPartitions": "1",
            "spark.sql.catalogImplementation": "hive",
            "spark.sql.warehouse.dir": f"{folder}/hive",
            **(iceberg_catalog if HAS_ICEBERG else {}),
            **DELTA_PROPERTIES,
            **S3_PROPERTIES,
            **s3,
        }
    )


def configuration(folder, **output):
    conf = LOG.write(folder, BRIEF)
    conf.write_text(
        conf.read_text().partition("[output]")[0]
        + "[output]\n"
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in output.items())
    )
    return conf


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


@pytest.mark.parametrize("table_format", ["delta", pytest.param("iceberg", marks=ICEBERG)])
def test_a_refresh_reads_the_new_rows_of_a_table(spark, tmp_path, table_format):
    name, out = {"delta": "default.growing", "iceberg": "ice.site.growing"}[table_format], tmp_path / "out"
    conf, source = configuration(tmp_path, path=str(out)), {"input__interactions__table": name}
    events = spark.read.parquet(str(conf.with_name("events.parquet")))
    events.where(is_old := f"timestamp < '{DAYS[0]}T00:00:00Z'").writeTo(name).using(table_format).create()
    assert command("run", conf, date=DAYS[0], **source) == 0
    events.where(f"NOT {is_old}").writeTo(name).append()
    assert command("refresh", conf, "--at", f"{DAYS[0]}T12:00", **source) == 0
    record, seen = run_on(out, DAYS[0]), LOG.events[LOG.events.timestamp < f"{DAYS[0]}T12:00Z"]
    assert record.input_rows - record.later_events < record.events == len(seen)
    assert latest(out, "recommendations").merge(seen).empty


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


def test_a_store_or_a_metastore_that_is_down_gives_status_1_in_a_few_lines(s3, tmp_path):
    closed = f"127.0.0.1:{free_port()}"
    impatient = {
        "spark.jars": ",".join(JARS),
        "spark.driver.extraJavaOptions": QUICK_JVM,
        "spark.hadoop.fs.s3a.endpoint": f"http://{closed}",
        "spark.hadoop.fs.s3a.attempts.maximum": "1",
        "spark.hadoop.fs.s3a.retry.limit": "1",
        "spark.hadoop.hive.metastore.uris": f"thrift://{closed}",
        "spark.hadoop.hive.metastore.connect.retries": "1",
    }
    conf = configuration(tmp_path, path=str(tmp_path / "out"))
    conf.write_text(conf.read_text() + tomli_w.dumps({"spark": s3 | impatient}))
    for setting in ("input.items.path=s3a://lake/items", "input.items.table=site.items", "output.database=lists"):
        log = tmp_path / "log"
        with running([sys.executable, "-m", "sparkugc", "run", conf, "--set", setting], log, cwd=tmp_path) as job:
            assert job.wait() == 1, log.read_text()[-3000:]
        told = log.read_text().partition("sparkugc: ")[2]
        assert ("did not answer" in told, len(told.splitlines())) == (True, 3), log.read_text()[-3000:]


def test_on_s3_files_are_committed_without_a_copy(spark):
    store = storage.open_storage(spark, "s3a://lake/committed")
    store.write_table(spark.range(3), "rows")
    assert json.loads(store.read("rows/_SUCCESS"))["committer"] == "magic"
    assert store.read_table("rows").count() == 3


@pytest.mark.parametrize("table_format", ["parquet", "delta"])
def test_an_earlier_releases_view_of_the_latest_lists_becomes_a_table(spark, tmp_path, monkeypatch, table_format):
    conf, name = (
        configuration(tmp_path, format=table_format, database=f"old_{table_format}"),
        f"old_{table_format}.latest_fallback",
    )
    with monkeypatch.context() as patch:
        for module in (table_formats, table_writers):
            patch.setattr(module, "LIST_TABLES", {})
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


@ICEBERG
def test_an_iceberg_catalog_that_forbids_deleting_files_takes_retention_and_an_erasure(spark, tmp_path, capsys):
    conf = configuration(tmp_path, format="iceberg", database="nogc.branched", path=str(tmp_path / "out"), keep_days=1)
    assert command("run", conf, date=DAYS[0], recommend__creators=2) == command("run", conf, date=DAYS[1]) == 0
    assert command("erase", conf, **erased(tmp_path, 7)) == 0
    assert "stay until the catalog collects them" in capsys.readouterr().err
    assert spark.table("nogc.branched.latest_recommendations").where("user_id IN (7, 8)").count() in (1, 2, 3)
    assert "delete-after-commit" not in str(spark.sql("SHOW TBLPROPERTIES nogc.branched.fallback").collect())


def test_on_s3_a_rewritten_file_is_read_anew(spark):
    store = storage.open_storage(spark, "s3a://lake/rewritten")
    for rows in (1, 30, 5, 60):
        store.write("runs/record.parquet", LOG.events[["user_id"]].head(rows).to_parquet())
        assert len(store.read_table("runs").collect()) == rows


def test_on_s3_a_live_run_refuses_a_second_and_a_killed_one_does_not(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LEASE_SECONDS", 6)
    conf, store = configuration(tmp_path, path="s3a://lake/locked"), storage.open_storage(spark, "s3a://lake/locked")
    with store.lock():
        assert command("features", conf) == 1
    store.write("_leases/killed", b"")
    assert command("features", conf) == 0
    assert store.exists("popularity/run_date=2024-01-01/_SUCCESS")


def test_the_bare_command_sets_up_delta_and_the_metastore_and_tells_no_secret(s3, tmp_path):
    conf = configuration(tmp_path, database="bare", format="delta", path="s3a://lake/bare")
    properties = s3 | {
        "spark.jars": ",".join(JARS),
        "spark.driver.extraJavaOptions": QUICK_JVM,
        "spark.databricks.delta.snapshotPartitions": "1",
    }
    conf.write_text(
        conf.read_text() + "[spark]\n" + "".join(f'"{key}" = "{value}"\n' for key, value in properties.items())
    )
    sparkugc = [sys.executable, "-m", "sparkugc"]
    printed = finish([*sparkugc, "run", conf, "--date", DAYS[0]], tmp_path / "run.log", cwd=tmp_path)
    printed += finish(
        [*sparkugc, "sql", conf, "SELECT status, settings FROM bare.latest_runs"], tmp_path / "sql.log", cwd=tmp_path
    )
    with running(
        [*sparkugc, "run", conf, "--set", f"spark.hadoop.fs.s3a.secret.key={SECRET}-wrong"],
        tmp_path / "wrong.log",
        cwd=tmp_path,
    ) as wrong:
        assert wrong.wait() == 2
    assert "published" in printed
    assert SECRET not in printed + (tmp_path / "wrong.log").read_text()


@pytest.mark.parametrize(
    ("table_format", "place"),
    [
        ("parquet", {"database": "fresh", "path": "s3a://lake/fresh"}),
        ("delta", {}),
        pytest.param("iceberg", {}, marks=ICEBERG),
    ],
)
def test_refreshes_replace_the_date_and_leave_no_old_files(spark, tmp_path, table_format, place):
    conf, files = configuration(tmp_path, format=table_format, **place or {"path": f"{tmp_path}/fresh"}), []
    settings = {"model__name": "blend", "input__items__category": "creator_id", "refresh__active_days": 0.2}
    assert command("run", conf, date=DAYS[2], **settings) == 0
    for hour in range(10, 15):
        assert command("refresh", conf, "--at", f"{DAYS[2]}T{hour}:00", **settings) == 0
        files.append(len(list((tmp_path / "fresh/recommendations").rglob("run_date=*/*.parquet"))))
    output = open_output(spark, load_settings(conf))
    manifest = output.manifest()
    for name in TABLE_NAMES:
        found = query_tables(output, f"SELECT run_id, count(*) FROM {name} GROUP BY run_id").collect()
        assert list(map(tuple, found)) == [(manifest.current.run_id, 90)]
    # An object store may go on showing an empty folder.
    stored = {run for run in output.storage.children("_runs") if output.storage.children(f"_runs/{run}/fallback")}
    assert stored == {manifest.latest()["model"].run_id, *manifest.refreshes[-2:]}
    assert files[-1] == files[-2] in ((0,) if place else (2, 3))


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
