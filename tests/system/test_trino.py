"""A real Trino reads the catalog's tables, through a Hive metastore server from Spark's own jars."""

import json
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import pyspark
import pytest
from commands import command, latest
from logs import forum
from processes import ENVIRONMENT, QUICK_JVM, ROOT, free_port, is_listening, running, wait_until

from sparkugc.engine.connectors import DELTA_PROPERTIES
from sparkugc.engine.session import start_spark
from sparkugc.engine.versions import spark_line

TRINO = ROOT / "build/trino"
JAVA = TRINO / "lib/jvm/bin/java"


@pytest.fixture(scope="module")
def metastore(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("metastore"), free_port()
    properties = {
        "datanucleus.schema.autoCreateAll": "true",
        "hive.metastore.schema.verification": "false",
        # Hive's own would need a jar that Spark lacks.
        "log4j.configurationFile": ROOT / "sparkugc/engine/log4j2.properties",
        "hive.metastore.warehouse.dir": f"file:{folder}/warehouse",
    }
    server = [JAVA, *QUICK_JVM.split(), *(f"-D{name}={value}" for name, value in properties.items())]
    server += ["-cp", f"{Path(pyspark.__file__).parent}/jars/*", "org.apache.hadoop.hive.metastore.HiveMetaStore"]
    with running([*server, "-p", port], folder / "log", cwd=folder) as process:
        wait_until(lambda: is_listening(port) or process.poll())
        assert process.poll() is None, (folder / "log").read_text()[-3000:]
        yield f"thrift://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def spark(metastore, tmp_path_factory):
    return start_spark(
        {
            "spark.jars": ",".join(map(str, (ROOT / "build/jars" / spark_line()).glob("*.jar"))),
            "spark.driver.extraJavaOptions": QUICK_JVM,
            "spark.databricks.delta.snapshotPartitions": "1",
            "spark.sql.catalogImplementation": "hive",
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
            "spark.hadoop.hive.metastore.uris": metastore,
            **DELTA_PROPERTIES,
        }
    )


@pytest.fixture(scope="module")
def trino(metastore, tmp_path_factory):
    """A function from a query to its rows."""
    folder, port, home = tmp_path_factory.mktemp("trino"), free_port(), TRINO / "opt/trino-server"
    files = {
        "etc/config.properties": f"http-server.http.port={port}\ndiscovery.uri=http://127.0.0.1:{port}\n"
        f"plugin.dir={folder}/plugins",
        "etc/node.properties": "node.environment=test\nnode.bind-ip=127.0.0.1\nnode.internal-address=127.0.0.1",
        "etc/jvm.config": "\n".join(["-Xmx2g", "-Djdk.attach.allowAttachSelf=true", *QUICK_JVM.split()]),
        "etc/catalog/parquet.properties": f"connector.name=hive\nhive.metastore.uri={metastore}",
        "etc/catalog/delta.properties": f"connector.name=delta_lake\nhive.metastore.uri={metastore}",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "plugins").mkdir()
    for plugin in ("hive", "delta-lake"):
        (folder / "plugins" / plugin).symlink_to(home / "plugin" / plugin)

    def query(text):
        request, rows = Request(f"http://127.0.0.1:{port}/v1/statement", text.encode(), {"X-Trino-User": "test"}), []
        while request:
            answer = json.load(urlopen(request))
            assert "error" not in answer, answer["error"]["message"]
            request, rows = answer.get("nextUri"), rows + answer.get("data", [])
        return rows

    launcher = [sys.executable, home / "bin/launcher.py", "run", f"--etc-dir={folder}/etc", f"--data-dir={folder}"]
    environment = ENVIRONMENT | {"PATH": f"{JAVA.parent}:{ENVIRONMENT['PATH']}"}
    with running(launcher, log := folder / "log", env=environment) as process:
        wait_until(lambda: "SERVER STARTED" in log.read_text() or process.poll(), 300)
        assert process.poll() is None, log.read_text()[-3000:]
        yield query


@pytest.mark.parametrize("table_format", ["parquet", "delta"])
def test_trino_gets_the_current_lists_and_every_date(spark, trino, tmp_path, table_format):
    conf, out = forum(users=12, days=4, events_a_day=40).write(tmp_path, "[model]\nname = 'trending'"), tmp_path / "out"
    settings, schema = (
        {"output__format": table_format, "output__database": f"in_{table_format}"},
        f"{table_format}.in_{table_format}",
    )
    runs = []
    for day in ("2023-12-30", "2023-12-31"):
        assert command("run", conf, date=day, **settings) == 0
        runs.append([day, latest(out, "fallback").run_id[0]])
        found = trino(f"SELECT user_id, rank, item_id FROM {schema}.latest_recommendations ORDER BY 1, 2")
        assert found == latest(out, "recommendations")[["user_id", "rank", "item_id"]].values.tolist()
        assert trino(f"SELECT DISTINCT run_date, run_id FROM {schema}.latest_fallback") == runs[-1:]
    assert trino(f"SELECT DISTINCT run_date, run_id FROM {schema}.recommendations ORDER BY 1") == runs
