"""`backfill`: the nightly job for each date of a range."""

from argparse import Namespace

from sparkugc.cli.start import checked_date, start_night
from sparkugc.config.loading import run_date
from sparkugc.config.schema import Settings
from sparkugc.errors import InputError
from sparkugc.pipeline.backfill import backfill

MAX_DATES = 4000


def main(options: Namespace, settings: Settings) -> None:
    last, first = checked_date(options.date, settings), run_date(options.first, settings.timezone)
    if first > last:
        raise InputError(f"--from {first} is after --to {last}.")
    if (last - first).days >= MAX_DATES:
        raise InputError(f"--from {first} and --to {last} span more than the limit of {MAX_DATES:,} dates.")
    backfill(start_night(options, settings), first, options.dry_run)
