"""What the job assumes of the systems around it. tests/system has those that need a server or a jar."""

import importlib.metadata
import sys
from types import SimpleNamespace

import duckdb
import numpy as np
import pytest
from commands import command, latest
from logs import forum
from pyspark import SparkConf

from sparkugc import Community, InputError
from sparkugc.config.loading import load_settings, parse_settings
from sparkugc.config.secrets import redact
from sparkugc.engine.blocks import Block
from sparkugc.engine.connectors import session_defaults
from sparkugc.engine.engine import Shared
from sparkugc.engine.jvm import hadoop_path
from sparkugc.engine.session import start_spark, task_slots
from sparkugc.output.storage import HadoopStorage, open_storage
from sparkugc.pipeline import executors
from sparkugc.retrieval import approximate


@pytest.mark.parametrize(
    ("query", "needs_metastore"),
    [
        ("SELECT * FROM site.events", True),
        ("SELECT * FROM parquet.`/a` JOIN `site`.`users` USING (user_id)", True),
        ("SELECT * FROM parquet.`/a` a, users", True),
        ("TABLE events", True),
        ("SELECT * FROM (SELECT * from Parquet.`/a`) JOIN csv.`/b` USING (user_id)", False),
        ("SELECT * FROM VALUES (1, 2) AS t(user_id, item_id)", False),
    ],
)
def test_a_query_on_a_table_switches_the_metastore_on(query, needs_metastore):
    defaults = session_defaults(parse_settings({"input": {"interactions": {"query": query}}}))
    assert ("hive" in defaults.values()) == needs_metastore


def test_a_port_and_a_kerberos_name_are_no_password(tmp_path):
    (conf := tmp_path / "conf.toml").write_text("input.interactions.path = 'log'")
    path = "hdfs://nn:8020/user/alice@CORP.COM/x"
    assert load_settings(conf, [f"output.path={path}"]).output.path == redact(path) == path
    for secret in ("s3a://key:12/secret@bucket/x", "ftp://alice:8020secret@host/x"):
        with pytest.raises(InputError, match="holds a password"):
            load_settings(conf, [f"output.path={secret}"])


def test_spark_connect_is_refused_by_name(monkeypatch):
    remote = type("SparkSession", (), {"__module__": "pyspark.sql.connect.session"})()
    with pytest.raises(InputError, match="Spark Connect"):
        Community(spark=remote)
    with pytest.raises(InputError, match="Spark Connect"):
        start_spark({"spark.api.mode": "connect"})
    monkeypatch.setenv("SPARK_REMOTE", "sc://127.0.0.1")
    with pytest.raises(InputError, match="Spark Connect"):
        start_spark({})


@pytest.mark.parametrize(
    ("properties", "slots"),
    [
        ({}, 2),
        ({"executor.instances": 5, "executor.cores": 4, "task.cpus": 2}, 10),
        ({"dynamicAllocation.enabled": "true", "dynamicAllocation.maxExecutors": 6, "executor.cores": 4}, 24),
        ({"dynamicAllocation.enabled": "true"}, 64),
    ],
)
def test_executors_that_have_yet_to_come_count(properties, slots):
    conf = SparkConf(loadDefaults=False).setAll([(f"spark.{name}", str(value)) for name, value in properties.items()])
    context = SimpleNamespace(getConf=lambda: conf, master="yarn", defaultParallelism=2)
    assert task_slots(SimpleNamespace(sparkContext=context, conf=conf)) == slots


def test_check_takes_faiss_under_any_name(monkeypatch):
    def version(name):
        return importlib.metadata.version("condas-own" if "faiss" in name else name)

    monkeypatch.setattr(executors, "version", version)
    assert executors._describe_environment()["faiss"] == "present"


def test_check_tries_the_output_and_leaves_nothing(spark, tmp_path):
    for storage in (
        open_storage(spark, f"{tmp_path}/a"),
        HadoopStorage(spark, *hadoop_path(spark, f"{tmp_path}/b")[::-1]),
    ):
        storage.check_writable()
    assert not list(tmp_path.iterdir())
    # Not even root can write there.
    with pytest.raises(InputError, match="cannot write to /proc"):
        open_storage(spark, "/proc/lists").check_writable()


@pytest.mark.parametrize(("platform", "has_index"), [("linux", True), ("darwin", False)])
def test_on_macos_no_task_loads_faiss(monkeypatch, platform, has_index):
    monkeypatch.setattr(approximate, "sys", SimpleNamespace(platform=platform))
    if not has_index:
        monkeypatch.setitem(sys.modules, "faiss", None)
    vectors, marks = np.random.default_rng(0).random((1200, 4), np.float32), np.ones(1200, bool)
    items = {"item": np.arange(1200), "vector": vectors, "bias": vectors[:, 0], "shown": marks, "scored": marks}
    tried = Block(0, "tried", 0, {"vector": vectors[:8], "length": np.ones(8, int), "item": np.arange(8)})
    made = approximate._index(Shared([lambda: [tried]]), 5, 1, 0, [Block(0, "items", 0, items)])
    assert ("index" in {block.kind for block in made}) == has_index


@pytest.mark.slow
def test_duckdb_gets_the_current_lists_also_after_a_rollback(spark, tmp_path):
    conf, out = forum(users=12, days=4, events_a_day=40).write(tmp_path, "[model]\nname = 'trending'"), tmp_path / "out"
    assert command("run", conf, date="2023-12-30") == 0
    first = latest(out, "fallback").run_id[0]
    assert command("run", conf, date="2023-12-31") == command("rollback", conf, "--to", first) == 0
    found = duckdb.sql(
        f"""SET VARIABLE files = (SELECT ['{out}/' || file FOR file IN tables.recommendations.files]
        FROM '{out}/current.json');
        SELECT user_id, rank, item_id FROM read_parquet(getvariable('files')) ORDER BY ALL"""
    )
    assert found.fetchall() == list(latest(out, "recommendations")[found.columns].itertuples(index=False, name=None))
