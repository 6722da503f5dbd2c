import logging

import pytest


@pytest.fixture(autouse=True)
def restore_logging():
    """The command takes over the package's logger."""
    yield
    logger = logging.getLogger("sparkugc")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def spark():
    pytest.importorskip("pyspark")
    from sparkugc.engine.session import start_spark

    return start_spark(
        {
            "spark.master": "local[2]",
            "spark.driver.memory": "2g",
            "spark.sql.shuffle.partitions": "2",
            # Tiny inputs never repay the optimising compiler.
            "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=400m",
        }
    )


@pytest.fixture
def as_a_large_log(monkeypatch):
    """A few hundred events then take several partitions, and several groups of the catalogue.

    As on a cluster, temporary results stay in the executors.
    """
    from sparkugc.engine.stores import Store

    monkeypatch.setattr("sparkugc.engine.spark.temporary_store", lambda spark: Store())
    monkeypatch.setattr("sparkugc.data.log.WORK_IN_ONE_TASK", 0)
    monkeypatch.setattr("sparkugc.retrieval.catalogue.GROUP_BYTES", 1)
