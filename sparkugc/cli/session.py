"""The Spark session of a command."""

from collections.abc import Sequence

from pyspark.sql import SparkSession

from sparkugc.config.schema import Settings
from sparkugc.engine.connectors import session_defaults
from sparkugc.engine.probes import start_workers
from sparkugc.engine.session import start_spark
from sparkugc.pipeline.export import servers

# What the tasks of a command import.
FOR_ANY_TASK = ("sparkugc.engine.workers",)
FOR_RANKING = (*FOR_ANY_TASK, "sparkugc.data.build", "sparkugc.models.registry", "sparkugc.models.feeds")
FOR_TRAINING = (*FOR_RANKING, "sparkugc.models.factors.partition")


def start_session(settings: Settings, preloaded: Sequence[str] = FOR_ANY_TASK) -> SparkSession:
    if preloaded:
        # Only the commands that run tasks can export. A missing library shows here, before Spark starts.
        preloaded = [*preloaded, *(module.__name__ for module, _ in servers(settings).values())]
    spark = start_spark(settings.spark, session_defaults(settings), preloaded)
    start_workers(spark)
    return spark
