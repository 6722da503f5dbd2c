"""What the commands have in common: the date, and the session."""

from argparse import Namespace
from collections.abc import Sequence
from datetime import date

from pyspark.sql import SparkSession

from sparkugc.config.loading import last_run_date, run_date
from sparkugc.config.schema import Settings
from sparkugc.engine.connectors import session_defaults
from sparkugc.engine.session import start_spark
from sparkugc.errors import InputError
from sparkugc.models.factors.equations import factor_model_of
from sparkugc.pipeline.executors import start_workers
from sparkugc.pipeline.night import Night

TRAINING_COMMANDS = ("run", "train", "backfill", "evaluate", "tune")
# What the tasks of a command import.
FOR_ANY_TASK = ("sparkugc.engine.workers",)
FOR_RANKING = (*FOR_ANY_TASK, "sparkugc.data.build", "sparkugc.models.registry", "sparkugc.models.feeds")
FOR_TRAINING = (*FOR_RANKING, "sparkugc.models.factors.partition")


def checked_date(text: str | None, settings: Settings) -> date:
    if (day := run_date(text, settings.timezone)) > (last := last_run_date(settings.timezone)):
        raise InputError(
            f"The date {day} is past tomorrow, {last}. No later night could become current after it. "
            "Check the date, the clock and `timezone`."
        )
    return day


def start_night(options: Namespace, settings: Settings) -> Night:
    day = checked_date(options.date, settings)
    trains = (
        options.command in TRAINING_COMMANDS
        and not getattr(options, "dry_run", False)
        and factor_model_of(settings.model.name)
    )
    spark = start_session(settings, FOR_TRAINING if trains else FOR_RANKING)
    return Night(spark, settings, day, getattr(options, "force", False))


def start_session(settings: Settings, preloaded: Sequence[str] = FOR_ANY_TASK) -> SparkSession:
    spark = start_spark(settings.spark, session_defaults(settings), preloaded)
    start_workers(spark)
    return spark
