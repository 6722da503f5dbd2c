"""What the commands that have a date begin with."""

from argparse import Namespace
from datetime import date

from sparkugc.cli.session import FOR_RANKING, FOR_TRAINING, start_session
from sparkugc.config.loading import last_run_date, run_date
from sparkugc.config.schema import Settings
from sparkugc.errors import InputError
from sparkugc.models.factors.equations import factor_model_of
from sparkugc.pipeline.night import Night

TRAINING_COMMANDS = ("run", "train", "backfill", "evaluate", "tune")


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
