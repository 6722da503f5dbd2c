"""One session with the real jars of Delta, Iceberg and the Hive metastore, and a real S3 server."""

import json

import pytest
from lake import HAS_ICEBERG, JARS, SECRET
from processes import QUICK_JVM, ROOT, finish, free_port, is_listening, running, wait_until

from sparkugc.engine.connectors import DELTA_PROPERTIES, S3_PROPERTIES
from sparkugc.engine.session import start_spark


@pytest.fixture(scope="session")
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


@pytest.fixture(scope="session")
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
