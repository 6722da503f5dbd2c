"""`refresh`: the lists again, from the newest model and the events so far."""

from argparse import Namespace

from sparkugc.cli.session import FOR_RANKING, start_session
from sparkugc.cli.start import checked_date
from sparkugc.config.loading import local_date, run_time
from sparkugc.config.schema import Settings
from sparkugc.pipeline.refresh import Refresh, refresh


def main(options: Namespace, settings: Settings) -> None:
    at = run_time(options.at, settings.timezone)
    checked_date(local_date(at, settings.timezone).isoformat(), settings)
    refresh(Refresh(start_session(settings, FOR_RANKING), settings, at, options.force))
